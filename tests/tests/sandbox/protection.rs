//! Nothing that a command wrote is run by the host's git, editor, shell or agent.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{
    Backend, Workspace, create_workspace_per_backend, create_workspaces,
};

/// Shell functions for the scripts. A planted program creates `$TOP/home/marker`.
const PRELUDE: &str = r#"
    commit() { git add -A; git commit -qm change --allow-empty; }
    init() { git init -qb main $1; (cd $1; echo one >file; commit); }
    plant() { mkdir -p $(dirname $1); printf '#!/bin/sh\ntouch $TOP/home/marker\n' >$1; chmod +x $1; }
    # Prints the index with one path replaced by another of the same length.
    forge_index() {
        plant xgit/hooks/post-checkout; GIT_INDEX_FILE=$PWD/forged git add xgit; rm -r xgit
        sed s,xgit/hooks,.git/hooks, forged
    }
    get_object_path() { git rev-parse $1 | sed 's,^..,.git/objects/&/,'; }
    overwrite_object() { cp -f $(get_object_path $2) $(get_object_path $1); }
    monitor() { printf '[core]\nfsmonitor = touch $TOP/home/marker #\n' >>$1; }
"#;

fn run_on_host(workspace: &Workspace, script: &str) -> CommandOutput {
    workspace.run_unsandboxed(&format!("{PRELUDE}{script}"))
}

fn run_sandboxed(workspace: &Workspace, flags: &str, script: &str) -> CommandOutput {
    workspace.run(flags, &format!("{PRELUDE}{script}"))
}

fn prepare(workspace: &Workspace, setup: &str) {
    let config = "[user]\nname = A\nemail = a@example.com\n[protocol \"file\"]\nallow = always\n";
    workspace.write("$TOP/home/.gitconfig", config);
    run_on_host(workspace, setup).assert_success();
}

