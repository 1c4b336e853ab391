//! Network rules, and the rules that bind a secret to a host.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// One network rule. It is serialized as a string, so that deserialization validates it.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(into = "String", try_from = "String")]
pub struct NetRule {
    /// The destinations that it matches.
    pub target: Target,
    /// `None` matches every port.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Target {
    /// The host's network namespace, unfiltered.
    Host,
    /// Every public address.
    Any,
    /// One hostname, in lower case.
    Name(String),
    /// Every subdomain of this domain, but not the domain itself.
    Under(String),
    Range(IpNet),
}

/// The host and the request header to which a sealed secret may be sent.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct SecretRule {
    pub name: String,
    pub host: NetRule,
    pub header: String,
    /// DER certificates that verify the host, in place of the built-in roots.
    pub roots: Vec<Vec<u8>>,
}

/// The addresses of `localhost`.
pub const LOCALHOST: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

const fn build_ipv4_range(address: [u8; 4], prefix_length: u8) -> IpNet {
    let [a, b, c, d] = address;
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(a, b, c, d)), prefix_length)
}

const fn build_ipv6_range(first: u16, second: u16, prefix_length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0)), prefix_length)
}

const GLOBAL_UNICAST: IpNet = build_ipv6_range(0x2000, 0, 3);
/// IPv6 addresses that embed an IPv4 destination in their last 32 bits.
const NAT64: IpNet = build_ipv6_range(0x64, 0xff9b, 96);
const NON_PUBLIC_RANGES: [IpNet; 19] = [
    build_ipv4_range([0, 0, 0, 0], 8),        // this host
    build_ipv4_range([10, 0, 0, 0], 8),       // private
    build_ipv4_range([100, 64, 0, 0], 10),    // carriers' NAT, and overlay networks
    build_ipv4_range([127, 0, 0, 0], 8),      // loopback
    build_ipv4_range([168, 63, 129, 16], 32), // Azure's host agent
    build_ipv4_range([169, 254, 0, 0], 16),   // link-local, with most clouds' metadata
    build_ipv4_range([172, 16, 0, 0], 12),    // private
    build_ipv4_range([192, 0, 0, 0], 24),     // protocol assignments
    build_ipv4_range([192, 0, 2, 0], 24),     // documentation
    build_ipv4_range([192, 88, 99, 0], 24),   // 6to4 relays
    build_ipv4_range([192, 168, 0, 0], 16),   // private
    build_ipv4_range([198, 18, 0, 0], 15),    // benchmarks
    build_ipv4_range([198, 51, 100, 0], 24),  // documentation
    build_ipv4_range([203, 0, 113, 0], 24),   // documentation
    build_ipv4_range([224, 0, 0, 0], 3),      // multicast, reserved and broadcast
    build_ipv6_range(0x2001, 0, 23),          // protocol assignments, with Teredo
    build_ipv6_range(0x2001, 0xdb8, 32),      // documentation
    build_ipv6_range(0x2002, 0, 16),          // 6to4
    build_ipv6_range(0x3fff, 0, 20),          // documentation
];

/// Whether every address in `range` is globally routable.
pub fn is_public(range: IpNet) -> bool {
    match canonicalize_range(range) {
        IpNet::V6(inner) if NAT64.contains(&range) => {
            let [.., a, b, c, d] = inner.addr().octets();
            is_public(build_ipv4_range([a, b, c, d], inner.prefix_len() - 96))
        }
        range => {
            (range.addr().is_ipv4() || GLOBAL_UNICAST.contains(&range))
                && !NON_PUBLIC_RANGES
                    .iter()
                    .any(|other| other.contains(&range) || range.contains(other))
        }
    }
}

/// Clears the host bits of `range`, and converts an IPv4-mapped range to IPv4.
fn canonicalize_range(range: IpNet) -> IpNet {
    let range = range.trunc();
    match range.addr().to_canonical() {
        IpAddr::V4(address) if range.addr().is_ipv6() => {
            build_ipv4_range(address.octets(), range.prefix_len() - 96)
        }
        _ => range,
    }
}

/// Returns `input` in lower case and without its final dot, or `None` if it is not a hostname. The
/// last label must start with a letter, so that no resolver parses it as an address.
pub fn normalize_hostname(input: &str) -> Option<String> {
    let name = input.strip_suffix('.').unwrap_or(input);
    let is_valid_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let last_label = name.rsplit('.').next()?;
    let is_valid = name.len() <= 253 && name.split('.').all(is_valid_label);
    (is_valid && last_label.starts_with(|first: char| first.is_ascii_alphabetic()))
        .then(|| name.to_ascii_lowercase())
}

