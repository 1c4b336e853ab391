//! `ravelin overlay`.

use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use ravelin::{ApplyOptions, Diff, Error, Overlay, OverlayInfo};
use serde_json::{Value, json};

use crate::exit_code::ExitCode;
use crate::print::{self, escape_control_characters};

/// Review, apply, undo, snapshot and fork what commands wrote with --overlay
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List your overlays, with their directories and snapshots
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show how an overlay differs from the host's directories
    Diff {
        name: String,
        /// Show only these files and directories
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        /// Print a patch for `git apply`
        #[arg(long, short, conflicts_with = "json")]
        patch: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write an overlay's changes to the host's directories
    ///
    /// Writes all that is selected, or nothing. Exits 1 if the host has changed one of the paths
    /// meanwhile.
    Apply {
        name: String,
        /// Apply only these files and directories
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        /// Leave this file or directory in the overlay
        #[arg(long, value_name = "PATH")]
        exclude: Vec<PathBuf>,
        /// Lift the rules for git's and editors' files at this path
        #[arg(long, value_name = "PATH")]
        allow: Vec<PathBuf>,
        /// Overwrite what the host has changed meanwhile. `undo` brings it back
        #[arg(long)]
        force: bool,
        /// Print the applied changes as JSON
        #[arg(long)]
        json: bool,
    },
    /// Reverse the last apply, and put its changes back in the overlay
    ///
    /// Exits 1 if the host has changed one of the paths since.
    Undo {
        name: String,
        /// Discard what the host has changed at those paths since
        #[arg(long)]
        force: bool,
    },
    /// Delete an overlay, with its snapshots and what `undo` needs
    Discard { name: String },
    /// Save the state of an overlay's files under a tag
    Snapshot {
        name: String,
        tag: String,
        /// Delete that snapshot instead
        #[arg(long)]
        delete: bool,
    },
    /// Return an overlay's files to a snapshot
    Restore { name: String, tag: String },
    /// Create an overlay that starts from the state of another
    Fork { name: String, new_name: String },
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let force_effect = match self.command {
            Command::Undo { .. } => "--force would discard the host's changes",
            _ => "--force would overwrite them, and --exclude PATH would leave one out",
        };
        match self.command.run() {
            Err(Error::Conflict(paths)) => {
                for path in paths {
                    print::print_note(format_args!("conflict: the host has changed {path:?}"));
                }
                print::print_note(format_args!(
                    "nothing was changed, because of conflicts: {force_effect}"
                ));
                Ok(ExitCode::FAILURE)
            }
            Err(Error::Io(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
            result => Ok(result.map(|()| ExitCode::SUCCESS)?),
        }
    }
}

impl Command {
    fn run(self) -> ravelin::Result<()> {
        match self {
            Self::List { json } => Ok(print_overlays(&Overlay::list()?, json)?),
            Self::Diff { name, paths, patch: true, .. } => {
                print_patch(&Overlay::open(&name)?, &paths)
            }
            Self::Diff { name, paths, json, .. } => {
                Ok(print_diff(&Overlay::open(&name)?.diff_paths(&paths)?, json)?)
            }
            Self::Apply { name, paths, exclude, allow, force, json } => {
                let options = ApplyOptions { paths, exclude, allow, force };
                let applied = Overlay::open(&name)?.apply(&options)?;
                collect_garbage();
                Ok(print_diff(&applied, json)?)
            }
            Self::Undo { name, force } => Overlay::open(&name)?.undo(force),
            Self::Discard { name } => Overlay::open(&name)?.discard(),
            Self::Snapshot { name, tag, delete: false } => Overlay::open(&name)?.snapshot(&tag),
            Self::Snapshot { name, tag, delete: true } => {
                Overlay::open(&name)?.remove_snapshot(&tag).map(|()| collect_garbage())
            }
            Self::Restore { name, tag } => {
                Overlay::open(&name)?.restore(&tag).map(|()| collect_garbage())
            }
            Self::Fork { name, new_name } => Overlay::open(&name)?.fork(&new_name).map(drop),
        }
    }
}

/// The operation has succeeded, so a failure here is only a warning.
fn collect_garbage() {
    if let Err(error) = Overlay::collect_garbage() {
        print::print_note(format_args!("warning: cannot delete unused layers: {error}"));
    }
}

/// Prints `value`, with every character that could affect a terminal as a JSON escape.
fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    let mut text = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        if matches!(character, '\n' | ' '..='~') || !escape_control_characters(character).is_ascii()
        {
            text.push(character);
        } else {
            text += &format!("\\u{:04x}", u32::from(character));
        }
    }
    print::write_stdout(&(text + "\n"))
}

fn print_diff(diff: &Diff, json: bool) -> io::Result<()> {
    if json {
        return print_json(diff);
    }
    print::write_stdout(&diff.format_summary(&std::env::current_dir().unwrap_or_default()))
}

fn print_overlays(overlays: &[OverlayInfo], json: bool) -> io::Result<()> {
    let list_trees = |info: &OverlayInfo| {
        Vec::from_iter(info.trees.iter().map(|tree| tree.to_string_lossy().into_owned()))
    };
    if json {
        return print_json(&Value::from_iter(overlays.iter().map(|info| {
            json!({
                "name": info.name,
                "trees": list_trees(info),
                "snapshots": info.snapshots,
                "is_in_use": info.is_in_use,
            })
        })));
    }
    let width = overlays.iter().map(|info| info.name.len()).fold(4, usize::max);
    let mut text = format!("{:width$}  STATE   SNAPSHOTS  DIRECTORIES\n", "NAME");
    for info in overlays {
        let state = if info.is_in_use { "in use" } else { "idle" };
        let trees = escape_control_characters(list_trees(info).join(" "));
        text += &format!("{:width$}  {state:6}  {:>9}  {trees}\n", info.name, info.snapshots.len());
    }
    print::write_stdout(&text)
}

fn print_patch(overlay: &Overlay, paths: &[PathBuf]) -> ravelin::Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    if io::stdout().is_terminal() {
        overlay
            .write_patch(paths, &mut EscapingWriter { output: &mut output, line: Vec::new() })?;
    } else {
        overlay.write_patch(paths, &mut output)?;
    }
    output.flush()?;
    // A patch starts from the host's current file, so `git apply` cannot detect these.
    for change in overlay.diff_paths(paths)?.changes {
        if change.has_conflict && !change.path.iter().any(|name| name == ".git") {
            print::print_note(format_args!(
                "warning: conflict: the patch reverts the host's change to {:?}",
                change.path
            ));
        }
    }
    Ok(())
}

/// Escapes every control character but tabs and line feeds. Its input must end with a line feed.
struct EscapingWriter<'a> {
    output: &'a mut dyn Write,
    line: Vec<u8>,
}

impl Write for EscapingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for byte in bytes {
            if matches!(byte, b'\t' | b'\n') {
                let text = escape_control_characters(String::from_utf8_lossy(&self.line));
                write!(self.output, "{text}{}", char::from(*byte))?;
                self.line.clear();
            } else {
                self.line.push(*byte);
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
