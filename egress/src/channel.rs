//! Frames on a Unix stream, without blocking.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_proto::egress::MAX_FRAME_BYTES;
use ravelin_proto::error::ProtocolError;
use ravelin_proto::frame::{self, Reader};
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixStream;

pub struct Channel(UnixStream);

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel {
    pub fn new(stream: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&stream, true)?;
        UnixStream::from_std(stream.into()).map(Self)
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>), ProtocolError> {
        let mut reader = Reader::new(MAX_FRAME_BYTES).with_descriptors();
        let poll = || reader.poll(&self.0).transpose().ok_or(io::ErrorKind::WouldBlock.into());
        self.0.async_io(Interest::READABLE, poll).await?
    }

    /// Calls `drain` whenever the stream is readable, until it returns false. `drain` must read
    /// all that is available.
    pub async fn drain_until_closed(&self, drain: impl Fn() -> bool) {
        let poll = || if drain() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) };
        let _ = self.0.async_io(Interest::READABLE, poll).await;
    }

    pub async fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = || frame::try_send(&self.0, bytes, &[]);
            bytes = &bytes[self.0.async_io(Interest::WRITABLE, send).await?..];
        }
        Ok(())
    }
}
