//! Authorizes a destination, and connects to exactly the addresses that were authorized.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ravelin_policy::network::find_granting_rule;
use ravelin_proto::denial::Operation;
use ravelin_proto::egress::{ConnectStatus, NetworkCause};
use ravelin_proto::net::{LOCALHOST, NetRule, Target, is_public};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::context::SandboxContext;
use crate::relay::enable_keepalive;
use crate::resolver::{BENCHMARK_RANGE, is_benchmark_address};
use crate::{limits, publish};

/// The delay before the next address is tried in parallel (RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Connects to whichever of the authorized `addresses` accepts first.
pub async fn connect_to_addresses(
    sandbox: &SandboxContext,
    addresses: Vec<SocketAddr>,
) -> Result<TcpStream, ConnectStatus> {
    let stream = timeout(limits::CONNECT_TIMEOUT, race_connections(sandbox, addresses))
        .await
        .or(Err(ConnectStatus::TimedOut))?;
    // A client's keepalive probes reach only the proxy listener.
    let stream = stream.inspect(enable_keepalive).map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => ConnectStatus::Refused,
        ErrorKind::TimedOut => ConnectStatus::TimedOut,
        _ => ConnectStatus::Unreachable,
    })?;
    let server = stream.peer_addr().or(Err(ConnectStatus::Refused))?;
    if publish::is_private_to_another_user(server, sandbox.uid) {
        sandbox.denials.add(
            Operation::Connect,
            &server.to_string(),
            NetworkCause::PortOfAnotherUser,
        );
        return Err(ConnectStatus::Denied);
    }
    Ok(stream)
}

/// Returns the allowed addresses of `destination`, which is a hostname or one address, with a port.
/// `requested_address` is what the command passed to `connect`.
pub async fn authorize_destination(
    sandbox: &SandboxContext,
    destination: &NetRule,
    requested_address: SocketAddr,
) -> Result<Vec<SocketAddr>, ConnectStatus> {
    if find_granting_rule(&sandbox.get_rules(), &destination.target, destination.port).is_none() {
        sandbox.denials.add(Operation::Connect, &destination.to_string(), NetworkCause::Ungranted);
        return Err(ConnectStatus::Denied);
    }
    let addresses = match &destination.target {
        Target::Name(hostname) => {
            let resolved = sandbox.resolver.resolve(hostname, &sandbox.quotas.lookups).await;
            resolved.or(Err(ConnectStatus::Unreachable))?.1
        }
        // After a successful `connect` the client tries no other family, so egress tries both.
        _ if LOCALHOST.contains(&requested_address.ip()) => {
            vec![requested_address.ip(), LOCALHOST[usize::from(requested_address.is_ipv4())]]
        }
        _ => vec![requested_address.ip()],
    };
    match filter_addresses(sandbox, destination, addresses).await {
        Ok(allowed) => Ok(allowed
            .into_iter()
            .map(|address| (address, requested_address.port()).into())
            .collect()),
        Err(cause) => {
            sandbox.denials.add(Operation::Connect, &destination.to_string(), cause);
            Err(ConnectStatus::Denied)
        }
    }
}

/// Returns those of the `addresses` of the granted `destination` that are public or granted
/// themselves. It fails if there are none. `addresses` must not be empty.
pub async fn filter_addresses(
    sandbox: &SandboxContext,
    destination: &NetRule,
    mut addresses: Vec<IpAddr>,
) -> Result<Vec<IpAddr>, NetworkCause> {
    let is_allowed = |address: IpAddr| {
        is_public(address.into())
            || find_granting_rule(&sandbox.get_rules(), &address.into(), destination.port).is_some()
    };
    let has_proxy =
        addresses.iter().any(|address| is_benchmark_address(*address) && !is_allowed(*address))
            && sandbox.resolver.has_fake_ip_proxy(&sandbox.quotas.lookups).await;
    // The proxy hides the real address. Under a wildcard or `any` the command chooses the hostname,
    // and could choose one that the proxy resolves to a private address.
    let is_named_by_rule = |rule: &NetRule| {
        rule.target == destination.target
            && destination.port.is_none_or(|_| rule.covers(destination))
    };
    let trusts_proxy = has_proxy && sandbox.get_rules().iter().any(is_named_by_rule);
    let missing_rule = NetRule {
        target: if has_proxy { Target::Range(BENCHMARK_RANGE.into()) } else { addresses[0].into() },
        port: destination.port.filter(|port| *port > 0),
    };
    addresses
        .retain(|address| is_allowed(*address) || trusts_proxy && is_benchmark_address(*address));
    if addresses.is_empty() {
        Err(NetworkCause::InternalAddress(missing_rule))
    } else {
        Ok(addresses)
    }
}

/// Returns the first connection that succeeds, or the first error. Each parallel attempt counts
/// against the connection quota, and is delayed while that is exhausted.
async fn race_connections(
    sandbox: &SandboxContext,
    addresses: Vec<SocketAddr>,
) -> io::Result<TcpStream> {
    if let [address] = addresses[..] {
        return TcpStream::connect(address).await;
    }
    let mut untried = addresses.into_iter();
    let mut attempts = JoinSet::new();
    let mut first_error = None;
    let mut permits = Vec::new();
    loop {
        if untried.len() > 0 && attempts.len() > permits.len() {
            permits.extend(sandbox.quotas.connections.try_acquire(1));
        }
        if attempts.len() <= permits.len()
            && let Some(address) = untried.next()
        {
            attempts.spawn(TcpStream::connect(address));
        }
        tokio::select! {
            finished = attempts.join_next() => match finished.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => first_error = first_error.or(Some(error)),
                None => return Err(first_error.unwrap_or(ErrorKind::NotFound.into())),
            },
            () = sleep(ATTEMPT_DELAY), if untried.len() > 0 => {}
        }
    }
}
