//! Installs seccomp filters, and makes the system calls that a filter exempts by cookie.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libc::{c_long, sock_filter, syscall};
use rustix::io::{Errno, Result};

use super::{check_new_fd, check_return};

/// A filter may be installed before this process has made its last mount and its `execve`. It can
/// allow those calls when their unused sixth argument is this value, which no child can read.
static COOKIE: AtomicU64 = AtomicU64::new(0);

const KILLABLE_LISTENER: libc::c_ulong =
    libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;

/// Returns this process's cookie, which is generated on first use.
pub fn get_cookie() -> Result<u64> {
    while COOKIE.load(Relaxed) == 0 {
        let mut bytes = [0; 8];
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
        COOKIE.store(u64::from_ne_bytes(bytes), Relaxed);
    }
    Ok(COOKIE.load(Relaxed))
}

/// Invokes the system call `number` with the cookie as its sixth argument.
///
/// # Safety
/// `arguments` are valid for that call, and it takes at most five.
pub(super) unsafe fn invoke_with_cookie(number: c_long, arguments: [usize; 5]) -> c_long {
    let [first, second, third, fourth, fifth] = arguments;
    // SAFETY: guaranteed by the caller.
    unsafe { syscall(number, first, second, third, fourth, fifth, COOKIE.load(Relaxed)) }
}

/// Adds the filter `program` to this thread. With `has_listener`, returns the descriptor on which
/// its notifications arrive. Does not allocate.
pub fn install_filter(program: &[sock_filter], has_listener: bool) -> Result<Option<OwnedFd>> {
    let program =
        libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads the program, whose length is correct.
    let install = |flags: libc::c_ulong| unsafe {
        syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
    };
    if !has_listener {
        return check_return(install(0)).map(|_| None);
    }
    let flags = if supports_killable_wait() {
        KILLABLE_LISTENER
    } else {
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
    };
    // SAFETY: with these flags the call returns a new descriptor.
    unsafe { check_new_fd(install(flags)) }.map(Some)
}

/// Whether a thread can ignore all but fatal signals once its notification has been received, as
/// it can from Linux 5.19.
pub fn supports_killable_wait() -> bool {
    // SAFETY: the kernel checks the flags, and then rejects the null program.
    let result = unsafe {
        syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, KILLABLE_LISTENER, 0_usize)
    };
    check_return(result) == Err(Errno::FAULT)
}

/// Whether a filter of this thread has a listener. The kernel allows only one.
pub fn has_inherited_listener() -> bool {
    const ALLOW_ALL: sock_filter =
        sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    // A filter cannot be removed, so a temporary thread installs it.
    let probe = || {
        rustix::thread::set_no_new_privs(true).is_ok()
            && install_filter(&[ALLOW_ALL], true).err() == Some(Errno::BUSY)
    };
    // SAFETY: the call takes no pointer.
    let has_filter = unsafe { libc::prctl(libc::PR_GET_SECCOMP) } != 0;
    has_filter
        && std::thread::Builder::new()
            .spawn(probe)
            .is_ok_and(|thread| thread.join().unwrap_or(false))
}
