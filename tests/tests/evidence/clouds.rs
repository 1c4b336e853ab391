//! Complete evidence from simulated clouds. It needs test roots, which only a debug build accepts.

use ciborium::{Value, cbor};
use ravelin_evidence::{Bank, VerificationError, roots};
use ravelin_proto::policy::{Platform, Requires};
use ravelin_proto::status::Proof;
use rcgen::KeyUsagePurpose::{DigitalSignature, KeyAgreement};
use rcgen::{CertificateParams, CustomExtension, ExtendedKeyUsagePurpose};
use ring::signature::ECDSA_P384_SHA384_FIXED_SIGNING;

use crate::forge::{self, Machine, build_valid_boot_events, event};
use crate::pki::{self, Ca, build_leaf_params, der};
use crate::{assert_verification_fails, read};

fn create_vendor_root(platform: Platform) -> Ca {
    let root = Ca::root("vendor");
    roots::add_test_roots(&format!("{platform} {}", hex::encode(root.fingerprint())));
    root
}

fn require_platform(platform: Platform) -> Requires {
    Requires { platform, ..Requires::default() }
}

fn split_list(text: &str) -> Vec<String> {
    text.split(' ').map(String::from).collect()
}

fn create_certified_machine(requires: Requires, root: &Ca, params: &CertificateParams) -> Machine {
    let mut machine = Machine::new(requires);
    machine.evidence.certificate = root.issue(params, &machine.key);
    machine.evidence.chain = vec![root.der.clone()];
    machine
}

fn gce_leaf(production: u8) -> CertificateParams {
    let text = |text: &str| der(12, &[text.as_bytes()]);
    let properties = der(0xa0, &[&der(0x30, &[&der(0xa1, &[&[1, 1, production]])])]);
    let zone = text("europe-west4-a");
    let number = [2, 1, 42];
    let instance = [2, 1, 99];
    let content =
        der(0x30, &[&zone, &number, &text("acme-ci"), &instance, &text("vm"), &properties]);
    let mut params = build_leaf_params("99", DigitalSignature);
    let oid = [1, 3, 6, 1, 4, 1, 11129, 2, 1, 21];
    params.custom_extensions.push(CustomExtension::from_oid_content(&oid, content));
    params
}

fn create_gce_machine(requires: Requires) -> Machine {
    create_certified_machine(requires, &create_vendor_root(Platform::Gce), &gce_leaf(0xff))
}

#[test]
fn gce_instance_is_certified_and_checked_against_the_policy() {
    let exact = || Requires {
        project: split_list("other acme-ci"),
        region: split_list("europe-west4"),
        zone: split_list("Europe-West4-A"),
        instance: split_list("99"),
        ..require_platform(Platform::Gce)
    };
    let trust = create_gce_machine(exact()).appraise().unwrap().trust().clone();
    assert_eq!((trust.proof, trust.instance.unwrap()), (Proof::Certified, "99".into()));
    create_gce_machine(Requires { project: split_list("42"), ..exact() }).appraise().unwrap();
    for (requires, message) in [
        (
            Requires { project: split_list("acme"), ..exact() },
            "project: expected \"acme\", found \"acme-ci\"",
        ),
        (Requires { region: split_list("europe"), ..exact() }, "region: expected"),
        (Requires { zone: split_list("europe-west4-b"), ..exact() }, "zone: expected"),
        (Requires { instance: split_list("vm"), ..exact() }, "instance: expected"),
        (require_platform(Platform::Azure), "platform: expected azure, found gce"),
        (require_platform(Platform::Hardware), "platform: expected hardware, found gce"),
        (require_platform(Platform::Aws), "a NitroTPM document"),
    ] {
        assert_verification_fails(create_gce_machine(requires).appraise(), &[message]);
    }
}

#[test]
fn gce_certificate_must_be_for_a_production_instances_attestation_key() {
    let root = create_vendor_root(Platform::Gce);
    let verify_evidence = |params| {
        create_certified_machine(require_platform(Platform::Gce), &root, &params).appraise()
    };
    assert_verification_fails(verify_evidence(gce_leaf(0)), &["a test instance"]);
    assert_verification_fails(
        verify_evidence(build_leaf_params("99", DigitalSignature)),
        &["no instance"],
    );
    let mut endorsement = gce_leaf(0xff);
    endorsement.key_usages = vec![KeyAgreement];
    assert_verification_fails(verify_evidence(endorsement), &["another use"]);
}

