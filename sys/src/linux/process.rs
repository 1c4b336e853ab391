//! Creates processes, executes programs, and describes the current process.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use libc::syscall;
pub use nix::sys::resource::UsageWho;
use nix::sys::time::{TimeVal, TimeValLike};
use nix::unistd::ForkResult;
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::namespace::{CloneFlags, unshare};
use super::seccomp::invoke_with_cookie;
use super::{check_new_fd, check_return, convert_errno, signals};

/// The exit status of a child that fails before its closure returns.
const CHILD_FAILURE: i32 = 125;

/// How [`fork`] creates a process.
#[derive(Clone, Copy)]
pub struct CloneOptions<'a> {
    /// `CLONE_NEW*` flags.
    pub namespaces: CloneFlags,
    /// The cgroup directory in which it starts.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// The descriptors that stay open in it, besides the standard three.
    pub kept_fds: &'a [BorrowedFd<'a>],
    /// Whether to [interrupt](signals::set_interrupt_timer) a `close` of the others that blocks.
    pub interrupts_close: bool,
}

impl Default for CloneOptions<'_> {
    fn default() -> Self {
        Self {
            namespaces: CloneFlags::empty(),
            cgroup: None,
            kept_fds: &[],
            interrupts_close: false,
        }
    }
}

/// Whether this process has exactly one thread.
pub fn is_single_threaded() -> bool {
    // This changes nothing, but fails in a process with other threads.
    unshare(CloneFlags::CLONE_THREAD).is_ok()
}

/// Runs `child` in a copy of this process, with every signal blocked, and exits there with its
/// return value.
///
/// # Safety
/// This process has one thread. `child` uses and drops no inherited descriptor other than the
/// standard three and `options.kept_fds`.
pub unsafe fn fork(options: CloneOptions, child: impl FnOnce() -> i32) -> Result<Pid> {
    let mut kept_fds: Vec<_> = options.kept_fds.iter().map(|fd| fd.as_raw_fd() as u32).collect();
    kept_fds.sort_unstable();
    let mask = signals::block_all();
    // SAFETY: this process has one thread.
    let result = unsafe { clone_process(&options) };
    if result != Ok(0) {
        signals::set_mask(mask);
        return Pid::from_raw(result? as i32).ok_or(Errno::CHILD);
    }
    if options.interrupts_close {
        signals::enable_interruption(libc::SIGALRM);
        signals::set_interrupt_timer(true);
    }
    // SAFETY: their owners belong to the parent's stack frames, to which this process never returns.
    if unsafe { close_other_fds(&kept_fds) }.is_err() {
        exit(CHILD_FAILURE);
    }
    if options.interrupts_close {
        signals::set_interrupt_timer(false);
        signals::block_all();
    }
    exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(CHILD_FAILURE))
}

/// Forks through the C library, which keeps its allocator usable although other threads exist. The
/// child has only the calling thread. Returns `None` in the child, and its process id in the parent.
///
/// # Safety
/// The child uses nothing, outside the C library, that another thread may have locked or be changing.
pub unsafe fn fork_calling_thread() -> Result<Option<Pid>> {
    // SAFETY: guaranteed by the caller.
    Ok(match unsafe { nix::unistd::fork() }.map_err(convert_errno)? {
        ForkResult::Parent { child } => Pid::from_raw(child.as_raw()),
        ForkResult::Child => None,
    })
}

/// Returns 0 in the child, and its process id in the parent.
///
/// # Safety
/// This process has one thread.
unsafe fn clone_process(options: &CloneOptions) -> Result<i64> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let namespaces = u64::from(options.namespaces.bits() as u32);
    let exit_signal = libc::SIGCHLD as u64;
    if let Some(cgroup) = options.cgroup {
        let flags = namespaces | CLONE_INTO_CGROUP;
        let arguments = [flags, 0, 0, 0, exit_signal, 0, 0, 0, 0, 0, cgroup.as_raw_fd() as u64];
        // SAFETY: `arguments` is a `clone_args` that shares nothing with the child.
        check_return(unsafe { syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) })
    } else if namespaces != 0 {
        // SAFETY: these flags share nothing with the child.
        check_return(unsafe {
            syscall(libc::SYS_clone, namespaces | exit_signal, 0_usize, 0_usize, 0_usize, 0_usize)
        })
    } else {
        // SAFETY: no other thread can have a lock.
        Ok(Pid::as_raw(unsafe { fork_calling_thread() }?).into())
    }
}

