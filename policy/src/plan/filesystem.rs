//! Every path that a command can access. The backends turn each entry into a mount, a Landlock
//! rule or both.

use std::path::{Path, PathBuf};

use ravelin_proto::error::RequestError;
use ravelin_proto::request::{Access, FilesystemMode, PathRule};

use super::{Backend, PlanContext};
use crate::authorize::AuthorizedRequest;
use crate::base_paths::{
    TEMPORARY_DIRECTORIES, create_etc_entry, is_system_path, list_base_entries, list_image_entries,
    list_public_etc_entries,
};
use crate::host::{HostFilesystem, is_normalized_absolute};
use crate::path_rules::PathRules;

/// The private home of a caller whose own cannot be used.
pub const DEFAULT_HOME: &str = "/home/sandbox";

/// A file or directory tree that a command can access.
#[derive(Clone, Debug, PartialEq)]
pub struct PathEntry {
    pub path: PathBuf,
    pub permission: Permission,
    pub source: PathSource,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Permission {
    /// Connect to a Unix socket.
    Connect,
    /// Read, list and execute.
    Read,
    /// Everything but creating devices and connecting to the host's sockets.
    Write,
    /// Read, write and control a device.
    Device,
}

impl From<Access> for Permission {
    fn from(access: Access) -> Self {
        match access {
            Access::Socket => Self::Connect,
            Access::Read => Self::Read,
            Access::Write => Self::Write,
        }
    }
}

/// Where an entry's files come from.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PathSource {
    /// The host's file of that path, if it has one.
    System,
    /// The descriptor that was opened for the request's path rule with this index.
    Grant(usize),
    /// An entry of the host's root directory, under a grant of `/`.
    RootGrant,
    /// An empty directory that is discarded with the sandbox.
    Private { mode: u32 },
    /// A new `devpts` instance.
    Devpts,
    /// The `/proc` of the sandbox's pid namespace.
    Procfs,
}

impl PathSource {
    pub fn is_host(self) -> bool {
        matches!(self, Self::System | Self::Grant(_) | Self::RootGrant)
    }
}

/// Where commands start if no grant covers the caller's working directory. It is read-only, so that
/// a relative write fails instead of being discarded with the sandbox.
#[derive(Clone, Debug, PartialEq)]
pub enum StartDirectory {
    /// The working directory needs no treatment.
    Unchanged,
    /// It is created in the read-only root.
    Created,
    /// It is created in a private directory, and mounted read-only.
    Remounted,
    /// It must stay writable, as `/tmp` and the home must. Commands start in another directory,
    /// which has a symlink to each of these paths.
    Mirrored(Vec<PathBuf>),
}

pub struct Filesystem {
    /// In mount order: of the entries that contain a path, the last applies.
    entries: Vec<PathEntry>,
    /// How many of the first entries are those of `list_base_entries`.
    base_count: usize,
    /// Symlinks to create, each with its target, so that granted paths resolve as they were written.
    pub symlinks: Vec<(PathBuf, PathBuf)>,
    /// The value of `HOME`.
    pub home: Option<PathBuf>,
    /// What `home` resolves to, in a sandbox with mounts.
    resolved_home: Option<PathBuf>,
    /// The one private directory of a sandbox without mounts.
    pub temporary_home: Option<PathBuf>,
    pub start_directory: StartDirectory,
    /// What the entries that are not grants resolve to, if the broker must check paths against them.
    resolved_base_paths: Option<Vec<PathBuf>>,
}

/// Whether `path` is the sandbox's own even under a grant of `/`.
fn is_private_under_root_grant(path: &Path, mode: FilesystemMode) -> bool {
    let directories: &[_] = match mode {
        FilesystemMode::Private => &["/proc", "/dev", "/run", "/tmp"],
        FilesystemMode::Host => &["/proc"],
    };
    directories.iter().any(|directory| path.starts_with(directory))
}

/// Whether a private home can be created at `path`.
fn is_usable_home(path: &Path) -> bool {
    is_normalized_absolute(path) && path.parent().is_some() && !is_system_path(path)
}

