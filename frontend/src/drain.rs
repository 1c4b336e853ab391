//! The client's end of a session command's drain socket.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use ravelin_proto::frame;

/// Passes the read ends of a command's output to its supervisor, which outlives this process.
#[derive(Debug)]
pub struct DrainSocket(UnixStream);

impl DrainSocket {
    /// Returns the client's end and the supervisor's.
    pub fn create_pair() -> io::Result<(Self, OwnedFd)> {
        let (client_end, supervisor_end) = UnixStream::pair()?;
        Ok((Self(client_end), supervisor_end.into()))
    }

    pub fn send_stream(&self, stream: OwnedFd) {
        // This fails if the supervisor has exited, which it does when no background process is left.
        let _ = frame::try_send(&self.0, &frame::encode(&()), &[stream.as_fd()]);
    }
}

impl Drop for DrainSocket {
    fn drop(&mut self) {
        // Closing sends no EOF while a fork in another thread holds a duplicate.
        let _ = self.0.shutdown(Shutdown::Write);
    }
}
