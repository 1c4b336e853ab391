//! The supervisors of a session.
//!
//! One supervisor at a time reads the helper's channel. When it has received a call, the init wakes
//! one that is on standby, or forks another. A supervisor goes on standby after a call that left no
//! process, thread or terminal behind, which saves a fork for the next command.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_proto::frame;
use ravelin_sys::process::{self, CloneOptions};
use ravelin_sys::socket::create_stream_pair;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{read, retry_on_intr, write};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{WaitOptions, getpid, set_child_subreaper, setsid};

use super::command::{Completion, receive_call, serve_call};
use super::control::SupervisorMessage;
use super::is_shut_down;
use crate::process_tree;
use crate::sandbox::Sandbox;

const MAX_STANDBY_COUNT: usize = 8;
/// The bytes on the standby pipe. Each is for one supervisor.
const RESUME: u8 = 1;
const EXIT: u8 = 0;

/// Its descriptor has the [`SupervisorMessage`]s.
pub struct SupervisorPool<'a> {
    sandbox: &'a Sandbox,
    helper: BorrowedFd<'a>,
    message_receiver: OwnedFd,
    message_sender: OwnedFd,
    standby_reader: OwnedFd,
    standby_writer: OwnedFd,
    standby_count: usize,
    /// Whether a supervisor reads the helper's channel, or is about to.
    has_reader: bool,
    pids: BTreeSet<i32>,
}

impl<'a> SupervisorPool<'a> {
    pub fn new(sandbox: &'a Sandbox, helper: BorrowedFd<'a>) -> Option<Self> {
        let (message_receiver, message_sender) = create_stream_pair().ok()?;
        let (standby_reader, standby_writer) = pipe_with(PipeFlags::CLOEXEC).ok()?;
        Some(Self {
            sandbox,
            helper,
            message_receiver,
            message_sender,
            standby_reader,
            standby_writer,
            standby_count: 0,
            has_reader: false,
            pids: BTreeSet::new(),
        })
    }

    pub fn has_reader(&self) -> bool {
        self.has_reader
    }

    pub fn has_message(&self) -> bool {
        let mut poll_fds = [PollFd::new(&self.message_receiver, PollFlags::IN)];
        poll(&mut poll_fds, Some(&Timespec::default())) != Ok(0)
    }

    /// Whether the session has no process but the supervisors that wait for a call.
    pub fn is_idle(&self) -> bool {
        process_tree::count_children() <= usize::from(self.has_reader) + self.standby_count
    }

    /// Makes a supervisor read the helper's channel, if none does.
    pub fn ensure_reader(&mut self) -> Result<(), SetupError> {
        if !self.has_reader {
            match self.standby_count {
                0 => self.fork_supervisor()?,
                _ => self.wake_standby(RESUME)?,
            }
            self.has_reader = true;
        }
        Ok(())
    }

    /// Handles [`SupervisorMessage::Busy`]. If a fork fails, the next call retries it.
    pub fn replace_reader(&mut self) {
        self.has_reader = false;
        let _ = self.ensure_reader();
    }

    /// Handles [`SupervisorMessage::Standby`].
    pub fn add_standby(&mut self) {
        self.standby_count += 1;
        let _ = self.ensure_reader();
        self.reduce_standby(MAX_STANDBY_COUNT);
    }

    /// Makes the supervisors on standby exit, except for `max_count`.
    pub fn reduce_standby(&mut self, max_count: usize) {
        while self.standby_count > max_count && self.wake_standby(EXIT).is_ok() {}
    }

    fn wake_standby(&mut self, byte: u8) -> Result<(), SetupError> {
        write(&self.standby_writer, &[byte]).context(Step::ContactWorker)?;
        self.standby_count -= 1;
        Ok(())
    }

    #[allow(unsafe_code)]
    fn fork_supervisor(&mut self) -> Result<(), SetupError> {
        let Self { sandbox, helper, .. } = *self;
        let init = self.message_sender.as_fd();
        let standby = self.standby_reader.as_fd();
        let mut kept_fds = vec![helper, init, standby];
        kept_fds.extend(sandbox.egress().iter().flat_map(|egress| egress.list_inherited_fds()));
        kept_fds.extend(sandbox.checker.socket_registry.as_ref().map(AsFd::as_fd));
        kept_fds.extend(sandbox.protection.list_fds());
        kept_fds.extend(sandbox.overlay.iter().flat_map(|overlay| overlay.list_inherited_fds()));
        kept_fds.extend(sandbox.oom_counter.get_fd());
        let options = CloneOptions { kept_fds: &kept_fds, ..CloneOptions::default() };
        // SAFETY: a session's init starts no thread, and the child uses only the descriptors that it keeps.
        let pid = unsafe { process::fork(options, || serve_calls(sandbox, helper, init, standby)) };
        self.pids.insert(pid.context(Step::SpawnProcess)?.as_raw_pid());
        Ok(())
    }

    /// Returns `None` if a supervisor was killed or stopped, since nothing would enforce its
    /// command's timeout or report its exit.
    pub fn reap_children(&mut self) -> Option<()> {
        let changes = process_tree::reap_children(WaitOptions::UNTRACED | WaitOptions::CONTINUED);
        for (pid, status) in changes.map_while(Result::ok) {
            if self.pids.remove(&pid.as_raw_pid()) && status.exit_status() != Some(0) {
                return None;
            }
        }
        Some(())
    }

    /// Waits while each supervisor kills its processes and checks their files. Returns `None` if
    /// one is killed or stopped first.
    pub fn wait_for_supervisors(mut self) -> Option<()> {
        drop((self.standby_writer, self.message_receiver));
        while !self.pids.is_empty() {
            let (pid, status) =
                retry_on_intr(|| rustix::process::wait(WaitOptions::UNTRACED)).ok()??;
            if self.pids.remove(&pid.as_raw_pid()) && !status.exited() {
                return None;
            }
        }
        Some(())
    }
}

impl AsFd for SupervisorPool<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.message_receiver.as_fd()
    }
}

/// Runs this process as a supervisor, and returns its exit status.
fn serve_calls(
    sandbox: &Sandbox,
    helper: BorrowedFd,
    init: BorrowedFd,
    standby: BorrowedFd,
) -> i32 {
    if setsid().is_err() || set_child_subreaper(Some(getpid())).is_err() {
        return 1;
    }
    loop {
        let Some(call) = receive_call(helper) else { return i32::from(!is_shut_down(helper)) };
        // This fails only if the session is terminating.
        if frame::send(init, &SupervisorMessage::Busy, &[]).is_err() {
            return 0;
        }
        match serve_call(sandbox, init, call) {
            // A supervisor on standby would count towards the process limit.
            Completion::Reusable if sandbox.plan().limits().pids.is_none() => {}
            Completion::Reusable | Completion::Finished => return 0,
            Completion::HasSurvivors => return 1,
        }
        let mut byte = [EXIT];
        if frame::send(init, &SupervisorMessage::Standby, &[]).is_ok() {
            let _ = retry_on_intr(|| read(standby, &mut byte));
        }
        if byte != [RESUME] {
            return 0;
        }
    }
}
