//! The files in which diff and apply keep their state. They are postcard, which is positional: a
//! change to a stored type needs a new version of the store's format.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::baseline::BASELINE_FILE;
use super::rules::RULES_PREFIX;
use super::{ChangeError, Context, Result};
use crate::overlay::Overlay;

/// Returns the directory of the records of `overlay`, which may not exist.
pub fn get_record_directory(overlay: &Overlay) -> PathBuf {
    overlay.directory().join("apply")
}

pub fn create_directory(path: &Path) -> Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => result.context_path(path),
    }
}

pub fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => postcard::from_bytes(&bytes.context_path(path)?)
            .map(Some)
            .map_err(|_| ChangeError::CorruptRecord(path.into())),
    }
}

/// Reads a record without which more paths count as conflicts, and none fewer.
pub fn read_record_or_default<T: Default + DeserializeOwned>(path: &Path) -> T {
    read_record(path).ok().flatten().unwrap_or_default()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// The record survives the end of this process.
    Process,
    /// It also survives a power failure.
    Disk,
}

/// Atomically replaces the record at `path`, unless it has the same value.
pub fn write_record(path: &Path, value: &impl Serialize, durability: Durability) -> Result<()> {
    let bytes = postcard::to_stdvec(value).map_err(|_| ChangeError::CorruptRecord(path.into()))?;
    if durability == Durability::Process && fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    let temporary = path.with_file_name("new-record");
    let replace_file = || {
        let mut file = File::create(&temporary)?;
        file.write_all(&bytes)?;
        if durability == Durability::Process {
            return fs::rename(&temporary, path);
        }
        file.sync_data()?;
        fs::rename(&temporary, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    };
    replace_file().context_path(path)
}

pub fn remove_record(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.context_path(path),
    }
}

/// Gives the overlay at `fork_directory` the baseline and the rules of `overlay`.
pub fn copy_records(overlay: &Overlay, fork_directory: &Path) -> Result<()> {
    let source = get_record_directory(overlay);
    let destination = fork_directory.join(source.file_name().unwrap_or_default());
    let entries = match source.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.context_path(&source)?,
    };
    create_directory(&destination)?;
    for entry in entries {
        let name = entry.context_path(&source)?.file_name();
        // A record is only ever replaced, so a hard link is a copy.
        if name == BASELINE_FILE || name.as_bytes().starts_with(RULES_PREFIX.as_bytes()) {
            fs::hard_link(source.join(&name), destination.join(&name))
                .context_path(&destination)?;
        }
    }
    Ok(())
}

/// Returns the key of `path` in a stored map.
pub fn get_path_key(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}
