//! The helper's record of one worker: the process that becomes a sandbox's init.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Instant;

use ravelin_policy::authorize::Caller;
use ravelin_proto::error::TerminationReason;
use ravelin_proto::frame::Reader;
use ravelin_proto::status::Trust;
use ravelin_proto::worker::RequestSummary;
use rustix::process::{Pid, Signal, kill_process};

use super::cgroups::SandboxCgroup;
use super::reactor::Id;

pub struct Worker {
    /// `None` once the process has been reaped.
    pub pid: Option<Pid>,
    pub channel: OwnedFd,
    pub reader: Reader,
    /// The decision that it was forked under.
    pub trust: Rc<Trust>,
    pub caller: Caller,
    pub cgroup: Option<SandboxCgroup>,
    pub state: State,
    /// The connections that have been transferred to it and not yet returned.
    pub connection_ids: Vec<Id>,
    /// How many detached commands it is running.
    pub detached_count: usize,
    /// Set once the helper has begun to terminate it, in any state.
    pub termination: Option<Termination>,
}

#[derive(Default)]
pub enum State {
    /// It has not been given a request.
    #[default]
    Idle,
    /// It came from the pool, was sent one command, and has sent no message yet.
    Dispatched,
    /// It exited without reading that command, so another worker can serve the connection.
    Undelivered,
    /// It is reading and authorizing its request.
    Starting(Option<Session>),
    /// It has authorized the request, and may run commands.
    Running(Box<RequestSummary>, Option<Session>),
}

pub struct Session {
    pub name: String,
    pub created_at: Instant,
}

pub struct Termination {
    pub reason: TerminationReason,
    /// The connection that gets a reply when the worker has been reaped.
    pub stop_requester: Option<Id>,
}

impl Worker {
    pub fn kill(&self) {
        let _ = self.pid.map(|pid| kill_process(pid, Signal::KILL));
    }

    /// Asks a running worker to kill its commands, quarantine what they wrote and exit. Returns false,
    /// and kills it, if it has started no command.
    pub fn request_exit(&self) -> bool {
        let is_requested = matches!(self.state, State::Running(..))
            && rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Write).is_ok();
        let signal = if is_requested { Signal::CONT } else { Signal::KILL };
        let _ = self.pid.map(|pid| kill_process(pid, signal));
        is_requested
    }

    pub fn get_session(&self) -> Option<&Session> {
        match &self.state {
            State::Starting(session) | State::Running(_, session) => session.as_ref(),
            State::Idle | State::Dispatched | State::Undelivered => None,
        }
    }

    pub fn get_summary(&self) -> Option<&RequestSummary> {
        if let State::Running(summary, _) = &self.state { Some(summary) } else { None }
    }

    pub fn get_kill_reason(&self) -> Option<&TerminationReason> {
        self.termination.as_ref().map(|termination| &termination.reason)
    }

    /// Whether it counts against its caller's limit on sandboxes.
    pub fn is_in_use(&self) -> bool {
        !self.connection_ids.is_empty() || self.get_session().is_some()
    }
}
