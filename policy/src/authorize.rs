//! Checks a caller and a request against the signed policy.

use std::path::{Path, PathBuf};

use ravelin_proto::error::{PolicyError, Unsupported};
use ravelin_proto::net::{NetRule, SecretRule};
use ravelin_proto::publish::PublishRule;
use ravelin_proto::request::{Access, Limits, PathRule, Request};
use ravelin_proto::session::Addition;
use ravelin_proto::status::Trust;
use ravelin_proto::worker::{MAX_SUMMARY_LIST_BYTES, RequestSummary};

use crate::git::ignore::format_ignore_lines;
use crate::limits::{RequestedRules, find_violation, list_allowed_values, truncate_name};
use crate::network::find_rule_for_destination;

/// How many of a policy key's values an error quotes.
const MAX_QUOTED_VALUES: usize = 8;

/// A client's credentials, as the kernel reports them.
#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// A request whose paths are those that the kernel reports for their open descriptors.
pub struct ResolvedRequest {
    /// Its paths are sorted, so that a directory comes before its descendants.
    pub request: Request,
    pub aliases: Vec<PathAlias>,
}

/// A requested path that resolves through a symlink to a granted one.
pub struct PathAlias {
    pub path: PathBuf,
    pub target: PathBuf,
}

/// A request that may be served. An enforcement plan is built from nothing else.
pub struct AuthorizedRequest {
    request: Request,
    aliases: Vec<PathAlias>,
    trust: Option<Trust>,
}

impl AuthorizedRequest {
    /// Authorizes a request to the helper, which has rights that the caller lacks.
    pub fn under_policy(
        trust: &Trust,
        caller: &Caller,
        resolved: ResolvedRequest,
    ) -> Result<Self, PolicyError> {
        let ResolvedRequest { mut request, aliases } = resolved;
        let Request { paths, net, publish, secrets, limits, require_kind, .. } = &request;
        let publish = &Vec::from_iter(publish.iter().map(|rule| get_checked_port(trust, rule)));
        let rules = RequestedRules {
            paths,
            net,
            publish,
            secrets,
            limits: *limits,
            image: request.image.as_ref(),
        };
        authorize_rules(trust, caller, require_kind.as_deref(), rules)?;
        let worktrees = request.repositories.iter().map(|repository| &*repository.worktree);
        let ignore_lines = format_ignore_lines(&trust.allows.deny, &worktrees.collect());
        // These lines come last, so that no exception overrides them.
        for file in request.home_files.iter_mut().filter(|file| file.is_ignore_file) {
            file.contents += &format!("\n{ignore_lines}");
        }
        Ok(Self { request, aliases, trust: Some(trust.clone()) })
    }

