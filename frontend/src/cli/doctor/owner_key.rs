//! Whether the calling user can read the owner's key, and so sign any policy.

use std::collections::BTreeSet;
use std::env;
use std::path::PathBuf;

use super::{Finding, Level};
use crate::policy::key;

const MAX_SUBDIRECTORY_COUNT: usize = 256;

/// Searches the home and working directories, and their direct subdirectories, for a file named
/// `owner.key` or a key whose fingerprint is `owner_fingerprint`.
pub fn check_owner_key(owner_fingerprint: Option<&str>) -> Vec<Finding> {
    let mut directories = BTreeSet::new();
    for directory in [env::home_dir(), env::current_dir().ok()].into_iter().flatten() {
        let entries = directory.read_dir().into_iter().flatten().flatten();
        let subdirectories = entries.map(|entry| entry.path()).filter(|path| path.is_dir());
        directories.extend(subdirectories.take(MAX_SUBDIRECTORY_COUNT));
        directories.insert(directory);
    }
    let mut key_paths = BTreeSet::<PathBuf>::new();
    for directory in &directories {
        for (path, fingerprint) in key::find_keys(directory) {
            if path.ends_with("owner.key") || owner_fingerprint == Some(&fingerprint) {
                key_paths.insert(path);
            }
        }
    }
    let create_finding = |path| {
        let text = format!(
            "this user can read the owner's key {path:?}, so an agent outside a sandbox can sign any \
             policy: the policy binds only what the helper grants"
        );
        let hint = format!("move the key off this machine, and {}", super::CONFINEMENT_HINT);
        Finding::problem(Level::Warn, "Owner's key", text, hint)
    };
    key_paths.iter().map(create_finding).collect()
}
