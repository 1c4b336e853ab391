//! Finishes a committed transaction, or rolls back any other. This is also the last part of every
//! transaction that does not crash. Each step can be repeated.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::journal::{ChangeTimes, Direction, JOURNAL_FILE, Journal, Phase, Step, UNDO_PREFIX};
use super::overlay_state::{OverlayState, release_layers};
use super::transaction::{
    Transaction, exchange_entries, get_exchange_path, is_unchanged, move_entry,
};
use crate::diff::record_file::{get_path_key, get_record_directory, read_record, remove_record};
use crate::diff::restorations::{Restoration, RestorationLog, Restorations};
use crate::diff::status::Time;
use crate::diff::{ChangeError, Result, Status};
use crate::overlay::{IdleLock, Overlay};

/// Finishes or rolls back the transaction of `overlay` that a crash interrupted, if there is one.
pub fn recover(overlay: &mut Overlay) -> Result<()> {
    match get_record_directory(overlay).join(JOURNAL_FILE).symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        _ => {
            let lock = overlay.lock_idle()?;
            resolve_journal(overlay, &lock).map(drop)
        }
    }
}

/// Returns the phase that the transaction had reached, or `None` if there is no journal.
pub(super) fn resolve_journal(overlay: &mut Overlay, lock: &IdleLock) -> Result<Option<Phase>> {
    let directory = get_record_directory(overlay);
    let path = directory.join(JOURNAL_FILE);
    let mut kept_paths = Vec::new();
    let mut resolve = || {
        let Some(journal) = read_record::<Journal>(&path)? else { return Ok(None) };
        let transaction = Transaction::open(overlay, journal)?;
        transaction.widen_directories()?;
        match &transaction.journal.phase {
            Phase::Committed(state) => finish(&transaction, overlay, lock, state)?,
            _ => kept_paths = roll_back(&transaction, overlay)?,
        }
        remove_record(&path)?;
        transaction.records.sync_directory(Path::new(""))?;
        Ok(Some(transaction.journal.phase))
    };
    match resolve() {
        Err(error) => Err(ChangeError::Recovery { directory, error: Box::new(error) }),
        Ok(phase) if kept_paths.is_empty() => Ok(phase),
        Ok(_) => Err(ChangeError::KeptVersions(kept_paths)),
    }
}

fn finish(
    transaction: &Transaction,
    overlay: &mut Overlay,
    lock: &IdleLock,
    state: &OverlayState,
) -> Result<()> {
    let journal = &transaction.journal;
    for index in 0..journal.steps.len() {
        transaction.locate_step(index).0.remove(&journal.get_sibling_path(index))?;
    }
    let undo_name = journal.get_undo_name();
    let is_obsolete = |name: &str| journal.direction != Direction::Apply || name != undo_name;
    // This frees space before anything is written.
    remove_backups(transaction, is_obsolete)?;
    state.install(overlay, lock)?;
    release_layers(overlay, is_obsolete)?;
    let restored_steps = match journal.direction {
        Direction::Apply => Vec::new(),
        Direction::Undo { .. } => {
            list_unchanged_steps(transaction, |step| step.new, journal.staging_time)
        }
    };
    transaction.set_directory_modes(|directory| directory.new_mode)?;
    match journal.direction {
        Direction::Undo { displacement_time } => {
            log_restorations(transaction, overlay, &restored_steps, displacement_time, |times| {
                times.new
            })
        }
        // This clean-up has changed directories after the baseline of the remaining changes.
        Direction::Apply if !overlay.list_layers().is_empty() => {
            log_restorations(transaction, overlay, &[], Time::MAX, |_| journal.staging_time)
        }
        Direction::Apply => {}
    }
    Ok(())
}

/// Returns the paths of the old entries that could not be put back.
fn roll_back(transaction: &Transaction, overlay: &Overlay) -> Result<Vec<PathBuf>> {
    let journal = &transaction.journal;
    let mut kept_paths = Vec::new();
    if let Phase::Swapping = journal.phase {
        for index in (0..journal.steps.len()).rev() {
            kept_paths.extend(reverse_swap(transaction, index)?);
        }
        transaction.sync_parents()?;
    }
    let restored_steps = list_unchanged_steps(transaction, |step| step.old, journal.check_time);
    for index in 0..journal.steps.len() {
        unstage_entry(transaction, index)?;
    }
    if journal.direction == Direction::Apply {
        let undo_name = journal.get_undo_name();
        remove_backups(transaction, |name| name == undo_name)?;
        release_layers(overlay, |name| name == undo_name)?;
    }
    transaction.set_directory_modes(|directory| directory.old_mode)?;
    log_restorations(transaction, overlay, &restored_steps, journal.check_time, |times| times.old);
    Ok(kept_paths)
}

