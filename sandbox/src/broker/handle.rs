//! The broker's part of the supervisor's event loop.
//!
//! The supervisor's thread starts the workers and interrupts blocked calls. It is also the tracer,
//! since it is the thread that waits for children.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ravelin_policy::plan::SyscallRules;
use ravelin_sys::notify::Listener;
use rustix::event::PollFlags;
use rustix::io::{Errno, Result};

use super::checker::AccessChecker;
use super::mutex::lock;
use super::stall_monitor::STALL_CHECK_INTERVAL;
use super::tracer::Tracer;
use super::workers::{Broker, WorkerRole};

/// The default delay between the starts of the two workers.
pub const SECOND_THREAD_DELAY: Duration = Duration::from_millis(2);
/// How often blocked calls and queued execs are examined.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct BrokerHandle {
    broker: &'static Broker,
    is_started: bool,
    /// When to start the second worker, until it has been started.
    second_worker_deadline: Option<Instant>,
    /// When to examine the blocked calls next.
    next_poll_time: Instant,
    next_stall_check_time: Instant,
    tracer: Tracer,
}

impl BrokerHandle {
    pub fn new(checker: &'static AccessChecker, rules: SyscallRules) -> Result<Self> {
        let broker = &*Box::leak(Box::new(Broker::new(checker, rules)?));
        Ok(Self {
            broker,
            is_started: false,
            second_worker_deadline: None,
            next_poll_time: Instant::now(),
            next_stall_check_time: Instant::now(),
            tracer: Tracer::new(checker, rules, &broker.blocked_calls),
        })
    }

    /// Sets the command's seccomp `listener`. Only [`Self::start_threads`] may be called before.
    pub fn set_listener(self, listener: OwnedFd) -> Self {
        self.broker.listener.get_or_init(|| Listener::new(listener));
        self
    }

    /// Starts the first worker, and schedules the second after `second_worker_delay`. Many commands
    /// exit before they need the first, and more before they gain from the second.
    pub fn start_threads(&mut self, second_worker_delay: Duration) -> Result<()> {
        if !self.is_started {
            self.broker.spawn_worker(WorkerRole::Primary).unwrap_or(Err(Errno::AGAIN))?;
            self.is_started = true;
            self.second_worker_deadline = Some(Instant::now() + second_worker_delay);
        }
        // One worker is enough if the process limit allows no more.
        if self.second_worker_deadline.take_if(|deadline| *deadline <= Instant::now()).is_some()
            && self.broker.spawn_worker(WorkerRole::Secondary).is_none()
        {
            self.second_worker_deadline = Some(Instant::now() + SECOND_THREAD_DELAY);
        }
        Ok(())
    }

    /// Starts an extra worker if a notification waits for one that is blocked.
    fn replace_blocked_workers(&mut self) {
        let monitor = &self.broker.stall_monitor;
        if !monitor.is_watched() || Instant::now() < self.next_stall_check_time {
            return;
        }
        self.next_stall_check_time = Instant::now() + STALL_CHECK_INTERVAL;
        if monitor.check_progress() && self.broker.listener.wait().has_notification() {
            monitor.add_extra_worker();
            if self.broker.spawn_worker(WorkerRole::Extra) != Some(Ok(())) {
                monitor.remove_extra_worker();
            }
        }
    }

    /// Must be called after each `poll`, with the `events` of [`Self::as_fd`].
    pub fn handle_events(&mut self, events: PollFlags) -> Result<()> {
        let is_readable = events.contains(PollFlags::IN);
        if !self.is_started {
            return if is_readable { self.start_threads(SECOND_THREAD_DELAY) } else { Ok(()) };
        }
        self.start_threads(SECOND_THREAD_DELAY)?;
        if is_readable {
            let _ = rustix::io::read(&self.broker.wakeup_fd, &mut [0; 8]);
            self.broker.fatal_error.get().map_or(Ok(()), |errno| Err(*errno))?;
            self.tracer.queue.append(&mut lock(&self.broker.trace_requests));
        }
        self.replace_blocked_workers();
        if self.next_poll_time <= Instant::now() {
            self.next_poll_time = Instant::now() + POLL_INTERVAL;
            self.broker.blocked_calls.interrupt_signaled(|id| self.tracer.must_stop(id));
        }
        self.tracer.handle_requests(self.broker.listener.wait());
        Ok(())
    }

    /// Returns the timeout after which [`Self::handle_events`] must run, or `None` if no work is
    /// pending.
    pub fn get_poll_timeout(&self) -> Option<Duration> {
        let has_work = !self.broker.blocked_calls.is_empty() || !self.tracer.queue.is_empty();
        self.second_worker_deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()))
            .or(self.broker.stall_monitor.is_watched().then_some(STALL_CHECK_INTERVAL))
            .or(has_work.then_some(POLL_INTERVAL))
    }

    /// Handles the wait `status` of `thread_id`. Returns whether it was a stop that only
    /// tracing caused.
    pub fn handle_wait_status(&mut self, thread_id: i32, status: i32) -> bool {
        let listener = self.broker.listener.wait();
        let is_trace_stop = self.tracer.handle_wait_status(listener, thread_id, status);
        self.tracer.handle_requests(listener);
        is_trace_stop
    }
}

impl AsFd for BrokerHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self.is_started {
            true => self.broker.wakeup_fd.as_fd(),
            false => self.broker.listener.wait().as_fd(),
        }
    }
}
