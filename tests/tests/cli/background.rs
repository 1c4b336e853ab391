//! The output of `ravelin exec`, and of the background processes that its command leaves.

use std::process::Stdio;

use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{get_program_path, wait_until};
use rustix::process::Signal;

/// A session that is named after its workspace, and stopped when dropped.
pub struct Session {
    pub workspace: Workspace,
    pub name: String,
}

impl Session {
    pub fn start(workspace: Workspace, flags: &str) -> Self {
        let name = workspace.expand("$TOP").rsplit('/').next().unwrap().to_owned();
        CommandOutput::capture(&mut workspace.ravelin_command(&format!("start {name} {flags}")))
            .assert_success();
        Self { workspace, name }
    }

    pub fn spawn_script(&self, flags: &str, script: &str) -> RunningCommand {
        let mut exec =
            self.workspace.ravelin_command(&format!("exec {} {flags} -- sh -ec", self.name));
        RunningCommand::start(exec.arg(script))
    }

    /// Runs `script` unsandboxed, with `$exec` as `ravelin exec NAME --`.
    fn run_pipeline(&self, script: &str) -> CommandOutput {
        let exec = format!("{} exec {} --", get_program_path("ravelin").display(), self.name);
        self.workspace.run_unsandboxed(&format!("exec='{exec}'; {script}"))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.workspace.ravelin_command(&format!("stop {}", self.name)).output();
    }
}

#[test]
fn exec_returns_all_output_and_its_background_job_can_write_later() {
    for flags in ["", "--deny .env"] {
        let session = Session::start(Workspace::new(Backend::Helper), flags);
        let job = "(cat gate; seq 100000; seq 100000 >&2; touch finished) &";
        let script = format!("mkfifo gate; {job} seq 50000; echo error >&2");
        let output = session.spawn_script("", &script).finish();
        let expected = String::from_iter((1..=50000).map(|number| format!("{number}\n")));
        output
            .assert_success()
            .assert_that(output.stdout == expected && output.stderr == "error\n", "all output");

        session.spawn_script("", ": >gate").finish().assert_stdout_eq("");
        wait_until("the job has written its output", || session.workspace.exists("finished"));
    }
}

#[test]
fn exec_returns_although_its_background_job_never_stops_writing() {
    let session = Session::start(Workspace::new(Backend::Helper), "");
    session.run_pipeline("$exec sh -c 'yes & echo done' | grep -c done").assert_stdout_eq("1");
}

#[test]
fn exec_returns_when_its_output_is_a_socket() {
    let session = Session::start(Workspace::new(Backend::Helper), "");
    let program = "import socket, subprocess, sys
reader, writer = socket.socketpair()
subprocess.run(sys.argv[1:], stdout=writer, stderr=writer)
writer.close()
print(reader.makefile().read())";
    session.workspace.write("capture.py", program);
    session
        .run_pipeline("python3 capture.py $exec sh -c 'sleep 300 & echo done'")
        .assert_stdout_eq("done");
}

#[test]
fn exec_keeps_the_order_of_merged_streams_and_propagates_a_closed_pipe() {
    let session = Session::start(Workspace::new(Backend::Helper), "");
    let script = "for n in $(seq 200); do echo $n; echo $n >&2; done";
    session
        .run_pipeline(&format!("$exec sh -c '{script}' 2>&1 | uniq | wc -l"))
        .assert_stdout_eq("200");
    session
        .run_pipeline("($exec yes || echo $? >status) | head -n1; cat status")
        .assert_stdout_eq("y\n141");
}

#[test]
fn reader_that_does_not_read_delays_neither_the_timeout_nor_a_signal() {
    let session = Session::start(Workspace::new(Backend::Helper), "");
    for (flags, expected_code) in [("--timeout 200ms", 124), ("", 143)] {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut exec =
            session.workspace.ravelin_command(&format!("exec {} {flags} -- yes", session.name));
        let mut child =
            exec.stdin(Stdio::null()).stderr(Stdio::null()).stdout(writer).spawn().unwrap();
        if flags.is_empty() {
            wait_until("the command writes", || rustix::io::ioctl_fionread(&reader).unwrap() > 0);
            rustix::process::kill_process(rustix::process::Pid::from_child(&child), Signal::TERM)
                .unwrap();
        }
        wait_until("the command exits", || child.try_wait().unwrap().is_some());
        assert_eq!(child.wait().unwrap().code(), Some(expected_code));
    }
}
