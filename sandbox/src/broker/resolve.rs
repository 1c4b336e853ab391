//! Resolves a path argument to the one canonical path that is both checked and used.
//!
//! Symlinks are followed here, in user space. The result is then opened with `RESOLVE_NO_SYMLINKS`,
//! so a symlink that is swapped in meanwhile can only make the system call fail.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_policy::path_rules::Restriction;
use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::{format_proc_fd_path, get_fd_path, open_path_no_symlinks, read_symlink};
use ravelin_sys::procfs::Status;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::link_cache::MagicLink;
use super::notification::{Notification, PathArgument};
use super::proc_path::{is_in_proc, parse_process_id, parse_thread_id, strip_deleted_suffix};
use super::thread_start::{block_thread_start, unblock_thread_start};
use crate::process_tree;

/// The kernel's limit on the symlinks that one lookup follows.
const MAX_SYMLINKS: usize = 40;

/// A path as the target passed it, with the directory from which its lookup starts.
pub struct UnresolvedPath {
    pub base: PathBuf,
    pub path: Vec<u8>,
}

/// The result of a lookup. The file need not exist.
pub struct ResolvedPath {
    pub path: PathBuf,
    /// The file itself, if the lookup ended in a magic link. It may have been unlinked.
    pub file: Option<OwnedFd>,
    /// The target's descriptor that this magic link refers to.
    pub target_fd: Option<i32>,
    /// Whether the path ended in `/`, `.` or `..`.
    pub requires_directory: bool,
}

/// A name in an open directory. The entry need not exist.
pub struct DirectoryEntry {
    pub directory: OwnedFd,
    /// As the target passed it, with any trailing slashes.
    pub file_name: Vec<u8>,
    pub path: PathBuf,
}

/// Splits `path` into its components, without the empty ones and `.`.
fn split_components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|component| !matches!(*component, b"" | b"."))
}

fn requires_directory(path: &[u8]) -> bool {
    matches!(path.rsplit(|byte| *byte == b'/').next(), Some(b"" | b"." | b".."))
}

/// Whether a mask makes `path` read as empty. Any other use of a masked path is denied.
fn is_maskable(path: &Path) -> bool {
    fs::stat(path).is_ok_and(|stat| {
        !matches!(FileType::from_raw_mode(stat.st_mode), FileType::Directory | FileType::Socket)
    })
}

/// Converts the error for a missing magic link to that for a descriptor which is not open.
fn convert_missing_fd_error(errno: Errno) -> Errno {
    if errno == Errno::NOENT { Errno::BADF } else { errno }
}

impl UnresolvedPath {
    /// Resolves the path on the assumption that it has no symlink. Returns `None` if it has a `..`
    /// component or is in `/proc`.
    pub fn resolve_lexically(&self) -> Option<ResolvedPath> {
        let mut path = PathBuf::with_capacity(self.base.as_os_str().len() + self.path.len() + 2);
        path.push(&self.base);
        for component in split_components(&self.path) {
            if component == b".." {
                return None;
            }
            path.push(OsStr::from_bytes(component));
        }
        (!is_in_proc(&path)).then(|| ResolvedPath::new(path, requires_directory(&self.path)))
    }
}

impl ResolvedPath {
    fn new(path: PathBuf, requires_directory: bool) -> Self {
        Self { path, file: None, target_fd: None, requires_directory }
    }

    pub fn file_name(&self) -> &[u8] {
        split_components(self.path.as_os_str().as_bytes()).next_back().unwrap_or_default()
    }

    /// Opens the file. Fails with `ELOOP` if a component of its path is a symlink.
    pub fn open(&self, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        let open = |path: &Path, resolve_flags| match self.requires_directory {
            true => fs::openat2(CWD, path.join(""), flags, mode, resolve_flags),
            false => fs::openat2(CWD, path, flags, mode, resolve_flags),
        };
        match &self.file {
            Some(file) => open(format_proc_fd_path(file.as_fd()).as_ref(), ResolveFlags::empty()),
            None => open(&self.path, ResolveFlags::NO_SYMLINKS),
        }
    }

    /// Opens the file with `O_PATH`. Without `follows_symlink`, the file may be a symlink.
    pub fn open_path(&self, follows_symlink: bool) -> Result<OwnedFd> {
        let mut flags = OFlags::PATH;
        flags.set(OFlags::NOFOLLOW, !follows_symlink && self.file.is_none());
        self.open(flags, Mode::empty())
    }
}

