//! Runs a job in `ravelin-tpm`, and opens or replaces the files that the job needs. File contents
//! are never parsed here.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, io};

use ravelin_proto::error::{ProtocolError, TrustError};
use ravelin_proto::frame;
use ravelin_tpm_protocol::{
    FileError, FileId, FileResult, HelperPaths, Job, MAX_FRAME_BYTES, Message, Output,
};

use crate::files;

/// The timeout of a step that may derive an RSA key, which takes some TPMs most of a minute.
pub const TPM_TIMEOUT: Duration = Duration::from_secs(90);
const PROGRAM_NAME: &str = "ravelin-tpm";
const RAW_DEVICE: &str = "/dev/tpm0";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {}: {source}", path.display())]
    Spawn { path: PathBuf, source: io::Error },
    #[error("the TPM did not respond in time: see the kernel's log, and try again")]
    Timeout,
    #[error("the TPM process failed, see the journal: {0}")]
    Protocol(#[from] ProtocolError),
    #[error("the TPM process returned the result of another job")]
    UnexpectedOutput,
    #[error(transparent)]
    Job(#[from] TrustError),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        ProtocolError::from(error).into()
    }
}

impl From<Error> for TrustError {
    fn from(error: Error) -> Self {
        match error {
            Error::Job(error) => error,
            _ => Self { description: error.to_string(), is_transient: true },
        }
    }
}

pub struct Monitor<'a> {
    pub paths: &'a HelperPaths,
    pub job: Job,
    /// The sockets for [`FileId::Recipient`].
    pub recipients: &'a [BorrowedFd<'a>],
    /// Called for [`Message::ExtendTimeout`].
    pub extend_timeout: &'a dyn Fn(),
}

/// Runs a job for a command. Any job can be interrupted at any point without harm.
pub fn run_job(paths: &HelperPaths, job: Job) -> Result<Output, Error> {
    Monitor { paths, job, recipients: &[], extend_timeout: &|| () }.run()
}

/// Makes this process's capabilities inheritable. The server later clears its bounding set for its
/// workers, and `ravelin-tpm` would otherwise start without those needed to open the TPM and drop root.
pub fn keep_capabilities_across_exec() -> rustix::io::Result<()> {
    let mut sets = rustix::thread::capabilities(None)?;
    sets.inheritable = sets.permitted;
    rustix::thread::set_capabilities(None, sets)
}

