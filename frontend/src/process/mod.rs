//! A running command whose output is both streamed and captured.

mod input;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{fmt, io};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::Signal;

use self::input::Input;
use crate::command::CAPTURED;
use crate::connection::to_lost_error;
use crate::output::{READ_BUFFER_BYTES, Sink, Stream};
use crate::wait::{Wait, block_on};
use crate::{Child, Command, Error, Exit, Output, Report, Result, Terminal};

/// What a [`Process`] did.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// It wrote to its standard output or its terminal.
    Stdout(Vec<u8>),
    /// It wrote to its standard error.
    Stderr(Vec<u8>),
    /// The input that [`Process::write_input`] had to queue has been sent.
    InputDrained,
    /// It exited. This is the last event, and it repeats.
    Exited,
}

/// A running command, as a sequence of [`Event`]s. Unlike a [`Child`], it can be shared: one thread
/// may wait for events while another sends input or signals. Dropping it kills the command and its
/// descendants.
///
/// ```
/// use ravelin::{Event, Sandbox, Stdio};
///
/// let mut command = Sandbox::new().command("cat");
/// command.stdin(Stdio::piped()).max_output(2);
/// let process = command.start_process()?;
/// process.write_input(b"hello")?;
/// assert_eq!(process.next_event()?, Event::Stdout(b"hello".into()));
/// process.close_input();
/// assert_eq!(process.next_event()?, Event::Exited);
/// assert_eq!(process.take_output().unwrap().stdout, b"he");
/// # Ok::<(), ravelin::Error>(())
/// ```
#[must_use = "dropping a process kills it"]
pub struct Process {
    command: Command,
    /// Readable when `State::advance` has work to do.
    epoll_fd: OwnedFd,
    /// Written when the command ends, to wake every thread that waits on `epoll_fd`.
    wakeup_fd: OwnedFd,
    state: Mutex<State>,
}

struct State {
    phase: Phase,
    events: VecDeque<Event>,
    /// The captured standard output and standard error, until `take_output`.
    sinks: Option<[Sink; 2]>,
}

enum Phase {
    Running(Box<RunningCommand>),
    Exited(Box<Exit>),
    Lost(String),
}

struct RunningCommand {
    child: Child,
    streams: Vec<Stream>,
    input: Option<Input>,
    terminal: Option<Terminal>,
    buffer: Vec<u8>,
}

impl Command {
    /// Starts the command as a [`Process`]. Standard input defaults to `/dev/null`: set it to
    /// [`Stdio::piped`](crate::Stdio::piped), or allocate a terminal, to send input.
    pub fn start_process(self) -> Result<Process> {
        block_on(Process::start(self, Wait::Block))
    }

    /// See [`start_process`](Self::start_process).
    #[cfg(feature = "tokio")]
    pub async fn start_process_async(self) -> Result<Process> {
        Process::start(self, Wait::Tokio).await
    }
}

impl Process {
    async fn start(command: Command, wait: Wait<'_>) -> Result<Self> {
        let epoll_fd = epoll::create(CreateFlags::CLOEXEC)?;
        let wakeup_fd = eventfd(0, EventfdFlags::CLOEXEC)?;
        register_reader(&epoll_fd, &wakeup_fd)?;
        let child = command.start(&CAPTURED, wait).await?;
        let running = RunningCommand::new(child, &epoll_fd).map_err(to_lost_error)?;
        let state = State {
            phase: Phase::Running(Box::new(running)),
            events: VecDeque::new(),
            sinks: Some(Default::default()),
        };
        Ok(Self { command, epoll_fd, wakeup_fd, state: Mutex::new(state) })
    }

    /// Waits for the next event. Events contain all output, whatever
    /// [`max_output`](Command::max_output) is. Between calls nothing is read, so a command that
    /// fills its pipe waits.
    pub fn next_event(&self) -> Result<Event> {
        block_on(self.wait_for_event(Wait::Block))
    }

