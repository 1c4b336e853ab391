//! Creates copies of entries in a tree.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use ravelin_sys::tree::{copy_contents, copy_xattrs};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::diff::file_tree::{Contents, FileTree};
use crate::diff::status::{Time, create_timestamps};
use crate::diff::{EntryType, Result, Status};

/// Beyond this many entries, synchronizing the whole file system is faster than each of them.
const MAX_INDIVIDUAL_SYNCS: usize = 64;

pub struct EntryWriter<'a> {
    target: &'a FileTree,
    /// A path in `target` for each source that has hard links, by its device and inode.
    pub links: HashMap<(u64, u64), PathBuf>,
    /// Each new directory, parents first. It gets its mode and time last.
    directories: Vec<(PathBuf, Status)>,
    unsynced_files: Vec<(PathBuf, File)>,
    entry_count: usize,
}

impl<'a> EntryWriter<'a> {
    pub fn new(target: &'a FileTree) -> Self {
        Self {
            target,
            links: HashMap::new(),
            directories: Vec::new(),
            unsynced_files: Vec::new(),
            entry_count: 0,
        }
    }

    /// Creates `path` with the type, mode and modification time of `status`.
    pub fn create_entry(&mut self, path: &Path, status: &Status, contents: Contents) -> Result<()> {
        self.entry_count += 1;
        if status.has_other_links {
            let identity = (status.device, status.inode);
            if self
                .links
                .get(&identity)
                .is_some_and(|source| self.create_link(source, path).is_ok())
            {
                return Ok(());
            }
            self.links.insert(identity, path.into());
        }
        let target = self.target;
        if let Contents::File(source) = contents {
            return target.add_context(path, self.copy_file(&source, path, status));
        }
        let result = target.with_parent(path, |parent, name| {
            let create_node = |file_type| fs::mknodat(parent, name, file_type, Mode::empty(), 0);
            match (contents, status.entry_type) {
                (Contents::Symlink(symlink_target), _) => {
                    fs::symlinkat(symlink_target, parent, name)
                }
                (_, EntryType::Directory) => fs::mkdirat(parent, name, Mode::RWXU),
                (_, EntryType::Fifo) => create_node(FileType::Fifo),
                (_, EntryType::Socket) => create_node(FileType::Socket),
                _ => Err(Errno::OPNOTSUPP),
            }
        });
        target.add_context(path, result)?;
        if status.is_directory() {
            self.directories.push((path.into(), *status));
            // The umask may have removed a bit.
            return target.set_mode(path, super::journal::OWNER_ACCESS);
        }
        self.set_attributes(path, status)
    }

    fn create_link(&self, source: &Path, path: &Path) -> rustix::io::Result<()> {
        self.target.with_parent(source, |old_parent, old_name| {
            self.target.with_parent(path, |parent, name| {
                fs::linkat(old_parent, old_name, parent, name, AtFlags::empty())
            })
        })
    }

    fn copy_file(&mut self, source: &File, path: &Path, status: &Status) -> io::Result<()> {
        let file = self.target.open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?.into();
        copy_contents(source, &file)?;
        // A security label comes from the destination.
        copy_xattrs(source, &file, |name| {
            !name.starts_with(b"user.overlay.") && !name.starts_with(b"security.")
        });
        fs::fchmod(&file, Mode::from_raw_mode(status.mode))?;
        fs::futimens(&file, &create_timestamps(status.modification_time))?;
        if self.entry_count <= MAX_INDIVIDUAL_SYNCS {
            self.unsynced_files.push((path.into(), file));
        }
        Ok(())
    }

    fn set_attributes(&self, path: &Path, status: &Status) -> Result<()> {
        set_modification_time(self.target, path, status.modification_time)?;
        match status.entry_type {
            EntryType::Symlink => Ok(()),
            _ => self.target.set_mode(path, status.mode),
        }
    }

    /// Copies `source_path` of `source`, which has `status`, and its descendants to `path`.
    pub fn copy_subtree(
        &mut self,
        source: &FileTree,
        source_path: &Path,
        status: Status,
        path: &Path,
    ) -> Result<()> {
        for (descendant, status) in source.list_subtree(source_path, status, false)? {
            let destination = replace_prefix(&descendant, source_path, path);
            self.create_entry(&destination, &status, source.open_contents(&descendant, &status)?)?;
            self.restore_owner(&destination, &status);
        }
        Ok(())
    }

    /// Gives `path` the owner of `status`, as far as this user may.
    pub fn restore_owner(&self, path: &Path, status: &Status) {
        if self.target.get_status(path).ok().flatten().is_none_or(|new| new.owner == status.owner) {
            return;
        }
        let (uid, gid) = status.owner;
        let _ = self.target.with_parent(path, |parent, name| {
            let set_owner = |uid| {
                fs::chownat(parent, name, uid, Some(Gid::from_raw(gid)), AtFlags::SYMLINK_NOFOLLOW)
            };
            set_owner(Some(Uid::from_raw(uid))).or_else(|_| set_owner(None))
        });
    }

    /// Gives the new directories their modes, and writes all new entries to the disk.
    pub fn finish(self) -> Result<()> {
        let syncs_each_entry = self.entry_count <= MAX_INDIVIDUAL_SYNCS;
        for (path, status) in self.directories.iter().rev() {
            if syncs_each_entry {
                self.target.sync_directory(path)?;
            }
            self.set_attributes(path, status)?;
        }
        if !syncs_each_entry {
            return self.target.sync_filesystem();
        }
        let mut files = self.unsynced_files.iter();
        files.try_for_each(|(path, file)| self.target.add_context(path, file.sync_all()))
    }
}

/// Writes the entries of `directories` in `tree` to the disk.
pub fn sync_directories(tree: &FileTree, directories: &BTreeSet<&Path>) -> Result<()> {
    if directories.len() > MAX_INDIVIDUAL_SYNCS {
        return tree.sync_filesystem();
    }
    directories.iter().try_for_each(|path| tree.sync_directory(path))
}

/// Returns `path`, which is at or below `old_prefix`, at the same position below `new_prefix`.
pub fn replace_prefix(path: &Path, old_prefix: &Path, new_prefix: &Path) -> PathBuf {
    new_prefix.iter().chain(path.strip_prefix(old_prefix).unwrap_or(path)).collect()
}

pub fn set_modification_time(tree: &FileTree, path: &Path, time: Time) -> Result<()> {
    let result = tree.with_parent(path, |parent, name| {
        fs::utimensat(parent, name, &create_timestamps(time), AtFlags::SYMLINK_NOFOLLOW)
    });
    tree.add_context(path, result)
}

/// Maps modification times to the nanoseconds before one time, in the same order. A build tool then
/// sees the files as newer than what the host has built meanwhile, and rebuilds none of them.
pub struct TimeMap {
    sorted_times: Vec<Time>,
    end_time: Time,
}

impl TimeMap {
    pub fn new(times: impl Iterator<Item = Time>, end_time: Time) -> Self {
        let times = BTreeSet::from_iter(times.filter(|time| *time <= end_time));
        Self { sorted_times: times.into_iter().collect(), end_time }
    }

    /// Returns `time` itself if it is not in the map.
    pub fn map_time(&self, time: Time) -> Time {
        let index = self.sorted_times.binary_search(&time);
        index.map_or(time, |index| self.end_time - (self.sorted_times.len() - index) as Time)
    }
}
