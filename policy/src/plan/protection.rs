//! Assigns each protected path to a mount or to the broker.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ravelin_proto::request::{Access, ProtectedPath, Protection, Request};

use super::PlanContext;
use crate::authorize::AuthorizedRequest;
use crate::host::{FileType, is_normalized_absolute};
use crate::limits::PathAccessMap;
use crate::protection::{ProtectionRules, select_protection};

/// How the protected paths of a request are enforced.
#[derive(Default)]
pub struct ProtectionPlan {
    pub rules: Arc<ProtectionRules>,
    /// The directories that lead to a protected mount, and so must not be renamed. Parents come first.
    pub fixed_directories: BTreeSet<PathBuf>,
    /// The directories that the git filter serves. None is inside another.
    pub filtered_directories: BTreeSet<PathBuf>,
    /// Files to mount read-only on themselves.
    pub read_only_files: Vec<PathBuf>,
    /// The paths that the broker makes read-only, since no mount can cover them.
    pub brokered_read_only_paths: Vec<PathBuf>,
    /// The git directories and scripts to which the broker applies the rules, for lack of the filter.
    pub guarded_paths: Vec<PathBuf>,
}

/// Whether a plan for `request` would use the git filter, if the host allows it.
pub fn needs_git_filter(request: &Request) -> bool {
    let is_filtered = |protected: &ProtectedPath| protected.protection != Protection::Exempt;
    request.protect.iter().any(is_filtered)
}

impl ProtectionPlan {
    pub(super) fn new(authorized: &AuthorizedRequest, context: &PlanContext) -> Self {
        let request = authorized.request();
        let mut plan = Self {
            rules: ProtectionRules::new(authorized, context.host, context.has_git_filter).into(),
            ..Self::default()
        };
        let grants = PathAccessMap::from_rules(&request.paths);
        let mut protected_paths: Vec<_> = request.protect.iter().collect();
        protected_paths.retain(|ProtectedPath { path, .. }| {
            is_normalized_absolute(path) && grants.get_access(path) == Some(Access::Write)
        });
        protected_paths.sort_by_key(|protected| &protected.path);
        let granted = request.paths.iter().map(|rule| rule.path.as_path());
        let worktrees = request.repositories.iter().map(|repository| repository.worktree.as_path());
        let tree_roots: BTreeSet<_> = granted.chain(worktrees).collect();
        let is_directory =
            |path: &Path| context.host.get_file_type(path) == Some(FileType::Directory);
        for protected @ ProtectedPath { path, .. } in protected_paths {
            let protection = select_protection(protected, context.has_git_filter);
            match (protection, context.has_git_filter) {
                (Protection::Exempt, _) | (Protection::Autorun, false) => {}
                _ if plan.is_filtered(path) => {}
                (Protection::GitDirectory, true) => plan.add_filtered_directory(path),
                (Protection::GitDirectory | Protection::Script, false) => {
                    plan.guarded_paths.push(path.clone())
                }
                (Protection::Autorun, true) if is_directory(path) => {
                    plan.add_filtered_directory(path)
                }
                (Protection::Autorun, true) => {}
                (Protection::GitFile, true) => plan.read_only_files.push(path.clone()),
                (Protection::Script | Protection::ReadOnly, true) => {
                    // A mount on the root of a working tree would emulate every call in it.
                    let inner = path.ancestors().take_while(|path| !tree_roots.contains(path));
                    let skipped_count = usize::from(protection == Protection::ReadOnly);
                    let mut directories =
                        inner.skip(skipped_count).skip_while(|path| !is_directory(path));
                    match directories.next() {
                        Some(directory) => plan.add_filtered_directory(directory),
                        None => plan.brokered_read_only_paths.push(path.clone()),
                    }
                }
                (_, false) => plan.brokered_read_only_paths.push(path.clone()),
            }
        }
        // Nothing can be mounted on what an overlay has removed.
        for removed in request.overlay.iter().flat_map(|overlay| &overlay.removed_paths) {
            plan.filtered_directories.retain(|path| !path.starts_with(&removed.0));
            plan.read_only_files.retain(|path| !path.starts_with(&removed.0));
        }
        let filtered = std::mem::take(&mut plan.filtered_directories);
        let is_covered = |path: &Path| path.ancestors().any(|ancestor| filtered.contains(ancestor));
        plan.read_only_files.retain(|path| !is_covered(path));
        let is_outermost = |path: &&PathBuf| !path.parent().is_some_and(is_covered);
        plan.filtered_directories = filtered.iter().filter(is_outermost).cloned().collect();
        // A grant is a mount point already.
        let is_movable = |directory: &&Path| {
            directory
                .parent()
                .is_some_and(|parent| grants.get_access(parent) == Some(Access::Write))
                && request.paths.iter().all(|rule| rule.path != *directory)
        };
        let mounts = plan.filtered_directories.iter().chain(&plan.read_only_files);
        let ancestors = mounts.flat_map(|path| path.ancestors().skip(1));
        plan.fixed_directories = ancestors.filter(is_movable).map(PathBuf::from).collect();
        plan
    }

    fn add_filtered_directory(&mut self, path: &Path) {
        self.filtered_directories.insert(path.into());
    }

    /// Whether the git filter serves `path`.
    pub fn is_filtered(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.filtered_directories.contains(ancestor))
    }
}
