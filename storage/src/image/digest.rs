//! SHA-256 digests, and a reader that computes one.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use ring::digest::{Context, SHA256};
use serde::Deserialize;

use super::{ImageError, Result};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn compute(bytes: &[u8]) -> Self {
        Self::from_ring(ring::digest::digest(&SHA256, bytes))
    }

    fn from_ring(digest: ring::digest::Digest) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest.as_ref());
        Self(bytes)
    }

    /// Fails unless this digest, of the contents of `location`, is the `expected` one.
    pub fn verify(self, expected: Self, location: &str) -> Result<()> {
        if self == expected {
            return Ok(());
        }
        Err(ImageError::DigestMismatch {
            location: location.into(),
            expected: expected.to_string(),
            actual: self.to_string(),
        })
    }
}

impl FromStr for Digest {
    type Err = ImageError;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; 32];
        text.strip_prefix("sha256:")
            .and_then(|digits| hex::decode_to_slice(digits, &mut bytes).ok())
            .map(|()| Self(bytes))
            .ok_or_else(|| ImageError::InvalidDigest(text.into()))
    }
}

impl TryFrom<String> for Digest {
    type Error = ImageError;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sha256:{}", hex::encode(self.0))
    }
}

pub struct DigestReader<R> {
    inner: R,
    context: Context,
}

impl<R> DigestReader<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, context: Context::new(&SHA256) }
    }

    /// Returns the digest of what has been read.
    pub fn finish(self) -> Digest {
        Digest::from_ring(self.context.finish())
    }
}

impl<R: Read> Read for DigestReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.inner.read(buffer)?;
        self.context.update(&buffer[..byte_count]);
        Ok(byte_count)
    }
}
