//! The queue in front of a command's standard input.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, ioctl_fionbio};

/// ^D, the default `VEOF` of a terminal.
const END_OF_FILE: u8 = 4;

pub struct Input {
    /// `None` after EOF was sent, or the command closed its end.
    fd: Option<OwnedFd>,
    is_terminal: bool,
    queue: VecDeque<u8>,
    /// Whether `fd` is in the epoll set, which it is while `queue` is not empty.
    is_registered: bool,
    is_closing: bool,
    has_partial_line: bool,
}

impl Input {
    pub fn new(fd: OwnedFd, is_terminal: bool) -> io::Result<Self> {
        ioctl_fionbio(&fd, true)?;
        Ok(Self {
            fd: Some(fd),
            is_terminal,
            queue: VecDeque::new(),
            is_registered: false,
            is_closing: false,
            has_partial_line: false,
        })
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub fn is_drained(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn enqueue(&mut self, bytes: &[u8]) {
        if let Some(last_byte) = bytes.last() {
            self.has_partial_line = !matches!(*last_byte, b'\n' | b'\r' | END_OF_FILE);
            self.queue.extend(bytes);
        }
    }

    pub fn enqueue_eof(&mut self) {
        if self.is_terminal {
            // After a partial line, the first ^D only submits that line.
            self.enqueue(&[END_OF_FILE; 2][..1 + usize::from(self.has_partial_line)]);
        } else {
            self.is_closing = true;
        }
    }

    /// Writes as much of the queue as fits, and makes `epoll_fd` report when more does.
    pub fn flush(&mut self, epoll_fd: &OwnedFd) -> io::Result<()> {
        let Some(fd) = &self.fd else {
            self.queue = VecDeque::new();
            return Ok(());
        };
        let mut is_broken = false;
        while !self.queue.is_empty() {
            match rustix::io::write(fd, self.queue.as_slices().0) {
                Ok(count) => drop(self.queue.drain(..count)),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Err(Errno::PIPE | Errno::IO) => {
                    is_broken = true;
                    self.queue = VecDeque::new();
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        match (self.is_registered, self.is_drained()) {
            (false, false) => epoll::add(epoll_fd, fd, EventData::new_u64(0), EventFlags::OUT)?,
            (true, true) => epoll::delete(epoll_fd, fd)?,
            _ => {}
        }
        self.is_registered = !self.is_drained();
        if is_broken || (self.is_closing && self.is_drained()) {
            self.fd = None;
        }
        Ok(())
    }

    /// Drops the queue, because a terminal that has hung up stays ready but accepts no more.
    pub fn discard_queue(&mut self) {
        self.queue = VecDeque::new();
    }
}
