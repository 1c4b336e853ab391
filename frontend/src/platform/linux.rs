//! The direct backends, from the sandbox crate.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, Stdio};
use std::time::Duration;

use ravelin_policy::base_paths::PROGRAM_DIRECTORIES;
use ravelin_proto::egress::SecretRelease;
use ravelin_proto::error::{Context, Step};
use ravelin_proto::frame;
use ravelin_proto::limits::MAX_REPLY_BYTES;
use ravelin_proto::message::Reply;
use ravelin_proto::request::{Command, ProcessAttributes, Request};
use ravelin_sandbox::backend::confine::confine_command;
pub use ravelin_sandbox::backend::direct::SessionDirectory;
use ravelin_sandbox::backend::direct::{
    DirectBackend, Job, Launcher, SessionOptions, SupervisorHandle, Task,
};
pub use ravelin_sandbox::opened_request::identify_files;
pub use ravelin_sys::landlock::get_abi as get_landlock_abi;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Signal, pidfd_send_signal};

use super::supervisor_program::{find_supervisor_program, may_fork};
use crate::messages::errors::{format_request_error, format_unsupported};
use crate::request::secrets::read_secret_values;
use crate::wait::is_in_runtime;
use crate::{Confinement, Error, Result, Via};

const EGRESS_PROGRAM: &str = "ravelin-egress";

/// The processes of one sandbox on a direct backend. Dropping it terminates them.
pub struct Supervisor {
    /// `None` only during `drop`.
    sandbox: Option<SupervisorHandle>,
    /// Declared after `sandbox`, because egress exits when the sandbox does.
    _egress: Option<EgressProcess>,
}

impl Supervisor {
    pub fn start(
        via: Via,
        request: &Request,
        command: &Command,
        streams: [BorrowedFd; 3],
    ) -> Result<Self> {
        Self::start_task(via, request, Task::Command(command.clone().into()), &streams)
    }

    /// Starts the manager of a `userns` session.
    pub fn start_session(
        request: &Request,
        directory: SessionDirectory,
        name: String,
        idle_timeout: Duration,
        is_tied: bool,
    ) -> Result<Self> {
        let options = SessionOptions { directory, name, idle_timeout, is_tied };
        Self::start_task(Via::Userns, request, Task::Session(options), &[])
    }

    fn start_task(via: Via, request: &Request, task: Task, streams: &[BorrowedFd]) -> Result<Self> {
        let backend =
            if via == Via::Userns { DirectBackend::Userns } else { DirectBackend::Landlock };
        let needs_egress = via == Via::Userns && request.needs_egress();
        let has_secrets = needs_egress && !request.caller_secrets.is_empty();
        let secret_updates = has_secrets.then(|| queue_secret_values(request)).transpose()?;
        let start_egress = || EgressProcess::start(matches!(task, Task::Session(_)));
        let (egress, egress_socket) = needs_egress.then(start_egress).transpose()?.unzip();
        let fds =
            Vec::from_iter(streams.iter().copied().chain(
                egress_socket.iter().chain(secret_updates.iter().flatten()).map(AsFd::as_fd),
            ));
        let launcher = Launcher { program: &find_supervisor_program()?, may_fork: may_fork() };
        let job = Job { backend, request: request.clone(), task };
        let sandbox =
            SupervisorHandle::spawn(launcher, job, &fds).map_err(Error::from_request_error)?;
        Ok(Self { sandbox: Some(sandbox), _egress: egress })
    }
}

/// Returns the reading and the writing end of a stream of secret updates, on which the values of
/// the caller's secrets are queued. Only egress reads them.
fn queue_secret_values(request: &Request) -> Result<[OwnedFd; 2]> {
    let release = SecretRelease::Ok(read_secret_values(request)?);
    let (values_reader, values_writer) = UnixStream::pair()?;
    values_writer.set_nonblocking(true)?;
    frame::send(&values_writer, &release, &[])?;
    let (reader, writer) = UnixStream::pair()?;
    frame::send(&writer, &(), &[values_reader.as_fd()])?;
    Ok([reader.into(), writer.into()])
}

impl AsFd for Supervisor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sandbox.as_ref().expect("only `drop` takes the supervisor").as_fd()
    }
}

impl Drop for Supervisor {
    /// Waits for the supervisor's exit, on another thread if this one belongs to an async runtime.
    fn drop(&mut self) {
        if let Some(mut sandbox) = self.sandbox.take()
            && is_in_runtime()
            && !sandbox.request_termination()
        {
            let _ = std::thread::Builder::new().spawn(move || drop(sandbox));
        }
    }
}

