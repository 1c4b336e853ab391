//! Nothing that one caller does keeps the helper from serving another.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::Command;
use std::time::Duration;

use ravelin_proto::frame::encode;
use ravelin_proto::limits;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::request::Access;
use ravelin_tests::machine::Machine;
use ravelin_tests::mounts::with_private_mounts;
use ravelin_tests::process::{CommandOutput, Process, RunningCommand};
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{CALLER, get_iteration_count, run_as_user, wait_until};
use rustix::mount::{MountFlags, mount};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, prlimit, setrlimit};

use crate::client::{Client, build_command, build_request};

/// Creates workspaces for a misbehaving caller and for another caller.
fn create_two_callers(machine: &Machine) -> [Workspace; 2] {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    [CALLER, 65534].map(|uid| Workspace::new_in("/srv", Backend::Helper, uid).with_machine(machine))
}

#[track_caller]
fn assert_served(workspace: &Workspace) {
    // More than the number of pre-forked workers.
    for _ in 0..10 {
        workspace.run("", "echo served").assert_stdout_eq("served");
    }
}

#[test]
fn connections_are_limited_per_uid() {
    let machine = Machine::start("");
    let [abusive_caller, other] = create_two_callers(&machine);
    let socket = machine.socket();
    let clients: Vec<_> = run_as_user(CALLER, || {
        (0..limits::MAX_CONNECTIONS_PER_CALLER + 200)
            .map(|_| Client::connect(&socket).unwrap())
            .collect()
    });
    assert_served(&other);
    abusive_caller.run("", "true").assert_rejected("connections");
    drop(clients);
    wait_until("the caller is served again", || abusive_caller.run("", "true").code == 0);
}

#[test]
fn idle_connection_is_closed_only_for_an_unauthorized_uid() {
    let machine = Machine::start("");
    let [caller, unauthorized] =
        [CALLER, CALLER + 1].map(|uid| Client::connect_as(uid, &machine.socket()));
    unauthorized.assert_rejected_and_closed();
    caller.send(&encode(&ClientMessage::Status), &[]);
    assert!(matches!(caller.receive_reply(), Some(Reply::Status(_))));
}

#[test]
fn unauthorized_clients_block_no_status_request_and_use_few_descriptors() {
    let machine = Machine::start("");
    let [caller, _] = create_two_callers(&machine);
    let socket = machine.socket();
    let helper = Process(machine.helper_pid());
    let gets_status = |client: &Client| {
        client.send(&encode(&ClientMessage::Status), &[]);
        matches!(client.receive_reply(), Some(Reply::Status(_)))
    };
    let open_connections =
        |uid| run_as_user(uid, || Vec::from_iter((0..300).flat_map(|_| Client::connect(&socket))));
    let oldest = Client::new(&caller);
    for is_trusted in [true, false] {
        assert_eq!(machine.query_trust().is_ok(), is_trusted);
        let _clients: Vec<_> = (CALLER + 2..CALLER + 14).map(open_connections).collect();
        assert!(gets_status(&Client::connect_as(CALLER + 1, &socket)) && gets_status(&oldest));
        assert!(helper.count_fds() < 2200);
        std::fs::write(machine.policy_path(), "").unwrap();
        machine.reload();
    }
}

#[test]
fn excess_passed_descriptors_do_not_leak_in_the_helper() {
    let machine = Machine::start("");
    let [abusive_caller, other] = create_two_callers(&machine);
    let (output, input) = std::io::pipe().unwrap();
    let clients: Vec<_> = (0..300).map(|_| Client::new(&abusive_caller)).collect();
    for (client, message) in
        clients.iter().zip([ClientMessage::Status, ClientMessage::Spawn].iter().cycle())
    {
        encode(message)
            .chunks(1)
            .for_each(|byte| client.send(byte, &[input.as_fd(); limits::MAX_FRAME_FDS]));
    }
    drop(input);
    assert_served(&other);
    rustix::io::ioctl_fionbio(&output, true).unwrap();
    wait_until("no copy of the pipe is open", || rustix::io::read(&output, &mut [0]) == Ok(0));
}

/// Returns a socket whose last close blocks until its unread data is received, and its peer.
fn create_lingering_socket() -> (TcpStream, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut slow = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    slow.set_nonblocking(true).unwrap();
    while slow.write(&[0; 1 << 16]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&slow, Some(Duration::from_secs(300))).unwrap();
    (slow, listener)
}

#[test]
fn descriptor_that_is_slow_to_close_blocks_no_other_caller() {
    let machine = Machine::start("");
    let [caller, other] = create_two_callers(&machine);
    let (slow, _peer) = create_lingering_socket();
    let helper = Process(machine.helper_pid());
    let client = Client::new(&caller);
    helper.send_signal(Signal::STOP);
    wait_until("the helper stops", || helper.read_status_field("State").starts_with('T'));
    client.send(&encode(&ClientMessage::Status), &[slow.as_fd()]);
    drop(slow);
    helper.send_signal(Signal::CONT);
    assert_served(&other);
}

