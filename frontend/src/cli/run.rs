//! `ravelin run`.

use std::ffi::OsStr;

use anyhow::Result;
use ravelin::Via;

use crate::exit_code::ExitCode;
use crate::flags::Rules;
use crate::job::Job;

/// Run a command in a new sandbox
///
/// The command sees the system's directories read-only, what is granted, and a private /tmp and home.
/// It has no network and a clean environment. Flags for paths, hosts and variables are repeatable.
///
/// Exits with the command's status, 128+N for signal N, 124 for a timeout, 125 when Ravelin refused
/// or failed, 126 when the program cannot be run and 127 when it is not found.
#[derive(clap::Parser)]
pub struct Args {
    #[command(flatten)]
    rules: Rules,
    #[command(flatten)]
    pub job: Job,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        match self.rules.build_sandbox() {
            Ok(sandbox) => {
                // A stopped helper would keep this process's pipes open past the timeout.
                let copies_output =
                    sandbox.get_timeout().is_some() && sandbox.route() == Via::Helper;
                let command = |program: &OsStr| Ok(sandbox.command(program));
                self.job.run(command, || Some(sandbox.route()), copies_output)
            }
            Err(error) => self.job.run(|_| Err(error), || None, false),
        }
    }
}
