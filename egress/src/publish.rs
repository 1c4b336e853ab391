//! Publishes a sandbox's ports on the host's loopback.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ravelin_proto::denial::Operation;
use ravelin_proto::egress::{ClientError, EgressMessage, NetworkCause, OpenRequest};
use ravelin_proto::error::OpenError;
use ravelin_proto::limits::MAX_PUBLISHED_PORTS;
use ravelin_proto::net::LOCALHOST;
use ravelin_proto::publish::PublishRule;
use ravelin_proto::session::Addition;
use rustix::net::{Shutdown, shutdown};
use rustix::process::geteuid;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};

use crate::channel::Channel;
use crate::context::{SandboxContext, accept_connection};
use crate::limits;
use crate::peer_uid::get_peer_uid;
use crate::relay::{relay_connection, set_reset_on_close};

/// How often a running sandbox retries a port that was taken while egress was down.
const REBIND_INTERVAL: Duration = Duration::from_secs(1);

/// A port that is free on IPv4 may be in use on IPv6.
const MAX_FREE_PORT_ATTEMPTS: usize = 16;

/// The caller's uid for each address on which this process listens for that caller only.
static PRIVATE_LISTENERS: std::sync::Mutex<BTreeMap<SocketAddr, u32>> =
    std::sync::Mutex::new(BTreeMap::new());

/// One port on one of the host's loopback addresses.
pub struct PublishedPort {
    address: SocketAddr,
    /// The port inside the sandbox.
    inner_port: u16,
    /// The one uid other than root that may connect. `None` allows every uid.
    owner: Option<u32>,
    listener: Option<TcpListener>,
}

impl PublishedPort {
    fn bind_listener(&mut self) -> io::Result<()> {
        // Under the lock, so that no connection is checked before the entry is visible.
        let mut private_listeners = PRIVATE_LISTENERS.lock().expect("the lock is not poisoned");
        let socket =
            if self.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(self.address)?;
        self.address = socket.local_addr()?;
        self.listener = Some(socket.listen(1024)?);
        private_listeners.extend(self.owner.map(|owner| (self.address, owner)));
        Ok(())
    }

    /// Checks that the socket at the other end of `client` belongs to a uid that may connect.
    fn authorize_client(&self, client: &TcpStream) -> Result<(), ClientError> {
        let Some(owner) = self.owner else { return Ok(()) };
        let peer = client.peer_addr().or(Err(ClientError::Closed))?;
        let peer_uid =
            get_peer_uid(self.address, peer).map_err(|error| ClientError::Lookup(error.into()))?;
        match peer_uid.ok_or(ClientError::Closed)? {
            // This process's own connections are checked by `is_private_to_another_user`.
            uid if [0, owner, geteuid().as_raw()].contains(&uid) => Ok(()),
            uid => Err(ClientError::OtherUser(uid)),
        }
    }
}

impl Drop for PublishedPort {
    fn drop(&mut self) {
        let mut private_listeners = PRIVATE_LISTENERS.lock().expect("the lock is not poisoned");
        if self.listener.take().is_some() {
            private_listeners.remove(&self.address);
        }
    }
}

/// Whether a sandbox of `uid`, which has just connected to `server`, must be disconnected. Every
/// sandbox's outbound sockets have egress's uid, so the listener cannot distinguish them.
pub fn is_private_to_another_user(server: SocketAddr, uid: u32) -> bool {
    let server = SocketAddr::new(server.ip().to_canonical(), server.port());
    let private_listeners = PRIVATE_LISTENERS.lock().expect("the lock is not poisoned");
    uid != 0 && private_listeners.get(&server).is_some_and(|owner| *owner != uid)
}

/// Connects to ports inside the sandbox, with sockets that the egress client creates there.
pub struct SandboxConnector {
    channel: Channel,
    socket_sender: mpsc::Sender<Vec<OwnedFd>>,
    socket_receiver: Mutex<mpsc::Receiver<Vec<OwnedFd>>>,
}

impl SandboxConnector {
    pub fn new(channel: Channel) -> Self {
        let (socket_sender, socket_receiver) = mpsc::channel(16);
        Self { channel, socket_sender, socket_receiver: Mutex::new(socket_receiver) }
    }

    /// Receives sockets until the channel has an addition, and returns that with its free ports and
    /// the stream for its response. Returns `None` when the channel closes or has any other message.
    pub async fn receive_addition(&self) -> Option<(Addition, Option<Vec<u16>>, OwnedFd)> {
        loop {
            match self.channel.receive().await.ok()? {
                (EgressMessage::Sockets, sockets) => drop(self.socket_sender.try_send(sockets)),
                (EgressMessage::Add { addition, free_ports }, mut fds) => {
                    return Some((addition, free_ports, fds.pop()?));
                }
            }
        }
    }

    /// Shuts the channel down, although other handles to it remain.
    pub fn close(&self) {
        let _ = shutdown(&self.channel, Shutdown::Both);
    }

