//! The library's error type.

use std::io;
use std::path::PathBuf;

use ravelin_proto::error::RequestError;

use crate::ErrorCode;
use crate::messages::errors::format_request_error;

/// The result type of this crate's functions.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of Ravelin itself. A command that fails, or is not found, has an
/// [`Outcome`](crate::Outcome) instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rule, an argument or a configuration file is malformed. Nothing ran.
    #[error("{0}")]
    Invalid(String),
    /// The helper or the sandbox rejected the request, for this reason. Nothing ran.
    #[error("{0}")]
    Refused(Refusal),
    /// This host has no way to enforce the rules. Nothing ran.
    #[error("{0}")]
    Unenforceable(String),
    /// No helper accepts connections on the socket. Nothing ran.
    #[error("no helper answers at {}: {cause}. See `ravelin doctor`", socket.display())]
    NoHelper {
        /// The socket that was tried.
        socket: PathBuf,
        /// The connection error.
        cause: io::Error,
    },
    /// The connection was lost after the request was sent. The command may have run, and has been
    /// terminated.
    #[error("lost contact with the sandbox or its helper: {0}")]
    Lost(String),
    /// An operation on a session's [files](crate::Files) failed.
    #[error(transparent)]
    File(#[from] crate::FileError),
    /// The host has changed these paths since an overlay did, or since it was applied. Nothing was
    /// changed.
    #[error("{}", format_conflicts(.0))]
    Conflict(Vec<PathBuf>),
    /// A system call failed in this process. From a call that starts or waits for a command, this
    /// means that nothing ran: a failure after the start is [`Lost`](Self::Lost).
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn format_conflicts(paths: &[PathBuf]) -> String {
    const MAX_LISTED_PATHS: usize = 10;
    let listed =
        Vec::from_iter(paths.iter().take(MAX_LISTED_PATHS).map(|path| format!("{path:?}")));
    let rest = match paths.len() - listed.len() {
        0 => String::new(),
        count => format!(" and {count} more paths"),
    };
    format!("nothing was changed, because the host has changed {}{rest}", listed.join(", "))
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl Error {
    /// Returns the category of the error, or `None` if the command may have run.
    ///
    /// ```
    /// let error = ravelin::Sandbox::new().read("/no/such/path").command("true").status().unwrap_err();
    /// assert_eq!(error.code(), Some(ravelin::ErrorCode::InvalidRequest));
    /// ```
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Invalid(_) | Self::Conflict(_) => Some(ErrorCode::InvalidRequest),
            Self::Refused(refusal) => Some(refusal.code),
            Self::Unenforceable(_) => Some(ErrorCode::Unsupported),
            Self::NoHelper { .. } => Some(ErrorCode::TryAgain),
            Self::Lost(_) | Self::File(_) | Self::Io(_) => None,
        }
    }

    /// Returns a stable name for the error's category: that of its [`code`](Self::code) in kebab
    /// case, such as `exceeds-policy`, or else `conflict`, `lost`, `file` or `io`.
    pub fn get_name(&self) -> &'static str {
        match self.code() {
            _ if matches!(self, Self::Conflict(_)) => "conflict",
            Some(ErrorCode::ExceedsPolicy) => "exceeds-policy",
            Some(ErrorCode::Unauthorized) => "unauthorized",
            Some(ErrorCode::Untrusted) => "untrusted",
            Some(ErrorCode::InvalidRequest) => "invalid-request",
            Some(ErrorCode::Unsupported) => "unsupported",
            Some(ErrorCode::TryAgain) => "try-again",
            Some(ErrorCode::SessionGone) => "session-gone",
            Some(ErrorCode::SessionExists) => "session-exists",
            Some(_) => "setup-failed",
            None if matches!(self, Self::Lost(_)) => "lost",
            None if matches!(self, Self::File(_)) => "file",
            None => "io",
        }
    }

    /// Renders a rejection by the helper or a backend.
    pub(crate) fn from_request_error(error: impl Into<RequestError>) -> Self {
        let error = error.into();
        Self::new_refusal(error.get_code(), format_request_error(&error))
    }

    pub(crate) fn new_refusal(code: ErrorCode, message: String) -> Self {
        Self::Refused(Refusal { code, message })
    }
}

/// Why a request was rejected. It dereferences to the message.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    code: ErrorCode,
    message: String,
}

impl std::ops::Deref for Refusal {
    type Target = String;

    fn deref(&self) -> &String {
        &self.message
    }
}

impl From<Refusal> for String {
    fn from(refusal: Refusal) -> Self {
        refusal.message
    }
}
