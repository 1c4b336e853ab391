//! Gives a sandbox the uid and gid of its image's user, in a user namespace that maps only those.
//!
//! That namespace is created last, so it owns no other namespace and no mount. The supervisor is in
//! it too, because the broker must have a command's access to files. Its memory still belongs to the
//! outer namespace, so no capability in the inner one gives access to it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::error::{Context, RequestError, SetupError, Step};
use ravelin_proto::worker::WorkerMessage;
use ravelin_sys::namespace::{CloneFlags, unshare_with_cookie};
use ravelin_sys::process::is_single_threaded;
use rustix::fs::{Mode, OFlags};
use rustix::thread::CapabilitySet;

use crate::capabilities::{self, IdMaps};
use crate::namespaces::request_user_namespace;

/// What uid 0 keeps. It applies only to files with the caller's uid and gid, whose mode the caller
/// could change.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE;
const THREAD_EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// What writes the new namespace's id maps.
enum MapWriter<'a> {
    /// The helper at the other end of this channel, so that its worker is never dumpable.
    Helper(BorrowedFd<'a>),
    /// This process, in its directory of the host's `/proc`. The sandbox's is read-only.
    Process(OwnedFd),
}

/// The user that a sandbox is about to become.
pub struct ImageUser<'a> {
    uid: u32,
    gid: u32,
    map_writer: MapWriter<'a>,
}

impl<'a> ImageUser<'a> {
    /// Returns `None` if commands keep the caller's ids. This process must be in the host's mount
    /// namespace, with its capabilities raised. `helper` is the channel of a worker of the helper.
    pub fn prepare(
        plan: &EnforcementPlan,
        helper: Option<BorrowedFd<'a>>,
    ) -> Result<Option<Self>, SetupError> {
        let request = plan.request();
        let Some((uid, gid)) = request.image.as_ref().and_then(|image| image.user) else {
            return Ok(None);
        };
        if uid == 0 && !request.shares_network() {
            // This affects only the sandbox's network. It fails where `/proc/sys` is read-only.
            let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
        }
        let map_writer = match helper {
            Some(helper) => MapWriter::Helper(helper),
            None => {
                let directory =
                    rustix::fs::open("/proc/self", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
                MapWriter::Process(directory.context(Step::MapUser)?)
            }
        };
        Ok(Some(Self { uid, gid, map_writer }))
    }

    fn enter_namespace(self) -> Result<(), RequestError> {
        let Self { uid, gid, map_writer } = self;
        // A thread that has been joined can still be exiting, which would make the call fail.
        let start_time = Instant::now();
        while !is_single_threaded() && start_time.elapsed() < THREAD_EXIT_TIMEOUT {
            std::thread::yield_now();
        }
        let id_maps = IdMaps::with_inner_ids(uid, gid);
        capabilities::raise_permitted_capabilities().context(Step::SetCapabilities)?;
        unshare_with_cookie(CloneFlags::CLONE_NEWUSER).context(Step::CreateUserNamespace)?;
        match map_writer {
            MapWriter::Helper(helper) => {
                drop(request_user_namespace(helper, &WorkerMessage::MapUser(uid, gid))?)
            }
            MapWriter::Process(directory) => {
                id_maps.write_maps_in(&directory).context(Step::MapUser)?
            }
        }
        let kept = if uid == 0 { ROOT_CAPABILITIES } else { CapabilitySet::empty() };
        Ok(capabilities::restrict_capabilities(kept).context(Step::DropPrivileges)?)
    }
}

/// Drops every capability in this process's user namespace, and becomes `user` if there is one.
pub fn drop_privileges(user: Option<ImageUser>) -> Result<(), RequestError> {
    match user {
        Some(user) => user.enter_namespace(),
        None => Ok(capabilities::drop_capabilities().context(Step::DropPrivileges)?),
    }
}
