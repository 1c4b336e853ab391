//! The firmware's event log, in the SHA-1 format and the crypto-agile one.
//!
//! A log is untrusted until it replays to quoted PCRs, and then only its digests are authentic:
//! anyone could have changed an event's type and data.

use std::collections::BTreeMap;

use crate::reader::Reader;
use crate::{Bank, Pcrs, VerificationError};

/// The maximum size of an event log.
pub const MAX_BYTES: usize = 4 << 20;
const MAX_ALGORITHMS: u32 = 16;
const NO_ACTION: u32 = 3;
const HCRTM: u32 = 0x8000_0010;

#[derive(Clone, Debug)]
struct Record<'a> {
    pcr: u32,
    event_type: u32,
    digests: [Option<&'a [u8]>; Bank::ALL.len()],
    data: &'a [u8],
}

/// One extend of a PCR in one bank.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    /// The event's type, which is not authenticated.
    pub event_type: u32,
    /// The digest that extended the PCR.
    pub digest: &'a [u8],
    /// The event's data, which is not authenticated.
    pub data: &'a [u8],
    bank: Bank,
}

impl Event<'_> {
    /// Whether `bytes` hash to this event's digest.
    pub fn measures(&self, bytes: &[u8]) -> bool {
        self.bank.hash([bytes]) == self.digest
    }

    /// Whether the digest is that of a separator, which ends the firmware's measurements into a
    /// PCR. The event's type is ignored.
    pub fn is_separator(&self) -> bool {
        self.measures(&[0; 4]) || self.measures(&[0xff; 4])
    }
}

#[derive(Clone, Debug)]
pub struct EventLog<'a> {
    records: Vec<Record<'a>>,
    is_crypto_agile: bool,
}

impl<'a> EventLog<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, VerificationError> {
        if bytes.len() > MAX_BYTES {
            let found = format!("more than the limit of {MAX_BYTES} bytes");
            return Err(VerificationError::malformed("event log", found));
        }
        // A log copied from the firmware's table ends with that table's unused capacity.
        let padding_byte = bytes.last().filter(|byte| [0, 0xff].contains(byte));
        let padding_length =
            bytes.iter().rev().take_while(|byte| Some(*byte) == padding_byte).count();
        let mut reader = Reader::new("event log", bytes);
        let mut records = Vec::new();
        let mut sizes = None;
        while reader.rest().len() > padding_length {
            let record = read_record(&mut reader, sizes.as_ref())?;
            if records.is_empty() && record.event_type == NO_ACTION {
                let header = record.data.strip_prefix(b"Spec ID Event03\0");
                sizes = header.map(read_sizes).transpose()?;
            }
            records.push(record);
        }
        if records.is_empty() {
            return Err(VerificationError::new(
                "event log",
                "the firmware's log of the boot",
                "none",
                "The machine did not boot by UEFI with its TPM on, or securityfs is not mounted",
            ));
        }
        Ok(Self { records, is_crypto_agile: sizes.is_some() })
    }

    /// The number of records, including the header.
    pub fn record_count(&self) -> usize {
        self.records.len()
    }

    pub fn is_crypto_agile(&self) -> bool {
        self.is_crypto_agile
    }

    /// The banks that it has extends for, weakest first.
    pub fn banks(&self) -> Vec<Bank> {
        let is_used =
            |bank: &Bank| self.extends().any(|record| record.digests[*bank as usize].is_some());
        Bank::ALL.into_iter().filter(is_used).collect()
    }

    /// The locality that the TPM was started from, which is the last byte of PCR 0's first value.
    pub fn locality(&self) -> Option<u8> {
        let logged_locality =
            self.records.iter().filter(|record| record.event_type == NO_ACTION).find_map(
                |record| {
                    record.data.strip_prefix(b"StartupLocality\0").and_then(<[u8]>::first).copied()
                },
            );
        logged_locality
            .or_else(|| self.extends().any(|record| record.event_type == HCRTM).then_some(4))
    }

    fn extends(&self) -> impl Iterator<Item = &Record<'a>> {
        self.records.iter().filter(|record| record.event_type != NO_ACTION)
    }

    /// The extends of one PCR, in order.
    pub fn events(&self, bank: Bank, pcr: u8) -> impl Iterator<Item = Event<'a>> {
        self.extends().filter(move |record| record.pcr == pcr.into()).filter_map(move |record| {
            let digest = record.digests[bank as usize]?;
            Some(Event { event_type: record.event_type, digest, data: record.data, bank })
        })
    }

    /// Replays the events of `pcr`, and returns its value.
    pub fn replay_pcr(&self, bank: Bank, pcr: u8) -> Vec<u8> {
        let mut events = self.events(bank, pcr).peekable();
        let mut initial_value = vec![0; bank.size()];
        match pcr {
            0 => initial_value[bank.size() - 1] = self.locality().unwrap_or(0),
            // These are all ones until a dynamic launch zeroes and extends them.
            17..=22 if events.peek().is_none() => initial_value.fill(0xff),
            _ => {}
        }
        events.fold(initial_value, |value, event| bank.hash([&value, event.digest]))
    }

    /// Replays every PCR that the log extends.
    pub fn replay(&self, bank: Bank) -> Pcrs {
        let extended = (0..24).filter(|pcr| self.events(bank, *pcr).next().is_some());
        extended.map(|pcr| (pcr, self.replay_pcr(bank, pcr))).collect()
    }
}

/// Reads each algorithm's digest size from `header`, so that unknown algorithms can be skipped.
fn read_sizes(header: &[u8]) -> Result<BTreeMap<u16, usize>, VerificationError> {
    let mut reader = Reader::new("event log header", header);
    let _class_and_versions = reader.take(8)?;
    let mut sizes = BTreeMap::new();
    for _ in 0..read_count(&mut reader)? {
        let id = reader.read_u16_le()?;
        let size = usize::from(reader.read_u16_le()?);
        if Bank::from_id(id).is_some_and(|bank| bank.size() != size) {
            return Err(reader.build_error("a wrong digest size"));
        }
        sizes.insert(id, size);
    }
    Ok(sizes)
}

fn read_count(reader: &mut Reader) -> Result<u32, VerificationError> {
    let count = reader.read_u32_le()?;
    if count > MAX_ALGORITHMS {
        Err(reader.build_error("too many hash algorithms"))
    } else {
        Ok(count)
    }
}

fn read_record<'a>(
    reader: &mut Reader<'a>,
    sizes: Option<&BTreeMap<u16, usize>>,
) -> Result<Record<'a>, VerificationError> {
    let pcr = reader.read_u32_le()?;
    let event_type = reader.read_u32_le()?;
    let mut digests = [None; Bank::ALL.len()];
    if let Some(sizes) = sizes {
        for _ in 0..read_count(reader)? {
            let id = reader.read_u16_le()?;
            let size =
                sizes.get(&id).ok_or_else(|| reader.build_error("a hash that the header lacks"))?;
            let digest = reader.take(*size)?;
            if Bank::from_id(id).and_then(|bank| digests[bank as usize].replace(digest)).is_some() {
                return Err(reader.build_error("two digests for one bank"));
            }
        }
    } else {
        digests[Bank::Sha1 as usize] = Some(reader.take(Bank::Sha1.size())?);
    }
    Ok(Record { pcr, event_type, digests, data: reader.read_length_prefixed()? })
}
