//! Reads, copies and removes trees of this user's files, whatever their modes. Follows no symlink.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, SeekFrom, Stat};
use rustix::io::{Errno, Result};

/// The permissions to list a directory and to open its entries.
pub const READ_ACCESS: Mode = Mode::RUSR.union(Mode::XUSR);

/// Returns the path in `/proc` of `fd`, even if this thread has a descriptor table of its own.
pub fn format_thread_fd_path(fd: BorrowedFd) -> String {
    format!("/proc/thread-self/fd/{}", fd.as_raw_fd())
}

fn open_beneath(parent: BorrowedFd, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    let resolve_flags = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
    fs::openat2(parent, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve_flags)
}

/// Adds `access` to the mode of `file` if this user owns it. Returns the mode that it replaced.
fn add_owner_access(file: BorrowedFd, status: &Stat, access: Mode) -> Result<Option<Mode>> {
    let mode = Mode::from_raw_mode(status.st_mode);
    if mode.contains(access) || status.st_uid != rustix::process::geteuid().as_raw() {
        return Ok(None);
    }
    fs::chmod(format_thread_fd_path(file), mode | access).map(|()| Some(mode))
}

/// An open directory. If its mode had to be changed, dropping it restores that mode.
pub struct Directory {
    fd: OwnedFd,
    /// Its status before any change of mode.
    pub status: Stat,
    original_mode: Option<Mode>,
}

impl Directory {
    /// Opens the directory `path` under `parent`, on the same mount, and gives its owner `access`.
    pub fn open(parent: impl AsFd, path: impl AsRef<Path>, access: Mode) -> Result<Self> {
        let open = |flags| open_beneath(parent.as_fd(), path.as_ref(), flags | OFlags::DIRECTORY);
        let (fd, is_readable) = match open(OFlags::RDONLY) {
            Err(Errno::ACCESS) => (open(OFlags::PATH)?, false),
            result => (result?, true),
        };
        let status = fs::fstat(&fd)?;
        let original_mode = add_owner_access(fd.as_fd(), &status, access)?;
        let mut directory = Self { fd, status, original_mode };
        if !is_readable {
            directory.fd = open_beneath(directory.as_fd(), Path::new("."), OFlags::RDONLY)?;
        }
        Ok(directory)
    }

    /// Keeps it from restoring its mode when it is dropped.
    pub fn keep_mode(&mut self) {
        self.original_mode = None;
    }

