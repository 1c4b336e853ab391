//! A sandbox's client of `ravelin-egress`.
//!
//! The sandbox has only a loopback interface. [`EgressClient::open`] binds the proxy listener and a
//! DNS socket there, and passes both to egress. Nothing here enforces a rule: a command that
//! bypasses this code can reach only those two sockets, where egress applies the rules.

mod additions;
mod client_config;
mod connect;
mod reports;
mod service;
mod sockets;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_policy::authorize::AuthorizedRequest;
use ravelin_proto::egress::{CaBundle, OpenRequest, OpenedNetwork};
use ravelin_proto::error::{Context, EgressError, RequestError, Step};
use ravelin_proto::net::{NetRule, SecretRule};
use ravelin_proto::publish::PublishRule;

use self::additions::AdditionLog;
use self::reports::Reports;
use self::service::Service;

/// What a sandbox has in addition to its stream to egress.
#[derive(Debug)]
pub struct EgressChannels {
    /// The stream on which the client asks the helper for a new connection after egress exits.
    pub reconnect: Option<OwnedFd>,
    /// The secrets' rules and their stream of updates, which is passed to egress unread.
    pub secrets: Option<(Vec<SecretRule>, OwnedFd)>,
    /// Whether the sandbox runs several commands, each with its own report.
    pub is_session: bool,
}

/// The network of one sandbox. It closes when the process that opened it drops it or exits.
#[derive(Debug)]
pub struct EgressClient {
    service: Service,
    reports: Reports,
    rules: Vec<NetRule>,
    /// The ports that the sandbox started with, as bound.
    ports: Vec<PublishRule>,
    /// Only a session has one.
    additions: Option<AdditionLog>,
    secret_names: Vec<String>,
    ca_bundle: Option<CaBundle>,
}

impl EgressClient {
    /// Gives egress, at the other end of `stream`, the sandbox's rules. Call it as the caller,
    /// inside the sandbox's network namespace, with loopback up and with `CAP_NET_ADMIN` and
    /// `CAP_NET_BIND_SERVICE` there. It waits for egress only for secrets and published ports.
    pub fn open(
        stream: OwnedFd,
        authorized: &AuthorizedRequest,
        channels: EgressChannels,
    ) -> Result<Self, RequestError> {
        let request = authorized.request();
        let rules = authorized.list_net_rules();
        sockets::add_loopback_addresses().context(Step::SetUpNetwork)?;
        let EgressChannels { reconnect, secrets, is_session } = channels;
        let (reports, report_fds) = Reports::new(is_session).context(Step::SetUpNetwork)?;
        let (secret_rules, secret_updates) = secrets.unzip();
        let open_request = OpenRequest {
            uid: rustix::process::getuid().as_raw(),
            rules: rules.clone(),
            publish: request.publish.clone(),
            free_ports: authorized.trust().map(|trust| trust.allows.publish.clone()),
            secrets: secret_rules.unwrap_or_default(),
            has_state_file: reconnect.is_some(),
            is_session,
            is_reconnect: false,
        };
        let secret_names = open_request.secrets.iter().map(|secret| secret.name.clone()).collect();
        let mut service =
            Service::new(open_request, report_fds, reconnect).context(Step::SetUpNetwork)?;
        let response = service.start(stream, secret_updates).map_err(EgressError::NoResponse)?;
        let OpenedNetwork { ca_bundle, ports } = response.map_err(EgressError::Rejected)?;
        let additions =
            is_session.then(AdditionLog::new).transpose().context(Step::SetUpNetwork)?;
        Ok(Self { service, reports, rules, ports, additions, secret_names, ca_bundle })
    }

    /// Returns the descriptors that a fork of the sandbox's init must keep in order to use the
    /// client. A fork must neither call [`Self::handle_event`] nor drop the client.
    pub fn list_inherited_fds(&self) -> Vec<BorrowedFd<'_>> {
        let additions = self.additions.iter().map(AsFd::as_fd);
        self.reports.get_fds().chain(self.service.get_listener()).chain(additions).collect()
    }

    /// Handles a message from egress or the helper. Call it when the client is readable. Returns
    /// false once egress has exited and no other process will replace it.
    pub fn handle_event(&self) -> bool {
        self.service.handle_event()
    }

    /// Whether egress has exited and the helper cannot reach a new one yet.
    pub fn is_suspended(&self) -> bool {
        self.service.is_suspended()
    }
}

impl AsFd for EgressClient {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.service.as_fd()
    }
}
