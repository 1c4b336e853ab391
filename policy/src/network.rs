//! Matches hosts against network rules.

use ravelin_proto::net::{LOCALHOST, NetRule, Target};

/// Returns the rule that grants `target` on `port` or, given no port, on any port.
pub fn find_granting_rule<'a>(
    rules: &'a [NetRule],
    target: &Target,
    port: Option<u16>,
) -> Option<&'a NetRule> {
    rules.iter().find(|rule| {
        (port.is_none() || rule.port.is_none() || rule.port == port) && rule.target.covers(target)
    })
}

/// Returns the rule under which a command could connect to `destination`.
pub fn find_rule_for_destination<'a>(
    rules: &'a [NetRule],
    destination: &NetRule,
) -> Option<&'a NetRule> {
    // A command resolves `localhost` through its own hosts file, and so connects to an address.
    let targets = match &destination.target {
        Target::Name(hostname) if hostname == "localhost" => LOCALHOST.map(Target::from).to_vec(),
        target => vec![target.clone()],
    };
    targets.iter().find_map(|target| find_granting_rule(rules, target, destination.port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destination_matches_a_rule_by_name_address_and_port() {
        let rules = ["*.a.b:443", "127.0.0.1:80"].map(|rule| rule.parse().unwrap());
        let find_rule =
            |destination: &str| find_rule_for_destination(&rules, &destination.parse().unwrap());
        assert_eq!(find_rule("X.a.b"), Some(&rules[0]));
        assert_eq!(find_rule("localhost:80"), Some(&rules[1]));
        assert_eq!(find_rule("x.a.b:80"), None);
    }
}
