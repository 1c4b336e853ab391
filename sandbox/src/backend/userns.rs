//! The `userns` backend: the helper's mounts and filters, in an unprivileged user namespace.

use std::os::fd::{AsFd, OwnedFd};

use ravelin_policy::plan::{Backend, EnforcementPlan, StreamExposure, SyscallRules};
use ravelin_proto::error::{Context, RequestError, SetupError, Step};
use ravelin_sys::namespace::CloneFlags;
use ravelin_sys::seccomp::{get_cookie, install_filter};

use super::add_network_and_mounts;
use crate::capabilities::{self, IdMaps};
use crate::egress_client::EgressChannels;
use crate::git_filter::DetachedFilter;
use crate::image_user::{ImageUser, drop_privileges};
use crate::namespaces::unshare_namespaces;
use crate::opened_request::OpenedPath;
use crate::rootfs::mount_targets::attach_mount_targets;
use crate::rootfs::{RootfsBuilder, mounts};
use crate::sandbox::SandboxResources;
use crate::seccomp::Filter;

/// The namespaces that the supervisor is created in.
pub const CLONE_NAMESPACES: CloneFlags =
    CloneFlags::CLONE_NEWUSER.union(CloneFlags::CLONE_NEWNS).union(CloneFlags::CLONE_NEWPID);

/// Runs the steps that depend on no path. A failure means that the host restricts user namespaces.
pub fn prepare_namespaces(
    id_maps: &IdMaps,
    kernel_abi: Option<u8>,
    has_private_network: bool,
) -> Result<RootfsBuilder, SetupError> {
    id_maps.write_maps().context(Step::MapUser)?;
    unshare_namespaces(has_private_network)?;
    capabilities::set_no_new_privs().context(Step::DropPrivileges)?;
    let mut rootfs = RootfsBuilder::new(Backend::Userns.select_landlock_abi(kernel_abi))?;
    mounts::attach_out_of_reach(rootfs.root()).context(Step::MountRoot)?;
    rootfs.apply_pending()?;
    // The request's paths are opened with no capability that overrides a file's mode.
    capabilities::clear_effective_capabilities().context(Step::SetCapabilities)?;
    Ok(rootfs)
}

/// Mounts the grants, enters the new root, and drops every capability.
pub fn apply_plan(
    mut rootfs: RootfsBuilder,
    plan: &EnforcementPlan,
    opened_paths: &[OpenedPath],
    git_filter: Option<DetachedFilter>,
    egress: Option<(OwnedFd, EgressChannels)>,
    image_root: Option<OwnedFd>,
) -> Result<SandboxResources, RequestError> {
    capabilities::raise_capabilities().context(Step::SetCapabilities)?;
    let image_user = ImageUser::prepare(plan, None)?;
    image_root.map(|root| rootfs.set_image_root(root)).transpose()?;
    let egress = add_network_and_mounts(&mut rootfs, plan, opened_paths, egress)?;
    let (root, mut rootfs) = rootfs.finish(plan)?;
    mounts::pivot_root(root.as_fd()).context(Step::PivotRoot)?;
    rootfs.image.map(|image| image.enter(plan)).transpose()?;
    let mut git_filter =
        git_filter.map(|filter| filter.mount(plan, rootfs.ruleset.as_mut())).transpose()?.flatten();
    attach_mount_targets(plan, git_filter.as_mut())?;
    drop_privileges(image_user)?;
    Ok(SandboxResources {
        private_device: Some(rootfs.device),
        egress,
        supervisor_ruleset: rootfs.ruleset,
        git_filter,
        ..SandboxResources::default()
    })
}

/// Installs the commands' seccomp filter in a session's init, so that no command has to, and
/// returns its rules. Returns `None` if `plan` has a rule that must not apply to a supervisor.
pub fn install_session_filter(plan: &EnforcementPlan) -> Result<Option<SyscallRules>, SetupError> {
    let rules = plan.get_syscall_rules(StreamExposure::default());
    let mut inheritable_rules = SyscallRules::default();
    inheritable_rules.forbidden.unmapped_owners = rules.forbidden.unmapped_owners;
    if rules != inheritable_rules {
        return Ok(None);
    }
    let cookie = get_cookie().context(Step::GenerateRandom)?;
    let filter = Filter::new_allow_list().add_rules(rules, cookie).compile();
    install_filter(&filter, false).context(Step::InstallFilter)?;
    Ok(Some(rules))
}
