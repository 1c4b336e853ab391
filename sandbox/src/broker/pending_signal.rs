//! Detects that a thread which waits for the broker has a signal to handle. The kernel wakes such a
//! thread only for SIGKILL.

use libc::{SIGCHLD, SIGCONT, SIGURG, SIGWINCH};
use ravelin_sys::procfs::{self, Stat, Status};
use rustix::io::Errno;

/// The kernel converts these to a restart or to `EINTR`, but only if the thread has a signal or a
/// ptrace stop pending. This one restarts unless a handler without `SA_RESTART` runs.
pub const ERESTARTSYS: i32 = 512;
/// Always restarts.
pub const ERESTARTNOINTR: i32 = 513;
/// Restarts unless a handler runs.
pub const ERESTARTNOHAND: i32 = 514;

const IGNORED_BY_DEFAULT: u64 =
    to_mask(SIGCHLD) | to_mask(SIGCONT) | to_mask(SIGURG) | to_mask(SIGWINCH);

const fn to_mask(signal: i32) -> u64 {
    1 << (signal - 1)
}

pub fn has_handler(thread_id: i32, signal: i32) -> bool {
    let caught = Status::read(thread_id).and_then(|status| status.get_number("SigCgt", 16));
    caught.is_ok_and(|caught| caught & to_mask(signal) != 0)
}

/// Whether the process of `thread_id` has begun a group stop, which waits for this thread. It does
/// not detect the group stop of a traced process.
fn is_in_group_stop(thread_id: i32) -> bool {
    // A stop signal leaves each thread that waits for the broker in state D.
    let mut states = procfs::list_threads(thread_id).flat_map(Stat::read).map(|stat| stat.state);
    states.find(|state| !['D', 'Z'].contains(state)) == Some('T')
}

/// Returns the error with which the system call of `thread_id` must fail, if a signal is pending.
pub fn get_interruption_error(thread_id: i32) -> Option<Errno> {
    let status = Status::read(thread_id).ok()?;
    // A debugger can resume one thread of a stopped process.
    let is_debugged =
        ![Ok(0), Ok(std::process::id().into())].contains(&status.get_number("TracerPid", 10));
    let [thread_pending, process_pending, blocked, ignored, caught] =
        ["SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt"]
            .map(|key| status.get_number(key, 16).unwrap_or(0));
    let thread_count = status.get_number("Threads", 10).unwrap_or(0);
    // The kernel queues even an ignored signal for a traced thread.
    let interrupting = !(blocked | ignored | IGNORED_BY_DEFAULT & !caught);
    match (thread_pending & interrupting, process_pending & interrupting) {
        (0, 0) if thread_count == 1 || is_debugged || !is_in_group_stop(thread_id) => None,
        // If another thread handles the signal, the kernel does not convert `ERESTARTSYS`.
        (0, 1..) if thread_count > 1 => Some(Errno::INTR),
        _ => Some(Errno::from_raw_os_error(ERESTARTSYS)),
    }
}
