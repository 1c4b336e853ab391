//! Enforces a command's timeout from the client, for when its supervisor or the helper is stopped.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ravelin_proto::outcome::ExitReport;

use crate::{Outcome, Usage, platform};

/// Added to the timeout while the command has not started, so that set-up does not use up a short
/// timeout.
const START_MARGIN: Duration = Duration::from_secs(2);
/// How long after the timeout the supervisor may take to kill the command and report it.
const KILL_MARGIN: Duration = Duration::from_secs(5);

/// Returns the time by which a command that is requested now with `timeout` must have started.
pub fn get_start_deadline(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout.saturating_add(START_MARGIN))
}

/// Builds the report of a timeout that no supervisor reported.
pub fn build_timeout_report(wall: Duration) -> ExitReport {
    let usage = Usage { wall, ..Usage::default() };
    ExitReport {
        outcome: Outcome::Timeout,
        denials: Vec::new(),
        denials_are_complete: false,
        masking_count: 0,
        usage,
    }
}

pub struct Watchdog {
    started_at: Instant,
    deadline: Instant,
    supervisor_pidfd: Option<OwnedFd>,
    has_timed_out: bool,
}

impl Watchdog {
    /// Returns `None` if `timeout` is too large ever to expire.
    pub fn new(timeout: Duration, supervisor_pidfd: Option<OwnedFd>) -> Option<Self> {
        let started_at = Instant::now();
        let deadline = started_at.checked_add(timeout)?;
        Some(Self { started_at, deadline, supervisor_pidfd, has_timed_out: false })
    }

    /// Returns the time at which [`check_deadline`](Self::check_deadline) must next be called.
    pub fn get_deadline(&self) -> Instant {
        self.deadline
    }

    /// At the timeout, resumes the supervisor, which then terminates the command. `KILL_MARGIN`
    /// later, returns the report to use instead of the supervisor's.
    pub fn check_deadline(&mut self) -> Option<ExitReport> {
        let now = Instant::now();
        if now < self.deadline {
            return None;
        }
        self.supervisor_pidfd.iter().for_each(platform::resume_process);
        if self.has_timed_out {
            return Some(build_timeout_report(now - self.started_at));
        }
        self.has_timed_out = true;
        self.deadline = now + KILL_MARGIN;
        None
    }
}
