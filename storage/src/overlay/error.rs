//! Why an operation on an overlay failed.

use std::io;
use std::path::{Path, PathBuf};

use ravelin_proto::overlay::{MAX_TREES, MountError};

use super::store::FORMAT_VERSION;
use ravelin_proto::name::MAX_NAME_BYTES;

pub type Result<T> = std::result::Result<T, OverlayError>;

#[derive(Debug, thiserror::Error)]
pub enum OverlayError {
    #[error(
        "the name {0:?} is not 1 to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores \
         that start with a letter or a digit"
    )]
    InvalidName(String),
    #[error("there is no overlay named {0:?}")]
    NotFound(String),
    #[error("an overlay named {0:?} already exists")]
    Exists(String),
    #[error("{}", MountError::InUse(.0.clone()))]
    InUse(String),
    #[error("the overlay {name:?} has no snapshot {tag:?}")]
    SnapshotNotFound { name: String, tag: String },
    #[error(
        "the overlay has changes to {0:?}, but that directory has been moved, removed or replaced: \
         move it back, or discard the overlay"
    )]
    TreeMoved(PathBuf),
    #[error(
        "the overlay covers {existing:?}, so it cannot also cover {requested:?}: grant the first \
         of these, or use another overlay"
    )]
    TreeOverlap { existing: PathBuf, requested: PathBuf },
    #[error(
        "an overlay cannot cover {tree:?}, because that contains the overlays' own directory \
         {store:?}: set XDG_STATE_HOME to a directory outside it"
    )]
    StoreInsideTree { tree: PathBuf, store: PathBuf },
    #[error("an overlay can cover at most {MAX_TREES} directories")]
    TooManyTrees,
    #[error("the overlay {0:?} has changes to the root file system of another image")]
    ImageChanged(String),
    #[error(
        "the overlay {0:?} has an image's root file system, which cannot be restored under a \
         running session: stop the session first"
    )]
    ImageInUse(String),
    #[error(
        "{path:?} has format version {version:?}, and this release reads version {FORMAT_VERSION}"
    )]
    UnsupportedVersion { path: PathBuf, version: String },
    #[error("the record {0:?} is damaged")]
    Corrupt(PathBuf),
    #[error(
        "the session that uses the overlay cannot restore {path:?}: {error}. Some files have been \
         restored: stop the session, and restore the snapshot again"
    )]
    SessionRestore { path: PathBuf, error: io::Error },
    #[error("cannot access {path:?}: {error}")]
    Io { path: PathBuf, error: io::Error },
}

/// Adds the affected path to an OS error.
pub(super) trait PathContext<T> {
    fn context_path(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for std::result::Result<T, E> {
    fn context_path(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| OverlayError::Io { path: path.as_ref().into(), error: error.into() })
    }
}
