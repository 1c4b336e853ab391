//! File operations in directories that a command can write. None follows a symlink or blocks on a
//! FIFO.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_sys::file::{open_path_no_symlinks, take_read_lease};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::{Errno, Result};

/// Marks the file that has a command's changes to another file, until they have been checked.
const STAGED_SUFFIX: &str = ".ravelin-staged";
/// Marks a checked copy that is about to be renamed. No command may change one.
const TEMPORARY_SUFFIX: &str = ".ravelin-new";

/// The leading dot keeps it from scripts that run every file in a directory.
fn format_hidden_name(name: &OsStr, suffix: &str) -> OsString {
    [OsStr::new("."), name, OsStr::new(suffix)].into_iter().collect()
}

pub fn format_staged_name(name: &OsStr) -> OsString {
    format_hidden_name(name, STAGED_SUFFIX)
}

/// Returns the name of the file whose changes `name` has, if it is a staged file's.
pub fn parse_staged_name(name: &OsStr) -> Option<&OsStr> {
    let name = name.as_bytes().strip_prefix(b".")?.strip_suffix(STAGED_SUFFIX.as_bytes())?;
    Some(OsStr::from_bytes(name))
}

/// Returns a random name that no command may change.
pub fn generate_temporary_name() -> Result<OsString> {
    let mut random_bytes = [0; 4];
    rustix::rand::getrandom(&mut random_bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(format!(".{:08x}{TEMPORARY_SUFFIX}", u32::from_ne_bytes(random_bytes)).into())
}

pub fn is_temporary_path(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    let suffix = &bytes[bytes.len().saturating_sub(TEMPORARY_SUFFIX.len())..];
    suffix.eq_ignore_ascii_case(TEMPORARY_SUFFIX.as_bytes())
}

pub fn to_errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// One name in an open directory.
#[derive(Clone, Copy)]
pub struct DirectoryEntry<'a> {
    pub directory: BorrowedFd<'a>,
    pub name: &'a OsStr,
    /// The path that the rules know it by.
    pub path: &'a Path,
}

impl<'a> DirectoryEntry<'a> {
    pub fn with_name<'b>(self, name: &'b OsStr) -> DirectoryEntry<'b>
    where
        'a: 'b,
    {
        DirectoryEntry { name, ..self }
    }

    pub fn stat(self) -> Result<Stat> {
        fs::statat(self.directory, self.name, AtFlags::SYMLINK_NOFOLLOW)
    }

    pub fn get_file_type(self) -> Result<FileType> {
        Ok(FileType::from_raw_mode(self.stat()?.st_mode))
    }

    /// Opens it, if it is a regular file or is to be created.
    pub fn open_file(self, flags: OFlags, mode: Mode) -> Result<(OwnedFd, Stat)> {
        let safety = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = fs::openat(self.directory, self.name, flags | safety, mode)?;
        let stat = fs::fstat(&file)?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => Ok((file, stat)),
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::NXIO),
        }
    }

    /// Returns the contents of a regular file of at most `max_bytes`, and its status.
    pub fn read_file(self, max_bytes: usize) -> Result<(Vec<u8>, Stat)> {
        let (file, stat) = self.open_file(OFlags::RDONLY, Mode::empty())?;
        if stat.st_size as u64 > max_bytes as u64 {
            return Err(Errno::FBIG);
        }
        let mut contents = Vec::with_capacity(stat.st_size as usize);
        File::from(file).take(stat.st_size as u64).read_to_end(&mut contents).map_err(to_errno)?;
        Ok((contents, stat))
    }

    /// Creates a regular file, which must not exist.
    pub fn create_file(self, contents: &[u8], mode: u32) -> Result<()> {
        let mode = Mode::from_raw_mode(mode & 0o777);
        let (file, _) = self.open_file(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, mode)?;
        let result = fs::fchmod(&file, mode)
            .and_then(|()| File::from(file).write_all(contents).map_err(to_errno));
        result.inspect_err(|_| _ = self.remove_file())
    }

    /// Atomically replaces it with a new file, of which no command has a descriptor.
    pub fn replace_file(self, contents: &[u8], mode: u32) -> Result<()> {
        let name = generate_temporary_name()?;
        let temporary = self.with_name(&name);
        temporary.create_file(contents, mode)?;
        temporary.rename_to(self).inspect_err(|_| _ = temporary.remove_file())
    }

    /// Sets its modification time to that in `stat`.
    pub fn copy_modification_time(self, stat: &Stat) -> Result<()> {
        let time = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ };
        let times = Timestamps { last_access: time, last_modification: time };
        fs::utimensat(self.directory, self.name, &times, AtFlags::SYMLINK_NOFOLLOW)
    }

    /// Whether it is a regular file with one link, which no process has open for writing.
    pub fn has_no_writer(self) -> bool {
        self.open_file(OFlags::RDONLY, Mode::empty())
            .is_ok_and(|(file, stat)| stat.st_nlink == 1 && take_read_lease(file.as_fd()).is_ok())
    }

    pub fn rename_to(self, destination: DirectoryEntry) -> Result<()> {
        let DirectoryEntry { directory, name, .. } = destination;
        crate::overlay::rename_entry(
            self.directory,
            self.name,
            directory,
            name,
            fs::RenameFlags::empty(),
        )
    }

    pub fn remove_file(self) -> Result<()> {
        fs::unlinkat(self.directory, self.name, AtFlags::empty())
    }
}

/// Returns the entries of `directory`, each with its inode number and type.
pub fn list_directory(directory: BorrowedFd) -> Result<Vec<(OsString, u64, FileType)>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut entries = Vec::new();
    for entry in fs::Dir::new(fs::openat(directory, c".", flags, Mode::empty())?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            entries.push((name.into(), entry.ino(), entry.file_type()));
        }
    }
    Ok(entries)
}

/// The files under the git filter's mounts, and all others as they are.
#[derive(Default)]
pub struct BackingTree {
    /// Each filtered directory, opened before it was covered.
    pub roots: BTreeMap<PathBuf, OwnedFd>,
}

impl BackingTree {
    /// Opens `path` with `O_PATH`.
    pub fn open_path(&self, path: &Path) -> Result<OwnedFd> {
        let root = path.ancestors().find_map(|ancestor| self.roots.get_key_value(ancestor));
        match root.and_then(|(root, fd)| Some((path.strip_prefix(root).ok()?, fd))) {
            Some((relative, fd)) => open_path_no_symlinks(fd, Path::new(".").join(relative)),
            None => open_path_no_symlinks(CWD, path),
        }
    }

    /// Calls `operate` with the directory entry of `path`.
    pub fn with_entry<T>(
        &self,
        path: &Path,
        operate: impl FnOnce(DirectoryEntry) -> Result<T>,
    ) -> Result<T> {
        if let Some(root) = self.roots.get(path) {
            return operate(DirectoryEntry { directory: root.as_fd(), name: ".".as_ref(), path });
        }
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        match self.roots.get(parent) {
            Some(root) => operate(DirectoryEntry { directory: root.as_fd(), name, path }),
            None => {
                operate(DirectoryEntry { directory: self.open_path(parent)?.as_fd(), name, path })
            }
        }
    }
}
