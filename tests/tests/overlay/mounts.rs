//! Where a sandbox's writes go, and which requests are rejected.

use ravelin_tests::mounts::{run_as_root, with_private_mounts};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, select_backends};

use crate::{STORE, create_overlay_workspaces, describe_host};

const REPOSITORY: &str = "git init -q; echo one >file; mkdir -p src/deep .vscode; echo code >src/deep/main.c
    echo '{}' >.vscode/settings.json; git add .; git config user.name A; git config user.email a@localhost
    git commit -qm first";

#[test]
fn writes_persist_in_the_overlay_and_never_reach_the_host() {
    for workspace in create_overlay_workspaces(REPOSITORY) {
        let before = describe_host(&workspace, ".");
        let script = "echo two >>file; rm -r src; mkdir src; chmod 700 .; git commit -qam second
            git config user.name B; git gc -q; echo run >.envrc; echo run >.vscode/tasks.json";
        workspace.run("", script).assert_success().assert_stderr_contains(".envrc");
        let script = "cat file; ls src; stat -c %a .; git log --format=%s; git config user.name
            test ! -e .envrc; test -e .envrc.quarantined; ! echo >.git/hooks/pre-commit";
        workspace.run("", script).assert_stdout_eq("one\ntwo\n700\nsecond\nfirst\nB");
        assert_eq!(describe_host(&workspace, "."), before);
    }
}

#[test]
fn protected_directories_that_the_overlay_has_removed_are_not_mounted() {
    for workspace in create_overlay_workspaces(&format!("{REPOSITORY}; git init -q src/nested")) {
        let flags = "--write . --write .vscode --write src/nested/.git/config --write src/nested/.git/hooks";
        workspace.run(flags, "rm -r .vscode src").assert_success();
        let script = "git status --porcelain; ! echo >.git/hooks/pre-commit";
        workspace.run("", script).assert_stdout_eq(" D .vscode/settings.json\n D src/deep/main.c");
    }
}

#[test]
fn several_trees_and_nested_grants_keep_their_access() {
    let setup =
        "mkdir -p vendor/patches; echo a >vendor/library; echo b >notes; echo c >../outside/file";
    for workspace in create_overlay_workspaces(setup) {
        let before = describe_host(&workspace, ". ../outside");
        workspace.run("", "echo changed >vendor/library").assert_success();
        let flags =
            "--write . --read vendor --write vendor/patches --write notes --write $TOP/outside";
        let script = "cat vendor/library; echo 1 >vendor/patches/new; echo 2 >notes
            echo 3 >../outside/file; ! touch vendor/library";
        workspace.run(flags, script).assert_stdout_eq("changed");
        let script = "cat vendor/patches/new notes ../outside/file; ! touch notes";
        workspace.run("--read . --read $TOP/outside", script).assert_stdout_eq("1\n2\n3");
        assert_eq!(describe_host(&workspace, ". ../outside"), before);
    }
}

#[test]
fn named_home_is_not_in_the_overlay_and_a_config_file_selects_one() {
    for workspace in create_overlay_workspaces("true") {
        workspace.write("$TOP/rules.toml", "write = ['.']\noverlay = 'other'\nhome = 'agent'");
        let via = workspace.backend.name();
        let mut command =
            workspace.ravelin_command(&format!("run --via {via} --config $TOP/rules.toml --"));
        CommandOutput::capture(command.args(["sh", "-ec", "touch file ~/file"])).assert_success();
        assert!(workspace.exists("$TOP/home/.local/state/ravelin/homes/agent/file"));
        assert!(workspace.exists(&format!("{STORE}/names/other/head")));
        assert!(!workspace.exists("file"));
    }
}

#[test]
fn denies_and_masks_apply_to_both_layers() {
    for workspace in create_overlay_workspaces(&format!("echo {SECRET} | tee .env key.pem")) {
        workspace.run("", &format!("echo {SECRET} >new.pem")).assert_success();
        let script = "! cat key.pem && ! cat new.pem && ! ln key.pem copy && ! touch other.pem && wc -c <.env";
        workspace
            .run("--deny *.pem --mask .env", script)
            .assert_stdout_eq("0")
            .assert_output_lacks(SECRET);
    }
}

