//! `ravelin stop`.

use anyhow::Result;
use ravelin::Session;

use crate::exit_code::ExitCode;

/// Stop a session and all its processes
#[derive(clap::Args)]
pub struct Args {
    /// The session's name
    name: String,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        Session::open(&self.name).stop()?;
        Ok(ExitCode::SUCCESS)
    }
}
