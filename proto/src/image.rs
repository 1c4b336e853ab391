//! A container image as a sandbox's root file system.

use std::fmt::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The maximum number of directories that one image is unpacked into.
pub const MAX_LAYERS: usize = 32;
/// The directory of a cache that contains the unpacked layers.
pub const LAYERS_DIRECTORY: &str = "layers";

/// The name of an unpacked layer: a hash of its contents and of the layers below it.
pub type LayerId = [u8; 32];

/// A layer is named by its ID and not by a path, so that no other directory can be requested.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ImageRequest {
    /// The caller's image cache: absolute, with no symlink or `..`.
    #[serde(with = "crate::wire_path")]
    pub cache: PathBuf,
    /// The top layer comes first.
    pub layers: Vec<LayerId>,
    /// The uid and gid that commands see as their own, if not the caller's.
    pub user: Option<(u32, u32)>,
    /// Whether `Request::cwd` takes precedence over the working directory of a command's caller.
    pub has_working_directory: bool,
}

impl ImageRequest {
    /// Whether commands have uid 0 in their user namespace.
    pub fn is_root(&self) -> bool {
        matches!(self.user, Some((0, _)))
    }

    /// Lists the directory of each layer, top first.
    pub fn list_layer_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.layers.iter().map(|id| self.cache.join(LAYERS_DIRECTORY).join(format_layer_id(id)))
    }
}

/// Returns `id` in hex.
pub fn format_layer_id(id: &LayerId) -> String {
    id.iter().fold(String::with_capacity(64), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
