//! Who can reach a `userns` session, and what happens to its socket.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use ravelin_tests::process::{CommandOutput, Process};
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_namespaced_workspaces};
use ravelin_tests::{get_program_path, wait_until};
use rustix::process::Signal;

/// Sends `List` to the socket in `sys.argv[1]`, and prints the index of the reply's variant.
const LIST_CLIENT: &str = r#"import socket, sys
client = socket.socket(socket.AF_UNIX)
client.connect(sys.argv[1])
try: client.sendall(b"RV\2\0\1\0\0\0\6")
except BrokenPipeError: pass
print("refused" if client.recv(4096)[8] == 0 else "served")"#;

fn run_ravelin(workspace: &Workspace, arguments: &str) -> CommandOutput {
    CommandOutput::capture(&mut workspace.ravelin_command(arguments))
}

fn start_session(name: &str) -> Workspace {
    let workspace = Workspace::new(Backend::Userns);
    run_ravelin(&workspace, &format!("start {name} --write $TOP/work")).assert_success();
    workspace
}

fn find_manager(workspace: &Workspace) -> Process {
    let is_outside = |process: &Process| !process.read_status_field("NSpid").contains('\t');
    workspace.list_processes().into_iter().find(is_outside).unwrap()
}

#[test]
fn no_sandboxed_process_can_join_a_session_whatever_it_was_granted() {
    let workspace = start_session("task");
    workspace.write("client.py", LIST_CLIENT);
    workspace.install(get_program_path("ravelin"), "ravelin");
    let client = "python3 client.py $TOP/ravelin/task.sock";
    let exec = "XDG_RUNTIME_DIR=$TOP ./ravelin exec task -- touch joined";
    workspace.run_unsandboxed(client).assert_stdout_eq("served");
    for backend in ["userns", "landlock", "helper"] {
        let run = |flags: &str, script: &str| {
            let arguments = format!("run --via {backend} --write . {flags} -- sh -c");
            let mut command = workspace.ravelin_command(&arguments);
            if backend == "helper" {
                command.env("RAVELIN_SOCKET", workspace.socket());
            }
            CommandOutput::capture(command.arg(workspace.expand(script)))
        };
        let socket_grant = "--read $TOP --socket $TOP/ravelin/task.sock";
        run(socket_grant, client).assert_stdout_eq("refused");
        for flags in [socket_grant, "--write $TOP --net host", "--read / --net host"] {
            run(flags, &format!("{client}; {exec}"))
                .assert_exit_code(125)
                .assert_output_lacks("served");
        }
    }
    assert!(!workspace.exists("joined"));
    workspace.run_unsandboxed(&format!("{exec}; test -e joined")).assert_success();
}

#[test]
fn manager_rejects_another_uid_that_can_open_its_socket() {
    let workspace = start_session("task");
    let mut client = std::process::Command::new("python3");
    client.args(["-c", LIST_CLIENT]).arg(workspace.path("$TOP/ravelin/task.sock"));
    CommandOutput::capture(&mut client).assert_stdout_eq("refused");
}

#[test]
fn client_sends_nothing_to_a_socket_that_a_sandbox_serves() {
    let workspace = start_session("task");
    workspace.write(
        "server.py",
        "import socket
server = socket.create_server('$TOP/ravelin/other.sock', family=socket.AF_UNIX)
print('ready', flush=True)
print(server.accept()[0].recv(4096))",
    );
    let mut server = workspace.start("--write . --write $TOP/ravelin", "python3 server.py");
    server.expect_line("ready");
    run_ravelin(&workspace, &format!("exec other --env KEY={SECRET} -- true"))
        .assert_rejected("sandbox");
    server.expect_line("b''");
    server.finish().assert_success();
}

#[test]
fn session_terminates_when_its_socket_is_removed_or_renamed() {
    let workspace = start_session("task");
    workspace.run_unsandboxed("mv $TOP/ravelin/task.sock $TOP/ravelin/other.sock").assert_success();
    run_ravelin(&workspace, "exec other -- true").assert_rejected("other");
    workspace.wait_until_no_processes();
    run_ravelin(&workspace, "exec task -- true").assert_rejected("socket was removed");
}

