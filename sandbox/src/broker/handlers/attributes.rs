//! Changes a file's mode, owner, times and length for a command, and accesses its extended attributes.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::{format_proc_fd_path, truncate};
use ravelin_sys::notify::write_memory;
use rustix::fs::{self, AtFlags, CWD, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use crate::broker::checker::AccessChecker;
use crate::broker::notification::{Notification, PathArgument};
use crate::broker::resolve::PathResolver;
use crate::broker::response::{SUCCESS, SyscallResponse};
use crate::broker::target_limits::check_file_size_limit;

/// The kernel's limit on the value of an extended attribute.
const MAX_XATTR_SIZE: u64 = 64 << 10;

/// How a system call identifies its file.
#[derive(Clone, Copy)]
pub enum FileArgument {
    Fd(i32),
    /// A path, and `AT_` flags.
    Path(PathArgument, i32),
}

/// The C type in which a system call takes the access and modification times.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub enum TimeFormat {
    Utimbuf,
    Timeval,
    Timespec,
}

const OPERATION: Operation = Operation::ChangeAttributes;

/// A file whose attributes the target may change.
struct CheckedFile {
    checker: &'static AccessChecker,
    file: OwnedFd,
    path: PathBuf,
}

impl CheckedFile {
    /// Calls `modify` with a path that can refer only to this file.
    fn modify(self, modify: impl FnOnce(&str) -> Result<()>) -> Result<SyscallResponse> {
        let result = modify(&format_proc_fd_path(self.file.as_fd()));
        self.checker.record_if_ungranted(OPERATION, &self.path, Access::Write, result)?;
        Ok(SUCCESS)
    }
}

/// Opens the file of `argument`, and checks that it may be modified.
fn check_file(notification: &Notification, argument: FileArgument) -> Result<CheckedFile> {
    let checker = notification.checker;
    let resolver = PathResolver(notification);
    let (resolved, at_flags) = match argument {
        FileArgument::Fd(..0) => return Err(Errno::BADF),
        FileArgument::Fd(fd) if notification.is_path_fd(fd) => return Err(Errno::BADF),
        FileArgument::Fd(fd) => (resolver.resolve_fd(fd)?, 0),
        FileArgument::Path(_, at_flags)
            if at_flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 =>
        {
            return Err(Errno::INVAL);
        }
        FileArgument::Path(path, at_flags) => {
            (resolver.resolve_argument(OPERATION, path, at_flags)?, at_flags)
        }
    };
    let file = resolved.open_path(at_flags & libc::AT_SYMLINK_NOFOLLOW == 0)?;
    let stat = fs::fstat(&file)?;
    let path = &resolved.path;
    // No rule applies to a pipe, a socket or an unlinked file.
    if path.is_absolute() && stat.st_nlink > 0 {
        checker.check_modification(OPERATION, path)?;
        checker.check_protected_attributes(path, false)?;
        // A stream is on the host's mount, which is not read-only.
        if checker.is_protected_stream(&stat)
            && !checker.path_rules().is_granted(path, Access::Write)
        {
            return Err(checker.deny(OPERATION, path, Access::Write, None));
        }
    }
    Ok(CheckedFile { checker, file, path: resolved.path })
}

pub fn set_mode(
    notification: &Notification,
    file: FileArgument,
    mode: u64,
) -> Result<SyscallResponse> {
    check_file(notification, file)?.modify(|path| fs::chmod(path, Mode::from_raw_mode(mode as u32)))
}

pub fn set_owner(
    notification: &Notification,
    file: FileArgument,
    uid: u64,
    gid: u64,
) -> Result<SyscallResponse> {
    // An id of -1 leaves the current one.
    let decode_id = |id| Some(id as u32).filter(|id| *id != u32::MAX);
    check_file(notification, file)?.modify(|path| {
        fs::chown(path, decode_id(uid).map(Uid::from_raw), decode_id(gid).map(Gid::from_raw))
    })
}

pub fn set_length(
    notification: &Notification,
    file: FileArgument,
    length: u64,
) -> Result<SyscallResponse> {
    let checked = check_file(notification, file)?;
    checked.checker.check_protected_attributes(&checked.path, true)?;
    let stat = fs::fstat(&checked.file)?;
    let is_extension =
        fs::FileType::from_raw_mode(stat.st_mode).is_file() && length as i64 > stat.st_size;
    let thread_id = notification.thread_id;
    // This waits for a lease, and for the file's blocks to be freed.
    Ok(SyscallResponse::Blocking(Box::new(move || {
        checked.modify(|path| {
            if is_extension {
                fs::access(path, fs::Access::WRITE_OK)?;
                check_file_size_limit(thread_id, length)?;
            }
            truncate(path, length as i64)
        })
    })))
}

