//! Distinguishes a sandboxed process from any other, whichever backend confined it.
//!
//! The marker is a hard `RLIMIT_LOCKS` of 0. Linux stores that limit but no longer applies it. Every
//! child inherits it, and no unprivileged process can raise it.

use std::os::fd::BorrowedFd;

use ravelin_sys::socket::{get_peer_credentials, get_peer_pidfd};
use ravelin_sys::{procfs, rlimit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};

/// Marks this process as sandboxed. Does not allocate.
pub(crate) fn set_marker() -> Result<()> {
    setrlimit(Resource::Locks, Rlimit { current: Some(0), maximum: Some(0) })
}

/// Whether the process `pid` has the marker, or its limits cannot be read.
pub fn is_sandboxed(pid: i32) -> bool {
    let limits = procfs::read_file(pid, "limits").unwrap_or_default();
    let limits = String::from_utf8_lossy(&limits);
    let values = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
    values
        .and_then(|values| values.split_whitespace().nth(1))
        .is_none_or(|hard_limit| hard_limit == "0")
}

/// Whether the peer of `socket` is a running process of this user's that has no marker.
pub(crate) fn is_unsandboxed_peer(socket: BorrowedFd) -> bool {
    let Ok(peer) = get_peer_credentials(socket) else { return false };
    // A process id of 0 would name this process.
    if peer.uid() != geteuid().as_raw() || peer.pid() == 0 {
        return false;
    }
    // `prlimit` works under `hidepid`, but not for a process with another gid.
    let has_marker = rlimit::get_hard_limit(peer.pid(), Resource::Locks)
        .map_or_else(|_| is_sandboxed(peer.pid()), |hard_limit| hard_limit == 0);
    // If the peer has exited, those limits may be of a process that has reused its id.
    let is_running = match get_peer_pidfd(socket) {
        Ok(pidfd) => {
            poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
        }
        Err(errno) => errno == Errno::NOPROTOOPT,
    };
    !has_marker && is_running
}
