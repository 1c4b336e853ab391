//! An injected TPM or disk failure causes a clear error, and leaves the enrollment intact.

use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use ravelin_tests::machine::Machine;
use ravelin_tests::wait_until;
use rustix::process::{Signal, kill_process};

use crate::enrollment::set_enroll_parameter;
use crate::secrets::{add_secret, build_secret_policy, run_with_secret};
use crate::tpm_proxy::{NV_DEFINE, NV_WRITE, TpmProxy, build_message, forward, get_message_code};
use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_simulator_policy, connect_tpm,
    enroll, reload_and_query, run_command, run_helper, run_shell, trigger_lockout,
};

#[test]
fn slow_tpm_is_waited_for() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    let _proxy = TpmProxy::new(&machine, |command| {
        thread::sleep(Duration::from_millis(100));
        forward(&command)
    });
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn hung_tpm_is_untrusted_until_it_resumes() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    kill_process(machine.pid("swtpm"), Signal::STOP).unwrap();
    let decision = reload_and_query(&machine);
    kill_process(machine.pid("swtpm"), Signal::CONT).unwrap();
    assert_error_contains(decision, "TPM");
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn missing_tpm_is_untrusted_until_it_returns_and_needs_no_reload() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    let proxy = TpmProxy::new(&machine, |_| None);
    assert_untrusted(&machine, "the TPM did not");
    drop(proxy);
    connect_tpm(&machine, &machine.directory().join("nothing"));
    assert_untrusted(&machine, "no TPM at");
    assert_error_contains(run_helper(&machine, "unenroll"), "no TPM at");
    connect_tpm(&machine, &machine.tpm_namespace());
    wait_until("the helper tries again", || machine.query_trust().as_ref() == Ok(&before));
}

#[test]
fn tpm_in_failure_mode_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    let proxy = TpmProxy::new(&machine, |_| Some(build_message(0x8001, 0x101, &[])));
    assert_untrusted(&machine, "the TPM did not");
    drop(proxy);
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn power_cuts_cause_no_lockout_and_a_lockout_stops_nothing() {
    let machine = Machine::start(&build_secret_policy(1));
    add_secret(&machine, "TOKEN", "dummy-4f1d-value").unwrap();
    for _ in 0..5 {
        run_with_secret(&machine, "TOKEN").unwrap();
        machine.reset_tpm();
        assert_trusted(&machine);
    }
    let properties = String::from_utf8(machine.run_tpm2("getcap properties-variable")).unwrap();
    assert!(properties.contains("LOCKOUT_COUNTER: 0x0\n"), "{properties}");
    trigger_lockout(&machine);
    machine.install(&build_secret_policy(2));
    assert_eq!(assert_trusted(&machine).policy.serial, 2);
    run_with_secret(&machine, "TOKEN").unwrap();
}

#[test]
fn disabled_hierarchy_is_not_reported_as_unenrolled() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    machine.run_tpm2("hierarchycontrol -C o shEnable clear");
    assert_untrusted(&machine, "switched off");
    machine.reset_tpm();
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn policy_that_cannot_be_recorded_is_not_used() {
    let machine = Machine::start(&build_simulator_policy(1));
    let proxy = TpmProxy::new(&machine, |command| match get_message_code(&command) {
        NV_WRITE => Some(build_message(0x8001, 0x923, &[])),
        _ => forward(&command),
    });
    // A decision under the recorded policy does not write NV memory.
    assert_trusted(&machine);
    machine.install(&build_simulator_policy(2));
    assert_untrusted(&machine, "did not write NV");
    drop(proxy);
    assert_eq!(assert_trusted(&machine).policy.serial, 2);
}

#[test]
fn full_nv_memory_is_reported_at_enrollment() {
    let machine = Machine::start(&build_simulator_policy(1));
    run_helper(&machine, "unenroll").unwrap();
    let proxy = TpmProxy::new(&machine, |command| match get_message_code(&command) {
        NV_DEFINE => Some(build_message(0x8001, 0x14b, &[])),
        _ => forward(&command),
    });
    assert_error_contains(enroll(&machine, &build_simulator_policy(1), ""), "NV memory is full");
    drop(proxy);
    enroll(&machine, &build_simulator_policy(1), "").unwrap();
    assert_trusted(&machine);
}

