//! Parses paths under `/proc`, and the paths that its magic links report.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The suffix that the kernel appends to the path of an unlinked file.
const DELETED_SUFFIX: &[u8] = b" (deleted)";

/// Returns `path` without its ` (deleted)` suffix, or `None` if it has none.
pub fn strip_deleted_suffix(path: &Path) -> Option<&Path> {
    let stripped = path.as_os_str().as_bytes().strip_suffix(DELETED_SUFFIX)?;
    Some(Path::new(OsStr::from_bytes(stripped)))
}

pub fn is_in_proc(path: &Path) -> bool {
    let suffix = path.as_os_str().as_bytes().strip_prefix(b"/proc");
    matches!(suffix, Some([] | [b'/', ..]))
}

/// Returns the id of the process whose directory in `/proc` contains `path`.
pub fn parse_process_id(path: &Path) -> Option<i32> {
    path.strip_prefix("/proc").ok()?.iter().next()?.to_str()?.parse().ok()
}

/// Returns the id of the thread that `path` describes, if it is the `/proc` file `file_name`. A
/// ` (deleted)` suffix is ignored, since another process may have reused the id.
pub fn parse_thread_id(path: &Path, file_name: &str) -> Option<i32> {
    let path = strip_deleted_suffix(path).unwrap_or(path);
    if !is_in_proc(path) || path.file_name()? != file_name {
        return None;
    }
    path.parent()?.file_name()?.to_str()?.parse().ok()
}
