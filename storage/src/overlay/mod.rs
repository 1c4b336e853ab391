//! Overlays: named stacks of overlayfs layers over a user's directories.

mod copy;
mod error;
mod layer;
mod live;
mod merged;
mod mount;
mod records;
mod snapshots;
mod store;
mod tree;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ravelin_proto::overlay::{HEAD_RECORD, MOUNT_LOCK, format_head};
use rustix::fs::FlockOperation;

use self::error::PathContext;
pub use self::error::{OverlayError, Result};
pub use self::layer::{LayerId, read_file_clock};
pub use self::merged::{Entry, MergedDirectory};
pub use self::mount::MountOptions;
use self::records::{FileLock, write_record};
pub use self::records::{remove_tree, validate_name};
pub use self::snapshots::Snapshot;
use self::store::OverlayLocks;
pub use self::store::Store;
pub use self::tree::Tree;

/// How long to wait for a sandbox that may be exiting.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(1);
const UNMOUNT_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// An open overlay. No other process or thread can open it, or collect garbage, until it is dropped.
pub struct Overlay {
    store: Store,
    name: String,
    directory: PathBuf,
    head: Head,
    trees: Vec<Tree>,
    _locks: OverlayLocks,
}

/// Keeps every sandbox from mounting an overlay.
pub struct IdleLock {
    _lock: FileLock,
}

/// The layers of an overlay's current state.
#[derive(Clone, Default, PartialEq)]
struct Head {
    /// The writable layer. The next mount creates one if there is none.
    upper: Option<LayerId>,
    /// Top first.
    lowers: Vec<LayerId>,
}

impl Head {
    fn parse(text: &str) -> Option<Self> {
        let (upper, lowers) = text.split_once(':')?;
        let upper = if upper.is_empty() { None } else { Some(LayerId::parse(upper)?) };
        Some(Self { upper, lowers: LayerId::parse_list(lowers)? })
    }

    fn format(&self) -> String {
        let upper = self.upper.as_ref().map_or("", LayerId::as_str);
        format_head(upper, &LayerId::to_strings(&self.lowers))
    }
}

impl Overlay {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The directory of its records. Other files in it are removed with it, and are not forked.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The host's directories that it covers.
    pub fn trees(&self) -> &[Tree] {
        &self.trees
    }

    /// The writable layer, if the overlay has been mounted since its last snapshot or restore.
    pub fn upper_layer(&self) -> Option<&LayerId> {
        self.head.upper.as_ref()
    }

    /// Lists the layers of the current state, top first.
    pub fn list_layers(&self) -> Vec<LayerId> {
        self.head.upper.iter().chain(&self.head.lowers).cloned().collect()
    }

    /// Opens the changes to `tree`: all layers as one, without the host's directory.
    pub fn open_changes(&self, tree: &Tree) -> Result<MergedDirectory> {
        self.store.open_layers(&self.list_layers(), &tree.key)
    }

    fn try_lock_idle(&self) -> Result<Option<IdleLock>> {
        let path = self.directory.join(MOUNT_LOCK);
        match FileLock::acquire(&path, FlockOperation::NonBlockingLockExclusive) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            result => Ok(Some(IdleLock { _lock: result.context_path(path)? })),
        }
    }

    /// Fails if a sandbox has the overlay mounted.
    pub fn lock_idle(&self) -> Result<IdleLock> {
        let deadline = Instant::now() + UNMOUNT_TIMEOUT;
        loop {
            match self.try_lock_idle()? {
                Some(lock) => return Ok(lock),
                None if Instant::now() < deadline => std::thread::sleep(UNMOUNT_POLL_INTERVAL),
                None => return Err(OverlayError::InUse(self.name.clone())),
            }
        }
    }

    pub fn is_mounted(&self) -> Result<bool> {
        Ok(self.try_lock_idle()?.is_none())
    }

    fn write_head(&mut self, head: Head) -> Result<()> {
        if head != self.head {
            write_record(&self.directory.join(HEAD_RECORD), head.format())?;
            self.head = head;
        }
        Ok(())
    }

    /// Atomically makes `layers`, top first, the current state. They are frozen from now on.
    pub fn set_layers(&mut self, layers: Vec<LayerId>, _: &IdleLock) -> Result<()> {
        self.write_head(Head { upper: None, lowers: layers })
    }

    /// Removes the overlay and its snapshots, and deletes the layers that no fork shares.
    pub fn discard(self) -> Result<()> {
        let lock = self.lock_idle()?;
        self.store.move_to_trash(&self.directory)?;
        let store = self.store.clone();
        drop((lock, self));
        store.collect_garbage()
    }
}
