//! The enrollment record in the TPM's NV memory.
//!
//! NV writes need not be atomic, so there are two checksummed copies, written in sequence. At every
//! moment at least one is valid.

use ravelin_proto::status::{PolicyId, Trust};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::tpm::{Index, Layout, Tpm};

/// In the range that the TCG leaves to a TPM's owner.
const INDICES: [u32; 2] = [0x0180_5256, 0x0180_5257];
/// Under the smallest NV buffer that a PC's TPM may have, so that one command writes it.
const SIZE: usize = 384;
/// An ordinary index with AUTHWRITE, AUTHREAD and NO_DA, so that neither a later owner password
/// nor a lockout stops its use.
const LAYOUT: Layout = Layout { attributes: 0x0204_0004, size: SIZE };
const BODY_SIZE: usize = SIZE - 32;
const MAGIC: &[u8] = b"RVR";
const VERSION: u8 = 1;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(
        "this machine is not enrolled, or its TPM was cleared or replaced: as root, run \
         ravelin-helper enroll --policy SIGNED --kind KIND"
    )]
    NotEnrolled,
    #[error(
        "this TPM's keys are not the ones that were enrolled, as in a clone of another machine: \
         run ravelin-helper unenroll, then enroll it"
    )]
    KeyMismatch,
    #[error("the names of the policy and the kind are too long for the TPM")]
    NamesTooLong,
    #[error("a later release of Ravelin wrote this TPM's record: install that release")]
    UnknownVersion,
    #[error("the enrollment has changed since the helper read it: reload the helper")]
    Changed,
    #[error(
        "the TPM's NV index {0:#010x} has other attributes than Ravelin's record: if no other \
         program needs it, remove it with tpm2_nvundefine"
    )]
    UnexpectedAttributes(u32),
}

/// Fields are encoded by position, so any change here is a new version.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Record {
    /// The fingerprint of the owner's key.
    pub owner: [u8; 32],
    /// The policy's name.
    pub name: String,
    pub kind: String,
    /// The TPM's name for Ravelin's attestation key.
    pub key: Vec<u8>,
    /// Random at each enrollment, and hashed at each change to the secrets. The key that seals
    /// them is derived with it.
    pub salt: [u8; 32],
    /// The serial of the newest policy seen.
    pub serial: u64,
    /// That policy's hash.
    pub hash: [u8; 32],
    /// The lowest vault generation that is still accepted.
    pub min_vault_generation: u64,
    /// The highest generation that any update has started, so that no two files share one.
    pub max_started_generation: u64,
}

impl Record {
    /// Fails unless `key_name` is that of the attestation key that was enrolled.
    pub fn check_key(&self, key_name: &[u8]) -> Result<(), Error> {
        if key_name == self.key { Ok(()) } else { Err(Error::KeyMismatch) }
    }

    /// Orders records by age: no element ever decreases, and every change increases one.
    fn get_sequence_key(&self) -> [u64; 3] {
        [self.serial, self.min_vault_generation, self.max_started_generation]
    }

    fn encode(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = [MAGIC, &[VERSION], &[0; BODY_SIZE - 4]].concat();
        postcard::to_slice(self, &mut bytes[4..]).map_err(|_| Error::NamesTooLong)?;
        bytes.extend_from_slice(digest(&SHA256, &bytes).as_ref());
        Ok(bytes)
    }

    /// Returns `None` for a copy whose write was interrupted.
    fn decode(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let Some((body, checksum)) = bytes.split_at_checked(BODY_SIZE) else { return Ok(None) };
        if digest(&SHA256, body).as_ref() != checksum {
            return Ok(None);
        }
        let fields = body.strip_prefix(MAGIC).and_then(|rest| rest.strip_prefix(&[VERSION]));
        let record = fields.and_then(|fields| postcard::from_bytes(fields).ok());
        record.map(Some).ok_or(Error::UnknownVersion)
    }
}

/// Both copies of the record, as they were read.
pub struct RecordCopies([(Option<Index>, Option<Record>); 2]);

impl RecordCopies {
    pub fn read(tpm: &mut Tpm) -> Result<Self, crate::Error> {
        let mut read_copy = |number| -> Result<_, crate::Error> {
            let Some(index) = open_checked_index(tpm, number)? else { return Ok((None, None)) };
            let record = tpm.read(&index)?.map_or(Ok(None), |bytes| Record::decode(&bytes))?;
            Ok((Some(index), record))
        };
        Ok(Self([read_copy(INDICES[0])?, read_copy(INDICES[1])?]))
    }

    pub fn get_newest(&self) -> Option<Record> {
        self.0.iter().filter_map(|(_, record)| record.clone()).max_by_key(Record::get_sequence_key)
    }

