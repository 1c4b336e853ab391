//! Opens files for a command.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ravelin_policy::base_paths::TEMPORARY_DIRECTORIES;
use ravelin_policy::matcher::hash_bytes;
use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::format_proc_fd_path;
use ravelin_sys::procfs::{Stat, Status};
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::terminal::is_foreign_pty;
use crate::broker::checker::AccessChecker;
use crate::broker::empty_file::open_empty_file;
use crate::broker::exec::arguments::snapshot_arguments;
use crate::broker::notification::{Notification, PathArgument};
use crate::broker::proc_path::{is_in_proc, parse_thread_id};
use crate::broker::protection::TODO_LIST_NAME;
use crate::broker::resolve::{PathResolver, ResolvedPath, UnresolvedPath};
use crate::broker::response::{SyscallResponse, is_slow_to_free};
use crate::broker::target_limits::check_fd_limit;

/// `open` ignores any other flag, but `openat2` would reject it.
const VALID_OPEN_FLAGS: i32 = 0o37777703 & !libc::O_PATH;
/// The major and minor numbers of `/dev/tty`.
const CONTROLLING_TERMINAL: (u32, u32) = (5, 0);

#[derive(Clone, Copy)]
struct OpenOptions {
    flags: OFlags,
    mode: Mode,
}

impl OpenOptions {
    fn new(flags: i32, mode: u64) -> Self {
        let flags = OFlags::from_bits_retain((flags & VALID_OPEN_FLAGS) as u32);
        let mut options = Self { flags, mode: Mode::empty() };
        if options.may_create() {
            options.mode = Mode::from_raw_mode(mode as u32 & 0o7777);
        }
        options
    }

    fn may_create(self) -> bool {
        self.flags.contains(OFlags::CREATE) || self.flags.contains(OFlags::TMPFILE)
    }

    fn follows_symlink(self) -> bool {
        !self.flags.contains(OFlags::NOFOLLOW)
            && !self.flags.contains(OFlags::CREATE | OFlags::EXCL)
    }

    fn get_access(self) -> Access {
        let write_flags = OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC;
        if self.flags.intersects(write_flags) { Access::Write } else { Access::Read }
    }

    /// Returns the operation that a denial of this open of `path` reports.
    fn get_operation(self, path: &Path) -> Operation {
        match self.get_access() {
            Access::Read => Operation::Read,
            _ if self.flags.contains(OFlags::CREATE) && !path.exists() => Operation::Create,
            _ => Operation::Write,
        }
    }

    fn build_response(self, file: OwnedFd, file_name: &[u8]) -> SyscallResponse {
        SyscallResponse::File { file, flags: self.flags, file_name_hash: hash_bytes(file_name) }
    }
}

pub fn open_file(
    notification: &Notification,
    argument: PathArgument,
    flags: i32,
    mode: u64,
) -> Result<SyscallResponse> {
    let checker = notification.checker;
    let resolver = PathResolver(notification);
    let options = OpenOptions::new(flags, mode);
    let path = notification.read_c_string(argument.address)?;
    let brokered = notification.rules.brokered;
    if !brokered.writes {
        return observe_open(notification, options, path);
    }
    if !brokered.reads
        && options.get_access() == Access::Read
        && !path.ends_with(TODO_LIST_NAME.as_bytes())
    {
        return Ok(SyscallResponse::Continue);
    }
    let unresolved = resolver.attach_base(argument.directory_fd, path)?;
    // The descriptor is installed last, and a call that fails then must have had no effect.
    if options.may_create() || options.flags.contains(OFlags::TRUNC) {
        check_fd_limit(notification.thread_id, &notification.copy_umask()?)?;
    }
    let is_restricted = |path: &Path| {
        checker.path_rules().evaluate_path(path).restriction.is_some()
            || checker.is_outside_plan(path)
    };
    // The fast path: an unrestricted path with no symlink.
    if let Some(resolved) = unresolved.resolve_lexically()
        && !is_restricted(&resolved.path)
    {
        match open_unless_foreign_pty(notification, options, resolved) {
            Err(Errno::LOOP) => {}
            response => return response,
        }
    }
    let lexical_path = unresolved.base.join(OsStr::from_bytes(&unresolved.path));
    let operation = options.get_operation(&lexical_path);
    let resolved = match options.get_access() {
        Access::Read => {
            resolver.resolve_unless_masked(operation, &unresolved, options.follows_symlink())?
        }
        _ => Some(resolver.resolve(operation, &unresolved, options.follows_symlink())?),
    };
    let Some(resolved) = resolved else {
        return Ok(options.build_response(open_empty_file(options.flags)?, b""));
    };
    // Programs probe for optional configuration files, and fail on any error but `ENOENT`.
    let is_missing =
        || resolved.file.is_none() && fs::lstat(&resolved.path).err() == Some(Errno::NOENT);
    if !options.may_create() && is_restricted(&resolved.path) && is_missing() {
        return Err(Errno::NOENT);
    }
    let operation = options.get_operation(&resolved.path);
    let stream = resolved.target_fd.and_then(|fd| copy_equivalent_fd(notification, fd, options));
    match stream {
        Some(_) => checker.check_restrictions(operation, &resolved.path, options.get_access())?,
        None => checker.check_access(operation, &resolved.path, options.get_access())?,
    };
    match (open_unless_foreign_pty(notification, options, resolved), stream) {
        // Landlock denies reopening a stream that is newer than its ruleset.
        (Err(Errno::ACCESS), Some(stream)) => Ok(options.build_response(stream, b"")),
        (response, _) => response,
    }
}

