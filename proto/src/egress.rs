//! The protocol between a sandbox's egress client and `ravelin-egress`.
//!
//! The client sends one [`OpenRequest`]. Egress replies with one [`OpenResponse`], if
//! [`OpenRequest::needs_response`]. From then on egress sends a byte whenever it needs sockets in
//! the sandbox's network namespace. The client replies to each with [`EgressMessage::Sockets`].
//!
//! Each connection to the proxy listener sends a [`ConnectHeader`], and receives one
//! [`ConnectStatus`].
//!
//! Two more streams may come with an [`OpenRequest`]:
//!
//! | Stream | Writer | Each frame | Its descriptors |
//! |---|---|---|---|
//! | Command registrations | A session's supervisors | A [`CommandId`] | That command's denial queue and masking counter |
//! | Secret updates | The helper | Empty. It revokes the current values | A stream that will carry one [`SecretRelease`] |

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::denial::Operation;
use crate::error::{OpenError, OsError, SecretError, TrustError};
use crate::net::{NetRule, SecretRule};
use crate::publish::PublishRule;
use crate::session::Addition;

/// The maximum size of a frame between the client and egress.
pub const MAX_FRAME_BYTES: usize = 8 << 20;
/// The maximum size of an encoded [`NetworkDenial`].
pub const MAX_DENIAL_BYTES: usize = 4096;

/// The paths of the distributions' bundles of root certificates.
pub const SYSTEM_BUNDLE_PATHS: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// A sandbox's rules. These descriptors come with it, in order: the proxy listener, the DNS socket,
/// the sending and the receiving end of the denial queue, and the masking counter (an eventfd). The
/// state file, the command registrations and the secret updates follow, each only if it applies.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct OpenRequest {
    /// The caller. All sandboxes of one uid share that uid's quotas.
    pub uid: u32,
    pub rules: Vec<NetRule>,
    pub publish: Vec<PublishRule>,
    /// The ports from which a free one is chosen, if the policy limits them.
    pub free_ports: Option<Vec<u16>>,
    pub secrets: Vec<SecretRule>,
    /// Whether a file is attached in which egress saves state for its own restart.
    pub has_state_file: bool,
    /// Whether a stream of command registrations is attached.
    pub is_session: bool,
    /// Whether the sandbox is already running, and an earlier egress process served it.
    pub is_reconnect: bool,
}

impl OpenRequest {
    /// Whether the sandbox must wait for an [`OpenResponse`] before it starts.
    pub fn needs_response(&self) -> bool {
        !self.is_reconnect && (!self.publish.is_empty() || !self.secrets.is_empty())
    }
}

/// What a client sends after its [`OpenRequest`].
#[derive(Debug, Deserialize, Serialize)]
pub enum EgressMessage {
    /// Comes with an IPv4 socket and, if the kernel supports it, an IPv6 socket.
    Sockets,
    /// Only from a session. Comes with a stream for one [`AdditionResponse`].
    Add { addition: Addition, free_ports: Option<Vec<u16>> },
}

/// The addition, with its host port as bound.
pub type AdditionResponse = Result<Addition, OpenError>;

/// By name, each secret's value or the reason that it has none.
pub type SecretValues = BTreeMap<String, Result<Vec<u8>, SecretError>>;
/// The result of opening the vault.
pub type SecretRelease = Result<SecretValues, TrustError>;

/// The helper's response to each byte that a client writes to request a new connection to egress.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Reconnect {
    /// Egress is not running. The helper retries, and sends `Connected` once it succeeds.
    Unavailable,
    /// Comes with the new stream to egress and, if there are secrets, their stream of updates.
    Connected,
}

/// Identifies one command of a session by its supervisor's process id. It only routes denials and
/// masking counts to the right report: a command can forge one, and gains no access by it.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct CommandId(pub u32);

impl CommandId {
    /// Traffic that is not attributed to one command.
    pub const NONE: Self = Self(0);
    /// 127.64.0.0/10 has one address for each possible process id.
    const FIRST_ADDRESS: u32 = Ipv4Addr::new(127, 64, 0, 0).to_bits();
    const ADDRESS_COUNT: u32 = 1 << 22;

    /// Returns the source address of this command's DNS queries.
    pub fn to_source_address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(Self::FIRST_ADDRESS + self.0 % Self::ADDRESS_COUNT)
    }

    /// The inverse of [`Self::to_source_address`]. Any other `address` gives [`Self::NONE`].
    pub fn from_source_address(address: IpAddr) -> Self {
        let IpAddr::V4(address) = address else { return Self::NONE };
        let offset = address.to_bits().wrapping_sub(Self::FIRST_ADDRESS);
        if offset < Self::ADDRESS_COUNT { Self(offset) } else { Self::NONE }
    }
}

/// What egress has set up, or why the sandbox cannot start.
pub type OpenResponse = Result<OpenedNetwork, OpenError>;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct OpenedNetwork {
    /// The certificates that a sandbox with secrets must trust.
    pub ca_bundle: Option<CaBundle>,
    /// The published ports, as bound.
    pub ports: Vec<PublishRule>,
}

/// Certificates, in PEM.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CaBundle {
    /// The CA that was generated for this sandbox.
    pub sandbox_ca: String,
    /// The index of the host's bundle in [`SYSTEM_BUNDLE_PATHS`], and its contents.
    pub system_roots: Option<(usize, String)>,
}

/// Returns the string that a command gets instead of the value of the secret `name`.
pub fn format_placeholder(name: &str) -> String {
    format!("ravelin-{name}-placeholder")
}

