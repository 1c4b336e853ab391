//! The owner's key: Ed25519, as PKCS #8 in PEM, which OpenSSL reads and writes too.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ravelin_evidence::sha256;
use ravelin_policy::compiler::source::encode_pem;
use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair};

use crate::files;

/// What comes before the 32 secret bytes (RFC 8410).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// `generate` writes 119 bytes. Other tools add the public key or a comment.
const KEY_FILE_BYTES: Range<u64> = 100..512;

/// Writes a new key, and returns its fingerprint.
pub fn generate(path: &Path) -> Result<String> {
    let seed = ring::rand::generate::<[u8; 32]>(&SystemRandom::new()).ok();
    let seed = seed.context("the kernel gave no random bytes")?.expose();
    let text = encode_pem("PRIVATE KEY", &[PKCS8_PREFIX, &seed].concat());
    match files::create(path, text.as_bytes(), 0o600) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{} exists, and a key is never overwritten: name a new file", path.display())
        }
        result => result.with_context(|| format!("cannot write {}", path.display()))?,
    }
    read_fingerprint(path)
}

fn read_fingerprint(path: &Path) -> Result<String> {
    Ok(hex::encode(sha256(load(path)?.public_key().as_ref())))
}

/// Returns the path and fingerprint of each key directly in `directory`.
pub fn find_keys(directory: &Path) -> Vec<(PathBuf, String)> {
    let has_key_size = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|metadata| metadata.is_file() && KEY_FILE_BYTES.contains(&metadata.len()))
    };
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let candidates = entries.map(|entry| entry.path()).filter(has_key_size);
    candidates
        .filter_map(|path| read_fingerprint(&path).ok().map(|fingerprint| (path, fingerprint)))
        .collect()
}

pub fn load(path: &Path) -> Result<Ed25519KeyPair> {
    let block = pem::parse(files::read(path)?).ok();
    let key =
        block.and_then(|block| Ed25519KeyPair::from_pkcs8_maybe_unchecked(block.contents()).ok());
    key.with_context(|| {
        let path = path.display();
        format!("{path} is not an unencrypted Ed25519 key in PEM: see `ravelin policy keygen`")
    })
}
