//! Collects a command's output, up to a size limit.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::ioctl_fionbio;

use crate::connection::to_lost_error;
use crate::wait::Wait;
use crate::{Child, Exit, Result, stdio};

pub const READ_BUFFER_BYTES: usize = 64 << 10;
/// The maximum capacity of a pipe.
const MAX_PIPE_BYTES: usize = 1 << 20;

/// A finished command's output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The exit status.
    pub exit: Exit,
    /// What it wrote to standard output or to its terminal, up to the
    /// [limit](crate::Command::max_output).
    pub stdout: Vec<u8>,
    /// What it wrote to standard error, up to the limit.
    pub stderr: Vec<u8>,
    /// Whether standard output exceeded the limit.
    pub stdout_truncated: bool,
    /// Whether standard error exceeded the limit.
    pub stderr_truncated: bool,
}

impl Output {
    pub(crate) fn new(exit: Exit, [stdout, stderr]: [Sink; 2]) -> Self {
        Self {
            exit,
            stdout: stdout.bytes,
            stderr: stderr.bytes,
            stdout_truncated: stdout.truncated,
            stderr_truncated: stderr.truncated,
        }
    }
}

#[derive(Default)]
pub struct Sink {
    bytes: Vec<u8>,
    truncated: bool,
}

impl Sink {
    /// Keeps as much of `bytes` as fits in a total of `max_bytes`.
    pub fn append(&mut self, bytes: &[u8], max_bytes: usize) {
        let kept_bytes = bytes.len().min(max_bytes - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..kept_bytes]);
        self.truncated |= kept_bytes < bytes.len();
    }
}

pub struct Stream {
    pub fd: OwnedFd,
    /// 0 for standard output and the terminal, 1 for standard error.
    pub sink_index: usize,
    pub is_open: bool,
}

impl Stream {
    /// Passes the available bytes to `consume`. It stops after `MAX_PIPE_BYTES`, so that a continuous
    /// writer cannot starve the other streams.
    pub fn drain(&mut self, buffer: &mut [u8], mut consume: impl FnMut(&[u8])) -> io::Result<()> {
        let mut total_bytes = 0;
        while self.is_open && total_bytes < MAX_PIPE_BYTES {
            let count = match stdio::read(&self.fd, buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                result => result?,
            };
            consume(&buffer[..count]);
            self.is_open = count > 0;
            total_bytes += count;
        }
        Ok(())
    }
}

impl Child {
    /// Takes its terminal and its output pipes, in that order, and makes them non-blocking.
    pub(crate) fn take_output_streams(&mut self) -> io::Result<Vec<Stream>> {
        let sources = [
            (self.terminal.take().map(OwnedFd::from), 0),
            (self.stdout.take().map(OwnedFd::from), 0),
            (self.stderr.take().map(OwnedFd::from), 1),
        ];
        let mut streams = Vec::new();
        for (fd, sink_index) in
            sources.into_iter().filter_map(|(fd, sink_index)| Some((fd?, sink_index)))
        {
            ioctl_fionbio(&fd, true)?;
            streams.push(Stream { fd, sink_index, is_open: true });
        }
        Ok(streams)
    }

    /// Reads until the command exits rather than until EOF, because a background process may keep
    /// the pipes open.
    pub(crate) async fn collect_output(mut self, wait: Wait<'_>) -> Result<Output> {
        self.stdin = None;
        let mut streams = self.take_output_streams().map_err(to_lost_error)?;
        let mut sinks: [Sink; 2] = Default::default();
        let mut buffer = vec![0; if streams.is_empty() { 0 } else { READ_BUFFER_BYTES }];
        let exit = loop {
            if let Some(events) = self.events() {
                let open = streams.iter().filter(|stream| stream.is_open);
                let fds = Vec::from_iter(open.map(|stream| stream.fd.as_fd()).chain([events]));
                wait.wait_until_readable(&fds, self.get_deadline()).await.map_err(to_lost_error)?;
            }
            let exit = self.state.poll(wait).await?;
            for stream in &mut streams {
                let sink = &mut sinks[stream.sink_index];
                stream
                    .drain(&mut buffer, |bytes| sink.append(bytes, self.max_output))
                    .map_err(to_lost_error)?;
            }
            if let Some(exit) = exit {
                break exit;
            }
        };
        streams.into_iter().for_each(|stream| self.discard_output(stream.fd));
        Ok(Output::new(exit, sinks))
    }
}
