//! The `helper` backend: a worker that the helper forks in advance, and that becomes one sandbox.
//!
//! The helper passes a client's connection to it unread. The worker reads the request with the
//! caller's credentials, authorizes it, and replies to the client itself.

mod prepared;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use ravelin_policy::authorize::{AuthorizedRequest, Caller};
use ravelin_policy::plan::{Backend, EnforcementPlan, PlanContext};
use ravelin_proto::error::{
    CgroupError, Context, ErrorPath, InvalidRequest, ProtocolError, RequestError, SetupError, Step,
};
use ravelin_proto::frame;
use ravelin_proto::limits::MAX_REQUEST_BYTES;
use ravelin_proto::request::Limits;
use ravelin_proto::status::Trust;
use ravelin_proto::worker::{HelperMessage, MAX_MESSAGE_BYTES, WorkerMessage};
use ravelin_sys::namespace::CloneFlags;
use ravelin_sys::process::{self, CloneOptions};
use ravelin_sys::socket::create_stream_pair;
use rustix::process::{Pid, Signal, set_parent_process_death_signal};

use self::prepared::PreparedNamespaces;
use super::connection::ClientConnection;
use super::{initialize_supervisor, session};
use crate::cgroup::{Cgroup, LimitFiles, OomCounter};
use crate::egress_client::EgressChannels;
use crate::git_filter::DetachedFilter;
use crate::host::create_plan_context;
use crate::namespaces::HelperNamespaces;
use crate::opened_request::open_request;
use crate::overlay::{WorkerContext, mount_overlays};
use crate::rootfs::image::open_image_layers;
use crate::sandbox::{PendingSandbox, SandboxResources};
pub use crate::supervisor::build_killed_reply;
use crate::supervisor::streams::{Streams, detach_stdio};
use crate::supervisor::{Lifetime, Supervisor};

/// What a worker is created for.
pub struct WorkerOptions<'a> {
    pub namespaces: &'a HelperNamespaces,
    pub trust: &'a Trust,
    pub caller: &'a Caller,
    pub cgroup: Result<&'a Cgroup, &'a CgroupError>,
    /// The device and inode numbers of the helper's own socket.
    pub helper_socket: (u64, u64),
}

/// A worker that is waiting for its request.
struct IdleWorker {
    namespaces: PreparedNamespaces,
    cgroup_files: Result<(LimitFiles, OomCounter), CgroupError>,
}

/// Forks a worker, and returns its process id and the helper's end of the channel to it.
///
/// # Safety
/// This process has one thread.
#[allow(unsafe_code)]
pub unsafe fn fork_worker(options: &WorkerOptions) -> Result<(Pid, OwnedFd), SetupError> {
    let (helper_end, worker_end) = create_stream_pair().context(Step::CreateSocketPair)?;
    let cgroup_directory = options.cgroup.ok().map(Cgroup::open_directory).transpose()?;
    let namespace_fds = options.namespaces.list_fds();
    let clone_options = CloneOptions {
        namespaces: CloneFlags::CLONE_NEWPID,
        cgroup: cgroup_directory.as_ref().map(AsFd::as_fd),
        kept_fds: &[&[worker_end.as_fd()], &namespace_fds[..]].concat(),
        interrupts_close: true,
    };
    let run_child = || {
        let idle_worker = prepare_worker(options);
        // SAFETY: only `prepare_worker` uses these, and their owner is never dropped in the child.
        namespace_fds.iter().for_each(|fd| unsafe { process::close_inherited_fd(fd.as_raw_fd()) });
        serve_request(options, idle_worker, worker_end.as_fd()).map_or(1, |()| 0)
    };
    // SAFETY: this process has one thread, and the child uses only the descriptors that it keeps.
    let pid = unsafe { process::fork(clone_options, run_child) }.context(Step::SpawnProcess)?;
    Ok((pid, helper_end))
}

fn prepare_worker(options: &WorkerOptions) -> Result<IdleWorker, SetupError> {
    detach_stdio()?;
    initialize_supervisor()?;
    let cgroup_files =
        options.cgroup.map(|cgroup| (cgroup.open_limit_files(), cgroup.open_oom_counter()));
    let namespaces = PreparedNamespaces::create(options.caller, options.namespaces)?;
    // A change of uid clears this signal, so it is set last.
    set_parent_process_death_signal(Some(Signal::KILL)).context(Step::SetParentDeathSignal)?;
    Ok(IdleWorker { namespaces, cgroup_files: cgroup_files.map_err(Clone::clone) })
}

