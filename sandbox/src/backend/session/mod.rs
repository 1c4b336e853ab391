//! The init of a session: a sandbox that runs many commands.
//!
//! Each command has its own supervisor, which is a subreaper and so can tell that command's
//! processes from the others. It is started in advance, and reads the helper's next message itself.
//! On `userns`, the "helper" is the session's manager.

mod command;
mod control;
mod detached;
mod log;
mod pool;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ravelin_proto::frame;
use ravelin_proto::worker::WorkerMessage;
use ravelin_sys::signals::SignalReceiver;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::WaitOptions;

use self::command::receive_call;
use self::detached::DetachedTable;
use self::pool::SupervisorPool;
use crate::git_filter::GitFilter;
use crate::quarantine::Snapshot;
use crate::sandbox::Sandbox;

/// A session has its init, the running command's supervisor and the next command's.
pub const SUPERVISOR_COUNT: u32 = 3;
/// How long the init waits for another command, before it does the work of an idle session.
const SETTLE_DELAY: Duration = Duration::from_millis(200);

/// Runs `work`, which may access the files of `git_filter`.
fn with_filter<T>(git_filter: &mut Option<GitFilter>, work: impl FnOnce() -> T) -> Option<T> {
    match git_filter {
        Some(filter) => filter.serve_during(work).ok(),
        None => Some(work()),
    }
}

/// Runs the session. Returns only when it must be terminated.
pub fn run_init(
    sandbox: &Sandbox,
    mut git_filter: Option<GitFilter>,
    helper: BorrowedFd,
    idle_timeout: Duration,
) -> Option<()> {
    let mut snapshot = None;
    if serve_commands(sandbox, &mut git_filter, &mut snapshot, helper, idle_timeout).is_none() {
        // In a pid namespace's init, this reaches every other process of the session.
        let _ = ravelin_sys::signals::send(-1, libc::SIGKILL);
        let snapshot = snapshot?;
        with_filter(&mut git_filter, || {
            while !matches!(rustix::process::wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
            snapshot.check_changes(sandbox.plan(), &sandbox.protection, true)
        });
    }
    None
}

/// Whether `fd` has reached its end.
fn is_shut_down(fd: BorrowedFd) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

/// What the init knows of the session's processes.
#[derive(Clone, Copy, PartialEq)]
enum Activity {
    /// Something has happened less than [`SETTLE_DELAY`] ago.
    Recent,
    /// It has a process.
    Running,
    Idle,
}

/// Returns `Some` if the helper terminates the session, and every supervisor has finished. Otherwise
/// nothing has checked what was written since `snapshot`, when the session was last idle.
fn serve_commands(
    sandbox: &Sandbox,
    git_filter: &mut Option<GitFilter>,
    snapshot: &mut Option<Snapshot>,
    helper: BorrowedFd,
    idle_timeout: Duration,
) -> Option<()> {
    let take_snapshot = || Snapshot::take(sandbox.plan(), &sandbox.protection);
    *snapshot = with_filter(git_filter, take_snapshot)?;
    let child_signals = SignalReceiver::new(&[libc::SIGCHLD]).ok()?;
    // This process forks, so it serves the git filter itself and starts no thread for it.
    git_filter.iter().try_for_each(GitFilter::set_nonblocking).ok()?;
    let mut egress = sandbox.egress();
    let restore_server = sandbox.overlay.and_then(|overlay| overlay.restore_server.as_ref());
    let mut detached = DetachedTable::new(helper);
    let mut pool = SupervisorPool::new(sandbox, helper)?;
    pool.replace_reader();
    let mut activity = Activity::Idle;
    let mut last_event = Instant::now();
    loop {
        let delay = match activity {
            Activity::Recent => Some(SETTLE_DELAY),
            Activity::Running => None,
            Activity::Idle => Some(idle_timeout),
        };
        let time_left = delay.map(|delay| delay.saturating_sub(last_event.elapsed()));
        let poll_timeout = time_left.and_then(|time| Timespec::try_from(time).ok());
        // Without a waiting supervisor, this process watches for the next call itself.
        let helper_events = if pool.has_reader() { PollFlags::RDHUP } else { PollFlags::IN };
        let sources = [child_signals.as_fd(), pool.as_fd()].into_iter();
        let sources = sources.chain(egress.map(AsFd::as_fd)).chain(restore_server.map(AsFd::as_fd));
        let poll_fds = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let poll_fds = [PollFd::new(&helper, helper_events)].into_iter().chain(poll_fds);
        let poll_fds = Vec::from_iter(poll_fds.chain(detached.list_poll_fds()));
        let events = wait_for_event(&poll_fds, git_filter.as_mut(), poll_timeout.as_ref())?;
        let mut events = events.into_iter();
        let [has_helper_event, has_child_event, has_message] =
            [(); 3].map(|()| events.next() == Some(true));
        let has_egress_event = egress.is_some() && events.next() == Some(true);
        let restore_request = restore_server.filter(|_| events.next() == Some(true));
        if let Some(server) = restore_request {
            server.serve_connection(sandbox.plan(), &sandbox.protection.tree);
        }
        detached.handle_events(events);
        if has_helper_event && is_shut_down(helper) {
            return with_filter(git_filter, || pool.wait_for_supervisors())?;
        }
        if has_helper_event && let Err(error) = pool.ensure_reader() {
            receive_call(helper)?.0.reject(error.into());
        }
        if has_message {
            control::handle_message(sandbox, helper, &mut pool, &mut detached)?;
        }
        if has_child_event {
            child_signals.take_signal();
            pool.reap_children()?;
        }
        egress = egress.filter(|egress| !has_egress_event || egress.handle_event());
        if has_helper_event || has_message || has_child_event || restore_request.is_some() {
            activity = Activity::Recent;
            last_event = Instant::now();
        } else if delay.is_none_or(|delay| last_event.elapsed() < delay) {
            continue;
        } else if activity == Activity::Idle {
            // The helper ignores this if it has just sent a command.
            frame::send(helper, &WorkerMessage::Idle, &[]).ok()?;
            activity = Activity::Recent;
            last_event = Instant::now();
        } else {
            // Their exits lead here again.
            pool.reduce_standby(0);
            activity = if pool.is_idle() { Activity::Idle } else { Activity::Running };
            if activity == Activity::Idle && snapshot.is_some() {
                let new_snapshot = with_filter(git_filter, take_snapshot)?;
                // A command that has started meanwhile may have written some of it.
                if !pool.has_message() {
                    *snapshot = new_snapshot;
                }
            }
        }
    }
}

/// Serves `git_filter` until one of `sources` has an event, or until `timeout` has passed with no
/// request. Returns which of them have one.
fn wait_for_event(
    sources: &[PollFd],
    mut git_filter: Option<&mut GitFilter>,
    timeout: Option<&Timespec>,
) -> Option<Vec<bool>> {
    loop {
        let mut poll_fds = sources.to_vec();
        poll_fds.extend(git_filter.as_deref().map(|filter| PollFd::new(filter, PollFlags::IN)));
        retry_on_intr(|| poll(&mut poll_fds, timeout)).ok()?;
        let mut events = Vec::from_iter(poll_fds.iter().map(|fd| !fd.revents().is_empty()));
        let has_request = git_filter.is_some() && events.pop() == Some(true);
        if let Some(filter) = git_filter.as_mut().filter(|_| has_request) {
            filter.serve_request().ok()?;
        }
        if !has_request || events.contains(&true) {
            return Some(events);
        }
    }
}
