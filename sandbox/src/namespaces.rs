//! Creates a sandbox's namespaces, and keeps those that the helper's workers move between.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_policy::authorize::Caller;
use ravelin_proto::error::{Context, ProtocolError, RequestError, SetupError, Step};
use ravelin_proto::frame;
use ravelin_proto::worker::{HelperMessage, MAX_MESSAGE_BYTES, WorkerMessage};
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::namespace::{self, CloneFlags};
use ravelin_sys::process::{self, CloneOptions};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};

use crate::capabilities;
use crate::rootfs::mounts;

/// The namespaces that the helper keeps open for its workers.
pub struct HelperNamespaces {
    pub(crate) host_mounts: OwnedFd,
    pub(crate) host_network: OwnedFd,
    /// A mount namespace with one empty directory, which is quick to copy.
    pub(crate) empty_mounts: OwnedFd,
}

impl HelperNamespaces {
    /// Opens them in this single-threaded process. Its working directory becomes `/`, and no program
    /// that it or a descendant executes can gain a privilege.
    pub fn open() -> Result<Self, SetupError> {
        capabilities::set_no_new_privs().context(Step::DropPrivileges)?;
        let proc = open_path_no_symlinks(CWD, "/proc").context_path(Step::OpenPath, "/proc")?;
        let host_mounts = open_namespace(&proc, "self/ns/mnt")?;
        let host_network = open_namespace(&proc, "self/ns/net")?;
        let entered = mounts::enter_empty_namespace().context(Step::CreateNamespaces);
        let empty_mounts = entered.and_then(|()| open_namespace(&proc, "self/ns/mnt"));
        enter_namespace(&host_mounts)?;
        Ok(Self { host_mounts, host_network, empty_mounts: empty_mounts? })
    }

    pub(crate) fn list_fds(&self) -> [BorrowedFd<'_>; 3] {
        [&self.host_mounts, &self.host_network, &self.empty_mounts].map(AsFd::as_fd)
    }
}

/// Gives the new user namespace of the process `pid` only the ids of `caller`: its uid and gid as
/// `inner_ids`, or else those and its groups as themselves.
pub fn map_caller(
    pid: Pid,
    caller: &Caller,
    inner_ids: Option<(u32, u32)>,
) -> Result<(), SetupError> {
    /// As many as fit in the one page that the kernel accepts.
    const MAX_GROUPS: usize = 160;
    let (inner_uid, inner_gid) = inner_ids.unwrap_or((caller.uid, caller.gid));
    let groups = caller.groups.iter().filter(|group| inner_ids.is_none() && **group != caller.gid);
    let groups = BTreeSet::from_iter(groups.take(MAX_GROUPS));
    let group_lines: String = groups.iter().map(|group| format!("{group} {group} 1\n")).collect();
    let files = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{inner_uid} {} 1", caller.uid)),
        ("gid_map", format!("{group_lines}{inner_gid} {} 1", caller.gid)),
    ];
    for (name, contents) in files {
        std::fs::write(format!("/proc/{}/{name}", pid.as_raw_pid()), contents)
            .context(Step::MapUser)?;
    }
    Ok(())
}

/// Creates a user namespace that maps only the ids of `caller`. Root owns it, so the caller has no
/// capability over a process in it.
///
/// # Safety
/// This process has one thread. It must reap the child that this kills.
#[allow(unsafe_code)]
pub unsafe fn create_user_namespace(caller: &Caller) -> Result<OwnedFd, SetupError> {
    let options = CloneOptions { namespaces: CloneFlags::CLONE_NEWUSER, ..CloneOptions::default() };
    let wait_for_signal = || {
        std::thread::sleep(std::time::Duration::from_secs(60));
        0
    };
    // SAFETY: this process has one thread, and the child uses no descriptor.
    let pid =
        unsafe { process::fork(options, wait_for_signal) }.context(Step::CreateUserNamespace)?;
    let path = format!("/proc/{}/ns/user", pid.as_raw_pid());
    let namespace = map_caller(pid, caller, None).and_then(|()| open_namespace(CWD, &path));
    let _ = kill_process(pid, Signal::KILL);
    namespace
}

/// Sends `message`, which is about a user namespace, on a worker's channel to the `helper`. Returns
/// the namespace if the helper created one.
pub(crate) fn request_user_namespace(
    helper: BorrowedFd,
    message: &WorkerMessage,
) -> Result<Option<OwnedFd>, RequestError> {
    frame::send(helper, message, &[]).context(Step::ContactHelper)?;
    match frame::receive(helper, MAX_MESSAGE_BYTES)? {
        (HelperMessage::UserNamespaceReady(Ok(())), mut fds) => Ok(fds.pop()),
        (HelperMessage::UserNamespaceReady(Err(error)), _) => {
            Err(ravelin_proto::overlay::MountError::Unavailable(error).into())
        }
        _ => Err(ProtocolError::UnexpectedMessage.into()),
    }
}

pub(crate) fn open_namespace(directory: impl AsFd, path: &str) -> Result<OwnedFd, SetupError> {
    rustix::fs::openat(directory, path, OFlags::CLOEXEC, Mode::empty()).context(Step::OpenNamespace)
}

pub(crate) fn enter_namespace(fd: &OwnedFd) -> Result<(), SetupError> {
    namespace::enter(fd.as_fd()).context(Step::EnterNamespace)
}

/// Moves this process into new IPC, UTS and cgroup namespaces and, with `includes_network`, into a
/// network namespace with only loopback.
pub(crate) fn unshare_namespaces(includes_network: bool) -> Result<(), SetupError> {
    let mut flags =
        CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWCGROUP;
    flags.set(CloneFlags::CLONE_NEWNET, includes_network);
    namespace::unshare(flags).context(Step::CreateNamespaces)?;
    if includes_network {
        ravelin_sys::socket::enable_loopback().context(Step::EnableLoopback)?;
    }
    Ok(())
}
