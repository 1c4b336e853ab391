//! Discards what a session's background processes write after their command has exited.
//!
//! The client owns the read ends of the command's output pipes. Closing them would kill a
//! background writer with `SIGPIPE`, and keeping them unread would block it. So the client collects
//! the command's output and then sends the read ends here, over the drain socket.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use ravelin_proto::frame::Reader;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, Result, ioctl_fionbio};

/// Standard output, standard error and the terminal.
const MAX_STREAMS: usize = 3;
const READ_BYTES: usize = 64 << 10;

/// Readable when [`handle_events`](Self::handle_events) has work to do.
pub struct OutputDrain {
    epoll: OwnedFd,
    /// `None` once the client has closed it.
    socket: Option<OwnedFd>,
    reader: Reader,
    streams: BTreeMap<RawFd, OwnedFd>,
    /// A pty master stays open after EOF: a hangup would send `SIGHUP` to the background processes.
    terminal: Option<OwnedFd>,
}

impl OutputDrain {
    pub fn new(socket: OwnedFd) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        register_fd(&epoll, &socket)?;
        Ok(Self {
            epoll,
            socket: Some(socket),
            reader: Reader::new(0).with_descriptors(),
            streams: BTreeMap::new(),
            terminal: None,
        })
    }

    /// Whether it has a stream or may still receive one.
    pub fn is_active(&self) -> bool {
        self.socket.is_some() || self.terminal.is_some() || !self.streams.is_empty()
    }

    /// Reads once from each readable descriptor. Never blocks.
    pub fn handle_events(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); MAX_STREAMS + 1];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut buffer, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            let fd = event.data.u64() as RawFd;
            if self.streams.contains_key(&fd) {
                self.discard_output(fd);
            } else {
                self.receive_streams();
            }
        }
    }

    fn receive_streams(&mut self) {
        let Some(socket) = &self.socket else { return };
        match self.reader.poll::<()>(socket) {
            Ok(None) => {}
            Ok(Some(((), streams))) => {
                for stream in streams.into_iter().take(MAX_STREAMS - self.streams.len()) {
                    let registered = ioctl_fionbio(&stream, true)
                        .and_then(|()| register_fd(&self.epoll, &stream));
                    if registered.is_ok() {
                        self.streams.insert(stream.as_raw_fd(), stream);
                    }
                }
            }
            Err(_) => {
                let _ = epoll::delete(&self.epoll, socket);
                self.socket = None;
            }
        }
    }

    fn discard_output(&mut self, fd: RawFd) {
        let stream = &self.streams[&fd];
        let mut buffer = [MaybeUninit::uninit(); READ_BYTES];
        let result = rustix::io::read(stream, &mut buffer).map(|(bytes, _)| bytes.len());
        if matches!(result, Ok(1..) | Err(Errno::AGAIN | Errno::INTR)) {
            return;
        }
        // Closing does not deregister it while the client has a duplicate.
        let _ = epoll::delete(&self.epoll, stream);
        let stream = self.streams.remove(&fd);
        // A pty master reports EOF as EIO.
        if result == Err(Errno::IO) {
            self.terminal = stream;
        }
    }
}

impl AsFd for OutputDrain {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn register_fd(epoll: &OwnedFd, fd: &OwnedFd) -> Result<()> {
    epoll::add(epoll, fd, EventData::new_u64(fd.as_raw_fd() as u64), EventFlags::IN)
}
