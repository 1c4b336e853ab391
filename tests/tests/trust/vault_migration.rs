//! A cloned TPM cannot unseal a vault. Version 1 vaults are migrated to have the same protection.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ravelin_tests::get_source_root;
use ravelin_tests::machine::Machine;

use crate::secrets::{add_secret, build_secret_policy, run_with_secret};
use crate::tpm_proxy::{CREATE_PRIMARY, NV_WRITE, TpmProxy, UNSEAL, forward, get_message_code};
use crate::{
    assert_error_contains, assert_untrusted, build_simulator_policy, client_command, enroll,
    run_helper, run_shell,
};

const RECORD_INDICES: [u32; 2] = [0x0180_5256, 0x0180_5257];
const RECORD_BODY_SIZE: usize = 352;
/// The size and algorithm that start the attestation key's name in a record.
const KEY_NAME_PREFIX: [u8; 3] = [34, 0x00, 0x0b];
const FIXTURE_NAMES: &str = "OTHER\nTOKEN\n";

/// Gives the TPM a new identity as OpenHCL does for a VM made from a snapshot: the endorsement
/// and platform seeds change, and the owner's seed and the NV indices stay.
pub fn clone_tpm(machine: &Machine) {
    machine.run_tpm2("changeeps");
    machine.run_tpm2("changepps");
}

/// Restores the TPM state, policy and vault that release 0.1.0 wrote. No decision follows.
fn restore_fixture(machine: &Machine) {
    let fixture = get_source_root().join("tests/tests/trust/version-1");
    for (name, directory) in [("tpm2-00.permall", "tpm"), ("policy", "etc"), ("secrets", "state")] {
        fs::copy(fixture.join(name), machine.directory().join(directory).join(name)).unwrap();
    }
    machine.reset_tpm();
}

#[track_caller]
fn assert_trusted_after_reload(machine: &Machine) {
    machine.reload();
    // The exit code would also reflect a vault that does not open.
    let output = client_command(machine).args(["status", "--json"]).output().unwrap();
    let status: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(status["trusted"], true, "{status}");
}

fn read_vault(machine: &Machine) -> Vec<u8> {
    fs::read(machine.directory().join("state/secrets")).unwrap()
}

fn read_records(machine: &Machine) -> [Vec<u8>; 2] {
    RECORD_INDICES.map(|index| machine.run_tpm2(&format!("nvread {index}")))
}

/// The offset in `record` of the salt, which follows the owner, two names and the key's name.
fn find_salt(record: &[u8]) -> usize {
    let kind_offset = 36 + 1 + record[36] as usize;
    let key_offset = kind_offset + 1 + record[kind_offset] as usize;
    assert_eq!(record[key_offset..][..3], KEY_NAME_PREFIX);
    key_offset + 35
}

/// Does what root on a clone could, to leave only the TPM's own checks: writes `record` back with
/// the name of this TPM's attestation key, and with the lowest generation.
fn adopt_record(machine: &Machine, mut record: Vec<u8>) {
    run_shell(machine, "mv socket socket.hidden");
    run_helper(machine, "enroll --policy etc/policy --kind dev").unwrap();
    run_shell(machine, "mv socket.hidden socket");
    let salt_offset = find_salt(&record);
    let key_name = salt_offset - 34..salt_offset;
    record[key_name.clone()].copy_from_slice(&read_records(machine)[0][key_name]);
    // The salt, a one-byte serial and the policy's hash precede the generation.
    record[salt_offset + 32 + 1 + 32] = 1;
    let checksum = ravelin_evidence::sha256(&record[..RECORD_BODY_SIZE]);
    record[RECORD_BODY_SIZE..].copy_from_slice(&checksum);
    fs::write(machine.directory().join("record"), record).unwrap();
    for index in RECORD_INDICES {
        machine.run_tpm2(&format!("nvwrite {index} -i record"));
    }
}

/// Clones the TPM, and adopts the record that the clone inherits.
fn clone_and_adopt(machine: &Machine) {
    let [record, _] = read_records(machine);
    clone_tpm(machine);
    for index in RECORD_INDICES {
        machine.run_tpm2(&format!("nvundefine {index}"));
    }
    adopt_record(machine, record);
}

#[test]
fn clone_cannot_unseal_the_vault_even_with_a_rewritten_record() {
    let machine = Machine::start(&build_secret_policy(1));
    add_secret(&machine, "TOKEN", "dummy-4f1d-value").unwrap();
    clone_and_adopt(&machine);
    assert_trusted_after_reload(&machine);
    assert_error_contains(run_helper(&machine, "secret list"), "sealed by another TPM");
    assert!(read_vault(&machine).starts_with(b"RVSECRET\x02\x00"));
}

#[test]
fn cleared_tpm_cannot_unseal_the_vault_even_with_its_record_restored() {
    let machine = Machine::start(&build_secret_policy(1));
    add_secret(&machine, "TOKEN", "dummy-4f1d-value").unwrap();
    let [record, _] = read_records(&machine);
    machine.run_tpm2("clear");
    adopt_record(&machine, record);
    assert_error_contains(run_helper(&machine, "secret list"), "sealed by another TPM");
}

