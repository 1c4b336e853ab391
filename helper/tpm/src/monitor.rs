//! The connection to the root parent, which opens and replaces files for this process.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use ravelin_proto::error::{ProtocolError, TrustError};
use ravelin_proto::frame;
use ravelin_tpm_protocol::{
    FileError, FileId, FileResult, HelperPaths, Job, MAX_FRAME_BYTES, Message, Output,
};
use rustix::process::Pid;

use crate::Error;
use crate::tpm::Tpm;

#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is over the limit of {0} bytes")]
    TooLong(usize),
    #[error("the connection to ravelin-helper failed: {0}")]
    Connection(#[from] ProtocolError),
}

pub struct Monitor {
    pub pid: Pid,
    pub paths: HelperPaths,
    socket: io::Stdin,
}

impl Monitor {
    /// Fails unless standard input is a Unix socket.
    pub fn connect(paths: HelperPaths) -> io::Result<Self> {
        let socket = io::stdin();
        let pid = rustix::net::sockopt::socket_peercred(&socket)?.pid;
        Ok(Self { pid, paths, socket })
    }

    pub fn receive_job(&self) -> Result<Job, Error> {
        Ok(frame::receive(&self.socket, MAX_FRAME_BYTES).map_err(Error::ReceiveJob)?.0)
    }

    pub fn send_result(&self, result: Result<Output, TrustError>) -> io::Result<()> {
        frame::send(&self.socket, &Message::Finished(result), &[])
    }

    /// Announces a step that derives keys.
    pub fn extend_timeout(&self) {
        let _ = frame::send(&self.socket, &Message::ExtendTimeout, &[]);
    }

    pub fn open_file(&self, id: FileId) -> Result<File, AccessError> {
        let fd = self.send_request(&Message::Open(id), &[])?.pop();
        Ok(fd.ok_or(ProtocolError::Malformed)?.into())
    }

    /// Reads at most `limit` bytes of the monitor's standard input.
    pub fn read_stdin(&self, limit: usize) -> Result<Vec<u8>, AccessError> {
        let mut bytes = Vec::new();
        self.open_file(FileId::Stdin)?.take(limit as u64).read_to_end(&mut bytes)?;
        frame::send(&self.socket, &Message::StdinConsumed, &[])?;
        Ok(bytes)
    }

    /// Reads one of the helper's own files, or returns `None` if it does not exist.
    pub fn read_file(&self, id: FileId, limit: usize) -> Result<Option<Vec<u8>>, Error> {
        match self.read_bounded(id, limit) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(AccessError::File(FileError::Errno(libc::ENOENT))) => Ok(None),
            Err(source) => Err(Error::ReadFile { path: self.get_path(id), source }),
        }
    }

    /// Reads a file that must exist. `path` is used only in the error.
    pub fn read_required(&self, id: FileId, path: &Path, limit: usize) -> Result<Vec<u8>, Error> {
        self.read_bounded(id, limit).map_err(|source| Error::ReadFile { path: path.into(), source })
    }

    /// Replaces a file atomically and durably. `tpm` must be locked, which serializes writers.
    pub fn replace_file(&self, tpm: &Tpm, id: FileId, bytes: &[u8]) -> Result<(), Error> {
        let result = self.send_request(&Message::Replace(id, bytes.to_vec()), &[tpm.as_fd()]);
        result.map(drop).map_err(|source| Error::WriteFile { path: self.get_path(id), source })
    }

    fn get_path(&self, id: FileId) -> PathBuf {
        self.paths.get_path(id).map(Path::to_owned).unwrap_or_default()
    }

    fn read_bounded(&self, id: FileId, limit: usize) -> Result<Vec<u8>, AccessError> {
        let mut bytes = Vec::new();
        if self.open_file(id)?.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
            return Err(AccessError::TooLong(limit));
        }
        Ok(bytes)
    }

    fn send_request(
        &self,
        request: &Message,
        fds: &[BorrowedFd],
    ) -> Result<Vec<OwnedFd>, AccessError> {
        frame::send(&self.socket, request, fds)?;
        let (result, fds) = frame::receive::<FileResult>(&self.socket, MAX_FRAME_BYTES)?;
        Ok(result.map(|()| fds)?)
    }
}
