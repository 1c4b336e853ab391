//! The enforcement plan: which mount, Landlock rule, seccomp action or broker check enforces each
//! rule of a request.

mod account;
mod denials;
mod filesystem;
mod overlay;
mod protection;
mod syscalls;

use std::path::{Path, PathBuf};

use ravelin_proto::enforcement::{EnforcementReport, Layers, UngrantedDirectory, Warning};
use ravelin_proto::error::{
    CgroupError, ErrorPath, InvalidRequest, PolicyError, RequestError, UnenforceableRule,
    UnsupervisedRule, Unsupported,
};
use ravelin_proto::request::{Access, FilesystemMode, Limits, Request, SecretSource};

pub use self::account::DIRECTORY_SERVICE_SOCKETS;
pub use self::filesystem::{
    DEFAULT_HOME, Filesystem, PathEntry, PathSource, Permission, StartDirectory,
};
pub use self::overlay::HiddenDirectory;
pub use self::protection::{ProtectionPlan, needs_git_filter};
use self::syscalls::SyscallRequirements;
pub use self::syscalls::{BrokeredCalls, ForbiddenCalls, StreamExposure, SyscallRules};
use crate::authorize::AuthorizedRequest;
use crate::autorun::is_searched_autorun_path;
use crate::base_paths::is_system_path;
use crate::host::HostFilesystem;
use crate::limits::list_controllers;
use crate::matcher::is_glob;
use crate::path_rules::PathRules;
use crate::protection::WriteRule;

/// The first Landlock ABI with each feature.
pub mod landlock_abi {
    /// A file can move between directories.
    pub const REFER: u8 = 2;
    /// Truncation needs a right.
    pub const TRUNCATE: u8 = 3;
    /// Signals and abstract sockets can be scoped to the sandbox.
    pub const SCOPES: u8 = 6;
    /// Connecting to a socket by path needs a right. Ravelin uses no later ABI.
    pub const UNIX_SOCKETS: u8 = 9;
}

/// What applies a plan.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Backend {
    Helper,
    Userns,
    Landlock,
    /// A hook in the caller's own child process, with no supervisor.
    Confine,
}

impl Backend {
    /// Whether a sandbox has its own mount and pid namespaces, and a private root file system.
    pub fn has_mounts(self) -> bool {
        matches!(self, Self::Helper | Self::Userns)
    }

    /// Returns the Landlock ABI that this backend uses on a kernel with `kernel_abi`.
    pub fn select_landlock_abi(self, kernel_abi: Option<u8>) -> Option<u8> {
        // Mounts alone are better than a Landlock under which no file can move between directories.
        kernel_abi.filter(|abi| !self.has_mounts() || *abi >= landlock_abi::REFER)
    }
}

/// What the kernel allows the process that applies a plan.
#[derive(Clone, Copy, Debug)]
pub struct KernelFeatures {
    pub landlock_abi: Option<u8>,
    /// Whether it may read its children's memory, as the broker must.
    pub can_trace_children: bool,
    /// Whether it has inherited a seccomp listener, so that its children cannot install the broker's.
    pub has_inherited_listener: bool,
    /// Whether it may call `pidfd_getfd`, as the broker must for calls on sockets.
    pub can_copy_fds: bool,
}

impl KernelFeatures {
    fn can_run_broker(self) -> bool {
        self.can_trace_children && !self.has_inherited_listener
    }
}

/// Everything besides the request that a plan depends on.
pub struct PlanContext<'a> {
    pub backend: Backend,
    pub features: KernelFeatures,
    pub host: &'a dyn HostFilesystem,
    /// Whether commands run as uid 0.
    pub is_root: bool,
    /// Why the request's limits could not be set on a cgroup, if they could not.
    pub cgroup_error: Option<CgroupError>,
    /// The directory that the Landlock backend will create as home and `TMPDIR`.
    pub temporary_home: Option<PathBuf>,
    /// Whether `confine` can fall back to mounts in a user namespace.
    pub has_mount_fallback: bool,
    /// Whether the backend has a FUSE file system to serve as the git filter.
    pub has_git_filter: bool,
    /// The rules that [`remove_supervised_rules`] took out of the request.
    pub unsupervised_rules: Vec<UnsupervisedRule>,
}

