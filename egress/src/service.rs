//! The two modes of `ravelin-egress`: a service for the helper, or a process for one sandbox.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use ravelin_proto::egress::OpenResponse;
use ravelin_proto::error::OpenError;
use ravelin_proto::frame;
use rustix::fs::Mode;
use rustix::net::AddressFamily;
use rustix::net::sockopt::{socket_acceptconn, socket_domain};
use rustix::process::{geteuid, setsid, umask};
use tokio::runtime::Builder;

use crate::confine::{
    CALLER_RESOLVER_DIRECTORIES, ConfineError, SERVICE_RESOLVER_DIRECTORIES, confine_process,
};
use crate::{limits, sandbox};

#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    #[error("cannot listen on {path:?}: {source}")]
    Listen { path: PathBuf, source: io::Error },
    #[error("the service does not run as root: give it a uid of its own")]
    RunningAsRoot,
    #[error("standard input is not a listening Unix socket")]
    StdinNotListening,
    #[error("standard input is not a connected Unix socket")]
    StdinNotConnected,
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Sandbox(#[from] sandbox::ServeError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Listens at `path`, replacing a stale socket.
pub fn bind_listener(path: &Path) -> Result<UnixListener, ServiceError> {
    let add_path = |source| ServiceError::Listen { path: path.into(), source };
    let is_socket = path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
    let is_stale = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(is_stale) {
        fs::remove_file(path).map_err(add_path)?;
    }
    umask(Mode::from_raw_mode(0o177));
    UnixListener::bind(path).map_err(add_path)
}

/// Serves one sandbox for each connection from root. It returns only on an error.
pub fn serve_helper(
    listen: impl FnOnce() -> Result<UnixListener, ServiceError>,
) -> Result<(), ServiceError> {
    if geteuid().is_root() {
        return Err(ServiceError::RunningAsRoot);
    }
    let listener = listen()?;
    if is_unix_listener(&listener) != Some(true) {
        return Err(ServiceError::StdinNotListening);
    }
    listener.set_nonblocking(true)?;
    confine_process(SERVICE_RESOLVER_DIRECTORIES)?;
    run_to_completion(Builder::new_multi_thread(), async {
        let listener = tokio::net::UnixListener::from_std(listener)?;
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(limits::ACCEPT_RETRY_DELAY).await;
                continue;
            };
            if !stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) {
                let response = OpenResponse::Err(OpenError::UnauthorizedPeer);
                let _ = frame::try_send(&stream, &frame::encode(&response), &[]);
            } else if let Ok(stream) = stream.into_std() {
                tokio::spawn(async {
                    if let Err(error) = sandbox::serve_sandbox(stream.into()).await {
                        eprintln!("ravelin-egress: {error}");
                    }
                });
            }
        }
    })
}

/// Serves the one sandbox on `stream`, with the credentials of the process that started this one.
pub fn serve_once(stream: OwnedFd) -> Result<(), ServiceError> {
    if is_unix_listener(&stream) != Some(false) {
        return Err(ServiceError::StdinNotConnected);
    }
    // The terminal's ^C and ^Z are for the command. This fails only for a group's leader.
    let _ = setsid();
    let mut runtime = Builder::new_multi_thread();
    runtime.worker_threads(2);
    confine_process(CALLER_RESOLVER_DIRECTORIES)?;
    run_to_completion(runtime, async { Ok(sandbox::serve_sandbox(stream).await?) })
}

/// Returns whether `socket` is listening, or `None` if it is not a Unix socket.
fn is_unix_listener(socket: &impl AsFd) -> Option<bool> {
    socket_acceptconn(socket).ok().filter(|_| socket_domain(socket) == Ok(AddressFamily::UNIX))
}

fn run_to_completion(
    mut runtime: Builder,
    future: impl Future<Output = Result<(), ServiceError>>,
) -> Result<(), ServiceError> {
    // Each lookup blocks a thread, and one caller's slow lookups must not delay another's.
    let max_threads = limits::MAX_CALLER_LOOKUPS * 128;
    let runtime = runtime.max_blocking_threads(max_threads).enable_all().build()?;
    let result = runtime.block_on(future);
    runtime.shutdown_background();
    result
}
