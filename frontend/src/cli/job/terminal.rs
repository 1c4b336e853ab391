//! Relays between the caller's terminal and the command's pseudoterminal. The command never gets a
//! descriptor of the caller's.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;

use ravelin::{Command, Stdio, Terminal};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::process::getpgrp;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{
    LocalModes, OptionalActions, SpecialCodeIndex, Termios, isatty, tcgetattr, tcgetpgrp,
    tcgetwinsize, tcsetattr,
};

use super::pipes::write_all;

/// The interval for detecting changes that raise no event: a move to the foreground, or new modes.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// Enough reads to empty a terminal's buffer.
const MAX_READS_PER_TRANSFER: usize = 256;

/// Gives the command a terminal if standard input is one, for the streams that are terminals.
pub fn request_terminal(command: &mut Command) {
    let Ok(size) = tcgetwinsize(stdin()) else { return };
    command.terminal(size.ws_row, size.ws_col);
    if !isatty(stdout()) {
        command.stdout(Stdio::inherit());
    }
    if !isatty(stderr()) {
        command.stderr(Stdio::inherit());
    }
}

/// Dropping it restores the caller's terminal.
pub struct Relay {
    /// `None` after the caller's terminal has hung up.
    master: Option<Terminal>,
    /// Whether a sandboxed process has the terminal open.
    is_open: bool,
    output: BorrowedFd<'static>,
    /// The caller's modes, while its terminal is raw.
    saved_modes: Option<Termios>,
    /// Input that has not yet been written to `master`.
    pending_input: Vec<u8>,
    saw_suspend_key: bool,
    /// Whether another process, such as a pager at the end of a pipeline, may be reading the
    /// terminal. Input is then not read until the command leaves canonical mode or disables echo.
    is_shared: bool,
}

impl Relay {
    pub fn new(master: Terminal) -> io::Result<Self> {
        ioctl_fionbio(&master, true)?;
        let is_pipe =
            FileType::from_raw_mode(rustix::fs::fstat(stdout())?.st_mode) == FileType::Fifo;
        let mut relay = Self {
            master: Some(master),
            is_open: true,
            output: [stdout(), stderr()].into_iter().find(|fd| isatty(fd)).unwrap_or(stdin()),
            saved_modes: None,
            pending_input: Vec::new(),
            saw_suspend_key: false,
            is_shared: is_pipe && tcgetpgrp(stdin()).is_ok(),
        };
        relay.transfer_data();
        Ok(relay)
    }

    /// Returns the descriptors and the timeout to poll before the next
    /// [`transfer_data`](Self::transfer_data).
    pub fn get_poll_fds(&self) -> (Vec<PollFd<'_>>, Option<Timespec>) {
        let Some(master) = &self.master else { return Default::default() };
        let mut fds = Vec::new();
        if self.is_open {
            let output_flags =
                if self.pending_input.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
            fds.push(PollFd::new(master, PollFlags::IN | output_flags));
        }
        if self.saved_modes.is_some() && self.pending_input.is_empty() {
            fds.push(PollFd::from_borrowed_fd(stdin(), PollFlags::IN));
        }
        (fds, (self.saved_modes.is_none() || !self.is_open).then_some(POLL_INTERVAL))
    }

