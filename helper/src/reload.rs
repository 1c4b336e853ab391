//! Notifies a running helper that the policy, the enrollment or the secrets have changed.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ravelin_proto::error::ProtocolError;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::status::Trust;
use ravelin_proto::{frame, limits};

use ravelin_tpm_protocol::HelperPaths;

/// Allows for a decision in progress and then a new one, each of which a slow TPM may take 110 s.
const REPLY_TIMEOUT: Duration = Duration::from_secs(240);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Frame(#[from] ProtocolError),
    #[error("it replied {0:?} instead of its status")]
    UnexpectedReply(Box<Reply>),
}

/// Makes the helper on `paths.socket` decide again, and returns that decision, or `None` if no
/// helper listens.
pub fn reload_helper(paths: &HelperPaths) -> Result<Option<Result<Trust, String>>, Error> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    let socket = match UnixStream::connect(&paths.socket) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => return Ok(None),
        result => result?,
    };
    socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
    frame::send(&socket, &ClientMessage::Reload, &[])?;
    match frame::receive(&socket, limits::MAX_REPLY_BYTES)?.0 {
        Reply::Status(status) => Ok(Some(status.trust)),
        reply => Err(Error::UnexpectedReply(Box::new(reply))),
    }
}
