//! Supervises one command from its start to its exit.

pub mod drain;
mod launch;
mod network_counters;
mod program;
mod report;
pub mod streams;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ravelin_policy::plan::{StreamExposure, SyscallRules};
use ravelin_proto::enforcement::Warning;
use ravelin_proto::error::{Context, RequestError, Step, TerminationReason};
use ravelin_proto::frame::{self, Reader};
use ravelin_proto::limits::MAX_CALL_BYTES;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::outcome::{ExitReport, Outcome};
use ravelin_proto::request::Command;
use ravelin_sys::signals::{self, SignalReceiver};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitOptions, getpgid, getpid, pidfd_open};

use self::drain::OutputDrain;
use self::launch::{LaunchedCommand, launch_command, launch_file_server, resume_after_exec};
use self::report::Baseline;
pub use self::report::build_killed_reply;
use self::streams::Streams;
use crate::broker::{BrokerHandle, SECOND_THREAD_DELAY};
use crate::file_server::{self, FileServer};
use crate::process_tree;
use crate::sandbox::Sandbox;

/// The time between the SIGTERM and the SIGKILL of a timeout.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long to wait for killed processes. One that a hung file system blocks cannot exit.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a sandbox exists.
#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    OneCommand,
    /// Background processes outlive the command that started them.
    Session,
}

enum CommandState {
    Running(Pid),
    ServingFiles(FileServer),
    Exited(Outcome),
}

pub struct Supervisor<'a> {
    sandbox: &'a Sandbox,
    lifetime: Lifetime,
    rules: SyscallRules,
    state: CommandState,
    /// Whether the command has stopped, and the client has not been told yet.
    has_unreported_stop: bool,
    has_children: bool,
    has_survivors: bool,
    child_signals: SignalReceiver,
    broker: Option<BrokerHandle>,
    /// Whether this process handles egress's requests. In a session, the init does.
    handles_egress: bool,
    /// The pty's slave side, which stays open until the command has exited.
    terminal: Option<OwnedFd>,
    baseline: Baseline,
    /// When a child last changed state.
    last_child_event: Instant,
    deadline: Option<Instant>,
    /// The channel to the helper, which shuts it down to terminate the sandbox.
    helper: Option<BorrowedFd<'a>>,
}

