//! Seccomp notifications, and the memory of the thread that waits for a response.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::{check_return, convert_errno};

/// The descriptor on which a filter's notifications arrive.
pub struct Listener {
    fd: OwnedFd,
    has_killable_wait: bool,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        // From Linux 6.6 this keeps both threads on one CPU, which saves most of a call's cost.
        const SYNC_WAKE_UP: usize = 1;
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self { fd, has_killable_wait: super::seccomp::supports_killable_wait() }
    }

    /// # Safety
    /// `T` is the type that `request` takes.
    unsafe fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i64> {
        // SAFETY: guaranteed by the caller.
        check_return(unsafe { libc::ioctl(self.fd.as_raw_fd(), request, argument) })
    }

    /// Blocks until there is a notification.
    pub fn receive(&self) -> Result<libc::seccomp_notif> {
        // SAFETY: zeros are a valid `seccomp_notif`, which this request fills.
        unsafe {
            let mut notification = std::mem::zeroed();
            self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification).map(|_| notification)
        }
    }

    /// Whether [`Self::receive`] would return at once.
    pub fn has_notification(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::IN)];
        poll(&mut fds, Some(&Timespec::default())) != Ok(0)
    }

    fn send_response(&self, id: u64, val: i64, error: i32, flags: u32) {
        let mut response = libc::seccomp_notif_resp { id, val, error, flags };
        // SAFETY: the request takes this type. It fails only if the thread no longer waits.
        let _ = unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Completes the system call `id` with `result`.
    pub fn send_result(&self, id: u64, result: Result<i64>) {
        match result {
            Ok(value) => self.send_response(id, value, 0, 0),
            Err(errno) => self.send_response(id, 0, -errno.raw_os_error(), 0),
        }
    }

    /// Lets the kernel execute the system call `id`. The memory that its arguments point to may have
    /// changed since it was read.
    pub fn send_continue(&self, id: u64) {
        self.send_response(id, 0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
    }

    /// Completes the system call `id` with `file`, which was opened with `flags`. No signal may
    /// interrupt this function.
    pub fn send_fd(&self, id: u64, file: OwnedFd, flags: OFlags) {
        // Nobody can execute the file while this copy is open for writing, so it is closed before
        // the response. Without a killable wait, a signal between the two steps would leak the
        // target's descriptor.
        let closes_first =
            self.has_killable_wait && flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        let mut request = libc::seccomp_notif_addfd {
            id,
            flags: if closes_first { 0 } else { libc::SECCOMP_ADDFD_FLAG_SEND as u32 },
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: (flags & OFlags::CLOEXEC).bits(),
        };
        // SAFETY: the request takes this type.
        let target_fd = unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) };
        drop(file);
        if closes_first || target_fd.is_err() {
            self.send_result(id, target_fd);
        }
    }

    /// Whether the thread still waits for the response to `id`.
    pub fn is_pending(&self, mut id: u64) -> bool {
        // SAFETY: the request takes this type.
        unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.is_ok()
    }
}

fn check_complete(result: nix::Result<usize>, length: usize) -> Result<()> {
    if result.map_err(convert_errno)? == length { Ok(()) } else { Err(Errno::FAULT) }
}

/// Fills `buffer` from `address` in the memory of `thread_id`.
pub fn read_memory(thread_id: i32, address: u64, buffer: &mut [u8]) -> Result<()> {
    let remote = RemoteIoVec { base: address as usize, len: buffer.len() };
    let result =
        process_vm_readv(Pid::from_raw(thread_id), &mut [IoSliceMut::new(buffer)], &[remote]);
    check_complete(result, remote.len)
}

/// Writes all of `bytes` to `address` in the memory of `thread_id`.
pub fn write_memory(thread_id: i32, address: u64, bytes: &[u8]) -> Result<()> {
    let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
    let result = process_vm_writev(Pid::from_raw(thread_id), &[IoSlice::new(bytes)], &[remote]);
    check_complete(result, remote.len)
}