/// How one request is enforced. It does not change once it is built.
pub struct EnforcementPlan {
    authorized: AuthorizedRequest,
    backend: Backend,
    path_rules: PathRules,
    protection: ProtectionPlan,
    filesystem: Filesystem,
    landlock_abi: Option<u8>,
    uses_mount_fallback: bool,
    syscalls: SyscallRequirements,
    limits: Limits,
    warnings: Vec<Warning>,
    isolates_files: bool,
}

/// Removes the rules that only a supervisor could enforce from `request`, and returns them.
pub fn remove_supervised_rules(
    request: &mut Request,
    kernel_abi: Option<u8>,
    host: &dyn HostFilesystem,
) -> Vec<UnsupervisedRule> {
    let needs_broker = |deny: &mut ravelin_proto::pattern::Pattern| {
        !deny.is_absolute()
            || is_glob(deny.as_str()) && host.get_file_type(deny.as_str().as_ref()).is_none()
    };
    let mut rules: Vec<_> =
        request.deny.extract_if(.., needs_broker).map(UnsupervisedRule::Deny).collect();
    rules.extend(request.masks.drain(..).map(UnsupervisedRule::Mask));
    rules.extend(request.deny_exceptions.drain(..).map(UnsupervisedRule::DenyException));
    if !request.shares_network() {
        rules.extend(request.net.drain(..).map(UnsupervisedRule::Net));
    }
    rules.extend(request.publish.drain(..).map(|rule| UnsupervisedRule::Publish(rule.port)));
    request.allows_additions = false;
    if kernel_abi < Some(landlock_abi::UNIX_SOCKETS) {
        let sockets = request.paths.iter().filter(|rule| rule.access == Access::Socket);
        rules.extend(sockets.map(|rule| UnsupervisedRule::Socket(ErrorPath::new(&rule.path))));
    }
    if std::mem::take(&mut request.limits) != Limits::default() {
        rules.push(UnsupervisedRule::Limits);
    }
    rules
}

/// Whether the request keeps no file from the command at all.
fn is_unrestricted(authorized: &AuthorizedRequest) -> bool {
    let Request { filesystem_mode, paths, deny, protect, .. } = authorized.request();
    // A policy may have denies of its own, and limits sockets.
    authorized.trust().is_none()
        && *filesystem_mode == FilesystemMode::Host
        && paths.first().is_some_and(|rule| rule.path.parent().is_none())
        && paths.iter().all(|rule| rule.access != Access::Read)
        && deny.is_empty()
        && protect.is_empty()
}

/// Converts a `rule` that cannot be enforced to a warning, if the request is best-effort and no
/// policy depends on the rule.
fn warn_if_best_effort(
    authorized: &AuthorizedRequest,
    rule: UnenforceableRule,
) -> Result<Warning, Unsupported> {
    let is_limits = matches!(rule, UnenforceableRule::Limits(_));
    let allows_best_effort = authorized
        .trust()
        .is_none_or(|trust| is_limits && trust.allows.limits == Limits::default());
    if allows_best_effort && authorized.request().best_effort {
        Ok(Warning::Unenforced(rule))
    } else {
        Err(Unsupported::Unenforceable { rule, allows_best_effort })
    }
}

