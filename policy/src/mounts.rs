//! Grants that are mounted at a second path.
//!
//! Every rule is stated for the host's path, the source. A path under a target is translated to
//! that before it is checked, so no rule depends on the path by which a file is reached.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use ravelin_proto::error::{ErrorPath, InvalidRequest, MountError};
use ravelin_proto::limits::MAX_MOUNTS;
use ravelin_proto::request::{Access, MountRule};

use crate::authorize::AuthorizedRequest;
use crate::host::is_normalized_absolute;
use crate::plan::{Filesystem, PathSource};

/// Where the supervisor keeps or reads files that no entry of the plan need cover.
const RESERVED_DIRECTORIES: [&str; 6] = ["/.ravelin", "/dev", "/etc", "/proc", "/run", "/sys"];

/// A request's mounts. Each source is the resolved path of one of its grants.
#[derive(Default)]
pub struct MountTable(Vec<MountRule>);

fn reject_mount(mount: &MountRule, cause: MountError) -> InvalidRequest {
    InvalidRequest::Mount { target: ErrorPath::new(&mount.target), cause }
}

/// Replaces the prefix `from` of `path` with `to`.
fn replace_prefix(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

impl MountTable {
    pub(crate) fn new(authorized: &AuthorizedRequest) -> Result<Self, InvalidRequest> {
        let request = authorized.request();
        let resolve_mount = |mount: &MountRule| {
            let alias = authorized.aliases().iter().find(|alias| alias.path == mount.source);
            let source = alias.map_or(&mount.source, |alias| &alias.target);
            let mut grants = request.paths.iter().filter(|rule| rule.access != Access::Socket);
            match grants.find(|rule| rule.path == *source && source.parent().is_some()) {
                None => Err(reject_mount(mount, MountError::InvalidSource)),
                Some(grant) if grant.access != mount.access => {
                    Err(reject_mount(mount, MountError::WritableSource))
                }
                Some(_) if !is_normalized_absolute(&mount.target) => {
                    Err(reject_mount(mount, MountError::InvalidTarget))
                }
                Some(grant) => Ok(MountRule {
                    source: grant.path.clone(),
                    target: mount.target.components().collect(),
                    access: grant.access,
                }),
            }
        };
        if let Some(mount) = request.mounts.get(MAX_MOUNTS) {
            return Err(reject_mount(mount, MountError::TooMany));
        }
        let mut mounts = Vec::new();
        for mount in &request.mounts {
            let mount = resolve_mount(mount)?;
            if !mounts.contains(&mount) {
                mounts.push(mount);
            }
        }
        Ok(Self(mounts))
    }

    /// Fails unless each target is a new path of the sandbox's own. It then hides nothing, and its
    /// mount point is not among the host's files.
    pub(crate) fn check_targets(&self, filesystem: &Filesystem) -> Result<(), InvalidRequest> {
        for (index, mount) in self.0.iter().enumerate() {
            let target = mount.target.as_path();
            let mut exclusive_paths = RESERVED_DIRECTORIES
                .iter()
                .map(Path::new)
                .chain(self.0[..index].iter().map(|earlier| &*earlier.target))
                .chain(filesystem.symlinks.iter().map(|(symlink, _)| &**symlink));
            let mut entry_paths = filesystem.entries().iter().map(|entry| &*entry.path);
            let enclosing_entry = filesystem
                .find_entry(target)
                .filter(|entry| !matches!(entry.source, PathSource::Private { .. }));
            let conflict = exclusive_paths
                .find(|path| path.starts_with(target) || target.starts_with(path))
                .or_else(|| entry_paths.find(|path| path.starts_with(target)))
                .or(enclosing_entry.map(|entry| &*entry.path));
            if let Some(path) = conflict {
                return Err(reject_mount(mount, MountError::Overlap(ErrorPath::new(path))));
            }
        }
        Ok(())
    }

    pub fn list_mounts(&self) -> &[MountRule] {
        &self.0
    }

    /// Returns the host's path for `path`, which is absolute and has no symlink or `..`.
    pub fn to_source_path<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        let mut mounts = self.0.iter();
        let source = mounts.find_map(|mount| replace_prefix(path, &mount.target, &mount.source));
        source.map_or(path.into(), Cow::Owned)
    }

    /// Returns the path under the target of the innermost source that contains the host's `path`.
    pub fn to_target_path<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        let mounts = self.0.iter().rev().filter(|mount| path.starts_with(&mount.source));
        let innermost = mounts.max_by_key(|mount| mount.source.as_os_str().len());
        let target = innermost.and_then(|mount| replace_prefix(path, &mount.source, &mount.target));
        target.map_or(path.into(), Cow::Owned)
    }

    /// Whether `path` is a target or one of its ancestors.
    pub(crate) fn contains_target(&self, path: &Path) -> bool {
        self.0.iter().any(|mount| mount.target.starts_with(path))
    }
}