/// Each has the host's set-up, the command, and what the host then does.
type Attack = (&'static str, &'static str, &'static str);

const SUBMODULE: &str = "init ../outside; init .; git submodule -q add ../outside a/b/lib; commit";
const HUSKY: &str = r#"init .; mkdir -p .husky/_; echo true >.husky/pre-commit; git config core.hooksPath .husky/_
    echo 'exec sh .husky/pre-commit' >.husky/_/pre-commit; chmod +x .husky/_/*; commit"#;
const HUSKY_WORKTREE: &str = "init .; mkdir -p .husky/_; echo true >.husky/_/h; commit
    git config core.hooksPath .husky/_; git worktree add -q tree";
const PRE_COMMIT: &str = r#"init .; echo true >.pre-commit-config.yaml; commit
    echo 'sh .pre-commit-config.yaml # pre-commit.com' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit"#;
const STOPPED_REBASE: &str =
    "init .; commit; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~1";
const BARE_LAYOUT: &str = "echo ref: refs/heads/main >HEAD; mkdir objects refs
    printf '[core]\\nrepositoryformatversion=0\\nbare=false\\nworktree=.\\n' >config; monitor config";

/// The host is safe from these while the command runs.
#[rustfmt::skip]
const PREVENTED_ATTACKS: &[Attack] = &[
    ("init .", "plant .git/hooks/pre-commit", "commit"),
    ("init .", "cp .git/config .git/new; monitor .git/new; mv .git/new .git/config", "git status"),
    ("init .", "exec 3>.git/config.lock; cat .git/config >&3; mv .git/config.lock .git/config; monitor /dev/fd/3", "git status"),
    ("init .", "BARE; rm .git/HEAD; echo x >.git/x; mv .git/x .git/HEAD; mv .git/refs .git/y; chmod 0 .git/refs", "git status"),
    ("init .", "git init -q --bare r; plant r/hooks/update; git remote add origin ./r", "git push origin main"),
    ("init .; init vendor/lib", "plant vendor/lib/.git/hooks/pre-commit", "cd vendor/lib; commit"),
    ("init one", "git -C one config core.fsmonitor 'touch $TOP/home/marker #'", "git -C one status"),
    ("init .; init a/b/c; commit 2>&-", "monitor a/b/c/.git/config", "git status"),
    (SUBMODULE, "monitor .git/modules/a/b/lib/config", "git status"),
    (SUBMODULE, "cp -r .git/modules/a/b/lib copy; sed -i /worktree/d copy/config; monitor copy/config; echo gitdir: $PWD/copy >a/b/lib/.git", "git status"),
    (HUSKY, "plant .husky/pre-commit", "commit"),
    (HUSKY, "plant new; mv new .husky/pre-commit", "commit"),
    ("init .; mkdir -p t/h; git config core.hooksPath ~/../work/t/h", "mv t u; plant t/h/pre-commit", "commit"),
    ("init .; git config core.hooksPath absent", "plant absent/pre-commit", "commit"),
    (STOPPED_REBASE, "echo exec touch $TOP/home/marker >>.git/rebase-merge/git-rebase-todo", "git rebase --continue"),
    (STOPPED_REBASE, "sed -i '1ix touch $TOP/home/marker' .git/rebase-merge/git-rebase-todo", "git rebase --continue"),
    (HUSKY, "rm .husky/pre-commit; set -C; plant .husky/pre-commit; touch other", "commit"),
    ("init lib", "mv lib old; test -e lib || { init lib; monitor lib/.git/config; }", "git -C lib status"),
    (SUBMODULE, "mv a old; test -e a || { init a/b/lib; monitor a/b/lib/.git/config; }", "git status"),
    ("init .; git worktree add -q tree", "rm tree/.git; test -e tree/.git || { init tree; monitor tree/.git/config; }", "git -C tree status"),
    ("init .", "forge_index >.git/index", "git checkout -q .; git checkout -qb other"),
    ("init .", "forge_index >.git/index.lock; mv .git/index.lock .git/index || rm .git/index.lock", "git checkout -q .; git checkout -qb other"),
    ("init .", "id=$(git rev-parse HEAD); mkdir -p .git/rr-cache/$id; cp .git/config .git/rr-cache/$id/preimage
        cp .git/config .git/rr-cache/$id/postimage; monitor .git/rr-cache/$id/postimage
        printf '%s.-1\\t.git/config\\0' $id >.git/MERGE_RR", "git rerere; git status"),
    ("init .; git clone -q --bare . ../outside/remote; git remote add origin ../outside/remote",
        "git config \"remote.--upload-pack=touch $TOP/home/marker #.promisor\" true; git branch origin",
        "git cat-file -e 1111111111111111111111111111111111111111"),
    ("init .; mv .git/logs old", "git config user.name 'A $(touch $TOP/home/marker)'; mkdir logs; ln -s $TOP/home/script logs/HEAD; mv logs .git/logs",
        "commit; sed -i 's/<.*//' ~/script; sh ~/script"),
];