impl<'a> Supervisor<'a> {
    /// Starts `command`, and sends `Started` to the `client`.
    pub fn start(
        sandbox: &'a Sandbox,
        lifetime: Lifetime,
        client: BorrowedFd,
        command: &Command,
        streams: Streams,
    ) -> Result<Self, RequestError> {
        let plan = sandbox.plan();
        let child_signals = SignalReceiver::new(&[libc::SIGCHLD]).context(Step::CreateSignalfd)?;
        let exposure = StreamExposure {
            has_owned_file: plan.backend().has_mounts() && !streams.owned_inodes.is_empty(),
            has_late_output_file: lifetime == Lifetime::Session && streams.has_output_file,
        };
        if exposure.has_owned_file {
            sandbox.checker.protect_streams(&streams.owned_inodes);
        }
        let rules = plan.get_syscall_rules(exposure);
        let rules = if command.serves_files { file_server::select_rules(rules) } else { rules };
        let mut report = plan.build_report(exposure);
        if let Some(egress) = sandbox.egress() {
            egress.register_command();
            if lifetime == Lifetime::OneCommand {
                report.ports = egress.list_ports();
            }
            report.warnings.extend(egress.is_suspended().then_some(Warning::EgressDown));
        }
        let baseline = Baseline::record(sandbox, lifetime, !rules.brokered.is_empty());
        let broker = (!rules.brokered.is_empty()).then(|| create_broker(sandbox, rules));
        let broker = broker.transpose().context(Step::StartBroker)?;
        // The request stays in the socket's buffer after a client has timed out and disconnected.
        if is_disconnected(client) {
            return Err(TerminationReason::CallerDisconnected.into());
        }
        let (file_server, launched) = if command.serves_files {
            let (server, listener) = launch_file_server(sandbox, rules, command, &streams)?;
            let pid = Ok(getpid());
            let clamped_resources = Vec::new();
            (Some(server), LaunchedCommand { pid, listener, exec_stop: None, clamped_resources })
        } else {
            (None, launch_command(sandbox, rules, command, &streams)?)
        };
        let mut broker =
            broker.zip(launched.listener).map(|(broker, listener)| broker.set_listener(listener));
        let mut pid = launched.pid;
        if let (Ok(traced_pid), Some(stop)) = (pid, launched.exec_stop) {
            // The program's first `open` follows shortly. If the thread fails to start, that call reports it.
            let _ = broker
                .iter_mut()
                .filter(|_| rules.brokered.reads)
                .try_for_each(|broker| broker.start_threads(SECOND_THREAD_DELAY));
            pid = resume_after_exec(sandbox, traced_pid, stop);
        }
        let (pty_master, terminal) = streams.pty.map(|pty| (pty.master, pty.slave)).unzip();
        drop(streams.standard);
        let to_warning =
            |resource| Warning::ResourceLimitClamped(format!("{resource:?}").to_uppercase());
        report.warnings.extend(launched.clamped_resources.into_iter().map(to_warning));
        // With this the client resumes a stopped supervisor when the timeout expires.
        let pidfd = command.timeout.and_then(|_| pidfd_open(getpid(), PidfdFlags::empty()).ok());
        let fds: Vec<_> = pty_master.iter().chain(&pidfd).map(AsFd::as_fd).collect();
        // If the client has disconnected, the next poll detects that.
        let _ = frame::send(client, &Reply::Started(report), &fds);
        Ok(Self {
            sandbox,
            lifetime,
            rules,
            state: match (file_server, pid) {
                (Some(server), _) => CommandState::ServingFiles(server),
                (None, Ok(pid)) => CommandState::Running(pid),
                (None, Err(errno)) => {
                    CommandState::Exited(Outcome::ExecFailed(errno.raw_os_error()))
                }
            },
            has_unreported_stop: false,
            has_children: true,
            has_survivors: false,
            child_signals,
            broker,
            handles_egress: sandbox.egress().is_some() && process_tree::is_namespace_init(),
            terminal,
            last_child_event: baseline.start_time,
            deadline: command.timeout.and_then(|timeout| baseline.start_time.checked_add(timeout)),
            baseline,
            helper: None,
        })
    }

    /// Makes this process kill the command and exit when the helper shuts `channel` down.
    pub fn watch_helper(&mut self, channel: BorrowedFd<'a>) {
        self.helper = Some(channel);
    }

    /// Exits without a reply: the helper sends the client its reason.
    fn exit_for_helper(&mut self) -> ! {
        self.helper = None;
        self.kill_remaining_processes();
        self.baseline.check_protected_files(self.sandbox, true);
        ravelin_sys::process::exit(i32::from(self.has_survivors))
    }