#[test]
fn full_disk_fails_a_change_and_keeps_the_previous_state() {
    let machine = Machine::start(&build_secret_policy(1));
    add_secret(&machine, "TOKEN", "dummy-4f1d-value").unwrap();
    let before = assert_trusted(&machine);
    fs::write(machine.directory().join("signed"), machine.sign(&build_secret_policy(2))).unwrap();
    let script = "mkdir disk; mount -t tmpfs -o size=8k full disk; cp -a etc state disk
                  mount --bind disk/etc etc; mount --bind disk/state state
                  ! \"$@\" enroll --policy signed --kind dev 2>&1
                  echo dummy-4f1d-value | { ! \"$@\" secret add OTHER 2>&1; }
                  \"$@\" secret list; ls etc state; cmp etc/policy before";
    run_shell(&machine, "cp etc/policy before");
    let mut unshare = Command::new("unshare");
    let helper = machine.helper_command();
    unshare.args(["--mount", "sh", "-ec", script, "-"]).current_dir(machine.directory());
    let printed = run_command(unshare.arg(helper.get_program()).args(helper.get_args())).unwrap();
    assert_eq!(printed.matches("No space left on device").count(), 2, "{printed}");
    assert!(printed.ends_with("\nTOKEN\netc:\npolicy\n\nstate:\nsecrets\n"), "{printed}");
    assert_eq!(assert_trusted(&machine), before);
    run_with_secret(&machine, "TOKEN").unwrap();
}

/// Emulates a TPM that loses power at its `step`th command, and then calls `on_power_loss`. If that
/// command is an NV write, half of the data is written.
fn emulate_power_loss(
    machine: &Machine,
    step: usize,
    on_power_loss: impl Fn() + Send + 'static,
) -> TpmProxy<'_> {
    let mut command_count = 0;
    TpmProxy::new(machine, move |mut command| {
        command_count += 1;
        if command_count < step {
            return forward(&command);
        }
        if command_count == step && get_message_code(&command) == NV_WRITE {
            let offset = command.len() - 2;
            command[offset - 192..offset].fill(0xff);
            forward(&command);
        }
        on_power_loss();
        None
    })
}

/// Runs the helper with `arguments`, and kills it at its `step`th TPM command. Returns whether it
/// succeeded before that.
fn run_until_step(machine: &Machine, step: usize, arguments: &str) -> bool {
    let (sender, receiver) = mpsc::channel();
    let _proxy = emulate_power_loss(machine, step, move || {
        receiver.try_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
    });
    // Without the socket the command cannot trigger a reload, whose TPM commands would be counted
    // too.
    run_shell(machine, "mv socket socket.hidden");
    let mut command = machine.helper_command();
    command.args(arguments.split(' ')).current_dir(machine.directory()).stderr(Stdio::null());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    sender.send(rustix::process::Pid::from_child(&child)).unwrap();
    let _ = std::io::Write::write_all(&mut child.stdin.take().unwrap(), b"dummy-4f1d-value");
    let status = child.wait().unwrap();
    run_shell(machine, "mv socket.hidden socket");
    status.success()
}

/// Calls `run_step` with 1, 2, 3 and so on until it returns true. Asserts that this takes over 10
/// steps.
fn for_each_step(mut run_step: impl FnMut(usize) -> bool) {
    let steps = (1..200).find(|step| run_step(*step)).unwrap();
    assert!(steps > 10, "{steps}");
}

#[test]
fn enrollment_is_atomic_under_a_crash_at_each_step() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    run_shell(&machine, "cp etc/policy signed");
    for_each_step(|step| {
        run_helper(&machine, "unenroll").unwrap();
        run_shell(&machine, "rm etc/policy");
        let completed = run_until_step(&machine, step, "enroll --policy signed --kind dev");
        match reload_and_query(&machine) {
            Ok(trust) => assert_eq!(trust, before),
            rejection => assert_error_contains(rejection, "not enrolled"),
        }
        run_helper(&machine, "enroll --policy signed --kind dev").unwrap();
        assert_eq!(reload_and_query(&machine).as_ref(), Ok(&before), "{step}");
        completed
    });
}

