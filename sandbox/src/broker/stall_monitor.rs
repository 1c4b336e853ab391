//! Detects that a slow file system has blocked every worker, so that the supervisor starts another.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

/// How often the supervisor examines the workers, while they have work.
pub const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct StallMonitor {
    received_count: AtomicU64,
    /// The value of `received_count` at the last check.
    checked_count: AtomicU64,
    /// The number of workers that are handling a notification.
    busy_count: AtomicUsize,
    extra_worker_count: AtomicUsize,
    is_watched: AtomicBool,
}

impl StallMonitor {
    /// Records that a worker has received a notification. Returns whether to wake the supervisor.
    pub fn begin_call(&self) -> bool {
        self.received_count.fetch_add(1, SeqCst);
        self.busy_count.fetch_add(1, SeqCst);
        !self.is_watched.load(SeqCst) && !self.is_watched.swap(true, SeqCst)
    }

    /// Records that a worker has responded. Returns whether any other is still busy.
    pub fn end_call(&self) -> bool {
        self.busy_count.fetch_sub(1, SeqCst) > 1
    }

    /// Whether the supervisor must call [`Self::check_progress`] periodically.
    pub fn is_watched(&self) -> bool {
        self.is_watched.load(SeqCst)
    }

    /// Returns whether the workers are blocked, and have received nothing since the last call.
    pub fn check_progress(&self) -> bool {
        let received_count = self.received_count.load(SeqCst);
        if self.checked_count.swap(received_count, SeqCst) != received_count {
            return false;
        }
        // A worker that becomes busy after the load below sees the cleared flag.
        self.is_watched.store(false, SeqCst);
        let busy_count = self.busy_count.load(SeqCst);
        self.is_watched.fetch_or(busy_count > 0, SeqCst);
        busy_count > self.extra_worker_count.load(SeqCst)
    }

    pub fn add_extra_worker(&self) {
        self.extra_worker_count.fetch_add(1, SeqCst);
    }

    pub fn remove_extra_worker(&self) {
        self.extra_worker_count.fetch_sub(1, SeqCst);
    }
}