    async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let sockets = {
            let mut socket_receiver = self.socket_receiver.lock().await;
            self.channel.send(&[0]).await?;
            socket_receiver.recv().await.unwrap_or_default()
        };
        for (socket, address) in sockets.into_iter().zip(LOCALHOST) {
            rustix::io::ioctl_fionbio(&socket, true)?;
            let socket = TcpSocket::from_std_stream(socket.into());
            if let Ok(stream) = socket.connect((address, port).into()).await {
                return Ok(stream);
            }
        }
        Err(ErrorKind::ConnectionRefused.into())
    }
}

/// Listens on each port of `request`. Also returns their rules, with the host's ports as bound.
pub async fn bind_ports(
    request: &OpenRequest,
) -> Result<(Vec<PublishRule>, Vec<PublishedPort>), OpenError> {
    let mut rules = request.publish.clone();
    // Free ports are chosen last. Of two rules for the same ports, the wider one applies.
    rules.sort_by_key(|rule| {
        (rule.host_port == 0, rule.port, rule.host_port, !rule.allows_all_users)
    });
    rules.dedup_by_key(|rule| (rule.port, rule.host_port));
    if rules.len() > MAX_PUBLISHED_PORTS {
        return Err(OpenError::InvalidPorts);
    }
    let mut listeners = Vec::new();
    for rule in &mut rules {
        let free_ports = request.free_ports.as_deref();
        listeners.extend(bind_rule(rule, request.uid, free_ports, request.is_reconnect).await?);
    }
    Ok((rules, listeners))
}

/// Listens on the host's port of `rule`. If that is 0, replaces it with a free one, from
/// `free_ports` if they are given.
pub async fn bind_rule(
    rule: &mut PublishRule,
    uid: u32,
    free_ports: Option<&[u16]>,
    is_reconnect: bool,
) -> Result<Vec<PublishedPort>, OpenError> {
    if rule.port == 0 {
        return Err(OpenError::InvalidPorts);
    }
    let PublishRule { port: inner_port, host_port, allows_all_users } = *rule;
    let owner = (!allows_all_users).then_some(uid);
    let bind = |port| bind_addresses(port, inner_port, owner, is_reconnect);
    if host_port == 0 {
        let mut candidates = free_ports.unwrap_or(&[0; MAX_FREE_PORT_ATTEMPTS]).iter();
        let listeners =
            candidates.find_map(|port| bind(*port).ok()).ok_or(OpenError::NoFreePort)?;
        rule.host_port = listeners[0].address.port();
        return Ok(listeners);
    }
    let mut bound = bind(host_port);
    // A sandbox that has just exited may not have released the port yet.
    for _ in 0..20 {
        if bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse) {
            sleep(Duration::from_millis(10)).await;
            bound = bind(host_port);
        }
    }
    bound.map_err(|error| OpenError::PortUnavailable { port: host_port, errno: error.into() })
}

/// Listens on `port`, on IPv6 too where the host has it.
fn bind_addresses(
    mut port: u16,
    inner_port: u16,
    owner: Option<u32>,
    is_reconnect: bool,
) -> io::Result<Vec<PublishedPort>> {
    let mut listeners = Vec::new();
    for address in LOCALHOST {
        let mut published =
            PublishedPort { address: (address, port).into(), inner_port, owner, listener: None };
        match published.bind_listener() {
            Ok(()) => port = published.address.port(),
            Err(error) if address.is_ipv6() && error.kind() != ErrorKind::AddrInUse => continue,
            // The sandbox is running, so the rest of its network must work. `serve_port` retries.
            Err(_) if is_reconnect => {}
            Err(error) => return Err(error),
        }
        listeners.push(published);
    }
    Ok(listeners)
}

/// Proxies each authorized client of `port` into the sandbox.
pub async fn serve_port(
    sandbox: Arc<SandboxContext>,
    connector: Arc<SandboxConnector>,
    mut port: PublishedPort,
) {
    let target = format!("localhost:{}", port.address.port());
    loop {
        let Some(listener) = &port.listener else {
            if let Err(error) = port.bind_listener() {
                sandbox.denials.add(
                    Operation::Accept,
                    &target,
                    NetworkCause::PortUnavailable(error.into()),
                );
                sleep(REBIND_INTERVAL).await;
            }
            continue;
        };
        let client = accept_connection(listener).await;
        if let Err(error) = port.authorize_client(&client) {
            let cause = NetworkCause::UnauthorizedClient { port: port.address.port(), error };
            sandbox.denials.add(Operation::Accept, &target, cause);
            let _ = set_reset_on_close(&client);
        } else if let Some(permit) = sandbox.reserve_connections(1) {
            sandbox.spawn_connection(
                permit,
                proxy_client(sandbox.clone(), connector.clone(), client, port.inner_port),
            );
        }
    }
}

async fn proxy_client(
    sandbox: Arc<SandboxContext>,
    connector: Arc<SandboxConnector>,
    client: TcpStream,
    inner_port: u16,
) -> io::Result<()> {
    let Ok(Ok(server)) = timeout(limits::CLIENT_TIMEOUT, connector.connect(inner_port)).await
    else {
        return set_reset_on_close(&client);
    };
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    relay_connection(&sandbox, &server, &client, None).await
}