/// Waits for a connection from the `helper`, and serves its request. Returns `None` on any failure.
fn serve_request(
    options: &WorkerOptions,
    idle_worker: Result<IdleWorker, SetupError>,
    helper: BorrowedFd,
) -> Option<()> {
    if idle_worker.is_err() {
        frame::send(helper, &WorkerMessage::SetupFailed, &[]).ok()?;
    }
    let (message, fds) = frame::receive(helper, MAX_MESSAGE_BYTES).ok()?;
    let (id, lifetime, idle_timeout) = match message {
        HelperMessage::Spawn(id) => (id, Lifetime::OneCommand, None),
        HelperMessage::Start(id, idle_timeout) => (id, Lifetime::Session, Some(idle_timeout)),
        _ => return None,
    };
    let [client] = <[OwnedFd; 1]>::try_from(fds).ok()?;
    let connection = ClientConnection { helper, client, id };
    let pending = idle_worker
        .map_err(RequestError::from)
        .and_then(|worker| build_sandbox(options, worker, &connection, lifetime));
    let Some(idle_timeout) = idle_timeout else {
        return pending
            .and_then(|pending| run_one_command(pending, &connection))
            .map_err(|error| connection.reject(error))
            .ok();
    };
    let start_session = |pending: PendingSandbox| {
        let (sandbox, git_filter) = pending.apply_landlock(&[])?;
        connection.send_summary(&sandbox)?;
        Ok((sandbox, git_filter))
    };
    let (sandbox, git_filter) =
        pending.and_then(start_session).map_err(|error| connection.reject(error)).ok()?;
    connection.send_session_ready(sandbox.build_session_report());
    drop(connection);
    session::run_init(&sandbox, git_filter, helper, idle_timeout)
}

/// Reads the client's request, authorizes and plans it, and applies the plan to this process.
fn build_sandbox(
    options: &WorkerOptions,
    worker: IdleWorker,
    connection: &ClientConnection,
    lifetime: Lifetime,
) -> Result<PendingSandbox, RequestError> {
    let (request, request_fds) = frame::receive(&connection.client, MAX_REQUEST_BYTES)?;
    let (resolved, mut opened_paths) = open_request(request)?;
    if let Some(index) =
        opened_paths.iter().position(|opened| opened.get_inode() == options.helper_socket)
    {
        return Err(InvalidRequest::HelperSocket(ErrorPath::new(
            &resolved.request.paths[index].path,
        ))
        .into());
    }
    let authorized = AuthorizedRequest::under_policy(options.trust, options.caller, resolved)?;
    let oom_counter = apply_limits(worker.cgroup_files, authorized.get_limits(), lifetime);
    let git_filter = DetachedFilter::create(authorized.request())?;
    let context = PlanContext {
        has_git_filter: git_filter.is_some(),
        cgroup_error: oom_counter.as_ref().err().cloned(),
        ..create_plan_context(Backend::Helper, worker.namespaces.features)
    };
    let plan = EnforcementPlan::new(authorized, context)?;
    let overlays = mount_overlays(
        &plan,
        &mut opened_paths,
        open_image_layers(&plan)?,
        Some(WorkerContext { helper: connection.helper, request_fds: &request_fds }),
    )?;
    drop(request_fds);
    let egress = plan
        .authorized()
        .needs_egress()
        .then(|| request_egress(plan.authorized(), connection.helper, lifetime));
    let resources = worker.namespaces.apply_plan(
        &plan,
        &opened_paths,
        git_filter,
        egress.transpose()?,
        overlays.root,
        connection.helper,
    )?;
    let resources = SandboxResources {
        oom_counter: oom_counter.unwrap_or_default(),
        overlay: overlays.mounted,
        ..resources
    };
    Ok(PendingSandbox::new(plan, opened_paths, resources))
}

fn apply_limits(
    cgroup_files: Result<(LimitFiles, OomCounter), CgroupError>,
    limits: Limits,
    lifetime: Lifetime,
) -> Result<OomCounter, CgroupError> {
    if limits == Limits::default() {
        return Ok(OomCounter::default());
    }
    let (limit_files, oom_counter) = cgroup_files?;
    let supervisor_count =
        if lifetime == Lifetime::Session { session::SUPERVISOR_COUNT } else { 1 };
    limit_files.set_limits(limits, supervisor_count).map(|()| oom_counter)
}

/// Requests from `helper` a stream to egress, and the channels that go with it.
fn request_egress(
    authorized: &AuthorizedRequest,
    helper: BorrowedFd,
    lifetime: Lifetime,
) -> Result<(OwnedFd, EgressChannels), RequestError> {
    frame::send(helper, &WorkerMessage::ConnectEgress(authorized.request().secrets.clone()), &[])
        .context(Step::ContactHelper)?;
    let (message, fds) = frame::receive(helper, MAX_MESSAGE_BYTES)?;
    let mut fds = fds.into_iter();
    match (message, fds.next().zip(fds.next())) {
        (HelperMessage::EgressReady(Ok(())), Some((reconnect, stream))) => {
            let secrets = fds.next().map(|updates| (authorized.list_secret_rules(), updates));
            let is_session = lifetime == Lifetime::Session;
            Ok((stream, EgressChannels { reconnect: Some(reconnect), secrets, is_session }))
        }
        (HelperMessage::EgressReady(Err(error)), _) => Err(error.into()),
        _ => Err(ProtocolError::UnexpectedMessage.into()),
    }
}

fn run_one_command(
    pending: PendingSandbox,
    connection: &ClientConnection,
) -> Result<(), RequestError> {
    let (command, fds) = connection.receive_command()?;
    let streams = Streams::new(fds, command.terminal)?;
    let sandbox = pending.finish_for_command(&streams.standard)?;
    connection.send_summary(&sandbox)?;
    let client = connection.client.as_fd();
    let mut supervisor =
        Supervisor::start(&sandbox, Lifetime::OneCommand, client, &command, streams)?;
    supervisor.watch_helper(connection.helper);
    connection.send_exit(supervisor.wait_for_exit(client));
    Ok(())
}
