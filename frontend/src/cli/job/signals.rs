//! Forwards this process's signals to a running command, and stops when the command stops.

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH};
use ravelin::{Child, Command, Error, Exit, Outcome, Result};
use ravelin_sys::signals::{self, SignalReceiver};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{getpgrp, getpid};

use super::pipes::{self, Copier, OutputPipe};
use super::terminal::{self, Relay};
use crate::print;

/// The signals whose default action terminates this process.
const TERMINATION_SIGNALS: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
const JOB_CONTROL_SIGNALS: [i32; 3] = [SIGCONT, SIGTSTP, SIGWINCH];

/// The minimum time that a reader gets to take the output of a command that has exited.
const FLUSH_GRACE: Duration = Duration::from_secs(1);

/// Runs `command` until it exits. Every error after its start is [`Error::Lost`].
pub fn run(command: &mut Command, copies_output: bool) -> Result<Exit> {
    terminal::request_terminal(command);
    let pipes = if copies_output { pipes::redirect_output(command)? } else { Vec::new() };
    // Signals are blocked before the spawn, so that none is lost once the command runs.
    let forwarded_signals = [&TERMINATION_SIGNALS[..], &JOB_CONTROL_SIGNALS].concat();
    let previous_mask = signals::block(&forwarded_signals);
    // A signal that is pending after a failure then has its usual effect.
    let termination_signals = SignalReceiver::new(&TERMINATION_SIGNALS)?;
    let pending = SignalReceiver::new(&forwarded_signals)?;
    // The threads inherit the signal mask.
    let copiers =
        pipes.into_iter().map(OutputPipe::start_copying).collect::<io::Result<Vec<_>>>()?;
    let mut child = match command.spawn_unless(&termination_signals) {
        Ok(child) => child,
        Err(error) => {
            signals::set_mask(previous_mask);
            // After `Error::Lost` the command may have written something.
            flush_output(copiers, &termination_signals, Some(Instant::now()), drop);
            return Err(error);
        }
    };
    print::print_confinement(child.confinement());
    let mut deadline = child.get_deadline();
    let mut last_signal = None;
    let mut result = wait_for_exit(&mut child, &pending, &mut last_signal);
    let signaled = last_signal.map(Outcome::Signaled);
    let is_terminated = result.as_ref().is_ok_and(|exit| Some(&exit.outcome) == signaled.as_ref());
    if is_terminated {
        deadline = Some(Instant::now());
    }
    let discard = |pipe| child.discard_output(pipe);
    let interruption = flush_output(copiers, &termination_signals, deadline, discard);
    if let (Ok(exit), Some(outcome), false) = (&mut result, interruption, is_terminated) {
        exit.outcome = outcome;
    }
    result.map_err(|error| match error {
        Error::Lost(_) => error,
        other => Error::Lost(other.to_string()),
    })
}

/// Waits until `copiers` have copied the command's remaining output, and passes their pipes to
/// `discard`. If a signal or `deadline` comes first, returns the outcome that the command would have
/// had if it had been blocked on that write itself.
fn flush_output(
    copiers: Vec<Copier>,
    termination_signals: &SignalReceiver,
    deadline: Option<Instant>,
    discard: impl Fn(PipeReader),
) -> Option<Outcome> {
    let deadline = deadline.map(|deadline| deadline.max(Instant::now() + FLUSH_GRACE));
    copiers.iter().for_each(Copier::request_flush);
    for copier in copiers {
        loop {
            let fds = [copier.as_fd(), termination_signals.as_fd()];
            let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            if poll(&mut fds, get_poll_timeout(deadline).as_ref()) == Ok(0) {
                return Some(Outcome::Timeout);
            }
            if !fds[0].revents().is_empty() {
                break;
            }
            let signal = termination_signals.take_signal();
            if let Some(signal) = signal.filter(|signal| !signals::is_ignored(*signal)) {
                return Some(Outcome::Signaled(signal));
            }
        }
        copier.join().into_iter().for_each(&discard);
    }
    None
}

