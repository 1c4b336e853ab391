//! Why a request failed, as it crosses a socket.
//!
//! `Display` states the technical cause, for logs. The frontend renders what a user reads, with the
//! flag that would help.

mod egress;
mod policy;
mod setup;
mod unsupported;

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::egress::{EgressError, OpenError, SecretError, SecretRuleError};
pub use self::policy::{PolicyError, RequestedRule};
pub use self::setup::{Context, OsError, SetupError, Step};
pub use self::unsupported::{CgroupError, UnenforceableRule, UnsupervisedRule, Unsupported};
use crate::frame;
use crate::limits::{MAX_DETACHED_COMMANDS, MAX_RULES, MAX_SESSION_NAME_BYTES};

/// Why a request was rejected. No command was started.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error(transparent)]
    Setup(#[from] SetupError),
    #[error(transparent)]
    Overlay(#[from] crate::overlay::MountError),
    #[error(transparent)]
    Busy(#[from] Busy),
    #[error(transparent)]
    Session(#[from] SessionError),
    #[error(transparent)]
    Egress(#[from] EgressError),
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    /// The trust decision is negative.
    #[error("this machine is not trusted: {0}")]
    Untrusted(TrustError),
    /// The TPM could not produce evidence.
    #[error(transparent)]
    Attestation(TrustError),
    /// The sandbox was terminated while it was starting.
    #[error(transparent)]
    Terminated(Box<TerminationReason>),
}

/// What a caller can do about a rejected request.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// The request exceeds the policy. Ask for less.
    ExceedsPolicy,
    /// The policy allows this caller, or this kind of machine, no such request at all.
    Unauthorized,
    /// The machine is not trusted. An operator must act.
    Untrusted,
    /// The request is malformed, or names something that is not there. Correct it.
    InvalidRequest,
    /// This host or backend cannot enforce a rule.
    Unsupported,
    /// A transient condition. The same request may succeed later.
    TryAgain,
    /// A system call failed for another reason.
    SetupFailed,
    /// The session has terminated, or never existed.
    SessionGone,
    /// A session of that name is already running.
    SessionExists,
}

impl RequestError {
    /// Classifies the error.
    pub fn get_code(&self) -> ErrorCode {
        match self {
            Self::Policy(PolicyError::ExceedsLimit { .. }) => ErrorCode::ExceedsPolicy,
            Self::Policy(_) => ErrorCode::Unauthorized,
            Self::Session(SessionError::NotFound(_) | SessionError::Terminated { .. }) => {
                ErrorCode::SessionGone
            }
            Self::Session(SessionError::AlreadyExists(_)) => ErrorCode::SessionExists,
            Self::Session(SessionError::UntrustedPeer | SessionError::SharedDirectory(_)) => {
                ErrorCode::Unauthorized
            }
            Self::Invalid(_) | Self::Session(_) | Self::Protocol(_) => ErrorCode::InvalidRequest,
            Self::Unsupported(_) => ErrorCode::Unsupported,
            Self::Overlay(error) => error.get_code(),
            Self::Setup(error) if error.errno.is_transient() => ErrorCode::TryAgain,
            Self::Setup(SetupError {
                step: Step::OpenGrant | Step::EnterWorkingDirectory, ..
            }) => ErrorCode::InvalidRequest,
            Self::Setup(_) => ErrorCode::SetupFailed,
            Self::Egress(EgressError::Rejected(_)) => ErrorCode::SetupFailed,
            Self::Egress(_) | Self::Busy(_) | Self::Terminated(_) => ErrorCode::TryAgain,
            Self::Untrusted(error) | Self::Attestation(error) if error.is_transient => {
                ErrorCode::TryAgain
            }
            Self::Untrusted(_) => ErrorCode::Untrusted,
            Self::Attestation(_) => ErrorCode::SetupFailed,
        }
    }
}

/// A path in an error. It is cut at `PATH_MAX`, so that every error fits in a small frame.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct ErrorPath(#[serde(with = "crate::wire_path")] PathBuf);

impl ErrorPath {
    pub fn new(path: impl AsRef<Path>) -> Self {
        use std::os::unix::ffi::OsStrExt;
        let bytes = path.as_ref().as_os_str().as_bytes();
        Self(std::ffi::OsStr::from_bytes(&bytes[..bytes.len().min(4096)]).into())
    }
}

impl fmt::Debug for ErrorPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A request that no policy or host could serve as it is written.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum InvalidRequest {
    #[error(
        "a request may have at most {MAX_RULES} rules of each type: grant or deny whole directories"
    )]
    TooManyRules,
    #[error(
        "published ports and secrets need a private network, but the request shares the host's"
    )]
    HostNetworkConflict,
    #[error("cannot grant {0:?}: the path is not absolute")]
    RelativePath(ErrorPath),
    #[error("cannot grant {0:?}: it leads into the host's /proc")]
    PathInProc(ErrorPath),
    #[error("cannot grant {0:?} as a socket: it is not a socket")]
    NotASocket(ErrorPath),
    #[error("cannot grant {0:?}: it is the helper's own socket")]
    HelperSocket(ErrorPath),
    #[error(
        "cannot grant {0:?}: the caller is in another mount namespace, and that path names a \
         different file on the host"
    )]
    ForeignMountNamespace(ErrorPath),
    #[error(
        "cannot grant {path:?}: a symlink in the writable directory {directory:?} resolves it to \
         {target:?}. If that is intended, grant the target by its own path"
    )]
    UntrustedSymlink { path: ErrorPath, directory: ErrorPath, target: ErrorPath },
    #[error("cannot search {0:?}, which a rule depends on: run chmod u+rX on it")]
    HiddenPath(ErrorPath),
    #[error("the image has an invalid cache path, layer count or user")]
    MalformedImage,
    #[error(
        "cannot grant \"/\" with an image, which it would hide: grant the directories below it"
    )]
    RootGrantWithImage,
    #[error("cannot grant {0:?} read-only with an image, where every device is writable")]
    ReadOnlyDeviceWithImage(ErrorPath),
    #[error(
        "the sandbox could read the file of the secret {0}: no exception may cover it, and its deny must be enforceable"
    )]
    ExposedSecret(String),
    #[error("cannot mount a grant at {target:?}: {cause}")]
    Mount { target: ErrorPath, cause: MountError },
    #[error("the command is empty")]
    EmptyCommand,
    #[error("an argument or an environment variable contains a NUL byte")]
    NulByte,
    #[error("a command must come with three standard streams")]
    MissingStreams,
    #[error(
        "a standard stream is a directory or an O_PATH descriptor, which would lead out of the sandbox"
    )]
    DirectoryStream,
}