#[test]
fn requests_that_an_overlay_cannot_serve_are_rejected_by_name() {
    for workspace in create_overlay_workspaces("mkdir inner; touch file") {
        workspace.run("--write file", "true").assert_rejected("inside another --write directory");
        workspace.run("--write $TOP/home", "true").assert_rejected("XDG_STATE_HOME");
        workspace.run("--write .", "true").assert_success();
        workspace.run("--write inner", "true").assert_rejected("cannot also cover");
        std::fs::create_dir(workspace.path("$TOP/roots")).unwrap();
        workspace.run("--write $TOP/roots", "true").assert_rejected("its owner and group");
        workspace.run_unsandboxed(&format!("ln -sfn 2 {STORE}/version")).assert_success();
        workspace.run("", "true").assert_rejected("format version \"2\"");
    }
    let workspace = Workspace::new(Backend::Landlock);
    workspace.run("--overlay task", "touch file").assert_rejected("cannot use --overlay");
    workspace.run("--overlay task --best-effort", "touch file").assert_rejected("--overlay");
    workspace.run("--overlay ../task", "touch file").assert_rejected("letters, digits");
    workspace.run("--overlay-size 1M", "touch file").assert_rejected("needs --overlay");
    assert!(!workspace.exists("file"));
}

#[test]
fn overlay_that_is_in_use_is_rejected_and_loses_nothing() {
    for workspace in create_overlay_workspaces("true") {
        let mut first = workspace.start("", "echo 1 >file; echo ready; read line; echo 2 >>file");
        first.expect_line("ready");
        workspace.run("", "rm file").assert_rejected("in use by another sandbox");
        first.send_line("");
        first.finish().assert_success();
        workspace.run("", "cat file").assert_stdout_eq("1\n2");
    }
}

const LARGE_DIRECTORY: &str = "mkdir source; cd source; seq 600 | xargs touch";

#[test]
fn directory_rename_is_completed_although_its_caller_is_killed() {
    let program = "import os
if os.fork() == 0:
    os.rename('source', 'destination')
while os.listdir('.') == ['source']:
    pass";
    for flags in ["", "--deny **/.env"] {
        for workspace in create_overlay_workspaces(LARGE_DIRECTORY) {
            workspace.run_python(flags, program).assert_success();
            workspace.run("", "ls -A; ls destination | wc -l").assert_stdout_eq("destination\n600");
        }
    }
}

#[test]
fn directory_rename_keeps_what_is_written_to_its_destination_meanwhile() {
    let program = "import os
if os.fork() == 0:
    os.rename('source', 'destination')
    os._exit(0)
while not os.path.exists('destination'):
    pass
for name in os.listdir('destination')[::-20]:
    os.unlink(f'destination/{name}')
    with open(f'destination/{name}', 'w') as file:
        file.write('new')
assert os.wait()[1] == 0
print(os.listdir('.'), sum(entry.stat().st_size > 0 for entry in os.scandir('destination')))";
    for workspace in create_overlay_workspaces(LARGE_DIRECTORY) {
        workspace.run_python("", program).assert_stdout_eq("['destination'] 30");
    }
}

#[test]
fn moved_workspace_is_rejected_until_it_is_moved_back() {
    for workspace in create_overlay_workspaces("mkdir project") {
        workspace.run("--write project", "echo kept >project/file").assert_success();
        workspace.run_unsandboxed("mv project moved").assert_success();
        workspace.run("--write moved", "true").assert_rejected("has been moved");
        workspace.mkdir("project");
        workspace.run("--write project", "true").assert_rejected("has been moved");
        workspace.run_unsandboxed("mv -T moved project").assert_success();
        workspace.run("--write project", "cat project/file").assert_stdout_eq("kept");
    }
}

#[test]
fn submount_is_rejected_and_a_full_disk_loses_nothing() {
    with_private_mounts(|machine| {
        for backend in select_backends(&[Backend::Helper, Backend::Userns]) {
            let workspace =
                Workspace::new(backend).with_machine(machine).with_flags("--overlay task");
            workspace.write("project/directory/file", "host");
            workspace.mkdir("mounted");
            run_as_root(&workspace.expand(
                "mount -t tmpfs -o uid=61234,gid=61234 none $TOP/work/mounted; truncate -s 8M $TOP/disk
                mkfs.ext4 -q -m 0 -E root_owner=61234:61234 $TOP/disk; mount -o loop $TOP/disk $TOP/home",
            ));
            workspace
                .run("--write mounted --write project", "echo kept >project/new")
                .assert_success();
            let via = backend.name();
            CommandOutput::capture(
                &mut workspace.ravelin_command(&format!("run --via {via} --overlay other -- true")),
            )
            .assert_rejected("mounted\" is a mount point");

            let fill = "cat /dev/zero >~/filler || while mkdir ~/filler$((count += 1)); do :; done";
            workspace.run_unsandboxed(fill).assert_stderr_contains("No space left");
            let output = workspace.run("--write project", "head -c 1M /dev/zero >project/large");
            output
                .assert_that(output.code != 0, "a failure")
                .assert_stderr_contains("No space left");
            workspace.run_unsandboxed("rm -r ~/filler*").assert_success();
            let script =
                "mv project/directory project/renamed; cat project/new project/renamed/file";
            workspace.run("--write project", script).assert_stdout_eq("kept\nhost");
            run_as_root(&workspace.expand("umount -l $TOP/work/mounted $TOP/home"));
        }
    });
}
