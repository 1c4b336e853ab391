//! Decides when the second worker thread receives notifications.
//!
//! From Linux 6.6 a notification wakes every thread that waits for one, so a second worker slows a
//! single-threaded target down. It helps if several threads make system calls, or if sending a
//! descriptor is slow: that ends in a wake-up, often of an idle CPU, which the next notification
//! need not wait for.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::mutex::lock;

const SLOW_SEND_TIME: Duration = Duration::from_micros(40);
/// A send that takes this long means that its target is starved of CPU. Other targets must not
/// queue behind it.
const STALLED_SEND_TIME: Duration = Duration::from_millis(1);
/// The excess of slow sends over fast ones that activates the second worker.
const SLOW_SEND_THRESHOLD: u32 = 16;
/// The notification count for which the second worker stays active after a stall or a new target.
const SHORT_ACTIVATION: u32 = 16;
/// The notification count for which it stays active after slow sends.
const LONG_ACTIVATION: u32 = 512;

#[derive(Default)]
struct Load {
    last_thread_id: i32,
    slow_send_count: u32,
    /// The number of notifications until the second worker becomes inactive.
    active_count: u32,
}

#[derive(Default)]
pub struct WorkerScheduler {
    load: Mutex<Load>,
    activated: Condvar,
}

impl WorkerScheduler {
    /// Records a notification from `thread_id` whose response took `send_time` to send. Returns
    /// whether the second worker is active.
    pub fn record_notification(&self, thread_id: i32, send_time: Duration) -> bool {
        let mut load = lock(&self.load);
        // Two workers delay each other, so only a single worker's times are meaningful.
        load.slow_send_count = match load.active_count == 0 && send_time > SLOW_SEND_TIME {
            true => load.slow_send_count + 1,
            false => load.slow_send_count.saturating_sub(1),
        };
        let is_new_target = std::mem::replace(&mut load.last_thread_id, thread_id) != thread_id;
        if is_new_target || send_time > STALLED_SEND_TIME {
            self.activate(&mut load, SHORT_ACTIVATION);
        } else if load.slow_send_count >= SLOW_SEND_THRESHOLD {
            self.activate(&mut load, LONG_ACTIVATION);
        } else {
            load.active_count = load.active_count.saturating_sub(1);
        }
        load.active_count > 0
    }

    /// Activates the second worker indefinitely, because the calling one will block or exit.
    pub fn wake_worker(&self) {
        self.activate(&mut lock(&self.load), u32::MAX);
    }

    fn activate(&self, load: &mut Load, notification_count: u32) {
        if load.active_count == 0 {
            self.activated.notify_one();
        }
        load.active_count = load.active_count.max(notification_count);
    }

    pub fn wait_until_active(&self) {
        let guard = self.activated.wait_while(lock(&self.load), |load| load.active_count == 0);
        drop(guard.unwrap_or_else(PoisonError::into_inner));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the notifications, of 10,000, after which the second worker is active.
    fn count_active(get_notification: impl Fn(u32) -> (i32, Duration)) -> usize {
        let scheduler = WorkerScheduler::default();
        (0..10_000)
            .map(get_notification)
            .filter(|(thread_id, send_time)| scheduler.record_notification(*thread_id, *send_time))
            .count()
    }

    /// Returns twice `send_time` for every `period`th index, and zero for the others.
    fn delay_periodically(index: u32, period: u32, send_time: Duration) -> Duration {
        if index.is_multiple_of(period) { 2 * send_time } else { Duration::ZERO }
    }

    #[test]
    fn single_target_has_one_worker_unless_most_sends_are_slow() {
        assert!(count_active(|index| (7, delay_periodically(index, 3, SLOW_SEND_TIME))) < 50);
        assert!(count_active(|_| (7, 2 * SLOW_SEND_TIME)) > 9500);
    }

    #[test]
    fn stalled_or_alternating_targets_have_two_workers() {
        let stall = |index| (7, delay_periodically(index, 5, STALLED_SEND_TIME));
        assert_eq!(count_active(stall), 10_000);
        assert_eq!(count_active(|index| (7 + (index / 5 % 2) as i32, Duration::ZERO)), 10_000);
    }
}
