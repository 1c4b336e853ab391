//! Exit statuses, signals, timeouts, and the termination of a command's descendants.

use std::fs;
use std::path::Path;
use std::time::Duration;

use ravelin_tests::process::{CommandOutput, Process};
use ravelin_tests::wait_until;
use ravelin_tests::workspace::create_workspace_per_backend;
use rustix::process::Signal;

use crate::workloads::create_workspaces_with_and_without_denies;

/// Starts a process in a new session that ignores TERM, HUP and INT and keeps stdout open.
const DAEMON: &str = "setsid sh -c 'trap \"\" TERM HUP INT; touch up; sleep 300' &
    until test -e up; do sleep 0.01; done; rm up";

#[test]
fn exit_status_is_propagated() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace
            .run("", "exit 42")
            .assert_exit_code(42)
            .assert_report_eq("outcome", "exited")
            .assert_report_eq("code", 42);
        workspace.run("", "exit 125").assert_exit_code(125).assert_report_eq("outcome", "exited");
        workspace.run("", "(sh -c 'exit 9' &) | cat; exit 0").assert_success();
        workspace.run("", "(true &) | cat; exit 3").assert_exit_code(3);
        for signal in [libc::SIGTERM, libc::SIGSEGV, libc::SIGKILL] {
            let output = workspace.run("", &format!("kill -{signal} $$; sleep 300"));
            output
                .assert_exit_code(128 + signal)
                .assert_report_eq("outcome", "signaled")
                .assert_report_eq("signal", signal);
        }
    }
}

#[test]
fn exec_failure_exits_with_126_or_127() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace.write("plain", "echo ran");
        let run = |program| CommandOutput::capture(workspace.sandbox_command("").arg(program));
        run("no-such-program")
            .assert_exit_code(127)
            .assert_stderr_contains("no-such-program")
            .assert_report_eq("outcome", "exec-failed");
        run("./plain").assert_exit_code(126).assert_report_eq("outcome", "exec-failed");
        run("/usr").assert_exit_code(126);
        workspace.run_unsandboxed("chmod +x plain").assert_success();
        run("./plain").assert_stdout_eq("ran");
    }
}

#[test]
fn command_inherits_the_callers_streams_and_arguments() {
    for workspace in create_workspace_per_backend() {
        let mut running =
            workspace.start("", "readlink /proc/$$/fd/0 /proc/$$/fd/1 /proc/$$/fd/2; cat");
        for fd in 0..3 {
            assert_eq!(
                Path::new(&running.read_line()),
                running.process().read_link(&format!("fd/{fd}"))
            );
        }
        running.send_line("typed");
        running.finish().assert_stdout_eq("typed");
        let arguments = ["", "two words", "--help", "$HOME", &"x".repeat(100_000)];
        CommandOutput::capture(
            workspace.sandbox_command("").args(["printf", "%s,"]).args(arguments),
        )
        .assert_stdout_eq(&(arguments.join(",") + ","));
    }
}

#[test]
fn signals_are_forwarded_to_the_commands_handler() {
    let signals =
        [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
    for workspace in create_workspace_per_backend() {
        for signal in signals {
            let trap = format!("trap 'echo handled; exit 5' {}", signal.as_raw());
            let mut running = workspace.start("", &format!("{trap}; {DAEMON}; echo ready; wait"));
            running.expect_line("ready");
            running.process().send_signal(signal);
            running.expect_line("handled");
            running.finish().assert_exit_code(5);
            workspace.wait_until_no_processes();
        }
        let mut running = workspace.start("", "echo ready; exec sleep 300");
        running.expect_line("ready");
        running.process().send_signal(Signal::TERM);
        running.finish().assert_exit_code(143).assert_report_eq("outcome", "signaled");
    }
}

#[test]
fn daemons_are_terminated_before_run_returns() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace.run("", &format!("{DAEMON}; echo done")).assert_stdout_eq("done");
        let is_sleep = |process: &Process| process.read_command_line() == "sleep 300";
        assert!(!workspace.list_processes().iter().any(is_sleep), "{:?}", workspace.backend);
        workspace.wait_until_no_processes();
    }
}