#[test]
fn clone_is_detected_and_can_be_unenrolled_without_force() {
    let machine = Machine::start(&build_simulator_policy(1));
    restore_fixture(&machine);
    let vault = read_vault(&machine);
    clone_tpm(&machine);
    assert_error_contains(run_helper(&machine, "secret list"), "as in a clone");
    assert_error_contains(add_secret(&machine, "NEW", "dummy-4f1d-value"), "as in a clone");
    assert_untrusted(&machine, "as in a clone");
    assert_eq!(read_vault(&machine), vault);
    run_helper(&machine, "unenroll").unwrap();
    enroll(&machine, &build_simulator_policy(1), "").unwrap();
    assert_eq!(run_helper(&machine, "secret list").unwrap(), "");
}

#[test]
fn first_decision_migrates_and_then_neither_file_opens_on_a_clone() {
    let machine = Machine::start(&build_simulator_policy(1));
    restore_fixture(&machine);
    run_shell(&machine, "cp state/secrets retained");
    assert_trusted_after_reload(&machine);
    let vault = read_vault(&machine);
    let records = read_records(&machine);
    assert!(vault.starts_with(b"RVSECRET\x02\x00"));
    assert_eq!(run_helper(&machine, "secret list").unwrap(), FIXTURE_NAMES);
    // The fixture's values are shorter than `secret add` now accepts.
    run_with_secret(&machine, "TOKEN").unwrap();
    assert_trusted_after_reload(&machine);
    assert_eq!((read_vault(&machine), read_records(&machine)), (vault, records));

    clone_and_adopt(&machine);
    assert_error_contains(run_helper(&machine, "secret list"), "sealed by another TPM");
    run_shell(&machine, "cp retained state/secrets");
    assert_error_contains(run_helper(&machine, "secret list"), "before its migration");
}

/// The documented limit. It also shows that `clone_and_adopt` defeats every check in software.
#[test]
fn clone_from_before_the_migration_can_still_unseal_version_1() {
    let machine = Machine::start(&build_simulator_policy(1));
    restore_fixture(&machine);
    clone_and_adopt(&machine);
    assert_eq!(run_helper(&machine, "secret list").unwrap(), FIXTURE_NAMES);
}

#[test]
fn migration_that_cannot_write_its_file_changes_nothing_and_keeps_the_decision() {
    let machine = Machine::start(&build_simulator_policy(1));
    restore_fixture(&machine);
    let before = (read_vault(&machine), read_records(&machine));
    run_shell(&machine, "mkdir state/secrets.new");
    assert_trusted_after_reload(&machine);
    assert!(run_shell(&machine, "cat helper.log").contains("cannot migrate the secrets"));
    assert_eq!((read_vault(&machine), read_records(&machine)), before);
    assert_eq!(run_helper(&machine, "secret list").unwrap(), FIXTURE_NAMES);
}

/// A TPM that loses power at the `step`th unseal, key derivation or NV write from the first unseal
/// on, and then sets `has_crashed`. Half of an NV write is applied.
fn crash_at(machine: &Machine, step: usize, has_crashed: Arc<AtomicBool>) -> TpmProxy<'_> {
    let mut step_count = 0;
    TpmProxy::new(machine, move |mut command| {
        let is_step =
            [CREATE_PRIMARY, NV_WRITE].contains(&get_message_code(&command)) && step_count > 0;
        step_count += usize::from(is_step || get_message_code(&command) == UNSEAL);
        if step_count < step {
            return forward(&command);
        }
        if !has_crashed.swap(true, Ordering::SeqCst) && get_message_code(&command) == NV_WRITE {
            let offset = command.len() - 2;
            command[offset - 192..offset].fill(0xff);
            forward(&command);
        }
        None
    })
}

#[test]
fn crash_at_each_step_of_the_migration_loses_no_secret_and_the_next_decision_completes_it() {
    let machine = Machine::start(&build_simulator_policy(1));
    let step_count = (1..20).find(|step| {
        restore_fixture(&machine);
        let [record, _] = read_records(&machine);
        let old_salt = &record[find_salt(&record)..][..32];
        let has_crashed = Arc::new(AtomicBool::new(false));
        let proxy = crash_at(&machine, *step, has_crashed.clone());
        assert_trusted_after_reload(&machine);
        drop(proxy);
        machine.reset_tpm();
        assert_eq!(run_helper(&machine, "secret list").unwrap(), FIXTURE_NAMES, "step {step}");
        assert_trusted_after_reload(&machine);
        assert_eq!(run_helper(&machine, "secret list").unwrap(), FIXTURE_NAMES, "step {step}");
        assert!(read_vault(&machine).starts_with(b"RVSECRET\x02\x00"), "step {step}");
        let records = read_records(&machine).concat();
        assert!(!records.windows(32).any(|bytes| bytes == old_salt), "step {step}");
        !has_crashed.load(Ordering::SeqCst)
    });
    // One unseal, two writes, the new parent key, two writes, and the run with no crash.
    // Status then lists the secrets, which adds three steps.
    assert_eq!(step_count, Some(7 + 3));
}