    /// Copies the available data in both directions.
    pub fn transfer_data(&mut self) {
        if self.saved_modes.is_none() {
            self.enter_raw_mode();
        }
        if self.saved_modes.is_some() && self.pending_input.is_empty() {
            self.read_input(None);
        }
        let Some(mut master) = self.master.as_ref() else { return };
        if !self.pending_input.is_empty() {
            match master.write(&self.pending_input) {
                Ok(count) => _ = self.pending_input.drain(..count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.pending_input.clear(),
            }
        }
        let mut buffer = [0; 16 << 10];
        for _ in 0..MAX_READS_PER_TRANSFER {
            let read = master.read(&mut buffer);
            self.is_open = !matches!(read, Ok(0));
            let Ok(count @ 1..) = read else { break };
            let _ = write_all(self.output, &buffer[..count]);
        }
    }

    /// Makes the caller's terminal raw, so that the command's own does the editing and the signals.
    fn enter_raw_mode(&mut self) {
        let (Some(master), Ok(modes)) = (&self.master, tcgetattr(stdin())) else { return };
        if is_in_background() {
            return;
        }
        let is_canonical =
            |modes: &Termios| modes.local_modes.contains(LocalModes::ICANON | LocalModes::ECHO);
        let needs_input =
            !self.is_shared || tcgetattr(master).is_ok_and(|master| !is_canonical(&master));
        // Entering raw mode would turn a queued EOF character into a NUL.
        if modes.local_modes.contains(LocalModes::ICANON) {
            while self.read_input(Some(modes.special_codes[SpecialCodeIndex::VEOF])) {}
        }
        if !needs_input && self.pending_input.is_empty() {
            return;
        }
        if is_raw(&modes)
            || tcsetattr(stdin(), OptionalActions::Now, &make_raw_modes(&modes)).is_ok()
        {
            (self.saved_modes, self.is_shared) = (Some(modes), false);
        }
    }

    /// After a stop, in which the shell may have put its own modes back or kept the terminal.
    pub fn resume(&mut self) {
        self.saved_modes = self.saved_modes.take().filter(|_| !is_in_background());
        if let Some(modes) = self.saved_modes.as_ref().filter(|modes| !is_raw(modes)) {
            let _ = tcsetattr(stdin(), OptionalActions::Now, &make_raw_modes(modes));
        }
        self.resize();
        self.transfer_data();
    }

    /// Appends available input to `pending_input`, and returns whether to read again. In canonical
    /// mode, `eof_character` is appended to a line that has no newline.
    fn read_input(&mut self, eof_character: Option<u8>) -> bool {
        let mut state = [PollFd::from_borrowed_fd(stdin(), PollFlags::IN)];
        if poll(&mut state, Some(&Timespec::default())) != Ok(1) {
            return false;
        }
        let mut buffer = [0; 4096];
        let input = match rustix::io::read(stdin(), &mut buffer) {
            Ok(count) if count > 0 || !state[0].revents().contains(PollFlags::HUP) => {
                &buffer[..count]
            }
            Err(Errno::AGAIN | Errno::INTR) => return false,
            _ => {
                self.master = None;
                return false;
            }
        };
        let suspend =
            self.saved_modes.as_ref().map(|modes| modes.special_codes[SpecialCodeIndex::VSUSP]);
        self.saw_suspend_key = suspend.is_some_and(|key| input.contains(&key));
        self.pending_input.extend(input);
        self.pending_input.extend(eof_character.filter(|_| input.last() != Some(&b'\n')));
        self.pending_input.len() < buffer.len()
    }

    /// Returns whether the last input contained ^Z, and clears that flag.
    pub fn take_suspend_key(&mut self) -> bool {
        std::mem::take(&mut self.saw_suspend_key)
    }

    pub fn resize(&self) {
        if let (Some(master), Ok(size)) = (&self.master, tcgetwinsize(stdin())) {
            let _ = master.resize(size.ws_row, size.ws_col);
        }
    }

    /// Restores the caller's terminal, and returns the command's unless that was hung up.
    pub fn into_terminal(mut self) -> Option<Terminal> {
        self.master.take()
    }

    /// Restores the caller's terminal modes until the next [`transfer_data`](Self::transfer_data).
    pub fn restore_modes(&mut self) {
        if let Some(modes) = self.saved_modes.take().filter(|modes| !is_raw(modes)) {
            let _ = tcsetattr(stdin(), OptionalActions::Now, &modes);
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.restore_modes();
    }
}

fn is_in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// Whether `modes` are raw. Modes that were already raw are not restored: another process, such as
/// an overlapping run, set them and restores its own.
fn is_raw(modes: &Termios) -> bool {
    !modes.local_modes.intersects(LocalModes::ICANON | LocalModes::ISIG | LocalModes::ECHO)
}

fn make_raw_modes(modes: &Termios) -> Termios {
    let mut raw = modes.clone();
    raw.make_raw();
    // Whoever reads the command's output may print it here.
    if !isatty(stdout()) {
        raw.output_modes = modes.output_modes;
    }
    raw
}
