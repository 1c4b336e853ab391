//! Captured quotes and their event logs. Their nonces are not Ravelin's, so the tests call each
//! verification step separately.

use std::path::Path;

use ravelin_evidence::boot::cmdline::Loader;
use ravelin_evidence::boot::{Boot, SecureBoot, cmdline, post_boot};
use ravelin_evidence::cert::{self, Certificate};
use ravelin_evidence::key::{PublicArea, PublicKey, Signature};
use ravelin_evidence::log::EventLog;
use ravelin_evidence::platform::aws::Document;
use ravelin_evidence::platform::azure::HclReport;
use ravelin_evidence::quote::{Quote, VerifiedQuote};
use ravelin_evidence::{Bank, Evidence, Pcrs, VerificationError, platform};
use ravelin_proto::policy::Requires;
use ravelin_tests::get_evidence_directory;
use serde_json::Value;

use crate::forge::Machine;
use crate::{assert_verification_fails, read};

fn read_json(directory: &Path, name: &str) -> Value {
    serde_json::from_slice(&read(directory, name)).unwrap()
}

fn decode_hex(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn decode_base64(value: &Value) -> Vec<u8> {
    let text = value.as_str().unwrap().replace('-', "+").replace('_', "/");
    let padding = "=".repeat(text.len().next_multiple_of(4) - text.len());
    let block = format!("-----BEGIN X-----\n{text}{padding}\n-----END X-----\n");
    pem::parse(block).unwrap().into_contents()
}

fn parse_pcrs(values: &Value) -> Pcrs {
    values
        .as_object()
        .unwrap()
        .iter()
        .map(|(pcr, value)| (pcr.parse().unwrap(), decode_hex(value)))
        .collect()
}

fn parse_certified_key(file: &[u8]) -> PublicKey {
    Certificate::parse(&cert::split_certificates(file)[0]).unwrap().key().unwrap()
}

fn with_log(event_log: Vec<u8>) -> Evidence {
    Evidence { event_log, ..Evidence::default() }
}

#[test]
fn gce_quote_verifies_in_every_bank() {
    let Some(captures) = get_evidence_directory() else { return };
    let directory = &captures.join("gce/quote-cos85");
    let key = PublicArea::parse(&read(directory, "ak.tpmt-public")).unwrap();
    key.check_attestation_attributes().unwrap();
    assert_eq!(key.key, parse_certified_key(&read(directory, "ak-cert.der")));
    let evidence = with_log(read(directory, "eventlog.bin"));
    for bank in [Bank::Sha1, Bank::Sha256, Bank::Sha384] {
        let signature = read(directory, &format!("quote-{bank}.sig"));
        let (signature, hash) = Signature::parse(&signature).unwrap();
        let attest = &read(directory, &format!("quote-{bank}.attest"));
        let pcrs = &parse_pcrs(&read_json(directory, &format!("pcrs-{bank}.json")));
        let quote = Quote { attest, signature, hash, bank, pcrs };
        assert_verification_fails(quote.verify(&key.key, &[0x90, 0x08]), &["freshness"]);
        let quote = quote.verify(&key.key, &[0x90, 0x09]).unwrap();
        let boot = Boot::new(&evidence, &quote);
        boot.verify_replay("all", &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 23]).unwrap();
        assert_eq!(boot.secure_boot(), Ok(SecureBoot::On));
        assert_eq!(boot.gce_technology(), Ok(Some("sev")));
    }
}

/// A quote by a P-256 key, with its signature in DER.
fn verify_ecc_quote(capture: &Value, bank: Bank) -> (PublicKey, VerifiedQuote) {
    let point = &capture["ak_pubkeys"]["ecc_p256"];
    let tpm = &capture["attestation"]["tpm"]["ecc_p256"];
    let key = PublicKey::Ecc([vec![4], decode_hex(&point["x"]), decode_hex(&point["y"])].concat());
    let attest = &decode_hex(&tpm["attest_data"]);
    let signature = decode_hex(&tpm["signature"]);
    let signature = Signature::EcdsaDer(&signature);
    let pcrs = &parse_pcrs(&capture["pcrs"][bank.to_string()]);
    let quote = Quote { attest, signature, hash: Bank::Sha256, bank, pcrs };
    let quote = quote.verify(&key, &decode_hex(&capture["nonce"])).unwrap();
    (key, quote)
}

#[test]
fn gce_intermediates_with_the_same_name_are_distinguished() {
    let Some(captures) = get_evidence_directory() else { return };
    let capture = read_json(&captures, "gce/quote-confidential-amd.json");
    let capture_chain = capture["attestation"]["gcp"]["ak_cert_chain"].as_str().unwrap().as_bytes();
    assert_eq!(verify_ecc_quote(&capture, Bank::Sha256).0, parse_certified_key(capture_chain));
    let mut chain = vec![
        read(&captures, "gce/ca/ek-ak-intermediate-v3.pem"),
        read(&captures, "gce/ca/ek-ak-root-2022.pem"),
    ];
    assert_verification_fails(
        platform::identify(capture_chain, &chain, 1770019067),
        &["EK/AK CA Intermediate", "share a name"],
    );
    chain.push(capture_chain.to_vec());
    let identity = platform::identify(capture_chain, &chain, 1770019067).unwrap();
    assert_eq!(identity.instance.unwrap(), "3414240648225485836");
    assert_eq!([identity.project.unwrap(), identity.zone.unwrap()], ["lockboot", "us-central1-f"]);
}

