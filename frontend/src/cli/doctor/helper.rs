//! Checks the enrollment, policy and certificates that the helper reports.

use ravelin::{Proof, Status, Trust};
use rustix::process::{getegid, geteuid, getgroups};

use super::{Finding, Level};
use crate::evidence::get_unix_time;
use crate::health::describe_problem;
use crate::policy::warnings::find_ineffective_rules;

pub fn check(status: &ravelin::Result<Status>, expects_helper: bool) -> Vec<Finding> {
    let status = match status {
        Ok(status) => status,
        Err(_) if !expects_helper => {
            let hint = "install Ravelin's package and enroll, if runs should be attested";
            let text = "not installed, so runs take a direct backend";
            return vec![Finding::problem(Level::Warn, "Helper", text, hint)];
        }
        Err(error) => {
            let hint = "see `systemctl status ravelin.socket ravelin.service`";
            return vec![Finding::problem(Level::Fail, "Helper", error.to_string(), hint)];
        }
    };
    let trust = match &status.trust {
        Ok(trust) => trust,
        Err(reason) => {
            let hint = "fix that, then run `sudo systemctl reload ravelin`";
            return vec![Finding::problem(Level::Fail, "Enrollment", reason, hint)];
        }
    };
    let mut findings = vec![check_enrollment(trust), check_policy(trust)];
    for problem in status.problems.iter().map(describe_problem) {
        findings.push(Finding::problem(Level::Fail, "Helper", problem.message, problem.hint));
    }
    for warning in find_ineffective_rules(&trust.allows) {
        let hint = "have the owner correct the rule and sign a higher serial";
        findings.push(Finding::problem(Level::Warn, "Policy", warning, hint));
    }
    let now = get_unix_time();
    let warnings = crate::health::list_expiry_warnings(status, now);
    if warnings.is_empty() && !trust.expiries.is_empty() {
        findings.push(Finding::ok("Certificates", "none expires within a month"));
    }
    let hint =
        "get its renewal from the platform, and give that to `ravelin-helper enroll --chain`";
    findings.extend(
        warnings.iter().map(|text| Finding::problem(Level::Warn, "Certificates", text, hint)),
    );
    findings
}

fn check_enrollment(Trust { kind, platform, proof, .. }: &Trust) -> Finding {
    let platform = match (proof, platform) {
        (Proof::Certified, Some(platform)) => format!("certified as {platform}"),
        _ => "pinned to this TPM, with its platform unproven".into(),
    };
    Finding::ok("Enrollment", format!("kind {kind}, {platform}"))
}

fn check_policy(Trust { policy, callers, .. }: &Trust) -> Finding {
    let name = format!("{}, serial {}", policy.name, policy.serial);
    let uid = geteuid().as_raw();
    let mut groups = getgroups().unwrap_or_default().into_iter().chain([getegid()]);
    if uid == 0 {
        Finding::ok("Policy", name)
    } else if callers.uids.contains(&uid) || groups.any(|gid| callers.gids.contains(&gid.as_raw()))
    {
        Finding::ok("Policy", format!("{name}, lets uid {uid} spawn"))
    } else {
        let hint = format!("have the owner add {uid} to `callers` and sign a higher serial");
        Finding::problem(Level::Fail, "Policy", format!("{name}, leaves out uid {uid}"), hint)
    }
}