    /// Authorizes a request to a direct backend, which has only the caller's own rights.
    pub fn without_policy(resolved: ResolvedRequest) -> Result<Self, Unsupported> {
        let ResolvedRequest { request, aliases } = resolved;
        if request.require_kind.is_some() {
            return Err(Unsupported::KindWithoutHelper);
        }
        let has_source =
            |name: &String| request.caller_secrets.iter().any(|secret| secret.rule.name == *name);
        if !request.secrets.iter().all(has_source) {
            return Err(Unsupported::SecretsWithoutHelper);
        }
        Ok(Self { request, aliases, trust: None })
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Adds `denies`, which can only narrow the request.
    pub(crate) fn add_denies(&mut self, denies: Vec<ravelin_proto::pattern::Pattern>) {
        self.request.deny.extend(denies);
    }

    pub fn aliases(&self) -> &[PathAlias] {
        &self.aliases
    }

    pub fn trust(&self) -> Option<&Trust> {
        self.trust.as_ref()
    }

    /// Returns the rules for the requested secrets: the policy's, or without one the caller's.
    pub fn list_secret_rules(&self) -> Vec<SecretRule> {
        match &self.trust {
            Some(trust) => {
                find_secret_rules(trust, &self.request.secrets).into_iter().cloned().collect()
            }
            None => self.request.caller_secrets.iter().map(|secret| secret.rule.clone()).collect(),
        }
    }

    /// Returns the requested network rules, and the host of each requested secret.
    pub fn list_net_rules(&self) -> Vec<NetRule> {
        let secret_hosts = self.list_secret_rules().into_iter().map(|secret| secret.host);
        self.request.net.iter().cloned().chain(secret_hosts).collect()
    }

    /// Whether the sandbox's connections go through egress.
    pub fn needs_egress(&self) -> bool {
        self.request.needs_egress()
    }

    /// Returns the request's limits, and the policy's where it sets none.
    pub fn get_limits(&self) -> Limits {
        let requested = self.request.limits;
        let maximum = self.trust().map(|trust| trust.allows.limits).unwrap_or_default();
        Limits {
            memory: requested.memory.or(maximum.memory),
            pids: requested.pids.or(maximum.pids),
            millicpus: requested.millicpus.or(maximum.millicpus),
        }
    }

    /// Whether the request would still be authorized with a grant of `access` to `path` added.
    pub fn allows_grant(&self, path: &Path, access: Access) -> bool {
        self.trust().is_none_or(|trust| {
            let nested =
                self.request.paths.iter().filter(|rule| rule.path.starts_with(path)).cloned();
            let paths: Vec<_> = nested.chain([PathRule { path: path.into(), access }]).collect();
            find_violation(
                &trust.allows,
                RequestedRules { paths: &paths, ..RequestedRules::default() },
            )
            .is_none()
        })
    }

    /// Whether the policy allows a network rule that covers `destination`.
    pub fn allows_destination(&self, destination: &NetRule) -> bool {
        self.trust()
            .is_none_or(|trust| find_rule_for_destination(&trust.allows.net, destination).is_some())
    }

    /// Summarizes the rules for the helper. `limits` and `ports` are those in force.
    pub fn summarize(&self, limits: Limits, ports: &[PublishRule]) -> RequestSummary {
        let request = &self.request;
        let mut truncator = ListTruncator::default();
        let mut paths = Vec::new();
        for access in [Access::Read, Access::Write, Access::Socket] {
            let rules = request.paths.iter().filter(|rule| rule.access == access);
            paths.extend(truncator.take_prefix(rules, |rule| rule.path.as_os_str().len()));
        }
        paths.sort_by(|left, right| left.path.cmp(&right.path));
        RequestSummary {
            paths,
            secrets: truncator.take_prefix(&request.secrets, String::len),
            net: truncator.take_prefix(&request.net, |rule| rule.to_string().len()),
            publish: ports.iter().map(|rule| rule.host_port).collect(),
            publish_to_all_users: ports
                .iter()
                .filter(|rule| rule.allows_all_users)
                .map(|rule| rule.host_port)
                .collect(),
            deny: truncator.take_prefix(&request.deny, |pattern| pattern.as_str().len()),
            deny_exceptions: truncator
                .take_prefix(&request.deny_exceptions, |pattern| pattern.as_str().len()),
            allows_debugging: request.allows_debugging,
            image: request.image.clone(),
            limits,
            require_kind: request.require_kind.clone(),
            is_truncated: truncator.has_truncated,
        }
    }
}

/// Bounds the lists of a [`RequestSummary`].
#[derive(Default)]
struct ListTruncator {
    has_truncated: bool,
}

impl ListTruncator {
    /// Returns the longest prefix of `items` that fits in [`MAX_SUMMARY_LIST_BYTES`].
    fn take_prefix<'a, T: Clone + 'a>(
        &mut self,
        items: impl IntoIterator<Item = &'a T>,
        get_size: impl Fn(&T) -> usize,
    ) -> Vec<T> {
        const ENCODING_OVERHEAD: usize = 4;
        let mut total_bytes = 0;
        let fits = |item: &&T| {
            total_bytes += get_size(item) + ENCODING_OVERHEAD;
            total_bytes <= MAX_SUMMARY_LIST_BYTES
        };
        let prefix = items.into_iter().take_while(fits).cloned().collect();
        self.has_truncated |= total_bytes > MAX_SUMMARY_LIST_BYTES;
        prefix
    }
}

/// Returns the rules of `trust` for the secrets in `names`, in that order.
pub fn find_secret_rules<'a>(trust: &'a Trust, names: &[String]) -> Vec<&'a SecretRule> {
    names
        .iter()
        .filter_map(|name| trust.allows.secrets.iter().find(|rule| rule.name == *name))
        .collect()
}

/// Checks that `caller` may have any sandbox at all.
pub fn authorize_caller(trust: &Trust, caller: &Caller) -> Result<(), PolicyError> {
    let Caller { uid, gid, groups } = caller;
    if *uid == 0 || *uid == u32::MAX || *gid == u32::MAX {
        return Err(PolicyError::RootCaller);
    }
    let is_in_allowed_group =
        groups.iter().chain([gid]).any(|group| trust.callers.gids.contains(group));
    if !is_in_allowed_group && !trust.callers.uids.contains(uid) {
        return Err(PolicyError::UnknownCaller { uid: *uid, kind: trust.kind.clone() });
    }
    Ok(())
}