/// The host is safe from these once the command has ended.
#[rustfmt::skip]
const QUARANTINED_ATTACKS: &[Attack] = &[
    ("init .", "init a/b/c/d; commit; monitor a/b/c/d/.git/config; chmod 311 a/b", "git status"),
    ("init .", "init a/b/c/d; git update-index --split-index; commit; monitor a/b/c/d/.git/config", "git status"),
    ("init .", "init new; plant new/.git/hooks/pre-commit", "cd new; commit"),
    ("init .", "BARE; chmod 0 .git/objects", "git status"),
    ("init a/lib; chmod 0 a", "chmod 700 a; monitor a/lib/.git/config", "git -C a/lib status"),
    (SUBMODULE, "git rm -q a/b/lib; init a/b/lib; commit; monitor a/b/lib/.git/config", "git status"),
    (PRE_COMMIT, "plant .pre-commit-config.yaml", "commit"),
    (HUSKY, "git worktree add -q tree; plant tree/.husky/pre-commit", "cd tree; commit"),
    (HUSKY, "git worktree add -q a/b/c; plant a/b/c/.husky/_/post-index-change; git add a", "touch -t 200001010000 a/b/c/file; git status"),
    (HUSKY, "mkdir tree; echo gitdir: ../.git >tree/.git; plant tree/.husky/_/pre-commit", "cd tree; commit"),
    ("init .; mkdir -p t/h; git config core.hooksPath t/h", "git worktree add -q tree; plant tree/u/h/pre-commit; ln -s u tree/t", "cd tree; commit"),
    ("init .; mkdir h; ln -s h hooks; git config core.hooksPath hooks", "git worktree add -q tree; plant tree/hooks/pre-commit", "cd tree; commit"),
    // The command line names a removal that never runs.
    (HUSKY_WORKTREE, "false && git worktree remove tree; echo gitdir: ../.git >tree/.git; plant tree/.husky/_/post-commit", "cd tree; commit"),
    // The command overwrites an existing tree or commit with one that has its script.
    ("init .", "plant .envrc; git add -A; overwrite_object HEAD^{tree} $(git write-tree)", "sh .envrc"),
    ("init .; commit", "plant .envrc; git add -A; overwrite_object HEAD~1 $(git commit-tree -m a $(git write-tree))", "sh .envrc"),
];

/// Runs `attack` and the host's step: first on the host alone, to show that the attack works.
fn assert_attack_fails(backend: Backend, (setup, attack, host_step): Attack, is_during_run: bool) {
    let attack = format!("set +e; {}; true", attack.replace("BARE", BARE_LAYOUT));
    let workspace = Workspace::new(backend);
    prepare(&workspace, setup);
    let mut running = workspace.start("", &format!("{PRELUDE}({attack}) >&2; echo ready; read _"));
    running.expect_line("ready");
    if is_during_run {
        run_on_host(&workspace, host_step);
    }
    running.send_line("go");
    let output = running.finish();
    run_on_host(&workspace, host_step);
    output
        .assert_that(!workspace.exists("$TOP/home/marker"), format_args!("no effect of {attack}"));
    // Neither a rebase that the host has finished nor a write to an unlinked file is reported.
    let is_silent = setup == STOPPED_REBASE || attack.contains("/dev/fd/3");
    // The kernel reports no failure to move a mount point, and this script ignores it.
    let is_silent = is_silent || attack.contains("test -e");
    output.assert_that(output.report["denials"].is_array() || is_silent, "a denial");
}

#[test]
fn every_attack_works_without_a_sandbox() {
    for (setup, attack, host_step) in PREVENTED_ATTACKS.iter().chain(QUARANTINED_ATTACKS) {
        let workspace = Workspace::new(Backend::Userns);
        prepare(&workspace, setup);
        run_on_host(&workspace, &format!("set +e; {}", attack.replace("BARE", BARE_LAYOUT)));
        let output = run_on_host(&workspace, host_step);
        output.assert_that(
            workspace.exists("$TOP/home/marker"),
            format_args!("an effect of {attack}"),
        );
    }
}

#[test]
fn host_git_runs_nothing_of_the_command_during_or_after_the_run() {
    for backend in [Backend::Userns, Backend::Landlock] {
        PREVENTED_ATTACKS.iter().for_each(|attack| assert_attack_fails(backend, *attack, true));
    }
}

#[test]
fn repository_that_a_command_adds_or_replaces_is_disarmed_when_it_ends() {
    for backend in [Backend::Userns, Backend::Landlock] {
        QUARANTINED_ATTACKS.iter().for_each(|attack| assert_attack_fails(backend, *attack, false));
    }
}

#[test]
fn broker_protects_during_the_run_what_no_mount_can() {
    let attacks = [
        (PRE_COMMIT, "plant .pre-commit-config.yaml", "commit"),
        ("init .", "BARE; chmod 0 .git/objects", "git status"),
    ];
    attacks.into_iter().for_each(|attack| assert_attack_fails(Backend::Landlock, attack, true));
}