/// Why a grant cannot be mounted at a second path.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum MountError {
    #[error("a request may have at most {} mounts", crate::limits::MAX_MOUNTS)]
    TooMany,
    #[error("the source must be a granted file or directory, other than /")]
    InvalidSource,
    #[error("it is read-only, but the same source is also granted for writing")]
    WritableSource,
    #[error("the target must be an absolute path without \"..\"")]
    InvalidTarget,
    #[error(
        "it overlaps {0:?}, which the sandbox already has. Choose a new path, such as /workspace"
    )]
    Overlap(ErrorPath),
}

/// A limit on concurrent use that has been reached.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum Busy {
    #[error("a caller may have {0} sandboxes: wait for some to exit")]
    Sandboxes(usize),
    #[error("this uid may have {0} connections: close some")]
    Connections(usize),
    #[error("too many quotes: request at most one every {0:?}")]
    Quotes(std::time::Duration),
    #[error("the helper has no descriptors left: try again, or raise its LimitNOFILE")]
    Descriptors,
    #[error("the sandbox is still starting: try again")]
    SessionStarting,
    #[error("a session may have {MAX_DETACHED_COMMANDS} detached commands: wait for some to exit")]
    DetachedCommands,
}

/// A session name that cannot be used for the call.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum SessionError {
    #[error("a session's name has 1 to {MAX_SESSION_NAME_BYTES} bytes, and no control character")]
    InvalidName,
    #[error("a session named {0:?} is already running: stop it, or choose another name")]
    AlreadyExists(String),
    #[error("you have no session named {0:?}")]
    NotFound(String),
    #[error("the session {name:?} has ended: {reason}")]
    Terminated { name: String, reason: Box<TerminationReason> },
    #[error(
        "the process at one end of the session's socket is in a sandbox, is in another pid \
         namespace, or belongs to another user"
    )]
    UntrustedPeer,
    #[error(
        "{0:?} must be a directory of this user's with mode 0700: remove it, or set XDG_RUNTIME_DIR"
    )]
    SharedDirectory(ErrorPath),
    #[error("the session has no detached command with the id {0}")]
    UnknownCommand(u64),
    #[error("the session was started without egress, so no host or port can be added")]
    NoEgress,
    #[error("a running session cannot join the host's network")]
    HostNetworkAddition,
}

/// A failure of the trust decision or of another TPM operation.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
#[error("{description}")]
pub struct TrustError {
    /// The cause, as the process that uses the TPM describes it. Nothing parses it.
    pub description: String,
    /// Whether a retry could succeed with nothing changed.
    pub is_transient: bool,
}

/// A peer that does not follow the protocol, or a connection that failed.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum ProtocolError {
    #[error("the peer closed the connection")]
    Closed,
    #[error("the peer does not use Ravelin's protocol")]
    UnknownProtocol,
    #[error("the peer uses protocol version {0}, and this program version {own}: install one release of both", own = frame::VERSION)]
    Version(u16),
    #[error("a message of {length} bytes is over the limit of {limit}")]
    TooLong { length: usize, limit: usize },
    #[error("a message came with more descriptors than could be received")]
    TooManyDescriptors,
    #[error("a message is malformed")]
    Malformed,
    #[error("protocol error: received a message that is not valid in this state")]
    UnexpectedMessage,
    #[error(transparent)]
    Io(OsError),
}

impl From<std::io::Error> for ProtocolError {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.into())
    }
}

/// Why a sandbox was terminated from outside. Its command may have run.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum TerminationReason {
    #[error("the sandbox was stopped")]
    Stopped,
    #[error("it had no process for the whole of its idle timeout")]
    Idle,
    #[error("the caller disconnected")]
    CallerDisconnected,
    #[error("the helper was stopped")]
    HelperStopped,
    #[error("the sandbox was killed")]
    Killed,
    #[error("its socket was removed or replaced")]
    SocketRemoved,
    #[error("it ran out of memory")]
    OutOfMemory,
    #[error("a new trust decision ended the sandbox: {0}")]
    Revoked(Revocation),
    #[error(transparent)]
    Failed(#[from] SetupError),
}

impl From<TerminationReason> for RequestError {
    fn from(reason: TerminationReason) -> Self {
        Self::Terminated(reason.into())
    }
}

/// Why a running sandbox is not allowed under a new trust decision.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum Revocation {
    #[error(transparent)]
    Untrusted(TrustError),
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("the policy now denies {0}")]
    NewDeny(crate::pattern::Pattern),
    #[error("the policy has a new limit")]
    NewLimit,
    #[error("the policy has a new rule for one of its secrets")]
    ChangedSecret,
    #[error("the policy has changed, and the sandbox has too many rules to check again")]
    TooManyRules,
    #[error("it was still starting, so try again")]
    StillStarting,
}
