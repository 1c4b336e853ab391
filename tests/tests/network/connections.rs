//! A proxied connection behaves like a direct one, and closes when egress exits.

use std::io::Read;
use std::os::unix::net::UnixStream;

use ravelin_proto::egress::OpenResponse;
use ravelin_proto::error::OpenError;
use ravelin_proto::frame;
use ravelin_tests::machine::Machine;
use ravelin_tests::process::{Process, RunningCommand};
use ravelin_tests::workspace::{Backend, get_shared_machine};
use ravelin_tests::{CALLER, wait_until};
use rustix::process::Signal;

use crate::internet::{
    DenialAssertions, build_network_policy, create_network_workspaces, enter_test_network,
    find_log_lines,
};

/// Returns the egress process that serves `running`.
fn find_egress(backend: Backend, machine: &Machine, running: &RunningCommand) -> Process {
    let is_egress = |process: &Process| process.read_status_field("Name") == "ravelin-egress";
    match backend {
        Backend::Helper => Process(machine.pid("egress")),
        _ => running.process().list_descendants().into_iter().find(is_egress).unwrap(),
    }
}

#[test]
fn server_may_send_first_and_respond_after_a_half_close() {
    let script = r#"
import socket
stream = socket.create_connection(("files.test", 7000))
lines = stream.makefile()
print(lines.readline(), end="")
stream.sendall(bytes(20_000_000))
stream.shutdown(socket.SHUT_WR)
print(lines.read())"#;
    for workspace in create_network_workspaces() {
        workspace.run_python("--net files.test", script).assert_stdout_eq("ready\n20000000");
    }
}

#[test]
fn data_sent_just_before_exit_is_delivered() {
    for workspace in create_network_workspaces() {
        let bytes = 3_000_000 + workspace.backend as usize;
        let script = format!(
            "import os, socket\nstream = socket.create_connection(('files.test', 7000))\n\
             stream.recv(6)\nstream.sendall(bytes({bytes}))\nos._exit(0)"
        );
        workspace.run_python("--net files.test", &script).assert_success();
        wait_until("the server has received every byte", || {
            !find_log_lines(&format!("counted {bytes}")).is_empty()
        });
    }
}

#[test]
fn idle_upstream_connection_uses_keepalive() {
    for workspace in create_network_workspaces() {
        let mut running = workspace.start("--net six.test", "curl -sS six.test:7000 --http0.9 -N");
        running.expect_line("ready");
        let listed = workspace.run_unsandboxed("ss -Htno state established dst [2600::1]:7000");
        listed.assert_that(listed.stdout.contains("keepalive"), "a keepalive timer");
    }
}

#[test]
fn connect_to_a_closed_port_returns_econnrefused() {
    let script = r#"
import errno, socket
for host, timeout in ("files.test", None), ("intranet.test", 60), ("localhost", 60):
    try: socket.create_connection((host, 9), timeout)
    except OSError as error: print(errno.errorcode[error.errno], end=" ")"#;
    for workspace in create_network_workspaces() {
        let flags = "--net *.test --net 10.0.0.1 --net localhost";
        workspace
            .run_python(flags, script)
            .assert_stdout_eq("ECONNREFUSED ECONNREFUSED ECONNREFUSED");
    }
}

#[test]
fn unresponsive_host_blocks_no_signal_timeout_or_other_connection() {
    let script = r#"
import signal, socket, struct
def connect(stream):
    try: stream.connect(("11.0.1.1", 80))
    except (KeyboardInterrupt, TimeoutError) as error: print(type(error).__name__)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
connect(socket.socket())
timed = socket.socket()
timed.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 100_000))
connect(timed)
waiting = socket.socket()
waiting.setblocking(False)
waiting.connect_ex(("11.0.1.1", 80))
print(socket.create_connection(("11.0.0.1", 7000)).recv(5).decode())"#;
    for workspace in create_network_workspaces() {
        // The connect timeout in egress is 30 s.
        let output = workspace.run_python("--net any --timeout 25s", script);
        output.assert_stdout_eq("KeyboardInterrupt\nTimeoutError\nready");
    }
}

#[test]
fn many_concurrent_connections_succeed() {
    let script = r#"node -e "
        const one = (_, at) => fetch('http://n' + at + '.zone.test/').then((got) => got.text());
        Promise.all(Array.from({ length: 200 }, one)).then((all) => console.log(new Set(all).size))""#;
    for workspace in create_network_workspaces() {
        workspace.run("--net *.zone.test", script).assert_stdout_eq("200");
    }
}