/// Closes every descriptor but the standard three and `kept_fds`, which is sorted.
///
/// # Safety
/// Nothing in this process uses or closes those descriptors afterwards.
pub unsafe fn close_other_fds(kept_fds: &[u32]) -> Result<()> {
    let mut first = 3;
    for fd in kept_fds.iter().copied().chain([u32::MAX]) {
        if fd > first {
            // SAFETY: guaranteed by the caller.
            check_return(unsafe { syscall(libc::SYS_close_range, first, fd - 1, 0) })?;
        }
        first = first.max(fd.saturating_add(1));
    }
    Ok(())
}

/// Exits at once, without running exit handlers or destructors.
pub fn exit(status: i32) -> ! {
    // SAFETY: the call takes no pointer.
    unsafe { libc::_exit(status) }
}

/// Closes a descriptor that this process inherited.
///
/// # Safety
/// Nothing in this process uses or closes `fd` afterwards.
pub unsafe fn close_inherited_fd(fd: RawFd) {
    // SAFETY: guaranteed by the caller.
    unsafe { libc::close(fd) };
}

/// Takes ownership of a descriptor that this process inherited. The result has another number, and
/// is closed on `execve`.
///
/// # Safety
/// Nothing in this process uses or closes `fd` afterwards.
pub unsafe fn take_inherited_fd(fd: RawFd) -> Result<OwnedFd> {
    // SAFETY: the duplicate is new, and the caller gives up the original.
    unsafe {
        let duplicate = check_new_fd(libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3))?;
        close_inherited_fd(fd);
        Ok(duplicate)
    }
}

/// Runs `child` in a new process that shares this one's memory and descriptors, and waits until it
/// has called `execve` or returned.
///
/// # Safety
/// All signals are blocked. `child` does not allocate, take a lock or panic.
pub unsafe fn vfork<F: FnMut()>(mut child: F) -> Result<Pid> {
    extern "C" fn run_child<F: FnMut()>(child: *mut c_void) -> i32 {
        // SAFETY: this points to `child` below, whose owner is suspended meanwhile.
        unsafe { (*child.cast::<F>())() };
        127
    }
    // nix's `clone` would need this stack zeroed, which touches each of its pages.
    let mut stack = Box::<[u128]>::new_uninit_slice(4096);
    let stack_top = stack.as_mut_ptr_range().end.cast();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: the stack is aligned, and outlives its use because CLONE_VFORK waits.
    let pid = check_return(unsafe {
        libc::clone(run_child::<F>, stack_top, flags, (&raw mut child).cast())
    })?;
    Pid::from_raw(pid as i32).ok_or(Errno::CHILD)
}

/// A null-terminated array of C strings, as `execve` takes.
pub struct CStringArray<'a>(Vec<*const c_char>, PhantomData<&'a CStr>);

impl<'a> FromIterator<&'a CStr> for CStringArray<'a> {
    fn from_iter<I: IntoIterator<Item = &'a CStr>>(strings: I) -> Self {
        let pointers = strings.into_iter().map(CStr::as_ptr).chain([std::ptr::null()]);
        Self(pointers.collect(), PhantomData)
    }
}

/// Calls `execve` with the seccomp cookie. Returns only on failure. Does not allocate.
pub fn execute(program: &CStr, argv: &CStringArray, environment: &CStringArray) -> Errno {
    let arguments = [
        program.as_ptr() as usize,
        argv.0.as_ptr() as usize,
        environment.0.as_ptr() as usize,
        0,
        0,
    ];
    // SAFETY: a `CStringArray` ends in a null pointer, and borrows its strings.
    check_return(unsafe { invoke_with_cookie(libc::SYS_execve, arguments) })
        .err()
        .unwrap_or(Errno::IO)
}

