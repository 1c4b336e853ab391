//! `ravelin inspect` returns the known result for each capture.

use std::fs;
use std::path::Path;

use ravelin_evidence::cert::{self, Certificate};
use ravelin_evidence::key::PublicKey;
use ravelin_evidence::{platform, roots};
use ravelin_tests::get_evidence_directory;
use serde_json::{Value, json};

use crate::{assert_exit, json, read, run_ravelin};

const GCE_2018: &str = "--chain gce/ca/ek-root-2018.pem --chain gce/ca/ek-intermediate-2.pem \
                        --chain gce/ca/ek-intermediate-3.pem";
const GCE_2022: &str =
    "--chain gce/ca/ek-ak-root-2022.pem --chain gce/ca/ek-ak-intermediate-v3.pem";
const AZURE: &str = "--chain azure/ca/virtual-tpm-root-2023.pem \
                     --chain azure/ca/global-virtual-tpm-ca-03.pem \
                     --chain azure/cvm-tdx-2026/intermediates.pem";
const MANUFACTURERS: &str = "--chain bare-metal/ca/vendor-roots.pem \
                      --chain bare-metal/ca/vendor-intermediates.pem";
const AMD: &str = "--chain amd/milan-ask-ark-asvk.pem --at 1738085215";

fn inspect(directory: &Path, arguments: &str) -> Value {
    json(&run_ravelin(directory, &format!("inspect --json {arguments}")))
}

#[track_caller]
fn assert_fields(result: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(result.get(key), Some(value), "{key} in {result:#}");
    }
}

#[track_caller]
fn assert_unproven(result: &Value, reason: &str) {
    assert_fields(result, json!({ "platform": null, "instance": null }));
    assert!(result["reason"].as_str().unwrap().contains(reason), "{result:#}");
}

#[test]
fn every_log_replays_to_its_known_values() {
    let Some(captures) = get_evidence_directory() else { return };
    let mut log_count = 0;
    for directory in ["gce/eventlogs", "bare-metal/eventlogs", "qemu/eventlogs", "edge-cases"] {
        let directory = captures.join(directory);
        for entry in fs::read_dir(&directory).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let Some(stem) = name.strip_suffix(".expected.json") else { continue };
            let expected_fields: Value = serde_json::from_slice(&read(&directory, &name)).unwrap();
            let result = inspect(&directory, &format!("{stem}.bin"));
            for key in ["events", "format", "pcrs"] {
                assert_eq!(result[key], expected_fields[key], "{key} of {stem}");
            }
            assert_eq!(result["secure_boot_state"], expected_fields["secure_boot"], "{stem}");
            assert_eq!(result["secure_boot"], expected_fields["secure_boot"] == "on", "{stem}");
            let technologies = ["none", "sev", "sev-es", "tdx", "sev-snp"];
            let technology =
                expected_fields["gce_tech"].as_u64().map(|byte| technologies[byte as usize]);
            assert_eq!(result["gce_confidential"], json!(technology), "{stem}");
            let locality = expected_fields["startup_locality"]
                .as_u64()
                .or(expected_fields.get("hcrtm").map(|_| 4));
            assert_eq!(result["startup_locality"], json!(locality), "{stem}");
            log_count += 1;
        }
    }
    assert!(log_count >= 16, "only {log_count} logs were found");
}

#[test]
fn secure_boot_is_on_only_if_what_was_booted_was_measured() {
    let Some(captures) = get_evidence_directory() else { return };
    for (boot, on) in [("direct-unmeasured", false), ("grub", true), ("uki", true)] {
        let result = inspect(&captures, &format!("qemu/rig/secureboot-{boot}-6.12/eventlog.bin"));
        assert_fields(&result, json!({ "secure_boot": on }));
    }
}

