//! A handle to a running command.

use std::fmt;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{ChildStderr, ChildStdin, ChildStdout};
use std::time::{Duration, Instant};

use ravelin_proto::error::TerminationReason;
use ravelin_proto::frame;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::outcome::ExitReport;
use rustix::process::Signal;

use crate::connection::{Connection, reject_unexpected_reply, to_lost_error};
use crate::drain::DrainSocket;
use crate::fallback_check::{FallbackCheck, add_denials_to_error};
use crate::wait::{Wait, block_on};
use crate::watchdog::{Watchdog, build_timeout_report};
use crate::{Confinement, Error, Exit, Output, Result, Terminal, Via};

/// A running command. Dropping it kills the command and its descendants.
///
/// ```
/// use std::io::Write;
///
/// use ravelin::{Sandbox, Stdio};
///
/// let mut sort = Sandbox::new().command("sort");
/// let mut child = sort.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
/// child.stdin.take().unwrap().write_all(b"b\na\n")?;
/// assert_eq!(child.wait_with_output()?.stdout, b"a\nb\n");
/// # Ok::<(), ravelin::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a child kills it"]
pub struct Child {
    /// The pipe to its standard input, if it has one.
    pub stdin: Option<ChildStdin>,
    /// The pipe from its standard output, if it has one.
    pub stdout: Option<ChildStdout>,
    /// The pipe from its standard error, if it has one.
    pub stderr: Option<ChildStderr>,
    /// Its terminal, if it has one.
    pub terminal: Option<Terminal>,
    pub(crate) state: CommandState,
    pub(crate) max_output: usize,
    /// Only for a command in a session.
    pub(crate) drain_socket: Option<DrainSocket>,
}

impl Child {
    /// Returns the backend that runs the command.
    pub fn via(&self) -> Via {
        self.state.via
    }

    /// Returns the confinement that the kernel confirmed before the command started.
    pub fn confinement(&self) -> &Confinement {
        &self.state.confinement
    }

    /// Sends `signal` to the command's process group. Does nothing after the command has exited.
    ///
    /// It never blocks: if the supervisor has hundreds of signals unread, it fails with `WouldBlock`.
    pub fn signal(&self, signal: i32) -> Result<()> {
        let Some(socket) = self.events() else { return Ok(()) };
        match frame::try_send(socket, &frame::encode(&ClientMessage::Signal(signal)), &[]).map(drop)
        {
            // `wait` reports the exit.
            Err(error)
                if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
            {
                Ok(())
            }
            result => Ok(result?),
        }
    }

    /// Kills the command and its descendants.
    ///
    /// ```
    /// let mut child = ravelin::Sandbox::new().command("sleep").arg("600").spawn()?;
    /// child.kill()?;
    /// assert_eq!(child.wait()?.outcome, ravelin::Outcome::Signaled(9));
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub fn kill(&self) -> Result<()> {
        self.signal(Signal::KILL.as_raw())
    }

    /// Closes the command's standard input and waits for it to exit.
    pub fn wait(&mut self) -> Result<Exit> {
        block_on(self.wait_for_exit(Wait::Block))
    }

    /// Returns the exit status if the command has exited. Does not block.
    pub fn try_wait(&mut self) -> Result<Option<Exit>> {
        block_on(self.state.poll(Wait::Block))
    }

    /// Closes its standard input, and collects its pipes' and its terminal's output until it exits.
    pub fn wait_with_output(self) -> Result<Output> {
        block_on(self.collect_output(Wait::Block))
    }

    /// For an event loop: returns a descriptor that becomes readable when
    /// [`try_wait`](Self::try_wait) must be called, or `None` after the exit.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.state.connection.as_ref().map(Connection::as_fd)
    }

    /// For an event loop: returns the time at which [`try_wait`](Self::try_wait) must be called
    /// even if [`events`](Self::events) is not readable. This enforces the timeout if the
    /// supervisor is stopped.
    pub fn get_deadline(&self) -> Option<Instant> {
        self.events().and(self.state.watchdog.as_ref()).map(Watchdog::get_deadline)
    }

    /// Closes `stream`, the read end of one of the command's output pipes or its terminal, after the
    /// command has exited. In a [`Session`](crate::Session), the sandbox goes on reading it, so that
    /// a background process is neither blocked nor killed by `SIGPIPE` when it writes.
    ///
    /// [`wait_with_output`](Self::wait_with_output) does this itself.
    pub fn discard_output(&self, stream: impl Into<OwnedFd>) {
        if let Some(drain_socket) = &self.drain_socket {
            drain_socket.send_stream(stream.into());
        }
    }

    /// Whether [`try_wait`](Self::try_wait) has seen it stop, as by ^Z, since this was last called.
    /// `SIGCONT` resumes it.
    pub fn take_suspended(&mut self) -> bool {
        std::mem::take(&mut self.state.suspended)
    }

    pub(crate) async fn wait_for_exit(&mut self, wait: Wait<'_>) -> Result<Exit> {
        self.stdin = None;
        loop {
            if let Some(socket) = self.events() {
                wait.wait_until_readable(&[socket], self.get_deadline())
                    .await
                    .map_err(to_lost_error)?;
            }
            if let Some(exit) = self.state.poll(wait).await? {
                return Ok(exit);
            }
        }
    }
}

