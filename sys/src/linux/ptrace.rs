//! The ptrace requests of a supervisor.

use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use rustix::io::Result;

use super::{check_return, convert_errno};

/// Makes the parent this process's tracer, so that it stops after `execve`.
pub fn request_tracing() -> Result<()> {
    ptrace::traceme().map_err(convert_errno)
}

/// Attaches to a thread, which then stops after `execve` and is killed if this process exits. With
/// `follows_children`, the same applies to each thread and process that it creates.
pub fn seize(thread_id: i32, follows_children: bool) -> Result<()> {
    let mut options = Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_EXITKILL;
    options.set(
        Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK,
        follows_children,
    );
    ptrace::seize(Pid::from_raw(thread_id), options).map_err(convert_errno)
}

/// Returns the thread id that belongs to the current event stop: the new child's, or after `execve`
/// the thread's former id.
pub fn get_event_thread_id(thread_id: i32) -> Result<i32> {
    ptrace::getevent(Pid::from_raw(thread_id)).map(|id| id as i32).map_err(convert_errno)
}

pub fn interrupt(thread_id: i32) -> Result<()> {
    ptrace::interrupt(Pid::from_raw(thread_id)).map_err(convert_errno)
}

/// Clears the signal mask of a stopped thread.
pub fn unblock_signals(thread_id: i32) -> Result<()> {
    let mask = 0_u64;
    let request = libc::PTRACE_SETSIGMASK as usize;
    // SAFETY: `mask` has the size given.
    check_return(unsafe {
        libc::syscall(libc::SYS_ptrace, request, thread_id, size_of_val(&mask), &mask)
    })
    .map(drop)
}

/// Restarts a stopped thread by `request`. nix cannot express a real-time `signal` here.
fn restart(request: usize, thread_id: i32, signal: i32) -> Result<()> {
    // SAFETY: these requests take no pointer.
    check_return(unsafe {
        libc::syscall(libc::SYS_ptrace, request, thread_id, 0_usize, signal as usize)
    })
    .map(drop)
}

/// Detaches from a stopped thread, and delivers `signal` unless it is 0.
pub fn detach(thread_id: i32, signal: i32) -> Result<()> {
    restart(libc::PTRACE_DETACH as usize, thread_id, signal)
}

/// Resumes a stopped thread, and delivers `signal` unless it is 0.
pub fn resume(thread_id: i32, signal: i32) -> Result<()> {
    restart(libc::PTRACE_CONT as usize, thread_id, signal)
}

/// Leaves a thread in its group stop until SIGCONT.
pub fn listen(thread_id: i32) -> Result<()> {
    restart(libc::PTRACE_LISTEN as usize, thread_id, 0)
}

/// The system call from which a stopped thread is returning.
#[derive(Clone, Copy)]
pub struct SyscallState {
    /// Negative if the thread is not in a system call.
    pub number: i64,
    pub arguments: [u64; 6],
    pub result: i64,
}

#[cfg(target_arch = "x86_64")]
pub fn read_syscall_state(thread_id: i32) -> Result<SyscallState> {
    let libc::user_regs_struct { orig_rax, rax, rdi, rsi, rdx, r10, r8, r9, .. } =
        ptrace::getregs(Pid::from_raw(thread_id)).map_err(convert_errno)?;
    let arguments = [rdi, rsi, rdx, r10, r8, r9];
    Ok(SyscallState { number: orig_rax as i64, arguments, result: rax as i64 })
}

/// Replaces the result of a stopped thread's system call, before the kernel decides on a restart.
#[cfg(target_arch = "x86_64")]
pub fn set_syscall_result(thread_id: i32, result: i64) -> Result<()> {
    let offset = std::mem::offset_of!(libc::user_regs_struct, rax);
    ptrace::write_user(Pid::from_raw(thread_id), offset as _, result).map_err(convert_errno)
}

/// Other architectures decide on a restart before the thread stops.
#[cfg(not(target_arch = "x86_64"))]
pub fn read_syscall_state(_: i32) -> Result<SyscallState> {
    Err(rustix::io::Errno::NOSYS)
}

#[cfg(not(target_arch = "x86_64"))]
pub fn set_syscall_result(_: i32, _: i64) -> Result<()> {
    Err(rustix::io::Errno::NOSYS)
}
