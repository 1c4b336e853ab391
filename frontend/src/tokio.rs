//! Async variants of the blocking calls, for tokio.

use std::io;

use tokio::net::unix::pipe::{Receiver, Sender};

use crate::command::{CAPTURED, INHERITED};
use crate::wait::Wait;
use crate::{
    Child, Command, Exit, Helper, Listing, Output, Result, Sandbox, Session, Status, Terminal, Via,
};

impl Command {
    /// See [`spawn`](Self::spawn). The child's pipes are the standard library's, which tokio takes.
    ///
    /// ```
    /// # tokio::runtime::Runtime::new()?.block_on(async {
    /// use ravelin::{Sandbox, Stdio};
    /// use tokio::io::AsyncReadExt;
    ///
    /// let mut child = Sandbox::new().command("yes").stdout(Stdio::piped()).spawn_async().await?;
    /// let mut stdout = tokio::process::ChildStdout::from_std(child.stdout.take().unwrap())?;
    /// assert_eq!(stdout.read_u8().await?, b'y');
    /// # Ok::<(), ravelin::Error>(())
    /// # })?;
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub async fn spawn_async(&self) -> Result<Child> {
        self.start(&INHERITED, Wait::Tokio).await
    }

    /// See [`spawn_detached`](Self::spawn_detached).
    pub async fn spawn_detached_async(&self) -> Result<crate::DetachedCommand> {
        self.start_detached(Wait::Tokio).await
    }

    /// See [`status`](Self::status).
    pub async fn status_async(&self) -> Result<Exit> {
        Ok(self.run(&INHERITED, Wait::Tokio).await?.exit)
    }

    /// See [`output`](Self::output). Dropping the future kills the command.
    ///
    /// ```
    /// # tokio::runtime::Runtime::new()?.block_on(async {
    /// let output = ravelin::Sandbox::new().command("echo").arg("hello").output_async().await?;
    /// assert_eq!(output.stdout, b"hello\n");
    /// # Ok::<(), ravelin::Error>(())
    /// # })?;
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub async fn output_async(&self) -> Result<Output> {
        self.run(&CAPTURED, Wait::Tokio).await
    }
}

impl Child {
    /// See [`wait`](Self::wait). Dropping this future leaves the child as it was.
    pub async fn wait_async(&mut self) -> Result<Exit> {
        self.wait_for_exit(Wait::Tokio).await
    }

    /// See [`wait_with_output`](Self::wait_with_output).
    pub async fn wait_with_output_async(self) -> Result<Output> {
        self.collect_output(Wait::Tokio).await
    }
}

impl Sandbox {
    /// See [`start`](Self::start).
    pub async fn start_async(&self, name: &str) -> Result<Session> {
        self.start_session(name, true, Wait::Tokio).await
    }

    /// See [`start_detached`](Self::start_detached).
    pub async fn start_detached_async(&self, name: &str) -> Result<Session> {
        self.start_session(name, false, Wait::Tokio).await
    }
}

impl Session {
    /// See [`stop`](Self::stop).
    pub async fn stop_async(&self) -> Result<()> {
        self.stop_session(Wait::Tokio).await
    }

    /// See [`is_running`](Self::is_running).
    pub async fn is_running_async(&self) -> Result<bool> {
        self.check_running(Wait::Tokio).await
    }

    /// See [`list`](Self::list).
    pub async fn list_async() -> Result<Vec<(Via, Listing)>> {
        Self::list_all(Wait::Tokio).await
    }
}

impl Helper {
    /// See [`status`](Self::status).
    pub async fn status_async(&self) -> Result<Status> {
        self.get_status(Wait::Tokio, None).await
    }

    /// See [`attest`](Self::attest).
    pub async fn attest_async(&self, nonce: &[u8]) -> Result<Vec<u8>> {
        self.get_evidence(nonce, Wait::Tokio).await
    }

    /// See [`sessions`](Self::sessions).
    pub async fn sessions_async(&self) -> Result<Vec<Listing>> {
        self.get_sessions(Wait::Tokio).await
    }
}

impl Terminal {
    /// Returns the terminal's output and input, as tokio's `AsyncRead` and `AsyncWrite`. The
    /// terminal becomes non-blocking, and a read fails with `EIO` at EOF.
    pub fn split_async(&self) -> io::Result<(Receiver, Sender)> {
        rustix::io::ioctl_fionbio(self, true)?;
        let reader = Receiver::from_owned_fd_unchecked(self.0.try_clone()?)?;
        Ok((reader, Sender::from_owned_fd_unchecked(self.0.try_clone()?)?))
    }
}
