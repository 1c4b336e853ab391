//! Sessions, which persist between commands: `start`, `exec`, `stop` and `ps`.

use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{Backend, SECRET, Workspace, select_backends};
use ravelin_tests::{CALLER, wait_until};
use rustix::process::Signal;

/// Runs `test` on each backend that has sessions.
fn run_on_each_backend(test: impl Fn(Backend)) {
    select_backends(&[Backend::Helper, Backend::Userns]).for_each(test);
}

/// A session that is named after its workspace, so that tests can share a machine.
struct TestSession {
    workspace: Workspace,
    name: String,
}

impl TestSession {
    fn unstarted(backend: Backend) -> Self {
        let workspace = Workspace::new(backend);
        Self { name: workspace.expand("$TOP").rsplit('/').next().unwrap().into(), workspace }
    }

    fn new(backend: Backend, flags: &str) -> Self {
        let session = Self::unstarted(backend);
        session.run_subcommand("start", flags).assert_success();
        session
    }

    fn run_subcommand(&self, subcommand: &str, arguments: &str) -> CommandOutput {
        CommandOutput::capture(
            &mut self.workspace.ravelin_command(&format!("{subcommand} {} {arguments}", self.name)),
        )
    }

    fn start_exec(&self, flags: &str, script: &str) -> RunningCommand {
        let mut exec =
            self.workspace.ravelin_command(&format!("exec {} {flags} -- sh -ec", self.name));
        RunningCommand::start(exec.arg(self.workspace.expand(script)))
    }

    fn exec(&self, script: &str) -> CommandOutput {
        self.start_exec("", script).finish()
    }

    fn is_listed_for(&self, workspace: &Workspace) -> bool {
        CommandOutput::capture(&mut workspace.ravelin_command("ps"))
            .assert_success()
            .stdout
            .contains(&self.name)
    }

    /// Counts the processes whose command line is `sleep SECONDS`.
    fn count_sleep_processes(&self, seconds: u32) -> usize {
        let arguments = format!("sleep {seconds}");
        self.workspace
            .list_processes()
            .iter()
            .filter(|process| process.read_command_line() == arguments)
            .count()
    }
}

#[test]
fn commands_share_files_loopback_and_background_processes_until_stop() {
    run_on_each_backend(|backend| {
        for flags in ["", "--deny .env"] {
            let session = TestSession::new(backend, flags);
            session
                .exec("echo 1 > /tmp/a; echo 2 > ~/b; echo 3 > /dev/shm/c; echo 4 > d")
                .assert_success();
            session.exec("cat /tmp/a ~/b /dev/shm/c d").assert_stdout_eq("1\n2\n3\n4");
            let server = "from socket import *
tcp, unix = create_server(('127.0.0.1', 8000)), create_server('server.sock', family=AF_UNIX)
open('/tmp/up', 'w')
for server in tcp, unix: server.accept()[0].send(b'served')
tcp.accept()";
            session.workspace.write("server.py", server);
            session
            .exec("python3 server.py > /dev/null 2>&1 & until test -e /tmp/up; do sleep 0.01; done")
            .assert_success();
            let client = "from socket import *
print(create_connection(('127.0.0.1', 8000)).recv(6).decode())
unix = socket(AF_UNIX); unix.connect('server.sock'); print(unix.recv(6).decode())";
            session.workspace.write("client.py", client);
            session.exec("python3 client.py").assert_stdout_eq("served\nserved");
            assert!(session.is_listed_for(&session.workspace));

            session.run_subcommand("stop", "").assert_success();
            assert_eq!(session.workspace.list_processes(), []);
            assert!(!session.is_listed_for(&session.workspace));
            session.exec("true").assert_rejected(&session.name);
            session.run_subcommand("start", "").assert_success();
            session.exec("test ! -e /tmp/a").assert_success();
        }
    });
}

#[test]
fn two_sessions_share_nothing() {
    run_on_each_backend(|backend| {
        let [one, other] = [(); 2].map(|()| TestSession::new(backend, ""));
        one.exec("echo > /tmp/mark; echo > mark").assert_success();
        other
            .exec(&one.workspace.expand("test ! -e /tmp/mark; test ! -e $TOP/work/mark"))
            .assert_success();
    });
}

