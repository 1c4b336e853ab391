//! Decodes the arguments of each brokered system call, and passes them to its handler.

mod attributes;
mod bind;
mod connect;
mod debugging;
mod entries;
mod exec;
mod inotify;
mod open;
mod overlay;
mod processes;
mod send;
mod terminal;

use libc::*;
use rustix::io::{Errno, Result};

use self::attributes::{FileArgument, TimeFormat};
use super::notification::{Notification, PathArgument};
use super::response::SyscallResponse;
use crate::seccomp::syscalls::FCHMODAT2;

const IOPRIO_WHO_PROCESS: i32 = 1;

/// Returns the directory descriptor at `index` and the path after it.
fn get_path_at(notification: &Notification, index: usize) -> PathArgument {
    PathArgument {
        directory_fd: notification.get_int(index),
        address: notification.arguments[index + 1],
    }
}

/// Returns the file argument of `utimensat` or `futimesat`, where a null path means the descriptor.
fn get_nullable_path_at(notification: &Notification, at_flags: i32) -> FileArgument {
    match get_path_at(notification, 0) {
        PathArgument { directory_fd, address: 0 } => FileArgument::Fd(directory_fd),
        path => FileArgument::Path(path, at_flags),
    }
}

/// Handles a rename, which is intercepted for the rules on paths or only for an overlay.
fn rename(
    notification: &Notification,
    source: PathArgument,
    destination: PathArgument,
    flags: i32,
) -> Result<SyscallResponse> {
    match notification.rules.brokered.writes {
        true => entries::rename_entry(notification, source, destination, flags),
        false => overlay::rename_directory(notification, source, destination, flags),
    }
}

