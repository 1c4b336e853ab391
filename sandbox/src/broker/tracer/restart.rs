//! Restarts a system call that a signal interrupted only because of the sandbox. There are two cases:
//!
//! - A signal interrupts a brokered call until the broker has received its notification, although
//!   the call itself would not block.
//! - A traced thread is woken for a signal that it ignores, and a few calls then fail with `EINTR`.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use libc::*;
use ravelin_policy::plan::SyscallRules;
use ravelin_sys::notify::read_memory;
use ravelin_sys::procfs::Status;
use ravelin_sys::ptrace::{self, SyscallState};
use ravelin_sys::seccomp::get_cookie;

use crate::broker::blocked_calls::BlockedCalls;
use crate::broker::pending_signal::{ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS, has_handler};
use crate::seccomp::Filter;
use crate::seccomp::syscalls::WRITES;

/// A system call that fails with `EINTR` even if no handler runs, and has then had no effect.
enum InterruptedWait {
    Indefinite,
    /// A restart resets `timeout`, on whose expiry the call returns `result`.
    Timed {
        timeout: Duration,
        result: i32,
    },
}

/// A timed wait that has been restarted.
struct RestartedWait {
    first_restart_time: Instant,
    /// The thread's count of voluntary context switches at the last restart.
    switch_count: u64,
}

pub struct SyscallRestarter {
    rules: SyscallRules,
    blocked_calls: &'static BlockedCalls,
    filter: OnceCell<Filter>,
    /// By thread id.
    restarted_waits: BTreeMap<i32, RestartedWait>,
}

/// Returns the wait that `state` is returning from, if it is one of those that signal(7) lists.
#[allow(non_upper_case_globals)]
fn classify_wait(thread_id: i32, state: &SyscallState) -> Option<InterruptedWait> {
    let with_timespec = |index: usize, result| {
        if state.arguments[index] == 0 {
            return Some(InterruptedWait::Indefinite);
        }
        let mut fields = [[0; 8]; 2];
        read_memory(thread_id, state.arguments[index], fields.as_flattened_mut()).ok()?;
        let [seconds, nanoseconds] = fields.map(u64::from_ne_bytes);
        let timeout =
            Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds))?;
        Some(InterruptedWait::Timed { timeout, result })
    };
    let with_milliseconds = || match u64::try_from(state.arguments[3] as i32) {
        Ok(count) => InterruptedWait::Timed { timeout: Duration::from_millis(count), result: 0 },
        Err(_) => InterruptedWait::Indefinite,
    };
    match state.number {
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait => Some(with_milliseconds()),
        SYS_epoll_pwait => Some(with_milliseconds()),
        SYS_epoll_pwait2 => with_timespec(3, 0),
        SYS_io_getevents => with_timespec(4, 0),
        SYS_rt_sigtimedwait => with_timespec(2, -EAGAIN),
        SYS_semtimedop => with_timespec(3, -EAGAIN),
        // Apart from `semop`, these fail so only on a socket with a timeout, which is then reset.
        SYS_semop | SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg
        | SYS_accept | SYS_accept4 | SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg
        | SYS_sendmmsg => Some(InterruptedWait::Indefinite),
        _ => None,
    }
}

/// Whether `state` is a write to a pipe, a socket or a terminal, which can block in the kernel.
fn writes_to_stream(thread_id: i32, state: &SyscallState) -> bool {
    let is_stream = |index: usize| {
        let path = format!("/proc/{thread_id}/fd/{}", state.arguments[index] as i32);
        std::fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
    };
    WRITES.iter().any(|(number, index)| *number == state.number && is_stream(*index))
}

impl SyscallRestarter {
    pub fn new(rules: SyscallRules, blocked_calls: &'static BlockedCalls) -> Self {
        Self { rules, blocked_calls, filter: OnceCell::new(), restarted_waits: BTreeMap::new() }
    }

    pub fn remove_thread(&mut self, thread_id: i32) {
        self.restarted_waits.remove(&thread_id);
        self.blocked_calls.clear_interruption(thread_id);
    }

    /// Makes the stopped thread `thread_id` repeat its system call, if only the sandbox let that be
    /// interrupted. `signal` is about to be delivered, unless it is 0.
    pub fn undo_interruption(&mut self, thread_id: i32, signal: i32) {
        let Ok(state) = ptrace::read_syscall_state(thread_id) else { return };
        let result = if self.blocked_calls.was_interrupted(thread_id) {
            // The kernel converts the result when it runs the first handler.
            if signal != 0 && has_handler(thread_id, signal) {
                self.blocked_calls.clear_interruption(thread_id);
            }
            None
        } else if state.result == i64::from(-ERESTARTSYS) {
            (self.is_brokered(&state) && !writes_to_stream(thread_id, &state))
                .then_some(-ERESTARTNOINTR)
        } else if state.result == i64::from(-EINTR) {
            classify_wait(thread_id, &state).map(|wait| self.select_wait_result(thread_id, wait))
        } else {
            None
        };
        if let Some(result) = result {
            // This fails only if the thread has been killed.
            let _ = ptrace::set_syscall_result(thread_id, result.into());
        }
    }

    /// Whether the system call of `state` can have waited only for the broker.
    fn is_brokered(&self, state: &SyscallState) -> bool {
        let build_filter =
            || Filter::new_permissive().add_rules(self.rules, get_cookie().unwrap_or_default());
        let may_block_in_kernel = state.number == SYS_connect && !self.rules.brokered.sockets;
        !may_block_in_kernel
            && self.filter.get_or_init(build_filter).is_brokered(state.number, &state.arguments)
    }

    /// Returns the result that restarts `wait` unless a handler runs. If its timeout has passed since
    /// its first restart, returns the result for that, so that repeated signals cannot postpone it.
    fn select_wait_result(&mut self, thread_id: i32, wait: InterruptedWait) -> i32 {
        let InterruptedWait::Timed { timeout, result } = wait else { return -ERESTARTNOHAND };
        let switch_count = Status::read(thread_id)
            .and_then(|status| status.get_number("voluntary_ctxt_switches", 10))
            .unwrap_or_default();
        // A thread that is still in the same call has blocked once, and has stopped once.
        let previous = self.restarted_waits.remove(&thread_id);
        let first_restart_time = previous
            .filter(|previous| switch_count <= previous.switch_count + 2)
            .map_or_else(Instant::now, |previous| previous.first_restart_time);
        if first_restart_time.elapsed() > timeout {
            return result;
        }
        self.restarted_waits.insert(thread_id, RestartedWait { first_restart_time, switch_count });
        -ERESTARTNOHAND
    }
}
