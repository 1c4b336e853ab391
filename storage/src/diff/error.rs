//! The errors of diff, apply and undo.

use std::io;
use std::path::{Path, PathBuf};

use crate::overlay::OverlayError;

pub type Result<T> = std::result::Result<T, ChangeError>;

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error(transparent)]
    Overlay(#[from] OverlayError),
    #[error("cannot access {path:?}: {error}")]
    Io { path: PathBuf, error: io::Error },
    #[error("cannot write the patch: {0}")]
    Output(io::Error),
    #[error("the host has changed {0:?}")]
    Conflict(Vec<PathBuf>),
    #[error("the overlay has no change at {0:?}")]
    NoChange(PathBuf),
    #[error("the overlay has no apply to undo")]
    NothingToUndo,
    #[error("the overlay's record {0:?} is missing or corrupt")]
    CorruptRecord(PathBuf),
    #[error(
        "cannot finish or roll back the apply or undo: {error}. The next command tries again, and \
         the replaced files are kept in {directory:?}"
    )]
    Recovery { directory: PathBuf, error: Box<Self> },
    #[error(
        "an interrupted apply or undo was rolled back, apart from files that were edited after it. \
         Their earlier versions are at {0:?}"
    )]
    KeptVersions(Vec<PathBuf>),
}

impl ChangeError {
    pub(crate) fn has_kind(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Io { error, .. } if error.kind() == kind)
    }
}

/// Adds the path to the error of a system call.
pub(crate) trait Context<T> {
    fn context_path(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context_path(self, path: &Path) -> Result<T> {
        self.map_err(|error| ChangeError::Io { path: path.into(), error: error.into() })
    }
}
