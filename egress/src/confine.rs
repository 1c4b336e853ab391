//! The restrictions that egress applies to itself before it reads any input.

use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    Scope, path_beneath_rules,
};
use ravelin_proto::egress::SYSTEM_BUNDLE_PATHS;
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, chdir, getrlimit, set_dumpable_behavior, setrlimit,
};
use rustix::thread::set_no_new_privs;

use crate::seccomp::install_filter;

/// The host's resolver loads its configuration and its modules from these.
const READABLE_DIRECTORIES: [&str; 6] =
    ["/etc", "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/nix/store"];
const RESOLV_CONF: &str = "/etc/resolv.conf";

/// Where `/etc/resolv.conf` may be repointed while the service runs. Landlock cannot grant a
/// directory that does not exist yet, and the service's uid can read only public files there.
pub const SERVICE_RESOLVER_DIRECTORIES: &[&str] = &["/run", "/mnt/wsl"];
/// The same for a process with the caller's uid, which has private files under `/run`.
pub const CALLER_RESOLVER_DIRECTORIES: &[&str] = &[
    "/run/systemd/resolve",
    "/run/NetworkManager",
    "/run/resolvconf",
    "/run/netconfig",
    "/run/connman",
    "/mnt/wsl",
];

/// Returns the target of `/etc/resolv.conf` if this process is denied access to it.
pub fn find_unreadable_resolver_config() -> Option<PathBuf> {
    let error = std::fs::File::open(RESOLV_CONF).err()?;
    let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
    Path::new(RESOLV_CONF).canonicalize().ok().filter(|_| is_denied)
}

#[derive(Debug, thiserror::Error)]
pub enum ConfineError {
    #[error("cannot set the attributes of this process: {0}")]
    Attributes(#[from] Errno),
    #[error("cannot apply Landlock: {0}")]
    Landlock(#[from] RulesetError),
    #[error("cannot install the seccomp filter: {0}")]
    Seccomp(#[from] seccompiler::Error),
}

/// Applies Landlock and seccomp to this process. Call it before any thread starts.
pub fn confine_process(resolver_directories: &[&str]) -> Result<(), ConfineError> {
    chdir("/")?;
    set_no_new_privs(true)?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    if apply_landlock(resolver_directories)? == RulesetStatus::NotEnforced {
        eprintln!("ravelin-egress: this kernel has no Landlock, so only permissions protect files");
    }
    Ok(install_filter()?)
}

fn apply_landlock(resolver_directories: &[&str]) -> Result<RulesetStatus, RulesetError> {
    // These may be symlinks to files outside /etc, which their owners replace by renaming.
    let symlink_targets = [RESOLV_CONF, "/etc/hosts"].into_iter().chain(SYSTEM_BUNDLE_PATHS);
    let symlink_targets = symlink_targets.filter_map(|path| {
        let file = Path::new(path).canonicalize().ok()?;
        let directory = file.parent().filter(|directory| *directory != Path::new("/"));
        Some(directory.unwrap_or(&file).to_owned())
    });
    let readable = READABLE_DIRECTORIES
        .iter()
        .chain(resolver_directories)
        .map(PathBuf::from)
        .chain(symlink_targets);
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))?
        .scope(Scope::Signal)?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::ReadFile))?
        .restrict_self()?;
    Ok(status.ruleset)
}
