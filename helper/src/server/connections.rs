//! Client connections: their credentials, their quotas and their non-blocking I/O.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ravelin_policy::authorize::{Caller, authorize_caller};
use ravelin_proto::error::{Busy, Context, ProtocolError, RequestError, Step};
use ravelin_proto::frame::{self, Reader};
use ravelin_proto::limits::{MAX_CALL_BYTES, MAX_CONNECTIONS_PER_CALLER};
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::status::Trust;
use ravelin_sys::socket::{get_peer_credentials, get_peer_groups};
use rustix::event::epoll::EventFlags;
use rustix::net::Shutdown;

use super::journal::RejectionLog;
use super::listener::send_rejection;
use super::reactor::{Id, Reactor};

/// The total for clients that may only request status, however many uids they have. One more closes
/// the oldest.
const MAX_UNAUTHORIZED_CONNECTIONS: usize = 2048;
const MAX_CONNECTIONS_PER_UNAUTHORIZED_UID: usize = 256;
const UNAUTHORIZED_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connection {
    pub socket: OwnedFd,
    pub caller: Caller,
    pub is_sandboxed: bool,
    /// The worker that it has been transferred to.
    pub worker_id: Option<Id>,
    /// The sessions that terminate when it closes.
    pub tied_sessions: Vec<Id>,
    /// When it is closed if its client is still unauthorized.
    deadline: Option<Instant>,
    reader: Reader,
    unsent: Vec<u8>,
    interest: EventFlags,
}

pub struct Connections<'a> {
    reactor: &'a Reactor,
    by_id: HashMap<Id, Connection>,
    counts_by_uid: HashMap<u32, usize>,
    /// The connections of clients that the policy does not list, oldest first.
    unauthorized_ids: BTreeSet<Id>,
    /// The last positive decision, which lists the callers even while the machine is untrusted.
    last_trust: Option<Rc<Trust>>,
    /// The closed connections that the server has not handled yet.
    pub closed: VecDeque<(Id, Connection)>,
    pub rejections: RejectionLog,
}

impl<'a> Connections<'a> {
    pub fn new(reactor: &'a Reactor) -> Self {
        Self {
            reactor,
            by_id: HashMap::new(),
            counts_by_uid: HashMap::new(),
            unauthorized_ids: BTreeSet::new(),
            last_trust: None,
            closed: VecDeque::new(),
            rejections: RejectionLog::default(),
        }
    }

    pub fn contains(&self, id: Id) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut Connection> {
        self.by_id.get_mut(&id)
    }

    /// Lifts the limits on unauthorized clients from the callers that `trust` lists.
    pub fn update_callers(&mut self, trust: &Rc<Trust>) {
        self.unauthorized_ids.retain(|id| authorize_caller(trust, &self.by_id[id].caller).is_err());
        self.last_trust = Some(trust.clone());
    }

    /// Adds an accepted `socket`, or rejects it and returns `None`.
    pub fn add(&mut self, socket: OwnedFd) -> Option<Id> {
        let id = self.reactor.allocate_id();
        let (caller, pid, is_authorized) = self
            .register_socket(id, &socket)
            .map_err(|error| send_rejection(&socket, error))
            .ok()?;
        *self.counts_by_uid.entry(caller.uid).or_default() += 1;
        self.unauthorized_ids.extend((!is_authorized).then_some(id));
        if self.unauthorized_ids.len() > MAX_UNAUTHORIZED_CONNECTIONS
            && let Some(&oldest) = self.unauthorized_ids.first()
        {
            self.close(oldest);
        }
        let connection = Connection {
            socket,
            caller,
            is_sandboxed: ravelin_sandbox::marker::is_sandboxed(pid),
            worker_id: None,
            tied_sessions: Vec::new(),
            deadline: (!is_authorized).then(|| self.reactor.set_timer(id, UNAUTHORIZED_TIMEOUT)),
            reader: Reader::new(MAX_CALL_BYTES),
            unsent: Vec::new(),
            interest: EventFlags::IN,
        };
        self.by_id.insert(id, connection);
        Some(id)
    }

