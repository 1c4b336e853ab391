//! `ravelin profile`.

use anyhow::Result;
use ravelin::Profile;

use crate::exit_code::ExitCode;
use crate::print::{self, escape_control_characters};

/// List the profiles for --profile, or print one as TOML
#[derive(clap::Args)]
pub struct Args {
    /// The profile to print
    name: Option<String>,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let lines: Vec<String> = match self.name {
            Some(name) => {
                let profile = Profile::load(&name)?;
                let source = profile.get_source().trim_start_matches('\u{feff}');
                source.lines().map(|line| line.replace('\t', "    ")).collect()
            }
            None => Profile::list_names().iter().map(|name| format_listing(name)).collect(),
        };
        let escaped = lines.iter().map(|line| escape_control_characters(line) + "\n");
        print::write_stdout(&String::from_iter(escaped))?;
        Ok(ExitCode::SUCCESS)
    }
}

fn format_listing(name: &str) -> String {
    match Profile::load(name) {
        Ok(profile) => format!("{name:<12} {}", profile.get_description()),
        Err(error) => format!("{name:<12} invalid: {error}"),
    }
}
