//! Predicts what a command could do with a path or a host, from the plan that would enforce it.

use std::path::{Path, PathBuf};

use ravelin_proto::denial::{Denial, Operation};
use ravelin_proto::net::NetRule;
use ravelin_proto::pattern::Pattern;
use ravelin_proto::request::{Access, PathRule};

use crate::base_paths::RESOLV_CONF;
use crate::host::{FileType, HostFilesystem};
use crate::network::find_rule_for_destination;
use crate::path_rules::Restriction;
use crate::plan::{EnforcementPlan, PathEntry, PathSource, Permission};

/// Why an operation is allowed.
#[derive(Clone, Debug, PartialEq)]
pub enum Allowance {
    Grant(PathRule),
    /// The file reads as empty under this mask.
    Masked(Pattern),
    Device,
    System,
    /// Nothing restricts paths on this host, and the request is best-effort.
    Unenforced,
}

pub type AccessDecision = Result<Allowance, Denial>;

pub struct PathExplanation {
    /// What the path resolves to on the host.
    pub path: PathBuf,
    /// The decisions for reading and writing or, for a socket, for connecting.
    pub decisions: Vec<(Operation, AccessDecision)>,
    /// Whether a command has a private file at this path, in place of the host's.
    pub is_private: bool,
}

pub enum HostDecision {
    Allowed(NetRule),
    Denied { is_within_policy: bool },
}

pub fn explain_host(plan: &EnforcementPlan, destination: &NetRule) -> HostDecision {
    match find_rule_for_destination(&plan.authorized().list_net_rules(), destination) {
        Some(rule) => HostDecision::Allowed(rule.clone()),
        None => HostDecision::Denied {
            is_within_policy: plan.authorized().allows_destination(destination),
        },
    }
}

/// Explains access to the host's file at the absolute path `requested`.
pub fn explain_path(
    plan: &EnforcementPlan,
    host: &dyn HostFilesystem,
    requested: &Path,
) -> PathExplanation {
    let explainer = Explainer { plan, host };
    let mounts = plan.path_rules().mounts();
    let requested = &*mounts.to_source_path(requested);
    // A symlink may lead to a mount's target.
    let path = mounts.to_source_path(&host.resolve_or_keep(requested)).into_owned();
    let file_type = host.get_file_type(&path);
    let restriction = explainer
        .find_symlink_deny(requested)
        .or(plan.path_rules().evaluate_path(&path).restriction);
    let is_reachable = explainer.is_reachable(requested);
    let is_enforced = plan.enforces_restrictions() || !plan.path_rules().has_restriction();
    let decide = |operation, access| {
        let restriction =
            restriction.filter(|restriction| restriction.denies(access) && is_enforced);
        let allowance = explainer.find_allowance(requested, &path, access);
        let decision = match (allowance, restriction) {
            (Some(_), None)
                if access == Access::Write
                    && plan.protection().rules.denies_direct_write(&path) =>
            {
                Err(plan.protection().rules.describe_denial(operation, &path))
            }
            (Some(_), None) if access == Access::Write && plan.quarantines_writes(&path) => {
                Err(plan.protection().rules.describe_autorun_denial(&path))
            }
            (Some(allowance), None) if is_reachable => Ok(allowance),
            (Some(_), Some(Restriction::Mask(pattern)))
                if access == Access::Read && file_type == Some(FileType::Other) && is_reachable =>
            {
                Ok(Allowance::Masked(pattern.clone()))
            }
            // A grant of the path as it was written adds the symlink that is missing.
            (Some(_), None) => {
                Err(plan.authorized().describe_denial(operation, requested, access, None))
            }
            _ if access == Access::Write && file_type.is_none() => Err(plan
                .authorized()
                .describe_denial(Operation::Create, &path, access, restriction)),
            _ => Err(plan.authorized().describe_denial(operation, &path, access, restriction)),
        };
        (operation, decision)
    };
    let decisions = match file_type {
        Some(FileType::Socket) => vec![decide(Operation::Connect, Access::Socket)],
        _ => vec![decide(Operation::Read, Access::Read), decide(Operation::Write, Access::Write)],
    };
    let is_private = plan.backend().has_mounts()
        && plan.filesystem().find_entry(&path).is_some_and(|entry| !entry.source.is_host());
    PathExplanation { path, decisions, is_private }
}

struct Explainer<'a> {
    plan: &'a EnforcementPlan,
    host: &'a dyn HostFilesystem,
}

