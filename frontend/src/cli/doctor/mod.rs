//! `ravelin doctor`: checks this machine's support for Ravelin, with a hint for each problem.

mod caller;
mod helper;
mod kernel;
mod owner_key;
mod sudo;
mod tpm;

use crate::exit_code::ExitCode;
use crate::print::{self, escape_control_characters};

/// How to make the policy bind everything that the agent does.
const CONFINEMENT_HINT: &str =
    "run the agent under the package's example-agent.service, or inside a sandbox";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check this machine and the calling user, with a hint for each finding
    ///
    /// Run it as the user that the agent runs as. It exits 1 if a finding stops `ravelin run`, and
    /// 0 if there are at most warnings.
    Doctor,
}

pub fn run(Command::Doctor: Command) -> anyhow::Result<ExitCode> {
    let expects_helper = ravelin::Helper::is_expected();
    let mut findings = kernel::check(&ravelin::Host::probe(), expects_helper);
    findings.push(tpm::check(expects_helper));
    let status = ravelin::Helper::connect().and_then(|helper| helper.status());
    findings.extend(helper::check(&status, expects_helper));
    findings.extend(caller::check());
    if expects_helper {
        let trust = status.as_ref().ok().and_then(|status| status.trust.as_ref().ok());
        findings.extend(owner_key::check_owner_key(trust.map(|trust| &*trust.policy.owner)));
    }

    let mut lines = String::new();
    for Finding { level, topic, text, hint } in &findings {
        let level = format!("{level:?}").to_lowercase();
        lines += &format!("{level:<5} {topic:<16} {}\n", escape_control_characters(text));
        lines.extend(
            hint.iter().map(|hint| format!("{:<22} -> {}\n", "", escape_control_characters(hint))),
        );
    }
    print::write_stdout(&lines)?;
    Ok(ExitCode::from(u8::from(findings.iter().any(|finding| finding.level == Level::Fail))))
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Level {
    Ok,
    /// Something is weaker than it could be, or will stop working.
    Warn,
    /// `ravelin run` is rejected.
    Fail,
}

impl Level {
    fn fail_if(prevents_runs: bool) -> Self {
        if prevents_runs { Self::Fail } else { Self::Warn }
    }
}

#[derive(Debug)]
struct Finding {
    level: Level,
    topic: &'static str,
    text: String,
    hint: Option<String>,
}

impl Finding {
    fn ok(topic: &'static str, text: impl Into<String>) -> Self {
        Self { level: Level::Ok, topic, text: text.into(), hint: None }
    }

    fn problem(
        level: Level,
        topic: &'static str,
        text: impl Into<String>,
        hint: impl Into<String>,
    ) -> Self {
        Self { level, topic, text: text.into(), hint: Some(hint.into()) }
    }
}
