//! Reads and parses socket addresses, and checks the peer that one names.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::format_proc_fd_path;
use ravelin_sys::socket;
use rustix::fs::{self, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::socket_type;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::notification::Notification;
use super::resolve::PathResolver;

pub enum SocketAddress<'a> {
    Path(&'a [u8]),
    /// The name, with its leading NUL.
    Abstract(&'a [u8]),
    Inet(SocketAddr),
    Other,
}

impl<'a> SocketAddress<'a> {
    /// Parses a `sockaddr`.
    pub fn parse(bytes: &'a [u8]) -> Self {
        let Some((family, data)) = bytes.split_first_chunk() else { return Self::Other };
        let add_port = |address: Option<IpAddr>| match address.zip(data.first_chunk()) {
            Some((address, port)) => Self::Inet((address, u16::from_be_bytes(*port)).into()),
            None => Self::Other,
        };
        match (i32::from(u16::from_ne_bytes(*family)), data) {
            (libc::AF_UNIX, [] | [0, ..]) => Self::Abstract(data),
            (libc::AF_UNIX, _) => Self::Path(data.split(|byte| *byte == 0).next().unwrap_or(data)),
            (libc::AF_INET, [_, _, address @ ..]) => {
                add_port(address.first_chunk::<4>().copied().map(IpAddr::from))
            }
            (libc::AF_INET6, [_, _, _, _, _, _, address @ ..]) => {
                add_port(address.first_chunk::<16>().copied().map(IpAddr::from))
            }
            _ => Self::Other,
        }
    }
}

/// Returns the `sockaddr_un` for `path`.
pub fn encode_unix_address(path: &[u8]) -> Vec<u8> {
    [&(libc::AF_UNIX as u16).to_ne_bytes(), path].concat()
}

/// Reads a `sockaddr` of `length` bytes from the target's memory.
pub fn read_socket_address(
    notification: &Notification,
    address: u64,
    length: u64,
) -> Result<Vec<u8>> {
    match length as u32 as usize {
        length if length > size_of::<libc::sockaddr_storage>() => Err(Errno::INVAL),
        length => notification.read_bytes(address, length),
    }
}

pub fn is_blocking(socket: BorrowedFd) -> Result<bool> {
    Ok(!fs::fcntl_getfl(socket)?.contains(OFlags::NONBLOCK))
}

/// Whether no socket is bound to `file`. A server tests this before it removes the file of an
/// earlier run. The probe is a datagram `connect`, which a live peer does not notice.
fn is_stale_socket_file(file: BorrowedFd) -> Result<bool> {
    let probe = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let address = encode_unix_address(format_proc_fd_path(file).as_bytes());
    Ok(socket::connect(probe.as_fd(), &address) == Err(Errno::CONNREFUSED))
}

/// A peer address that has been checked.
pub struct CheckedPeer {
    pub address: Vec<u8>,
    /// The socket file, which `address` names by descriptor.
    pub file: Option<OwnedFd>,
}

/// Checks that the target may reach `address` from `socket`.
pub fn check_peer(
    notification: &Notification,
    socket: BorrowedFd,
    address: Vec<u8>,
) -> Result<CheckedPeer> {
    match (SocketAddress::parse(&address), &notification.checker.socket_registry) {
        (SocketAddress::Path(path), _) => check_socket_file(notification, path),
        (SocketAddress::Abstract(name), Some(registry))
            if registry.tracks_abstract_sockets
                && !registry.contains_abstract(name, socket_type(socket)?.as_raw()) =>
        {
            Err(Errno::PERM)
        }
        _ => Ok(CheckedPeer { address, file: None }),
    }
}

fn check_socket_file(notification: &Notification, path: &[u8]) -> Result<CheckedPeer> {
    const OPERATION: Operation = Operation::Connect;
    let checker = notification.checker;
    let resolved = PathResolver(notification).resolve_from_cwd(OPERATION, path.into())?;
    let opened = resolved.open_path(true);
    let file = checker.record_if_ungranted(OPERATION, &resolved.path, Access::Socket, opened)?;
    checker.check_restrictions(OPERATION, &resolved.path, Access::Socket)?;
    let registry = checker.socket_registry.as_ref();
    let is_internal = registry.map_or(Ok(true), |registry| registry.contains_file(file.as_fd()))?;
    if !is_internal && !checker.is_granted_socket(&fs::fstat(&file)?) {
        if is_stale_socket_file(file.as_fd())? {
            return Err(Errno::CONNREFUSED);
        }
        return Err(checker.deny(OPERATION, &resolved.path, Access::Socket, None));
    }
    let address = encode_unix_address(format_proc_fd_path(file.as_fd()).as_bytes());
    Ok(CheckedPeer { address, file: Some(file) })
}