/// Makes `command` run `hook` between `fork` and `execve`, with every descriptor but the standard
/// three marked close-on-exec.
///
/// # Safety
/// `hook` is async-signal-safe: it does not allocate or take a lock.
pub unsafe fn add_pre_exec_hook(
    command: &mut std::process::Command,
    mut hook: impl FnMut() -> Result<()> + Send + Sync + 'static,
) {
    let run_hook = move || {
        // SAFETY: the call takes no pointer, and closes nothing before `execve`.
        check_return(unsafe {
            syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
        })?;
        Ok(hook()?)
    };
    // SAFETY: guaranteed by the caller.
    unsafe { command.pre_exec(run_hook) };
}

/// Starts a detached thread with a small stack and no malloc arena of its own, since creating an
/// arena takes longer than a short-lived thread's work.
pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
    let result = std::thread::Builder::new().stack_size(512 << 10).spawn(work);
    result.map(drop).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::AGAIN))
}

/// Sets `SCHED_BATCH` for this thread, which then preempts no other when it wakes.
pub fn set_batch_scheduling() {
    // SAFETY: the kernel only reads the priority.
    unsafe { syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_BATCH, &0_i32) };
}

/// What `getrusage` reports.
#[derive(Clone, Copy, Default)]
pub struct ResourceUsage {
    pub user_time: Duration,
    pub system_time: Duration,
    pub max_rss_bytes: u64,
}

pub fn get_resource_usage(who: UsageWho) -> ResourceUsage {
    let to_duration = |time: TimeVal| Duration::from_micros(time.num_microseconds() as u64);
    let usage = nix::sys::resource::getrusage(who).map(|usage| ResourceUsage {
        user_time: to_duration(usage.user_time()),
        system_time: to_duration(usage.system_time()),
        max_rss_bytes: (usage.max_rss() as u64) << 10,
    });
    usage.unwrap_or_default()
}

/// Returns the peak resident set size in bytes of a child that has exited or stopped, without
/// reaping it. Returns `None` if no child has.
pub fn peek_child_max_rss() -> Result<Option<u64>> {
    let options = libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: both structures are valid when zeroed, and the kernel writes one of each.
    unsafe {
        let mut information: libc::siginfo_t = std::mem::zeroed();
        let mut usage: libc::rusage = std::mem::zeroed();
        check_return(syscall(
            libc::SYS_waitid,
            libc::P_ALL,
            0,
            &mut information,
            options,
            &mut usage,
        ))?;
        Ok((information.si_pid() != 0).then_some((usage.ru_maxrss as u64) << 10))
    }
}

/// Whether this program gained privileges when it was executed, as a set-uid program does.
pub fn is_secure_execution() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Whether this crate is linked into the program that the kernel executed, and not into a shared
/// library or a program that was started through its dynamic loader.
pub fn is_in_main_executable() -> bool {
    // SAFETY: the kernel passes a table of `AT_PHNUM` program headers, which stays mapped.
    let (headers, interpreter_base) = unsafe {
        let table = libc::getauxval(libc::AT_PHDR) as *const libc::Elf64_Phdr;
        (
            std::slice::from_raw_parts(table, libc::getauxval(libc::AT_PHNUM) as usize),
            libc::getauxval(libc::AT_BASE),
        )
    };
    let find_header = |segment_type| headers.iter().find(|header| header.p_type == segment_type);
    if find_header(libc::PT_INTERP).is_none() {
        // A static program has no shared library.
        return true;
    }
    let table_address = headers.as_ptr() as u64;
    let load_bias = find_header(libc::PT_PHDR).map_or(0, |header| table_address - header.p_vaddr);
    let address = (is_in_main_executable as fn() -> bool as usize as u64).wrapping_sub(load_bias);
    let mut segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
    interpreter_base != 0
        && segments.any(|header| address.wrapping_sub(header.p_vaddr) < header.p_memsz)
}
