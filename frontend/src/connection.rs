//! A connection to the process that runs a sandbox: the helper, a session's manager, or a
//! direct backend's supervisor.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ravelin_proto::frame::{self, Reader};
use ravelin_proto::limits::MAX_REPLY_BYTES;
use ravelin_proto::message::Reply;
use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};

use crate::messages::errors::{format_termination, format_unsupported};
use crate::platform::Supervisor;
use crate::wait::Wait;
use crate::{Error, Result};

/// The timeout for a reply. It is long because a helper that has just started attests first.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_IDLE_CONNECTIONS: usize = 64;
/// The limit for all pools together. Each `userns` session has its own.
const MAX_TOTAL_IDLE_CONNECTIONS: usize = 128;

static IDLE_CONNECTION_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A reply, and the descriptors that came with it.
pub type Response = (Reply, Vec<OwnedFd>);

/// Encoded frames, and the descriptors that go with their first byte.
pub type OutgoingFrame<'a> = (&'a [u8], &'a [BorrowedFd<'a>]);

/// One unit of `MAX_TOTAL_IDLE_CONNECTIONS`.
#[derive(Debug)]
struct IdlePermit;

impl IdlePermit {
    fn acquire() -> Option<Self> {
        let increment = |count| (count < MAX_TOTAL_IDLE_CONNECTIONS).then_some(count + 1);
        IDLE_CONNECTION_COUNT.fetch_update(Relaxed, Relaxed, increment).ok().map(|_| Self)
    }
}

impl Drop for IdlePermit {
    fn drop(&mut self) {
        IDLE_CONNECTION_COUNT.fetch_sub(1, Relaxed);
    }
}

/// Idle connections to one endpoint, shared between clones.
#[derive(Clone, Debug, Default)]
pub struct ConnectionPool(Arc<Mutex<Vec<(UnixStream, IdlePermit)>>>);

impl ConnectionPool {
    pub fn take_socket(&self) -> Option<UnixStream> {
        self.lock_sockets().pop().map(|(socket, _)| socket)
    }

    pub fn clear(&self) {
        self.lock_sockets().clear();
    }

    fn add_socket(&self, socket: UnixStream) {
        let mut sockets = self.lock_sockets();
        if sockets.len() < MAX_IDLE_CONNECTIONS {
            sockets.extend(IdlePermit::acquire().map(|permit| (socket, permit)));
        }
    }

    fn lock_sockets(&self) -> MutexGuard<'_, Vec<(UnixStream, IdlePermit)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

enum Peer {
    Endpoint(UnixStream, ConnectionPool),
    Direct(Supervisor),
}

/// Dropping a connection terminates the sandbox that it started.
pub struct Connection {
    peer: Option<Peer>,
    reader: Reader,
    /// Limits the wait for the first reply further than `REPLY_TIMEOUT` does.
    deadline: Option<Instant>,
}

impl Connection {
    pub fn to_endpoint(socket: UnixStream, pool: &ConnectionPool) -> Self {
        Self::new(Peer::Endpoint(socket, pool.clone()))
    }

    pub fn to_supervisor(supervisor: Supervisor) -> Self {
        Self::new(Peer::Direct(supervisor))
    }

    fn new(peer: Peer) -> Self {
        Self {
            peer: Some(peer),
            reader: Reader::new(MAX_REPLY_BYTES).with_descriptors(),
            deadline: None,
        }
    }

    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
    }

    pub async fn send(&self, frames: &[OutgoingFrame<'_>], wait: Wait<'_>) -> io::Result<()> {
        for &(mut bytes, mut fds) in frames {
            while !bytes.is_empty() {
                match frame::try_send(self, bytes, fds) {
                    Ok(sent) => (bytes, fds) = (&bytes[sent..], &[]),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        let deadline = Some(get_reply_deadline(self.deadline));
                        wait.wait_for_events(&[self.as_fd()], PollFlags::OUT, deadline).await?;
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// Returns the next reply if it has been received completely.
    pub fn poll(
        &mut self,
    ) -> std::result::Result<Option<Response>, ravelin_proto::error::ProtocolError> {
        self.reader.poll(get_socket(&self.peer))
    }

    /// Waits for the first reply to a call.
    pub async fn receive_response(
        &mut self,
        wait: Wait<'_>,
    ) -> std::result::Result<Response, ravelin_proto::error::ProtocolError> {
        let deadline = Some(get_reply_deadline(self.deadline));
        loop {
            wait.wait_for_events(&[self.as_fd()], PollFlags::IN, deadline).await?;
            if let Some(response) = self.poll()? {
                return Ok(response);
            }
        }
    }

    /// Closes the connection after its last reply, or returns it to its pool.
    pub fn release(mut self) {
        if let Some(Peer::Endpoint(socket, pool)) = self.peer.take() {
            pool.add_socket(socket);
        }
    }
}

/// Returns when to stop waiting for the peer: after `REPLY_TIMEOUT`, or at `deadline` if that is earlier.
pub fn get_reply_deadline(deadline: Option<Instant>) -> Instant {
    let default_deadline = Instant::now() + REPLY_TIMEOUT;
    deadline.map_or(default_deadline, |deadline| deadline.min(default_deadline))
}

fn get_socket(peer: &Option<Peer>) -> BorrowedFd<'_> {
    match peer.as_ref().expect("only `finish` takes the peer") {
        Peer::Endpoint(socket, _) => socket.as_fd(),
        Peer::Direct(supervisor) => supervisor.as_fd(),
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        get_socket(&self.peer)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Closing is not enough while another thread's fork holds a copy.
        if let Some(Peer::Endpoint(socket, _)) = &self.peer {
            let _ = shutdown(socket, Shutdown::Both);
        }
    }
}

pub fn to_lost_error(error: impl std::error::Error) -> Error {
    Error::Lost(error.to_string())
}

/// Returns the error for a `reply` that the caller did not expect.
pub fn reject_unexpected_reply<T>(reply: Reply) -> Result<T> {
    Err(match reply {
        Reply::Refused(reason) => Error::from_request_error(reason),
        Reply::Lost(reason) => Error::Lost(format_termination(&reason)),
        Reply::Unavailable(reason) => Error::Unenforceable(format_unsupported(&reason)),
        _ => Error::Lost("protocol error: unexpected reply".into()),
    })
}
