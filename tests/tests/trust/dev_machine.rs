//! `scripts/dev-machine`.

use std::fs;
use std::path::Path;
use std::process::Command;

use ravelin_tests::machine::Machine;
use ravelin_tests::{CALLER, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::{
    assert_error_contains, assert_trusted, build_policy_requiring, build_simulator_policy,
    caller_command, run_command, run_shell,
};

fn is_alive(pid: Pid) -> bool {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid()));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn default_policy_lets_a_developer_try_everything() {
    let machine = Machine::start("");
    let trust = assert_trusted(&machine);
    assert!([1000, 65534, CALLER].iter().all(|uid| trust.callers.uids.contains(uid)));
    assert_eq!(trust.allows.write, ["/"]);
}

#[test]
fn restart_replaces_the_helper_and_dead_processes_and_stop_terminates_all() {
    let machine = Machine::start(&build_simulator_policy(1));
    let pids = || ["helper", "swtpm", "egress"].map(|name| machine.pid(name));
    let first = pids();
    assert_error_contains(run_command(&mut machine.script_command("start")), "running already");
    run_shell(&machine, "rm etc/policy");
    machine.restart();
    assert_error_contains(machine.query_trust(), "is missing");
    assert_eq!(first.map(is_alive), [false, true, true]);
    kill_process(first[2], Signal::KILL).unwrap();
    wait_until("egress exits", || !is_alive(first[2]));
    machine.restart();
    let second = pids();
    assert_eq!(second.map(is_alive), [true; 3]);
    run_command(&mut machine.script_command("stop")).unwrap();
    assert_eq!(second.map(is_alive), [false; 3]);
    run_command(&mut machine.script_command("start")).unwrap();
    assert_trusted(&machine);
}

#[test]
fn failed_start_leaves_nothing_running() {
    let machine = Machine::start(&build_simulator_policy(1));
    run_command(&mut machine.script_command("stop")).unwrap();
    let file = machine.directory().join("gce.toml");
    fs::write(&file, build_policy_requiring(1, "platform = 'gce'")).unwrap();
    assert_error_contains(
        run_command(machine.script_command("start").arg("--policy").arg(file)),
        "expected gce",
    );
    let working_directories =
        fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path().join("cwd").read_link());
    assert!(
        !working_directories.flatten().any(|directory| directory.starts_with(machine.directory()))
    );
}

#[test]
fn other_users_cannot_reach_the_tpm() {
    let machine = Machine::start(&build_simulator_policy(1));
    let enter = [format!("--net={}", machine.tpm_namespace().display()), "true".into()];
    run_command(Command::new("nsenter").args(&enter)).unwrap();
    assert_error_contains(
        run_command(caller_command(Path::new("nsenter")).args(&enter)),
        "Permission denied",
    );
    assert_ne!(machine.tpm_namespace().read_link().ok(), fs::read_link("/proc/self/ns/net").ok());
}
