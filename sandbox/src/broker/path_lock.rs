//! Keeps a directory's path stable while a call is relative to that directory.
//!
//! The broker converts a working directory or a descriptor to a path, and then looks that path up. A
//! rename in between would make the call fail, or act on another directory. No rule depends on this
//! lock, so it expires: a file system that blocks one call must not block every later one.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::mutex::lock;

/// How long after its request a lock stops delaying other threads.
const LOCK_LIFETIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum LockMode {
    /// For a call that resolves paths.
    Shared,
    /// For the rename of a directory.
    Exclusive,
}

struct LockRequest {
    sequence_number: u64,
    mode: LockMode,
    expiry_time: Instant,
}

/// The locks that are held or awaited, oldest first.
static REQUESTS: Mutex<Vec<LockRequest>> = Mutex::new(Vec::new());
static RELEASED: Condvar = Condvar::new();

thread_local! {
    static OWN_SEQUENCE_NUMBER: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Replaces this thread's lock with one of `mode`, which lasts until [`unlock_paths`].
pub fn lock_paths(mode: LockMode) {
    unlock_paths();
    let mut requests = lock(&REQUESTS);
    let sequence_number = requests.last().map_or(0, |last| last.sequence_number + 1);
    let expiry_time = Instant::now() + LOCK_LIFETIME;
    requests.push(LockRequest { sequence_number, mode, expiry_time });
    OWN_SEQUENCE_NUMBER.set(Some(sequence_number));
    loop {
        let conflicting = requests.iter().rfind(|other| {
            other.sequence_number < sequence_number
                && [mode, other.mode].contains(&LockMode::Exclusive)
        });
        let timeout =
            conflicting.and_then(|other| other.expiry_time.checked_duration_since(Instant::now()));
        let Some(timeout) = timeout else { return };
        requests =
            RELEASED.wait_timeout(requests, timeout).unwrap_or_else(PoisonError::into_inner).0;
    }
}

/// Releases this thread's lock, if it has one.
pub fn unlock_paths() {
    let Some(sequence_number) = OWN_SEQUENCE_NUMBER.take() else { return };
    let mut requests = lock(&REQUESTS);
    // `notify_all` is a system call, and no thread waits unless a request is exclusive.
    if requests.iter().any(|request| request.mode == LockMode::Exclusive) {
        RELEASED.notify_all();
    }
    requests.retain(|request| request.sequence_number != sequence_number);
}
