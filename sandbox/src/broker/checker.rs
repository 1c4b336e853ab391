//! Checks accesses against the enforcement plan, and records the denials.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use ravelin_policy::base_paths::is_system_path;
use ravelin_policy::matcher::MatchState;
use ravelin_policy::path_rules::{PathRules, Restriction};
use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::denial::{Denial, DenialCause, Operation};
use ravelin_proto::limits::MAX_DENIALS;
use ravelin_proto::request::Access;
use rustix::fs::Stat;
use rustix::io::{Errno, Result};

use super::dumpable::DumpableFlags;
use super::mutex::lock;
use super::proc_path::strip_deleted_suffix;
use super::socket_registry::SocketRegistry;
use crate::egress_client::EgressClient;
use crate::overlay::MountedOverlay;
use crate::protection::WriteGuard;
use crate::quarantine::History;

/// The denial count from which those for lack of a grant are dropped. Most of them are harmless
/// probes, which must not displace the denials by a restriction.
const MAX_UNGRANTED_DENIALS: usize = MAX_DENIALS / 2;

pub struct AccessChecker {
    pub plan: EnforcementPlan,
    pub egress: Option<EgressClient>,
    pub overlay: Option<&'static MountedOverlay>,
    /// Present if Landlock cannot distinguish the host's sockets from the sandbox's.
    pub socket_registry: Option<SocketRegistry>,
    /// Present if the broker applies the protection rules.
    pub(super) write_guard: Option<Mutex<WriteGuard>>,
    /// The commits that existed when the command started.
    pub history: OnceLock<Arc<History>>,
    pub(super) dumpable_flags: DumpableFlags,
    /// The device and inode numbers of the granted sockets.
    granted_sockets: Vec<(u64, u64)>,
    /// The device and inode numbers of the host's files that the command has only as streams.
    protected_streams: Mutex<Vec<(u64, u64)>>,
    denials: Mutex<Vec<Denial>>,
}

impl AccessChecker {
    pub fn new(
        plan: EnforcementPlan,
        granted_sockets: Vec<(u64, u64)>,
        egress: Option<EgressClient>,
        overlay: Option<&'static MountedOverlay>,
        socket_registry: Option<SocketRegistry>,
        write_guard: Option<WriteGuard>,
    ) -> Self {
        Self {
            plan,
            egress,
            overlay,
            socket_registry,
            write_guard: write_guard.map(Mutex::new),
            history: OnceLock::new(),
            granted_sockets,
            dumpable_flags: DumpableFlags::default(),
            protected_streams: Mutex::default(),
            denials: Mutex::default(),
        }
    }

    pub(super) fn path_rules(&self) -> &PathRules {
        self.plan.path_rules()
    }

    pub(super) fn is_granted_socket(&self, stat: &Stat) -> bool {
        self.granted_sockets.contains(&(stat.st_dev, stat.st_ino))
    }

    pub(super) fn is_protected_stream(&self, stat: &Stat) -> bool {
        lock(&self.protected_streams).contains(&(stat.st_dev, stat.st_ino))
    }

    /// Whether the request has no network rule and no secret, and no rule has been added.
    pub(super) fn is_offline(&self) -> bool {
        self.plan.request().net.is_empty()
            && self.plan.request().secrets.is_empty()
            && !self.has_added_rules()
    }

    /// Whether a network rule has been added to the running session.
    pub fn has_added_rules(&self) -> bool {
        self.egress.as_ref().is_some_and(|egress| !egress.list_added_rules().is_empty())
    }

    /// Returns the path by which to check a file for which `/proc` reports `reported_path`. A
    /// ` (deleted)` suffix is either the kernel's or part of the name, so the stricter form is used.
    pub(super) fn select_checked_path(&self, reported_path: PathBuf) -> PathBuf {
        strip_deleted_suffix(&reported_path)
            .filter(|path| self.path_rules().evaluate_path(path).restriction.is_some())
            .map(Path::to_owned)
            .unwrap_or(reported_path)
    }

    /// Records `denial`, unless it is a duplicate or `max_count` denials have been recorded.
    fn record_denial(&self, max_count: usize, denial: Denial) {
        let mut denials = lock(&self.denials);
        if denials.len() < max_count && !denials.contains(&denial) {
            denials.push(denial);
        }
    }

    /// Records a denial by `restriction`, or else for lack of a grant. Returns `EACCES`.
    pub(super) fn deny(
        &self,
        operation: Operation,
        path: &Path,
        access: Access,
        restriction: Option<&Restriction>,
    ) -> Errno {
        let max_count = if restriction.is_some() { MAX_DENIALS } else { MAX_UNGRANTED_DENIALS };
        if lock(&self.denials).len() < max_count {
            // Only the host's path can be granted.
            let source = self.path_rules().mounts().to_source_path(path);
            let denial =
                self.plan.authorized().describe_denial(operation, &source, access, restriction);
            self.record_denial(
                max_count,
                Denial { target: path.to_string_lossy().into(), ..denial },
            );
        }
        Errno::ACCESS
    }

