//! The attestation decision, against swtpm: policies, enrollment, tampering, secrets, faults and
//! clouds.

mod administration;
mod attestation;
// Only a debug build of the helper accepts test roots.
#[cfg(debug_assertions)]
mod clouds;
mod dev_machine;
mod enrollment;
mod faults;
mod policies;
mod secrets;
mod tamper;
mod tpm_fairness;
mod tpm_proxy;
mod vault_migration;

use std::fmt::Debug;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output};

use ravelin_proto::status::Trust;
use ravelin_tests::CALLER;
use ravelin_tests::machine::Machine;

/// Returns a policy that requires the simulator platform.
fn build_simulator_policy(serial: u64) -> String {
    build_policy_requiring(serial, "platform = 'simulator'")
}

fn build_policy_requiring(serial: u64, requires: &str) -> String {
    format!(
        "name = 'acme'\nserial = {serial}\n[kind.dev]\ncallers.uids = [{CALLER}]\n\
         [kind.dev.requires]\n{requires}\n[kind.dev.allows]\nread = ['/usr']\n"
    )
}

/// Reloads the helper, and returns its new attestation result.
fn reload_and_query(machine: &Machine) -> Result<Trust, String> {
    machine.reload();
    machine.query_trust()
}

/// Runs `ravelin run` with `arguments` as the caller.
fn run_sandbox(machine: &Machine, arguments: &[&str]) -> Result<String, String> {
    run_command(
        client_command(machine).args(["run", "--read", "/usr", "--cwd", "/usr"]).args(arguments),
    )
}

/// Builds a `ravelin` command that runs as the machine's caller.
fn client_command(machine: &Machine) -> Command {
    let mut command = caller_command(&machine.program("ravelin"));
    command.env("RAVELIN_SOCKET", machine.socket());
    command
}

/// Builds a `ravelin` command for an external verifier, which runs in the machine's directory with
/// the same test roots as its helper.
fn verifier_command(machine: &Machine) -> Command {
    let roots = fs::read_to_string(machine.directory().join("tpm/test-roots")).unwrap_or_default();
    let mut command = Command::new(machine.program("ravelin"));
    command.env("RAVELIN_TEST_ROOTS", roots).current_dir(machine.directory());
    command
}

fn caller_command(program: &Path) -> Command {
    let mut command = Command::new("setpriv");
    command.args([format!("--reuid={CALLER}"), format!("--regid={CALLER}")]);
    command.arg("--clear-groups").arg(program).current_dir("/").env("HOME", "/home/caller");
    command
}

/// Reloads the helper, and asserts that it is trusted and that a spawn succeeds.
#[track_caller]
fn assert_trusted(machine: &Machine) -> Trust {
    let trust = reload_and_query(machine).unwrap();
    assert_eq!(run_sandbox(machine, &["--", "echo", "ran"]).unwrap(), "ran\n");
    trust
}

/// Reloads the helper, and asserts that its status and a spawn both fail with `expected`.
#[track_caller]
fn assert_untrusted(machine: &Machine, expected: &str) {
    assert_error_contains(reload_and_query(machine), expected);
    assert_error_contains(run_sandbox(machine, &["--", "echo", "ran"]), expected);
}

#[track_caller]
fn assert_error_contains(result: Result<impl Debug, String>, expected: &str) {
    let reason = result.expect_err(expected);
    assert!(reason.contains(expected), "{reason:?} lacks {expected:?}");
}

/// Returns the command's stdout, or its stderr as the error if it fails.
fn run_command(command: &mut Command) -> Result<String, String> {
    output_to_result(command.output().unwrap())
}

fn output_to_result(output: Output) -> Result<String, String> {
    let to_string = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() {
        Ok(to_string(&output.stdout))
    } else {
        Err(to_string(&output.stderr))
    }
}

/// Runs the helper in the machine's directory.
fn run_helper(machine: &Machine, arguments: &str) -> Result<String, String> {
    run_command(
        machine
            .helper_command()
            .args(arguments.split_whitespace())
            .current_dir(machine.directory()),
    )
}

/// Signs a policy and enrolls under it, with any further options.
fn enroll(machine: &Machine, policy: &str, options: &str) -> Result<String, String> {
    fs::write(machine.directory().join("signed"), machine.sign(policy)).unwrap();
    run_helper(machine, &format!("enroll --policy signed --kind dev {options}"))
}

/// Connects the machine to the TPM that listens in the network namespace `namespace`.
fn connect_tpm(machine: &Machine, namespace: &Path) {
    let temporary_path = machine.directory().join("tpm/net.new");
    let symlink_path = machine.directory().join("tpm/net");
    symlink(namespace, &temporary_path).unwrap();
    fs::rename(temporary_path, symlink_path).unwrap();
}

/// Runs `script` in the machine's directory, as a user with write access to the configuration
/// could.
#[track_caller]
fn run_shell(machine: &Machine, script: &str) -> String {
    run_command(Command::new("sh").args(["-ec", script]).current_dir(machine.directory())).unwrap()
}

/// Puts the TPM in lockout: lowers its limit to one failure, uses a password, and cuts the power.
fn trigger_lockout(machine: &Machine) {
    machine.run_tpm2("dictionarylockout --setup-parameters -n 1 -t 1000 -l 1000");
    machine.run_tpm2("nvdefine 0x1000001 -s 384 -a authread|authwrite");
    machine.run_tpm2("nvwrite 0x1000001 -i swtpm.pid");
    machine.reset_tpm();
    let properties = String::from_utf8(machine.run_tpm2("getcap properties-variable")).unwrap();
    assert!(properties.lines().any(|line| line.contains("inLockout") && line.ends_with('1')));
}
