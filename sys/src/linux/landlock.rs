//! The Landlock calls that must not allocate, so that they can run between `fork` and `execve`.

use std::os::fd::{AsRawFd, BorrowedFd};

use libc::syscall;
use rustix::io::Result;

use super::check_return;

/// Returns the kernel's Landlock ABI version, if Landlock is enabled.
pub fn get_abi() -> Option<u8> {
    const CREATE_RULESET_VERSION: usize = 1;
    // SAFETY: with this flag the call reads no memory.
    let abi = unsafe {
        syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, CREATE_RULESET_VERSION)
    };
    u8::try_from(abi).ok()
}

/// Enforces `ruleset` on this thread.
pub fn restrict_self(ruleset: BorrowedFd) -> Result<()> {
    // SAFETY: the call takes no pointer.
    check_return(unsafe { syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0_usize) })
        .map(drop)
}
