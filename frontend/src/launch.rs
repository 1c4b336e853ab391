//! Starts a command on a backend.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use ravelin_proto::limits::{MAX_COMMAND_BYTES, MAX_REQUEST_BYTES};
use ravelin_proto::message::Reply;
use ravelin_proto::request::{self as wire, Request};
use ravelin_proto::session::SessionRequest;

use crate::connection::{Connection, Response, to_lost_error};
use crate::exchange::{Exchange, encode_frame};
use crate::messages::errors::format_unsupported;
use crate::platform::Supervisor;
use crate::wait::Wait;
use crate::{Error, Result, Via};

/// A command that is ready to be sent.
pub struct Launch<'a> {
    pub command: &'a wire::Command,
    pub streams: [BorrowedFd<'a>; 3],
    /// The supervisor's end of the drain socket, for a command in a session.
    pub drain_socket: Option<BorrowedFd<'a>>,
    /// When to stop waiting for the command to start.
    pub deadline: Option<Instant>,
    pub wait: Wait<'a>,
}

impl Launch<'_> {
    /// Starts the command on the first of the direct `backends` that this host supports.
    pub async fn start_direct(
        &self,
        backends: &[Via],
        request: &Request,
    ) -> Result<(Via, Connection, Response)> {
        let mut reasons = Vec::new();
        for &via in backends {
            let supervisor = self.start_supervisor(via, request).await?;
            let mut connection = Connection::to_supervisor(supervisor);
            connection.set_deadline(self.deadline);
            match connection.receive_response(self.wait).await.map_err(to_lost_error)? {
                (Reply::Unavailable(reason), _) => reasons.push(format_unsupported(&reason)),
                response => return Ok((via, connection, response)),
            }
        }
        Err(Error::Unenforceable(reasons.join("; ")))
    }

    async fn start_supervisor(&self, via: Via, request: &Request) -> Result<Supervisor> {
        if !self.wait.is_async() {
            return Supervisor::start(via, request, self.command, self.streams);
        }
        // A fork takes time in proportion to this process's memory. The blocking task may outlive
        // this future, so it owns its arguments.
        let request = request.clone();
        let command = self.command.clone();
        let [stdin, stdout, stderr] = self.streams.map(|stream| stream.try_clone_to_owned());
        let streams = [stdin?, stdout?, stderr?];
        let start =
            move || Supervisor::start(via, &request, &command, streams.each_ref().map(AsFd::as_fd));
        self.wait.run_blocking(start).await?
    }

    /// Sends the command to the helper or a session's manager, preceded by `request` if it needs a new sandbox.
    pub async fn start_via_endpoint(
        &self,
        exchange: Exchange<'_>,
        request: Option<&Request>,
    ) -> Result<(Via, Connection, Response)> {
        let rules = request.map(encode_request).transpose()?.unwrap_or_default();
        let command = match request {
            Some(_) => encode_command(self.command)?,
            None => encode_command(&SessionRequest::Run(self.command))?,
        };
        let fds = Vec::from_iter(self.streams.into_iter().chain(self.drain_socket));
        let overlay_lock = request.and_then(open_overlay_lock);
        let request_fds = Vec::from_iter(overlay_lock.as_ref().map(AsFd::as_fd));
        let via = exchange.endpoint.get_backend();
        let exchange = exchange.with_deadline(self.deadline);
        let (connection, response) =
            exchange.complete(&[(&rules, &request_fds), (&command, &fds)], self.wait).await?;
        Ok((via, connection, response))
    }
}

pub fn encode_request(request: &Request) -> Result<Vec<u8>> {
    encode_frame("the sandbox's rules", request, MAX_REQUEST_BYTES)
}

/// Opens the descriptor to send with `request`, if it has an overlay. If this fails, the helper
/// rejects the request and names the cause.
pub fn open_overlay_lock(request: &Request) -> Option<File> {
    File::options().write(true).open(request.overlay.as_ref()?.get_lock_path()).ok()
}

pub fn encode_command(command: &impl serde::Serialize) -> Result<Vec<u8>> {
    encode_frame("the command and its variables", command, MAX_COMMAND_BYTES)
}