/// Reads the two times at `address`, where null means the current time.
fn read_times(notification: &Notification, address: u64, format: TimeFormat) -> Result<Timestamps> {
    let to_timespec = |seconds: u64, nanoseconds: u64| Timespec {
        tv_sec: seconds as i64,
        tv_nsec: nanoseconds as i64,
    };
    let read_pairs = |nanoseconds_per_unit: u64| -> Result<Vec<_>> {
        let fields = notification.read_u64_array(address, 4)?;
        let convert_pair =
            |pair: &[u64]| to_timespec(pair[0], pair[1].saturating_mul(nanoseconds_per_unit));
        Ok(fields.chunks(2).map(convert_pair).collect())
    };
    let times = match format {
        _ if address == 0 => vec![to_timespec(0, fs::UTIME_NOW as u64); 2],
        TimeFormat::Utimbuf => {
            let fields = notification.read_u64_array(address, 2)?;
            fields.into_iter().map(|seconds| to_timespec(seconds, 0)).collect()
        }
        TimeFormat::Timeval => read_pairs(1000)?,
        TimeFormat::Timespec => read_pairs(1)?,
    };
    Ok(Timestamps { last_access: times[0], last_modification: times[1] })
}

pub fn set_times(
    notification: &Notification,
    file: FileArgument,
    address: u64,
    format: TimeFormat,
) -> Result<SyscallResponse> {
    let times = read_times(notification, address, format)?;
    check_file(notification, file)?
        .modify(|path| fs::utimensat(CWD, path, &times, AtFlags::empty()))
}

pub fn set_xattr(notification: &Notification, file: FileArgument) -> Result<SyscallResponse> {
    let [_, name_address, value_address, length, flags, _] = notification.arguments;
    if length > MAX_XATTR_SIZE {
        return Err(Errno::TOOBIG);
    }
    let name = notification.read_c_string(name_address)?;
    let value = notification.read_bytes(value_address, length as usize)?;
    let flags = XattrFlags::from_bits_retain(flags as u32);
    check_file(notification, file)?.modify(|path| fs::setxattr(path, name, &value, flags))
}

/// Whether the extended attribute `name` is a security label or an ACL. `ls -l` reads those of every
/// file, and they are no more secret than its mode.
fn is_public_xattr(name: &[u8]) -> bool {
    name.starts_with(b"security.") || name.starts_with(b"system.")
}

/// Handles `listxattr`. The list for a denied file has only its public attributes.
pub fn list_xattrs(notification: &Notification, at_flags: i32) -> Result<SyscallResponse> {
    let [path_address, buffer_address, capacity, ..] = notification.arguments;
    let checker = notification.checker;
    let argument = PathArgument::relative_to_cwd(path_address);
    let resolved =
        PathResolver(notification).resolve_argument(Operation::Read, argument, at_flags)?;
    let file = resolved.open_path(at_flags == 0)?;
    let restriction = checker.path_rules().evaluate_path(&resolved.path).restriction;
    let is_denied = restriction.is_some_and(|restriction| restriction.denies_read())
        || checker.is_outside_plan(&resolved.path);
    let mut buffer = Vec::with_capacity(MAX_XATTR_SIZE as usize);
    fs::listxattr(format_proc_fd_path(file.as_fd()), rustix::buffer::spare_capacity(&mut buffer))?;
    let names = buffer.split_inclusive(|byte| *byte == 0);
    let list = Vec::from_iter(names.filter(|name| !is_denied || is_public_xattr(name))).concat();
    match capacity {
        0 => {}
        _ if capacity < list.len() as u64 => return Err(Errno::RANGE),
        _ => write_memory(notification.thread_id, buffer_address, &list)?,
    }
    Ok(SyscallResponse::Value(list.len() as i64))
}

pub fn get_xattr(notification: &Notification, at_flags: i32) -> Result<SyscallResponse> {
    let [path_address, name_address, buffer_address, capacity, ..] = notification.arguments;
    let argument = PathArgument::relative_to_cwd(path_address);
    let resolved =
        PathResolver(notification).resolve_argument(Operation::Read, argument, at_flags)?;
    let file = resolved.open_path(at_flags == 0)?;
    let name = notification.read_c_string(name_address)?;
    if !is_public_xattr(&name) {
        notification.checker.check_access(Operation::Read, &resolved.path, Access::Read)?;
    }
    let mut value = vec![0; capacity.min(MAX_XATTR_SIZE) as usize];
    let length = fs::getxattr(format_proc_fd_path(file.as_fd()), name, &mut value[..])?;
    value.truncate(length);
    write_memory(notification.thread_id, buffer_address, &value)?;
    Ok(SyscallResponse::Value(length as i64))
}

pub fn remove_xattr(notification: &Notification, file: FileArgument) -> Result<SyscallResponse> {
    let name = notification.read_c_string(notification.arguments[1])?;
    check_file(notification, file)?.modify(|path| fs::removexattr(path, name))
}
