//! Binds sockets for a command.
//!
//! `getsockname` and `getpeername` return the exact path that was passed to `bind`, so the broker
//! passes the target's own path where it can. The kernel then looks that path up again, through any
//! symlink that has appeared since the check.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::{landlock, socket};
use rustix::fs::CWD;
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::process::fchdir;
use rustix::time::{ClockId, clock_gettime};

use super::entries::check_new_entry;
use crate::broker::directory_lock::{DirectoryLocks, lock_for_bind};
use crate::broker::filesystem_lock::lock_filesystem;
use crate::broker::notification::Notification;
use crate::broker::resolve::{DirectoryEntry, PathResolver};
use crate::broker::response::{SUCCESS, SyscallResponse};
use crate::broker::socket_address::{SocketAddress, encode_unix_address, read_socket_address};
use crate::broker::thread_start::spawn_thread;
use crate::landlock::create_bind_ruleset;
use crate::protection::NewFile;

/// The result of `bind` itself, as opposed to that of preparing for it.
type BindResult = Result<i64>;

pub fn bind_socket(notification: &Notification) -> Result<SyscallResponse> {
    let [_, address, length, ..] = notification.arguments;
    let address = read_socket_address(notification, address, length)?;
    if notification.rules.kernel_binds {
        if let SocketAddress::Path(path) = SocketAddress::parse(&address) {
            check_socket_path(notification, path)?;
        }
        return Ok(SyscallResponse::Continue);
    }
    let socket = notification.copy_fd(notification.get_int(0))?;
    let registry = notification.checker.socket_registry.as_ref();
    let registry = registry.filter(|registry| registry.tracks_abstract_sockets);
    match SocketAddress::parse(&address) {
        // In `/proc/net/unix`, a newline could forge another socket's line.
        SocketAddress::Path(name) | SocketAddress::Abstract(name)
            if registry.is_some() && name.contains(&b'\n') =>
        {
            Err(Errno::INVAL)
        }
        SocketAddress::Path(path) => bind_to_path(notification, socket.as_fd(), path),
        parsed_address => {
            socket::bind(socket.as_fd(), &address)?;
            if let (SocketAddress::Abstract(_), Some(registry)) = (parsed_address, registry) {
                registry.insert_abstract(socket.as_fd())?;
            }
            Ok(SUCCESS)
        }
    }
}

/// Checks that a socket file may be created at `path`.
fn check_socket_path(notification: &Notification, path: &[u8]) -> Result<DirectoryEntry> {
    let entry =
        PathResolver(notification).resolve_entry(Operation::Create, libc::AT_FDCWD, path.into())?;
    match check_new_entry(notification.checker, &entry) {
        Err(Errno::EXIST) => Err(Errno::ADDRINUSE),
        result => {
            result?;
            notification.checker.check_protected_creation(&entry, NewFile::Special).map(|()| entry)
        }
    }
}

fn bind_to_path(
    notification: &Notification,
    socket: BorrowedFd,
    path: &[u8],
) -> Result<SyscallResponse> {
    let checker = notification.checker;
    let entry = check_socket_path(notification, path)?;
    let _guard = lock_filesystem(&entry)?;
    notification.copy_umask()?;
    let bind_time = clock_gettime(ClockId::RealtimeCoarse);
    let result = bind_to_original_path(notification, socket, path, &entry).or_else(|_| {
        fchdir(&entry.directory)
            .map(|()| socket::bind(socket, &encode_unix_address(&entry.file_name)))
    })?;
    checker.record_if_ungranted(Operation::Create, &entry.path, Access::Write, result)?;
    if let Some(registry) = &checker.socket_registry
        && let Ok(file) = open_path_no_symlinks(&entry.directory, &entry.file_name)
    {
        registry.insert_file(file.as_fd(), bind_time)?;
    }
    Ok(SUCCESS)
}

/// Binds `socket` to the target's own `path`. Fails if that could resolve to anything but `entry`.
fn bind_to_original_path(
    notification: &Notification,
    socket: BorrowedFd,
    path: &[u8],
    entry: &DirectoryEntry,
) -> Result<BindResult> {
    let brokered = notification.rules.brokered;
    let unresolved = PathResolver(notification).attach_base(libc::AT_FDCWD, path.into())?;
    let is_canonical =
        unresolved.resolve_lexically().is_some_and(|resolved| resolved.path == entry.path);
    let parent = entry.path.parent().filter(|_| is_canonical && path != entry.file_name);
    let parent = parent.ok_or(Errno::INVAL)?;
    // The locks stop renames by brokers under a deny. Landlock limits the effect of any other.
    let _locks = match brokered.reads {
        true => lock_for_bind(notification.checker.path_rules(), parent)?,
        false => DirectoryLocks::new(),
    };
    fchdir(open_path_no_symlinks(CWD, &unresolved.base)?)?;
    let directory = open_path_no_symlinks(CWD, parent)?;
    let address = encode_unix_address(path);
    if brokered.writes && landlock::get_abi().is_some() {
        bind_beneath(&directory, socket, address)
    } else {
        Ok(socket::bind(socket, &address))
    }
}

/// Binds `socket` from a new thread that Landlock lets create a socket only beneath `directory`.
fn bind_beneath(directory: &OwnedFd, socket: BorrowedFd, address: Vec<u8>) -> Result<BindResult> {
    let ruleset = create_bind_ruleset(Some(directory.as_fd())).map_err(|_| Errno::NOSYS)?;
    let socket = fcntl_dupfd_cloexec(socket, 0)?;
    let result_cell = Arc::new(OnceLock::new());
    let thread_result_cell = Arc::clone(&result_cell);
    spawn_thread(move || {
        let result = landlock::restrict_self(ruleset.as_fd())
            .map(|()| socket::bind(socket.as_fd(), &address));
        // The target's `close` must be the last one.
        drop(socket);
        thread_result_cell.get_or_init(|| result);
    })?;
    *result_cell.wait()
}
