//! Why an image cannot be pulled, imported or used.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, ImageError>;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("{text:?} is not an image reference: {reason}. A path must start with \"/\" or \"./\"")]
    InvalidReference { text: String, reason: &'static str },
    #[error("{0:?} is not a SHA-256 digest")]
    InvalidDigest(String),
    #[error("the image {0:?} is not in the cache")]
    NotCached(String),
    #[error("the image record {0:?} is from a later release: upgrade Ravelin, or remove that file")]
    UnsupportedRecord(PathBuf),
    #[error("the name {0:?} has a digest, which only a pull verifies: use a tag")]
    NameWithDigest(String),
    #[error("{0:?} was not created by an image cache: use an empty directory for the cache")]
    ForeignPath(PathBuf),
    #[error("cannot access {path:?}: {error}")]
    Io { path: PathBuf, error: io::Error },
    #[error(
        "{0:?} is neither an OCI layout nor an image archive: it has no index.json or manifest.json"
    )]
    NotAnImage(PathBuf),
    #[error("the archive has no file {0:?}")]
    MissingFile(String),
    #[error("select one of the tags {0:?}, as in PATH:TAG")]
    UnknownTag(Vec<String>),
    #[error("it is not built for linux/{expected}, only for {available:?}")]
    WrongPlatform { expected: &'static str, available: Vec<String> },
    #[error("cannot read {location:?}: {error}")]
    Read { location: String, error: io::Error },
    #[error("cannot parse {location:?}: {error}")]
    Json { location: String, error: serde_json::Error },
    #[error("it is malformed: {0}")]
    Malformed(&'static str),
    #[error("{location:?} has the digest {actual}, but {expected} was expected")]
    DigestMismatch { location: String, expected: String, actual: String },
    #[error("it is over the limit of {0} bytes")]
    TooLarge(u64),
    #[error("it is over the limit of {0} entries")]
    TooManyEntries(u64),
    #[error("it has more than {0} layers")]
    TooManyLayers(usize),
    #[error("cannot read a layer: {0}")]
    ReadLayer(io::Error),
    #[error("cannot unpack the entry {path:?}: {error}")]
    Unpack { path: PathBuf, error: io::Error },
    #[error("cannot connect to {url}: {error}")]
    Connection { url: String, error: Box<ureq::Error> },
    #[error("the registry responded to {url} with status {status}: {body:?}")]
    Status { url: String, status: u16, body: String },
    #[error("{0} denies access: check the image's name, or run `docker login`")]
    Unauthorized(String),
    #[error("the registry's token service {0:?} does not use HTTPS")]
    InsecureRealm(String),
    #[error("the credential helper {program:?} failed: {reason:?}")]
    CredentialHelper { program: String, reason: String },
    #[error("the credentials for {0} are not base64 of USER:PASSWORD")]
    InvalidCredentials(String),
}

/// Adds the path to an I/O error.
pub(super) trait PathContext<T> {
    fn with_path(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for std::result::Result<T, E> {
    fn with_path(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| ImageError::Io { path: path.as_ref().into(), error: error.into() })
    }
}
