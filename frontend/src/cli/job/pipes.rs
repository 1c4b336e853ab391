//! Copies a command's output to this process's pipes and sockets.
//!
//! Whoever reads a pipe waits until every write end is closed. A session's background process, or
//! the socket buffer of a stopped helper, would hold one after `ravelin` has exited. So the command
//! gets pipes of its own.

use std::io::{self, PipeReader};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};

use ravelin::Command;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};
use rustix::stdio::{stderr, stdout};

const BUFFER_BYTES: usize = 64 << 10;

/// A pipe that the command writes to instead of `destination`.
pub struct OutputPipe {
    source: PipeReader,
    destination: BorrowedFd<'static>,
}

/// Gives `command` a new pipe for each of standard output and error that is a pipe or a socket.
pub fn redirect_output(command: &mut Command) -> io::Result<Vec<OutputPipe>> {
    let stdout_inode = get_pipe_inode(stdout())?;
    let stderr_inode = get_pipe_inode(stderr())?;
    let mut pipes = Vec::new();
    if stdout_inode.is_some() {
        let (source, writer) = io::pipe()?;
        // One pipe for both keeps the order of their writes.
        if stderr_inode == stdout_inode {
            command.stderr(writer.try_clone()?);
        }
        command.stdout(writer);
        pipes.push(OutputPipe { source, destination: stdout() });
    }
    if stderr_inode.is_some() && stderr_inode != stdout_inode {
        let (source, writer) = io::pipe()?;
        command.stderr(writer);
        pipes.push(OutputPipe { source, destination: stderr() });
    }
    Ok(pipes)
}

/// Returns the device and inode numbers of `stream` if it is a pipe or a socket.
fn get_pipe_inode(stream: BorrowedFd) -> io::Result<Option<(u64, u64)>> {
    let stat = fstat(stream)?;
    let is_pipe =
        matches!(FileType::from_raw_mode(stat.st_mode), FileType::Fifo | FileType::Socket);
    Ok(is_pipe.then_some((stat.st_dev, stat.st_ino)))
}

impl OutputPipe {
    /// Copies on a new thread, so that a slow reader delays neither signals nor the timeout.
    pub fn start_copying(self) -> io::Result<Copier> {
        let (control, thread_control) = UnixStream::pair()?;
        let thread = thread::Builder::new()
            .spawn(move || self.copy_output(&thread_control).ok().map(|()| self.source))?;
        Ok(Copier { control, thread })
    }

    /// Fails when the destination's reader has gone. Closing the source then gives the command the
    /// `SIGPIPE` that it would have had from the destination.
    fn copy_output(&self, control: &UnixStream) -> rustix::io::Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let mut fds = [
                PollFd::new(control, PollFlags::IN),
                PollFd::new(&self.source, PollFlags::IN),
                PollFd::new(&self.destination, PollFlags::empty()),
            ];
            retry_on_intr(|| poll(&mut fds, None))?;
            let [has_exited, _, is_broken] = fds.map(|fd| !fd.revents().is_empty());
            if is_broken && !has_exited {
                return Err(Errno::PIPE);
            }
            // After the exit this covers all that the command wrote, and bounds the copy although
            // a background process keeps writing.
            let byte_count = ioctl_fionread(&self.source)? as usize;
            let result = self.copy_bytes(byte_count, &mut buffer);
            if has_exited || byte_count == 0 {
                return Ok(());
            }
            result?;
        }
    }

    fn copy_bytes(&self, mut byte_count: usize, buffer: &mut [u8]) -> rustix::io::Result<()> {
        while byte_count > 0 {
            let chunk = &mut buffer[..byte_count.min(BUFFER_BYTES)];
            let read_count = retry_on_intr(|| rustix::io::read(&self.source, &mut *chunk))?;
            if read_count == 0 {
                break;
            }
            write_all(self.destination, &chunk[..read_count])?;
            byte_count -= read_count;
        }
        Ok(())
    }
}

/// The thread that copies one pipe. Its descriptor becomes readable when the thread has finished.
pub struct Copier {
    control: UnixStream,
    thread: JoinHandle<Option<PipeReader>>,
}

impl Copier {
    /// Notifies the thread that the command has exited: it copies what is buffered, and finishes.
    pub fn request_flush(&self) {
        let _ = self.control.shutdown(Shutdown::Write);
    }

    /// Waits for the thread, and returns the pipe's read end unless that was closed.
    pub fn join(self) -> Option<PipeReader> {
        self.thread.join().ok().flatten()
    }
}

impl AsFd for Copier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }
}

/// Writes to an inherited descriptor, which another program may have made non-blocking.
pub fn write_all(destination: BorrowedFd, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(destination, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::new(&destination, PollFlags::OUT)], None)
            }
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}
