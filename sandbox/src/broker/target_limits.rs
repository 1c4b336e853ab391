//! Applies the target's resource limits to an operation that the broker executes for it.

use std::fs::read_dir;

use ravelin_sys::procfs::Status;
use ravelin_sys::rlimit::get_soft_limit;
use ravelin_sys::signals;
use rustix::io::{Errno, Result};
use rustix::process::Resource;

/// Fails with `EMFILE` if `thread_id`, whose status is `status`, cannot get another descriptor.
pub fn check_fd_limit(thread_id: i32, status: &Status) -> Result<()> {
    let limit = get_soft_limit(thread_id, Resource::Nofile)?;
    if status.get_number("FDSize", 10)? < limit {
        return Ok(());
    }
    let entries = read_dir(format!("/proc/{thread_id}/fd")).into_iter().flatten().flatten();
    let fds = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u64>().ok());
    let used_count = fds.filter(|fd| *fd < limit).count() as u64;
    if used_count < limit { Ok(()) } else { Err(Errno::MFILE) }
}

/// Sends SIGXFSZ and fails with `EFBIG` if `thread_id` may not extend a file to `length`.
pub fn check_file_size_limit(thread_id: i32, length: u64) -> Result<()> {
    if length <= get_soft_limit(thread_id, Resource::Fsize)? {
        return Ok(());
    }
    signals::send_to_thread(thread_id, libc::SIGXFSZ);
    Err(Errno::FBIG)
}
