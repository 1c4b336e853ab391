//! Paths, descriptors and byte-range locks.

use std::ffi::{CStr, CString, OsStr};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

use super::{check_return, convert_errno};

/// Opens `path` with `O_PATH`. Fails with `ELOOP` if any component is a symlink.
pub fn open_path_no_symlinks(directory: impl AsFd, path: impl Arg) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::openat2(directory, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Returns the path in `/proc` by which this process reaches the file of `fd`.
pub fn format_proc_fd_path(fd: BorrowedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Returns the target of the symlink `path`, in one system call.
pub fn read_symlink(directory: impl AsFd, path: impl Arg) -> Result<PathBuf> {
    let mut buffer = [MaybeUninit::uninit(); libc::PATH_MAX as usize];
    match rustix::fs::readlinkat_raw(directory, path, &mut buffer)? {
        (_, []) => Err(Errno::NAMETOOLONG),
        (target, _) => Ok(OsStr::from_bytes(target).into()),
    }
}

/// Returns the path that the kernel reports for `fd`.
pub fn get_fd_path(fd: BorrowedFd) -> Result<PathBuf> {
    read_symlink(CWD, format_proc_fd_path(fd))
}

/// Converts `path` for a system call. One that contains a NUL becomes empty, and so fails there.
pub fn to_c_path(path: impl AsRef<OsStr>) -> CString {
    CString::new(path.as_ref().as_bytes()).unwrap_or_default()
}

/// Closes `fd` and, unlike dropping it, returns the error of a deferred write.
pub fn close(fd: OwnedFd) -> Result<()> {
    nix::unistd::close(fd).map_err(convert_errno)
}

pub fn truncate(path: &str, length: i64) -> Result<()> {
    nix::unistd::truncate(path, length).map_err(convert_errno)
}

/// Writes the working directory's path into `buffer`. Does not allocate.
pub fn get_working_directory(buffer: &mut [u8]) -> Result<&CStr> {
    // SAFETY: the kernel writes at most the length given.
    check_return(unsafe { libc::syscall(libc::SYS_getcwd, buffer.as_mut_ptr(), buffer.len()) })?;
    CStr::from_bytes_until_nul(buffer).map_err(|_| Errno::RANGE)
}

/// What a lock belongs to, and so what releases it.
pub enum LockOwner {
    /// Released when this process closes any descriptor of the file, or exits.
    Process,
    /// Released when the last descriptor of this open file description is closed.
    OpenFile,
}

fn describe_byte(lock_type: i32, offset: i64) -> libc::flock {
    libc::flock { l_type: lock_type as i16, l_whence: 0, l_start: offset, l_len: 1, l_pid: 0 }
}

/// Takes a shared lock on the byte at `offset`.
pub fn lock_byte_shared(file: BorrowedFd, offset: i64, owner: LockOwner) -> Result<()> {
    let lock = describe_byte(libc::F_RDLCK, offset);
    let command = match owner {
        LockOwner::Process => FcntlArg::F_SETLK(&lock),
        LockOwner::OpenFile => FcntlArg::F_OFD_SETLK(&lock),
    };
    fcntl(file, command).map(drop).map_err(convert_errno)
}

/// Returns the length of a lock that covers the byte at `offset`, if any owner other than this open
/// file description has one.
pub fn find_byte_lock(file: BorrowedFd, offset: i64) -> Result<Option<i64>> {
    let mut lock = describe_byte(libc::F_WRLCK, offset);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).map_err(convert_errno)?;
    Ok((lock.l_type != libc::F_UNLCK as i16).then_some(lock.l_len))
}

/// Takes a lease that lasts until `file` is closed. Fails with `EAGAIN` if any process has the file
/// open or mapped for writing.
pub fn take_read_lease(file: BorrowedFd) -> Result<()> {
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) };
    check_return(result).map(drop)
}
