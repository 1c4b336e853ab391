//! An operation that a command was denied, and the rule that denied it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::egress::NetworkCause;
use crate::pattern::Pattern;
use crate::request::Access;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Denial {
    pub operation: Operation,
    /// The path or host, converted lossily to UTF-8.
    pub target: String,
    pub cause: DenialCause,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub enum Operation {
    Read,
    Write,
    Create,
    Remove,
    Rename,
    Link,
    /// A change of mode, owner, times, length or extended attributes.
    ChangeAttributes,
    Watch,
    Execute,
    Connect,
    Resolve,
    /// Accepting a client on a published port.
    Accept,
    /// Adding a secret to a request.
    Inject,
    /// Invoking a system call.
    Call,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum DenialCause {
    /// A deny of the request.
    Deny(Pattern),
    /// A mask of the request.
    Mask(Pattern),
    /// Under a deny, no process may inspect another.
    Debugging {
        /// Whether the policy would accept a request that allows debugging.
        is_within_policy: bool,
    },
    /// A deny of the signed policy.
    PolicyDeny(Pattern),
    /// Git's hooks and configuration are read-only.
    GitProtection(MissingGrant),
    /// This key of git's configuration could start a program.
    GitConfigKey { key: String, grant: MissingGrant },
    /// The state of an operation in progress would make the host's git start a program.
    GitState(MissingGrant),
    /// The target is a mount point, which protects it or what it contains.
    MountPoint(MissingGrant),
    /// Git has emptied that directory. The caller, in whose namespace it is no mount point, can
    /// remove it.
    EmptiedMountPoint(MissingGrant),
    /// The host runs the target by itself, so a write would be quarantined.
    Autorun(MissingGrant),
    /// The host runs the target by itself, so what the command wrote was moved to `saved_path`.
    /// Without one, moving it failed and its mode was set to 0.
    Quarantined { saved_path: Option<String>, grant: MissingGrant },
    /// The target could not be checked or quarantined when the command ended.
    Unchecked,
    /// The broker kept a process dumpable, and does not hide its memory from the others.
    Dumpable,
    /// A read grant inside a write grant. The missing grant has the read grant's path.
    ReadOnlyGrant(MissingGrant),
    /// A restricted path goes through the target, which therefore must not move.
    ProtectedAncestor,
    /// No grant covers the target.
    Ungranted(MissingGrant),
    /// The private directories are full.
    TmpfsFull,
    /// The request has no network rule.
    NoNetwork,
    /// Nothing listened on a port of the sandbox's loopback. The port is not known.
    LoopbackRefused,
    /// Egress denied it.
    Network {
        cause: NetworkCause,
        /// Whether the policy allows the rule that `cause` says is missing.
        is_within_policy: bool,
        /// Whether it could have come from any command of the session.
        is_session_wide: bool,
    },
}

impl DenialCause {
    /// Whether it protects a file that the host runs. Git and its tools often exit with status 0
    /// after such a denial, and a quarantine comes after the exit.
    pub fn is_protection(&self) -> bool {
        matches!(
            self,
            Self::GitProtection(_)
                | Self::GitConfigKey { .. }
                | Self::GitState(_)
                | Self::MountPoint(_)
                | Self::EmptiedMountPoint(_)
                | Self::Quarantined { .. }
                | Self::Unchecked
        )
    }
}

/// The grant that would allow an operation.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct MissingGrant {
    #[serde(with = "crate::wire_path")]
    pub path: PathBuf,
    pub access: Access,
    /// Whether the policy, if there is one, allows that grant.
    pub is_within_policy: bool,
}