#[test]
fn gce_certificates_name_their_instance() {
    let Some(captures) = get_evidence_directory() else { return };
    let new = (GCE_2022, 1669232023, "218557372616137117", "cs-debug-pca");
    let old = (GCE_2018, 1665178130, "5780156274199835632", "cs-debug");
    let cos = (GCE_2018, 1630455065, "6797026933021542085", "cos-test");
    for (file, key_use, (chain, timestamp, instance, name)) in [
        ("certs/pca_tpm_rsa_sign_cert.pem", "attestation", new),
        ("certs/pca_tpm_rsa_enc_cert.pem", "endorsement", new),
        ("certs/pca_tpm_ecc_enc_cert.pem", "endorsement", new),
        ("certs/uca_tpm_ecc_sign_cert.pem", "attestation", old),
        ("certs/uca_tpm_rsa_enc_cert.pem", "endorsement", old),
        ("quote-cos85/ak-cert.der", "attestation", cos),
    ] {
        let result = inspect(&captures, &format!("gce/{file} {chain} --at {timestamp}"));
        assert_fields(&result, json!({ "platform": "gce", "instance": instance, "name": name }));
        assert_fields(&result, json!({ "zone": "us-central1-a", "key_use": key_use }));
        assert_fields(&result, json!({ "project": "google.com:wuale-gcp-testing" }));
        assert_fields(&result, json!({ "project_number": "117478743145" }));
        assert_unproven(
            &inspect(&captures, &format!("gce/{file} --at {timestamp}")),
            "ravelin chain",
        );
        assert_unproven(
            &inspect(&captures, &format!("gce/{file} {chain} --at 1600000000")),
            "starts on",
        );
    }
}

#[test]
fn azure_certificates_name_their_instance() {
    let Some(captures) = get_evidence_directory() else { return };
    for (directory, valid, instance, confidential) in [
        ("cvm-tdx-2026", 1780880400, "2ede2d532aaf", true),
        ("cvm-tdx-2025", 1764550800, "353c6d9a70bc", true),
        ("trusted-launch", 1785114000, "f859864a6a31", false),
    ] {
        let inspect_at = |timestamp| {
            inspect(&captures, &format!("azure/{directory}/ak-cert.der {AZURE} --at {timestamp}"))
        };
        assert_fields(&inspect_at(valid), json!({ "platform": "azure", "instance": instance }));
        assert_fields(&inspect_at(valid), json!({ "confidential": confidential }));
        assert_unproven(&inspect_at(1900000000), "expired");
    }
}

#[test]
fn manufacturer_endorsement_certificates_chain_to_their_roots() {
    let Some(captures) = get_evidence_directory() else { return };
    let st = "--chain bare-metal/ca/stm-rsa-intermediate-05.pem --chain bare-metal/ca/stm-ek-root.pem \
              --chain bare-metal/ca/globalsign-tpm-root.pem";
    for (file, chain) in [
        ("infineon-rsa", MANUFACTURERS),
        ("stm-rsa", st),
        ("nuvoton-unsorted-rdn", "--chain bare-metal/ca/nuvoton-root-2111.pem"),
    ] {
        let result =
            inspect(&captures, &format!("bare-metal/ek/{file}.der {chain} --at 1767225600"));
        assert_fields(&result, json!({ "platform": "hardware", "key_use": "endorsement" }));
    }
}

#[test]
fn tpm_1_2_certificates_are_rejected() {
    let Some(captures) = get_evidence_directory() else { return };
    for (file, issuer) in [("stm-nv-header", "Intermediate CA 02"), ("nuvoton-padded", "CA 2010")] {
        let output = run_ravelin(
            &captures,
            &format!("inspect --json bare-metal/ek/tpm12-{file}.bin {MANUFACTURERS}"),
        );
        assert_exit(&output, 1, issuer);
        assert_unproven(&json(&output), "TPM 1.2");
    }
}

#[test]
fn software_tpm_certificates_prove_no_platform() {
    let Some(captures) = get_evidence_directory() else { return };
    assert_unproven(
        &inspect(&captures, &format!("qemu/swtpm-ek.der {MANUFACTURERS} --at 1767225600")),
        "swtpm-localca",
    );
    for file in ["ek-rsa2048.der", "ek-secp384r1.der"] {
        let arguments = format!("{file} --chain issuer-ca.pem --chain root-ca.pem --at 1800000000");
        assert_unproven(&inspect(&captures.join("qemu/rig/certs"), &arguments), "a trusted root");
    }
}

