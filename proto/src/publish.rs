//! A port to publish, as a flag or a configuration file writes it.

use std::fmt;
use std::num::IntErrorKind;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const ALL_USERS: &str = "all-users";

/// A published port. As text it is `[HOST_PORT:]PORT[:all-users]`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct PublishRule {
    /// The port on the sandbox's loopback.
    pub port: u16,
    /// The port on the host's loopback. 0 requests any free one.
    pub host_port: u16,
    /// Whether every uid may connect, and not only the caller and root.
    pub allows_all_users: bool,
}

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum ParseError {
    #[error("{0:?} is too large: a port is at most 65535")]
    PortTooLarge(String),
    #[error("{0:?} is not a whole number above 0")]
    InvalidPort(String),
    #[error("expected [HOST_PORT:]PORT[:{ALL_USERS}], found {0:?} after a colon")]
    InvalidSuffix(String),
}

impl FromStr for PublishRule {
    type Err = ParseError;

    fn from_str(input: &str) -> Result<Self, ParseError> {
        let is_suffix = |(_, last): &(&str, &str)| last.trim().eq_ignore_ascii_case(ALL_USERS);
        let suffixed = input.rsplit_once(':').filter(is_suffix);
        let ports = suffixed.map_or(input, |(ports, _)| ports);
        let (host_port, port) = match ports.split_once(':') {
            Some((_, port)) if port.trim().parse::<u64>().is_err() => {
                return Err(ParseError::InvalidSuffix(port.into()));
            }
            pair => pair.unwrap_or((ports, ports)),
        };
        let parse_port = |text: &str| {
            text.trim().parse::<u16>().map_err(|error| match error.kind() {
                IntErrorKind::PosOverflow => ParseError::PortTooLarge(text.into()),
                _ => ParseError::InvalidPort(text.into()),
            })
        };
        match (parse_port(host_port)?, parse_port(port)?) {
            (_, 0) => Err(ParseError::InvalidPort(port.into())),
            (host_port, port) => Ok(Self { port, host_port, allows_all_users: suffixed.is_some() }),
        }
    }
}

impl fmt::Display for PublishRule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.host_port, self.port)?;
        if self.allows_all_users { write!(formatter, ":{ALL_USERS}") } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_suffix_allows_all_users() {
        let parse = |input: &str| input.parse().map(|rule: PublishRule| rule.to_string());
        assert_eq!(parse(" 80").unwrap(), "80:80");
        assert_eq!(parse("80:All-Users").unwrap(), "80:80:all-users");
        assert_eq!(parse("8080:80").unwrap(), "8080:80");
        assert_eq!(parse("0:80:all-users").unwrap(), "0:80:all-users");
        assert_eq!(parse("80:everyone"), Err(ParseError::InvalidSuffix("everyone".into())));
        assert_eq!(parse("1:2:3"), Err(ParseError::InvalidSuffix("2:3".into())));
        assert_eq!(parse("80:0"), Err(ParseError::InvalidPort("0".into())));
        assert_eq!(parse("80:"), Err(ParseError::InvalidSuffix(String::new())));
        assert_eq!(parse("0"), Err(ParseError::InvalidPort("0".into())));
        assert_eq!(parse("65536"), Err(ParseError::PortTooLarge("65536".into())));
    }
}
