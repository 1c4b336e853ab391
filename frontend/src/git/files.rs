//! Reads files that an earlier command may have created, or replaced with any file type.

use std::ffi::OsString;
use std::fs::{File, FileType, Metadata};
use std::io::{self, Read, Take};
use std::path::{Path, PathBuf};

use ravelin_policy::git::config::{MAX_CONFIG_BYTES, parse_config};
use ravelin_policy::git::formats::parse_pointer;
use ravelin_proto::error::{ErrorPath, InvalidRequest};
use ravelin_sys::symlink::{self, HiddenPathError};
use rustix::fs::{Mode, OFlags};

use super::{GitError, Result};

impl From<HiddenPathError> for GitError {
    fn from(error: HiddenPathError) -> Self {
        Self::Request(InvalidRequest::HiddenPath(ErrorPath::new(error.0)))
    }
}

fn look_up<T>(path: &Path, lookup: impl FnOnce() -> io::Result<T>) -> Result<Option<T>> {
    Ok(symlink::look_up(path, lookup)?)
}

/// Returns the metadata of `path` itself, if it exists.
pub fn get_metadata(path: &Path) -> Result<Option<Metadata>> {
    look_up(path, || path.symlink_metadata())
}

/// Resolves `path` from `directory`, and appends the symlinks that it traverses to `symlinks`.
pub fn resolve_path(directory: &Path, path: &Path, symlinks: &mut Vec<PathBuf>) -> Result<PathBuf> {
    Ok(symlink::resolve(directory, path, symlinks)?)
}

/// Returns the entries of `directory`, each with its type.
pub fn list_directory(directory: &Path) -> Result<Vec<(OsString, FileType)>> {
    let entries = look_up(directory, || directory.read_dir())?.into_iter().flatten().flatten();
    Ok(entries.filter_map(|entry| Some((entry.file_name(), entry.file_type().ok()?))).collect())
}

pub fn is_regular_file(path: &Path) -> Result<bool> {
    Ok(get_metadata(path)?.is_some_and(|metadata| metadata.is_file()))
}

/// Opens a regular file of at most `max_bytes`. `path` must contain no symlink.
pub fn open_file(path: &Path, max_bytes: usize) -> Result<Option<Take<File>>> {
    let Some(length) = get_metadata(path)?.filter(Metadata::is_file).map(|metadata| metadata.len())
    else {
        return Ok(None);
    };
    if length > max_bytes as u64 {
        return Err(GitError::FileTooLarge { path: path.into(), max_bytes });
    }
    let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = look_up(path, || Ok(rustix::fs::open(path, flags, Mode::empty())?))?;
    Ok(file.map(|file| File::from(file).take(length)))
}

/// Reads the file that [`open_file`] opens.
pub fn read_file(path: &Path, max_bytes: usize) -> Result<Option<Vec<u8>>> {
    Ok(open_file(path, max_bytes)?.and_then(|mut file| {
        let mut contents = Vec::with_capacity(file.limit() as usize);
        file.read_to_end(&mut contents).ok().map(|_| contents)
    }))
}

/// Returns the path that `file` contains after `prefix`, as `.git`, `gitdir` and `commondir` do.
pub fn read_pointer(file: &Path, prefix: &str) -> Result<Option<PathBuf>> {
    let contents = read_file(file, MAX_CONFIG_BYTES)?.unwrap_or_default();
    Ok(parse_pointer(&contents, prefix).map(PathBuf::from))
}

/// Whether `directory` is a git directory, according to `config`, which no command can remove.
pub fn is_git_directory(directory: &Path) -> Result<bool> {
    let contents = match read_file(&directory.join("config"), MAX_CONFIG_BYTES) {
        // It belongs to another program.
        Err(GitError::FileTooLarge { .. }) => None,
        contents => contents?,
    };
    let entries = parse_config(&contents.unwrap_or_default()).entries;
    Ok(entries.iter().any(|entry| entry.has_key("core", "repositoryformatversion")))
}
