#![no_main]

use ravelin_evidence::cert::{self, Certificate};
use ravelin_evidence::{chain, platform};

const NOW: u64 = 1_767_225_600;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ders = cert::split_certificates(bytes);
    let files = [bytes.to_vec()];
    let Some(Ok(leaf)) = ders.first().map(|der| Certificate::parse(der)) else { return };
    let _ = (leaf.subject(), leaf.issuer(), leaf.key(), leaf.issuer_urls());
    let _ =
        (leaf.is_for_signing(), leaf.is_for_decryption(), chain::format_date(leaf.validity().1));
    assert!(chain::verify(&leaf, &files, NOW, |_| false).is_err());
    let _ = platform::identify(bytes, &files, NOW);
});
