//! `ravelin start`.

use std::time::Duration;

use anyhow::{Result, ensure};
use ravelin::{Sandbox, units};

use crate::exit_code::ExitCode;
use crate::flags::{Rules, apply_each};
use crate::print;

/// Start a session: a sandbox that persists between commands
#[derive(clap::Args)]
pub struct Args {
    /// The session's name, for exec and stop
    name: String,
    #[command(flatten)]
    rules: Rules,
    /// The idle timeout, after which the session is stopped. The default is 1h
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    idle: Option<Duration>,
    /// Let `ravelin allow` add hosts and ports, although the session starts with none
    #[arg(long)]
    allow_additions: bool,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let mut sandbox = self.rules.build_sandbox()?;
        ensure!(
            sandbox.get_timeout().is_none(),
            "a timeout is for one command: give it to `ravelin exec`, or give `start` --idle"
        );
        apply_each(&mut sandbox, self.idle, Sandbox::idle);
        apply_each(&mut sandbox, self.allow_additions.then_some(true), Sandbox::allow_additions);
        sandbox
            .start_detached(&self.name)?
            .confinement()
            .into_iter()
            .for_each(print::print_confinement);
        Ok(ExitCode::SUCCESS)
    }
}
