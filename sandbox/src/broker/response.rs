//! How the broker completes a system call.

use std::os::fd::OwnedFd;

use rustix::fs::{OFlags, Stat};
use rustix::io::Result;

use super::exec::pending::PendingExec;

pub enum SyscallResponse {
    /// The system call returns this value.
    Value(i64),
    /// The system call returns a new descriptor for `file`, which was opened with `flags`.
    File {
        file: OwnedFd,
        flags: OFlags,
        /// The hash of the last component of the file's path.
        file_name_hash: usize,
    },
    /// The kernel executes the system call. The check must not depend on the target's memory.
    Continue,
    /// The operation may block, so a dedicated thread executes it.
    Blocking(Box<dyn FnOnce() -> Result<SyscallResponse> + Send>),
    /// The kernel executes the system call once the supervisor's thread has handled the request.
    Trace(TraceRequest),
}

/// Work for the supervisor's thread, which alone may make ptrace requests.
pub enum TraceRequest {
    /// Verify the program that this `execve` loads.
    Exec(PendingExec),
    /// Detach from the thread `tracee_id`, to which a debugger attaches.
    Detach { tracee_id: i32, is_caller: bool },
}

pub const SUCCESS: SyscallResponse = SyscallResponse::Value(0);

/// Whether freeing the file of `stat` takes so long that a dedicated thread must do it.
pub fn is_slow_to_free(stat: &Stat) -> bool {
    const BLOCK_SIZE: i64 = 512;
    const MIN_SLOW_SIZE: i64 = 4 << 20;
    stat.st_blocks >= MIN_SLOW_SIZE / BLOCK_SIZE
}
