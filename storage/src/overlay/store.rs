//! The directory that contains a user's overlays and their layers.
//!
//! | Path | Contents |
//! |---|---|
//! | `version` | A record: the format's version |
//! | `lock` | Locked shared while an overlay is open, and exclusively to collect garbage |
//! | `layers/ID/KEY/` | One layer's changes to the tree `KEY`, in the format of overlayfs |
//! | `layers/ID/size` | A record: the bytes that a frozen layer uses, once measured |
//! | `layers/ID/copies` | A record: the frozen layers that equal this one at its last live snapshot |
//! | `names/NAME/head` | A record, `UPPER:ID,ID`: the overlay's layers. It exists if this does |
//! | `names/NAME/trees/KEY` | A record, `INODE:BIRTH:PATH`, or for an image its digest |
//! | `names/NAME/snapshots/TAG` | A record, `TIME:ID,ID` |
//! | `names/NAME/kept/LABEL` | The same, for layers that are kept without a snapshot |
//! | `names/NAME/lock`, `mount-lock` | Locked while the overlay is open, and while it is mounted |
//! | `names/NAME/work/KEY/`, `control` | The kernel's work directories, and a session's socket |
//! | `trash/` | What is being deleted |

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ravelin_proto::overlay::{HEAD_RECORD, LAYERS_DIRECTORY, NAMES_DIRECTORY};
use rustix::fs::FlockOperation;

use super::error::{OverlayError, PathContext, Result};
use super::records::{
    FileLock, allow_missing, create_directory, generate_number, list_entries, parse_record,
    read_record, remove_tree, validate_name, write_record,
};
use super::snapshots::list_referenced_layers;
use super::{Head, Overlay, tree};

pub(super) const FORMAT_VERSION: &str = "1";
const TRASH_DIRECTORY: &str = "trash";

#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

/// The locks that an open overlay has.
pub(super) struct OverlayLocks {
    _overlay: FileLock,
    _store: FileLock,
}

impl Store {
    /// Refers to the store in the directory `root`, which need not exist.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns whether the store exists. Fails if it has another format.
    fn check_version(&self) -> Result<bool> {
        match read_record(&self.root.join("version"))? {
            Some(version) if version != FORMAT_VERSION => Err(OverlayError::UnsupportedVersion {
                path: self.root.clone(),
                version: version.to_string_lossy().into(),
            }),
            version => Ok(version.is_some()),
        }
    }

    fn lock(&self, operation: FlockOperation) -> Result<FileLock> {
        let path = self.root.join("lock");
        FileLock::acquire(&path, operation).context_path(path)
    }

    pub(super) fn get_overlay_directory(&self, name: &str) -> PathBuf {
        self.root.join(NAMES_DIRECTORY).join(name)
    }

    pub(super) fn read_head(&self, name: &str) -> Result<Option<Head>> {
        parse_record(&self.get_overlay_directory(name).join(HEAD_RECORD), Head::parse)
    }

    /// Locks the directory of the overlay `name`. Returns `None` if it has none, or no longer.
    fn lock_overlay(&self, name: &str) -> Result<Option<OverlayLocks>> {
        let store_lock = self.lock(FlockOperation::LockShared)?;
        let path = self.get_overlay_directory(name).join("lock");
        let lock = allow_missing(FileLock::acquire(&path, FlockOperation::LockExclusive));
        let Some(lock) = lock.context_path(&path)? else { return Ok(None) };
        let locked_inode = lock.0.metadata().context_path(&path)?.ino();
        let is_current = path.metadata().is_ok_and(|metadata| metadata.ino() == locked_inode);
        Ok(is_current.then_some(OverlayLocks { _overlay: lock, _store: store_lock }))
    }

    /// Locks the directory of the overlay `name`, which it creates if necessary.
    pub(super) fn lock_new_overlay(&self, name: &str) -> Result<OverlayLocks> {
        loop {
            if let Some(locks) = self.lock_overlay(name)? {
                return Ok(locks);
            }
            create_directory(&self.get_overlay_directory(name))?;
        }
    }

