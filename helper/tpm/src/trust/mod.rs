//! The trust decision: which kind of machine this is, under which policy.

mod chain_cache;
pub mod cmdline;
mod collect;
pub mod enroll;
pub mod install;
pub mod nitro;
mod platform;
pub mod record;

use std::cmp::Ordering;

use cmdline::EnrollParameter;
use collect::Collector;
use ravelin_evidence::Statement;
use ravelin_evidence::policy::{self, VerifiedPolicy};
use ravelin_proto::policy::Platform;
use ravelin_proto::status::{Proof, Trust};
use ravelin_tpm_protocol::FileId;
use record::{Record, RecordCopies};
use ring::rand::SystemRandom;

use crate::Error;
use crate::monitor::Monitor;
use crate::tpm::Tpm;

/// Returns what this machine is trusted as, and records the installed policy's serial in the TPM.
pub fn decide_trust(monitor: &Monitor, tpm: &mut Tpm) -> Result<Trust, Error> {
    let parameter = EnrollParameter::read(monitor)?;
    let mut collector = Collector::new(monitor, tpm)?;
    let copies = RecordCopies::read(collector.tpm)?;
    if let Some(record) = copies.get_newest() {
        let policy = read_installed_policy(monitor, &record.owner)?;
        let record = advance_record(&record, &collector, &policy)?;
        // Recorded before it is verified: a policy that excludes this machine must stay in force.
        copies.store(collector.tpm, &record)?;
        parameter.map_or(Ok(()), |parameter| parameter.check_record(&record))?;
        return collector.verify_machine(&policy, &record.kind);
    }
    let parameter = parameter.ok_or(record::Error::NotEnrolled)?;
    let policy = read_installed_policy(monitor, &parameter.owner)?;
    let record = create_record(&collector, &policy, &parameter.kind)?;
    parameter.check_record(&record)?;
    let trust = collector.verify_machine(&policy, &record.kind)?;
    copies.store(collector.tpm, &record).map(|()| trust)
}

/// Returns an evidence file that binds the caller's `nonce` to the owner, the policy and the kind.
pub fn create_evidence(
    monitor: &Monitor,
    tpm: &mut Tpm,
    trust: &Trust,
    nonce: &[u8],
) -> Result<Vec<u8>, Error> {
    if !Statement::NONCE_BYTES.contains(&nonce.len()) {
        return Err(Error::NonceLength { length: nonce.len() });
    }
    let mut collector = Collector::new(monitor, tpm)?;
    let record = RecordCopies::read(collector.tpm)?.get_matching(trust)?;
    let policy = read_installed_policy(monitor, &record.owner)?;
    if advance_record(&record, &collector, &policy)? != record {
        return Err(Error::PolicyNotReloaded);
    }
    let platform = match (trust.proof, &trust.platform) {
        (Proof::Certified, Some(name)) => {
            name.parse().map_err(|_| Error::UnknownPlatform(name.clone()))?
        }
        _ => Platform::Any,
    };
    Ok(collector.collect_evidence(platform, nonce, &policy, &record.kind)?.encode())
}

/// Returns an evidence file under no policy. It needs no enrollment, and no verifier accepts it.
pub fn create_survey(monitor: &Monitor, tpm: &mut Tpm) -> Result<Vec<u8>, Error> {
    Ok(Collector::new(monitor, tpm)?.collect_survey()?.encode())
}

pub fn generate_random() -> Result<[u8; 32], Error> {
    Ok(ring::rand::generate(&SystemRandom::new()).map_err(|_| Error::Random)?.expose())
}

/// Returns the installed policy, if `owner` signed it.
fn read_installed_policy(monitor: &Monitor, owner: &[u8; 32]) -> Result<VerifiedPolicy, Error> {
    let path = &monitor.paths.policy;
    let file = monitor.read_file(FileId::Policy, policy::MAX_BYTES)?;
    let file = file.ok_or_else(|| Error::PolicyMissing(path.clone()))?;
    policy::verify(&file, Some(owner))
        .map_err(|source| Error::PolicyInvalid { path: path.clone(), source })
}

fn create_record(
    collector: &Collector,
    policy: &VerifiedPolicy,
    kind: &str,
) -> Result<Record, Error> {
    Ok(Record {
        owner: policy.owner(),
        name: policy.policy().name.clone(),
        kind: kind.to_owned(),
        key: collector.key.name.clone(),
        salt: generate_random()?,
        serial: policy.policy().serial,
        hash: policy.digest(),
        min_vault_generation: 0,
        max_started_generation: 0,
    })
}

/// Returns `record` with the serial and hash of `signed`, unless that would be a rollback.
fn advance_record(
    record: &Record,
    collector: &Collector,
    signed: &VerifiedPolicy,
) -> Result<Record, Error> {
    let name = &signed.policy().name;
    let serial = signed.policy().serial;
    let hash = signed.digest();
    record.check_key(&collector.key.name)?;
    if *name != record.name {
        return Err(Error::PolicyNameMismatch {
            expected: record.name.clone(),
            actual: name.clone(),
        });
    }
    match serial.cmp(&record.serial) {
        Ordering::Less => Err(Error::PolicyRolledBack { serial, recorded_serial: record.serial }),
        Ordering::Equal if hash != record.hash => Err(Error::PolicySerialReused(serial)),
        _ => Ok(Record { serial, hash, ..record.clone() }),
    }
}