/// Handles an open that Landlock checks. It records a denial in a directory that other backends make
/// private, and opens the command's own pseudoterminal, which Landlock cannot tell from others.
fn observe_open(
    notification: &Notification,
    options: OpenOptions,
    path: Vec<u8>,
) -> Result<SyscallResponse> {
    let checker = notification.checker;
    let is_absolute = path.starts_with(b"/");
    let resolved =
        UnresolvedPath { base: "/".into(), path }.resolve_lexically().filter(|resolved| {
            is_absolute
                && !checker.path_rules().is_granted(&resolved.path, Access::Write)
                && !checker.plan.filesystem().is_private(&resolved.path)
        });
    let Some(resolved) = resolved else { return Ok(SyscallResponse::Continue) };
    if resolved.path.parent() == Some(Path::new("/dev/pts")) {
        return open_unless_foreign_pty(notification, options, resolved);
    }
    if options.may_create()
        && TEMPORARY_DIRECTORIES.iter().any(|directory| resolved.path.starts_with(directory))
    {
        checker.deny(Operation::Create, &resolved.path, Access::Write, None);
    }
    Ok(SyscallResponse::Continue)
}

/// Opens the checked path `resolved`. Landlock lets the broker open the user's other terminals too.
fn open_unless_foreign_pty(
    notification: &Notification,
    options: OpenOptions,
    resolved: ResolvedPath,
) -> Result<SyscallResponse> {
    let checker = notification.checker;
    let devpts = Path::new("/dev/pts");
    let is_granted = || {
        let is_slave_path = resolved.path.starts_with(devpts);
        let path = if is_slave_path { &resolved.path } else { devpts };
        checker.plan.filesystem().is_granted(path)
            && checker.path_rules().is_granted(path, options.get_access())
    };
    let needs_check = notification.rules.brokered.terminals && !is_granted();
    let response = open_by_file_type(notification, options, resolved)?;
    match &response {
        SyscallResponse::File { file, .. }
            if needs_check && is_foreign_pty(notification, file.as_fd())? =>
        {
            Err(checker.deny(Operation::Write, devpts, Access::Write, None))
        }
        _ => Ok(response),
    }
}

