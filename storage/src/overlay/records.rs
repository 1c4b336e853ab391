//! The store's records, directories and lock files.
//!
//! A record is a symlink whose target is its value. File systems journal a symlink as metadata, so
//! a crash leaves the old value or the new one, and no write waits for the disk.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::Path;

use ravelin_proto::name::is_valid_name;
use rustix::fs::FlockOperation;

use super::error::{OverlayError, PathContext, Result};

/// Checks that `name` is usable as the name of an overlay or a snapshot.
pub fn validate_name(name: &str) -> Result<()> {
    if is_valid_name(name) { Ok(()) } else { Err(OverlayError::InvalidName(name.into())) }
}

/// Converts the error for a missing file to `None`.
pub(super) fn allow_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(super) fn read_record(path: &Path) -> Result<Option<OsString>> {
    Ok(allow_missing(fs::read_link(path)).context_path(path)?.map(Into::into))
}

/// Reads the record at `path`, and converts its text with `parse`.
pub(super) fn parse_record<T>(
    path: &Path,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some(value) = read_record(path)? else { return Ok(None) };
    value.to_str().and_then(parse).map(Some).ok_or_else(|| OverlayError::Corrupt(path.into()))
}

/// Atomically creates or replaces the record at `path`, and creates its directory if necessary.
pub(super) fn write_record(path: &Path, value: impl AsRef<OsStr>) -> Result<()> {
    let value = value.as_ref();
    match symlink(value, path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            path.parent().map(create_directory).transpose()?;
            symlink(value, path)
        }
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let temporary_path = path.with_file_name(format!(".{:x}", generate_number()?));
            symlink(value, &temporary_path).and_then(|()| fs::rename(&temporary_path, path))
        }
        result => result,
    }
    .context_path(path)
}

/// Lists the entries of `directory` that have a valid name, in order. It need not exist.
pub(super) fn list_entries(directory: &Path) -> Result<Vec<String>> {
    let entries = allow_missing(fs::read_dir(directory)).context_path(directory)?;
    let mut names = Vec::new();
    for entry in entries.into_iter().flatten() {
        let name = entry.context_path(directory)?.file_name().into_string();
        names.extend(name.ok().filter(|name| validate_name(name).is_ok()));
    }
    names.sort();
    Ok(names)
}

/// Creates `path` and its ancestors with mode 0700, unless they exist.
pub(super) fn create_directory(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).context_path(path)
}

pub(super) fn generate_number() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .context_path("/dev/urandom")?;
    Ok(u64::from_ne_bytes(bytes))
}

/// A lock on a file. It is released on drop, even if a forked child still has the descriptor.
pub(super) struct FileLock(pub File);

impl FileLock {
    /// Creates the file `path` if necessary, and locks it.
    pub fn acquire(path: &Path, operation: FlockOperation) -> io::Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(path)?;
        rustix::io::retry_on_intr(|| rustix::fs::flock(&file, operation))?;
        Ok(Self(file))
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        let _ = rustix::fs::flock(&self.0, FlockOperation::Unlock);
    }
}

/// Removes `path` with all that it contains, whatever their modes and depth. It need not exist.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    match allow_missing(File::open(parent))? {
        Some(parent) => Ok(ravelin_sys::tree::remove_tree(parent, name)?),
        None => Ok(()),
    }
}