impl EnforcementPlan {
    /// Plans `authorized`. Fails if one of its rules cannot be enforced.
    pub fn new(
        mut authorized: AuthorizedRequest,
        context: PlanContext,
    ) -> Result<Self, RequestError> {
        let backend = context.backend;
        if !backend.has_mounts() {
            overlay::plan_without_mounts(&mut authorized, context.host)?;
        }
        let request = authorized.request();
        crate::image::validate_image(request)?;
        if request.image.is_some() && !backend.has_mounts() {
            return Err(Unsupported::ImageWithoutNamespaces.into());
        }
        if let Some((trust, image)) = authorized.trust().zip(request.image.as_ref()) {
            crate::image::check_layers(&trust.allows, image, context.host)?;
        }
        let is_restricted = !is_unrestricted(&authorized);
        let available_abi = backend.select_landlock_abi(context.features.landlock_abi);
        let landlock_abi = available_abi.filter(|_| is_restricted || backend.has_mounts());
        let uses_mount_fallback =
            is_restricted && available_abi.is_none() && context.has_mount_fallback;
        let has_mounts = backend.has_mounts() || uses_mount_fallback;
        let protection = ProtectionPlan::new(&authorized, &context);
        let path_rules = PathRules::new(&authorized, &protection, context.host)?;
        // A debugger could read a denied program, and no policy can allow that.
        if request.allows_debugging
            && let Some(pattern) = path_rules.find_visible_policy_deny()
        {
            return Err(PolicyError::DebuggingUnderDeny(pattern.clone()).into());
        }
        let syscalls = SyscallRequirements::new(&authorized, &path_rules, &context, is_restricted);

        for secret in &request.caller_secrets {
            let SecretSource::File(path) = &secret.source else { continue };
            let restriction = path_rules.evaluate_path(&path.0).restriction;
            if !restriction.is_some_and(|restriction| restriction.denies_read())
                || syscalls.find_missing_broker().is_some()
            {
                return Err(InvalidRequest::ExposedSecret(secret.rule.name.clone()).into());
            }
        }

        let mut unenforceable = Vec::new();
        if is_restricted && !has_mounts && landlock_abi.is_none() {
            unenforceable.push(UnenforceableRule::Paths);
        }
        unenforceable.extend(
            context.unsupervised_rules.iter().cloned().map(UnenforceableRule::Unsupervised),
        );
        unenforceable.extend(syscalls.find_missing_broker());
        let isolates_files = is_restricted && unenforceable.is_empty();
        unenforceable.extend(context.cgroup_error.clone().map(UnenforceableRule::Limits));
        if request.tmp_size.is_some() && !backend.has_mounts() {
            unenforceable.push(UnenforceableRule::TmpSize);
        }
        let warnings = unenforceable.into_iter().map(|rule| warn_if_best_effort(&authorized, rule));
        let mut warnings = warnings.collect::<Result<Vec<_>, _>>()?;

        if let Some(mount) = request.mounts.first().filter(|_| !backend.has_mounts()) {
            return Err(Unsupported::MountWithoutNamespaces(ErrorPath::new(&mount.target)).into());
        }
        if authorized.needs_egress() && !backend.has_mounts() {
            return Err(Unsupported::NetworkWithoutNamespaces.into());
        }
        if syscalls.lacks_fds_for_network() {
            return Err(Unsupported::NetworkWithoutPidfdGetfd.into());
        }
        if syscalls.lacks_fds_for_unix_sockets() {
            let rule = UnenforceableRule::UnixSockets;
            let is_requested = request.paths.iter().any(|rule| rule.access == Access::Socket);
            warnings.push(if is_requested {
                warn_if_best_effort(&authorized, rule)?
            } else {
                Warning::Unenforced(rule)
            });
        }
        let is_confine = backend == Backend::Confine;
        let conditions = [
            (has_mounts && landlock_abi.is_none(), Warning::MountsOnly),
            (
                backend.has_mounts() && !context.has_git_filter && needs_git_filter(request),
                Warning::NoGitFilter,
            ),
            (
                !is_confine && landlock_abi.is_some_and(|abi| abi < landlock_abi::REFER),
                Warning::NoCrossDirectoryMoves,
            ),
            (is_confine && landlock_abi.is_some(), Warning::AttributesUnprotected),
            (
                is_confine && is_restricted && landlock_abi < Some(landlock_abi::SCOPES),
                Warning::SignalsUnscoped,
            ),
        ];
        warnings.extend(
            conditions.into_iter().filter_map(|(applies, warning)| applies.then_some(warning)),
        );

        Ok(Self {
            filesystem: Filesystem::new(&authorized, &path_rules, &context, uses_mount_fallback)?,
            limits: if context.cgroup_error.is_none() {
                authorized.get_limits()
            } else {
                Limits::default()
            },
            authorized,
            backend,
            path_rules,
            protection,
            landlock_abi,
            uses_mount_fallback,
            syscalls,
            warnings,
            isolates_files,
        })
    }

    pub fn authorized(&self) -> &AuthorizedRequest {
        &self.authorized
    }

