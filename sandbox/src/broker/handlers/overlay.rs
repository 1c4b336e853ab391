//! The system calls that the broker intercepts for an overlay: renames, and under a size limit the
//! calls that use disk space. No rule on paths depends on these handlers.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use libc::*;
use ravelin_proto::denial::Operation;
use ravelin_sys::procfs::Status;
use ravelin_sys::tree::BLOCK_BYTES;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Stat};
use rustix::io::Result;

use crate::broker::filesystem_lock::lock_filesystem;
use crate::broker::link_cache::MagicLink;
use crate::broker::notification::{Notification, PathArgument};
use crate::broker::path_lock::{LockMode, lock_paths};
use crate::broker::resolve::{DirectoryEntry, PathResolver};
use crate::broker::response::{SUCCESS, SyscallResponse};
use crate::overlay::{SizeLimit, is_on_overlayfs, rename_entry};

/// The maximum number of bytes that one call moves out of a pipe of the default size.
const PIPE_BYTES: u64 = 64 << 10;
const MAX_IOVECS: usize = 1024;

fn resolve_entry(notification: &Notification, argument: PathArgument) -> Option<DirectoryEntry> {
    let path = notification.read_c_string(argument.address).ok()?;
    PathResolver(notification).resolve_entry(Operation::Rename, argument.directory_fd, path).ok()
}

/// Performs a rename that moves a directory of an overlay, and leaves any other to the kernel.
pub fn rename_directory(
    notification: &Notification,
    source: PathArgument,
    destination: PathArgument,
    flags: i32,
) -> Result<SyscallResponse> {
    let flags = RenameFlags::from_bits_retain(flags as u32);
    let is_directory = |entry: &DirectoryEntry| entry.get_file_type() == Some(FileType::Directory);
    let source = resolve_entry(notification, source).filter(|source| {
        (flags.contains(RenameFlags::EXCHANGE) || is_directory(source))
            && is_on_overlayfs(&source.directory)
    });
    let Some(source) = source else { return Ok(SyscallResponse::Continue) };
    let Some(destination) = resolve_entry(notification, destination) else {
        return Ok(SyscallResponse::Continue);
    };
    let _guard = lock_filesystem(&source)?;
    lock_paths(LockMode::Exclusive);
    let [source_name, destination_name] =
        [&source, &destination].map(|entry| OsStr::from_bytes(&entry.file_name));
    rename_entry(&source.directory, source_name, &destination.directory, destination_name, flags)
        .map(|()| SUCCESS)
}

/// How a system call uses disk space.
enum SpaceUse {
    /// It may create this entry.
    Entry(PathArgument),
    /// It writes `length` bytes to `fd`, at `offset` or else at the descriptor's position.
    Write {
        fd: i32,
        offset: Option<u64>,
        length: u64,
    },
    /// It sets the length of the file at this path.
    Truncate(PathArgument, u64),
    None,
}

/// Reserves the space that `notification` needs under a size limit. Returns whether the kernel is to
/// execute it, because no other category of the broker has a handler for it.
pub fn reserve_space(notification: &Notification) -> Result<bool> {
    let limit = notification.checker.overlay.and_then(|overlay| overlay.size_limit.as_ref());
    let Some(limit) = limit else { return Ok(false) };
    let brokered = notification.rules.brokered;
    match classify_call(notification) {
        SpaceUse::Entry(argument) => {
            let is_new_entry = |entry: DirectoryEntry| {
                entry.get_file_type().is_none() && is_in_overlay(&entry.directory)
            };
            let resolve = || resolve_entry(notification, argument).is_some_and(is_new_entry);
            limit.reserve(BLOCK_BYTES, resolve).map(|()| !brokered.writes)
        }
        SpaceUse::Write { fd, offset, length } => {
            if let Some(status) = find_regular_file(notification, fd).filter(|_| length > 0) {
                let start = offset.unwrap_or_else(|| get_position(notification, fd, &status));
                let open_file = || open_fd(notification, fd);
                reserve_length(limit, &status, start.saturating_add(length), open_file)?;
            }
            Ok(true)
        }
        SpaceUse::Truncate(argument, length) => {
            let path = PathResolver(notification).resolve_argument(Operation::Write, argument, 0);
            if let Ok(file) = path.and_then(|path| path.open_path(true)) {
                reserve_length(limit, &fs::fstat(&file)?, length, || Some(file))?;
            }
            Ok(!brokered.attributes)
        }
        SpaceUse::None => Ok(false),
    }
}

/// Reserves what the file of `status` needs to have at least `length` bytes.
fn reserve_length(
    limit: &SizeLimit,
    status: &Stat,
    length: u64,
    open_file: impl FnOnce() -> Option<OwnedFd>,
) -> Result<()> {
    let count_blocks = |length: u64| length.div_ceil(BLOCK_BYTES).max(1);
    // A measurement does not include an unlinked file.
    let counted_blocks = if status.st_nlink == 0 { 0 } else { count_blocks(status.st_size as u64) };
    match count_blocks(length).saturating_sub(counted_blocks).saturating_mul(BLOCK_BYTES) {
        0 => Ok(()),
        growth => limit.reserve(growth, || open_file().is_some_and(is_in_overlay)),
    }
}