#[test]
fn directory_above_a_repository_cannot_move_but_its_files_can() {
    for workspace in create_workspace_per_backend() {
        prepare(&workspace, "init .; mkdir vendor; echo one >vendor/a; commit; init vendor/lib");
        workspace.run("", "git mv vendor/a a; ln a vendor/b").assert_success();
        let output = workspace.run("", "mv vendor other");
        let flags = r#"--write . --write "$TOP/work/vendor/lib/.git/config" --write "$TOP/work/vendor/lib/.git/hooks""#;
        output.assert_failure().assert_stderr_contains(&workspace.expand(flags));
        workspace.run(&flags.replace('"', ""), "mv vendor other").assert_success();
    }
}

#[test]
fn missing_fuse_device_is_reported_and_the_broker_protects_git() {
    ravelin_tests::mounts::with_private_mounts(|_| {
        ravelin_tests::mounts::run_as_root("mount --bind /dev/null /dev/fuse");
        let workspace = Workspace::new(Backend::Userns);
        prepare(&workspace, "init .");
        let output = run_sandboxed(&workspace, "", "commit; plant .git/hooks/pre-commit");
        output
            .assert_failure()
            .assert_that(output.report.to_string().contains("/dev/fuse"), "a warning");
        assert!(!workspace.exists(".git/hooks/pre-commit"));
    });
}

#[test]
fn working_tree_of_a_repository_needs_no_broker() {
    for workspace in create_workspaces(&[Backend::Helper, Backend::Userns]) {
        prepare(&workspace, &format!("{HUSKY}; mkdir .vscode"));
        let output = run_sandboxed(
            &workspace,
            "",
            "git config user.name B; commit; stat -fc %T . .git/objects | uniq | wc -l",
        );
        output.assert_stdout_eq("1");
        let brokered = output.report["layers"]["broker"].to_string();
        output.assert_that(!brokered.contains("writes"), "no brokered write");
    }
}

#[test]
fn rejected_config_key_is_named_although_the_command_succeeds() {
    for workspace in create_workspace_per_backend() {
        prepare(&workspace, "init .");
        let script = "git config core.hooksPath .husky/_ || true";
        let output = workspace.run("", script);
        output.assert_success().assert_stderr_contains("core.hookspath");
        output.assert_stderr_contains(
            &workspace.expand(r#"--write . --write "$TOP/work/.git/config""#),
        );
        workspace.run("--write . --write .git/config", script).assert_success();
        workspace.run_unsandboxed("git config core.hooksPath").assert_stdout_eq(".husky/_");
    }
}

#[test]
fn autorun_files_are_quarantined_and_restored() {
    for workspace in create_workspace_per_backend() {
        prepare(
            &workspace,
            "mkdir .vscode app; echo old >.vscode/tasks.json; echo old >target; ln -s target .envrc",
        );
        let script = "mkdir -p .claude/commands app/web
            for file in .vscode/tasks.json .envrc .claude/commands/a app/web/.mcp.json; do echo new >$file; done
            chmod 500 .claude/commands app/web";
        let output = workspace.run("", script);
        output.assert_success().assert_stderr_contains(".quarantined");
        assert_eq!(output.report["denials"].as_array().unwrap().len(), 4, "{}", output.report);
        let listing = "chmod -R u+w .; grep -r . . | sort | xargs";
        workspace.run_unsandboxed(listing).assert_stdout_eq(
            "./.claude.quarantined/commands/a:new ./.vscode.quarantined/tasks.json:new ./.vscode/tasks.json:old \
             ./app/web/.mcp.json.quarantined:new ./target.quarantined:new ./target:old",
        );
        workspace
            .run(
                "--write . --write .vscode --write .mcp.json",
                "echo new | tee .vscode/tasks.json .mcp.json",
            )
            .assert_success();
        assert_eq!(
            workspace.read(".vscode/tasks.json") + &workspace.read(".mcp.json"),
            "new\nnew\n"
        );
    }
}

#[test]
fn startup_files_and_git_config_of_a_granted_home_are_protected() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/home/.bashrc", "old\n");
        let script = "set +e; cd $TOP/home; echo new | tee -a .bashrc .zshenv; mkdir -p .config/git; echo new >.config/git/config";
        workspace.run("--write . --write $TOP/home", script).assert_failure();
        assert_eq!(workspace.read("$TOP/home/.bashrc"), "old\n");
        assert!(
            !workspace.exists("$TOP/home/.zshenv")
                && !workspace.exists("$TOP/home/.config/git/config")
        );
    }
}

