//! The `enroll` and `unenroll` commands.

use std::path::{Path, PathBuf};

use ravelin_evidence::{cert, policy};
use ravelin_proto::status::Proof;
use ravelin_tpm_protocol::FileId;

use super::cmdline::EnrollParameter;
use super::collect::{Collector, MAX_CHAIN_BYTES};
use super::record::{self, Record, RecordCopies};
use super::{advance_record, create_record};
use crate::monitor::Monitor;
use crate::tpm::Tpm;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this machine is enrolled already, as kind {kind:?} of the policy {name:?} of the owner \
         {}: run ravelin-helper unenroll first",
        hex::encode(owner)
    )]
    AlreadyEnrolled { kind: String, name: String, owner: [u8; 32] },
    #[error("--chain {} contains no certificate in PEM or DER", .0.display())]
    NoCertificate(PathBuf),
    #[error("the certificates are over the limit of {MAX_CHAIN_BYTES} bytes")]
    ChainTooLong,
}

/// Enrolls the machine. Repeating it with the same owner, policy name and kind keeps the
/// enrollment, and installs the given policy and certificates.
pub fn enroll_machine(
    monitor: &Monitor,
    tpm: &mut Tpm,
    path: &Path,
    kind: &str,
    chains: &[PathBuf],
) -> Result<String, crate::Error> {
    let file = monitor.read_required(FileId::PolicyArgument, path, policy::MAX_BYTES)?;
    let policy = policy::verify(&file, None)
        .map_err(|source| crate::Error::PolicyInvalid { path: path.into(), source })?;
    let chain = read_chains(monitor, chains)?;
    let mut collector = Collector::new(monitor, tpm.lock()?)?;
    let copies = RecordCopies::read(collector.tpm)?;
    let record = match copies.get_newest() {
        None => create_record(&collector, &policy, kind)?,
        Some(old)
            if (old.owner, &old.name, &*old.kind)
                == (policy.owner(), &policy.policy().name, kind) =>
        {
            advance_record(&old, &collector, &policy)?
        }
        Some(Record { kind, name, owner, .. }) => {
            return Err(Error::AlreadyEnrolled { kind, name, owner }.into());
        }
    };
    EnrollParameter::read(monitor)?.map_or(Ok(()), |parameter| parameter.check_record(&record))?;
    if !chains.is_empty() {
        collector.chain_override = Some(chain.clone());
    }
    let trust = collector.verify_machine(&policy, kind)?;
    // The record comes last: until it is written, a crash leaves the machine as it was.
    if !chains.is_empty() {
        monitor.replace_file(collector.tpm, FileId::Chain, &chain)?;
    }
    monitor.replace_file(collector.tpm, FileId::Policy, &file)?;
    copies.store(collector.tpm, &record)?;
    let platform = match (trust.proof, trust.platform) {
        (Proof::Certified, Some(platform)) => format!("{platform}, certified"),
        (_, Some(platform)) => format!("{platform}, pinned to this TPM"),
        (_, None) => "unproven, pinned to this TPM".into(),
    };
    Ok(format!(
        "Enrolled as kind {kind:?} of the policy {:?}, serial {}.\n\
         Platform: {platform}\nInstance: {}\nOwner:    {}\n",
        record.name,
        record.serial,
        trust.instance.unwrap_or_default().escape_debug(),
        trust.policy.owner,
    ))
}

pub fn unenroll_machine(tpm: &mut Tpm) -> Result<String, crate::Error> {
    Ok(match record::erase_record(tpm)? {
        true => "Unenrolled.\n".into(),
        false => "This machine was not enrolled.\n".into(),
    })
}

/// Returns the certificates in the files at `paths` as PEM, without any other content.
fn read_chains(monitor: &Monitor, paths: &[PathBuf]) -> Result<Vec<u8>, crate::Error> {
    let mut blocks = Vec::new();
    for (index, path) in paths.iter().enumerate() {
        let file = monitor.read_required(FileId::ChainArgument(index), path, MAX_CHAIN_BYTES)?;
        let certificates = cert::split_certificates(&file);
        if certificates.is_empty() {
            return Err(Error::NoCertificate(path.clone()).into());
        }
        blocks.extend(certificates.into_iter().map(|der| pem::Pem::new("CERTIFICATE", der)));
    }
    let chain = pem::encode_many(&blocks).into_bytes();
    if chain.len() > MAX_CHAIN_BYTES { Err(Error::ChainTooLong.into()) } else { Ok(chain) }
}
