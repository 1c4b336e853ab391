//! The check at the end of a command. It moves aside what the command wrote to files that the host
//! runs by itself, where no mount could prevent the write.
//!
//! Nothing is deleted: a quarantined file gets another name, and is reported.

mod autorun;
mod checkouts;
mod fallback;
mod history;
mod repositories;
mod scan;
mod staged;
mod verified_objects;
mod workspace;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::denial::Denial;
use rustix::fs::Dev;

use self::autorun::AutorunSnapshot;
pub use self::fallback::FallbackCheck;
pub use self::history::History;
use self::scan::DirectoryScan;
use self::workspace::Workspace;
use crate::protection::{BackingTree, Event, EventLog};

/// What the git filter or the broker shares with the check.
#[derive(Default)]
pub struct ProtectionState {
    pub tree: Arc<BackingTree>,
    pub events: Option<Arc<EventLog>>,
    /// The device number of the files that the git filter serves.
    pub filter_device: Option<Dev>,
    /// The scan of the latest snapshot that this process took, or its parent before the fork.
    latest_scan: Mutex<Option<Arc<DirectoryScan>>>,
}

impl ProtectionState {
    /// Lists the descriptors that a forked supervisor needs.
    pub fn list_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let roots = self.tree.roots.values().map(AsFd::as_fd);
        roots.chain(self.events.iter().map(|events| events.as_fd()))
    }

    /// Scans the write grants, and reads only the directories that have changed since the last call.
    fn update_scan(&self, workspace: &Workspace) -> Arc<DirectoryScan> {
        let mut latest_scan = self.latest_scan.lock().unwrap_or_else(PoisonError::into_inner);
        // A change to a lower layer does not change the times of an overlay's merged directory.
        let has_overlay = workspace.plan.request().overlay.is_some();
        let scan = DirectoryScan::new(workspace, latest_scan.as_deref().filter(|_| !has_overlay));
        latest_scan.insert(scan.into()).clone()
    }
}

/// The state of the write grants before a command.
pub struct Snapshot {
    start_time: rustix::time::Timespec,
    event_offset: u64,
    scan: Arc<DirectoryScan>,
    autorun: AutorunSnapshot,
    pub history: Arc<History>,
}

impl Snapshot {
    /// Returns `None` if the plan checks nothing.
    pub fn take(plan: &EnforcementPlan, state: &ProtectionState) -> Option<Self> {
        if plan.request().checked_trees.is_empty() {
            return None;
        }
        let start_time = read_file_clock();
        let workspace = Workspace::new(plan, state, start_time);
        let scan = state.update_scan(&workspace);
        Some(Self {
            start_time,
            event_offset: state.events.as_ref().map_or(0, |events| events.get_end_offset()),
            autorun: AutorunSnapshot::take(&workspace, &scan, &[]),
            history: History::record(&workspace).into(),
            scan,
        })
    }

    /// Quarantines what has been written since, and returns that with the command's denied changes.
    pub fn check_changes(
        &self,
        plan: &EnforcementPlan,
        state: &ProtectionState,
        has_failed: bool,
    ) -> Vec<Denial> {
        let read_events =
            |offset| state.events.iter().flat_map(move |events| events.read_events(offset));
        let workspace = Workspace::new(plan, state, self.start_time);
        let mut removed_scripts = BTreeMap::new();
        for event in read_events(self.event_offset) {
            match event {
                Event::Denied(denial) => workspace.report(denial),
                Event::Removed(path, contents, mode) => {
                    drop(removed_scripts.insert(path, (contents, mode)))
                }
                Event::Changed(_) => {}
            }
        }
        // A process of an earlier command may still have one of these open.
        let changed_paths: BTreeSet<_> = read_events(0)
            .filter_map(|event| if let Event::Changed(path) = event { Some(path) } else { None })
            .collect();
        repositories::restore_directory_modes(&workspace);
        let scan = DirectoryScan::new(&workspace, Some(&*self.scan));
        let checkouts = repositories::check_repositories(&workspace, &self.scan, &scan);
        staged::resolve_staged_files(&workspace, &self.history, &changed_paths, &removed_scripts);
        self.autorun.check_changes(&workspace, &scan, &checkouts, &self.history, &changed_paths);
        report_mount_points(&workspace, has_failed, |directory| {
            self.autorun.has_file_in(directory)
                || removed_scripts.keys().any(|path| path.starts_with(directory))
        });
        workspace.take_denials()
    }
}

/// The kernel refuses to remove a mount point, which nothing here can observe. So one is reported if
/// the command has removed everything else that a removal of its directory would. `had_files` tells
/// whether a directory had files before the command.
fn report_mount_points(workspace: &Workspace, has_failed: bool, had_files: impl Fn(&Path) -> bool) {
    let protection = workspace.plan.protection();
    let has_changed =
        |path: &Path| workspace.stat(path).is_some_and(|stat| workspace.has_changed(&stat));
    let is_emptied = |directory: &Path, entry_count| {
        has_changed(directory)
            && workspace
                .try_list_directory(directory)
                .is_ok_and(|entries| entries.len() == entry_count)
    };
    for file in &protection.read_only_files {
        if file.parent().is_some_and(|directory| is_emptied(directory, 1)) {
            workspace.report(workspace.rules().describe_mount_point(file));
        }
    }
    let has_checkout = |directory: &Path| {
        workspace.rules().repositories().iter().any(|repository| {
            directory.starts_with(&repository.worktree)
                && has_changed(&repository.git_directory.join("index"))
        })
    };
    for directory in &protection.filtered_directories {
        let is_removed_by_git = had_files(directory) && has_checkout(directory);
        if (has_failed || is_removed_by_git) && is_emptied(directory, 0) {
            workspace.report(match is_removed_by_git {
                true => workspace.rules().describe_emptied_mount_point(directory),
                false => workspace.rules().describe_mount_point(directory),
            });
        }
    }
}

/// Whether a commit in `history` has `contents` at `path`.
pub fn is_committed(
    plan: &EnforcementPlan,
    history: &History,
    path: &Path,
    contents: &[u8],
) -> bool {
    let state = ProtectionState::default();
    let workspace = Workspace::new(plan, &state, read_file_clock());
    !history.find_committed_files(&workspace, [(path, contents)]).is_empty()
}

/// Returns the paths among `files` whose contents are from a commit that the host has now.
pub fn find_committed_files<'a>(
    plan: &EnforcementPlan,
    files: impl IntoIterator<Item = (&'a Path, &'a [u8])>,
) -> BTreeSet<&'a Path> {
    let state = ProtectionState::default();
    let workspace = Workspace::new(plan, &state, read_file_clock());
    History::record(&workspace).find_committed_files(&workspace, files)
}

/// Returns the time of the clock from which file timestamps come.
fn read_file_clock() -> rustix::time::Timespec {
    rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse)
}
