//! Handles the system calls with which one process inspects another.

use ravelin_sys::procfs::Status;
use rustix::io::{Errno, Result};

use crate::broker::notification::Notification;
use crate::broker::response::{SUCCESS, SyscallResponse, TraceRequest};

/// Handles `PTRACE_TRACEME`, `PTRACE_ATTACH` and `PTRACE_SEIZE`.
pub fn prepare_attach(notification: &Notification) -> Result<SyscallResponse> {
    let tracee_id = match notification.get_int(0) == libc::PTRACE_TRACEME as i32 {
        true => notification.thread_id,
        false => notification.get_int(1),
    };
    let is_caller = tracee_id == notification.thread_id;
    let is_dumpable = |process_id| notification.checker.dumpable_flags.is_dumpable(process_id);
    if !is_caller
        && !Status::read(tracee_id)
            .and_then(|status| status.get_process_id())
            .map_or(true, is_dumpable)
    {
        return Err(Errno::PERM);
    }
    Ok(SyscallResponse::Trace(TraceRequest::Detach { tracee_id, is_caller }))
}

/// Fails the system call `syscall_name`, which only a request that allows debugging may invoke.
pub fn deny_syscall(notification: &Notification, syscall_name: &str) -> Result<SyscallResponse> {
    notification.checker.record_debugging_denial(syscall_name);
    Err(Errno::PERM)
}

/// Handles `PR_GET_DUMPABLE` and `PR_SET_DUMPABLE`.
pub fn access_dumpable_flag(notification: &Notification) -> Result<SyscallResponse> {
    let flags = &notification.checker.dumpable_flags;
    let process_id = notification.get_process_id()?;
    match (notification.get_int(0), notification.arguments[1]) {
        (libc::PR_GET_DUMPABLE, _) => {
            Ok(SyscallResponse::Value(flags.is_dumpable(process_id).into()))
        }
        (_, value @ (0 | 1)) => {
            let rules = notification.rules;
            // Only a tracer sees the forks and execs that the flag follows.
            if rules.traces_all_threads {
                flags.set_dumpable(process_id, value == 1);
            }
            if value == 0 && !(rules.traces_all_threads && rules.forbids_debugging()) {
                notification.checker.record_dumpable_denial();
            }
            Ok(SUCCESS)
        }
        _ => Err(Errno::INVAL),
    }
}
