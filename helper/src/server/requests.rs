//! Authorizes each client message, and routes it to the component that serves it.

use std::rc::Rc;
use std::time::{Duration, Instant};

use ravelin_policy::authorize::{Caller, authorize_addition, authorize_caller};
use ravelin_proto::error::{Busy, PolicyError, RequestError, SessionError};
use ravelin_proto::limits::{MAX_SANDBOXES_PER_CALLER, MAX_SESSION_NAME_BYTES};
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::status::{Counters, Status, Trust};
use ravelin_proto::worker::HelperMessage;

use super::Server;
use super::reactor::Id;
use super::tpm_jobs::TpmJob;
use super::worker::{Session, State};

impl Server<'_> {
    /// Serves `message` from the connection `id`, or defers it while a decision is pending.
    pub fn handle_client_message(&mut self, id: Id, message: ClientMessage) {
        if self.decision.is_stale() {
            self.decision.request_update(&mut self.tpm_jobs);
        }
        if self.decision.is_pending() {
            self.decision.deferred_messages.push((id, message));
            self.connections.pause(id);
        } else if let Err(error) = self.dispatch_message(id, message) {
            self.connections.reject(id, error);
        }
    }

    fn dispatch_message(&mut self, id: Id, message: ClientMessage) -> Result<(), RequestError> {
        let Some(connection) = self.connections.get_mut(id) else { return Ok(()) };
        let caller = connection.caller.clone();
        if connection.is_sandboxed && message != ClientMessage::Status {
            return Err(PolicyError::SandboxedCaller.into());
        }
        if matches!(
            message,
            ClientMessage::Exec { .. } | ClientMessage::Add { .. } | ClientMessage::List
        ) {
            // The caller may know already that one of these is ready.
            for worker_id in self.workers.get_sessions(caller.uid).list_starting() {
                self.workers.receive_messages(worker_id, &mut self.connections);
            }
        }
        match message {
            ClientMessage::Status => {
                let has_secrets =
                    self.decision.get_trust().is_ok_and(|trust| !trust.allows.secrets.is_empty());
                match has_secrets && self.health.refresh_secret_names(id, &mut self.tpm_jobs) {
                    true => self.connections.pause(id),
                    false => self.send_status(id),
                }
            }
            ClientMessage::Attest { nonce } => {
                let trust = self.get_trust()?;
                if caller.uid != 0 {
                    authorize_caller(&trust, &caller)?;
                }
                self.tpm_jobs.check_rate_limit(caller.uid)?;
                self.connections.pause(id);
                self.tpm_jobs
                    .enqueue_job(caller.uid, TpmJob::Attest { connection_id: id, trust, nonce });
            }
            ClientMessage::Spawn => {
                let (worker_id, is_pooled) =
                    self.assign_worker(id, &caller, HelperMessage::Spawn(id))?;
                self.workers.set_state(
                    worker_id,
                    if is_pooled { State::Dispatched } else { State::Starting(None) },
                );
            }
            ClientMessage::Start { name, idle, tied } => {
                self.start_session(id, &caller, name, idle, tied)?
            }
            ClientMessage::Exec { name } => {
                authorize_caller(&*self.get_trust()?, &caller)?;
                let worker_id = self.workers.get_sessions(caller.uid).find_worker(&name)?;
                self.workers.transfer_connection(
                    worker_id,
                    id,
                    &HelperMessage::Exec(id),
                    &mut self.connections,
                )?;
            }
            ClientMessage::Add { name, addition } => {
                let trust = self.get_trust()?;
                authorize_addition(&trust, &caller, &addition)?;
                let worker_id = self.workers.get_sessions(caller.uid).find_worker(&name)?;
                let message = HelperMessage::Add(id, addition, Some(trust.allows.publish.clone()));
                self.workers.transfer_connection(worker_id, id, &message, &mut self.connections)?;
            }
            ClientMessage::Stop { name } => {
                let worker_id = self.workers.get_sessions(caller.uid).find_worker(&name)?;
                self.connections.pause(id);
                self.workers.stop_session(worker_id, id);
            }
            ClientMessage::List => {
                let sessions = self.workers.get_sessions(caller.uid).list_running();
                self.connections.send_reply(id, &Reply::Sessions(sessions));
            }
            ClientMessage::Signal(_) => {}
            ClientMessage::Reload if caller.uid == 0 => {
                self.decision.request_update(&mut self.tpm_jobs);
                self.handle_client_message(id, ClientMessage::Status);
            }
            ClientMessage::Reload => return Err(PolicyError::RootOnly.into()),
        }
        Ok(())
    }

    fn get_trust(&self) -> Result<Rc<Trust>, RequestError> {
        self.decision.get_trust().cloned().map_err(RequestError::Untrusted)
    }

    fn start_session(
        &mut self,
        id: Id,
        caller: &Caller,
        name: String,
        idle_timeout: Duration,
        is_tied: bool,
    ) -> Result<(), RequestError> {
        if name.is_empty() || name.len() > MAX_SESSION_NAME_BYTES || name.contains(char::is_control)
        {
            return Err(SessionError::InvalidName.into());
        }
        if self.workers.get_sessions(caller.uid).find_worker(&name).is_ok() {
            return Err(SessionError::AlreadyExists(name).into());
        }
        let (worker_id, _) =
            self.assign_worker(id, caller, HelperMessage::Start(id, idle_timeout))?;
        self.workers.set_state(
            worker_id,
            State::Starting(Some(Session { name, created_at: Instant::now() })),
        );
        if let Some(connection) = self.connections.get_mut(id).filter(|_| is_tied) {
            connection
                .tied_sessions
                .retain(|earlier_id| self.workers.get_live(*earlier_id).is_some());
            connection.tied_sessions.push(worker_id);
        }
        Ok(())
    }

    /// Transfers the connection `id` to an unused worker. Returns that worker, and whether it came
    /// from the pool.
    fn assign_worker(
        &mut self,
        id: Id,
        caller: &Caller,
        message: HelperMessage,
    ) -> Result<(Id, bool), RequestError> {
        let trust = self.get_trust()?;
        authorize_caller(&trust, caller)?;
        if self.workers.count_in_use(Some(caller.uid)) >= MAX_SANDBOXES_PER_CALLER {
            return Err(Busy::Sandboxes(MAX_SANDBOXES_PER_CALLER).into());
        }
        self.pool.acquire_worker(&trust, caller, &mut self.workers, |workers, worker_id| {
            workers.transfer_connection(worker_id, id, &message, &mut self.connections)
        })
    }

    pub fn send_status(&mut self, id: Id) {
        let trust = self
            .decision
            .get_trust()
            .map(|trust| Trust::clone(trust))
            .map_err(|error| error.description);
        let problems = trust
            .iter()
            .flat_map(|trust| self.health.find_problems(&trust.allows, &self.pool.cgroups))
            .collect();
        let counters = Counters {
            spawns: self.workers.spawn_count,
            refusals: self.connections.rejections.total_count,
            decisions: self.decision.completed_count,
            sandboxes: self.workers.count_in_use(None) as u64,
        };
        self.connections
            .send_reply(id, &Reply::Status(Status { trust, counters, problems }.into()));
    }
}