    /// See [`next_event`](Self::next_event). Dropping the future loses no event.
    #[cfg(feature = "tokio")]
    pub async fn next_event_async(&self) -> Result<Event> {
        self.wait_for_event(Wait::Tokio).await
    }

    async fn wait_for_event(&self, wait: Wait<'_>) -> Result<Event> {
        loop {
            if let Some(event) = self.try_next_event()? {
                return Ok(event);
            }
            let deadline = self.get_deadline();
            wait.wait_until_readable(&[self.as_fd()], deadline).await.map_err(to_lost_error)?;
        }
    }

    /// For an event loop: returns the next event if there is one. After `None`, call it again when
    /// this process's [descriptor](AsFd) is readable, or at [`get_deadline`](Self::get_deadline).
    pub fn try_next_event(&self) -> Result<Option<Event>> {
        let mut state = self.lock_state();
        if state.events.is_empty() && state.advance(&self.epoll_fd) {
            rustix::io::write(&self.wakeup_fd, &1_u64.to_ne_bytes()).map_err(to_lost_error)?;
        }
        match (state.events.pop_front(), &state.phase) {
            (Some(event), _) => Ok(Some(event)),
            (None, Phase::Running(_)) => Ok(None),
            (None, Phase::Exited(_)) => Ok(Some(Event::Exited)),
            (None, Phase::Lost(reason)) => Err(Error::Lost(reason.clone())),
        }
    }

    /// See [`Child::get_deadline`].
    pub fn get_deadline(&self) -> Option<Instant> {
        self.lock_state().get_running()?.child.get_deadline()
    }

    /// Sends `bytes` to the command without blocking. Returns `false` if some had to be queued: the
    /// calls that wait for events send those, and then return [`Event::InputDrained`].
    ///
    /// Input for a command that has exited or closed its standard input is dropped.
    pub fn write_input(&self, bytes: &[u8]) -> Result<bool> {
        let mut state = self.lock_state();
        let Some(running) = state.get_running() else { return Ok(true) };
        let Some(input) = running.input.as_mut().filter(|input| !input.is_closing()) else {
            return Err(Error::Invalid("the command's standard input is not open".into()));
        };
        // With bytes already queued, only `advance` may drain them, so that it reports the event.
        let was_drained = input.is_drained();
        input.enqueue(bytes);
        if was_drained {
            input.flush(&self.epoll_fd)?;
        }
        Ok(input.is_drained())
    }

    /// Sends EOF after the queued input. On a terminal that is ^D, and more input may follow.
    pub fn close_input(&self) {
        let mut state = self.lock_state();
        if let Some(input) = state.get_running().and_then(|running| running.input.as_mut()) {
            let was_drained = input.is_drained();
            input.enqueue_eof();
            if was_drained {
                // An error recurs in `advance`, which reports it.
                let _ = input.flush(&self.epoll_fd);
            }
        }
    }

