//! The limit on the size of an overlay's writable layer.
//!
//! A user cannot set a quota on a directory, so the broker reserves space for each call that makes
//! a file grow. It measures the layer again whenever its estimate would exceed the limit.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use ravelin_proto::overlay::MAX_TREE_DEPTH;
use ravelin_sys::tree::{Directory, READ_ACCESS};
use rustix::io::{Errno, Result};

/// The minimum time for which a measurement is used, unless the estimate reaches the limit.
const MIN_MEASUREMENT_LIFETIME: Duration = Duration::from_secs(1);
/// A measurement is also used for this many times as long as it took.
const LIFETIME_FACTOR: u32 = 20;

pub struct SizeLimit {
    layer: OwnedFd,
    max_bytes: u64,
    last_measurement: Mutex<Option<Measurement>>,
}

struct Measurement {
    layer_bytes: u64,
    /// The free space of the layer's file system at that time. Its decrease covers what this
    /// process does not see: copies of lower files, and the writes of a session's other commands.
    free_bytes: u64,
    /// What has been reserved since.
    reserved_bytes: u64,
    expiry: Instant,
}

impl SizeLimit {
    pub fn new(layer: OwnedFd, max_bytes: u64) -> Self {
        Self { layer, max_bytes, last_measurement: Mutex::default() }
    }

    fn get_free_bytes(&self) -> u64 {
        rustix::fs::fstatvfs(&self.layer).map_or(0, |status| status.f_bfree * status.f_frsize)
    }

    /// A layer that cannot be measured counts as full.
    fn measure_layer(&self) -> Measurement {
        let start_time = Instant::now();
        let free_bytes = self.get_free_bytes();
        let layer = Directory::open(&self.layer, ".", READ_ACCESS);
        let layer_bytes = layer.and_then(|layer| layer.measure_tree(MAX_TREE_DEPTH));
        let lifetime = MIN_MEASUREMENT_LIFETIME.max(start_time.elapsed() * LIFETIME_FACTOR);
        Measurement {
            layer_bytes: layer_bytes.unwrap_or(u64::MAX),
            free_bytes,
            reserved_bytes: 0,
            expiry: Instant::now() + lifetime,
        }
    }

    /// Reserves `byte_count` bytes, or fails with `ENOSPC`. If the estimate does not allow them,
    /// calls `is_in_overlay` first, and succeeds if that is false.
    pub fn reserve(&self, byte_count: u64, is_in_overlay: impl FnOnce() -> bool) -> Result<()> {
        let fits = |used: u64| used.saturating_add(byte_count) <= self.max_bytes;
        let mut last = self.last_measurement.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(last) = last.as_mut().filter(|last| Instant::now() < last.expiry) {
            let decrease = last.free_bytes.saturating_sub(self.get_free_bytes());
            if fits(last.layer_bytes.saturating_add(last.reserved_bytes.max(decrease))) {
                last.reserved_bytes += byte_count;
                return Ok(());
            }
        }
        if !is_in_overlay() {
            return Ok(());
        }
        let measurement = last.insert(self.measure_layer());
        if !fits(measurement.layer_bytes) {
            return Err(Errno::NOSPC);
        }
        measurement.reserved_bytes = byte_count;
        Ok(())
    }
}

impl AsFd for SizeLimit {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.layer.as_fd()
    }
}
