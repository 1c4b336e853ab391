//! `ravelin status`, as text, JSON or Prometheus metrics.

use std::fmt::Display;

use anyhow::Result;
use ravelin::{Counters, Helper, Problem, Proof, Status, Trust};
use serde_json::{Value, json};

use crate::evidence::get_unix_time;
use crate::exit_code::ExitCode;
use crate::health;
use crate::print::{self, escape_control_characters};
use ravelin_policy::compiler::source::Allows;

/// Show this machine's attestation result and policy limits
///
/// Exits 0 when the helper is trusted, 1 when it rejects every spawn or reports a problem, and 125
/// when none responds.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the counters in Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let now = get_unix_time();
        let status = Helper::new().status();
        let text = match &status {
            Ok(status) if self.json => format!("{:#}\n", convert_status_to_json(status, now)),
            Ok(status) if self.prometheus => format_prometheus(status),
            Ok(status) => format_summary(status, now),
            Err(error) if self.json => {
                format!("{:#}\n", convert_decision_to_json(&Err(error.to_string())))
            }
            Err(_) if self.prometheus => format_trusted_metric(false),
            Err(_) => String::new(),
        };
        print::write_stdout(&text)?;
        let status = status?;
        Ok(ExitCode::from(u8::from(status.trust.is_err() || !status.problems.is_empty())))
    }
}

fn convert_decision_to_json(trust: &Result<Trust, String>) -> Value {
    let (reason, trust) = (trust.as_ref().err(), trust.as_ref().ok());
    json!({
        "trusted": trust.is_some(),
        "reason": reason,
        "kind": trust.map(|trust| &trust.kind),
        "platform": trust.map(|trust| &trust.platform),
        "proof": trust.map(|trust| trust.proof),
        "instance": trust.map(|trust| &trust.instance),
        "policy": trust.map(|trust| &trust.policy),
        "callers": trust.map(|trust| &trust.callers),
        "allows": trust.map(convert_allows_to_json),
        "expiries": trust.map(|trust| &trust.expiries),
    })
}

/// Returns the policy limits, with the keys of the policy's TOML.
fn convert_allows_to_json(trust: &Trust) -> Value {
    let mut allows = json!(Allows::from(&trust.allows));
    for list in ["read", "write", "deny", "net", "sockets", "publish"] {
        if allows[list].is_null() {
            allows[list] = json!([]);
        }
    }
    allows
}

fn convert_status_to_json(status: &Status, now: u64) -> Value {
    let mut object = convert_decision_to_json(&status.trust);
    object["counters"] = json!(status.counters);
    object["problems"] = status.problems.iter().map(health::convert_to_json).collect();
    object["warnings"] = json!(health::list_expiry_warnings(status, now));
    object
}

fn format_summary(status: &Status, now: u64) -> String {
    let Counters { spawns, refusals, sandboxes, .. } = status.counters;
    let mut rows = match &status.trust {
        Ok(trust) => list_trust_rows(trust),
        Err(reason) => vec![("Status", "refusing every spawn".into()), ("Reason", reason.clone())],
    };
    rows.push(("Activity", format!("{sandboxes} running, {spawns} spawned, {refusals} refused")));
    for problem in status.problems.iter().map(health::describe_problem) {
        rows.push(("Problem", format!("{}: {}", problem.message, problem.hint)));
    }
    rows.extend(
        health::list_expiry_warnings(status, now).into_iter().map(|warning| ("Warning", warning)),
    );
    rows.iter()
        .map(|(label, text)| format!("{label:<10}{}\n", escape_control_characters(text)))
        .collect()
}

fn list_trust_rows(trust: &Trust) -> Vec<(&'static str, String)> {
    let Trust { kind, platform, proof, instance, policy, callers, .. } = trust;
    let platform = match (proof, platform) {
        (Proof::Certified, Some(name)) => format!("{name}, certified"),
        (_, Some(name)) => format!("{name}, unproven: pinned to the TPM that was enrolled"),
        (_, None) => "unproven: pinned to the TPM that was enrolled".into(),
    };
    let mut rows = vec![("Status", format!("trusted as kind {kind}")), ("Platform", platform)];
    rows.extend(instance.clone().map(|instance| ("Instance", instance)));
    rows.push(("Policy", format!("{}, serial {}", policy.name, policy.serial)));
    rows.push(("Owner", policy.owner.clone()));
    for (label, table, empty) in [
        ("Callers", json!(callers), "nobody"),
        ("Allows", convert_allows_to_json(trust), "nothing"),
    ] {
        let fields = table.as_object().into_iter().flatten();
        let mut lines =
            fields.filter_map(|(key, value)| Some(format!("{key} {}", summarize_value(value)?)));
        rows.push((label, lines.next().unwrap_or(empty.into())));
        rows.extend(lines.map(|line| ("", line)));
    }
    rows
}