fn get_poll_timeout(deadline: Option<Instant>) -> Option<Timespec> {
    deadline?.saturating_duration_since(Instant::now()).try_into().ok()
}

/// Forwards `signal`. If the supervisor is not reading, waits for it until the child's deadline.
fn forward_signal(child: &Child, signal: i32) -> Result<()> {
    loop {
        match (child.signal(signal), child.events()) {
            (Err(Error::Io(error)), Some(socket)) if error.kind() == io::ErrorKind::WouldBlock => {
                let mut fds = [PollFd::from_borrowed_fd(socket, PollFlags::OUT)];
                if poll(&mut fds, get_poll_timeout(child.get_deadline()).as_ref()) == Ok(0) {
                    return Ok(());
                }
            }
            (result, _) => return result,
        }
    }
}

/// Forwards the signals of the signalfd `pending`, and relays the terminal, until `child` exits.
/// `last_signal` receives the last termination signal that was forwarded.
fn wait_for_exit(
    child: &mut Child,
    pending: &SignalReceiver,
    last_signal: &mut Option<i32>,
) -> Result<Exit> {
    if child.events().is_none() {
        return child.wait();
    }
    let mut relay = child.terminal.take().map(Relay::new).transpose()?;
    let mut received_sigtstp = false;
    loop {
        let (mut fds, relay_timeout) = relay.as_ref().map(Relay::get_poll_fds).unwrap_or_default();
        let events = child.events().into_iter().chain([pending.as_fd()]);
        fds.extend(events.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let timeout = relay_timeout.into_iter().chain(get_poll_timeout(child.get_deadline())).min();
        match poll(&mut fds, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let is_signalled = fds.pop().is_some_and(|pending| !pending.revents().is_empty());
        while let Some(signal) = is_signalled.then(|| pending.take_signal()).flatten() {
            match (signal, &mut relay) {
                (SIGWINCH, Some(relay)) => relay.resize(),
                (SIGCONT, Some(relay)) => {
                    relay.resume();
                    forward_signal(child, signal)?;
                }
                // As under nohup.
                _ if signals::is_ignored(signal) => {}
                _ => forward_signal(child, signal)?,
            }
            received_sigtstp |= signal == SIGTSTP;
            *last_signal = TERMINATION_SIGNALS.contains(&signal).then_some(signal).or(*last_signal);
        }
        let exit = child.try_wait()?;
        if let Some(relay) = &mut relay {
            relay.transfer_data();
        }
        if let Some(exit) = exit {
            if let Some(terminal) = relay.and_then(Relay::into_terminal) {
                child.discard_output(terminal);
            }
            return Ok(exit);
        }
        if child.take_suspended() {
            suspend(child, relay.as_mut(), std::mem::take(&mut received_sigtstp))?;
        }
    }
}

/// Stops this process along with the command, if a shell or the sender of `SIGTSTP` can resume
/// both. Otherwise a command could block its caller past any timeout by stopping itself.
fn suspend(child: &Child, mut relay: Option<&mut Relay>, received_sigtstp: bool) -> Result<()> {
    let target = match relay.as_deref_mut().map(Relay::take_suspend_key) {
        // The terminal would have stopped the whole job.
        Some(true) => 0,
        Some(false) if getpgrp() == getpid() => getpid().as_raw_pid(),
        _ if received_sigtstp => getpid().as_raw_pid(),
        _ => return Ok(()),
    };
    relay.iter_mut().for_each(|relay| relay.restore_modes());
    signals::send(target, SIGTSTP).map_err(io::Error::from)?;
    // It stops here, unless its group is orphaned.
    signals::unblock(&[SIGTSTP]);
    signals::block(&[SIGTSTP]);
    relay.into_iter().for_each(Relay::resume);
    forward_signal(child, SIGCONT)
}
