//! The epoll instance and the timers, which every component shares.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_sys::signals;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::io::Errno;

/// The epoll token and timer id of a connection, worker, egress link or TPM job. None is reused.
pub type Id = u64;
pub const SIGNALS: Id = 0;
pub const LISTENER: Id = 1;
pub const WATCHDOG: Id = 2;
pub const POOL_REFILL: Id = 3;
pub const DECISION_RETRY: Id = 4;
pub const SECRET_RETRY: Id = 5;

pub struct Reactor {
    epoll: OwnedFd,
    last_id: Cell<Id>,
    timers: RefCell<BTreeSet<(Instant, Id)>>,
}

impl Reactor {
    pub fn new() -> Result<Self, SetupError> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).context(Step::Poll)?;
        Ok(Self { epoll, last_id: Cell::new(SECRET_RETRY), timers: RefCell::default() })
    }

    pub fn allocate_id(&self) -> Id {
        self.last_id.set(self.last_id.get() + 1);
        self.last_id.get()
    }

    pub fn register(&self, source: impl AsFd, id: Id) -> Result<(), SetupError> {
        epoll::add(&self.epoll, source, EventData::new_u64(id), EventFlags::IN).context(Step::Poll)
    }

    pub fn set_interest(
        &self,
        source: impl AsFd,
        id: Id,
        interest: EventFlags,
    ) -> Result<(), Errno> {
        epoll::modify(&self.epoll, source, EventData::new_u64(id), interest)
    }

    /// Closing `source` does not deregister it while a child has a copy.
    pub fn deregister(&self, source: impl AsFd) {
        let _ = epoll::delete(&self.epoll, source);
    }

    /// Returns the deadline, which [`Self::cancel_timer`] needs.
    pub fn set_timer(&self, id: Id, delay: Duration) -> Instant {
        let deadline = Instant::now() + delay;
        self.set_deadline(id, deadline);
        deadline
    }

    pub fn set_deadline(&self, id: Id, deadline: Instant) {
        self.timers.borrow_mut().insert((deadline, id));
    }

    pub fn cancel_timer(&self, id: Id, deadline: impl Into<Option<Instant>>) {
        deadline.into().map(|deadline| self.timers.borrow_mut().remove(&(deadline, id)));
    }

    pub fn pop_expired_timer(&self) -> Option<Id> {
        let mut timers = self.timers.borrow_mut();
        timers.first().filter(|(deadline, _)| *deadline <= Instant::now())?;
        timers.pop_first().map(|(_, id)| id)
    }

    /// Waits for `events` or the first deadline. Outside this wait a periodic signal interrupts any
    /// system call that a caller manages to block.
    pub fn wait_for_events(&self, events: &mut Vec<Event>) -> Result<(), SetupError> {
        let deadline = self.timers.borrow().first().map(|(deadline, _)| *deadline);
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout =
            timeout.and_then(|timeout| timeout.min(Duration::from_secs(86_400)).try_into().ok());
        signals::set_interrupt_timer(false);
        let result = epoll::wait(&self.epoll, spare_capacity(events), timeout.as_ref());
        signals::set_interrupt_timer(true);
        match result {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno).context(Step::Poll),
        }
    }
}
