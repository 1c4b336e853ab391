//! The messages between the helper and its workers, each of which becomes one sandbox's init. On
//! `userns`, a session's manager takes the helper's part.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{EgressError, RequestError, SetupError, TerminationReason};
use crate::net::NetRule;
use crate::outcome::{Outcome, Usage};
use crate::pattern::Pattern;
use crate::request::{Limits, PathRule};
use crate::session::Addition;

/// The size at which each list of a [`RequestSummary`] is truncated. The paths of each access are
/// one list, so that no list can displace another.
pub const MAX_SUMMARY_LIST_BYTES: usize = 64 << 10;
/// The largest message in either direction: a summary's nine lists, and its other fields.
pub const MAX_MESSAGE_BYTES: usize = 10 * MAX_SUMMARY_LIST_BYTES;

/// The helper's id for a client's connection.
pub type ConnectionId = u64;

pub type ExitSummary = Result<(Outcome, Usage), TerminationReason>;

/// From the helper. A message with a [`ConnectionId`] comes with that connection's descriptor.
#[derive(Debug, Deserialize, Serialize)]
pub enum HelperMessage {
    Spawn(ConnectionId),
    /// Starts a session with this idle timeout.
    Start(ConnectionId, Duration),
    Exec(ConnectionId),
    /// Has an authorized addition, and the ports from which a free one is chosen if a policy limits them.
    Add(ConnectionId, Addition, Option<Vec<u16>>),
    /// Comes with a stream for reconnect requests, one to egress and, for secrets, their updates.
    EgressReady(Result<(), EgressError>),
    /// Comes with the namespace, if the helper created it.
    UserNamespaceReady(Result<(), SetupError>),
}

/// To the helper. A message with a [`ConnectionId`] returns that connection.
#[derive(Debug, Deserialize, Serialize)]
pub enum WorkerMessage {
    /// The worker could not prepare its namespaces, and would reject any request.
    SetupFailed,
    /// A session has had no process for its idle timeout.
    Idle,
    /// Requests [`HelperMessage::EgressReady`], with the secrets of these names.
    ConnectEgress(Vec<String>),
    /// Requests a user namespace that root owns, and that maps only the caller's uid and groups.
    CreateUserNamespace,
    /// The worker has entered a new user namespace. Maps the caller's uid and gid to these in it.
    MapUser(u32, u32),
    /// Sent before the first command starts.
    Authorized(Box<RequestSummary>),
    /// The call has been served, and ran no command.
    Released(ConnectionId),
    Exited(ConnectionId, ExitSummary),
    /// The addition is in force. A port has the host's port that it is bound to.
    Added(ConnectionId, Addition),
    DetachedStarting,
    /// Ends one `DetachedStarting`. `None` if that command was not started.
    DetachedExited(Option<ExitSummary>),
    Rejected(ConnectionId, RequestError),
}

/// The rules of an authorized request, for the journal and for checks against a later policy. It
/// has no argument, variable or file content.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct RequestSummary {
    pub paths: Vec<PathRule>,
    pub deny: Vec<Pattern>,
    pub deny_exceptions: Vec<Pattern>,
    pub allows_debugging: bool,
    pub image: Option<crate::image::ImageRequest>,
    pub net: Vec<NetRule>,
    /// The host's ports.
    pub publish: Vec<u16>,
    pub publish_to_all_users: Vec<u16>,
    pub secrets: Vec<String>,
    /// The limits in force.
    pub limits: Limits,
    pub require_kind: Option<String>,
    /// Whether rules were left out to stay within [`MAX_SUMMARY_LIST_BYTES`].
    pub is_truncated: bool,
}

impl RequestSummary {
    pub fn add_rule(&mut self, addition: Addition) {
        match addition {
            Addition::Net(rule) if !self.net.contains(&rule) => self.net.push(rule),
            Addition::Port(rule) if !self.publish.contains(&rule.host_port) => {
                self.publish.push(rule.host_port);
                self.publish_to_all_users.extend(rule.allows_all_users.then_some(rule.host_port));
            }
            _ => {}
        }
    }
}
