//! Creates, renames and removes directory entries for a command.
//!
//! Restrictions attach to paths, so no operation may change which file a restricted path refers to.
//! A directory cannot be renamed to where different restrictions would apply inside it, and no
//! symlink can be created or removed at an ancestor of a restricted path.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use ravelin_policy::matcher::{MatchState, equals_ignoring_case};
use ravelin_policy::path_rules::Restriction;
use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::{format_proc_fd_path, open_path_no_symlinks};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, RenameFlags};
use rustix::io::{Errno, Result};

use crate::broker::checker::AccessChecker;
use crate::broker::directory_lock::lock_for_rename;
use crate::broker::filesystem_lock::lock_filesystem;
use crate::broker::notification::{Notification, PathArgument};
use crate::broker::path_lock::{LockMode, lock_paths};
use crate::broker::resolve::{DirectoryEntry, PathResolver};
use crate::broker::response::{SUCCESS, SyscallResponse, is_slow_to_free};
use crate::protection::{Disposition, NewFile};

fn resolve_entry(
    notification: &Notification,
    operation: Operation,
    argument: PathArgument,
) -> Result<DirectoryEntry> {
    let path = notification.read_c_string(argument.address)?;
    PathResolver(notification).resolve_entry(operation, argument.directory_fd, path)
}

/// Checks that `entry` may be created. `EEXIST` takes precedence, as `mkdir -p` requires.
pub fn check_new_entry(checker: &AccessChecker, entry: &DirectoryEntry) -> Result<MatchState> {
    match entry.get_file_type() {
        Some(_) => Err(Errno::EXIST),
        None => checker.check_modification(Operation::Create, &entry.path),
    }
}

/// Checks that `entry` may be renamed or removed. `ENOENT` takes precedence, as `rm -f` requires.
fn check_existing_entry(
    checker: &AccessChecker,
    operation: Operation,
    entry: &DirectoryEntry,
) -> Result<MatchState> {
    fs::statat(&entry.directory, &entry.file_name, AtFlags::SYMLINK_NOFOLLOW)?;
    checker.check_modification(operation, &entry.path)
}

fn deny_protected_ancestor(
    checker: &AccessChecker,
    operation: Operation,
    entry: &DirectoryEntry,
) -> Errno {
    checker.deny(operation, &entry.path, Access::Write, Some(&Restriction::ProtectedAncestor))
}

/// Converts the `result` of an operation on `entry`, and records a missing grant.
fn build_response(
    checker: &AccessChecker,
    operation: Operation,
    entry: &DirectoryEntry,
    result: Result<()>,
) -> Result<SyscallResponse> {
    checker.record_if_ungranted(operation, &entry.path, Access::Write, result).map(|()| SUCCESS)
}

/// Calls `unlink`, which removes or replaces `entry`. If that frees a large file, a dedicated thread
/// frees it.
fn unlink_with_deferred_free(
    entry: &DirectoryEntry,
    unlink: impl FnOnce() -> Result<SyscallResponse>,
) -> Result<SyscallResponse> {
    let stat = fs::statat(&entry.directory, &entry.file_name, AtFlags::SYMLINK_NOFOLLOW);
    let last_reference = stat
        .is_ok_and(|stat| is_slow_to_free(&stat))
        .then(|| open_path_no_symlinks(&entry.directory, &entry.file_name));
    let response = unlink()?;
    let Some(Ok(file)) = last_reference else { return Ok(response) };
    Ok(SyscallResponse::Blocking(Box::new(move || {
        drop(file);
        Ok(SUCCESS)
    })))
}

/// Creates `entry` as a hard link to `file`.
fn link_file(file: &OwnedFd, entry: &DirectoryEntry) -> Result<()> {
    let path = format_proc_fd_path(file.as_fd());
    fs::linkat(CWD, path, &entry.directory, &entry.file_name, AtFlags::SYMLINK_FOLLOW)
}

