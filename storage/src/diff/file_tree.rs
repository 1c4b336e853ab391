//! Access to a directory tree by relative paths. No call follows a symlink or crosses a mount point.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_sys::file::{format_proc_fd_path, read_symlink};
use ravelin_sys::tree::remove_tree;
use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::Errno;

use super::status::{EntryType, Status};
use super::{Context, Result};
use crate::overlay::Tree;

/// What an entry has besides its status.
pub enum Contents {
    File(File),
    Symlink(PathBuf),
    None,
}

pub struct FileTree {
    root: OwnedFd,
    path: PathBuf,
}

impl FileTree {
    pub fn open_host(tree: &Tree) -> Result<Self> {
        Ok(Self { root: tree.open_host()?, path: tree.path.clone() })
    }

    /// Opens a directory of the store.
    pub fn open_directory(path: &Path) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self {
            root: fs::open(path, flags, Mode::empty()).context_path(path)?,
            path: path.into(),
        })
    }

    pub fn get_absolute_path(&self, path: &Path) -> PathBuf {
        self.path.iter().chain(path).collect()
    }

    /// Adds the absolute form of `path` to the error in `result`.
    pub fn add_context<T>(
        &self,
        path: &Path,
        result: std::result::Result<T, impl Into<io::Error>>,
    ) -> Result<T> {
        result.or_else(|error| Err(error).context_path(&self.get_absolute_path(path)))
    }

    pub fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let mode =
            if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
        fs::openat2(&self.root, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode, resolve)
    }

    /// Calls `operate` with the parent directory and the name of `path`.
    pub fn with_parent<T>(
        &self,
        path: &Path,
        operate: impl FnOnce(BorrowedFd, &OsStr) -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        operate(self.open(parent, OFlags::PATH | OFlags::DIRECTORY)?.as_fd(), name)
    }

    /// Returns `None` if `path` does not exist, or if an ancestor is not a directory.
    pub fn get_status(&self, path: &Path) -> Result<Option<Status>> {
        match self.open(path, OFlags::PATH).and_then(fs::fstat) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            result => Ok(Some(self.add_context(path, result)?.into())),
        }
    }

    pub fn list_directory(&self, path: &Path) -> Result<Vec<(OsString, Status)>> {
        let list_entries = || {
            let directory = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
            let mut entries = Vec::new();
            for entry in fs::Dir::new(rustix::io::fcntl_dupfd_cloexec(&directory, 0)?)? {
                let entry = entry?;
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if name == "." || name == ".." {
                    continue;
                }
                match fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => {}
                    stat => entries.push((name.into(), stat?.into())),
                }
            }
            Ok::<_, Errno>(entries)
        };
        self.add_context(path, list_entries())
    }

    /// Lists `path`, which has `status`, and its descendants. Parents come first. With
    /// `skips_unreadable`, a directory whose mode denies access counts as empty.
    pub fn list_subtree(
        &self,
        path: &Path,
        status: Status,
        skips_unreadable: bool,
    ) -> Result<Vec<(PathBuf, Status)>> {
        let mut entries = vec![(path.to_owned(), status)];
        let mut index = 0;
        while let Some((directory, status)) = entries.get(index) {
            index += 1;
            if !status.is_directory() {
                continue;
            }
            let directory = directory.clone();
            match self.list_directory(&directory) {
                Err(error) if skips_unreadable && error.has_kind(ErrorKind::PermissionDenied) => {}
                children => entries.extend(
                    children?.into_iter().map(|(name, status)| (directory.join(name), status)),
                ),
            }
        }
        Ok(entries)
    }

    pub fn open_contents(&self, path: &Path, status: &Status) -> Result<Contents> {
        let contents = match status.entry_type {
            EntryType::File => self
                .open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)
                .map(|file| Contents::File(file.into())),
            EntryType::Symlink => self
                .with_parent(path, |parent, name| read_symlink(parent, name))
                .map(Contents::Symlink),
            _ => Ok(Contents::None),
        };
        self.add_context(path, contents)
    }

    /// Gives the entry `path` the permission bits `mode`, unless it has them.
    pub fn set_mode(&self, path: &Path, mode: u32) -> Result<()> {
        let result = self.open(path, OFlags::PATH).and_then(|file| {
            if Status::from(fs::fstat(&file)?).mode == mode {
                return Ok(());
            }
            fs::chmod(format_proc_fd_path(file.as_fd()), Mode::from_raw_mode(mode))
        });
        self.add_context(path, result)
    }

    /// Renames `source` to `destination` in `target`, which must not exist.
    pub fn rename(&self, source: &Path, target: &Self, destination: &Path) -> Result<()> {
        let result = self.with_parent(source, |old_parent, old_name| {
            target.with_parent(destination, |new_parent, new_name| {
                let flags = RenameFlags::NOREPLACE;
                match fs::renameat_with(old_parent, old_name, new_parent, new_name, flags) {
                    // The file system does not have the flag.
                    Err(Errno::INVAL) => {
                        match fs::statat(new_parent, new_name, AtFlags::SYMLINK_NOFOLLOW) {
                            Ok(_) => Err(Errno::EXIST),
                            Err(_) => fs::renameat(old_parent, old_name, new_parent, new_name),
                        }
                    }
                    result => result,
                }
            })
        });
        self.add_context(source, result)
    }

    /// Removes `path` and its descendants, if it exists.
    pub fn remove(&self, path: &Path) -> Result<()> {
        match self.with_parent(path, |parent, name| remove_tree(parent, name)) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(()),
            result => self.add_context(path, result),
        }
    }

    pub fn sync_directory(&self, path: &Path) -> Result<()> {
        let result = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY).and_then(fs::fsync);
        // Some file systems cannot synchronize a directory.
        self.add_context(path, if result == Err(Errno::INVAL) { Ok(()) } else { result })
    }

    pub fn sync_filesystem(&self) -> Result<()> {
        fs::syncfs(&self.root).context_path(&self.path)
    }
}