/// The state of a command, from the replies received so far.
pub struct CommandState {
    /// Open until the command exits or contact is lost.
    connection: Option<Connection>,
    via: Via,
    confinement: Confinement,
    suspended: bool,
    watchdog: Option<Watchdog>,
    exit_report: Option<ExitReport>,
    /// Built from `exit_report` by the first `poll` after the exit.
    exit: Option<Exit>,
    /// Present until a reply shows that the supervisor has checked the command's files.
    pub fallback_check: Option<Box<FallbackCheck>>,
}

impl CommandState {
    pub fn new(
        connection: Connection,
        via: Via,
        first_reply: Reply,
        config_warnings: &[String],
        watchdog: Option<Watchdog>,
    ) -> Result<Self> {
        match first_reply {
            Reply::Started(report) => {
                let confinement = Confinement::from_report(report, config_warnings);
                confinement.log_warnings();
                Ok(Self {
                    connection: Some(connection),
                    confinement,
                    watchdog,
                    ..Self::from_exit_report(via, None)
                })
            }
            // The memory limit can kill the command before its start is reported.
            Reply::Exited(exit_report) => Ok(Self::from_exit_report(via, Some(exit_report))),
            other => reject_unexpected_reply(other),
        }
    }

    /// A command whose timeout expired, after `wall`, before the sandbox reported its start.
    pub fn from_start_timeout(via: Via, wall: Duration) -> Self {
        Self::from_exit_report(via, Some(build_timeout_report(wall)))
    }

    fn from_exit_report(via: Via, exit_report: Option<ExitReport>) -> Self {
        Self {
            connection: None,
            via,
            confinement: Confinement::default(),
            suspended: false,
            watchdog: None,
            exit_report,
            exit: None,
            fallback_check: None,
        }
    }

    /// Returns the exit report, or `None` while the command runs. Never waits for the command.
    pub async fn poll(&mut self, wait: Wait<'_>) -> Result<Option<Exit>> {
        let result = self.receive_replies();
        match self.fallback_check.take_if(|_| self.connection.is_none()) {
            Some(check) => {
                let denials = wait
                    .run_blocking(move || check.check_changes())
                    .await
                    .map_err(to_lost_error)??;
                if let Err(error) = result {
                    return Err(add_denials_to_error(error, denials));
                }
                self.exit_report
                    .iter_mut()
                    .for_each(|report| report.denials.extend(denials.clone()));
            }
            None => result?,
        }
        if self.connection.is_none() && self.exit.is_none() {
            let exit_report = self.exit_report.clone();
            let exit_report =
                exit_report.ok_or_else(|| Error::Lost("the connection is closed".into()))?;
            // `Exit::new` looks each denied path up in the file system.
            let is_fast = exit_report.denials.is_empty() && self.confinement.overlay.is_none();
            let wait = if is_fast { Wait::Block } else { wait };
            let via = self.via;
            let confinement = self.confinement.clone();
            let create_exit = move || {
                #[cfg(target_os = "linux")]
                if let Some(name) = &confinement.overlay {
                    crate::Overlay::locate(name).record_command();
                }
                Exit::new(exit_report, via, confinement)
            };
            let exit = wait.run_blocking(create_exit).await;
            self.exit = Some(exit.map_err(to_lost_error)?);
        }
        Ok(self.exit.clone())
    }

    fn receive_replies(&mut self) -> Result<()> {
        // An error drops the connection, which terminates the command.
        while let Some(mut connection) = self.connection.take() {
            let response = connection.poll().map_err(to_lost_error)?;
            self.fallback_check
                .take_if(|_| response.as_ref().is_some_and(|(reply, _)| follows_check(reply)));
            match response {
                None => {
                    self.exit_report = self.watchdog.as_mut().and_then(Watchdog::check_deadline);
                    self.connection = self.exit_report.is_none().then_some(connection);
                    // A stopped supervisor checks the files when it is resumed.
                    self.fallback_check.take_if(|_| self.exit_report.is_some());
                    break;
                }
                Some((Reply::Suspended, _)) => {
                    (self.suspended, self.connection) = (true, Some(connection))
                }
                Some((Reply::Exited(exit_report), _)) => {
                    connection.release();
                    self.exit_report = Some(exit_report);
                }
                // The command has started, and every other error variant means that nothing ran.
                Some((other, _)) => {
                    return reject_unexpected_reply(other).map_err(|error| match error {
                        Error::Lost(_) => error,
                        _ => Error::Lost(error.to_string()),
                    });
                }
            }
        }
        Ok(())
    }
}

/// Whether the supervisor had checked the command's files when `reply` was sent.
fn follows_check(reply: &Reply) -> bool {
    match reply {
        Reply::Suspended
        | Reply::Lost(TerminationReason::Killed | TerminationReason::OutOfMemory) => false,
        // The report for a supervisor that the memory limit killed has no usage.
        Reply::Exited(report) => !report.usage.wall.is_zero(),
        _ => true,
    }
}

impl fmt::Debug for CommandState {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Running").field("via", &self.via).field("exit", &self.exit).finish()
    }
}
