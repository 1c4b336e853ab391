//! Lists directories.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Returns the subdirectories of `directory`, whose `metadata` is given, that have a name that
/// `is_selected`. Follows no symlink in it, and omits each mount that could block or that has no
/// ordinary files.
pub fn list_subdirectories(
    directory: &Path,
    metadata: &Metadata,
    is_selected: fn(&OsStr) -> bool,
) -> io::Result<Vec<PathBuf>> {
    // Where a link count is kept, each subdirectory adds one to these two.
    if metadata.nlink() == 2 {
        return Ok(Vec::new());
    }
    let entries = directory.read_dir()?.flatten();
    let subdirectories = entries
        .filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_dir()))
        .filter(|entry| is_selected(&entry.file_name()));
    Ok(subdirectories.map(|entry| entry.path()).filter(|path| !is_special_mount(path)).collect())
}

#[cfg(target_os = "linux")]
fn is_special_mount(directory: &Path) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
    const TYPE_PREFIXES: [&str; 9] =
        ["9p", "autofs", "ceph", "cifs", "fuse", "nfs", "proc", "smb", "sysfs"];
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW;
    let Ok(status) = statx(CWD, directory, flags, StatxFlags::empty()) else { return false };
    if !status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
        return false;
    }
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    let id = format!("{} ", status.stx_mnt_id);
    let table = String::from_utf8_lossy(&table);
    let description =
        table.lines().find(|line| line.starts_with(&id)).and_then(|line| line.split_once(" - "));
    description.is_some_and(|(_, filesystem)| {
        TYPE_PREFIXES.iter().any(|prefix| filesystem.starts_with(prefix))
    })
}

#[cfg(not(target_os = "linux"))]
fn is_special_mount(_: &Path) -> bool {
    false
}
