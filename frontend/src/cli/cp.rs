//! `ravelin cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use ravelin::{Error, FileType, Files, Session};

use crate::exit_code::ExitCode;
use crate::print;

/// Copy a file or a directory into or out of a session
///
/// NAME:PATH is a path inside the session NAME. If DESTINATION is a directory, the copy is created
/// in it. A SOURCE that ends in /. copies the directory's contents. Exits 1 if a file could not be
/// copied.
#[derive(clap::Args)]
pub struct Args {
    /// PATH or NAME:PATH
    source: OsString,
    /// PATH or NAME:PATH
    destination: OsString,
}

/// Splits `NAME:PATH`. As for scp, a slash before the first colon makes it a path of the host.
fn parse_session_path(argument: &OsStr) -> Option<(Files, &Path)> {
    let bytes = argument.as_bytes();
    let (name, path) = bytes.split_at(bytes.iter().position(|byte| *byte == b':')?);
    let name = str::from_utf8(name).ok().filter(|name| !name.is_empty() && !name.contains('/'))?;
    let path = if path == b":" { b"." } else { &path[1..] };
    Some((Session::open(name).files(), Path::new(OsStr::from_bytes(path))))
}

/// Returns the path of the copy of `source`. `is_directory` describes `destination`.
fn select_copy_path(source: &Path, destination: &Path, is_directory: bool) -> PathBuf {
    let ends_with = |path: &Path, suffix: &[u8]| path.as_os_str().as_bytes().ends_with(suffix);
    match source.file_name() {
        Some(name)
            if !ends_with(source, b"/.") && (is_directory || ends_with(destination, b"/")) =>
        {
            destination.join(name)
        }
        _ => destination.into(),
    }
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let result = match (parse_session_path(&self.source), parse_session_path(&self.destination))
        {
            (None, Some((files, destination))) => {
                let source = Path::new(&self.source);
                let is_directory = files
                    .stat(destination)
                    .is_ok_and(|metadata| metadata.file_type == FileType::Directory);
                files.copy_in(source, select_copy_path(source, destination, is_directory))
            }
            (Some((files, source)), None) => {
                let destination = Path::new(&self.destination);
                ensure!(
                    !destination.is_symlink(),
                    "{destination:?} is a symlink, which a command could have created: to copy \
                     into its target, add a trailing slash"
                );
                files.copy_out(source, select_copy_path(source, destination, destination.is_dir()))
            }
            _ => bail!(
                "exactly one of SOURCE and DESTINATION must be NAME:PATH. For a file of the host \
                 with a colon in its name, write ./FILE"
            ),
        };
        match result {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(Error::File(error)) => {
                print::print_note(format_args!("cannot copy {error}"));
                Ok(ExitCode::FAILURE)
            }
            Err(error) => Err(error.into()),
        }
    }
}
