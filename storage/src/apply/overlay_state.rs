//! The state of an overlay that a transaction replaces.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::journal::UNDO_PREFIX;
use crate::diff::Result;
use crate::diff::baseline::Baseline;
use crate::diff::file_tree::FileTree;
use crate::diff::record_file::Durability;
use crate::diff::status::{Time, convert_system_time};
use crate::overlay::{IdleLock, LayerId, Overlay, Snapshot};

/// How many layer ids fit in one of the store's records.
const MAX_LAYERS_PER_LABEL: usize = 100;

#[derive(Clone, Deserialize, Serialize)]
pub struct OverlayState {
    /// Top first.
    layers: Vec<String>,
    snapshots: Vec<StoredSnapshot>,
    baseline: Baseline,
}

#[derive(Clone, Deserialize, Serialize)]
struct StoredSnapshot {
    tag: String,
    time: Time,
    layers: Vec<String>,
}

fn format_layers(layers: &[LayerId]) -> Vec<String> {
    layers.iter().map(|id| id.as_str().into()).collect()
}

fn parse_layers<'a>(layers: impl IntoIterator<Item = &'a String>) -> Vec<LayerId> {
    layers.into_iter().filter_map(|id| LayerId::parse(id)).collect()
}

impl OverlayState {
    /// Returns a state with no snapshot.
    pub fn new(layers: &[LayerId], baseline: Baseline) -> Self {
        Self { layers: format_layers(layers), snapshots: Vec::new(), baseline }
    }

    pub fn capture(overlay: &Overlay, baseline: Baseline) -> Result<Self> {
        let convert_snapshot = |Snapshot { tag, time, layers }| StoredSnapshot {
            tag,
            time: convert_system_time(time),
            layers: format_layers(&layers),
        };
        let snapshots = overlay.list_snapshots()?.into_iter().map(convert_snapshot).collect();
        Ok(Self { snapshots, ..Self::new(&overlay.list_layers(), baseline) })
    }

    /// Puts `newer`, which was built on the host's trees after this state was applied to them, on top
    /// of this state. Its layers and snapshots then show the same files over the original trees.
    pub fn stack(mut self, newer: Self) -> Self {
        for mut snapshot in newer.snapshots {
            snapshot.layers.extend_from_slice(&self.layers);
            self.snapshots.retain(|older| older.tag != snapshot.tag);
            self.snapshots.push(snapshot);
        }
        self.layers = [newer.layers, self.layers].concat();
        self.baseline.merge(newer.baseline);
        self
    }

    /// Makes this the state of `overlay`, on the disk. It can be repeated after a crash.
    pub fn install(&self, overlay: &mut Overlay, lock: &IdleLock) -> Result<()> {
        for Snapshot { tag, .. } in overlay.list_snapshots()? {
            if self.snapshots.iter().all(|snapshot| snapshot.tag != tag) {
                overlay.remove_snapshot(&tag)?;
            }
        }
        for StoredSnapshot { tag, time, layers } in &self.snapshots {
            let time = UNIX_EPOCH + Duration::from_nanos(*time as u64);
            overlay.write_snapshot(&Snapshot {
                tag: tag.clone(),
                time,
                layers: parse_layers(layers),
            })?;
        }
        overlay.set_layers(parse_layers(&self.layers), lock)?;
        // Only the baseline has the conflicts of the changes that an apply left.
        self.baseline.save(overlay, Durability::Disk)?;
        // The store does not synchronize its records, and the journal is about to be removed.
        let records = FileTree::open_directory(overlay.directory())?;
        for (name, status) in records.list_directory(Path::new(""))? {
            if status.is_directory() {
                records.sync_directory(name.as_ref())?;
            }
        }
        records.sync_directory(Path::new(""))
    }
}

/// Keeps the layers of `states` from garbage collection, under labels that start with `undo_name`.
pub fn keep_layers(overlay: &Overlay, undo_name: &str, states: [&OverlayState; 2]) -> Result<()> {
    let mut layers = BTreeSet::new();
    for state in states {
        layers.extend(&state.layers);
        layers.extend(state.snapshots.iter().flat_map(|snapshot| &snapshot.layers));
    }
    for (index, chunk) in parse_layers(layers).chunks(MAX_LAYERS_PER_LABEL).enumerate() {
        overlay.keep_layers(&format!("{undo_name}-{index}"), chunk.to_vec())?;
    }
    Ok(())
}

/// Reverses [`keep_layers`] for each undo name that `is_released` accepts.
pub fn release_layers(overlay: &Overlay, is_released: impl Fn(&str) -> bool) -> Result<()> {
    for Snapshot { tag: label, .. } in overlay.list_kept_layers()? {
        let undo_name = label.rsplit_once('-').map_or("", |(undo_name, _)| undo_name);
        if undo_name.starts_with(UNDO_PREFIX) && is_released(undo_name) {
            overlay.release_layers(&label)?;
        }
    }
    Ok(())
}
