//! Keeps other sandboxes' brokers from renaming the directories of a path that `bind` looks up again.
//!
//! A directory supports only shared locks. So `bind` and `rename` each lock one byte, and then test
//! the other's byte. `rename` releases its locks while it waits, which prevents a deadlock.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use ravelin_policy::path_rules::PathRules;
use ravelin_proto::request::Access;
use ravelin_sys::file::{
    LockOwner, find_byte_lock, format_proc_fd_path, lock_byte_shared, open_path_no_symlinks,
};
use rustix::fs::{self, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::process::geteuid;

use super::resolve::DirectoryEntry;

const BIND_LOCK_OFFSET: i64 = i64::MAX - 3;
const RENAME_LOCK_OFFSET: i64 = i64::MAX - 1;
/// A broker keeps a lock for one system call, but any program that can read the directory could
/// take one.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Locked directories. Closing a descriptor releases its lock.
pub type DirectoryLocks = Vec<OwnedFd>;

fn open_directory(base: impl AsFd, path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::openat2(base, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Locks the byte at `offset`, and returns whether the byte at `conflicting_offset` is unlocked.
fn try_lock(directory: &OwnedFd, offset: i64, conflicting_offset: i64) -> Result<bool> {
    lock_byte_shared(directory.as_fd(), offset, LockOwner::OpenFile)?;
    match find_byte_lock(directory.as_fd(), conflicting_offset)? {
        None => Ok(true),
        Some(1) => Ok(false),
        // A longer lock is a program's, and could hide a broker's.
        Some(_) => Err(Errno::BUSY),
    }
}

/// Repeats `attempt` until it returns a value. Fails with `EBUSY` after [`LOCK_TIMEOUT`].
fn retry_with_backoff<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start_time = Instant::now();
    while start_time.elapsed() < LOCK_TIMEOUT {
        match attempt()? {
            Some(value) => return Ok(value),
            None => std::thread::sleep(start_time.elapsed() / 8),
        }
    }
    Err(Errno::BUSY)
}

/// Whether this user can neither rename an entry of the directory `path` nor gain that permission.
fn is_immutable_for_user(path: &Path) -> bool {
    open_path_no_symlinks(CWD, path).is_ok_and(|directory| {
        fs::fstat(&directory).is_ok_and(|stat| stat.st_uid != geteuid().as_raw())
            && matches!(
                fs::access(format_proc_fd_path(directory.as_fd()), fs::Access::WRITE_OK),
                Err(Errno::ACCESS | Errno::PERM | Errno::ROFS)
            )
    })
}

/// Lists the proper ancestors of `path` that have a write grant, innermost first.
fn list_writable_ancestors<'a>(
    rules: &PathRules,
    path: &'a Path,
) -> impl Iterator<Item = &'a Path> {
    path.ancestors().skip(1).filter(|ancestor| rules.is_granted(ancestor, Access::Write))
}

/// Prevents renames of `directory` and of its ancestors inside a write grant.
pub fn lock_for_bind(rules: &PathRules, directory: &Path) -> Result<DirectoryLocks> {
    let lock_directory = |path| {
        let directory = open_directory(CWD, path)?;
        retry_with_backoff(|| {
            Ok(try_lock(&directory, BIND_LOCK_OFFSET, RENAME_LOCK_OFFSET)?.then_some(()))
        })?;
        Ok(directory)
    };
    // Outermost first, so that no directory can be renamed after it has been opened.
    let ancestors = Vec::from_iter(list_writable_ancestors(rules, directory)).into_iter().rev();
    ancestors.filter(|ancestor| !is_immutable_for_user(ancestor)).map(lock_directory).collect()
}

/// Waits until `entries` may be renamed, replaced or removed.
pub fn lock_for_rename(rules: &PathRules, entries: &[&DirectoryEntry]) -> Result<DirectoryLocks> {
    let needs_lock =
        |path| rules.has_visible_deny() && list_writable_ancestors(rules, path).next().is_some();
    retry_with_backoff(|| {
        let mut locks = DirectoryLocks::new();
        for entry in entries.iter().filter(|entry| needs_lock(&entry.path)) {
            // A `bind` that has locked a directory which is now unreadable has locked its ancestors.
            let open_ancestor = |errno| {
                list_writable_ancestors(rules, &entry.path)
                    .skip(1)
                    .filter(|ancestor| !is_immutable_for_user(ancestor))
                    .find_map(|ancestor| open_directory(CWD, ancestor).ok())
                    .ok_or(errno)
            };
            let directory =
                open_directory(&entry.directory, ".".as_ref()).or_else(open_ancestor)?;
            if !try_lock(&directory, RENAME_LOCK_OFFSET, BIND_LOCK_OFFSET)? {
                return Ok(None);
            }
            locks.push(directory);
        }
        Ok(Some(locks))
    })
}
