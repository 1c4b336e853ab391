//! A command's standard input, output and error, and its terminal.

use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};

use ravelin_proto::error::{Context, InvalidRequest, RequestError, SetupError, Step};
use ravelin_proto::request::Terminal;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{FileType, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::termios::{self, Winsize, tcsetwinsize};

pub struct Streams {
    pub standard: [OwnedFd; 3],
    pub pty: Option<Pty>,
    /// The device and inode numbers of the streams that are files or devices of this user's.
    pub owned_inodes: Vec<(u64, u64)>,
    /// Whether standard output or standard error is a regular file.
    pub has_output_file: bool,
}

pub struct Pty {
    pub master: OwnedFd,
    pub slave: OwnedFd,
}

impl Streams {
    /// Checks the client's `fds`, and opens the `terminal` if one is requested. That becomes the
    /// controlling terminal of this process, which must be a session leader, so that ^Z works.
    pub fn new(fds: Vec<OwnedFd>, terminal: Option<Terminal>) -> Result<Self, RequestError> {
        let standard: [OwnedFd; 3] = fds.try_into().map_err(|_| InvalidRequest::MissingStreams)?;
        let pty = terminal.map(open_pty).transpose().context(Step::OpenTerminal)?;
        let mut streams = Self { standard, pty, owned_inodes: Vec::new(), has_output_file: false };
        for (index, stream) in streams.standard.iter_mut().enumerate() {
            let stat = rustix::fs::fstat(&*stream).context(Step::InspectStream)?;
            let file_type = FileType::from_raw_mode(stat.st_mode);
            if file_type.is_dir()
                || rustix::fs::fcntl_getfl(&*stream)
                    .context(Step::InspectStream)?
                    .contains(OFlags::PATH)
            {
                return Err(InvalidRequest::DirectoryStream.into());
            }
            if let Some(pty) = streams
                .pty
                .as_ref()
                .filter(|_| terminal.is_some_and(|terminal| terminal.streams[index]))
            {
                *stream = pty.slave.try_clone().context(Step::OpenTerminal)?;
                continue;
            }
            if stat.st_uid == rustix::process::geteuid().as_raw()
                && (file_type.is_file() || file_type.is_char_device())
            {
                streams.owned_inodes.push((stat.st_dev, stat.st_ino));
            }
            streams.has_output_file |= index > 0 && file_type.is_file();
        }
        Ok(streams)
    }
}

fn open_pty(terminal: Terminal) -> rustix::io::Result<Pty> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    tcsetwinsize(
        &master,
        Winsize { ws_row: terminal.rows, ws_col: terminal.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut attributes = termios::tcgetattr(&slave)?;
    attributes.input_modes |= termios::InputModes::IUTF8;
    termios::tcsetattr(&slave, termios::OptionalActions::Now, &attributes)?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    Ok(Pty { master, slave })
}

/// Duplicates three descriptors onto this process's standard streams.
pub fn redirect_stdio([input, output, error]: [&OwnedFd; 3]) -> Result<(), SetupError> {
    dup2_stdin(input)
        .and_then(|()| dup2_stdout(output))
        .and_then(|()| dup2_stderr(error))
        .context(Step::RedirectStreams)
}

/// Closes this process's standard streams, and keeps their numbers in use with an eventfd.
pub fn detach_stdio() -> Result<(), SetupError> {
    let placeholder = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
        .context(Step::RedirectStreams)?;
    redirect_stdio([&placeholder; 3])?;
    if placeholder.as_raw_fd() < 3 {
        let _ = placeholder.into_raw_fd();
    }
    Ok(())
}
