//! Opens a request's paths. From then on a grant is a descriptor, and its path is only what the
//! kernel reports for that descriptor.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use ravelin_policy::authorize::{PathAlias, ResolvedRequest};
use ravelin_policy::host::{HostFilesystem, is_normalized_absolute};
use ravelin_policy::limits::PathAccessMap;
use ravelin_proto::error::{Context, ErrorPath, InvalidRequest, RequestError, Step};
use ravelin_proto::limits::MAX_RULES;
use ravelin_proto::request::{Access, CallerFiles, FileId, PathRule, Request};
use ravelin_sys::file::{get_fd_path, open_path_no_symlinks};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, StatxFlags, makedev, statx,
};
use rustix::io::Errno;

use crate::host::LocalFilesystem;

/// The `O_PATH` descriptor of one granted path.
pub struct OpenedPath {
    pub fd: OwnedFd,
    pub stat: Stat,
    pub access: Access,
    pub origin: PathOrigin,
}

/// The mount that the descriptor of an [`OpenedPath`] is on.
#[derive(Clone, Copy, PartialEq)]
pub enum PathOrigin {
    Host,
    /// It is the root of a detached overlayfs mount.
    OverlayRoot,
    /// It is inside such a mount.
    Overlay,
}

impl OpenedPath {
    /// Returns its device and inode numbers.
    pub fn get_inode(&self) -> (u64, u64) {
        (self.stat.st_dev, self.stat.st_ino)
    }
}

/// Opens the paths of `request` with this process's credentials, in its mount namespace.
///
/// Returns the request with resolved paths, and a descriptor for each of them by index.
pub fn open_request(
    mut request: Request,
) -> Result<(ResolvedRequest, Vec<OpenedPath>), RequestError> {
    validate_request(&request)?;
    request.secrets.sort();
    request.secrets.dedup();
    let caller_files = request.caller_files.take();
    let mut opened_paths = BTreeMap::new();
    let mut aliases = Vec::new();
    let mut literal_grants = BTreeMap::new();
    for (index, rule) in std::mem::take(&mut request.paths).into_iter().enumerate() {
        let (path, opened) = open_grant(&rule)?;
        if caller_files.as_ref().is_some_and(|files| is_different_file(files, index, &opened)) {
            return Err(InvalidRequest::ForeignMountNamespace(ErrorPath::new(rule.path)).into());
        }
        if rule.path == path {
            let strongest = literal_grants.entry(rule.path).or_insert(rule.access);
            *strongest = rule.access.max(*strongest);
        } else {
            aliases.push(PathAlias { path: rule.path, target: path.clone() });
        }
        // A path that is granted for both reading and writing is writable.
        let key = (path, rule.access == Access::Socket);
        if opened_paths.get(&key).is_none_or(|earlier: &OpenedPath| earlier.access < rule.access) {
            opened_paths.insert(key, opened);
        }
    }
    let split_entry =
        |((path, _), opened): (_, OpenedPath)| (PathRule { path, access: opened.access }, opened);
    let (rules, opened_paths): (Vec<_>, _) = opened_paths.into_iter().map(split_entry).unzip();
    reject_untrusted_symlinks(&rules, &aliases, &literal_grants)?;
    request.paths = rules;
    Ok((ResolvedRequest { request, aliases }, opened_paths))
}

fn validate_request(request: &Request) -> Result<(), InvalidRequest> {
    let Request { paths, deny, protect, net, publish, secrets, .. } = request;
    let rule_counts =
        [paths.len(), deny.len(), protect.len(), net.len(), publish.len(), secrets.len()];
    if rule_counts.iter().any(|count| *count > MAX_RULES) {
        Err(InvalidRequest::TooManyRules)
    } else if request.shares_network() && !(publish.is_empty() && secrets.is_empty()) {
        Err(InvalidRequest::HostNetworkConflict)
    } else {
        Ok(())
    }
}

