//! Copies a stack of layers into one new layer.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ravelin_sys::tree::{
    Directory, copy_contents, copy_mode_and_times, copy_xattrs, get_timestamps,
};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat, XattrFlags};

use super::merged::{Entry, MergedDirectory, OPAQUE_XATTR};

/// The attribute of a copy that identifies the version of its original. The kernel hides it.
const VERSION_XATTR: &str = "user.overlay.ravelin";
/// The kernel lists the whiteouts of a directory that has neither this nor a directory below it.
const ORIGIN_XATTR: &str = "user.overlay.origin";

fn format_version(status: &Stat) -> String {
    format!("{}:{}.{:09}", status.st_ino, status.st_ctime, status.st_ctime_nsec)
}

/// Whether the regular file `copy` was made from the file of `status`, as that is now.
pub(super) fn is_copy_of(copy: &Entry, status: &Stat) -> bool {
    let mut value = [0; 64];
    let read_version = |file| fs::fgetxattr(file, VERSION_XATTR, &mut value[..]).ok();
    let length = copy.open_file().ok().and_then(read_version);
    length.is_some_and(|length| value[..length] == *format_version(status).as_bytes())
}

/// Whether the attribute `name` belongs in a copy: the kernel's own describe only the original.
fn is_copied_xattr(name: &[u8]) -> bool {
    let suffix = name.strip_prefix(b"user.overlay.");
    suffix.is_none_or(|suffix| suffix.starts_with(b"overlay.")) || name == VERSION_XATTR.as_bytes()
}

fn has_same_mode_and_time(left: &Stat, right: &Stat) -> bool {
    let select = |status: &Stat| (status.st_mode, status.st_mtime, status.st_mtime_nsec);
    select(left) == select(right)
}

/// A directory of the new layer. It is created on first use.
struct Destination<'a> {
    layer: BorrowedFd<'a>,
    parent: Option<&'a Destination<'a>>,
    /// Relative to `layer`.
    path: PathBuf,
    directory: OnceCell<Directory>,
}

impl Destination<'_> {
    fn get_fd(&self) -> io::Result<BorrowedFd<'_>> {
        if let Some(directory) = self.directory.get() {
            return Ok(directory.as_fd());
        }
        let parent = self.parent.map_or(Ok(self.layer), Destination::get_fd)?;
        let name = self.path.file_name().unwrap_or_default();
        fs::mkdirat(parent, name, Mode::RWXU)?;
        let directory = Directory::open(parent, name, Mode::empty())?;
        Ok(self.directory.get_or_init(|| directory).as_fd())
    }

    fn create_whiteout(&self, name: &OsStr) -> io::Result<()> {
        fs::fsetxattr(self.get_fd()?, ORIGIN_XATTR, &[], XattrFlags::empty())?;
        Ok(fs::mknodat(self.get_fd()?, name, FileType::CharacterDevice, Mode::empty(), 0)?)
    }
}

#[derive(Default)]
pub(super) struct TreeCopier {
    /// When the copy of a mounted layer started. A file that changed since could change again
    /// within the same clock tick, so its copy gets no version.
    start_time: Option<SystemTime>,
    /// The copy of each file that has several links, by the original's inode number.
    linked_files: HashMap<u64, PathBuf>,
}

impl TreeCopier {
    pub fn for_mounted_layer(start_time: SystemTime) -> Self {
        Self { start_time: Some(start_time), ..Self::default() }
    }

    /// Creates the tree `key` in `layer`, so that on top of `baseline` it equals `source`.
    pub fn copy_tree(
        &mut self,
        source: &MergedDirectory,
        baseline: &MergedDirectory,
        layer: &File,
        key: &str,
    ) -> io::Result<()> {
        let destination = Destination {
            layer: layer.as_fd(),
            parent: None,
            path: key.into(),
            directory: OnceCell::new(),
        };
        self.copy_directory(source, baseline, &destination)
    }

