//! The init's table of detached commands. To the supervisor of such a command, the init is the client.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use ravelin_proto::enforcement::EnforcementReport;
use ravelin_proto::error::{Busy, Context, RequestError, SessionError, Step, TerminationReason};
use ravelin_proto::frame::{self, Reader};
use ravelin_proto::limits::{MAX_DETACHED_COMMANDS, MAX_LOG_BYTES, MAX_REPLY_BYTES};
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::outcome::{ExitReport, Outcome};
use ravelin_proto::session::DetachedListing;
use ravelin_proto::worker::WorkerMessage;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, ioctl_fionbio};

use super::log::Log;
use crate::backend::connection::ClientConnection;

const READ_BYTES: usize = 64 << 10;
/// The maximum capacity of a pipe.
const MAX_PIPE_BYTES: usize = 1 << 20;

/// What a client is waiting for.
#[derive(Clone, Copy)]
pub enum Condition {
    /// The supervisor's `Done`, which follows `Started` and, if the program could not be executed,
    /// `Exited`.
    Start,
    /// Output after this offset. If not `follows`, it does not wait for any.
    Output {
        offset: u64,
        follows: bool,
    },
    Exit,
}

struct DetachedCommand<'a> {
    command_line: String,
    created_at: Instant,
    /// `None` once the supervisor has closed it.
    supervisor: Option<OwnedFd>,
    reader: Reader,
    /// The read end of the command's output, until its EOF.
    pipe: Option<OwnedFd>,
    log: Log,
    report: EnforcementReport,
    has_started: bool,
    result: Option<Result<ExitReport, TerminationReason>>,
    waiters: Vec<(ClientConnection<'a>, Condition)>,
}

pub struct DetachedTable<'a> {
    helper: BorrowedFd<'a>,
    commands: BTreeMap<u64, DetachedCommand<'a>>,
    last_id: u64,
}

impl<'a> DetachedTable<'a> {
    pub fn new(helper: BorrowedFd<'a>) -> Self {
        Self { helper, commands: BTreeMap::new(), last_id: 0 }
    }

    /// Adds a command, and tells its `supervisor` to start it. Returns its id.
    pub fn add_command(
        &mut self,
        command_line: String,
        log_bytes: usize,
        supervisor: OwnedFd,
        pipe: OwnedFd,
    ) -> Result<u64, RequestError> {
        if self.commands.len() >= MAX_DETACHED_COMMANDS {
            let mut commands = self.commands.iter();
            let oldest = commands.find(|(_, command)| command.is_removable()).map(|(id, _)| *id);
            self.commands.remove(&oldest.ok_or(Busy::DetachedCommands)?);
        }
        let log = Log::new(log_bytes.clamp(1, MAX_LOG_BYTES)).context(Step::RedirectStreams)?;
        ioctl_fionbio(&pipe, true).context(Step::RedirectStreams)?;
        frame::send(&supervisor, &(), &[]).context(Step::ContactWorker)?;
        // The helper logs the command even if the session terminates before it has been reported.
        let _ = frame::send(self.helper, &WorkerMessage::DetachedStarting, &[]);
        let command = DetachedCommand {
            command_line,
            created_at: Instant::now(),
            supervisor: Some(supervisor),
            reader: Reader::new(MAX_REPLY_BYTES).with_descriptors(),
            pipe: Some(pipe),
            log,
            report: EnforcementReport::default(),
            has_started: false,
            result: None,
            waiters: Vec::new(),
        };
        self.last_id += 1;
        self.commands.insert(self.last_id, command);
        Ok(self.last_id)
    }

    pub fn list_commands(&self) -> Vec<DetachedListing> {
        let started = self.commands.iter().filter(|(_, command)| command.has_started);
        started.map(|(id, command)| command.build_listing(*id)).collect()
    }

    pub fn send_signal(&self, id: u64, signal: i32) -> Result<(), RequestError> {
        let command = self.commands.get(&id).ok_or(SessionError::UnknownCommand(id))?;
        let Some(supervisor) = command.supervisor.as_ref().filter(|_| command.result.is_none())
        else {
            return Ok(());
        };
        match frame::try_send(supervisor, &frame::encode(&ClientMessage::Signal(signal)), &[]) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            result => Ok(result.map(drop).context(Step::ContactWorker)?),
        }
    }

    /// Replies to `connection` once `condition` holds for the command `id`.
    pub fn add_waiter(&mut self, id: u64, connection: ClientConnection<'a>, condition: Condition) {
        let Some(command) = self.commands.get_mut(&id) else {
            return connection.reject(SessionError::UnknownCommand(id).into());
        };
        if let Some(result) = command.build_reply(id, condition) {
            return connection.send_result(result);
        }
        if !matches!(condition, Condition::Start) {
            let _ = frame::send(&connection.client, &Reply::Pending, &[]);
        }
        command.waiters.push((connection, condition));
    }

    /// Lists the events that [`handle_events`](Self::handle_events) handles.
    pub fn list_poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.commands.values().flat_map(DetachedCommand::list_poll_fds)
    }

    /// `events` has an item for each of [`list_poll_fds`](Self::list_poll_fds).
    pub fn handle_events(&mut self, mut events: impl Iterator<Item = bool>) {
        let mut take_event = |is_polled: bool| is_polled && events.next() == Some(true);
        let mut rejected_ids = Vec::new();
        for (id, command) in &mut self.commands {
            let has_reply = take_event(command.supervisor.is_some());
            let has_output = take_event(command.pipe.is_some());
            let disconnected = command.waiters.extract_if(.., |_| take_event(true));
            disconnected.for_each(|(connection, _)| connection.send_result(Ok(Reply::Done)));
            if has_output {
                command.read_output(READ_BYTES);
            }
            if has_reply && let Err(error) = command.receive_replies(self.helper) {
                command.waiters.drain(..).for_each(|(waiter, _)| waiter.reject(error.clone()));
                rejected_ids.push(*id);
            }
            for (connection, condition) in std::mem::take(&mut command.waiters) {
                match command.build_reply(*id, condition) {
                    Some(result) => connection.send_result(result),
                    None => command.waiters.push((connection, condition)),
                }
            }
        }
        self.commands.retain(|id, _| !rejected_ids.contains(id));
    }
}

