//! The table of workers: transfers connections to them, handles their messages, and terminates them.

use std::collections::{HashMap, VecDeque};
use std::io::ErrorKind;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use ravelin_policy::authorize::authorize_addition;
use ravelin_policy::deny::ResolvedDeny;
use ravelin_policy::reauthorize::reauthorize_request;
use ravelin_proto::error::{
    Busy, Context, ProtocolError, RequestError, Revocation, SetupError, Step, TerminationReason,
    TrustError,
};
use ravelin_proto::frame;
use ravelin_proto::limits::WORKER_EXIT_TIMEOUT;
use ravelin_proto::message::Reply;
use ravelin_proto::outcome::{Outcome, Usage};
use ravelin_proto::session::Addition;
use ravelin_proto::status::Trust;
use ravelin_proto::worker::{HelperMessage, WorkerMessage};
use ravelin_sandbox::backend::helper::build_killed_reply;
use ravelin_sandbox::namespaces::{create_user_namespace, map_caller};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::connections::Connections;
use super::journal;
use super::reactor::{Id, Reactor};
use super::sessions::{SessionHistory, Sessions};
use super::worker::{State, Termination, Worker};

pub struct Workers<'a> {
    reactor: &'a Reactor,
    by_id: HashMap<Id, Worker>,
    ids_by_pid: HashMap<Pid, Id>,
    history: SessionHistory,
    /// The last positive decision that the running sandboxes were checked against.
    latest_trust: Option<Trust>,
    /// The requests for egress that the server has not handled yet, each with its secrets' names.
    pub egress_requests: VecDeque<(Id, Vec<String>)>,
    pub spawn_count: u64,
}

impl<'a> Workers<'a> {
    pub fn new(reactor: &'a Reactor) -> Self {
        Self {
            reactor,
            by_id: HashMap::new(),
            ids_by_pid: HashMap::new(),
            history: SessionHistory::default(),
            latest_trust: None,
            egress_requests: VecDeque::new(),
            spawn_count: 0,
        }
    }

    /// Returns the worker `id`, unless it has been killed or reaped.
    pub fn get_live(&self, id: Id) -> Option<&Worker> {
        self.by_id.get(&id).filter(|worker| worker.termination.is_none())
    }

