//! Resource quotas. Each acquisition counts against a sandbox and against its caller.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::limits;

/// Each uid's semaphores. An entry is never removed, because lookups can outlive their sandbox.
static CALLERS: Mutex<BTreeMap<u32, [Arc<Semaphore>; 3]>> = Mutex::new(BTreeMap::new());

/// The quota for one resource.
#[derive(Clone)]
pub struct Quota {
    sandbox: Arc<Semaphore>,
    caller: Arc<Semaphore>,
}

/// Releases its units of a [`Quota`] when dropped.
pub type Permit = [OwnedSemaphorePermit; 2];

#[derive(Clone)]
pub struct Quotas {
    pub connections: Quota,
    pub lookups: Quota,
    /// HTTP/2 connections that may have large flow-control windows.
    pub wide_windows: Quota,
}

impl Quotas {
    /// Creates the quotas of a new sandbox of `uid`.
    pub fn new(uid: u32) -> Self {
        let create_caller_semaphores = || {
            [
                limits::get_max_caller_connections(),
                limits::MAX_CALLER_LOOKUPS,
                limits::MAX_CALLER_WIDE_WINDOWS,
            ]
            .map(|limit| Arc::new(Semaphore::new(limit)))
        };
        let mut callers = CALLERS.lock().expect("the lock is not poisoned");
        let [connections, lookups, wide_windows] =
            callers.entry(uid).or_insert_with(create_caller_semaphores).clone();
        Self {
            connections: Quota::new(limits::get_max_connections(), connections),
            lookups: Quota::new(limits::MAX_LOOKUPS, lookups),
            wide_windows: Quota::new(limits::MAX_WIDE_WINDOWS, wide_windows),
        }
    }
}

impl Quota {
    fn new(sandbox_limit: usize, caller: Arc<Semaphore>) -> Self {
        Self { sandbox: Arc::new(Semaphore::new(sandbox_limit)), caller }
    }

    /// Acquires `count` units, or returns `None` if they are not available.
    pub fn try_acquire(&self, count: u32) -> Option<Permit> {
        Some([
            self.sandbox.clone().try_acquire_many_owned(count).ok()?,
            self.caller.clone().try_acquire_many_owned(count).ok()?,
        ])
    }

    /// Waits for one unit.
    pub async fn acquire(&self) -> Permit {
        let sandbox = self.sandbox.clone().acquire_owned().await;
        let caller = self.caller.clone().acquire_owned().await;
        [sandbox, caller].map(|permit| permit.expect("the semaphore is never closed"))
    }

    /// Waits until the sandbox has released all `sandbox_limit` units.
    pub async fn wait_until_released(&self, sandbox_limit: usize) {
        let _ = self.sandbox.acquire_many(sandbox_limit as u32).await;
    }
}
