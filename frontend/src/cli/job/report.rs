//! `--report`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ravelin::Report;
use rustix::fs::{Access, AtFlags, Mode, OFlags, accessat, fstat, open, openat, stat, unlinkat};

/// The destination of a report. It is written with the caller's privileges, possibly in a directory
/// that the command can write, so a symlink or hard link at its path is never followed.
pub enum ReportDestination {
    /// Such as `/dev/fd/3`.
    Stream(File),
    File {
        directory: OwnedFd,
        name: OsString,
        /// The directory's path, which must still resolve to `directory` after the run.
        parent: PathBuf,
    },
}

impl ReportDestination {
    /// Validates `path` before the command runs, without creating a file that the command could
    /// see.
    pub fn open(path: &Path) -> Result<Self> {
        Self::try_open(path).with_context(|| format!("cannot write the report {path:?}"))
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let inherited = match path.to_str() {
            Some("-" | "/dev/stdout" | "/dev/fd/1") => Some(rustix::stdio::stdout()),
            Some("/dev/stderr" | "/dev/fd/2") => Some(rustix::stdio::stderr()),
            _ => None,
        };
        if let Some(stream) = inherited {
            return Ok(Self::Stream(stream.try_clone_to_owned()?.into()));
        }
        let parent =
            path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        if ["/dev", "/dev/fd", "/proc/self/fd"].map(Path::new).contains(&parent) {
            return File::options().append(true).open(path).map(Self::Stream);
        }
        let name =
            path.file_name().filter(|_| !path.is_dir()).ok_or(io::ErrorKind::IsADirectory)?;
        let directory =
            open(parent, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        // A stale report must not be mistaken for this run's.
        if truncate_existing(&directory, name).is_none() {
            accessat(&directory, ".", Access::WRITE_OK, AtFlags::empty())?;
        }
        Ok(Self::File { directory, name: name.into(), parent: parent.into() })
    }

    pub fn write(self, report: &Report) -> Result<()> {
        let report = serde_json::to_value(report)?;
        let file = match self {
            Self::Stream(stream) => Ok(stream),
            Self::File { directory, name, parent } => {
                let [opened_inode, current_inode] = [fstat(&directory), stat(&parent)]
                    .map(|result| result.map(|stat| (stat.st_dev, stat.st_ino)));
                ensure!(
                    opened_inode == current_inode,
                    "cannot write the report: {parent:?} was replaced during the run, so trust no report in it"
                );
                truncate_existing(&directory, &name)
                    .map_or_else(|| recreate_file(&directory, &name), Ok)
            }
        };
        let written = file.and_then(|mut file| file.write_all(format!("{report}\n").as_bytes()));
        written.context("cannot write the report")
    }
}

/// Opens and truncates `name` if it is a regular file with one link. The inode is kept because the
/// caller may have it open.
fn truncate_existing(directory: &OwnedFd, name: &OsStr) -> Option<File> {
    let flags =
        OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(openat(directory, name, flags, Mode::empty()).ok()?);
    let is_single_link =
        file.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.nlink() == 1);
    (is_single_link && file.set_len(0).is_ok()).then_some(file)
}

fn recreate_file(directory: &OwnedFd, name: &OsStr) -> io::Result<File> {
    // If this fails, the exclusive create reports the error.
    let _ = unlinkat(directory, name, AtFlags::empty());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat(directory, name, flags, Mode::from_raw_mode(0o666))?.into())
}
