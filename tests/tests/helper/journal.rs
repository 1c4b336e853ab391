//! No caller can run a command without a journal record, or flood the journal with rejections.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::time::Instant;

use ravelin_proto::frame::encode;
use ravelin_proto::message::ClientMessage;
use ravelin_proto::request::Access;
use ravelin_tests::machine::Machine;
use ravelin_tests::wait_until;
use ravelin_tests::workspace::{Backend, Workspace};
use rustix::io::ioctl_fionread;

use crate::client::{Client, build_command, build_request};

fn count_records(machine: &Machine, pattern: &str) -> usize {
    let log = fs::read_to_string(machine.directory().join("helper.log")).unwrap();
    log.lines().filter(|line| line.contains(pattern)).count()
}

/// Sends `request_count` status requests, and returns the number of unread reply bytes.
fn fill_reply_buffer(machine: &Machine, client: &Client, request_count: usize) -> u64 {
    client.send(&encode(&ClientMessage::Status).repeat(request_count), &[]);
    let mut unread = 0;
    wait_until("no more replies come", || {
        // While it serves these, the helper also polls every other connection.
        (0..3).for_each(|_| drop(machine.query_trust()));
        let before = std::mem::replace(&mut unread, ioctl_fionread(&client.0).unwrap());
        before > 0 && before == unread
    });
    unread
}

#[test]
fn command_whose_caller_reads_nothing_and_disconnects_is_recorded() {
    let machine = Machine::start("");
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let [reply_size, buffer_size] = [1, 5000]
        .map(|request_count| fill_reply_buffer(&machine, &Client::new(&workspace), request_count));
    let client = Client::new(&workspace);
    let null = File::open("/dev/null").unwrap();
    // Fills the socket buffer, so that the helper cannot send `Started`.
    fill_reply_buffer(&machine, &client, (buffer_size / reply_size) as usize);
    let rules = build_request(&workspace, &[("$TOP/work", Access::Write)]);
    client.send_spawn(
        &rules,
        &build_command(&workspace, "touch ran; sleep 300"),
        &[null.as_fd(); 3],
    );
    wait_until("the command runs", || workspace.exists("ran"));
    drop(client);
    wait_until("the command has a record", || {
        count_records(&machine, &workspace.expand("write=\"$TOP/work\"")) == 1
    });
    workspace.wait_until_no_processes();
}

#[test]
fn rejection_records_are_rate_limited_and_counted() {
    let machine = Machine::start("");
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let start = Instant::now();
    let mut rejection_count = 0;
    while count_records(&machine, "unwritten_before=") == 0 {
        assert!(start.elapsed() < ravelin_tests::TEST_TIMEOUT, "every rejection was logged");
        // One at a time, a busy machine would stay below the rate.
        let clients: Vec<_> = (0..200).map(|_| Client::new(&workspace)).collect();
        clients.iter().for_each(|client| client.send(b"not a frame", &[]));
        clients.iter().for_each(Client::assert_rejected_and_closed);
        rejection_count += clients.len();
    }
    assert!(count_records(&machine, "event=refusal") < rejection_count);
    workspace.run("", "true").assert_success();
    wait_until("the spawn has a record", || count_records(&machine, "event=spawn") == 1);
}

#[test]
fn record_fits_one_journal_line_whatever_its_paths_contain() {
    let machine = Machine::start("");
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    // Each of these bytes takes six once escaped.
    let long = format!("/{}", "\x1b".repeat(250)).repeat(14);
    let [read, write] = ["read", "write"].map(|name| format!("$TOP/outside/{name}{long}"));
    workspace.mkdir(&read);
    workspace.mkdir(&write);
    let flags = format!("--write . --read {read} --write {write} --deny {write}/key --net host");
    workspace.run(&flags, "true").assert_success();
    wait_until("the spawn has a record", || count_records(&machine, "event=spawn") == 1);
    assert_eq!(count_records(&machine, "net=\"host\""), 1);
    let log = fs::read_to_string(machine.directory().join("helper.log")).unwrap();
    assert!(log.lines().all(|line| line.len() < 48 << 10));
}

#[test]
fn long_read_list_displaces_no_other_list_and_is_marked_as_truncated() {
    let machine = Machine::start("");
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let mut flags = String::from("--write . --deny .env --net host");
    // These paths take 100 KiB, and sort before the writable one.
    for index in 0..30 {
        let path = format!("$TOP/outside/{index}{}", format!("/{}", "a".repeat(250)).repeat(14));
        workspace.mkdir(&path);
        flags += &format!(" --read {path}");
    }
    workspace.run(&flags, "true").assert_success();
    wait_until("the spawn has a record", || count_records(&machine, "event=spawn") == 1);
    for field in ["write=\"$TOP/work\"", " deny=", "net=\"host\"", " truncated=true"] {
        assert_eq!(count_records(&machine, &workspace.expand(field)), 1, "{field}");
    }
}
