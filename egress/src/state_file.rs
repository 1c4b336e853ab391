//! What egress saves about a sandbox so that its successor can serve the same running commands:
//! the key of the CA that they trust, and the synthetic addresses that they may have cached.
//!
//! The file is a memfd that the sandbox's init keeps open. It never contains a secret's value. It
//! is an array of fixed-size slots, each with one COBS-framed postcard value, or zeros.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits;

/// Enough for a host name with its sequence number, and for a PKCS #8 P-256 key.
const SLOT_BYTES: usize = 272;
const CA_KEY_SLOT: u64 = 0;
const FIRST_NAME_SLOT: u64 = 1;

pub struct StateFile(File);

impl StateFile {
    pub fn new(fd: OwnedFd) -> Self {
        Self(fd.into())
    }

    pub fn save_ca_key(&self, key: &[u8]) -> io::Result<()> {
        self.write_slot(CA_KEY_SLOT, &key)
    }

    pub fn load_ca_key(&self) -> Option<Vec<u8>> {
        self.read_slot(CA_KEY_SLOT)
    }

    /// Records `name` with its `sequence` number, overwriting the name that it evicts.
    pub fn save_name(&self, sequence: u64, name: &str) -> io::Result<()> {
        self.write_slot(
            FIRST_NAME_SLOT + sequence % limits::MAX_HOSTNAMES as u64,
            &(sequence, name),
        )
    }

    /// Returns the saved names with their sequence numbers, oldest first.
    pub fn load_names(&self) -> Vec<(u64, String)> {
        let slots = (FIRST_NAME_SLOT..).take(limits::MAX_HOSTNAMES);
        let mut names: Vec<_> = slots.map_while(|index| self.read_slot(index)).collect();
        names.sort();
        names
    }

    fn write_slot(&self, index: u64, value: &impl Serialize) -> io::Result<()> {
        let mut slot = [0; SLOT_BYTES];
        postcard::to_slice_cobs(value, &mut slot).map_err(io::Error::other)?;
        self.0.write_all_at(&slot, index * SLOT_BYTES as u64)
    }

    fn read_slot<T: DeserializeOwned>(&self, index: u64) -> Option<T> {
        let mut slot = [0; SLOT_BYTES];
        self.0.read_exact_at(&mut slot, index * SLOT_BYTES as u64).ok()?;
        postcard::from_bytes_cobs(&mut slot).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longest_name_is_restored_and_replaces_the_name_that_it_evicts() {
        let file = StateFile(tempfile::tempfile().unwrap());
        let longest = "a".repeat(253);
        let late_sequence = (limits::MAX_HOSTNAMES as u64) << 40;
        for (sequence, name) in [(0, "evicted"), (1, "kept"), (late_sequence, &longest)] {
            file.save_name(sequence, name).unwrap();
        }
        assert_eq!(file.load_names(), [(1, "kept".into()), (late_sequence, longest)]);
        assert_eq!(file.load_ca_key(), None);
    }
}
