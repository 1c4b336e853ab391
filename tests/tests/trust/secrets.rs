//! Sealing of secrets. The network suite tests their delivery to a server.

use std::fs;
use std::os::unix::fs::MetadataExt;

use ravelin_tests::machine::Machine;

use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_simulator_policy, enroll,
    output_to_result, run_helper, run_sandbox, run_shell,
};

const VALUE: &str = "dummy-4f1d-value";

pub fn build_secret_policy(serial: u64) -> String {
    build_simulator_policy(serial)
        + "net = ['api.test']\nsecrets.TOKEN = { host = 'api.test', header = 'Authorization' }\n"
}

pub fn add_secret(machine: &Machine, name: &str, value: &str) -> Result<String, String> {
    output_to_result(machine.add_secret(name, value.as_bytes()))
}

/// Starts a command with the secret, which only works if the helper unseals it.
pub fn run_with_secret(machine: &Machine, name: &str) -> Result<String, String> {
    run_sandbox(machine, &["--net", "api.test", "--secret", name, "--", "env"])
}

fn start_machine_with_secret() -> Machine {
    let machine = Machine::start(&build_secret_policy(1));
    add_secret(&machine, "TOKEN", VALUE).unwrap();
    assert!(!run_with_secret(&machine, "TOKEN").unwrap().contains(VALUE));
    machine
}

#[test]
fn secrets_are_added_listed_and_removed() {
    let machine = start_machine_with_secret();
    assert_eq!(add_secret(&machine, "OTHER", "dummy-4f1d-value\r\n").unwrap(), "Sealed OTHER.\n");
    assert_eq!(
        add_secret(&machine, "OTHER", "\u{feff}dummy 4f1d second\n").unwrap(),
        "Replaced OTHER.\n"
    );
    assert_eq!(run_helper(&machine, "secret list").unwrap(), "OTHER\nTOKEN\n");
    assert_error_contains(run_with_secret(&machine, "OTHER"), "OTHER");
    run_helper(&machine, "secret remove TOKEN").unwrap();
    assert_error_contains(run_helper(&machine, "secret remove TOKEN"), "no secret");
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "no secret \"TOKEN\" is sealed");
    assert_eq!(run_helper(&machine, "secret list").unwrap(), "OTHER\n");
}

#[test]
fn value_is_in_no_file_and_survives_updates_and_reboots() {
    let machine = start_machine_with_secret();
    assert_eq!(run_shell(&machine, &format!("grep -rl -D skip {VALUE} . || true")), "");
    assert_eq!(
        fs::metadata(machine.directory().join("state/secrets")).unwrap().mode() & 0o777,
        0o600
    );
    enroll(&machine, &build_secret_policy(2), "").unwrap();
    machine.reset_tpm();
    machine.restart();
    run_with_secret(&machine, "TOKEN").unwrap();
}

#[test]
fn value_that_is_invalid_in_a_header_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(1));
    let long = "dummy-4f".repeat(1024) + "x";
    for (value, expected) in [
        ("", "empty"),
        ("\n", "empty"),
        ("dummy\n\n", "one line"),
        ("dummy\r\nHost: elsewhere", "one line"),
        ("dum\0my", "one line"),
        ("dümmy", "ASCII"),
        ("dummy \n", "space"),
        (&long, "over the limit"),
    ] {
        assert_error_contains(add_secret(&machine, "TOKEN", value), expected);
    }
    for name in ["", "../TOKEN", "TOKEN=dummy", &long[..65]] {
        assert_error_contains(add_secret(&machine, name, "dummy-4f1d-value"), "name");
    }
    assert_eq!(run_helper(&machine, "secret list").unwrap(), "");
    add_secret(&machine, &long[..64], &format!("{}\n", &long[1..])).unwrap();
}

/// Secret names are encrypted too, so this also covers renaming and swapping them.
#[test]
fn sealed_file_with_any_one_byte_changed_releases_nothing() {
    let machine = start_machine_with_secret();
    let path = machine.directory().join("state/secrets");
    let file = fs::read(&path).unwrap();
    for offset in 0..file.len() {
        let mut changed = file.clone();
        changed[offset] ^= 1 << (offset % 8);
        fs::write(&path, changed).unwrap();
        assert_error_contains(run_helper(&machine, "secret list"), "it is damaged");
    }
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "it is damaged");
    run_shell(&machine, "rm state/secrets; mkfifo state/secrets");
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "not a regular file");
    fs::remove_file(&path).unwrap();
    fs::write(&path, file).unwrap();
    run_with_secret(&machine, "TOKEN").unwrap();
}

