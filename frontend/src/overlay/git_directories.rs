//! Finds the git directories among an overlay's changes that no sandbox protected from its start.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_policy::autorun::is_checkout_directory;
use ravelin_policy::git::layout::can_contain_checked_files;
use ravelin_proto::request::{ProtectedPath, Protection};
use ravelin_storage::diff::Difference;

use crate::git::detection::{exists_on_host, has_repository_files, is_dot_git};

/// Returns the git directories in `tree` that contain one of `differences`, and that `protect` does
/// not already cover with rules that are as strict.
pub fn find_git_directories(
    tree: &Path,
    differences: &[&Difference],
    protect: &[ProtectedPath],
) -> BTreeSet<PathBuf> {
    let mut directories = BTreeSet::new();
    let mut written_paths = BTreeSet::new();
    for Difference { absolute_path: path, new, .. } in differences {
        let ancestors = path.ancestors().skip(1).take_while(|ancestor| ancestor.starts_with(tree));
        for ancestor in ancestors {
            if !directories.insert(ancestor) {
                break;
            }
        }
        written_paths.extend(new.map(|_| path.as_path()));
    }
    let mut protections: BTreeMap<_, _> =
        protect.iter().map(|protected| (protected.path.as_path(), protected.protection)).collect();
    let mut found = BTreeSet::new();
    let exists = |path: &Path| written_paths.contains(path) || exists_on_host(path);
    // Parents come first.
    for directory in directories {
        if !is_dot_git(directory) && !has_repository_files(directory, exists) {
            continue;
        }
        let enclosing = directory.ancestors().find_map(|path| protections.get_key_value(path));
        let is_covered = match enclosing {
            None => false,
            Some((path, _)) if *path == directory => true,
            Some((path, Protection::GitDirectory)) => {
                let names = directory.strip_prefix(path).unwrap_or(directory).iter();
                let names: Vec<_> =
                    names.map(|name| name.as_bytes().to_ascii_lowercase()).collect();
                !is_dot_git(directory)
                    && can_contain_checked_files(&Vec::from_iter(names.iter().map(Vec::as_slice)))
            }
            Some((_, Protection::Autorun)) => !directory.ancestors().any(is_checkout_directory),
            Some(_) => true,
        };
        if !is_covered {
            protections.insert(directory, Protection::GitDirectory);
            found.insert(directory.into());
        }
    }
    found
}
