//! Invalid frames, slow clients and early disconnects affect only their own connection.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::AsFd;

use ravelin_proto::frame::encode;
use ravelin_proto::limits;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::outcome::Outcome;
use ravelin_proto::request::{Access, Command, Request};
use ravelin_tests::machine::Machine;
use ravelin_tests::process::Process;
use ravelin_tests::workspace::{Backend, Workspace};

use crate::client::{Client, build_command, build_request};

/// Runs `test` while another command is running. Asserts that this command is unaffected, and that
/// the helper still serves requests.
fn run_with_concurrent_command(test: impl FnOnce(&Workspace)) {
    let machine = Machine::start("");
    let [workspace, other] =
        [(); 2].map(|()| Workspace::new(Backend::Helper).with_machine(&machine));
    let mut concurrent_command = other.start("", "echo ready; cat");
    concurrent_command.expect_line("ready");
    test(&workspace);
    workspace.wait_until_no_processes();
    assert_ne!(Process(machine.helper_pid()).read_command_line(), "");
    other.run("", "echo served").assert_stdout_eq("served");
    concurrent_command.send_line("untouched");
    concurrent_command.finish().assert_stdout_eq("untouched");
}

fn writable_request(workspace: &Workspace) -> Request {
    build_request(workspace, &[("$TOP/work", Access::Write)])
}

fn build_header(length: usize) -> Vec<u8> {
    [&encode(&())[..4], &(length as u32).to_le_bytes()].concat()
}

#[test]
fn invalid_frame_in_any_state_closes_only_its_connection() {
    run_with_concurrent_command(|workspace| {
        let spawn_message = encode(&ClientMessage::Spawn);
        let rules = encode(&writable_request(workspace));
        for (before, limit) in [
            (vec![], limits::MAX_CALL_BYTES),
            (spawn_message.clone(), limits::MAX_REQUEST_BYTES),
            ([spawn_message, rules].concat(), limits::MAX_COMMAND_BYTES),
        ] {
            for bad in [
                b"GET / HTTP/1.1\r\n\r\n".to_vec(),
                b"RV\x63\0\x01\0\0\0\0".to_vec(),
                build_header(0),
                build_header(limit + 1),
                build_header(u32::MAX as usize),
                // A list that claims more entries than memory could hold.
                [build_header(10), vec![0xff; 9], vec![1]].concat(),
                encode(&(ClientMessage::Status, "and more")),
            ] {
                let client = Client::new(workspace);
                client.send(&[&before[..], &bad].concat(), &[]);
                client.assert_rejected_and_closed();
            }
        }
    });
}

#[test]
fn command_with_the_wrong_descriptors_or_no_program_does_not_run() {
    run_with_concurrent_command(|workspace| {
        let null = File::open("/dev/null").unwrap();
        let touch = build_command(workspace, "touch ran");
        for count in [0, 2, 4, limits::MAX_FRAME_FDS] {
            let client = Client::new(workspace);
            client.send_spawn(&writable_request(workspace), &touch, &vec![null.as_fd(); count]);
            client.assert_rejected_and_closed();
        }
        let empty = Client::new(workspace).spawn(&writable_request(workspace), &Command::default());
        assert!(!matches!(empty, Ok((Outcome::Exited(0), _))) && empty != Err(String::new()));
        assert!(!workspace.exists("ran"));
        Client::new(workspace).spawn(&writable_request(workspace), &touch).unwrap();
        assert!(workspace.exists("ran"));
    });
}

#[test]
fn randomly_corrupted_requests_affect_no_other_client() {
    run_with_concurrent_command(|workspace| {
        let null = File::open("/dev/null").unwrap();
        // Only the rules are damaged, and the command does nothing with whatever they grant.
        let rules = Request { deny: vec!["*.pem".parse().unwrap()], ..writable_request(workspace) };
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..200 {
            let client = Client::new(workspace);
            let mut bytes = encode(&rules);
            let offset = random.usize(8..bytes.len());
            bytes[offset] = [0, 1, 0xff, random.u8(..)][random.usize(..4)];
            client.send(&[encode(&ClientMessage::Spawn), bytes].concat(), &[]);
            client.send(&encode(&build_command(workspace, "true")), &[null.as_fd(); 3]);
            assert!(
                matches!(client.receive_reply(), Some(Reply::Refused(_) | Reply::Started(_))),
                "byte {offset}"
            );
        }
    });
}

