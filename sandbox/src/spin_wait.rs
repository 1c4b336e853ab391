//! Keeps a thread of the broker or the git filter spinning briefly after a reply.
//!
//! A reply often leaves that thread and the command on different CPUs. The next request tends to
//! arrive within microseconds, and a sleep and wake-up would take longer than handling it.

use std::time::{Duration, Instant};

const MAX_SPIN_TIME: Duration = Duration::from_micros(50);
/// After two consecutive misses, only one wait in this many spins.
const RETRY_INTERVAL: u32 = 8;

#[derive(Default)]
pub struct SpinWait {
    miss_count: u32,
}

impl SpinWait {
    /// Spins until `has_request` is true, or until [`MAX_SPIN_TIME`] after `start_time`.
    pub fn spin(&mut self, start_time: Instant, has_request: impl Fn() -> bool) {
        if self.miss_count < 2 || self.miss_count.is_multiple_of(RETRY_INTERVAL) {
            loop {
                if has_request() {
                    self.miss_count = 0;
                    return;
                }
                if start_time.elapsed() > MAX_SPIN_TIME {
                    break;
                }
            }
        }
        self.miss_count = self.miss_count.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn backs_off_after_misses_and_recovers_after_a_hit() {
        let mut spin_wait = SpinWait::default();
        let mut count_spins = |has_request| {
            let spin_once = |_: &u32| {
                let has_polled = Cell::new(false);
                spin_wait.spin(Instant::now(), || {
                    has_polled.set(true);
                    has_request
                });
                has_polled.get()
            };
            (0..800).filter(spin_once).count()
        };
        assert_eq!([count_spins(false), count_spins(true)], [101, 800]);
    }
}