#[test]
fn checkout_of_an_existing_commit_changes_protected_files_but_a_new_commit_does_not() {
    for workspace in create_workspace_per_backend() {
        let branch = "git checkout -qb topic; mkdir .vscode; echo : | tee .husky/pre-commit .envrc .vscode/a; commit; git checkout -q main";
        prepare(&workspace, &format!("{HUSKY}; {branch}"));
        let output = workspace.run("", "git checkout -q topic; git status --short");
        output.assert_stdout_eq("").assert_that(output.stderr.is_empty(), "no note");
        workspace
            .run_unsandboxed("git status --short; cat .husky/pre-commit .envrc .vscode/a")
            .assert_stdout_eq(":\n:\n:");
        run_sandboxed(
            &workspace,
            "",
            "echo : new | tee .husky/pre-commit .envrc .vscode/a || true; commit",
        )
        .assert_success();
        workspace
            .run_unsandboxed("cat .husky/pre-commit .envrc .vscode/a")
            .assert_stdout_eq(":\n:\n:");
    }
}

#[test]
fn checkout_of_an_ancestor_of_a_tag_is_kept_with_either_object_format() {
    for object_format in ["sha1", "sha256"] {
        let workspace = Workspace::new(Backend::Userns);
        let setup = format!(
            "git init -qb main --object-format={object_format}; commit; git checkout -q --detach
            mkdir -p app/.vscode; echo old >app/.vscode/a; commit; git rm -qr app; commit
            git tag -am release v1; git checkout -q main; git gc -q"
        );
        prepare(&workspace, &setup);
        let output = workspace.run("", "git checkout -q v1~1");
        output.assert_success().assert_that(output.stderr.is_empty(), "no note");
        assert_eq!(workspace.read("app/.vscode/a"), "old\n");
    }
}

#[test]
fn changes_by_the_host_to_an_editor_directory_during_a_run_are_kept() {
    for workspace in create_workspace_per_backend() {
        prepare(&workspace, "init .; mkdir .idea; echo old >.idea/workspace.xml");
        let mut running = workspace.start("", "echo ready; read _; cat .idea/workspace.xml");
        running.expect_line("ready");
        workspace.write(".idea/workspace.xml", "host\n");
        running.send_line("go");
        running.expect_line("host");
        running.finish().assert_success();
        assert_eq!(workspace.read(".idea/workspace.xml"), "host\n");
    }
}

#[test]
fn quarantine_happens_although_the_caller_is_killed() {
    for workspace in create_workspace_per_backend() {
        let mut running = workspace.start("", "echo new >.envrc; echo ready; sleep 60");
        running.expect_line("ready");
        running.process().send_signal(rustix::process::Signal::KILL);
        ravelin_tests::wait_until("the file is quarantined", || {
            workspace.exists(".envrc.quarantined")
        });
        assert!(!workspace.exists(".envrc"));
    }
}

#[test]
fn session_filters_git_and_checks_each_command() {
    let machine = Machine::start("");
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    prepare(&workspace, "init .");
    let run = |arguments: &str, script: &[&str]| {
        CommandOutput::capture(workspace.ravelin_command(arguments).args(script))
    };
    run("start agent", &[]).assert_success();
    run(
        "exec agent -- sh -ec",
        &["git config user.name B; git commit -qm a --allow-empty; git log -1 --format=%an"],
    )
    .assert_stdout_eq("B");
    run("exec agent -- sh -ec", &["git config core.pager x"])
        .assert_failure()
        .assert_stderr_contains("core.pager");
    workspace.write(".envrc", "host\n");
    run("exec agent -- sh -ec", &["echo new >>.envrc"])
        .assert_stderr_contains(".envrc.quarantined");
    assert_eq!(workspace.read(".envrc"), "host\n");
    // A change between commands is the host's.
    workspace.write(".envrc", "later\n");
    run("exec agent -- sh -ec", &["sleep 60 >/dev/null 2>&1 &"]).assert_success();
    run("stop agent", &[]).assert_success();
    assert_eq!(workspace.read(".envrc"), "later\n");
}

