//! Marks a process whose new program has not been verified yet.
//!
//! The mark is a lock on one byte of `/proc`, so that the brokers of other commands see it too. A
//! command can add such a lock, but cannot remove one.

use std::os::fd::{AsFd, OwnedFd};

use ravelin_sys::file::{LockOwner, find_byte_lock, lock_byte_shared};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Result;

/// Dropping it removes the mark.
pub struct ExecLock {
    _proc_directory: OwnedFd,
}

fn open_proc() -> Result<OwnedFd> {
    fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

impl ExecLock {
    /// Marks `process_id`. A supervisor's id stands for a command that has no id yet.
    pub fn acquire(process_id: i32) -> Result<Self> {
        let directory = open_proc()?;
        lock_byte_shared(directory.as_fd(), process_id.into(), LockOwner::OpenFile)?;
        Ok(Self { _proc_directory: directory })
    }

    pub fn is_acquired(process_id: i32) -> Result<bool> {
        Ok(find_byte_lock(open_proc()?.as_fd(), process_id.into())?.is_some())
    }
}