struct EgressProcess(Option<process::Child>);

impl EgressProcess {
    fn start(is_session: bool) -> Result<(Self, OwnedFd)> {
        let program = crate::programs::find_program(EGRESS_PROGRAM).ok_or_else(|| {
            Error::Unenforceable(format!(
                "--net, --publish and --secret need {EGRESS_PROGRAM}, beside this program or in /usr/local/bin: \
                 it comes with the ravelin command"
            ))
        })?;
        let (client_socket, egress_socket) = UnixStream::pair()?;
        let mut egress = process::Command::new(&program);
        egress
            .arg("--once")
            .stdin(OwnedFd::from(egress_socket))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // The hook closes the caller's other descriptors, such as a pipe or a locked file, which
        // would stay open until the session ends. It costs a `fork`.
        if is_session {
            #[allow(unsafe_code)]
            // SAFETY: the closure does nothing.
            unsafe {
                ravelin_sys::process::add_pre_exec_hook(&mut egress, || Ok(()))
            };
        }
        let child = egress
            .spawn()
            .context_path(Step::SpawnProgram, &program)
            .map_err(Error::from_request_error)?;
        Ok((Self(Some(child)), client_socket.into()))
    }
}

impl Drop for EgressProcess {
    /// It may still be delivering what the command sent last, so it is neither killed nor waited for.
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take()
            && matches!(child.try_wait(), Ok(None))
        {
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

pub fn confine(command: &mut process::Command, request: Request) -> Result<Confinement> {
    let report = confine_command(command, request, || probe_userns().is_ok());
    Ok(Confinement::from_report(report.map_err(Error::from_request_error)?, &[]))
}

/// Builds a whole sandbox on the `userns` backend, since a host can forbid each of its steps.
pub fn probe_userns() -> std::result::Result<(), String> {
    let receive_reply = || -> Result<Reply> {
        let null = std::fs::File::open("/dev/null")?;
        let mut command = Command::default();
        command.argv.push(&[]).map_err(Error::from_request_error)?;
        let request = Request { best_effort: true, ..Request::default() };
        let supervisor = Supervisor::start(Via::Userns, &request, &command, [null.as_fd(); 3])?;
        Ok(frame::receive(&supervisor, MAX_REPLY_BYTES).map_err(Error::from_request_error)?.0)
    };
    match receive_reply().map_err(|error| error.to_string())? {
        Reply::Unavailable(error) => Err(format_unsupported(&error)),
        Reply::Refused(error) => Err(format_request_error(&error)),
        _ => Ok(()),
    }
}

/// Returns the cgroup in which limits would be enforced.
pub fn probe_cgroup() -> std::result::Result<std::path::PathBuf, String> {
    ravelin_sandbox::cgroup::find_delegated_cgroup(&["memory", "pids"])
        .map_err(|error| error.to_string())
}

/// Connects to the Unix socket at `path`. Fails with `WouldBlock` if its listen backlog is full.
pub fn connect_nonblocking(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// Sends `SIGCONT` to the process of `pidfd`, which may have exited.
pub fn resume_process(pidfd: &OwnedFd) {
    let _ = pidfd_send_signal(pidfd, Signal::CONT);
}

pub fn get_peer_uid(socket: &UnixStream) -> io::Result<u32> {
    Ok(rustix::net::sockopt::socket_peercred(socket)?.uid.as_raw())
}

/// Whether `path` is in a system directory that every sandbox mounts.
pub fn is_system_path(path: &Path) -> bool {
    PROGRAM_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
}

pub fn read_process_attributes() -> Option<ProcessAttributes> {
    Some(ravelin_sandbox::process_attributes::read_process_attributes())
}

/// Returns the TCP ports that have a listener on this process's loopback or on every address.
pub fn list_loopback_listeners() -> BTreeSet<u16> {
    const LISTEN_STATE: &str = "0A";
    let parse_row = |row: &str| {
        let mut fields = row.split_whitespace();
        let (address, port) = fields.nth(1)?.split_once(':')?;
        // Each 32-bit word is little-endian: 127/8 ends with 7F, and ::1 with 01000000.
        let is_local =
            address.ends_with("7F") || matches!(address.trim_start_matches('0'), "" | "1000000");
        u16::from_str_radix(port, 16)
            .ok()
            .filter(|_| is_local && fields.nth(1) == Some(LISTEN_STATE))
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(std::fs::read_to_string);
    String::from_iter(tables).lines().filter_map(parse_row).collect()
}
