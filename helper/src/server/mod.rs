//! The event loop. It has one thread, and blocks only in `epoll_wait`.
//!
//! It reads only the small first message of each request. The rest is read by a worker, as the
//! caller. Each component owns its state and queues what concerns another, and the loop routes that.

mod cgroups;
mod connections;
mod decision;
mod egress;
mod health;
mod journal;
mod listener;
mod policy_paths;
mod pool;
mod reactor;
mod requests;
mod sessions;
mod tpm_jobs;
mod worker;
mod workers;

use std::mem;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use ravelin_policy::deny::ResolvedDeny;
use ravelin_proto::error::{
    Context, RequestError, SetupError, Step, TerminationReason, TrustError,
};
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::status::Trust;
use ravelin_proto::worker::HelperMessage;
use ravelin_sys::signals::{self, SignalReceiver};
use ravelin_tpm_protocol::{HelperPaths, Output};
use reactor::{
    DECISION_RETRY, Id, LISTENER, POOL_REFILL, Reactor, SECRET_RETRY, SIGNALS, WATCHDOG,
};
use rustix::event::epoll::EventFlags;
use rustix::process::{Resource, Rlimit, WaitOptions};
use sd_notify::NotifyState;
use tpm_jobs::{JobResult, TpmJob};

use crate::tpm_monitor;

struct Server<'a> {
    reactor: &'a Reactor,
    signals: SignalReceiver,
    listener: listener::Listener,
    connections: connections::Connections<'a>,
    decision: decision::Decision,
    tpm_jobs: tpm_jobs::TpmJobs<'a>,
    workers: workers::Workers<'a>,
    egress_links: egress::EgressLinks<'a>,
    health: health::Health<'a>,
    pool: pool::Pool<'a>,
}

/// Serves callers until SIGTERM or SIGINT.
pub fn run_server(paths: &HelperPaths) -> Result<(), SetupError> {
    let handled_signals = [libc::SIGHUP, libc::SIGTERM, libc::SIGINT, libc::SIGCHLD];
    signals::reset_dispositions();
    signals::block(&handled_signals);
    signals::block(&[libc::SIGPIPE]);
    signals::enable_interruption(libc::SIGALRM);
    let signals = SignalReceiver::new(&handled_signals).context(Step::CreateSignalfd)?;
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context(Step::SetResourceLimit)?;
    tpm_monitor::keep_capabilities_across_exec().context(Step::DropPrivileges)?;
    let reactor = &Reactor::new()?;
    let listener = listener::Listener::open(paths)?;
    reactor.register(&signals, SIGNALS)?;
    reactor.register(&listener, LISTENER)?;
    // Until the first decision, an authorized caller cannot be distinguished from another client.
    let _ = reactor.set_interest(&listener, LISTENER, EventFlags::empty());
    let mut server = Server {
        reactor,
        signals,
        connections: connections::Connections::new(reactor),
        decision: decision::Decision::default(),
        tpm_jobs: tpm_jobs::TpmJobs::new(reactor, paths),
        workers: workers::Workers::new(reactor),
        egress_links: egress::EgressLinks::new(reactor, paths),
        health: health::Health::new(paths),
        pool: pool::Pool::new(reactor, paths.is_dev, listener.file_identity)?,
        listener,
    };
    server.decision.request_update(&mut server.tpm_jobs);
    server.notify_watchdog();
    server.route_queued_work();
    let result = server.run_event_loop();
    server.workers.terminate_all(&mut server.connections);
    result
}

