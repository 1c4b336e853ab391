//! Chain verification with attacker-chosen certificates, and machines under a custom CA.

use ravelin_evidence::cert::Certificate;
use ravelin_evidence::{VerificationError, chain};
use ravelin_proto::policy::{Platform, Requires};
use ravelin_proto::status::Proof;
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, IsCa, KeyUsagePurpose, date_time_ymd,
};

use crate::assert_verification_fails;
use crate::forge::{Machine, NOW, public_area};
use crate::pki::{Ca, build_ca_params, build_leaf_params};

/// Verifies the chain from `leaf` to `root`, and returns its length.
fn verify_chain(leaf: &[u8], others: &[&Ca], root: &Ca) -> Result<usize, VerificationError> {
    let files: Vec<_> = others.iter().chain([&root]).map(|ca| ca.der.clone()).collect();
    let trusted = |fingerprint: &[u8; 32]| *fingerprint == root.fingerprint();
    chain::verify(&Certificate::parse(leaf)?, &files, NOW, trusted)
        .map(|chain| chain.entries().len())
}

/// Verifies a chain of three certificates whose intermediate `change` has modified.
fn verify_with_intermediate(
    change: impl FnOnce(&mut CertificateParams),
) -> Result<usize, VerificationError> {
    let root = Ca::root("root");
    let mut params = build_ca_params("middle");
    change(&mut params);
    let middle = root.create_intermediate(params);
    verify_chain(&middle.issue_endorsement_certificate(), &[&middle], &root)
}

#[test]
fn every_issuer_must_be_a_valid_unexpired_ca() {
    assert_eq!(verify_with_intermediate(|_| ()), Ok(3));
    assert_verification_fails(
        verify_with_intermediate(|params| params.is_ca = IsCa::ExplicitNoCa),
        &["\"middle\", which may not"],
    );
    assert_verification_fails(
        verify_with_intermediate(|params| params.is_ca = IsCa::NoCa),
        &["may not"],
    );
    assert_verification_fails(
        verify_with_intermediate(|params| params.key_usages = vec![KeyUsagePurpose::CrlSign]),
        &["may not"],
    );
    assert_verification_fails(
        verify_with_intermediate(|params| params.not_after = date_time_ymd(2029, 1, 1)),
        &["\"middle\"", "expired", "2029"],
    );
    assert_verification_fails(
        verify_with_intermediate(|params| params.not_before = date_time_ymd(2031, 1, 1)),
        &["starts on", "clock"],
    );
}

#[test]
fn unknown_critical_extension_is_rejected() {
    let mut extension = CustomExtension::from_oid_content(&[1, 2, 3], vec![5, 0]);
    verify_with_intermediate(|params| params.custom_extensions.push(extension.clone())).unwrap();
    extension.set_criticality(true);
    assert_verification_fails(
        verify_with_intermediate(|params| params.custom_extensions.push(extension)),
        &["1.2.3"],
    );
}

#[test]
fn path_length_limit_is_enforced() {
    let root = Ca::root("root");
    let mut params = build_ca_params("middle");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let middle = root.create_intermediate(params);
    let lower = middle.create_intermediate(build_ca_params("lower"));
    assert_eq!(
        verify_chain(&middle.issue_endorsement_certificate(), &[&middle, &lower], &root),
        Ok(3)
    );
    assert_verification_fails(
        verify_chain(&lower.issue_endorsement_certificate(), &[&middle, &lower], &root),
        &["\"middle\", which may not"],
    );
}

#[test]
fn root_is_known_by_its_fingerprint_and_not_by_its_name() {
    let root = Ca::root("root");
    let impostor = Ca::root("root");
    assert_eq!(verify_chain(&root.issue_endorsement_certificate(), &[&impostor], &root), Ok(2));
    let fingerprint = hex::encode(impostor.fingerprint());
    assert_verification_fails(
        verify_chain(&impostor.issue_endorsement_certificate(), &[&impostor], &root),
        &["a trusted root", &fingerprint],
    );
}

#[test]
fn too_many_certificates_are_rejected_without_checking_them_all() {
    let root = Ca::root("root");
    let impostor = Ca::root("other");
    let certificates: Vec<_> =
        (0..200).map(|_| impostor.create_intermediate(build_ca_params("other"))).collect();
    let certificates: Vec<_> = certificates.iter().collect();
    assert_eq!(verify_chain(&root.issue_endorsement_certificate(), &certificates, &root), Ok(2));
    assert_verification_fails(
        verify_chain(&impostor.issue_endorsement_certificate(), &certificates, &root),
        &["of any one name"],
    );
    assert_verification_fails(
        verify_chain(
            &root.issue_endorsement_certificate(),
            &[&root; chain::MAX_CERTIFICATES],
            &root,
        ),
        &["at most 2048"],
    );
}

/// Creates a machine with a proven endorsement key that `issuer` certified.
fn create_endorsed_machine(requires: Requires, issuer: &Ca, usage: KeyUsagePurpose) -> Machine {
    let mut machine = Machine::new(requires);
    let key = crate::pki::generate_p256_key();
    machine.evidence.certificate = issuer.issue(&build_leaf_params("tpm", usage), &key);
    machine.evidence.chain = vec![b"junk".into(), vec![0x30, 0x82, 0, 0], issuer.der.clone()];
    machine.endorsement_key = Some(public_area(&key, 0x0003_00b2));
    machine
}

fn require_ca(ca: &Ca) -> Requires {
    Requires { platform: Platform::CustomCa, cas: vec![ca.fingerprint()], ..Requires::default() }
}

#[test]
fn custom_ca_is_certified_locally_and_only_pinned_remotely() {
    let ca = Ca::root("site");
    let mut machine = create_endorsed_machine(require_ca(&ca), &ca, KeyUsagePurpose::KeyAgreement);
    let local_appraisal = machine.appraise().unwrap();
    assert_eq!(local_appraisal.trust().proof, Proof::Certified);
    assert_eq!(local_appraisal.trust().platform.as_deref(), Some("custom-ca"));
    assert_eq!(
        local_appraisal.trust().expiries.iter().map(|expiry| &expiry.subject).collect::<Vec<_>>(),
        ["tpm", "site"]
    );
    machine.endorsement_key = None;
    assert_eq!(machine.verify_evidence().unwrap().trust().proof, Proof::Pinned);
}

#[test]
fn endorsement_certificate_must_be_this_tpms_and_from_the_named_ca() {
    let ca = Ca::root("site");
    let usage = KeyUsagePurpose::KeyAgreement;
    let mut copied = create_endorsed_machine(require_ca(&ca), &ca, usage);
    copied.evidence.certificate = ca.issue_endorsement_certificate();
    assert_verification_fails(copied.appraise(), &["copied from another machine"]);
    assert_verification_fails(
        create_endorsed_machine(require_ca(&ca), &Ca::root("site"), usage).appraise(),
        &["a trusted root"],
    );
    let signing = KeyUsagePurpose::DigitalSignature;
    assert_verification_fails(
        create_endorsed_machine(require_ca(&ca), &ca, signing).appraise(),
        &["another use"],
    );
    let hardware = Requires { platform: Platform::Hardware, ..Requires::default() };
    assert_verification_fails(
        create_endorsed_machine(hardware, &ca, usage).appraise(),
        &["a trusted root"],
    );
}
