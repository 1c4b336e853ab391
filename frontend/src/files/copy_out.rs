//! Copies a session's files to the host.
//!
//! The names, types and symlinks come from the sandbox, and a command can change a destination that
//! is in a grant. So each file is created anew, by one path component in an open directory, and no
//! symlink is followed.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::destination_rules::DestinationRules;
use super::tree_copy::{COPIED_MODE_BITS, TreeCopy, convert_host_error};
use super::{FileType, Metadata};
use crate::Result;
use crate::wait::{Wait, block_on};

/// The host's file `name` in `directory`. `path` is for messages.
#[derive(Clone, Copy)]
struct Destination<'a> {
    directory: BorrowedFd<'a>,
    name: &'a OsStr,
    path: &'a Path,
    rules: &'a DestinationRules,
}

impl Destination<'_> {
    /// Calls `create` with a temporary name, and renames the result over this entry. So a failed
    /// copy leaves the old file, and a hard link or a symlink here is replaced, not written through.
    fn replace(self, create: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        use std::hash::{BuildHasher, RandomState};
        let temporary_name =
            format!(".ravelin-copy-{:016x}", RandomState::new().hash_one(self.name));
        let rename = |()| {
            fs::renameat(self.directory, &temporary_name, self.directory, self.name)
                .map_err(convert_host_error(self.path))
        };
        create(&temporary_name).and_then(rename).inspect_err(|_| {
            let _ = fs::unlinkat(self.directory, &temporary_name, AtFlags::empty());
        })
    }
}

fn copy_attributes(file: &File, metadata: &Metadata) -> std::io::Result<()> {
    file.set_modified(metadata.modified)?;
    file.set_permissions(Permissions::from_mode(metadata.mode & COPIED_MODE_BITS))
}

impl TreeCopy {
    pub(super) fn copy_out(&mut self, source: &Path, destination: &Path) -> Result<()> {
        let metadata = block_on(self.call.read_metadata(source, false, Wait::Block))?;
        let (parent, name) = match destination.parent().zip(destination.file_name()) {
            Some((parent, name)) => (Path::new(".").join(parent), name),
            None => (destination.to_owned(), OsStr::new(".")),
        };
        let directory = std::fs::create_dir_all(parent.components().as_path())
            .and_then(|()| File::open(&parent))
            .map_err(convert_host_error(&parent))?;
        let rules = &DestinationRules::new(destination, &parent, name.as_ref())
            .map_err(convert_host_error(&parent))?;
        let destination =
            Destination { directory: directory.as_fd(), name, path: destination, rules };
        self.download_entry(source, &metadata, destination)
    }

    fn download_entry(
        &mut self,
        source: &Path,
        metadata: &Metadata,
        destination: Destination,
    ) -> Result<()> {
        match (metadata.file_type, &metadata.symlink_target) {
            (FileType::Directory, _) => self.download_directory(source, metadata, destination),
            (FileType::File, _) => self.download_file(source, destination),
            (FileType::Symlink, Some(target)) => destination.replace(|name| {
                fs::symlinkat(target, destination.directory, name)
                    .map_err(convert_host_error(destination.path))
            }),
            _ => {
                self.skip_special_file(source);
                Ok(())
            }
        }
    }

    fn download_directory(
        &mut self,
        source: &Path,
        metadata: &Metadata,
        destination: Destination,
    ) -> Result<()> {
        let entries = block_on(self.call.list_directory(source, Wait::Block));
        let Some(entries) = self.skip_if_inaccessible(entries)? else { return Ok(()) };
        let Destination { directory: parent, name, path, rules } = destination;
        let is_created = match fs::mkdirat(parent, name, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            result => result.map(|()| true).map_err(convert_host_error(path))?,
        };
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = fs::openat(parent, name, flags, Mode::empty());
        let directory = File::from(directory.map_err(convert_host_error(path))?);
        if self.destination_id.is_none() {
            let root = directory.metadata()?;
            self.destination_id = Some((root.dev(), root.ino()));
        }
        self.enter_directory(source, (metadata.device, metadata.inode), |copy| {
            entries.iter().try_for_each(|entry| {
                let result = rules.check_entry(path, is_created, &entries, entry);
                if copy.skip_if_inaccessible(result.map_err(Into::into))?.is_none() {
                    return Ok(());
                }
                let name = entry.name.as_os_str();
                let path = &path.join(name);
                let destination = Destination { directory: directory.as_fd(), name, path, rules };
                copy.download_entry(&source.join(name), &entry.metadata, destination)
            })
        })?;
        if is_created {
            copy_attributes(&directory, metadata).map_err(convert_host_error(path))?;
        }
        Ok(())
    }

    fn download_file(&mut self, source: &Path, destination: Destination) -> Result<()> {
        let result = block_on(self.call.open_file(source, 0, Wait::Block));
        let Some(metadata) = self.skip_if_inaccessible(result)? else { return Ok(()) };
        let path = destination.path;
        destination.replace(|name| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = fs::openat(destination.directory, name, flags, Mode::RUSR | Mode::WUSR);
            let mut file = File::from(file.map_err(convert_host_error(path))?);
            while let count @ 1.. = block_on(self.call.read_chunk(&mut self.buffer, Wait::Block))? {
                file.write_all(&self.buffer[..count]).map_err(convert_host_error(path))?;
            }
            copy_attributes(&file, &metadata).map_err(convert_host_error(path))
        })
    }
}