    /// Returns the newest record, unless it has changed since the decision `trust` was made.
    pub fn get_matching(&self, trust: &Trust) -> Result<Record, Error> {
        let record = self.get_newest().ok_or(Error::NotEnrolled)?;
        let name = record.name.clone();
        let owner = hex::encode(record.owner);
        if (PolicyId { name, serial: record.serial, owner }) != trust.policy
            || record.kind != trust.kind
        {
            return Err(Error::Changed);
        }
        Ok(record)
    }

    /// Writes `record` to each copy that differs from it, the older copy first.
    pub fn store(self, tpm: &mut Tpm, record: &Record) -> Result<(), crate::Error> {
        let bytes = record.encode()?;
        let mut stale = Vec::new();
        for (number, (index, old)) in INDICES.into_iter().zip(self.0) {
            if old.as_ref() != Some(record) {
                let index = index.map_or_else(|| tpm.define(number, LAYOUT), Ok)?;
                stale.push((old.as_ref().map(Record::get_sequence_key), index));
            }
        }
        stale.sort_by_key(|(get_sequence_key, _)| *get_sequence_key);
        Ok(stale.iter().try_for_each(|(_, index)| tpm.write(index, &bytes))?)
    }
}

/// Removes both copies, and returns whether either existed.
pub fn erase_record(tpm: &mut Tpm) -> Result<bool, crate::Error> {
    // Update both first, so that a crash between the two removals cannot leave an older record.
    if let Ok(copies) = RecordCopies::read(tpm)
        && let Some(record) = copies.get_newest()
        && copies.0.iter().all(|(index, _)| index.is_some())
    {
        copies.store(tpm, &record)?;
    }
    let found = [open_checked_index(tpm, INDICES[0])?, open_checked_index(tpm, INDICES[1])?];
    let has_record = found.iter().any(Option::is_some);
    found.into_iter().flatten().try_for_each(|index| tpm.undefine(index))?;
    Ok(has_record)
}

fn open_checked_index(tpm: &mut Tpm, number: u32) -> Result<Option<Index>, crate::Error> {
    match tpm.find_index(number)? {
        Some(index) if !index.has_layout(LAYOUT) => Err(Error::UnexpectedAttributes(number).into()),
        index => Ok(index),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_sample() -> Record {
        let name = "acme".into();
        let kind = "ci".into();
        let key = vec![0, 11, 2];
        Record {
            owner: [1; 32],
            name,
            kind,
            key,
            salt: [3; 32],
            serial: 300,
            hash: [4; 32],
            min_vault_generation: 5,
            max_started_generation: 6,
        }
    }

    fn append_checksum(fields: &[&[u8]]) -> Vec<u8> {
        let mut bytes = fields.concat();
        bytes.resize(352, 0);
        [&bytes, digest(&SHA256, &bytes).as_ref()].concat()
    }

    #[test]
    fn record_of_version_1_opens() {
        let names = b"\x04acme\x02ci\x03\x00\x0b\x02";
        let bytes = append_checksum(&[
            b"RVR\x01",
            &[1; 32],
            names,
            &[3; 32],
            b"\xac\x02",
            &[4; 32],
            &[5, 6],
        ]);
        assert_eq!(Record::decode(&bytes), Ok(Some(create_sample())));
        assert_eq!(create_sample().encode(), Ok(bytes));
    }

    #[test]
    fn later_version_is_distinguished_from_torn_write() {
        assert_eq!(Record::decode(&append_checksum(&[b"RVR\x02"])), Err(Error::UnknownVersion));
    }

    #[test]
    fn write_torn_at_any_byte_leaves_the_old_record_the_new_or_none() {
        let newer = Record { serial: 301, hash: [9; 32], ..create_sample() };
        let old = create_sample().encode().unwrap();
        let new = newer.encode().unwrap();
        for offset in 0..=SIZE {
            let torn = Record::decode(&[&new[..offset], &old[offset..]].concat()).unwrap();
            assert!(
                torn.is_none_or(|record| record == create_sample() || record == newer),
                "{offset}"
            );
        }
    }

    #[test]
    fn longest_names_fit() {
        let name = "n".repeat(64);
        let kind = "k".repeat(64);
        let key = vec![0; 34];
        let [serial, min_vault_generation, max_started_generation] = [u64::MAX; 3];
        let record = Record {
            name,
            kind,
            key,
            serial,
            min_vault_generation,
            max_started_generation,
            ..create_sample()
        };
        assert_eq!(Record::decode(&record.encode().unwrap()), Ok(Some(record)));
    }
}
