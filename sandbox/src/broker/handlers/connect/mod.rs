//! Connects sockets for a command.

mod nscd;

use std::os::fd::{AsFd, BorrowedFd};

use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::get_fd_path;
use ravelin_sys::socket;
use rustix::io::{Errno, Result};

use crate::broker::checker::AccessChecker;
use crate::broker::notification::Notification;
use crate::broker::response::{SUCCESS, SyscallResponse};
use crate::broker::socket_address::{
    CheckedPeer, SocketAddress, check_peer, is_blocking, read_socket_address,
};

/// Handles `socket` for an IP family, which is brokered only to record its denial.
pub fn deny_network_socket(notification: &Notification) -> Result<SyscallResponse> {
    notification.checker.record_network_denial("any host".into());
    Err(Errno::ACCESS)
}

pub fn connect_socket(notification: &Notification) -> Result<SyscallResponse> {
    let checker = notification.checker;
    let [_, address, length, ..] = notification.arguments;
    let address = read_socket_address(notification, address, length)?;
    if let SocketAddress::Path(nscd::SOCKET_PATH) = SocketAddress::parse(&address)
        && let Some(account) = checker.plan.get_brokered_account()
    {
        let socket = notification.copy_fd(notification.get_int(0))?;
        let connect = move || nscd::connect_client(&checker.plan, account, socket.as_fd());
        return Ok(SyscallResponse::Blocking(Box::new(move || connect().map(|()| SUCCESS))));
    }
    let proxied = match (SocketAddress::parse(&address), &checker.egress) {
        (SocketAddress::Inet(destination), Some(egress)) => Some((egress, destination)),
        _ if notification.rules.brokered.sockets => None,
        // The network namespace and Landlock check whichever address the kernel reads.
        _ => return Ok(SyscallResponse::Continue),
    };
    let socket = notification.copy_fd(notification.get_int(0))?;
    let may_block = proxied.is_some() || is_blocking(socket.as_fd())?;
    let peer = check_peer(notification, socket.as_fd(), address)?;
    let connect = move || match proxied
        .and_then(|(egress, destination)| egress.connect(socket.as_fd(), destination))
    {
        Some(result) => result.map(|()| SUCCESS),
        None => connect_directly(checker, socket.as_fd(), &peer),
    };
    if may_block { Ok(SyscallResponse::Blocking(Box::new(connect))) } else { connect() }
}

/// Connects `socket` to `peer`, and records a denial if a missing rule caused the failure.
fn connect_directly(
    checker: &AccessChecker,
    socket: BorrowedFd,
    peer: &CheckedPeer,
) -> Result<SyscallResponse> {
    let result = socket::connect(socket, &peer.address).map(SyscallResponse::Value);
    match (&result, &peer.file, SocketAddress::parse(&peer.address)) {
        (Err(Errno::ACCESS), Some(file), _) => {
            let path = get_fd_path(file.as_fd())?;
            checker.record_if_ungranted(Operation::Connect, &path, Access::Socket, result)
        }
        (Err(Errno::NETUNREACH), _, SocketAddress::Inet(destination)) if checker.is_offline() => {
            checker.record_network_denial(destination.to_string());
            result
        }
        _ => result,
    }
}
