//! The structures of a quote, and the files that carry one.

#![no_main]

use std::sync::LazyLock;

use ravelin_evidence::key::{PublicArea, PublicKey, Signature};
use ravelin_evidence::platform::azure::HclReport;
use ravelin_evidence::quote::Quote;
use ravelin_evidence::{Bank, Evidence};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as SCHEME, EcdsaKeyPair, KeyPair};

static KEY: LazyLock<EcdsaKeyPair> = LazyLock::new(|| {
    let pkcs8 = EcdsaKeyPair::generate_pkcs8(&SCHEME, &SystemRandom::new()).unwrap();
    EcdsaKeyPair::from_pkcs8(&SCHEME, pkcs8.as_ref(), &SystemRandom::new()).unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let key = PublicKey::Ecc(KEY.public_key().as_ref().to_vec());
    let _ = PublicArea::parse(bytes).map(|area| area.check_attestation_attributes());
    let _ = Evidence::decode(bytes);
    if let Ok((signature, hash)) = Signature::parse(bytes) {
        assert!(!key.verify_signature(b"never signed", signature, hash));
    }
    if let Ok(Some(report)) = HclReport::parse(bytes) {
        assert!(!report.is_signed_by(&key));
    }
    // A quote is parsed only after its signature verifies, so each input is signed correctly.
    if bytes.starts_with(b"\xffTCG") {
        let signed = KEY.sign(&SystemRandom::new(), bytes).unwrap();
        let signature = Signature::EcdsaDer(signed.as_ref());
        let hash = Bank::Sha256;
        let pcrs = &(0..24).map(|pcr| (pcr, vec![0; 32])).collect();
        let _ = Quote { attest: bytes, signature, hash, bank: hash, pcrs }.verify(&key, &[0; 32]);
    }
});
