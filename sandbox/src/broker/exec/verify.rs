//! Verifies a new program before its first instruction, in case its path changed after the check.
//!
//! The kernel gives a program three things from the files that it read: a binary's mappings, the
//! arguments in a script's `#!` line, and for `binfmt_misc` a descriptor. None may come from a
//! denied file.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::read_symlink;
use ravelin_sys::procfs;
use rustix::fs::CWD;
use rustix::io::Result;

use super::arguments::ExpectedArguments;
use crate::broker::checker::AccessChecker;

/// Parses the address range in a line of `maps`.
fn parse_address_range(line: &[u8]) -> Option<Range<usize>> {
    let parse_hex = |digits| usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let mut bounds = line.split(|byte| b"- ".contains(byte)).map(parse_hex);
    Some(bounds.next()??..bounds.next()??)
}

/// Returns the path of the file in a line of `maps`, or `None` for an anonymous mapping.
fn get_mapped_path(process_id: i32, line: &[u8]) -> Option<Result<PathBuf>> {
    let path = &line[line.iter().position(|byte| *byte == b'/')?..];
    if !path.contains(&b'\\') {
        return Some(Ok(OsStr::from_bytes(path).into()));
    }
    // `maps` escapes a newline but not a backslash, so this path is ambiguous.
    let Range { start, end } = parse_address_range(line).unwrap_or_default();
    Some(read_symlink(CWD, format!("/proc/{process_id}/map_files/{start:x}-{end:x}")))
}

fn find_auxv_value(auxv: &[u8], key: libc::c_ulong) -> Option<usize> {
    let mut numbers = auxv.as_chunks().0.iter().copied().map(usize::from_ne_bytes);
    let mut entries = std::iter::from_fn(|| numbers.next().zip(numbers.next()));
    entries.find(|(entry_key, _)| *entry_key == key as usize).map(|(_, value)| value)
}

/// Whether `process_id`, which has stopped after `execve`, contains nothing from a denied file.
pub fn verify_exec(checker: &AccessChecker, process_id: i32, expected: &ExpectedArguments) -> bool {
    let [Ok(maps), Ok(auxv)] =
        ["maps", "auxv"].map(|file_name| procfs::read_file(process_id, file_name))
    else {
        return false;
    };
    let list_mappings = || maps.split(|byte| *byte == b'\n');
    // The arguments lie between these addresses. A program mapped over some would hide them.
    let argument_bounds =
        [libc::AT_RANDOM, libc::AT_EXECFN].map(|key| find_auxv_value(&auxv, key).unwrap_or(0));
    let has_intact_arguments = list_mappings()
        .flat_map(parse_address_range)
        .any(|range| argument_bounds.iter().all(|address| range.contains(address)));
    let exec_fd_path = find_auxv_value(&auxv, libc::AT_EXECFD)
        .map(|fd| read_symlink(CWD, format!("/proc/{process_id}/fd/{fd}")));
    let mapped_paths = list_mappings().filter_map(|line| get_mapped_path(process_id, line));
    let mut paths = Vec::from_iter(mapped_paths.chain(exec_fd_path));
    paths.dedup();
    let is_allowed = |path| {
        let path = checker.select_checked_path(path);
        checker.check_access(Operation::Execute, &path, Access::Read).is_ok()
    };
    has_intact_arguments
        && paths.into_iter().all(|path| path.is_ok_and(is_allowed))
        && expected.matches_process(process_id)
}
