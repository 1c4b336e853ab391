//! A sandbox that is ready for commands, whichever backend built it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ravelin_policy::plan::{EnforcementPlan, StreamExposure, SyscallRules};
use ravelin_proto::enforcement::EnforcementReport;
use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_proto::publish::PublishRule;
use ravelin_proto::request::Access;
use rustix::fs::Dev;

use crate::broker::{AccessChecker, SocketRegistry};
use crate::cgroup::OomCounter;
use crate::egress_client::EgressClient;
use crate::git_filter::GitFilter;
use crate::landlock::Ruleset;
use crate::opened_request::OpenedPath;
use crate::overlay::{MountedOverlay, enable_directory_renames};
use crate::protection::{EventLog, WriteGuard};
use crate::quarantine::ProtectionState;

/// What a backend created for a plan.
#[derive(Default)]
pub struct SandboxResources {
    /// The device of the tmpfs that contains the private directories.
    pub private_device: Option<Dev>,
    pub egress: Option<EgressClient>,
    pub oom_counter: OomCounter,
    /// Present if the supervisor is under the seccomp allow-list with these rules, which commands
    /// inherit.
    pub inherited_rules: Option<SyscallRules>,
    /// A Landlock layer for the supervisor, which its commands inherit.
    pub supervisor_ruleset: Option<Ruleset>,
    /// A Landlock layer for commands alone.
    pub command_ruleset: Option<Ruleset>,
    pub git_filter: Option<GitFilter>,
    pub overlay: Option<MountedOverlay>,
}

pub struct Sandbox {
    /// Has the plan. The broker's threads use it until the process exits.
    pub checker: &'static AccessChecker,
    pub private_device: Option<Dev>,
    pub oom_counter: OomCounter,
    pub inherited_rules: Option<SyscallRules>,
    /// The ruleset that each command applies to itself.
    pub command_ruleset: Option<OwnedFd>,
    pub protection: ProtectionState,
    pub overlay: Option<&'static MountedOverlay>,
}

/// A sandbox to which Landlock has not been applied, since its rules depend on the standard streams.
pub struct PendingSandbox {
    plan: EnforcementPlan,
    /// The device and inode numbers of the granted sockets.
    granted_sockets: Vec<(u64, u64)>,
    resources: SandboxResources,
}

impl PendingSandbox {
    pub fn new(
        plan: EnforcementPlan,
        opened_paths: Vec<OpenedPath>,
        resources: SandboxResources,
    ) -> Self {
        let sockets = opened_paths.iter().filter(|opened| opened.access == Access::Socket);
        Self { plan, granted_sockets: sockets.map(OpenedPath::get_inode).collect(), resources }
    }

    /// Finishes a sandbox for one command with these `streams`, and starts serving its git filter.
    pub fn finish_for_command(self, streams: &[OwnedFd]) -> Result<Sandbox, SetupError> {
        let (sandbox, git_filter) = self.apply_landlock(streams)?;
        git_filter.map(GitFilter::spawn_server).transpose().context(Step::StartGitFilter)?;
        Ok(sandbox)
    }

    /// Applies Landlock, with rules that let `streams` be reopened by path. The caller must serve
    /// the git filter.
    pub fn apply_landlock(
        self,
        streams: &[OwnedFd],
    ) -> Result<(Sandbox, Option<GitFilter>), SetupError> {
        let Self { plan, granted_sockets, mut resources } = self;
        let overlay = resources.overlay.map(|overlay| &*Box::leak(Box::new(overlay)));
        if let Some((overlay, ruleset)) = overlay.zip(resources.supervisor_ruleset.as_mut()) {
            overlay.add_landlock_rule(ruleset)?;
        }
        let finish_ruleset = |mut ruleset: Ruleset| {
            streams.iter().try_for_each(|stream| ruleset.allow_stream(stream.as_fd()))?;
            ruleset.into_fd()
        };
        let command_ruleset = resources.command_ruleset.map(finish_ruleset).transpose()?;
        if let Some(ruleset) = resources.supervisor_ruleset.map(finish_ruleset).transpose()? {
            ravelin_sys::landlock::restrict_self(ruleset.as_fd()).context(Step::ApplyLandlock)?;
        }
        let create_registry =
            || SocketRegistry::new(resources.private_device, plan.exposes_abstract_sockets());
        let registry = plan
            .needs_socket_registry()
            .then(create_registry)
            .transpose()
            .context(Step::CreateSocketRegistry)?;
        let (protection, write_guard) = share_protection(&plan, resources.git_filter.as_ref())?;
        let sandbox = Sandbox {
            checker: Box::leak(Box::new(AccessChecker::new(
                plan,
                granted_sockets,
                resources.egress,
                overlay,
                registry,
                write_guard,
            ))),
            private_device: resources.private_device,
            oom_counter: resources.oom_counter,
            inherited_rules: resources.inherited_rules,
            command_ruleset,
            protection,
            overlay,
        };
        if sandbox.plan().request().uses_overlayfs() {
            enable_directory_renames(sandbox.checker);
        }
        Ok((sandbox, resources.git_filter))
    }
}

/// Returns what the check at a command's end needs, and the broker's guard if there is no filter.
fn share_protection(
    plan: &EnforcementPlan,
    git_filter: Option<&GitFilter>,
) -> Result<(ProtectionState, Option<WriteGuard>), SetupError> {
    let mut state = ProtectionState::default();
    let mut write_guard = None;
    if let Some(filter) = git_filter {
        state.tree = filter.tree.clone();
        state.events = Some(filter.events.clone());
        state.filter_device = Some(filter.device_number);
    } else if plan.has_broker_guard() {
        let events = Arc::new(EventLog::new().context(Step::StartBroker)?);
        write_guard = Some(WriteGuard::new(plan.protection().rules.clone(), events.clone(), false));
        state.events = Some(events);
    }
    Ok((state, write_guard))
}

impl Sandbox {
    pub fn plan(&self) -> &'static EnforcementPlan {
        &self.checker.plan
    }

    /// Lists the published ports, each with the host's port that it is bound to.
    pub fn list_ports(&self) -> Vec<PublishRule> {
        self.egress().map(EgressClient::list_ports).unwrap_or_default()
    }

    /// Describes a session that is ready for commands.
    pub fn build_session_report(&self) -> EnforcementReport {
        let report = self.plan().build_report(StreamExposure::default());
        EnforcementReport { ports: self.list_ports(), ..report }
    }

    pub fn egress(&self) -> Option<&'static EgressClient> {
        self.checker.egress.as_ref()
    }
}
