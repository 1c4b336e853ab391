//! Applies the protection rules to a command's system calls, where there is no git filter.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ravelin_sys::file::open_path_no_symlinks;
use rustix::fs::{CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::checker::AccessChecker;
use super::mutex::lock;
use super::resolve::DirectoryEntry;
use crate::protection::{
    self, BackingTree, Disposition, NewFile, WriteGuard, is_temporary_path, open_index_view,
    restore_index_flags,
};
use crate::quarantine::is_committed;

/// The file name of the only staged file that the broker shows to a command.
pub const TODO_LIST_NAME: &str = "git-rebase-todo";

fn borrow_entry<'a>(entry: &'a DirectoryEntry, path: &'a Path) -> protection::DirectoryEntry<'a> {
    let name = OsStr::from_bytes(&entry.file_name);
    protection::DirectoryEntry { directory: entry.directory.as_fd(), name, path }
}

impl AccessChecker {
    /// Returns the host's path for `path`. The protection rules know no other.
    fn to_source_path<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        self.path_rules().mounts().to_source_path(path)
    }

    /// Calls `check` if the broker guards one of `paths`. Otherwise returns `unguarded`.
    fn with_guard<T>(
        &self,
        paths: &[&Path],
        unguarded: T,
        check: impl FnOnce(&mut WriteGuard) -> Result<T>,
    ) -> Result<T> {
        self.flush_pending_files(false);
        let rules = &self.plan.protection().rules;
        let is_protected = |path: &&Path| {
            path.is_absolute()
                && (rules.find_protected_path(path).is_some() || is_temporary_path(path))
        };
        match &self.write_guard {
            Some(guard) if paths.iter().any(is_protected) => check(&mut lock(guard)),
            _ => Ok(unguarded),
        }
    }

    /// Checks the protected files that a command has written. Unless `is_last`, it leaves those that
    /// are still open.
    pub fn flush_pending_files(&self, is_last: bool) {
        let Some(mut guard) = self.write_guard.as_ref().map(lock) else { return };
        guard.flush_state_files();
        let history = self.history.get().filter(|_| !is_last);
        for script in guard.pending_scripts.extract_if(.., |script| is_last || script.is_closed()) {
            script.finish(|path, contents| {
                history.is_some_and(|history| is_committed(&self.plan, history, path, contents))
            });
        }
    }

    /// Checks an `open` of `path`. Returns the descriptor, if it is not that of the file itself or
    /// had to be opened for the check.
    pub(super) fn open_protected_file(
        &self,
        path: &Path,
        flags: OFlags,
        mode: Mode,
    ) -> Result<Option<OwnedFd>> {
        let path = &*self.to_source_path(path);
        if !flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC) {
            if !path.ends_with(TODO_LIST_NAME) {
                return Ok(open_index_view(&self.plan, path));
            }
            return self.with_guard(&[path], None, |guard| {
                BackingTree::default().with_entry(path, |entry| {
                    let name = guard.resolve_name(entry);
                    let open_staged = || Ok(entry.with_name(&name).open_file(flags, mode)?.0);
                    (name != entry.name).then(open_staged).transpose()
                })
            });
        }
        let paths: &[_] = if flags.contains(OFlags::TMPFILE) { &[] } else { &[path] };
        self.with_guard(paths, None, |guard| {
            BackingTree::default()
                .with_entry(path, |entry| guard.open_for_writing(entry, flags, mode))
        })
    }

    pub(super) fn check_protected_creation(
        &self,
        entry: &DirectoryEntry,
        new_file: NewFile,
    ) -> Result<()> {
        let path = &*self.to_source_path(&entry.path);
        self.with_guard(&[path], (), |guard| guard.check_creation(path, new_file))
    }

    pub(super) fn check_protected_link(
        &self,
        source: &Path,
        destination: &Path,
        file_type: FileType,
    ) -> Result<()> {
        let source = &*self.to_source_path(source);
        let destination = &*self.to_source_path(destination);
        self.with_guard(&[source, destination], (), |guard| {
            guard.check_link(source, destination, file_type)
        })
    }

    pub(super) fn check_protected_attributes(
        &self,
        path: &Path,
        changes_length: bool,
    ) -> Result<()> {
        let path = &*self.to_source_path(path);
        self.with_guard(&[path], (), |guard| {
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
            let directory = open_path_no_symlinks(CWD, parent)?;
            let entry = protection::DirectoryEntry { directory: directory.as_fd(), name, path };
            guard.check_attributes(entry, changes_length).map(drop)
        })
    }

    pub(super) fn remove_protected_entry(&self, entry: &DirectoryEntry) -> Result<Disposition> {
        let path = &*self.to_source_path(&entry.path);
        self.with_guard(&[path], Disposition::Proceed, |guard| {
            guard.remove(borrow_entry(entry, path))
        })
    }

    pub(super) fn rename_protected_entry(
        &self,
        source: &DirectoryEntry,
        destination: &DirectoryEntry,
        flags: RenameFlags,
    ) -> Result<Disposition> {
        let paths = [source, destination].map(|entry| self.to_source_path(&entry.path));
        let source = borrow_entry(source, &paths[0]);
        let destination = borrow_entry(destination, &paths[1]);
        restore_index_flags(&self.plan, source, destination)?;
        self.with_guard(&[source.path, destination.path], Disposition::Proceed, |guard| {
            guard.rename(source, destination, flags)
        })
    }
}
