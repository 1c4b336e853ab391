//! The check that a caller makes itself if a command's supervisor was killed before its own.
//!
//! The supervisor's snapshot is lost, so this goes by change times and restores nothing.

use std::collections::BTreeSet;
use std::path::PathBuf;

use ravelin_policy::authorize::AuthorizedRequest;
use ravelin_policy::plan::{Backend, EnforcementPlan};
use ravelin_proto::denial::Denial;
use ravelin_proto::error::RequestError;
use ravelin_proto::request::Request;
use rustix::time::Timespec;

use super::autorun::AutorunSnapshot;
use super::history::History;
use super::scan::DirectoryScan;
use super::workspace::Workspace;
use super::{ProtectionState, read_file_clock, repositories};
use crate::host::{create_plan_context, detect_kernel_features};
use crate::opened_request::open_request;

/// The time before a command's start.
#[derive(Clone, Copy)]
pub struct FallbackCheck(Timespec);

impl FallbackCheck {
    pub fn record_start_time() -> Self {
        Self(read_file_clock())
    }

    /// Quarantines what has been written since to the files that `request` protects, and returns that.
    pub fn check_changes(self, request: Request) -> Result<Vec<Denial>, RequestError> {
        let Request { paths, protect, repositories, checked_trees, home, .. } = request;
        let request = Request {
            paths,
            protect,
            repositories,
            checked_trees,
            home,
            best_effort: true,
            ..Request::default()
        };
        let authorized = AuthorizedRequest::without_policy(open_request(request)?.0)?;
        // Like that backend's supervisor, this process sees the host's files and no git filter.
        let context = create_plan_context(Backend::Landlock, detect_kernel_features());
        let plan = EnforcementPlan::new(authorized, context)?;
        let state = ProtectionState::default();
        let workspace = Workspace::new(&plan, &state, self.0);
        repositories::restore_directory_modes(&workspace);
        let scan = DirectoryScan::new(&workspace, None);
        let checkouts = repositories::check_repositories(&workspace, &scan, &scan);
        let history = History::record_unchanged(&workspace);
        // No record tells the host's changes from the command's.
        let changed_paths = BTreeSet::from([PathBuf::from("/")]);
        let snapshot =
            AutorunSnapshot::take(&workspace, &scan, &checkouts).retain_unchanged(&workspace);
        snapshot.check_changes(&workspace, &scan, &checkouts, &history, &changed_paths);
        Ok(workspace.take_denials())
    }
}
