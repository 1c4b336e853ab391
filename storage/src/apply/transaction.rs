//! The steps that an apply and an undo share, up to the commit.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, RenameFlags, fsync, renameat_with};
use rustix::io::Errno;

use super::entry_writer::{EntryWriter, sync_directories};
use super::journal::{Direction, DirectoryStep, JOURNAL_FILE, Journal, OWNER_ACCESS, Phase};
use super::overlay_state::OverlayState;
use super::recovery::resolve_journal;
use crate::diff::file_tree::FileTree;
use crate::diff::record_file::{Durability, create_directory, get_record_directory, write_record};
use crate::diff::restorations::Restorations;
use crate::diff::status::{Time, create_time_barrier};
use crate::diff::{ChangeError, Result, Status};
use crate::overlay::{IdleLock, Overlay};

pub struct Transaction {
    pub journal: Journal,
    /// By tree key.
    pub hosts: BTreeMap<String, FileTree>,
    /// The overlay's `apply` directory.
    pub records: FileTree,
}

impl Transaction {
    pub fn open(overlay: &Overlay, journal: Journal) -> Result<Self> {
        let directory = get_record_directory(overlay);
        create_directory(&directory)?;
        let hosts = overlay.trees().iter();
        let hosts = hosts.map(|tree| Ok((tree.key.clone(), FileTree::open_host(tree)?)));
        let hosts: BTreeMap<_, _> = hosts.collect::<Result<_>>()?;
        let step_keys = journal.steps.iter().map(|step| &step.tree_key);
        let mut keys = step_keys.chain(journal.directories.iter().map(|step| &step.tree_key));
        if !keys.all(|key| hosts.contains_key(key)) {
            return Err(ChangeError::CorruptRecord(directory));
        }
        Ok(Self { journal, hosts, records: FileTree::open_directory(&directory)? })
    }

    /// Runs the transaction. `stage` creates the sibling of each step that has a new entry, and
    /// `get_state` returns the overlay's next state once all are swapped. After a failure of either,
    /// or of a swap, the host's trees are as they were.
    pub fn run(
        mut self,
        overlay: &mut Overlay,
        lock: &IdleLock,
        stage: impl FnOnce(&mut Self) -> Result<()>,
        get_state: impl FnOnce(&Self, &Overlay) -> Result<OverlayState>,
    ) -> Result<()> {
        let run_steps = || {
            self.enter_phase(Phase::Staging)?;
            self.widen_directories()?;
            stage(&mut self)?;
            self.record_staged_entries()?;
            self.enter_phase(Phase::Swapping)?;
            self.swap_entries()?;
            let state = get_state(&self, overlay)?;
            self.enter_phase(Phase::Committed(state))
        };
        let result = run_steps();
        match resolve_journal(overlay, lock)? {
            Some(Phase::Committed(_)) => Ok(()),
            _ => result,
        }
    }

    fn enter_phase(&mut self, phase: Phase) -> Result<()> {
        self.journal.phase = phase;
        let path = self.records.get_absolute_path(JOURNAL_FILE.as_ref());
        write_record(&path, &self.journal, Durability::Disk)
    }

    pub fn create_time_barrier(&self) -> Time {
        create_time_barrier(&self.records.get_absolute_path(Path::new("")))
    }

    /// Returns the tree and the path of the step `index`.
    pub fn locate_step(&self, index: usize) -> (&FileTree, &Path) {
        let step = &self.journal.steps[index];
        (&self.hosts[&step.tree_key], &step.path.0)
    }

    /// Lists the directories whose modes the transaction changes, if only for its duration.
    fn list_mode_changes(&self) -> impl DoubleEndedIterator<Item = &DirectoryStep> {
        self.journal.directories.iter().filter(|directory| {
            directory.old_mode != directory.new_mode
                || directory.old_mode & OWNER_ACCESS != OWNER_ACCESS
        })
    }

    fn set_directory_mode(&self, directory: &DirectoryStep, mode: u32) -> Result<()> {
        let host = &self.hosts[&directory.tree_key];
        // After a crash, the host may have removed it.
        match host.get_status(&directory.path.0)? {
            Some(status) if status.is_directory() => host.set_mode(&directory.path.0, mode),
            _ => Ok(()),
        }
    }

    /// Lets the owner change the entries of each directory.
    pub fn widen_directories(&self) -> Result<()> {
        self.list_mode_changes().try_for_each(|directory| {
            // Others get no access that they lack before or after.
            let mode = directory.old_mode & (directory.new_mode | !0o777);
            self.set_directory_mode(directory, mode | OWNER_ACCESS)
        })
    }

    /// Gives each directory its final mode, and writes that and its entries to the disk.
    pub fn set_directory_modes(&self, get_mode: impl Fn(&DirectoryStep) -> u32) -> Result<()> {
        self.sync_parents()?;
        for directory in self.list_mode_changes().rev() {
            let host = &self.hosts[&directory.tree_key];
            // The final mode may deny this open.
            let file = host.open(&directory.path.0, OFlags::RDONLY | OFlags::DIRECTORY);
            self.set_directory_mode(directory, get_mode(directory))?;
            if file.and_then(fsync).is_err() {
                host.sync_filesystem()?;
            }
        }
        Ok(())
    }

