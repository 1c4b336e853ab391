//! `verify --json` and `inspect --json`.

use std::process::Command;

use ravelin_tests::get_program_path;
use ravelin_tests::process::CommandOutput;
use serde_json::json;

use crate::comparison::{assert_golden_json, parse_output, replace_with_types};
use crate::run_on_fixtures;

const NONCE: &str = "00112233445566778899aabbccddeeff";
const INSTANCE: &str = "000b2aae118614be595f7cc89b2d057887a1d51baa55689c51e1c05735bf4c7f8848";

#[test]
fn verify_output_for_release_evidence_matches_golden_files() {
    for (name, nonce, instance, exit_code) in [
        ("verify-pinned", NONCE, INSTANCE, 0),
        ("verify-wrong-nonce", &NONCE[2..], INSTANCE, 1),
        ("verify-wrong-instance", NONCE, "other", 1),
    ] {
        let output = run_on_fixtures(&format!(
            "verify evidence --json --policy policy --nonce {nonce} --instance {instance}"
        ));
        assert_golden_json(name, parse_output(&output, exit_code));
    }
}

#[test]
fn inspect_output_for_release_evidence_matches_golden_file() {
    let output = run_on_fixtures("inspect --json evidence");
    assert_golden_json("inspect-evidence", parse_output(&output, 0));
}

/// The captures are not in the repository, so the golden files contain only keys, types and
/// enumerated values. The `evidence` suite checks the other values.
#[test]
fn inspect_output_for_each_capture_type_matches_golden_files() {
    let Some(capture_directory) = ravelin_tests::get_evidence_directory() else { return };
    for (name, arguments, exit_code) in [
        ("event-log", "gce/eventlogs/cos101-sev.bin", 0),
        (
            "certificate",
            "gce/certs/pca_tpm_rsa_sign_cert.pem --at 1669232023 \
             --chain gce/ca/ek-ak-root-2022.pem --chain gce/ca/ek-ak-intermediate-v3.pem",
            0,
        ),
        ("certificate-unproven", "qemu/swtpm-ek.der --at 1767225600", 0),
        ("certificate-invalid", "bare-metal/ek/tpm12-stm-nv-header.bin", 1),
        ("hcl-report", "azure/cvm-snp/hcl-report.bin", 0),
        ("nitrotpm-document", "aws/nitrotpm-document.cose --at 1600000000", 0),
    ] {
        let mut command = Command::new(get_program_path("ravelin"));
        command.args(["inspect", "--json"]).args(arguments.split_whitespace());
        let mut output = parse_output(
            &CommandOutput::capture(command.current_dir(&capture_directory)),
            exit_code,
        );
        let enumerated_keys =
            ["format", "gce_confidential", "key_use", "platform", "secure_boot_state", "type"];
        for (key, field) in output.as_object_mut().unwrap() {
            if !enumerated_keys.contains(&&**key) {
                replace_with_types(field);
            }
        }
        let banks = output.get_mut("pcrs").and_then(|pcrs| pcrs.as_object_mut());
        for bank in banks.into_iter().flat_map(|banks| banks.values_mut()) {
            *bank = json!({ "0": bank["0"] });
        }
        assert_golden_json(&format!("inspect-{name}"), output);
    }
}
