//! Suggests a flag only after checking it against the plan and the policy.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ravelin_policy::explain::{HostDecision, explain_host};
use ravelin_policy::mounts::MountTable;
use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::net::NetRule;
use ravelin_proto::request::{Access, PathRule, Request};

use crate::caller::CallerContext;
use crate::messages::{FORBIDDEN_BY_POLICY, get_grant_flag};
use crate::plan::build_plan;
use crate::{Sandbox, Via};

/// A hint is not worth a longer wait for the helper.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const UNCHECKED_HINT: &str = "see `ravelin explain`";

pub struct HintChecker<'a> {
    pub sandbox: &'a Sandbox,
    pub caller: &'a CallerContext,
    pub request: &'a Request,
    via: Via,
    plan: OnceCell<Option<EnforcementPlan>>,
}

impl<'a> HintChecker<'a> {
    pub fn new(
        sandbox: &'a Sandbox,
        caller: &'a CallerContext,
        request: &'a Request,
        via: Via,
    ) -> Self {
        Self { sandbox, caller, request, via, plan: OnceCell::new() }
    }

    /// Builds the plan on first use. Returns `None` if the request would now be rejected.
    pub fn get_plan(&self) -> Option<&EnforcementPlan> {
        let build = || {
            let deadline = Some(Instant::now() + STATUS_TIMEOUT);
            build_plan(self.request.clone(), self.via, &self.sandbox.helper, deadline).ok()
        };
        self.plan.get_or_init(build).as_ref()
    }

    /// Returns the plan's mounts, if the request has any.
    pub fn get_mounts(&self) -> Option<&MountTable> {
        let plan = (!self.request.mounts.is_empty()).then(|| self.get_plan())??;
        Some(plan.path_rules().mounts())
    }

    /// Returns the flags that grant `access` to `path`, or the reason that none would.
    pub fn suggest_grant(&self, path: &Path, access: Access) -> String {
        let Some(plan) = self.get_plan() else { return UNCHECKED_HINT.into() };
        let target = path.canonicalize().unwrap_or_else(|_| path.into());
        if plan
            .path_rules()
            .evaluate_path(&target)
            .restriction
            .is_some_and(|rule| rule.denies_read())
        {
            "a deny matches it".into()
        } else if !plan.authorized().allows_grant(&target, access) {
            FORBIDDEN_BY_POLICY.into()
        } else {
            format!("{} would allow it", self.format_grant_flags(path, access))
        }
    }

    /// Formats the flags for a new grant. `--read` and `--write` replace the default workspace
    /// grant, which must then be repeated.
    pub fn format_grant_flags(&self, path: &Path, access: Access) -> String {
        let mut mounts = self.get_mounts().into_iter().flat_map(MountTable::list_mounts);
        if let Some(mount) = mounts.find(|mount| mount.source == path && mount.access < access) {
            return format!("leaving :ro out of the --mount at {:?}", mount.target);
        }
        let keeps_workspace = !self.sandbox.writes_current_dir
            || access == Access::Socket
            || access == Access::Write && self.caller.cwd.starts_with(path);
        let prefix = if keeps_workspace { "" } else { "--write . " };
        format!("{prefix}{} {path:?}", get_grant_flag(access))
    }

    /// Returns the flag that allows a connection to `destination`, or to an unknown host.
    pub fn suggest_net_rule(&self, destination: Option<&NetRule>) -> String {
        let Some(plan) = self.get_plan() else { return UNCHECKED_HINT.into() };
        if !plan.backend().has_mounts() {
            return "--net host would allow it".into();
        }
        let Some(destination) = destination else {
            let is_forbidden =
                plan.authorized().trust().is_some_and(|trust| trust.allows.net.is_empty());
            return if is_forbidden { FORBIDDEN_BY_POLICY } else { "--net HOST would allow it" }
                .into();
        };
        match explain_host(plan, destination) {
            HostDecision::Denied { is_within_policy: false } => FORBIDDEN_BY_POLICY.into(),
            _ => format!("--net {destination} would allow it"),
        }
    }

    /// Returns the name of a profile that makes `program` visible, if the policy allows its grants.
    #[cfg(feature = "config")]
    pub fn find_profile(&self, program: &Path) -> Option<String> {
        let plan = self.get_plan()?;
        let mut names = Vec::from_iter(crate::Profile::list_names());
        // An agent's profile may also list the interpreter that it needs.
        names.sort_by_key(|name| !program.ends_with(name));
        names.into_iter().find(|name| {
            let mut presets = crate::request::presets::Presets::default();
            let Ok(profile) = crate::Profile::load(name) else { return false };
            if !profile.lists_program(program.file_name().unwrap_or_default()) {
                return false;
            }
            presets.add_profile(&profile, self.sandbox, self.caller, &self.request.paths);
            let is_allowed = presets.paths.iter().all(|rule| {
                let target = rule.path.canonicalize().unwrap_or_else(|_| rule.path.clone());
                plan.authorized().allows_grant(&target, rule.access)
            });
            is_allowed
                && find_hidden_path(program, &[&self.request.paths[..], &presets.paths].concat())
                    .is_none()
        })
    }

    #[cfg(not(feature = "config"))]
    pub fn find_profile(&self, _: &Path) -> Option<String> {
        None
    }
}

/// Returns `path` or its target, if neither the system directories nor `grants` contain that.
pub fn find_hidden_path(path: &Path, grants: &[PathRule]) -> Option<PathBuf> {
    let is_hidden = |path: &Path| {
        let mut grants = grants.iter().filter(|rule| rule.access != Access::Socket);
        !ravelin_policy::base_paths::is_system_path(path)
            && !grants.any(|rule| {
                path.starts_with(&rule.path)
                    || rule.path.canonicalize().is_ok_and(|target| path.starts_with(target))
            })
    };
    if is_hidden(path) {
        return Some(path.into());
    }
    path.canonicalize().ok().filter(|target| is_hidden(target))
}
