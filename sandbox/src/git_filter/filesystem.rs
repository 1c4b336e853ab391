//! Serves the filter's file system: passes each request to the backing files, once the guard has
//! checked it. It runs with the caller's credentials, so the kernel checks file modes there.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, RenameFlags, Stat, Timespec, Timestamps, Uid,
};
use rustix::io::{Errno, Result};

use super::nodes::NodeTable;
use super::protocol::{MAX_DATA_BYTES, ROOT_NODE, Reply, Request, attribute, opcode};
use crate::protection::{
    BackingTree, DirectoryEntry, Disposition, NewFile, WriteGuard, list_directory,
    parse_staged_name,
};

/// How long the kernel may cache a directory's name. Each use of it resolves its path again.
const DIRECTORY_NAME_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long it may cache an open file's attributes. Each use of a file's name refreshes them.
const FILE_ATTRIBUTE_TIMEOUT: Duration = Duration::from_millis(20);

struct OpenFile {
    node: u64,
    fd: OwnedFd,
}

pub struct Filesystem {
    tree: Arc<BackingTree>,
    /// The filtered directories. The root directory has each under its index.
    roots: Vec<PathBuf>,
    guard: WriteGuard,
    nodes: NodeTable,
    files: HashMap<u64, OpenFile>,
    listings: HashMap<u64, Vec<(OsString, u64, FileType)>>,
    last_handle: u64,
    /// The only ids that the user namespace maps, if there is one. The kernel would not let a file
    /// with any other be written.
    mapped_ids: Option<(Uid, Gid)>,
}

impl Filesystem {
    pub fn new(tree: Arc<BackingTree>, guard: WriteGuard, mapped_ids: Option<(Uid, Gid)>) -> Self {
        Self {
            roots: tree.roots.keys().cloned().collect(),
            tree,
            guard,
            nodes: NodeTable::default(),
            files: HashMap::new(),
            listings: HashMap::new(),
            last_handle: 0,
            mapped_ids,
        }
    }

    /// Handles `request`. Returns `None` if it takes no reply.
    pub fn handle_request(
        &mut self,
        mut request: Request,
        reply: &mut Reply,
    ) -> Option<Result<()>> {
        match request.opcode {
            opcode::FORGET => {
                self.nodes.forget_lookups(request.node, request.read_u64s::<1>().ok()?[0])
            }
            opcode::BATCH_FORGET => {
                request.read_u32s::<2>().ok()?;
                while let Ok([node, count]) = request.read_u64s() {
                    self.nodes.forget_lookups(node, count);
                }
            }
            // No request waits for anything but the disk, so none is interrupted.
            opcode::INTERRUPT => {}
            _ => return Some(self.dispatch(request, reply)),
        }
        None
    }

