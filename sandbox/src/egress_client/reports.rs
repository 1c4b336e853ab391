//! Receives denials and masking counts from egress, for the sandbox and for each command.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use ravelin_proto::egress::{CommandId, MAX_DENIAL_BYTES, NetworkDenial};
use ravelin_proto::frame;
use ravelin_proto::limits::MAX_DENIALS;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Result, fcntl_dupfd_cloexec, read};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, recv, socketpair};

use super::{EgressClient, sockets};

#[derive(Debug)]
pub struct Reports {
    sandbox: Receiver,
    /// In a session, the stream on which each supervisor registers its command.
    registrations: Option<OwnedFd>,
    /// Set only in a supervisor, which is a fork of the session's init.
    command: OnceLock<(CommandId, Receiver)>,
}

/// Egress's ends of a sandbox's [`Reports`].
#[derive(Debug)]
pub struct ReportFds {
    /// The sending and the receiving end of the denial queue, and the masking counter.
    pub sandbox: [OwnedFd; 3],
    pub registrations: Option<OwnedFd>,
}

#[derive(Debug)]
struct Receiver {
    denials: OwnedFd,
    masking_counter: OwnedFd,
}

impl Receiver {
    /// Also returns the sending end of the denial queue.
    fn new() -> Result<(Self, OwnedFd)> {
        let (sender, denials) = sockets::create_denial_queue()?;
        let masking_counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok((Self { denials, masking_counter }, sender))
    }

    fn take_denial(&self) -> Option<NetworkDenial> {
        let mut bytes = [0; MAX_DENIAL_BYTES];
        let (length, _) = recv(&self.denials, &mut bytes, RecvFlags::DONTWAIT).ok()?;
        frame::decode(&bytes[..length]).ok()
    }

    fn take_masking_count(&self) -> u64 {
        let mut bytes = [0; 8];
        read(&self.masking_counter, &mut bytes).map_or(0, |_| u64::from_ne_bytes(bytes))
    }
}

impl Reports {
    pub fn new(is_session: bool) -> Result<(Self, ReportFds)> {
        let (sandbox, sender) = Receiver::new()?;
        let create_pair =
            || socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let (registrations, egress_end) = is_session.then(create_pair).transpose()?.unzip();
        let denials = fcntl_dupfd_cloexec(&sandbox.denials, 3)?;
        let masking_counter = fcntl_dupfd_cloexec(&sandbox.masking_counter, 3)?;
        let fds =
            ReportFds { sandbox: [sender, denials, masking_counter], registrations: egress_end };
        Ok((Self { sandbox, registrations, command: OnceLock::new() }, fds))
    }

    pub fn get_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let fds = [&self.sandbox.denials, &self.sandbox.masking_counter];
        fds.into_iter().chain(&self.registrations).map(AsFd::as_fd)
    }

    pub fn get_command_id(&self) -> CommandId {
        self.command.get().map_or(CommandId::NONE, |(command_id, _)| *command_id)
    }

    fn get_receivers(&self) -> impl Iterator<Item = &Receiver> {
        let command = self.command.get().map(|(_, receiver)| receiver);
        [&self.sandbox].into_iter().chain(command)
    }
}

impl EgressClient {
    /// In a session, makes egress report this supervisor's connections and lookups to it alone.
    /// If that fails, its denials are reported as the session's.
    pub fn register_command(&self) {
        let Some(registrations) = &self.reports.registrations else { return };
        let Ok((receiver, sender)) = Receiver::new() else { return };
        let command_id = CommandId(std::process::id());
        let fds = [sender.as_fd(), receiver.masking_counter.as_fd()];
        if frame::try_send(registrations, &frame::encode(&command_id), &fds).is_ok() {
            let _ = self.reports.command.set((command_id, receiver));
        }
    }

    /// Returns the distinct denials since the last call. It never waits: egress queues a denial
    /// before the command learns of it.
    pub fn take_denials(&self) -> Vec<NetworkDenial> {
        let receivers = self.reports.get_receivers();
        let denials = receivers.flat_map(|receiver| std::iter::from_fn(|| receiver.take_denial()));
        denials.take(MAX_DENIALS).collect()
    }

    /// Returns the number of maskings since the last call.
    pub fn take_masking_count(&self) -> u64 {
        self.reports.get_receivers().map(Receiver::take_masking_count).sum()
    }
}