#[test]
fn killing_the_manager_terminates_the_session_and_its_stale_socket_is_replaced() {
    let workspace = start_session("task");
    for lists_first in [false, true] {
        workspace.write("job", "sleep 300 >/dev/null 2>&1 &");
        run_ravelin(&workspace, "exec task -- sh job").assert_success();
        find_manager(&workspace).send_signal(Signal::KILL);
        workspace.wait_until_no_processes();
        assert!(workspace.exists("$TOP/ravelin/task.sock"));
        if lists_first {
            wait_until("`ps` removes the socket", || {
                run_ravelin(&workspace, "ps --json").assert_stdout_eq("[]");
                !workspace.exists("$TOP/ravelin/task.sock")
            });
            run_ravelin(&workspace, "exec task -- true").assert_rejected("was killed");
        }
        run_ravelin(&workspace, "start task --write $TOP/work").assert_success();
    }
    find_manager(&workspace).send_signal(Signal::TERM);
    workspace.wait_until_no_processes();
    run_ravelin(&workspace, "exec task -- true").assert_rejected("was stopped");
}

#[test]
fn directory_that_others_can_access_is_rejected() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.mkdir("$TOP/ravelin");
    fs::set_permissions(workspace.path("$TOP/ravelin"), fs::Permissions::from_mode(0o777)).unwrap();
    run_ravelin(&workspace, "start task").assert_rejected("mode 0700");
    workspace
        .run_unsandboxed("rmdir ../ravelin; mkdir -m 700 ../real; ln -s real ../ravelin")
        .assert_success();
    run_ravelin(&workspace, "start task").assert_rejected("mode 0700");
}

#[test]
fn sessions_work_with_any_name_and_no_runtime_directory() {
    // No other test uses this uid, so its directory in /tmp is this test's.
    let uid = 70_000 + std::process::id();
    let workspace = Workspace::new_in("/srv", Backend::Userns, uid);
    let directory = format!("/tmp/ravelin-{uid}");
    for name in ["../a b/%41.sock", &"é".repeat(32)] {
        let run = |subcommand: &str, arguments: &[&str]| {
            let mut command = workspace.ravelin_command(subcommand);
            CommandOutput::capture(command.env_remove("XDG_RUNTIME_DIR").args(arguments))
        };
        run("start", &[name]).assert_success();
        run("exec", &[name, "--", "id", "-u"]).assert_stdout_eq(&uid.to_string());
        assert!(run("ps", &[]).stdout.contains(name));
        run("stop", &[name]).assert_success();
    }
    assert_eq!(fs::metadata(&directory).unwrap().permissions().mode() & 0o777, 0o700);
    fs::remove_dir_all(directory).unwrap();
}

#[test]
fn records_of_terminated_sessions_are_bounded() {
    let workspace = start_session("task");
    workspace.run_unsandboxed("cd ../ravelin; touch -d @1 $(seq -f %g.lock 400)").assert_success();
    run_ravelin(&workspace, "stop task").assert_success();
    assert_eq!(workspace.list_directory("$TOP/ravelin").len(), 256);
    run_ravelin(&workspace, "exec task -- true").assert_rejected("was stopped");
}

#[test]
fn name_is_unique_across_backends() {
    let workspace = Workspace::new(Backend::Helper);
    let name = format!("both-{}", std::process::id());
    for (first, second) in [("userns", "helper"), ("helper", "userns")] {
        run_ravelin(&workspace, &format!("start {name} --via {first}")).assert_success();
        run_ravelin(&workspace, &format!("start {name} --via {second}")).assert_rejected("already");
        let exec = format!("exec {name} --report $TOP/reports/{first} -- true");
        run_ravelin(&workspace, &exec).assert_success().assert_report_eq("via", first);
        assert!(run_ravelin(&workspace, "ps").stdout.contains(&name));
        run_ravelin(&workspace, &format!("stop {name}")).assert_success();
    }
    run_ravelin(&workspace, "start other --via landlock").assert_rejected("landlock");
}

#[test]
fn write_grant_of_its_parent_does_not_include_the_directory() {
    for workspace in create_namespaced_workspaces() {
        let script = "ls -A $TOP/ravelin; mv $TOP/ravelin $TOP/moved || true; touch $TOP/ravelin/task.lock || true";
        let name = format!("hidden-{}", std::process::id());
        workspace.run("--write $TOP", script).assert_success().assert_stdout_eq("");
        run_ravelin(&workspace, &format!("start {name} --via userns")).assert_success();
        let output = workspace.run("--write $TOP", script);
        run_ravelin(&workspace, &format!("stop {name}")).assert_success();
        output.assert_success().assert_stdout_eq("");
        assert!(!workspace.exists("$TOP/ravelin/task.lock") && !workspace.exists("$TOP/moved"));
    }
}

#[test]
fn session_keeps_no_descriptor_of_its_caller_open() {
    let workspace = Workspace::new(Backend::Userns);
    let ravelin = get_program_path("ravelin").display().to_string();
    let start = format!("flock lock {ravelin} start task --allow-additions");
    let output = workspace.run_unsandboxed(&format!("{start}; flock -n lock true"));
    run_ravelin(&workspace, "stop task").assert_success();
    output.assert_success();
}
