//! The host's directories that an overlay covers.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_proto::overlay::ROOT_KEY;
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;

use super::error::{OverlayError, PathContext, Result};
use super::records::{list_entries, read_record, remove_tree, write_record};

const TREES_DIRECTORY: &str = "trees";

#[derive(Clone, Debug)]
pub struct Tree {
    /// The name of the subdirectory of each layer that has this tree's changes.
    pub key: String,
    /// Absolute, with no symlink.
    pub path: PathBuf,
    /// The result of [`identify_directory`].
    identity: String,
}

fn open_directory(path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Returns `INODE:BIRTH`. A device number can change at a reboot, and an inode number is reused.
fn identify_directory(directory: impl AsFd) -> rustix::io::Result<String> {
    let status =
        fs::statx(directory, c"", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::BTIME)?;
    let birth = status.stx_btime;
    Ok(format!("{}:{}.{:09}", status.stx_ino, birth.tv_sec, birth.tv_nsec))
}

impl Tree {
    /// Records `path` as the tree `key` of the overlay in `directory`.
    pub(super) fn create(directory: &Path, key: String, path: &Path) -> Result<Self> {
        let identity = open_directory(path).and_then(identify_directory).context_path(path)?;
        let mut record = OsString::from(format!("{identity}:"));
        record.push(path);
        write_record(&get_record_path(directory, &key), record)?;
        Ok(Self { key, path: path.into(), identity })
    }

    fn parse(key: &str, record: &OsStr) -> Option<Self> {
        let bytes = record.as_bytes();
        let (identity, path) = bytes.split_at(bytes.iter().position(|byte| *byte == b'/')?);
        let identity = str::from_utf8(identity).ok()?.strip_suffix(':')?.into();
        Some(Self { key: key.into(), path: OsStr::from_bytes(path).into(), identity })
    }

    /// Opens the host's directory. Fails if it is not the one that the overlay first covered.
    pub fn open_host(&self) -> Result<OwnedFd> {
        let moved = || OverlayError::TreeMoved(self.path.clone());
        let directory = match open_directory(&self.path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Err(moved()),
            result => result.context_path(&self.path)?,
        };
        let identity = identify_directory(&directory).context_path(&self.path)?;
        if identity == self.identity { Ok(directory) } else { Err(moved()) }
    }
}

pub(super) fn get_record_path(directory: &Path, key: &str) -> PathBuf {
    directory.join(TREES_DIRECTORY).join(key)
}

/// Reads the trees of the overlay in `directory`, apart from an image's root.
pub(super) fn read_trees(directory: &Path) -> Result<Vec<Tree>> {
    let keys = list_entries(&directory.join(TREES_DIRECTORY))?;
    let read_tree = |key: &String| {
        let path = get_record_path(directory, key);
        let tree = read_record(&path)?.and_then(|record| Tree::parse(key, &record));
        tree.ok_or(OverlayError::Corrupt(path))
    };
    keys.iter().filter(|key| *key != ROOT_KEY).map(read_tree).collect()
}

/// Gives the overlay in `directory` the trees of the one in `origin`, or none.
pub(super) fn replace_trees(directory: &Path, origin: Option<&Path>) -> Result<()> {
    // An interrupted fork may have left some.
    remove_tree(&directory.join(TREES_DIRECTORY)).context_path(directory)?;
    let Some(origin) = origin else { return Ok(()) };
    for key in list_entries(&origin.join(TREES_DIRECTORY))? {
        if let Some(record) = read_record(&get_record_path(origin, &key))? {
            write_record(&get_record_path(directory, &key), record)?;
        }
    }
    Ok(())
}
