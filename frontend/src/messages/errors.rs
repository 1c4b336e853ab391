//! The text of a rejected request or a terminated sandbox.

use ravelin_proto::error::{
    EgressError, InvalidRequest, OpenError, PolicyError, RequestError, RequestedRule, Revocation,
    SecretError, SessionError, SetupError, Step, TerminationReason, UnenforceableRule, Unsupported,
};

pub fn format_request_error(error: &RequestError) -> String {
    let hint = match error {
        RequestError::Policy(error) => return format_policy_error(error),
        RequestError::Unsupported(error) => return format_unsupported(error),
        RequestError::Terminated(reason) => return format_termination(reason),
        RequestError::Session(SessionError::Terminated { name, reason }) => {
            return format!("the session {name:?} has ended: {}", format_termination(reason));
        }
        RequestError::Egress(EgressError::Rejected(OpenError::Secret(error))) => {
            return format_secret_error(error);
        }
        RequestError::Egress(EgressError::Rejected(OpenError::PortUnavailable { .. })) => {
            "Choose a free port above 1023, or let --publish 0:PORT choose one"
        }
        RequestError::Session(SessionError::NoEgress) => {
            "Start it with --allow-additions, and without --net host"
        }
        RequestError::Session(SessionError::NotFound(_)) => "See ravelin ps",
        RequestError::Invalid(InvalidRequest::HostNetworkConflict) => {
            "Leave out --net host, or --publish and --secret"
        }
        RequestError::Overlay(ravelin_proto::overlay::MountError::NoMountNamespace) => {
            "The landlock backend and `confine` cannot use --overlay: use --via userns"
        }
        RequestError::Invalid(InvalidRequest::NotASocket(_)) => {
            "--socket takes a socket: use --read or --write for this"
        }
        RequestError::Invalid(InvalidRequest::ForeignMountNamespace(_)) => {
            "Mount it at the same path in both, or use --via userns"
        }
        RequestError::Setup(SetupError { step: Step::EnterWorkingDirectory, .. }) => {
            "--cwd grants nothing: add --read or --write for it"
        }
        _ => return error.to_string(),
    };
    format!("{error}. {hint}")
}

pub fn format_secret_error(error: &SecretError) -> String {
    match error {
        SecretError::NotSealed(_) | SecretError::InvalidValue(_) => {
            format!("{error}: run ravelin-helper secret add")
        }
        _ => error.to_string(),
    }
}

pub fn format_termination(reason: &TerminationReason) -> String {
    match reason {
        TerminationReason::Revoked(Revocation::Policy(error)) => {
            format!("a new trust decision ended the sandbox: {}", format_policy_error(error))
        }
        _ => reason.to_string(),
    }
}

fn format_policy_error(error: &PolicyError) -> String {
    match error {
        PolicyError::RootCaller => format!("{error}, or use --via userns"),
        PolicyError::ImageUnderDeny { .. } | PolicyError::WritableImageCache { .. } => {
            format!(
                "{error}: set RAVELIN_IMAGE_CACHE to another directory, or ask the policy's owner"
            )
        }
        PolicyError::WritableOverlayStore { .. } => format!(
            "{error}: set XDG_STATE_HOME to another directory, or ask the policy's owner to deny the store"
        ),
        PolicyError::ExceedsLimit { rule, kind, allowed, has_more } => {
            let (flag, key) = format_requested_rule(rule);
            let value = match **rule {
                RequestedRule::Root
                | RequestedRule::Memory(_)
                | RequestedRule::Pids(_)
                | RequestedRule::Millicpus(_) => allowed.concat(),
                _ => format!("{allowed:?}{}", if *has_more { " and more" } else { "" }),
            };
            format!(
                "{flag} is beyond what kind {kind:?} allows ({key} = {value}): ask for less, or ask the policy's owner"
            )
        }
        _ => error.to_string(),
    }
}

/// Returns `rule` as a flag, and the policy key that limits it.
fn format_requested_rule(rule: &RequestedRule) -> (String, &'static str) {
    match rule {
        RequestedRule::Read(path) => (format!("--read {path:?}"), "read"),
        RequestedRule::Write(path) => (format!("--write {path:?}"), "write"),
        RequestedRule::WriteAround(path) => {
            (format!("--write around {path:?}, with no --read for it,"), "read")
        }
        RequestedRule::Socket(path) => (format!("--socket {path:?}"), "sockets"),
        RequestedRule::Net(rule) => (format!("--net {rule}"), "net"),
        RequestedRule::Publish(port) => (format!("--publish {port}"), "publish"),
        RequestedRule::Secret(name) => (format!("--secret {name:?}"), "secrets"),
        RequestedRule::Image(cache) => (format!("--image, with its cache in {cache:?},"), "images"),
        RequestedRule::Root => ("--root".into(), "root"),
        RequestedRule::Memory(bytes) => (format!("--memory {bytes}"), "memory"),
        RequestedRule::Pids(count) => (format!("--pids {count}"), "pids"),
        RequestedRule::Millicpus(millicpus) => {
            (format!("--cpus {}", f64::from(*millicpus) / 1000.0), "cpus")
        }
    }
}

pub fn format_unsupported(error: &Unsupported) -> String {
    let hint = match error {
        Unsupported::Unenforceable { rule: UnenforceableRule::TmpSize, .. } => {
            "Leave out --tmp-size, or use --via userns"
        }
        Unsupported::Unenforceable { allows_best_effort: true, .. } => {
            "--best-effort would run the command all the same"
        }
        Unsupported::UserNamespaces(_) => {
            "Unprivileged user namespaces may be switched off by user.max_user_namespaces, \
             kernel.unprivileged_userns_clone, kernel.apparmor_restrict_unprivileged_userns or a container"
        }
        Unsupported::NetworkWithoutNamespaces => "Use --via userns, or --net host",
        Unsupported::ImageWithoutNamespaces => "--image needs --via userns, or the helper",
        Unsupported::MountWithoutNamespaces(_) => "Leave out --mount, or use --via userns",
        Unsupported::KindWithoutHelper => "--require-kind cannot be used with this backend",
        Unsupported::SecretsWithoutHelper => "To use a value of your own, write --secret NAME@HOST",
        _ => return error.to_string(),
    };
    format!("{error}. {hint}")
}
