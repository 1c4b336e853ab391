//! Outbound connections: reads the header, authorizes the destination, connects and relays.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ravelin_policy::network::find_granting_rule;
use ravelin_proto::egress::{ConnectHeader, ConnectStatus};
use ravelin_proto::net::{NetRule, Target, is_public};
use rustix::net::sockopt::set_tcp_quickack;
use rustix::net::{SendFlags, send};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use crate::connect::{authorize_destination, connect_to_addresses};
use crate::context::{SandboxContext, accept_connection};
use crate::host_validator::HostValidator;
use crate::limits;
use crate::relay::{relay_connection, set_reset_on_close};
use crate::resolver::is_benchmark_address;
use crate::secrets::Secrets;

/// Loopback and private networks respond quickly, so even a non-blocking client can learn whether a
/// port is open. The wait is short, because it delays the client's other connections too.
const PRIVATE_CONNECT_WAIT: Duration = Duration::from_millis(50);
const TLS_HANDSHAKE: u8 = 22;

/// Proxies each connection that the sandbox makes to `listener`.
pub async fn serve_connections(
    sandbox: Arc<SandboxContext>,
    secrets: Option<Arc<Secrets>>,
    listener: TcpListener,
) {
    loop {
        let client = accept_connection(&listener).await;
        if let Some(permit) = sandbox.reserve_connections(1) {
            sandbox.spawn_connection(
                permit,
                proxy_connection(sandbox.clone(), secrets.clone(), client),
            );
        } else {
            let _ = send(&client, &[ConnectStatus::LimitReached as u8], SendFlags::NOSIGNAL);
        }
    }
}

/// Handles one connection, from its `ConnectHeader` until both directions have closed.
async fn proxy_connection(
    sandbox: Arc<SandboxContext>,
    secrets: Option<Arc<Secrets>>,
    mut client: TcpStream,
) -> io::Result<()> {
    let mut header = [0; ConnectHeader::BYTES];
    timeout(limits::CLIENT_TIMEOUT, client.read_exact(&mut header)).await??;
    let ConnectHeader { destination: requested_address, is_blocking, command_id } =
        ConnectHeader::decode(header).ok_or(io::ErrorKind::InvalidData)?;
    let sandbox = sandbox.for_command(command_id);
    let target = sandbox
        .resolver
        .get_hostname(requested_address.ip())
        .map_or(requested_address.ip().into(), Target::Name);
    let destination = NetRule { target, port: Some(requested_address.port()) };

    let is_private = AtomicBool::new(false);
    let mut connecting = pin!(async {
        let addresses = authorize_destination(&sandbox, &destination, requested_address).await?;
        is_private.store(!is_public(addresses[0].ip().into()), Ordering::Relaxed);
        connect_to_addresses(&sandbox, addresses).await
    });
    let status_deadline = async {
        if is_blocking {
            let _ = client.peek(&mut [0]).await;
        } else if is_private.load(Ordering::Relaxed) {
            sleep(PRIVATE_CONNECT_WAIT).await;
        }
    };
    let early_result = tokio::select! {
        biased;
        result = &mut connecting => Some(result),
        () = status_deadline => None,
    };
    if let Some(Err(status)) = early_result {
        return client.write_u8(status as u8).await;
    }
    client.write_u8(ConnectStatus::Connected as u8).await?;
    // After a prompt reply the kernel delays ACKs by 40 ms, which a new connection does not, and
    // Nagle's algorithm makes the client's next write wait for one.
    set_tcp_quickack(&client, true)?;
    if is_blocking {
        timeout(limits::CLIENT_TIMEOUT, client.read_u8()).await??;
    }
    let result = match early_result {
        Some(result) => result,
        None => connecting.await,
    };
    let Ok(server) = result else { return set_reset_on_close(&client) };
    server.set_nodelay(true)?;

    if let Some(secrets) = secrets.filter(|secrets| secrets.has_secret_for(&destination))
        && starts_tls(&client, &server).await
    {
        return Box::pin(secrets.intercept(&sandbox, destination.clone(), client, server)).await;
    }
    let validator = create_validator(&sandbox, &destination, server.peer_addr()?);
    relay_connection(&sandbox, &client, &server, validator).await
}

/// Whether the client sends first, and starts a TLS handshake.
async fn starts_tls(client: &TcpStream, server: &TcpStream) -> bool {
    let (mut client_byte, mut server_byte) = ([0], [0]);
    tokio::select! {
        biased;
        _ = client.peek(&mut client_byte) => {}
        _ = server.peek(&mut server_byte) => {}
    }
    client_byte == [TLS_HANDSHAKE]
}

/// Returns a validator if the grant is for one hostname, because other hosts may share its address.
/// A rule for an address grants all of those hosts, and so does `any`.
fn create_validator(
    sandbox: &SandboxContext,
    destination: &NetRule,
    server: SocketAddr,
) -> Option<HostValidator> {
    let Target::Name(hostname) = &destination.target else { return None };
    let grants_any =
        find_granting_rule(&sandbox.get_rules(), &Target::Any, destination.port).is_some();
    let is_public_server = is_public(server.ip().into());
    // A "fake IP" proxy routes such an address to the public web.
    let is_public_web = (is_public_server || is_benchmark_address(server.ip()))
        && [80, 443].contains(&server.port());
    (!grants_any || !is_public_server).then(|| HostValidator::new(hostname, is_public_web))
}
