//! Checks a program, and the interpreters that its `#!` line leads to, before `execve`.

use std::ffi::{CStr, OsStr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ravelin_policy::host::HostFilesystem;
use ravelin_proto::denial::Operation;
use ravelin_proto::request::{Access, CStringList};
use ravelin_sys::file::format_proc_fd_path;
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::arguments::{ExpectedArguments, MAX_EXEC_DEPTH, SHEBANG_BUFFER_SIZE, is_blank};
use crate::broker::checker::AccessChecker;
use crate::host::LocalFilesystem;

/// Returns the interpreter in the `#!` line of the `O_PATH` descriptor `file`, and adds that line's
/// arguments to `expected`. Fails for an unreadable program, whose `#!` line the kernel could read.
pub fn read_interpreter(
    file: OwnedFd,
    expected: &mut ExpectedArguments,
) -> Result<Option<Vec<u8>>> {
    if !FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_file() {
        return Ok(None);
    }
    let path = format_proc_fd_path(file.as_fd());
    fs::access(&path, fs::Access::EXEC_OK)?;
    let program = fs::open(path, OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
    let mut buffer = [0; SHEBANG_BUFFER_SIZE];
    rustix::io::read(program, &mut buffer)?;
    Ok(buffer.strip_prefix(b"#!").and_then(|line| {
        let line = &line[line.iter().position(|byte| !is_blank(byte))?..];
        let (interpreter, tail) =
            line.split_at(line.iter().position(|byte| b" \t\n\0".contains(byte))?);
        expected.insert(interpreter);
        // The buffer's last byte is never part of the argument.
        expected.insert(tail[..tail.len() - 1].split(|byte| b"\n\0".contains(byte)).next()?);
        (!interpreter.is_empty()).then(|| interpreter.to_vec())
    }))
}

/// Checks that the supervisor may execute `path` for a command, as a symlink and as its target.
pub fn check_program(checker: &AccessChecker, path: &Path) -> Result<()> {
    let path = std::path::absolute(path).map_err(|_| Errno::NOENT)?;
    if let Some((directory, file_name)) = path.parent().zip(path.file_name()) {
        let entry_path = LocalFilesystem.resolve_or_keep(directory).join(file_name);
        checker.check_restrictions(Operation::Execute, &entry_path, Access::Read)?;
    }
    let resolved_path = LocalFilesystem.resolve_or_keep(&path);
    checker.check_access(Operation::Execute, &resolved_path, Access::Read).map(drop)
}

/// Checks each interpreter through which the kernel would execute a command's `program`.
pub fn check_interpreters(
    checker: &AccessChecker,
    program: &Path,
    arguments: &CStringList,
) -> Result<ExpectedArguments> {
    let mut expected = ExpectedArguments::new(
        program.as_os_str().as_bytes(),
        arguments.iter().map(CStr::to_bytes),
    );
    let open_path = |path: &Path| fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let mut file = open_path(program)?;
    for _ in 0..MAX_EXEC_DEPTH {
        let Some(interpreter) = read_interpreter(file, &mut expected)? else { return Ok(expected) };
        let interpreter = Path::new(OsStr::from_bytes(&interpreter));
        file = open_path(interpreter)?;
        check_program(checker, interpreter)?;
    }
    Err(Errno::LOOP)
}
