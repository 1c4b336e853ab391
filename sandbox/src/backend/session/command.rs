//! The supervisor of one command in a session.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_proto::error::{Context, ProtocolError, RequestError, Step};
use ravelin_proto::frame;
use ravelin_proto::limits::MAX_COMMAND_BYTES;
use ravelin_proto::message::Reply;
use ravelin_proto::request::Command;
use ravelin_proto::session::SessionRequest;
use ravelin_proto::worker::{HelperMessage, MAX_MESSAGE_BYTES};
use ravelin_sys::socket::create_stream_pair;
use rustix::pipe::{PipeFlags, pipe_with};

use super::control::{InitRequest, forward_request};
use crate::backend::connection::ClientConnection;
use crate::sandbox::Sandbox;
use crate::supervisor::drain::OutputDrain;
use crate::supervisor::streams::Streams;
use crate::supervisor::{Lifetime, Supervisor};

const MAX_COMMAND_LINE_BYTES: usize = 256;

/// A client's connection, and the request that came with it if the client sends none.
pub type Call<'a> = (ClientConnection<'a>, Option<InitRequest>);

/// Waits for the next call from the `helper`.
pub fn receive_call(helper: BorrowedFd<'_>) -> Option<Call<'_>> {
    let (message, mut fds) = frame::receive(helper, MAX_MESSAGE_BYTES).ok()?;
    let (id, request) = match message {
        HelperMessage::Exec(id) => (id, None),
        HelperMessage::Add(id, addition, ports) => (id, Some(InitRequest::Add(addition, ports))),
        _ => return None,
    };
    Some((ClientConnection { helper, client: fds.pop()?, id }, request))
}

/// The state of a supervisor that has served a call.
pub enum Completion {
    /// It is as it was before the call.
    Reusable,
    Finished,
    /// Only terminating the whole session can remove processes that survived SIGKILL.
    HasSurvivors,
}

/// Serves one call, and then its command's background processes.
pub fn serve_call(sandbox: &Sandbox, init: BorrowedFd, (connection, request): Call) -> Completion {
    let forward = |request| forward_request(init, &connection, request, &[]).map(|()| None);
    let serve_request = || match frame::receive(&connection.client, MAX_COMMAND_BYTES)? {
        (SessionRequest::Run(command), fds) => {
            run_command(sandbox, &connection, &command, fds).map(Some)
        }
        (SessionRequest::Detach { command, log_bytes }, _) => {
            let supervisor = run_detached(sandbox, init, &connection, &command, log_bytes)?;
            Ok(Some(ExitedCommand { supervisor, drain: None, allows_reuse: false }))
        }
        (SessionRequest::Control(request), _) => forward(InitRequest::Control(request)),
    };
    let result = request.map_or_else(serve_request, forward);
    let result = result.map_err(|error| connection.reject(error));
    drop(connection);
    match result {
        Ok(None) => Completion::Reusable,
        Ok(Some(ExitedCommand { supervisor: Some(supervisor), drain, allows_reuse })) => {
            if supervisor.has_survivors() {
                return Completion::HasSurvivors;
            } else if allows_reuse && supervisor.is_reusable() {
                return Completion::Reusable;
            }
            supervisor.serve_background_processes(drain);
            Completion::Finished
        }
        Ok(Some(_)) | Err(()) => Completion::Finished,
    }
}

struct ExitedCommand<'a> {
    /// `None` if the command was not started.
    supervisor: Option<Supervisor<'a>>,
    drain: Option<OutputDrain>,
    allows_reuse: bool,
}

fn run_command<'a>(
    sandbox: &'a Sandbox,
    connection: &ClientConnection<'a>,
    command: &Command,
    mut fds: Vec<OwnedFd>,
) -> Result<ExitedCommand<'a>, RequestError> {
    // The drain socket follows the three standard streams.
    let drain_socket = if fds.len() == 4 { fds.pop() } else { None };
    let drain = drain_socket.map(OutputDrain::new).transpose().context(Step::Poll)?;
    let streams = Streams::new(fds, command.terminal)?;
    let client = connection.client.as_fd();
    let mut supervisor = Supervisor::start(sandbox, Lifetime::Session, client, command, streams)?;
    supervisor.watch_helper(connection.helper);
    connection.send_exit(supervisor.wait_for_exit(client));
    // A terminal becomes this process's controlling one, and a file call starts a thread.
    let allows_reuse = command.terminal.is_none() && !command.serves_files;
    Ok(ExitedCommand { supervisor: Some(supervisor), drain, allows_reuse })
}

/// Runs `command` with the init as its client. Returns `None` if it was not started, which the init
/// then reports.
fn run_detached<'a>(
    sandbox: &'a Sandbox,
    init: BorrowedFd,
    connection: &ClientConnection<'a>,
    command: &Command,
    log_bytes: usize,
) -> Result<Option<Supervisor<'a>>, RequestError> {
    if command.terminal.is_some() {
        return Err(ProtocolError::UnexpectedMessage.into());
    }
    let (socket, init_end) = create_stream_pair().context(Step::CreateSocketPair)?;
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).context(Step::CreatePipe)?;
    let input = File::open("/dev/null").context_path(Step::OpenPath, "/dev/null")?;
    let fds = vec![input.into(), writer.try_clone().context(Step::DuplicateFd)?, writer];
    let streams = Streams::new(fds, None)?;
    let request = InitRequest::Detach { command_line: format_command_line(command), log_bytes };
    forward_request(init, connection, request, &[init_end.as_fd(), reader.as_fd()])?;
    drop((init_end, reader));
    if frame::receive::<()>(&socket, 0).is_err() {
        return Ok(None);
    }
    let send_reply = |reply| drop(frame::send(&socket, &reply, &[]));
    let started = Supervisor::start(sandbox, Lifetime::Session, socket.as_fd(), command, streams);
    let Ok(mut supervisor) = started.map_err(|error| send_reply(Reply::Refused(error))) else {
        return Ok(None);
    };
    supervisor.watch_helper(connection.helper);
    let is_running = supervisor.get_outcome().is_none();
    if is_running {
        send_reply(Reply::Done);
    }
    send_reply(supervisor.wait_for_exit(socket.as_fd()).map_or_else(Reply::Lost, Reply::Exited));
    if !is_running {
        send_reply(Reply::Done);
    }
    Ok(Some(supervisor))
}

fn format_command_line(command: &Command) -> String {
    let arguments = command.argv.iter().enumerate().flat_map(|(index, argument)| {
        (index > 0).then_some(&b' ').into_iter().chain(argument.to_bytes())
    });
    String::from_utf8_lossy(&Vec::from_iter(arguments.copied().take(MAX_COMMAND_LINE_BYTES))).into()
}
