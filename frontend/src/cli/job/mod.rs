//! Runs one command for `run` and `exec`, and reports its result.

mod notes;
mod pipes;
mod report;
mod signals;
mod terminal;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use anyhow::Result;
use ravelin::{Command, Report, Via};
use rustix::fs::Mode;

use self::report::ReportDestination;
use crate::exit_code::ExitCode;

#[derive(clap::Args)]
pub struct Job {
    /// Write the outcome, the layers in force and the denials to a file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

impl Job {
    /// `get_backend` supplies the backend for the report of a rejection. With `copies_output`, the
    /// command does not inherit this process's output pipes.
    pub fn run(
        &self,
        command: impl FnOnce(&OsStr) -> ravelin::Result<Command>,
        get_backend: impl FnOnce() -> Option<Via>,
        copies_output: bool,
    ) -> Result<ExitCode> {
        let report = self.report.as_deref().map(ReportDestination::open).transpose()?;
        let program = &self.command[0];
        let result = command(program).and_then(|mut command| {
            // In a single-threaded process this is faster than the library's read of `/proc`.
            let umask = rustix::process::umask(Mode::empty());
            rustix::process::umask(umask);
            command.args(&self.command[1..]).umask(umask.as_raw_mode());
            let exit = signals::run(&mut command, copies_output)?;
            notes::print_notes(&command, &exit, program);
            Ok(exit)
        });
        if let Some(report) = report {
            report.write(&match &result {
                Ok(exit) => Report::from_exit(exit, program),
                Err(error) => Report::from_error(error, get_backend()),
            })?;
        }
        Ok(result?.code().into())
    }
}
