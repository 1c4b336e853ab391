//! Lets a signal interrupt a system call that blocks on one of the broker's threads.

use std::collections::BTreeSet;
use std::sync::Mutex;

use ravelin_sys::{ptrace, signals};
use rustix::io::{Errno, Result};

use super::mutex::lock;
use super::notification::Notification;
use super::pending_signal::{ERESTARTSYS, get_interruption_error};

/// The signal that interrupts a broker thread's operation.
const INTERRUPT_SIGNAL: i32 = libc::SIGURG;

struct BlockedCall {
    notification: Notification,
    broker_thread_id: i32,
    /// Whether the target has a ptrace stop pending, so that the kernel converts `ERESTARTSYS`.
    has_pending_stop: bool,
}

#[derive(Default)]
pub struct BlockedCalls {
    calls: Mutex<Vec<BlockedCall>>,
    /// The threads whose last system call was interrupted while it blocked, as it would be without
    /// the broker.
    interrupted_threads: Mutex<BTreeSet<i32>>,
}

impl BlockedCalls {
    pub fn is_empty(&self) -> bool {
        lock(&self.calls).is_empty()
    }

    /// Registers the calling thread as the one that executes `notification`.
    pub fn register(&self, notification: Notification) {
        let broker_thread_id = rustix::thread::gettid().as_raw_pid();
        let call = BlockedCall { notification, broker_thread_id, has_pending_stop: false };
        lock(&self.calls).push(call);
    }

    /// Runs the `operation` of a registered `notification`, which [`Self::interrupt_signaled`] can
    /// interrupt.
    pub fn run_interruptibly<T>(
        &self,
        notification: &Notification,
        operation: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        signals::enable_interruption(INTERRUPT_SIGNAL);
        let result = operation();
        signals::block_all();
        let is_own_call = |call: &mut BlockedCall| call.notification.id == notification.id;
        let call = lock(&self.calls).extract_if(.., is_own_call).next();
        if !matches!(result, Err(Errno::INTR)) {
            return result;
        }
        lock(&self.interrupted_threads).insert(notification.thread_id);
        Err(match call.is_some_and(|call| call.has_pending_stop) {
            true => Errno::from_raw_os_error(ERESTARTSYS),
            false => get_interruption_error(notification.thread_id).unwrap_or(Errno::INTR),
        })
    }

    /// Interrupts each operation whose target has been killed, has a signal pending, or `must_stop`.
    /// Only the tracing thread may call this.
    pub fn interrupt_signaled(&self, must_stop: impl Fn(i32) -> bool) {
        for call in lock(&self.calls).iter_mut() {
            let Notification { listener, id, thread_id, .. } = call.notification;
            if listener.is_pending(id) {
                if get_interruption_error(thread_id).is_none() && !must_stop(thread_id) {
                    continue;
                }
                call.has_pending_stop = ptrace::interrupt(thread_id).is_ok();
            }
            signals::send_to_thread(call.broker_thread_id, INTERRUPT_SIGNAL);
        }
    }

    pub fn was_interrupted(&self, thread_id: i32) -> bool {
        lock(&self.interrupted_threads).contains(&thread_id)
    }

    pub fn clear_interruption(&self, thread_id: i32) {
        lock(&self.interrupted_threads).remove(&thread_id);
    }
}
