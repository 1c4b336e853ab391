//! Each check on a quote, with correctly signed evidence that fails only that check.

use ravelin_evidence::{Bank, Expected, Statement, appraise, policy};
use ravelin_proto::policy::{Platform, Requires};
use ravelin_proto::status::Proof;

use crate::assert_verification_fails;
use crate::forge::{self, ATTESTING, Machine, NONCE, NOW, public_area};

/// Creates a machine with a valid quote.
fn create_quoted_machine() -> Machine {
    let mut machine = Machine::new(Requires::default());
    machine.appraise().unwrap();
    machine
}

#[test]
fn machine_with_no_certificate_is_only_pinned() {
    let appraisal = create_quoted_machine().verify_evidence().unwrap();
    let trust = appraisal.trust();
    assert_eq!((trust.proof, &trust.platform), (Proof::Pinned, &None));
    assert_eq!(trust.instance, Some(hex::encode(appraisal.key_name())));
}

#[test]
fn any_changed_byte_of_a_quote_or_its_signature_is_fatal() {
    let mut machine = create_quoted_machine();
    for offset in 0..machine.evidence.quote.len() {
        machine.evidence.quote[offset] ^= 1;
        assert_verification_fails(machine.verify_evidence(), &["quote signature"]);
        machine.evidence.quote[offset] ^= 1;
    }
    for offset in 0..machine.evidence.signature.len() {
        machine.evidence.signature[offset] ^= 1;
        assert_verification_fails(machine.verify_evidence(), &["quote signature"]);
        machine.evidence.signature[offset] ^= 1;
    }
}

#[test]
fn signed_data_without_the_tpm_magic_is_rejected() {
    let mut machine = create_quoted_machine();
    machine.evidence.quote[0] = 0;
    machine.sign();
    assert_verification_fails(machine.verify_evidence(), &["quote type", "found magic 0x544347"]);
}

#[test]
fn certification_is_not_taken_for_a_quote() {
    let mut machine = create_quoted_machine();
    machine.evidence.quote[5] = 0x17;
    machine.sign();
    assert_verification_fails(machine.verify_evidence(), &["quote type", "type 0x8017"]);
}

#[test]
fn values_cannot_be_passed_off_as_other_pcrs() {
    let mut machine = create_quoted_machine();
    machine.quote_pcrs([0, 1, 2, 3, 4, 5, 6, 16]);
    let resettable = machine.evidence.pcrs.remove(&16).unwrap();
    machine.evidence.pcrs.insert(7, resettable);
    assert_verification_fails(machine.verify_evidence(), &["selection", "6, 16]"]);
}

#[test]
fn quote_of_other_pcrs_than_the_policy_needs_is_rejected() {
    let mut machine = create_quoted_machine();
    machine.quote_pcrs(0..7);
    assert_verification_fails(machine.verify_evidence(), &["selection", "6, 7}"]);
}

#[test]
fn quote_of_another_bank_is_rejected() {
    let mut machine = create_quoted_machine();
    // The bank's id in the selection, now SM3's, whose digests are as long.
    machine.evidence.quote[72] = 0x12;
    machine.sign();
    assert_verification_fails(machine.verify_evidence(), &["selection", "found 0x12"]);

    let pcrs = [(15, vec![vec![0; 48]])].into();
    let mut machine = Machine::new(Requires { pcrs, ..Requires::default() });
    machine.appraise().unwrap();
    machine.evidence.bank = Bank::Sha256;
    assert_verification_fails(
        machine.with_boot_events(&forge::build_valid_boot_events()).appraise(),
        &["expected sha384 PCRs"],
    );
}

#[test]
fn quote_of_a_bank_that_is_switched_off_is_rejected() {
    let mut machine = create_quoted_machine();
    machine.quote_pcrs([]);
    assert_verification_fails(
        machine.verify_evidence(),
        &["selection", "found sha256 PCRs []", "switched on"],
    );
}

#[test]
fn values_must_be_the_ones_that_were_signed() {
    let mut machine = create_quoted_machine();
    machine.evidence.pcrs.get_mut(&7).unwrap()[0] ^= 1;
    assert_verification_fails(machine.verify_evidence(), &["quoted PCR values"]);

    // The same bytes in the same order, split at a different offset.
    let mut machine = create_quoted_machine();
    let byte = machine.evidence.pcrs.get_mut(&6).unwrap().pop().unwrap();
    machine.evidence.pcrs.get_mut(&7).unwrap().insert(0, byte);
    assert_verification_fails(machine.verify_evidence(), &["quoted PCR values"]);
}