impl Server<'_> {
    fn run_event_loop(&mut self) -> Result<(), SetupError> {
        let mut events = Vec::with_capacity(256);
        loop {
            self.reactor.wait_for_events(&mut events)?;
            // A request that was sent after a reload must not overtake it.
            events.sort_by_key(|event| event.data.u64() != SIGNALS);
            for event in events.drain(..) {
                match event.data.u64() {
                    SIGNALS => {
                        if self.handle_signals().is_break() {
                            return Ok(());
                        }
                    }
                    LISTENER => {
                        if let Some(id) =
                            self.listener.accept().and_then(|socket| self.connections.add(socket))
                        {
                            self.handle_connection_event(id, EventFlags::IN);
                        }
                    }
                    id if self.connections.contains(id) => {
                        self.handle_connection_event(id, event.flags)
                    }
                    id if self.tpm_jobs.is_running(id) => self.tpm_jobs.receive_messages(),
                    id if self.egress_links.contains(id) => self.egress_links.handle_event(id),
                    id => self.workers.receive_messages(id, &mut self.connections),
                }
                self.route_queued_work();
            }
            while let Some(id) = self.reactor.pop_expired_timer() {
                match id {
                    WATCHDOG => self.notify_watchdog(),
                    POOL_REFILL => {
                        if let Ok(trust) = self.decision.get_trust() {
                            self.pool.refill(trust, &mut self.workers);
                        }
                    }
                    DECISION_RETRY => self.decision.request_update(&mut self.tpm_jobs),
                    SECRET_RETRY => self.egress_links.retry_failed_secrets(),
                    id if self.egress_links.contains(id) => self.egress_links.reconnect(id),
                    id if self.tpm_jobs.is_running(id) => self.tpm_jobs.handle_timeout(),
                    id if self.workers.contains(id) => self.workers.handle_timeout(id),
                    id => self.connections.handle_timeout(id, self.decision.is_pending()),
                }
                self.route_queued_work();
            }
        }
    }

    /// Passes on what the components have queued for each other, until nothing is left.
    fn route_queued_work(&mut self) {
        loop {
            if let Some((id, connection)) = self.connections.closed.pop_front() {
                self.decision.deferred_messages.retain(|(sender_id, _)| *sender_id != id);
                if let Some(worker_id) = connection.worker_id {
                    self.workers.handle_disconnect(worker_id, &mut self.connections);
                }
                for worker_id in connection.tied_sessions {
                    self.workers.terminate(worker_id, TerminationReason::CallerDisconnected);
                }
            } else if let Some((job, result)) = self.tpm_jobs.finished.take() {
                self.handle_job_result(job, result);
            } else if let Some((worker_id, secret_names)) = self.workers.egress_requests.pop_front()
            {
                let result = self.egress_links.create_link(worker_id, secret_names);
                let fds = Vec::from_iter(result.iter().flatten().map(AsFd::as_fd));
                let message =
                    HelperMessage::EgressReady(result.as_ref().map(drop).map_err(Clone::clone));
                if self.workers.send_message(worker_id, &message, &fds).is_err() {
                    self.workers.terminate(worker_id, TerminationReason::Killed);
                }
            } else {
                self.enqueue_secret_release();
                self.tpm_jobs.start_next_job(|job| match job {
                    TpmJob::Decide | TpmJob::ListSecrets => true,
                    TpmJob::ReleaseSecrets { recipients, .. } => recipients
                        .iter()
                        .any(|recipient| self.egress_links.contains(recipient.link_id)),
                    TpmJob::Attest { connection_id, .. } => {
                        self.connections.contains(*connection_id)
                    }
                });
                if self.tpm_jobs.finished.is_none() {
                    return;
                }
            }
        }
    }

    /// Queues one TPM job for all the sandboxes whose secrets have just been revoked.
    fn enqueue_secret_release(&mut self) {
        let mut recipients = mem::take(&mut self.egress_links.pending_recipients);
        // A sandbox that is being killed may have rules that the policy no longer allows.
        recipients.retain(|recipient| self.workers.get_live(recipient.worker_id).is_some());
        // A job for one sandbox is queued as its caller's, and a batch as root's.
        let uid = match &recipients[..] {
            [] => return,
            [recipient] => {
                self.workers.get_live(recipient.worker_id).map_or(0, |worker| worker.caller.uid)
            }
            _ => 0,
        };
        if let Ok(trust) = self.decision.get_trust().cloned() {
            self.tpm_jobs.enqueue_job(uid, TpmJob::ReleaseSecrets { recipients, trust });
        }
    }

    fn handle_connection_event(&mut self, id: Id, events: EventFlags) {
        if let Some(message) = self.connections.handle_event(id, events) {
            self.handle_client_message(id, message);
        }
    }

    fn handle_signals(&mut self) -> ControlFlow<()> {
        while let Some(signal) = self.signals.take_signal() {
            match signal {
                libc::SIGHUP => self.decision.request_update(&mut self.tpm_jobs),
                libc::SIGCHLD => {
                    while let Ok(Some((pid, _))) = rustix::process::wait(WaitOptions::NOHANG) {
                        if let Some(id) = self.workers.handle_child_exit(pid, &mut self.connections)
                        {
                            self.handle_client_message(id, ClientMessage::Spawn);
                        }
                    }
                }
                _ => return ControlFlow::Break(()),
            }
        }
        ControlFlow::Continue(())
    }

    fn handle_job_result(&mut self, job: TpmJob, result: JobResult) {
        let get_error = |result: JobResult| {
            result.err().unwrap_or_else(|| tpm_monitor::Error::UnexpectedOutput.into())
        };
        match (job, result) {
            (TpmJob::Decide, Ok((Output::Trust(trust), denies))) => {
                self.apply_decision(Ok(trust.into()), &denies)
            }
            (TpmJob::Decide, result) => self.apply_decision(Err(get_error(result)), &[]),
            (TpmJob::ListSecrets, result) => {
                let names = match result {
                    Ok((Output::SecretNames(names), _)) => Ok(names),
                    result => Err(get_error(result)),
                };
                self.health
                    .store_secret_names(names)
                    .into_iter()
                    .for_each(|id| self.send_status(id));
            }
            (TpmJob::Attest { connection_id, .. }, Ok((Output::Evidence(file), _))) => {
                self.connections.send_reply(connection_id, &Reply::Evidence(file))
            }
            (TpmJob::Attest { connection_id, .. }, result) => {
                self.connections.reject(connection_id, RequestError::Attestation(get_error(result)))
            }
            (TpmJob::ReleaseSecrets { .. }, Ok((Output::SecretsReleased, _))) => {}
            (TpmJob::ReleaseSecrets { recipients, .. }, result) => {
                self.egress_links.handle_release_failure(recipients, get_error(result))
            }
        }
    }

    /// Puts a decision in force, and terminates the sandboxes that it would not authorize. Running
    /// sandboxes survive a transient failure for a grace period.
    fn apply_decision(
        &mut self,
        result: Result<Rc<Trust>, TrustError>,
        denies: &[Option<ResolvedDeny>],
    ) {
        let needs_reauthorization = match &result {
            Ok(trust) => self.decision.is_change(trust),
            Err(error) => {
                !error.is_transient
                    || !self
                        .decision
                        .schedule_retry(self.reactor, self.workers.count_in_use(None) > 0)
            }
        };
        if needs_reauthorization {
            self.pool.flush(&mut self.workers);
            self.workers.reauthorize_all(
                result.as_deref().map(|trust| (trust, denies)),
                &mut self.connections,
            );
            if let Ok(trust) = &result {
                self.pool.cgroups.set_caller_limits(trust.allows.limits);
                self.connections.update_callers(trust);
            }
        }
        self.connections.rejections.trust = result.clone().ok();
        self.decision.complete(result);
        // Before any deferred message is served: the vault may have changed although `result` has not.
        self.egress_links.update_all_secrets();
        let _ = self.reactor.set_interest(&self.listener, LISTENER, EventFlags::IN);
        for (id, message) in mem::take(&mut self.decision.deferred_messages) {
            self.handle_client_message(id, message);
        }
    }

    fn notify_watchdog(&self) {
        let mut timeout_micros = 0;
        if sd_notify::watchdog_enabled(false, &mut timeout_micros) {
            let _ = sd_notify::notify(false, &[NotifyState::Watchdog]);
            self.reactor.set_timer(WATCHDOG, Duration::from_micros(timeout_micros / 3));
        }
    }
}
