//! TPM hash algorithms and PCR values.

use std::collections::BTreeMap;
use std::fmt;

use ring::digest;
use serde::{Deserialize, Serialize};

/// The values of some PCRs of one bank, by index.
pub type Pcrs = BTreeMap<u8, Vec<u8>>;

/// A hash algorithm, which also identifies a PCR bank.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Bank {
    /// Can be read and replayed, but meets no requirement.
    Sha1,
    #[default]
    Sha256,
    Sha384,
    Sha512,
}

impl Bank {
    pub const ALL: [Self; 4] = [Self::Sha1, Self::Sha256, Self::Sha384, Self::Sha512];

    fn properties(self) -> (u16, &'static str, &'static digest::Algorithm) {
        match self {
            Self::Sha1 => (0x04, "sha1", &digest::SHA1_FOR_LEGACY_USE_ONLY),
            Self::Sha256 => (0x0b, "sha256", &digest::SHA256),
            Self::Sha384 => (0x0c, "sha384", &digest::SHA384),
            Self::Sha512 => (0x0d, "sha512", &digest::SHA512),
        }
    }

    /// Its TPM_ALG_ID.
    pub fn id(self) -> u16 {
        self.properties().0
    }

    /// The length of a digest, in bytes.
    pub fn size(self) -> usize {
        self.properties().2.output_len()
    }

    pub fn from_id(id: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|bank| bank.id() == id)
    }

    pub fn from_size(size: usize) -> Option<Self> {
        Self::ALL.into_iter().find(|bank| bank.size() == size)
    }

    /// Hashes the concatenation of `chunks`. Extending a PCR is `hash([value, digest])`.
    pub fn hash(self, chunks: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<u8> {
        let mut context = digest::Context::new(self.properties().2);
        chunks.into_iter().for_each(|chunk| context.update(chunk.as_ref()));
        context.finish().as_ref().to_vec()
    }
}

impl fmt::Display for Bank {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.properties().1)
    }
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    Bank::Sha256.hash([bytes]).try_into().expect("SHA-256 digests have 32 bytes")
}
