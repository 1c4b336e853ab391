//! NitroTPM, as aws/NitroTPM-Tools and captured documents describe it.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use ciborium::{Value, cbor};
use rcgen::{Issuer, KeyPair, KeyUsagePurpose, date_time_ymd};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair};

use super::Cloud;
use super::ca::{build_certificate_params, generate_p384_key};
use crate::policies::draft_policy;
use crate::tpm_proxy::{
    GET_CAPABILITY, NV_DEFINE, NV_READ, NV_WRITE, TpmProxy, build_message, forward,
    get_message_code, read_u32,
};
use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_policy_requiring, enroll,
    trigger_lockout,
};

const MODULE: &str = "i-0123456789abcdef0-tpm0000000000000000";
const MAILBOX: u32 = 0x0180_5258;
const NV_READ_PUBLIC: u32 = 0x169;
const PCR_READ: u32 = 0x17e;
const VENDOR: u32 = 0x2000_0001;
/// TPM_RC_RETRY, TPM_RC_TESTING and TPM_RC_YIELDED.
const BUSY_CODES: [u32; 3] = [0x922, 0x90a, 0x908];
/// The largest NV index on a NitroTPM.
const MAX_INDEX_SIZE: usize = 8192;
/// The size of a real document with no optional parameter, excluding the nonce.
const BASE_DOCUMENT_SIZE: usize = 4893;
/// The default offset of AWS's clock ahead of a simulated guest's.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

fn encode_cbor(value: Result<Value, ciborium::value::Error>) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(&value.unwrap(), &mut bytes).unwrap();
    bytes
}

fn build_success_response(parameters: &[u8]) -> Option<Vec<u8>> {
    Some(build_message(
        0x8002,
        0,
        &[&(parameters.len() as u32).to_be_bytes(), parameters, &[0, 0, 1, 0, 0]],
    ))
}

/// Makes `cloud` an EC2 instance until the result is dropped. Its NitroTPM is as busy as AWS's
/// tool allows for, locks out after three failures, and has a clock that is ahead of the guest's.
pub fn emulate_instance(cloud: &Cloud) -> TpmProxy<'_> {
    emulate_nitro_tpm(cloud, 4, create_document_builder(cloud, "nitrotpm_pcrs", CLOCK_SKEW))
}

/// Adds AWS's vendor command to swtpm. `document` builds the response for a nonce. Each request
/// first gets `busy_count` retry responses. swtpm has no index as large as the mailbox, so a 1 KiB
/// index with the same attributes backs it.
fn emulate_nitro_tpm(
    cloud: &Cloud,
    busy_count: usize,
    document: impl Fn(&[u8]) -> Vec<u8> + Send + 'static,
) -> TpmProxy<'_> {
    cloud.run_tpm2("dictionarylockout --setup-parameters -n 3 -t 1000 -l 1000");
    let mut mailbox = Vec::new();
    let mut mailbox_size = MAX_INDEX_SIZE;
    let mut submission_count = 0;
    TpmProxy::new(cloud, move |mut command| {
        let end = command.len();
        let targets_mailbox = command.windows(4).any(|bytes| read_u32(bytes, 0) == MAILBOX);
        match get_message_code(&command) {
            NV_DEFINE if targets_mailbox => {
                let size = read_u32(&command, end - 4) as usize & 0xffff;
                assert!(size <= MAX_INDEX_SIZE, "mailbox size {size}");
                command[end - 2..].copy_from_slice(&1024_u16.to_be_bytes());
                let response = forward(&command)?;
                if get_message_code(&response) == 0 {
                    mailbox_size = size;
                }
                return Some(response);
            }
            NV_WRITE if targets_mailbox => {
                mailbox = command[33..end - 2].to_vec();
                submission_count = 0;
            }
            VENDOR if submission_count < busy_count => {
                submission_count += 1;
                return Some(build_message(0x8001, BUSY_CODES[submission_count % 3], &[]));
            }
            VENDOR => {
                let handles = [MAILBOX, MAILBOX, 9, 0x4000_0009].map(u32::to_be_bytes).concat();
                assert_eq!(command, build_message(0x8002, VENDOR, &[&handles, &[0; 5]]));
                let request: Value = ciborium::from_reader(&mailbox[..]).unwrap();
                let (name, fields) = &request.as_map().unwrap()[0];
                let nonce = fields.as_map().unwrap().iter().find(|field| field.0 == "nonce".into());
                let nonce = nonce.unwrap().1.as_bytes().unwrap();
                assert!(mailbox_size >= BASE_DOCUMENT_SIZE + nonce.len(), "{mailbox_size}");
                let document = Value::from(document(nonce));
                assert_eq!(*name, "Attestation".into());
                mailbox = encode_cbor(cbor!({ "Attestation" => { "document" => document } }));
                mailbox.resize(mailbox_size, 0xff);
                return build_success_response(&[]);
            }
            NV_READ if targets_mailbox => {
                let size = read_u32(&command, end - 4) >> 16;
                let offset = read_u32(&command, end - 4) & 0xffff;
                let chunk = &mailbox[offset as usize..][..size as usize];
                return build_success_response(&[&command[end - 4..end - 2], chunk].concat());
            }
            _ => {}
        }
        let mut response = forward(&command)?;
        match (get_message_code(&command), response.windows(4).position(|bytes| bytes == b"IBM\0"))
        {
            (NV_READ_PUBLIC, _) if targets_mailbox => {
                response[24..26].copy_from_slice(&(mailbox_size as u16).to_be_bytes());
            }
            (GET_CAPABILITY, Some(offset)) => response[offset..offset + 4].copy_from_slice(b"AMZN"),
            _ => {}
        }
        Some(response)
    })
}