#[test]
fn kernel_parameter_enrollment_recovers_from_a_crash_at_each_step() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    for_each_step(|step| {
        // The reload after `unenroll` must not enroll the machine yet.
        run_shell(&machine, "rm -f tpm/cmdline");
        run_helper(&machine, "unenroll").unwrap();
        set_enroll_parameter(&machine, &format!("{},acme,dev,1", before.policy.owner));
        let proxy = emulate_power_loss(&machine, step, || ());
        let completed = reload_and_query(&machine)
            .inspect_err(|reason| assert!(reason.contains("TPM")))
            .is_ok();
        drop(proxy);
        assert_eq!(reload_and_query(&machine).as_ref(), Ok(&before), "{step}");
        completed
    });
}

#[test]
fn unenrollment_is_atomic_under_a_crash_at_each_step() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    for_each_step(|step| {
        let completed = run_until_step(&machine, step, "unenroll");
        match reload_and_query(&machine) {
            Ok(trust) => assert_eq!((&trust, completed), (&before, false)),
            rejection => assert_error_contains(rejection, "not enrolled"),
        }
        run_helper(&machine, "enroll --policy etc/policy --kind dev").unwrap();
        completed
    });
}

#[test]
fn crash_at_each_step_of_a_policy_update_keeps_the_enrollment_and_allows_no_rollback() {
    let machine = Machine::start(&build_simulator_policy(1));
    for_each_step(|step| {
        let old = build_simulator_policy(step as u64);
        let new = build_simulator_policy(step as u64 + 1);
        machine.install(&new);
        let proxy = emulate_power_loss(&machine, step, || ());
        let used = reload_and_query(&machine)
            .inspect_err(|reason| assert!(reason.contains("TPM"), "{reason}"))
            .is_ok();
        drop(proxy);
        machine.reset_tpm();
        machine.install(&old);
        match reload_and_query(&machine) {
            Ok(_) => assert!(!used, "{step}"),
            rejection => assert_error_contains(rejection, "rolled back"),
        }
        machine.install(&new);
        assert_eq!(reload_and_query(&machine).unwrap().policy.serial, step as u64 + 1);
        machine.install(&old);
        assert_error_contains(reload_and_query(&machine), "rolled back");
        used
    });
}

#[test]
fn crash_at_each_step_of_sealing_loses_no_secret() {
    let machine = Machine::start(&build_simulator_policy(1));
    add_secret(&machine, "KEPT", "dummy-4f1d-value").unwrap();
    for_each_step(|step| {
        let completed = run_until_step(&machine, step, "secret add NEW");
        match &*run_helper(&machine, "secret list").unwrap() {
            "KEPT\nNEW\n" => _ = run_helper(&machine, "secret remove NEW").unwrap(),
            listed => assert_eq!((listed, completed), ("KEPT\n", false)),
        }
        completed
    });
    assert_trusted(&machine);
}

/// Emulates a TPM whose NV writes fail once the vault file has been replaced.
fn fail_writes_after_vault_update(machine: &Machine) -> TpmProxy<'_> {
    let path = machine.directory().join("state/secrets");
    let before = fs::read(&path).unwrap();
    TpmProxy::new(machine, move |command| {
        let replaced = fs::read(&path).unwrap() != before;
        if replaced && get_message_code(&command) == NV_WRITE { None } else { forward(&command) }
    })
}

#[test]
fn interrupted_change_cannot_restore_a_removed_secret() {
    let machine = Machine::start(&build_simulator_policy(1));
    for name in ["FIRST", "SECOND"] {
        add_secret(&machine, name, "dummy-4f1d-value").unwrap();
    }
    run_shell(&machine, "cp state/secrets whole");
    let proxy = fail_writes_after_vault_update(&machine);
    assert_error_contains(add_secret(&machine, "NEW", "dummy-4f1d-value"), "did not write NV");
    drop(proxy);
    run_shell(&machine, "mv state/secrets ahead; cp whole state/secrets");
    run_helper(&machine, "secret remove FIRST").unwrap();
    run_shell(&machine, "mv state/secrets whole; cp ahead state/secrets");
    assert_error_contains(run_helper(&machine, "secret list"), "rolled back");

    run_shell(&machine, "cp whole state/secrets");
    let proxy = fail_writes_after_vault_update(&machine);
    assert_error_contains(run_helper(&machine, "secret remove SECOND"), "did not write NV");
    drop(proxy);
    assert_error_contains(run_helper(&machine, "secret remove SECOND"), "no secret");
    run_shell(&machine, "cp whole state/secrets");
    assert_error_contains(run_helper(&machine, "secret list"), "rolled back");
}
