//! Reads binary structures, with every length checked against the remaining input.

use crate::VerificationError;

pub(crate) struct Reader<'a> {
    structure_name: &'static str,
    length: usize,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(structure_name: &'static str, bytes: &'a [u8]) -> Self {
        Self { structure_name, length: bytes.len(), rest: bytes }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Creates an error that includes the current offset.
    pub fn build_error(&self, found: &str) -> VerificationError {
        VerificationError::malformed(
            self.structure_name,
            format!("{found} at byte {}", self.length - self.rest.len()),
        )
    }

    pub fn take(&mut self, count: usize) -> Result<&'a [u8], VerificationError> {
        self.rest.split_off(..count).ok_or_else(|| {
            self.build_error(&format!("a field of {count} bytes that runs past the end"))
        })
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N], VerificationError> {
        Ok(self.take(N)?.try_into().expect("take returns N bytes"))
    }

    pub fn read_u16_be(&mut self) -> Result<u16, VerificationError> {
        self.read_array().map(u16::from_be_bytes)
    }

    pub fn read_u32_be(&mut self) -> Result<u32, VerificationError> {
        self.read_array().map(u32::from_be_bytes)
    }

    pub fn read_u16_le(&mut self) -> Result<u16, VerificationError> {
        self.read_array().map(u16::from_le_bytes)
    }

    pub fn read_u32_le(&mut self) -> Result<u32, VerificationError> {
        self.read_array().map(u32::from_le_bytes)
    }

    /// Reads a little-endian 32-bit length, then that many bytes.
    pub fn read_length_prefixed(&mut self) -> Result<&'a [u8], VerificationError> {
        let count = self.read_u32_le()?;
        self.take(count as usize)
    }

    /// Reads a TPM2B, and returns its contents.
    pub fn read_tpm2b(&mut self) -> Result<&'a [u8], VerificationError> {
        let count = self.read_u16_be()?;
        self.take(count.into())
    }

    pub fn finish(self) -> Result<(), VerificationError> {
        if self.rest().is_empty() { Ok(()) } else { Err(self.build_error("bytes left over")) }
    }
}
