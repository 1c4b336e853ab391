//! The sockets and addresses that the client creates in the sandbox's network namespace.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result, read, write};
use rustix::net::sockopt::{
    set_ipv6_v6only, set_socket_reuseaddr, set_socket_send_buffer_size, set_tcp_nodelay,
};
use rustix::net::{
    AddressFamily, Shutdown, SocketFlags, SocketType, bind, connect, connect_unspec, listen,
    shutdown, socket_with, socketpair,
};

/// Assigned to no service, and below every port that a command can bind.
pub const PROXY_PORT: u16 = 4;
pub const DNS_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 53);
const BACKLOG: i32 = 4096;

pub fn create_socket(family: AddressFamily, socket_type: SocketType) -> Result<OwnedFd> {
    socket_with(family, socket_type, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

/// Binds the listener for all proxied connections, on both families if the kernel has IPv6.
pub fn bind_proxy_listener() -> Result<OwnedFd> {
    let (listener, address) = match create_socket(AddressFamily::INET6, SocketType::STREAM) {
        Ok(listener) => {
            set_ipv6_v6only(&listener, false)?;
            (listener, Ipv6Addr::UNSPECIFIED.into())
        }
        Err(_) => {
            (create_socket(AddressFamily::INET, SocketType::STREAM)?, Ipv4Addr::UNSPECIFIED.into())
        }
    };
    set_tcp_nodelay(&listener, true)?;
    // `resume` listens again while earlier connections are still in TIME_WAIT.
    set_socket_reuseaddr(&listener, true)?;
    bind(&listener, &SocketAddr::new(address, PROXY_PORT))?;
    listen(&listener, BACKLOG)?;
    Ok(listener)
}

/// Binds the name server's socket, at the address that resolvers use without a `resolv.conf`.
pub fn bind_dns_socket() -> Result<OwnedFd> {
    let dns = create_socket(AddressFamily::INET, SocketType::DGRAM)?;
    bind(&dns, &DNS_ADDRESS)?;
    Ok(dns)
}

/// Makes connections and DNS queries fail at once instead of timing out. Both ports stay bound.
pub fn suspend(listener: &OwnedFd, dns: &OwnedFd) {
    // A connected UDP socket matches no datagram from another source.
    let _ = connect(dns, &DNS_ADDRESS);
    let _ = shutdown(listener, Shutdown::Read);
}

/// Undoes [`suspend`].
pub fn resume(listener: &OwnedFd, dns: &OwnedFd) -> Result<()> {
    connect_unspec(dns)?;
    listen(listener, BACKLOG)
}

/// Returns the sending and the receiving end of a new denial queue.
pub fn create_denial_queue() -> Result<(OwnedFd, OwnedFd)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let ends = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    set_socket_send_buffer_size(&ends.0, 256 << 10)?;
    Ok(ends)
}

/// Gives loopback a second address in each family. Under `AI_ADDRCONFIG`, glibc finds no name in
/// a family whose only address is 127.0.0.1 or ::1.
pub fn add_loopback_addresses() -> Result<()> {
    const HOST_SCOPE: u8 = 254;
    let netlink = create_socket(AddressFamily::NETLINK, SocketType::RAW)?;
    add_address(&netlink, AddressFamily::INET, HOST_SCOPE, &[127, 0, 0, 2])?;
    // The kernel may have no IPv6.
    let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
    let _ = add_address(&netlink, AddressFamily::INET6, 0, &link_local.octets());
    Ok(())
}

/// Sends one `RTM_NEWADDR` for the loopback interface, as described in rtnetlink(7).
fn add_address(netlink: &OwnedFd, family: AddressFamily, scope: u8, address: &[u8]) -> Result<()> {
    const RTM_NEWADDR: u16 = 20;
    const REQUEST_ACK_REPLACE_CREATE: u16 = 0x505;
    const IFA_F_NODAD: u8 = 2;
    const IFA_LOCAL: u16 = 2;
    const LOOPBACK_INDEX: u32 = 1;
    const ERRNO_OFFSET: usize = 16;
    let length = address.len() as u8;
    let message = [
        &(28 + u32::from(length)).to_ne_bytes()[..],
        &RTM_NEWADDR.to_ne_bytes(),
        &REQUEST_ACK_REPLACE_CREATE.to_ne_bytes(),
        &[0; 8],
        &[family.as_raw() as u8, length * 8, IFA_F_NODAD, scope],
        &LOOPBACK_INDEX.to_ne_bytes(),
        &(4 + u16::from(length)).to_ne_bytes(),
        &IFA_LOCAL.to_ne_bytes(),
        address,
    ];
    write(netlink, &message.concat())?;
    let mut response = [0; 20];
    read(netlink, &mut response)?;
    match i32::from_ne_bytes(std::array::from_fn(|index| response[ERRNO_OFFSET + index])) {
        0 => Ok(()),
        error => Err(Errno::from_raw_os_error(-error)),
    }
}
