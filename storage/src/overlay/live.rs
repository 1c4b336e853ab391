//! Restores a snapshot in a running session. Its layers cannot change under their mount, so the
//! session writes each difference through that mount, where its processes see an ordinary change.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use ravelin_proto::frame;
use ravelin_proto::overlay::{
    CONTROL_SOCKET, MAX_RESTORE_BYTES, RestoreAction, RestoreOperation, RestoreResult,
};
use ravelin_proto::request::WirePath;
use ravelin_sys::file::format_proc_fd_path;
use rustix::fs::{FileType, Stat};

use super::copy::is_copy_of;
use super::error::{OverlayError, Result};
use super::merged::{Entry, MergedDirectory};

const PERMISSION_BITS: u32 = 0o7777;

/// A connection to the session that has an overlay mounted.
pub(super) struct SessionWriter {
    socket: UnixStream,
    /// The key of the tree that is being restored.
    key: String,
    /// The entry that is being restored, relative to that tree.
    path: PathBuf,
}

fn get_inode(status: &Stat) -> (u64, u64) {
    (status.st_dev, status.st_ino)
}

fn has_same_contents(mut left: File, mut right: File) -> io::Result<bool> {
    const CHUNK_BYTES: u64 = 64 << 10;
    let (mut left_chunk, mut right_chunk) = (Vec::new(), Vec::new());
    loop {
        for (file, chunk) in [(&mut left, &mut left_chunk), (&mut right, &mut right_chunk)] {
            chunk.clear();
            file.take(CHUNK_BYTES).read_to_end(chunk)?;
        }
        if left_chunk != right_chunk || left_chunk.is_empty() {
            return Ok(left_chunk == right_chunk);
        }
    }
}

/// Whether two entries that are not directories are equal.
fn is_same_file(current: &Entry, target: &Entry) -> io::Result<bool> {
    let select = |status: &Stat| (status.st_size, status.st_mtime, status.st_mtime_nsec);
    if get_inode(&current.status) == get_inode(&target.status) {
        return Ok(true);
    }
    Ok(current.status.st_mode == target.status.st_mode
        && match target.get_file_type() {
            FileType::RegularFile => {
                select(&current.status) == select(&target.status)
                    && (is_copy_of(target, &current.status)
                        || has_same_contents(current.open_file()?, target.open_file()?)?)
            }
            FileType::Symlink => current.read_link()? == target.read_link()?,
            _ => true,
        })
}

impl SessionWriter {
    /// Returns `None` if no session has the overlay in `directory`.
    pub fn connect(directory: &Path) -> Option<Self> {
        // The directory's own path may be too long for a socket address.
        let directory = File::open(directory).ok()?;
        let address = Path::new(&format_proc_fd_path(directory.as_fd())).join(CONTROL_SOCKET);
        let socket = UnixStream::connect(address).ok()?;
        Some(Self { socket, key: String::new(), path: PathBuf::new() })
    }

    /// Makes the tree `key`, which is at `root` and shows `current`, equal to `target`.
    pub fn restore_tree(
        &mut self,
        key: &str,
        root: &Path,
        current: &MergedDirectory,
        target: &MergedDirectory,
    ) -> Result<()> {
        self.key = key.into();
        self.restore_directory(current, target)
            .map_err(|error| OverlayError::SessionRestore { path: root.join(&self.path), error })
    }

    fn send(&self, action: RestoreAction, fds: &[BorrowedFd]) -> io::Result<()> {
        let operation = RestoreOperation { key: self.key.clone(), path: self.path.clone(), action };
        frame::send(&self.socket, &operation, fds)?;
        let (result, _): (RestoreResult, _) =
            frame::receive(&self.socket, MAX_RESTORE_BYTES).map_err(io::Error::other)?;
        result.map_err(|errno| io::Error::from_raw_os_error(errno.0))
    }

    fn restore_directory(
        &mut self,
        current: &MergedDirectory,
        target: &MergedDirectory,
    ) -> io::Result<()> {
        // A layer that both stacks have, such as the host's tree, causes no difference by itself.
        let mut names = BTreeSet::new();
        for (stack, other) in [(current, target), (target, current)] {
            let other_inodes = other.sources.iter().map(|other| get_inode(&other.directory.status));
            let other_inodes: Vec<_> = other_inodes.collect();
            for source in &stack.sources {
                if !other_inodes.contains(&get_inode(&source.directory.status)) {
                    names.extend(source.directory.list_names()?);
                }
            }
        }
        for name in names {
            self.path.push(&name);
            let is_visible = |entry: &Entry| !entry.is_whiteout();
            self.restore_entry(
                current.find_entry(&name)?.filter(is_visible),
                target.find_entry(&name)?.filter(is_visible),
            )?;
            self.path.pop();
        }
        let get_mode = |status: Stat| status.st_mode & PERMISSION_BITS;
        match target.get_status()?.map(get_mode) {
            Some(mode) if Some(mode) != current.get_status()?.map(get_mode) => {
                self.send(RestoreAction::SetDirectoryMode(mode), &[])
            }
            _ => Ok(()),
        }
    }

    fn restore_entry(&mut self, current: Option<Entry>, target: Option<Entry>) -> io::Result<()> {
        let is_directory = |entry: &Entry| entry.get_file_type().is_dir();
        match (&current, &target) {
            (Some(current), Some(target)) if is_directory(current) && is_directory(target) => {
                let (current, target) = (current.open_directory()?, target.open_directory()?);
                return self.restore_directory(&current, &target);
            }
            (Some(current), Some(target)) if is_same_file(current, target)? => return Ok(()),
            (Some(current), _) if is_directory(current) => {
                self.restore_directory(&current.open_directory()?, &MergedDirectory::default())?;
                self.send(RestoreAction::RemoveDirectory, &[])?;
            }
            (Some(_), _) => self.send(RestoreAction::RemoveFile, &[])?,
            (None, _) => {}
        }
        let Some(target) = target else { return Ok(()) };
        match target.get_file_type() {
            FileType::Directory => {
                self.send(RestoreAction::CreateDirectory, &[])?;
                self.restore_directory(&MergedDirectory::default(), &target.open_directory()?)
            }
            FileType::RegularFile => {
                self.send(RestoreAction::CopyFile, &[target.open_file()?.as_fd()])
            }
            FileType::Symlink => {
                self.send(RestoreAction::CreateSymlink(WirePath(target.read_link()?)), &[])
            }
            FileType::Fifo => {
                self.send(RestoreAction::CreateFifo(target.status.st_mode & PERMISSION_BITS), &[])
            }
            // A new socket file would have no listener.
            _ => Ok(()),
        }
    }
}