impl Target {
    /// Whether every destination that `other` matches is matched by this target.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Host, _) | (Self::Any, Self::Under(_)) => true,
            (Self::Any, Self::Name(name)) => name != "localhost",
            (Self::Any, Self::Range(range)) => is_public(*range),
            (Self::Under(zone), Self::Name(name) | Self::Under(name)) if self != other => {
                name.strip_suffix(zone.as_str()).is_some_and(|rest| rest.ends_with('.'))
            }
            (Self::Name(name), Self::Range(range)) => {
                name == "localhost" && LOCALHOST.map(IpNet::from).contains(range)
            }
            (Self::Range(outer), Self::Range(inner)) => outer.contains(inner),
            _ => self == other,
        }
    }
}

impl From<IpAddr> for Target {
    fn from(address: IpAddr) -> Self {
        Self::Range(address.to_canonical().into())
    }
}

impl NetRule {
    /// Whether every destination that `other` matches is matched by this rule.
    pub fn covers(&self, other: &Self) -> bool {
        self.target.covers(&other.target) && (self.port.is_none() || self.port == other.port)
    }
}

/// Parses an unsigned number. Unlike `str::parse`, it rejects a leading `+`.
fn parse_digits<T: FromStr>(input: &str) -> Option<T> {
    input.parse().ok().filter(|_| !input.starts_with('+'))
}

fn parse_range(input: &str) -> Option<IpNet> {
    let input = input.strip_prefix('[').and_then(|input| input.strip_suffix(']')).unwrap_or(input);
    let range = match input.split_once('/') {
        Some((address, prefix_length)) => {
            IpNet::new(address.parse().ok()?, parse_digits(prefix_length)?).ok()?
        }
        None => input.parse::<IpAddr>().ok()?.into(),
    };
    Some(canonicalize_range(range))
}

/// Why a string is not a [`NetRule`]. Each variant has the input.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum NetRuleError {
    #[error("{0:?} is a URL: give only its host, as NAME or NAME:PORT")]
    Url(String),
    #[error("{0:?} is not ASCII: give an international name in its xn-- form")]
    NotAscii(String),
    #[error("{0:?} is not NAME[:PORT], *.NAME, ADDRESS[/BITS][:PORT], any or host")]
    Malformed(String),
}

impl FromStr for NetRule {
    type Err = NetRuleError;

    fn from_str(input: &str) -> Result<Self, NetRuleError> {
        let build_error = || {
            if input.contains("://") {
                NetRuleError::Url(input.into())
            } else if !input.is_ascii() {
                NetRuleError::NotAscii(input.into())
            } else {
                NetRuleError::Malformed(input.into())
            }
        };
        let lowercase = input.trim().to_ascii_lowercase();
        let lowercase =
            lowercase.strip_suffix('/').filter(|rest| !rest.contains('/')).unwrap_or(&lowercase);
        let (host, port) = match lowercase.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                (host, Some(parse_digits(port).filter(|port| *port > 0).ok_or_else(build_error)?))
            }
            _ => (lowercase, None),
        };
        let target = if host == "host" && port.is_none() {
            Target::Host
        } else if host == "any" {
            Target::Any
        } else if let Some(range) = parse_range(host) {
            Target::Range(range)
        } else if let Some(zone) = host.strip_prefix("*.") {
            Target::Under(normalize_hostname(zone).ok_or_else(build_error)?)
        } else {
            let name = normalize_hostname(host).filter(|name| name != "host" && name != "any");
            Target::Name(name.ok_or_else(build_error)?)
        };
        Ok(Self { target, port })
    }
}

impl fmt::Display for NetRule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.target {
            Target::Host => formatter.write_str("host")?,
            Target::Any => formatter.write_str("any")?,
            Target::Name(name) => formatter.write_str(name)?,
            Target::Under(zone) => write!(formatter, "*.{zone}")?,
            Target::Range(range) => {
                let is_single_address = range.prefix_len() == range.max_prefix_len();
                let address =
                    if is_single_address { range.addr().to_string() } else { range.to_string() };
                let needs_brackets = self.port.is_some() && range.addr().is_ipv6();
                if needs_brackets {
                    write!(formatter, "[{address}]")?
                } else {
                    formatter.write_str(&address)?
                }
            }
        }
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

impl From<NetRule> for String {
    fn from(rule: NetRule) -> Self {
        rule.to_string()
    }
}