    /// See [`Child::signal`].
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.lock_state().get_running().map_or(Ok(()), |running| running.child.signal(signal))
    }

    /// Kills the command and its descendants.
    pub fn kill(&self) -> Result<()> {
        self.signal(Signal::KILL.as_raw())
    }

    /// Changes the size of the command's terminal.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        match self.lock_state().get_running().map(|running| &running.terminal) {
            Some(Some(terminal)) => Ok(terminal.resize(rows, columns)?),
            Some(None) => Err(Error::Invalid("the command has no terminal".into())),
            None => Ok(()),
        }
    }

    /// Returns the exit status and the first [`max_output`](Command::max_output) bytes of each
    /// stream. Returns `None` before [`Event::Exited`], and after the first call that succeeded.
    pub fn take_output(&self) -> Option<Output> {
        let exit = self.get_exit()?;
        Some(Output::new(exit, self.lock_state().sinks.take()?))
    }

    /// Returns the report, or `None` before [`Event::Exited`].
    pub fn get_report(&self) -> Option<Report> {
        Some(Report::from_exit(&self.get_exit()?, &self.command.argv[0]))
    }

    /// See [`Command::explain_failure`], which blocks. Returns no note before [`Event::Exited`].
    pub fn explain_failure(&self) -> Vec<String> {
        self.get_exit().map_or_else(Vec::new, |exit| self.command.explain_failure(&exit))
    }

    fn get_exit(&self) -> Option<Exit> {
        match &self.lock_state().phase {
            Phase::Exited(exit) => Some(Exit::clone(exit)),
            _ => None,
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn get_running(&mut self) -> Option<&mut RunningCommand> {
        match &mut self.phase {
            Phase::Running(running) => Some(running),
            _ => None,
        }
    }

    /// Does all I/O that is possible without waiting. Returns whether this call saw the command end.
    fn advance(&mut self, epoll_fd: &OwnedFd) -> bool {
        let (Phase::Running(running), Some(sinks)) = (&mut self.phase, &mut self.sinks) else {
            return false;
        };
        // The exit is checked first, so that all output from before it is read.
        let result = running.child.try_wait().and_then(|exit| {
            running.transfer_data(epoll_fd, sinks, &mut self.events).map_err(to_lost_error)?;
            Ok(exit)
        });
        self.phase = match result {
            Ok(None) => return false,
            Ok(Some(exit)) => {
                let streams = running.streams.drain(..);
                streams.for_each(|stream| running.child.discard_output(stream.fd));
                Phase::Exited(Box::new(exit))
            }
            Err(Error::Lost(reason)) => Phase::Lost(reason),
            Err(error) => Phase::Lost(error.to_string()),
        };
        true
    }
}

impl RunningCommand {
    fn new(mut child: Child, epoll_fd: &OwnedFd) -> io::Result<Self> {
        let duplicate_terminal = || child.terminal.as_ref().map(|master| master.0.try_clone());
        let terminal = duplicate_terminal().transpose()?.map(Terminal);
        let input = match (child.stdin.take(), &terminal) {
            (Some(pipe), _) => Some(Input::new(pipe.into(), false)?),
            (None, Some(master)) => Some(Input::new(master.0.try_clone()?, true)?),
            (None, None) => None,
        };
        let streams = child.take_output_streams()?;
        for fd in streams.iter().map(|stream| stream.fd.as_fd()).chain(child.events()) {
            register_reader(epoll_fd, fd)?;
        }
        Ok(Self { child, streams, input, terminal, buffer: vec![0; READ_BUFFER_BYTES] })
    }

    fn transfer_data(
        &mut self,
        epoll_fd: &OwnedFd,
        sinks: &mut [Sink; 2],
        events: &mut VecDeque<Event>,
    ) -> io::Result<()> {
        for stream in self.streams.iter_mut().filter(|stream| stream.is_open) {
            let mut chunk = Vec::new();
            stream.drain(&mut self.buffer, |bytes| chunk.extend_from_slice(bytes))?;
            if !stream.is_open {
                epoll::delete(epoll_fd, &stream.fd)?;
            }
            if !chunk.is_empty() {
                sinks[stream.sink_index].append(&chunk, self.child.max_output);
                events.push_back([Event::Stdout, Event::Stderr][stream.sink_index](chunk));
            }
        }
        if let Some(input) = self.input.as_mut().filter(|input| !input.is_drained()) {
            // A terminal is the first stream.
            if input.is_terminal() && !self.streams[0].is_open {
                input.discard_queue();
            }
            input.flush(epoll_fd)?;
            events.extend(input.is_drained().then_some(Event::InputDrained));
        }
        Ok(())
    }
}

fn register_reader(epoll_fd: &OwnedFd, fd: impl AsFd) -> io::Result<()> {
    Ok(epoll::add(epoll_fd, fd, EventData::new_u64(0), EventFlags::IN)?)
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll_fd.as_fd()
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Process").field(&self.command).finish()
    }
}
