//! Frames on a Unix stream socket: `RV`, a 16-bit version, a 32-bit length, then postcard.
//! Numbers are little-endian. Descriptors travel with a frame's first byte.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::ProtocolError;
use crate::limits::MAX_FRAME_FDS;

pub const VERSION: u16 = 2;
const MAGIC: [u8; 2] = *b"RV";
const HEADER_BYTES: usize = 8;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_FRAME_FDS));
/// The increment of a body's buffer, so that a declared length alone allocates little memory.
const GROWTH_BYTES: usize = 256 << 10;

#[cfg(target_os = "linux")]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::NOSIGNAL, RecvFlags::CMSG_CLOEXEC);
#[cfg(not(target_os = "linux"))]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::empty(), RecvFlags::empty());

/// Encodes `message` as one frame.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    bytes.extend(MAGIC.into_iter().chain(VERSION.to_le_bytes()).chain([0; 4]));
    let mut bytes = postcard::to_extend(message, bytes).expect("every message is serializable");
    let length = u32::try_from(bytes.len() - HEADER_BYTES).unwrap_or(u32::MAX);
    bytes[4..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
    bytes
}

/// Decodes a frame's body, which must contain exactly one message.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, ProtocolError> {
    match postcard::take_from_bytes(body) {
        Ok((message, [])) => Ok(message),
        _ => Err(ProtocolError::Malformed),
    }
}

/// Sends one message.
pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    send_encoded(socket, &encode(message), fds)
}

/// Sends frames that [`encode`] returned.
pub fn send_encoded(socket: impl AsFd, mut bytes: &[u8], mut fds: &[BorrowedFd]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[send_partial(socket.as_fd(), bytes, fds, SendFlags::empty())?..];
        fds = &[];
    }
    Ok(())
}

/// Sends without blocking, and returns the number of bytes sent.
pub fn try_send(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<usize> {
    send_partial(socket.as_fd(), bytes, fds, SendFlags::DONTWAIT)
}

fn send_partial(
    socket: BorrowedFd,
    bytes: &[u8],
    fds: &[BorrowedFd],
    flags: SendFlags,
) -> io::Result<usize> {
    let mut control_buffer = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut control_buffer);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other(ProtocolError::TooManyDescriptors));
    }
    Ok(retry_on_intr(|| sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags | FLAGS.0))?)
}

/// Waits for one message of at most `limit` bytes.
pub fn receive<T: DeserializeOwned>(
    socket: impl AsFd,
    limit: usize,
) -> Result<(T, Vec<OwnedFd>), ProtocolError> {
    let mut reader = Reader::new(limit).with_descriptors();
    reader.fill(socket.as_fd(), RecvFlags::empty())?;
    reader.finish()
}

/// Reassembles frames from a socket without blocking. It never reads past the end of a frame, so
/// the socket can be passed to another process between two frames.
#[derive(Debug)]
pub struct Reader {
    limit: usize,
    accepts_fds: bool,
    bytes: Vec<u8>,
    fds: Vec<OwnedFd>,
}

impl Reader {
    /// Creates a reader that accepts no descriptors: closing one from an untrusted peer can block.
    pub fn new(limit: usize) -> Self {
        Self { limit, accepts_fds: false, bytes: Vec::new(), fds: Vec::new() }
    }

    pub fn with_descriptors(self) -> Self {
        Self { accepts_fds: true, ..self }
    }

