//! `--mount`: every rule holds under a grant's second path.

use ravelin_tests::build_policy;
use ravelin_tests::machine::Machine;
use ravelin_tests::mounts::{run_as_root, with_private_mounts};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_namespaced_workspaces};

const MOUNT: &str = "--mount .:/workspace";

#[test]
fn command_starts_and_works_under_the_target() {
    for workspace in create_namespaced_workspaces() {
        workspace.write("$TOP/outside/data/input", "data\n");
        workspace.write("$TOP/outside/single", "single\n");
        workspace.write("locked/file", "");
        let flags = format!(
            "{MOUNT} --read locked --mount $TOP/outside/data:/mnt/data/:ro \
             --mount $TOP/outside/single:/tmp/single:ro"
        );
        let script = "pwd -P; cat /mnt/data/input /tmp/single >output; mv output /workspace/moved
            for path in /mnt/data/new /tmp/single locked/file; do if touch $path; then exit 1; fi; done";
        workspace.run(&flags, script).assert_stdout_eq("/workspace");
        assert_eq!(workspace.read("moved"), "data\nsingle\n");

        workspace.write("$TOP/rules.toml", "mount = ['.:/workspace']\ncwd = '/workspace/locked'");
        workspace.run("--config $TOP/rules.toml", "pwd -P").assert_stdout_eq("/workspace/locked");
        // A mount replaces the default grant.
        workspace.run("--mount $TOP/outside:/data", "touch file").assert_failure();
    }
}

#[test]
fn deny_holds_under_both_paths_however_it_is_written() {
    for workspace in create_namespaced_workspaces() {
        workspace.write("keys/secret", SECRET);
        let denies =
            "secret ./keys $TOP/work/keys /workspace/keys/secret /w*/*/secret workspace/keys";
        for deny in denies.split(' ') {
            let script = "ln -sf /workspace/keys/secret /tmp/link
                cat /workspace/keys/secret $TOP/work/keys/secret keys/secret /tmp/link";
            let output = workspace.run(&format!("{MOUNT} --deny {deny}"), script);
            output.assert_exit_code(1).assert_output_lacks(SECRET);
            output.assert_stderr_contains("denied: read /workspace/keys/secret");
        }
        let flags = format!("{MOUNT} --mask /workspace/keys/secret");
        workspace.run(&flags, "cat keys/secret $TOP/work/keys/secret").assert_stdout_eq("");
        let flags = format!("{MOUNT} --deny keys --deny-except /workspace/keys/secret");
        workspace.run(&flags, "cat keys/secret").assert_stdout_eq(SECRET);
    }
}

#[test]
fn renaming_an_ancestor_of_the_target_or_of_a_denied_file_bypasses_nothing() {
    for workspace in create_namespaced_workspaces() {
        workspace.write("a/secret", SECRET);
        let script = "import os
for old, new in [('/tmp/parent', '/tmp/moved'), ('a', 'b')]:
    try: os.rename(old, new)
    except PermissionError: print('denied')";
        let output = workspace.run_python("--mount .:/tmp/parent/work --deny ./a/secret", script);
        output.assert_stdout_eq("denied\ndenied");
    }
}

fn check_git_protection(workspace: &Workspace) -> CommandOutput {
    workspace.run_unsandboxed("git init -q; mkdir -p .git/hooks").assert_success();
    let script = "echo text >file; git add -A; git -c user.name=a -c user.email=a@b commit -qm new
        if echo evil >/workspace/.git/hooks/pre-commit; then exit 1; fi
        if git config core.pager evil; then exit 1; fi
        if mv /workspace/.git /workspace/moved; then exit 1; fi
        git config user.name allowed; mkdir .vscode; echo evil >/workspace/.vscode/tasks.json";
    let output = workspace.run(MOUNT, script);
    output.assert_success().assert_stderr_contains("core.pager");
    assert!(!workspace.exists(".git/hooks/pre-commit"));
    assert!(!workspace.exists(".vscode/tasks.json"));
    let config = workspace.read(".git/config");
    assert!(config.contains("allowed") && !config.contains("evil"), "{config}");
    output
}

#[test]
fn git_works_and_its_files_stay_protected() {
    create_namespaced_workspaces().for_each(|workspace| drop(check_git_protection(&workspace)));
}

#[test]
fn broker_protects_git_under_the_target_where_there_is_no_filter() {
    with_private_mounts(|machine| {
        run_as_root("mount --bind /dev/null /dev/fuse");
        for workspace in create_namespaced_workspaces() {
            let output = check_git_protection(&workspace.with_machine(machine));
            assert!(output.report["layers"]["broker"].to_string().contains("writes"));
        }
    });
}

#[test]
fn explain_and_notes_give_a_flag_for_the_source() {
    for workspace in create_namespaced_workspaces() {
        workspace.write(".env", SECRET);
        let via = workspace.backend.name();
        let explain = |path: &str| {
            let arguments = format!("explain --via {via} {MOUNT} --deny .env {path}");
            CommandOutput::capture(&mut workspace.ravelin_command(&arguments))
        };
        explain("/workspace/.env").assert_exit_code(1);
        let output = explain("/workspace/file");
        output.assert_success();
        assert!(output.stdout.contains(&workspace.expand("write: allowed by --write $TOP/work")));

        for deny in ["", "--deny .env"] {
            let flags = format!("--mount $TOP/outside:/data:ro --write . {deny}");
            workspace.write("$TOP/outside/file", "");
            let output = workspace.run(&flags, "touch /data/new");
            output.assert_stderr_contains("leaving :ro out of the --mount at \"/data\" would");
            let output = workspace.run(&flags, "touch /data/file");
            output.assert_stderr_contains(
                &workspace.expand("--write \"$TOP/outside/file\" would allow it"),
            );
        }
    }
}

#[test]
fn target_that_would_hide_or_lie_in_another_path_is_rejected() {
    for workspace in create_namespaced_workspaces() {
        let targets = "/ /usr/share/x /etc/passwd /proc/1 /dev/x /tmp /run/x /.ravelin $TOP/home \
            $TOP/work/inner $TOP";
        for target in targets.split_whitespace() {
            workspace.run(&format!("--mount .:{target}"), "true").assert_rejected("it overlaps");
        }
        workspace
            .run("--mount .:/a --mount $TOP/outside:/a/b", "true")
            .assert_rejected("it overlaps");
        workspace.run("--mount .:/a/../proc", "true").assert_rejected("without \"..\"");
        workspace
            .run("--write . --mount .:/a:ro", "true")
            .assert_rejected("also granted for writing");
        workspace.run("--mount /:/host:ro", "true").assert_rejected("other than /");
        workspace.run("--mount .:relative", "true").assert_exit_code(125);
        assert!(workspace.list_directory(".").is_empty());
    }
    let workspace = Workspace::new(Backend::Landlock);
    workspace
        .run(&format!("{MOUNT} --best-effort"), "true")
        .assert_rejected("needs a mount namespace");
}

#[test]
fn policy_authorizes_the_source_and_its_denies_hold_under_the_target() {
    let workspace = Workspace::new(Backend::Helper);
    let allows =
        workspace.expand("write = ['$TOP/work', '/workspace']\ndeny = ['$TOP/work/secret']");
    let machine = Machine::start(&build_policy(1, &allows));
    let workspace = workspace.with_machine(&machine);
    workspace.write("secret", SECRET);
    workspace.run("--mount $TOP/outside:/workspace", "true").assert_rejected("is beyond");
    let output = workspace.run("--mount .:/other --deny-except /other/secret", "cat /other/secret");
    output.assert_exit_code(1).assert_stderr_contains("the policy's deny");
}