    /// Waits for one event or for `deadline`, and handles it. Returns whether `extra_fd` is readable.
    fn poll_once(
        &mut self,
        extra_fd: Option<BorrowedFd>,
        deadline: Option<Instant>,
    ) -> Result<bool, Errno> {
        let egress = self.sandbox.egress().filter(|_| self.handles_egress);
        let sources = [
            Some(self.child_signals.as_fd()),
            extra_fd,
            egress.map(AsFd::as_fd),
            self.broker.as_ref().map(AsFd::as_fd),
            self.helper,
        ];
        let mut poll_fds: Vec<_> =
            sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        // In a session, that channel also has the messages for other supervisors.
        if let (Some(helper), Some(last)) = (self.helper, poll_fds.last_mut()) {
            *last = PollFd::from_borrowed_fd(helper, PollFlags::RDHUP);
        }
        let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = time_left
            .into_iter()
            .chain(self.broker.as_ref().and_then(BrokerHandle::get_poll_timeout))
            .min();
        match poll(
            &mut poll_fds,
            timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
        ) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
        let mut events = poll_fds.iter().map(PollFd::revents);
        let [child_events, extra_events, egress_events, broker_events, helper_events] =
            sources.map(|fd| fd.and_then(|_| events.next()).unwrap_or(PollFlags::empty()));
        if !helper_events.is_empty() {
            self.exit_for_helper();
        }
        if let Some(egress) = egress.filter(|_| !egress_events.is_empty()) {
            self.handles_egress = egress.handle_event();
        }
        if broker_events.contains(PollFlags::HUP) {
            self.broker = None;
        }
        self.broker.iter_mut().try_for_each(|broker| broker.handle_events(broker_events))?;
        if !child_events.is_empty() {
            self.child_signals.take_signal();
            self.reap_children();
        }
        Ok(!extra_events.is_empty())
    }

    fn reap_children(&mut self) {
        self.has_children = true;
        if let CommandState::ServingFiles(server) = &self.state {
            if !server.has_finished() {
                return;
            }
            self.state = CommandState::Exited(Outcome::Exited(0));
        }
        let max_rss = self.baseline.max_rss.as_ref();
        for change in process_tree::reap_and_measure_children(WaitOptions::UNTRACED, max_rss) {
            let Ok((pid, status)) = change else {
                self.has_children = false;
                return;
            };
            self.last_child_event = Instant::now();
            let is_trace_stop = self
                .broker
                .as_mut()
                .is_some_and(|broker| broker.handle_wait_status(pid.as_raw_pid(), status.as_raw()));
            if is_trace_stop
                || !matches!(self.state, CommandState::Running(command_pid) if command_pid == pid)
            {
                continue;
            }
            self.has_unreported_stop = status.stopped();
            let exited = status.exit_status().map(|code| Outcome::Exited(code as u8));
            if let Some(outcome) = exited.or(status.terminating_signal().map(Outcome::Signaled)) {
                self.state = CommandState::Exited(outcome);
            }
        }
    }

    /// Kills the command's remaining processes, and waits until they have exited.
    fn kill_remaining_processes(&mut self) {
        let start_time = Instant::now();
        self.last_child_event = start_time;
        if let CommandState::ServingFiles(server) = &self.state {
            server.cancel();
        }
        self.reap_children();
        // Exiting a pid namespace kills the rest. Without one, waiting continues while there is progress.
        let has_pid_namespace = self.sandbox.plan().backend().has_mounts();
        while self.has_children
            && if has_pid_namespace { start_time } else { self.last_child_event }.elapsed()
                < KILL_TIMEOUT
        {
            process_tree::kill_descendants();
            let _ = self.poll_once(None, Some(Instant::now() + Duration::from_millis(10)));
            self.reap_children();
        }
        self.has_survivors = self.has_children;
    }

    /// Returns `None` while the command runs.
    pub fn get_outcome(&self) -> Option<Outcome> {
        match &self.state {
            CommandState::Running(_) | CommandState::ServingFiles(_) => None,
            CommandState::Exited(outcome) => Some(outcome.clone()),
        }
    }