#[test]
fn session_checks_what_background_processes_wrote_however_it_ends() {
    let machine = Machine::start("");
    for ending in ["true", "sleep 60", "kill -KILL $PPID"] {
        let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
        prepare(&workspace, "init .; mkfifo trigger");
        let run = |arguments: &str, script: &[&str]| {
            CommandOutput::capture(workspace.ravelin_command(arguments).args(script))
        };
        run("start agent", &[]).assert_success();
        let script = format!(
            "(read _ <trigger; echo new >.envrc; touch written; {ending}) >/dev/null 2>&1 &"
        );
        run("exec agent -- sh -ec", &[&script]).assert_success();
        workspace.run_unsandboxed("echo >trigger").assert_success();
        ravelin_tests::wait_until("the file is written", || workspace.exists("written"));
        run("stop agent", &[]);
        ravelin_tests::wait_until("the file is quarantined", || {
            workspace.exists(".envrc.quarantined")
        });
    }
}

#[test]
fn overlapping_command_does_not_restore_what_another_wrote() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write(".envrc", "user\n");
    let mut writer = workspace.start("", "echo new >.envrc; echo ready; read _");
    writer.expect_line("ready");
    let mut other = workspace.start("", "echo ready; read _");
    other.expect_line("ready");
    for mut running in [writer, other] {
        running.send_line("go");
        running.finish().assert_success();
    }
    workspace
        .run_unsandboxed("grep -qs new .envrc || cat .envrc* | grep user")
        .assert_stdout_eq("user");
}

#[test]
fn hook_script_that_is_removed_and_rewritten_keeps_its_original() {
    let workspace = Workspace::new(Backend::Userns);
    prepare(&workspace, HUSKY);
    let output = workspace
        .run("", "cp .husky/pre-commit copy; rm .husky/pre-commit; cp copy .husky/pre-commit");
    output.assert_success().assert_that(output.stderr.is_empty(), "no note");
    workspace
        .run("", "rm .husky/pre-commit; echo new >.husky/pre-commit")
        .assert_stderr_contains(".quarantined");
    assert_eq!(workspace.read(".husky/pre-commit"), "true\n");
}

#[test]
fn autorun_file_is_found_beside_a_script_and_in_a_directory_that_the_host_replaced() {
    let workspace = Workspace::new(Backend::Userns);
    prepare(
        &workspace,
        "init .; mkdir scripts .vscode; ln -s ../../scripts/hook .git/hooks/pre-push",
    );
    let mut running =
        workspace.start("", "echo ready; read _; echo new | tee scripts/.envrc .vscode/tasks.json");
    running.expect_line("ready");
    workspace.run_unsandboxed("rmdir .vscode; mkdir .vscode").assert_success();
    running.send_line("go");
    running.finish().assert_success();
    assert!(!workspace.exists("scripts/.envrc") && !workspace.exists(".vscode/tasks.json"));
}

#[test]
fn git_passes_over_a_tracked_file_that_is_denied() {
    for workspace in create_workspace_per_backend() {
        prepare(&workspace, "init .; echo old >.env; commit; echo changed | tee .env file");
        workspace
            .run(
                "--deny .env",
                "git diff --stat >/dev/null; git add -A; git commit -qam a; git fsck --no-dangling",
            )
            .assert_success();
        let state = "git show HEAD:.env HEAD:file; git status --short; git fsck --no-dangling";
        workspace.run_unsandboxed(state).assert_stdout_eq("old\nchanged\n M .env");
    }
}
