//! The text of a denial: its operation, the rule that caused it, and a hint.

use ravelin_proto::denial::{self as wire, DenialCause, MissingGrant, Operation};
use ravelin_proto::egress::{NetworkCause, UnmaskableResponse};
use ravelin_proto::request::Access;

use super::errors::format_secret_error;
use super::{FORBIDDEN_BY_POLICY, format_grant, get_grant_flag};

const AUTORUN_RULE: &str = "the host runs this file by itself";

/// An operation that a command attempted and was denied.
#[derive(Clone, Debug, serde::Deserialize, Eq, PartialEq, serde::Serialize)]
pub struct Denial {
    /// Such as `read`, `write`, `rename`, `run`, `connect` or `resolve`.
    pub operation: String,
    /// The file, socket or host.
    pub path: String,
    /// The rule that denied it.
    pub rule: String,
    /// What would allow it, or why nothing would.
    pub remedy: String,
}

impl Denial {
    /// The rule of a denial that no grant covers.
    pub const UNGRANTED: &str = "outside the grant";
}

pub fn format_operation(operation: Operation) -> &'static str {
    match operation {
        Operation::Read => "read",
        Operation::Write => "write",
        Operation::Create => "create",
        Operation::Remove => "remove",
        Operation::Rename => "rename",
        Operation::Link => "link",
        Operation::ChangeAttributes => "change",
        Operation::Watch => "watch",
        Operation::Execute => "run",
        Operation::Connect => "connect",
        Operation::Resolve => "resolve",
        Operation::Accept => "accept",
        Operation::Inject => "inject",
        Operation::Call => "call",
    }
}

pub fn format_denial(denial: wire::Denial) -> Denial {
    let (rule, hint) = match &denial.cause {
        DenialCause::Deny(pattern) => {
            (format!("--deny {pattern}"), "leaving that deny out would allow it".into())
        }
        DenialCause::Mask(pattern) => {
            (format!("--mask {pattern}"), "leaving that mask out would allow it".into())
        }
        DenialCause::Debugging { is_within_policy } => (
            "under a deny, no process may inspect another".into(),
            if *is_within_policy {
                "--allow-debugging would allow it"
            } else {
                FORBIDDEN_BY_POLICY
            }
            .into(),
        ),
        DenialCause::PolicyDeny(pattern) => {
            (format!("the policy's deny {pattern}"), FORBIDDEN_BY_POLICY.into())
        }
        DenialCause::GitProtection(grant) => {
            ("git's hooks and configuration are read-only".into(), format_grant_hint(grant))
        }
        DenialCause::GitConfigKey { key, grant } => (
            format!("the git configuration key {key} could run a program"),
            format_grant_hint(grant),
        ),
        DenialCause::GitState(grant) => (
            "the host's git could continue this operation and run a program".into(),
            format_grant_hint(grant),
        ),
        DenialCause::MountPoint(grant) | DenialCause::EmptiedMountPoint(grant) => {
            ("a protected path cannot be removed".into(), format_grant_hint(grant))
        }
        DenialCause::Autorun(grant) => {
            (format!("{AUTORUN_RULE}, so a change is quarantined"), format_grant_hint(grant))
        }
        DenialCause::Quarantined { saved_path: Some(saved_path), grant } => (
            format!("{AUTORUN_RULE}, so the change was moved to {saved_path}"),
            format_grant_hint(grant),
        ),
        DenialCause::Quarantined { saved_path: None, .. } => (
            format!("{AUTORUN_RULE}, and it could not be moved, so its mode was set to 0"),
            "review that file before you restore its mode".into(),
        ),
        DenialCause::Unchecked => (
            "the host may run what is there, and it could not be checked or quarantined".into(),
            "review it now".into(),
        ),
        DenialCause::Dumpable => (
            "the broker must read the process, so others in the sandbox can read its memory too"
                .into(),
            "on x86-64, a --deny without --allow-debugging would prevent that".into(),
        ),
        DenialCause::ReadOnlyGrant(grant) => {
            (format_grant(&grant.path, Access::Read), format_grant_hint(grant))
        }
        DenialCause::ProtectedAncestor => (
            "a denied or read-only path goes through this name".into(),
            "make that change outside the sandbox".into(),
        ),
        DenialCause::Ungranted(grant) => (Denial::UNGRANTED.into(), format_grant_hint(grant)),
        DenialCause::TmpfsFull => (
            "the private /tmp and home are full".into(),
            "a larger --tmp-size would allow it".into(),
        ),
        DenialCause::LoopbackRefused => (
            "the sandbox's loopback is not the host's".into(),
            "a server on the host needs --net localhost:PORT".into(),
        ),
        DenialCause::NoNetwork => {
            ("the sandbox has no network".into(), "--net would allow it".into())
        }
        DenialCause::Network { cause, is_within_policy, is_session_wide } => {
            let (rule, hint) = format_network_cause(cause, &denial.target);
            let scope = if *is_session_wide { ", from any command of the session" } else { "" };
            (rule + scope, if *is_within_policy { hint } else { FORBIDDEN_BY_POLICY.into() })
        }
    };
    Denial {
        operation: format_operation(denial.operation).into(),
        path: denial.target,
        rule,
        remedy: hint,
    }
}