#[test]
fn extreme_values_get_a_response() {
    run_with_concurrent_command(|workspace| {
        let command = Command {
            timeout: Some(std::time::Duration::MAX),
            umask: u32::MAX,
            ..build_command(workspace, "exit 3")
        };
        assert_eq!(
            Client::new(workspace).spawn(&writable_request(workspace), &command).unwrap().0,
            Outcome::Exited(3)
        );
        let many =
            build_request(workspace, &vec![("$TOP/work", Access::Read); limits::MAX_RULES + 1]);
        assert!(Client::new(workspace).spawn(&many, &command).unwrap_err().contains("4096"));
        let paths: Vec<_> =
            (0..limits::MAX_RULES).map(|number| format!("$TOP/work/{number}")).collect();
        paths.iter().for_each(|path| workspace.write(path, "x"));
        let max_rules: Vec<_> = paths.iter().map(|path| (path.as_str(), Access::Read)).collect();
        let result = Client::new(workspace).spawn(
            &build_request(workspace, &max_rules),
            &build_command(workspace, "cat $TOP/work/* | wc -c"),
        );
        assert_eq!(result.unwrap().1, "4096\n");

        let client = Client::new(workspace);
        client.send(
            &encode(&ClientMessage::Start {
                name: "long".into(),
                idle: std::time::Duration::MAX,
                tied: true,
            }),
            &[],
        );
        client.send(&encode(&writable_request(workspace)), &[]);
        assert!(matches!(client.receive_reply(), Some(Reply::Ready(_) | Reply::Refused(_))));
    });
}

#[test]
fn slow_and_non_reading_clients_block_no_other() {
    run_with_concurrent_command(|workspace| {
        let bytes = [encode(&ClientMessage::Spawn), encode(&writable_request(workspace))].concat();
        let stalled = [0, 1, 8, 9, 20, bytes.len()].map(|length| {
            let client = Client::new(workspace);
            client.send(&bytes[..length], &[]);
            (client, length)
        });
        let non_reading = Client::new(workspace);
        non_reading.0.set_nonblocking(true).unwrap();
        non_reading.send(&encode(&ClientMessage::Status).repeat(20_000), &[]);
        workspace.run("", "echo served").assert_stdout_eq("served");

        // Each stalled client is still served when it sends the rest.
        let null = File::open("/dev/null").unwrap();
        for (client, length) in stalled {
            bytes[length..].chunks(1).for_each(|byte| client.send(byte, &[]));
            client.send(&encode(&build_command(workspace, "true")), &[null.as_fd(); 3]);
            assert!(
                matches!(client.receive_reply(), Some(Reply::Started(_))),
                "after {length} bytes"
            );
        }
    });
}

#[test]
fn client_that_disconnects_at_any_point_leaves_nothing_running() {
    run_with_concurrent_command(|workspace| {
        let null = File::open("/dev/null").unwrap();
        let bytes = [encode(&ClientMessage::Spawn), encode(&writable_request(workspace))].concat();
        for length in (0..bytes.len()).step_by(7) {
            Client::new(workspace).send(&bytes[..length], &[]);
        }
        let busy = build_command(workspace, "setsid sleep 300 & sleep 300");
        for waits_for_start in [false, true] {
            let client = Client::new(workspace);
            client.send_spawn(&writable_request(workspace), &busy, &[null.as_fd(); 3]);
            assert!(!waits_for_start || matches!(client.receive_reply(), Some(Reply::Started(_))));
            client.0.shutdown(Shutdown::Both).unwrap();
        }
    });
}

#[test]
fn unexpected_message_terminates_the_running_command() {
    run_with_concurrent_command(|workspace| {
        let client = Client::new(workspace);
        let null = File::open("/dev/null").unwrap();
        client.send_spawn(
            &writable_request(workspace),
            &build_command(workspace, "sleep 300"),
            &[null.as_fd(); 3],
        );
        assert!(matches!(client.receive_reply(), Some(Reply::Started(_))));
        client.send(&encode(&ClientMessage::Spawn), &[]);
        assert!(matches!(client.receive_reply(), None | Some(Reply::Exited(_))));
        workspace.wait_until_no_processes();
    });
}

#[test]
fn one_connection_serves_many_commands_each_in_a_new_sandbox() {
    let workspace = Workspace::new(Backend::Helper);
    let client = Client::new(&workspace);
    for _ in 0..20 {
        let result = client.spawn(
            &writable_request(&workspace),
            &build_command(&workspace, "ls /tmp; touch /tmp/mark; echo new"),
        );
        assert_eq!(result.unwrap(), (Outcome::Exited(0), "new\n".into()));
        // A signal that comes too late is dropped.
        client.send(&encode(&ClientMessage::Signal(libc::SIGKILL)), &[]);
    }
}
