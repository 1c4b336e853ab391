//! Child processes of a test, assertions on their output, and access to `/proc`.

use std::fmt;
use std::fs;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, fchmod};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{TEST_TIMEOUT, wait_until};

/// Appends the program and arguments of `inner` to the wrapper command `outer`, such as `env`.
pub fn append_command<'a>(outer: &'a mut Command, inner: &Command) -> &'a mut Command {
    outer.arg(inner.get_program()).args(inner.get_args())
}

/// A command with pipes for its three streams. It is killed when dropped.
pub struct RunningCommand {
    child: Child,
    input: Option<PipeWriter>,
    /// For stdout and stderr: the pipe, until EOF, and the bytes read from it.
    streams: [(Option<PipeReader>, Vec<u8>); 2],
    command_line: String,
    report: Option<PathBuf>,
}

impl RunningCommand {
    pub fn start(command: &mut Command) -> Self {
        let [stdin, stdout, stderr] = [(); 3].map(|()| {
            let pipe = io::pipe().unwrap();
            // The pipe is owned by root, and the caller must be able to reopen it as `/dev/stdout`.
            fchmod(&pipe.0, Mode::from(0o666)).unwrap();
            pipe
        });
        let child = command.stdin(stdin.0).stdout(stdout.1).stderr(stderr.1).spawn();
        let child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        // Closes the copies of the child's pipe ends that `command` still owns.
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let argv = || [command.get_program()].into_iter().chain(command.get_args());
        Self {
            child,
            input: Some(stdin.1),
            streams: [stdout.0, stderr.0].map(|pipe| (Some(pipe), Vec::new())),
            command_line: argv()
                .map(|argument| argument.to_string_lossy())
                .collect::<Vec<_>>()
                .join(" "),
            report: argv().skip_while(|argument| *argument != "--report").nth(1).map(PathBuf::from),
        }
    }

    pub fn process(&self) -> Process {
        Process(Pid::from_child(&self.child))
    }

    /// Waits for the next line of stdout, and removes it from the buffer.
    #[track_caller]
    pub fn read_line(&mut self) -> String {
        let deadline = Instant::now() + TEST_TIMEOUT;
        loop {
            if let Some(end) = self.streams[0].1.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = self.streams[0].1.drain(..=end).collect();
                return String::from_utf8_lossy(&line[..end]).into();
            }
            assert!(
                self.read_output(deadline),
                "EOF before the next line\n{}",
                self.snapshot_output()
            );
        }
    }

    #[track_caller]
    pub fn expect_line(&mut self, line: &str) {
        assert_eq!(self.read_line(), line, "\n{}", self.snapshot_output());
    }

    /// Sends a line to its standard input.
    pub fn send_line(&mut self, line: &str) {
        writeln!(self.input.as_ref().unwrap(), "{line}").unwrap();
    }

    /// Closes stdin, then waits for the command to exit and for EOF on stdout and stderr.
    #[track_caller]
    pub fn finish(mut self) -> CommandOutput {
        self.input = None;
        self.wait()
    }

    /// Like [`Self::finish`], but leaves stdin open.
    #[track_caller]
    pub fn wait(mut self) -> CommandOutput {
        let deadline = Instant::now() + TEST_TIMEOUT;
        while self.read_output(deadline) {}
        wait_until(&format!("{} exits", self.command_line), || {
            self.child.try_wait().unwrap().is_some()
        });
        let status = self.child.wait().unwrap();
        let report = self.report.as_ref().and_then(|path| fs::read(path).ok());
        CommandOutput {
            code: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            report: report
                .and_then(|contents| serde_json::from_slice(&contents).ok())
                .unwrap_or_default(),
            ..self.snapshot_output()
        }
    }

    fn snapshot_output(&self) -> CommandOutput {
        let [stdout, stderr] =
            [0, 1].map(|index| String::from_utf8_lossy(&self.streams[index].1).into());
        CommandOutput {
            command_line: self.command_line.clone(),
            code: 0,
            stdout,
            stderr,
            report: Value::Null,
        }
    }

    /// Reads more output. Returns false once both streams are at EOF.
    #[track_caller]
    fn read_output(&mut self, deadline: Instant) -> bool {
        let open = self.streams.iter().flat_map(|stream| &stream.0);
        let mut polled: Vec<_> = open.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        if polled.is_empty() {
            return false;
        }
        let timeout =
            Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap();
        assert_ne!(
            poll(&mut polled, Some(&timeout)),
            Ok(0),
            "timed out\n{}",
            self.snapshot_output()
        );
        let ready: Vec<_> = polled.iter().map(|pipe| !pipe.revents().is_empty()).collect();
        let open = self.streams.iter_mut().filter(|stream| stream.0.is_some());
        for ((pipe, bytes), _) in open.zip(ready).filter(|(_, ready)| *ready) {
            let mut buffer = [0; 1 << 16];
            match pipe.as_ref().unwrap().read(&mut buffer).unwrap() {
                0 => *pipe = None,
                length => bytes.extend(&buffer[..length]),
            }
        }
        true
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The result of a command that has exited. A failed assertion prints all of it.
pub struct CommandOutput {
    command_line: String,
    /// The exit code, or the negated number of the signal that killed the command.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    /// The contents of the `--report` file, or null.
    pub report: Value,
}

impl fmt::Display for CommandOutput {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { command_line, code, stdout, stderr, report } = self;
        write!(
            f,
            "$ {command_line:.2000}\nstatus: {code}\nstdout: {stdout:.4000}\nstderr: {stderr:.4000}\n{report}"
        )
    }
}

