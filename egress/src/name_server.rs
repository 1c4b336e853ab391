//! A sandbox's DNS server. It responds with synthetic addresses, so that the destination of a
//! connection identifies the hostname that the client resolved.

use std::net::Ipv4Addr;
use std::sync::Arc;

use ravelin_policy::network::find_granting_rule;
use ravelin_proto::denial::Operation;
use ravelin_proto::egress::{CommandId, NetworkCause};
use ravelin_proto::net::{NetRule, Target, is_public};
use tokio::net::UdpSocket;
use tokio::task::JoinSet;

use crate::confine::find_unreadable_resolver_config;
use crate::connect::filter_addresses;
use crate::context::SandboxContext;
use crate::denials::truncate;
use crate::dns::{self, DnsResponse, Query};
use crate::limits;
use crate::resolver::LookupError;

/// Responds to the queries that arrive on `socket`.
pub async fn serve_queries(sandbox: Arc<SandboxContext>, socket: UdpSocket) {
    let socket = Arc::new(socket);
    let mut pending_queries = JoinSet::new();
    let mut packet = [0; 512];
    while let Ok((length, client)) = socket.recv_from(&mut packet).await {
        while pending_queries.try_join_next().is_some() {}
        let Some(query) = Query::parse(&packet[..length]) else { continue };
        if pending_queries.len() < limits::MAX_PENDING_QUERIES {
            let sandbox = sandbox.for_command(CommandId::from_source_address(client.ip()));
            let socket = socket.clone();
            pending_queries.spawn(async move {
                let response = resolve_query(&sandbox, &query).await;
                let _ = socket.send_to(&query.encode_response(response), client).await;
            });
        }
    }
}

/// Checks `query` against the rules, and resolves its hostname if that is granted.
async fn resolve_query(sandbox: &SandboxContext, query: &Query) -> DnsResponse {
    let hostname = match &query.hostname {
        _ if query.record_type == dns::TYPE_PTR => return DnsResponse::NameError,
        Ok(hostname) => hostname,
        Err(escaped_name) => {
            sandbox.denials.add(Operation::Resolve, escaped_name, NetworkCause::InvalidHostname);
            return DnsResponse::NameError;
        }
    };
    let is_localhost = hostname == "localhost";
    if !is_localhost
        && find_granting_rule(&sandbox.get_rules(), &Target::Name(hostname.clone()), None).is_none()
    {
        sandbox.denials.add(Operation::Resolve, hostname, NetworkCause::Ungranted);
        return DnsResponse::NameError;
    }
    if query.record_type != dns::TYPE_A {
        return DnsResponse::NoData;
    }
    if is_localhost {
        return DnsResponse::Address(Ipv4Addr::LOCALHOST);
    }
    match sandbox.resolver.resolve(hostname, &sandbox.quotas.lookups).await {
        Ok((synthetic_address, addresses)) => {
            let destination = NetRule { target: Target::Name(hostname.clone()), port: None };
            match filter_addresses(sandbox, &destination, addresses).await {
                // A client's SSRF check then decides as it would on the host.
                Ok(allowed) if allowed.iter().all(|address| is_public((*address).into())) => {
                    DnsResponse::Address(sandbox.resolver.to_public_address(synthetic_address))
                }
                Ok(_) => DnsResponse::Address(synthetic_address),
                Err(cause) => {
                    sandbox.denials.add(Operation::Resolve, hostname, cause);
                    DnsResponse::NameError
                }
            }
        }
        Err(error) => {
            if let Some(target) = find_unreadable_resolver_config() {
                let cause = NetworkCause::UnreadableResolverConfig(truncate(target.display()));
                sandbox.denials.add(Operation::Resolve, hostname, cause);
            }
            match error {
                LookupError::Temporary => DnsResponse::ServerFailure,
                LookupError::NotFound => DnsResponse::NameError,
            }
        }
    }
}
