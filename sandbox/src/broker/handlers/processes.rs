//! Keeps a command with no pid namespace from acting on processes outside its sandbox.

use std::collections::BTreeSet;

use ravelin_sys::procfs::Stat;
use ravelin_sys::signals;
use rustix::io::{Errno, Result};

use crate::broker::notification::Notification;
use crate::broker::response::{SUCCESS, SyscallResponse};
use crate::process_tree;

/// Continues the system call if `process_id` is in the sandbox, is 0 for the target itself, or is
/// negative, which the kernel rejects.
pub fn check_process(process_id: i32) -> Result<SyscallResponse> {
    match (process_id > 0).then(|| process_tree::is_descendant(process_id)) {
        None | Some(Ok(true)) => Ok(SyscallResponse::Continue),
        Some(Ok(false)) => Err(Errno::PERM),
        Some(Err(Errno::NOENT)) => Err(Errno::SRCH),
        Some(Err(errno)) => Err(errno),
    }
}

/// Checks a system call whose first argument selects a process, a group or a user. Only
/// `process_selector` is allowed.
pub fn check_selector(
    notification: &Notification,
    process_selector: i32,
) -> Result<SyscallResponse> {
    if notification.get_int(0) != process_selector {
        return Err(Errno::PERM);
    }
    check_process(notification.get_int(1))
}

/// Handles `kill`. A signal for a group or for all processes reaches only those in the sandbox.
pub fn send_signal(notification: &Notification) -> Result<SyscallResponse> {
    let (group_id, excluded_id) = match notification.get_int(0) {
        process_id @ 1.. => return check_process(process_id),
        0 => (Some(Stat::read(notification.thread_id)?.group_id), 0),
        -1 => (None, notification.get_process_id()?),
        negated_group_id => (Some(negated_group_id.wrapping_neg()), 0),
    };
    let is_recipient = |process_id: &i32| {
        *process_id != excluded_id
            && group_id.is_none_or(|group_id| {
                Stat::read(process_id).is_ok_and(|stat| stat.group_id == group_id)
            })
    };
    // The recipients are listed first, so that a process which a signal handler starts is not one.
    let process_ids = Vec::from_iter(process_tree::list_descendants());
    let descendants = BTreeSet::from_iter(process_ids.iter().copied());
    let mut result = Err(Errno::SRCH);
    for process_id in Vec::from_iter(process_ids.into_iter().filter(is_recipient)) {
        if process_tree::is_still_descendant(process_id, &descendants) {
            result = signals::send(process_id, notification.get_int(1)).or(result);
        }
    }
    result.map(|()| SUCCESS)
}
