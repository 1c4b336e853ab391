//! Limits on each sandbox and each caller, so that none can starve the others, and timeouts.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// Returns a sandbox's limit on outbound and inbound connections together.
pub fn get_max_connections() -> usize {
    (get_max_caller_connections() / 2).min(2048)
}

/// Returns the limit for all of a caller's sandboxes. Each connection has two descriptors.
pub fn get_max_caller_connections() -> usize {
    let max_fds = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (max_fds / 4).min(16384) as usize
}

/// How many connections an intercepted one counts as, because of its buffers.
pub const SECRET_CONNECTION_WEIGHT: u32 = 8;
/// HTTP/2 connections with larger flow-control windows than that weight accounts for.
pub const MAX_WIDE_WINDOWS: usize = 8;
pub const MAX_CALLER_WIDE_WINDOWS: usize = 32;
/// Concurrent requests on one intercepted HTTP/2 connection.
pub const MAX_STREAMS: u32 = 100;
/// Removed or replaced values that stay masked in one sandbox. Past this, the oldest is dropped.
pub const MAX_RETIRED_VALUES: usize = 64;
/// Bytes in `Basic` credentials that take a value. The masker keeps a copy for each value.
pub const MAX_BASIC_CREDENTIAL_BYTES: usize = 16 << 10;
/// Hostnames with a synthetic address. Past this, the oldest is evicted.
pub const MAX_HOSTNAMES: usize = 16384;
/// Addresses kept for one name.
pub const MAX_ADDRESSES: usize = 16;
/// Concurrent lookups in the host's resolver.
pub const MAX_LOOKUPS: usize = 16;
pub const MAX_CALLER_LOOKUPS: usize = 256;
/// DNS queries that wait for a lookup. More are dropped, and their clients retry.
pub const MAX_PENDING_QUERIES: usize = 512;
/// Bytes in a ClientHello, or in the head of a plain HTTP request.
pub const MAX_PREAMBLE_BYTES: usize = 128 << 10;

/// How long a lookup's result is used.
pub const LOOKUP_TTL: Duration = Duration::from_secs(30);
/// For a TCP connection, and separately for the TLS handshake with a secret's host.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// For delivering a sandbox's last bytes after it has exited.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// For the egress client to send its rules, a header or sockets.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// For the TPM to unseal a sandbox's secrets.
pub const UNSEAL_TIMEOUT: Duration = Duration::from_secs(60);
/// The pause after a failure to accept, which is likely to be a lack of descriptors.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