impl DetachedCommand<'_> {
    /// Closing the pipe of a background process would kill it with `SIGPIPE`.
    fn is_removable(&self) -> bool {
        self.result.is_some() && self.pipe.is_none() && self.waiters.is_empty()
    }

    fn list_poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sources = self.supervisor.iter().chain(&self.pipe);
        let waiters = self.waiters.iter().map(|(connection, _)| &connection.client);
        sources
            .map(|fd| PollFd::new(fd, PollFlags::IN))
            .chain(waiters.map(|fd| PollFd::new(fd, PollFlags::RDHUP)))
    }

    fn build_listing(&self, id: u64) -> DetachedListing {
        // A supervisor that fails kills its command.
        let get_outcome = |result: &Result<ExitReport, _>| {
            result.as_ref().map_or(Outcome::Signaled(libc::SIGKILL), |exit| exit.outcome.clone())
        };
        DetachedListing {
            id,
            command_line: self.command_line.clone(),
            age: self.created_at.elapsed(),
            outcome: self.result.as_ref().map(get_outcome),
        }
    }

    /// Returns `None` while `condition` does not hold.
    fn build_reply(&self, id: u64, condition: Condition) -> Option<Result<Reply, RequestError>> {
        let has_exited = self.result.is_some();
        Some(Ok(match condition {
            Condition::Start => {
                self.has_started.then(|| Reply::Detached(vec![self.build_listing(id)]))?
            }
            Condition::Output { offset, follows } => {
                if follows && !has_exited && offset >= self.log.get_end_offset() {
                    return None;
                }
                let chunk = self.log.read_chunk(offset, has_exited).context(Step::InspectStream);
                return Some(chunk.map(Reply::Log).map_err(Into::into));
            }
            Condition::Exit => match self.result.clone()? {
                Ok(exit) => Reply::DetachedExit(Box::new((self.report.clone(), exit))),
                Err(reason) => Reply::Lost(reason),
            },
        }))
    }

    /// Moves up to about `max_bytes` from the pipe to the log.
    fn read_output(&mut self, max_bytes: usize) {
        let mut buffer = [MaybeUninit::uninit(); READ_BYTES];
        let mut total_bytes = 0;
        while let Some(pipe) = self.pipe.as_ref().filter(|_| total_bytes < max_bytes) {
            match rustix::io::read(pipe, &mut buffer) {
                Err(Errno::AGAIN | Errno::INTR) => return,
                Ok((bytes, _)) if !bytes.is_empty() && self.log.append(bytes).is_ok() => {
                    total_bytes += bytes.len()
                }
                // After a failure to log, the writer gets `EPIPE` rather than losing output unseen.
                _ => self.pipe = None,
            }
        }
    }

    /// Fails if the command was not started.
    fn receive_replies(&mut self, helper: BorrowedFd) -> Result<(), RequestError> {
        while let Some(supervisor) = &self.supervisor {
            let result = match self.reader.poll(supervisor.as_fd()) {
                Ok(None) => break,
                Ok(Some((Reply::Refused(error), _))) => {
                    let _ = frame::send(helper, &WorkerMessage::DetachedExited(None), &[]);
                    return Err(error);
                }
                Ok(Some((Reply::Started(report), _))) => {
                    self.report = report;
                    continue;
                }
                Ok(Some((Reply::Done, _))) => {
                    self.has_started = true;
                    continue;
                }
                Ok(Some((Reply::Exited(exit), _))) => Ok(exit),
                Ok(Some((Reply::Lost(reason), _))) => Err(reason),
                Ok(Some(_)) => continue,
                // Without a result, the whole session is terminating.
                Err(_) => {
                    self.supervisor = None;
                    break;
                }
            };
            self.read_output(MAX_PIPE_BYTES);
            let summary = crate::backend::connection::summarize_exit(&result);
            let _ = frame::send(helper, &WorkerMessage::DetachedExited(Some(summary)), &[]);
            self.result = Some(result);
        }
        Ok(())
    }
}