/// The first bytes of a connection to the proxy listener. A command can forge them.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ConnectHeader {
    pub destination: SocketAddr,
    /// Whether egress may delay the status until the destination has responded. If so, one more
    /// byte follows the header: after the status has arrived, or earlier to cancel the wait.
    pub is_blocking: bool,
    pub command_id: CommandId,
}

impl ConnectHeader {
    pub const BYTES: usize = 24;

    pub fn encode(self) -> [u8; Self::BYTES] {
        let address = match self.destination.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let mut bytes = [b'R'; Self::BYTES];
        bytes[1] = self.is_blocking.into();
        bytes[2..4].copy_from_slice(&self.destination.port().to_be_bytes());
        bytes[4..20].copy_from_slice(&address.octets());
        bytes[20..].copy_from_slice(&self.command_id.0.to_be_bytes());
        bytes
    }

    pub fn decode(bytes: [u8; Self::BYTES]) -> Option<Self> {
        let [b'R', is_blocking @ (0 | 1), high, low, rest @ ..] = bytes else { return None };
        let address: [u8; 16] = *rest.first_chunk()?;
        let command_id = CommandId(u32::from_be_bytes(*rest.last_chunk()?));
        let port = u16::from_be_bytes([high, low]);
        let destination = SocketAddr::new(Ipv6Addr::from(address).to_canonical(), port);
        Some(Self { destination, is_blocking: is_blocking == 1, command_id })
    }
}

/// Egress's one-byte response to a [`ConnectHeader`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u8)]
pub enum ConnectStatus {
    Connected,
    /// No rule grants it.
    Denied,
    /// Nothing listens there.
    Refused,
    Unreachable,
    TimedOut,
    /// The sandbox or its caller has reached its connection limit.
    LimitReached,
}

impl ConnectStatus {
    pub fn decode(byte: u8) -> Option<Self> {
        [
            Self::Connected,
            Self::Denied,
            Self::Refused,
            Self::Unreachable,
            Self::TimedOut,
            Self::LimitReached,
        ]
        .into_iter()
        .find(|status| *status as u8 == byte)
    }
}

/// An operation that egress denied.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct NetworkDenial {
    pub operation: Operation,
    /// The host, or the secret's name.
    pub target: String,
    pub cause: NetworkCause,
    /// Whether it could have come from any command of the session.
    pub is_session_wide: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum NetworkCause {
    /// No rule covers the target.
    Ungranted,
    /// The target is granted, but resolves to this address, which is neither public nor granted.
    InternalAddress(NetRule),
    InvalidHostname,
    /// `/etc/resolv.conf` now resolves to this path, which egress may not read.
    UnreadableResolverConfig(String),
    /// A connection to the host `destination` requested the target instead.
    OtherHost {
        destination: String,
    },
    /// The client's message names no host.
    MissingHostname(MissingHostname),
    /// The client's message cannot be parsed unambiguously.
    MalformedMessage(MalformedMessage),
    ConnectionLimit {
        per_sandbox: u64,
        per_caller: u64,
    },
    /// The port is published by another user's sandbox, to that user only.
    PortOfAnotherUser,
    /// A client that is neither the caller nor root connected to a published port.
    UnauthorizedClient {
        port: u16,
        error: ClientError,
    },
    /// A published port could not be bound again after egress restarted.
    PortUnavailable(OsError),
    /// A request to `host` was sent without the secret, which has no value.
    SecretUnavailable {
        host: String,
        error: SecretError,
    },
    /// The TLS handshake with a secret's host failed.
    UnverifiedTls {
        /// The diagnostic of the TLS library. Nothing parses it.
        description: String,
    },
    /// A response could contain a secret in a form that cannot be masked.
    UnmaskableResponse(UnmaskableResponse),
}

/// A client message that could be for any of the hosts that share an address.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum MissingHostname {
    #[error("an HTTP request with no Host header")]
    HostHeader,
    #[error("TLS with no server name")]
    TlsServerName,
    #[error("HTTP/2 without TLS")]
    CleartextHttp2,
}

/// The type of a client message that cannot be parsed unambiguously.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum MalformedMessage {
    #[error("HTTP request")]
    HttpRequest,
    #[error("TLS ClientHello")]
    ClientHello,
}

/// Why a client of a published port was disconnected.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum ClientError {
    #[error("uid {0} connected, and only the caller and root may")]
    OtherUser(u32),
    #[error("the client's uid is unknown: its socket was closed, or the kernel has no tcp_diag")]
    Closed,
    #[error("cannot look up the client's uid with sock_diag: {0}")]
    Lookup(OsError),
}

/// Why a response cannot be searched for secrets.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum UnmaskableResponse {
    #[error("the response is compressed in a way that cannot be searched for secrets")]
    Compressed,
    #[error("the response is a range of bytes that could contain part of a secret")]
    PartialContent,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_round_trips_and_unmaps_ipv4() {
        for (destination, expected) in
            [("[::ffff:1.2.3.4]:5", "1.2.3.4:5"), ("[fd00::1]:443", "[fd00::1]:443")]
        {
            let header = ConnectHeader {
                destination: destination.parse().unwrap(),
                is_blocking: true,
                command_id: CommandId(7),
            };
            assert_eq!(ConnectHeader::decode(header.encode()).unwrap().command_id, CommandId(7));
            assert_eq!(
                ConnectHeader::decode(header.encode()).unwrap().destination.to_string(),
                expected
            );
        }
        assert_eq!(ConnectHeader::decode(*b"GET / HTTP/1.1\r\nHost: a."), None);
    }
}