/// Whether `file` is on an overlay, or on the git filter, which writes to one.
fn is_in_overlay(file: impl AsFd) -> bool {
    const FUSE_SUPER_MAGIC: u32 = 0x6573_5546;
    is_on_overlayfs(&file)
        || fs::fstatfs(file).is_ok_and(|filesystem| filesystem.f_type as u32 == FUSE_SUPER_MAGIC)
}

fn format_fd_path(notification: &Notification, fd: i32) -> String {
    MagicLink { thread_id: notification.thread_id, fd }.format_path()
}

fn open_fd(notification: &Notification, fd: i32) -> Option<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    fs::openat(notification.proc_directory, format_fd_path(notification, fd), flags, Mode::empty())
        .ok()
}

/// Returns the status of the target's descriptor `fd`, if that is a regular file.
fn find_regular_file(notification: &Notification, fd: i32) -> Option<Stat> {
    let path = format_fd_path(notification, fd);
    let status = fs::statat(notification.proc_directory, path, AtFlags::empty()).ok()?;
    FileType::from_raw_mode(status.st_mode).is_file().then_some(status)
}

/// Returns the offset of the next transfer on the target's descriptor `fd`.
fn get_position(notification: &Notification, fd: i32, status: &Stat) -> u64 {
    let fdinfo = Status::read_fdinfo(notification.thread_id, fd).ok();
    let is_append = |fdinfo: &Status| {
        fdinfo.get_number("flags", 8).is_ok_and(|flags| flags & O_APPEND as u64 != 0)
    };
    let position =
        fdinfo.filter(|fdinfo| !is_append(fdinfo)).map(|fdinfo| fdinfo.get_number("pos", 10));
    position.and_then(Result::ok).unwrap_or(status.st_size as u64)
}

#[allow(non_upper_case_globals)]
fn classify_call(notification: &Notification) -> SpaceUse {
    let [first, second, third, fourth, fifth, _] = notification.arguments;
    let fd = notification.get_int(0);
    let entry_at = |index: usize| {
        let address = notification.arguments[index + 1];
        SpaceUse::Entry(PathArgument { directory_fd: notification.get_int(index), address })
    };
    let sum_iovecs = || {
        let fields = notification.read_u64_array(second, (third as usize).min(MAX_IOVECS) * 2);
        fields
            .iter()
            .flatten()
            .skip(1)
            .step_by(2)
            .fold(0, |sum: u64, length| sum.saturating_add(*length))
    };
    let read_offset =
        |address| notification.read_u64_array(address, 1).ok().map(|values| values[0]);
    // Programs pass a huge length to mean all of the source.
    let limit_length = |source_fd, offset_address, length: u64| {
        let get_remainder = |status: Stat| {
            let start = read_offset(offset_address)
                .unwrap_or_else(|| get_position(notification, source_fd, &status));
            (status.st_size as u64).saturating_sub(start)
        };
        length.min(find_regular_file(notification, source_fd).map_or(PIPE_BYTES, get_remainder))
    };
    // An offset of -1 selects the descriptor's position.
    let offset = Some(fourth).filter(|offset| *offset as i64 >= 0);
    match notification.syscall_number {
        SYS_write => SpaceUse::Write { fd, offset: None, length: third },
        SYS_writev => SpaceUse::Write { fd, offset: None, length: sum_iovecs() },
        SYS_pwrite64 => SpaceUse::Write { fd, offset, length: third },
        SYS_pwritev | SYS_pwritev2 => SpaceUse::Write { fd, offset, length: sum_iovecs() },
        SYS_ftruncate => SpaceUse::Write { fd, offset: Some(0), length: second },
        SYS_fallocate => SpaceUse::Write { fd, offset: Some(third), length: fourth },
        SYS_sendfile => {
            let length = limit_length(notification.get_int(1), third, fourth);
            SpaceUse::Write { fd, offset: None, length }
        }
        SYS_copy_file_range | SYS_splice => SpaceUse::Write {
            fd: notification.get_int(2),
            offset: read_offset(fourth),
            length: limit_length(fd, second, fifth),
        },
        SYS_truncate => SpaceUse::Truncate(PathArgument::relative_to_cwd(first), second),
        SYS_openat if notification.get_int(2) & (O_CREAT | O_PATH) == O_CREAT => entry_at(0),
        SYS_mkdirat | SYS_mknodat => entry_at(0),
        SYS_symlinkat => entry_at(1),
        _ => classify_legacy_call(notification),
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(non_upper_case_globals)]
fn classify_legacy_call(notification: &Notification) -> SpaceUse {
    let entry = |index: usize| {
        SpaceUse::Entry(PathArgument::relative_to_cwd(notification.arguments[index]))
    };
    match notification.syscall_number {
        SYS_open if notification.get_int(1) & (O_CREAT | O_PATH) == O_CREAT => entry(0),
        SYS_creat | SYS_mkdir | SYS_mknod => entry(0),
        SYS_symlink => entry(1),
        _ => SpaceUse::None,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn classify_legacy_call(_: &Notification) -> SpaceUse {
    SpaceUse::None
}
