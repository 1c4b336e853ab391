//! What the host had at each path when the overlay first covered it.
//!
//! Nothing is scanned when a sandbox starts: only the time is recorded. After each command, every
//! path that is new in the overlay gets a record with that time and with the host's status. One
//! record serves a whole directory that was added or removed.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, StatxFlags, fgetxattr, statx};
use serde::{Deserialize, Serialize};

use super::file_tree::FileTree;
use super::record_file::{
    Durability, create_directory, get_path_key, get_record_directory, read_record_or_default,
    remove_record, write_record,
};
use super::restorations::Restorations;
use super::status::{Status, Time, combine_time, convert_system_time, create_time_barrier};
use super::{Context, Result};
use crate::overlay::{Entry, MergedDirectory, Overlay};

pub const BASELINE_FILE: &str = "baseline";
/// A symlink to `TIME:IS_SESSION` for the last mount. It exists until its changes are all recorded.
const MOUNT_TIME_FILE: &str = "mount-time";

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct PathRecord {
    /// The overlay's version is based on what the host had at this time or later.
    pub start_time: Time,
    pub host: Option<Status>,
    /// Whether the path was in conflict when it was recorded, in a way that times do not show.
    pub has_conflict: bool,
    /// The start time of the descendants that have no record, if the overlay hides the host's.
    pub descendant_start_time: Option<Time>,
}

/// The records of one tree, by relative path.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct TreeBaseline(BTreeMap<Vec<u8>, PathRecord>);

/// The records of each tree, by its key.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Baseline(pub BTreeMap<String, TreeBaseline>);

/// What the baseline has for one path.
pub enum Lookup<'a> {
    Exact(&'a PathRecord),
    /// Only an ancestor has a record. `had_directory` is whether the host had a directory there.
    Descendant {
        start_time: Time,
        had_directory: bool,
    },
    Missing,
}

impl Lookup<'_> {
    pub fn get_start_time(&self) -> Time {
        match self {
            Self::Exact(record) => record.start_time,
            Self::Descendant { start_time, .. } => *start_time,
            Self::Missing => 0,
        }
    }
}

impl TreeBaseline {
    pub fn insert(&mut self, path: &Path, record: PathRecord) {
        self.0.insert(get_path_key(path).to_vec(), record);
    }

    pub fn look_up(&self, path: &Path) -> Lookup<'_> {
        self.0.get(get_path_key(path)).map_or_else(|| self.look_up_ancestors(path), Lookup::Exact)
    }

    fn look_up_ancestors(&self, path: &Path) -> Lookup<'_> {
        let find_cover = |ancestor: &Path| {
            let record = self.0.get(get_path_key(ancestor))?;
            Some(Lookup::Descendant {
                start_time: record.descendant_start_time?,
                had_directory: record.host.is_some_and(|host| host.is_directory()),
            })
        };
        path.ancestors().skip(1).find_map(find_cover).unwrap_or(Lookup::Missing)
    }

    /// Adds the records of `newer` for the paths that this baseline does not describe.
    fn merge(&mut self, newer: Self) {
        // Descendants come first, so that a record that is added does not hide theirs.
        for (key, record) in newer.0.into_iter().rev() {
            if let Lookup::Missing = self.look_up_ancestors(OsStr::from_bytes(&key).as_ref()) {
                let merged = self.0.entry(key).or_insert(record);
                merged.descendant_start_time =
                    merged.descendant_start_time.or(record.descendant_start_time);
            }
        }
    }
}

impl Baseline {
    /// Reads the baseline of `overlay`, and adds the paths that it lacks.
    pub fn load(overlay: &Overlay) -> Result<Self> {
        let directory = get_record_directory(overlay);
        let mut baseline: Self = read_record_or_default(&directory.join(BASELINE_FILE));
        let mount_time = read_mount_time(overlay).map(|(time, _)| time);
        // A snapshot can bring back a path that the overlay no longer has.
        let keeps_unused_records = !overlay.list_snapshots()?.is_empty();
        let restorations = Restorations::new(overlay);
        for tree in overlay.trees() {
            let records = baseline.0.entry(tree.key.clone()).or_default();
            let mut recorder = Recorder {
                host: FileTree::open_host(tree)?,
                restorations: &restorations,
                mount_time,
                upper_start_time: overlay
                    .upper_layer()
                    .map(|id| convert_system_time(id.get_start_time())),
                updated: if keeps_unused_records { records.clone() } else { Default::default() },
                previous: records,
            };
            recorder.record_root(&overlay.open_changes(tree)?)?;
            *records = recorder.updated;
        }
        Ok(baseline)
    }

    pub fn save(&self, overlay: &Overlay, durability: Durability) -> Result<()> {
        let directory = get_record_directory(overlay);
        create_directory(&directory)?;
        write_record(&directory.join(BASELINE_FILE), self, durability)
    }

    pub fn merge(&mut self, newer: Self) {
        for (key, records) in newer.0 {
            self.0.entry(key).or_default().merge(records);
        }
    }
}

/// Returns the time of the last mount and whether it was a session's, unless all of its changes have
/// been recorded.
fn read_mount_time(overlay: &Overlay) -> Option<(Time, bool)> {
    let target = fs::read_link(get_record_directory(overlay).join(MOUNT_TIME_FILE)).ok()?;
    let (time, is_session) = target.to_str()?.split_once(':')?;
    time.parse().ok().zip(is_session.parse().ok())
}

