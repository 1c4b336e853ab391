//! Runs whose helper or supervisor is stopped or killed.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::Process;
use ravelin_tests::wait_until;
use ravelin_tests::workspace::{Backend, Workspace, create_workspace_per_backend};
use rustix::process::Signal;

use crate::background::Session;

/// Keeps a process stopped until it is dropped.
struct StoppedProcess(Process);

impl StoppedProcess {
    fn new(process: Process) -> Self {
        process.send_signal(Signal::STOP);
        Self(process)
    }
}

impl Drop for StoppedProcess {
    fn drop(&mut self) {
        self.0.send_signal(Signal::CONT);
    }
}

/// Returns the parent of the running script's shell.
fn find_supervisor(workspace: &Workspace) -> Process {
    workspace.find_shell().parent().unwrap()
}

#[test]
fn outcome_is_lost_when_the_helper_dies_and_rejected_when_it_is_absent() {
    let machine = Machine::start("");
    for signal in [Signal::KILL, Signal::TERM] {
        machine.restart();
        let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
        let session = Session::start(workspace, "");
        let script = "echo ready; sleep 300";
        let run = session.workspace.start("", script);
        let exec = session.spawn_script("--report $TOP/reports/exec", script);
        let mut commands = [run, exec];
        commands.iter_mut().for_each(|command| command.expect_line("ready"));
        Process(machine.helper_pid()).send_signal(signal);
        for command in commands {
            command
                .finish()
                .assert_exit_code(125)
                .assert_report_eq("outcome", "lost")
                .assert_report_eq("code", 125);
        }
        session.workspace.wait_until_no_processes();
        wait_until("the helper has exited", || {
            Process(machine.helper_pid()).read_command_line().is_empty()
        });
        session.workspace.run("", "touch ran").assert_report_eq("outcome", "refused");
        assert!(!session.workspace.exists("ran"));
    }
}

#[test]
fn outcome_is_lost_when_the_supervisor_is_killed() {
    for workspace in create_workspace_per_backend() {
        let mut running = workspace.start("", "echo ready; read _");
        running.expect_line("ready");
        find_supervisor(&workspace).send_signal(Signal::KILL);
        running.wait().assert_exit_code(125).assert_report_eq("outcome", "lost");
    }
}

#[test]
fn timeout_kills_the_command_of_a_stopped_supervisor() {
    std::thread::scope(|scope| {
        for workspace in create_workspace_per_backend() {
            scope.spawn(move || {
                let script = "trap '' TERM; setsid sleep 300 & echo ready; read _";
                let mut running = workspace.start("--timeout 3s", script);
                running.expect_line("ready");
                let _supervisor = StoppedProcess::new(find_supervisor(&workspace));
                running.wait().assert_exit_code(124).assert_report_eq("outcome", "timeout");
                workspace.wait_until_no_processes();
            });
        }
    });
}

#[test]
fn timeout_is_enforced_while_the_helper_is_stopped_and_no_command_starts_late() {
    let machine = Machine::start("");
    let session = Session::start(Workspace::new(Backend::Helper).with_machine(&machine), "");
    let workspace = &session.workspace;
    let mut running = workspace.start("--timeout 3s", "echo ready; read _");
    running.expect_line("ready");
    let shell = workspace.find_shell();
    let _supervisor = StoppedProcess::new(find_supervisor(workspace));
    let helper = StoppedProcess::new(Process(machine.helper_pid()));

    let run = workspace.start("--timeout 1s", "touch late");
    let exec = session.spawn_script("--timeout 1s --report $TOP/reports/exec", "touch late");
    for command in [running, run, exec] {
        command.wait().assert_exit_code(124).assert_report_eq("outcome", "timeout");
    }
    assert_eq!(shell.read_command_line(), "");

    drop(helper);
    workspace.run("", "true").assert_success();
    session.spawn_script("", "true").finish().assert_success();
    assert!(!workspace.exists("late"));
}
