//! The processes of a direct backend.
//!
//! A supervisor must be created in its pid namespace and its cgroup. Where the caller cannot do
//! that, an intermediate process does, and then waits for the supervisor. A session always has one,
//! as its manager.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use ravelin_proto::error::{CgroupError, Context, RequestError, SetupError, Step, Unsupported};
use ravelin_proto::frame;
use ravelin_proto::limits::{MAX_COMMAND_BYTES, MAX_REQUEST_BYTES};
use ravelin_proto::message::Reply;
use ravelin_proto::request::Limits;
use ravelin_sys::namespace::CloneFlags;
use ravelin_sys::process::{self, CloneOptions};
use ravelin_sys::signals;
use ravelin_sys::socket::create_stream_pair;
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, waitpid};

use super::manager::Manager;
use super::{DirectBackend, Job, SupervisorContext, Task, run_job};
use crate::backend::{session, userns};
use crate::capabilities::{self, IdMaps};
use crate::cgroup::{Cgroup, TransientCgroup};
use crate::process_attributes::raise_descriptor_limit;
use crate::supervisor::build_killed_reply;
use crate::supervisor::streams::detach_stdio;

/// The last reply to send, if the process that runs the command has not sent one itself.
type FinalReply = Result<Option<Reply>, RequestError>;

/// Runs this process as the supervisor of the [`Job`] on its standard input, and exits.
///
/// # Safety
/// None of this program's own code has run. Shared libraries' constructors may have.
pub unsafe fn run_supervisor_program() -> ! {
    signals::block_all();
    if !process::is_single_threaded() {
        // SAFETY: guaranteed by the caller.
        unsafe { continue_in_single_threaded_child() };
    }
    // SAFETY: this process has one thread, which never returns to the descriptors' owners.
    if unsafe { process::close_other_fds(&[]) }.is_err() {
        process::exit(1);
    }
    let serve_job = |caller: BorrowedFd, _| {
        let (job, fds): (Job, _) = frame::receive(caller, MAX_REQUEST_BYTES + MAX_COMMAND_BYTES)?;
        if job.backend == DirectBackend::Userns || job.request.limits != Limits::default() {
            // SAFETY: this process has one thread.
            return unsafe { run_intermediate_process(job, caller, fds) };
        }
        signals::reset_dispositions();
        run_job(job, &SupervisorContext { id_maps: IdMaps::new(), cgroup: Ok(None) }, caller, fds)
    };
    // SAFETY: the only descriptor is standard input, which stays open.
    process::exit(unsafe { run_with_owned_fds(&[rustix::stdio::stdin()], serve_job) })
}

/// Forks, and returns only in the child. The parent waits for the child, and exits.
///
/// A thread that a shared library's constructor started would consume the supervisor's signals, and
/// would keep the rights that the supervisor drops.
///
/// # Safety
/// No other thread runs this program's own code.
unsafe fn continue_in_single_threaded_child() {
    // The other threads do not block signals, so the caller's terminal could terminate the parent.
    let _ = rustix::process::setsid();
    // SAFETY: the child calls no shared library but the C library.
    match unsafe { process::fork_calling_thread() } {
        Ok(None) => {}
        Ok(Some(pid)) => {
            // The caller detects the supervisor's exit by the end of the stream on standard input.
            let _ = detach_stdio();
            let status = wait_for_process(pid, WaitOptions::empty()).ok().flatten();
            process::exit(status.and_then(WaitStatus::exit_status).unwrap_or(1))
        }
        Err(_) => process::exit(1),
    }
}

/// Forks the supervisor of `job`, or an intermediate process. Returns `None` if the backend is
/// unavailable, which has then been sent on `socket`.
///
/// # Safety
/// This process has one thread.
pub(super) unsafe fn fork_from_caller(
    job: Job,
    socket: BorrowedFd,
    job_fds: &[BorrowedFd],
) -> Result<Option<Pid>, SetupError> {
    let fds = [&[socket], job_fds].concat();
    if job.request.limits == Limits::default() && matches!(job.task, Task::Command(_)) {
        // SAFETY: guaranteed by the caller.
        return unsafe { fork_supervisor(job, &fds, Ok(None)) };
    }
    let options = CloneOptions { kept_fds: &fds, ..CloneOptions::default() };
    // SAFETY: both processes have one thread, and the child uses only its duplicates of `fds`.
    let pid = unsafe {
        process::fork(options, || {
            run_with_owned_fds(&fds, |caller, fds| run_intermediate_process(job, caller, fds))
        })
    };
    pid.map(Some).context(Step::SpawnProcess)
}

/// Replaces the `inherited` descriptors with owned duplicates, runs `work`, and sends its reply on
/// the first of them. Returns the exit status.
///
/// # Safety
/// Nothing else in this process uses or closes `inherited`, apart from the standard streams.
unsafe fn run_with_owned_fds(
    inherited: &[BorrowedFd],
    work: impl FnOnce(BorrowedFd, Vec<OwnedFd>) -> FinalReply,
) -> i32 {
    let duplicates = inherited.iter().map(|fd| fcntl_dupfd_cloexec(fd, 3));
    let mut fds = match duplicates.collect::<Result<Vec<_>, _>>().context(Step::DuplicateFd) {
        Ok(fds) => fds,
        Err(error) => {
            return frame::send(inherited[0], &Reply::Refused(error.into()), &[]).map_or(1, |()| 0);
        }
    };
    let originals = std::collections::BTreeSet::from_iter(inherited.iter().map(AsRawFd::as_raw_fd));
    // SAFETY: guaranteed by the caller.
    originals.range(3..).for_each(|fd| unsafe { process::close_inherited_fd(*fd) });
    let caller = fds.remove(0);
    let reply = detach_stdio().map_err(RequestError::from).and_then(|()| work(caller.as_fd(), fds));
    if let Some(reply) = reply.unwrap_or_else(|error| Some(Reply::Refused(error))) {
        let _ = frame::send(&caller, &reply, &[]);
    }
    0
}

