//! A hook script that a command is writing where there is no git filter. It has a temporary name
//! until it is closed, and gets its own only if a commit has its contents.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Result, fcntl_dupfd_cloexec};

use super::files::{DirectoryEntry, format_staged_name, generate_temporary_name};
use super::guard::MAX_CHECKED_BYTES;

pub struct PendingScript {
    path: PathBuf,
    directory: OwnedFd,
    temporary_name: OsString,
}

impl PendingScript {
    /// Creates the temporary file for `entry`, and returns the command's descriptor of it.
    pub(super) fn create(
        entry: DirectoryEntry,
        flags: OFlags,
        mode: Mode,
    ) -> Result<(Self, OwnedFd)> {
        let script = Self {
            path: entry.path.into(),
            directory: fcntl_dupfd_cloexec(entry.directory, 0)?,
            temporary_name: generate_temporary_name()?,
        };
        let (file, _) = script.get_entry().open_file(flags, mode)?;
        Ok((script, file))
    }

    fn get_entry(&self) -> DirectoryEntry<'_> {
        DirectoryEntry {
            directory: self.directory.as_fd(),
            name: &self.temporary_name,
            path: &self.path,
        }
    }

    /// Whether its contents can no longer change.
    pub fn is_closed(&self) -> bool {
        self.get_entry().has_no_writer()
    }

    /// Gives it its own name if `is_committed` accepts its contents. Otherwise stages it, for the
    /// check at the end of the command.
    pub fn finish(self, is_committed: impl Fn(&Path, &[u8]) -> bool) {
        let entry = self.get_entry();
        let name = self.path.file_name().unwrap_or_default();
        let is_accepted = self.is_closed()
            && entry
                .read_file(MAX_CHECKED_BYTES)
                .is_ok_and(|(contents, _)| is_committed(&self.path, &contents));
        let new_name = if is_accepted { name.into() } else { format_staged_name(name) };
        // If this fails, it keeps a name under which nothing runs it.
        let _ = entry.rename_to(entry.with_name(&new_name));
    }
}