    fn load_overlay(&self, name: &str, head: Head, locks: OverlayLocks) -> Result<Overlay> {
        let directory = self.get_overlay_directory(name);
        let trees = tree::read_trees(&directory)?;
        Ok(Overlay {
            store: self.clone(),
            name: name.into(),
            directory,
            head,
            trees,
            _locks: locks,
        })
    }

    /// Opens the overlay `name`, once no other [`Overlay`] for it exists.
    pub fn open(&self, name: &str) -> Result<Overlay> {
        validate_name(name)?;
        if self.check_version()?
            && let Some(locks) = self.lock_overlay(name)?
            && let Some(head) = self.read_head(name)?
        {
            return self.load_overlay(name, head, locks);
        }
        Err(OverlayError::NotFound(name.into()))
    }

    /// Like [`Self::open`], but creates an empty overlay if there is none.
    pub fn open_or_create(&self, name: &str) -> Result<Overlay> {
        validate_name(name)?;
        if !self.check_version()? {
            create_directory(&self.root)?;
            write_record(&self.root.join("version"), FORMAT_VERSION)?;
        }
        let locks = self.lock_new_overlay(name)?;
        let head = match self.read_head(name)? {
            Some(head) => head,
            None => {
                self.initialize_overlay(name, None, &Head::default())?;
                Head::default()
            }
        };
        self.load_overlay(name, head, locks)
    }

    /// Writes the records of a new overlay, with the trees of the overlay in the directory `origin`.
    pub(super) fn initialize_overlay(
        &self,
        name: &str,
        origin: Option<&Path>,
        head: &Head,
    ) -> Result<()> {
        let directory = self.get_overlay_directory(name);
        tree::replace_trees(&directory, origin)?;
        write_record(&directory.join(HEAD_RECORD), head.format())
    }

    /// Lists the overlays in order.
    pub fn list_names(&self) -> Result<Vec<String>> {
        self.check_version()?;
        let mut names = list_entries(&self.root.join(NAMES_DIRECTORY))?;
        names.retain(|name| self.get_overlay_directory(name).join(HEAD_RECORD).is_symlink());
        Ok(names)
    }

    /// Takes `path` out of the store. On a disk too full for a rename, deletes it instead.
    pub(super) fn move_to_trash(&self, path: &Path) -> Result<()> {
        let trash = self.root.join(TRASH_DIRECTORY);
        let destination = trash.join(format!("{:x}", generate_number()?));
        let _ = create_directory(&trash);
        fs::rename(path, destination).or_else(|_| remove_tree(path)).context_path(path)
    }

    /// Deletes the layers to which nothing refers. Waits until no [`Overlay`] of this store exists.
    pub fn collect_garbage(&self) -> Result<()> {
        if !self.check_version()? {
            return Ok(());
        }
        let lock = self.lock(FlockOperation::LockExclusive)?;
        let mut referenced = BTreeSet::new();
        for name in self.list_names()? {
            let Head { upper, lowers } = self.read_head(&name)?.unwrap_or_default();
            let copies = upper.as_ref().map(|upper| self.read_copies(upper)).transpose()?;
            referenced.extend(lowers.into_iter().chain(upper).chain(copies.unwrap_or_default()));
            referenced.extend(list_referenced_layers(&self.get_overlay_directory(&name))?);
        }
        let referenced: BTreeSet<_> = referenced.iter().map(|id| id.as_str()).collect();
        let layers = self.root.join(LAYERS_DIRECTORY);
        for name in list_entries(&layers)? {
            if !referenced.contains(name.as_str()) {
                self.move_to_trash(&layers.join(name))?;
            }
        }
        drop(lock);
        let trash = self.root.join(TRASH_DIRECTORY);
        for name in list_entries(&trash)? {
            let path = trash.join(name);
            remove_tree(&path).context_path(path)?;
        }
        Ok(())
    }
}
