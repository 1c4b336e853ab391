//! The release's owner key, signed policy and vault.

use std::fs;
use std::process::Command;

use ravelin_tests::get_program_path;
use ravelin_tests::machine::run_checked;

use crate::comparison::assert_golden_text;
use crate::{get_fixture_path, run_on_fixtures, start_release_machine};

/// Ed25519 signatures are deterministic.
#[test]
fn release_key_and_toml_reproduce_the_release_signed_policy() {
    let mut command = Command::new(get_program_path("ravelin"));
    command.args(["policy", "sign", "policy.toml", "--key", "owner.key", "--out", "-"]);
    let signed_policy = run_checked(command.current_dir(get_fixture_path("")));
    assert_eq!(signed_policy, fs::read(get_fixture_path("policy")).unwrap());
}

#[test]
fn policy_show_output_matches_golden_file() {
    let output = run_on_fixtures("policy show policy");
    let is_data = |line: &&str| {
        !line.starts_with('#')
            || ["Owner:", "Digest:", "ravelin.enroll="].iter().any(|label| line.contains(label))
    };
    let data_lines = output.assert_success().stdout.split_inclusive('\n').filter(is_data);
    assert_golden_text("policy-show.txt", &String::from_iter(data_lines));
}

#[test]
fn release_vault_opens_with_the_release_tpm_state() {
    let machine = start_release_machine();
    assert_eq!(run_checked(machine.helper_command().args(["secret", "list"])), b"TOKEN\n");
}
