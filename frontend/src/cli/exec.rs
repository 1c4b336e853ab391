//! `ravelin exec`.

use std::ffi::OsStr;

use anyhow::Result;
use ravelin::{Command, Outcome, Session, units};

use crate::exit_code::ExitCode;
use crate::flags::{Settings, apply_each};
use crate::job::Job;
use crate::print;

/// Run a command in a session
///
/// Exits as `run` does. A timeout terminates only this command and its descendants.
#[derive(clap::Parser)]
pub struct Args {
    /// The session's name
    name: String,
    /// Print the command's id and return at once. See logs, wait and kill
    #[arg(long, short, conflicts_with = "report")]
    detach: bool,
    /// How much of a detached command's newest output is kept. From 1M, the default, to 16M
    #[arg(long, value_name = "SIZE", value_parser = units::size, requires = "detach")]
    log_size: Option<u64>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    pub job: Job,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let session = Session::open(&self.name);
        let command = |program: &OsStr| {
            let mut command = session.command(program);
            apply_each(&mut command, &self.settings.cwd, Command::current_dir);
            apply_each(&mut command, self.settings.timeout, Command::timeout);
            command.envs(self.settings.list_variables());
            Ok(command)
        };
        if self.detach {
            return self.run_detached(&session, command(&self.job.command[0])?);
        }
        self.job.run(command, || Some(session.via()), true)
    }

    fn run_detached(&self, session: &Session, mut command: Command) -> Result<ExitCode> {
        apply_each(&mut command, self.log_size.map(|bytes| bytes as usize), Command::max_output);
        let detached = command.args(&self.job.command[1..]).spawn_detached()?;
        let listing = session.list_detached()?.into_iter().find(|other| other.id == detached.id());
        if let Some(Outcome::ExecFailed(_)) = listing.and_then(|listing| listing.outcome) {
            let exit = detached.wait()?;
            exit.format_reason(&self.job.command[0]).into_iter().for_each(print::print_note);
            return Ok(exit.code().into());
        }
        print::write_stdout(&format!("{}\n", detached.id()))?;
        Ok(ExitCode::SUCCESS)
    }
}