/// Covers both a stolen copy of the disk and a vault planted from an attacker's machine.
#[test]
fn file_sealed_by_another_tpm_releases_nothing() {
    let machine = start_machine_with_secret();
    let other = start_machine_with_secret();
    // The same owner and policy, and the same salt too: only the TPM differs.
    run_helper(&other, "unenroll --force").unwrap();
    run_helper(&other, &format!("enroll --kind dev --policy {}", machine.policy_path().display()))
        .unwrap();
    let original_record = machine.run_tpm2("nvread 0x1805256");
    let mut other_record = other.run_tpm2("nvread 0x1805256");
    let key = hex::decode(assert_trusted(&other).instance.unwrap()).unwrap();
    let salt =
        other_record.windows(key.len()).position(|window| window == key).unwrap() + key.len();
    other_record[salt..352].copy_from_slice(&original_record[salt..352]);
    let checksum = ravelin_evidence::sha256(&other_record[..352]);
    fs::write(other.directory().join("record"), [&other_record[..352], &checksum].concat())
        .unwrap();
    other.run_tpm2("nvwrite 0x1805256 -i record");
    fs::copy(machine.directory().join("state/secrets"), other.directory().join("state/secrets"))
        .unwrap();
    assert_trusted(&other);
    assert_error_contains(run_with_secret(&other, "TOKEN"), "another TPM");
    run_shell(&other, "rm state/secrets");
    add_secret(&other, "TOKEN", "dummy-4f1d-planted").unwrap();
    run_with_secret(&other, "TOKEN").unwrap();
    fs::copy(other.directory().join("state/secrets"), machine.directory().join("state/secrets"))
        .unwrap();
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "another TPM");
}

#[test]
fn removed_or_replaced_value_cannot_be_restored() {
    let machine = start_machine_with_secret();
    run_shell(&machine, "cp state/secrets first");
    add_secret(&machine, "TOKEN", "dummy-4f1d-second").unwrap();
    run_shell(&machine, "cp state/secrets second; cp first state/secrets");
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "rolled back");
    run_shell(&machine, "cp second state/secrets");
    run_with_secret(&machine, "TOKEN").unwrap();
    run_helper(&machine, "secret remove TOKEN").unwrap();
    run_shell(&machine, "cp second state/secrets");
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "rolled back");
}

#[test]
fn missing_vault_is_not_treated_as_empty() {
    let machine = start_machine_with_secret();
    run_shell(&machine, "mv state/secrets hidden");
    for arguments in ["secret list", "secret remove TOKEN"] {
        assert_error_contains(run_helper(&machine, arguments), "is missing");
    }
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "is missing");
    run_shell(&machine, "cp hidden state/secrets");
    run_with_secret(&machine, "TOKEN").unwrap();
    run_shell(&machine, "rm state/secrets");
    assert!(
        add_secret(&machine, "OTHER", "dummy-4f1d-value").unwrap().contains("all others are void")
    );
    run_shell(&machine, "cp hidden state/secrets");
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "rolled back");
}

#[test]
fn new_enrollment_releases_no_earlier_secret() {
    let machine = start_machine_with_secret();
    run_shell(&machine, "cp state/secrets old");
    run_helper(&machine, "unenroll --force").unwrap();
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "not enrolled");
    enroll(&machine, &build_secret_policy(1), "").unwrap();
    assert_trusted(&machine);
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "no secret \"TOKEN\" is sealed");
    add_secret(&machine, "TOKEN", "dummy-4f1d-second").unwrap();
    run_with_secret(&machine, "TOKEN").unwrap();
    run_shell(&machine, "cp old state/secrets");
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "before this enrollment");
}

#[test]
fn untrusted_machine_releases_nothing() {
    let machine = start_machine_with_secret();
    run_shell(&machine, "mv etc/policy aside");
    assert_untrusted(&machine, "is missing");
    assert_error_contains(run_with_secret(&machine, "TOKEN"), "is missing");
    run_shell(&machine, "mv aside etc/policy");
    assert_trusted(&machine);
    run_with_secret(&machine, "TOKEN").unwrap();
}
