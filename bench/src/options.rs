//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::OnceLock;

static OPTIONS: OnceLock<Options> = OnceLock::new();

#[derive(Default)]
pub struct Options {
    /// The groups to run. Empty selects every group.
    pub group_names: Vec<String>,
    /// The directory of another release's programs, with which the `spawn` group compares.
    pub baseline_directory: Option<PathBuf>,
    /// An upper bound on the rounds of every measurement.
    pub max_rounds: Option<NonZeroUsize>,
}

/// Parses `arguments` into the options of this process. Returns `None` if an option's value is
/// missing or invalid.
pub fn initialize_options(arguments: &[String]) -> Option<&'static Options> {
    let mut options = Options::default();
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--baseline" => options.baseline_directory = Some(arguments.next()?.into()),
            "--max-rounds" => options.max_rounds = Some(arguments.next()?.parse().ok()?),
            _ => options.group_names.push(argument.clone()),
        }
    }
    Some(OPTIONS.get_or_init(|| options))
}

/// Returns the options of this process, or the defaults if they were not initialized.
pub fn get_options() -> &'static Options {
    OPTIONS.get_or_init(Options::default)
}
