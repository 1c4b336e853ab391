//! Socket calls that take raw addresses and control data, and peer credentials.

use std::ffi::c_char;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

pub use nix::sys::socket::UnixCredentials;
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use nix::{getsockopt_impl, setsockopt_impl, sockopt_impl};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, socketpair};

use super::{check_return, convert_errno};

sockopt_impl!(ReceiveLowWaterMark, Both, libc::SOL_SOCKET, libc::SO_RCVLOWAT, usize);

pub fn create_stream_pair() -> Result<(OwnedFd, OwnedFd)> {
    socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

/// Calls `connect` with the bytes of a `sockaddr`.
pub fn connect(socket: BorrowedFd, address: &[u8]) -> Result<i64> {
    // SAFETY: the kernel reads at most the length of `address`.
    check_return(unsafe {
        libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32)
    })
}

/// Calls `bind` with the bytes of a `sockaddr`.
pub fn bind(socket: BorrowedFd, address: &[u8]) -> Result<i64> {
    // SAFETY: the kernel reads at most the length of `address`.
    check_return(unsafe {
        libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32)
    })
}

/// Calls `sendmsg` with the bytes of a `sockaddr` and of control messages. Either may be empty.
pub fn send_message(
    socket: BorrowedFd,
    address: &[u8],
    data: &[u8],
    control: &[u8],
    flags: i32,
) -> Result<usize> {
    let to_pointer_and_length =
        |bytes: &[u8]| [if bytes.is_empty() { 0 } else { bytes.as_ptr() as usize }, bytes.len()];
    let [name, name_length] = to_pointer_and_length(address);
    let [control, control_length] = to_pointer_and_length(control);
    let iovec = to_pointer_and_length(data);
    let header = [name, name_length, &raw const iovec as usize, 1, control, control_length, 0];
    // SAFETY: `header` is a little-endian 64-bit `msghdr`, and each buffer in it is a live slice.
    let result = unsafe { libc::syscall(libc::SYS_sendmsg, socket.as_raw_fd(), &header, flags) };
    check_return(result).map(|byte_count| byte_count as usize)
}

/// Brings up the loopback interface of this thread's network namespace.
pub fn enable_loopback() -> Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&[b'l' as c_char, b'o' as c_char]);
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as i16 };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: this request reads an `ifreq`.
    check_return(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })
        .map(drop)
}

/// Returns `SO_RCVLOWAT`, the number of queued bytes at which `socket` becomes readable.
pub fn get_receive_low_water_mark(socket: BorrowedFd) -> Result<usize> {
    getsockopt(&socket, ReceiveLowWaterMark).map_err(convert_errno)
}

/// Sets `SO_RCVLOWAT` to `byte_count`.
pub fn set_receive_low_water_mark(socket: BorrowedFd, byte_count: usize) -> Result<()> {
    setsockopt(&socket, ReceiveLowWaterMark, &byte_count).map_err(convert_errno)
}

/// Returns the credentials that the peer had when it connected. Its process id is 0 if it is in no
/// pid namespace that this process can see.
pub fn get_peer_credentials(socket: BorrowedFd) -> Result<UnixCredentials> {
    getsockopt(&socket, sockopt::PeerCredentials).map_err(convert_errno)
}

/// Returns a pidfd of the process that connected or listened. Fails with `ENOPROTOOPT` before Linux 6.5.
pub fn get_peer_pidfd(socket: BorrowedFd) -> Result<OwnedFd> {
    getsockopt(&socket, sockopt::PeerPidfd).map_err(convert_errno)
}

/// Returns the supplementary groups that the peer had when it connected.
pub fn get_peer_groups(socket: BorrowedFd) -> Result<Vec<u32>> {
    let mut length = 256;
    loop {
        let mut groups = vec![0_u32; length as usize / size_of::<u32>()];
        let buffer = groups.as_mut_ptr().cast();
        // SAFETY: the kernel writes at most `length` bytes, and then stores the length it needs.
        let result = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                buffer,
                &mut length,
            )
        };
        if check_return(result) != Err(Errno::RANGE) {
            groups.truncate(length as usize / size_of::<u32>());
            return check_return(result).map(|_| groups);
        }
    }
}
