//! One line on standard error for each decision, spawn, addition and refusal, as `key=value` pairs.
//!
//! A caller's text is quoted and escaped. Arguments and variables never reach the helper.

use std::fmt::Debug;
use std::io::Write;
use std::rc::Rc;
use std::time::Instant;

use ravelin_policy::authorize::Caller;
use ravelin_proto::error::TerminationReason;
use ravelin_proto::outcome::{Outcome, Usage};
use ravelin_proto::request::Access;
use ravelin_proto::session::Addition;
use ravelin_proto::status::Trust;
use ravelin_proto::worker::RequestSummary;

/// A list or a reason is truncated to this size, after escaping. Past 48 KiB, journald would split
/// a line into two records.
const MAX_FIELD_BYTES: usize = 4096;

const MAX_REJECTIONS_PER_SECOND: u32 = 200;

struct Record(String);

impl Record {
    fn new(event: &str, caller: Option<&Caller>, trust: Option<&Trust>) -> Self {
        let mut record = Self(format!("event={event}"));
        if let Some(caller) = caller {
            record.add_field("uid", caller.uid).add_field("gid", caller.gid);
        }
        if let Some(trust) = trust {
            record
                .add_identifier("kind", &trust.kind)
                .add_identifier("policy", &trust.policy.name)
                .add_field("serial", trust.policy.serial);
        }
        record
    }

    fn add_field(&mut self, key: &str, value: impl Debug) -> &mut Self {
        self.0 += &format!(" {key}={value:?}");
        self
    }

    fn add_identifier(&mut self, key: &str, value: &str) -> &mut Self {
        let needs_no_quotes =
            value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if needs_no_quotes {
            self.add_field(key, format_args!("{value}"))
        } else {
            self.add_field(key, value)
        }
    }

    /// Adds the longest prefix of `value` that fits in `capacity` bytes after escaping.
    fn add_truncated(&mut self, key: &str, value: &str, mut capacity: usize) -> &mut Self {
        let fits = |character: &char| {
            let size = character.escape_debug().len().max(character.len_utf8());
            capacity.checked_sub(size).map(|remaining| capacity = remaining).is_some()
        };
        let kept: String = value.chars().take_while(fits).collect();
        self.add_field(key, if kept.len() < value.len() { kept + "..." } else { kept })
    }

    fn add_list(&mut self, key: &str, items: impl IntoIterator<Item = impl ToString>) -> &mut Self {
        let max_length = self.0.len() + MAX_FIELD_BYTES;
        for item in items {
            let Some(capacity) = max_length.checked_sub(self.0.len()) else {
                return self.add_field(key, "...");
            };
            self.add_truncated(key, &item.to_string(), capacity);
        }
        self
    }

    fn write(&mut self) {
        self.0.push('\n');
        // A full disk must not stop the helper.
        let _ = std::io::stderr().write_all(self.0.as_bytes());
    }
}

/// Logs a decision, and returns the line for `systemctl status`.
pub fn log_decision(trust: Result<&Trust, &str>) -> String {
    let mut record = Record::new("decision", None, trust.ok());
    match trust {
        Ok(Trust { kind, platform, proof, policy, .. }) => {
            let proof = format!("{proof:?}").to_lowercase();
            record
                .add_field("trusted", true)
                .add_identifier("platform", platform.as_deref().unwrap_or("unknown"))
                .add_identifier("proof", &proof)
                .write();
            format!(
                "Trusted as kind {kind:?} under policy {:?}, serial {}",
                policy.name, policy.serial
            )
        }
        Err(reason) => {
            record
                .add_field("trusted", false)
                .add_truncated("reason", reason, MAX_FIELD_BYTES)
                .write();
            format!("Refusing: {}", reason.replace(char::is_control, " "))
        }
    }
}

/// Logs rejected requests. Any user can cause one, so the rate is limited.
#[derive(Default)]
pub struct RejectionLog {
    /// The start of the current one-second window, and the number of rejections in it.
    window: Option<(Instant, u32)>,
    suppressed_count: u64,
    pub total_count: u64,
    /// The decision in force, if it is positive.
    pub trust: Option<Rc<Trust>>,
}

