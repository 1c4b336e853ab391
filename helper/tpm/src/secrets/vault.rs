//! The file of secrets. Names and values are encrypted together, under a key sealed by the TPM.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | `RVSECRET` |
//! | 2 | the format's version, little-endian |
//! | 8, from version 2 | the generation, little-endian |
//! | any | the sealed key and the encrypted [`Vault`], in postcard |
//!
//! The first three are the cipher's associated data.

use std::collections::BTreeMap;

use ravelin_proto::frame;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

use crate::tpm::Sealed;

const MAGIC: &[u8] = b"RVSECRET";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is damaged, or was sealed by another TPM or before this enrollment")]
    Foreign,
    #[error(
        "it is damaged, was sealed by another TPM or before this enrollment, or was rolled back to \
         before its migration to format 2"
    )]
    ForeignOrMigrated,
    #[error("it was rolled back to before a secret was added or removed, or it is damaged")]
    RolledBack,
    #[error("it is damaged, or a later release wrote it")]
    UnknownVersion,
}

/// Fields are encoded by position, so any change here is a new version.
#[derive(Default, Deserialize, Serialize)]
pub struct Vault {
    /// Rises with every change. The TPM's record has the newest.
    pub generation: u64,
    pub values: BTreeMap<String, Vec<u8>>,
}

impl Drop for Vault {
    fn drop(&mut self) {
        self.values.values_mut().for_each(Zeroize::zeroize);
    }
}

#[derive(Clone, Copy)]
pub enum Format {
    /// The key is sealed in the owner hierarchy. It is only read.
    V1,
    /// The key is sealed in the endorsement hierarchy. `generation` is unverified until decrypted.
    V2 { generation: u64 },
}

/// A file, before its key is unsealed.
pub struct EncryptedVault {
    pub format: Format,
    body: Body,
}

#[derive(Deserialize, Serialize)]
struct Body {
    key: Sealed,
    encrypted: Vec<u8>,
}

/// Each key encrypts one file, so the nonce need not vary.
fn create_cipher(key: &[u8]) -> Option<(LessSafeKey, Nonce)> {
    let key = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, key).ok()?);
    Some((key, Nonce::assume_unique_for_key([0; 12])))
}

impl Format {
    fn encode_header(self) -> Vec<u8> {
        match self {
            Self::V1 => [MAGIC, &[1, 0]].concat(),
            Self::V2 { generation } => [MAGIC, &[2, 0], &generation.to_le_bytes()].concat(),
        }
    }
}

impl Vault {
    /// Returns the file's contents. `key` must be new, and `sealed` the same key from the TPM.
    pub fn encrypt(&self, key: &[u8; 32], sealed: Sealed) -> Vec<u8> {
        let header = Format::V2 { generation: self.generation }.encode_header();
        let mut encrypted = postcard::to_stdvec(self).expect("a vault is serializable");
        let (cipher, nonce) = create_cipher(key).expect("the key has the cipher's length");
        let result = cipher.seal_in_place_append_tag(nonce, Aad::from(&header), &mut encrypted);
        result.expect("a vault is within the cipher's limit");
        let body = Body { key: sealed, encrypted };
        postcard::to_extend(&body, header).expect("bytes are serializable")
    }
}

impl EncryptedVault {
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        let (format, body) = match file.strip_prefix(MAGIC).ok_or(Error::Foreign)? {
            [1, 0, body @ ..] => (Format::V1, body),
            [2, 0, rest @ ..] => {
                let (generation, body) = rest.split_first_chunk().ok_or(Error::Foreign)?;
                (Format::V2 { generation: u64::from_le_bytes(*generation) }, body)
            }
            _ => return Err(Error::UnknownVersion),
        };
        Ok(Self { format, body: frame::decode(body).or(Err(Error::Foreign))? })
    }

    pub fn get_sealed_key(&self) -> &Sealed {
        &self.body.key
    }

    pub fn decrypt(mut self, key: &[u8]) -> Option<Vault> {
        let (cipher, nonce) = create_cipher(key)?;
        let header = Aad::from(self.format.encode_header());
        frame::decode(cipher.open_in_place(nonce, header, &mut self.body.encrypted).ok()?).ok()
    }
}
