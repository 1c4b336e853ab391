//! The host queries that a decision may depend on.

use std::path::{Component, Path, PathBuf};

use ravelin_proto::error::RequestError;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FileType {
    Directory,
    Socket,
    Other,
}

/// Read-only queries on the host's file system, made with the caller's credentials.
pub trait HostFilesystem {
    /// Resolves the absolute `path`, which need not exist. Appends each symlink that it traverses
    /// to `symlinks`.
    fn resolve_path(
        &self,
        path: &Path,
        symlinks: &mut Vec<PathBuf>,
    ) -> Result<PathBuf, RequestError>;

    /// Returns the path of each entry of `directory`.
    fn list_directory(&self, directory: &Path) -> Result<Vec<PathBuf>, RequestError>;

    /// Returns the type of the file that `path` resolves to, or `None` if there is none.
    fn get_file_type(&self, path: &Path) -> Option<FileType>;

    /// Whether `path` is a regular file that starts with `prefix`.
    fn has_prefix(&self, path: &Path, prefix: &[u8]) -> bool;

    /// Resolves `path`, or returns it unchanged if that fails.
    fn resolve_or_keep(&self, path: &Path) -> PathBuf {
        self.resolve_path(path, &mut Vec::new()).unwrap_or_else(|_| path.into())
    }
}

/// Whether `path` is absolute and has no `..` component.
pub fn is_normalized_absolute(path: &Path) -> bool {
    path.is_absolute() && !path.components().any(|component| component == Component::ParentDir)
}
