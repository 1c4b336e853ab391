//! Builds, in the caller's process, the plan that a backend would enforce.

use std::time::Instant;

use ravelin_policy::authorize::{AuthorizedRequest, Caller};
use ravelin_policy::plan::{Backend, EnforcementPlan, PlanContext};
use ravelin_proto::error::{RequestError, TrustError};
use ravelin_proto::request::Request;
use ravelin_sandbox::host::{create_plan_context, detect_kernel_features};
use ravelin_sandbox::opened_request::open_request;
use rustix::process::{getegid, geteuid, getgroups};

use crate::wait::{Wait, block_on};
use crate::{Error, Helper, Result, Via};

/// Builds the plan for `request` on the backend `via`, or returns its rejection. `deadline` limits
/// the wait for `helper` to report its policy.
pub fn build_plan(
    request: Request,
    via: Via,
    helper: &Helper,
    deadline: Option<Instant>,
) -> Result<EnforcementPlan> {
    let backend = match via {
        Via::Helper => Backend::Helper,
        Via::Auto | Via::Userns => Backend::Userns,
        Via::Landlock => Backend::Landlock,
    };
    let (resolved, _) = open_request(request).map_err(Error::from_request_error)?;
    let mut features = detect_kernel_features();
    let authorized = if backend == Backend::Helper {
        // This process may be under a seccomp filter that the helper is not.
        features.can_copy_fds = true;
        features.has_inherited_listener = false;
        let groups = getgroups()?.into_iter().map(|group| group.as_raw()).collect();
        let credentials = Caller { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups };
        let to_error =
            |description| RequestError::Untrusted(TrustError { description, is_transient: false });
        let trust = block_on(helper.get_status(Wait::Block, deadline))?
            .trust
            .map_err(to_error)
            .map_err(Error::from_request_error)?;
        AuthorizedRequest::under_policy(&trust, &credentials, resolved)
            .map_err(Error::from_request_error)?
    } else {
        AuthorizedRequest::without_policy(resolved).map_err(Error::from_request_error)?
    };
    let context = PlanContext {
        has_git_filter: backend.has_mounts(),
        ..create_plan_context(backend, features)
    };
    EnforcementPlan::new(authorized, context).map_err(Error::from_request_error)
}
