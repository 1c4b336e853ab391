//! The socket of the helper or of a `userns` session's manager, and the idle connections to it.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::connection::{Connection, ConnectionPool, get_reply_deadline};
use crate::platform::SessionDirectory;
use crate::wait::Wait;
use crate::{Error, Result, Via, platform};

pub const DEFAULT_SOCKET_PATH: &str = "/run/ravelin.sock";
/// The kernel signals no event when a full listen backlog has space again.
const CONNECT_RETRY_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub enum Address {
    /// Has the socket's path, if the caller specified one.
    Helper(Option<PathBuf>),
    /// The manager of the session with this name.
    Manager(SessionDirectory, String),
}

#[derive(Debug)]
pub struct Endpoint {
    pub address: Address,
    pub pool: ConnectionPool,
}

impl Endpoint {
    pub fn new(address: Address) -> Self {
        Self { address, pool: ConnectionPool::default() }
    }

    pub fn get_helper_path(&self) -> &Path {
        match &self.address {
            Address::Helper(Some(path)) => path,
            _ => Path::new(DEFAULT_SOCKET_PATH),
        }
    }

    pub fn get_backend(&self) -> Via {
        match self.address {
            Address::Helper(_) => Via::Helper,
            Address::Manager(..) => Via::Userns,
        }
    }

    /// Returns an idle connection, or else a new one. Waits while the listen backlog is full.
    pub async fn connect(&self, wait: Wait<'_>, deadline: Option<Instant>) -> Result<Connection> {
        let deadline = get_reply_deadline(deadline);
        loop {
            match self.try_connect() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result.map_err(|cause| self.build_unreachable_error(cause)),
            }
            let now = Instant::now();
            if now >= deadline {
                return Err(self.build_unreachable_error(io::ErrorKind::TimedOut.into()));
            }
            wait.wait_until_readable(&[], Some(now + CONNECT_RETRY_INTERVAL)).await?;
        }
    }

    /// Like [`connect`](Self::connect), but fails with `WouldBlock` instead of waiting.
    pub fn try_connect(&self) -> io::Result<Connection> {
        let socket = self.pool.take_socket().map_or_else(|| self.open_socket(), Ok)?;
        Ok(Connection::to_endpoint(socket, &self.pool))
    }

    /// Connects a new socket, and checks its peer.
    fn open_socket(&self) -> io::Result<UnixStream> {
        if let Address::Manager(directory, name) = &self.address {
            return directory.connect(name);
        }
        let socket = platform::connect_nonblocking(self.get_helper_path())?;
        match platform::get_peer_uid(&socket)? {
            0 => Ok(socket),
            uid => Err(io::Error::other(format!("uid {uid} serves that socket, not root"))),
        }
    }

    pub fn build_unreachable_error(&self, cause: io::Error) -> Error {
        match &self.address {
            Address::Helper(_) => Error::NoHelper { socket: self.get_helper_path().into(), cause },
            Address::Manager(directory, name) => {
                Error::from_request_error(directory.explain_error(name, cause))
            }
        }
    }
}
