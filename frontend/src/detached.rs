//! Commands that run in a session with no client attached.

use std::os::fd::AsFd;

use ravelin_proto::frame;
use ravelin_proto::message::Reply;
use ravelin_proto::session::{ControlRequest, SessionRequest};
use rustix::process::Signal;

use crate::connection::{reject_unexpected_reply, to_lost_error};
use crate::session::SessionAddress;
use crate::wait::{Wait, block_on};
use crate::{Confinement, DetachedListing, Exit, LogChunk, Result, Session};

/// A command that [`Command::spawn_detached`](crate::Command::spawn_detached) started. It does not
/// depend on this handle or this process.
///
/// ```
/// let session = ravelin::Sandbox::new().start("task-2")?;
/// let command = session.command("echo").arg("hello").spawn_detached()?;
/// assert!(command.wait()?.success());
/// assert_eq!(command.read_log(0)?.bytes, b"hello\n");
/// # Ok::<(), ravelin::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DetachedCommand {
    pub(crate) address: SessionAddress,
    pub(crate) id: u64,
}

impl SessionAddress {
    /// Sends an encoded `SessionRequest`, and waits for its last reply with no timeout.
    pub async fn send_frame(&self, request: &[u8], wait: Wait<'_>) -> Result<Reply> {
        let (mut connection, (mut reply, _)) =
            self.begin_call()?.complete(&[(request, &[])], wait).await?;
        while matches!(reply, Reply::Pending) {
            wait.wait_until_readable(&[connection.as_fd()], None).await?;
            if let Some(response) = connection.poll().map_err(to_lost_error)? {
                reply = response.0;
            }
        }
        if let Reply::Refused(_) | Reply::Lost(_) = reply {
            return reject_unexpected_reply(reply);
        }
        connection.release();
        Ok(reply)
    }

    pub async fn send_control(&self, request: ControlRequest, wait: Wait<'_>) -> Result<Reply> {
        self.send_frame(&frame::encode(&SessionRequest::<()>::Control(request)), wait).await
    }
}

impl Session {
    /// Returns a handle to the detached command `id`. An unknown id is reported on first use.
    pub fn detached_command(&self, id: u64) -> DetachedCommand {
        DetachedCommand { address: self.address.clone(), id }
    }

    /// Lists the session's detached commands, oldest first. Beyond 256, the oldest that have exited
    /// are removed with their logs.
    pub fn list_detached(&self) -> Result<Vec<DetachedListing>> {
        block_on(self.get_detached_commands(Wait::Block))
    }

    pub(crate) async fn get_detached_commands(
        &self,
        wait: Wait<'_>,
    ) -> Result<Vec<DetachedListing>> {
        match self.address.send_control(ControlRequest::ListDetached, wait).await? {
            Reply::Detached(commands) => Ok(commands),
            other => reject_unexpected_reply(other),
        }
    }
}

impl DetachedCommand {
    /// Returns its id in the session.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Reads its output from `offset`, or from the oldest byte that the log still has. The first
    /// byte that it wrote is at offset 0.
    pub fn read_log(&self, offset: u64) -> Result<LogChunk> {
        block_on(self.get_log(offset, false, Wait::Block))
    }

    /// Like [`read_log`](Self::read_log), but waits until there is output after `offset` or the
    /// command has exited.
    pub fn follow_log(&self, offset: u64) -> Result<LogChunk> {
        block_on(self.get_log(offset, true, Wait::Block))
    }

    /// Waits for it to exit. Any number of processes may wait, before or after the exit.
    pub fn wait(&self) -> Result<Exit> {
        block_on(self.wait_for_exit(Wait::Block))
    }

    /// Sends `signal` to its process group. Does nothing after it has exited.
    pub fn signal(&self, signal: i32) -> Result<()> {
        block_on(self.send_signal(signal, Wait::Block))
    }

    /// Kills it and its descendants. Does nothing after it has exited.
    pub fn kill(&self) -> Result<()> {
        self.signal(Signal::KILL.as_raw())
    }

    async fn get_log(&self, offset: u64, follows: bool, wait: Wait<'_>) -> Result<LogChunk> {
        let request = ControlRequest::ReadLog { id: self.id, offset, follows };
        match self.address.send_control(request, wait).await? {
            Reply::Log(chunk) => Ok(chunk),
            other => reject_unexpected_reply(other),
        }
    }

    async fn wait_for_exit(&self, wait: Wait<'_>) -> Result<Exit> {
        let reply = self.address.send_control(ControlRequest::Wait { id: self.id }, wait).await?;
        let Reply::DetachedExit(reports) = reply else { return reject_unexpected_reply(reply) };
        let (report, exit_report) = *reports;
        let via = self.address.endpoint.get_backend();
        let confinement = Confinement::from_report(report, &[]);
        Ok(wait.run_blocking(move || Exit::new(exit_report, via, confinement)).await?)
    }

    async fn send_signal(&self, signal: i32, wait: Wait<'_>) -> Result<()> {
        let request = ControlRequest::Signal { id: self.id, signal };
        self.address.send_control(request, wait).await.map(drop)
    }
}

#[cfg(feature = "tokio")]
impl Session {
    /// See [`list_detached`](Self::list_detached).
    pub async fn list_detached_async(&self) -> Result<Vec<DetachedListing>> {
        self.get_detached_commands(Wait::Tokio).await
    }
}

#[cfg(feature = "tokio")]
impl DetachedCommand {
    /// See [`read_log`](Self::read_log).
    pub async fn read_log_async(&self, offset: u64) -> Result<LogChunk> {
        self.get_log(offset, false, Wait::Tokio).await
    }

    /// See [`follow_log`](Self::follow_log).
    pub async fn follow_log_async(&self, offset: u64) -> Result<LogChunk> {
        self.get_log(offset, true, Wait::Tokio).await
    }

    /// See [`wait`](Self::wait). Dropping the future leaves the command running.
    pub async fn wait_async(&self) -> Result<Exit> {
        self.wait_for_exit(Wait::Tokio).await
    }

    /// See [`signal`](Self::signal).
    pub async fn signal_async(&self, signal: i32) -> Result<()> {
        self.send_signal(signal, Wait::Tokio).await
    }

    /// See [`kill`](Self::kill).
    pub async fn kill_async(&self) -> Result<()> {
        self.signal_async(Signal::KILL.as_raw()).await
    }
}
