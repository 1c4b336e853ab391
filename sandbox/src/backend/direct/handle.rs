//! The caller's side of a direct backend: starts a supervisor, and waits for it to exit.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::process::Stdio;

use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_proto::frame;
use ravelin_sys::socket::create_stream_pair;
use rustix::net::Shutdown;
use rustix::process::{Pid, WaitOptions};

use super::Job;
use super::process::{fork_from_caller, wait_for_process};

/// The environment variable that makes a program run as a supervisor.
pub const SUPERVISOR_VARIABLE: &str = "RAVELIN_SUPERVISOR";

/// How a supervisor process is created.
#[derive(Clone, Copy, Debug)]
pub struct Launcher<'a> {
    /// A program that calls [`run_supervisor_program`](super::run_supervisor_program) if
    /// [`SUPERVISOR_VARIABLE`] is set.
    pub program: &'a Path,
    /// Whether to fork this process instead, if it has one thread. That saves an `execve`.
    pub may_fork: bool,
}

/// A running sandbox, and the socket to its supervisor. Dropping it terminates the sandbox, and
/// waits for that.
#[derive(Debug)]
pub struct SupervisorHandle {
    socket: OwnedFd,
    pid: Option<Pid>,
}

impl SupervisorHandle {
    /// Starts a supervisor for `job`, with the job's `fds`.
    pub fn spawn(launcher: Launcher, job: Job, fds: &[BorrowedFd]) -> Result<Self, SetupError> {
        let (socket, supervisor_socket) = create_stream_pair().context(Step::CreateSocketPair)?;
        if launcher.may_fork && ravelin_sys::process::is_single_threaded() {
            #[allow(unsafe_code)]
            // SAFETY: this process has one thread.
            let pid = unsafe { fork_from_caller(job, supervisor_socket.as_fd(), fds) }?;
            return Ok(Self { socket, pid });
        }
        let child = std::process::Command::new(launcher.program)
            .env(SUPERVISOR_VARIABLE, "1")
            .stdin(supervisor_socket)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let pid =
            Pid::from_raw(child.context_path(Step::SpawnProgram, launcher.program)?.id() as i32);
        let handle = Self { socket, pid };
        frame::send(&handle.socket, &job, fds).context(Step::ContactWorker)?;
        Ok(handle)
    }

    /// Makes the supervisor terminate the sandbox, without blocking. Returns whether it has
    /// exited, in which case dropping `self` does not block either.
    pub fn request_termination(&mut self) -> bool {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        self.pid.take_if(|pid| !matches!(wait_for_process(*pid, WaitOptions::NOHANG), Ok(None)));
        self.pid.is_none()
    }
}

impl AsFd for SupervisorHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for SupervisorHandle {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        if let Some(pid) = self.pid {
            let _ = wait_for_process(pid, WaitOptions::empty());
        }
    }
}
