//! Searches for programs on a `PATH`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

/// Returns the absolute directories of this process's `PATH`, in order.
pub fn list_search_directories() -> Vec<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&search_path).filter(|directory| directory.is_absolute()).collect()
}

pub fn is_executable_file(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// Returns each executable file named `program` in `directories`, in order.
pub fn find_executables(directories: &[PathBuf], program: &OsStr) -> impl Iterator<Item = PathBuf> {
    let candidates = directories.iter().map(move |directory| directory.join(program));
    candidates.filter(|candidate| is_executable_file(candidate))
}
