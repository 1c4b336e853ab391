//! The socket that callers connect to: systemd's, or one of the helper's own.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};

use ravelin_proto::error::{Busy, Context, RequestError, SetupError, Step};
use ravelin_proto::frame;
use ravelin_proto::message::Reply;
use ravelin_sys::process;

use ravelin_tpm_protocol::HelperPaths;

pub struct Listener {
    socket: UnixListener,
    /// The device and inode of its file.
    pub file_identity: (u64, u64),
    /// Closed briefly when descriptors run out, so that a client can be accepted and rejected.
    reserved_fd: Option<File>,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sends `reason` to a client, if that is possible without blocking.
pub fn send_rejection(socket: impl AsFd, reason: RequestError) {
    let _ = frame::try_send(socket, &frame::encode(&Reply::Refused(reason)), &[]);
}

impl Listener {
    pub fn open(paths: &HelperPaths) -> Result<Self, SetupError> {
        Self::bind(paths).context_path(Step::Listen, &paths.socket)
    }

    fn bind(paths: &HelperPaths) -> io::Result<Self> {
        let socket = match sd_notify::listen_fds()?.next() {
            #[allow(unsafe_code)]
            Some(inherited_fd) => {
                // SAFETY: systemd passed this descriptor, and nothing else in this process uses it.
                UnixListener::from(unsafe { process::take_inherited_fd(inherited_fd) }?)
            }
            None if UnixStream::connect(&paths.socket).is_ok() => {
                return Err(rustix::io::Errno::ADDRINUSE.into());
            }
            None => {
                let _ = fs::remove_file(&paths.socket);
                let socket = UnixListener::bind(&paths.socket)?;
                fs::set_permissions(&paths.socket, fs::Permissions::from_mode(0o666))
                    .map(|()| socket)?
            }
        };
        socket.set_nonblocking(true)?;
        let metadata = fs::metadata(socket.local_addr()?.as_pathname().unwrap_or(&paths.socket))?;
        Ok(Self {
            socket,
            file_identity: (metadata.dev(), metadata.ino()),
            reserved_fd: File::open("/").ok(),
        })
    }

    pub fn accept(&mut self) -> Option<OwnedFd> {
        match self.socket.accept() {
            Ok((socket, _)) => return Some(socket.into()),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                self.reserved_fd = None;
                if let Ok((socket, _)) = self.socket.accept() {
                    send_rejection(socket, Busy::Descriptors.into());
                }
                self.reserved_fd = File::open("/").ok();
            }
            Err(_) => {}
        }
        None
    }
}