    fn dispatch(&mut self, mut request: Request, reply: &mut Reply) -> Result<()> {
        let node = request.node;
        match request.opcode {
            opcode::INIT => {
                let [_major, _minor, max_readahead, flags] = request.read_u32s()?;
                reply.add_initialization(max_readahead, flags);
            }
            opcode::LOOKUP => self.look_up(&self.join_path(node, request.read_name()?)?, reply)?,
            opcode::GETATTR => self.add_attributes(self.stat_node(node)?, reply),
            opcode::SETATTR => {
                self.set_attributes(node, request)?;
                self.add_attributes(self.stat_node(node)?, reply);
            }
            opcode::ACCESS => {
                let access = fs::Access::from_bits_retain(request.read_u32s::<1>()?[0] as _);
                self.with_visible_entry(self.nodes.get_path(node)?, |entry| {
                    fs::accessat(entry.directory, entry.name, access, AtFlags::SYMLINK_NOFOLLOW)
                })?;
            }
            opcode::READLINK => {
                let target = self.tree.with_entry(self.nodes.get_path(node)?, |entry| {
                    ravelin_sys::file::read_symlink(entry.directory, entry.name)
                })?;
                reply.add_bytes(target.as_os_str().as_bytes());
            }
            opcode::STATFS => {
                let path = self.nodes.get_path(node).unwrap_or(&self.roots[0]);
                let status = self.tree.with_entry(path, |entry| fs::fstatvfs(entry.directory))?;
                reply.add_filesystem_status(&status);
            }
            opcode::MKDIR | opcode::MKNOD | opcode::SYMLINK | opcode::LINK => {
                let path = self.create_entry(request)?;
                self.look_up(&path, reply)?;
            }
            opcode::UNLINK | opcode::RMDIR => {
                let flags = if request.opcode == opcode::RMDIR {
                    AtFlags::REMOVEDIR
                } else {
                    AtFlags::empty()
                };
                let path = self.join_path(node, request.read_name()?)?;
                self.tree.with_entry(&path, |entry| match self.guard.remove(entry)? {
                    Disposition::Proceed => fs::unlinkat(entry.directory, entry.name, flags),
                    Disposition::Done => Ok(()),
                })?;
                self.nodes.remove_path(&path);
            }
            opcode::RENAME | opcode::RENAME2 => self.rename(request)?,
            opcode::OPEN | opcode::CREATE => self.open_file(request, reply)?,
            opcode::READ => {
                let [handle, offset] = request.read_u64s()?;
                let size = (request.read_u32s::<1>()?[0] as usize).min(MAX_DATA_BYTES);
                reply.add_data(size, |buffer| {
                    rustix::io::pread(self.get_file(handle)?, buffer, offset)
                })?;
            }
            opcode::WRITE => {
                let [handle, offset] = request.read_u64s()?;
                let [size, ..] = request.read_u32s::<6>()?;
                let data = request.read_bytes(size as usize)?;
                reply.add_u32s([
                    rustix::io::pwrite(self.get_file(handle)?, data, offset)? as u32,
                    0,
                ]);
            }
            opcode::FSYNC => fs::fsync(self.get_file(request.read_u64s::<1>()?[0])?)?,
            opcode::RELEASE => drop(self.files.remove(&request.read_u64s::<1>()?[0])),
            opcode::OPENDIR => {
                let listing = self.list_directory(node)?;
                self.last_handle += 1;
                self.listings.insert(self.last_handle, listing);
                reply.add_handle(self.last_handle);
            }
            opcode::READDIR => {
                let [handle, offset] = request.read_u64s()?;
                let [size] = request.read_u32s()?;
                let listing = self.listings.get(&handle).ok_or(Errno::BADF)?;
                for ((name, inode, file_type), next_offset) in
                    listing.iter().zip(1..).skip(offset as usize)
                {
                    if !reply.add_listed_entry(
                        (name, *inode, *file_type),
                        next_offset,
                        size as usize,
                    ) {
                        break;
                    }
                }
            }
            opcode::RELEASEDIR => drop(self.listings.remove(&request.read_u64s::<1>()?[0])),
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    fn join_path(&self, parent: u64, name: &OsStr) -> Result<PathBuf> {
        if parent == ROOT_NODE {
            let index = name.to_str().and_then(|name| name.parse::<usize>().ok());
            return index.and_then(|index| self.roots.get(index)).cloned().ok_or(Errno::NOENT);
        }
        if name == "." || name == ".." {
            return Err(Errno::INVAL);
        }
        Ok(self.nodes.get_path(parent)?.join(name))
    }

    fn get_file(&self, handle: u64) -> Result<&OwnedFd> {
        self.files.get(&handle).map(|file| &file.fd).ok_or(Errno::BADF)
    }

    /// Calls `operate` with the entry that commands see at `path`.
    fn with_visible_entry<T>(
        &self,
        path: &Path,
        operate: impl FnOnce(DirectoryEntry) -> Result<T>,
    ) -> Result<T> {
        let result = self
            .tree
            .with_entry(path, |entry| operate(entry.with_name(&self.guard.resolve_name(entry))));
        // The host has put a symlink where the kernel has cached a directory.
        result.map_err(|errno| if errno == Errno::LOOP { Errno::STALE } else { errno })
    }

    fn stat_node(&self, node: u64) -> Result<Stat> {
        if node == ROOT_NODE {
            return self.tree.with_entry(&self.roots[0], |entry| entry.stat());
        }
        let stat = self
            .nodes
            .get_path(node)
            .and_then(|path| self.with_visible_entry(path, |entry| entry.stat()));
        let stat = stat.and_then(|stat| {
            self.nodes.is_same_file(node, &stat).then_some(stat).ok_or(Errno::STALE)
        });
        // A file that was removed or replaced may still be open.
        stat.or_else(|errno| {
            fs::fstat(&self.files.values().find(|file| file.node == node).ok_or(errno)?.fd)
        })
    }

    /// Returns `stat` as commands see it, and how long the kernel may cache the name and `stat`.
    fn prepare_stat(&self, mut stat: Stat) -> (Stat, [Duration; 2]) {
        if let Some((uid, gid)) = self.mapped_ids {
            (stat.st_uid, stat.st_gid) = (uid.as_raw(), gid.as_raw());
        }
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => (stat, [DIRECTORY_NAME_TIMEOUT, Duration::ZERO]),
            _ => (stat, [Duration::ZERO, FILE_ATTRIBUTE_TIMEOUT]),
        }
    }

    fn add_attributes(&self, stat: Stat, reply: &mut Reply) {
        let (stat, [_, timeout]) = self.prepare_stat(stat);
        reply.add_attributes(&stat, timeout);
    }

    fn add_entry(&mut self, path: &Path, stat: Stat, reply: &mut Reply) -> u64 {
        let node = self.nodes.add_lookup(path, &stat);
        let (stat, timeouts) = self.prepare_stat(stat);
        reply.add_entry(node, &stat, timeouts);
        node
    }

    fn look_up(&mut self, path: &Path, reply: &mut Reply) -> Result<()> {
        let stat = self.with_visible_entry(path, |entry| entry.stat())?;
        self.add_entry(path, stat, reply);
        Ok(())
    }

    fn list_directory(&self, node: u64) -> Result<Vec<(OsString, u64, FileType)>> {
        let path = self.nodes.get_path(node)?;
        let directory = self.tree.open_path(path)?;
        let mut listing = list_directory(directory.as_fd())?;
        for (name, ..) in &mut listing {
            if let Some(original) = parse_staged_name(name).map(OsStr::to_owned) {
                let entry = DirectoryEntry {
                    directory: directory.as_fd(),
                    name: &original,
                    path: &path.join(&original),
                };
                if self.guard.resolve_name(entry) == *name {
                    *name = original;
                }
            }
        }
        // A staged file and its original are one entry. The order is otherwise the host's.
        let mut seen_names = std::collections::HashSet::new();
        listing.retain(|(name, ..)| seen_names.insert(name.clone()));
        let inode = fs::fstat(&directory)?.st_ino;
        listing.splice(..0, [".", ".."].map(|name| (name.into(), inode, FileType::Directory)));
        Ok(listing)
    }

    /// Creates anything but an open file, and returns its path.
    fn create_entry(&mut self, mut request: Request) -> Result<PathBuf> {
        let (mode, source_node) = match request.opcode {
            opcode::MKDIR => (request.read_u32s::<2>()?[0], None),
            opcode::MKNOD => (request.read_u32s::<4>()?[0], None),
            opcode::LINK => (0, Some(request.read_u64s::<1>()?[0])),
            _ => (0, None),
        };
        let path = self.join_path(request.node, request.read_name()?)?;
        let (tree, guard, nodes) = (&self.tree, &mut self.guard, &self.nodes);
        tree.with_entry(&path, |DirectoryEntry { directory, name, path }| {
            match (request.opcode, source_node) {
                (_, Some(source_node)) => tree.with_entry(nodes.get_path(source_node)?, |source| {
                    guard.check_link(source.path, path, source.get_file_type()?)?;
                    fs::linkat(source.directory, source.name, directory, name, AtFlags::empty())
                }),
                (opcode::MKDIR, _) => {
                    guard.check_creation(path, NewFile::Directory)?;
                    fs::mkdirat(directory, name, Mode::from_raw_mode(mode))
                }
                (opcode::MKNOD, _) => {
                    guard.check_creation(path, NewFile::Special)?;
                    fs::mknodat(
                        directory,
                        name,
                        FileType::from_raw_mode(mode),
                        Mode::from_raw_mode(mode),
                        0,
                    )
                }
                _ => {
                    let target = request.read_name()?;
                    guard.check_creation(path, NewFile::Symlink(target))?;
                    fs::symlinkat(target, directory, name)
                }
            }
        })?;
        Ok(path)
    }

    fn rename(&mut self, mut request: Request) -> Result<()> {
        let [destination_parent] = request.read_u64s()?;
        let flags =
            if request.opcode == opcode::RENAME2 { request.read_u32s::<2>()?[0] } else { 0 };
        let flags = RenameFlags::from_bits_retain(flags);
        if !(flags - RenameFlags::NOREPLACE).is_empty() {
            return Err(Errno::INVAL);
        }
        let source_path = self.join_path(request.node, request.read_name()?)?;
        let destination_path = self.join_path(destination_parent, request.read_name()?)?;
        let (tree, guard) = (&self.tree, &mut self.guard);
        tree.with_entry(&source_path, |source| {
            tree.with_entry(&destination_path, |destination| {
                match guard.rename(source, destination, flags)? {
                    Disposition::Proceed => crate::overlay::rename_entry(
                        source.directory,
                        source.name,
                        destination.directory,
                        destination.name,
                        flags,
                    ),
                    Disposition::Done => Ok(()),
                }
            })
        })?;
        self.nodes.rename_path(&source_path, &destination_path);
        Ok(())
    }

    fn open_file(&mut self, mut request: Request, reply: &mut Reply) -> Result<()> {
        let is_creation = request.opcode == opcode::CREATE;
        let [flags, mode] = request.read_u32s()?;
        let path = if is_creation {
            request.read_u32s::<2>()?;
            self.join_path(request.node, request.read_name()?)?
        } else {
            self.nodes.get_path(request.node)?.into()
        };
        let changes = OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC | OFlags::CREATE;
        let flags = OFlags::from_bits_retain(flags)
            & (changes | OFlags::EXCL | OFlags::APPEND | OFlags::SYNC);
        let mode = Mode::from_raw_mode(if is_creation { mode } else { 0 });
        let is_write = flags.intersects(changes);
        let guard = &mut self.guard;
        let (fd, stat) = self.tree.with_entry(&path, |entry| {
            let opened = if is_write { guard.open_for_writing(entry, flags, mode)? } else { None };
            let name = guard.resolve_name(entry);
            match opened {
                Some(fd) => Ok((fd, entry.with_name(&name).stat()?)),
                None => entry.with_name(&name).open_file(flags, mode),
            }
        })?;
        let node = if is_creation { self.add_entry(&path, stat, reply) } else { request.node };
        if is_write {
            self.nodes.set_inode(node, stat.st_ino);
        } else if !self.nodes.is_same_file(node, &stat) {
            return Err(Errno::STALE);
        }
        self.last_handle += 1;
        self.files.insert(self.last_handle, OpenFile { node, fd });
        reply.add_handle(self.last_handle);
        Ok(())
    }

    fn set_attributes(&mut self, node: u64, mut request: Request) -> Result<()> {
        let [fields, _] = request.read_u32s()?;
        let [handle, size, _lock_owner, atime, mtime, _ctime] = request.read_u64s()?;
        let [atime_nanos, mtime_nanos, _ctime_nanos, mode, _, uid, gid] = request.read_u32s()?;
        let is_set = |field| fields & field != 0;
        if is_set(attribute::SIZE) && is_set(attribute::HANDLE) {
            // It was checked when it was opened for writing.
            return fs::ftruncate(self.get_file(handle)?, size);
        }
        let guard = &mut self.guard;
        let file = self.tree.with_entry(self.nodes.get_path(node)?, |entry| {
            let name = guard.check_attributes(entry, is_set(attribute::SIZE))?;
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            fs::openat(entry.directory, name, flags, Mode::empty())
        })?;
        self.nodes.set_inode(node, fs::fstat(&file)?.st_ino);
        // This thread may have a descriptor table of its own.
        let path = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
        if is_set(attribute::MODE) {
            fs::chmod(&path, Mode::from_raw_mode(mode))?;
        }
        if is_set(attribute::UID | attribute::GID) {
            // Only the mapped ids get here, and this thread may be in a nested user namespace.
            let own_ids =
                (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
            let (uid, gid) = if self.mapped_ids.is_some() { own_ids } else { (uid, gid) };
            let uid = is_set(attribute::UID).then(|| Uid::from_raw(uid));
            let gid = is_set(attribute::GID).then(|| Gid::from_raw(gid));
            fs::chownat(&file, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if is_set(attribute::SIZE) {
            ravelin_sys::file::truncate(&path, size as i64)?;
        }
        if is_set(attribute::ATIME | attribute::MTIME) {
            let to_timespec = |field, now_field, seconds: u64, nanos: u32| Timespec {
                tv_sec: seconds as _,
                tv_nsec: match (is_set(field), is_set(now_field)) {
                    (false, _) => fs::UTIME_OMIT,
                    (true, true) => fs::UTIME_NOW,
                    (true, false) => nanos.into(),
                },
            };
            let times = Timestamps {
                last_access: to_timespec(
                    attribute::ATIME,
                    attribute::ATIME_NOW,
                    atime,
                    atime_nanos,
                ),
                last_modification: to_timespec(
                    attribute::MTIME,
                    attribute::MTIME_NOW,
                    mtime,
                    mtime_nanos,
                ),
            };
            fs::utimensat(fs::CWD, &path, &times, AtFlags::empty())?;
        }
        Ok(())
    }
}
