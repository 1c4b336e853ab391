//! Connections are reused and reopened, and no command ever runs twice.

use std::io::Read;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use ravelin::{Error, Helper, Outcome, Sandbox, Stdio, Usage};
use ravelin_proto::error::{Busy, ProtocolError};
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::outcome::ExitReport;
use ravelin_proto::request::{Command, Request};
use ravelin_proto::{frame, limits};
use ravelin_tests::machine::Machine;
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{CALLER, run_as_user, wait_until};
use rustix::event::{PollFd, PollFlags, poll};

use crate::script_command;

/// Runs `client` against a mock helper, and asserts that it connects no more often than `server`
/// accepts.
fn run_with_mock_helper(
    server: impl FnOnce(&dyn Fn() -> UnixStream) + Send,
    client: impl FnOnce(ravelin::Command),
) {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let listener = UnixListener::bind(&socket).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| server(&|| listener.accept().unwrap().0));
        client(Sandbox::new().helper(&Helper::at(socket)).command("true"));
    });
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "the client opened an extra connection");
}

fn read_request(client: &UnixStream) {
    assert_eq!(
        frame::receive::<ClientMessage>(client, limits::MAX_CALL_BYTES).unwrap().0,
        ClientMessage::Spawn
    );
    frame::receive::<Request>(client, limits::MAX_REQUEST_BYTES).unwrap();
}

fn read_spawn(client: &UnixStream) {
    read_request(client);
    assert_eq!(frame::receive::<Command>(client, limits::MAX_COMMAND_BYTES).unwrap().1.len(), 3);
}

fn build_exit_reply(outcome: Outcome) -> Reply {
    let usage = Usage::default();
    Reply::Exited(ExitReport {
        outcome,
        denials: Vec::new(),
        denials_are_complete: false,
        masking_count: 0,
        usage,
    })
}

fn serve(client: &UnixStream, code: u8) {
    read_spawn(client);
    for reply in [Reply::Started(Default::default()), build_exit_reply(Outcome::Exited(code))] {
        frame::send(client, &reply, &[]).unwrap();
    }
}

/// Closes a connection with the command's frame in it, unread.
fn close_unread(client: UnixStream) {
    read_request(&client);
    poll(&mut [PollFd::new(&client, PollFlags::IN)], None).unwrap();
}

#[test]
fn one_connection_serves_consecutive_commands() {
    let server = |accept: &dyn Fn() -> UnixStream| {
        let client = accept();
        (0..5).for_each(|code| serve(&client, code));
    };
    run_with_mock_helper(server, |command| {
        (0..5).for_each(|code| assert_eq!(command.status().unwrap().code(), code))
    });
}

#[test]
fn command_that_was_never_read_is_sent_again_once() {
    let server = |accept: &dyn Fn() -> UnixStream| {
        close_unread(accept());
        serve(&accept(), 7);
    };
    run_with_mock_helper(server, |command| assert_eq!(command.status().unwrap().code(), 7));
    run_with_mock_helper(
        |accept| (0..2).for_each(|_| close_unread(accept())),
        |command| assert!(matches!(command.status(), Err(Error::NoHelper { .. }))),
    );
}

#[test]
fn command_that_was_read_is_never_sent_again() {
    let server = |accept: &dyn Fn() -> UnixStream| {
        let client = accept();
        serve(&client, 0);
        read_spawn(&client);
    };
    run_with_mock_helper(server, |command| {
        assert!(command.status().unwrap().success());
        assert!(matches!(command.status(), Err(Error::Lost(_))));
    });
}

#[test]
fn rejection_is_received_although_the_helper_stopped_reading() {
    let server = |accept: &dyn Fn() -> UnixStream| {
        frame::send(accept(), &Reply::Refused(Busy::Descriptors.into()), &[]).unwrap();
    };
    run_with_mock_helper(server, |mut command| {
        let error = command.arg("a".repeat(4 << 20)).status().unwrap_err();
        assert!(
            matches!(&error, Error::Refused(reason) if reason.contains("no descriptors left")),
            "{error:?}"
        );
    });
}

#[test]
fn out_of_memory_before_the_start_is_an_outcome() {
    let server = |accept: &dyn Fn() -> UnixStream| {
        let client = accept();
        read_spawn(&client);
        frame::send(client, &build_exit_reply(Outcome::OutOfMemory), &[]).unwrap();
    };
    run_with_mock_helper(server, |command| {
        assert_eq!(command.output().unwrap().exit.outcome, Outcome::OutOfMemory)
    });
}

#[test]
fn command_over_the_limit_is_rejected_before_it_is_sent() {
    run_with_mock_helper(
        |accept| _ = accept().read_to_end(&mut Vec::new()).map(|length| assert!(length < 20)),
        |mut command| {
            let error = command.arg("a".repeat(limits::MAX_COMMAND_BYTES)).status().unwrap_err();
            assert!(
                matches!(&error, Error::Invalid(reason) if reason.contains("limit")),
                "{error:?}"
            );
        },
    );
}

#[test]
fn socket_that_root_does_not_serve_is_not_trusted() {
    let workspace = Workspace::new(Backend::Userns);
    let listener = run_as_user(CALLER, || UnixListener::bind(workspace.path("socket")).unwrap());
    let error =
        Sandbox::new().helper(&Helper::at(workspace.path("socket"))).command("true").status();
    assert!(error.unwrap_err().to_string().contains("uid 61234 serves that socket, not root"));
    let received =
        frame::receive::<ClientMessage>(listener.accept().unwrap().0, limits::MAX_CALL_BYTES);
    assert!(matches!(received, Err(ProtocolError::Closed)), "{received:?}");
}

#[test]
fn restart_loses_the_running_command_and_the_next_runs_once() {
    let machine = Machine::start("");
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let mut sandbox = Sandbox::new();
    sandbox
        .helper(&Helper::at(machine.socket()))
        .write(workspace.path("."))
        .current_dir(workspace.path("."));
    let mut count = script_command(&sandbox, "echo ran >>log");
    let count = count.stdin(Stdio::null());
    let mut slow = run_as_user(CALLER, || {
        script_command(&sandbox, "echo slow >log; sleep 300").spawn().unwrap()
    });
    wait_until("the command runs", || workspace.exists("log") && workspace.read("log") == "slow\n");
    assert!(run_as_user(CALLER, || count.status()).unwrap().success());

    machine.restart();
    assert!(!slow.wait().is_ok_and(|exit| exit.success()));
    assert!(run_as_user(CALLER, || count.status()).unwrap().success());
    assert_eq!(workspace.read("log"), "slow\nran\nran\n");
}
