//! Looks paths up for the file server.
//!
//! For its thread, `/proc/self` is the supervisor. A command could plant a symlink to the
//! supervisor's memory, or to its descriptor of a directory behind the git filter. So no lookup may
//! follow one of those magic links, and no file in a procfs is served.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ravelin_sys::file::read_symlink;
use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

/// The kernel's limit on the symlinks that one lookup follows.
const MAX_SYMLINKS: usize = 40;

#[derive(Clone, Copy)]
pub enum PathLookup {
    /// The kernel resolves paths, with `RESOLVE_NO_MAGICLINKS`.
    Kernel,
    /// The broker resolves the path of every change and of every open without `O_PATH`, and denies
    /// its own directory in `/proc`. Its filter forbids `openat2`.
    Broker,
}

impl PathLookup {
    /// Opens `path`, without waiting for a FIFO's other end or for a lease.
    pub fn open(self, path: &Path, mut flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        if !flags.contains(OFlags::PATH) {
            flags |= OFlags::NONBLOCK | OFlags::NOCTTY;
        }
        flags |= OFlags::CLOEXEC;
        let file = match self {
            Self::Kernel => fs::openat2(CWD, path, flags, mode, ResolveFlags::NO_MAGICLINKS)?,
            Self::Broker if flags.contains(OFlags::PATH) => {
                return open_by_components(path, !flags.contains(OFlags::NOFOLLOW));
            }
            Self::Broker => fs::openat(CWD, path, flags, mode)?,
        };
        reject_procfs(file)
    }

    /// Calls `change` with the directory and the path by which to create, rename or remove `path`.
    pub fn with_entry<T>(
        self,
        path: &Path,
        change: impl FnOnce(BorrowedFd, &Path) -> Result<T>,
    ) -> Result<T> {
        let bytes = path.as_os_str().as_bytes();
        let name_end = bytes.iter().rposition(|byte| *byte != b'/').unwrap_or(0);
        let last_slash = bytes[..name_end].iter().rposition(|byte| *byte == b'/');
        let (Self::Kernel, Some(index)) = (self, last_slash) else { return change(CWD, path) };
        let [parent, name] = [&bytes[..=index], &bytes[index + 1..]].map(OsStr::from_bytes);
        let directory = self.open(parent.as_ref(), OFlags::PATH, Mode::empty())?;
        change(directory.as_fd(), name.as_ref())
    }
}

fn reject_procfs(file: OwnedFd) -> Result<OwnedFd> {
    let is_procfs = fs::fstatfs(&file)?.f_type == fs::PROC_SUPER_MAGIC;
    if is_procfs { Err(Errno::ACCESS) } else { Ok(file) }
}

/// Pushes the components of `path` on `stack`, with the first on top.
fn push_components(stack: &mut Vec<OsString>, path: &Path) {
    let bytes = path.as_os_str().as_bytes();
    // Only a directory has a `.` entry.
    stack.extend((bytes.ends_with(b"/") || bytes.ends_with(b"/.")).then(|| OsString::from(".")));
    stack.extend(path.iter().rev().map(OsString::from));
}

/// Opens `path` with `O_PATH`, one component at a time, so that the lookup enters no procfs. A symlink
/// in the last component is followed only with `follows_symlink`.
fn open_by_components(path: &Path, follows_symlink: bool) -> Result<OwnedFd> {
    let mut remaining = Vec::new();
    push_components(&mut remaining, path);
    let mut current: Option<OwnedFd> = None;
    let mut symlink_count = 0;
    while let Some(name) = remaining.pop() {
        let directory = current.as_ref().map_or(CWD, AsFd::as_fd);
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = reject_procfs(fs::openat(directory, &name, flags, Mode::empty())?)?;
        let is_symlink = FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_symlink();
        if !is_symlink || remaining.is_empty() && !follows_symlink {
            current = Some(file);
        } else if symlink_count == MAX_SYMLINKS {
            return Err(Errno::LOOP);
        } else {
            symlink_count += 1;
            push_components(&mut remaining, &read_symlink(&file, c"")?);
        }
    }
    current.ok_or(Errno::NOENT)
}
