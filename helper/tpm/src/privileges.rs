//! Drops root, and restricts this process to computation and I/O on the descriptors that it has.

use std::collections::BTreeMap;

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetError, Scope};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Gid, Pid, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// The uid and gid of this process, in a range that Debian and systemd leave unassigned. It is not
/// `nobody`, whose other processes could signal this one, and it needs no lookup in `/etc`.
const UNPRIVILEGED_ID: u32 = 65531;

const ALLOWED_SYSCALLS: &[libc::c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_flock,
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_read,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_sigaltstack,
    libc::SYS_write,
    libc::SYS_writev,
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {errno}")]
    Syscall { step: &'static str, errno: Errno },
    #[error("a library started a thread, which would remain root: see /etc/ld.so.preload")]
    MultipleThreads,
    #[error("cannot apply Landlock: {0}")]
    Landlock(#[from] RulesetError),
    #[error("cannot compile the seccomp filter: {0}")]
    CompileFilter(#[from] seccompiler::BackendError),
    #[error("cannot install the seccomp filter: {0}")]
    InstallFilter(#[from] seccompiler::Error),
}

fn add_step(step: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::Syscall { step, errno }
}

/// Makes the kernel kill this process when `parent` exits. A change of uid cancels that.
pub fn exit_with_parent(parent: Pid) -> Result<(), Error> {
    process::set_parent_process_death_signal(Some(Signal::KILL))
        .and_then(|()| (process::getppid() == Some(parent)).then_some(()).ok_or(Errno::SRCH))
        .map_err(add_step("set the parent-death signal"))
}

/// Applies every restriction. It fails if there is another thread. `allows_tcp` is for the software
/// TPM, to which libtss2 connects for each command, in a network namespace with nothing else in it.
pub fn drop_privileges(parent: Pid, allows_tcp: bool) -> Result<(), Error> {
    if !ravelin_sys::process::is_single_threaded() {
        return Err(Error::MultipleThreads);
    }
    clear_bounding_set().map_err(add_step("clear the capability bounding set"))?;
    switch_user().map_err(add_step("switch to an unprivileged user"))?;
    let empty = CapabilitySet::empty();
    let sets = CapabilitySets { effective: empty, permitted: empty, inheritable: empty };
    thread::set_capabilities(None, sets).map_err(add_step("drop capabilities"))?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .map_err(add_step("disable core dumps"))?;
    thread::set_no_new_privs(true).map_err(add_step("set no_new_privs"))?;
    exit_with_parent(parent)?;
    apply_landlock(allows_tcp)?;
    Ok(seccompiler::apply_filter(&compile_filter(allows_tcp)?)?)
}

fn clear_bounding_set() -> Result<(), Errno> {
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit))
        {
            // This is past the kernel's last capability.
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}

fn switch_user() -> Result<(), Errno> {
    let gid = Gid::from_raw(UNPRIVILEGED_ID);
    let uid = Uid::from_raw(UNPRIVILEGED_ID);
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)
}

/// Denies every access that the kernel's Landlock can restrict. Without Landlock it does nothing.
fn apply_landlock(allows_tcp: bool) -> Result<(), RulesetError> {
    let abi = ABI::V6;
    let tcp_access = if allows_tcp { AccessNet::BindTcp.into() } else { AccessNet::from_all(abi) };
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .handle_access(tcp_access)?
        .scope(Scope::from_all(abi))?;
    ruleset.create()?.restrict_self().map(drop)
}

/// Other system calls fail with `EPERM`, and do not kill the process, because OpenSSL and the C
/// library probe for optional files.
fn compile_filter(allows_tcp: bool) -> Result<BpfProgram, seccompiler::BackendError> {
    let build_rule = |index, operator, value: i32| {
        let condition =
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, value as u64);
        SeccompRule::new(vec![condition?])
    };
    let mut rules = BTreeMap::from_iter(ALLOWED_SYSCALLS.iter().map(|number| (*number, vec![])));
    for number in [libc::SYS_mmap, libc::SYS_mprotect] {
        let not_executable = build_rule(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0)?;
        rules.insert(number, vec![not_executable]);
    }
    if allows_tcp {
        rules.insert(libc::SYS_socket, vec![build_rule(0, SeccompCmpOp::Eq, libc::AF_INET)?]);
        rules.insert(libc::SYS_connect, vec![]);
    }
    // A debug build checks that a descriptor is open before closing it, and libtss2 sets O_NONBLOCK.
    let commands = [libc::F_GETFD, libc::F_GETFL, libc::F_SETFL];
    let fcntl_rules = commands.map(|command| build_rule(1, SeccompCmpOp::Eq, command));
    rules.insert(libc::SYS_fcntl, fcntl_rules.into_iter().collect::<Result<_, _>>()?);
    let deny = SeccompAction::Errno(libc::EPERM as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules, deny, SeccompAction::Allow, architecture)?.try_into()
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use rustix::net::{AddressFamily, SocketType, socket};

    use super::*;

    /// Each restriction applies to one thread, so `probe` runs in a new one.
    fn run_in_thread<T: Send + 'static>(probe: impl FnOnce() -> T + Send + 'static) -> T {
        std::thread::spawn(probe).join().unwrap()
    }

    fn get_open_errno() -> Option<i32> {
        File::open("/etc/passwd").err()?.raw_os_error()
    }

    #[test]
    fn seccomp_denies_files_and_allows_only_inet_sockets_for_swtpm() {
        for allows_tcp in [false, true] {
            let (open_errno, socket_errors) = run_in_thread(move || {
                seccompiler::apply_filter(&compile_filter(allows_tcp).unwrap()).unwrap();
                let get_socket_error = |family| socket(family, SocketType::STREAM, None).err();
                (get_open_errno(), [AddressFamily::UNIX, AddressFamily::INET].map(get_socket_error))
            });
            assert_eq!(open_errno, Some(libc::EPERM));
            assert_eq!(socket_errors, [Some(Errno::PERM), (!allows_tcp).then_some(Errno::PERM)]);
        }
    }

    #[test]
    fn privileges_are_not_dropped_in_only_one_of_several_threads() {
        let result = run_in_thread(|| drop_privileges(Pid::INIT, false));
        assert!(matches!(result, Err(Error::MultipleThreads)), "{result:?}");
    }

    #[test]
    fn landlock_alone_denies_files() {
        let open_errno = run_in_thread(|| {
            apply_landlock(false).unwrap();
            get_open_errno()
        });
        assert_eq!(open_errno, ravelin_sys::landlock::get_abi().map(|_| libc::EACCES));
    }
}
