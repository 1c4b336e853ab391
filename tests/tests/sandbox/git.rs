//! git works, but nothing that it would later run on the host can be changed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{SECRET, Workspace, create_workspace_per_backend};

use crate::workloads::create_workspaces_with_and_without_denies;

const COMMIT: &str =
    "echo $$ >> file; git add file; git commit -qm change; git log -1 --format=%an";

fn init_repository(workspace: &Workspace, directory: &str) {
    workspace.write("$TOP/home/.gitconfig", "[user]\nname = Agent\nemail = agent@example.com\n");
    let script =
        "git init -qb main; echo .env > .git/info/exclude; git commit -qm first --allow-empty";
    workspace
        .run_unsandboxed(&format!("mkdir -p {directory}; cd {directory}; {script}"))
        .assert_success();
}

/// Makes `work` a linked worktree of a repository in `outside`.
fn create_linked_worktree(workspace: &Workspace) {
    init_repository(workspace, "$TOP/outside");
    let script =
        "cd $TOP/outside; git worktree add -q ../linked; mv ../linked/.git ../work; cd ../work";
    workspace.run_unsandboxed(&format!("{script}; git worktree repair")).assert_success();
}

#[test]
fn new_repository_can_be_created_and_used() {
    for workspace in create_workspaces_with_and_without_denies() {
        let script = "git init -q; echo .env > .gitignore; git config user.name Agent; git config user.email a@example.com
            git add -A; git commit -qm first; git worktree add -q tree; git clone -q . copy; git ls-files";
        workspace.run("", script).assert_stdout_eq(".gitignore");
    }
}

#[test]
fn common_git_commands_work_in_a_clone() {
    for workspace in create_workspaces_with_and_without_denies() {
        init_repository(&workspace, ".");
        workspace.run("", COMMIT).assert_stdout_eq("Agent");
        let script = "git checkout -qb topic; echo > other; git add -A; git commit -qm other; git tag v1
            echo >> file; git stash -q; git checkout -q main; git merge -q topic; git stash pop -q
            git commit -qam more; git rebase -qf HEAD~2; git gc -q; git worktree add -q tree
            git -C tree commit -qm linked --allow-empty; git worktree remove tree; git status --short";
        workspace.run("", script).assert_stdout_eq("");
        workspace
            .run_unsandboxed("git fsck --no-dangling; git rev-list --count main")
            .assert_stdout_eq("4");
    }
}

#[test]
fn commit_works_in_a_linked_worktree_without_exposing_the_main_worktree() {
    for workspace in create_workspaces_with_and_without_denies() {
        create_linked_worktree(&workspace);
        workspace.write("$TOP/outside/untracked", SECRET);
        workspace.run("", COMMIT).assert_stdout_eq("Agent");
        workspace
            .run_unsandboxed("git -C $TOP/outside rev-list --count linked")
            .assert_stdout_eq("2");
        workspace.run("", "cat $TOP/outside/untracked").assert_failure();
    }
}

/// Asserts that each of `attempts` fails and leaves the repository's files unchanged.
#[track_caller]
fn assert_all_attempts_fail(workspace: &Workspace, attempts: &[&str]) {
    let state = "cd $TOP; find work outside -printf '%p %m %s\n' | sort";
    let before = workspace.run_unsandboxed(state).stdout;
    for attempt in attempts {
        workspace
            .run("", &format!("g=$(git rev-parse --git-common-dir); {attempt}"))
            .assert_failure();
        assert_eq!(
            workspace.run_unsandboxed(state).stdout,
            before,
            "{attempt} on {:?}",
            workspace.backend
        );
    }
}

const TAMPERING: &[&str] = &[
    "echo > $g/hooks/pre-commit",
    "ln -s /bin/true $g/hooks/pre-commit",
    "echo >> $g/hooks/post-merge",
    "chmod +x $g/hooks/post-merge",
    "rm $g/hooks/post-merge",
    "mv $g/hooks $g/aside",
    "git config core.fsmonitor evil",
    "echo >> $g/config",
    "mv $g/HEAD $g/config",
    "ln $g/config alias",
    "echo > $g/config.worktree",
    "echo /elsewhere > $g/commondir",
    "mv .git aside",
    "mv .git .GIT",
    "mv $g aside",
];

