//! Finds repositories and autorun files near the top of each write grant.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ravelin_policy::autorun::{SEARCH_DEPTH, is_searched_name, list_autorun_paths};
use ravelin_sys::directory::list_subdirectories;
use rustix::fs::{self, AtFlags, CWD, StatxFlags};

use super::workspace::Workspace;
use crate::protection::to_errno;

/// What one directory contains.
#[derive(Clone)]
pub struct ScannedDirectory {
    pub inode: u64,
    change_time: (i64, i64),
    /// Whether it was read completely, and any later change gives it another `change_time`.
    is_reusable: bool,
    /// How many levels below it were searched.
    depth: usize,
    subdirectories: Vec<PathBuf>,
    pub autorun_paths: Vec<PathBuf>,
    /// The inode number of its `.git` or, without one, of its `HEAD`.
    pub repository_inode: Option<u64>,
    pub has_dot_git: bool,
}

#[derive(Default)]
pub struct DirectoryScan {
    pub directories: BTreeMap<PathBuf, ScannedDirectory>,
}

impl DirectoryScan {
    /// Scans the write grants. A directory that has not changed since `previous` is not read again.
    pub fn new(workspace: &Workspace, previous: Option<&Self>) -> Self {
        let mut scan = Self::default();
        let trees = workspace.plan.request().checked_trees.iter();
        let mut pending: Vec<_> = trees.map(|tree| (tree.0.clone(), SEARCH_DEPTH)).collect();
        // A listing omits the git filter's mounts, which may cover more than scripts.
        for directory in &workspace.plan.protection().filtered_directories {
            let is_tree = |ancestor: &Path| {
                workspace.plan.request().checked_trees.iter().any(|tree| tree.0 == ancestor)
            };
            let level = directory.ancestors().take(SEARCH_DEPTH + 1).position(is_tree);
            pending.extend(level.map(|level| (directory.clone(), SEARCH_DEPTH - level)));
        }
        while let Some((path, depth)) = pending.pop() {
            if scan.directories.get(&path).is_some_and(|scanned| scanned.depth >= depth)
                || workspace.rules().find_protected_path(&path).is_some()
                || path.parent().is_some() && !workspace.is_checked(&path)
            {
                continue;
            }
            let previous = previous.and_then(|previous| previous.directories.get(&path));
            if let Some(scanned) = scan_directory(workspace, &path, depth, previous) {
                pending
                    .extend(scanned.subdirectories.iter().map(|child| (child.clone(), depth - 1)));
                scan.directories.insert(path, scanned);
            }
        }
        scan
    }
}

fn scan_directory(
    workspace: &Workspace,
    path: &Path,
    depth: usize,
    previous: Option<&ScannedDirectory>,
) -> Option<ScannedDirectory> {
    let metadata =
        workspace.with_access(path, || path.symlink_metadata().map_err(to_errno)).ok()?;
    let change_time = (metadata.ctime(), metadata.ctime_nsec());
    let is_unchanged = |previous: &&ScannedDirectory| {
        (previous.inode, previous.change_time, previous.depth)
            == (metadata.ino(), change_time, depth)
            && previous.is_reusable
    };
    if let Some(previous) = previous.filter(is_unchanged) {
        return Some(previous.clone());
    }
    if !metadata.is_dir() {
        return None;
    }
    let find_inode = |file: &Path| {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
        let status = workspace.with_access(file, || fs::statx(CWD, file, flags, StatxFlags::INO));
        status.ok().map(|status| status.stx_ino)
    };
    let list = || list_subdirectories(path, &metadata, is_searched_name).map_err(to_errno);
    let listing = (depth > 0).then(|| workspace.with_access(path, list));
    // A file system without nanoseconds rounds times down, by up to 2 s.
    let resolution_seconds = if change_time.1 == 0 { 2 } else { 0 };
    let is_reusable = !matches!(listing, Some(Err(_)))
        && !workspace.is_recent(change_time.0.saturating_add(resolution_seconds), change_time.1);
    let subdirectories = listing.transpose().unwrap_or_else(|errno| {
        workspace.report_unlisted(path, errno);
        None
    });
    let subdirectories = subdirectories.unwrap_or_default();
    let is_home = workspace.rules().is_home_directory(path);
    let mut autorun_paths: Vec<_> =
        list_autorun_paths(path, SEARCH_DEPTH - depth, is_home).collect();
    // The paths in a home are not all its direct entries, so they may appear without a change to it.
    autorun_paths.retain(|candidate| is_home || find_inode(candidate).is_some());
    let dot_git_inode = find_inode(&path.join(".git"));
    Some(ScannedDirectory {
        has_dot_git: dot_git_inode.is_some(),
        inode: metadata.ino(),
        change_time,
        is_reusable,
        depth,
        subdirectories,
        autorun_paths,
        repository_inode: dot_git_inode.or_else(|| find_inode(&path.join("HEAD"))),
    })
}
