//! Rules of a policy that are valid, but probably not what its author intends.

use ravelin_policy::compiler::covers_public_suffix;
use ravelin_policy::image::find_deny_exposed_by_writes;
use ravelin_policy::lint::{check_deny, check_net_rule, find_path_mistake};
use ravelin_proto::net::{NetRule, Target};
use ravelin_proto::pattern::Pattern;
use ravelin_proto::policy::{Allows, Kind};

/// Directories that are commonly at the root of a Linux file system.
const TOP_LEVEL_DIRECTORIES: [&str; 20] = [
    "bin", "boot", "data", "dev", "etc", "home", "lib", "lib64", "media", "mnt", "nix", "opt",
    "proc", "root", "run", "srv", "sys", "tmp", "usr", "var",
];

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// Returns a message for each suspicious rule of `kind`.
pub fn collect_warnings(Kind { callers, allows, .. }: &Kind) -> Vec<String> {
    let mut warnings = find_ineffective_rules(allows);
    if callers.gids.is_empty() && callers.uids.iter().all(|uid| *uid == 0) {
        warnings.push("callers: it has no caller but root, who may not spawn".into());
    }
    for (key, paths) in list_grants(allows) {
        for path in paths {
            warnings
                .extend(find_path_mistake(path).map(|error| format!("{key}: {path:?} {error}")));
        }
    }
    for deny in allows.deny.iter().filter(|deny| is_under_unknown_directory(deny, allows)) {
        warnings.push(format!(
            "deny: \"{deny}\" starts at the root of the file system, unlike a gitignore pattern, \
             and is outside every grant: remove the leading slash to match at any depth"
        ));
    }
    for warning in allows.net.iter().filter_map(format_public_suffix_warning) {
        warnings.push(format!("net: {warning}"));
    }
    for port in allows.publish.iter().filter(|port| **port < FIRST_UNPRIVILEGED_PORT) {
        warnings.push(format!(
            "publish: port {port} is privileged, and egress cannot listen on it: use a port from \
             {FIRST_UNPRIVILEGED_PORT}"
        ));
    }
    if allows.root && allows.images.is_empty() {
        warnings.push("root: it applies only in an image, and no directory is in images".into());
    }
    for cache in &allows.images {
        warnings.extend(find_path_mistake(cache).map(|error| format!("images: {cache:?} {error}")));
        warnings.extend(find_deny_exposed_by_writes(allows, cache.as_ref()).map(|deny| {
            format!(
                "images: sandboxes may write to {cache:?}, where the deny \"{deny}\" would not apply, \
                 so a cache there is rejected: name a directory outside write"
            )
        }));
    }
    for secret in &allows.secrets {
        let covers_many_hosts = match &secret.host.target {
            Target::Range(range) => range.prefix_len() < range.max_prefix_len(),
            target => matches!(target, Target::Under(_)),
        };
        if covers_many_hosts {
            warnings.push(format!(
                "secrets.{}: host \"{}\" lets a command send the secret to every matching server: \
                 name one server",
                secret.name, secret.host
            ));
        }
    }
    warnings
}

/// Returns a message for each rule that `policy sign` rejects, but an earlier release signed.
pub fn find_ineffective_rules(allows: &Allows) -> Vec<String> {
    let deny_errors = allows.deny.iter().filter_map(|deny| check_deny(deny.as_str()).err());
    let net_errors = allows.net.iter().filter_map(|rule| check_net_rule(rule).err());
    let deny_messages = deny_errors.map(|error| format!("deny: {error}"));
    deny_messages.chain(net_errors.map(|error| format!("net: {error}"))).collect()
}

/// Returns a warning if [`covers_public_suffix`] is true for `rule`.
pub fn format_public_suffix_warning(rule: &NetRule) -> Option<String> {
    covers_public_suffix(rule).then(|| {
        format!(
            "\"{rule}\" covers a public suffix, under which anyone can register a name: list the \
             domains, or write \"any\""
        )
    })
}

fn list_grants(allows: &Allows) -> [(&str, &[String]); 3] {
    [("read", &allows.read), ("write", &allows.write), ("sockets", &allows.sockets)]
}

/// Whether `deny` is absolute, and its first component is neither standard nor that of a grant.
fn is_under_unknown_directory(deny: &Pattern, allows: &Allows) -> bool {
    let top_level_name = deny.components().next().unwrap_or_default();
    let mut grants = list_grants(allows).into_iter().flat_map(|(_, paths)| paths);
    deny.is_absolute()
        && check_deny(deny.as_str()).is_ok()
        && !top_level_name.contains(['*', '?', '[', '{', '\\'])
        && !TOP_LEVEL_DIRECTORIES.contains(&top_level_name)
        && !grants.any(|path| path == "/" || path.split('/').nth(1) == Some(top_level_name))
}