    pub fn request(&self) -> &Request {
        self.authorized.request()
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    pub fn path_rules(&self) -> &PathRules {
        &self.path_rules
    }

    pub fn protection(&self) -> &ProtectionPlan {
        &self.protection
    }

    /// Whether the broker applies the protection rules, for lack of the git filter.
    pub fn has_broker_guard(&self) -> bool {
        self.protection.filtered_directories.is_empty()
            && needs_git_filter(self.request())
            && self.enforces_restrictions()
    }

    /// Whether every change that a command makes to `path` is recorded.
    pub fn records_changes(&self, path: &Path) -> bool {
        matches!(self.protection.rules.get_rule(path), WriteRule::Recorded | WriteRule::Script)
            && (self.protection.is_filtered(path) || self.has_broker_guard())
    }

    /// Whether what a command writes to `path` is quarantined when the command ends.
    pub fn quarantines_writes(&self, path: &Path) -> bool {
        let rules = &self.protection.rules;
        let mut trees = self.request().checked_trees.iter();
        rules.get_rule(path) == WriteRule::Recorded
            || !rules.is_exempt(path)
                && trees.any(|tree| {
                    is_searched_autorun_path(&tree.0, path, |directory| {
                        rules.is_home_directory(directory)
                    })
                })
    }

    pub fn filesystem(&self) -> &Filesystem {
        &self.filesystem
    }

    /// The ABI of the Landlock ruleset to apply, if there is one.
    pub fn landlock_abi(&self) -> Option<u8> {
        self.landlock_abi
    }

    /// Whether `confine` enforces the rules on paths by mounts, for lack of Landlock.
    pub fn uses_mount_fallback(&self) -> bool {
        self.uses_mount_fallback
    }

    /// The limits that the sandbox's cgroup enforces.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Returns the seccomp actions for a command with these standard `streams`.
    pub fn get_syscall_rules(&self, streams: StreamExposure) -> SyscallRules {
        self.syscalls.select_rules(streams)
    }

    /// Whether the broker enforces the restrictions inside grants. A best-effort plan may lack one.
    pub fn enforces_restrictions(&self) -> bool {
        self.get_syscall_rules(StreamExposure::default()).brokered.writes
    }

    /// Whether the broker must record which Unix sockets were bound inside, as Landlock cannot.
    pub fn needs_socket_registry(&self) -> bool {
        self.get_syscall_rules(StreamExposure::default()).brokered.sockets
            && self.landlock_abi < Some(landlock_abi::UNIX_SOCKETS)
    }

    /// Whether nothing but the broker keeps a command from the host's abstract sockets.
    pub fn exposes_abstract_sockets(&self) -> bool {
        self.landlock_abi < Some(landlock_abi::SCOPES)
            && (!self.backend.has_mounts() || self.request().shares_network())
    }

    fn list_namespaces(&self) -> Vec<String> {
        let has_mounts = self.backend.has_mounts();
        let namespaces = [
            ("user", self.has_user_namespace()),
            ("mount", has_mounts || self.uses_mount_fallback),
            ("pid", has_mounts),
            ("network", has_mounts && !self.request().shares_network()),
            ("ipc", has_mounts),
            ("uts", has_mounts),
            ("cgroup", has_mounts),
        ];
        namespaces
            .into_iter()
            .filter(|(_, is_private)| *is_private)
            .map(|(name, _)| name.into())
            .collect()
    }

    /// Describes the plan for a command with these standard `streams`. A backend reports this only
    /// after it has applied every part of the plan.
    pub fn build_report(&self, streams: StreamExposure) -> EnforcementReport {
        let Request { cwd, cwd_is_explicit, .. } = self.request();
        let is_cwd_ungranted = !cwd_is_explicit
            && self.request().image.is_none()
            && self.backend != Backend::Confine
            && cwd.parent().is_some()
            && !self.path_rules.is_granted(cwd, Access::Read)
            && !is_system_path(cwd);
        let brokered = self.get_syscall_rules(streams).brokered;
        let stream_warning = (streams.has_owned_file && !brokered.attributes)
            .then_some(Warning::StreamModesUnprotected);
        EnforcementReport {
            kind: self.authorized.trust().map(|trust| trust.kind.clone()),
            layers: Layers {
                namespaces: self.list_namespaces(),
                landlock: self.landlock_abi,
                seccomp: true,
                no_new_privs: true,
                cgroup: list_controllers(self.limits).into_iter().map(String::from).collect(),
                broker: brokered.list_names(),
            },
            warnings: self.warnings.iter().cloned().chain(stream_warning).collect(),
            isolates_files: self.isolates_files,
            overlay: self.request().overlay.as_ref().map(|overlay| overlay.name.clone()),
            ports: Vec::new(),
            ungranted_directory: is_cwd_ungranted.then(|| UngrantedDirectory {
                path: cwd.clone(),
                is_grantable: self.authorized.allows_grant(cwd, Access::Write),
            }),
        }
    }
}
