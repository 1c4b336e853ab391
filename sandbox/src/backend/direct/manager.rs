//! The manager of a `userns` session, which does for that one session what the helper does for its
//! own: it accepts clients, passes their connections to the init, and terminates it.
//!
//! It is the init's parent. It stays outside the sandbox, where it can identify its peers.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::time::{Duration, Instant};

use ravelin_proto::error::{
    Busy, Context, ProtocolError, RequestError, SessionError, SetupError, Step, TerminationReason,
};
use ravelin_proto::frame::{self, Reader};
use ravelin_proto::limits::{
    MAX_CALL_BYTES, MAX_CONNECTIONS_PER_CALLER, MAX_REPLY_BYTES, WORKER_EXIT_TIMEOUT,
};
use ravelin_proto::message::{ClientMessage, Listing, Reply};
use ravelin_proto::worker::{ConnectionId, HelperMessage, MAX_MESSAGE_BYTES, WorkerMessage};
use ravelin_sys::signals::SignalReceiver;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};
use rustix::process::{Pid, Signal, WaitOptions, kill_process};
use serde::{Deserialize, Serialize};

use super::directory::{Registration, SessionDirectory};
use super::process::wait_for_process;
use crate::cgroup::OomCounter;
use crate::marker::is_unsandboxed_peer;
use crate::supervisor::build_killed_reply;

/// How often to check that the socket is still in place. Inotify allows a user only 128 instances.
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SessionOptions {
    pub directory: SessionDirectory,
    pub name: String,
    pub idle_timeout: Duration,
    /// Whether the session is terminated when its caller disconnects.
    pub is_tied: bool,
}

struct Client {
    socket: OwnedFd,
    reader: Reader,
    /// Whether the session has the connection, so that this process must not read it.
    is_transferred: bool,
}

pub struct Manager<'a> {
    options: &'a SessionOptions,
    caller: BorrowedFd<'a>,
    /// `None` if it could not be created. The reason is then on `channel`.
    init: Option<Pid>,
    /// The init's first frame is a [`Reply`] for the caller. Every later one is a [`WorkerMessage`].
    channel: OwnedFd,
    reader: Reader,
    oom_counter: OomCounter,
    created_at: Instant,
    clients: BTreeMap<ConnectionId, Client>,
    last_id: ConnectionId,
    stop_requester: Option<OwnedFd>,
}

impl<'a> Manager<'a> {
    pub fn new(
        options: &'a SessionOptions,
        caller: BorrowedFd<'a>,
        init: Option<Pid>,
        channel: OwnedFd,
        oom_counter: OomCounter,
    ) -> Self {
        Self {
            options,
            caller,
            init,
            channel,
            reader: Reader::new(MAX_MESSAGE_BYTES),
            oom_counter,
            created_at: Instant::now(),
            clients: BTreeMap::new(),
            last_id: 0,
            stop_requester: None,
        }
    }

    /// Runs the session until it has terminated. If it does not start, returns the caller's reply.
    pub fn run(mut self, registration: Registration) -> Option<Reply> {
        let reply = self.wait_for_start().unwrap_or_else(|reason| Reply::Refused(reason.into()));
        if !matches!(reply, Reply::Ready(_)) {
            self.reap_init();
            registration.release(None);
            return Some(reply);
        }
        let reason = match frame::send(self.caller, &reply, &[]) {
            Ok(()) => self.serve_clients(&registration),
            Err(_) => TerminationReason::CallerDisconnected,
        };
        registration.release(Some(&reason));
        self.terminate_session(reason);
        None
    }

    fn wait_for_start(&self) -> Result<Reply, TerminationReason> {
        let mut poll_fds = [
            PollFd::new(&self.channel, PollFlags::IN),
            PollFd::from_borrowed_fd(self.caller, PollFlags::RDHUP),
        ];
        wait_for_events(&mut poll_fds, None)?;
        if !poll_fds[1].revents().is_empty() {
            return Err(TerminationReason::CallerDisconnected);
        }
        let received = frame::receive(&self.channel, MAX_REPLY_BYTES);
        received.map(|(reply, _)| reply).map_err(|_| self.get_kill_reason())
    }

    /// Returns why the init exited without being asked to.
    fn get_kill_reason(&self) -> TerminationReason {
        match self.oom_counter.read_kill_count() {
            0 => TerminationReason::Killed,
            _ => TerminationReason::OutOfMemory,
        }
    }

