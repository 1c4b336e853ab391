//! Azure's vTPM, laid out as OpenHCL does it (microsoft/openvmm, `vm/devices/tpm`).

use std::fs;
use std::sync::mpsc;
use std::time::{Duration, UNIX_EPOCH};

use ravelin_evidence::sha256;
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, KeyUsagePurpose, date_time_ymd};

use super::ca::{TpmKey, build_certificate_params};
use super::{Cloud, SIGNING_KEY_ATTRIBUTES};
use crate::secrets::add_secret;
use crate::tpm_proxy::{NV_READ, TpmProxy, forward, get_message_code, read_u32};
use crate::vault_migration::clone_tpm;
use crate::{assert_error_contains, assert_untrusted, client_command, run_command, run_helper};

pub const CERTIFICATE: u32 = 0x01c1_01d0;
const REPORT: u32 = 0x0140_0001;
/// OpenHCL's index has 4096 bytes, but swtpm has none over 2048.
const CERTIFICATE_INDEX_SIZE: usize = 2048;

/// A VM with its attestation key, whose certificate has not arrived yet.
pub fn create_vm() -> (Cloud, TpmKey) {
    let cloud = Cloud::new("azure");
    let key = create_attestation_key(&cloud);
    define_platform_index(&cloud, CERTIFICATE, CERTIFICATE_INDEX_SIZE);
    (cloud, key)
}

fn create_attestation_key(cloud: &Cloud) -> TpmKey {
    let key = cloud.create_key(&format!(
        "createprimary -C e -G rsa2048:rsassa-sha256:null -a {SIGNING_KEY_ATTRIBUTES}|noda"
    ));
    cloud.persist_key(0x8100_0003);
    key
}

/// Defines `index` anew with OpenHCL's attributes, and returns its random 64-bit password.
fn define_platform_index(cloud: &Cloud, index: u32, size: usize) -> String {
    if cloud.has_index(index) {
        cloud.run_tpm2(&format!("nvundefine -C p {index}"));
    }
    let password = format!("hex:{:016x}", fastrand::u64(1..));
    let attributes = "authread|authwrite|ownerread|platformcreate|no_da";
    cloud.run_tpm2(&format!("nvdefine -C p {index} -s {size} -a {attributes} -p {password}"));
    password
}

fn write_platform_index(cloud: &Cloud, index: u32, content: &[u8]) {
    let password = define_platform_index(cloud, index, content.len());
    cloud.write("content", content);
    cloud.run_tpm2(&format!("nvwrite {index} -P {password} -i content"));
}

/// The parameters of a leaf that is valid for `days`, for a `TrustedVM` or a `ConfidentialVM`.
pub fn build_leaf_params(vm_type: &str, days: i64) -> CertificateParams {
    let name = format!("2ede2d53.{vm_type}.Azure.windows.net");
    let mut params = build_certificate_params(&name, KeyUsagePurpose::DigitalSignature);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::Other(vec![2, 23, 133, 8, 3])];
    let end = UNIX_EPOCH.elapsed().unwrap().as_secs().saturating_add_signed(days * 86400);
    params.not_after = date_time_ymd(1970, 1, 1) + Duration::from_secs(end);
    params
}

/// Puts the DER certificate `leaf` in the TPM, padded as Azure pads it.
pub fn install_leaf(cloud: &Cloud, leaf: &[u8]) {
    let mut content = leaf.to_vec();
    content.resize(CERTIFICATE_INDEX_SIZE, 0);
    write_platform_index(cloud, CERTIFICATE, &content);
}

/// Has the cloud's CA certify `key` for `days`.
pub fn certify(cloud: &Cloud, key: &TpmKey, vm_type: &str, days: i64) {
    install_leaf(cloud, &cloud.ca.issue(&build_leaf_params(vm_type, days), key));
}

