//! Finds the owner of the other end of a loopback TCP connection, with sock_diag(7).

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::io::{Errno, read, write};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket_with};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;
/// `struct nlmsghdr` and `struct inet_diag_req_v2`.
const MAX_REQUEST_BYTES: u32 = 72;
/// Offsets in a response: a `struct nlmsghdr`, then a `struct inet_diag_msg` or a negative errno.
const TYPE_OFFSET: usize = 4;
const ERRNO_OFFSET: usize = 16;
const STATE_OFFSET: usize = 17;
const UID_OFFSET: usize = 80;
const INODE_OFFSET: usize = 84;

/// Returns the uid that created the socket that is bound to `peer` and connected to `local`, or
/// `None` if that socket has been closed and the kernel no longer records its owner.
pub fn get_peer_uid(local: SocketAddr, peer: SocketAddr) -> io::Result<Option<u32>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG))?;
    write(&socket, &encode_request(peer, local))?;
    // The kernel queues the response before `write` returns.
    let mut response = [0; INODE_OFFSET + 4];
    read(&socket, &mut response)?;
    let read_u32 =
        |offset| u32::from_ne_bytes(std::array::from_fn(|index| response[offset + index]));
    if response[TYPE_OFFSET..][..2] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        let errno = (read_u32(ERRNO_OFFSET) as i32).wrapping_neg();
        let is_closed = errno == Errno::NOENT.raw_os_error();
        return if is_closed { Ok(None) } else { Err(io::Error::from_raw_os_error(errno)) };
    }
    // With no connected socket, the lookup falls back to a listener on the same port.
    let is_listener = response[STATE_OFFSET] == TCP_LISTEN;
    // A closed socket has no inode, and may report uid 0 whoever owned it.
    let uid = read_u32(UID_OFFSET);
    let is_owner_lost = uid == 0 && read_u32(INODE_OFFSET) == 0;
    Ok((!is_listener && !is_owner_lost).then_some(uid))
}

fn encode_request(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    const ALL_STATES: [u8; 4] = [0xff; 4];
    const ANY_INTERFACE: [u8; 4] = [0; 4];
    const NO_COOKIE: [u8; 8] = [0xff; 8];
    let encode_address = |address: SocketAddr| match address.ip() {
        IpAddr::V4(address) => [&address.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let family = if source.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    [
        &MAX_REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        &[family.as_raw() as u8, IPPROTO_TCP, 0, 0],
        &ALL_STATES,
        &source.port().to_be_bytes(),
        &destination.port().to_be_bytes(),
        &encode_address(source),
        &encode_address(destination),
        &ANY_INTERFACE,
        &NO_COOKIE,
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn closed_socket_and_listener_are_not_taken_for_the_peer() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let client = TcpStream::connect(local).unwrap();
        let (server, peer) = listener.accept().unwrap();
        let uid = rustix::process::geteuid().as_raw();
        assert_eq!(get_peer_uid(local, peer).unwrap(), Some(uid));
        drop(client);
        drop(server);
        assert_eq!(get_peer_uid(local, peer).unwrap(), None);
        assert_eq!(get_peer_uid("127.0.0.1:1".parse().unwrap(), local).unwrap(), None);
    }
}
