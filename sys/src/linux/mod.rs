//! The wrappers that exist only on Linux.

pub mod file;
pub mod landlock;
pub mod mount;
pub mod namespace;
pub mod notify;
pub mod process;
pub mod procfs;
pub mod ptrace;
pub mod rlimit;
pub mod seccomp;
pub mod signals;
pub mod socket;
pub mod thread;
pub mod tree;

use std::os::fd::{FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};

fn convert_errno(errno: nix::Error) -> Errno {
    Errno::from_raw_os_error(errno as i32)
}

/// Converts the C library's return value of -1 to the current `errno`.
fn check_return(value: impl Into<i64>) -> Result<i64> {
    match value.into() {
        -1 => Err(Errno::from_raw_os_error(nix::Error::last_raw())),
        value => Ok(value),
    }
}

/// Takes ownership of the descriptor that a system call returned.
///
/// # Safety
/// `value` is the return value of a call that creates a descriptor.
unsafe fn check_new_fd(value: impl Into<i64>) -> Result<OwnedFd> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    check_return(value).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
