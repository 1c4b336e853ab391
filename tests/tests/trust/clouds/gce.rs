use std::fs;

use ravelin_evidence::Bank;
use ravelin_evidence::log::EventLog;
use ravelin_proto::status::Proof;
use rcgen::{CertificateParams, CustomExtension, KeyUsagePurpose};

use super::ca::{TpmKey, build_certificate_params};
use super::{Cloud, SIGNING_KEY_ATTRIBUTES};
use crate::policies::draft_policy;
use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_policy_requiring, enroll,
    run_shell, trigger_lockout,
};

pub const ECC: (u32, &str) = (0x01c1_0002, "ecc256:ecdsa-sha256:null");
const RSA: (u32, &str) = (0x01c1_0000, "rsa2048:rsassa-sha256:null");
const ACME: &str = "platform = 'gce'\nproject = 'acme-ci'";

/// Creates instance 4660 of the project acme-ci.
fn create_test_instance(key_type: (u32, &str)) -> Cloud {
    create_instance(key_type).0
}

/// Like [`create_test_instance`], and also returns the attestation key. The certificate is in
/// `index`.
pub fn create_instance((index, algorithm): (u32, &str)) -> (Cloud, TpmKey) {
    let cloud = Cloud::new("gce");
    let create_command = format!(
        "createprimary -C e -G {algorithm} -a {SIGNING_KEY_ATTRIBUTES} --template-data template"
    );
    let key = cloud.create_key(&create_command);
    cloud.provision(index, &cloud.ca.issue(&build_leaf_params(), &key));
    cloud.provision(index + 1, &cloud.read("template"));
    (cloud, key)
}

/// The parameters of that instance's leaf certificate.
pub fn build_leaf_params() -> CertificateParams {
    let fields: &[&[u8]] = &[
        b"\x0c\x0dus-central1-a\x02\x01\x2a\x0c\x07acme-ci\x02\x02\x12\x34\x0c\x02vm",
        b"\xa0\x0c\x30\x0a\xa0\x03\x02\x01\x00\xa1\x03\x01\x01\xff",
    ];
    let extension = [&[0x30, fields.concat().len() as u8], &fields.concat()[..]].concat();
    let mut params = build_certificate_params("4660", KeyUsagePurpose::DigitalSignature);
    let oid = [1, 3, 6, 1, 4, 1, 11129, 2, 1, 21];
    params.custom_extensions.push(CustomExtension::from_oid_content(&oid, extension));
    params
}

#[test]
fn instance_is_certified_by_either_key_to_the_helper_and_to_an_external_verifier() {
    for key in [ECC, RSA] {
        let cloud = create_test_instance(key);
        assert_error_contains(cloud.enroll(&ACME.replace("acme-ci", "other")), "project: expected");
        assert_error_contains(cloud.enroll("platform = 'azure'"), "expected azure");
        cloud.enroll(ACME).unwrap();
        assert_eq!(cloud.assert_certified("gce").instance.as_deref(), Some("4660"));
        assert_eq!(cloud.verify("4660").unwrap()["proof"], "certified");
        assert!(cloud.verify("4661").is_err());
    }
}

#[test]
fn stored_chain_is_untrusted() {
    let cloud = create_test_instance(ECC);
    let other = create_test_instance(ECC);
    assert_error_contains(
        enroll(&cloud, &build_policy_requiring(1, ACME), "--chain root.der"),
        "Test CA",
    );
    cloud.enroll(ACME).unwrap();
    other.enroll(ACME).unwrap();
    let before = cloud.assert_certified("gce");
    run_shell(&cloud, "mv state/chain.pem good");
    assert_untrusted(&cloud, "Test CA");
    cloud.write("state/chain.pem", other.read("state/chain.pem"));
    assert_untrusted(&cloud, "Test CA");
    run_shell(&cloud, "rm state/chain.pem; mkfifo state/chain.pem");
    assert_untrusted(&cloud, "not a regular file");
    run_shell(&cloud, "mv good state/chain.pem");
    assert_eq!(assert_trusted(&cloud), before);
    cloud.write("tpm/test-roots", "");
    assert_untrusted(&cloud, "Test root");
}

#[test]
fn any_is_certified_where_it_can_be() {
    let cloud = create_test_instance(ECC);
    enroll(&cloud, &build_policy_requiring(1, "platform = 'any'"), "").unwrap();
    assert_eq!(assert_trusted(&cloud).proof, Proof::Pinned);
    cloud.enroll("platform = 'any'").unwrap();
    cloud.assert_certified("gce");
    assert_eq!(cloud.verify("4660").unwrap()["platform"], "gce");
}

/// Google's template has no noDA.
#[test]
fn lockout_is_rejected_until_it_is_cleared() {
    let cloud = create_test_instance(ECC);
    cloud.enroll(ACME).unwrap();
    let before = assert_trusted(&cloud);
    trigger_lockout(&cloud);
    assert_untrusted(&cloud, "in lockout");
    cloud.run_tpm2("dictionarylockout --clear-lockout");
    assert_eq!(assert_trusted(&cloud), before);
}

#[test]
fn real_certificate_copied_into_another_tpm_is_rejected() {
    let Some(captures) = ravelin_tests::get_evidence_directory() else { return };
    let cloud = Cloud::new("aws");
    let captured = |name| fs::read(captures.join("gce").join(name)).unwrap();
    cloud.provision(RSA.0, &captured("quote-cos85/ak-cert.der"));
    cloud.provision(RSA.0 + 1, &captured("quote-cos85/ak.tpmt-public"));
    cloud.write("root.der", captured("ca/ek-root-2018.pem"));
    cloud.write("ca.pem", captured("ca/ek-intermediate-2.pem"));
    assert_error_contains(cloud.enroll("platform = 'gce'"), "copied from another machine");
    cloud.enroll("platform = 'any'").unwrap();
    assert_eq!(assert_trusted(&cloud).platform, None);
}

#[test]
fn draft_requires_what_a_real_boot_proves() {
    let Some(captures) = ravelin_tests::get_evidence_directory() else { return };
    let cloud = create_test_instance(ECC);
    let file = fs::read(captures.join("gce/eventlogs/cos101-sev.bin")).unwrap();
    let log = EventLog::parse(&file).unwrap();
    for pcr in 0..10 {
        for event in log.events(Bank::Sha256, pcr) {
            cloud.run_tpm2(&format!("pcrextend {pcr}:sha256={}", hex::encode(event.digest)));
        }
    }
    cloud.write("tpm/event-log", &file);
    assert!(draft_policy(&cloud, "").contains("\nplatform = \"any\"\n"));
    let policy = draft_policy(&cloud, "--chain root.der --chain ca.pem");
    for line in
        ["platform = \"gce\"", "project = \"acme-ci\"", "confidential = true", "secure_boot = true"]
    {
        assert!(policy.contains(&format!("\n{line}\n")), "{policy}");
    }
    enroll(&cloud, &policy, "--chain root.der --chain ca.pem").unwrap();
    cloud.assert_certified("gce");
    cloud.run_tpm2(&format!("pcrextend 7:sha256={}", "1".repeat(64)));
    assert_untrusted(&cloud, "replay of PCR 7");
}

#[test]
fn certificate_is_read_with_the_index_password_once_the_owner_has_one() {
    let cloud = create_test_instance(ECC);
    cloud.enroll(ACME).unwrap();
    cloud.run_tpm2("changeauth -c owner dummy");
    cloud.assert_certified("gce");
}
