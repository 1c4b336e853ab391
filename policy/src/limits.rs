//! Whether rules are within a kind's `allows`. Authorization and every hint use this one check.

use std::collections::BTreeMap;
use std::path::Path;

use ravelin_proto::error::{ErrorPath, RequestedRule};
use ravelin_proto::image::ImageRequest;
use ravelin_proto::net::NetRule;
use ravelin_proto::policy::Allows;
use ravelin_proto::request::{Access, Limits, PathRule};

/// The rules of a request that a policy limits. Paths contain no symlink and no `..`.
#[derive(Clone, Copy, Default)]
pub struct RequestedRules<'a> {
    pub paths: &'a [PathRule],
    pub net: &'a [NetRule],
    pub publish: &'a [u16],
    pub secrets: &'a [String],
    pub limits: Limits,
    pub image: Option<&'a ImageRequest>,
}

/// A map from paths to access, in which the longest prefix of a path applies.
pub struct PathAccessMap<'a>(BTreeMap<&'a Path, Access>);

impl<'a> PathAccessMap<'a> {
    /// Builds it from the read and write grants among `rules`.
    pub fn from_rules(rules: &'a [PathRule]) -> Self {
        let file_rules = rules.iter().filter(|rule| rule.access != Access::Socket);
        Self::new(file_rules.map(|rule| (rule.path.as_path(), rule.access)))
    }

    pub(crate) fn from_policy(allows: &'a Allows) -> Self {
        let readable = allows.read.iter().map(|path| (Path::new(path), Access::Read));
        Self::new(readable.chain(allows.write.iter().map(|path| (Path::new(path), Access::Write))))
    }

    fn new(rules: impl Iterator<Item = (&'a Path, Access)>) -> Self {
        let mut map = BTreeMap::new();
        for (path, access) in rules {
            let strongest = map.entry(path).or_insert(access);
            *strongest = access.max(*strongest);
        }
        Self(map)
    }

    pub fn get_access(&self, path: &Path) -> Option<Access> {
        path.ancestors().find_map(|ancestor| self.0.get(ancestor).copied())
    }
}

/// Returns the first of the `requested` rules that exceeds `allows`.
pub fn find_violation(allows: &Allows, requested: RequestedRules) -> Option<RequestedRule> {
    let is_allowed_socket =
        |path: &Path| allows.sockets.iter().any(|allowed| path.starts_with(allowed));
    let is_allowed_net = |rule: &NetRule| allows.net.iter().any(|allowed| allowed.covers(rule));
    let is_allowed_secret = |name: &String| allows.secrets.iter().any(|rule| rule.name == *name);
    let mut sockets = requested.paths.iter().filter(|rule| rule.access == Access::Socket);
    if let Some(rule) = find_path_violation(allows, requested.paths) {
        Some(rule)
    } else if let Some(rule) = sockets.find(|rule| !is_allowed_socket(&rule.path)) {
        Some(RequestedRule::Socket(ErrorPath::new(&rule.path)))
    } else if let Some(rule) = requested.net.iter().find(|rule| !is_allowed_net(rule)) {
        Some(RequestedRule::Net(rule.clone()))
    } else if let Some(port) = requested.publish.iter().find(|port| !allows.publish.contains(port))
    {
        Some(RequestedRule::Publish(*port))
    } else if let Some(name) = requested.secrets.iter().find(|name| !is_allowed_secret(name)) {
        Some(RequestedRule::Secret(truncate_name(name)))
    } else {
        find_resource_violation(allows.limits, requested.limits)
            .or_else(|| crate::image::find_violation(allows, requested.image?))
    }
}

/// Cuts a name that a caller chose, so that an error that quotes it stays small.
pub(crate) fn truncate_name(name: &str) -> String {
    name.chars().take(256).collect()
}

fn find_path_violation(allows: &Allows, rules: &[PathRule]) -> Option<RequestedRule> {
    let requested = PathAccessMap::from_rules(rules);
    let allowed = PathAccessMap::from_policy(allows);
    // Access changes only at a path that one of the maps has, so only those need comparing.
    let mut boundaries = requested.0.keys().chain(allowed.0.keys());
    let path = boundaries.find(|path| requested.get_access(path) > allowed.get_access(path))?;
    let variant = match requested.get_access(path) {
        Some(Access::Write) if requested.0.contains_key(path) => RequestedRule::Write,
        Some(Access::Write) => RequestedRule::WriteAround,
        _ => RequestedRule::Read,
    };
    Some(variant(ErrorPath::new(path)))
}

fn find_resource_violation(maximum: Limits, requested: Limits) -> Option<RequestedRule> {
    fn find_excess<T: Ord>(requested: Option<T>, maximum: Option<T>) -> Option<T> {
        requested.filter(|requested| maximum.is_some_and(|maximum| *requested > maximum))
    }
    let memory = find_excess(requested.memory, maximum.memory).map(RequestedRule::Memory);
    let pids = find_excess(requested.pids, maximum.pids).map(RequestedRule::Pids);
    let millicpus =
        find_excess(requested.millicpus, maximum.millicpus).map(RequestedRule::Millicpus);
    memory.or(pids).or(millicpus)
}

/// Returns the values of the key of `allows` that limits `rule`.
pub(crate) fn list_allowed_values(allows: &Allows, rule: &RequestedRule) -> Vec<String> {
    fn format_all<T: ToString>(values: impl IntoIterator<Item = T>) -> Vec<String> {
        values.into_iter().map(|value| value.to_string()).collect()
    }
    match rule {
        RequestedRule::Read(_) | RequestedRule::WriteAround(_) => allows.read.clone(),
        RequestedRule::Write(_) => allows.write.clone(),
        RequestedRule::Socket(_) => allows.sockets.clone(),
        RequestedRule::Net(_) => format_all(&allows.net),
        RequestedRule::Publish(_) => format_all(&allows.publish),
        RequestedRule::Secret(_) => format_all(allows.secrets.iter().map(|rule| &rule.name)),
        RequestedRule::Image(_) => allows.images.clone(),
        RequestedRule::Root => format_all([allows.root]),
        RequestedRule::Memory(_) => format_all(allows.limits.memory),
        RequestedRule::Pids(_) => format_all(allows.limits.pids),
        RequestedRule::Millicpus(_) => {
            format_all(allows.limits.millicpus.map(|millicpus| f64::from(millicpus) / 1000.0))
        }
    }
}

/// Returns the names of the cgroup controllers that `limits` need.
pub fn list_controllers(limits: Limits) -> Vec<&'static str> {
    let controllers = [
        limits.memory.map(|_| "memory"),
        limits.pids.map(|_| "pids"),
        limits.millicpus.map(|_| "cpu"),
    ];
    controllers.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_policy_allows_no_rule() {
        let socket = [PathRule { path: "/run/x".into(), access: Access::Socket }];
        let net = ["host".parse::<NetRule>().unwrap()];
        let none = RequestedRules::default();
        for (requested, expected) in [
            (
                RequestedRules { paths: &socket, ..none },
                RequestedRule::Socket(ErrorPath::new("/run/x")),
            ),
            (RequestedRules { net: &net, ..none }, RequestedRule::Net(net[0].clone())),
            (RequestedRules { publish: &[80], ..none }, RequestedRule::Publish(80)),
            (
                RequestedRules { secrets: &["token".into()], ..none },
                RequestedRule::Secret("token".into()),
            ),
        ] {
            assert_eq!(find_violation(&Allows::default(), requested), Some(expected));
        }
    }

