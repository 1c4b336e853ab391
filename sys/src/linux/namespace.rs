//! Creates and enters namespaces. Nothing here allocates.

use std::os::fd::{AsRawFd, BorrowedFd};

pub use nix::sched::CloneFlags;
use rustix::io::Result;

use super::seccomp::invoke_with_cookie;
use super::{check_return, convert_errno};

/// Moves this single-threaded process into `namespace`.
pub fn enter(namespace: BorrowedFd) -> Result<()> {
    let arguments = [namespace.as_raw_fd() as usize, 0, 0, 0, 0];
    // SAFETY: the call takes no pointer.
    check_return(unsafe { invoke_with_cookie(libc::SYS_setns, arguments) }).map(drop)
}

/// Like [`unshare`], with the seccomp cookie.
pub fn unshare_with_cookie(flags: CloneFlags) -> Result<()> {
    let arguments = [(flags - CloneFlags::CLONE_FILES).bits() as u32 as usize, 0, 0, 0, 0];
    // SAFETY: the call takes no pointer.
    check_return(unsafe { invoke_with_cookie(libc::SYS_unshare, arguments) }).map(drop)
}

/// Moves this thread into new namespaces. The descriptor table stays shared with other threads.
pub fn unshare(flags: CloneFlags) -> Result<()> {
    nix::sched::unshare(flags - CloneFlags::CLONE_FILES).map_err(convert_errno)
}
