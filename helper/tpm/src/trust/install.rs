//! `policy install`: replaces the signed policy, on behalf of a user who need not be trusted.

use std::path::PathBuf;

use ravelin_evidence::policy;
use ravelin_proto::status::{PolicyId, Trust};
use ravelin_tpm_protocol::FileId;

use super::cmdline::EnrollParameter;
use super::collect::Collector;
use super::record::{self, RecordCopies};
use super::{advance_record, create_record};
use crate::monitor::{AccessError, Monitor};
use crate::tpm::Tpm;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the policy from standard input: {0}")]
    ReadStdin(AccessError),
    #[error("the policy on standard input was not installed: {0}")]
    InvalidStdin(policy::Error),
    /// Represents every failure up to the owner's signature. Telling them apart would reveal
    /// whether a file exists, and its size and format, to a user who may not read it.
    #[error(
        "{0:?} was not installed: it is not a regular file, with no symlink in its path, that \
         contains a complete policy signed by the owner. For the exact cause, give - as the path \
         and the file on standard input"
    )]
    InvalidFile(PathBuf),
    #[error("the policy was not installed: {0}")]
    Rejected(Box<crate::Error>),
    /// The file may have been replaced. The next decision then records it.
    #[error("the policy was verified, but its installation did not finish: {0}")]
    Incomplete(Box<crate::Error>),
}

/// Installs the policy at `path`, or on standard input, if it is the owner's and no older than the
/// newest seen, even if it excludes this machine. Returns its id and the decision that it leads to.
pub fn install_policy(
    monitor: &Monitor,
    tpm: &mut Tpm,
    path: Option<PathBuf>,
) -> Result<(PolicyId, Result<Trust, crate::Error>), Error> {
    let bytes = match &path {
        // An unreadable file counts as empty, so that it fails at the same step as an invalid one.
        Some(path) => monitor
            .read_required(FileId::PolicyArgument, path, policy::MAX_BYTES)
            .unwrap_or_default(),
        None => monitor.read_stdin(policy::MAX_BYTES + 1).map_err(Error::ReadStdin)?,
    };
    let parameter = EnrollParameter::read(monitor).map_err(reject)?;
    let mut collector = Collector::new(monitor, tpm.lock().map_err(reject)?).map_err(reject)?;
    let copies = RecordCopies::read(collector.tpm).map_err(reject)?;
    let enrolled = copies.get_newest();
    let verify = |owner| {
        policy::verify(&bytes, Some(owner)).map_err(|error| match &path {
            Some(path) => Error::InvalidFile(path.clone()),
            None => Error::InvalidStdin(error),
        })
    };
    let (record, policy) = match (&enrolled, &parameter) {
        (Some(record), _) => {
            let policy = verify(&record.owner)?;
            (advance_record(record, &collector, &policy), policy)
        }
        (None, Some(parameter)) => {
            let policy = verify(&parameter.owner)?;
            (create_record(&collector, &policy, &parameter.kind), policy)
        }
        (None, None) => return Err(reject(record::Error::NotEnrolled)),
    };
    let record = record.map_err(reject)?;
    parameter.map_or(Ok(()), |parameter| parameter.check_record(&record)).map_err(reject)?;
    let decision = match collector.verify_machine(&policy, &record.kind) {
        Err(error) if error.is_transient() => return Err(reject(error)),
        decision => decision,
    };
    // The file comes first: a record that is ahead of the file would reject it as rolled back.
    monitor
        .replace_file(collector.tpm, FileId::Policy, &bytes)
        .map_err(|error| Error::Incomplete(error.into()))?;
    if enrolled.is_some() {
        copies.store(collector.tpm, &record).map_err(|error| Error::Incomplete(error.into()))?;
    }
    Ok((policy.id(), decision))
}

fn reject(error: impl Into<crate::Error>) -> Error {
    Error::Rejected(Box::new(error.into()))
}
