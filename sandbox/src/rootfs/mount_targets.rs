//! Mounts grants at their second paths.

use std::os::fd::AsFd;

use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_proto::request::MountRule;
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::mount::{attach, clone_tree};
use rustix::fs::{CWD, FileType};
use rustix::io::Errno;

use super::layout::Layout;
use crate::git_filter::GitFilter;
use crate::opened_request::OpenedPath;

/// Adds the mount point of each target.
pub(super) fn add_mount_points(
    layout: &mut Layout,
    plan: &EnforcementPlan,
    opened_paths: &[OpenedPath],
) -> Result<(), SetupError> {
    for MountRule { source, target, .. } in plan.path_rules().mounts().list_mounts() {
        if layout.is_occupied(target) {
            return Err(Errno::EXIST).context_path(Step::Mount, target);
        }
        let mut grants = plan.request().paths.iter().zip(opened_paths);
        let is_directory = grants.any(|(rule, opened)| {
            rule.path == *source && FileType::from_raw_mode(opened.stat.st_mode).is_dir()
        });
        match is_directory {
            true => layout.add_directory(target, 0o755),
            false => layout.add_file(target, Vec::new(), 0o400),
        }
    }
    Ok(())
}

/// Copies the mounts at each source to its target. This comes after every other mount, so that the
/// copy has the nested grants and the `git_filter`. This process must be in the sandbox's root.
pub fn attach_mount_targets(
    plan: &EnforcementPlan,
    git_filter: Option<&mut GitFilter>,
) -> Result<(), SetupError> {
    let mounts = plan.path_rules().mounts().list_mounts();
    let attach_target = |MountRule { source, target, .. }: &MountRule| {
        let tree = clone_tree(open_path_no_symlinks(CWD, source)?.as_fd(), 0)?;
        attach(tree.as_fd(), open_path_no_symlinks(CWD, target)?.as_fd())
    };
    let attach_all = || {
        mounts
            .iter()
            .try_for_each(|mount| attach_target(mount).context_path(Step::Mount, &mount.target))
    };
    // A source may be inside a filtered directory.
    match git_filter.filter(|_| !mounts.is_empty()) {
        Some(filter) => filter.serve_during(attach_all).context(Step::StartGitFilter)?,
        None => attach_all(),
    }
}
