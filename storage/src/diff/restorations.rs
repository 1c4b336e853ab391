//! The host's files that an undo or a rollback has put back. That gives them a new change time,
//! which must not be a conflict for this overlay or for its forks.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use super::record_file::{
    Durability, create_directory, get_path_key, read_record_or_default, write_record,
};
use super::status::Time;
use super::{Context, Result};
use crate::overlay::Overlay;

const LOG_FILE: &str = "log";

/// A restoration is forgotten after 30 days.
const MAX_AGE: Time = 30 * 24 * 3600 * 1_000_000_000;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Restoration {
    /// The change time that the file had before.
    pub original_change_time: Time,
    pub displacement_time: Time,
    pub restoration_time: Time,
}

/// Restorations by absolute path.
#[derive(Default, Deserialize, Serialize)]
pub struct RestorationLog {
    /// Each of these also applies to the descendants, and has the latest of their change times.
    pub subtrees: BTreeMap<Vec<u8>, Restoration>,
    /// The directories in which entries were restored.
    pub directories: BTreeMap<Vec<u8>, Restoration>,
}

/// The restorations of all overlays in a store.
pub struct Restorations {
    directory: PathBuf,
    /// Read on first use.
    log: OnceCell<RestorationLog>,
}

impl Restorations {
    pub fn new(overlay: &Overlay) -> Self {
        Self { directory: overlay.store().root().join("restorations"), log: OnceCell::new() }
    }

    /// Lists the restorations of `path` that no change has followed, given its `change_time`.
    fn list_restorations<'a>(
        &'a self,
        path: &'a Path,
        change_time: Time,
    ) -> impl Iterator<Item = &'a Restoration> {
        let log = self.log.get_or_init(|| read_record_or_default(&self.directory.join(LOG_FILE)));
        let subtrees = path.ancestors().filter_map(|path| log.subtrees.get(get_path_key(path)));
        let entries = subtrees.chain(log.directories.get(get_path_key(path)));
        entries.filter(move |entry| change_time <= entry.restoration_time)
    }

    /// Returns the change time that `path` would have without any restoration.
    pub fn get_original_change_time(&self, path: &Path, change_time: Time) -> Time {
        let entries = self.list_restorations(path, change_time);
        entries.map(|entry| entry.original_change_time).fold(change_time, Time::min)
    }

    /// Whether `path`, which has `change_time`, has been restored to what it was at `time`.
    pub fn is_restored(&self, path: &Path, change_time: Time, time: Time) -> bool {
        self.list_restorations(path, change_time)
            .any(|entry| (entry.original_change_time..=entry.displacement_time).contains(&time))
    }

    /// Whether `path`, which has `change_time`, differs from what it was at `time`.
    pub fn has_changed(&self, path: &Path, change_time: Time, time: Time) -> bool {
        change_time > time && !self.is_restored(path, change_time, time)
    }

    /// Adds the entries of `added` to the store's log, and drops those that are old at `time`.
    pub fn extend_log(self, added: RestorationLog, time: Time) -> Result<()> {
        create_directory(&self.directory)?;
        let lock = File::open(&self.directory).context_path(&self.directory)?;
        flock(&lock, FlockOperation::LockExclusive).context_path(&self.directory)?;
        let path = self.directory.join(LOG_FILE);
        let mut log: RestorationLog = read_record_or_default(&path);
        for (entries, added) in
            [(&mut log.subtrees, added.subtrees), (&mut log.directories, added.directories)]
        {
            entries.retain(|_, entry| entry.restoration_time > time - MAX_AGE);
            entries.extend(added);
        }
        let result = write_record(&path, &log, Durability::Process);
        // A forked child may have a copy of the descriptor.
        let _ = flock(&lock, FlockOperation::Unlock);
        result
    }
}