/// Records that a sandbox is about to mount `overlay`.
pub fn record_mount(overlay: &Overlay, is_session: bool) -> Result<()> {
    let directory = get_record_directory(overlay);
    let path = directory.join(MOUNT_TIME_FILE);
    // A session, or a run whose caller was killed, may have left changes with no record. If they
    // cannot be recorded, the earlier time stays, so that a command can still repair the overlay.
    if path.symlink_metadata().is_ok() {
        if Baseline::load(overlay)
            .and_then(|baseline| baseline.save(overlay, Durability::Process))
            .is_err()
        {
            return Ok(());
        }
        remove_record(&path)?;
    }
    create_directory(&directory)?;
    let time = create_time_barrier(&directory);
    symlink(format!("{time}:{is_session}"), &path).context_path(&path)
}

/// Records the paths that are new in `overlay`, after a command.
pub fn record_baseline(overlay: &Overlay) -> Result<()> {
    Baseline::load(overlay)?.save(overlay, Durability::Process)?;
    match read_mount_time(overlay) {
        Some((_, false)) => remove_record(&get_record_directory(overlay).join(MOUNT_TIME_FILE)),
        _ => Ok(()),
    }
}

struct Recorder<'a> {
    host: FileTree,
    restorations: &'a Restorations,
    mount_time: Option<Time>,
    upper_start_time: Option<Time>,
    previous: &'a TreeBaseline,
    updated: TreeBaseline,
}

impl Recorder<'_> {
    fn record_root(&mut self, root: &MergedDirectory) -> Result<()> {
        let path = Path::new("");
        let record = match self.previous.look_up(path) {
            Lookup::Exact(record) => *record,
            _ => PathRecord {
                start_time: self.mount_time.unwrap_or(0),
                host: self.host.get_status(path)?,
                has_conflict: false,
                descendant_start_time: None,
            },
        };
        if self.host.add_context(path, root.get_status())?.is_some() {
            self.updated.insert(path, record);
        }
        self.record_directory(root, path)
    }

    fn record_directory(&mut self, directory: &MergedDirectory, parent: &Path) -> Result<()> {
        for name in self.host.add_context(parent, directory.list_names())? {
            let path = parent.join(&name);
            if let Some(entry) = self.host.add_context(&path, directory.find_entry(&name))? {
                self.record_entry(&entry, path)?;
            }
        }
        Ok(())
    }

    fn record_entry(&mut self, entry: &Entry, path: PathBuf) -> Result<()> {
        let start_time = self.get_start_time(entry);
        let mut record = match self.previous.0.get(get_path_key(&path)) {
            Some(record) => *record,
            None => self.create_record(entry, &path, start_time)?,
        };
        let is_merged = Status::from(entry.status).is_directory()
            && record.descendant_start_time.is_none()
            && record.host.is_some_and(|host| host.is_directory());
        let directory = is_merged.then(|| entry.open_directory()).transpose();
        match self.host.add_context(&path, directory)?.filter(|directory| !directory.is_opaque()) {
            Some(directory) => self.record_directory(&directory, &path)?,
            None => {
                record.descendant_start_time.get_or_insert(start_time);
                let prefix = [get_path_key(&path), b"/"].concat();
                let following = self.previous.0.range(prefix.clone()..);
                let descendants = following.take_while(|(key, _)| key.starts_with(&prefix));
                self.updated.0.extend(descendants.map(|(key, record)| (key.clone(), *record)));
            }
        }
        self.updated.insert(&path, record);
        Ok(())
    }

    /// Returns a time no later than the creation of `entry`, given that it has no record.
    fn get_start_time(&self, entry: &Entry) -> Time {
        let layer_time = convert_system_time(entry.start_time);
        let is_in_upper = self.upper_start_time.is_some_and(|upper_time| layer_time >= upper_time);
        self.mount_time.filter(|_| is_in_upper).unwrap_or(layer_time)
    }

    fn create_record(&self, entry: &Entry, path: &Path, start_time: Time) -> Result<PathRecord> {
        let host = self.host.get_status(path)?;
        let status = Status::from(entry.status);
        let has_conflict = match host {
            None => self.is_deleted_by_host(entry, path, start_time)?,
            // Either side may have changed the mode.
            Some(host) if host.is_directory() && status.is_directory() => {
                let path = self.host.get_absolute_path(path);
                host.mode != status.mode
                    && self.restorations.has_changed(&path, host.change_time, start_time)
            }
            Some(_) => false,
        };
        Ok(PathRecord { start_time, host, has_conflict, descendant_start_time: None })
    }

    /// Whether the host may have deleted `path` while the command ran: overlayfs copied `entry` from
    /// a lower file, and the host has changed the parent directory since.
    fn is_deleted_by_host(&self, entry: &Entry, path: &Path, start_time: Time) -> Result<bool> {
        let parent = self.host.get_status(path.parent().unwrap_or(path))?;
        let parent_time = parent.map_or(Time::MAX, |parent| parent.modification_time);
        Ok(parent_time > start_time && contains_copied_file(entry, parent_time))
    }
}

/// Whether `entry` is or contains a file that overlayfs copied from a lower layer before `time`.
fn contains_copied_file(entry: &Entry, time: Time) -> bool {
    if !Status::from(entry.status).is_directory() {
        return is_copied_before(entry, time);
    }
    let Ok(directory) = entry.open_directory() else { return false };
    let names = directory.list_names().unwrap_or_default();
    let mut children = names.iter().filter_map(|name| directory.find_entry(name).ok().flatten());
    children.any(|child| contains_copied_file(&child, time))
}

fn is_copied_before(entry: &Entry, time: Time) -> bool {
    let file = Status::from(entry.status).is_file().then(|| entry.open_file().ok()).flatten();
    let Some(file) = file else { return false };
    // Where the file system has no birth time, this is zero.
    let birth_time = statx(&file, c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME)
        .map_or(0, |status| combine_time(status.stx_btime.tv_sec, status.stx_btime.tv_nsec.into()));
    birth_time <= time && fgetxattr(&file, c"user.overlay.origin", &mut [0_u8; 256][..]).is_ok()
}