#[test]
fn built_in_fingerprints_are_those_of_the_vendors_roots() {
    let Some(captures) = get_evidence_directory() else { return };
    let mut count = 0;
    for (file, platform) in [
        ("gce/ca/ek-ak-root-2022.pem", "gce"),
        ("gce/ca/ek-root-2018.pem", "gce"),
        ("aws/nitro-root-g1.pem", "aws"),
        ("azure/ca/virtual-tpm-root-2023.pem", "azure"),
        ("azure/ca/rsa-devices-root-2021.pem", "azure"),
        ("bare-metal/ca/vendor-roots.pem", "hardware"),
    ] {
        for der in cert::split_certificates(&read(&captures, file)) {
            let identity = platform::identify(&der, &[], 1767225600).unwrap();
            assert_eq!(identity.platform.name(), platform);
            count += 1;
        }
    }
    assert_eq!(count, roots::BUILT_IN.lines().count());
}

#[test]
fn manufacturer_intermediates_are_all_supported_except_p521() {
    let Some(captures) = get_evidence_directory() else { return };
    let all = cert::split_certificates(&read(&captures, "bare-metal/ca/vendor-intermediates.pem"));
    let mut cas = cert::split_certificates(&read(&captures, "bare-metal/ca/vendor-roots.pem"));
    cas.extend(all.clone());
    let cas: Vec<_> = cas.iter().map(|der| Certificate::parse(der).unwrap()).collect();
    let mut checked = 0;
    for certificate in all.iter().map(|der| Certificate::parse(der).unwrap()) {
        if cas.iter().any(|ca| certificate.has_issuer_name(ca) && certificate.is_signed_by(ca)) {
            checked += 1;
        } else {
            let issuer = cas.iter().find(|ca| certificate.has_issuer_name(ca)).unwrap();
            assert!(matches!(issuer.key(), Some(PublicKey::Ecc(point)) if point.len() == 133));
            let result =
                platform::identify(certificate.der(), &[issuer.der().to_vec()], 1800000000);
            crate::assert_verification_fails(result, &["P-521 are not supported"]);
        }
    }
    assert_eq!((all.len(), checked), (143, 115));
}

#[test]
fn nitrotpm_document_names_its_instance() {
    let Some(captures) = get_evidence_directory() else { return };
    let result = inspect(&captures, "aws/nitrotpm-document.cose --at 1770113522");
    assert_fields(&result, json!({ "platform": "aws", "instance": "i-01cfb383223e42522" }));
    assert_fields(&result, json!({ "region": "us-east-1", "timestamp": 1770113522437_u64 }));
    assert!(result["nonce"].as_str().unwrap().starts_with("230af3f7c0ec43cc"));
    assert!(result["pcrs"]["sha384"]["7"].as_str().unwrap().starts_with("98441c7f7625d100"));
    assert_eq!(result["pcrs"]["sha384"].as_object().unwrap().len(), 24);
    assert_unproven(&inspect(&captures, "aws/nitrotpm-document.cose --at 1770200000"), "expired");
}

#[test]
fn enclave_document_is_rejected() {
    let Some(captures) = get_evidence_directory() else { return };
    let output =
        run_ravelin(&captures, "inspect --json aws/nitro-enclave-document.cose --at 1766668537");
    assert_exit(&output, 1, "Nitro Enclaves");
    assert_unproven(&json(&output), "nitrotpm_pcrs");
}

#[test]
fn hcl_reports_give_their_claims() {
    let Some(captures) = get_evidence_directory() else { return };
    for (file, technology, secure_boot, persisted, id) in [
        ("cvm-tdx-2026/hcl-report", "tdx", true, Some(false), "3c18c97a"),
        ("cvm-tdx-2025/hcl-report", "tdx", false, Some(true), "bdd43904"),
        ("cvm-snp/hcl-report", "sev-snp", true, None, "26F8BC30"),
        ("hcl/snp-2023", "sev-snp", true, None, "BAEFD3E1"),
        ("hcl/tdx-ephemeral-vtpm", "tdx", false, Some(false), "D270E56B"),
    ] {
        let result =
            inspect(&captures, &format!("azure/{file}.bin --chain azure/cvm-snp/vcek.der {AMD}"));
        assert_fields(
            &result,
            json!({ "platform": null, "signed_by_amd": file.starts_with("cvm-snp") }),
        );
        let claims = &result["claims"];
        assert_fields(claims, json!({ "technology": technology, "secure_boot": secure_boot }));
        assert_eq!(claims["tpm_persisted"], json!(persisted));
        assert!(claims["vm_unique_id"].as_str().unwrap().starts_with(id));
    }
    let vcek = inspect(&captures, &format!("azure/cvm-snp/vcek.der {AMD}"));
    assert_fields(
        &vcek,
        json!({ "platform": null, "chain": ["SEV-VCEK", "SEV-Milan", "ARK-Milan"] }),
    );
}