    fn record_staged_entries(&mut self) -> Result<()> {
        for index in 0..self.journal.steps.len() {
            if self.journal.steps[index].new.is_some() {
                let (host, _) = self.locate_step(index);
                let sibling = self.journal.get_sibling_path(index);
                let status = host.get_status(&sibling)?.ok_or(Errno::NOENT);
                self.journal.steps[index].new = Some(host.add_context(&sibling, status)?);
            }
        }
        self.journal.staging_time = self.create_time_barrier();
        self.sync_parents()
    }

    /// Writes each directory that contains a step to the disk.
    pub fn sync_parents(&self) -> Result<()> {
        for (key, host) in &self.hosts {
            let steps = self.journal.steps.iter().filter(|step| step.tree_key == *key);
            let parents = BTreeSet::from_iter(steps.filter_map(|step| step.path.0.parent()));
            let can_open =
                |path: &&Path| host.open(path, OFlags::RDONLY | OFlags::DIRECTORY).is_ok();
            match sync_directories(host, &parents) {
                // The host may have removed or replaced a parent, or an ancestor of it.
                Err(_) if !parents.iter().all(can_open) => host.sync_filesystem()?,
                result => result?,
            }
        }
        Ok(())
    }

    fn swap_entries(&self) -> Result<()> {
        let is_apply = self.journal.direction == Direction::Apply;
        let mut backup_writer = EntryWriter::new(&self.records);
        for (index, step) in self.journal.steps.iter().enumerate() {
            let (host, path) = self.locate_step(index);
            let sibling = self.journal.get_sibling_path(index);
            let create_conflict = || ChangeError::Conflict(vec![host.get_absolute_path(path)]);
            let result = match (step.old, step.new) {
                (None, None) => Ok(()),
                (None, Some(_)) => host.rename(&sibling, host, path),
                (Some(_), None) => host.rename(path, host, &sibling),
                (Some(_), Some(_)) => exchange_entries(host, path, &sibling),
            };
            let is_race = |error: &ChangeError| {
                error.has_kind(ErrorKind::AlreadyExists) || error.has_kind(ErrorKind::NotFound)
            };
            result.map_err(|error| if is_race(&error) { create_conflict() } else { error })?;
            // Once it is out of the way, no change by path can follow this check.
            let Some(old) = step.old else { continue };
            if !is_unchanged(host, &sibling, &old, self.journal.check_time)? {
                return Err(create_conflict());
            }
            let backup = self.journal.get_backup_path(index);
            if is_apply && !move_entry((host, &sibling), (&self.records, &backup), &old)? {
                backup_writer.copy_subtree(host, &sibling, old, &backup)?;
            }
        }
        backup_writer.finish()?;
        self.sync_parents()
    }
}

/// Returns the latest change time of `entries` in `host`, without the effect of `restorations`.
pub fn get_last_change_time(
    host: &FileTree,
    entries: &[(PathBuf, Status)],
    restorations: &Restorations,
) -> Time {
    let get_time = |(path, status): &(PathBuf, Status)| {
        restorations.get_original_change_time(&host.get_absolute_path(path), status.change_time)
    };
    entries.iter().map(get_time).max().unwrap_or(0)
}

/// Whether `path` is the entry `expected`, and none of its descendants has changed after `time`.
pub fn is_unchanged(host: &FileTree, path: &Path, expected: &Status, time: Time) -> Result<bool> {
    let Some(status) = host.get_status(path)?.filter(|status| status.is_same_version(expected))
    else {
        return Ok(false);
    };
    let entries = host.list_subtree(path, status, true)?;
    Ok(!entries[1..].iter().any(|(_, status)| status.is_changed_after(time)))
}

/// Moves an entry with `status` to another directory. Returns false if that is on another mount.
pub fn move_entry(
    (source_tree, source): (&FileTree, &Path),
    (target_tree, destination): (&FileTree, &Path),
    status: &Status,
) -> Result<bool> {
    // The move changes the `..` of a directory, which needs write permission.
    let is_widened = status.is_directory() && status.mode & OWNER_ACCESS != OWNER_ACCESS;
    if is_widened {
        source_tree.set_mode(source, status.mode | OWNER_ACCESS)?;
    }
    let result = source_tree.rename(source, target_tree, destination);
    match &result {
        Ok(()) if is_widened => target_tree.set_mode(destination, status.mode)?,
        Err(_) if is_widened => source_tree.set_mode(source, status.mode)?,
        _ => {}
    }
    match result {
        Err(error) if error.has_kind(ErrorKind::CrossesDevices) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Returns the path that an entry passes through where an exchange takes three renames.
pub fn get_exchange_path(sibling: &Path) -> PathBuf {
    sibling.with_extension("exchange")
}

/// Exchanges `path` and its `sibling`, atomically if the file system can.
pub fn exchange_entries(host: &FileTree, path: &Path, sibling: &Path) -> Result<()> {
    let result = host.with_parent(path, |parent, name| {
        let sibling_name = sibling.file_name().unwrap_or_default();
        renameat_with(parent, name, parent, sibling_name, RenameFlags::EXCHANGE)
    });
    if result != Err(Errno::INVAL) {
        return host.add_context(path, result);
    }
    let exchange_path = get_exchange_path(sibling);
    host.rename(path, host, &exchange_path)?;
    host.rename(sibling, host, path)?;
    host.rename(&exchange_path, host, sibling)
}