impl DirectoryEntry {
    /// Returns the entry's type, or `None` if it does not exist.
    pub fn get_file_type(&self) -> Option<FileType> {
        let stat = fs::statat(&self.directory, &self.file_name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        Some(FileType::from_raw_mode(stat.st_mode))
    }
}

/// Resolves paths as the target thread of a notification would.
#[derive(Clone, Copy)]
pub struct PathResolver<'a>(pub &'a Notification);

impl PathResolver<'_> {
    /// Pairs `path` with the directory from which its lookup starts: the root, or `directory_fd`.
    pub fn attach_base(self, directory_fd: i32, path: Vec<u8>) -> Result<UnresolvedPath> {
        match path.first() {
            None => return Err(Errno::NOENT),
            Some(b'/') => return Ok(UnresolvedPath { base: "/".into(), path }),
            Some(_) => {}
        }
        let Notification { link_cache, proc_directory, thread_id, .. } = *self.0;
        let link = MagicLink { thread_id, fd: directory_fd };
        let base = link_cache.read_link(proc_directory, link).map_err(convert_missing_fd_error)?;
        if strip_deleted_suffix(&base).is_some()
            && self.is_unlinked(link.format_path().as_ref(), &base)
        {
            // The directory can be reached only through its magic link.
            let path = [link.format_path().as_bytes(), &path].join(&b'/');
            return Ok(UnresolvedPath { base: "/proc".into(), path });
        }
        if base.is_absolute() { Ok(UnresolvedPath { base, path }) } else { Err(Errno::NOTDIR) }
    }

    /// Whether the file behind `magic_link`, which reports `reported_path`, has been unlinked.
    fn is_unlinked(self, magic_link: &Path, reported_path: &Path) -> bool {
        strip_deleted_suffix(reported_path).is_some()
            && fs::statat(self.0.proc_directory, magic_link, AtFlags::empty())
                .is_ok_and(|stat| stat.st_nlink == 0)
    }

    /// Follows the `..` components on top of `remaining` from the removed directory behind
    /// `magic_link`, until none is left or an ancestor has a path. A removed directory is empty,
    /// but still has a parent.
    fn leave_removed_directory(
        self,
        mut magic_link: PathBuf,
        remaining: &mut Vec<Vec<u8>>,
    ) -> Result<ResolvedPath> {
        while remaining.pop_if(|component| component == b"..").is_some() {
            magic_link.push("..");
            let parent = self.open_magic_link(&magic_link, true)?;
            if remaining.is_empty() || !self.is_unlinked(&magic_link, &parent.path) {
                return Ok(parent);
            }
        }
        Err(Errno::NOENT)
    }

    /// Returns the file that the target has open as `fd`.
    pub fn resolve_fd(self, fd: i32) -> Result<ResolvedPath> {
        let magic_link = MagicLink { thread_id: self.0.thread_id, fd }.format_path();
        self.open_magic_link(magic_link.as_ref(), false).map_err(convert_missing_fd_error)
    }

    fn open_magic_link(self, magic_link: &Path, requires_directory: bool) -> Result<ResolvedPath> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let file = fs::openat(self.0.proc_directory, magic_link, flags, Mode::empty())?;
        let path = self.0.checker.select_checked_path(get_fd_path(file.as_fd())?);
        self.check_proc_access(&path)?;
        Ok(ResolvedPath { file: Some(file), ..ResolvedPath::new(path, requires_directory) })
    }

    /// Fails if `path` is in the broker's own directory in `/proc`, which the kernel would let the
    /// broker open. Under a deny, also fails for another process's `mem`, which could contain a
    /// denied program, and for the private entries of one that is not dumpable.
    fn check_proc_access(self, path: &Path) -> Result<()> {
        let Some(process_id) = parse_process_id(path) else {
            // The lookup has left `/proc`, and may block on a slow file system.
            unblock_thread_start();
            return Ok(());
        };
        block_thread_start();
        let broker_thread = format!("self/task/{process_id}");
        let is_broker = fs::statat(self.0.proc_directory, broker_thread, AtFlags::empty()).err()
            != Some(Errno::NOENT);
        let is_foreign_memory = match parse_thread_id(path, "mem") {
            Some(thread_id) if self.0.rules.allows_debugging => {
                !process_tree::is_descendant(thread_id)?
            }
            Some(thread_id) if self.0.rules.brokered.reads => {
                Status::read(thread_id).and_then(|status| status.get_process_id())
                    != Ok(self.0.get_process_id()?)
            }
            _ => false,
        };
        let private_owner = self.0.checker.dumpable_flags.find_private_owner(path, process_id);
        let is_private = private_owner.is_some_and(|owner| self.0.get_process_id() != Ok(owner));
        if is_broker || is_foreign_memory || is_private { Err(Errno::ACCESS) } else { Ok(()) }
    }

    /// Returns the contents of the symlink `path` as the target would read them, or `None` if it is
    /// not a symlink. Any other error recurs when the path is opened.
    fn read_symlink(self, path: &Path) -> Result<Option<PathBuf>> {
        Ok(match path.as_os_str().as_bytes() {
            b"/proc/self" => Some(self.0.get_process_id()?.to_string().into()),
            b"/proc/thread-self" => {
                Some(format!("{}/task/{}", self.0.get_process_id()?, self.0.thread_id).into())
            }
            _ => read_symlink(CWD, path).ok(),
        })
    }

    /// Fails if a deny matches `symlink`, or the path that continues through it with `remaining`.
    /// Sets `is_masked` instead, if that is given and the path is a masked file.
    fn check_symlink(
        self,
        operation: Operation,
        symlink: &Path,
        remaining: &[Vec<u8>],
        is_masked: Option<&mut bool>,
    ) -> Result<()> {
        let checker = self.0.checker;
        let suffix = remaining.iter().rev().take_while(|component| *component != b"..");
        let mut path = symlink.to_owned();
        path.extend(suffix.map(|component| OsStr::from_bytes(component)));
        match (checker.path_rules().evaluate_path(&path).restriction, is_masked) {
            (Some(Restriction::Mask(_)), Some(is_masked)) if is_maskable(&path) => {
                *is_masked = true;
                Ok(())
            }
            (Some(restriction), _) if restriction.denies_read() => Err(match fs::lstat(&path) {
                Err(Errno::NOENT) if operation != Operation::Create => Errno::NOENT,
                _ => checker.deny(operation, &path, Access::Read, Some(restriction)),
            }),
            _ => Ok(()),
        }
    }

    /// Resolves `unresolved` one component at a time. A symlink in the last component is followed
    /// only with `follows_symlink`.
    pub fn resolve(
        self,
        operation: Operation,
        unresolved: &UnresolvedPath,
        follows_symlink: bool,
    ) -> Result<ResolvedPath> {
        self.resolve_components(operation, unresolved, follows_symlink, None)
    }

    /// Like [`Self::resolve`], but returns `None` for a file that must read as empty.
    pub fn resolve_unless_masked(
        self,
        operation: Operation,
        unresolved: &UnresolvedPath,
        follows_symlink: bool,
    ) -> Result<Option<ResolvedPath>> {
        let mut is_masked = false;
        let resolved =
            self.resolve_components(operation, unresolved, follows_symlink, Some(&mut is_masked))?;
        let restriction = self.0.checker.path_rules().evaluate_path(&resolved.path).restriction;
        if matches!(restriction, Some(Restriction::Mask(_))) {
            is_masked |= is_maskable(&resolved.path);
        }
        if !is_masked {
            return Ok(Some(resolved));
        }
        // `ENOTDIR` still applies, as to `.env/`.
        resolved.open_path(follows_symlink).map(|_| None)
    }

    fn resolve_components(
        self,
        operation: Operation,
        unresolved: &UnresolvedPath,
        follows_symlink: bool,
        mut is_masked: Option<&mut bool>,
    ) -> Result<ResolvedPath> {
        let mut is_directory = requires_directory(&unresolved.path);
        let mut path = unresolved.base.clone();
        let mut symlink_count = 0;
        // A stack, with the next component on top.
        let mut remaining: Vec<_> =
            split_components(&unresolved.path).rev().map(<[u8]>::to_vec).collect();
        while let Some(component) = remaining.pop() {
            if component == b".." {
                open_path_no_symlinks(CWD, path.join("."))?;
                path.pop();
                continue;
            }
            path.push(OsStr::from_bytes(&component));
            if remaining.is_empty() && !follows_symlink && !is_directory {
                break;
            }
            self.check_proc_access(&path)?;
            let Some(link_target) = self.read_symlink(&path)? else { continue };
            self.check_symlink(operation, &path, &remaining, is_masked.as_deref_mut())?;
            if let Some(process_id) = parse_process_id(&path) {
                if !self.0.checker.plan.backend().has_mounts()
                    && !process_tree::is_descendant(process_id)?
                {
                    return Err(Errno::ACCESS);
                }
                if remaining.is_empty() {
                    let fd = path.file_name().and_then(|name| name.to_str()?.parse().ok());
                    let target_fd = fd.filter(|_| self.0.get_process_id() == Ok(process_id));
                    let resolved = self.open_magic_link(&path, is_directory)?;
                    return Ok(ResolvedPath { target_fd, ..resolved });
                }
                // The magic link may refer to a symlink, which the kernel would not follow.
                fs::lstat(path.join("."))?;
                if self.is_unlinked(&path, &link_target) {
                    let ancestor = self.leave_removed_directory(path, &mut remaining)?;
                    if remaining.is_empty() {
                        return Ok(ancestor);
                    }
                    path = ancestor.path;
                    continue;
                }
            }
            symlink_count += 1;
            if symlink_count > MAX_SYMLINKS {
                return Err(Errno::LOOP);
            }
            path.pop();
            if link_target.is_absolute() {
                path = "/".into();
            }
            let link_target = link_target.as_os_str().as_bytes();
            is_directory |= remaining.is_empty() && requires_directory(link_target);
            remaining.extend(split_components(link_target).rev().map(<[u8]>::to_vec));
        }
        self.check_proc_access(&path)?;
        Ok(ResolvedPath::new(path, is_directory))
    }

    /// Resolves `path` from the target's working directory, following every symlink.
    pub fn resolve_from_cwd(self, operation: Operation, path: Vec<u8>) -> Result<ResolvedPath> {
        self.resolve(operation, &self.attach_base(libc::AT_FDCWD, path)?, true)
    }

    /// Resolves `argument` under the `AT_EMPTY_PATH` and `AT_SYMLINK_NOFOLLOW` bits of `at_flags`.
    pub fn resolve_argument(
        self,
        operation: Operation,
        argument: PathArgument,
        at_flags: i32,
    ) -> Result<ResolvedPath> {
        let path = self.0.read_c_string(argument.address)?;
        if path.is_empty() && at_flags & libc::AT_EMPTY_PATH != 0 {
            return self.resolve_fd(argument.directory_fd);
        }
        let unresolved = self.attach_base(argument.directory_fd, path)?;
        self.resolve(operation, &unresolved, at_flags & libc::AT_SYMLINK_NOFOLLOW == 0)
    }

    /// Opens the directory that contains the last component of `path`.
    pub fn resolve_entry(
        self,
        operation: Operation,
        directory_fd: i32,
        path: Vec<u8>,
    ) -> Result<DirectoryEntry> {
        let mut parent = self.attach_base(directory_fd, path)?;
        let name_end = parent.path.iter().rposition(|byte| *byte != b'/').unwrap_or(0);
        let last_slash = parent.path[..name_end].iter().rposition(|byte| *byte == b'/');
        let file_name = parent.path.split_off(last_slash.map_or(0, |index| index + 1));
        let opened = parent.resolve_lexically().and_then(|resolved| {
            Some((open_path_no_symlinks(CWD, &resolved.path).ok()?, resolved.path))
        });
        let (directory, mut path) = match opened {
            Some((directory, path)) => (Ok(directory), path),
            None => {
                let resolved = self.resolve(operation, &parent, true)?;
                (resolved.open_path(true), resolved.path)
            }
        };
        // The kernel refuses to create, rename or remove `.` and `..`.
        let last_component = split_components(&file_name).filter(|name| *name != b"..");
        path.extend(last_component.map(OsStr::from_bytes));
        let directory =
            self.0.checker.record_if_ungranted(operation, &path, Access::Write, directory)?;
        Ok(DirectoryEntry { directory, file_name, path })
    }
}