    /// Returns why the session must be terminated.
    fn serve_clients(&mut self, registration: &Registration) -> TerminationReason {
        let signals = match SignalReceiver::new(&[libc::SIGHUP, libc::SIGINT, libc::SIGTERM]) {
            Ok(signals) => signals,
            Err(errno) => {
                let step = Step::CreateSignalfd;
                return SetupError { step, path: None, errno: errno.into() }.into();
            }
        };
        let mut next_check = Instant::now() + SOCKET_CHECK_INTERVAL;
        loop {
            if let Err(reason) = self.poll_once(registration, &signals, next_check) {
                return reason;
            }
            if next_check <= Instant::now() {
                // Nobody could list or stop the session any more.
                if !registration.is_reachable() {
                    return TerminationReason::SocketRemoved;
                }
                next_check = Instant::now() + SOCKET_CHECK_INTERVAL;
            }
        }
    }

    fn poll_once(
        &mut self,
        registration: &Registration,
        signals: &SignalReceiver,
        deadline: Instant,
    ) -> Result<(), TerminationReason> {
        let clients = self.clients.iter().filter(|(_, client)| !client.is_transferred);
        let fds = [self.channel.as_fd(), registration.as_fd(), signals.as_fd()].into_iter();
        let fds = fds.chain(clients.clone().map(|(_, client)| client.socket.as_fd()));
        let tie = self.options.is_tied.then(|| PollFd::new(&self.caller, PollFlags::RDHUP));
        let poll_fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let mut poll_fds = Vec::from_iter(poll_fds.chain(tie));
        wait_for_events(&mut poll_fds, Some(deadline))?;
        let mut events = poll_fds.iter().map(|fd| !fd.revents().is_empty());
        let [has_message, has_connection, has_signal] =
            [(); 3].map(|()| events.next() == Some(true));
        let ready_ids =
            Vec::from_iter(clients.map(|(id, _)| *id).filter(|_| events.next() == Some(true)));
        if events.next() == Some(true) {
            return Err(TerminationReason::CallerDisconnected);
        }
        if has_signal {
            return Err(TerminationReason::Stopped);
        }
        while has_message && let Some(message) = self.receive_message()? {
            self.handle_worker_message(message)?;
        }
        let new_id = has_connection.then(|| self.accept_client(registration)).flatten();
        ready_ids.into_iter().chain(new_id).try_for_each(|id| self.read_client(id))
    }

    fn receive_message(&mut self) -> Result<Option<WorkerMessage>, TerminationReason> {
        let received = self.reader.poll(&self.channel).map_err(|_| self.get_kill_reason())?;
        Ok(received.map(|(message, _)| message))
    }

    fn handle_worker_message(&mut self, message: WorkerMessage) -> Result<(), TerminationReason> {
        match message {
            WorkerMessage::Idle if self.count_commands() == 0 => {
                return Err(TerminationReason::Idle);
            }
            WorkerMessage::Exited(id, _)
            | WorkerMessage::Released(id)
            | WorkerMessage::Added(id, _) => {
                self.clients.entry(id).and_modify(|client| client.is_transferred = false);
            }
            WorkerMessage::Rejected(id, error) => self.close_client(id, &Reply::Refused(error)),
            _ => {}
        }
        Ok(())
    }

    fn count_commands(&self) -> usize {
        self.clients.values().filter(|client| client.is_transferred).count()
    }

    fn accept_client(&mut self, registration: &Registration) -> Option<ConnectionId> {
        let socket = match accept_with(registration, SocketFlags::CLOEXEC) {
            Ok(socket) => socket,
            Err(Errno::AGAIN) => return None,
            Err(_) => {
                std::thread::sleep(ACCEPT_RETRY_DELAY);
                return None;
            }
        };
        let error: RequestError = if !is_unsandboxed_peer(socket.as_fd()) {
            SessionError::UntrustedPeer.into()
        } else if self.clients.len() >= MAX_CONNECTIONS_PER_CALLER {
            Busy::Connections(MAX_CONNECTIONS_PER_CALLER).into()
        } else {
            self.last_id += 1;
            let reader = Reader::new(MAX_CALL_BYTES);
            self.clients.insert(self.last_id, Client { socket, reader, is_transferred: false });
            return Some(self.last_id);
        };
        send_last_reply(socket, &Reply::Refused(error));
        None
    }

