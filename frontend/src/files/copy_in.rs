//! Copies the host's files into a session.
//!
//! A command can change a source that is in a grant. So the tree is walked by descriptor and no
//! symlink in it is followed, or the command could have any file of the caller's copied in.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ravelin_proto::files::{FileRequest, WireTime};
use ravelin_proto::request::WirePath;
use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags};

use super::error::has_kind;
use super::tree_copy::{COPIED_MODE_BITS, TreeCopy, convert_host_error};
use super::{FileErrorKind, WriteOptions};
use crate::Result;
use crate::wait::{Wait, block_on};

/// The host's file `name` in `directory`. `path` is for messages.
#[derive(Clone, Copy)]
struct Source<'a> {
    directory: BorrowedFd<'a>,
    name: &'a OsStr,
    path: &'a Path,
}

impl TreeCopy {
    pub(super) fn copy_in(&mut self, source: &Path, destination: &Path) -> Result<()> {
        self.call.changed_path = Some(destination.into());
        source.symlink_metadata().map_err(convert_host_error(source))?;
        if let Some(parent) = destination.parent() {
            block_on(self.call.create_directories(parent, Wait::Block))?;
        }
        self.upload_entry(
            Source { directory: CWD, name: source.as_os_str(), path: source },
            destination,
        )
    }

    fn upload_entry(&mut self, source: Source, destination: &Path) -> Result<()> {
        let Source { directory, name, path } = source;
        let stat = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW);
        let Some(stat) = self.skip_if_inaccessible(stat.map_err(convert_host_error(path)))? else {
            return Ok(());
        };
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => return self.upload_symlink(source, destination),
            FileType::Directory | FileType::RegularFile => {}
            _ => {
                self.skip_special_file(path);
                return Ok(());
            }
        }
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = fs::openat(directory, name, flags, Mode::empty());
        let Some(file) = self.skip_if_inaccessible(file.map_err(convert_host_error(path)))? else {
            return Ok(());
        };
        let file = File::from(file);
        let metadata = file.metadata().map_err(convert_host_error(path))?;
        if metadata.is_dir() {
            self.upload_directory(&file, &metadata, path, destination)
        } else {
            self.upload_file(&file, &metadata, path, destination)
        }
    }

    fn remove_destination(&mut self, destination: &Path) -> Result<()> {
        block_on(self.call.change_file(destination, FileRequest::RemoveFile, Wait::Block))
    }

    fn upload_symlink(&mut self, source: Source, destination: &Path) -> Result<()> {
        let target = fs::readlinkat(source.directory, source.name, Vec::new())
            .map_err(convert_host_error(source.path))?;
        let create_symlink = |copy: &mut Self| {
            let target = WirePath(OsStr::from_bytes(target.as_bytes()).into());
            let build = |path| FileRequest::CreateSymlink { path, target };
            block_on(copy.call.change_file(destination, build, Wait::Block))
        };
        let result = match create_symlink(self) {
            Err(error) if has_kind(&error, FileErrorKind::AlreadyExists) => {
                self.remove_destination(destination).and_then(|()| create_symlink(self))
            }
            result => result,
        };
        self.skip_if_inaccessible(result).map(drop)
    }

    fn upload_directory(
        &mut self,
        directory: &File,
        metadata: &std::fs::Metadata,
        source_path: &Path,
        destination: &Path,
    ) -> Result<()> {
        let result = block_on(self.call.create_directories(destination, Wait::Block));
        let Some(is_created) = self.skip_if_inaccessible(result)? else { return Ok(()) };
        if self.destination_id.is_none() {
            let root = block_on(self.call.read_metadata(destination, true, Wait::Block))?;
            self.destination_id = Some((root.device, root.inode));
        }
        self.enter_directory(source_path, (metadata.dev(), metadata.ino()), |copy| {
            let entries =
                Dir::read_from(directory).and_then(Iterator::collect::<rustix::io::Result<Vec<_>>>);
            for entry in entries.map_err(convert_host_error(source_path))? {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if name != "." && name != ".." {
                    let path = &source_path.join(name);
                    let source = Source { directory: directory.as_fd(), name, path };
                    copy.upload_entry(source, &destination.join(name))?;
                }
            }
            Ok(())
        })?;
        if !is_created {
            return Ok(());
        }
        let mode = metadata.mode() & COPIED_MODE_BITS;
        let modified = WireTime(metadata.modified()?);
        let build = |path| FileRequest::SetDirectoryAttributes { path, mode, modified };
        let result = block_on(self.call.change_file(destination, build, Wait::Block));
        self.skip_if_inaccessible(result).map(drop)
    }

    /// Opens a new file at `destination`. Returns false if that is the source itself.
    fn create_destination(
        &mut self,
        source: &std::fs::Metadata,
        destination: &Path,
    ) -> Result<bool> {
        let create_file = |copy: &mut Self, create_new| {
            let mode = Some(source.mode() & COPIED_MODE_BITS);
            let options = WriteOptions { create_new, mode, ..WriteOptions::default() };
            block_on(copy.call.create_file(destination, options, Wait::Block)).map(|_| true)
        };
        match create_file(self, true) {
            Err(error) if has_kind(&error, FileErrorKind::AlreadyExists) => {}
            result => return result,
        }
        let existing = block_on(self.call.read_metadata(destination, false, Wait::Block))?;
        if (existing.device, existing.inode) == (source.dev(), source.ino()) {
            return Ok(false);
        }
        // Unlike truncation, this works on a read-only file, and leaves its other names unchanged.
        // It fails on a file that is a grant of its own.
        let is_removed = self.remove_destination(destination).is_ok();
        create_file(self, is_removed)
    }

    fn upload_file(
        &mut self,
        file: &File,
        metadata: &std::fs::Metadata,
        source_path: &Path,
        destination: &Path,
    ) -> Result<()> {
        let result = self.create_destination(metadata, destination);
        if self.skip_if_inaccessible(result)? != Some(true) {
            return Ok(());
        }
        let mut contents = file.take(metadata.len());
        while let count @ 1.. =
            contents.read(&mut self.buffer).map_err(convert_host_error(source_path))?
        {
            block_on(self.call.write_chunks(&self.buffer[..count], Wait::Block))?;
        }
        block_on(self.call.close_file(Some(metadata.modified()?), Wait::Block))
    }
}
