//! The transaction of an apply.

use std::collections::BTreeMap;
use std::path::Path;

use ravelin_proto::request::WirePath;
use rustix::io::Errno;

use super::entry_writer::{EntryWriter, TimeMap, replace_prefix};
use super::journal::{
    ChangeTimes, Direction, DirectoryStep, Journal, Phase, Step, UNDO_RECORD_FILE, UndoRecord,
};
use super::overlay_state::{OverlayState, keep_layers};
use super::remainder::create_remainder;
use super::transaction::{Transaction, get_last_change_time};
use crate::diff::record_file::{Durability, create_directory, write_record};
use crate::diff::restorations::Restorations;
use crate::diff::{ChangeError, Comparison, Difference, Result, Status};
use crate::overlay::{IdleLock, Overlay};

/// Writes the differences that `selection` marks to the host, all or none of them. `overlay` then
/// has only the others, and no snapshot. With `overwrites_conflicts`, a conflict is not an error.
///
/// `comparison` must have been made under `lock`.
pub fn apply_changes(
    overlay: &mut Overlay,
    lock: &IdleLock,
    comparison: &Comparison,
    selection: &[bool],
    overwrites_conflicts: bool,
) -> Result<()> {
    let differences = comparison.differences.iter().zip(selection);
    let selected: Vec<_> = differences
        .filter_map(|(difference, is_selected)| is_selected.then_some(difference))
        .collect();
    let conflicts = selected.iter().filter(|difference| difference.has_conflict);
    let conflicts: Vec<_> = conflicts.map(|difference| difference.absolute_path.clone()).collect();
    if !conflicts.is_empty() && !overwrites_conflicts {
        return Err(ChangeError::Conflict(conflicts));
    }
    if selected.is_empty() {
        return Ok(());
    }
    let groups = group_by_step(&selected);
    let journal = create_journal(comparison, &selected, &groups, &Restorations::new(overlay))?;
    let stage = |transaction: &mut Transaction| stage_entries(transaction, comparison, &groups);
    let get_state = |transaction: &Transaction, overlay: &Overlay| {
        let apply_time = transaction.create_time_barrier();
        let state = create_remainder(overlay, comparison, selection, apply_time)?;
        let previous_state = OverlayState::capture(overlay, comparison.baseline.clone())?;
        let undo_name = transaction.journal.get_undo_name();
        keep_layers(overlay, &undo_name, [&previous_state, &state])?;
        let record =
            UndoRecord { journal: transaction.journal.clone(), apply_time, previous_state };
        let path = Path::new(&undo_name).join(UNDO_RECORD_FILE);
        write_record(&transaction.records.get_absolute_path(&path), &record, Durability::Disk)?;
        Ok(state)
    };
    Transaction::open(overlay, journal)?.run(overlay, lock, stage, get_state)
}

/// Groups each difference that replaces an entry with those of its descendants.
fn group_by_step<'a>(selected: &[&'a Difference]) -> Vec<Vec<&'a Difference>> {
    let mut groups: Vec<Vec<&Difference>> = Vec::new();
    for difference in selected.iter().filter(|difference| !difference.keeps_directory()) {
        match groups.last_mut() {
            Some(group) if difference.absolute_path.starts_with(&group[0].absolute_path) => {
                group.push(difference)
            }
            _ => groups.push(vec![difference]),
        }
    }
    groups
}

fn create_journal(
    comparison: &Comparison,
    selected: &[&Difference],
    groups: &[Vec<&Difference>],
    restorations: &Restorations,
) -> Result<Journal> {
    let mut new_modes = BTreeMap::new();
    let mut steps = Vec::new();
    for group in groups {
        let Difference { tree_index, path, old, new, .. } = group[0];
        let tree = &comparison.trees[*tree_index];
        let old_entries = group.iter().filter_map(|entry| Some((entry.path.clone(), entry.old?)));
        let old_time = get_last_change_time(&tree.host, &Vec::from_iter(old_entries), restorations);
        new_modes.insert((*tree_index, path.parent().unwrap_or(path)), None);
        steps.push(Step {
            tree_key: tree.key.clone(),
            path: WirePath(path.clone()),
            old: *old,
            new: *new,
            change_times: ChangeTimes { old: old_time, new: 0 },
        });
    }
    for difference in selected.iter().filter(|difference| difference.keeps_directory()) {
        let new_mode = difference.new.map(|new| new.mode);
        new_modes.insert((difference.tree_index, &difference.path), new_mode);
    }
    let mut directories = Vec::new();
    for ((tree_index, path), new_mode) in new_modes {
        let tree = &comparison.trees[tree_index];
        let status = tree.host.get_status(path)?.filter(Status::is_directory).ok_or(Errno::NOENT);
        let status = tree.host.add_context(path, status)?;
        let old_time = get_last_change_time(&tree.host, &[(path.into(), status)], restorations);
        directories.push(DirectoryStep {
            tree_key: tree.key.clone(),
            path: WirePath(path.into()),
            old_mode: status.mode,
            new_mode: new_mode.unwrap_or(status.mode),
            change_times: ChangeTimes { old: old_time, new: 0 },
        });
    }
    Ok(Journal {
        id: comparison.time as u64,
        direction: Direction::Apply,
        phase: Phase::Staging,
        check_time: comparison.time,
        staging_time: 0,
        steps,
        directories,
    })
}

fn stage_entries(
    transaction: &Transaction,
    comparison: &Comparison,
    groups: &[Vec<&Difference>],
) -> Result<()> {
    let Transaction { journal, records, .. } = transaction;
    create_directory(&records.get_absolute_path(journal.get_undo_name().as_ref()))?;
    // An older time was set on purpose, or kept by a rename.
    let write_times = groups.iter().flatten().filter_map(|difference| {
        Some(difference.new?.modification_time).filter(|time| *time >= difference.start_time)
    });
    let time_map = TimeMap::new(write_times, comparison.time);
    for (tree_index, tree) in comparison.trees.iter().enumerate() {
        let mut writer = EntryWriter::new(&tree.host);
        writer.links.clone_from(&tree.unchanged_links);
        for (index, group) in groups.iter().enumerate() {
            if group[0].tree_index != tree_index {
                continue;
            }
            let sibling = journal.get_sibling_path(index);
            for difference in group {
                let Some(mut status) = difference.new else { continue };
                status.modification_time = time_map.map_time(status.modification_time);
                let path = replace_prefix(&difference.path, &group[0].path, &sibling);
                writer.create_entry(&path, &status, comparison.open_new(difference)?)?;
                if let Some(old) = difference.old.filter(|old| old.entry_type == status.entry_type)
                {
                    writer.restore_owner(&path, &old);
                }
            }
        }
        writer.finish()?;
    }
    Ok(())
}