/// Puts back the old entry of the step `index`, if it was swapped. If the host has changed the path
/// since, both versions are kept, and the path of the old one is returned.
fn reverse_swap(transaction: &Transaction, index: usize) -> Result<Option<PathBuf>> {
    let Transaction { journal, records, .. } = transaction;
    let Step { old, new, .. } = &journal.steps[index];
    let (host, path) = transaction.locate_step(index);
    let sibling = journal.get_sibling_path(index);
    let exchange_path = get_exchange_path(&sibling);
    if host.get_status(&exchange_path)?.is_some() {
        match host.get_status(&sibling)? {
            None => host.rename(&exchange_path, host, &sibling)?,
            Some(_) if host.get_status(path)?.is_none() => {
                host.rename(&exchange_path, host, path)?
            }
            Some(_) => return keep_entry(transaction, index, &exchange_path),
        }
    }
    let mut displaced = host.get_status(&sibling)?;
    if displaced.zip(*new).is_some_and(|(sibling, staged)| sibling.inode == staged.inode) {
        return Ok(None);
    }
    let backup = journal.get_backup_path(index);
    if let (Direction::Apply, Some(old)) = (journal.direction, old) {
        if displaced.is_some() {
            // Only a copy can be there, which a later recovery must not take for the entry itself.
            records.remove(&backup)?;
        } else if records.get_status(&backup)?.is_some() {
            let has_parent = host.get_status(path.parent().unwrap_or(path))?;
            let has_parent = has_parent.is_some_and(|parent| parent.is_directory());
            let destination = if has_parent {
                &sibling
            } else {
                Path::new(sibling.file_name().unwrap_or_default())
            };
            if !move_entry((records, &backup), (host, destination), old)? {
                return keep_backup(transaction, index);
            }
            if !has_parent {
                return keep_entry(transaction, index, destination);
            }
            displaced = Some(*old);
        }
    }
    // A crash in the middle of a move leaves a wider mode.
    if let (Some(displaced), Some(old)) = (displaced, old)
        && old.is_directory()
        && displaced.inode == old.inode
    {
        host.set_mode(&sibling, old.mode)?;
    }
    let is_staged = match new {
        Some(staged) => is_unchanged(host, path, staged, journal.staging_time)?,
        None => false,
    };
    match (displaced.is_some(), is_staged) {
        (true, true) => exchange_entries(host, path, &sibling)?,
        (true, false) if host.get_status(path)?.is_none() => host.rename(&sibling, host, path)?,
        (true, false) => return keep_entry(transaction, index, &sibling),
        (false, true) if old.is_none() => host.rename(path, host, &sibling)?,
        (false, _) => {}
    }
    Ok(None)
}

/// Renames `source`, which has the old entry of the step `index`, so that no clean-up removes it.
fn keep_entry(transaction: &Transaction, index: usize, source: &Path) -> Result<Option<PathBuf>> {
    let (host, _) = transaction.locate_step(index);
    let destination = source.with_file_name(format_kept_name(transaction, index));
    host.rename(source, host, &destination)?;
    Ok(Some(host.get_absolute_path(&destination)))
}

/// Like [`keep_entry`], for a backup that is on another mount and whose sibling has been deleted.
fn keep_backup(transaction: &Transaction, index: usize) -> Result<Option<PathBuf>> {
    let records = &transaction.records;
    let destination = PathBuf::from(format_kept_name(transaction, index));
    records.rename(&transaction.journal.get_backup_path(index), records, &destination)?;
    Ok(Some(records.get_absolute_path(&destination)))
}

/// It has no part of the original name, which a tool may run or which may be at the length limit.
fn format_kept_name(transaction: &Transaction, index: usize) -> OsString {
    format!("ravelin-kept-{:x}-{index}", transaction.journal.check_time).into()
}

/// Removes the staged entry of the step `index`. An undo returns it to the backups.
fn unstage_entry(transaction: &Transaction, index: usize) -> Result<()> {
    let Transaction { journal, records, .. } = transaction;
    let (host, _) = transaction.locate_step(index);
    let sibling = journal.get_sibling_path(index);
    let backup = journal.get_backup_path(index);
    if let (Direction::Undo { .. }, Some(staged)) = (journal.direction, &journal.steps[index].new)
        && host.get_status(&sibling)?.is_some()
        && records.get_status(&backup)?.is_none()
        && move_entry((host, &sibling), (records, &backup), staged)?
    {
        return Ok(());
    }
    host.remove(&sibling)
}

/// Removes each directory of backups whose name `is_removed` accepts.
fn remove_backups(transaction: &Transaction, is_removed: impl Fn(&str) -> bool) -> Result<()> {
    for (name, _) in transaction.records.list_directory(Path::new(""))? {
        if name.to_str().is_some_and(|name| name.starts_with(UNDO_PREFIX) && is_removed(name)) {
            transaction.records.remove(name.as_ref())?;
        }
    }
    Ok(())
}

/// Lists the steps whose paths have the entry that `get_entry` selects, unchanged since `time`.
fn list_unchanged_steps(
    transaction: &Transaction,
    get_entry: impl Fn(&Step) -> Option<Status>,
    time: Time,
) -> Vec<&Step> {
    let is_in_place = |step: &&Step| {
        let host = &transaction.hosts[&step.tree_key];
        get_entry(step)
            .is_some_and(|entry| is_unchanged(host, &step.path.0, &entry, time).unwrap_or(false))
    };
    transaction.journal.steps.iter().filter(is_in_place).collect()
}

/// Logs that `steps` and the transaction's directories are as they were at `displacement_time`. A
/// failure only makes them conflicts later, and must not keep a full disk from being recovered.
fn log_restorations(
    transaction: &Transaction,
    overlay: &Overlay,
    steps: &[&Step],
    displacement_time: Time,
    get_time: impl Fn(ChangeTimes) -> Time,
) {
    let restoration_time = transaction.create_time_barrier();
    let create_entry = |tree_key: &String, path: &Path, times| {
        let path = transaction.hosts[tree_key].get_absolute_path(path);
        let original_change_time = get_time(times);
        let restoration = Restoration { original_change_time, displacement_time, restoration_time };
        (get_path_key(&path).to_vec(), restoration)
    };
    let subtrees =
        steps.iter().map(|step| create_entry(&step.tree_key, &step.path.0, step.change_times));
    let directories = transaction.journal.directories.iter();
    let directories =
        directories.map(|step| create_entry(&step.tree_key, &step.path.0, step.change_times));
    let log = RestorationLog { subtrees: subtrees.collect(), directories: directories.collect() };
    let _ = Restorations::new(overlay).extend_log(log, restoration_time);
}
