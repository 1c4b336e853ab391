//! Connects sandboxes to egress, again after egress restarts, and keeps their secrets current.
//!
//! This process handles only descriptors. A TPM job writes the values to a stream that egress reads.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use ravelin_proto::egress::{Reconnect, SecretRelease};
use ravelin_proto::error::{Context, EgressError, Step, TrustError};
use ravelin_proto::frame;
use ravelin_sys::socket::create_stream_pair;
use ravelin_tpm_protocol::HelperPaths;
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType, recv, shutdown,
};

use super::reactor::{Id, Reactor, SECRET_RETRY};
use super::tpm_jobs::SecretRecipient;

/// The minimum time between two connection attempts for one sandbox.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);
/// The delay before the vault is opened again after a failure.
const SECRET_RETRY_DELAY: Duration = Duration::from_secs(5);

pub struct EgressLinks<'a> {
    reactor: &'a Reactor,
    paths: &'a HelperPaths,
    /// The recipients for which the server has not queued a TPM job yet.
    pub pending_recipients: Vec<SecretRecipient>,
    /// The key is also the link's epoll token and timer id.
    by_id: HashMap<Id, EgressLink>,
    /// The links whose last release of secrets failed.
    retry_ids: BTreeSet<Id>,
}

struct EgressLink {
    worker_id: Id,
    /// The sandbox writes a byte here when its connection to egress closes.
    reconnect: OwnedFd,
    last_attempt: Instant,
    /// Whether the sandbox has been sent `Reconnect::Unavailable` in the current outage.
    is_outage_reported: bool,
    secret_names: BTreeSet<String>,
    /// The stream of secret updates to the current egress process.
    secret_updates: Option<OwnedFd>,
}

impl EgressLink {
    /// Revokes the values that egress has, and returns the stream for their replacements. Egress
    /// reads the updates before each request, so the revocation is in force on return.
    fn revoke_secrets(&mut self) -> Option<OwnedFd> {
        let updates = self.secret_updates.as_ref()?;
        let sent = create_stream_pair().ok().filter(|(reader, _)| {
            frame::try_send(updates, &frame::encode(&()), &[reader.as_fd()]).is_ok()
        });
        if sent.is_none() {
            // Fail closed: end of file revokes too, and makes egress drop the link, which reconnects.
            let _ = shutdown(updates, Shutdown::Both);
            self.secret_updates = None;
        }
        sent.map(|(_, writer)| writer)
    }
}

impl<'a> EgressLinks<'a> {
    pub fn new(reactor: &'a Reactor, paths: &'a HelperPaths) -> Self {
        Self {
            reactor,
            paths,
            by_id: HashMap::new(),
            retry_ids: BTreeSet::new(),
            pending_recipients: Vec::new(),
        }
    }

    pub fn contains(&self, id: Id) -> bool {
        self.by_id.contains_key(&id)
    }

    /// Returns the descriptors that go with `HelperMessage::EgressReady`.
    pub fn create_link(
        &mut self,
        worker_id: Id,
        secret_names: Vec<String>,
    ) -> Result<Vec<OwnedFd>, EgressError> {
        let id = self.reactor.allocate_id();
        let (reconnect, sandbox_end) = create_stream_pair().context(Step::CreateSocketPair)?;
        self.reactor.register(&reconnect, id)?;
        let link = EgressLink {
            worker_id,
            reconnect,
            last_attempt: Instant::now(),
            is_outage_reported: false,
            secret_names: secret_names.into_iter().collect(),
            secret_updates: None,
        };
        // It is removed when `sandbox_end` closes.
        self.by_id.insert(id, link);
        Ok([sandbox_end].into_iter().chain(self.connect_to_egress(id)?).collect())
    }

    /// Returns a new stream to egress for the link `id` and, if it has secrets, their updates.
    fn connect_to_egress(&mut self, id: Id) -> Result<Vec<OwnedFd>, EgressError> {
        let connect = || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let service =
                rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            rustix::net::connect(&service, &SocketAddrUnix::new(&self.paths.egress)?)?;
            rustix::io::ioctl_fionbio(&service, false).map(|()| service)
        };
        let mut fds = vec![connect().map_err(|errno| EgressError::Unreachable(errno.into()))?];
        let link = self.by_id.get_mut(&id);
        if let Some(link) = link.filter(|link| !link.secret_names.is_empty()) {
            let (helper_end, egress_end) = create_stream_pair().context(Step::CreateSocketPair)?;
            link.secret_updates = Some(helper_end);
            fds.push(egress_end);
            self.update_secrets([id]);
        }
        Ok(fds)
    }

    /// Handles a reconnect request on the link `id`, or the exit of its sandbox.
    pub fn handle_event(&mut self, id: Id) {
        let Some(link) = self.by_id.get_mut(&id) else { return };
        let deadline = link.last_attempt + RECONNECT_INTERVAL;
        match recv(&link.reconnect, &mut [0], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok((1.., _)) => {
                link.secret_updates = None;
                self.reactor.set_deadline(id, deadline);
            }
            Ok(_) | Err(_) => {
                self.reactor.cancel_timer(id, deadline);
                self.reactor.deregister(&self.by_id[&id].reconnect);
                self.by_id.remove(&id);
            }
        }
    }

    /// Makes one connection attempt for the link `id`, and schedules another if it fails.
    pub fn reconnect(&mut self, id: Id) {
        let connected = self.connect_to_egress(id);
        let Some(link) = self.by_id.get_mut(&id) else { return };
        link.last_attempt = Instant::now();
        let send = |response: Reconnect, fds: &[OwnedFd]| {
            let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
            frame::try_send(&link.reconnect, &frame::encode(&response), &fds).is_ok()
        };
        if connected.is_ok_and(|fds| send(Reconnect::Connected, &fds)) {
            link.is_outage_reported = false;
        } else {
            link.is_outage_reported = link.is_outage_reported || send(Reconnect::Unavailable, &[]);
            self.reactor.set_deadline(id, link.last_attempt + RECONNECT_INTERVAL);
        }
    }

    /// Replaces the secrets of every live sandbox with the vault's current values.
    pub fn update_all_secrets(&mut self) {
        self.update_secrets(Vec::from_iter(self.by_id.keys().copied()));
    }

    /// Reports `error` to each of `recipients`, and schedules another release for them.
    pub fn handle_release_failure(&mut self, recipients: Vec<SecretRecipient>, error: TrustError) {
        if self.retry_ids.is_empty() {
            self.reactor.set_timer(SECRET_RETRY, SECRET_RETRY_DELAY);
        }
        let message = frame::encode(&SecretRelease::Err(error));
        for recipient in recipients {
            let _ = frame::try_send(&recipient.stream, &message, &[]);
            self.retry_ids.insert(recipient.link_id);
        }
    }

    pub fn retry_failed_secrets(&mut self) {
        let link_ids = std::mem::take(&mut self.retry_ids);
        self.update_secrets(link_ids);
    }

    /// Revokes the values of each link in `link_ids`, and queues it for replacements.
    fn update_secrets(&mut self, link_ids: impl IntoIterator<Item = Id>) {
        for link_id in link_ids {
            let Some(link) = self.by_id.get_mut(&link_id) else { continue };
            let Some(stream) = link.revoke_secrets() else { continue };
            let names = link.secret_names.clone();
            self.pending_recipients.push(SecretRecipient {
                link_id,
                worker_id: link.worker_id,
                stream,
                names,
            });
        }
    }
}
