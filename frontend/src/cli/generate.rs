//! Manual pages and shell completions, for packages.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::exit_code::ExitCode;

/// Write the manual pages and shell completions
#[derive(clap::Args)]
pub struct Args {
    /// The output directory
    dir: PathBuf,
}

impl Args {
    pub fn run(self, cli: clap::Command) -> Result<ExitCode> {
        let write = || -> std::io::Result<()> {
            std::fs::create_dir_all(&self.dir)?;
            for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
                clap_complete::generate_to(shell, &mut cli.clone(), "ravelin", &self.dir)?;
            }
            clap_mangen::generate_to(cli.clone(), &self.dir)
        };
        write().with_context(|| format!("cannot write in {}", self.dir.display()))?;
        Ok(ExitCode::SUCCESS)
    }
}
