//! The check at the end of a command still protects the host if the command or the host obstructs it.

use std::os::unix::fs::{PermissionsExt, chown};

use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{
    Backend, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
};
use rustix::process::Signal;

#[test]
fn modes_of_directories_in_and_above_the_workspace_hide_nothing() {
    for workspace in create_workspace_per_backend() {
        // Only a backend with mounts has directories of its own above the workspace.
        let ancestors = if workspace.backend == Backend::Landlock { "" } else { "$TOP /srv /" };
        let script = format!(
            "mkdir -p a/b/.vscode; echo new | tee .envrc a/b/.vscode/tasks.json
            chmod 0 a/b/.vscode a/b a $TOP/work {ancestors}"
        );
        workspace.run("", &script).assert_stderr_contains(".quarantined");
        assert!(!workspace.exists(".envrc") && !workspace.exists("a/b/.vscode/tasks.json"));
    }
}

#[test]
fn private_directory_above_the_workspace_cannot_be_renamed() {
    for workspace in create_namespaced_workspaces() {
        workspace.mkdir("$TOP/home/src/project");
        let script = "cd ~/src/project; mv ~/src ~/other || true; echo new >.envrc";
        workspace.run("--write $TOP/home/src/project", script).assert_success();
        assert_eq!(workspace.list_directory("$TOP/home/src/project"), [".envrc.quarantined"]);
    }
}

#[test]
fn directory_that_is_too_deep_to_list_is_quarantined_whole() {
    let workspace = Workspace::new(Backend::Userns);
    let program = "
import os
for name in ['.claude'] + ['d' * 200] * 21: os.mkdir(name); os.chdir(name)
open('command.md', 'w').write('new')";
    workspace.run_python("", program).assert_success().assert_stderr_contains(".quarantined");
    workspace
        .run_unsandboxed("find . -name command.md | grep -c quarantined")
        .assert_stdout_eq("1");
}

#[test]
fn file_that_cannot_be_renamed_is_copied_and_restored() {
    for workspace in create_workspace_per_backend() {
        workspace.write("app/.envrc", "old\n");
        chown(workspace.path("app"), Some(0), Some(0)).unwrap();
        workspace.run("", "echo new >app/.envrc").assert_stderr_contains(".quarantined");
        workspace.run_unsandboxed("cat app/.envrc .*.quarantined").assert_stdout_eq("old\nnew");
    }
}

#[test]
fn file_that_cannot_be_saved_elsewhere_loses_its_permissions() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write(".envrc", "old\n");
    chown(workspace.path("."), Some(0), Some(0)).unwrap();
    workspace.run("", "echo new >.envrc").assert_stderr_contains("its mode was set to 0");
    assert_eq!(workspace.path(".envrc").metadata().unwrap().permissions().mode() & 0o777, 0);
    assert_eq!(workspace.read(".envrc"), "new\n");
}

/// Kills the parent of the running script's shell, and waits for `ravelin`.
fn kill_supervisor(workspace: &Workspace, running: RunningCommand) -> CommandOutput {
    workspace.find_shell().parent().unwrap().send_signal(Signal::KILL);
    running.wait()
}

#[test]
fn caller_checks_the_files_if_the_supervisor_is_killed() {
    for workspace in create_workspace_per_backend() {
        let setup = "git init -qb main; git config user.name A; git config user.email a@example.com
            git commit -qm empty --allow-empty; git checkout -qb topic; echo topic >.mcp.json; git add -A
            git commit -qm topic; git checkout -q main; git config core.pager less
            mkdir .idea; echo user | tee .idea/a .git/hooks/pre-push; sleep 0.05";
        workspace.run_unsandboxed(setup).assert_success();
        let script = "git checkout -q topic; echo new >.envrc; git init -q new
            echo new >new/.git/hooks/pre-commit; echo ready; read _";
        let mut running = workspace.start("", script);
        running.expect_line("ready");
        kill_supervisor(&workspace, running)
            .assert_exit_code(125)
            .assert_stderr_contains(".envrc.quarantined");
        assert!(!workspace.exists(".envrc") && !workspace.exists("new/.git/hooks/pre-commit"));
        workspace
            .run_unsandboxed("cat .mcp.json .idea/a .git/hooks/pre-push; git config core.pager")
            .assert_stdout_eq("topic\nuser\nuser\nless");
    }
}
