//! The calls that need the init's state. The supervisor that receives one forwards it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_proto::error::{Context, ProtocolError, RequestError, SessionError, Step};
use ravelin_proto::frame;
use ravelin_proto::message::Reply;
use ravelin_proto::session::{Addition, ControlRequest};
use ravelin_proto::worker::{ConnectionId, MAX_MESSAGE_BYTES, WorkerMessage};
use serde::{Deserialize, Serialize};

use super::detached::{Condition, DetachedTable};
use super::pool::SupervisorPool;
use crate::backend::connection::ClientConnection;
use crate::sandbox::Sandbox;

/// From a supervisor to the init. Each is small enough for one write, so they do not interleave.
#[derive(Deserialize, Serialize)]
pub enum SupervisorMessage {
    /// It has received a call, and no longer reads the helper's channel.
    Busy,
    /// It could serve another call.
    Standby,
    /// Comes with the client's connection, as its last descriptor.
    Request(ConnectionId, InitRequest),
}

#[derive(Deserialize, Serialize)]
pub enum InitRequest {
    Control(ControlRequest),
    /// Has the ports from which a free one is chosen, if the policy limits them.
    Add(Addition, Option<Vec<u16>>),
    /// Comes with a socket to the command's supervisor, and the read end of its output.
    Detach {
        command_line: String,
        log_bytes: usize,
    },
}

/// Sends `request`, the client's connection and `fds` to the `init`, which replies to the client.
pub fn forward_request(
    init: BorrowedFd,
    connection: &ClientConnection,
    request: InitRequest,
    fds: &[BorrowedFd],
) -> Result<(), RequestError> {
    let fds = [fds, &[connection.client.as_fd()]].concat();
    Ok(frame::send(init, &SupervisorMessage::Request(connection.id, request), &fds)
        .context(Step::ContactWorker)?)
}

/// Handles the next message from a supervisor of `pool`. Returns `None` if there is no valid one.
pub fn handle_message<'a>(
    sandbox: &Sandbox,
    helper: BorrowedFd<'a>,
    pool: &mut SupervisorPool,
    table: &mut DetachedTable<'a>,
) -> Option<()> {
    let (message, mut fds) = frame::receive(&*pool, MAX_MESSAGE_BYTES).ok()?;
    let (id, request) = match message {
        SupervisorMessage::Request(id, request) => (id, request),
        SupervisorMessage::Busy => {
            pool.replace_reader();
            return Some(());
        }
        SupervisorMessage::Standby => {
            pool.add_standby();
            return Some(());
        }
    };
    let connection = ClientConnection { helper, client: fds.pop()?, id };
    match request {
        InitRequest::Control(request) => serve_control(sandbox, connection, request, table),
        InitRequest::Add(addition, free_ports) => {
            let egress = sandbox.egress().ok_or(SessionError::NoEgress.into());
            match egress.and_then(|egress| egress.add_rule(addition, free_ports)) {
                Ok(added) => {
                    let port = if let Addition::Port(port) = added { Some(port) } else { None };
                    let reply = Reply::Ports(Vec::from_iter(port));
                    connection.finish_call(&WorkerMessage::Added(id, added), &reply);
                }
                Err(error) => connection.reject(error),
            }
        }
        InitRequest::Detach { command_line, log_bytes } => {
            let added = match <[OwnedFd; 2]>::try_from(fds) {
                Ok([supervisor, pipe]) => {
                    table.add_command(command_line, log_bytes, supervisor, pipe)
                }
                Err(_) => Err(ProtocolError::Malformed.into()),
            };
            match added {
                Ok(id) => table.add_waiter(id, connection, Condition::Start),
                Err(error) => connection.reject(error),
            }
        }
    }
    Some(())
}

fn serve_control<'a>(
    sandbox: &Sandbox,
    connection: ClientConnection<'a>,
    request: ControlRequest,
    table: &mut DetachedTable<'a>,
) {
    let result = match request {
        ControlRequest::ReadLog { id, offset, follows } => {
            return table.add_waiter(id, connection, Condition::Output { offset, follows });
        }
        ControlRequest::Wait { id } => return table.add_waiter(id, connection, Condition::Exit),
        ControlRequest::Signal { id, signal } => {
            table.send_signal(id, signal).map(|()| Reply::Done)
        }
        ControlRequest::ListDetached => Ok(Reply::Detached(table.list_commands())),
        ControlRequest::ListPorts => Ok(Reply::Ports(sandbox.list_ports())),
    };
    connection.send_result(result);
}
