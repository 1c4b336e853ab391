//! `ravelin ps`.

use std::time::Duration;

use anyhow::Result;
use ravelin::{DetachedListing, Listing, Outcome, Session, Via};
use serde_json::{Value, json};

use crate::exit_code::ExitCode;
use crate::print::{self, escape_control_characters};

/// List your sessions, or one session's detached commands
#[derive(clap::Args)]
pub struct Args {
    /// The session whose detached commands to list
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        if let Some(name) = &self.name {
            print::write_stdout(&format_commands(
                &Session::open(name).list_detached()?,
                self.json,
            ))?;
            return Ok(ExitCode::SUCCESS);
        }
        let sessions = Session::list()?;
        let to_json = |(via, session): &(Via, Listing)| {
            json!({
                "name": session.name,
                "via": via.name(),
                "age_seconds": session.age.as_secs(),
                "commands": session.commands,
            })
        };
        let text = match self.json {
            true => format!("{:#}\n", Value::from_iter(sessions.iter().map(to_json))),
            false => format_table(&sessions),
        };
        print::write_stdout(&text)?;
        Ok(ExitCode::SUCCESS)
    }
}

fn format_table(sessions: &[(Via, Listing)]) -> String {
    let width = sessions.iter().map(|(_, session)| session.name.len()).fold(4, usize::max);
    let mut text = format!("{:width$}  {:>6}  COMMANDS  VIA\n", "NAME", "AGE");
    for (via, Listing { name, age, commands }) in sessions {
        let age = format_age(*age);
        text += &format!(
            "{:width$}  {age:>6}  {commands:>8}  {via}\n",
            escape_control_characters(name)
        );
    }
    text
}

fn format_commands(commands: &[DetachedListing], is_json: bool) -> String {
    let get_state = |command: &DetachedListing| match command.outcome {
        None => ("running", None),
        Some(Outcome::Exited(code)) => ("exited", Some(i32::from(code))),
        Some(Outcome::Signaled(signal)) => ("signaled", Some(128 + signal)),
        Some(Outcome::Timeout) => ("timeout", None),
        Some(Outcome::OutOfMemory) => ("out-of-memory", None),
        Some(Outcome::ExecFailed(_)) => ("exec-failed", None),
    };
    if is_json {
        let to_json = |command: &DetachedListing| {
            let (state, code) = get_state(command);
            json!({
                "id": command.id,
                "command": command.command_line,
                "age_seconds": command.age.as_secs(),
                "state": state,
                "code": code,
            })
        };
        return format!("{:#}\n", Value::from_iter(commands.iter().map(to_json)));
    }
    let mut text = format!("{:>4}  {:>6}  {:13}  COMMAND\n", "ID", "AGE", "STATE");
    for command in commands {
        let (state, code) = get_state(command);
        let state = code.map_or(state.into(), |code| format!("{state} {code}"));
        let command_line = escape_control_characters(&command.command_line);
        let age = format_age(command.age);
        text += &format!("{:>4}  {age:>6}  {state:13}  {command_line}\n", command.id);
    }
    text
}

fn format_age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}