/// Returns a short form of `value`, or `None` if it is empty.
fn summarize_value(value: &Value) -> Option<String> {
    const MAX_LISTED_ITEMS: usize = 6;
    let mut items: Vec<String> = match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().filter_map(summarize_value).collect(),
        Value::Object(table) => table.keys().cloned().collect(),
        Value::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    };
    if items.len() > MAX_LISTED_ITEMS + 1 {
        let rest = items.split_off(MAX_LISTED_ITEMS).len();
        items.push(format!("and {rest} more"));
    }
    (!items.is_empty()).then(|| items.join(", "))
}

/// Formats one metric. Each of `samples` is a label set and a value.
fn format_metric(name: &str, help: &str, samples: &[(impl Display, u64)]) -> String {
    let metric_type = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut text = format!("# HELP ravelin_{name} {help}\n# TYPE ravelin_{name} {metric_type}\n");
    text.extend(samples.iter().map(|(labels, value)| format!("ravelin_{name}{labels} {value}\n")));
    text
}

fn format_trusted_metric(is_trusted: bool) -> String {
    format_metric("trusted", "Whether the helper takes spawns.", &[("", is_trusted.into())])
}

fn format_problems_metric(problems: &[Problem]) -> String {
    let samples = health::TYPE_NAMES.map(|type_name| {
        let has_type =
            |problem: &&Problem| health::describe_problem(problem).type_name == type_name;
        (format!("{{type=\"{type_name}\"}}"), problems.iter().filter(has_type).count() as u64)
    });
    format_metric("problems", "What the policy needs and the machine lacks.", &samples)
}

fn format_prometheus(Status { trust, counters, problems }: &Status) -> String {
    let mut text = format_trusted_metric(trust.is_ok()) + &format_problems_metric(problems);
    let mut metric = |name: &str, help: &str, labels: &str, value: u64| {
        text += &format_metric(name, help, &[(labels, value)]);
    };
    metric("decisions_total", "Trust decisions taken.", "", counters.decisions);
    metric("spawns_total", "Commands run.", "", counters.spawns);
    metric("refusals_total", "Requests refused.", "", counters.refusals);
    metric("sandboxes", "Sandboxes alive now.", "", counters.sandboxes);
    if let Ok(Trust { kind, proof, policy, expiries, .. }) = trust {
        let escaped =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = format!("{{policy=\"{}\",kind=\"{}\"}}", escaped(&policy.name), escaped(kind));
        metric("policy_serial", "The serial of the policy in force.", &labels, policy.serial);
        metric(
            "certified",
            "Whether the platform is proven.",
            "",
            (*proof == Proof::Certified).into(),
        );
        if let Some(first) = expiries.iter().map(|expiry| expiry.not_after).min() {
            metric(
                "certificate_expiry_timestamp_seconds",
                "When the first certificate expires.",
                "",
                first,
            );
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use ravelin::{Expiry, PolicyId};

    use super::*;
    use crate::health::SECONDS_PER_DAY;

    fn build_status(proof: Proof) -> Status {
        let trust = Trust {
            kind: "ci".into(),
            platform: Some("gce".into()),
            proof,
            instance: None,
            policy: PolicyId { name: "a\"b\n\x1b".into(), serial: 7, owner: "00".into() },
            callers: Default::default(),
            allows: Default::default(),
            expiries: vec![Expiry { subject: "CN=leaf".into(), not_after: 100 * SECONDS_PER_DAY }],
        };
        Status { trust: Ok(trust), counters: Counters::default(), problems: Vec::new() }
    }

    #[test]
    fn certificate_warning_starts_30_days_before_expiry() {
        let format_at_day =
            |day| format_summary(&build_status(Proof::Certified), day * SECONDS_PER_DAY);
        assert!(!format_at_day(69).contains("Warning"));
        assert!(format_at_day(70).contains("CN=leaf expires in 30 days"));
        assert!(format_at_day(101).contains("CN=leaf has expired"));
    }

    #[test]
    fn only_a_certified_platform_is_shown_as_proven() {
        assert!(format_summary(&build_status(Proof::Certified), 0).contains("gce, certified\n"));
        assert!(format_summary(&build_status(Proof::Pinned), 0).contains("gce, unproven"));
    }

    #[test]
    fn policy_name_is_escaped_in_summary_and_labels() {
        assert!(
            format_summary(&build_status(Proof::Pinned), 0).contains(r#"a"b\n\u{1b}, serial 7"#)
        );
        assert!(format_prometheus(&build_status(Proof::Pinned)).contains(r#"{policy="a\"b\n"#));
    }
}
