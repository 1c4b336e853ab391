//! The directories that are never the default workspace.

use std::path::Path;

/// System directories whose subdirectories may be projects, such as `/usr/src/app`, `/opt/NAME` and
/// `/var/lib/NAME`.
#[rustfmt::skip]
const PARENT_DIRECTORIES: &[&str] = &[
    "/dev/shm", "/home", "/nix", "/opt", "/root", "/run", "/run/media", "/run/user", "/usr",
    "/usr/local", "/usr/local/src", "/usr/src", "/var", "/var/cache", "/var/lib", "/var/local",
    "/var/opt",
];

/// System directories whose subdirectories are system directories too.
#[rustfmt::skip]
const SYSTEM_TREES: &[&str] = &[
    "/bin", "/boot", "/dev", "/efi", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store",
    "/nix/var", "/proc", "/run/dbus", "/run/lock", "/run/systemd", "/run/udev", "/sbin", "/snap",
    "/sys", "/usr/src/kernels", "/var/backups", "/var/cache/apt", "/var/lib/apt", "/var/lib/dpkg",
    "/var/lib/ravelin", "/var/lib/rpm", "/var/lib/systemd", "/var/log", "/var/mail", "/var/spool",
];

/// Each of `PREFIX_SUBDIRECTORIES` in each of these is a system tree.
const INSTALL_PREFIXES: &[&str] = &["/usr", "/usr/local"];
#[rustfmt::skip]
const PREFIX_SUBDIRECTORIES: &[&str] = &[
    "bin", "etc", "games", "include", "lib", "lib32", "lib64", "libexec", "libx32", "man", "sbin",
    "share",
];

/// Whether `directory`, an absolute path with no symlink in it, belongs to the operating system.
pub fn is_system_directory(directory: &Path) -> bool {
    // `/run/user/UID` contains the user's systemd units and sockets.
    if PARENT_DIRECTORIES.iter().any(|parent| directory == Path::new(parent))
        || directory.parent() == Some(Path::new("/run/user"))
    {
        return true;
    }
    if directory.starts_with("/dev/shm") {
        return false;
    }
    let is_in_prefix = |prefix: &&str| {
        let Ok(relative_path) = directory.strip_prefix(prefix) else { return false };
        PREFIX_SUBDIRECTORIES.iter().any(|name| relative_path.starts_with(name))
    };
    SYSTEM_TREES.iter().any(|tree| directory.starts_with(tree))
        || INSTALL_PREFIXES.iter().any(is_in_prefix)
}
