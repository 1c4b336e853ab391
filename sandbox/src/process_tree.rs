//! The descendants of this process, as `/proc` lists them. A supervisor is a subreaper, so no
//! process can leave its tree.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use ravelin_sys::procfs::{Stat, list_threads, read_file};
use ravelin_sys::signals;
use rustix::io::{Errno, Result};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, WaitStatus, pidfd_open, pidfd_send_signal, wait,
};

/// How long [`reap_children`] runs before it yields to other work.
const MAX_REAP_TIME: Duration = Duration::from_millis(20);

fn get_current_pid() -> i32 {
    std::process::id() as i32
}

/// Whether the process or thread `pid` is a descendant of this process.
pub fn is_descendant(mut pid: i32) -> Result<bool> {
    while pid > 1 {
        pid = Stat::read(pid)?.parent_id;
        if pid == get_current_pid() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether `/proc` lists children. Without that, background processes could not be found.
pub fn can_list_children() -> bool {
    rustix::fs::access("/proc/thread-self/children", rustix::fs::Access::EXISTS).is_ok()
}

fn list_children(pid: i32) -> Vec<i32> {
    let parse_pids = |list: Vec<u8>| {
        String::from_utf8_lossy(&list).split_whitespace().flat_map(str::parse).collect::<Vec<_>>()
    };
    list_threads(pid)
        .flat_map(|thread| read_file(thread, "children"))
        .flat_map(parse_pids)
        .collect()
}

/// Counts the children of the calling thread. If they cannot be listed, returns `usize::MAX`.
pub fn count_children() -> usize {
    read_file("thread-self", "children")
        .map_or(usize::MAX, |list| list.iter().filter(|byte| **byte == b' ').count())
}

/// Lists the descendants of this process, parents first.
pub fn list_descendants() -> impl Iterator<Item = i32> {
    let mut queue = VecDeque::from(list_children(get_current_pid()));
    std::iter::from_fn(move || queue.pop_front().inspect(|pid| queue.extend(list_children(*pid))))
}

/// Yields each child whose state has changed, and an error once there is no child.
///
/// A command can create orphans faster than they are reaped. So this stops after [`MAX_REAP_TIME`],
/// and raises SIGCHLD to be called again.
pub fn reap_children(options: WaitOptions) -> impl Iterator<Item = Result<(Pid, WaitStatus)>> {
    reap_and_measure_children(options, None)
}

/// Like [`reap_children`], and raises `max_rss` to each child's peak resident set size.
pub fn reap_and_measure_children(
    options: WaitOptions,
    max_rss: Option<&Cell<u64>>,
) -> impl Iterator<Item = Result<(Pid, WaitStatus)>> {
    let start_time = Instant::now();
    std::iter::from_fn(move || {
        if start_time.elapsed() > MAX_REAP_TIME {
            let _ = signals::send(get_current_pid(), libc::SIGCHLD);
            return None;
        }
        if let Some(max_rss) = max_rss
            && let Ok(child_max_rss) = ravelin_sys::process::peek_child_max_rss()
        {
            max_rss.set(max_rss.get().max(child_max_rss?));
        }
        wait(options | WaitOptions::NOHANG).transpose()
    })
}

/// Whether this process is the init of a pid namespace, so that `kill(-1)` reaches exactly its
/// descendants.
pub fn is_namespace_init() -> bool {
    get_current_pid() == 1
}

/// Whether `pid` still names the descendant that it did when it was listed. The parent of a process
/// that has reused the id would not be among `descendants`.
pub fn is_still_descendant(pid: i32, descendants: &BTreeSet<i32>) -> bool {
    Stat::read(pid).is_ok_and(|stat| {
        stat.parent_id == get_current_pid() || descendants.contains(&stat.parent_id)
    })
}

/// Sends each of `signal_list` to the descendant `pid`. Returns false if it has exited.
fn signal_descendant(pid: i32, descendants: &BTreeSet<i32>, signal_list: &[Signal]) -> bool {
    let pidfd = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    if !is_still_descendant(pid, descendants) {
        return false;
    }
    for &signal in signal_list {
        // A container's seccomp filter may forbid pidfds.
        if pidfd.as_ref().is_none_or(|pidfd| {
            pidfd_send_signal(pidfd, signal).is_err_and(|errno| errno != Errno::SRCH)
        }) {
            let _ = signals::send(pid, signal.as_raw());
        }
    }
    true
}

/// Sends SIGTERM and SIGCONT to every descendant. It may miss one that is being forked, or that is
/// not found within `search_timeout`.
pub fn terminate_descendants(search_timeout: Duration) {
    const SIGNALS: [Signal; 2] = [Signal::TERM, Signal::CONT];
    if is_namespace_init() {
        let _ = SIGNALS.map(|signal| signals::send(-1, signal.as_raw()));
        return;
    }
    // All are listed first, since the children of one that exits are reparented.
    let start_time = Instant::now();
    let pids =
        Vec::from_iter(list_descendants().take_while(|_| start_time.elapsed() < search_timeout));
    let descendants = BTreeSet::from_iter(pids.iter().copied());
    for pid in pids {
        signal_descendant(pid, &descendants, &SIGNALS);
    }
}

/// Kills every descendant, unless they fork faster than they are found. Parents are killed first and
/// none is reaped meanwhile, so that under a process limit no capacity is freed for new ones.
pub fn kill_descendants() {
    const MAX_ROUNDS: usize = 16;
    if is_namespace_init() {
        let _ = signals::send(-1, libc::SIGKILL);
        return;
    }
    let mut killed = BTreeSet::new();
    for _ in 0..MAX_ROUNDS {
        let previous_count = killed.len();
        let mut parents = vec![get_current_pid()];
        while let Some(parent) = parents.pop() {
            for child in list_children(parent).into_iter().rev() {
                // The id of this process's own child is not reused until it is reaped.
                let kill_child = || match parent == get_current_pid() {
                    true => signals::send(child, libc::SIGKILL).is_ok(),
                    false => signal_descendant(child, &killed, &[Signal::KILL]),
                };
                if !killed.contains(&child) && kill_child() {
                    killed.insert(child);
                    parents.push(child);
                }
            }
        }
        if killed.len() == previous_count {
            break;
        }
    }
}