/// Returns the entries for the request's grants.
fn list_grant_entries(
    authorized: &AuthorizedRequest,
    context: &PlanContext,
    uses_mount_fallback: bool,
) -> Result<Vec<PathEntry>, RequestError> {
    let request = authorized.request();
    let has_mounts = context.backend.has_mounts();
    let mut entries = Vec::with_capacity(request.paths.len());
    for (index, PathRule { path, access }) in request.paths.iter().enumerate() {
        let permission = Permission::from(*access);
        if path.parent().is_some() || !has_mounts && !uses_mount_fallback {
            entries.push(PathEntry {
                path: path.clone(),
                permission,
                source: PathSource::Grant(index),
            });
            continue;
        }
        // The root directory is the sandbox's own, so each of the host's entries is mounted in it.
        for path in context.host.list_directory(path)? {
            if !has_mounts || !is_private_under_root_grant(&path, request.filesystem_mode) {
                entries.push(PathEntry { path, permission, source: PathSource::RootGrant });
            }
        }
    }
    Ok(entries)
}

impl Filesystem {
    pub(super) fn new(
        authorized: &AuthorizedRequest,
        rules: &PathRules,
        context: &PlanContext,
        uses_mount_fallback: bool,
    ) -> Result<Self, RequestError> {
        let request = authorized.request();
        if request.image.is_some() {
            let filesystem = Self::for_image(authorized, context)?;
            rules.mounts().check_targets(&filesystem)?;
            return Ok(filesystem);
        }
        let mut entries = list_base_entries(context.backend.has_mounts());
        let base_count = entries.len();
        // File modes protect the secrets in `/etc` from every user but root.
        if request.filesystem_mode == FilesystemMode::Private && !context.is_root {
            entries.push(create_etc_entry());
        } else {
            entries.extend(list_public_etc_entries(context.host));
        }
        let needs_resolved_paths = context.backend == Backend::Landlock && rules.has_restriction();
        let resolve_entry = |entry: &PathEntry| context.host.resolve_or_keep(&entry.path);
        let resolved_base_paths =
            needs_resolved_paths.then(|| entries.iter().map(resolve_entry).collect());
        entries.extend(list_grant_entries(authorized, context, uses_mount_fallback)?);
        let mut filesystem = Self {
            entries,
            base_count,
            symlinks: Vec::new(),
            home: None,
            resolved_home: None,
            temporary_home: context.temporary_home.clone(),
            start_directory: StartDirectory::Unchanged,
            resolved_base_paths,
        };
        if context.backend.has_mounts() {
            let home = if is_usable_home(&request.home) {
                request.home.components().collect()
            } else {
                PathBuf::from(DEFAULT_HOME)
            };
            let resolved_home = filesystem.copy_host_symlinks(&home, context.host, is_usable_home);
            filesystem
                .copy_host_symlinks(&request.logical_cwd, context.host, |path| path == request.cwd);
            filesystem.add_symlinks(authorized);
            filesystem.add_private_home(&resolved_home);
            rules.mounts().check_targets(&filesystem)?;
            filesystem.home = Some(home);
            filesystem.resolved_home = Some(resolved_home);
            filesystem.start_directory = filesystem.select_start_directory(authorized);
        } else {
            let is_home_granted = request.filesystem_mode == FilesystemMode::Host
                || rules.is_granted(&context.host.resolve_or_keep(&request.home), Access::Read);
            filesystem.home = if is_home_granted {
                Some(request.home.clone())
            } else {
                context.temporary_home.clone()
            };
            let create_entry = |path| PathEntry {
                path,
                permission: Permission::Write,
                source: PathSource::Private { mode: 0o700 },
            };
            filesystem.entries.extend(context.temporary_home.clone().map(create_entry));
        }
        Ok(filesystem)
    }

    /// The whole root is private, and the image has the home and the start directory.
    fn for_image(
        authorized: &AuthorizedRequest,
        context: &PlanContext,
    ) -> Result<Self, RequestError> {
        let mut entries = list_image_entries();
        let base_count = entries.len();
        entries.extend(list_grant_entries(authorized, context, false)?);
        let mut filesystem = Self {
            entries,
            base_count,
            symlinks: Vec::new(),
            home: None,
            resolved_home: None,
            temporary_home: None,
            start_directory: StartDirectory::Unchanged,
            resolved_base_paths: None,
        };
        filesystem.add_symlinks(authorized);
        Ok(filesystem)
    }

    /// Adds each symlink that `path` traverses on the host, such as `/home` on some distributions,
    /// and returns the resolved path. If that fails `is_expected`, it only returns `path`.
    fn copy_host_symlinks(
        &mut self,
        path: &Path,
        host: &dyn HostFilesystem,
        is_expected: impl Fn(&Path) -> bool,
    ) -> PathBuf {
        let mut symlinks = Vec::new();
        match path.is_absolute().then(|| host.resolve_path(path, &mut symlinks)) {
            Some(Ok(resolved)) if is_expected(&resolved) => {
                for symlink in symlinks {
                    self.add_symlink(&symlink, host.resolve_or_keep(&symlink));
                }
                // One of those symlinks may be a directory in the sandbox, as `/tmp` always is.
                if is_normalized_absolute(path) {
                    self.add_symlink(path, resolved.clone());
                }
                resolved
            }
            _ => path.into(),
        }
    }

