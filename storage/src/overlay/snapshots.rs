//! Snapshots, restores and forks. With no sandbox on the overlay, each only writes records.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ravelin_proto::overlay::ROOT_KEY;

use super::error::{OverlayError, PathContext, Result};
use super::live::SessionWriter;
use super::records::{
    allow_missing, list_entries, parse_record, read_record, validate_name, write_record,
};
use super::tree::get_record_path;
use super::{Head, LayerId, Overlay};

const SNAPSHOTS_DIRECTORY: &str = "snapshots";
const KEPT_DIRECTORY: &str = "kept";

/// A state of an overlay.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub tag: String,
    pub time: SystemTime,
    /// Frozen, and top first.
    pub layers: Vec<LayerId>,
}

impl Snapshot {
    fn read(directory: &Path, tag: &str) -> Result<Option<Self>> {
        validate_name(tag)?;
        parse_record(&directory.join(tag), |text| {
            let (time, layers) = text.split_once(':')?;
            let time = UNIX_EPOCH + Duration::from_nanos(time.parse().ok()?);
            Some(Self { tag: tag.into(), time, layers: LayerId::parse_list(layers)? })
        })
    }

    fn read_all(directory: &Path) -> Result<Vec<Self>> {
        let tags = list_entries(directory)?;
        tags.iter().filter_map(|tag| Self::read(directory, tag).transpose()).collect()
    }

    fn write(&self, directory: &Path) -> Result<()> {
        validate_name(&self.tag)?;
        let time = self.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let layers = LayerId::to_strings(&self.layers).join(",");
        write_record(&directory.join(&self.tag), format!("{time}:{layers}"))
    }
}

/// Lists the layers that the overlay in `directory` keeps besides its head.
pub(super) fn list_referenced_layers(directory: &Path) -> Result<Vec<LayerId>> {
    let mut snapshots = Snapshot::read_all(&directory.join(SNAPSHOTS_DIRECTORY))?;
    snapshots.extend(Snapshot::read_all(&directory.join(KEPT_DIRECTORY))?);
    Ok(snapshots.into_iter().flat_map(|snapshot| snapshot.layers).collect())
}

impl Overlay {
    /// Returns frozen layers that equal the current state.
    pub fn freeze_layers(&mut self) -> Result<Vec<LayerId>> {
        let Some(upper) = self.head.upper.clone() else { return Ok(self.head.lowers.clone()) };
        if let Some(lock) = self.try_lock_idle()? {
            self.set_layers(self.list_layers(), &lock)?;
            return Ok(self.head.lowers.clone());
        }
        Ok([self.store.copy_mounted_layer(&upper)?, self.head.lowers.clone()].concat())
    }

    /// Saves the current state as `tag`, which may replace an earlier snapshot.
    pub fn snapshot(&mut self, tag: &str) -> Result<()> {
        validate_name(tag)?;
        let layers = self.freeze_layers()?;
        self.write_snapshot(&Snapshot { tag: tag.into(), time: SystemTime::now(), layers })
    }

    pub fn write_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        snapshot.write(&self.directory.join(SNAPSHOTS_DIRECTORY))
    }

    fn read_snapshot(&self, tag: &str) -> Result<Snapshot> {
        let snapshot = Snapshot::read(&self.directory.join(SNAPSHOTS_DIRECTORY), tag)?;
        snapshot.ok_or_else(|| OverlayError::SnapshotNotFound {
            name: self.name.clone(),
            tag: tag.into(),
        })
    }

    /// Lists the snapshots, oldest first.
    pub fn list_snapshots(&self) -> Result<Vec<Snapshot>> {
        let mut snapshots = Snapshot::read_all(&self.directory.join(SNAPSHOTS_DIRECTORY))?;
        snapshots.sort_by_key(|snapshot| snapshot.time);
        Ok(snapshots)
    }

    pub fn remove_snapshot(&mut self, tag: &str) -> Result<()> {
        self.read_snapshot(tag)?;
        let path = self.directory.join(SNAPSHOTS_DIRECTORY).join(tag);
        fs::remove_file(&path).context_path(path)
    }

    /// Keeps the frozen `layers` from garbage collection, in place of the last ones under `label`.
    pub fn keep_layers(&self, label: &str, layers: Vec<LayerId>) -> Result<()> {
        let kept = Snapshot { tag: label.into(), time: SystemTime::now(), layers };
        kept.write(&self.directory.join(KEPT_DIRECTORY))
    }

    /// Lists what [`Self::keep_layers`] keeps. Each tag is a label.
    pub fn list_kept_layers(&self) -> Result<Vec<Snapshot>> {
        Snapshot::read_all(&self.directory.join(KEPT_DIRECTORY))
    }

    /// Stops keeping the layers under `label`, if there are any.
    pub fn release_layers(&self, label: &str) -> Result<()> {
        validate_name(label)?;
        let path = self.directory.join(KEPT_DIRECTORY).join(label);
        allow_missing(fs::remove_file(&path)).map(drop).context_path(path)
    }

    /// Returns to the snapshot `tag`. Changes since the last snapshot are lost.
    pub fn restore(&mut self, tag: &str) -> Result<()> {
        let layers = self.read_snapshot(tag)?.layers;
        if self.is_mounted()?
            && let Some(session) = SessionWriter::connect(&self.directory)
        {
            return self.restore_in_session(session, &layers);
        }
        let lock = self.lock_idle()?;
        self.set_layers(layers, &lock)
    }

    fn restore_in_session(&self, mut session: SessionWriter, layers: &[LayerId]) -> Result<()> {
        if read_record(&get_record_path(&self.directory, ROOT_KEY))?.is_some() {
            return Err(OverlayError::ImageInUse(self.name.clone()));
        }
        for tree in &self.trees {
            let host = tree.open_host()?;
            let mut current = self.open_changes(tree)?;
            let mut target = self.store.open_layers(layers, &tree.key)?;
            current.push_host(&host).and(target.push_host(&host)).context_path(&tree.path)?;
            session.restore_tree(&tree.key, &tree.path, &current, &target)?;
        }
        Ok(())
    }

    /// Creates the overlay `new_name` with the current state of this one, and no snapshot.
    pub fn fork(&mut self, new_name: &str) -> Result<()> {
        validate_name(new_name)?;
        let store = self.store.clone();
        let check_absent = || match store.read_head(new_name)? {
            Some(_) => Err(OverlayError::Exists(new_name.into())),
            None => Ok(()),
        };
        // The lock of an existing overlay could be this one's, or be held by a fork to this one.
        check_absent()?;
        let _locks = store.lock_new_overlay(new_name)?;
        check_absent()?;
        let head = Head { upper: None, lowers: self.freeze_layers()? };
        store.initialize_overlay(new_name, Some(&self.directory), &head)
    }
}
