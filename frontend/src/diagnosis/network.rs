//! Explains a connection to the sandbox's loopback that was meant for the host's.

use std::collections::BTreeSet;

use ravelin_proto::net::NetRule;

use super::command_line::CommandLine;
use super::hints::HintChecker;
use crate::platform::list_loopback_listeners;

const LOOPBACK_HOSTS: [&str; 4] = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]"];

/// Returns the host and port of each URL in `command_line`.
pub fn list_destinations(command_line: &CommandLine) -> Vec<NetRule> {
    let parse_url = |argument: &String| {
        let authority = argument.split_once("://")?.1.split(['/', '?', '#']).next()?;
        let host = authority.rsplit('@').next()?;
        let port = LOOPBACK_HOSTS.iter().find_map(|loopback| host.strip_prefix(loopback));
        port.map_or_else(|| host.into(), |port| format!("localhost{port}")).parse().ok()
    };
    command_line.arguments.iter().filter_map(parse_url).collect()
}

/// Returns the note for a refused connection to the sandbox's loopback, if the host has a listener.
pub fn format_loopback_note(
    command_line: &CommandLine,
    checker: Option<&HintChecker>,
) -> Option<String> {
    const CAUSE: &str =
        "a connection to localhost was refused, and the sandbox's loopback is not the host's";
    let listening_ports = list_loopback_listeners();
    let numbers = command_line
        .arguments
        .iter()
        .flat_map(|argument| argument.split(|character: char| !character.is_ascii_digit()));
    let named_ports = BTreeSet::from_iter(numbers.flat_map(str::parse::<u16>));
    if let Some(port) = named_ports.intersection(&listening_ports).next() {
        let destination = format!("localhost:{port}").parse().ok()?;
        let hint =
            checker.map(|checker| format!(": {}", checker.suggest_net_rule(Some(&destination))));
        return Some(format!(
            "{CAUSE}, which has a server on port {port}{}",
            hint.unwrap_or_default()
        ));
    }
    // The command line names the server, and the host lacks it too.
    if list_destinations(command_line).iter().any(|rule| rule.to_string().starts_with("localhost"))
    {
        return None;
    }
    let plan = checker.and_then(HintChecker::get_plan);
    let is_allowed = |port: &u16| {
        let destination = format!("localhost:{port}").parse::<NetRule>();
        destination
            .is_ok_and(|rule| plan.is_none_or(|plan| plan.authorized().allows_destination(&rule)))
    };
    let is_reachable = listening_ports.iter().any(is_allowed);
    is_reachable.then(|| {
        format!("{CAUSE}: if the server runs on the host, --net localhost:PORT would allow it")
    })
}