impl Monitor<'_> {
    /// Returns once `ravelin-tpm` has exited, so the TPM is unlocked.
    pub fn run(&self) -> Result<Output, Error> {
        let (socket, child_socket) = UnixStream::pair()?;
        let mut child = spawn_tpm_process(self.paths, child_socket.into())?;
        let result = self.serve_requests(&socket);
        let _ = child.kill().and_then(|()| child.wait());
        result
    }

    fn serve_requests(&self, socket: &UnixStream) -> Result<Output, Error> {
        socket.set_read_timeout(Some(TPM_TIMEOUT))?;
        socket.set_write_timeout(Some(TPM_TIMEOUT))?;
        frame::send(socket, &self.job, &[])?;
        loop {
            let (message, _tpm_lock) =
                frame::receive(socket, MAX_FRAME_BYTES).map_err(|error| match error {
                    ProtocolError::Io(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        Error::Timeout
                    }
                    _ => error.into(),
                })?;
            // Whoever writes standard input may be slow.
            let is_reading_stdin = matches!(message, Message::Open(FileId::Stdin));
            socket.set_read_timeout((!is_reading_stdin).then_some(TPM_TIMEOUT))?;
            match message {
                Message::Open(id) => match self.open_file(id) {
                    Ok(fd) => frame::send(socket, &FileResult::Ok(()), &[fd.as_fd()])?,
                    Err(error) => frame::send(socket, &FileResult::Err(error), &[])?,
                },
                Message::Replace(id, bytes) => {
                    frame::send(socket, &self.replace_file(id, &bytes), &[])?
                }
                Message::StdinConsumed => {}
                Message::ExtendTimeout => (self.extend_timeout)(),
                Message::Finished(result) => return Ok(result?),
            }
        }
    }

    fn open_file(&self, id: FileId) -> Result<OwnedFd, FileError> {
        use FileError::NotPermitted;
        match (id, &self.job) {
            (FileId::Stdin, Job::AddSecret { .. } | Job::InstallPolicy { path: None }) => {
                Ok(io::stdin().as_fd().try_clone_to_owned()?)
            }
            (FileId::Recipient(index), _) => {
                Ok(self.recipients.get(index).ok_or(NotPermitted)?.try_clone_to_owned()?)
            }
            (FileId::PolicyArgument, Job::Enroll { policy, .. }) => {
                files::open_trusted_path(policy)
            }
            (FileId::PolicyArgument, Job::InstallPolicy { path: Some(path) }) => {
                files::open_untrusted_path(path)
            }
            (FileId::ChainArgument(index), Job::Enroll { chains, .. }) => {
                files::open_trusted_path(chains.get(index).ok_or(NotPermitted)?)
            }
            (FileId::RawDevice, _) if !self.paths.is_dev => {
                Ok(std::fs::File::options().read(true).write(true).open(RAW_DEVICE)?.into())
            }
            (
                FileId::Vault,
                Job::Attest { .. } | Job::Enroll { .. } | Job::InstallPolicy { .. } | Job::Survey,
            ) => Err(NotPermitted),
            _ => files::open_helper_file(self.paths.get_path(id).ok_or(NotPermitted)?),
        }
    }

    fn replace_file(&self, id: FileId, bytes: &[u8]) -> FileResult {
        let (path, mode) = match (id, &self.job) {
            (FileId::Policy, Job::Enroll { .. } | Job::InstallPolicy { .. }) => {
                (&self.paths.policy, 0o644)
            }
            (FileId::Chain, Job::Enroll { .. }) => (&self.paths.chain, 0o644),
            (FileId::Vault, Job::Decide | Job::AddSecret { .. } | Job::RemoveSecret { .. }) => {
                (&self.paths.vault, 0o600)
            }
            _ => return Err(FileError::NotPermitted),
        };
        Ok(files::replace_file(path, bytes, mode)?)
    }
}

fn spawn_tpm_process(paths: &HelperPaths, socket: OwnedFd) -> Result<Child, Error> {
    let path =
        find_tpm_program().map_err(|source| Error::Spawn { path: PROGRAM_NAME.into(), source })?;
    let mut command = Command::new(&path);
    if let Some(directory) = &paths.dev_directory {
        command.arg("--dev").arg(directory);
    }
    // libtss2 and OpenSSL take transports, log files and modules from the environment.
    command.env_clear().env("TSS2_LOG", "all+none").stdin(socket).stdout(Stdio::null());
    command.spawn().map_err(|source| Error::Spawn { path, source })
}

/// Looks beside this executable, as the kernel reports it, and then in `../libexec`.
fn find_tpm_program() -> io::Result<PathBuf> {
    let sibling = env::current_exe()?.with_file_name(PROGRAM_NAME);
    let prefix = sibling.ancestors().nth(2).unwrap_or(Path::new("/"));
    let installed = prefix.join("libexec").join(PROGRAM_NAME);
    Ok(if sibling.exists() { sibling } else { installed })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_gets_only_its_own_files() {
        let directory = tempfile::tempdir().unwrap();
        let paths = HelperPaths::new_dev(directory.path());
        let create_monitor =
            |job| Monitor { paths: &paths, job, recipients: &[], extend_timeout: &|| () };
        let decide = create_monitor(Job::Decide);
        assert_eq!(decide.replace_file(FileId::Vault, b"vault"), Ok(()));
        assert!(decide.open_file(FileId::Vault).is_ok());
        for id in [FileId::Policy, FileId::Chain, FileId::ChainCache, FileId::Cmdline] {
            assert_eq!(decide.replace_file(id, b""), Err(FileError::NotPermitted));
        }
        let survey = create_monitor(Job::Survey);
        assert_eq!(survey.replace_file(FileId::Vault, b""), Err(FileError::NotPermitted));
        for id in [
            FileId::Vault,
            FileId::Stdin,
            FileId::PolicyArgument,
            FileId::ChainArgument(0),
            FileId::Recipient(0),
        ] {
            assert_eq!(survey.open_file(id).err(), Some(FileError::NotPermitted));
        }
    }
}