/// Opens the checked path `resolved`. A FIFO or a leased file may block, and `/dev/tty` depends on
/// the target.
fn open_by_file_type(
    notification: &Notification,
    options: OpenOptions,
    mut resolved: ResolvedPath,
) -> Result<SyscallResponse> {
    let checker = notification.checker;
    if let Some(file) = checker.open_protected_file(&resolved.path, options.flags, options.mode)? {
        return Ok(options.build_response(file, resolved.file_name()));
    }
    let may_block = !options.flags.intersects(OFlags::NONBLOCK | OFlags::DIRECTORY);
    let stat = match &resolved.file {
        Some(file) => fs::fstat(file).ok(),
        None if may_block || resolved.file_name() == b"tty" => fs::lstat(&resolved.path).ok(),
        None => None,
    };
    let is_slow_truncation = options.flags.contains(OFlags::TRUNC)
        && resolved.target_fd.is_none()
        && stat.as_ref().is_some_and(is_slow_to_free);
    match stat.map(|stat| (FileType::from_raw_mode(stat.st_mode), stat.st_rdev)) {
        // Opening an anonymous pipe does not wait for its other end.
        Some((FileType::Fifo, _)) if may_block && resolved.path.is_absolute() => {
            check_fd_limit(notification.thread_id, &Status::read(notification.thread_id)?)?;
            return open_blocking(checker, options, resolved);
        }
        Some((FileType::RegularFile, _)) if is_slow_truncation => {
            return open_blocking(checker, options, resolved);
        }
        Some((FileType::RegularFile, _)) if may_block => {
            return match open_resolved(checker, options, &resolved, OFlags::NONBLOCK) {
                // The file has a lease, whose owner may need the broker before it releases that.
                Err(Errno::AGAIN) => open_blocking(checker, options, resolved),
                response => response,
            };
        }
        Some((FileType::CharacterDevice, device))
            if (fs::major(device), fs::minor(device)) == CONTROLLING_TERMINAL =>
        {
            let broker_terminal = Stat::read("self")?.terminal_device;
            match Stat::read(notification.thread_id)?.terminal_device {
                0 => return Err(Errno::NXIO),
                terminal if terminal == broker_terminal => {}
                terminal => {
                    resolved.path = format!("/dev/pts/{}", fs::minor(terminal)).into();
                    resolved.file = None;
                }
            }
        }
        _ => {}
    }
    open_resolved(checker, options, &resolved, OFlags::empty())
}

/// Opens the existing file `resolved` on a dedicated thread.
fn open_blocking(
    checker: &'static AccessChecker,
    options: OpenOptions,
    mut resolved: ResolvedPath,
) -> Result<SyscallResponse> {
    resolved.file = Some(resolved.open_path(true)?);
    let options = OpenOptions { flags: options.flags - OFlags::NOFOLLOW, ..options };
    let open = move || open_resolved(checker, options, &resolved, OFlags::empty());
    Ok(SyscallResponse::Blocking(Box::new(open)))
}

/// Opens `resolved`, unless it is a `/proc` file that would expose the broker or a denied script.
/// `temporary_flags` are status flags that apply only to the open itself.
fn open_resolved(
    checker: &AccessChecker,
    options: OpenOptions,
    resolved: &ResolvedPath,
    temporary_flags: OFlags,
) -> Result<SyscallResponse> {
    let path = &resolved.path;
    let flags = options.flags | temporary_flags | OFlags::NOCTTY;
    let file = resolved.open(flags, options.mode).or_else(|errno| {
        let operation = options.get_operation(path);
        checker.record_if_ungranted(operation, path, options.get_access(), Err(errno))
    })?;
    if !temporary_flags.is_empty() {
        fs::fcntl_setfl(&file, options.flags)?;
    }
    // In another procfs inside a grant, the broker has a different process id.
    let starts_number = |pair: &[u8]| (pair[0] == b'/') & pair[1].is_ascii_digit();
    if path.as_os_str().as_bytes().windows(2).any(starts_number)
        && !is_in_proc(path)
        && fs::fstatfs(&file)?.f_type == fs::PROC_SUPER_MAGIC
    {
        return Err(Errno::ACCESS);
    }
    if checker.path_rules().has_visible_deny()
        && let Some(thread_id) =
            parse_thread_id(path, "cmdline").or_else(|| parse_thread_id(path, "environ"))
    {
        // Reading another process's memory can block on that process's page faults.
        let snapshot =
            move || Ok(options.build_response(snapshot_arguments(thread_id, file)?, b""));
        return Ok(SyscallResponse::Blocking(Box::new(snapshot)));
    }
    Ok(options.build_response(file, resolved.file_name()))
}

/// Duplicates the target's descriptor `fd`, if both its access mode and its file's permissions allow
/// what `options` requests.
fn copy_equivalent_fd(
    notification: &Notification,
    fd: i32,
    options: OpenOptions,
) -> Option<OwnedFd> {
    let file = notification.copy_fd(fd).ok()?;
    let get_access_mode = |flags| flags & (OFlags::ACCMODE | OFlags::PATH);
    let current_mode = get_access_mode(fs::fcntl_getfl(&file).ok()?);
    let requested_mode = get_access_mode(options.flags);
    let mut permissions = fs::Access::empty();
    permissions.set(fs::Access::READ_OK, requested_mode != OFlags::WRONLY);
    permissions.set(fs::Access::WRITE_OK, options.get_access() == Access::Write);
    fs::access(format_proc_fd_path(file.as_fd()), permissions).ok()?;
    (current_mode == OFlags::RDWR || current_mode == requested_mode).then_some(file)
}
