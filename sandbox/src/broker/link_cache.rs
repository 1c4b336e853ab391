//! Reads the path of a thread's working directory, or of a directory that it has open.
//!
//! Only the magic links in `/proc` report these paths, and looking a link up costs more than reading
//! it, so recently used links stay open. Each read still reports the thread's current state, and an
//! open link keeps neither the directory nor the thread id in use.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;

use ravelin_sys::file::read_symlink;
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Result;
use rustix::process::{Resource, getrlimit};

use super::mutex::lock;

/// The magic link for a thread's descriptor `fd`, which may be `AT_FDCWD`.
#[derive(Clone, Copy, PartialEq)]
pub struct MagicLink {
    pub thread_id: i32,
    pub fd: i32,
}

impl MagicLink {
    /// Returns the link's path, relative to `/proc`.
    pub fn format_path(self) -> String {
        match self.fd {
            libc::AT_FDCWD => format!("{}/cwd", self.thread_id),
            fd => format!("{}/fd/{fd}", self.thread_id),
        }
    }
}

/// A direct-mapped cache of open magic links.
pub struct LinkCache(Vec<Mutex<Option<(MagicLink, OwnedFd)>>>);

impl Default for LinkCache {
    /// Uses at most 32 descriptors, and at most 1/32 of `RLIMIT_NOFILE`.
    fn default() -> Self {
        let fd_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self((0..(fd_limit / 32).clamp(1, 32)).map(|_| Mutex::default()).collect())
    }
}

impl LinkCache {
    pub fn read_link(&self, proc_directory: BorrowedFd, link: MagicLink) -> Result<PathBuf> {
        let hash = link.thread_id.wrapping_mul(5).wrapping_add(link.fd) as usize;
        let mut slot = lock(&self.0[hash % self.0.len()]);
        let cached = slot.as_ref().filter(|(cached_link, _)| *cached_link == link);
        // The read fails once the thread has exited, even if another thread has reused its id.
        if let Some(path) = cached.and_then(|(_, link_fd)| read_symlink(link_fd, c"").ok()) {
            return Ok(path);
        }
        *slot = None;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let link_fd = openat(proc_directory, link.format_path(), flags, Mode::empty())?;
        read_symlink(&slot.insert((link, link_fd)).1, c"")
    }
}
