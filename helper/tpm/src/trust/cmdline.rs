//! `ravelin.enroll=OWNER_FINGERPRINT,POLICY_NAME,KIND,LOWEST_SERIAL` on the kernel command line.

use std::collections::BTreeSet;

use ravelin_tpm_protocol::FileId;

use super::record::Record;
use crate::monitor::Monitor;

const MAX_CMDLINE_BYTES: usize = 1 << 16;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error(
        "the kernel command line must give ravelin.enroll once, as \
         ravelin.enroll=OWNER_FINGERPRINT,POLICY_NAME,KIND,LOWEST_SERIAL: `ravelin policy show` \
         prints it"
    )]
    Malformed,
    #[error(
        "ravelin.enroll on the kernel command line asks for {expected}, not {found}: make the \
         command line, the policy and the enrollment agree"
    )]
    Mismatch { expected: String, found: String },
}

/// The enrollment that the kernel command line requires.
#[derive(Debug, PartialEq)]
pub struct EnrollParameter {
    pub owner: [u8; 32],
    name: String,
    pub kind: String,
    lowest_serial: u64,
}

pub fn read_cmdline(monitor: &Monitor) -> Result<String, crate::Error> {
    let bytes = match monitor.paths.is_dev {
        true => monitor.read_file(FileId::Cmdline, MAX_CMDLINE_BYTES)?.unwrap_or_default(),
        false => {
            monitor.read_required(FileId::Cmdline, &monitor.paths.cmdline, MAX_CMDLINE_BYTES)?
        }
    };
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl EnrollParameter {
    pub fn read(monitor: &Monitor) -> Result<Option<Self>, crate::Error> {
        Ok(Self::find(&read_cmdline(monitor)?)?)
    }

    fn find(cmdline: &str) -> Result<Option<Self>, Error> {
        let cmdline = cmdline.replace('"', "");
        let values = cmdline
            .split_whitespace()
            .filter_map(|argument| argument.strip_prefix("ravelin.enroll"));
        let values: BTreeSet<_> = values.collect();
        let parameter =
            values.first().filter(|_| values.len() == 1).and_then(|value| Self::parse(value));
        if parameter.is_none() && !values.is_empty() {
            return Err(Error::Malformed);
        }
        Ok(parameter)
    }

    fn parse(value: &str) -> Option<Self> {
        let fields = Vec::from_iter(value.strip_prefix('=')?.split(','));
        let [owner, name, kind, serial] = fields.try_into().ok()?;
        let owner = hex::decode(owner).ok()?.try_into().ok()?;
        Some(Self {
            owner,
            name: name.into(),
            kind: kind.into(),
            lowest_serial: serial.parse().ok()?,
        })
    }

    /// Fails unless `record` matches this parameter.
    pub fn check_record(&self, record: &Record) -> Result<(), Error> {
        let Self { owner, name, kind, lowest_serial } = self;
        let (expected, found) = if *owner != record.owner {
            (format!("the owner {}", hex::encode(owner)), hex::encode(record.owner))
        } else if *name != record.name {
            (format!("the policy {name:?}"), format!("{:?}", record.name))
        } else if *kind != record.kind {
            (format!("the kind {kind:?}"), format!("{:?}", record.kind))
        } else if *lowest_serial > record.serial {
            (format!("serial {lowest_serial} or later"), record.serial.to_string())
        } else {
            return Ok(());
        };
        Err(Error::Mismatch { expected, found })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_parameters_parse_equally() {
        let parameter = EnrollParameter {
            owner: [0xab; 32],
            name: "acme".into(),
            kind: "ci".into(),
            lowest_serial: 7,
        };
        let lower = "ab".repeat(32);
        let upper = "AB".repeat(32);
        for line in [
            format!("ro ravelin.enroll={lower},acme,ci,7 quiet\n"),
            format!("ravelin.enroll=\"{upper},acme,ci,7\""),
            format!("ravelin.enroll={lower},acme,ci,7 ravelin.enroll={lower},acme,ci,7"),
        ] {
            assert_eq!(EnrollParameter::find(&line).unwrap().as_ref(), Some(&parameter), "{line}");
        }
        assert_eq!(EnrollParameter::find("ro quiet xravelin.enroll=1"), Ok(None));
    }

    #[test]
    fn malformed_parameter_is_an_error() {
        let owner = "ab".repeat(32);
        for line in [
            "ravelin.enroll".into(),
            "ravelin.enroll=abab,acme,ci,7".into(),
            format!("ravelin.enroll={owner},acme,ci"),
            format!("ravelin.enroll={owner},acme,ci,-1"),
            format!("ravelin.enroll={owner},acme,ci,7 ravelin.enroll={owner},acme,prod,7"),
        ] {
            assert!(EnrollParameter::find(&line).is_err(), "{line}");
        }
    }
}