/// Builds an SEV-SNP paravisor report that lists the RSA `modulus`.
fn build_report(modulus: &[u8]) -> Vec<u8> {
    let pem = pem::encode(&pem::Pem::new("", modulus));
    let base64: String = pem.lines().filter(|line| !line.starts_with('-')).collect();
    let modulus = base64.replace('+', "-").replace('/', "_").replace('=', "");
    let claims = format!(r#"{{"keys":[{{"kid":"HCLAkPub","kty":"RSA","n":"{modulus}"}}]}}"#);
    let mut report = b"HCLA".to_vec();
    report.resize(32 + 0x50, 0);
    report.extend(sha256(claims.as_bytes()));
    report.resize(1216, 0);
    let length = claims.len() as u32;
    report.extend([length + 20, 1, 2, 1, length].map(u32::to_le_bytes).concat());
    [&report, claims.as_bytes()].concat()
}

#[test]
fn trusted_launch_is_certified_and_a_renewed_leaf_keeps_working() {
    let (cloud, key) = create_vm();
    certify(&cloud, &key, "TrustedVM", 20);
    assert_error_contains(
        cloud.enroll("platform = 'azure'\nconfidential = true"),
        "an ordinary one",
    );
    cloud.enroll("platform = 'azure'").unwrap();
    let first = cloud.assert_certified("azure");
    assert_eq!(cloud.verify("2ede2d53").unwrap()["proof"], "certified");
    let has_expiry_warning =
        || run_command(client_command(&cloud).arg("status")).unwrap().contains("expires in");
    assert!(has_expiry_warning());
    certify(&cloud, &key, "TrustedVM", -1);
    assert_untrusted(&cloud, "it expired on");
    certify(&cloud, &key, "TrustedVM", 365);
    assert_eq!(cloud.assert_certified("azure").instance, first.instance);
    assert!(!has_expiry_warning());
}

#[test]
fn confidential_vm_is_certified_only_with_its_own_report() {
    let (cloud, key) = create_vm();
    certify(&cloud, &key, "ConfidentialVM", 20);
    write_platform_index(&cloud, REPORT, &build_report(&key.0[33..289]));
    cloud.enroll("platform = 'azure'\nconfidential = true").unwrap();
    cloud.assert_certified("azure");
    write_platform_index(&cloud, REPORT, &build_report(&[7; 256]));
    assert_untrusted(&cloud, "from another VM");
}

#[test]
fn swapped_key_is_rejected() {
    let (cloud, key) = create_vm();
    certify(&cloud, &key, "TrustedVM", 20);
    cloud.enroll("platform = 'azure'").unwrap();
    cloud.assert_certified("azure");
    cloud.run_tpm2("evictcontrol -c 0x81000003");
    assert_untrusted(&cloud, "found no key");
    cloud.create_key(&format!(
        "createprimary -C o -G rsa2048:rsassa-sha256:null -a {SIGNING_KEY_ATTRIBUTES}|noda"
    ));
    cloud.persist_key(0x8100_0003);
    assert_untrusted(&cloud, "the key was replaced");
}

/// After the captured leaf expires, the expiry is the reported reason.
#[test]
fn real_certificate_copied_into_another_tpm_is_rejected() {
    let Some(captures) = ravelin_tests::get_evidence_directory() else { return };
    let (cloud, _) = create_vm();
    let captured = |name| fs::read(captures.join("azure").join(name)).unwrap();
    install_leaf(&cloud, &captured("cvm-tdx-2026/ak-cert.der"));
    cloud.write("root.der", captured("ca/virtual-tpm-root-2023.pem"));
    cloud.write("ca.pem", captured("cvm-tdx-2026/intermediates.pem"));
    let reason = cloud.enroll("platform = 'azure'").unwrap_err();
    assert!(
        reason.contains("copied from another machine") || reason.contains("it expired on"),
        "{reason}"
    );
}

#[test]
fn undelivered_certificate_is_reported_and_requested_again() {
    let (cloud, key) = create_vm();
    let (sender, receiver) = mpsc::channel();
    let proxy = TpmProxy::new(&cloud, move |command| {
        if get_message_code(&command) == NV_READ {
            sender.send(read_u32(&command, 14)).unwrap();
        }
        forward(&command)
    });
    assert_error_contains(run_helper(&cloud, "survey"), "Azure has not delivered it yet");
    // OpenHCL repeats its request to the host only on an NV read.
    assert!(receiver.try_iter().any(|index| index == CERTIFICATE));
    drop(proxy);
    assert_error_contains(cloud.enroll("platform = 'azure'"), "Azure has not delivered it yet");
    install_leaf(&cloud, &[]);
    assert_error_contains(cloud.enroll("platform = 'azure'"), "Azure has not delivered it yet");
    certify(&cloud, &key, "TrustedVM", 20);
    cloud.enroll("platform = 'azure'").unwrap();
    cloud.reboot();
    cloud.assert_certified("azure");
}

#[test]
fn clone_cannot_open_the_secrets_and_enrolls_as_a_new_machine() {
    let (cloud, key) = create_vm();
    certify(&cloud, &key, "TrustedVM", 20);
    cloud.enroll("platform = 'azure'").unwrap();
    add_secret(&cloud, "TOKEN", "dummy-4f1d-value").unwrap();
    clone_tpm(&cloud);
    certify(&cloud, &create_attestation_key(&cloud), "TrustedVM", 20);
    cloud.reboot();
    assert_error_contains(run_helper(&cloud, "secret list"), "as in a clone");
    assert_untrusted(&cloud, "as in a clone");
    run_helper(&cloud, "unenroll").unwrap();
    cloud.enroll("platform = 'azure'").unwrap();
    cloud.assert_certified("azure");
    assert_eq!(run_helper(&cloud, "secret list").unwrap(), "");
}
