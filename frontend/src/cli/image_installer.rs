//! `ravelin-image CACHE SOURCE [NAME]`, which the library executes to pull or import an image. It is
//! a separate program so that no sandbox's start loads TLS or a decompressor.
//!
//! Progress goes to standard error, and the cause of a failure to standard output.

use std::cell::Cell;
use std::env;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use ravelin_proto::text::escape_control_characters;
use ravelin_storage::image::{
    Cache, ImageError, InstallOptions, Limits, Progress, Source, install_image,
};

const SIZE_VARIABLE: &str = "RAVELIN_IMAGE_MAX_SIZE";
const ENTRIES_VARIABLE: &str = "RAVELIN_IMAGE_MAX_ENTRIES";

fn main() -> ExitCode {
    let Err(error) = run_installation() else { return ExitCode::SUCCESS };
    let _ = writeln!(stdout(), "{error:#}");
    ExitCode::FAILURE
}

fn get_path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn read_limits() -> Result<Limits> {
    let mut limits = Limits::default();
    if let Ok(text) = env::var(SIZE_VARIABLE) {
        limits.max_size = ravelin_policy::units::size(&text)
            .map_err(|error| anyhow!("{SIZE_VARIABLE}: {error}"))?;
    }
    if let Ok(text) = env::var(ENTRIES_VARIABLE) {
        limits.max_entry_count = text.trim().parse().context(ENTRIES_VARIABLE)?;
    }
    Ok(limits)
}

/// Prints a line for each layer. On a terminal the line is updated as the layer is read.
struct ProgressPrinter {
    name: String,
    is_terminal: bool,
    /// The layer index and the percentage of the last update.
    last_state: Cell<Option<(usize, u64)>>,
}

impl ProgressPrinter {
    fn print_progress(&self, progress: Progress) {
        let Progress { layer_index, layer_count, byte_count, total_bytes } = progress;
        let percentage = if self.is_terminal { byte_count * 100 / total_bytes.max(1) } else { 100 };
        if self.last_state.replace(Some((layer_index, percentage)))
            == Some((layer_index, percentage))
        {
            return;
        }
        let megabytes = total_bytes as f64 / 1e6;
        let line = format!(
            "ravelin: {}: layer {} of {layer_count}, {megabytes:.1} MB",
            self.name,
            layer_index + 1
        );
        let _ = match (self.is_terminal, percentage) {
            (false, _) => writeln!(stderr(), "{line}"),
            (true, 100) => writeln!(stderr(), "{line}\x1b[K"),
            (true, _) => write!(stderr(), "{line}, {percentage}%\r"),
        };
    }
}

fn run_installation() -> Result<()> {
    let mut arguments = env::args_os().skip(1);
    let cache = arguments.next().map(|root| Cache::new(root.into()));
    let mut texts = arguments.map(|argument| argument.to_string_lossy().into_owned());
    let (Some(cache), Some(source)) = (cache, texts.next()) else {
        bail!("ravelin-image is not run by hand: use `ravelin image`");
    };
    let printer = ProgressPrinter {
        name: escape_control_characters(&source),
        is_terminal: stderr().is_terminal(),
        last_state: Cell::default(),
    };
    let source = if source.starts_with('/') {
        Source::from_path(&source)
    } else {
        Source::Registry(source.parse()?)
    };
    let get_default_directory = || env::home_dir().unwrap_or_else(|| "/".into()).join(".docker");
    let options = InstallOptions {
        name: texts.next().map(|name| name.parse()).transpose()?,
        limits: read_limits()?,
        docker_config: get_path_variable("DOCKER_CONFIG")
            .unwrap_or_else(get_default_directory)
            .join("config.json"),
        ca_bundle: get_path_variable("SSL_CERT_FILE"),
        report_progress: &|progress| printer.print_progress(progress),
    };
    // Modes are set explicitly, but a umask must not take the owner's access to new directories.
    rustix::process::umask(rustix::fs::Mode::from(0o022));
    match install_image(&cache, &source, &options) {
        Err(error @ ImageError::TooLarge(_)) => bail!("{error}, which {SIZE_VARIABLE} sets"),
        Err(error @ ImageError::TooManyEntries(_)) => {
            bail!("{error}, which {ENTRIES_VARIABLE} sets")
        }
        result => Ok(result.map(drop)?),
    }
}
