//! The mount calls that carry the [seccomp cookie](super::seccomp). Only [`create_fuse_mount`] allocates.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Result;

use super::seccomp::invoke_with_cookie;
use super::{check_new_fd, check_return};

/// Returns the `dirfd` and `path` arguments that name `fd` itself.
fn to_path_arguments(fd: BorrowedFd) -> (usize, usize) {
    (fd.as_raw_fd() as usize, c"".as_ptr() as usize)
}

/// Returns a detached, private copy of the mounts at and under `source`, with `attributes` set.
pub fn clone_tree(source: BorrowedFd, attributes: u64) -> Result<OwnedFd> {
    let (fd, path) = to_path_arguments(source);
    let recursive = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE) as usize;
    let flags = recursive | (libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC) as usize;
    // SAFETY: `path` is a C string, and the call returns a new descriptor.
    let tree =
        unsafe { check_new_fd(invoke_with_cookie(libc::SYS_open_tree, [fd, path, flags, 0, 0])) }?;
    set_attributes(tree.as_fd(), attributes, recursive)?;
    Ok(tree)
}

/// Makes `mount` read-only, but no mount under it.
pub fn remount_read_only(mount: BorrowedFd) -> Result<()> {
    set_attributes(mount, libc::MOUNT_ATTR_RDONLY, libc::AT_EMPTY_PATH as usize)
}

fn set_attributes(mount: BorrowedFd, attr_set: u64, flags: usize) -> Result<()> {
    let (fd, path) = to_path_arguments(mount);
    let change =
        libc::mount_attr { attr_set, attr_clr: 0, propagation: libc::MS_PRIVATE, userns_fd: 0 };
    let arguments = [fd, path, flags, &raw const change as usize, size_of_val(&change)];
    // SAFETY: `path` is a C string, and `change` has the size given.
    check_return(unsafe { invoke_with_cookie(libc::SYS_mount_setattr, arguments) }).map(drop)
}

/// Changes `options` of the file system whose root is `mount`.
pub fn reconfigure_filesystem(mount: BorrowedFd, options: &[(&CStr, CString)]) -> Result<()> {
    const FSPICK_CLOEXEC_AND_EMPTY_PATH: usize = 0x1 | 0x8;
    const FSCONFIG_CMD_RECONFIGURE: usize = 7;
    let (fd, path) = to_path_arguments(mount);
    let arguments = [fd, path, FSPICK_CLOEXEC_AND_EMPTY_PATH, 0, 0];
    // SAFETY: `path` is a C string, and the call returns a new descriptor.
    let context = unsafe { check_new_fd(invoke_with_cookie(libc::SYS_fspick, arguments)) }?;
    configure_context(context.as_fd(), options, FSCONFIG_CMD_RECONFIGURE)
}

/// Sets `options` on a file system `context`, and then runs `final_command` on it. An option with
/// an empty value is a flag.
fn configure_context(
    context: BorrowedFd,
    options: &[(&CStr, CString)],
    final_command: usize,
) -> Result<()> {
    const FSCONFIG_SET_FLAG: usize = 0;
    const FSCONFIG_SET_STRING: usize = 1;
    let settings = options.iter().map(|(key, value)| match value.is_empty() {
        true => (FSCONFIG_SET_FLAG, key.as_ptr() as usize, 0),
        false => (FSCONFIG_SET_STRING, key.as_ptr() as usize, value.as_ptr() as usize),
    });
    for (command, key, value) in settings.chain([(final_command, 0, 0)]) {
        let arguments = [context.as_raw_fd() as usize, command, key, value, 0];
        // SAFETY: `key` and `value` are C strings, or null where the command takes none.
        check_return(unsafe { invoke_with_cookie(libc::SYS_fsconfig, arguments) })?;
    }
    Ok(())
}

/// Mounts the detached `tree` on `target`.
pub fn attach(tree: BorrowedFd, target: BorrowedFd) -> Result<()> {
    let (from_fd, from_path) = to_path_arguments(tree);
    let (to_fd, to_path) = to_path_arguments(target);
    let flags = (libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_EMPTY_PATH) as usize;
    let arguments = [from_fd, from_path, to_fd, to_path, flags];
    // SAFETY: both paths are C strings.
    check_return(unsafe { invoke_with_cookie(libc::SYS_move_mount, arguments) }).map(drop)
}

/// Creates a detached mount of a FUSE file system that is served on `device`. Only processes with
/// this one's uid and gid can use it.
pub fn create_fuse_mount(device: BorrowedFd) -> Result<OwnedFd> {
    let options = [
        (c"fd", device.as_raw_fd().to_string()),
        (c"rootmode", "40000".into()),
        (c"user_id", rustix::process::geteuid().as_raw().to_string()),
        (c"group_id", rustix::process::getegid().as_raw().to_string()),
    ];
    let options = options.map(|(key, value)| (key, super::file::to_c_path(value)));
    create_filesystem(c"fuse", &options, libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV)
}

/// Creates a detached mount, with `attributes`, of a new file system.
pub fn create_filesystem(
    filesystem_type: &CStr,
    options: &[(&CStr, CString)],
    attributes: u64,
) -> Result<OwnedFd> {
    const CLOEXEC: usize = 1;
    const FSCONFIG_CMD_CREATE: usize = 6;
    let arguments = [filesystem_type.as_ptr() as usize, CLOEXEC, 0, 0, 0];
    // SAFETY: the first argument is a C string, and the call returns a new descriptor.
    let context = unsafe { check_new_fd(invoke_with_cookie(libc::SYS_fsopen, arguments)) }?;
    configure_context(context.as_fd(), options, FSCONFIG_CMD_CREATE)?;
    let arguments = [context.as_raw_fd() as usize, CLOEXEC, attributes as usize, 0, 0];
    // SAFETY: the call takes no pointer, and returns a new descriptor.
    unsafe { check_new_fd(invoke_with_cookie(libc::SYS_fsmount, arguments)) }
}
