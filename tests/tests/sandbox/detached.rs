//! Detached commands: `exec --detach`, `logs`, `wait`, `kill` and `ps NAME`.

use std::sync::atomic::{AtomicU32, Ordering};

use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::wait_until;
use ravelin_tests::workspace::{SECRET, Workspace, create_namespaced_workspaces};
use rustix::process::Signal;
use serde_json::{Value, json};

struct TestSession {
    workspace: Workspace,
    name: String,
}

impl TestSession {
    fn start_on_each_backend(flags: &str) -> impl Iterator<Item = Self> {
        static SESSION_COUNT: AtomicU32 = AtomicU32::new(0);
        create_namespaced_workspaces().map(move |workspace| {
            let name = format!("detached-{}", SESSION_COUNT.fetch_add(1, Ordering::Relaxed));
            let session = Self { workspace, name };
            session.run("start", flags).assert_success();
            session
        })
    }

    fn start(&self, subcommand: &str, arguments: &str) -> RunningCommand {
        let arguments = format!("{subcommand} {} {arguments}", self.name);
        RunningCommand::start(&mut self.workspace.ravelin_command(&arguments))
    }

    fn run(&self, subcommand: &str, arguments: &str) -> CommandOutput {
        self.start(subcommand, arguments).finish()
    }

    /// Returns the command's id.
    fn detach(&self, flags: &str, script: &str) -> String {
        let arguments = format!("exec {} --detach {flags} -- sh -c", self.name);
        let output = CommandOutput::capture(self.workspace.ravelin_command(&arguments).arg(script));
        output.assert_success().stdout.trim().into()
    }

    fn list_states(&self) -> Value {
        let commands: Vec<Value> = serde_json::from_str(&self.run("ps", "--json").stdout).unwrap();
        commands.iter().map(|command| json!([command["id"], command["state"]])).collect()
    }
}

impl Drop for TestSession {
    fn drop(&mut self) {
        let _ = self.workspace.ravelin_command(&format!("stop {}", self.name)).output();
    }
}

#[test]
fn other_processes_follow_and_wait_for_a_detached_command() {
    for session in TestSession::start_on_each_backend("--deny .env") {
        session.workspace.write(".env", SECRET);
        session.workspace.run_unsandboxed("mkfifo gate").assert_success();
        let script = "echo $MODE; echo two >&2; cat; cat gate; cat .env 2>/dev/null || exit 7";
        assert_eq!(session.detach("--env MODE=one", script), "1");
        let mut followers = [(); 2].map(|()| session.start("logs", "--follow"));
        for follower in &mut followers {
            follower.expect_line("one");
            follower.expect_line("two");
        }
        let waiter = session.start("wait", "1");
        session.run("logs", "1").assert_stdout_eq("one\ntwo");
        assert_eq!(session.list_states(), json!([[1, "running"]]));

        let [mut follower, killed_follower] = followers;
        killed_follower.process().send_signal(Signal::KILL);
        killed_follower.wait();
        session.workspace.run_unsandboxed("echo three > gate").assert_success();
        follower.expect_line("three");
        follower.finish().assert_success().assert_output_lacks(SECRET);
        waiter.finish().assert_exit_code(7);
        session.run("wait", "").assert_exit_code(7);
        session.run("logs", "-f").assert_stdout_eq("one\ntwo\nthree");
        assert!(session.run("ps", "").stdout.contains("exited 7"));
    }
}

#[test]
fn log_keeps_the_newest_bytes_and_reports_the_rest() {
    for session in TestSession::start_on_each_backend("") {
        let expected = String::from_iter((1..=400_000).map(|number| format!("{number}\n")));
        for (flags, log_bytes) in [("", 1 << 20), ("--log-size 2M", 2 << 20)] {
            let id = session.detach(flags, "seq 400000");
            session.run("wait", &id).assert_success();
            let dropped_bytes = expected.len() - log_bytes;
            let output = session.run("logs", &id);
            assert!(output.stdout == expected[dropped_bytes..]);
            output.assert_stderr_contains(&format!("dropped {dropped_bytes} older bytes"));
        }
        session.run("exec", "--detach --log-size 17M -- true").assert_rejected("16777216");
    }
}

#[test]
fn kill_and_timeout_terminate_only_that_command() {
    for session in TestSession::start_on_each_backend("") {
        let count_sleep_processes = || {
            let processes = session.workspace.list_processes().into_iter();
            processes.filter(|process| process.read_command_line() == "sleep 300").count()
        };
        let trapping = session.detach("", "trap 'exit 3' TERM; sleep 300 & wait");
        let killed = session.detach("", "setsid sleep 300 & sleep 300");
        wait_until("all three have started", || count_sleep_processes() == 3);
        session.run("kill", &killed).assert_success();
        assert_eq!(count_sleep_processes(), 1);
        let timed_out = session.detach("--timeout 100ms", "sleep 300");
        session.run("wait", &timed_out).assert_exit_code(124);
        assert_eq!(session.list_states(), json!([[1, "running"], [2, "signaled"], [3, "timeout"]]));
        session.run("kill", &format!("{trapping} --signal term")).assert_success();
        session.run("wait", &trapping).assert_exit_code(3);
        session.run("kill", &trapping).assert_success();
    }
}

#[test]
fn failure_to_start_is_reported_to_the_caller() {
    for session in TestSession::start_on_each_backend("") {
        session.run("logs", "").assert_rejected("no detached command");
        session.run("exec", "--detach --cwd /missing -- true").assert_rejected("/missing");
        assert_eq!(session.list_states(), json!([]));
        let output = session.run("exec", "--detach -- no-such-program");
        output.assert_exit_code(127).assert_stderr_contains("not found");
        session.run("wait", "99").assert_rejected("99");
    }
}

#[test]
fn stop_ends_a_detached_command_and_notifies_its_follower() {
    for session in TestSession::start_on_each_backend("") {
        session.detach("", "echo ready; sleep 300");
        let mut follower = session.start("logs", "--follow");
        follower.expect_line("ready");
        session.run("stop", "").assert_success();
        follower.finish().assert_exit_code(125).assert_stderr_contains("was stopped");
        session.workspace.wait_until_no_processes();
    }
}
