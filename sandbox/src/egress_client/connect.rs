//! Redirects a command's TCP connection to the proxy listener.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use ravelin_policy::network::find_granting_rule;
use ravelin_proto::egress::{CommandId, ConnectHeader, ConnectStatus};
use ravelin_proto::net::{LOCALHOST, NetRule};
use ravelin_sys::socket::{get_receive_low_water_mark, set_receive_low_water_mark};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::sockopt::{
    Timeout, set_tcp_cork, socket_domain, socket_error, socket_timeout, socket_type, tcp_cork,
};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketType, bind, connect, connect_unspec, recv, send,
};

use super::EgressClient;
use super::sockets::{DNS_ADDRESS, PROXY_PORT};

/// Egress responds to a non-blocking socket immediately, so this expires only if egress is stalled.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than egress tries to reach a host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(90);
/// For the sandbox's own loopback to accept or refuse.
const LOOPBACK_TIMEOUT: Duration = Duration::from_millis(20);

impl EgressClient {
    /// Connects `socket` to `destination` through egress. Returns `None` if egress does not handle
    /// this type of socket or this destination.
    ///
    /// A blocking socket waits for the destination to respond. A non-blocking one waits only for
    /// egress's authorization, and is then connected. After an error the socket is unconnected.
    pub fn connect(&self, socket: BorrowedFd, destination: SocketAddr) -> Option<Result<()>> {
        let family = if destination.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let command_id = self.reports.get_command_id();
        if destination.port() == DNS_ADDRESS.port()
            && socket_type(socket) == Ok(SocketType::DGRAM)
            && socket_domain(socket) == Ok(family)
        {
            return Some(connect_to_dns(socket, family, command_id));
        }
        let mut address = destination.ip().to_canonical();
        let loopback = LOCALHOST[usize::from(address.is_ipv6())];
        if address.is_unspecified() {
            address = loopback;
        }
        let is_loopback = address.is_loopback();
        let is_granted_by = |rules: &[NetRule]| {
            find_granting_rule(rules, &address.into(), Some(destination.port())).is_some()
        };
        if is_loopback && !is_granted_by(&self.rules) && !is_granted_by(&self.list_added_rules())
            || socket_type(socket) != Ok(SocketType::STREAM)
            || socket_domain(socket) != Ok(family)
        {
            return None;
        }
        if is_loopback {
            // A server inside the sandbox comes before the host's on the same port.
            match connect_with_timeout(socket, destination, LOOPBACK_TIMEOUT) {
                Err(Errno::CONNREFUSED) => {}
                other => return Some(other),
            }
        }
        let proxy_address = match destination.ip() {
            IpAddr::V6(_) if address.is_ipv4() => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
            _ => loopback,
        };
        Some(connect_through_proxy(
            socket,
            (proxy_address, PROXY_PORT).into(),
            (address, destination.port()).into(),
            command_id,
        ))
    }
}

/// Connects a UDP `socket` to the sandbox's name server, whichever one it asked for. When the host
/// replaces `/etc/resolv.conf`, the kernel detaches the sandbox's mount over that file, and
/// resolvers then read the host's name servers.
fn connect_to_dns(socket: BorrowedFd, family: AddressFamily, command_id: CommandId) -> Result<()> {
    let to_socket_address = |address: Ipv4Addr, port: u16| match family {
        AddressFamily::INET => SocketAddr::from((address, port)),
        _ => SocketAddr::from((address.to_ipv6_mapped(), port)),
    };
    if command_id != CommandId::NONE {
        // This fails if the socket is already bound. Its denials are then the session's.
        let _ = bind(socket, &to_socket_address(command_id.to_source_address(), 0));
    }
    connect(socket, &to_socket_address(*DNS_ADDRESS.ip(), DNS_ADDRESS.port()))
}