    #[test]
    fn limits_may_equal_the_policys_but_not_exceed_them() {
        let limits = Limits { memory: Some(1 << 30), pids: Some(64), millicpus: Some(1500) };
        let allows = Allows { limits, ..Allows::default() };
        let is_allowed = |limits| {
            find_violation(&allows, RequestedRules { limits, ..RequestedRules::default() })
                .is_none()
        };
        assert!(is_allowed(limits) && is_allowed(Limits::default()));
        assert!(!is_allowed(Limits { memory: Some((1 << 30) + 1), ..limits }));
        assert!(!is_allowed(Limits { pids: Some(65), ..limits }));
        assert!(!is_allowed(Limits { millicpus: Some(1501), ..limits }));
    }

    #[test]
    fn grants_are_allowed_exactly_when_they_are_within_the_policy() {
        let mut all_paths = vec![String::new()];
        for index in 0..13 {
            all_paths.extend(["a", "ab", "b"].map(|name| format!("{}/{name}", all_paths[index])));
        }
        // The oracle compares strings, by the longest prefix that ends at a slash.
        let get_access_level = |read: &[String], write: &[String], path: &str| {
            let find_longest_prefix = |rules: &[String]| {
                let prefixes =
                    rules.iter().filter(|rule| format!("{path}/").starts_with(&format!("{rule}/")));
                prefixes.map(String::len).max()
            };
            let [read, write] = [read, write].map(find_longest_prefix);
            if write.is_some() && write >= read { 2 } else { u8::from(read.is_some()) }
        };
        let mut random = fastrand::Rng::with_seed(2);
        let mut allowed_count = 0;
        for _ in 0..5000 {
            let [read, write, requested_read, requested_write]: [Vec<_>; 4] =
                [(5, 13), (5, 5), (3, 40), (3, 13)].map(|(max_count, path_count)| {
                    (0..random.usize(..max_count))
                        .map(|_| all_paths[random.usize(1..path_count)].clone())
                        .collect()
                });
            let expected = all_paths.iter().all(|path| {
                get_access_level(&requested_read, &requested_write, path)
                    <= get_access_level(&read, &write, path)
            });
            let to_rules = |paths: Vec<String>, access| {
                paths.into_iter().map(move |path| PathRule { path: path.into(), access })
            };
            let paths: Vec<_> = to_rules(requested_read, Access::Read)
                .chain(to_rules(requested_write, Access::Write))
                .collect();
            let allows = Allows { read, write, ..Allows::default() };
            let violation = find_violation(
                &allows,
                RequestedRules { paths: &paths, ..RequestedRules::default() },
            );
            assert_eq!(violation.is_none(), expected, "{paths:?} under {allows:?}");
            allowed_count += u32::from(expected);
        }
        assert!((500..4500).contains(&allowed_count));
    }
}