#[test]
fn aws_quote_is_digested_with_the_signatures_hash_and_agrees_with_its_document() {
    let Some(captures) = get_evidence_directory() else { return };
    let capture = read_json(&captures, "aws/nitrotpm-quote.json");
    let document =
        Document::parse(&decode_hex(&capture["attestation"]["nitro"]["document"])).unwrap();
    assert_eq!(verify_ecc_quote(&capture, Bank::Sha384).1.pcrs(), &document.pcrs);
    assert_eq!(document.nonce, Some(decode_hex(&capture["nonce"])));
}

#[test]
fn windows_quote_verifies_but_meets_no_policy() {
    let Some(captures) = get_evidence_directory() else { return };
    let capture = read_json(&captures, "gce/quote-windows-sha1.json");
    let values = capture["Log"]["PCRs"].as_array().unwrap().iter();
    let mut machine = Machine::new(Requires::default());
    machine.evidence = Evidence {
        key: decode_base64(&capture["AK"]["Public"]),
        quote: decode_base64(&capture["Quote"]["Quote"]),
        signature: decode_base64(&capture["Quote"]["Signature"]),
        bank: Bank::Sha1,
        pcrs: values
            .map(|value| (value["Index"].as_u64().unwrap() as u8, decode_base64(&value["Digest"])))
            .collect(),
        event_log: decode_base64(&capture["Log"]["Raw"]),
        ..machine.evidence
    };
    let evidence = &machine.evidence;
    let (signature, hash) = Signature::parse(&evidence.signature).unwrap();
    let quote =
        Quote { attest: &evidence.quote, signature, hash, bank: hash, pcrs: &evidence.pcrs };
    let quote = quote.verify(&PublicArea::parse(&evidence.key).unwrap().key, &[]).unwrap();
    assert_eq!(Boot::new(evidence, &quote).secure_boot(), Ok(SecureBoot::On));
    assert_verification_fails(machine.verify_evidence(), &["sha256 or stronger"]);
}

fn verify_azure_quote(
    directory: &Path,
    key: &PublicKey,
    nonce: &[u8],
) -> Result<VerifiedQuote, VerificationError> {
    let attest = &read(directory, "quote.attest");
    let signature = read(directory, "quote.rawsig");
    let hash = Bank::Sha256;
    let pcrs = &parse_pcrs(&read_json(directory, "pcrs-sha256.json"));
    Quote { attest, signature: Signature::RsaPkcs1(&signature), hash, bank: hash, pcrs }
        .verify(key, nonce)
}

#[test]
fn azure_confidential_quotes_are_by_the_key_in_the_report() {
    let Some(captures) = get_evidence_directory() else { return };
    let unrelated_key = parse_certified_key(&read(&captures, "azure/trusted-launch/ak-cert.der"));
    for (name, nonce) in [("tdx-2025", &[0; 32][..]), ("tdx-2026", &[0; 32]), ("snp", b"challenge")]
    {
        let directory = &captures.join(format!("azure/cvm-{name}"));
        let report = read(directory, "hcl-report.bin");
        let report = HclReport::parse(&report).unwrap().unwrap();
        let claims: Value = serde_json::from_slice(report.claims).unwrap();
        let key = PublicKey::rsa(
            &decode_base64(&claims["keys"][0]["n"]),
            &decode_base64(&claims["keys"][0]["e"]),
        );
        assert!(name == "snp" || key == parse_certified_key(&read(directory, "ak-cert.der")));
        assert!(report.lists_key(&key) && !report.lists_key(&unrelated_key));
        assert_eq!(verify_azure_quote(directory, &key, nonce).unwrap().pcrs().len(), 24);
    }
}

#[test]
fn azure_quote_by_a_guests_own_key_is_not_the_certified_keys() {
    let Some(captures) = get_evidence_directory() else { return };
    let directory = &captures.join("azure/trusted-launch");
    let nonce =
        hex::decode("0efb4d54837cedf4f66dd77ffcb32a4d4bd315dffd6cbfa5977e4c018c1f372a").unwrap();
    let other = pem::parse(read(directory, "other-ak.pem")).unwrap();
    let other = PublicKey::rsa(&other.contents()[33..289], &[1, 0, 1]);
    assert_eq!(verify_azure_quote(directory, &other, &nonce).unwrap().pcrs().len(), 8);
    let certified = parse_certified_key(&read(directory, "ak-cert.der"));
    assert_verification_fails(
        verify_azure_quote(directory, &certified, &nonce),
        &["quote signature"],
    );
}

