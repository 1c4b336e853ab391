//! A raw protocol client, which bypasses the frontend's validation.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use ravelin_proto::error::ProtocolError;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::outcome::Outcome;
use ravelin_proto::request::{Access, CStringList, Command, PathRule, Request};
use ravelin_proto::{frame, limits};
use ravelin_tests::workspace::Workspace;
use ravelin_tests::{CALLER, TEST_TIMEOUT, run_as_user};

pub struct Client(pub UnixStream);

pub fn build_string_list(strings: &[&str]) -> CStringList {
    let mut list = CStringList::default();
    strings.iter().for_each(|string| list.push(&[string.as_bytes()]).unwrap());
    list
}

/// Builds a request for exactly `paths`, which are not normalized.
pub fn build_request(workspace: &Workspace, paths: &[(&str, Access)]) -> Request {
    let rule = |(path, access): &(&str, _)| PathRule {
        path: workspace.expand(path).into(),
        access: *access,
    };
    Request {
        paths: paths.iter().map(rule).collect(),
        home: workspace.path("$TOP/home"),
        cwd: workspace.path("."),
        env: build_string_list(&["PATH=/usr/bin:/bin"]),
        ..Request::default()
    }
}

pub fn build_command(workspace: &Workspace, script: &str) -> Command {
    let argv = build_string_list(&["sh", "-ec", &workspace.expand(script)]);
    Command { argv, cwd: workspace.path("."), umask: 0o22, ..Command::default() }
}

impl Client {
    pub fn new(workspace: &Workspace) -> Self {
        Self::connect_as(CALLER, &workspace.socket())
    }

    pub fn connect_as(uid: u32, socket: &Path) -> Self {
        run_as_user(uid, || Self::connect(socket).unwrap())
    }

    /// Connects with this thread's credentials.
    pub fn connect(socket: &Path) -> io::Result<Self> {
        let stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(TEST_TIMEOUT))?;
        stream.set_write_timeout(Some(TEST_TIMEOUT))?;
        Ok(Self(stream))
    }

    /// Ignores send errors: the helper may already have rejected the client, which the reply shows.
    pub fn send(&self, bytes: &[u8], fds: &[BorrowedFd]) {
        let _ = frame::send_encoded(&self.0, bytes, fds);
    }

    /// Returns the next reply, or `None` once the helper has closed the connection.
    #[track_caller]
    pub fn receive_reply(&self) -> Option<Reply> {
        match frame::receive(&self.0, limits::MAX_REPLY_BYTES) {
            Ok((receive_reply, _)) => Some(receive_reply),
            Err(ProtocolError::Closed) => None,
            Err(ProtocolError::Io(error)) if error == rustix::io::Errno::CONNRESET.into() => None,
            Err(error) => panic!("no reply: {error}"),
        }
    }

    pub fn send_spawn(&self, request: &Request, command: &Command, streams: &[BorrowedFd]) {
        self.send(&[frame::encode(&ClientMessage::Spawn), frame::encode(request)].concat(), &[]);
        self.send(&frame::encode(command), streams);
    }

    /// Runs `command`, and returns its outcome and merged output, or the reason for its rejection.
    #[track_caller]
    pub fn spawn(&self, request: &Request, command: &Command) -> Result<(Outcome, String), String> {
        let null = File::open("/dev/null").unwrap();
        let (mut output, input) = io::pipe().unwrap();
        self.send_spawn(request, command, &[null.as_fd(), input.as_fd(), input.as_fd()]);
        drop(input);
        loop {
            match self.receive_reply() {
                Some(Reply::Started(_)) => {}
                Some(Reply::Exited(exit_report)) => {
                    let mut contents = String::new();
                    output.read_to_string(&mut contents).unwrap();
                    return Ok((exit_report.outcome, contents));
                }
                Some(Reply::Refused(reason)) => return Err(reason.to_string()),
                None => return Err(String::new()),
                Some(other) => panic!("unexpected reply: {other:?}"),
            }
        }
    }

    /// Asserts that the helper closes the connection, having sent nothing but rejections.
    #[track_caller]
    pub fn assert_rejected_and_closed(&self) {
        while let Some(receive_reply) = self.receive_reply() {
            assert!(
                matches!(receive_reply, Reply::Refused(_)),
                "the helper answered {receive_reply:?}"
            );
        }
    }
}
