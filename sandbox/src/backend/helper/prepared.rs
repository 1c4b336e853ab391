//! The steps of the `helper` backend: those that a worker takes before its request, and the rest.

use std::os::fd::{BorrowedFd, OwnedFd};

use ravelin_policy::authorize::Caller;
use ravelin_policy::plan::{Backend, EnforcementPlan, KernelFeatures, SyscallRules};
use ravelin_proto::error::{Context, RequestError, SetupError, Step};
use ravelin_sys::namespace::{CloneFlags, unshare};
use ravelin_sys::seccomp::{get_cookie, install_filter};

use crate::backend::add_network_and_mounts;
use crate::capabilities;
use crate::egress_client::EgressChannels;
use crate::git_filter::DetachedFilter;
use crate::host::detect_kernel_features;
use crate::image_user::{ImageUser, drop_privileges};
use crate::namespaces::{HelperNamespaces, enter_namespace, open_namespace, unshare_namespaces};
use crate::opened_request::OpenedPath;
use crate::rootfs::mount_targets::attach_mount_targets;
use crate::rootfs::{RootfsBuilder, mounts};
use crate::sandbox::SandboxResources;
use crate::seccomp::Filter;

/// A worker's namespaces and root file system before its request. The worker waits in the host's
/// mount namespace, where the request's paths are.
pub struct PreparedNamespaces {
    pub features: KernelFeatures,
    rootfs: RootfsBuilder,
    sandbox_mounts: OwnedFd,
    host_network: OwnedFd,
}

impl PreparedNamespaces {
    /// Runs in a new pid namespace's init. The process is root only until `switch_user`.
    pub fn create(caller: &Caller, helper: &HelperNamespaces) -> Result<Self, SetupError> {
        unshare_namespaces(true)?;
        capabilities::switch_user(caller).context(Step::SwitchUser)?;
        capabilities::set_non_dumpable().context(Step::SetNonDumpable)?;
        capabilities::raise_capabilities().context(Step::SetCapabilities)?;
        let host_network = helper.host_network.try_clone().context(Step::DuplicateFd)?;
        let features = detect_kernel_features();
        let mut rootfs =
            RootfsBuilder::new(Backend::Helper.select_landlock_abi(features.landlock_abi))?;
        rootfs.add_etc()?;
        enter_namespace(&helper.empty_mounts)?;
        unshare(CloneFlags::CLONE_NEWNS).context(Step::CreateNamespaces)?;
        mounts::attach_over_root(rootfs.root()).context(Step::MountRoot)?;
        rootfs.apply_pending()?;
        let sandbox_mounts = open_namespace(rootfs.root(), "proc/self/ns/mnt")?;
        enter_namespace(&helper.host_mounts)?;
        capabilities::clear_effective_capabilities().context(Step::SetCapabilities)?;
        let filter = Filter::new_allow_list()
            .allow_mounts_with_cookie(get_cookie().context(Step::GenerateRandom)?);
        install_filter(&filter.compile(), false).context(Step::InstallFilter)?;
        Ok(Self { features, rootfs, sandbox_mounts, host_network })
    }

    /// Mounts the grants, enters the sandbox's mount namespace, and drops every capability.
    pub fn apply_plan(
        mut self,
        plan: &EnforcementPlan,
        opened_paths: &[OpenedPath],
        git_filter: Option<DetachedFilter>,
        egress: Option<(OwnedFd, EgressChannels)>,
        image_root: Option<OwnedFd>,
        helper: BorrowedFd,
    ) -> Result<SandboxResources, RequestError> {
        capabilities::raise_capabilities().context(Step::SetCapabilities)?;
        let image_user = ImageUser::prepare(plan, Some(helper))?;
        image_root.map(|root| self.rootfs.set_image_root(root)).transpose()?;
        let egress = add_network_and_mounts(&mut self.rootfs, plan, opened_paths, egress)?;
        if plan.request().shares_network() {
            enter_namespace(&self.host_network)?;
        }
        enter_namespace(&self.sandbox_mounts)?;
        let (_, mut rootfs) = self.rootfs.finish(plan)?;
        rootfs.image.map(|image| image.enter(plan)).transpose()?;
        let mut git_filter = git_filter
            .map(|filter| filter.mount(plan, rootfs.ruleset.as_mut()))
            .transpose()?
            .flatten();
        attach_mount_targets(plan, git_filter.as_mut())?;
        drop_privileges(image_user)?;
        Ok(SandboxResources {
            private_device: Some(rootfs.device),
            egress,
            inherited_rules: Some(SyscallRules::default()),
            supervisor_ruleset: rootfs.ruleset,
            git_filter,
            ..SandboxResources::default()
        })
    }
}
