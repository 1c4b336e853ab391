//! Creates, measures, copies and merges layers. A layer is writable until it is frozen, and then
//! any number of overlays and snapshots can share it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ravelin_proto::overlay::{LAYERS_DIRECTORY, MAX_TREE_DEPTH, ROOT_KEY};
use ravelin_sys::tree::{Directory, READ_ACCESS};
use rustix::time::{ClockId, clock_gettime};

use super::copy::TreeCopier;
use super::error::{PathContext, Result};
use super::merged::MergedDirectory;
use super::records::{create_directory, generate_number, list_entries, parse_record, write_record};
use super::store::Store;

/// How many adjacent layers one merge replaces.
const MERGE_WIDTH: usize = 8;
/// The maximum number of layers that the live snapshots of one writable layer are stored in.
const MAX_COPIES: usize = 8;
const TIME_DIGITS: usize = 16;

/// 32 hexadecimal digits: the layer's start time in nanoseconds, and a random number.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct LayerId(String);

impl LayerId {
    fn new(start_time: SystemTime, number: u64) -> Self {
        let nanoseconds = start_time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        Self(format!("{:016x}{number:016x}", nanoseconds as u64))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let is_valid = text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_valid.then(|| Self(text.into()))
    }

    pub(super) fn parse_list(text: &str) -> Option<Vec<Self>> {
        text.split_terminator(',').map(Self::parse).collect()
    }

    pub(super) fn to_strings(ids: &[Self]) -> Vec<String> {
        ids.iter().map(|id| id.0.clone()).collect()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns a time that precedes every change in the layer.
    pub fn get_start_time(&self) -> SystemTime {
        let nanoseconds = u64::from_str_radix(&self.0[..TIME_DIGITS], 16).unwrap_or_default();
        UNIX_EPOCH + Duration::from_nanos(nanoseconds)
    }
}

/// Reads the clock from which files get their timestamps.
pub fn read_file_clock() -> SystemTime {
    UNIX_EPOCH + Duration::try_from(clock_gettime(ClockId::RealtimeCoarse)).unwrap_or_default()
}

/// Whether `name`, in a layer's directory, is the key of a tree.
fn is_tree_key(name: &str) -> bool {
    name == ROOT_KEY || name.bytes().all(|byte| byte.is_ascii_digit())
}

impl Store {
    /// Returns the directory of the layer `id`. It has a subdirectory for each tree, by key.
    pub fn get_layer_directory(&self, id: &LayerId) -> PathBuf {
        self.root().join(LAYERS_DIRECTORY).join(id.as_str())
    }

    /// Creates an empty layer. An [`Overlay`](super::Overlay) must stay open until one refers to it.
    pub fn create_layer(&self, start_time: SystemTime) -> Result<LayerId> {
        let id = LayerId::new(start_time, generate_number()?);
        create_directory(&self.get_layer_directory(&id)).map(|()| id)
    }

    /// Opens the tree `key` of `layers`, which are listed top first.
    pub fn open_layers(&self, layers: &[LayerId], key: &str) -> Result<MergedDirectory> {
        let mut merged = MergedDirectory::default();
        for id in layers {
            let path = self.get_layer_directory(id);
            let layer = File::open(&path).context_path(&path)?;
            merged.push_layer(&layer, key, id.get_start_time()).context_path(path.join(key))?;
        }
        Ok(merged)
    }

    /// Returns the bytes that the frozen layer `id` uses.
    pub(super) fn get_layer_size(&self, id: &LayerId) -> Result<u64> {
        let path = self.get_layer_directory(id);
        if let Some(size) = parse_record(&path.join("size"), |text| text.parse().ok())? {
            return Ok(size);
        }
        let layer = File::open(&path).context_path(&path)?;
        let mut size: u64 = 0;
        for key in self.list_keys(std::slice::from_ref(id))? {
            let tree = Directory::open(&layer, key, READ_ACCESS);
            let tree_size = tree.and_then(|tree| tree.measure_tree(MAX_TREE_DEPTH));
            size = size.saturating_add(tree_size.context_path(&path)?);
        }
        write_record(&path.join("size"), size.to_string()).map(|()| size)
    }

    fn list_keys(&self, layers: &[LayerId]) -> Result<BTreeSet<String>> {
        let mut keys = BTreeSet::new();
        for id in layers {
            keys.extend(list_entries(&self.get_layer_directory(id))?);
        }
        keys.retain(|key| is_tree_key(key));
        Ok(keys)
    }