/// Returns a function that builds documents as AWS does, from swtpm's current PCRs and with a clock
/// that is `clock_skew` ahead. Each has a new leaf, valid from 3 s earlier for three hours.
fn create_document_builder(
    cloud: &Cloud,
    pcrs_key: &'static str,
    clock_skew: Duration,
) -> impl Fn(&[u8]) -> Vec<u8> + Send + use<> {
    let leaf_key = generate_p384_key();
    let random = SystemRandom::new();
    let issuer_key = KeyPair::from_pem(&cloud.ca.intermediate.key().serialize_pem()).unwrap();
    let issuer =
        Issuer::new(build_certificate_params("Test CA", KeyUsagePurpose::KeyCertSign), issuer_key);
    let bundle = [&cloud.ca.root, &cloud.ca.intermediate].map(|ca| Value::from(ca.der().to_vec()));
    let algorithm = &ECDSA_P384_SHA384_FIXED_SIGNING;
    let key = EcdsaKeyPair::from_pkcs8(algorithm, leaf_key.serialized_der(), &random).unwrap();
    move |nonce| {
        let now = UNIX_EPOCH.elapsed().unwrap() + clock_skew;
        let mut params = build_certificate_params(
            &format!("{MODULE}.us-east-1.aws"),
            KeyUsagePurpose::DigitalSignature,
        );
        params.not_before = date_time_ymd(1970, 1, 1) + Duration::from_secs(now.as_secs() - 3);
        params.not_after = params.not_before + Duration::from_secs(3 * 3600);
        let leaf = Value::from(params.signed_by(&leaf_key, &issuer).unwrap().der().to_vec());
        let timestamp = now.as_millis() as u64;
        let pcr = |index: u32| {
            let selection = &(1_u32 << index).to_le_bytes()[..3];
            let response =
                forward(&build_message(0x8001, PCR_READ, &[&[0, 0, 0, 1, 0, 0x0c, 3], selection]));
            (index.into(), Value::from(&response.unwrap().last_chunk::<48>().unwrap()[..]))
        };
        let payload = Value::from(encode_cbor(cbor!({
            "module_id" => MODULE, "digest" => "SHA384", "timestamp" => timestamp,
            pcrs_key => Value::Map((0..24).map(pcr).collect()), "certificate" => leaf,
            "cabundle" => bundle, "public_key" => null, "user_data" => null,
            "nonce" => Value::from(nonce),
        })));
        let es384 = Value::from(&b"\xa1\x01\x38\x22"[..]);
        let empty = Value::Bytes(Vec::new());
        let signature =
            key.sign(&random, &encode_cbor(cbor!(["Signature1", es384, empty, payload])));
        encode_cbor(cbor!([es384, {}, payload, Value::from(signature.unwrap().as_ref())]))
    }
}

#[test]
fn instance_is_certified_to_the_helper_and_to_an_external_verifier() {
    let cloud = Cloud::new("aws");
    cloud.run_tpm2(&format!("pcrextend 0:sha384={}", "1".repeat(96)));
    let proxy = emulate_instance(&cloud);
    assert!(draft_policy(&cloud, "").contains("\nplatform = \"aws\"\n"));
    assert_error_contains(
        cloud.enroll("platform = 'aws'\nregion = 'eu-west-1'"),
        "region: expected",
    );
    enroll(&cloud, &build_policy_requiring(1, "platform = 'aws'\nregion = 'us-east-1'"), "")
        .unwrap();
    assert_eq!(cloud.assert_certified("aws").instance.as_deref(), Some("i-0123456789abcdef0"));
    assert_eq!(cloud.verify("i-0123456789abcdef0").unwrap()["proof"], "certified");
    cloud.install(&build_policy_requiring(2, "platform = 'any'"));
    cloud.assert_certified("aws");
    drop(proxy);
    cloud.install(&build_policy_requiring(3, "platform = 'aws'"));
    assert_untrusted(&cloud, "found no NitroTPM document: this is not an EC2 instance");
    assert_eq!(cloud.run_tpm2("getcap handles-nv-index"), b"- 0x1805256\n- 0x1805257\n");
}

#[test]
fn enclaves_document_and_a_replayed_one_are_rejected() {
    let cloud = Cloud::new("aws");
    let proxy = emulate_nitro_tpm(&cloud, 0, create_document_builder(&cloud, "pcrs", CLOCK_SKEW));
    assert_error_contains(cloud.enroll("platform = 'aws'"), "a Nitro Enclaves document");
    drop(proxy);
    let fresh = create_document_builder(&cloud, "nitrotpm_pcrs", CLOCK_SKEW);
    let first = std::cell::OnceCell::new();
    let _proxy =
        emulate_nitro_tpm(&cloud, 0, move |nonce| first.get_or_init(|| fresh(nonce)).clone());
    cloud.enroll("platform = 'aws'").unwrap();
    assert_untrusted(&cloud, "made for another request");
}