    pub fn get_sessions(&self, uid: u32) -> Sessions<'_> {
        Sessions { uid, workers: &self.by_id, history: &self.history }
    }

    /// Counts the sandboxes of `uid`, or of every caller.
    pub fn count_in_use(&self, uid: Option<u32>) -> usize {
        let is_counted =
            |worker: &&Worker| worker.is_in_use() && uid.is_none_or(|uid| worker.caller.uid == uid);
        self.by_id.values().filter(is_counted).count()
    }

    pub fn add(&mut self, id: Id, worker: Worker) -> Result<(), SetupError> {
        let result = self.reactor.register(&worker.channel, id);
        self.ids_by_pid.extend(worker.pid.map(|pid| (pid, id)));
        self.by_id.insert(id, worker);
        result.inspect_err(|_| self.terminate(id, TerminationReason::Killed))
    }

    pub fn set_state(&mut self, id: Id, state: State) {
        self.by_id.entry(id).and_modify(|worker| worker.state = state);
    }

    pub fn send_message(
        &self,
        id: Id,
        message: &HelperMessage,
        fds: &[BorrowedFd],
    ) -> Result<(), RequestError> {
        let worker = self.by_id.get(&id).ok_or(ProtocolError::Closed)?;
        frame::try_send(&worker.channel, &frame::encode(message), fds)
            .context(Step::ContactWorker)?;
        Ok(())
    }

    /// Sends `message` and the connection's socket to the worker `id`, and stops reading from it.
    pub fn transfer_connection(
        &mut self,
        id: Id,
        connection_id: Id,
        message: &HelperMessage,
        connections: &mut Connections,
    ) -> Result<(), RequestError> {
        let connection = connections.get_mut(connection_id).ok_or(ProtocolError::Closed)?;
        if self.by_id.get(&id).is_some_and(|worker| matches!(worker.state, State::Starting(_))) {
            return Err(Busy::SessionStarting.into());
        }
        self.send_message(id, message, &[connection.socket.as_fd()])?;
        connection.worker_id = Some(id);
        self.by_id.entry(id).and_modify(|worker| worker.connection_ids.push(connection_id));
        connections.pause(connection_id);
        Ok(())
    }

    /// Handles every complete message from the worker `id`.
    pub fn receive_messages(&mut self, id: Id, connections: &mut Connections) {
        while let Some(worker) = self.by_id.get_mut(&id) {
            let is_dispatched = matches!(worker.state, State::Dispatched);
            match worker.reader.poll(&worker.channel) {
                Ok(Some((message, _))) => {
                    if is_dispatched {
                        worker.state = State::Starting(None);
                    }
                    self.handle_message(id, message, connections);
                }
                Ok(None) => return,
                Err(error) => {
                    // ECONNRESET means that the worker exited with data unread.
                    if is_dispatched
                        && matches!(error, ProtocolError::Io(error) if error.kind() == ErrorKind::ConnectionReset)
                    {
                        worker.state = State::Undelivered;
                    }
                    worker.kill();
                    return self.reactor.deregister(&worker.channel);
                }
            }
        }
    }

    fn handle_message(&mut self, id: Id, message: WorkerMessage, connections: &mut Connections) {
        let Some(worker) = self.by_id.get_mut(&id) else { return };
        match message {
            WorkerMessage::SetupFailed if matches!(worker.state, State::Idle) => {
                self.terminate(id, TerminationReason::Killed)
            }
            WorkerMessage::Idle if worker.connection_ids.is_empty() => {
                self.terminate(id, TerminationReason::Idle)
            }
            WorkerMessage::ConnectEgress(secret_names) => {
                self.egress_requests.push_back((id, secret_names))
            }
            WorkerMessage::CreateUserNamespace if worker.get_summary().is_none() => {
                #[allow(unsafe_code)]
                // SAFETY: the helper has one thread, and reaps every child.
                let result = unsafe { create_user_namespace(&worker.caller) };
                self.send_user_namespace(id, result.map(Some))
            }
            WorkerMessage::MapUser(uid, gid) if worker.get_summary().is_none() => {
                let Some(pid) = worker.pid else { return };
                let result = map_caller(pid, &worker.caller, Some((uid, gid)));
                self.send_user_namespace(id, result.map(|()| None))
            }
            WorkerMessage::Authorized(summary) => {
                worker.state = match mem::take(&mut worker.state) {
                    State::Starting(session) | State::Running(_, session) => {
                        State::Running(summary, session)
                    }
                    state => state,
                }
            }
            WorkerMessage::Released(connection_id)
                if release_connection(worker, connection_id, connections) =>
            {
                connections.resume(connection_id)
            }
            WorkerMessage::Exited(connection_id, result)
                if release_connection(worker, connection_id, connections) =>
            {
                connections.resume(connection_id);
                self.spawn_count += 1;
                log_spawn(worker, result.as_ref().map(|(outcome, usage)| (outcome, *usage)));
            }
            WorkerMessage::Added(connection_id, addition)
                if release_connection(worker, connection_id, connections) =>
            {
                connections.resume(connection_id);
                self.record_addition(id, addition);
            }
            WorkerMessage::DetachedStarting => worker.detached_count += 1,
            WorkerMessage::DetachedExited(result) if worker.detached_count > 0 => {
                worker.detached_count -= 1;
                if let Some(result) = result {
                    self.spawn_count += 1;
                    log_spawn(worker, result.as_ref().map(|(outcome, usage)| (outcome, *usage)));
                }
            }
            WorkerMessage::Rejected(connection_id, error)
                if release_connection(worker, connection_id, connections) =>
            {
                connections.reject(connection_id, error);
                if worker.get_summary().is_none() {
                    self.terminate(id, TerminationReason::Killed);
                }
            }
            _ => {}
        }
    }

    /// Logs `addition`, and adds it to the rules that a later policy is checked against.
    fn record_addition(&mut self, id: Id, addition: Addition) {
        let Some(worker) = self.by_id.get_mut(&id) else { return };
        let State::Running(summary, Some(session)) = &mut worker.state else { return };
        let trust = self.latest_trust.as_ref().unwrap_or(&worker.trust);
        journal::log_addition(&worker.caller, trust, &session.name, &addition);
        // The policy may have changed since the addition was authorized.
        match authorize_addition(trust, &worker.caller, &addition) {
            Ok(()) => summary.add_rule(addition),
            Err(error) => self.terminate(id, TerminationReason::Revoked(error.into())),
        }
    }

    fn send_user_namespace(&mut self, id: Id, result: Result<Option<OwnedFd>, SetupError>) {
        let fds = Vec::from_iter(result.iter().flatten().map(AsFd::as_fd));
        let status = result.as_ref().map(drop).map_err(Clone::clone);
        if self.send_message(id, &HelperMessage::UserNamespaceReady(status), &fds).is_err() {
            self.terminate(id, TerminationReason::Killed);
        }
    }

    pub fn contains(&self, id: Id) -> bool {
        self.by_id.contains_key(&id)
    }

    /// Kills the worker `id`, which has not exited within [`WORKER_EXIT_TIMEOUT`].
    pub fn handle_timeout(&self, id: Id) {
        self.by_id.get(&id).into_iter().for_each(Worker::kill);
    }

    /// Terminates the worker `id`. Its connections get `reason` once it has been reaped.
    pub fn terminate(&mut self, id: Id, reason: TerminationReason) {
        if let Some(worker) = self.by_id.get_mut(&id) {
            worker.termination.get_or_insert(Termination { reason, stop_requester: None });
            if worker.request_exit() {
                self.reactor.set_timer(id, WORKER_EXIT_TIMEOUT);
            }
        }
    }

    /// Terminates the live session `id`, and replies to `requester` once it has been reaped.
    pub fn stop_session(&mut self, id: Id, requester: Id) {
        if let Some(worker) = self.by_id.get_mut(&id) {
            worker.termination = Some(Termination {
                reason: TerminationReason::Stopped,
                stop_requester: Some(requester),
            });
            if worker.request_exit() {
                self.reactor.set_timer(id, WORKER_EXIT_TIMEOUT);
            }
        }
    }

    /// Kills the worker `id`, whose client has disconnected, unless it is a running session. There
    /// each command's supervisor detects the disconnection itself.
    pub fn handle_disconnect(&mut self, id: Id, connections: &mut Connections) {
        // The client may have left after a reply whose message to the helper is still unread.
        self.receive_messages(id, connections);
        if self
            .by_id
            .get(&id)
            .is_some_and(|worker| !matches!(worker.state, State::Running(_, Some(_))))
        {
            self.terminate(id, TerminationReason::CallerDisconnected);
        }
    }

    /// Terminates each sandbox that `decision` would not authorize.
    pub fn reauthorize_all(
        &mut self,
        decision: Result<(&Trust, &[Option<ResolvedDeny>]), &TrustError>,
        connections: &mut Connections,
    ) {
        if let Ok((trust, _)) = decision {
            self.latest_trust = Some(trust.clone());
        }
        for id in Vec::from_iter(self.by_id.keys().copied()) {
            self.receive_messages(id, connections);
            let worker = &self.by_id[&id];
            let result = match (decision, worker.get_summary()) {
                (Err(error), _) => Err(Revocation::Untrusted(error.clone())),
                (Ok((trust, denies)), Some(summary)) => {
                    reauthorize_request(&worker.trust, trust, denies, &worker.caller, summary)
                }
                // A certificate renewal changes no grant, so a starting sandbox may continue.
                (Ok((trust, _)), None) if is_same_except_expiries(&worker.trust, trust) => Ok(()),
                (Ok(_), None) => Err(Revocation::StillStarting),
            };
            if let Err(revocation) = result {
                self.terminate(id, TerminationReason::Revoked(revocation));
            }
        }
    }

    /// Releases the connections and the cgroup of the reaped worker `pid`. Returns a connection
    /// whose command it never read, which needs another worker.
    pub fn handle_child_exit(&mut self, pid: Pid, connections: &mut Connections) -> Option<Id> {
        let id = self.ids_by_pid.remove(&pid)?;
        self.by_id.get_mut(&id)?.pid = None;
        self.receive_messages(id, connections);
        let mut worker = self.by_id.remove(&id)?;
        self.reactor.deregister(&worker.channel);
        if let (State::Undelivered, &[connection_id], None) =
            (&worker.state, &worker.connection_ids[..], &worker.termination)
        {
            release_connection(&mut worker, connection_id, connections);
            return Some(connection_id);
        }
        let kill_reason = worker.get_kill_reason().cloned();
        let open_oom_counter = |worker: &Worker| {
            worker.cgroup.as_ref().map(|cgroup| cgroup.leaf.open_oom_counter()).unwrap_or_default()
        };
        for connection_id in worker.connection_ids.clone() {
            let reply = match kill_reason
                .clone()
                .map_or_else(|| build_killed_reply(&open_oom_counter(&worker)), Reply::Lost)
            {
                // A worker sends its summary before it starts any command.
                Reply::Lost(reason) if worker.get_summary().is_none() => {
                    Reply::Refused(reason.into())
                }
                reply => reply,
            };
            match &reply {
                Reply::Exited(report) => log_spawn(&worker, Ok((&report.outcome, report.usage))),
                Reply::Lost(reason) => log_spawn(&worker, Err(reason)),
                _ => {}
            }
            self.spawn_count += u64::from(matches!(reply, Reply::Exited(_) | Reply::Lost(_)));
            release_connection(&mut worker, connection_id, connections);
            connections.send_reply(connection_id, &reply);
            connections.close(connection_id);
        }
        if let State::Running(_, Some(session)) = &worker.state {
            let reason =
                kill_reason.unwrap_or_else(|| match open_oom_counter(&worker).read_kill_count() {
                    0 => TerminationReason::Killed,
                    _ => TerminationReason::OutOfMemory,
                });
            (0..worker.detached_count).for_each(|_| log_spawn(&worker, Err(&reason)));
            self.spawn_count += worker.detached_count as u64;
            self.history.record(worker.caller.uid, session.name.clone(), reason);
        }
        // The cgroup is removed before `stop` returns.
        drop(worker.cgroup);
        connections.send_reply(worker.termination?.stop_requester?, &Reply::Done);
        None
    }

    /// Terminates and reaps every worker.
    pub fn terminate_all(&mut self, connections: &mut Connections) {
        let ids_by_pid = self.ids_by_pid.clone();
        ids_by_pid.values().for_each(|id| self.terminate(*id, TerminationReason::HelperStopped));
        let deadline = Instant::now() + WORKER_EXIT_TIMEOUT;
        for (pid, id) in ids_by_pid {
            // Its channel hangs up when it exits.
            let mut poll_fds = [PollFd::new(&self.by_id[&id].channel, PollFlags::empty())];
            let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
            let _ = poll(&mut poll_fds, timeout.ok().as_ref());
            self.handle_timeout(id);
            let _ = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
            self.handle_child_exit(pid, connections);
        }
    }
}

/// Takes a connection back from `worker`. Returns false if `worker` did not have it.
fn release_connection(
    worker: &mut Worker,
    connection_id: Id,
    connections: &mut Connections,
) -> bool {
    let Some(index) = worker.connection_ids.iter().position(|id| *id == connection_id) else {
        return false;
    };
    worker.connection_ids.swap_remove(index);
    if let Some(connection) = connections.get_mut(connection_id) {
        connection.worker_id = None;
    }
    true
}

fn log_spawn(worker: &Worker, result: Result<(&Outcome, Usage), &TerminationReason>) {
    let session_name = worker.get_session().map(|session| &*session.name);
    journal::log_spawn(&worker.caller, &worker.trust, session_name, worker.get_summary(), result);
}

fn is_same_except_expiries(old: &Trust, new: &Trust) -> bool {
    *old == Trust { expiries: old.expiries.clone(), ..new.clone() }
}
