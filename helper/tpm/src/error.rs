//! Why a job failed: why a machine is not trusted, or why a change to it was not made.

use std::collections::BTreeSet;
use std::path::PathBuf;

use ravelin_evidence::{Bank, Statement, VerificationError, policy};
use ravelin_proto::error::{ProtocolError, TrustError};

use ravelin_proto::policy::Platform;

use crate::monitor::AccessError;
use crate::trust::{cmdline, enroll, install, nitro, record};
use crate::{secrets, tpm};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("ravelin-tpm cannot receive its job: {0}")]
    ReceiveJob(ProtocolError),
    #[error("cannot read {}: {source}", path.display())]
    ReadFile { path: PathBuf, source: AccessError },
    #[error("cannot write {}: {source}", path.display())]
    WriteFile { path: PathBuf, source: AccessError },
    #[error("the kernel returned no random bytes")]
    Random,
    #[error(transparent)]
    Tpm(#[from] tpm::Error),
    #[error("platform: expected aws, found no NitroTPM document: {0}")]
    Nitro(#[from] nitro::Error),
    #[error(transparent)]
    Verification(#[from] VerificationError),
    #[error(transparent)]
    Record(#[from] record::Error),
    #[error(transparent)]
    EnrollParameter(#[from] cmdline::Error),
    #[error(transparent)]
    Enroll(#[from] enroll::Error),
    #[error(transparent)]
    Install(#[from] install::Error),
    #[error(transparent)]
    Secrets(#[from] secrets::Error),
    #[error("{0}. To unenroll and lose every sealed secret, add --force")]
    WouldLoseSecrets(Box<Error>),
    #[error("{} is missing: put the signed policy there", .0.display())]
    PolicyMissing(PathBuf),
    #[error("{}: {source}", path.display())]
    PolicyInvalid { path: PathBuf, source: policy::Error },
    #[error(
        "the policy is named {actual:?}, but this machine is enrolled under {expected:?}: install \
         that one"
    )]
    PolicyNameMismatch { expected: String, actual: String },
    #[error(
        "the policy was rolled back: it has serial {serial}, and this TPM has seen serial \
         {recorded_serial}. Install the newest, or sign this one again with a higher serial"
    )]
    PolicyRolledBack { serial: u64, recorded_serial: u64 },
    #[error(
        "the policy differs from the one that this TPM has seen with serial {0}: sign it again \
         with a higher serial"
    )]
    PolicySerialReused(u64),
    #[error("a newer policy is installed than the one in force: reload the helper")]
    PolicyNotReloaded,
    #[error("the policy has no kind {kind:?}, only {available:?}: add it, or enroll as another")]
    UnknownKind { kind: String, available: Vec<String> },
    #[error("the decision names the unknown platform {0:?}")]
    UnknownPlatform(String),
    #[error(
        "a nonce has {} to {} bytes, not {length}",
        Statement::NONCE_BYTES.start(),
        Statement::NONCE_BYTES.end()
    )]
    NonceLength { length: usize },
    #[error("platform: expected {0}, found only a pinned TPM")]
    NotCertified(Platform),
    #[error("platform: expected {platform}, found no {item} in the TPM. {cause}")]
    CredentialMissing { platform: Platform, item: &'static str, cause: &'static str },
    #[error("the TPM has no {0} PCRs: switch that bank on in the firmware")]
    BankDisabled(Bank),
    #[error("the TPM has only SHA-1 PCRs: switch its SHA-256 bank on in the firmware")]
    OnlySha1Bank,
    #[error(
        "PCRs {pcrs:?} changed during each of {attempt_count} quotes: require only stable ones"
    )]
    UnstablePcrs { pcrs: BTreeSet<u8>, attempt_count: usize },
}

impl Error {
    /// Whether a retry may succeed, as when the TPM was absent, busy, in lockout or unreachable.
    /// It is false for a bad policy, boot or certificate.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Tpm(error) | Self::Nitro(nitro::Error::Tpm(error)) => error.is_transient(),
            Self::ReceiveJob(_) => true,
            _ => false,
        }
    }
}

impl From<Error> for TrustError {
    fn from(error: Error) -> Self {
        Self { description: error.to_string(), is_transient: error.is_transient() }
    }
}
