//! Describes the helper's health checks and certificate expiries, for `status` and `doctor`.

use ravelin::{Expiry, Problem, Status};
use serde_json::{Value, json};

pub const SECONDS_PER_DAY: u64 = 24 * 60 * 60;

const LIMIT_UNENFORCEABLE: &str = "limit-unenforceable";
const EGRESS_UNREACHABLE: &str = "egress-unreachable";
const SECRET_MISSING: &str = "secret-missing";
const VAULT_UNREADABLE: &str = "vault-unreadable";

/// The values of `type` in JSON and in Prometheus labels.
pub const TYPE_NAMES: [&str; 4] =
    [LIMIT_UNENFORCEABLE, EGRESS_UNREACHABLE, SECRET_MISSING, VAULT_UNREADABLE];

pub struct ProblemDescription {
    pub type_name: &'static str,
    pub message: String,
    pub hint: String,
}

pub fn describe_problem(problem: &Problem) -> ProblemDescription {
    match problem {
        Problem::LimitUnenforceable { controller } => ProblemDescription {
            type_name: LIMIT_UNENFORCEABLE,
            message: format!(
                "every run fails, because the policy's limit needs the cgroup v2 controller \
                 {controller}, which the helper lacks"
            ),
            hint:
                "boot with systemd.unified_cgroup_hierarchy=1 and delegate the controller to the \
                   helper, or sign a policy without that limit"
                    .into(),
        },
        Problem::EgressUnreachable => ProblemDescription {
            type_name: EGRESS_UNREACHABLE,
            message: "runs that need ravelin-egress fail, because it is not listening".into(),
            hint: "run `sudo systemctl restart ravelin-egress.socket`".into(),
        },
        Problem::SecretMissing { name } => ProblemDescription {
            type_name: SECRET_MISSING,
            message: format!("the policy allows the secret {name}, but it is not sealed here"),
            hint: format!("run `sudo ravelin-helper secret add {name} < FILE`"),
        },
        Problem::VaultUnreadable { reason } => ProblemDescription {
            type_name: VAULT_UNREADABLE,
            message: format!("runs that need a secret fail: {reason}"),
            hint: "check with `sudo ravelin-helper secret list`".into(),
        },
    }
}

pub fn convert_to_json(problem: &Problem) -> Value {
    let ProblemDescription { type_name, message, .. } = describe_problem(problem);
    let mut object = json!({ "type": type_name, "message": message });
    match problem {
        Problem::LimitUnenforceable { controller } => object["controller"] = json!(controller),
        Problem::SecretMissing { name } => object["name"] = json!(name),
        Problem::EgressUnreachable | Problem::VaultUnreadable { .. } => {}
    }
    object
}

/// Returns a warning for each certificate that expires within 30 days of `now`.
pub fn list_expiry_warnings(status: &Status, now: u64) -> Vec<String> {
    let warning = |Expiry { subject, not_after }: &Expiry| {
        let expiry = match not_after.checked_sub(now).map(|seconds| seconds / SECONDS_PER_DAY) {
            None => "has expired".to_owned(),
            Some(days @ ..=30) => {
                format!("expires in {days} day{}", if days == 1 { "" } else { "s" })
            }
            Some(_) => return None,
        };
        Some(format!("the certificate {subject} {expiry}: renew it, or the helper will refuse"))
    };
    status.trust.iter().flat_map(|trust| &trust.expiries).filter_map(warning).collect()
}