/// Opens the path of `rule`, and returns what it resolves to.
fn open_grant(rule: &PathRule) -> Result<(PathBuf, OpenedPath), RequestError> {
    let to_error_path = || ErrorPath::new(&rule.path);
    if !rule.path.is_absolute() {
        return Err(InvalidRequest::RelativePath(to_error_path()).into());
    }
    let (fd, path) = open_and_resolve(&rule.path).context_path(Step::OpenGrant, &rule.path)?;
    if rustix::fs::fstatfs(&fd)
        .is_ok_and(|filesystem| filesystem.f_type == rustix::fs::PROC_SUPER_MAGIC)
    {
        return Err(InvalidRequest::PathInProc(to_error_path()).into());
    }
    let stat = rustix::fs::fstat(&fd).context_path(Step::StatPath, &path)?;
    if rule.access == Access::Socket && FileType::from_raw_mode(stat.st_mode) != FileType::Socket {
        return Err(InvalidRequest::NotASocket(to_error_path()).into());
    }
    Ok((path, OpenedPath { fd, stat, access: rule.access, origin: PathOrigin::Host }))
}

fn open_and_resolve(requested: &Path) -> Result<(OwnedFd, PathBuf), Errno> {
    if is_normalized_absolute(requested) {
        match open_path_no_symlinks(CWD, requested) {
            Err(Errno::LOOP) => {}
            result => return Ok((result?, requested.components().collect())),
        }
    }
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let target =
        rustix::fs::openat2(CWD, requested, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?;
    let path = get_fd_path(target.as_fd())?;
    // The target may have been moved meanwhile, so the descriptor is opened again by that path.
    Ok((open_path_no_symlinks(CWD, &path)?, path))
}

/// An earlier command could have created any symlink in a writable tree. So none may give its target
/// more access than the target's parent has, or than `literal_grants` gives it by its own path.
fn reject_untrusted_symlinks(
    rules: &[PathRule],
    aliases: &[PathAlias],
    literal_grants: &BTreeMap<PathBuf, Access>,
) -> Result<(), RequestError> {
    let grants = PathAccessMap::from_rules(rules);
    for PathAlias { path, target } in aliases {
        let mut symlinks = Vec::new();
        LocalFilesystem.resolve_path(path, &mut symlinks)?;
        let mut directories = symlinks.iter().filter_map(|symlink| symlink.parent());
        let Some(directory) =
            directories.find(|directory| grants.get_access(directory) == Some(Access::Write))
        else {
            continue;
        };
        let inherited_access = target.parent().and_then(|parent| grants.get_access(parent));
        let trusted_access = inherited_access.max(literal_grants.get(target).copied());
        let mut target_rules = rules.iter().filter(|rule| rule.path == *target);
        if target_rules
            .any(|rule| rule.access == Access::Socket || Some(rule.access) > trusted_access)
        {
            let [path, directory, target] = [path, directory, target].map(ErrorPath::new);
            return Err(InvalidRequest::UntrustedSymlink { path, directory, target }.into());
        }
    }
    Ok(())
}

fn read_file_id(path: &Path) -> Option<FileId> {
    let status = statx(CWD, path, AtFlags::empty(), StatxFlags::INO | StatxFlags::MNT_ID).ok()?;
    let device = makedev(status.stx_dev_major, status.stx_dev_minor);
    Some(FileId { mount_id: status.stx_mnt_id, device, inode: status.stx_ino })
}

/// Identifies the root directory and the path of each of `rules` in this process's mount namespace.
/// The helper compares them with what it opens, since a caller may be in a container.
pub fn identify_files(rules: &[PathRule]) -> Option<CallerFiles> {
    Some(CallerFiles {
        root: read_file_id(Path::new("/"))?,
        paths: rules.iter().map(|rule| read_file_id(&rule.path)).collect(),
    })
}

/// Whether `opened` is another file than the one that the path at `index` names for the caller.
fn is_different_file(caller: &CallerFiles, index: usize, opened: &OpenedPath) -> bool {
    let Some(Some(expected)) = caller.paths.get(index) else { return false };
    // With the same root mount, a difference only means that the file has just been replaced.
    opened.get_inode() != (expected.device, expected.inode)
        && read_file_id(Path::new("/")) != Some(caller.root)
}
