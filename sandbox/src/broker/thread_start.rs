//! Keeps the broker from starting a thread while it resolves a path in `/proc`. The path could
//! otherwise come to name the new thread's directory between its check and its use.

use std::cell::RefCell;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use ravelin_sys::process;
use rustix::io::Result;

static THREAD_START_LOCK: RwLock<()> = RwLock::new(());

thread_local! {
    static READ_GUARD: RefCell<Option<RwLockReadGuard<'static, ()>>> = const { RefCell::new(None) };
}

/// Delays the start of any thread until this one calls [`unblock_thread_start`].
pub fn block_thread_start() {
    READ_GUARD.with_borrow_mut(|guard| {
        guard.get_or_insert_with(|| {
            THREAD_START_LOCK.read().unwrap_or_else(PoisonError::into_inner)
        });
    });
}

pub fn unblock_thread_start() {
    READ_GUARD.set(None);
}

/// Runs `work` on a new thread. The calling one must have no further use of a path in `/proc`.
pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    unblock_thread_start();
    let _guard = THREAD_START_LOCK.write().unwrap_or_else(PoisonError::into_inner);
    process::spawn_thread(work)
}

/// Like [`spawn_thread`], but returns `None` instead of waiting.
pub fn try_spawn_thread(work: impl FnOnce() + Send + 'static) -> Option<Result<()>> {
    let _guard = THREAD_START_LOCK.try_write().ok()?;
    Some(process::spawn_thread(work))
}