    /// Adds a symlink for each grant that was written as a path through one.
    fn add_symlinks(&mut self, authorized: &AuthorizedRequest) {
        for alias in authorized.aliases() {
            if is_normalized_absolute(&alias.path) {
                self.add_symlink(&alias.path, alias.target.clone());
            }
        }
    }

    /// Adds a symlink at `path`, unless the sandbox already has a file there.
    fn add_symlink(&mut self, path: &Path, target: PathBuf) {
        let path = self.follow_symlinks(path);
        let is_directory = || self.entries.iter().any(|entry| entry.path.starts_with(&path));
        if path != target && !is_directory() && !self.is_granted(&path) && !is_system_path(&path) {
            self.symlinks.push((path, target));
        }
    }

    /// Rewrites `path` through the symlinks that have been added, in their order.
    pub fn follow_symlinks(&self, path: &Path) -> PathBuf {
        self.symlinks.iter().fold(path.into(), |path, (symlink, target)| {
            match path.strip_prefix(symlink) {
                Ok(remainder) => target.iter().chain(remainder).collect(),
                Err(_) => path,
            }
        })
    }

    /// Adds an empty directory at the resolved path `home`, unless the host's is granted.
    fn add_private_home(&mut self, home: &Path) {
        if !self.is_granted(home) && !self.is_under_symlink(home) {
            let source = PathSource::Private { mode: 0o700 };
            self.entries.insert(
                self.base_count,
                PathEntry { path: home.into(), permission: Permission::Write, source },
            );
        }
    }

    fn select_start_directory(&self, authorized: &AuthorizedRequest) -> StartDirectory {
        let request = authorized.request();
        let cwd = request.cwd.as_path();
        let is_private = self.is_private(cwd);
        let must_stay_writable =
            self.resolved_home.as_ref().is_some_and(|home| home.starts_with(cwd))
                || TEMPORARY_DIRECTORIES.iter().any(|directory| cwd == Path::new(directory));
        if request.cwd_is_explicit
            || !is_normalized_absolute(cwd)
            || self.is_granted(cwd)
            || self.is_under_symlink(cwd)
            || is_system_path(cwd) && !is_private
        {
            StartDirectory::Unchanged
        } else if is_private && must_stay_writable {
            let granted = request.paths.iter().map(|rule| &rule.path);
            let paths = granted.chain(self.symlinks.iter().map(|(path, _)| path));
            let children = paths
                .filter_map(|path| Some(cwd.join(path.strip_prefix(cwd).ok()?.iter().next()?)));
            StartDirectory::Mirrored(children.collect())
        } else if is_private {
            StartDirectory::Remounted
        } else {
            StartDirectory::Created
        }
    }

    pub fn entries(&self) -> &[PathEntry] {
        &self.entries
    }

    /// The entries that follow those of `list_base_entries`.
    pub fn request_entries(&self) -> &[PathEntry] {
        &self.entries[self.base_count..]
    }

    /// Returns the entry that provides `path`, which contains no symlink.
    pub fn find_entry(&self, path: &Path) -> Option<&PathEntry> {
        self.entries.iter().rfind(|entry| path.starts_with(&entry.path))
    }

    /// Whether a grant provides `path`.
    pub fn is_granted(&self, path: &Path) -> bool {
        self.find_entry(path).is_some_and(|entry| {
            matches!(entry.source, PathSource::Grant(_) | PathSource::RootGrant)
        })
    }

    /// Whether `path` is in a private directory.
    pub fn is_private(&self, path: &Path) -> bool {
        self.find_entry(path)
            .is_some_and(|entry| matches!(entry.source, PathSource::Private { .. }))
    }

    fn is_under_symlink(&self, path: &Path) -> bool {
        self.symlinks.iter().any(|(symlink, _)| path.starts_with(symlink))
    }

    /// Whether `path` is outside every entry but the grants, if the broker must check that.
    pub fn is_outside_base_paths(&self, path: &Path) -> bool {
        self.resolved_base_paths.as_ref().is_some_and(|paths| {
            !is_system_path(path)
                && !paths.iter().chain(&self.temporary_home).any(|base| path.starts_with(base))
        })
    }
}