    /// Returns the peer's credentials, its process id, and whether the policy lists it.
    fn register_socket(
        &self,
        id: Id,
        socket: &OwnedFd,
    ) -> Result<(Caller, i32, bool), RequestError> {
        let peer = get_peer_credentials(socket.as_fd()).context(Step::IdentifyCaller)?;
        let groups = get_peer_groups(socket.as_fd()).context(Step::IdentifyCaller)?;
        let caller = Caller { uid: peer.uid(), gid: peer.gid(), groups };
        let is_authorized = caller.uid == 0
            || self
                .last_trust
                .as_ref()
                .is_some_and(|trust| authorize_caller(trust, &caller).is_ok());
        let limit = if is_authorized {
            MAX_CONNECTIONS_PER_CALLER
        } else {
            MAX_CONNECTIONS_PER_UNAUTHORIZED_UID
        };
        if self.counts_by_uid.get(&caller.uid) >= Some(&limit) {
            return Err(Busy::Connections(limit).into());
        }
        self.reactor.register(socket, id)?;
        Ok((caller, peer.pid(), is_authorized))
    }

    /// Closes `id` if its client is unauthorized, unless a pending decision could authorize it.
    pub fn handle_timeout(&mut self, id: Id, is_decision_pending: bool) {
        if let Some(connection) = self.by_id.get_mut(&id).filter(|_| is_decision_pending) {
            connection.deadline = Some(self.reactor.set_timer(id, UNAUTHORIZED_TIMEOUT));
        } else if self.unauthorized_ids.contains(&id) {
            self.close(id);
        }
    }

    /// Performs the I/O that `events` allow, and returns a message if one is complete.
    pub fn handle_event(&mut self, id: Id, events: EventFlags) -> Option<ClientMessage> {
        let connection = self.by_id.get_mut(&id)?;
        if events.intersects(EventFlags::HUP | EventFlags::ERR) {
            self.close(id);
        } else if connection.interest == EventFlags::OUT {
            self.flush(id);
        } else if connection.interest == EventFlags::IN {
            match connection.reader.poll(&connection.socket) {
                Ok(None | Some((ClientMessage::Signal(_), _))) => {}
                Ok(Some((message, _))) => return Some(message),
                Err(ProtocolError::Closed | ProtocolError::Io(_)) => self.close(id),
                Err(error) => self.reject(id, error.into()),
            }
        }
        None
    }

    /// Stops reading from `id` until it is resumed or gets a reply. A hang-up is still detected.
    pub fn pause(&mut self, id: Id) {
        self.set_interest(id, EventFlags::empty());
    }

    pub fn resume(&mut self, id: Id) {
        self.set_interest(id, EventFlags::IN);
    }

    fn set_interest(&mut self, id: Id, interest: EventFlags) {
        if let Some(connection) = self.by_id.get_mut(&id)
            && std::mem::replace(&mut connection.interest, interest) != interest
            && self.reactor.set_interest(&connection.socket, id, interest).is_err()
        {
            self.close(id);
        }
    }

    pub fn send_reply(&mut self, id: Id, reply: &Reply) {
        if let Some(connection) = self.by_id.get_mut(&id) {
            connection.unsent = frame::encode(reply);
            self.flush(id);
        }
    }

    fn flush(&mut self, id: Id) {
        let Some(Connection { socket, unsent, .. }) = self.by_id.get_mut(&id) else { return };
        match frame::try_send(socket, unsent, &[]) {
            Ok(sent_count) => *unsent = unsent.split_off(sent_count),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => return self.close(id),
        }
        let interest = if unsent.is_empty() { EventFlags::IN } else { EventFlags::OUT };
        self.set_interest(id, interest);
    }

    /// Logs `error`, sends it to the client and closes the connection.
    pub fn reject(&mut self, id: Id, error: RequestError) {
        let Some(connection) = self.by_id.get(&id) else { return };
        self.rejections.record(&connection.caller, &error.to_string());
        send_rejection(&connection.socket, error);
        self.close(id);
    }

    pub fn close(&mut self, id: Id) {
        let Some(connection) = self.by_id.remove(&id) else { return };
        self.reactor.deregister(&connection.socket);
        self.reactor.cancel_timer(id, connection.deadline);
        let _ = rustix::net::shutdown(&connection.socket, Shutdown::Both);
        self.counts_by_uid.entry(connection.caller.uid).and_modify(|count| *count -= 1);
        self.counts_by_uid.retain(|_, count| *count > 0);
        self.unauthorized_ids.remove(&id);
        self.closed.push_back((id, connection));
    }
}
