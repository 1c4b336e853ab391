//! The entries that a copy to the host skips, because the host would run them by itself.
//!
//! A command chose every name below the destination. The caller chose the destination itself, which
//! is therefore exempt, as a path that a grant names is.

use std::io;
use std::path::{Path, PathBuf};

use ravelin_policy::autorun::is_searched_autorun_path;

use super::{DirectoryEntry, FileError, FileType};
use crate::Denial;
use crate::caller::CallerContext;
use crate::git::detection::{exists_on_host, has_repository_files, is_dot_git};

pub struct DestinationRules {
    /// The destination as the caller wrote it.
    destination: PathBuf,
    /// Its absolute path, with no symlink.
    root: PathBuf,
    home: Option<PathBuf>,
    /// Whether it is a git directory or is inside one.
    is_git_directory: bool,
    /// Whether it was in a repository's worktree before the copy.
    is_in_worktree: bool,
}

impl DestinationRules {
    /// `destination` is the entry `name` of the directory `parent`.
    pub fn new(destination: &Path, parent: &Path, name: &Path) -> io::Result<Self> {
        let root: PathBuf = parent.canonicalize()?.join(name).components().collect();
        Ok(Self {
            destination: destination.into(),
            home: CallerContext::capture().home.canonicalize().ok(),
            is_git_directory: root.extension().is_some_and(|extension| extension == "git")
                || root.ancestors().any(is_dot_git),
            is_in_worktree: root.ancestors().any(|ancestor| exists_on_host(&ancestor.join(".git"))),
            root,
        })
    }

    /// Fails if `entry`, one of `entries`, must not be created in `directory`. `is_created` is whether
    /// this copy created `directory`.
    pub fn check_entry(
        &self,
        directory: &Path,
        is_created: bool,
        entries: &[DirectoryEntry],
        entry: &DirectoryEntry,
    ) -> Result<(), FileError> {
        let relative_directory = directory.strip_prefix(&self.destination).unwrap_or(directory);
        let parent = self.root.join(relative_directory);
        let path = parent.join(&entry.name);
        let exists_after_copy = |path: &Path| {
            exists_on_host(path) || entries.iter().any(|entry| path.ends_with(&entry.name))
        };
        let creates_repository = is_dot_git(&path)
            || ["HEAD", "commondir", "objects", "refs"].iter().any(|name| entry.name == *name)
                && has_repository_files(&parent, exists_after_copy);
        let changes_repository = !is_created
            && entry.metadata.file_type == FileType::Directory
            && has_repository_files(&path, exists_on_host);
        // The host's git does not enter a new directory outside every repository by itself.
        let affects_git =
            changes_repository || creates_repository && (!is_created || self.is_in_worktree);
        let is_home = |directory: &Path| self.home.as_deref() == Some(directory);
        let rule = if affects_git && !self.is_git_directory {
            "the host's git would run the hooks and configuration of this repository"
        } else if is_searched_autorun_path(&self.root, &path, is_home) {
            "the host runs this file by itself"
        } else {
            return Ok(());
        };
        let denial = Denial {
            operation: "write".into(),
            path: path.to_string_lossy().into(),
            rule: rule.into(),
            remedy: "a copy that names it as the source would write it".into(),
        };
        let error = FileError::from_errno(&directory.join(&entry.name), libc::EACCES);
        Err(FileError { denials: vec![denial], ..error })
    }
}