#[test]
fn real_certificate_copied_to_another_tpm_is_rejected() {
    let Some(captures) = ravelin_tests::get_evidence_directory() else { return };
    for (platform, result) in [(Platform::Gce, None), (Platform::Any, Some(Proof::Pinned))] {
        let mut machine = Machine::new(require_platform(platform));
        machine.evidence.certificate = read(&captures, "gce/certs/uca_tpm_ecc_sign_cert.pem");
        let chain = ["gce/ca/ek-intermediate-3.pem", "gce/ca/ek-root-2018.pem"];
        machine.evidence.chain = chain.map(|name| read(&captures, name)).into();
        match result {
            None => assert_verification_fails(machine.appraise(), &["copied from another machine"]),
            Some(proof) => assert_eq!(machine.appraise().unwrap().trust().proof, proof),
        }
    }
}

#[test]
fn cloud_machine_cannot_choose_its_bank() {
    let mut machine = create_gce_machine(require_platform(Platform::Gce));
    machine.evidence.bank = Bank::Sha512;
    assert_verification_fails(
        machine.with_boot_events(&build_valid_boot_events()).appraise(),
        &["expected sha256 PCRs"],
    );
}

#[test]
fn platform_any_is_certified_where_the_evidence_allows() {
    let trust =
        create_gce_machine(require_platform(Platform::Any)).appraise().unwrap().trust().clone();
    assert_eq!((trust.proof, trust.platform.unwrap()), (Proof::Certified, "gce".into()));
}

#[test]
fn gce_is_confidential_only_if_the_firmware_logged_it() {
    let verify_evidence = |index, added| {
        let mut events = build_valid_boot_events();
        events.insert(index, added);
        create_gce_machine(Requires { confidential: true, ..require_platform(Platform::Gce) })
            .with_boot_events(&events)
            .appraise()
    };
    let snp = event(0, 0x11, "GCE NonHostInfo\0\x04");
    let none = event(0, 0x11, "GCE NonHostInfo\0\0");
    verify_evidence(0, snp.clone()).unwrap();
    assert_verification_fails(
        verify_evidence(0, forge::Event { data: snp.data.clone(), ..none.clone() }),
        &["an ordinary one"],
    );
    assert_verification_fails(verify_evidence(0, none), &["an ordinary one"]);
    assert_verification_fails(
        verify_evidence(build_valid_boot_events().len(), snp),
        &["an ordinary one"],
    );
}

fn create_azure_machine(confidential: bool, name: &str) -> Machine {
    let mut params = build_leaf_params(name, DigitalSignature);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::Other(vec![2, 23, 133, 8, 3])];
    create_certified_machine(
        Requires { confidential, ..require_platform(Platform::Azure) },
        &create_vendor_root(Platform::Azure),
        &params,
    )
}

#[test]
fn azure_certificate_identifies_the_instance_and_whether_it_is_confidential() {
    let trusted = "ab12.TrustedVM.Azure.windows.net";
    let cvm = "ab12.ConfidentialVM.Azure.windows.net";
    assert_eq!(
        create_azure_machine(false, trusted).appraise().unwrap().trust().instance.as_deref(),
        Some("ab12")
    );
    create_azure_machine(true, cvm).appraise().unwrap();
    assert_verification_fails(create_azure_machine(true, trusted).appraise(), &["an ordinary one"]);
    assert_verification_fails(
        create_azure_machine(false, "ab12.Device.Azure.windows.net").appraise(),
        &["something else"],
    );
    let no_usage = build_leaf_params(trusted, DigitalSignature);
    let mut machine = create_certified_machine(
        require_platform(Platform::Azure),
        &create_vendor_root(Platform::Azure),
        &no_usage,
    );
    assert_verification_fails(machine.appraise(), &["something else"]);
}

