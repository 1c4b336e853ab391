//! `ravelin explain`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use ravelin::Explanation;
use ravelin_proto::net::{NetRule, Target};

use crate::exit_code::ExitCode;
use crate::flags::Rules;
use crate::print::{self, escape_control_characters};

/// Explain whether `run` with these options would allow access to a path or a host
///
/// Exits 0 if the command could read the path or reach the host, and 1 if not.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    rules: Rules,
    /// A path, or a name or address with or without a port. Write ./NAME for a file that is not
    /// there yet
    #[arg(value_name = "PATH|HOST")]
    subject: OsString,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let sandbox = self.rules.build_sandbox()?;
        let (mut lines, is_allowed) = match self.subject.to_str().and_then(parse_host) {
            Some(host) => {
                let decision = sandbox.explain_host(&host)?;
                (vec![host, format_decision("connect", decision.clone())], decision.is_ok())
            }
            None => format_path_explanation(sandbox.explain_path(&self.subject)?),
        };
        // `key.pem` is a valid hostname too.
        if lines[0] == self.subject.to_string_lossy() && !lines[0].contains([':', '/']) {
            let file = sandbox.explain_path(&self.subject)?;
            if file.matches_deny {
                lines.extend(format_path_explanation(file).0);
            }
        }
        print::write_stdout(&String::from_iter(
            lines.iter().map(|line| escape_control_characters(line) + "\n"),
        ))?;
        Ok(ExitCode::from(u8::from(!is_allowed)))
    }
}

/// Returns the host that `text` names, or `None` if `text` is a file name.
fn parse_host(text: &str) -> Option<String> {
    if let Some((scheme, rest)) = text.split_once("://") {
        let host = rest.split(['/', '?', '#']).next()?.rsplit('@').next()?;
        let has_port = host.parse::<NetRule>().is_ok_and(|rule| rule.port.is_some());
        return Some(match &*scheme.to_ascii_lowercase() {
            "http" | "ws" if !has_port => format!("{host}:80"),
            "https" | "wss" if !has_port => format!("{host}:443"),
            _ => host.into(),
        });
    }
    let rule: NetRule = text.parse().ok()?;
    let is_host = match &rule.target {
        Target::Name(name) => name.contains('.') || name == "localhost" || rule.port.is_some(),
        target => matches!(target, Target::Range(_) | Target::Under(_)),
    };
    (is_host && Path::new(text).symlink_metadata().is_err()).then(|| text.into())
}

fn format_path_explanation(
    Explanation { path, verdicts, is_private, .. }: Explanation,
) -> (Vec<String>, bool) {
    let (mut lines, is_allowed) = (vec![path.display().to_string()], verdicts[0].1.is_ok());
    for (operation, decision) in verdicts {
        lines.push(format_decision(
            operation,
            decision.map_err(|denial| format!("{}: {}", denial.rule, denial.remedy)),
        ));
    }
    if is_private {
        lines.push("  A command has a private directory here, which starts empty.".into());
    }
    (lines, is_allowed)
}

fn format_decision(operation: &str, decision: Result<String, String>) -> String {
    match decision {
        Ok(rule) => format!("  {operation}: allowed by {rule}"),
        Err(reason) => format!("  {operation}: denied, {reason}"),
    }
}