#[allow(non_upper_case_globals)]
pub fn dispatch_syscall(notification: &Notification) -> Result<SyscallResponse> {
    let [first, second, third, fourth, ..] = notification.arguments;
    let int = |index| notification.get_int(index);
    let path_at = |index| get_path_at(notification, index);
    let path = PathArgument::relative_to_cwd(first);
    let file = FileArgument::Path(path, 0);
    let symlink = FileArgument::Path(path, AT_SYMLINK_NOFOLLOW);
    let file_at = |at_flags| FileArgument::Path(path_at(0), at_flags);
    let fd = FileArgument::Fd(int(0));
    if overlay::reserve_space(notification)? {
        return Ok(SyscallResponse::Continue);
    }
    match notification.syscall_number {
        SYS_openat => open::open_file(notification, path_at(0), int(2), fourth),
        SYS_inotify_add_watch => inotify::add_watch(notification),
        SYS_ioctl => terminal::open_pty_slave(notification),
        SYS_getxattr => attributes::get_xattr(notification, 0),
        SYS_lgetxattr => attributes::get_xattr(notification, AT_SYMLINK_NOFOLLOW),
        SYS_listxattr => attributes::list_xattrs(notification, 0),
        SYS_llistxattr => attributes::list_xattrs(notification, AT_SYMLINK_NOFOLLOW),
        SYS_execve => exec::check_exec(notification, path, second, 0),
        SYS_execveat => exec::check_exec(notification, path_at(0), third, int(4)),

        SYS_mkdirat => entries::create_directory(notification, path_at(0), third),
        SYS_mknodat => entries::create_node(notification, path_at(0), third, fourth),
        SYS_symlinkat => entries::create_symlink(notification, first, path_at(1)),
        SYS_linkat => entries::create_hard_link(notification, path_at(0), path_at(2), int(4)),
        SYS_unlinkat => entries::remove_entry(notification, path_at(0), int(2)),
        SYS_renameat => rename(notification, path_at(0), path_at(2), 0),
        SYS_renameat2 => rename(notification, path_at(0), path_at(2), int(4)),

        SYS_truncate => attributes::set_length(notification, file, second),
        SYS_fchmod => attributes::set_mode(notification, fd, second),
        SYS_fchmodat => attributes::set_mode(notification, file_at(0), third),
        FCHMODAT2 => attributes::set_mode(notification, file_at(int(3)), third),
        SYS_fchown => attributes::set_owner(notification, fd, second, third),
        SYS_fchownat => attributes::set_owner(notification, file_at(int(4)), third, fourth),
        SYS_utimensat => {
            let file = get_nullable_path_at(notification, int(3));
            attributes::set_times(notification, file, third, TimeFormat::Timespec)
        }
        SYS_setxattr => attributes::set_xattr(notification, file),
        SYS_lsetxattr => attributes::set_xattr(notification, symlink),
        SYS_fsetxattr => attributes::set_xattr(notification, fd),
        SYS_removexattr => attributes::remove_xattr(notification, file),
        SYS_lremovexattr => attributes::remove_xattr(notification, symlink),
        SYS_fremovexattr => attributes::remove_xattr(notification, fd),

        SYS_socket => connect::deny_network_socket(notification),
        SYS_bind => bind::bind_socket(notification),
        SYS_connect => connect::connect_socket(notification),
        SYS_sendto => send::send_to(notification),
        SYS_sendmsg => send::send_message(notification),
        SYS_sendmmsg => send::send_first_message(notification),

        SYS_prctl => debugging::access_dumpable_flag(notification),
        SYS_clone => debugging::deny_syscall(notification, "clone(CLONE_UNTRACED)"),
        SYS_pidfd_getfd => debugging::deny_syscall(notification, "pidfd_getfd"),
        SYS_process_vm_readv => debugging::deny_syscall(notification, "process_vm_readv"),
        SYS_process_vm_writev => debugging::deny_syscall(notification, "process_vm_writev"),
        SYS_ptrace if notification.rules.forbids_debugging() => {
            debugging::deny_syscall(notification, "ptrace")
        }
        SYS_ptrace => debugging::prepare_attach(notification),
        SYS_kill => processes::send_signal(notification),
        SYS_setpriority => processes::check_selector(notification, PRIO_PROCESS as i32),
        SYS_ioprio_set => processes::check_selector(notification, IOPRIO_WHO_PROCESS),
        SYS_tkill
        | SYS_tgkill
        | SYS_rt_sigqueueinfo
        | SYS_rt_tgsigqueueinfo
        | SYS_prlimit64
        | SYS_sched_setaffinity
        | SYS_sched_setparam
        | SYS_sched_setscheduler
        | SYS_sched_setattr => processes::check_process(int(0)),
        _ => dispatch_legacy_syscall(notification),
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(non_upper_case_globals)]
fn dispatch_legacy_syscall(notification: &Notification) -> Result<SyscallResponse> {
    let [first, second, third, ..] = notification.arguments;
    let path = PathArgument::relative_to_cwd(first);
    let new_path = PathArgument::relative_to_cwd(second);
    let file = FileArgument::Path(path, 0);
    let symlink = FileArgument::Path(path, AT_SYMLINK_NOFOLLOW);
    match notification.syscall_number {
        SYS_open => open::open_file(notification, path, notification.get_int(1), third),
        SYS_creat => open::open_file(notification, path, O_CREAT | O_WRONLY | O_TRUNC, second),
        SYS_mkdir => entries::create_directory(notification, path, second),
        SYS_mknod => entries::create_node(notification, path, second, third),
        SYS_symlink => entries::create_symlink(notification, first, new_path),
        SYS_link => entries::create_hard_link(notification, path, new_path, 0),
        SYS_unlink => entries::remove_entry(notification, path, 0),
        SYS_rmdir => entries::remove_entry(notification, path, AT_REMOVEDIR),
        SYS_rename => rename(notification, path, new_path, 0),
        SYS_chmod => attributes::set_mode(notification, file, second),
        SYS_chown => attributes::set_owner(notification, file, second, third),
        SYS_lchown => attributes::set_owner(notification, symlink, second, third),
        SYS_utime => attributes::set_times(notification, file, second, TimeFormat::Utimbuf),
        SYS_utimes => attributes::set_times(notification, file, second, TimeFormat::Timeval),
        SYS_futimesat => {
            let file = get_nullable_path_at(notification, 0);
            attributes::set_times(notification, file, third, TimeFormat::Timeval)
        }
        _ => Err(Errno::NOSYS),
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn dispatch_legacy_syscall(_: &Notification) -> Result<SyscallResponse> {
    Err(Errno::NOSYS)
}