    fn copy_directory(
        &mut self,
        source: &MergedDirectory,
        baseline: &MergedDirectory,
        destination: &Destination,
    ) -> io::Result<()> {
        let Some(top) = source.sources.first().map(|top| &top.directory) else { return Ok(()) };
        let mut names = source.list_names()?;
        names.append(&mut baseline.list_names()?);
        for name in &names {
            let previous = baseline.find_entry(name)?;
            match source.find_entry(name)? {
                Some(entry) if !entry.is_whiteout() => {
                    self.copy_entry(name, &entry, previous.as_ref(), source, destination)?
                }
                entry => {
                    let hides_lower_entry = entry.is_some() && !source.is_opaque();
                    if previous.map_or(hides_lower_entry, |previous| !previous.is_whiteout()) {
                        destination.create_whiteout(name)?;
                    }
                }
            }
        }
        let is_unchanged = destination.directory.get().is_none()
            && baseline.get_status()?.is_some_and(|old| has_same_mode_and_time(&old, &top.status));
        if !is_unchanged {
            copy_xattrs(top, destination.get_fd()?, is_copied_xattr);
            copy_mode_and_times(&top.status, destination.get_fd()?)?;
        }
        Ok(())
    }

    /// Copies `entry`, which is `name` in `parent`, unless it equals the baseline's `previous`.
    fn copy_entry(
        &mut self,
        name: &OsStr,
        entry: &Entry,
        previous: Option<&Entry>,
        parent: &MergedDirectory,
        destination: &Destination,
    ) -> io::Result<()> {
        let file_type = entry.get_file_type();
        let previous = previous.filter(|previous| previous.get_file_type() == file_type);
        match file_type {
            FileType::Directory => {
                let source = entry.open_directory()?;
                let mut baseline = previous.map(Entry::open_directory).transpose()?;
                let child = Destination {
                    layer: destination.layer,
                    parent: Some(destination),
                    path: destination.path.join(name),
                    directory: OnceCell::new(),
                };
                let is_baseline_opaque = baseline.as_ref().is_some_and(MergedDirectory::is_opaque);
                if source.is_opaque() && !parent.is_opaque() && !is_baseline_opaque {
                    fs::fsetxattr(child.get_fd()?, OPAQUE_XATTR, b"y", XattrFlags::empty())?;
                    baseline = None;
                }
                return self.copy_directory(&source, &baseline.unwrap_or_default(), &child);
            }
            FileType::RegularFile
                if previous.is_some_and(|copy| is_copy_of(copy, &entry.status)) =>
            {
                return Ok(());
            }
            FileType::RegularFile => return self.copy_file(name, entry, destination),
            FileType::Symlink => {
                let target = entry.read_link()?;
                if previous.map(Entry::read_link).transpose()?.as_ref() == Some(&target) {
                    return Ok(());
                }
                fs::symlinkat(target, destination.get_fd()?, name)?;
            }
            _ => {
                let mode = Mode::from_raw_mode(entry.status.st_mode);
                fs::mknodat(destination.get_fd()?, name, file_type, mode, entry.status.st_rdev)?;
                fs::chmodat(destination.get_fd()?, name, mode, AtFlags::empty())?;
            }
        }
        let times = get_timestamps(&entry.status);
        Ok(fs::utimensat(destination.get_fd()?, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn copy_file(&mut self, name: &OsStr, entry: &Entry, parent: &Destination) -> io::Result<()> {
        let status = &entry.status;
        let directory = parent.get_fd()?;
        if status.st_nlink > 1 {
            let link = |path| fs::linkat(parent.layer, path, directory, name, AtFlags::empty());
            if self.linked_files.get(&status.st_ino).is_some_and(|path| link(path).is_ok()) {
                return Ok(());
            }
            self.linked_files.insert(status.st_ino, parent.path.join(name));
        }
        let source = entry.open_file()?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let copy = File::from(fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?);
        copy_contents(&source, &copy)?;
        let change_time = Duration::new(status.st_ctime as u64, status.st_ctime_nsec as u32);
        if self.start_time.is_some_and(|start_time| UNIX_EPOCH + change_time < start_time) {
            let version = format_version(status);
            fs::fsetxattr(&copy, VERSION_XATTR, version.as_bytes(), XattrFlags::empty())?;
        }
        copy_xattrs(&source, &copy, is_copied_xattr);
        Ok(copy_mode_and_times(status, &copy)?)
    }
}
