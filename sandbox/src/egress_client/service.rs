//! The connection to the egress process, which is re-established through the helper if it closes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use ravelin_proto::egress::{
    AdditionResponse, EgressMessage, MAX_FRAME_BYTES, OpenRequest, OpenResponse, OpenedNetwork,
    Reconnect,
};
use ravelin_proto::error::{EgressError, ProtocolError};
use ravelin_proto::frame;
use ravelin_proto::session::Addition;
use ravelin_sys::socket::create_stream_pair;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_acceptconn};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send};

use super::reports::ReportFds;
use super::sockets;

/// Longer than egress waits for a slow TPM to unseal the secrets.
const OPEN_TIMEOUT: Duration = Duration::from_secs(70);
/// For sending `OpenRequest` again. It is short because the init is supervising commands by then.
const REOPEN_TIMEOUT: Duration = Duration::from_secs(1);
const ADDITION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Service {
    /// Watches `stream` while there is one, and otherwise `Handoff::reconnect`.
    epoll: OwnedFd,
    stream: Mutex<Option<OwnedFd>>,
    /// Dropped after `start` if there is no helper, so that the sockets close with egress.
    handoff: Option<Handoff>,
}

/// What each new egress process is given. The sockets cannot be bound again without capabilities.
#[derive(Debug)]
struct Handoff {
    request: Mutex<OpenRequest>,
    listener: OwnedFd,
    dns: OwnedFd,
    report_fds: ReportFds,
    /// Only egress reads or writes this file.
    state_file: Option<OwnedFd>,
    reconnect: Option<OwnedFd>,
}

impl Handoff {
    fn lock_request(&self) -> MutexGuard<'_, OpenRequest> {
        self.request.lock().expect("the lock is not poisoned")
    }

    fn send_open(
        &self,
        stream: &OwnedFd,
        secret_updates: Option<OwnedFd>,
        timeout: Duration,
    ) -> std::io::Result<()> {
        for direction in [Timeout::Send, Timeout::Recv] {
            set_socket_timeout(stream, direction, Some(timeout))?;
        }
        let required = [&self.listener, &self.dns].into_iter().chain(&self.report_fds.sandbox);
        let optional = [&self.state_file, &self.report_fds.registrations, &secret_updates];
        let fds: Vec<_> = required.chain(optional.into_iter().flatten()).map(AsFd::as_fd).collect();
        frame::send(stream, &*self.lock_request(), &fds)
    }
}

