//! One intercepted system call: its arguments, and the state of the target thread that invoked it.

use std::os::fd::{BorrowedFd, OwnedFd};

use ravelin_policy::plan::SyscallRules;
use ravelin_sys::notify::{Listener, read_memory};
use ravelin_sys::procfs::Status;
use rustix::fs::Mode;
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::checker::AccessChecker;
use super::link_cache::LinkCache;

/// A path in the target's memory, and the directory descriptor that it is relative to.
#[derive(Clone, Copy)]
pub struct PathArgument {
    pub directory_fd: i32,
    pub address: u64,
}

impl PathArgument {
    pub fn relative_to_cwd(address: u64) -> Self {
        Self { directory_fd: libc::AT_FDCWD, address }
    }
}

#[derive(Clone, Copy)]
pub struct Notification {
    pub checker: &'static AccessChecker,
    pub rules: SyscallRules,
    pub listener: &'static Listener,
    pub proc_directory: BorrowedFd<'static>,
    pub link_cache: &'static LinkCache,
    pub id: u64,
    pub thread_id: i32,
    pub syscall_number: libc::c_long,
    pub arguments: [u64; 6],
}

impl Notification {
    /// Returns the argument at `index`, which the kernel reads as an `int`.
    pub fn get_int(&self, index: usize) -> i32 {
        self.arguments[index] as i32
    }

    pub fn read_bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        read_memory(self.thread_id, address, &mut bytes).map(|()| bytes)
    }

    pub fn read_u64_array(&self, address: u64, count: usize) -> Result<Vec<u64>> {
        let bytes = self.read_bytes(address, count * 8)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
    }

    /// Reads a C string of fewer than `PATH_MAX` bytes, without its NUL.
    pub fn read_c_string(&self, address: u64) -> Result<Vec<u8>> {
        const PAGE_SIZE: u64 = 4096;
        const MAX_CHUNK_SIZE: u64 = 256;
        const PATH_MAX: usize = libc::PATH_MAX as usize;
        let mut bytes = Vec::new();
        while bytes.len() < PATH_MAX {
            let offset = bytes.len();
            let chunk_address = address.wrapping_add(offset as u64);
            // The page after the string's last may not be mapped.
            let chunk_size = (PAGE_SIZE - chunk_address % PAGE_SIZE).min(MAX_CHUNK_SIZE);
            bytes.resize(offset + chunk_size as usize, 0);
            read_memory(self.thread_id, chunk_address, &mut bytes[offset..])?;
            if let Some(length) = bytes[offset..].iter().position(|byte| *byte == 0) {
                bytes.truncate(offset + length);
                break;
            }
        }
        if bytes.len() < PATH_MAX { Ok(bytes) } else { Err(Errno::NAMETOOLONG) }
    }

    pub fn get_process_id(&self) -> Result<i32> {
        Status::read(self.thread_id)?.get_process_id()
    }

    /// Sets the broker's umask to the target's, and returns the status from which it was read.
    pub fn copy_umask(&self) -> Result<Status> {
        let status = Status::read(self.thread_id)?;
        rustix::process::umask(Mode::from_raw_mode(status.get_number("Umask", 8)? as u32));
        Ok(status)
    }

    /// Whether the target's descriptor `fd` was opened with `O_PATH`.
    pub fn is_path_fd(&self, fd: i32) -> bool {
        let fdinfo = Status::read_fdinfo(self.thread_id, fd);
        let flags = fdinfo.and_then(|fdinfo| fdinfo.get_number("flags", 8));
        flags.is_ok_and(|flags| flags & libc::O_PATH as u64 != 0)
    }

    /// Duplicates the target's descriptor `target_fd` into the broker.
    pub fn copy_fd(&self, target_fd: i32) -> Result<OwnedFd> {
        let open_pidfd = |id| {
            rustix::process::pidfd_open(Pid::from_raw(id).ok_or(Errno::SRCH)?, PidfdFlags::empty())
        };
        let pidfd = open_pidfd(self.thread_id).or_else(|_| open_pidfd(self.get_process_id()?))?;
        // The thread id cannot have been reused while the notification is pending.
        if !self.listener.is_pending(self.id) {
            return Err(Errno::SRCH);
        }
        rustix::process::pidfd_getfd(pidfd, target_fd, PidfdGetfdFlags::empty())
    }
}
