//! Threads that do not share the process's descriptor table.

use std::os::fd::RawFd;
use std::sync::mpsc;

use rustix::io::{Errno, Result};

use super::check_return;
use super::process::{close_inherited_fd, close_other_fds, spawn_thread};

/// Runs `work` on a thread with a descriptor table of its own, in which only the standard streams,
/// `moved_fd` and `shared_fds` are open. `moved_fd` is closed in the process's table.
///
/// # Safety
/// `work` owns `moved_fd`. It uses no other descriptor but `shared_fds` and those that it opens, and
/// passes none of the latter to another thread.
pub unsafe fn spawn_with_private_fds(
    moved_fd: RawFd,
    shared_fds: Vec<RawFd>,
    work: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let mut kept_fds: Vec<_> =
        shared_fds.into_iter().chain([moved_fd]).map(|fd| fd as u32).collect();
    kept_fds.sort_unstable();
    let (sender, receiver) = mpsc::sync_channel(1);
    spawn_thread(move || {
        // SAFETY: the first call closes nothing. After it, no other thread has this table.
        let result = unsafe {
            let flags = libc::CLOSE_RANGE_UNSHARE;
            check_return(libc::syscall(libc::SYS_close_range, u32::MAX, u32::MAX, flags))
                .and_then(|_| close_other_fds(&kept_fds))
        };
        let _ = sender.send(result);
        if result.is_ok() {
            work()
        }
    })?;
    receiver.recv().unwrap_or(Err(Errno::IO))?;
    // SAFETY: its owner uses it only in the other table.
    unsafe { close_inherited_fd(moved_fd) };
    Ok(())
}