    fn read_client(&mut self, id: ConnectionId) -> Result<(), TerminationReason> {
        let Some(client) = self.clients.get_mut(&id) else { return Ok(()) };
        let error: RequestError = match client.reader.poll(&client.socket) {
            Ok(None | Some((ClientMessage::Signal(_), _))) => return Ok(()),
            // Whoever can write to the directory can give this socket another session's name.
            Ok(Some((
                ClientMessage::Exec { name }
                | ClientMessage::Stop { name }
                | ClientMessage::Add { name, .. },
                _,
            ))) if name != self.options.name => SessionError::NotFound(name).into(),
            Ok(Some((message @ (ClientMessage::Exec { .. } | ClientMessage::Add { .. }), _))) => {
                let message = frame::encode(&match message {
                    ClientMessage::Add { addition, .. } => HelperMessage::Add(id, addition, None),
                    _ => HelperMessage::Exec(id),
                });
                let sent = frame::try_send(&self.channel, &message, &[client.socket.as_fd()]);
                client.is_transferred = sent.is_ok();
                let Err(error) = sent.context(Step::ContactWorker) else { return Ok(()) };
                error.into()
            }
            Ok(Some((ClientMessage::Stop { .. }, _))) => {
                self.stop_requester = self.clients.remove(&id).map(|client| client.socket);
                return Err(TerminationReason::Stopped);
            }
            Ok(Some((ClientMessage::List, _))) => {
                self.send_listing(id);
                return Ok(());
            }
            Ok(Some(_)) => ProtocolError::UnexpectedMessage.into(),
            Err(error) => error.into(),
        };
        self.close_client(id, &Reply::Refused(error));
        Ok(())
    }

    fn send_listing(&self, id: ConnectionId) {
        let reply = Reply::Sessions(vec![Listing {
            name: self.options.name.clone(),
            age: self.created_at.elapsed(),
            commands: self.count_commands() as u32,
        }]);
        let _ = frame::try_send(&self.clients[&id].socket, &frame::encode(&reply), &[]);
    }

    fn close_client(&mut self, id: ConnectionId, reply: &Reply) {
        if let Some(client) = self.clients.remove(&id) {
            send_last_reply(client.socket, reply);
        }
    }

    /// Lets the supervisors kill their commands and check their files, and then kills the init.
    fn terminate_session(mut self, reason: TerminationReason) {
        self.clients.retain(|_, client| client.is_transferred);
        let _ = shutdown(&self.channel, Shutdown::Write);
        let _ = self.init.map(|pid| kill_process(pid, Signal::CONT));
        let deadline = Instant::now() + WORKER_EXIT_TIMEOUT;
        while Instant::now() < deadline {
            match self.receive_message() {
                Ok(Some(message)) => drop(self.handle_worker_message(message)),
                Ok(None) => {
                    let mut poll_fds = [PollFd::new(&self.channel, PollFlags::IN)];
                    let _ = wait_for_events(&mut poll_fds, Some(deadline));
                }
                Err(_) => break,
            }
        }
        self.reap_init();
        let reply = match reason {
            TerminationReason::OutOfMemory => build_killed_reply(&self.oom_counter),
            reason => Reply::Lost(reason),
        };
        for client in self.clients.into_values().filter(|client| client.is_transferred) {
            send_last_reply(client.socket, &reply);
        }
        if let Some(socket) = self.stop_requester {
            let _ = frame::try_send(&socket, &frame::encode(&Reply::Done), &[]);
            // It stays open until this process has removed the cgroup and exited.
            let _ = socket.into_raw_fd();
        }
    }

    fn reap_init(&mut self) {
        if let Some(pid) = self.init.take() {
            let _ = kill_process(pid, Signal::KILL);
            let _ = wait_for_process(pid, WaitOptions::empty());
        }
    }
}

fn wait_for_events(poll_fds: &mut [PollFd], deadline: Option<Instant>) -> Result<(), SetupError> {
    let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let timeout = time_left.and_then(|time_left| Timespec::try_from(time_left).ok());
    retry_on_intr(|| poll(poll_fds, timeout.as_ref())).map(drop).context(Step::Poll)
}

fn send_last_reply(socket: OwnedFd, reply: &Reply) {
    let _ = frame::try_send(&socket, &frame::encode(reply), &[]);
    // A supervisor may still have a duplicate.
    let _ = shutdown(&socket, Shutdown::Both);
}