    /// Records that a connection to `target` failed because the request has no network rule.
    pub(super) fn record_network_denial(&self, target: String) {
        let denial =
            Denial { operation: Operation::Connect, target, cause: DenialCause::NoNetwork };
        self.record_denial(MAX_UNGRANTED_DENIALS, denial);
    }

    /// Records that `syscall_name` failed because the request does not allow debugging.
    pub(super) fn record_debugging_denial(&self, syscall_name: &str) {
        let is_within_policy = self.path_rules().find_visible_policy_deny().is_none();
        let cause = DenialCause::Debugging { is_within_policy };
        let denial = Denial { operation: Operation::Call, target: syscall_name.into(), cause };
        self.record_denial(MAX_DENIALS, denial);
    }

    /// Records that a process cleared its dumpable flag, and is not protected as it would expect.
    pub(super) fn record_dumpable_denial(&self) {
        let target = "prctl(PR_SET_DUMPABLE)".into();
        let denial = Denial { operation: Operation::Call, target, cause: DenialCause::Dumpable };
        self.record_denial(MAX_DENIALS, denial);
    }

    /// Fails if a restriction inside a grant denies `access` to `path`.
    pub(super) fn check_restrictions(
        &self,
        operation: Operation,
        path: &Path,
        access: Access,
    ) -> Result<MatchState> {
        let decision = self.path_rules().evaluate_path(path);
        match decision.restriction {
            Some(restriction) if restriction.denies(access) => {
                Err(self.deny(operation, path, access, Some(restriction)))
            }
            _ => Ok(decision.match_state),
        }
    }

    /// Fails if `path` is denied: a copy of it in an overlay's layer would be open to the caller.
    pub fn check_copy_up(&self, path: &Path) -> Result<()> {
        self.check_restrictions(Operation::Rename, path, Access::Read).map(drop)
    }

    /// Whether no entry of the plan contains `path`. A Landlock rule follows a directory that the
    /// host renames, but the restrictions inside that directory would not.
    pub(super) fn is_outside_plan(&self, path: &Path) -> bool {
        path.is_absolute()
            && self.plan.filesystem().is_outside_base_paths(path)
            && !self.path_rules().is_granted(path, Access::Read)
            && !path.as_os_str().as_encoded_bytes().starts_with(b"/memfd:")
    }

    /// Fails if a restriction denies `access` to `path`, or if `path` is outside the plan.
    pub(super) fn check_access(
        &self,
        operation: Operation,
        path: &Path,
        access: Access,
    ) -> Result<MatchState> {
        let match_state = self.check_restrictions(operation, path, access)?;
        if self.is_outside_plan(path) {
            Err(self.deny(operation, path, access, None))
        } else {
            Ok(match_state)
        }
    }

    /// Checks write access to `path`. On a backend with no read-only mounts, also requires a grant.
    pub(super) fn check_modification(
        &self,
        operation: Operation,
        path: &Path,
    ) -> Result<MatchState> {
        let match_state = self.check_access(operation, path, Access::Write)?;
        if self.plan.backend().has_mounts()
            || self.plan.filesystem().is_private(path)
            || self.path_rules().is_granted(path, Access::Write)
        {
            Ok(match_state)
        } else {
            Err(self.deny(operation, path, Access::Write, None))
        }
    }

    /// Returns `result`, and records a denial if a missing grant may have caused its error.
    pub(super) fn record_if_ungranted<T>(
        &self,
        operation: Operation,
        path: &Path,
        access: Access,
        result: Result<T>,
    ) -> Result<T> {
        if let Err(Errno::NOENT | Errno::ACCESS | Errno::ROFS) = result {
            let is_probe =
                access == Access::Read && is_system_path(path) || path.starts_with("/sys");
            let is_in_image = self.plan.request().image.is_some()
                && self
                    .plan
                    .filesystem()
                    .is_private(&self.path_rules().mounts().to_source_path(path));
            if !is_probe
                && !is_in_image
                && path.is_absolute()
                && !self.path_rules().is_granted(path, access)
            {
                self.deny(operation, path, access, None);
            }
        }
        result
    }

    /// Denies changes to the attributes of the files with these device and inode numbers.
    pub fn protect_streams(&self, inodes: &[(u64, u64)]) {
        lock(&self.protected_streams).extend(inodes);
    }

    /// Returns the denials since the last call. Those for lack of a grant come last.
    pub fn take_denials(&self) -> Vec<Denial> {
        let network_denials = self.egress.iter().flat_map(EgressClient::take_denials);
        let mut denials: Vec<_> = network_denials
            .map(|denial| self.plan.authorized().describe_network_denial(denial))
            .collect();
        denials.append(&mut lock(&self.denials));
        denials.sort_by_key(|denial| matches!(denial.cause, DenialCause::Ungranted(_)));
        denials.truncate(MAX_DENIALS);
        denials
    }
}
