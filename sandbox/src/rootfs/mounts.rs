//! Creates file systems and mount namespaces. Only [`list_mount_points`] allocates.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use ravelin_policy::plan::Permission;
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::mount::{attach, remount_read_only};
use ravelin_sys::namespace::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::io::Result;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, UnmountFlags,
};

/// Returns the attributes of a mount at `path`. Devices work only under `/dev`.
pub fn get_attributes(path: &Path, permission: Permission) -> u64 {
    let devices = if path.starts_with("/dev") { 0 } else { MOUNT_ATTR_NODEV };
    MOUNT_ATTR_NOSUID
        | devices
        | if permission == Permission::Write { 0 } else { MOUNT_ATTR_RDONLY }
}

/// Lists the mount points of this namespace whose line in `mountinfo` passes `is_selected`.
pub fn list_mount_points(is_selected: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    const ESCAPES: [(&str, &str); 4] =
        [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", r"\")];
    let table = ravelin_sys::procfs::read_file("self", "mountinfo")?;
    let table = String::from_utf8_lossy(&table);
    let unescape = |field: &str| {
        let replace =
            |path: String, (escape, character): &(&str, &str)| path.replace(escape, character);
        PathBuf::from(ESCAPES.iter().fold(field.to_owned(), replace))
    };
    let lines = table.lines().filter(|line| is_selected(line));
    Ok(lines.filter_map(|line| line.split(' ').nth(4)).map(unescape).collect())
}

/// Creates a detached mount of a new file system.
fn create_mount<'a>(
    filesystem_type: &CStr,
    options: impl IntoIterator<Item = (&'a CStr, &'a CStr)>,
    attributes: MountAttrFlags,
) -> Result<OwnedFd> {
    let context = mount::fsopen(filesystem_type, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        mount::fsconfig_set_string(&context, key, value)?;
    }
    mount::fsconfig_create(&context)?;
    mount::fsmount(
        context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        attributes | MountAttrFlags::MOUNT_ATTR_NOSUID,
    )
}

pub fn create_tmpfs(options: &[(&CStr, CString)]) -> Result<OwnedFd> {
    let options = options.iter().map(|(key, value)| (*key, value.as_c_str()));
    create_mount(c"tmpfs", options.chain([(c"mode", c"755")]), MountAttrFlags::MOUNT_ATTR_NODEV)
}

/// Creates a `/proc` for this pid namespace, in which the non-dumpable supervisors are hidden.
pub fn create_procfs() -> Result<OwnedFd> {
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC
        | MountAttrFlags::MOUNT_ATTR_RDONLY;
    create_mount(c"proc", [(c"hidepid", c"ptraceable")], attributes)
}

/// Creates a `devpts` instance. Terminals count towards a host-wide limit, so it has one of its own.
pub fn create_devpts() -> Result<OwnedFd> {
    let options = [(c"ptmxmode", c"666"), (c"mode", c"600"), (c"max", c"256")];
    create_mount(c"devpts", options, MountAttrFlags::MOUNT_ATTR_NOEXEC)
}

/// Attaches `root` over `/`. Absolute paths still start from the old root.
pub fn attach_over_root(root: BorrowedFd) -> Result<()> {
    attach(root, open_path_no_symlinks(CWD, c"/")?.as_fd())
}

/// Attaches `root` where no path of a request can resolve to. Over `/`, a symlink's `..` could.
pub fn attach_out_of_reach(root: BorrowedFd) -> Result<()> {
    attach(root, open_path_no_symlinks(CWD, c"/proc/fs")?.as_fd())
}

/// Makes `root` the root of this mount namespace, and detaches the old one.
pub fn pivot_root(root: BorrowedFd) -> Result<()> {
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(c".", c".")?;
    mount::unmount(c".", UnmountFlags::DETACH)
}

/// Moves this process into a new mount namespace that has only an empty root directory.
pub fn enter_empty_namespace() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let root = create_tmpfs(&[])?;
    remount_read_only(root.as_fd())?;
    attach_over_root(root.as_fd())?;
    pivot_root(root.as_fd())
}
