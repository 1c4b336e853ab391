//! Sends messages for a command. A datagram can name its peer in memory, which seccomp cannot read.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_ZEROCOPY};
use ravelin_sys::notify::{read_memory, write_memory};
use ravelin_sys::{signals, socket};
use rustix::io::{Errno, Result};
use rustix::net::SocketType;
use rustix::net::sockopt::socket_type;

use crate::broker::notification::Notification;
use crate::broker::response::{SUCCESS, SyscallResponse};
use crate::broker::socket_address::{check_peer, is_blocking, read_socket_address};

/// The maximum number of bytes that one call sends on a stream socket.
const MAX_BLOCKING_SEND_SIZE: usize = 64 << 20;
const MAX_NONBLOCKING_SEND_SIZE: usize = 1 << 20;
const MAX_CONTROL_SIZE: u64 = 128 << 10;
const CMSGHDR_SIZE: usize = 16;
/// The number of 64-bit fields in `msghdr`. In `mmsghdr`, `msg_len` follows them.
const MSGHDR_FIELD_COUNT: usize = 7;

#[derive(Default)]
struct Message {
    address: Vec<u8>,
    /// Alternating addresses and lengths in the target's memory.
    iovecs: Vec<u64>,
    control: Vec<u8>,
    /// The broker's copies of the descriptors in `control`.
    passed_fds: Vec<OwnedFd>,
    /// The address of `msg_len`, for `sendmmsg`.
    sent_length_address: Option<u64>,
}

pub fn send_to(notification: &Notification) -> Result<SyscallResponse> {
    let [_, data_address, length, flags, address, address_length] = notification.arguments;
    let address = read_socket_address(notification, address, address_length)?;
    let message = Message { address, iovecs: vec![data_address, length], ..Message::default() };
    check_and_send(notification, message, flags as i32)
}

pub fn send_message(notification: &Notification) -> Result<SyscallResponse> {
    check_and_send(notification, read_message(notification)?, notification.get_int(2))
}

/// Handles `sendmmsg` by sending one message, as the kernel may. The target then retries the rest.
pub fn send_first_message(notification: &Notification) -> Result<SyscallResponse> {
    if notification.get_int(2) == 0 {
        return Ok(SUCCESS);
    }
    let sent_length_address =
        Some(notification.arguments[1].wrapping_add(8 * MSGHDR_FIELD_COUNT as u64));
    let message = Message { sent_length_address, ..read_message(notification)? };
    check_and_send(notification, message, notification.get_int(3))
}

/// Reads the `msghdr` that the second argument points to.
fn read_message(notification: &Notification) -> Result<Message> {
    let header = notification.read_u64_array(notification.arguments[1], MSGHDR_FIELD_COUNT)?;
    let [name, name_length, iovecs, iovec_count, control, control_length, _] = header[..] else {
        return Err(Errno::FAULT);
    };
    if iovec_count > libc::UIO_MAXIOV as u64 {
        return Err(Errno::MSGSIZE);
    }
    if control_length > MAX_CONTROL_SIZE {
        return Err(Errno::NOBUFS);
    }
    let mut message = Message::default();
    if name != 0 {
        message.address = read_socket_address(notification, name, name_length)?;
    }
    message.iovecs = notification.read_u64_array(iovecs, 2 * iovec_count as usize)?;
    let control = notification.read_bytes(control, control_length as usize)?;
    translate_control_data(notification, &control, &mut message)?;
    Ok(message)
}

/// Rebuilds the target's `control` data in `message`, so that no number in it can refer to a
/// descriptor of the broker's.
fn translate_control_data(
    notification: &Notification,
    mut control: &[u8],
    message: &mut Message,
) -> Result<()> {
    while let Some((header, _)) = control.split_first_chunk::<CMSGHDR_SIZE>() {
        let length = usize::from_ne_bytes(header.as_chunks::<8>().0[0]);
        let [level, control_type] =
            [2, 3].map(|index| i32::from_ne_bytes(header.as_chunks::<4>().0[index]));
        let mut data = control.get(CMSGHDR_SIZE..length).ok_or(Errno::INVAL)?.to_vec();
        match (level, control_type, data.as_chunks_mut::<4>().0) {
            (libc::SOL_SOCKET, libc::SCM_RIGHTS, fds) => {
                for fd in fds {
                    let copy = notification.copy_fd(i32::from_ne_bytes(*fd))?;
                    *fd = copy.as_raw_fd().to_ne_bytes();
                    message.passed_fds.push(copy);
                }
            }
            (libc::SOL_SOCKET, libc::SCM_CREDENTIALS, [pid, ..]) => {
                *pid = std::process::id().to_ne_bytes()
            }
            _ => {}
        }
        message.control.extend(header.iter().chain(&data));
        message.control.resize(message.control.len().next_multiple_of(8), 0);
        control = control.get(length.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(())
}

/// Reads at most `max_size` bytes from the `iovecs` of `thread_id`.
fn read_iovecs(thread_id: i32, iovecs: &[u64], max_size: usize) -> Result<Vec<u8>> {
    let mut data = Vec::new();
    for iovec in iovecs.chunks(2) {
        let offset = data.len();
        data.resize(offset + (iovec[1] as usize).min(max_size - offset), 0);
        read_memory(thread_id, iovec[0], &mut data[offset..])?;
    }
    Ok(data)
}

/// Sends `message` if its peer is allowed. What does not fit at once is sent by a dedicated thread.
fn check_and_send(
    notification: &Notification,
    message: Message,
    flags: i32,
) -> Result<SyscallResponse> {
    let thread_id = notification.thread_id;
    let socket = notification.copy_fd(notification.get_int(0))?;
    let Message { address, iovecs, mut control, passed_fds, sent_length_address } = message;
    let may_block = flags & MSG_DONTWAIT == 0 && is_blocking(socket.as_fd())?;
    let max_size = if may_block { MAX_BLOCKING_SEND_SIZE } else { MAX_NONBLOCKING_SEND_SIZE };
    let data = read_iovecs(thread_id, &iovecs, max_size)?;
    if data.len() == max_size && socket_type(&socket)? != SocketType::STREAM {
        return Err(Errno::MSGSIZE);
    }
    let peer = check_peer(notification, socket.as_fd(), address)?;
    let build_response = move |result: Result<usize>| {
        if result == Err(Errno::PIPE) && flags & MSG_NOSIGNAL == 0 {
            signals::send_to_thread(thread_id, libc::SIGPIPE);
        }
        let sent_length = result?;
        let Some(address) = sent_length_address else {
            return Ok(SyscallResponse::Value(sent_length as i64));
        };
        write_memory(thread_id, address, &(sent_length as u32).to_ne_bytes())?;
        Ok(SyscallResponse::Value(1))
    };
    // With `MSG_ZEROCOPY` the kernel would read the broker's buffer after it has been freed.
    let flags = flags & !MSG_ZEROCOPY | MSG_NOSIGNAL;
    let result =
        socket::send_message(socket.as_fd(), &peer.address, &data, &control, flags | MSG_DONTWAIT);
    let sent_length = match result {
        Ok(sent_length) if may_block && sent_length < data.len() => sent_length,
        Err(Errno::AGAIN) if may_block => 0,
        result => return build_response(result),
    };
    if sent_length > 0 {
        control.clear();
    }
    Ok(SyscallResponse::Blocking(Box::new(move || {
        let unsent = &data[sent_length..];
        let result = socket::send_message(socket.as_fd(), &peer.address, unsent, &control, flags);
        drop((peer, passed_fds));
        build_response(if sent_length > 0 { Ok(sent_length + result.unwrap_or(0)) } else { result })
    })))
}
