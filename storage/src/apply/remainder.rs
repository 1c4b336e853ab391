//! The layer that has what an apply leaves in the overlay.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{FileType, Mode, mknodat};

use super::entry_writer::EntryWriter;
use super::overlay_state::OverlayState;
use crate::diff::baseline::{Baseline, PathRecord, TreeBaseline};
use crate::diff::file_tree::{Contents, FileTree};
use crate::diff::status::Time;
use crate::diff::{Comparison, Difference, Result};
use crate::overlay::Overlay;

/// Returns the state that has the differences which `selection` does not mark, and the changes to
/// an image. An applied path is in none of its layers, so later changes on the host show there.
pub fn create_remainder(
    overlay: &Overlay,
    comparison: &Comparison,
    selection: &[bool],
    apply_time: Time,
) -> Result<OverlayState> {
    let store = overlay.store();
    let id = store.create_layer(SystemTime::now())?;
    store.copy_image_root(&overlay.list_layers(), &id)?;
    let layer = FileTree::open_directory(&store.get_layer_directory(&id))?;
    let mut baseline = Baseline::default();
    for (tree_index, tree) in comparison.trees.iter().enumerate() {
        let differences = comparison.differences.iter().zip(selection);
        let remaining = differences.filter_map(|(difference, is_selected)| {
            (!is_selected && difference.tree_index == tree_index).then_some(difference)
        });
        let mut writer = RemainderWriter {
            comparison,
            layer: &layer,
            entry_writer: EntryWriter::new(&layer),
            records: TreeBaseline::default(),
            has_directory: BTreeMap::new(),
            apply_time,
        };
        for difference in remaining {
            writer.add_difference(difference)?;
        }
        writer.entry_writer.finish()?;
        baseline.0.insert(tree.key.clone(), writer.records);
    }
    layer.sync_directory(Path::new(""))?;
    let is_empty = layer.list_directory(Path::new(""))?.is_empty();
    Ok(OverlayState::new(Some(id).filter(|_| !is_empty).as_slice(), baseline))
}

struct RemainderWriter<'a> {
    comparison: &'a Comparison,
    layer: &'a FileTree,
    entry_writer: EntryWriter<'a>,
    records: TreeBaseline,
    /// Whether each path that has been added is a directory in the layer.
    has_directory: BTreeMap<&'a Path, bool>,
    apply_time: Time,
}

impl<'a> RemainderWriter<'a> {
    fn add_difference(&mut self, difference: &'a Difference) -> Result<()> {
        let Difference { path, old, new, has_conflict, .. } = difference;
        let record = PathRecord {
            start_time: self.apply_time,
            host: *old,
            has_conflict: *has_conflict,
            descendant_start_time: (!difference.keeps_directory()).then_some(self.apply_time),
        };
        self.records.insert(path, record);
        let is_reachable = match path.parent() {
            Some(parent) => self.add_ancestor(difference, parent)?,
            None => true,
        };
        self.has_directory.insert(path, new.is_some_and(|new| new.is_directory()));
        if !is_reachable {
            return Ok(());
        }
        let layer_path = Path::new(&self.comparison.trees[difference.tree_index].key).join(path);
        let layer_path = layer_path.components().as_path();
        let Some(new) = new else {
            let result = self.layer.with_parent(layer_path, |parent, name| {
                mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)
            });
            return self.layer.add_context(layer_path, result);
        };
        self.entry_writer.create_entry(layer_path, new, self.comparison.open_new(difference)?)
    }

    /// Adds `path`, which is above `difference`, unless it has been added. Returns whether it is a
    /// directory in the layer.
    fn add_ancestor(&mut self, difference: &Difference, path: &'a Path) -> Result<bool> {
        if let Some(has_directory) = self.has_directory.get(path) {
            return Ok(*has_directory);
        }
        if let Some(parent) = path.parent() {
            self.add_ancestor(difference, parent)?;
        }
        let tree = &self.comparison.trees[difference.tree_index];
        // The removal of a directory is never applied while a removal below it remains.
        let Some(status) = tree.directories.get(path) else { return Ok(false) };
        let record = PathRecord {
            start_time: self.apply_time,
            host: Some(*status),
            has_conflict: false,
            descendant_start_time: None,
        };
        self.records.insert(path, record);
        self.has_directory.insert(path, true);
        let layer_path = Path::new(&tree.key).join(path);
        self.entry_writer.create_entry(
            layer_path.components().as_path(),
            status,
            Contents::None,
        )?;
        Ok(true)
    }
}