#[test]
fn file_encoding_variants_give_the_same_result() {
    let Some(captures) = get_evidence_directory() else { return };
    let temp_dir = tempfile::tempdir().unwrap();
    let inspect_bytes = |bytes: &[u8], arguments: &str| {
        let file = temp_dir.path().join("file");
        fs::write(&file, bytes).unwrap();
        inspect(&captures, &format!("{} {arguments}", file.display()))
    };
    let pem = String::from_utf8(read(&captures, "gce/certs/pca_tpm_rsa_sign_cert.pem")).unwrap();
    let der = cert::split_certificates(pem.as_bytes()).remove(0);
    let arguments = format!("{GCE_2022} --at 1669232023");
    let expected = inspect_bytes(pem.as_bytes(), &arguments);
    assert_fields(&expected, json!({ "platform": "gce" }));
    for variant in [
        format!("\u{feff}subject=a note\r\n{}", pem.replace('\n', "\r\n")).into_bytes(),
        pem.trim_end().into(),
        [read(&captures, "gce/ca/ek-ak-root-2022.pem"), pem.into_bytes()].concat(),
        [&der[..], &[0xff; 700]].concat(),
        [&der[..], &[0; 700]].concat(),
        [&[4, 0x82], &(der.len() as u16).to_be_bytes(), &der[..]].concat(),
    ] {
        assert_eq!(inspect_bytes(&variant, &arguments), expected);
    }
    let document = read(&captures, "aws/nitrotpm-document.cose");
    let tagged = [&[0xd2], &document[..], &[0xff; 100]].concat();
    assert_eq!(
        inspect_bytes(&tagged, "--at 1770113522"),
        inspect_bytes(&document, "--at 1770113522")
    );
    let log = read(&captures, "gce/eventlogs/rhel8-secure-boot.bin");
    for filler in [0, 0xff] {
        assert_eq!(
            inspect_bytes(&[&log[..], &[filler; 999]].concat(), ""),
            inspect_bytes(&log, "")
        );
    }
}

#[test]
fn changed_signed_files_prove_nothing() {
    let Some(captures) = get_evidence_directory() else { return };
    let temp_dir = tempfile::tempdir().unwrap();
    for (file, from, arguments, reason) in [
        ("aws/nitrotpm-document.cose", "i-01cf", "--at 1770113522", "was changed"),
        ("azure/cvm-tdx-2025/ak-cert.der", "353c6d", &format!("{AZURE} --at 1764550800"), "signed"),
        ("azure/cvm-tdx-2025/hcl-report.bin", "bdd439", "", "was changed"),
    ] {
        let mut bytes = read(&captures, file);
        let offset =
            bytes.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
        bytes[offset + 3] ^= 1;
        let changed = temp_dir.path().join("changed");
        fs::write(&changed, bytes).unwrap();
        assert_unproven(&inspect(&captures, &format!("{} {arguments}", changed.display())), reason);
    }
}

#[test]
fn unrecognized_files_are_rejected() {
    let Some(captures) = get_evidence_directory() else { return };
    for file in ["README.md", "azure/cvm-tdx-2025/td-quote.bin", "/dev/null"] {
        assert_exit(
            &run_ravelin(&captures, &format!("inspect {file}")),
            125,
            "is no event log, certificate",
        );
    }
    assert_exit(&run_ravelin(&captures, "inspect /dev/zero"), 125, "over the limit");
    assert_exit(
        &run_ravelin(&captures, "inspect qemu/swtpm-ek.der --chain README.md"),
        125,
        "contains no certificate",
    );
}
