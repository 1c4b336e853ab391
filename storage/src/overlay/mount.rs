//! Prepares an overlay's directories for a sandbox, which mounts them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ravelin_proto::overlay::{
    MAX_LOWER_LAYERS, MAX_TREES, OverlayRequest, OverlayTree, ROOT_KEY, WORK_DIRECTORY,
};

use super::error::{OverlayError, PathContext, Result};
use super::layer::read_file_clock;
use super::records::{create_directory, read_record, write_record};
use super::tree::get_record_path;
use super::{Head, LayerId, MergedDirectory, Overlay, Tree};

/// The mode of an image's root directory.
const ROOT_MODE: u32 = 0o755;

/// What a sandbox needs of an overlay. Its paths have no symlink.
#[derive(Default)]
pub struct MountOptions<'a> {
    /// The directories to cover. None is inside another.
    pub write_trees: &'a [PathBuf],
    /// Read-only grants. Each shows the overlay's changes if it is one of its trees.
    pub read_trees: &'a [PathBuf],
    /// The image whose root file system to cover.
    pub image_digest: Option<&'a str>,
    /// The maximum number of bytes that all layers of the current state may use.
    pub size_limit: Option<u64>,
}

/// Follows `components` from `directory`, which has the changes to `path`, to one that is removed.
fn find_removed_path(
    directory: &MergedDirectory,
    path: &Path,
    mut components: std::path::Iter,
) -> std::io::Result<Option<PathBuf>> {
    let Some(name) = components.next() else { return Ok(None) };
    let path = path.join(name);
    Ok(match directory.find_entry(name)? {
        None => directory.is_opaque().then_some(path),
        Some(entry) if entry.get_file_type().is_dir() => {
            find_removed_path(&entry.open_directory()?, &path, components)?
        }
        Some(entry) => (!entry.get_file_type().is_file() || path.is_dir()).then_some(path),
    })
}

impl Overlay {
    /// Records new trees, creates a writable layer if there is none, and merges frozen layers if
    /// there are too many. Reads nothing of a host's tree but its root.
    pub fn prepare_mount(&mut self, options: &MountOptions) -> Result<OverlayRequest> {
        let _lock = self.lock_idle()?;
        let root = self.store.root();
        let store = root.canonicalize().context_path(root)?;
        let mut root_modes = Vec::new();
        for tree in &self.trees {
            let status = rustix::fs::fstat(tree.open_host()?).context_path(&tree.path)?;
            root_modes.push(status.st_mode);
        }
        options.write_trees.iter().try_for_each(|path| self.check_tree(path, &store))?;
        for path in options.write_trees {
            if !self.trees.iter().any(|tree| tree.path == *path) {
                root_modes.push(path.metadata().context_path(path)?.permissions().mode());
                self.add_tree(path)?;
            }
        }
        options.image_digest.map(|digest| self.check_image(digest)).transpose()?;

        let Head { upper, mut lowers } = self.head.clone();
        self.store.compact_layers(&mut lowers, MAX_LOWER_LAYERS)?;
        let upper = upper.map_or_else(|| self.store.create_layer(read_file_clock()), Ok)?;
        let mut trees = Vec::new();
        for (Tree { key, path, .. }, mode) in self.trees.iter().zip(root_modes) {
            if options.write_trees.contains(path) || options.read_trees.contains(path) {
                self.create_tree_directories(&upper, &lowers, key, mode)?;
                trees.push(OverlayTree { key: key.clone(), path: path.clone() });
            }
        }
        if options.image_digest.is_some() {
            self.create_tree_directories(&upper, &lowers, ROOT_KEY, ROOT_MODE)?;
        }
        let subtract_layer =
            |limit: u64, id| self.store.get_layer_size(id).map(|size| limit.saturating_sub(size));
        let size_limit =
            options.size_limit.map(|limit| lowers.iter().try_fold(limit, subtract_layer));
        let request = OverlayRequest {
            name: self.name.clone(),
            store,
            upper: upper.as_str().into(),
            lowers: LayerId::to_strings(&lowers),
            trees,
            removed_paths: Vec::new(),
            has_root: options.image_digest.is_some(),
            size_limit: size_limit.transpose()?,
            serves_restore: false,
        };
        self.write_head(Head { upper: Some(upper), lowers }).map(|()| request)
    }

    /// Lists each of `paths`, or else its ancestor, that the overlay has removed or has replaced with
    /// another type of file.
    pub fn list_removed_paths(&self, paths: &[&Path]) -> Result<Vec<PathBuf>> {
        let mut removed_paths = Vec::new();
        for tree in &self.trees {
            let relative_paths = paths.iter().filter_map(|path| path.strip_prefix(&tree.path).ok());
            let mut relative_paths = relative_paths.peekable();
            if relative_paths.peek().is_some() {
                let changes = self.open_changes(tree)?;
                for path in relative_paths {
                    let removed = find_removed_path(&changes, &tree.path, path.iter());
                    removed_paths.extend(removed.context_path(tree.path.join(path))?);
                }
            }
        }
        Ok(removed_paths)
    }

    /// Checks that the overlay can cover `path`. The kernel rejects a layer inside another.
    fn check_tree(&self, path: &Path, store: &Path) -> Result<()> {
        if store.starts_with(path) {
            return Err(OverlayError::StoreInsideTree { tree: path.into(), store: store.into() });
        }
        let overlaps = |tree: &&Tree| {
            tree.path != path && (tree.path.starts_with(path) || path.starts_with(&tree.path))
        };
        self.trees.iter().find(overlaps).map_or(Ok(()), |tree| {
            Err(OverlayError::TreeOverlap { existing: tree.path.clone(), requested: path.into() })
        })
    }

    fn add_tree(&mut self, path: &Path) -> Result<()> {
        if self.trees.len() >= MAX_TREES {
            return Err(OverlayError::TooManyTrees);
        }
        self.trees.push(Tree::create(&self.directory, self.trees.len().to_string(), path)?);
        Ok(())
    }

    /// Records `digest` as the overlay's image, unless it has another.
    fn check_image(&self, digest: &str) -> Result<()> {
        let path = get_record_path(&self.directory, ROOT_KEY);
        match read_record(&path)? {
            None => write_record(&path, digest),
            Some(recorded) if recorded == digest => Ok(()),
            Some(_) => Err(OverlayError::ImageChanged(self.name.clone())),
        }
    }

    /// Creates the work directory of the tree `key`, and its root in the layer `upper`. That root
    /// is the mount's, so it gets the mode that the tree has in `lowers`, or else `host_mode`.
    fn create_tree_directories(
        &self,
        upper: &LayerId,
        lowers: &[LayerId],
        key: &str,
        host_mode: u32,
    ) -> Result<()> {
        create_directory(&self.directory.join(WORK_DIRECTORY).join(key))?;
        let path = self.store.get_layer_directory(upper).join(key);
        if path.exists() {
            return Ok(());
        }
        let read_metadata = |id| self.store.get_layer_directory(id).join(key).metadata().ok();
        let lower_root = lowers.iter().find_map(read_metadata);
        let permissions =
            lower_root.map_or(Permissions::from_mode(host_mode), |root| root.permissions());
        // Under its final name, a crash could leave it with the wrong mode.
        let staged = path.with_extension("new");
        create_directory(&staged)?;
        fs::set_permissions(&staged, permissions)
            .and_then(|()| fs::rename(&staged, &path))
            .context_path(path)
    }
}
