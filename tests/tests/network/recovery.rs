//! A running sandbox keeps its network when egress restarts or the host's resolver changes.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use ravelin_tests::machine::{Machine, run_checked};
use ravelin_tests::process::{CommandOutput, Process, RunningCommand};
use ravelin_tests::workspace::{Backend, Workspace, create_namespaced_workspaces};
use ravelin_tests::{get_program_path, namespaces, wait_until};
use rustix::process::Signal;

use crate::internet::{
    DenialAssertions, VALUE, build_network_policy, enter_test_network, find_log_lines,
};
use crate::rotation::{NEW_VALUE, remove_secret, replace_secret, start_machine};

/// The uid that `scripts/dev-machine` gives egress.
const EGRESS_UID: u32 = 65533;

/// Starts a new egress for `machine`, as systemd would, without restarting the helper.
pub fn start_egress(machine: &Machine) -> RunningCommand {
    let mut egress = Command::new(machine.program("ravelin-egress"));
    egress.args(["--listen", "socket"]).current_dir(machine.directory().join("egress"));
    RunningCommand::start(egress.uid(EGRESS_UID).gid(EGRESS_UID))
}

pub fn kill_egress(egress: Process) {
    egress.send_signal(Signal::KILL);
    let is_zombie = || !egress.read_status_field("State").starts_with(['R', 'S', 'D']);
    wait_until("egress has exited", || is_zombie() && egress.list_threads().count() <= 1);
}

#[test]
fn session_recovers_its_names_secrets_and_published_ports_after_egress_restarts() {
    let (machine, workspace) = start_machine();
    let start = "start recovering --net files.test --secret TOKEN --secret LOCAL --publish 3004";
    CommandOutput::capture(&mut workspace.ravelin_command(start)).assert_success();
    let exec = |script: &str| {
        CommandOutput::capture(workspace.ravelin_command("exec recovering -- sh -c").arg(script))
    };
    let script = "require('http').createServer((_, response) => response.end('from inside'))
        .listen(3004, () => console.log('listening'))";
    let mut server =
        RunningCommand::start(workspace.ravelin_command("exec recovering -- node -e").arg(script));
    server.expect_line("listening");
    let assert_port_responds = || {
        wait_until("the port responds", || {
            workspace.run_unsandboxed("curl -sS 127.0.0.1:3004").stdout == "from inside"
        });
    };
    assert_port_responds();

    kill_egress(Process(machine.pid("egress")));
    wait_until("a command is warned", || {
        exec("true").stderr.contains("ravelin-egress is not running")
    });
    exec("curl -sS files.test").assert_exit_code(6);
    replace_secret(&machine, "TOKEN", NEW_VALUE);
    remove_secret(&machine, "LOCAL");
    let other_listener = TcpListener::bind("127.0.0.1:3004").unwrap();

    let egress = start_egress(&machine);
    wait_until("the network is back", || exec("curl -sS files.test").stdout == "from files.test");
    exec(r#"curl -sS -H "Authorization: $TOKEN" https://api.test/echo?recovered"#).assert_success();
    assert_eq!(
        find_log_lines("?recovered"),
        [format!("http/2.0 api.test /echo?recovered {NEW_VALUE}")]
    );
    drop(other_listener);
    assert_port_responds();

    kill_egress(egress.process());
    let _egress = start_egress(&machine);
    assert_port_responds();
    exec("curl -sS other.test")
        .assert_exit_code(6)
        .assert_stderr_contains("--net other.test")
        .assert_output_lacks("not running");
}

#[test]
fn running_client_keeps_its_loaded_ca_and_cached_addresses_after_egress_restarts() {
    let script = r#"
import os, socket, ssl, time
context = ssl.create_default_context()
addresses = [socket.gethostbyname(name) for name in ("files.test", "api.test")]
print("resolved", flush=True)
input()
while True:
    try: stream = socket.create_connection((addresses[1], 443)); break
    except OSError: time.sleep(0.05)
stream = context.wrap_socket(stream, server_hostname="api.test")
stream.sendall(f"GET /?cached HTTP/1.1\r\nHost: api.test\r\nAuthorization: {os.environ['TOKEN']}\r\n\r\n".encode())
print(stream.recv(12).decode(), socket.gethostbyname("other.test") in addresses)"#;
    let (machine, workspace) = start_machine();
    let mut sandbox = workspace.sandbox_command("--net *.test --secret TOKEN --timeout 30s");
    let mut client = RunningCommand::start(sandbox.args(["python3", "-c", script]));
    client.expect_line("resolved");
    kill_egress(Process(machine.pid("egress")));
    let _egress = start_egress(&machine);
    client.send_line("");
    client.finish().assert_stdout_eq("HTTP/1.1 200 False");
    assert_eq!(find_log_lines("?cached"), [format!("http/1.1 api.test /?cached {VALUE}")]);
}

#[test]
fn names_resolve_after_the_host_repoints_or_replaces_resolv_conf() {
    let run_as_root = |script: &str| run_checked(Command::new("sh").args(["-ec", script]));
    enter_test_network();
    namespaces::unshare_mounts();
    run_as_root(
        "cp -a /etc /run/etc-copy; mount --bind /run/etc-copy /etc; mkdir /run/NetworkManager",
    );
    let write_config = |path: &str| format!("echo nameserver 127.0.0.53 >{path}");
    let repoint = |directory: &str| {
        let config = write_config(&format!("{directory}/resolv.conf"));
        run_as_root(&format!(
            "mkdir -p {directory}; {config}; ln -sf {directory}/resolv.conf /etc"
        ));
    };
    let machine = Machine::start(&build_network_policy(1, "'any'"));
    for workspace in
        create_namespaced_workspaces().map(|workspace| workspace.with_machine(&machine))
    {
        let script = r"while read -r name; do curl -s $name.zone.test || printf failed; echo; done";
        let mut client = workspace.start("--net *.zone.test", script);
        let mut fetch = |name: &str| {
            client.send_line(name);
            client.read_line()
        };
        assert_eq!(fetch("first"), "from first.zone.test");
        // Only the helper's egress may read a directory that did not exist when it started.
        let is_helper = workspace.backend == Backend::Helper;
        repoint(if is_helper { "/run/created-later" } else { "/run/NetworkManager" });
        assert_eq!(fetch("repointed"), "from repointed.zone.test");
        run_as_root(&format!("{}; mv /etc/new /etc/resolv.conf", write_config("/etc/new")));
        assert_eq!(fetch("replaced"), "from replaced.zone.test");

        repoint("/mnt/unexpected");
        assert_eq!(fetch("unreadable"), "failed");
        repoint("/run/systemd/resolve/other");
        assert_eq!(fetch("last"), "from last.zone.test");
        client.finish().assert_denial(
            "resolve",
            "unreadable.zone.test",
            "/mnt/unexpected/resolv.conf",
        );
    }
}

#[test]
fn egress_escapes_the_path_on_which_it_cannot_listen() {
    let workspace = Workspace::new(Backend::Userns);
    let mut egress = workspace.command(get_program_path("ravelin-egress"));
    let output = CommandOutput::capture(egress.args(["--listen", "missing/a\n\x1b[2J"]));
    output.assert_exit_code(1).assert_stderr_contains(r#""missing/a\n\u{1b}[2J""#);
}