fn read_rig_pcrs(directory: &Path) -> Pcrs {
    let text = String::from_utf8(read(directory, "pcrs-sha256.txt")).unwrap();
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    lines.map(|(pcr, value)| (pcr.parse().unwrap(), hex::decode(value).unwrap())).collect()
}

#[test]
fn vm_quotes_verify_and_key_names_match() {
    let Some(captures) = get_evidence_directory() else { return };
    for name in ["direct-6.12", "direct-6.12-no-landlock", "secureboot-grub-6.12"] {
        let directory = &captures.join("qemu/rig").join(name);
        let key = PublicArea::parse(&read(directory, "ak.pub")[2..]).unwrap();
        assert_eq!(key.name, read(directory, "ak.name"));
        let attest = &read(directory, "quote.msg");
        let signature = read(directory, "quote.sig");
        let (signature, hash) = Signature::parse(&signature).unwrap();
        let pcrs = &read_rig_pcrs(directory).into_iter().take(15).collect();
        let quote = Quote { attest, signature, hash, bank: hash, pcrs };
        quote.verify(&key.key, &hex::decode("0011223344556677").unwrap()).unwrap();
    }
    let certs = &captures.join("qemu/rig/certs");
    let endorsement = PublicArea::parse(&read(certs, "ek-rsa2048.tpm2b_public")[2..]).unwrap();
    assert_eq!(endorsement.key, parse_certified_key(&read(certs, "ek-rsa2048.der")));
    assert_verification_fails(endorsement.check_attestation_attributes(), &["attribute sign"]);
}

#[test]
fn each_boot_method_meets_the_expected_requirements() {
    let Some(captures) = get_evidence_directory() else { return };
    for (name, secure, cmdline) in [
        ("direct-6.1", Err("found off"), true),
        ("direct-6.12", Err("found off"), true),
        ("direct-6.12-no-landlock", Err("found off"), true),
        ("secureboot-direct-unmeasured-6.12", Err("not measured"), false),
        ("secureboot-grub-6.12", Ok(()), true),
        ("secureboot-uki-6.12", Ok(()), true),
    ] {
        let directory = &captures.join("qemu/rig").join(name);
        let with_boot_events = String::from_utf8(read(directory, "cmdline.txt")).unwrap();
        let verify_evidence = |requires, claimed: &str| {
            let mut machine = Machine::new(requires);
            machine.evidence.event_log = read(directory, "eventlog.bin");
            machine.evidence.cmdline = claimed.into();
            machine.pcrs = read_rig_pcrs(directory);
            machine.appraise().map(drop)
        };
        let result = verify_evidence(
            Requires { secure_boot: true, ..Requires::default() },
            &with_boot_events,
        );
        match secure {
            Ok(()) => result.unwrap(),
            Err(found) => assert_verification_fails(result, &["secure_boot", found]),
        }
        let exactly = |line: &str| Requires { cmdline: vec![line.into()], ..Requires::default() };
        assert_eq!(
            verify_evidence(exactly(&with_boot_events), &with_boot_events).is_ok(),
            cmdline,
            "{name}"
        );
        let other = with_boot_events.replace(" quiet", "");
        assert_verification_fails(
            verify_evidence(exactly(&other), &other),
            &["cmdline: expected a measurement"],
        );
        assert_verification_fails(
            verify_evidence(exactly(&other), &with_boot_events),
            &["cmdline"],
        );
    }
}

#[test]
fn command_line_is_read_from_each_distributions_grub_log() {
    let Some(captures) = get_evidence_directory() else { return };
    for name in ["rhel8-secure-boot", "cos101-sev", "ubuntu2104-no-dbx", "ubuntu2404-sev-snp"] {
        let log = read(&captures, &format!("gce/eventlogs/{name}.bin"));
        let log = EventLog::parse(&log).unwrap();
        let line =
            str::from_utf8(cmdline::find_grub_cmdlines(&log, Bank::Sha256).unwrap()[0]).unwrap();
        assert!(line.split(' ').next().unwrap().contains("vmlinuz") && line.contains(" root="));
        let with_boot_events = format!("BOOT_IMAGE={line}\n");
        assert_eq!(
            cmdline::verify_measurement(&log, Bank::Sha256, &with_boot_events),
            Ok(Loader::Grub)
        );
    }
}

#[test]
fn firmware_that_does_not_log_its_exit_is_allowed_for() {
    let Some(captures) = get_evidence_directory() else { return };
    let log = read(&captures, "bare-metal/eventlogs/ebs-events-missing.bin");
    let logged = EventLog::parse(&log).unwrap().replay_pcr(Bank::Sha1, 5);
    let real = hex::decode("31245808d6d35849bc394f6343f2b3ff908ed5e3").unwrap();
    assert_ne!(logged, real);
    assert!(post_boot::can_extend_to(Bank::Sha1, 5, &logged, &real, &[]));
    assert!(!post_boot::can_extend_to(Bank::Sha1, 4, &logged, &real, &[]));
}
