//! The backends that need no helper. Their supervisor is a child of the caller, and sends the same
//! replies as one of the helper's workers.

mod directory;
mod handle;
mod manager;
mod process;

use std::os::fd::{BorrowedFd, OwnedFd};

use ravelin_policy::authorize::AuthorizedRequest;
use ravelin_policy::plan::{Backend, EnforcementPlan, KernelFeatures, PlanContext};
use ravelin_proto::error::{
    CgroupError, Context, RequestError, Step, UnenforceableRule, Unsupported,
};
use ravelin_proto::frame;
use ravelin_proto::message::Reply;
use ravelin_proto::request::{Command, FilesystemMode, Request};
use serde::{Deserialize, Serialize};

pub use self::directory::SessionDirectory;
pub use self::handle::{Launcher, SUPERVISOR_VARIABLE, SupervisorHandle};
pub use self::manager::SessionOptions;
pub use self::process::run_supervisor_program;
use super::temporary_home::TemporaryHome;
use super::{initialize_supervisor, landlock, session, userns};
use crate::capabilities::{self, IdMaps};
use crate::cgroup::{Cgroup, OomCounter};
use crate::egress_client::EgressChannels;
use crate::git_filter::DetachedFilter;
use crate::host::{create_plan_context, detect_kernel_features};
use crate::opened_request::{OpenedPath, open_request};
use crate::overlay::mount_overlays;
use crate::process_tree;
use crate::rootfs::image::open_image_layers;
use crate::sandbox::{PendingSandbox, SandboxResources};
use crate::supervisor::streams::Streams;
use crate::supervisor::{Lifetime, Supervisor};

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum DirectBackend {
    Userns,
    Landlock,
}

/// A new sandbox. Its descriptors are a command's three standard streams, then a stream to
/// `ravelin-egress --once` if the request needs egress, then both ends of its secrets' updates.
#[derive(Debug, Deserialize, Serialize)]
pub struct Job {
    pub backend: DirectBackend,
    pub request: Request,
    pub task: Task,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Task {
    Command(Box<Command>),
    /// Only on `userns`.
    Session(SessionOptions),
}

/// What a supervisor gets from the process that forks it.
struct SupervisorContext<'a> {
    id_maps: IdMaps,
    /// `Ok(None)` if the request has no limits.
    cgroup: Result<Option<&'a Cgroup>, CgroupError>,
}

impl SupervisorContext<'_> {
    fn build_plan(
        &self,
        request: Request,
        backend: Backend,
        features: KernelFeatures,
        has_git_filter: bool,
    ) -> Result<(EnforcementPlan, Vec<OpenedPath>), RequestError> {
        let needs_home =
            backend == Backend::Landlock && request.filesystem_mode == FilesystemMode::Private;
        let context = PlanContext {
            has_git_filter,
            cgroup_error: self.cgroup.clone().err(),
            temporary_home: needs_home.then(TemporaryHome::generate_path).transpose()?,
            ..create_plan_context(backend, features)
        };
        let (resolved, opened_paths) = open_request(request)?;
        Ok((
            EnforcementPlan::new(AuthorizedRequest::without_policy(resolved)?, context)?,
            opened_paths,
        ))
    }

    fn open_oom_counter(&self) -> OomCounter {
        self.cgroup
            .iter()
            .flatten()
            .next()
            .map(|cgroup| cgroup.open_oom_counter())
            .unwrap_or_default()
    }
}

/// Builds the sandbox of `job` in this process, runs its task, and returns the last reply if one is due.
/// The `caller` of a session is its manager.
fn run_job(
    job: Job,
    context: &SupervisorContext,
    caller: BorrowedFd,
    mut fds: Vec<OwnedFd>,
) -> Result<Option<Reply>, RequestError> {
    let Job { backend, request, task } = job;
    let is_session = matches!(task, Task::Session(_));
    let mut egress_fds = fds.split_off(if is_session { 0 } else { fds.len().min(3) }).into_iter();
    initialize_supervisor()?;
    let features = detect_kernel_features();
    let oom_counter = context.open_oom_counter();
    let run_task = |plan, opened_paths, resources| {
        let pending =
            PendingSandbox::new(plan, opened_paths, SandboxResources { oom_counter, ..resources });
        match &task {
            Task::Command(command) => run_command(pending, caller, command, fds).map(Some),
            Task::Session(options) => run_session(pending, caller, options).map(|()| None),
        }
    };
    if backend == DirectBackend::Userns {
        let rootfs = match userns::prepare_namespaces(
            &context.id_maps,
            features.landlock_abi,
            !request.shares_network(),
        ) {
            Ok(rootfs) => rootfs,
            Err(error) => return Ok(Some(Reply::Unavailable(Unsupported::UserNamespaces(error)))),
        };
        let git_filter = DetachedFilter::create(&request)?;
        let (plan, mut opened_paths) =
            context.build_plan(request, Backend::Userns, features, git_filter.is_some())?;
        let overlays = mount_overlays(&plan, &mut opened_paths, open_image_layers(&plan)?, None)?;
        // The writing end of the updates stays in `egress_fds`: closing it would revoke the values.
        let egress = egress_fds.next().map(|stream| {
            let secret_rules = plan.authorized().list_secret_rules();
            let secrets = egress_fds.next().map(|updates| (secret_rules, updates));
            (stream, EgressChannels { reconnect: None, secrets, is_session })
        });
        let resources =
            userns::apply_plan(rootfs, &plan, &opened_paths, git_filter, egress, overlays.root)?;
        let resources = SandboxResources { overlay: overlays.mounted, ..resources };
        return run_task(plan, opened_paths, resources);
    }
    capabilities::set_non_dumpable().context(Step::SetNonDumpable)?;
    if !process_tree::can_list_children() {
        return Ok(Some(Reply::Unavailable(Unsupported::ProcChildren)));
    }
    let (plan, opened_paths) = match context.build_plan(request, Backend::Landlock, features, false)
    {
        Err(RequestError::Unsupported(
            error @ Unsupported::Unenforceable { rule: UnenforceableRule::Paths, .. },
        )) => {
            return Ok(Some(Reply::Unavailable(error)));
        }
        result => result?,
    };
    let create_home = |path| TemporaryHome::create(path, plan.request());
    let _home = plan.filesystem().temporary_home.as_deref().map(create_home).transpose()?;
    let resources = landlock::apply_plan(&plan, &opened_paths)?;
    run_task(plan, opened_paths, resources)
}

fn run_command(
    pending: PendingSandbox,
    caller: BorrowedFd,
    command: &Command,
    fds: Vec<OwnedFd>,
) -> Result<Reply, RequestError> {
    let streams = Streams::new(fds, command.terminal)?;
    let sandbox = pending.finish_for_command(&streams.standard)?;
    let mut supervisor =
        Supervisor::start(&sandbox, Lifetime::OneCommand, caller, command, streams)?;
    Ok(supervisor.wait_for_exit(caller).map_or_else(Reply::Lost, Reply::Exited))
}

fn run_session(
    pending: PendingSandbox,
    manager: BorrowedFd,
    options: &SessionOptions,
) -> Result<(), RequestError> {
    let (mut sandbox, git_filter) = pending.apply_landlock(&[])?;
    sandbox.inherited_rules = userns::install_session_filter(sandbox.plan())?;
    let report = sandbox.build_session_report();
    frame::send(manager, &Reply::Ready(report), &[]).context(Step::ContactCaller)?;
    session::run_init(&sandbox, git_filter, manager, options.idle_timeout);
    Ok(())
}
