//! A command's standard streams, and its terminal.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::termios::{Winsize, tcsetwinsize};

/// The source or destination of a standard stream. Any owned descriptor also converts into one.
#[derive(Debug)]
pub struct Stdio(pub(crate) Source);

#[derive(Debug)]
pub enum Source {
    Inherit,
    Null,
    Pipe,
    Fd(OwnedFd),
}

impl Stdio {
    /// This process's own stream.
    pub const fn inherit() -> Self {
        Self(Source::Inherit)
    }

    /// `/dev/null`.
    pub const fn null() -> Self {
        Self(Source::Null)
    }

    /// A new pipe, whose other end is in the [`Child`](crate::Child).
    pub const fn piped() -> Self {
        Self(Source::Pipe)
    }
}

impl<T: Into<OwnedFd>> From<T> for Stdio {
    fn from(fd: T) -> Self {
        Self(Source::Fd(fd.into()))
    }
}

/// One stream's descriptors, for one spawn.
pub enum StreamFds<'a> {
    Borrowed(BorrowedFd<'a>),
    Owned { child_fd: OwnedFd, parent_fd: Option<OwnedFd> },
}

impl Source {
    /// Opens the descriptors for the standard stream whose number is `stream`.
    pub fn open(&self, stream: usize) -> io::Result<StreamFds<'_>> {
        Ok(match self {
            Self::Fd(fd) => StreamFds::Borrowed(fd.as_fd()),
            Self::Inherit => StreamFds::Borrowed(
                [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()][stream],
            ),
            Self::Null => {
                let null =
                    File::options().read(stream == 0).write(stream != 0).open("/dev/null")?;
                StreamFds::Owned { child_fd: null.into(), parent_fd: None }
            }
            Self::Pipe => {
                let (reader, writer) = io::pipe()?;
                let (reader, writer) = (OwnedFd::from(reader), OwnedFd::from(writer));
                let (child_fd, parent_fd) =
                    if stream == 0 { (reader, writer) } else { (writer, reader) };
                StreamFds::Owned { child_fd, parent_fd: Some(parent_fd) }
            }
        })
    }
}

impl StreamFds<'_> {
    pub fn get_child_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Borrowed(fd) => *fd,
            Self::Owned { child_fd, .. } => child_fd.as_fd(),
        }
    }

    pub fn into_parent_fd(self) -> Option<OwnedFd> {
        match self {
            Self::Borrowed(_) => None,
            Self::Owned { parent_fd, .. } => parent_fd,
        }
    }
}

/// The master side of a command's [terminal](crate::Command::terminal). Writes are the command's
/// input, and reads are its output. Dropping it hangs up the terminal.
#[derive(Debug)]
pub struct Terminal(pub(crate) OwnedFd);

impl Terminal {
    /// Changes its size, which sends the command `SIGWINCH`.
    pub fn resize(&self, rows: u16, columns: u16) -> io::Result<()> {
        Ok(tcsetwinsize(
            self,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )?)
    }
}

/// Reads from a pipe or a terminal, mapping a terminal's `EIO` to EOF.
pub fn read(fd: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    match rustix::io::retry_on_intr(|| rustix::io::read(&fd, &mut *buffer)) {
        Err(Errno::IO) => Ok(0),
        result => Ok(result?),
    }
}

impl Read for &Terminal {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        read(&self.0, buffer)
    }
}

impl Write for &Terminal {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(&self.0, bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Terminal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Terminal> for OwnedFd {
    fn from(terminal: Terminal) -> Self {
        terminal.0
    }
}
