//! The messages between `ravelin-helper` and `ravelin-tpm`.
//!
//! `ravelin-tpm` runs one [`Job`] without privileges. Its parent, the monitor, stays root and opens
//! or replaces files for it, but only those that the job needs. The monitor sends the [`Job`], and
//! then responds to each [`Message`] until [`Message::Finished`].

#![forbid(unsafe_code)]

mod paths;

use std::collections::BTreeSet;
use std::path::PathBuf;

pub use paths::HelperPaths;
use ravelin_proto::error::TrustError;
use ravelin_proto::status::{PolicyId, Trust};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The maximum size of a frame. The largest is an evidence file.
pub const MAX_FRAME_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Job {
    /// Makes the trust decision, and migrates the vault if necessary.
    Decide,
    Attest {
        trust: Box<Trust>,
        nonce: Vec<u8>,
    },
    /// Sends each set of secrets in `recipients` to the [`FileId::Recipient`] with its index.
    ReleaseSecrets {
        trust: Box<Trust>,
        recipients: Vec<BTreeSet<String>>,
    },
    ListSecrets,
    /// Reads the value from [`FileId::Stdin`].
    AddSecret {
        name: String,
    },
    RemoveSecret {
        name: String,
    },
    Enroll {
        policy: PathBuf,
        kind: String,
        chains: Vec<PathBuf>,
    },
    Unenroll {
        is_forced: bool,
    },
    /// Reads the policy from `path`, or from [`FileId::Stdin`] if that is `None`.
    InstallPolicy {
        path: Option<PathBuf>,
    },
    Survey,
}

/// The files that `ravelin-tpm` can request. It never sends a path.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum FileId {
    Policy,
    Chain,
    ChainCache,
    Vault,
    Cmdline,
    EventLog,
    SystemdLog,
    /// The TPM without the kernel's resource manager, for a vendor command that it rejects.
    RawDevice,
    /// The monitor's standard input.
    Stdin,
    /// The policy whose path is in the job.
    PolicyArgument,
    /// The certificate file at this index in [`Job::Enroll`].
    ChainArgument(usize),
    /// The socket to egress for the recipient at this index in [`Job::ReleaseSecrets`].
    Recipient(usize),
}

/// What `ravelin-tpm` sends to the monitor.
#[derive(Debug, Deserialize, Serialize)]
pub enum Message {
    /// The response is a [`FileResult`], with the descriptor on success.
    Open(FileId),
    /// Replaces a file atomically. It comes with the descriptor of the TPM lock, so that the lock
    /// outlasts the write even if the sender is killed. The response is a [`FileResult`].
    Replace(FileId, Vec<u8>),
    /// Standard input has been read, so the monitor's timeout applies again.
    StdinConsumed,
    /// The next step derives keys, which takes some TPMs most of a minute.
    ExtendTimeout,
    Finished(Result<Output, TrustError>),
}

pub type FileResult = Result<(), FileError>;

/// Why the monitor did not open or replace a file.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum FileError {
    #[error("{}", std::io::Error::from_raw_os_error(*.0))]
    Errno(i32),
    #[error("it is not a regular file: put the file itself there")]
    NotRegular,
    #[error("this job has no access to it")]
    NotPermitted,
}

impl From<Errno> for FileError {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno.raw_os_error())
    }
}

impl From<std::io::Error> for FileError {
    fn from(error: std::io::Error) -> Self {
        Errno::from_io_error(&error).unwrap_or(Errno::IO).into()
    }
}

/// The result of a successful [`Job`].
#[derive(Debug, Deserialize, Serialize)]
pub enum Output {
    Trust(Box<Trust>),
    Evidence(Vec<u8>),
    SecretsReleased,
    SecretNames(Vec<String>),
    /// The installed policy, and the decision that it leads to.
    PolicyInstalled(PolicyId, Result<Box<Trust>, TrustError>),
    /// A description of the change, for the administrator.
    Changed(String),
}