#[test]
fn process_that_keeps_changing_its_pid_is_terminated() {
    for workspace in create_workspace_per_backend() {
        let program = "import os, time
end = time.time() + 90
while time.time() < end:
    if os.fork(): os._exit(0)
    os.setsid()";
        // The process keeps stdout open, so this returns only after it has been killed.
        workspace.run_python("", program).assert_success();
        workspace.wait_until_no_processes();
    }
}

#[test]
fn timeout_sends_term_and_keeps_the_output() {
    for workspace in create_workspace_per_backend() {
        let script = format!("trap 'echo saved; exit' TERM; {DAEMON}; echo started; wait");
        let output = workspace.run("--timeout 1s", &script);
        output
            .assert_exit_code(124)
            .assert_report_eq("outcome", "timeout")
            .assert_stderr_contains("ravelin:");
        output.assert_that(output.stdout == "started\nsaved\n", "all of the output");
        workspace.wait_until_no_processes();
        workspace.run("--timeout 5m", "echo quick").assert_stdout_eq("quick");
    }
}

#[test]
fn timeout_sends_term_to_a_process_whose_parent_exits_first() {
    for workspace in create_workspace_per_backend() {
        workspace.write("last", "trap 'echo saved; exit' TERM; sleep 300 & wait");
        let script = "for _ in $(seq 50); do sleep 300 & done
            setpriv --pdeathsig KILL sh -c 'sh last & wait' & wait";
        let output = workspace.run("--timeout 2s", script);
        output
            .assert_exit_code(124)
            .assert_that(output.stdout == "saved\n", "the handler's output");
    }
}

#[test]
fn timeout_kills_what_ignores_term_even_while_the_caller_is_stopped() {
    std::thread::scope(|scope| {
        for workspace in create_workspace_per_backend() {
            scope.spawn(move || {
                let mut running =
                    workspace.start("--timeout 1s", "trap '' TERM; echo ready; sleep 300");
                running.expect_line("ready");
                let shell = workspace.find_shell();
                running.process().send_signal(Signal::STOP);
                wait_until("the command is killed", || shell.read_command_line().is_empty());
                running.process().send_signal(Signal::CONT);
                running.finish().assert_exit_code(124);
            });
        }
    });
}

#[test]
fn resources_are_released_when_the_command_exits_or_the_caller_is_killed() {
    for workspace in create_workspaces_with_and_without_denies() {
        for is_caller_killed in [false, true] {
            let script = format!(
                "{DAEMON}; mkdir -p ~/locked/in; chmod 0 ~/locked; echo ~/locked; mktemp; read _ || true"
            );
            let mut running = workspace.start("", &script);
            let files = [running.read_line(), running.read_line()];
            if is_caller_killed {
                running.process().send_signal(Signal::KILL);
                running.wait().assert_exit_code(-9);
            } else {
                running.finish().assert_success();
            }
            workspace.wait_until_no_processes();
            assert!(
                !files.iter().any(|file| workspace.exists(file)),
                "{files:?} on {:?}",
                workspace.backend
            );
            let mounts = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
            assert!(!mounts.contains(&workspace.expand("$TOP")));
            assert!(workspace.list_directory(".").iter().all(|name| name == ".env"));
        }
    }
}

#[test]
fn caller_may_be_killed_at_any_moment() {
    let mut random = fastrand::Rng::with_seed(3);
    for workspace in create_workspaces_with_and_without_denies() {
        for _ in 0..25 {
            let running = workspace.start("", "setsid sleep 300 & sleep 300");
            std::thread::sleep(Duration::from_micros(random.u64(..15_000)));
            running.process().send_signal(Signal::KILL);
            running.wait();
        }
        workspace.wait_until_no_processes();
    }
}

#[test]
fn orphans_are_reaped_while_the_command_runs() {
    for workspace in create_workspace_per_backend() {
        let script = "for _ in $(seq 50); do
                orphan=$(true & echo $!)
                while test -e /proc/$orphan; do sleep 0.001; done
            done";
        workspace.run("", script).assert_success();
    }
}

#[test]
fn report_contains_resource_usage() {
    for workspace in create_workspace_per_backend() {
        let output = workspace.run_python("", "block = b'x' * (64 << 20)");
        let usage = output.assert_success().report["usage"].as_object().unwrap();
        let max_value = usage.values().filter_map(|value| value.as_u64()).max();
        output.assert_that(
            max_value > Some(64 << 20) && max_value < Some(256 << 20),
            "the memory, in bytes",
        );
    }
}
