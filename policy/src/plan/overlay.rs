//! Keeps commands out of the directories that hold the caller's overlays and images, and keeps
//! an overlay's layers from bypassing the policy's denies.

use std::path::Path;

use ravelin_proto::error::{ErrorPath, PolicyError, RequestError};
use ravelin_proto::overlay::{LAYERS_DIRECTORY, MountError, OverlayRequest, ROOT_KEY};
use ravelin_proto::request::{Access, Request};

use super::{EnforcementPlan, Permission};
use crate::authorize::AuthorizedRequest;
use crate::deny::ResolvedDeny;
use crate::host::{FileType, HostFilesystem, is_normalized_absolute};
use crate::limits::PathAccessMap;
use crate::matcher::{MatchState, PathMatcher};

/// A directory to cover with an empty one.
pub struct HiddenDirectory<'a> {
    pub path: &'a Path,
    /// Its ancestors that a command could rename, outermost first.
    pub fixed_ancestors: Vec<&'a Path>,
}

fn list_requested(request: &Request) -> impl Iterator<Item = &Path> {
    let paths = request.hidden_directories.iter().map(|path| path.0.as_path());
    paths.filter(|path| is_normalized_absolute(path))
}

/// Rejects an overlay, and adds a deny for each granted directory to hide. One that is empty gets
/// none, so that it does not cost a sandbox the broker.
pub(super) fn plan_without_mounts(
    authorized: &mut AuthorizedRequest,
    host: &dyn HostFilesystem,
) -> Result<(), MountError> {
    let request = authorized.request();
    if request.overlay.is_some() {
        return Err(MountError::NoMountNamespace);
    }
    // A command that may write every file of the caller's needs no store to do so.
    if super::is_unrestricted(authorized) {
        return Ok(());
    }
    let needs_deny = |path: &&Path| {
        request.paths.iter().any(|rule| path.starts_with(&rule.path))
            && host.list_directory(path).is_ok_and(|entries| !entries.is_empty())
    };
    let paths = list_requested(request).filter(needs_deny);
    let denies = paths.filter_map(|path| path.to_str()?.parse().ok()).collect();
    authorized.add_denies(denies);
    Ok(())
}

/// Returns the state of `matcher` under `path`, or `None` if it matches `path` or an ancestor.
fn get_match_state(matcher: &PathMatcher<()>, path: &Path, is_granted: bool) -> Option<MatchState> {
    let mut is_matched = false;
    let state = matcher.match_path(path, is_granted, |()| is_matched = true);
    (!is_matched).then_some(state)
}

/// Whether `matcher` could match a file in a layer of `overlay`, but not at its path in the mount.
fn is_bypassed_by_layers(matcher: &PathMatcher<()>, overlay: &OverlayRequest) -> bool {
    let trees = overlay.trees.iter().map(|tree| (tree.key.as_str(), tree.path.as_path(), true));
    let root = overlay.has_root.then_some((ROOT_KEY, Path::new("/"), false));
    trees.chain(root).any(|(key, mount_point, is_granted)| {
        get_match_state(matcher, mount_point, is_granted).is_some_and(|mounted| {
            overlay.lowers.iter().chain([&overlay.upper]).any(|id| {
                let layer = overlay.store.join(LAYERS_DIRECTORY).join(id).join(key);
                get_match_state(matcher, &layer, true)
                    .is_none_or(|state| !state.is_subset_of(&mounted))
            })
        })
    })
}

impl EnforcementPlan {
    /// Checks that the overlay's layers bypass no deny of the policy. A caller can forge a store
    /// through a sandbox wherever the policy lets one write, and move denied files into its layers.
    /// It can write to any other store only if it has access to those files already.
    pub fn check_overlay_store(&self, host: &dyn HostFilesystem) -> Result<(), RequestError> {
        let overlay = self.request().overlay.as_ref();
        let Some((trust, overlay)) = self.authorized().trust().zip(overlay) else { return Ok(()) };
        let access = PathAccessMap::from_policy(&trust.allows).get_access(&overlay.get_lock_path());
        if access != Some(Access::Write) {
            return Ok(());
        }
        let mut bypassed_deny = None;
        for pattern in &trust.allows.deny {
            let mut matcher = PathMatcher::default();
            ResolvedDeny::resolve(pattern, host)?.insert_into(&mut matcher, &[], || ());
            if get_match_state(&matcher, &overlay.store, true).is_none() {
                return Ok(());
            }
            if bypassed_deny.is_none() && is_bypassed_by_layers(&matcher, overlay) {
                bypassed_deny = Some(pattern.clone());
            }
        }
        bypassed_deny.map_or(Ok(()), |deny| {
            let store = ErrorPath::new(&overlay.store);
            Err(PolicyError::WritableOverlayStore { store, deny }.into())
        })
    }

    /// Lists the directories to hide that the mounts of this plan would show.
    pub fn list_hidden_directories(&self, host: &dyn HostFilesystem) -> Vec<HiddenDirectory<'_>> {
        let find_entry =
            |path: &Path| self.filesystem.find_entry(path).filter(|entry| entry.source.is_host());
        let is_visible = |path: &&Path| {
            find_entry(path).is_some() && host.get_file_type(path) == Some(FileType::Directory)
        };
        let mut directories = Vec::new();
        for path in list_requested(self.request()).filter(is_visible) {
            let mut fixed_ancestors: Vec<_> = path.ancestors().skip(1).collect();
            fixed_ancestors.retain(|ancestor| {
                find_entry(ancestor).is_some_and(|entry| {
                    entry.permission == Permission::Write && entry.path != *ancestor
                })
            });
            fixed_ancestors.reverse();
            directories.push(HiddenDirectory { path, fixed_ancestors });
        }
        directories
    }
}