#[test]
fn each_exec_is_confined_exactly_as_the_first() {
    run_on_each_backend(|backend| {
        let session = TestSession::unstarted(backend);
        session.workspace.write(".env", SECRET);
        session.workspace.write("$TOP/outside/key", SECRET);
        session.run_subcommand("start", "--deny .env --env MODE=test").assert_success();
        let inspect_script = "grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|SigIgn)' /proc/self/status
        readlink /proc/self/ns/*; ls /proc/self/fd; cat /proc/self/limits /proc/self/mountinfo; echo $MODE
        ! cat .env && ! cat ../outside/key && ! unshare --user true";
        let first = session.exec(inspect_script);
        first
            .assert_success()
            .assert_output_lacks(SECRET)
            .assert_that(first.stdout.ends_with("test\n"), "the variable");
        session.exec("ulimit -n 9; umask 777; cd /; export MODE=other").assert_success();
        session.exec(inspect_script).assert_stdout_eq(first.stdout.trim_end());

        let mut elsewhere = session
            .workspace
            .ravelin_command(&format!("exec {} -- cat key $TOP/outside/key", session.name));
        CommandOutput::capture(elsewhere.current_dir(session.workspace.path("$TOP/outside")))
            .assert_failure()
            .assert_output_lacks(SECRET);
        let widened = session.start_exec("--read $TOP/outside", "cat $TOP/outside/key").finish();
        widened.assert_exit_code(125).assert_output_lacks(SECRET);
    });
}

#[test]
fn each_exec_has_a_separate_status_and_denials() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "--deny .env");
        session.workspace.write(".env", SECRET);
        let mut waiting =
            session.start_exec("--report $TOP/reports/quiet", "echo ready; read _; exit 3");
        waiting.expect_line("ready");
        let denied = session.start_exec("--report $TOP/reports/denied", "cat .env").finish();
        denied
            .assert_exit_code(1)
            .assert_that(denied.report["denials"][0]["operation"] == "read", "its denial");
        session.exec("kill -TERM $$").assert_exit_code(143);
        session.run_subcommand("exec", "-- no-such-program").assert_exit_code(127);
        waiting.send_line("go");
        let quiet = waiting.finish();
        quiet
            .assert_exit_code(3)
            .assert_output_lacks(".env")
            .assert_that(quiet.report["denials"][0].is_null(), "no denial");
    });
}

#[test]
fn timeout_or_caller_exit_terminates_only_that_process_tree() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "");
        session.exec("sleep 301 > /dev/null 2>&1 &").assert_success();
        let script = "(setsid sleep 302 &); echo ready; sleep 302";
        session.start_exec("--timeout 300ms", script).finish().assert_exit_code(124);
        assert_eq!(
            [session.count_sleep_processes(301), session.count_sleep_processes(302)],
            [1, 0]
        );

        let mut running = session.start_exec("", script);
        running.expect_line("ready");
        running.process().send_signal(Signal::KILL);
        running.wait();
        assert_eq!(
            [session.count_sleep_processes(301), session.count_sleep_processes(302)],
            [1, 0]
        );
        session.exec("true").assert_success();
    });
}

#[test]
fn deny_applies_to_a_background_process_after_its_command_exits() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "--deny .env");
        session.workspace.write(".env", SECRET);
        session
            .exec("mkfifo go; (read _ < go; cat .env || echo denied) > log 2>/dev/null &")
            .assert_success();
        session.exec("echo > go").assert_success();
        wait_until("the background process has written its log", || {
            !session.workspace.read("log").is_empty()
        });
        assert_eq!(session.workspace.read("log"), "denied\n");
    });
}

#[test]
fn command_cannot_read_its_supervisor_or_evade_its_timeout_by_stopping_it() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "--deny .env");
        for attempt in [": < /proc/$p/mem", ": < /proc/$p/fd/0", "cat /proc/$p/environ"] {
            session.exec(&format!("p=$PPID; {attempt}")).assert_failure();
            session.exec(&format!("p=self; {attempt}")).assert_success();
        }
        session.exec("prlimit --nofile=0:0 --pid 1").assert_failure();
        let stop_supervisor =
            "trap '' TERM; while :; do kill -STOP $PPID || true; done 2>/dev/null";
        session
            .start_exec("--timeout 1h", stop_supervisor)
            .finish()
            .assert_exit_code(125)
            .assert_stderr_contains("killed");
        session.workspace.wait_until_no_processes();
        session.run_subcommand("start", "--deny .env").assert_success();
        let exhaust_fds = "prlimit --nofile=0:0 --pid $PPID || true; setsid sleep 302 & sleep 302";
        let output = session.start_exec("--timeout 200ms", exhaust_fds).finish();
        output.assert_that(output.code != 0, "a failure");
        wait_until("the child processes exit", || session.count_sleep_processes(302) == 0);
    });
}

#[test]
fn dev_stdout_of_an_exec_reaches_a_log_file() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "");
        let exec =
            format!("{:?} exec {} --", ravelin_tests::get_program_path("ravelin"), session.name);
        let script = format!("{exec} sh -c 'echo one; echo two >> /dev/stdout' >> ../outside/log");
        session
            .workspace
            .run_unsandboxed(&format!("{script}; cat ../outside/log"))
            .assert_stdout_eq("one\ntwo");
    });
}

#[test]
fn stop_terminates_a_running_command_and_notifies_its_caller() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "");
        let mut running = session.start_exec("", "trap '' TERM; echo ready; sleep 300");
        running.expect_line("ready");
        session.run_subcommand("stop", "").assert_success();
        let output = running.finish();
        output.assert_that(output.code != 0, "a failure");
        session.workspace.wait_until_no_processes();
    });
}

#[test]
fn only_the_owner_can_list_join_or_stop_a_session() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "");
        session.exec("echo mine > /tmp/mark").assert_success();
        // The dev machine's policy also authorizes this uid.
        let other = TestSession {
            workspace: Workspace::new_in("/srv", backend, 65534),
            name: session.name.clone(),
        };
        let root = TestSession {
            workspace: Workspace::new_in("/srv", backend, 0),
            name: session.name.clone(),
        };
        assert!(!other.is_listed_for(&other.workspace));
        for other_caller in [&other, &root] {
            other_caller.exec("cat /tmp/mark").assert_exit_code(125);
            other_caller.run_subcommand("stop", "").assert_exit_code(125);
        }
        other.run_subcommand("start", "").assert_success();
        other.exec("id -u; ls /tmp").assert_stdout_eq("65534");
        other.run_subcommand("stop", "").assert_success();
        session.exec("id -u; cat /tmp/mark").assert_stdout_eq(&format!("{CALLER}\nmine"));
    });
}

#[test]
fn session_name_must_be_unique_and_valid() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "");
        session.run_subcommand("start", "").assert_rejected(&session.name);
        for name in ["", "a\nb", "\x1b[2J", &"n".repeat(65), &"n".repeat(1000)] {
            CommandOutput::capture(session.workspace.ravelin_command("start").arg(name))
                .assert_rejected("name")
                .assert_output_lacks("\x1b");
        }
        let rejected = TestSession::unstarted(backend);
        rejected.run_subcommand("start", "--read $TOP/missing").assert_rejected("missing");
        rejected.run_subcommand("start", "").assert_success();
    });
}

#[test]
fn only_one_concurrent_start_with_the_same_name_succeeds() {
    run_on_each_backend(|backend| {
        let session = TestSession::unstarted(backend);
        let start = || {
            RunningCommand::start(
                &mut session.workspace.ravelin_command(&format!("start {}", session.name)),
            )
        };
        let mut codes = [(); 8].map(|()| start()).map(|running| running.finish().code);
        codes.sort_unstable();
        assert_eq!(codes, [0, 125, 125, 125, 125, 125, 125, 125]);
        let commands: Vec<_> =
            (0..20).map(|code| session.start_exec("", &format!("exit {code}"))).collect();
        for (code, running) in (0..).zip(commands) {
            running.finish().assert_exit_code(code);
        }
    });
}

#[test]
fn background_process_prevents_idle_timeout_and_termination_reason_is_reported() {
    run_on_each_backend(|backend| {
        for flags in ["", "--deny .env"] {
            let session = TestSession::new(backend, &format!("--idle 3s {flags}"));
            session
                .exec("(until test -e release; do sleep 0.2; done) >/dev/null 2>&1 &")
                .assert_success();
            std::thread::sleep(std::time::Duration::from_secs(4));
            session.exec("touch release").assert_success();
            wait_until("the session terminates", || !session.is_listed_for(&session.workspace));
            session.workspace.wait_until_no_processes();
            session.exec("true").assert_rejected("idle timeout");
        }
        let session = TestSession::new(backend, "");
        session.run_subcommand("stop", "").assert_success();
        session.exec("true").assert_rejected("was stopped");
    });
}

#[test]
fn background_process_that_exits_during_its_commands_check_is_checked_too() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "");
        // The check has listed the files by the time that it moves the first of them.
        let script = "mkdir .vscode; (cd .vscode; touch $(seq 1000))
            (until test -e .vscode.quarantined; do :; done; echo planted > .envrc) >/dev/null 2>&1 &";
        session.exec(script);
        wait_until("`.envrc` is quarantined", || session.workspace.exists(".envrc.quarantined"));
        session.run_subcommand("stop", "").assert_success();
        assert!(!session.workspace.exists(".envrc"));
    });
}

#[test]
fn each_command_is_checked_against_the_files_at_its_own_start() {
    run_on_each_backend(|backend| {
        let session = TestSession::new(backend, "");
        for index in 0..3 {
            let directory = format!("project{index}");
            session.exec(&format!("mkdir -p {directory}/nested")).assert_success();
            session.exec("true").assert_success();
            session.workspace.write(&format!("{directory}/.envrc"), "host");
            session.exec(&format!("touch {directory}/file")).assert_success();
            assert!(!session.workspace.exists(&format!("{directory}/.envrc.quarantined")));
            session
                .exec(&format!("echo planted | tee {directory}/.envrc {directory}/nested/.envrc"));
            assert_eq!(session.workspace.read(&format!("{directory}/.envrc")), "host");
            assert!(!session.workspace.exists(&format!("{directory}/nested/.envrc")));
        }
        session.run_subcommand("stop", "").assert_success();
    });
}

#[test]
fn command_is_under_the_seccomp_filter_with_and_without_the_broker() {
    run_on_each_backend(|backend| {
        for flags in ["", "--deny .env"] {
            let session = TestSession::new(backend, flags);
            for script in ["unshare --user true", "touch file; chown 12345 file"] {
                session.exec(script).assert_failure().assert_stderr_contains("not permitted");
            }
            session.run_subcommand("stop", "").assert_success();
        }
    });
}
