#![no_main]

use std::sync::LazyLock;

use ravelin_evidence::{policy, requires};
use ravelin_proto::frame;
use ravelin_proto::policy::Policy;
use ring::signature::Ed25519KeyPair;

static KEY: LazyLock<Ed25519KeyPair> =
    LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(policy::verify(bytes, Some(&[0; 32])).is_err());
    // Fuzzes the decoder that runs after signature verification.
    let Ok(decoded) = frame::decode::<Policy>(bytes) else { return };
    decoded.kinds.values().for_each(|kind| drop(requires::check(&kind.requires)));
    let file = policy::sign(&decoded, &KEY).unwrap();
    assert_eq!(policy::verify(&file, None).unwrap().policy(), &decoded);
});
