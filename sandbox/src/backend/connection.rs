//! A client's connection while a worker is using it.

use std::os::fd::{BorrowedFd, OwnedFd};

use ravelin_proto::enforcement::EnforcementReport;
use ravelin_proto::error::{Context, RequestError, SetupError, Step, TerminationReason};
use ravelin_proto::frame;
use ravelin_proto::limits::MAX_COMMAND_BYTES;
use ravelin_proto::message::Reply;
use ravelin_proto::outcome::ExitReport;
use ravelin_proto::request::Command;
use ravelin_proto::worker::{ConnectionId, ExitSummary, WorkerMessage};

use crate::sandbox::Sandbox;

pub struct ClientConnection<'a> {
    /// The worker's channel to the helper, or to the manager of a `userns` session.
    pub helper: BorrowedFd<'a>,
    pub client: OwnedFd,
    pub id: ConnectionId,
}

impl ClientConnection<'_> {
    pub fn receive_command(&self) -> Result<(Command, Vec<OwnedFd>), RequestError> {
        Ok(frame::receive(&self.client, MAX_COMMAND_BYTES)?)
    }

    /// Sends the helper a summary of the sandbox's rules. No command may start before this.
    pub fn send_summary(&self, sandbox: &Sandbox) -> Result<(), SetupError> {
        let plan = sandbox.plan();
        let summary = plan.authorized().summarize(plan.limits(), &sandbox.list_ports());
        frame::send(self.helper, &WorkerMessage::Authorized(summary.into()), &[])
            .context(Step::ContactHelper)
    }

    pub fn send_session_ready(&self, report: EnforcementReport) {
        self.send_result(Ok(Reply::Ready(report)));
    }

    pub fn send_exit(&self, result: Result<ExitReport, TerminationReason>) {
        let summary = summarize_exit(&result);
        self.finish_call(
            &WorkerMessage::Exited(self.id, summary),
            &result.map_or_else(Reply::Lost, Reply::Exited),
        );
    }

    /// Ends a call that ran no command.
    pub fn send_result(&self, result: Result<Reply, RequestError>) {
        match result {
            Ok(reply) => self.finish_call(&WorkerMessage::Released(self.id), &reply),
            Err(error) => self.reject(error),
        }
    }

    /// Returns the connection to the helper, which logs `error` and sends it to the client. The
    /// message is small enough for one write, so it does not interleave with another supervisor's.
    pub fn reject(&self, error: RequestError) {
        let _ = frame::send(self.helper, &WorkerMessage::Rejected(self.id, error), &[]);
    }

    /// Notifies the helper first, so that it reads the connection again before the client can send.
    pub fn finish_call(&self, message: &WorkerMessage, reply: &Reply) {
        let _ = frame::send(self.helper, message, &[]);
        let _ = frame::send(&self.client, reply, &[]);
        // The client may be waiting for this CPU, and tearing a sandbox down takes a while.
        rustix::thread::sched_yield();
    }
}

pub fn summarize_exit(result: &Result<ExitReport, TerminationReason>) -> ExitSummary {
    result.as_ref().map(|report| (report.outcome.clone(), report.usage)).map_err(Clone::clone)
}
