//! The notes and warnings that explain a difference between the sandbox and the host.

use std::net::TcpListener;

use ravelin_tests::build_policy;
use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{
    Backend, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
};

use crate::profiles::run_with_path;

/// Returns the flags that the first note suggests.
#[track_caller]
fn get_suggested_flags(output: &CommandOutput) -> String {
    // A warning is printed while the command runs, so it may follow a partial line.
    let mut notes = output.stderr.lines().filter(|line| line.contains("ravelin: "));
    let flags =
        notes.next().and_then(|note| note.rsplit(": ").next()?.strip_suffix(" would allow it"));
    output.assert_that(flags.is_some(), "a first note that suggests flags");
    flags.unwrap().replace('"', "")
}

#[test]
fn replaced_program_names_the_profile_that_restores_it() {
    for workspace in create_workspace_per_backend() {
        let bin = "$TOP/home/.nvm/versions/node/v1/bin";
        workspace.install("/bin/true", &format!("{bin}/node"));
        workspace.write("tool", "#!/usr/bin/env node\n");
        workspace.write("Makefile", "all:\n\t@node -e 0\n");
        workspace.run_unsandboxed("chmod +x tool").assert_success();
        for script in ["true && CI=1 timeout 60 node -e 0", "./tool", "make"] {
            let output = run_with_path(&workspace, bin, "", script);
            output.assert_success().assert_stderr_contains("runs \"/usr/bin/node\" instead");
            assert_eq!(get_suggested_flags(&output), "--profile node");
            assert_eq!(
                run_with_path(&workspace, bin, "--profile node", script).assert_success().stderr,
                ""
            );
        }
        assert_eq!(run_with_path(&workspace, bin, "", "echo node").stderr, "");
    }
}

#[test]
fn lost_program_names_a_grant_that_keeps_the_workspace() {
    for workspace in create_workspace_per_backend() {
        workspace.install("/usr/bin/touch", "$TOP/outside/tools/own-tool");
        workspace
            .run_unsandboxed("mkdir ~/bin; ln -s $TOP/outside/tools/own-tool ~/bin")
            .assert_success();
        for directory in ["$TOP/outside/tools", "$TOP/home/bin"] {
            let output = run_with_path(&workspace, directory, "", "own-tool file");
            let flags = get_suggested_flags(output.assert_failure());
            run_with_path(&workspace, directory, &flags, "own-tool file").assert_success();
        }
    }
}

#[test]
fn suggested_flags_fix_the_failure_with_and_without_a_broker() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/file", "");
        workspace.write("$TOP/home/notes", "");
        for deny in ["", "--deny .env"] {
            for script in [
                "cat $TOP/outside/file > copy",
                "cat ../outside/file",
                "cat $TOP/home/notes",
                "echo > $TOP/outside/new; rm $TOP/outside/new",
                "touch $TOP/outside/file",
            ] {
                let flags = get_suggested_flags(workspace.run(deny, script).assert_failure());
                workspace.run(&format!("{deny} {flags}"), script).assert_success();
            }
        }
    }
}

#[test]
fn git_in_a_subdirectory_names_the_repository() {
    for workspace in create_workspace_per_backend() {
        workspace.run_unsandboxed("git init -q; mkdir package").assert_success();
        let run = |flags: &str| {
            let mut command = workspace.sandbox_command(flags);
            CommandOutput::capture(
                command.current_dir(workspace.path("package")).args(["git", "status"]),
            )
        };
        let flags = get_suggested_flags(run("").assert_failure());
        assert_eq!(flags, workspace.expand("--write $TOP/work"));
        run(&flags).assert_success();
    }
}

#[test]
fn real_cause_comes_first_and_probes_are_omitted() {
    for workspace in create_workspace_per_backend() {
        workspace.write(".env", "");
        workspace.write("$TOP/outside/library/module.py", "");
        workspace.write(
            "main.py",
            "import contextlib, os, sys
sys.path.append('$TOP/outside/library')
try: open('.env')
except OSError:
    import module
    with contextlib.suppress(OSError): open('/proc/self/oom_score_adj', 'w')
    sys.exit(1)",
        );
        let output =
            workspace.run("--write . --read $TOP/outside/library --deny .env", "python3 main.py");
        let expected = workspace.expand("ravelin: denied: read $TOP/work/.env");
        output.assert_that(
            output.stderr.starts_with(&expected) && output.stderr.lines().count() == 1,
            "only the deny",
        );
    }
}

#[test]
fn refused_loopback_connection_names_the_hosts_server() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    for workspace in create_namespaced_workspaces() {
        let script = format!("bash -c ': < /dev/tcp/127.0.0.1/{port}'");
        let flags = get_suggested_flags(workspace.run("", &script).assert_failure());
        assert_eq!(flags, format!("--net localhost:{port}"));
        workspace.run(&flags, &script).assert_success();
        workspace.write("client", &script);
        workspace.run("", "cat client | sh").assert_stderr_contains("--net localhost:PORT");
    }
}

#[test]
fn connection_without_a_network_is_reported_without_a_broker() {
    for workspace in create_namespaced_workspaces() {
        // The sandbox's network namespace has no route, so nothing is sent.
        let output = workspace.run("", "curl -s http://192.0.2.1:81/");
        output.assert_failure().assert_stderr_contains("the sandbox has no network");
        assert_eq!(get_suggested_flags(&output), "--net 192.0.2.1:81");
    }
}

#[test]
fn blocked_system_calls_are_explained() {
    for workspace in create_workspace_per_backend() {
        workspace
            .run("", "unshare -U true")
            .assert_failure()
            .assert_stderr_contains("nested sandbox");
        if cfg!(target_arch = "x86_64") {
            workspace.write(
                "exit.c",
                "int main(void) { __asm__(\"int $0x80\" : : \"a\"(1), \"b\"(0)); }",
            );
            workspace.run_unsandboxed("cc exit.c -o exit32").assert_success();
            // A kernel without 32-bit support raises SIGSEGV on the host too.
            if workspace.run_unsandboxed("./exit32").code == 0 {
                workspace.run("", "./exit32").assert_failure().assert_stderr_contains("32-bit");
            }
        }
    }
}

#[test]
fn flag_that_the_policy_forbids_is_not_suggested() {
    let workspace = Workspace::new(Backend::Helper);
    let machine = Machine::start(&build_policy(1, &workspace.expand("write = ['$TOP/work']")));
    let workspace = workspace.with_machine(&machine);
    workspace.install("/bin/true", "$TOP/outside/bin/cargo");
    for script in ["cargo", "cat $TOP/outside/bin/cargo", "curl -s http://192.0.2.1/"] {
        let output = run_with_path(&workspace, "$TOP/outside/bin", "", script);
        output
            .assert_failure()
            .assert_stderr_contains("the policy forbids it")
            .assert_output_lacks("would allow");
    }
}

#[test]
fn program_that_the_command_line_does_not_name_is_traced_to_the_search_path() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.install("/bin/true", "$TOP/outside/tools/own-tool");
    let output = run_with_path(&workspace, "$TOP/outside/tools", "", "echo own-tool | sh");
    output
        .assert_exit_code(127)
        .assert_stderr_contains(&workspace.expand("[\"$TOP/outside/tools\"]"));
}