    /// Returns the next message, or `None` if it is incomplete.
    pub fn poll<T: DeserializeOwned>(
        &mut self,
        socket: impl AsFd,
    ) -> Result<Option<(T, Vec<OwnedFd>)>, ProtocolError> {
        match self.fill(socket.as_fd(), RecvFlags::DONTWAIT) {
            Ok(()) => self.finish().map(Some),
            Err(ProtocolError::Io(errno)) if errno == Errno::AGAIN.into() => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn count_missing_bytes(&self) -> Result<usize, ProtocolError> {
        let Some(&[m0, m1, v0, v1, length @ ..]) = self.bytes.first_chunk::<HEADER_BYTES>() else {
            return Ok(HEADER_BYTES - self.bytes.len());
        };
        let (version, length) = (u16::from_le_bytes([v0, v1]), u32::from_le_bytes(length) as usize);
        if [m0, m1] != MAGIC {
            Err(ProtocolError::UnknownProtocol)
        } else if version != VERSION {
            Err(ProtocolError::Version(version))
        } else if length > self.limit {
            Err(ProtocolError::TooLong { length, limit: self.limit })
        } else {
            Ok(HEADER_BYTES + length - self.bytes.len())
        }
    }

    fn fill(&mut self, socket: BorrowedFd, flags: RecvFlags) -> Result<(), ProtocolError> {
        while let missing @ 1.. = self.count_missing_bytes()? {
            let mut control_buffer = [MaybeUninit::uninit(); CONTROL_BYTES];
            let control_length = if self.accepts_fds { CONTROL_BYTES } else { 0 };
            let mut control = RecvAncillaryBuffer::new(&mut control_buffer[..control_length]);
            let offset = self.bytes.len();
            self.bytes.resize(offset + missing.min(GROWTH_BYTES), 0);
            let mut buffers = [IoSliceMut::new(&mut self.bytes[offset..])];
            let received =
                retry_on_intr(|| recvmsg(socket, &mut buffers, &mut control, flags | FLAGS.1));
            self.bytes.truncate(offset + received.as_ref().map_or(0, |received| received.bytes));
            let received = received.map_err(|errno| ProtocolError::Io(errno.into()))?;
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(fds) = message {
                    self.fds.extend(fds);
                }
            }
            if received.flags.contains(ReturnFlags::CTRUNC) || self.fds.len() > MAX_FRAME_FDS {
                return Err(ProtocolError::TooManyDescriptors);
            }
            if received.bytes == 0 {
                return Err(ProtocolError::Closed);
            }
        }
        Ok(())
    }

    fn finish<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<OwnedFd>), ProtocolError> {
        let (bytes, fds) = (std::mem::take(&mut self.bytes), std::mem::take(&mut self.fds));
        Ok((decode(&bytes[HEADER_BYTES..])?, fds))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn receive_string(bytes: &[u8]) -> Result<String, ProtocolError> {
        let (mut sender, receiver) = UnixStream::pair().unwrap();
        sender.write_all(bytes).unwrap();
        drop(sender);
        receive(&receiver, 16).map(|(message, _)| message)
    }

    #[test]
    fn frame_is_reassembled_from_single_bytes() {
        let (mut sender, receiver) = UnixStream::pair().unwrap();
        let mut reader = Reader::new(16);
        for byte in encode(&"hello") {
            assert!(reader.poll::<String>(&receiver).unwrap().is_none());
            sender.write_all(&[byte]).unwrap();
        }
        assert_eq!(reader.poll::<String>(&receiver).unwrap().unwrap().0, "hello");
    }

    #[test]
    fn descriptors_stay_with_their_own_frame() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        send(&sender, &1_u8, &[]).unwrap();
        send(&sender, &2_u8, &[sender.as_fd()]).unwrap();
        send(&sender, &3_u8, &[sender.as_fd()]).unwrap();
        assert_eq!(Reader::new(1).poll::<u8>(&receiver).unwrap().unwrap().0, 1);
        assert_eq!(receive::<u8>(&receiver, 1).unwrap().1.len(), 1);
        assert!(matches!(
            Reader::new(1).poll::<u8>(&receiver),
            Err(ProtocolError::TooManyDescriptors)
        ));
    }

    #[test]
    fn each_invalid_frame_has_a_distinct_error() {
        assert_eq!(receive_string(b"RV\x02\0\x02\0\0\0\x01a").unwrap(), "a");
        assert!(matches!(receive_string(b"GET / HTTP/1.1"), Err(ProtocolError::UnknownProtocol)));
        assert!(matches!(
            receive_string(b"RV\x01\0\x02\0\0\0\x01a"),
            Err(ProtocolError::Version(1))
        ));
        assert!(matches!(
            receive_string(b"RV\x02\0\xff\xff\xff\xff"),
            Err(ProtocolError::TooLong { .. })
        ));
        assert!(matches!(
            receive_string(b"RV\x02\0\x03\0\0\0\x01ab"),
            Err(ProtocolError::Malformed)
        ));
        assert!(matches!(receive_string(b"RV\x02\0\x03\0\0\0\x01"), Err(ProtocolError::Closed)));
    }
}