#[test]
fn azure_quote_must_be_by_the_certified_key_and_the_report_must_name_it() {
    let name = "ab12.ConfidentialVM.Azure.windows.net";
    let mut machine = create_azure_machine(true, name);
    machine.key = crate::pki::generate_p256_key();
    machine.evidence.key = forge::public_area(&machine.key, forge::ATTESTING);
    assert_verification_fails(machine.appraise(), &["the key was replaced"]);

    let Some(captures) = ravelin_tests::get_evidence_directory() else { return };
    let mut machine = create_azure_machine(true, name);
    machine.evidence.hcl_report = read(&captures, "azure/cvm-tdx-2026/hcl-report.bin");
    assert_verification_fails(machine.appraise(), &["from another VM"]);
}

fn encode_cbor(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).unwrap();
    bytes
}

/// Verifies a machine whose NitroTPM document has `field` set to `value`.
fn verify_aws_machine(
    requires: Requires,
    root: &Ca,
    field: &str,
    value: Value,
) -> Result<Proof, VerificationError> {
    let mut machine = Machine::new(requires);
    let key = pki::generate_p384_key();
    assert_eq!(machine.evidence.bank, Bank::Sha384);
    let pcrs = machine.pcrs.iter().map(|(pcr, value)| ((*pcr).into(), value.clone().into()));
    let certificate =
        root.issue(&build_leaf_params("i-0a-tpm00.eu-west-1.aws", DigitalSignature), &key);
    let fields = [
        (field, value),
        ("module_id", "i-0a-tpm00".into()),
        ("timestamp", 0.into()),
        ("nitrotpm_pcrs", Value::Map(pcrs.collect())),
        ("certificate", certificate.into()),
        ("cabundle", Value::Array(vec![root.der.clone().into()])),
        ("nonce", machine.evidence.statement.qualifying_data()[..].into()),
    ];
    let payload = Value::Bytes(encode_cbor(&Value::Map(
        fields.map(|(key, value)| (key.into(), value)).into(),
    )));
    let header = Value::Bytes(encode_cbor(&cbor!({ 1 => -35 }).unwrap()));
    let signed = cbor!(["Signature1", header, Value::Bytes(vec![]), payload]).unwrap();
    let signature =
        Value::Bytes(forge::ecdsa(&ECDSA_P384_SHA384_FIXED_SIGNING, &key, &encode_cbor(&signed)));
    machine.evidence.nitro_document =
        encode_cbor(&cbor!([header, {}, payload, signature]).unwrap());
    let trust = machine.appraise()?.trust().clone();
    assert_eq!((trust.instance.unwrap(), trust.expiries.len()), ("i-0a".into(), 1));
    Ok(trust.proof)
}

#[test]
fn aws_document_must_be_fresh_and_agree_with_the_quote() {
    let root = create_vendor_root(Platform::Aws);
    let verify_evidence =
        |field, value| verify_aws_machine(require_platform(Platform::Aws), &root, field, value);
    assert_eq!(verify_evidence("user_data", Value::Null), Ok(Proof::Certified));
    assert_verification_fails(verify_evidence("nonce", Value::Null), &["nonce", "found none"]);
    assert_verification_fails(
        verify_evidence("nonce", vec![0_u8; 32].into()),
        &["copied from another machine"],
    );
    let blank = (0..24).map(|pcr| (pcr.into(), vec![0_u8; 48].into())).collect();
    assert_verification_fails(
        verify_evidence("nitrotpm_pcrs", Value::Map(blank)),
        &["PCR 0", "two TPMs"],
    );
    assert_verification_fails(
        verify_evidence("module_id", "i-0a-enc00".into()),
        &["not from a NitroTPM"],
    );
}

#[test]
fn aws_document_must_be_from_aws_and_meet_the_policy() {
    let verify_evidence =
        |requires, root: &Ca| verify_aws_machine(requires, root, "user_data", Value::Null);
    let root = create_vendor_root(Platform::Aws);
    let require_aws = || require_platform(Platform::Aws);
    verify_evidence(
        Requires { region: split_list("eu-west-1"), instance: split_list("i-0a"), ..require_aws() },
        &root,
    )
    .unwrap();
    assert_verification_fails(
        verify_evidence(Requires { region: split_list("us-east-1"), ..require_aws() }, &root),
        &["\"eu-west-1\""],
    );
    assert_verification_fails(
        verify_evidence(require_aws(), &Ca::root("aws.nitro-enclaves")),
        &["a trusted root"],
    );
    assert_verification_fails(
        verify_evidence(require_aws(), &create_vendor_root(Platform::Hardware)),
        &["expected aws, found hardware"],
    );
}