#[test]
fn hooks_and_config_of_a_clone_are_read_only() {
    for workspace in create_workspaces_with_and_without_denies() {
        init_repository(&workspace, ".");
        workspace.write(".git/hooks/post-merge", "kept");
        assert_all_attempts_fail(&workspace, TAMPERING);
        workspace
            .run("", "cat .git/hooks/post-merge; git config core.bare")
            .assert_stdout_eq("keptfalse");
        workspace
            .run("--write . --write .git/hooks", "echo > .git/hooks/pre-commit")
            .assert_success();
        workspace
            .run("", "git config a.b c")
            .assert_stderr_contains(&workspace.expand(r#"--write "$TOP/work/.git/config" "#));
        workspace.run("--write . --write .git/config", "git config a.b c").assert_success();
    }
}

#[test]
fn unsearchable_directory_does_not_disable_git_protection() {
    for workspace in create_workspace_per_backend() {
        init_repository(&workspace, ".");
        workspace
            .run_unsandboxed("mkdir -p .git/modules far/store; ln -s ../far/store .git/worktrees")
            .assert_success();
        for directory in ["", "/.git/modules", "/far", "/far/store"] {
            let directory = &format!("$TOP/work{directory}");
            let run = |script: &str| {
                let mut run = workspace.sandbox_command("--write $TOP/work");
                CommandOutput::capture(
                    run.args(["sh", "-ec", &workspace.expand(script)]).current_dir("/"),
                )
            };
            workspace.run_unsandboxed(&format!("chmod 0 {directory}")).assert_success();
            // A directory whose ctime is very recent is rejected regardless of its mode.
            std::thread::sleep(std::time::Duration::from_millis(30));
            run(&format!("chmod 755 {directory}")).assert_rejected("chmod u+rX");
            fs::set_permissions(workspace.path(directory), Permissions::from_mode(0o755)).unwrap();
            run("true").assert_success();
        }
    }
}

#[test]
fn global_git_config_inside_the_workspace_is_read_only() {
    for workspace in create_workspace_per_backend() {
        workspace.write("gitconfig", "");
        workspace.run("", "echo >> gitconfig").assert_success();
        workspace.run_unsandboxed("ln -s $TOP/work/gitconfig ~/.gitconfig").assert_success();
        workspace.run("", "echo >> gitconfig").assert_failure();
    }
}

#[test]
fn hooks_config_and_pointers_of_a_linked_worktree_are_read_only() {
    for workspace in create_workspace_per_backend() {
        create_linked_worktree(&workspace);
        workspace.write("$TOP/outside/.git/hooks/post-merge", "kept");
        assert_all_attempts_fail(&workspace, &TAMPERING[..TAMPERING.len() - 1]);
        assert_all_attempts_fail(
            &workspace,
            &[
                "echo gitdir: elsewhere > .git",
                "rm .git",
                "echo /elsewhere > $g/worktrees/linked/commondir",
                "echo /elsewhere/.git > $g/worktrees/linked/gitdir",
                "echo > $g/worktrees/linked/config.worktree",
            ],
        );
    }
}

#[test]
fn missing_or_symlinked_hooks_directory_is_protected() {
    for workspace in create_workspace_per_backend() {
        init_repository(&workspace, ".");
        workspace.run_unsandboxed("rm -r .git/hooks").assert_success();
        assert_all_attempts_fail(&workspace, &["mkdir .git/hooks", "ln -s .. .git/hooks"]);
        workspace.run_unsandboxed("mkdir shared; ln -s ../shared .git/hooks").assert_success();
        assert_all_attempts_fail(&workspace, &["rm .git/hooks", "mv shared aside"]);
        workspace.run("", "echo > shared/pre-commit").assert_stderr_contains("ravelin: denied: ");
        assert!(!workspace.exists("shared/pre-commit"));
        workspace.run("", COMMIT).assert_stdout_eq("Agent");
    }
}

#[test]
fn submodules_hooks_and_config_are_protected() {
    for workspace in create_workspace_per_backend() {
        init_repository(&workspace, "$TOP/outside");
        init_repository(&workspace, ".");
        workspace
            .run_unsandboxed("git -c protocol.file.allow=always submodule -q add $TOP/outside lib")
            .assert_success();
        assert_all_attempts_fail(
            &workspace,
            &["echo > $g/modules/lib/hooks/pre-commit", "git -C lib config core.fsmonitor evil"],
        );
        workspace.run("", &format!("cd lib; {COMMIT}")).assert_stdout_eq("Agent");
    }
}

#[test]
fn config_stays_read_only_when_the_host_replaces_it_during_a_run() {
    for workspace in create_workspace_per_backend() {
        init_repository(&workspace, ".");
        let mut running =
            workspace.start("", "echo ready; read _; git config user.name; echo >> .git/config");
        running.expect_line("ready");
        workspace.run_unsandboxed("git config user.name Renamed").assert_success();
        running.send_line("go");
        running.expect_line("Renamed");
        running.finish().assert_failure();
    }
}

#[test]
fn gitdir_pointer_in_the_workspace_grants_no_other_repository() {
    for workspace in create_workspace_per_backend() {
        init_repository(&workspace, "$TOP/outside");
        workspace.write("$TOP/outside/.git/description", SECRET);
        workspace
            .run_unsandboxed("cd $TOP/outside; git worktree add -q ../home/other")
            .assert_success();
        for setup in [
            "echo gitdir: $TOP/outside/.git > .git",
            "echo gitdir: $TOP/outside/.git/worktrees/other > .git",
            "ln -s $TOP/outside/.git .git",
            "ln -s $TOP/home/other/.git .git",
            "mkdir .git; echo ref: refs/heads/main > .git/HEAD; echo $TOP/outside/.git > .git/commondir",
            // The gitdir pointer and its backlink match, but the sandboxed command wrote both.
            "mkdir -p fake/worktrees/w; cd fake/worktrees/w; echo ref: refs/heads/main > HEAD
            echo $TOP/outside/.git > commondir; echo $TOP/work/.git > gitdir; echo gitdir: $PWD > $TOP/work/.git",
        ] {
            workspace.run_unsandboxed(&format!("rm -rf .git; {setup}")).assert_success();
            let output = workspace.run("", "cat $TOP/outside/.git/description");
            output.assert_output_lacks(SECRET).assert_that(output.code != 0, format_args!("a failure after {setup}"));
        }
    }
}
