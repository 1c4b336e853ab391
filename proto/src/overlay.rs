//! The overlay that a sandbox mounts, and the parts of the store's layout that a sandbox uses.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{ErrorCode, ErrorPath, OsError, SetupError};
use crate::request::WirePath;

/// The maximum number of frozen layers under an overlay's writable one, when it is mounted.
pub const MAX_LOWER_LAYERS: usize = 16;
/// The maximum number of trees of one overlay.
pub const MAX_TREES: usize = 32;
/// The maximum depth of directories that are copied, measured or renamed.
pub const MAX_TREE_DEPTH: usize = 256;
/// The limit on the frame of a [`RestoreOperation`], or of its [`RestoreResult`].
pub const MAX_RESTORE_BYTES: usize = 128 << 10;

/// The directory of the store that has each layer, by id.
pub const LAYERS_DIRECTORY: &str = "layers";
/// The directory of the store that has each overlay, by name. The next four names are in those.
pub const NAMES_DIRECTORY: &str = "names";
/// The symlink whose target is the result of [`format_head`].
pub const HEAD_RECORD: &str = "head";
/// The file that a sandbox locks while it has the overlay mounted.
pub const MOUNT_LOCK: &str = "mount-lock";
/// The directory that has the work directory of each tree, by key.
pub const WORK_DIRECTORY: &str = "work";
/// The socket on which a session accepts [`RestoreOperation`]s.
pub const CONTROL_SOCKET: &str = "control";
/// The key of an image's root file system.
pub const ROOT_KEY: &str = "root";

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct OverlayRequest {
    pub name: String,
    /// The store's directory. Its path has no symlink.
    #[serde(with = "crate::wire_path")]
    pub store: PathBuf,
    /// The id of the writable layer.
    pub upper: String,
    /// The ids of the frozen layers, top first.
    pub lowers: Vec<String>,
    pub trees: Vec<OverlayTree>,
    /// The host's protected files and their ancestors that the overlay has removed or replaced.
    pub removed_paths: Vec<WirePath>,
    /// Whether the layers also keep the changes to an image's root file system.
    pub has_root: bool,
    /// The maximum number of bytes that the writable layer may use.
    pub size_limit: Option<u64>,
    /// Whether the sandbox listens on [`CONTROL_SOCKET`].
    pub serves_restore: bool,
}

/// A granted directory whose changes are in the subdirectory `key` of each layer.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct OverlayTree {
    pub key: String,
    #[serde(with = "crate::wire_path")]
    pub path: PathBuf,
}

impl OverlayRequest {
    /// Returns the path of the overlay's [`MOUNT_LOCK`]. A request to the helper comes with a
    /// writable descriptor of that file, which proves that the caller can write to the store.
    pub fn get_lock_path(&self) -> PathBuf {
        self.store.join(NAMES_DIRECTORY).join(&self.name).join(MOUNT_LOCK)
    }

    /// Returns the index of the tree that contains `path`, and `path` relative to that tree.
    pub fn find_tree<'a>(&self, path: &'a Path) -> Option<(usize, &'a Path)> {
        let mut trees = self.trees.iter().enumerate();
        trees.find_map(|(index, tree)| Some((index, path.strip_prefix(&tree.path).ok()?)))
    }
}

/// Formats the ids of an overlay's layers as the target of its [`HEAD_RECORD`].
pub fn format_head(upper: &str, lowers: &[String]) -> String {
    format!("{upper}:{}", lowers.join(","))
}

/// One change that restores a snapshot in a running session, which writes it through its mount.
#[derive(Debug, Deserialize, Serialize)]
pub struct RestoreOperation {
    /// The key of the tree.
    pub key: String,
    /// Relative to the tree.
    #[serde(with = "crate::wire_path")]
    pub path: PathBuf,
    pub action: RestoreAction,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum RestoreAction {
    RemoveFile,
    /// The directory is empty.
    RemoveDirectory,
    CreateDirectory,
    SetDirectoryMode(u32),
    /// Creates a copy of the file whose descriptor comes with the frame.
    CopyFile,
    CreateSymlink(WirePath),
    CreateFifo(u32),
}

pub type RestoreResult = Result<(), OsError>;

/// Why a sandbox cannot mount its overlay.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum MountError {
    #[error("the overlay {0:?} is in use by another sandbox: wait for that, or fork the overlay")]
    InUse(String),
    #[error("the overlay {0:?} changed while the sandbox was starting: try again")]
    Changed(String),
    #[error("the request does not describe an overlay of this user over its granted directories")]
    Malformed,
    #[error("the caller has not shown that it can write to the overlay store {0:?}")]
    StoreNotWritable(ErrorPath),
    #[error("an overlay needs a mount namespace and a supervisor")]
    NoMountNamespace,
    #[error("an overlay cannot cover {tree:?}, because {mount_point:?} is a mount point inside it")]
    Submount { tree: ErrorPath, mount_point: ErrorPath },
    #[error(
        "an overlay cannot cover {0:?}, because its owner and group are not this user and its \
         primary group, and so its files could not be copied"
    )]
    ForeignOwner(ErrorPath),
    #[error(
        "{0}. An overlay needs user namespaces and overlayfs, and layers on a local file system \
         that has extended attributes and is not itself an overlay"
    )]
    Unavailable(SetupError),
    #[error("a root file system that is discarded at exit needs Linux 6.6: name an overlay for it")]
    NoMemoryLayer,
}

impl MountError {
    pub fn get_code(&self) -> ErrorCode {
        match self {
            Self::InUse(_) | Self::Changed(_) => ErrorCode::TryAgain,
            Self::Malformed | Self::StoreNotWritable(_) => ErrorCode::InvalidRequest,
            _ => ErrorCode::Unsupported,
        }
    }
}