impl RejectionLog {
    pub fn record(&mut self, caller: &Caller, reason: &str) {
        self.total_count += 1;
        self.window.take_if(|(started_at, _)| started_at.elapsed().as_secs() > 0);
        let (_, count) = self.window.get_or_insert_with(|| (Instant::now(), 0));
        *count += 1;
        if *count > MAX_REJECTIONS_PER_SECOND {
            self.suppressed_count += 1;
            return;
        }
        let mut record = Record::new("refusal", Some(caller), self.trust.as_deref());
        record.add_truncated("reason", reason, MAX_FIELD_BYTES);
        if self.suppressed_count > 0 {
            record.add_field("unwritten_before", std::mem::take(&mut self.suppressed_count));
        }
        record.write();
    }
}

/// Logs a rule that was added to a running session.
pub fn log_addition(caller: &Caller, trust: &Trust, session_name: &str, addition: &Addition) {
    let mut record = Record::new("addition", Some(caller), Some(trust));
    record.add_list("sandbox", [session_name]);
    match addition {
        Addition::Net(rule) => record.add_list("net", [rule]),
        Addition::Port(rule) => record
            .add_list("publish", [rule.host_port])
            .add_list("publish_to_all_users", rule.allows_all_users.then_some(rule.host_port)),
    };
    record.write();
}

/// Logs a command. `result` is an error if the sandbox was terminated from outside.
pub fn log_spawn(
    caller: &Caller,
    trust: &Trust,
    session_name: Option<&str>,
    summary: Option<&RequestSummary>,
    result: Result<(&Outcome, Usage), &TerminationReason>,
) {
    let mut record = Record::new("spawn", Some(caller), Some(trust));
    record.add_list("sandbox", session_name);
    match result {
        Err(reason) => record.add_identifier("outcome", "ended").add_truncated(
            "reason",
            &reason.to_string(),
            MAX_FIELD_BYTES,
        ),
        Ok((outcome, usage)) => {
            match outcome {
                Outcome::Exited(code) => {
                    record.add_identifier("outcome", "exited").add_field("code", code)
                }
                Outcome::Signaled(signal) => {
                    record.add_identifier("outcome", "signaled").add_field("signal", signal)
                }
                Outcome::Timeout => record.add_identifier("outcome", "timeout"),
                Outcome::OutOfMemory => record.add_identifier("outcome", "out-of-memory"),
                Outcome::ExecFailed(errno) => {
                    record.add_identifier("outcome", "exec-failed").add_field("errno", errno)
                }
            };
            let times =
                [("wall_us", usage.wall), ("user_us", usage.user), ("system_us", usage.system)];
            times
                .into_iter()
                .fold(&mut record, |record, (key, time)| record.add_field(key, time.as_micros()))
                .add_field("max_rss", usage.max_rss)
        }
    };
    if let Some(RequestSummary {
        paths,
        deny,
        deny_exceptions,
        allows_debugging,
        image,
        net,
        publish,
        publish_to_all_users,
        secrets,
        limits,
        is_truncated,
        require_kind: _,
    }) = summary
    {
        for (key, access) in
            [("read", Access::Read), ("write", Access::Write), ("socket", Access::Socket)]
        {
            record.add_list(
                key,
                paths.iter().filter(|rule| rule.access == access).map(|rule| rule.path.display()),
            );
        }
        let secret_rules = ravelin_policy::authorize::find_secret_rules(trust, secrets);
        let secret_hosts = secret_rules.iter().map(|rule| &rule.host);
        record
            .add_list("deny", deny)
            .add_list("deny_except", deny_exceptions)
            .add_list("allow_debugging", allows_debugging.then_some(true))
            .add_list("net", net.iter().chain(secret_hosts))
            .add_list("publish", publish)
            .add_list("secret", secrets);
        record
            .add_list(
                "image_layer",
                image
                    .iter()
                    .flat_map(|image| image.list_layer_paths().next())
                    .map(|path| path.display().to_string()),
            )
            .add_list("root", image.as_ref().is_some_and(|image| image.is_root()).then_some(true));
        record.add_list("publish_to_all_users", publish_to_all_users);
        record
            .add_list("memory", limits.memory)
            .add_list("pids", limits.pids)
            .add_list("millicpus", limits.millicpus);
        if *is_truncated {
            record.add_field("truncated", true);
        }
    }
    record.write();
}
