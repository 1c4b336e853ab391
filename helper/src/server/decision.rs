//! The trust decision in force, and when to make a new one.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ravelin_proto::error::TrustError;
use ravelin_proto::message::ClientMessage;
use ravelin_proto::status::Trust;
use sd_notify::NotifyState;

use super::journal;
use super::reactor::{DECISION_RETRY, Id, Reactor};
use super::tpm_jobs::{TpmJob, TpmJobs};

/// A negative decision older than this is repeated at the next request, since a TPM can recover.
const MAX_NEGATIVE_AGE: Duration = Duration::from_secs(2);
/// How long running sandboxes outlive transient failures of the decision.
const GRACE_PERIOD: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Decision {
    current: Option<(Result<Rc<Trust>, TrustError>, Instant)>,
    last_positive: Option<Rc<Trust>>,
    /// When the first transient failure since the last positive decision occurred.
    failing_since: Option<Instant>,
    retry_deadline: Option<Instant>,
    /// How many decisions are running or queued.
    pending_count: usize,
    pub completed_count: u64,
    /// The messages that wait for the pending decisions.
    pub deferred_messages: Vec<(Id, ClientMessage)>,
}

impl Decision {
    pub fn get_trust(&self) -> Result<&Rc<Trust>, TrustError> {
        match &self.current {
            Some((result, _)) => result.as_ref().map_err(Clone::clone),
            None => Err(TrustError {
                description: "no decision has been made yet".into(),
                is_transient: true,
            }),
        }
    }

    pub fn is_pending(&self) -> bool {
        self.pending_count > 0
    }

    pub fn is_stale(&self) -> bool {
        !self.is_pending()
            && matches!(self.current, Some((Err(_), decided_at)) if decided_at.elapsed() > MAX_NEGATIVE_AGE)
    }

    /// Ensures that a decision will read the files as they are now.
    pub fn request_update(&mut self, jobs: &mut TpmJobs) {
        // A running decision may have read the files already. A queued one has not.
        if self.pending_count < 2 {
            self.pending_count += 1;
            jobs.enqueue_job(0, TpmJob::Decide);
        }
    }

    /// Whether `trust` differs from the last positive decision.
    pub fn is_change(&self, trust: &Rc<Trust>) -> bool {
        self.last_positive.as_ref() != Some(trust)
    }

    /// Notes a transient failure. Within [`GRACE_PERIOD`] of the first, and if `has_sandboxes`, it
    /// schedules a retry and returns true.
    pub fn schedule_retry(&mut self, reactor: &Reactor, has_sandboxes: bool) -> bool {
        let elapsed = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if elapsed >= GRACE_PERIOD || !has_sandboxes {
            return false;
        }
        reactor.cancel_timer(DECISION_RETRY, self.retry_deadline);
        let delay = elapsed.clamp(Duration::from_millis(250), Duration::from_secs(15));
        self.retry_deadline = Some(reactor.set_timer(DECISION_RETRY, delay));
        true
    }

    /// Puts `result` in force, logs it and reports it to systemd.
    pub fn complete(&mut self, result: Result<Rc<Trust>, TrustError>) {
        let status = journal::log_decision(result.as_deref().map_err(|error| &*error.description));
        let _ = sd_notify::notify(false, &[NotifyState::Status(&status), NotifyState::Ready]);
        if let Ok(trust) = &result {
            self.failing_since = None;
            self.last_positive = Some(trust.clone());
        }
        self.current = Some((result, Instant::now()));
        self.pending_count -= 1;
        self.completed_count += 1;
    }
}
