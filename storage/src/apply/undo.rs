//! The transaction of an undo.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::entry_writer::{EntryWriter, TimeMap, set_modification_time};
use super::journal::{
    ChangeTimes, Direction, DirectoryStep, Journal, Phase, Step, UNDO_PREFIX, UNDO_RECORD_FILE,
    UndoRecord,
};
use super::overlay_state::OverlayState;
use super::transaction::{Transaction, get_last_change_time, move_entry};
use crate::diff::baseline::Baseline;
use crate::diff::record_file::{get_record_directory, read_record};
use crate::diff::restorations::Restorations;
use crate::diff::status::Time;
use crate::diff::{ChangeError, Result, Status};
use crate::overlay::{IdleLock, Overlay};

/// Reverses the last apply of `overlay`, which gets its changes and snapshots back. With
/// `overwrites_conflicts`, what the host has changed at those paths since is lost.
pub fn undo_changes(
    overlay: &mut Overlay,
    lock: &IdleLock,
    overwrites_conflicts: bool,
) -> Result<()> {
    let UndoRecord { journal: applied, apply_time, previous_state } = read_undo_record(overlay)?;
    let state = previous_state.stack(OverlayState::capture(overlay, Baseline::load(overlay)?)?);
    let restorations = Restorations::new(overlay);
    let mut transaction = Transaction::open(overlay, reverse_journal(&applied))?;
    transaction.journal.check_time = transaction.create_time_barrier();
    let mut conflicts = inspect_directories(&mut transaction, &restorations)?;
    // A step may be in a directory that is accessible only during the transaction.
    let stage = |transaction: &mut Transaction| {
        for (index, step) in applied.steps.iter().enumerate() {
            conflicts.extend(inspect_step(
                transaction,
                index,
                step.new,
                apply_time,
                &restorations,
            )?);
        }
        if !conflicts.is_empty() && !overwrites_conflicts {
            return Err(ChangeError::Conflict(conflicts.into_iter().collect()));
        }
        stage_backups(transaction)
    };
    transaction.run(overlay, lock, stage, |_, _| Ok(state))
}

fn read_undo_record(overlay: &Overlay) -> Result<UndoRecord> {
    let mut entries = get_record_directory(overlay).read_dir().into_iter().flatten().flatten();
    let backups =
        entries.find(|entry| entry.file_name().to_string_lossy().starts_with(UNDO_PREFIX));
    let path = backups.ok_or(ChangeError::NothingToUndo)?.path().join(UNDO_RECORD_FILE);
    read_record(&path)?.ok_or(ChangeError::CorruptRecord(path))
}

/// Returns the journal that reverses `applied`. The old side of each step is not yet known.
fn reverse_journal(applied: &Journal) -> Journal {
    let reverse_times = |times: ChangeTimes| ChangeTimes { old: Time::MAX, new: times.old };
    let reverse_step = |step: &Step| Step {
        old: None,
        new: step.old,
        change_times: reverse_times(step.change_times),
        ..step.clone()
    };
    let reverse_directory = |step: &DirectoryStep| DirectoryStep {
        old_mode: step.new_mode,
        new_mode: step.old_mode,
        change_times: reverse_times(step.change_times),
        ..step.clone()
    };
    Journal {
        id: applied.id,
        direction: Direction::Undo { displacement_time: applied.check_time },
        phase: Phase::Staging,
        check_time: 0,
        staging_time: 0,
        steps: applied.steps.iter().map(reverse_step).collect(),
        directories: applied.directories.iter().map(reverse_directory).collect(),
    }
}

/// Enters the current state of each directory in the journal. Returns those that are in conflict.
fn inspect_directories(
    transaction: &mut Transaction,
    restorations: &Restorations,
) -> Result<BTreeSet<PathBuf>> {
    let mut conflicts = BTreeSet::new();
    for directory in &mut transaction.journal.directories {
        let host = &transaction.hosts[&directory.tree_key];
        let path: &Path = &directory.path.0;
        let status = match host.get_status(path) {
            // The apply has made an ancestor inaccessible.
            Err(error) if error.has_kind(ErrorKind::PermissionDenied) => continue,
            status => status?.filter(Status::is_directory),
        };
        let changes_mode = directory.old_mode != directory.new_mode;
        if status.is_none_or(|status| changes_mode && status.mode != directory.old_mode) {
            conflicts.insert(host.get_absolute_path(path));
        }
        let Some(status) = status else { continue };
        directory.change_times.old =
            get_last_change_time(host, &[(path.into(), status)], restorations);
        directory.old_mode = status.mode;
        if !changes_mode {
            directory.new_mode = status.mode;
        }
    }
    Ok(conflicts)
}

/// Enters the current entry of the step `index` in the journal. Returns the paths at which it differs
/// from the entry `applied` as that was at `apply_time`.
fn inspect_step(
    transaction: &mut Transaction,
    index: usize,
    applied: Option<Status>,
    apply_time: Time,
    restorations: &Restorations,
) -> Result<Vec<PathBuf>> {
    let (host, path) = transaction.locate_step(index);
    let current = host.get_status(path)?;
    let entries = current.map(|status| host.list_subtree(path, status, true)).transpose()?;
    let entries = entries.unwrap_or_default();
    let mut conflicts: Vec<_> = entries
        .iter()
        .map(|(path, status)| (host.get_absolute_path(path), status.change_time))
        .filter(|(path, change_time)| restorations.has_changed(path, *change_time, apply_time))
        .map(|(path, _)| path)
        .collect();
    let is_replaced = match (current, applied) {
        // A change in the same clock tick as the apply may have an earlier time.
        (Some(current), Some(applied)) => {
            current.change_time <= apply_time && !current.is_same_version(&applied)
        }
        (current, applied) => current.is_some() != applied.is_some(),
    };
    conflicts.extend(is_replaced.then(|| host.get_absolute_path(path)));
    let change_time = get_last_change_time(host, &entries, restorations);
    let step = &mut transaction.journal.steps[index];
    step.old = current;
    step.change_times.old = change_time;
    Ok(conflicts)
}

fn stage_backups(transaction: &Transaction) -> Result<()> {
    let Transaction { journal, hosts, records } = transaction;
    let get_replaced_time = |step: &Step| {
        step.old.and(step.new).filter(Status::is_file).map(|status| status.modification_time)
    };
    let time_map =
        TimeMap::new(journal.steps.iter().filter_map(get_replaced_time), journal.check_time);
    for (key, host) in hosts {
        let mut writer = EntryWriter::new(host);
        for (index, step) in journal.steps.iter().enumerate() {
            let Some(status) = step.new.filter(|_| step.tree_key == *key) else { continue };
            let backup = journal.get_backup_path(index);
            let sibling = journal.get_sibling_path(index);
            if !move_entry((records, &backup), (host, &sibling), &status)? {
                writer.copy_subtree(records, &backup, status, &sibling)?;
            }
            if let Some(time) = get_replaced_time(step) {
                // Only the file's owner may do this.
                let _ = set_modification_time(host, &sibling, time_map.map_time(time));
            }
        }
        writer.finish()?;
    }
    Ok(())
}