/// Checks that the policy allows `caller` to add a rule to its session.
pub fn authorize_addition(
    trust: &Trust,
    caller: &Caller,
    addition: &Addition,
) -> Result<(), PolicyError> {
    let authorize = |rules: RequestedRules| authorize_rules(trust, caller, None, rules);
    match addition {
        Addition::Net(rule) => {
            authorize(RequestedRules { net: std::slice::from_ref(rule), ..Default::default() })
        }
        Addition::Port(rule) => authorize(RequestedRules {
            publish: &[get_checked_port(trust, rule)],
            ..Default::default()
        }),
    }
}

/// Returns the host's port that the policy must allow. A free port is chosen from the policy's own.
fn get_checked_port(trust: &Trust, rule: &PublishRule) -> u16 {
    trust.allows.publish.first().copied().filter(|_| rule.host_port == 0).unwrap_or(rule.host_port)
}

/// Checks the caller, the kind that it requires, and each of its `rules`.
pub(crate) fn authorize_rules(
    trust: &Trust,
    caller: &Caller,
    required_kind: Option<&str>,
    rules: RequestedRules,
) -> Result<(), PolicyError> {
    authorize_caller(trust, caller)?;
    if let Some(required) = required_kind.filter(|required| *required != trust.kind) {
        return Err(PolicyError::WrongKind {
            actual: trust.kind.clone(),
            required: truncate_name(required),
        });
    }
    let Some(rule) = find_violation(&trust.allows, rules) else {
        return rules.image.map_or(Ok(()), |image| crate::image::check_cache(&trust.allows, image));
    };
    let mut allowed = list_allowed_values(&trust.allows, &rule);
    let has_more = allowed.len() > MAX_QUOTED_VALUES;
    allowed.truncate(MAX_QUOTED_VALUES);
    Err(PolicyError::ExceedsLimit {
        rule: rule.into(),
        kind: trust.kind.clone(),
        allowed,
        has_more,
    })
}

#[cfg(test)]
mod tests {
    use ravelin_proto::frame;
    use ravelin_proto::policy::{Allows, Callers};
    use ravelin_proto::status::{PolicyId, Proof};
    use ravelin_proto::worker::MAX_MESSAGE_BYTES;

    use super::*;

    fn create_trust() -> Trust {
        Trust {
            kind: "ci".into(),
            platform: None,
            proof: Proof::Pinned,
            instance: None,
            policy: PolicyId { name: "test".into(), serial: 1, owner: String::new() },
            callers: Callers { uids: vec![0, 1001], gids: vec![50] },
            allows: Allows::default(),
            expiries: Vec::new(),
        }
    }

    #[test]
    fn callers_are_authorized_by_uid_or_group_but_never_root() {
        let is_authorized = |uid, gid, groups| {
            authorize_caller(&create_trust(), &Caller { uid, gid, groups }).is_ok()
        };
        assert!(is_authorized(1001, 1, vec![]));
        assert!(is_authorized(7, 50, vec![]));
        assert!(is_authorized(7, 7, vec![50]));
        assert!(!is_authorized(7, 1001, vec![]));
        assert!(!is_authorized(0, 50, vec![]));
        assert!(!is_authorized(u32::MAX, 50, vec![]));
    }

    #[test]
    fn required_kind_must_be_the_attested_one() {
        let caller = Caller { uid: 1001, gid: 1001, groups: Vec::new() };
        let authorize =
            |kind| authorize_rules(&create_trust(), &caller, Some(kind), RequestedRules::default());
        assert!(authorize("ci").is_ok());
        assert!(matches!(authorize("prod"), Err(PolicyError::WrongKind { .. })));
    }

    #[test]
    fn summary_of_a_large_request_is_bounded_and_marked_as_truncated() {
        for (rule_count, is_truncated) in [(10, false), (4096, true)] {
            let accesses = [Access::Read, Access::Write, Access::Socket];
            let create_rules =
                |access| vec![PathRule { path: "/a".repeat(100).into(), access }; rule_count];
            let request = Request {
                paths: accesses.map(create_rules).concat(),
                secrets: vec!["A".repeat(60); rule_count],
                ..Request::default()
            };
            let authorized = AuthorizedRequest { request, aliases: Vec::new(), trust: None };
            let summary = authorized.summarize(Limits::default(), &["8080:80".parse().unwrap()]);
            assert_eq!(summary.is_truncated, is_truncated);
            for access in accesses {
                assert!(summary.paths.iter().any(|rule| rule.access == access), "{access:?}");
            }
            assert_eq!(summary.publish, [8080]);
            assert!(frame::encode(&summary).len() < MAX_MESSAGE_BYTES);
        }
    }
}