/// Connects `socket` to the proxy listener, and requests `destination` from egress.
fn connect_through_proxy(
    socket: BorrowedFd,
    proxy_address: SocketAddr,
    destination: SocketAddr,
    command_id: CommandId,
) -> Result<()> {
    let is_blocking = !fcntl_getfl(socket)?.contains(OFlags::NONBLOCK);
    let result = match connect_with_timeout(socket, proxy_address, STATUS_TIMEOUT) {
        Ok(()) => with_minimal_low_water_mark(socket, || {
            exchange_header(socket, ConnectHeader { destination, is_blocking, command_id })
        }),
        Err(Errno::INPROGRESS) => Err(Errno::TIMEDOUT),
        Err(Errno::CONNREFUSED) => Err(Errno::NETDOWN),
        // The socket was in no state to connect, and stays as it was.
        Err(error) => return Err(error),
    };
    if result.is_err() {
        let _ = (connect_unspec(socket), socket_error(socket));
    }
    result
}

/// Runs `operation` with `SO_RCVLOWAT` at 1. With a higher value, `poll` would never report the
/// one-byte status.
fn with_minimal_low_water_mark(
    socket: BorrowedFd,
    operation: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let original = get_receive_low_water_mark(socket)?;
    if original == 1 {
        return operation();
    }
    set_receive_low_water_mark(socket, 1)?;
    operation().and(set_receive_low_water_mark(socket, original))
}

/// Sends `header` to egress, and converts the status that it returns to an errno.
fn exchange_header(socket: BorrowedFd, header: ConnectHeader) -> Result<()> {
    let send_bytes =
        |bytes: &[u8]| send(socket, bytes, SendFlags::NOSIGNAL).map_err(|_| Errno::NETDOWN);
    send_bytes(&header.encode())?;
    // `TCP_CORK` would delay the header by 200 ms. Clearing it flushes the send queue.
    if tcp_cork(socket)? {
        set_tcp_cork(socket, false).and(set_tcp_cork(socket, true))?;
    }
    if header.is_blocking {
        let timeout = socket_timeout(socket, Timeout::Send)?.unwrap_or(CONNECT_TIMEOUT);
        // After a signal the command gets the result for a non-blocking socket, and can run its
        // handler.
        if wait_for_event(socket, PollFlags::IN, timeout) == Ok(false) {
            return Err(Errno::TIMEDOUT);
        }
        // Egress may have denied the connection and closed it.
        let _ = send_bytes(&[0]);
    }
    if !wait_uninterrupted(socket, PollFlags::IN, STATUS_TIMEOUT)? {
        return Err(Errno::TIMEDOUT);
    }
    let mut byte = [u8::MAX];
    recv(socket, &mut byte, RecvFlags::DONTWAIT).map_err(|_| Errno::NETDOWN)?;
    match ConnectStatus::decode(byte[0]).ok_or(Errno::NETDOWN)? {
        ConnectStatus::Connected => Ok(()),
        ConnectStatus::Denied => Err(Errno::ACCESS),
        ConnectStatus::Refused => Err(Errno::CONNREFUSED),
        ConnectStatus::Unreachable => Err(Errno::HOSTUNREACH),
        ConnectStatus::TimedOut => Err(Errno::TIMEDOUT),
        ConnectStatus::LimitReached => Err(Errno::NOBUFS),
    }
}

/// Connects, and waits up to `timeout` for a non-blocking socket to finish.
fn connect_with_timeout(
    socket: BorrowedFd,
    destination: SocketAddr,
    timeout: Duration,
) -> Result<()> {
    match connect(socket, &destination) {
        // The second call collects the first one's result.
        Err(Errno::INPROGRESS) if wait_uninterrupted(socket, PollFlags::OUT, timeout)? => {
            connect(socket, &destination)
        }
        other => other,
    }
}

fn wait_uninterrupted(socket: BorrowedFd, event: PollFlags, timeout: Duration) -> Result<bool> {
    retry_on_intr(|| wait_for_event(socket, event, timeout))
}

fn wait_for_event(socket: BorrowedFd, event: PollFlags, timeout: Duration) -> Result<bool> {
    let timeout = Timespec::try_from(timeout).map_err(|_| Errno::INVAL)?;
    Ok(poll(&mut [PollFd::new(&socket, event)], Some(&timeout))? > 0)
}