#[test]
fn connections_over_the_limit_are_denied_and_reported() {
    let script = r#"
import errno, resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
connections = []
try:
    for _ in range(2049): connections.append(socket.create_connection(("11.0.0.1", 7000)))
except OSError as error: print(errno.errorcode[error.errno])"#;
    for workspace in create_network_workspaces() {
        let output = workspace.run_python("--net 11.0.0.1", script);
        output.assert_stdout_eq("ENOBUFS").assert_denial("connect", "any host", "at most");
    }
}

#[test]
fn memory_does_not_grow_with_a_transfer() {
    enter_test_network();
    let machine = Machine::start(&build_network_policy(1, "'any'"));
    for workspace in create_network_workspaces().map(|workspace| workspace.with_machine(&machine)) {
        let script =
            "while read -r size; do curl -sS files.test/download?megabytes=$size | wc -c; done";
        let mut running = workspace.start("--net files.test", script);
        let [small, large] = [4, 200].map(|megabytes| {
            running.send_line(&megabytes.to_string());
            running.expect_line(&(megabytes << 20).to_string());
            let peak =
                find_egress(workspace.backend, &machine, &running).read_status_field("VmHWM");
            peak.trim_end_matches(" kB").parse::<u32>().unwrap()
        });
        assert!(large < small + 2048, "{small} kB, then {large} kB");
    }
}

#[test]
fn network_is_unavailable_after_egress_is_killed() {
    let script = r#"
import socket
stream = socket.create_connection(("files.test", 7000))
print(stream.recv(5).decode(), flush=True)
try:
    while stream.recv(1): pass
except ConnectionResetError: print("reset")
for host in "files.test", "11.0.0.1", "10.0.0.1", "localhost":
    try: print(socket.create_connection((host, 7000)).recv(5))
    except OSError: print("gone")"#;
    enter_test_network();
    let machine = Machine::start(&build_network_policy(1, "'any', 'localhost'"));
    for workspace in create_network_workspaces().map(|workspace| workspace.with_machine(&machine)) {
        let flags = "--net any --net localhost";
        let mut running =
            RunningCommand::start(workspace.sandbox_command(flags).args(["python3", "-c", script]));
        running.expect_line("ready");
        find_egress(workspace.backend, &machine, &running).send_signal(Signal::KILL);
        running.finish().assert_stdout_eq("reset\ngone\ngone\ngone\ngone");
        if workspace.backend == Backend::Helper {
            workspace.run(flags, "true").assert_rejected("egress");
            workspace.run("", "true").assert_success();
        }
    }
}

#[test]
fn egress_releases_its_resources_when_the_sandbox_exits() {
    enter_test_network();
    let machine = Machine::start(&build_network_policy(1, "'any'"));
    let idle_fd_count = Process(machine.pid("egress")).count_fds();
    for workspace in create_network_workspaces().map(|workspace| workspace.with_machine(&machine)) {
        let mut running =
            workspace.start("--net files.test", "curl -sS files.test:7000 --http0.9 -N");
        running.expect_line("ready");
        let egress = find_egress(workspace.backend, &machine, &running);
        drop(running);
        let expected_fd_count =
            if workspace.backend == Backend::Helper { idle_fd_count } else { 0 };
        wait_until("egress has closed the sandbox's descriptors", || {
            egress.count_fds() <= expected_fd_count
        });
    }
}

#[test]
fn helper_egress_has_a_separate_uid_and_accepts_rules_only_from_root() {
    enter_test_network();
    let machine = get_shared_machine();
    let egress = Process(machine.pid("egress"));
    let uids = egress.read_status_field("Uid");
    assert!(uids.split('\t').all(|uid| uid != "0" && uid != CALLER.to_string()), "{uids}");
    assert_eq!(egress.read_status_field("NoNewPrivs"), "1");
    assert_eq!(egress.read_status_field("Seccomp"), "2");
    assert_eq!(egress.read_status_field("CapEff"), "0000000000000000");

    // Apart from root, the socket's mode admits only the uid of egress.
    let egress_uid =
        rustix::process::Uid::from_raw(uids.split('\t').next().unwrap().parse().unwrap());
    rustix::thread::set_thread_res_uid(egress_uid, egress_uid, egress_uid).unwrap();
    let mut response = Vec::new();
    let mut stream = UnixStream::connect(machine.directory().join("egress/socket")).unwrap();
    stream.read_to_end(&mut response).unwrap();
    assert_eq!(response, frame::encode(&OpenResponse::Err(OpenError::UnauthorizedPeer)));
}