    /// Fills the layer in `destination` with what `layers` have and `baseline` does not.
    fn copy_layers(
        &self,
        layers: &[LayerId],
        baseline: &[LayerId],
        destination: &Path,
        mut copier: TreeCopier,
    ) -> Result<()> {
        let directory = File::open(destination).context_path(destination)?;
        for key in self.list_keys(layers)? {
            let source = self.open_layers(layers, &key)?;
            let baseline = self.open_layers(baseline, &key)?;
            let result = copier.copy_tree(&source, &baseline, &directory, &key);
            result.context_path(destination.join(key))?;
        }
        Ok(())
    }

    /// Copies the changes that `layers` have to an image's root, if any, into the layer `destination`.
    pub fn copy_image_root(&self, layers: &[LayerId], destination: &LayerId) -> Result<()> {
        let path = self.get_layer_directory(destination);
        let directory = File::open(&path).context_path(&path)?;
        let source = self.open_layers(layers, ROOT_KEY)?;
        TreeCopier::default()
            .copy_tree(&source, &MergedDirectory::default(), &directory, ROOT_KEY)
            .context_path(path)
    }

    /// Returns one layer that equals the frozen `layers`. Its id derives from theirs, so the forks
    /// of one state share it. Files are copied, since a hard link would show in their link count.
    fn merge_layers(&self, layers: &[LayerId]) -> Result<LayerId> {
        let start_time = layers.iter().map(LayerId::get_start_time).min().unwrap_or(UNIX_EPOCH);
        let mut hasher = DefaultHasher::new();
        layers.hash(&mut hasher);
        let id = LayerId::new(start_time, hasher.finish());
        let path = self.get_layer_directory(&id);
        if !path.exists() {
            let staged = self.get_layer_directory(&self.create_layer(start_time)?);
            let result = self.copy_layers(layers, &[], &staged, TreeCopier::default());
            result.inspect_err(|_| _ = super::remove_tree(&staged))?;
            // The originals may be deleted from now on.
            File::open(&staged)
                .and_then(|directory| Ok(rustix::fs::syncfs(directory)?))
                .context_path(&staged)?;
            fs::rename(&staged, &path)
                .or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
                .context_path(&path)?;
        }
        Ok(id)
    }

    /// Merges the smallest runs of adjacent `layers` until at most `max_count` remain.
    pub(super) fn compact_layers(&self, layers: &mut Vec<LayerId>, max_count: usize) -> Result<()> {
        while layers.len() > max_count {
            let sizes = layers.iter().map(|id| self.get_layer_size(id).map(u128::from));
            let sizes = sizes.collect::<Result<Vec<_>>>()?;
            let width = MERGE_WIDTH.min(max_count / 2 + 1);
            let totals = sizes.windows(width).map(|window| window.iter().sum::<u128>());
            let start = totals.zip(0..).min().map_or(0, |(_, index)| index);
            let merged = self.merge_layers(&layers[start..start + width])?;
            layers.splice(start..start + width, [merged]);
        }
        Ok(())
    }

    /// Returns the frozen layers that equalled the writable layer `upper` at its last live snapshot.
    pub(super) fn read_copies(&self, upper: &LayerId) -> Result<Vec<LayerId>> {
        let path = self.get_layer_directory(upper).join("copies");
        Ok(parse_record(&path, LayerId::parse_list)?.unwrap_or_default())
    }

    /// Returns frozen layers that equal the mounted layer `upper`. Copies only what has changed
    /// since the last call.
    pub(super) fn copy_mounted_layer(&self, upper: &LayerId) -> Result<Vec<LayerId>> {
        let mut copies = self.read_copies(upper)?;
        let copy = self.create_layer(upper.get_start_time())?;
        let path = self.get_layer_directory(&copy);
        let copier = TreeCopier::for_mounted_layer(read_file_clock());
        let result = self.copy_layers(std::slice::from_ref(upper), &copies, &path, copier);
        result.inspect_err(|_| _ = super::remove_tree(&path))?;
        copies.insert(0, copy);
        self.compact_layers(&mut copies, MAX_COPIES)?;
        let record = LayerId::to_strings(&copies).join(",");
        write_record(&self.get_layer_directory(upper).join("copies"), record).map(|()| copies)
    }
}
