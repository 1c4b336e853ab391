//! The error of a file call.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use ravelin_proto::files::FileFailure;

use crate::{Denial, Error};

/// Why a [file call](crate::Files) failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileError {
    /// The category to branch on.
    pub kind: FileErrorKind,
    /// The file, as the call named it. In a copy it may be the host's.
    pub path: PathBuf,
    /// The error number, or the nearest one if no system call failed.
    pub errno: i32,
    /// The rules that denied the call, as far as they were observed.
    pub denials: Vec<Denial>,
}

/// The category of a [`FileError`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum FileErrorKind {
    /// The file does not exist, or no grant covers it.
    NotFound,
    /// A rule or the file's mode denied the call, or what it wrote was quarantined.
    Denied,
    /// The call needs a regular file.
    IsADirectory,
    /// The call needs a directory, or a parent in the path is not one.
    NotADirectory,
    /// The file to create exists.
    AlreadyExists,
    /// The directory to remove or replace has entries.
    DirectoryNotEmpty,
    /// The file is a FIFO, a device or a socket.
    NotARegularFile,
    /// The file exceeds [`max_read`](crate::Files::max_read), or the file system's limit.
    TooLarge,
    /// The file system or the quota is full.
    NoSpace,
    /// The path has a NUL, is too long, or leads through too many symlinks or a magic link.
    InvalidPath,
    /// The call exceeded its [timeout](crate::Files::timeout).
    TimedOut,
    /// See [`FileError::errno`].
    Other,
}

impl FileErrorKind {
    /// Returns a name that does not change between releases, such as `not-found`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NotFound => "not-found",
            Self::Denied => "denied",
            Self::IsADirectory => "is-a-directory",
            Self::NotADirectory => "not-a-directory",
            Self::AlreadyExists => "already-exists",
            Self::DirectoryNotEmpty => "directory-not-empty",
            Self::NotARegularFile => "not-a-regular-file",
            Self::TooLarge => "too-large",
            Self::NoSpace => "no-space",
            Self::InvalidPath => "invalid-path",
            Self::TimedOut => "timed-out",
            Self::Other => "other",
        }
    }

    fn from_errno(errno: i32) -> Self {
        match errno {
            libc::ENOENT => Self::NotFound,
            libc::EACCES | libc::EPERM | libc::EROFS => Self::Denied,
            libc::EISDIR => Self::IsADirectory,
            libc::ENOTDIR => Self::NotADirectory,
            libc::EEXIST => Self::AlreadyExists,
            libc::ENOTEMPTY => Self::DirectoryNotEmpty,
            libc::EFBIG => Self::TooLarge,
            libc::ENOSPC | libc::EDQUOT => Self::NoSpace,
            libc::ENAMETOOLONG | libc::ELOOP => Self::InvalidPath,
            libc::ETIMEDOUT => Self::TimedOut,
            _ => Self::Other,
        }
    }
}

impl FileError {
    pub(super) fn from_errno(path: &Path, errno: i32) -> Self {
        let kind = FileErrorKind::from_errno(errno);
        Self { kind, path: path.into(), errno, denials: Vec::new() }
    }

    /// For a `kind` that has no error number of its own.
    pub(super) fn from_kind(path: &Path, kind: FileErrorKind) -> Self {
        Self { kind, ..Self::from_errno(path, libc::EINVAL) }
    }

    pub(super) fn from_failure(path: &Path, failure: FileFailure) -> Self {
        match failure {
            FileFailure::Os(error) => Self::from_errno(path, error.0),
            FileFailure::NotARegularFile => Self::from_kind(path, FileErrorKind::NotARegularFile),
        }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?}: ", self.path)?;
        match (self.kind, self.errno) {
            (FileErrorKind::NotARegularFile, _) => formatter.write_str("not a regular file")?,
            (FileErrorKind::InvalidPath, libc::EINVAL) => formatter.write_str("invalid path")?,
            (FileErrorKind::TimedOut, _) => formatter.write_str("the timeout expired")?,
            (_, errno) => io::Error::from_raw_os_error(errno).fmt(formatter)?,
        }
        self.denials.iter().take(3).try_for_each(|Denial { operation, path, rule, remedy }| {
            write!(formatter, "; denied: {operation} {path} ({rule}): {remedy}")
        })
    }
}

impl std::error::Error for FileError {}

/// Whether `error` is a [`FileError`] of `kind`.
pub fn has_kind(error: &Error, kind: FileErrorKind) -> bool {
    matches!(error, Error::File(error) if error.kind == kind)
}

/// Converts `error` for the standard library's traits. It stays available as the inner error.
pub fn to_io_error(error: Error) -> io::Error {
    match error {
        Error::File(error) => {
            io::Error::new(io::Error::from_raw_os_error(error.errno).kind(), error)
        }
        Error::Io(error) => error,
        other => io::Error::other(other),
    }
}