/// Forks the supervisor into its namespaces and `cgroup`. The first of `fds` is the caller's socket.
/// Returns `None` if the backend is unavailable, which has then been sent there.
///
/// # Safety
/// This process has one thread.
unsafe fn fork_supervisor(
    job: Job,
    fds: &[BorrowedFd],
    cgroup: Result<Option<&Cgroup>, CgroupError>,
) -> Result<Option<Pid>, SetupError> {
    let is_userns = job.backend == DirectBackend::Userns;
    let cgroup_directory =
        cgroup.iter().flatten().next().map(|cgroup| cgroup.open_directory()).transpose()?;
    let options = CloneOptions {
        namespaces: if is_userns { userns::CLONE_NAMESPACES } else { CloneFlags::empty() },
        cgroup: cgroup_directory.as_ref().map(AsFd::as_fd),
        kept_fds: fds,
        interrupts_close: false,
    };
    let context = SupervisorContext { id_maps: IdMaps::new(), cgroup };
    let supervise = |caller: BorrowedFd, fds| {
        signals::reset_dispositions();
        run_job(job, &context, caller, fds)
    };
    // SAFETY: this process has one thread, and the child uses only its duplicates of `fds`.
    match unsafe { process::fork(options, || run_with_owned_fds(fds, supervise)) } {
        Err(errno) if is_userns && ![Errno::AGAIN, Errno::NOMEM].contains(&errno) => {
            let error =
                SetupError { step: Step::CreateUserNamespace, path: None, errno: errno.into() };
            let reply = Reply::Unavailable(Unsupported::UserNamespaces(error));
            frame::send(fds[0], &reply, &[]).map(|()| None).context(Step::ContactCaller)
        }
        result => result.map(Some).context(Step::SpawnProcess),
    }
}

/// Creates the cgroup of `job`, forks its supervisor, and waits for that to exit.
///
/// # Safety
/// This process has one thread.
unsafe fn run_intermediate_process(
    mut job: Job,
    caller: BorrowedFd,
    job_fds: Vec<OwnedFd>,
) -> FinalReply {
    let session = if let Task::Session(options) = &job.task { Some(options.clone()) } else { None };
    // The caller reaps the parent at once, so a detached session leaves it no zombie.
    if session.as_ref().is_some_and(|options| !options.is_tied)
        // SAFETY: guaranteed by the caller.
        && unsafe { process::fork_calling_thread() }.context(Step::SpawnProcess)?.is_some()
    {
        process::exit(0);
    }
    rustix::process::setsid().context(Step::CreateSession)?;
    capabilities::set_non_dumpable().context(Step::SetNonDumpable)?;
    signals::reset_dispositions();
    let supervisor_count = if session.is_some() { session::SUPERVISOR_COUNT } else { 1 };
    let has_limits = job.request.limits != Limits::default();
    let transient =
        has_limits.then(|| TransientCgroup::create(&mut job.request, supervisor_count)).transpose();
    let cgroup = transient
        .as_ref()
        .map(|transient| transient.as_ref().map(|transient| &transient.cgroup))
        .map_err(Clone::clone);
    let open_oom_counter =
        || cgroup.clone().ok().flatten().map(Cgroup::open_oom_counter).unwrap_or_default();
    let mut fds: Vec<_> = [caller].into_iter().chain(job_fds.iter().map(AsFd::as_fd)).collect();
    if let Some(options) = &session {
        let (channel, init_end) = create_stream_pair().context(Step::CreateSocketPair)?;
        let registration = options.directory.register(&options.name)?;
        fds[0] = init_end.as_fd();
        // SAFETY: guaranteed by the caller.
        let init = unsafe { fork_supervisor(job, &fds, cgroup.clone()) }?;
        drop((init_end, job_fds));
        raise_descriptor_limit();
        // The caller's working directory must not stay busy.
        let _ = rustix::process::chdir("/");
        let manager = Manager::new(options, caller, init, channel, open_oom_counter());
        return Ok(manager.run(registration));
    }
    // SAFETY: guaranteed by the caller.
    let Some(pid) = (unsafe { fork_supervisor(job, &fds, cgroup.clone()) })? else {
        return Ok(None);
    };
    drop(job_fds);
    // The command may have started, so a failure from here on is not a rejection.
    Ok(match wait_for_process(pid, WaitOptions::empty()).context(Step::WaitForProcess) {
        Ok(Some(status)) if status.signaled() => Some(build_killed_reply(&open_oom_counter())),
        Ok(_) => None,
        Err(error) => Some(Reply::Lost(error.into())),
    })
}

/// Reaps the child `pid`, and resumes it whenever it is stopped: a stopped supervisor neither
/// enforces the timeout nor exits. Returns `Ok(None)` only with `WaitOptions::NOHANG`.
pub(super) fn wait_for_process(
    pid: Pid,
    options: WaitOptions,
) -> Result<Option<WaitStatus>, Errno> {
    loop {
        match retry_on_intr(|| waitpid(Some(pid), options | WaitOptions::UNTRACED))? {
            Some((_, status)) if status.stopped() => kill_process(pid, Signal::CONT)?,
            result => return Ok(result.map(|(_, status)| status)),
        }
    }
}