impl<'a> Explainer<'a> {
    /// Returns a deny that matches `requested` before one of its symlinks is followed.
    fn find_symlink_deny(&self, requested: &Path) -> Option<&'a Restriction> {
        let mut symlinks = Vec::new();
        self.host.resolve_path(requested, &mut symlinks).ok()?;
        let partly_resolved = requested.ancestors().filter_map(|ancestor| {
            let directory = ancestor.parent()?;
            let components = requested.strip_prefix(directory).ok()?.iter();
            Some(
                self.host
                    .resolve_or_keep(directory)
                    .join(PathBuf::from_iter(components.take_while(|name| *name != ".."))),
            )
            .filter(|path| symlinks.iter().any(|symlink| path.starts_with(symlink)))
        });
        let restrictions = partly_resolved
            .chain(symlinks.iter().cloned())
            .filter_map(|path| self.plan.path_rules().evaluate_path(&path).restriction);
        restrictions.into_iter().find(|restriction| restriction.denies_read())
    }

    /// Whether every symlink that `requested` traverses, and every directory that it leaves by `..`,
    /// exists in the sandbox.
    fn is_reachable(&self, requested: &Path) -> bool {
        let filesystem = self.plan.filesystem();
        if !self.plan.backend().has_mounts()
            || requested.starts_with("/proc")
            || requested.starts_with("/dev")
        {
            return true;
        }
        let path = filesystem.follow_symlinks(requested);
        let is_mounted =
            |path: &Path| filesystem.find_entry(path).is_some_and(|entry| entry.source.is_host());
        let is_alias = |path: &Path| filesystem.symlinks.iter().any(|(symlink, _)| symlink == path);
        let exists = |directory: PathBuf| {
            is_mounted(&directory)
                || filesystem.entries().iter().any(|entry| entry.path.starts_with(&directory))
        };
        let mut symlinks = Vec::new();
        let mut left_directories =
            path.ancestors().filter(|ancestor| ancestor.ends_with("..")).filter_map(Path::parent);
        self.host.resolve_path(&path, &mut symlinks).is_ok()
            && symlinks.iter().all(|symlink| is_mounted(symlink) || is_alias(symlink))
            && left_directories.all(|directory| exists(self.host.resolve_or_keep(directory)))
    }

    /// Returns the entry that provides the resolved `path`.
    fn find_entry(&self, path: &Path) -> Option<&'a PathEntry> {
        let entries = self.plan.filesystem().entries();
        let device = entries
            .iter()
            .find(|entry| entry.permission == Permission::Device && entry.path == path);
        // Without mounts, a rule on a symlink applies to its target.
        let find_by_target = || {
            entries.iter().find(|entry| path.starts_with(self.host.resolve_or_keep(&entry.path)))
        };
        device
            .or(self.plan.filesystem().find_entry(path))
            .or_else(|| find_by_target().filter(|_| !self.plan.backend().has_mounts()))
    }

    /// Returns what allows `access` to `path`, the resolved form of `requested`, before restrictions.
    fn find_allowance(&self, requested: &Path, path: &Path, access: Access) -> Option<Allowance> {
        let rules = self.plan.path_rules();
        let has_mounts = self.plan.backend().has_mounts();
        if access == Access::Socket && rules.is_granted(path, access) {
            return Some(Allowance::Grant(PathRule { path: path.into(), access }));
        }
        // The root directory is the sandbox's own, but under a grant of `/` it has the host's entries.
        if access == Access::Read
            && path.parent().is_none()
            && let Some((path, access)) = rules.evaluate_path(path).grant
        {
            return Some(Allowance::Grant(PathRule { path: path.into(), access }));
        }
        let is_unenforced = !has_mounts && self.plan.landlock_abi().is_none();
        // A sandbox with a network gets a copy of this file.
        let has_network =
            self.plan.request().shares_network() || self.plan.authorized().needs_egress();
        if access == Access::Read && has_network && requested == Path::new(RESOLV_CONF) {
            return Some(Allowance::System);
        }
        let is_sufficient = |entry: &&PathEntry| match entry.permission {
            Permission::Connect => false,
            Permission::Read => access == Access::Read,
            Permission::Write | Permission::Device => access != Access::Socket || is_unenforced,
        };
        let allowance =
            self.find_entry(path).filter(is_sufficient).and_then(|entry| match entry.source {
                PathSource::Grant(_) | PathSource::RootGrant => {
                    let (path, access) = rules.evaluate_path(path).grant?;
                    Some(Allowance::Grant(PathRule { path: path.into(), access }))
                }
                PathSource::System if entry.permission == Permission::Device => {
                    Some(Allowance::Device)
                }
                PathSource::System => Some(Allowance::System),
                // The sandbox's `/proc` has the host's files, apart from other processes' directories.
                PathSource::Procfs => {
                    (!is_process_directory(requested)).then_some(Allowance::System)
                }
                PathSource::Private { .. } | PathSource::Devpts => None,
            });
        allowance.or(is_unenforced.then_some(Allowance::Unenforced))
    }
}

/// Whether `path` is in `/proc/PID`.
fn is_process_directory(path: &Path) -> bool {
    let name =
        path.strip_prefix("/proc").ok().and_then(|relative| relative.iter().next()?.to_str());
    name.is_some_and(|name| name.parse::<u32>().is_ok())
}
