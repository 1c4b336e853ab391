//! Detects a denied script's `#!` line in the arguments of a new program.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ravelin_sys::procfs::{Stat, Status};
use rustix::fs::{self, MemfdFlags, SeekFrom};
use rustix::io::{Errno, Result};

use super::lock::ExecLock;

/// The longest chain of scripts and interpreters that the kernel executes.
pub const MAX_EXEC_DEPTH: usize = 6;
/// The number of bytes that the kernel reads for a `#!` line.
pub const SHEBANG_BUFFER_SIZE: usize = 256;
/// The number of a program's first arguments that can come from `#!` lines.
pub const MAX_SHEBANG_ARGUMENTS: usize = 2 * (MAX_EXEC_DEPTH - 1);

pub fn is_blank(byte: &u8) -> bool {
    b" \t".contains(byte)
}

fn trim_blanks(bytes: &[u8]) -> &[u8] {
    let end = bytes.iter().rposition(|byte| !is_blank(byte)).map_or(0, |last| last + 1);
    &bytes[bytes.iter().position(|byte| !is_blank(byte)).unwrap_or(0)..end]
}

/// The strings that a program's arguments may start with: those passed to `execve`, and those of
/// the `#!` lines that were checked.
pub struct ExpectedArguments(Vec<Vec<u8>>);

impl ExpectedArguments {
    pub fn new<'a>(program_path: &'a [u8], arguments: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut expected = Self(Vec::new());
        for argument in arguments.take(MAX_SHEBANG_ARGUMENTS).chain([program_path]) {
            expected.insert(argument);
        }
        expected
    }

    pub fn insert(&mut self, argument: &[u8]) {
        if argument.len() < SHEBANG_BUFFER_SIZE {
            self.0.push(trim_blanks(argument).into());
        }
    }

    /// Whether no argument of `process_id` could have come from a denied script.
    pub fn matches_process(&self, process_id: i32) -> bool {
        let Some(cmdline) = read_cmdline_prefix(process_id) else { return false };
        let arguments = cmdline
            .split_inclusive(|byte| *byte == 0)
            .flat_map(|argument| argument.strip_suffix(b"\0"));
        // `binfmt_misc` inserts the paths of programs, and the first argument is one in any case.
        let is_program = |path: &Path| {
            path.is_absolute() && path.is_file() && fs::access(path, fs::Access::EXEC_OK).is_ok()
        };
        arguments
            .take(MAX_SHEBANG_ARGUMENTS)
            .skip(1)
            .filter(|argument| argument.len() < SHEBANG_BUFFER_SIZE)
            .map(trim_blanks)
            .all(|argument| {
                self.0.iter().any(|expected| expected == argument)
                    || is_program(OsStr::from_bytes(argument).as_ref())
            })
    }
}

/// Reads as much of the command line of `process_id` as `#!` lines can fill.
fn read_cmdline_prefix(process_id: i32) -> Option<Vec<u8>> {
    const MAX_LENGTH: usize = MAX_SHEBANG_ARGUMENTS * SHEBANG_BUFFER_SIZE;
    let mut prefix = Vec::with_capacity(MAX_LENGTH);
    let file = File::open(format!("/proc/{process_id}/cmdline")).ok()?;
    file.take(MAX_LENGTH as u64).read_to_end(&mut prefix).ok().map(|_| prefix)
}

/// Whether the process of `thread_id` could be between an `execve` and its verification.
fn may_be_unverified(thread_id: i32) -> Result<bool> {
    let status = Status::read(thread_id)?;
    let process_id = status.get_process_id()?;
    let tracer_id = status.get_number("TracerPid", 10)? as i32;
    // A process in a nested pid namespace has several ids, and its lock is on another `/proc`.
    let is_nested = status.get_number("NSpid", 10).is_err();
    Ok(tracer_id != 0 && (is_nested || ExecLock::is_acquired(tracer_id)?)
        || ExecLock::is_acquired(process_id)?)
}

/// Copies `proc_file`, the `cmdline` or `environ` of `thread_id`, to a memfd. The original could
/// show the `#!` line of a denied script until its process is killed. The copy is empty during an
/// `execve`, as the original is during part of one.
pub fn snapshot_arguments(thread_id: i32, proc_file: OwnedFd) -> Result<OwnedFd> {
    let mut proc_file = File::from(proc_file);
    let mut contents = Vec::new();
    let mut snapshot = File::from(fs::memfd_create(c"cmdline", MemfdFlags::CLOEXEC)?);
    // The order matters: a process is locked from before its `execve` until it is verified or dead.
    let is_verified = proc_file.read_to_end(&mut contents).is_ok()
        && may_be_unverified(thread_id) == Ok(false)
        && Stat::read(thread_id).is_ok_and(|stat| stat.state != 'Z')
        && rustix::io::pread(&proc_file, &mut [0], 0) == Ok(1);
    if is_verified {
        snapshot.write_all(&contents).map_err(|_| Errno::NOMEM)?;
    }
    fs::seek(&snapshot, SeekFrom::Start(0)).map(|_| snapshot.into())
}