#[test]
fn old_quote_is_rejected() {
    let mut machine = create_quoted_machine();
    machine.evidence.statement.nonce[0] ^= 1;
    assert_verification_fails(machine.appraise(), &["nonce: expected 5a5a", "found 5b5a"]);
    machine.evidence.statement.nonce = NONCE.into();
    assert_verification_fails(machine.verify_evidence(), &["quote freshness"]);
}

#[test]
fn nonce_that_could_be_guessed_is_rejected() {
    let mut machine = create_quoted_machine();
    machine.evidence.statement.nonce.truncate(7);
    machine.quote();
    let policy = &machine.policy;
    let nonce = &NONCE[..7];
    let expected = Expected { policy, nonce, now: NOW, endorsement_key: None };
    assert_verification_fails(appraise(&machine.evidence, &expected), &["8 to 64 bytes"]);
}

#[test]
fn quote_binds_owner_policy_kind_and_mode() {
    let changes: [(fn(&mut Statement), _); 4] = [
        (|statement| statement.owner[0] ^= 1, Some("another owner")),
        (|statement| statement.policy[0] ^= 1, Some("another policy")),
        (|statement| statement.kind = "admin".into(), Some("\"admin\"")),
        (|statement| statement.simulator = true, None),
    ];
    for (change, message) in changes {
        let mut machine = create_quoted_machine();
        let original = machine.evidence.statement.clone();
        change(&mut machine.evidence.statement);
        let result = machine.appraise();
        if let Some(message) = message {
            assert_verification_fails(result, &[message]);
        }
        machine.evidence.statement = original;
        assert_verification_fails(machine.verify_evidence(), &["quote freshness"]);
    }
}

#[test]
fn same_policy_from_another_signer_is_rejected() {
    let mut machine = create_quoted_machine();
    let other_signed_policy = policy::sign(machine.policy.policy(), &forge::owner_key(2)).unwrap();
    machine.policy = policy::verify(&other_signed_policy, None).unwrap();
    assert_verification_fails(machine.verify_evidence(), &["another owner"]);
}

#[test]
fn key_must_be_a_restricted_signing_key_bound_to_the_tpm() {
    for (bit, name) in [
        (1, "fixedTPM"),
        (4, "fixedParent"),
        (5, "sensitiveDataOrigin"),
        (16, "restricted"),
        (18, "attribute sign"),
    ] {
        let mut machine = create_quoted_machine();
        machine.evidence.key = public_area(&machine.key, ATTESTING & !(1 << bit));
        assert_verification_fails(machine.verify_evidence(), &[name]);
    }
}

#[test]
fn sha1_signature_is_rejected() {
    let mut machine = create_quoted_machine();
    machine.evidence.signature[3] = 4;
    assert_verification_fails(machine.verify_evidence(), &["a sha1 signature", "SHA-1 is broken"]);
}

#[test]
fn sha1_bank_is_rejected() {
    let mut machine = create_quoted_machine();
    machine.evidence.bank = Bank::Sha1;
    assert_verification_fails(
        machine.with_boot_events(&forge::build_valid_boot_events()).appraise(),
        &["SHA-1 is broken"],
    );
}

#[test]
fn bank_that_the_firmware_never_extended_is_rejected() {
    let blank = || Requires { pcrs: [(15, vec![vec![0; 32]])].into(), ..Requires::default() };
    let mut machine = Machine::new(blank());
    machine.appraise().unwrap();
    machine.evidence.event_log = forge::log(Bank::Sha384, &forge::build_valid_boot_events());
    assert_verification_fails(machine.appraise(), &["PCR bank"]);

    machine.evidence.event_log.clear();
    machine.appraise().unwrap();
    machine.pcrs.insert(0, vec![0; 32]);
    assert_verification_fails(machine.appraise(), &["PCR bank"]);
}

#[test]
fn simulator_matches_only_the_simulator_platform() {
    for platform in Platform::ALL {
        let cas = if platform == Platform::CustomCa { vec![[0; 32]] } else { vec![] };
        let mut machine = Machine::new(Requires { platform, cas, ..Requires::default() });
        assert_eq!(machine.appraise().is_ok(), platform == Platform::Any, "{platform}");
        machine.evidence.statement.simulator = true;
        match platform {
            Platform::Any | Platform::Simulator => {
                assert_eq!(
                    machine.appraise().unwrap().trust().platform.as_deref(),
                    Some("simulator")
                );
            }
            _ => assert_verification_fails(machine.appraise(), &["found simulator"]),
        }
    }
}