    /// Lists its entries, without `.` and `..`.
    pub fn list_names(&self) -> Result<Vec<OsString>> {
        fs::seek(&self.fd, SeekFrom::Start(0))?;
        let mut buffer = Vec::with_capacity(16 << 10);
        let mut entries = RawDir::new(&self.fd, buffer.spare_capacity_mut());
        let mut names = Vec::new();
        while let Some(entry) = entries.next() {
            let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
            if name != "." && name != ".." {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Returns the status of the entry `name`, or `None` if there is none.
    pub fn find_entry(&self, name: &OsStr) -> Result<Option<Stat>> {
        match fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Opens the regular file `name` for reading, with `access` in its mode for the duration.
    pub fn open_file(&self, name: &OsStr, access: Mode) -> Result<File> {
        let handle = open_beneath(self.as_fd(), name.as_ref(), OFlags::PATH)?;
        let status = fs::fstat(&handle)?;
        if !FileType::from_raw_mode(status.st_mode).is_file() {
            return Err(Errno::INVAL);
        }
        let path = format_thread_fd_path(handle.as_fd());
        let original_mode = add_owner_access(handle.as_fd(), &status, access)?;
        let file = fs::open(&path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        original_mode.map(|mode| fs::chmod(&path, mode)).transpose()?;
        file.map(File::from)
    }

    /// Returns the bytes that its tree uses, with each file at its length in whole blocks, so that
    /// holes count. Fails with `ELOOP` below `max_depth` levels.
    pub fn measure_tree(&self, max_depth: usize) -> Result<u64> {
        self.measure_entries(max_depth, &mut HashSet::new())
    }

    fn measure_entries(&self, max_depth: usize, linked_inodes: &mut HashSet<u64>) -> Result<u64> {
        let mut total: u64 = 0;
        for name in self.list_names()? {
            let Some(status) = self.find_entry(&name)? else { continue };
            if FileType::from_raw_mode(status.st_mode).is_dir() {
                let depth = max_depth.checked_sub(1).ok_or(Errno::LOOP)?;
                total = total.saturating_add(match Self::open(self, &name, READ_ACCESS) {
                    // It has been replaced since.
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => 0,
                    directory => directory?.measure_entries(depth, linked_inodes)?,
                });
            } else if status.st_nlink > 1 && !linked_inodes.insert(status.st_ino) {
                continue;
            }
            total = total.saturating_add(get_file_usage(&status));
        }
        Ok(total)
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        if let Some(mode) = self.original_mode {
            let _ = fs::chmod(format_thread_fd_path(self.fd.as_fd()), mode);
        }
    }
}

/// The unit of [`Directory::measure_tree`], and what it counts for an empty file.
pub const BLOCK_BYTES: u64 = 4096;

/// Returns what [`Directory::measure_tree`] counts for the file of `status`.
pub fn get_file_usage(status: &Stat) -> u64 {
    let length = (status.st_size as u64).max(1).next_multiple_of(BLOCK_BYTES);
    // A file's blocks may include one or two for its extended attributes and its extent tree.
    length.max((status.st_blocks as u64 * 512).saturating_sub(2 * BLOCK_BYTES))
}

/// Removes the entry `name` of `parent` with all that it contains. It need not exist.
pub fn remove_tree(parent: impl AsFd, name: &OsStr) -> Result<()> {
    /// Deeper directories are moved to the top, which bounds the open descriptors.
    const MAX_DEPTH: usize = 32;
    fn remove_entry(top: &Directory, parent: &Directory, name: &OsStr, depth: usize) -> Result<()> {
        match fs::unlinkat(parent, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            result => return result,
        }
        let mut directory = Directory::open(parent, name, Mode::RWXU)?;
        directory.keep_mode();
        if depth == MAX_DEPTH {
            return fs::renameat(parent, name, top, format!(".{}", directory.status.st_ino));
        }
        for entry in directory.list_names()? {
            ignore_missing(remove_entry(top, &directory, &entry, depth + 1))?;
        }
        fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
    }
    let remove = || {
        match fs::unlinkat(&parent, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            result => return result,
        }
        let top = Directory::open(&parent, name, Mode::RWXU)?;
        while let names @ [_, ..] = &top.list_names()?[..] {
            names.iter().try_for_each(|name| ignore_missing(remove_entry(&top, &top, name, 0)))?;
        }
        fs::unlinkat(&parent, name, AtFlags::REMOVEDIR)
    };
    ignore_missing(remove())
}

fn ignore_missing(result: Result<()>) -> Result<()> {
    result.or_else(|errno| if errno == Errno::NOENT { Ok(()) } else { Err(errno) })
}

/// Copies `source` into the empty file `destination`, and keeps its holes.
pub fn copy_contents(mut source: &File, mut destination: &File) -> io::Result<()> {
    let length = source.metadata()?.len();
    let mut offset = 0;
    while offset < length {
        let start = match fs::seek(source, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            result => result?,
        };
        offset = fs::seek(source, SeekFrom::Hole(start))?.max(start + 1);
        source.seek(io::SeekFrom::Start(start))?;
        destination.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut source.take(offset - start), &mut destination)?;
    }
    destination.set_len(length)
}

/// Copies the extended attributes of `source` whose names pass `is_copied`. Skips those that this
/// user cannot read or set.
pub fn copy_xattrs(source: impl AsFd, destination: impl AsFd, is_copied: impl Fn(&[u8]) -> bool) {
    const MAX_BYTES: usize = 64 << 10;
    let mut names = Vec::with_capacity(MAX_BYTES);
    let _ = fs::flistxattr(&source, rustix::buffer::spare_capacity(&mut names));
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && is_copied(name)) {
        let mut value = Vec::with_capacity(MAX_BYTES);
        if fs::fgetxattr(&source, name, rustix::buffer::spare_capacity(&mut value)).is_ok() {
            let _ = fs::fsetxattr(&destination, name, &value, fs::XattrFlags::empty());
        }
    }
}

/// Returns the access and modification times of `status`.
pub fn get_timestamps(status: &Stat) -> fs::Timestamps {
    fs::Timestamps {
        last_access: fs::Timespec { tv_sec: status.st_atime, tv_nsec: status.st_atime_nsec as _ },
        last_modification: fs::Timespec {
            tv_sec: status.st_mtime,
            tv_nsec: status.st_mtime_nsec as _,
        },
    }
}

/// Gives the open file `destination` the mode and the times of `status`.
pub fn copy_mode_and_times(status: &Stat, destination: impl AsFd) -> Result<()> {
    fs::fchmod(&destination, Mode::from_raw_mode(status.st_mode))?;
    fs::futimens(&destination, &get_timestamps(status))
}