#[test]
fn descriptor_that_is_slow_to_close_blocks_no_child_of_the_helper() {
    for is_decision in [true, false] {
        let machine = Machine::start("");
        let [caller, other] = create_two_callers(&machine);
        let helper = Process(machine.helper_pid());
        let client = Client::new(&caller);
        // With its replies unread, the helper never reads as far as the socket.
        let (slow, _peer) = create_lingering_socket();
        client.send(&encode(&ClientMessage::Status).repeat(5000), &[]);
        client.send(&[0], &[slow.as_fd()]);
        drop(slow);
        machine.query_trust().unwrap();

        // Each child keeps its copy of the connection until the helper has closed its own.
        let mut strace = Command::new("strace");
        strace.args(["-f", "-b", "execve", "-o", "/dev/null", "-e", "trace=close_range"]);
        strace.arg("--inject=close_range:delay_enter=1s:when=1");
        let _strace =
            RunningCommand::start(strace.arg(format!("--attach={}", helper.0.as_raw_pid())));
        wait_until("strace is attached", || helper.read_status_field("TracerPid") != "0");
        if is_decision {
            machine.reload();
        }
        let running = other.start("", "echo served");
        wait_until("the helper has forked", || !helper.list_descendants().is_empty());
        drop(client);
        running.finish().assert_stdout_eq("served");
        // The last runs use the workers that were forked in the meantime.
        (0..4).for_each(|_| _ = other.run("", "echo served").assert_stdout_eq("served"));
    }
}

#[test]
fn many_sandboxes_and_incomplete_requests_starve_no_other_caller() {
    let machine = Machine::start("");
    let [abusive_caller, other] = create_two_callers(&machine);
    let null = File::open("/dev/null").unwrap();
    let count = get_iteration_count(100, limits::MAX_SANDBOXES_PER_CALLER + 50);
    let clients: Vec<_> = (0..count).map(|_| Client::new(&abusive_caller)).collect();
    let (running, unfinished) = clients.split_at(count - 50);
    for client in running {
        client.send_spawn(
            &build_request(&abusive_caller, &[]),
            &build_command(&abusive_caller, "exec sleep 300"),
            &[null.as_fd(); 3],
        );
        assert!(matches!(client.receive_reply(), Some(Reply::Started(_))));
    }
    unfinished.iter().for_each(|client| client.send(&encode(&ClientMessage::Spawn), &[]));
    assert_served(&other);
    if running.len() == limits::MAX_SANDBOXES_PER_CALLER {
        abusive_caller.run("", "true").assert_rejected("sandboxes");
    }
    drop(clients);
    wait_until("the caller is served again", || abusive_caller.run("", "true").code == 0);
}

#[test]
fn hung_file_system_blocks_only_requests_that_use_it() {
    with_private_mounts(|machine| {
        let [caller, other] = create_two_callers(machine);
        // No server reads this device, so every operation on the mount blocks until it is closed.
        let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let fd = std::os::fd::AsRawFd::as_raw_fd(&device);
        let options =
            format!("fd={fd},rootmode=40000,user_id={CALLER},group_id={CALLER},allow_other");
        let options = std::ffi::CString::new(options).unwrap();
        mount("hung", caller.path("$TOP/outside"), "fuse", MountFlags::empty(), &*options).unwrap();

        let null = File::open("/dev/null").unwrap();
        let hung = build_request(&caller, &[("$TOP/outside/directory", Access::Read)]);
        let stuck: Vec<_> = (0..20).map(|_| Client::new(&caller)).collect();
        for client in &stuck {
            client.send_spawn(&hung, &build_command(&caller, "true"), &[null.as_fd(); 3]);
        }
        assert_served(&other);
        assert_served(&caller);
        machine.reload();
        machine.query_trust().unwrap();
        // The timeout still terminates a command that is blocked on the mount.
        caller
            .run("--write $TOP --deny .env --timeout 300ms", "cat $TOP/outside/file")
            .assert_exit_code(124);

        drop(device);
        stuck.iter().for_each(Client::assert_rejected_and_closed);
    });
}

#[test]
fn helper_with_no_descriptors_left_rejects_and_then_recovers() {
    let machine = Machine::start("");
    let [workspace, _] = create_two_callers(&machine);
    let helper = Process(machine.helper_pid());
    workspace.run("", "true").assert_success();
    let high_limit =
        prlimit(Some(helper.0), Resource::Nofile, getrlimit(Resource::Nofile)).unwrap();
    let low_limit = Rlimit { current: Some(helper.count_fds() as u64 + 20), ..high_limit };
    prlimit(Some(helper.0), Resource::Nofile, low_limit).unwrap();
    let clients: Vec<_> = (0..60).map(|_| Client::new(&workspace)).collect();
    workspace.run("", "true").assert_rejected("no descriptors");
    drop(clients);
    wait_until("the helper serves requests again", || workspace.run("", "true").code == 0);
    prlimit(Some(helper.0), Resource::Nofile, high_limit).unwrap();
    assert_served(&workspace);
    CommandOutput::capture(&mut workspace.ravelin_command("status")).assert_success();
}
