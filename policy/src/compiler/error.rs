//! Why a policy's TOML is rejected.

use ravelin_evidence::requires;
use ravelin_proto::limits::MAX_RULES;
use ravelin_proto::net::{NetRule, NetRuleError};
use ravelin_proto::pattern::PatternError;
use ravelin_proto::policy::UnknownPlatform;

use crate::lint::{DenyError, NetKeywordError};

/// The size of the name field in the TPM's record.
pub const MAX_NAME_BYTES: usize = 64;

pub type Result<T> = std::result::Result<T, CompileError>;

#[derive(Debug, thiserror::Error)]
pub enum CompileError {
    /// `error` is in the table or key that `key` names.
    #[error("{key}: {error}")]
    InKey { key: String, error: Box<CompileError> },
    /// The parser's message, with its line and column.
    #[error("{0}")]
    Syntax(String),
    /// The message of a parser in [`units`](crate::units).
    #[error("{0}")]
    Malformed(String),
    /// The message of the caller's [`CertificateLoader`](super::CertificateLoader).
    #[error("{0}")]
    CertificateFile(String),
    #[error("it has no kind: add a table such as [kind.ci.requires]")]
    NoKind,
    #[error("pcrs: PCR {0} is given twice")]
    DuplicatePcr(u8),
    #[error(
        "the secret's placeholder would replace the environment variable {0}: rename the secret"
    )]
    ReservedVariable(String),
    #[error("host: \"{0}\" would send the secret anywhere: name the server")]
    UnrestrictedSecretHost(NetRule),
    #[error("header: {0:?} cannot carry a secret: give a header's name alone, as in Authorization")]
    InvalidHeader(String),
    #[error("{0} entries are over the limit of {MAX_RULES}")]
    TooManyEntries(usize),
    #[error("the list is empty: give an entry, or leave the key out")]
    EmptyList,
    #[error("a value is empty")]
    EmptyValue,
    #[error("{text:?} is not {expected}")]
    UnexpectedValue { text: String, expected: &'static str },
    #[error("{0:?} is not 1 to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores")]
    InvalidName(String),
    #[error("{0:?} is not absolute: write it out from /")]
    RelativePath(String),
    #[error("{0:?} contains \"..\": write the path without it")]
    ParentComponent(String),
    #[error(
        "{0:?} contains \"*\", but only a deny is a glob: name the directory, which covers its contents"
    )]
    GlobInGrant(String),
    #[error("{0:?} ends with white space, contains a control character, or is longer than a path")]
    InvalidPath(String),
    #[error("it contains no certificate in PEM")]
    NoCertificate,
    #[error(transparent)]
    Requires(#[from] requires::Error),
    #[error(transparent)]
    Deny(#[from] DenyError),
    #[error(transparent)]
    NetKeyword(#[from] NetKeywordError),
    #[error(transparent)]
    NetRule(#[from] NetRuleError),
    #[error(transparent)]
    Pattern(#[from] PatternError),
    #[error(transparent)]
    Platform(#[from] UnknownPlatform),
}

/// Adds the name of the enclosing key to an error.
pub trait KeyContext<T> {
    fn in_key(self, key: impl Into<String>) -> Result<T>;
}

impl<T> KeyContext<T> for Result<T> {
    fn in_key(self, key: impl Into<String>) -> Self {
        self.map_err(|error| CompileError::InKey { key: key.into(), error: error.into() })
    }
}
