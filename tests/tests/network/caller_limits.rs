//! Per-caller limits keep one caller from exhausting egress, however many sandboxes it has.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::{Process, RunningCommand};
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{CALLER, run_as_user, wait_until};
use rustix::process::{Resource, Rlimit, prlimit};

use crate::internet::{DenialAssertions, VALUE, build_network_policy, enter_test_network};

/// Starts a machine whose egress allows 128 connections per sandbox and 256 per caller, and creates
/// workspaces for two callers.
fn start_limited_machine() -> (Machine, [Workspace; 2]) {
    enter_test_network();
    let policy = build_network_policy(1, "'any'")
        .replace(&format!("[{CALLER}]"), &format!("[{CALLER}, 65534]"));
    let machine = Machine::start(&policy);
    assert!(machine.add_secret("TOKEN", VALUE.as_bytes()).status.success());
    let workspaces = [CALLER, 65534]
        .map(|uid| Workspace::new_in("/srv", Backend::Helper, uid).with_machine(&machine));
    let egress = machine.pid("egress");
    let low_limit = Rlimit { current: Some(1024), maximum: Some(1024) };
    let uid = Process(egress).read_status_field("Uid").split('\t').next().unwrap().parse().unwrap();
    run_as_user(uid, || prlimit(Some(egress), Resource::Nofile, low_limit).unwrap());
    (machine, workspaces)
}

#[test]
fn callers_sandboxes_share_one_limit_on_connections() {
    let script = r#"
import socket
connections = [socket.create_connection(("11.0.0.1", 7000)) for _ in range(128)]
print("full", flush=True)
input()"#;
    let (_machine, [workspace, other]) = start_limited_machine();
    let open_max_connections = |workspace: &Workspace| {
        RunningCommand::start(
            workspace.sandbox_command("--net 11.0.0.1").args(["python3", "-c", script]),
        )
    };
    let mut full = [open_max_connections(&workspace), open_max_connections(&workspace)];
    full.iter_mut().for_each(|running| running.expect_line("full"));
    let flags = "--net files.test";
    let curl = "curl -sS files.test";
    workspace.run(flags, curl).assert_failure().assert_denial(
        "connect",
        "any host",
        "its caller 256",
    );
    other.run(flags, curl).assert_stdout_eq("from files.test");
    drop(full);
    wait_until("a connection is allowed again", || workspace.run(flags, curl).code == 0);
}

#[test]
fn dns_threads_are_limited_per_caller_even_after_its_sandboxes_exit() {
    let script = r#"
import socket, time
server = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
udp = socket.socket(type=socket.SOCK_DGRAM)
for number in range(16):
    udp.sendto(b"id\1\0\0\1\0\0\0\0\0\0\14unanswered%02d\4test\0\0\1\0\1" % number, (server, 53))
time.sleep(0.05)"#;
    let (machine, [workspace, other]) = start_limited_machine();
    (0..22).for_each(|_| _ = workspace.run_python("--net *.test", script).assert_success());
    let threads = Process(machine.pid("egress")).list_threads().count();
    let workers = std::thread::available_parallelism().unwrap().get();
    assert!((16..256 + workers + 16).contains(&threads), "{threads}");
    other.run("--net files.test", "curl -sS files.test").assert_stdout_eq("from files.test");
}

#[test]
fn http2_limits_large_windows_and_counts_each_request() {
    let script = r#"
const http2 = require("http2");
const request = (session, path) => new Promise((done) =>
    session.request({ ":path": path }).on("data", (data) => done(`${data}`)).on("error", () => done("refused")));
(async () => {
    const [sessions, windows] = [[], []];
    for (let index = 0; index < 9; index++) {
        sessions.push(http2.connect("https://api.test"));
        windows.push((await request(sessions[index], "/window")) >> 10);
    }
    console.log(windows.slice(7).join());
    const responses = await Promise.all(Array.from({ length: 80 }, () => request(sessions[8], "/events?never")));
    console.log([...new Set(responses.map((response) => response.trim()))].sort().join());
    process.exit();
})()"#;
    let (machine, [workspace, _]) = start_limited_machine();
    let egress = Process(machine.pid("egress"));
    let idle_fd_count = egress.count_fds();
    workspace.write("client.js", script);
    workspace
        .run("--secret TOKEN", "node client.js")
        .assert_stdout_eq("2048,256\ndata: first,refused");
    wait_until("the open requests have released their descriptors", || {
        egress.count_fds() <= idle_fd_count
    });
}