impl Service {
    pub fn new(
        request: OpenRequest,
        report_fds: ReportFds,
        reconnect: Option<OwnedFd>,
    ) -> Result<Self, Errno> {
        let create_state_file = || memfd_create("ravelin-egress-state", MemfdFlags::CLOEXEC);
        let handoff = Handoff {
            listener: sockets::bind_proxy_listener()?,
            dns: sockets::bind_dns_socket()?,
            state_file: request.has_state_file.then(create_state_file).transpose()?,
            request: Mutex::new(request),
            report_fds,
            reconnect,
        };
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, stream: Mutex::new(None), handoff: Some(handoff) })
    }

    /// Sends the first `OpenRequest` on `stream`, and waits for the response if it needs one.
    pub fn start(
        &mut self,
        stream: OwnedFd,
        secret_updates: Option<OwnedFd>,
    ) -> Result<OpenResponse, ProtocolError> {
        let handoff = self.handoff.take().ok_or(ProtocolError::Closed)?;
        handoff.send_open(&stream, secret_updates, OPEN_TIMEOUT)?;
        let needs_response = handoff.lock_request().needs_response();
        let response: OpenResponse = if needs_response {
            frame::receive(&stream, MAX_FRAME_BYTES)?.0
        } else {
            Ok(OpenedNetwork::default())
        };
        self.watch_fd(&stream).map_err(std::io::Error::from)?;
        self.stream = Mutex::new(Some(stream));
        handoff.lock_request().is_reconnect = true;
        if let Ok(opened) = &response {
            handoff.lock_request().publish = opened.ports.clone();
        }
        self.handoff = handoff.reconnect.is_some().then_some(handoff);
        Ok(response)
    }

    /// Makes egress apply `addition`, and returns it with its host port as bound.
    pub fn send_addition(
        &self,
        addition: Addition,
        free_ports: Option<Vec<u16>>,
    ) -> Result<Addition, EgressError> {
        let stream = self.stream.lock().expect("the lock is not poisoned");
        let stream = stream.as_ref().ok_or(EgressError::NoResponse(ProtocolError::Closed))?;
        let exchange = || -> Result<AdditionResponse, ProtocolError> {
            let (socket, egress_end) = create_stream_pair().map_err(std::io::Error::from)?;
            set_socket_timeout(&socket, Timeout::Recv, Some(ADDITION_TIMEOUT))
                .map_err(std::io::Error::from)?;
            frame::send(
                stream,
                &EgressMessage::Add { addition, free_ports },
                &[egress_end.as_fd()],
            )?;
            drop(egress_end);
            Ok(frame::receive(&socket, MAX_FRAME_BYTES)?.0)
        };
        let added = exchange().map_err(|error| {
            // Otherwise a slow egress could still apply a rule that nothing has recorded.
            let _ = rustix::net::shutdown(stream, rustix::net::Shutdown::Both);
            EgressError::NoResponse(error)
        })??;
        if let Some(handoff) = &self.handoff {
            match &added {
                Addition::Net(rule) => handoff.lock_request().rules.push(rule.clone()),
                Addition::Port(rule) => handoff.lock_request().publish.push(*rule),
            }
        }
        Ok(added)
    }

    pub fn get_listener(&self) -> Option<BorrowedFd<'_>> {
        self.handoff.as_ref().map(|handoff| handoff.listener.as_fd())
    }

    /// The listener's state is shared with every fork, so a supervisor can call this too.
    pub fn is_suspended(&self) -> bool {
        self.get_listener().is_some_and(|listener| socket_acceptconn(listener) == Ok(false))
    }

    /// Returns false if no further event can come.
    pub fn handle_event(&self) -> bool {
        let mut stream = self.stream.lock().expect("the lock is not poisoned");
        if stream.as_ref().is_some_and(send_requested_sockets) {
            return true;
        }
        let Some(handoff @ Handoff { reconnect: Some(reconnect), .. }) = &self.handoff else {
            return false;
        };
        let result = match stream.take() {
            Some(closed) => self.request_reconnect(closed, reconnect),
            None => self.receive_stream(handoff, reconnect).map(|received| *stream = received),
        };
        result.inspect_err(|_| sockets::suspend(&handoff.listener, &handoff.dns)).is_ok()
    }

    fn request_reconnect(&self, closed: OwnedFd, reconnect: &OwnedFd) -> Result<(), Errno> {
        epoll::delete(&self.epoll, closed)?;
        self.watch_fd(reconnect)?;
        send(reconnect, &[0], SendFlags::NOSIGNAL).map(drop)
    }

    /// Handles one `Reconnect` from the helper. Returns the new stream to egress, if it has one.
    fn receive_stream(
        &self,
        handoff: &Handoff,
        reconnect: &OwnedFd,
    ) -> Result<Option<OwnedFd>, Errno> {
        let (response, fds) = frame::receive(reconnect, 1).or(Err(Errno::PIPE))?;
        let mut fds = fds.into_iter();
        let (Reconnect::Connected, Some(stream)) = (response, fds.next()) else {
            sockets::suspend(&handoff.listener, &handoff.dns);
            return Ok(None);
        };
        sockets::resume(&handoff.listener, &handoff.dns)?;
        if handoff.send_open(&stream, fds.next(), REOPEN_TIMEOUT).is_err() {
            return send(reconnect, &[0], SendFlags::NOSIGNAL).map(|_| None);
        }
        epoll::delete(&self.epoll, reconnect)?;
        self.watch_fd(&stream).map(|()| Some(stream))
    }

    fn watch_fd(&self, fd: &OwnedFd) -> Result<(), Errno> {
        epoll::add(&self.epoll, fd, EventData::new_u64(0), EventFlags::IN)
    }
}

impl AsFd for Service {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// Creates the sockets that egress has requested on `stream`. Returns false if `stream` is closed.
fn send_requested_sockets(stream: &OwnedFd) -> bool {
    let request_count = match recv(stream, &mut [0; 64], RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN | Errno::INTR) => return true,
        Ok((0, _)) | Err(_) => return false,
        Ok((request_count, _)) => request_count,
    };
    for _ in 0..request_count {
        let created: Vec<_> = [AddressFamily::INET, AddressFamily::INET6]
            .into_iter()
            .map_while(|family| sockets::create_socket(family, SocketType::STREAM).ok())
            .collect();
        let fds: Vec<_> = created.iter().map(AsFd::as_fd).collect();
        // If the send buffer is full, that one inbound connection times out.
        let _ = frame::try_send(stream, &frame::encode(&EgressMessage::Sockets), &fds);
    }
    true
}
