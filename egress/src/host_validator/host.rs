//! Compares the host that a client requests with the host that it connected to.

use ravelin_proto::egress::{MalformedMessage, MissingHostname};
use ravelin_proto::net::normalize_hostname;

#[derive(Debug, PartialEq)]
pub enum ValidationError {
    /// The client requested this other host, which is escaped.
    OtherHost(String),
    /// The message cannot be parsed unambiguously.
    Malformed(MalformedMessage),
    /// The message names no host, so a web server could route it to any of its hosts.
    MissingHostname(MissingHostname),
}

pub const NO_HOST_HEADER: ValidationError =
    ValidationError::MissingHostname(MissingHostname::HostHeader);

/// Checks that `authority`, a host with or without a port, is `host`.
pub fn check_host(host: &str, authority: &[u8]) -> Result<(), ValidationError> {
    let escaped = authority.escape_ascii().to_string();
    let requested = match escaped.rsplit_once(':') {
        Some((requested, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => requested,
        _ => &escaped,
    };
    let address = requested.strip_prefix('[').and_then(|requested| requested.strip_suffix(']'));
    if normalize_hostname(requested).as_deref().or(address).unwrap_or(requested) == host {
        Ok(())
    } else {
        Err(ValidationError::OtherHost(requested.into()))
    }
}
