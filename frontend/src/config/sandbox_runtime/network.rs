//! Reduces sandbox-runtime's lists of allowed and denied hosts to an allow-list.

use ravelin_proto::net::{NetRule, Target};

use super::{NetworkSettings, SettingsError};

/// Ranges that a hostname may resolve into only if a rule grants the address.
#[rustfmt::skip]
const PRIVATE_RANGES: [&str; 9] = [
    "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12",
    "192.168.0.0/16", "::1", "fc00::/7", "fe80::/10",
];

pub fn build_rules(settings: &NetworkSettings) -> Result<Vec<NetRule>, SettingsError> {
    let allowed = settings.allowed_domains.iter();
    let mut rules: Vec<_> = allowed
        .map(|entry| parse_host("network.allowedDomains", entry))
        .collect::<Result<_, _>>()?;
    let mut denied_rules = Vec::new();
    for entry in &settings.denied_domains {
        let denied = match entry.strip_prefix('*').filter(|suffix| !suffix.starts_with('.')) {
            // `Target::Host` covers every other target.
            Some(port_suffix) => parse_host("network.deniedDomains", &format!("a.b{port_suffix}"))
                .ok()
                .filter(|_| port_suffix.is_empty() || port_suffix.starts_with(':'))
                .map(|rule| NetRule { target: Target::Host, port: rule.port })
                .ok_or_else(|| build_host_error("network.deniedDomains", entry))?,
            None => parse_host("network.deniedDomains", entry)?,
        };
        rules.retain(|allowed| !denied.covers(allowed));
        denied_rules.push((entry, denied));
    }
    for (entry, denied) in &denied_rules {
        if let Some(allowed) = rules.iter().find(|allowed| overlaps(allowed, denied)) {
            let denied = (*entry).clone();
            return Err(SettingsError::PartialDeny { denied, allowed: allowed.clone() });
        }
        if matches!(denied.target, Target::Range(_)) {
            check_denied_range("network.deniedDomains", entry, denied, &rules)?;
        }
    }
    for entry in &settings.denied_resolved_addresses {
        let key = "network.deniedResolvedAddresses";
        let Ok(denied @ NetRule { target: Target::Range(_), .. }) = entry.parse() else {
            let expected = "an IP address or a CIDR range";
            return Err(SettingsError::InvalidEntry { key, entry: entry.clone(), expected });
        };
        check_denied_range(key, entry, &denied, &rules)?;
    }
    Ok(rules)
}

/// Parses what sandbox-runtime accepts as a host, which excludes keywords such as `host` and `any`.
fn parse_host(key: &'static str, entry: &str) -> Result<NetRule, SettingsError> {
    let is_valid = |rule: &NetRule| match &rule.target {
        Target::Name(name) => name.contains('.') || name == "localhost",
        Target::Under(zone) => zone.contains('.'),
        Target::Range(_) => !entry.contains('/'),
        Target::Host | Target::Any => false,
    };
    entry.parse().ok().filter(is_valid).ok_or_else(|| build_host_error(key, entry))
}

fn build_host_error(key: &'static str, entry: &str) -> SettingsError {
    let expected = "a hostname, *.DOMAIN or an IP address, with an optional :PORT";
    SettingsError::InvalidEntry { key, entry: entry.into(), expected }
}

fn overlaps(first: &NetRule, second: &NetRule) -> bool {
    (first.target.covers(&second.target) || second.target.covers(&first.target))
        && (first.port.is_none() || second.port.is_none() || first.port == second.port)
}

/// Checks that no hostname in `rules` can be reached at an address in `denied`. As in
/// sandbox-runtime, an address that `rules` list is exempt.
fn check_denied_range(
    key: &'static str,
    entry: &str,
    denied: &NetRule,
    rules: &[NetRule],
) -> Result<(), SettingsError> {
    let mut private_ranges = PRIVATE_RANGES.iter().flat_map(|range| range.parse::<NetRule>());
    let has_hostname = rules.iter().any(|rule| !matches!(rule.target, Target::Range(_)));
    if !has_hostname || private_ranges.any(|range| range.covers(denied)) {
        return Ok(());
    }
    let reason = "an allowed hostname may resolve to any public address";
    Err(SettingsError::UnenforceableEntry { key, entry: entry.into(), reason })
}
