//! Predicts what a sandbox would allow, without running anything.

use std::path::{Path, PathBuf};

use ravelin_policy::explain::{Allowance, HostDecision, explain_host, explain_path};
use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::denial::DenialCause;
use ravelin_proto::net::NetRule;
use ravelin_proto::request::{Access, PathRule};
use ravelin_sandbox::host::LocalFilesystem;

use crate::caller::CallerContext;
use crate::messages::denials::{format_denial, format_operation};
use crate::messages::{FORBIDDEN_BY_POLICY, format_grant, get_grant_flag};
use crate::plan::build_plan;
use crate::{Denial, Error, Result, Sandbox, Via, platform};

/// What a command could do with a path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// What the path resolves to on the host.
    pub path: PathBuf,
    /// For `read` and `write`, or for a socket `connect`: the rule that allows it, or its denial.
    pub verdicts: Vec<(&'static str, std::result::Result<String, Denial>)>,
    /// Whether the command has a private directory there, in place of the host's.
    pub is_private: bool,
    /// Whether a deny of the request or of the policy matches the path.
    pub matches_deny: bool,
}

impl Sandbox {
    /// Explains access to `path`, from the plan that would enforce the rules. The file's own mode
    /// still applies.
    ///
    /// ```
    /// let explanation = ravelin::Sandbox::new().deny("/etc/hosts").explain_path("/etc/hosts")?;
    /// let (operation, verdict) = &explanation.verdicts[0];
    /// assert_eq!((*operation, &*verdict.as_ref().unwrap_err().rule), ("read", "--deny /etc/hosts"));
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub fn explain_path(&self, path: impl AsRef<Path>) -> Result<Explanation> {
        let caller = CallerContext::capture();
        let plan = self.build_plan(&caller)?;
        let explanation =
            explain_path(&plan, &LocalFilesystem, &caller.resolve_path(path.as_ref())?);
        let mut denials =
            explanation.decisions.iter().filter_map(|(_, decision)| decision.as_ref().err());
        let matches_deny = denials.any(|denial| {
            matches!(
                denial.cause,
                DenialCause::Deny(_) | DenialCause::Mask(_) | DenialCause::PolicyDeny(_)
            )
        });
        let verdicts = explanation.decisions.into_iter().map(|(operation, decision)| {
            (format_operation(operation), decision.map(format_allowance).map_err(format_denial))
        });
        Ok(Explanation {
            path: explanation.path,
            verdicts: verdicts.collect(),
            is_private: explanation.is_private,
            matches_deny,
        })
    }

    /// Explains a connection to a hostname or an address, with or without a port. Returns the rule
    /// that allows it, or else why it is denied.
    ///
    /// ```
    /// # if ravelin::Helper::is_expected() { return Ok(()); }
    /// let mut sandbox = ravelin::Sandbox::new();
    /// sandbox.net("*.example.com:443");
    /// assert!(sandbox.explain_host("www.example.com:443")?.is_ok());
    /// assert!(sandbox.explain_host("www.example.com:80")?.is_err());
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub fn explain_host(&self, host: &str) -> Result<std::result::Result<String, String>> {
        let destination =
            host.parse::<NetRule>().map_err(|error| Error::Invalid(error.to_string()))?;
        let plan = self.build_plan(&CallerContext::capture())?;
        Ok(match explain_host(&plan, &destination) {
            HostDecision::Allowed(rule) => Ok(format!("--net {rule}")),
            HostDecision::Denied { is_within_policy: false } => Err(FORBIDDEN_BY_POLICY.into()),
            HostDecision::Denied { .. } if !plan.backend().has_mounts() => {
                Err(format!("no --net rule covers {destination}: add --net host"))
            }
            HostDecision::Denied { .. } => {
                Err(format!("no --net rule covers {destination}: add --net {destination}"))
            }
        })
    }

    /// Builds the plan that a command would run under, or returns why it would be rejected.
    fn build_plan(&self, caller: &CallerContext) -> Result<EnforcementPlan> {
        let via = match self.list_backends() {
            [Via::Userns, Via::Landlock] if platform::probe_userns().is_err() => Via::Landlock,
            backends => backends[0],
        };
        build_plan(self.build_supervised_request(caller)?, via, &self.helper, None)
    }
}

fn format_allowance(allowance: Allowance) -> String {
    match allowance {
        Allowance::Grant(PathRule { access: Access::Socket, .. }) => {
            get_grant_flag(Access::Socket).into()
        }
        Allowance::Grant(PathRule { path, access }) => format_grant(&path, access),
        Allowance::Masked(pattern) => format!("--mask {pattern}, as an empty file"),
        Allowance::Device => "a device that every sandbox has".into(),
        Allowance::System => "the system's directories".into(),
        Allowance::Unenforced => "--best-effort, since this kernel has no Landlock".into(),
    }
}
