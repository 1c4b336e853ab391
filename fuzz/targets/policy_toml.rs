//! The compiler of policy TOML.

#![no_main]

use ravelin_policy::compiler::{compile_policy, source};

/// A policy may name any path, and the fuzzer must not read real files.
fn load_certificates(_: &str) -> Result<Vec<Vec<u8>>, String> {
    Err("no such file".into())
}

libfuzzer_sys::fuzz_target!(|source_toml: &str| {
    let Ok(policy) = compile_policy(source_toml, &load_certificates) else { return };
    let printed = toml::to_string(&source::Policy::from(&policy)).unwrap();
    assert_eq!(compile_policy(&printed, &load_certificates).unwrap(), policy);
});