fn format_grant_hint(grant: &MissingGrant) -> String {
    match grant.is_within_policy {
        true => format!("{} {:?} would allow it", get_grant_flag(grant.access), grant.path),
        false => FORBIDDEN_BY_POLICY.into(),
    }
}

/// Returns the rule and the hint for a denial of `target` by egress.
fn format_network_cause(cause: &NetworkCause, target: &str) -> (String, String) {
    match cause {
        NetworkCause::Ungranted => {
            ("no --net rule covers it".into(), format!("add --net {target}"))
        }
        NetworkCause::InternalAddress(address) => (
            format!("it resolves to {address}, which is not a public address"),
            format!("add --net {address} as well"),
        ),
        NetworkCause::InvalidHostname => {
            ("it is not a host name".into(), "no rule can grant it".into())
        }
        NetworkCause::UnreadableResolverConfig(path) => (
            format!("/etc/resolv.conf now leads to {path:?}, which egress cannot read"),
            "restart ravelin-egress, or the run".into(),
        ),
        NetworkCause::OtherHost { destination } => (
            format!("a connection to {destination} asked for this host instead"),
            "grant that host, and connect to it by its name".into(),
        ),
        NetworkCause::MissingHostname(message) => (
            format!("{message} could be for any host at that address"),
            "send a TLS server name or a Host header, or grant the address and dial that".into(),
        ),
        NetworkCause::MalformedMessage(message) => (
            format!("its {message} is malformed, so the host in it cannot be checked"),
            "grant the server's address, and dial that".into(),
        ),
        NetworkCause::ConnectionLimit { per_sandbox, per_caller } => (
            format!("a sandbox has at most {per_sandbox} connections, and its caller {per_caller}"),
            "close some, or open fewer at once".into(),
        ),
        NetworkCause::PortOfAnotherUser => (
            "another user's sandbox publishes that port".into(),
            "have that user publish it to all users".into(),
        ),
        NetworkCause::UnauthorizedClient { port, error } => {
            (error.to_string(), format!("--publish {port}:all-users would allow it"))
        }
        NetworkCause::PortUnavailable(errno) => (
            format!("the port cannot be published after egress restarted: {errno}"),
            "free that port on the host".into(),
        ),
        NetworkCause::SecretUnavailable { host, error } => {
            (format!("the request to {host} was sent without it"), format_secret_error(error))
        }
        NetworkCause::UnverifiedTls { description } => (
            format!("a secret goes only over verified TLS, which failed: {description}"),
            "if the host has a private CA, name it in the secret's roots in the policy".into(),
        ),
        NetworkCause::UnmaskableResponse(response) => {
            let hint = match response {
                UnmaskableResponse::Compressed => "have the host honour Accept-Encoding: identity",
                UnmaskableResponse::PartialContent => {
                    "ask for one range, by a GET with Range: bytes=FIRST-LAST alone"
                }
            };
            (response.to_string(), hint.into())
        }
    }
}