    /// Waits until the command exits or times out. Returns `None` if it must be killed instead.
    fn wait_for_outcome(&mut self, client: BorrowedFd) -> Result<Option<Outcome>, Errno> {
        let mut reader = Reader::new(MAX_CALL_BYTES);
        let mut has_timed_out = false;
        while self.get_outcome().is_none() || has_timed_out && self.has_children {
            if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                if std::mem::replace(&mut has_timed_out, true) {
                    break;
                }
                process_tree::terminate_descendants(GRACE_PERIOD);
                self.deadline = Some(Instant::now() + GRACE_PERIOD);
            }
            if self.poll_once(Some(client), self.deadline)? {
                match (reader.poll(client), &self.state) {
                    (Ok(Some((ClientMessage::Signal(libc::SIGKILL), _))), _) => {
                        return Ok(self.get_outcome());
                    }
                    (Ok(Some((ClientMessage::Signal(signal), _))), CommandState::Running(pid)) => {
                        forward_signal(*pid, signal)
                    }
                    (Ok(None | Some((ClientMessage::Signal(_), _))), _) => {}
                    _ => return Ok(None),
                }
            }
            if std::mem::take(&mut self.has_unreported_stop) {
                let _ = frame::try_send(client, &frame::encode(&Reply::Suspended), &[]);
            }
        }
        Ok(if has_timed_out { Some(Outcome::Timeout) } else { self.get_outcome() })
    }

    /// Supervises the command until it exits. Its remaining processes are killed, unless it exited
    /// by itself in a session. After an error the command may have run, and has been killed.
    pub fn wait_for_exit(&mut self, client: BorrowedFd) -> Result<ExitReport, TerminationReason> {
        let outcome = self.wait_for_outcome(client).context(Step::Supervise).inspect_err(|_| {
            self.kill_remaining_processes();
            self.baseline.check_protected_files(self.sandbox, true);
        })?;
        let wall_time = self.baseline.start_time.elapsed();
        if self.lifetime == Lifetime::OneCommand || matches!(outcome, None | Some(Outcome::Timeout))
        {
            self.kill_remaining_processes();
        } else if self.has_children {
            self.reap_children();
        }
        // A process that is left now can write after the check below, so `has_children` must not
        // change again before `serve_background_processes` has read it.
        self.terminal = None;
        let outcome = outcome.unwrap_or(Outcome::Signaled(libc::SIGKILL));
        Ok(self.baseline.build_exit_report(
            self.sandbox,
            outcome,
            wall_time,
            self.rules.brokered.reads,
        ))
    }

    /// Whether the command, which has exited, has left no process and needed no broker.
    pub fn is_reusable(&self) -> bool {
        !self.has_children && self.rules.brokered.is_empty() && self.sandbox.egress().is_none()
    }

    /// Whether a process outlived its SIGKILL.
    pub fn has_survivors(&self) -> bool {
        self.has_survivors
    }

    /// Brokers the system calls of the command's background processes, and discards their output
    /// through `drain`, until they have exited. Then checks what they wrote.
    pub fn serve_background_processes(mut self, mut drain: Option<OutputDrain>) {
        if !self.has_children {
            return;
        }
        self.reap_children();
        while self.has_children {
            let drain_fd = drain.as_ref().filter(|drain| drain.is_active()).map(AsFd::as_fd);
            match self.poll_once(drain_fd, None) {
                Ok(true) => drain.iter_mut().for_each(OutputDrain::handle_events),
                Ok(false) => {}
                Err(_) => break,
            }
        }
        self.baseline.check_protected_files(self.sandbox, false);
    }
}

fn create_broker(sandbox: &Sandbox, rules: SyscallRules) -> Result<BrokerHandle, Errno> {
    let mut broker = BrokerHandle::new(sandbox.checker, rules)?;
    // Later, the command may have reached the process limit.
    if sandbox.plan().limits().pids.is_some() {
        broker.start_threads(Duration::ZERO)?;
    }
    Ok(broker)
}

fn is_disconnected(socket: BorrowedFd) -> bool {
    let mut fds = [PollFd::from_borrowed_fd(socket, PollFlags::empty())];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().contains(PollFlags::HUP)
}

/// Sends `signal` to the command's process group, as a terminal would, or to the command itself if
/// it has left that group.
fn forward_signal(command_pid: Pid, signal: i32) {
    let is_group_leader = getpgid(Some(command_pid)) == Ok(command_pid);
    let _ = signals::send(
        if is_group_leader { -command_pid.as_raw_pid() } else { command_pid.as_raw_pid() },
        signal,
    );
}
