//! `ravelin verify`, on evidence files.

use std::fs;
use std::process::Output;

use ravelin_proto::policy::Requires;
use serde_json::json;

use crate::forge::{Machine, NONCE};
use crate::{assert_exit, json, run_ravelin};

/// Runs `ravelin` in a directory that contains the files `evidence` and `policy`.
fn run_with_evidence(machine: &Machine, arguments: &str) -> Output {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("evidence"), machine.evidence.encode()).unwrap();
    fs::write(directory.path().join("policy"), &machine.signed_policy).unwrap();
    run_ravelin(directory.path(), arguments)
}

fn create_machine() -> (Machine, String, String) {
    let mut machine = Machine::new(Requires { secure_boot: true, ..Requires::default() });
    machine.evidence.cmdline = "quiet \x1b[2J\nverified: yes\n".into();
    let name = hex::encode(machine.appraise().unwrap().key_name());
    (machine, name, hex::encode(NONCE))
}

#[test]
fn verify_separates_certified_pinned_and_unverified_claims() {
    let (machine, name, nonce) = create_machine();
    let arguments = format!("verify evidence --policy policy --nonce {nonce} --instance {name}");
    let output = run_with_evidence(&machine, &format!("{arguments} --kind ci --json"));
    assert_exit(&output, 0, "");
    let result = json(&output);
    assert_eq!([&result["verified"], &result["proof"]], [&json!(true), &json!("pinned")]);
    assert_eq!([&result["certified"], &result["platform"]], [&json!({}), &json!(null)]);
    assert_eq!(result["pinned"]["attestation_key"], name);
    assert_eq!(result["pinned"]["secure_boot"], true);
    assert_eq!(result["helper_says"]["policy"]["serial"], 7);
    assert!(result["pinned"]["cmdline"].is_null() && result["helper_says"]["cmdline"].is_string());

    assert_exit(
        &run_with_evidence(&machine, &arguments),
        0,
        r"cmdline: quiet \u{1b}[2J\nverified: yes",
    );
    assert_eq!(
        json(&run_with_evidence(&machine, "inspect evidence --json"))["attestation_key"],
        name
    );
}

#[test]
fn verify_rejects_another_machine_nonce_kind_or_file() {
    let (machine, name, nonce) = create_machine();
    let upper = format!("--nonce 0x{} --instance {}", nonce.to_uppercase(), name.to_uppercase());
    assert_exit(
        &run_with_evidence(&machine, &format!("verify evidence --policy policy {upper}")),
        0,
        "verified: true",
    );
    for (arguments, message) in [
        (format!("evidence --nonce {nonce} --instance i-0a"), "another machine's"),
        (format!("evidence --nonce {nonce}00 --instance {name}"), "another request"),
        (format!("evidence --nonce {nonce} --instance {name} --kind admin"), "another kind"),
        (format!("policy --nonce {nonce} --instance {name}"), "did not write"),
    ] {
        let output =
            run_with_evidence(&machine, &format!("verify {arguments} --policy policy --json"));
        assert_exit(&output, 1, message);
        assert_eq!(json(&output)["verified"], false);
    }
}

#[test]
fn usage_errors_are_not_verification_failures() {
    let (machine, name, nonce) = create_machine();
    for (arguments, message) in [
        (format!("--nonce {nonce} --policy evidence"), "not a signed policy"),
        (format!("--nonce {nonce} --policy missing"), "cannot read missing"),
        ("--nonce 00 --policy policy".into(), "openssl rand"),
    ] {
        assert_exit(
            &run_with_evidence(&machine, &format!("verify evidence --instance {name} {arguments}")),
            125,
            message,
        );
    }
}