/// Checks the new entry `argument`, and calls `create` for it.
fn create_entry(
    notification: &Notification,
    argument: PathArgument,
    is_symlink: bool,
    create: impl FnOnce(&DirectoryEntry) -> Result<()>,
) -> Result<SyscallResponse> {
    let checker = notification.checker;
    let entry = resolve_entry(notification, Operation::Create, argument)?;
    let _guard = lock_filesystem(&entry)?;
    if check_new_entry(checker, &entry)?.is_pattern_prefix && is_symlink {
        return Err(deny_protected_ancestor(checker, Operation::Create, &entry));
    }
    build_response(checker, Operation::Create, &entry, create(&entry))
}

pub fn create_directory(
    notification: &Notification,
    argument: PathArgument,
    mode: u64,
) -> Result<SyscallResponse> {
    notification.copy_umask()?;
    create_entry(notification, argument, false, |entry| {
        notification.checker.check_protected_creation(entry, NewFile::Directory)?;
        fs::mkdirat(&entry.directory, &entry.file_name, Mode::from_raw_mode(mode as u32))
    })
}

pub fn create_node(
    notification: &Notification,
    argument: PathArgument,
    mode: u64,
    device: u64,
) -> Result<SyscallResponse> {
    notification.copy_umask()?;
    let file_type = match mode as u32 & libc::S_IFMT {
        0 => FileType::RegularFile,
        type_bits => FileType::from_raw_mode(type_bits),
    };
    let mode = Mode::from_raw_mode(mode as u32);
    let device = device & u64::from(u32::MAX);
    create_entry(notification, argument, false, |entry| {
        notification.checker.check_protected_creation(entry, NewFile::Special)?;
        fs::mknodat(&entry.directory, &entry.file_name, file_type, mode, device)
    })
}

pub fn create_symlink(
    notification: &Notification,
    contents_address: u64,
    argument: PathArgument,
) -> Result<SyscallResponse> {
    let contents = notification.read_c_string(contents_address)?;
    create_entry(notification, argument, true, |entry| {
        let new_file = NewFile::Symlink(OsStr::from_bytes(&contents));
        notification.checker.check_protected_creation(entry, new_file)?;
        fs::symlinkat(contents, &entry.directory, &entry.file_name)
    })
}

pub fn create_hard_link(
    notification: &Notification,
    source: PathArgument,
    destination: PathArgument,
    flags: i32,
) -> Result<SyscallResponse> {
    if flags & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    let follows_symlink = flags & libc::AT_SYMLINK_FOLLOW != 0;
    let at_flags = if follows_symlink { flags } else { flags | libc::AT_SYMLINK_NOFOLLOW };
    let source = PathResolver(notification).resolve_argument(Operation::Link, source, at_flags)?;
    let file = source.open_path(follows_symlink)?;
    notification.checker.check_access(Operation::Link, &source.path, Access::Write)?;
    let file_type = FileType::from_raw_mode(fs::fstat(&file)?.st_mode);
    create_entry(notification, destination, file_type.is_symlink(), |entry| {
        notification.checker.check_protected_link(&source.path, &entry.path, file_type)?;
        link_file(&file, entry)
    })
}

pub fn remove_entry(
    notification: &Notification,
    argument: PathArgument,
    flags: i32,
) -> Result<SyscallResponse> {
    let checker = notification.checker;
    let entry = resolve_entry(notification, Operation::Remove, argument)?;
    let _guard = lock_filesystem(&entry)?;
    if check_existing_entry(checker, Operation::Remove, &entry)?.is_pattern_prefix
        && entry.get_file_type() == Some(FileType::Symlink)
    {
        return Err(deny_protected_ancestor(checker, Operation::Remove, &entry));
    }
    if checker.remove_protected_entry(&entry)? == Disposition::Done {
        return Ok(SUCCESS);
    }
    let flags = AtFlags::from_bits_retain(flags as u32);
    let is_directory = flags.contains(AtFlags::REMOVEDIR);
    let _locks =
        is_directory.then(|| lock_for_rename(checker.path_rules(), &[&entry])).transpose()?;
    unlink_with_deferred_free(&entry, || {
        let result = fs::unlinkat(&entry.directory, &entry.file_name, flags);
        build_response(checker, Operation::Remove, &entry, result)
    })
}

