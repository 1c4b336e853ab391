//! What a command can see with no grant. Every backend, the broker and `explain` use these lists.

use std::path::{Path, PathBuf};

use crate::host::HostFilesystem;
use crate::plan::{PathEntry, PathSource, Permission};

/// Programs and libraries. On most hosts `/bin` and `/lib*` are symlinks into `/usr`. On NixOS and
/// Guix they lead into the store, which every user can read.
pub const PROGRAM_DIRECTORIES: &[&str] =
    &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store", "/gnu/store"];
/// The system profile of NixOS and Guix, a symlink into the store.
const SYSTEM_PROFILE: &str = "/run/current-system";
/// The parts of `/sys` that describe CPUs, caches and NUMA nodes.
const TOPOLOGY_DIRECTORIES: &[&str] = &["/sys/devices/system/cpu", "/sys/devices/system/node"];
/// The directories that an image does not provide.
pub const KERNEL_DIRECTORIES: [&str; 3] = ["/dev", "/proc", "/sys"];
pub const ETC_DIRECTORY: &str = "/etc";
pub const RESOLV_CONF: &str = "/etc/resolv.conf";

const DEVICES: &[&str] =
    &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// The world-writable directories that are private to a sandbox with mounts.
pub const TEMPORARY_DIRECTORIES: &[&str] = &["/tmp", "/var/tmp", "/run", "/dev/shm"];

/// What a sandbox without mounts may read as well. `resolv.conf` is often a symlink out of `/etc`.
const UNMOUNTED_PATHS: &[&str] = &["/proc", RESOLV_CONF];

/// The entries of `/etc` that contain no secret.
#[rustfmt::skip]
const PUBLIC_ETC_ENTRIES: &[&str] = &[
    "alternatives", "bash.bashrc", "bashrc", "ca-certificates", "crypto-policies", "debian_version",
    "fonts", "gai.conf", "gitconfig", "group", "host.conf", "hosts", "inputrc", "ld.so.cache",
    "localtime", "maven/logging", "maven/m2.conf", "mime.types", "nsswitch.conf", "os-release",
    "passwd", "perl", "pki/ca-trust", "pki/tls/certs", "pki/tls/openssl.cnf", "profile",
    "profile.d", "protocols", "resolv.conf", "services", "shells", "ssh/ssh_config",
    "ssh/ssh_config.d", "ssl/cert.pem", "ssl/certs", "ssl/openssl.cnf", "static", "terminfo",
    "timezone", "vim",
];
/// Prefixes of more such entries, whose names end in a version.
const PUBLIC_ETC_PREFIXES: &[&str] = &["java", "python"];

fn create_entry(path: impl Into<PathBuf>, permission: Permission, source: PathSource) -> PathEntry {
    PathEntry { path: path.into(), permission, source }
}

/// Lists the entries that depend on no request, so that the helper can mount them in advance.
pub fn list_base_entries(has_mounts: bool) -> Vec<PathEntry> {
    let mut entries = Vec::with_capacity(32);
    let mut add_entries = |paths: &[&str], permission, source| {
        entries.extend(paths.iter().map(|path| create_entry(path, permission, source)));
    };
    add_entries(PROGRAM_DIRECTORIES, Permission::Read, PathSource::System);
    add_entries(TOPOLOGY_DIRECTORIES, Permission::Read, PathSource::System);
    add_entries(DEVICES, Permission::Device, PathSource::System);
    if has_mounts {
        add_entries(&["/dev/pts"], Permission::Device, PathSource::Devpts);
        add_entries(&["/proc"], Permission::Read, PathSource::Procfs);
        add_entries(TEMPORARY_DIRECTORIES, Permission::Write, PathSource::Private { mode: 0o1777 });
        add_entries(&[SYSTEM_PROFILE], Permission::Read, PathSource::System);
    } else {
        // `/dev/pts` has the user's other terminals, so only the broker can open a slave.
        add_entries(&["/dev/ptmx"], Permission::Device, PathSource::System);
        add_entries(UNMOUNTED_PATHS, Permission::Read, PathSource::System);
    }
    entries
}

/// Lists the entries that replace the base entries in a sandbox with an image.
pub(crate) fn list_image_entries() -> Vec<PathEntry> {
    let root = create_entry("/", Permission::Write, PathSource::Private { mode: 0o755 });
    let is_kept = |entry: &PathEntry| {
        KERNEL_DIRECTORIES.iter().any(|directory| entry.path.starts_with(directory))
    };
    [root].into_iter().chain(list_base_entries(true).into_iter().filter(is_kept)).collect()
}

/// Returns the entry for all of `/etc`.
pub fn create_etc_entry() -> PathEntry {
    create_entry(ETC_DIRECTORY, Permission::Read, PathSource::System)
}

/// Lists the entries for the public parts of `/etc`, some of which a host may lack.
pub(crate) fn list_public_etc_entries(host: &dyn HostFilesystem) -> Vec<PathEntry> {
    let etc = Path::new(ETC_DIRECTORY);
    let has_public_prefix = |path: &PathBuf| {
        let file_name = path.file_name().unwrap_or_default().as_encoded_bytes();
        PUBLIC_ETC_PREFIXES.iter().any(|prefix| file_name.starts_with(prefix.as_bytes()))
    };
    let versioned =
        host.list_directory(etc).unwrap_or_default().into_iter().filter(has_public_prefix);
    let paths = PUBLIC_ETC_ENTRIES.iter().map(|name| etc.join(name)).chain(versioned);
    paths.map(|path| create_entry(path, Permission::Read, PathSource::System)).collect()
}

/// Lists the directories that contain the system's files in any sandbox.
pub fn list_system_directories() -> impl Iterator<Item = &'static Path> {
    let others = &[ETC_DIRECTORY, SYSTEM_PROFILE, "/dev", "/proc"];
    PROGRAM_DIRECTORIES.iter().chain(TOPOLOGY_DIRECTORIES).chain(others).map(Path::new)
}

pub fn is_system_path(path: &Path) -> bool {
    list_system_directories().any(|directory| path.starts_with(directory))
}