impl TryFrom<String> for NetRule {
    type Error = NetRuleError;

    fn try_from(input: String) -> Result<Self, NetRuleError> {
        input.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_rule(input: &str) -> NetRule {
        input.parse().unwrap()
    }

    #[test]
    fn rule_is_canonicalized_and_round_trips() {
        for (input, canonical) in [
            (" Example.COM. ", "example.com"),
            ("example.com/", "example.com"),
            ("*.Example.com:443", "*.example.com:443"),
            ("ANY:443", "any:443"),
            ("Host", "host"),
            ("10.1.2.3/8:80", "10.0.0.0/8:80"),
            ("10.1.2.3/32", "10.1.2.3"),
            ("[::1]", "::1"),
            ("[FD00::1/8]:22", "[fd00::/8]:22"),
            ("::ffff:10.0.0.1", "10.0.0.1"),
            ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ] {
            assert_eq!(parse_rule(input).to_string(), canonical);
            assert_eq!(parse_rule(canonical), parse_rule(input));
        }
    }

    #[test]
    fn ambiguous_or_malformed_rule_is_rejected() {
        let invalid = "* *. a.*.b *a.b a..b a.b:0 a.b:+1 a.b:65536 a.b: host:80 any. 2130706433 \
            0x7f.1 127.1 010.0.0.1 010.0.0.0/8 1.2.3.4/33 [[::1] [a.b] a.b\0.c a@b a.b/c fe80::1%lo";
        for input in invalid.split(' ').chain(["", &"a".repeat(64)]) {
            assert!(input.parse::<NetRule>().is_err(), "{input:?}");
        }
        assert!(matches!("https://a.b/".parse::<NetRule>(), Err(NetRuleError::Url(_))));
        assert!(matches!("bücher.example".parse::<NetRule>(), Err(NetRuleError::NotAscii(_))));
    }

    #[test]
    fn any_covers_only_public_addresses() {
        let public = "1.1.1.1 9.255.255.255 11.0.0.0/8 100.128.0.0 172.32.0.1 168.63.129.17 \
            223.255.255.255 2606:4700::1 2600::/12 ::ffff:8.8.8.8 64:ff9b::8.8.8.8";
        let non_public = "0.0.0.0 10.0.0.1 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 \
            169.254.169.254 169.254.170.2 172.31.255.255 192.0.0.192 192.168.0.1 198.19.0.1 \
            224.0.0.1 255.255.255.255 0.0.0.0/0 8.0.0.0/6 168.0.0.0/8 :: ::1 ::/0 2000::/3 \
            fe80::1 fd00:ec2::254 fd20:ce::254 fec0::1 ff02::1 ::ffff:169.254.169.254 ::10.0.0.1 \
            64:ff9b::169.254.169.254 64:ff9b::/96 64:ff9b:1::1 2002:a9fe:a9fe:: 2001::1";
        for input in public.split(' ') {
            assert!(parse_rule("any").covers(&parse_rule(input)), "{input}");
        }
        for input in non_public.split(' ') {
            assert!(!parse_rule("any").covers(&parse_rule(input)), "{input}");
        }
        assert!(!is_public("::ffff:127.0.0.1/128".parse().unwrap()));
    }

    #[test]
    fn rule_covers_only_its_subsets() {
        for (outer, inner, is_covered) in [
            ("a.b", "a.b:1", true),
            ("a.b:1", "a.b", false),
            ("a.b:1", "a.b:2", false),
            ("a.b", "x.a.b", false),
            ("a.b", "*.a.b", false),
            ("*.a.b", "y.x.a.b", true),
            ("*.a.b", "*.a.b", true),
            ("*.a.b", "*.x.a.b", true),
            ("*.a.b", "a.b", false),
            ("*.a.b", "xa.b", false),
            ("any", "*.a.b", true),
            ("any", "any:1", true),
            ("any", "localhost", false),
            ("any", "host", false),
            ("host", "localhost:1", true),
            ("localhost:1", "[::1]:1", true),
            ("localhost", "127.0.0.2", false),
            ("10.0.0.0/8", "10.1.0.0/16", true),
            ("10.1.0.0/16", "10.0.0.0/8", false),
            ("::/0", "10.0.0.1", false),
            ("0.0.0.0/0", "a.b", false),
        ] {
            assert_eq!(
                parse_rule(outer).covers(&parse_rule(inner)),
                is_covered,
                "{outer} over {inner}"
            );
        }
    }
}