pub fn rename_entry(
    notification: &Notification,
    source: PathArgument,
    destination: PathArgument,
    flags: i32,
) -> Result<SyscallResponse> {
    let checker = notification.checker;
    let source = resolve_entry(notification, Operation::Rename, source)?;
    let destination = resolve_entry(notification, Operation::Rename, destination)?;
    let _guard = lock_filesystem(&source)?;
    let source_state = check_existing_entry(checker, Operation::Rename, &source)?;
    let destination_state = checker.check_modification(Operation::Rename, &destination.path)?;
    let flags = RenameFlags::from_bits_retain(flags as u32);
    let entries = [&source, &destination];
    let involves = |file_type| entries.iter().any(|entry| entry.get_file_type() == Some(file_type));
    let protected_ancestor = [(&source, &source_state), (&destination, &destination_state)]
        .into_iter()
        .find_map(|(entry, state)| state.is_pattern_prefix.then_some(entry));
    // Patterns ignore letter case, but git and symlinks look a name up exactly.
    let changes_case = protected_ancestor.is_some()
        && source.path.as_os_str() != destination.path.as_os_str()
        && equals_ignoring_case(&source.path, &destination.path);
    let changes_restrictions = changes_case || source_state != destination_state;
    if let Some(entry) = protected_ancestor
        && (involves(FileType::Symlink) || changes_restrictions && involves(FileType::Directory))
    {
        return Err(deny_protected_ancestor(checker, Operation::Rename, entry));
    }
    // Relative patterns apply under a grant's path, so that path must not change.
    if let Some(entry) =
        entries.into_iter().find(|entry| checker.path_rules().is_ancestor_of_grant(&entry.path))
    {
        return Err(deny_protected_ancestor(checker, Operation::Rename, entry));
    }
    if checker.rename_protected_entry(&source, &destination, flags)? == Disposition::Done {
        return Ok(SUCCESS);
    }
    if changes_restrictions {
        let result = rename_by_link(&source, &destination, flags);
        return build_response(checker, Operation::Rename, &source, result);
    }
    let _locks = lock_for_rename(checker.path_rules(), &entries)?;
    if flags.contains(RenameFlags::EXCHANGE) || source.get_file_type() == Some(FileType::Directory)
    {
        lock_paths(LockMode::Exclusive);
    }
    unlink_with_deferred_free(&destination, || {
        let result = crate::overlay::rename_entry(
            &source.directory,
            OsStr::from_bytes(&source.file_name),
            &destination.directory,
            OsStr::from_bytes(&destination.file_name),
            flags,
        );
        build_response(checker, Operation::Rename, &destination, result)
    })
}

/// Renames a file by `link` and `unlink`. Another sandbox could replace it with a directory after
/// the check, but a directory cannot be linked. Fails with `EXDEV` if the link does, upon which
/// programs copy the file.
fn rename_by_link(
    source: &DirectoryEntry,
    destination: &DirectoryEntry,
    flags: RenameFlags,
) -> Result<()> {
    let file =
        open_path_no_symlinks(&source.directory, &source.file_name).map_err(|_| Errno::XDEV)?;
    if !(flags - RenameFlags::NOREPLACE).is_empty() || link_file(&file, destination).is_err() {
        return Err(Errno::XDEV);
    }
    let result = fs::unlinkat(&source.directory, &source.file_name, AtFlags::empty());
    if result.is_err() {
        fs::unlinkat(&destination.directory, &destination.file_name, AtFlags::empty())?;
    }
    result
}