impl CommandOutput {
    #[track_caller]
    pub fn capture(command: &mut Command) -> Self {
        RunningCommand::start(command).finish()
    }

    #[track_caller]
    pub fn assert_that(&self, condition: bool, expected: impl fmt::Display) -> &Self {
        assert!(condition, "expected {expected}\n{self}");
        self
    }

    #[track_caller]
    pub fn assert_exit_code(&self, code: i32) -> &Self {
        self.assert_that(self.code == code, format_args!("status {code}"))
    }

    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        self.assert_exit_code(0)
    }

    /// Asserts that the sandboxed command started and failed, as opposed to Ravelin itself.
    #[track_caller]
    pub fn assert_failure(&self) -> &Self {
        let failed = self.code > 0 && ![124, 125].contains(&self.code);
        self.assert_that(failed, "the command to run and fail")
    }

    /// Asserts success, and that stdout without trailing whitespace equals `expected`.
    #[track_caller]
    pub fn assert_stdout_eq(&self, expected: &str) -> &Self {
        self.assert_success().assert_that(
            self.stdout.trim_end() == expected,
            format_args!("the output {expected:?}"),
        )
    }

    /// Asserts that stderr contains `expected`.
    #[track_caller]
    pub fn assert_stderr_contains(&self, expected: &str) -> &Self {
        self.assert_that(
            self.stderr.contains(expected),
            format_args!("{expected:?} on standard error"),
        )
    }

    /// Asserts that neither stdout nor stderr contains `forbidden`.
    #[track_caller]
    pub fn assert_output_lacks(&self, forbidden: &str) -> &Self {
        let is_present = self.stdout.contains(forbidden) || self.stderr.contains(forbidden);
        self.assert_that(!is_present, format_args!("no {forbidden:?}"))
    }

    /// Asserts that Ravelin rejected the request with a message that contains `reason`.
    #[track_caller]
    pub fn assert_rejected(&self, reason: &str) -> &Self {
        self.assert_exit_code(125)
            .assert_stderr_contains("ravelin: ")
            .assert_stderr_contains(reason)
    }

    #[track_caller]
    pub fn assert_report_eq(&self, key: &str, value: impl Into<Value>) -> &Self {
        let value = value.into();
        self.assert_that(self.report[key] == value, format_args!("{key} = {value} in the report"))
    }
}

/// A process in `/proc`. After it exits, reads return empty values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub Pid);

/// Lists every process in `/proc`.
pub fn list_processes() -> impl Iterator<Item = Process> {
    list_pids_in("/proc".into())
}

fn list_pids_in(directory: PathBuf) -> impl Iterator<Item = Process> {
    let names =
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?)).map(Process)
}

impl Process {
    pub fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0.as_raw_pid()).into()
    }

    pub fn read(self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    pub fn read_link(self, name: &str) -> PathBuf {
        self.path(name).read_link().unwrap_or_default()
    }

    pub fn read_command_line(self) -> String {
        self.read("cmdline").replace('\0', " ").trim_end().into()
    }

    /// Returns the value of `key`, such as `Uid` or `State`, in the `status` file.
    pub fn read_status_field(self, key: &str) -> String {
        let status = self.read("status");
        let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        value.unwrap_or_default().trim().into()
    }

    pub fn count_fds(self) -> usize {
        self.path("fd").read_dir().map_or(0, Iterator::count)
    }

    pub fn parent(self) -> Option<Self> {
        Pid::from_raw(self.read_status_field("PPid").parse().ok()?).map(Self)
    }

    pub fn list_threads(self) -> impl Iterator<Item = Self> {
        list_pids_in(self.path("task"))
    }

    /// Lists all descendants in breadth-first order.
    pub fn list_descendants(self) -> Vec<Self> {
        let parents: Vec<_> = list_processes().map(|process| (process.parent(), process)).collect();
        let mut found = vec![self];
        let mut index = 0;
        while let parent @ Some(_) = found.get(index).copied() {
            found.extend(parents.iter().filter(|pair| pair.0 == parent).map(|pair| pair.1));
            index += 1;
        }
        found.split_off(1)
    }

    /// Does nothing if the process has exited.
    pub fn send_signal(self, signal: Signal) {
        let _ = kill_process(self.0, signal);
    }
}