/// The captured document's certificates have expired, which is the first check that fails.
#[test]
fn real_document_copied_into_another_tpm_is_rejected() {
    let Some(captures) = ravelin_tests::get_evidence_directory() else { return };
    let cloud = Cloud::new("gce");
    let captured = fs::read(captures.join("aws/nitrotpm-document.cose")).unwrap();
    let _proxy = emulate_nitro_tpm(&cloud, 0, move |_| captured.clone());
    assert_error_contains(cloud.enroll("platform = 'aws'"), "2026-02-03");
    cloud.enroll("platform = 'any'").unwrap();
    assert_eq!(assert_trusted(&cloud).platform, None);
}

/// Emulates an instance with no busy responses and no clock skew, to test one failure at a time.
fn emulate_ideal_instance(cloud: &Cloud) -> TpmProxy<'_> {
    emulate_nitro_tpm(cloud, 0, create_document_builder(cloud, "nitrotpm_pcrs", Duration::ZERO))
}

#[test]
fn unclean_stops_cause_no_lockout_and_a_lockout_does_not_stop_attestation() {
    let cloud = Cloud::new("aws");
    let _proxy = emulate_ideal_instance(&cloud);
    cloud.enroll("platform = 'aws'").unwrap();
    for _ in 0..5 {
        cloud.stop_uncleanly();
        cloud.assert_certified("aws");
    }
    let properties = String::from_utf8(cloud.run_tpm2("getcap properties-variable")).unwrap();
    assert!(properties.contains("LOCKOUT_COUNTER: 0x0\n"), "{properties}");
    trigger_lockout(&cloud);
    cloud.assert_certified("aws");
}

#[test]
fn mailbox_that_release_0_1_left_is_replaced_even_in_lockout() {
    let cloud = Cloud::new("aws");
    cloud.run_tpm2(&format!("nvdefine {MAILBOX} -s 1024 -a authread|authwrite"));
    let _proxy = emulate_ideal_instance(&cloud);
    trigger_lockout(&cloud);
    cloud.enroll("platform = 'aws'").unwrap();
    cloud.assert_certified("aws");
    assert!(!cloud.has_index(MAILBOX));
}

#[test]
fn vendor_command_is_submitted_up_to_five_times() {
    let cloud = Cloud::new("aws");
    let proxy = emulate_nitro_tpm(
        &cloud,
        5,
        create_document_builder(&cloud, "nitrotpm_pcrs", Duration::ZERO),
    );
    let reason = cloud.enroll("platform = 'aws'").unwrap_err();
    drop(proxy);
    let _proxy = emulate_nitro_tpm(
        &cloud,
        4,
        create_document_builder(&cloud, "nitrotpm_pcrs", Duration::ZERO),
    );
    cloud.enroll("platform = 'aws'").unwrap();
    cloud.assert_certified("aws");
    assert!(reason.contains("response code 0x908") && !reason.contains("not an EC2"), "{reason}");
}

#[test]
fn guest_clock_may_be_minutes_slow_but_not_an_hour() {
    let cloud = Cloud::new("aws");
    let proxy = emulate_nitro_tpm(
        &cloud,
        0,
        create_document_builder(&cloud, "nitrotpm_pcrs", Duration::from_secs(290)),
    );
    cloud.enroll("platform = 'aws'").unwrap();
    cloud.assert_certified("aws");
    assert_eq!(cloud.verify("i-0123456789abcdef0").unwrap()["proof"], "certified");
    drop(proxy);
    let _proxy = emulate_nitro_tpm(
        &cloud,
        0,
        create_document_builder(&cloud, "nitrotpm_pcrs", Duration::from_secs(3600)),
    );
    assert_untrusted(&cloud, "The clock is probably behind");
}

#[test]
fn instance_type_without_attestation_and_full_nv_memory_are_reported() {
    let cloud = Cloud::new("aws");
    // Such a NitroTPM has the standard limit of 2048 bytes for an index, as swtpm does.
    let proxy = TpmProxy::new(&cloud, |command| {
        let mut response = forward(&command)?;
        if let Some(offset) = response.windows(4).position(|bytes| bytes == b"IBM\0") {
            response[offset..offset + 4].copy_from_slice(b"AMZN");
        }
        Some(response)
    });
    assert_error_contains(
        cloud.enroll("platform = 'aws'"),
        "instance type's NitroTPM does not support",
    );
    drop(proxy);
    let _proxy = TpmProxy::new(&cloud, |command| match get_message_code(&command) {
        NV_DEFINE => Some(build_message(0x8001, 0x14b, &[])),
        _ => forward(&command),
    });
    let reason = cloud.enroll("platform = 'aws'").unwrap_err();
    assert!(reason.contains("NV memory is full") && !reason.contains("not an EC2"), "{reason}");
}
