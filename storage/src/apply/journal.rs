//! The records of a transaction, in the overlay's `apply` directory.
//!
//! | Path | Contents |
//! |---|---|
//! | `journal` | The [`Journal`] of the transaction in progress |
//! | `undo-ID/record` | The [`UndoRecord`] of the last apply |
//! | `undo-ID/N` | The entry that its step `N` replaced or removed |

use std::path::{Path, PathBuf};

use ravelin_proto::request::WirePath;
use serde::{Deserialize, Serialize};

use super::overlay_state::OverlayState;
use crate::diff::Status;
use crate::diff::status::Time;

pub const JOURNAL_FILE: &str = "journal";
pub const UNDO_PREFIX: &str = "undo-";
pub const UNDO_RECORD_FILE: &str = "record";
/// The permission bits with which a directory's owner can change its entries.
pub const OWNER_ACCESS: u32 = 0o700;

#[derive(Clone, Deserialize, Serialize)]
pub struct Journal {
    /// An undo has the id of the apply that it reverses.
    pub id: u64,
    pub direction: Direction,
    pub phase: Phase,
    /// The old entries were as the steps describe them at this time.
    pub check_time: Time,
    /// The new entries were complete at this time.
    pub staging_time: Time,
    /// None is inside another.
    pub steps: Vec<Step>,
    /// Parents come first.
    pub directories: Vec<DirectoryStep>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Direction {
    Apply,
    Undo {
        /// The `check_time` of the apply.
        displacement_time: Time,
    },
}

#[derive(Clone, Deserialize, Serialize)]
pub enum Phase {
    /// No entry has been swapped.
    Staging,
    /// Every new entry has been staged, and any may have been swapped.
    Swapping,
    /// Every entry has been swapped, and the overlay is to have this state.
    Committed(OverlayState),
}

/// The creation, replacement or removal of one entry with all its descendants.
#[derive(Clone, Deserialize, Serialize)]
pub struct Step {
    pub tree_key: String,
    pub path: WirePath,
    pub old: Option<Status>,
    /// From [`Phase::Swapping`] on, the status of the staged entry.
    pub new: Option<Status>,
    pub change_times: ChangeTimes,
}

/// A directory that contains steps, or whose mode changes.
#[derive(Clone, Deserialize, Serialize)]
pub struct DirectoryStep {
    pub tree_key: String,
    pub path: WirePath,
    pub old_mode: u32,
    pub new_mode: u32,
    pub change_times: ChangeTimes,
}

/// When the host last changed each side of a step. An apply has no such time for its new side.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct ChangeTimes {
    pub old: Time,
    pub new: Time,
}

#[derive(Deserialize, Serialize)]
pub struct UndoRecord {
    pub journal: Journal,
    /// The last entry had been swapped at this time.
    pub apply_time: Time,
    pub previous_state: OverlayState,
}

impl Journal {
    pub fn get_undo_name(&self) -> String {
        format!("{UNDO_PREFIX}{:016x}", self.id)
    }

    /// Returns the path beside the step `index` that has its new entry, and then its old one.
    pub fn get_sibling_path(&self, index: usize) -> PathBuf {
        self.steps[index].path.0.with_file_name(format!(".ravelin-{:016x}-{index}", self.id))
    }

    /// Returns the path of the backup of the step `index`, in the overlay's `apply` directory.
    pub fn get_backup_path(&self, index: usize) -> PathBuf {
        Path::new(&self.get_undo_name()).join(index.to_string())
    }
}
