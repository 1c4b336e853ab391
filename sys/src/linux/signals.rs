//! Signal masks, dispositions and delivery.
//!
//! The functions that apply to all signals bypass the C library, which would leave out the two
//! that it reserves.

use std::os::fd::{AsFd, BorrowedFd};

use libc::syscall;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal, sigaction};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::io::Result;

use super::{check_return, convert_errno};

/// A set of signals, with signal 1 in the lowest bit.
#[derive(Clone, Copy)]
pub struct SignalMask(u64);

impl SignalMask {
    pub const EMPTY: Self = Self(0);
    pub const FULL: Self = Self(!0);

    pub const fn without(self, signal: i32) -> Self {
        Self(self.0 & !(1 << (signal - 1)))
    }
}

/// Sets this thread's mask, and returns the previous one.
pub fn set_mask(mask: SignalMask) -> SignalMask {
    let mut previous = 0_u64;
    // SAFETY: both sets have the size given.
    unsafe {
        syscall(
            libc::SYS_rt_sigprocmask,
            libc::SIG_SETMASK,
            &mask.0,
            &mut previous,
            size_of::<u64>(),
        )
    };
    SignalMask(previous)
}

/// Blocks every signal in this thread, and returns the previous mask.
pub fn block_all() -> SignalMask {
    set_mask(SignalMask::FULL)
}

fn to_set(signals: &[i32]) -> SigSet {
    signals.iter().flat_map(|signal| Signal::try_from(*signal)).collect()
}

/// Blocks the standard signals `signals` in this thread, and returns the previous mask.
pub fn block(signals: &[i32]) -> SignalMask {
    let previous =
        to_set(signals).thread_swap_mask(SigmaskHow::SIG_BLOCK).unwrap_or(SigSet::empty());
    SignalMask(previous.iter().fold(0, |mask, signal| mask | 1 << (signal as i32 - 1)))
}

/// Unblocks the standard signals `signals` in this thread.
pub fn unblock(signals: &[i32]) {
    let _ = to_set(signals).thread_unblock();
}

/// Sets the disposition of `signal` to `SIG_DFL` or `SIG_IGN`, or with `None` leaves it. Returns
/// whether the signal was ignored before.
fn replace_disposition(signal: i32, disposition: Option<usize>) -> bool {
    let action = disposition.map(|handler| [handler, 0, 0, 0]);
    let action = action.as_ref().map_or(std::ptr::null(), |action| action.as_ptr());
    let mut previous = [0_usize; 4];
    // SAFETY: the kernel's `sigaction` is four machine words, of which the first is the handler.
    unsafe { syscall(libc::SYS_rt_sigaction, signal, action, &mut previous, size_of::<u64>()) };
    previous[0] == libc::SIG_IGN
}

pub fn is_ignored(signal: i32) -> bool {
    replace_disposition(signal, None)
}

pub fn ignore(signal: i32) {
    replace_disposition(signal, Some(libc::SIG_IGN));
}

/// Resets the disposition of every signal to its default.
pub fn reset_dispositions() {
    for signal in 1..=64 {
        replace_disposition(signal, Some(libc::SIG_DFL));
    }
}

/// Makes `signal` interrupt this thread's blocking calls, and have no other effect.
pub fn enable_interruption(signal: i32) {
    extern "C" fn handle_signal(_: i32) {}
    let action =
        SigAction::new(SigHandler::Handler(handle_signal), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing, and the previous one is not used.
    let _ = Signal::try_from(signal).and_then(|signal| unsafe { sigaction(signal, &action) });
    unblock(&[signal]);
}

/// A signalfd. It is readable while one of its signals is pending.
pub struct SignalReceiver(SignalFd);

impl SignalReceiver {
    /// Creates one for `signals`, which must be blocked.
    pub fn new(signals: &[i32]) -> Result<Self> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        SignalFd::with_flags(&to_set(signals), flags).map(Self).map_err(convert_errno)
    }

    /// Consumes one pending signal, if there is any. Never blocks.
    pub fn take_signal(&self) -> Option<i32> {
        self.0.read_signal().ok()?.map(|information| information.ssi_signo as i32)
    }
}

impl AsFd for SignalReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Calls `kill`. Unlike the wrappers in nix and rustix, it takes real-time signals.
pub fn send(target: i32, signal: i32) -> Result<()> {
    // SAFETY: the call takes no pointer.
    check_return(unsafe { libc::kill(target, signal) }).map(drop)
}

pub fn send_to_thread(thread_id: i32, signal: i32) {
    // SAFETY: the call takes no pointer.
    unsafe { syscall(libc::SYS_tkill, thread_id, signal) };
}

/// Starts or stops a SIGALRM every millisecond. The last `close` of a lingering socket waits for
/// its peer, and a signal ends that wait.
pub fn set_interrupt_timer(is_enabled: bool) {
    let interval = libc::timeval { tv_sec: 0, tv_usec: if is_enabled { 1000 } else { 0 } };
    let timer = libc::itimerval { it_interval: interval, it_value: interval };
    // SAFETY: the kernel only reads `timer`.
    unsafe { syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, 0_usize) };
}

/// Has the kernel send this process `SIGALRM` after `seconds`, even after an `execve`.
pub fn set_alarm(seconds: u32) {
    nix::unistd::alarm::set(seconds);
}
