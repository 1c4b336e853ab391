//! Mounts a sandbox's overlay, and emulates what overlayfs cannot do in a user namespace.
//!
//! The caller can forge every layer, so the mount must give it nothing new. It is made with the
//! caller's ids, in a user namespace that maps no others, and with `userxattr`, under which the
//! kernel follows no redirect. A host's file therefore appears only at its own path.

mod mount;
mod rename;
mod restore;
mod size_limit;
mod store;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ravelin_policy::plan::{EnforcementPlan, Permission};
use ravelin_proto::error::{Context, ErrorPath, RequestError, SetupError, Step};
use ravelin_proto::overlay::{MAX_TREES, MountError, OverlayRequest, OverlayTree, ROOT_KEY};
use ravelin_proto::request::Access;
use ravelin_proto::worker::WorkerMessage;
use ravelin_sys::file::open_path_no_symlinks;
use rustix::fs::{self, FileType, FlockOperation};
use rustix::io::Errno;
use rustix::process::{Gid, getegid, geteuid, getgroups};

pub use self::mount::Layer;
use self::mount::{MountFailure, OverlayMount, create_mounts};
pub use self::rename::{enable_directory_renames, rename_entry};
pub use self::restore::RestoreServer;
pub use self::size_limit::SizeLimit;
use self::store::LockedOverlay;
use crate::host::LocalFilesystem;
use crate::landlock::Ruleset;
use crate::namespaces::request_user_namespace;
use crate::opened_request::{OpenedPath, PathOrigin};
use crate::rootfs::mounts::{get_attributes, list_mount_points};

/// The read-only layers of an image's root file system.
pub struct RootLayers {
    /// Top first.
    pub lowers: Vec<Layer>,
    /// The size of the tmpfs for its changes, unless the request's overlay keeps them.
    pub memory_size: u64,
}

/// What a worker of the helper passes to [`mount_overlays`].
#[derive(Clone, Copy)]
pub struct WorkerContext<'a> {
    /// Its channel to the helper.
    pub helper: BorrowedFd<'a>,
    /// The descriptors that came with the request.
    pub request_fds: &'a [OwnedFd],
}

/// The result of [`mount_overlays`].
#[derive(Default)]
pub struct Overlays {
    /// The detached mount of the image's root file system.
    pub root: Option<OwnedFd>,
    pub mounted: Option<MountedOverlay>,
}

/// What a sandbox keeps of its overlay. Its commands can reach none of it.
pub struct MountedOverlay {
    lock: OwnedFd,
    pub restore_server: Option<RestoreServer>,
    pub size_limit: Option<SizeLimit>,
}

impl MountedOverlay {
    /// Lets the next sandbox have the overlay. No process may be left that could write to it.
    pub fn unlock(&self) {
        let _ = fs::flock(&self.lock, FlockOperation::Unlock);
    }

    /// Lets the supervisor read the writable layer, if it must measure that.
    pub fn add_landlock_rule(&self, ruleset: &mut Ruleset) -> Result<(), SetupError> {
        self.list_inherited_fds().try_for_each(|fd| ruleset.allow_path(fd, Permission::Read))
    }

    /// Lists the descriptors that a forked supervisor needs.
    pub fn list_inherited_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.size_limit.iter().map(AsFd::as_fd)
    }
}

/// Whether `file` is on an overlayfs.
pub fn is_on_overlayfs(file: impl AsFd) -> bool {
    const SUPER_MAGIC: u32 = 0x794c_7630;
    fs::fstatfs(file).is_ok_and(|filesystem| filesystem.f_type as u32 == SUPER_MAGIC)
}

/// Creates the mounts of the plan's overlay and of `root`, and replaces each of `opened_paths` that
/// the overlay covers with its file in those.
///
/// This process must be in the host's mount namespace, with one thread and no effective capability.
pub fn mount_overlays(
    plan: &EnforcementPlan,
    opened_paths: &mut [OpenedPath],
    root: Option<RootLayers>,
    worker: Option<WorkerContext>,
) -> Result<Overlays, RequestError> {
    let request = plan.request().overlay.as_ref();
    if request.is_none() && root.is_none() {
        return Ok(Overlays::default());
    }
    let overlay = request.map(|request| LockedOverlay::open(request, worker)).transpose()?;
    let trees = request.map_or(&[][..], |request| &request.trees);
    let mut mounts = Vec::new();
    if let Some(overlay) = &overlay {
        check_trees(trees)?;
        plan.check_overlay_store(&LocalFilesystem)?;
        for tree in trees {
            let (host, permission) = open_host_layer(plan, opened_paths, tree, worker.is_some())?;
            let attributes = get_attributes(&tree.path, permission);
            mounts.push(overlay.describe_mount(&tree.key, vec![host], attributes)?);
        }
    }
    let has_root = root.is_some();
    if let Some(RootLayers { lowers, memory_size }) = root {
        let attributes = get_attributes("/".as_ref(), Permission::Write);
        mounts.push(match overlay.as_ref().filter(|overlay| overlay.request.has_root) {
            Some(overlay) => overlay.describe_mount(ROOT_KEY, lowers, attributes)?,
            None => OverlayMount::in_memory(lowers, memory_size, attributes)?,
        });
    }
    let user_namespace = worker
        .map(|worker| request_user_namespace(worker.helper, &WorkerMessage::CreateUserNamespace));
    let user_namespace = user_namespace.transpose()?.flatten();
    let mut mounts = create_mounts(mounts, user_namespace.as_ref().map(AsFd::as_fd))
        .map_err(|failure| describe_failure(failure, trees))?;
    let root = if has_root { mounts.pop() } else { None };
    if let Some(request) = request {
        reopen_grants(plan, opened_paths, request, &mounts)?;
    }
    Ok(Overlays { root, mounted: overlay.map(LockedOverlay::finish).transpose()? })
}

fn check_trees(trees: &[OverlayTree]) -> Result<(), MountError> {
    let conflicts = |tree: &OverlayTree, other: &OverlayTree| {
        tree.key == other.key || tree.path.starts_with(&other.path)
    };
    let is_valid = |tree: &OverlayTree| {
        tree.key.parse::<u8>().is_ok()
            && trees.iter().filter(|other| conflicts(tree, other)).count() == 1
    };
    let are_valid = trees.len() <= MAX_TREES && trees.iter().all(is_valid);
    if are_valid { Ok(()) } else { Err(MountError::Malformed) }
}

/// Returns the authorized descriptor of `tree` as a layer, and the permission of its grant.
fn open_host_layer(
    plan: &EnforcementPlan,
    opened_paths: &[OpenedPath],
    tree: &OverlayTree,
    maps_all_groups: bool,
) -> Result<(Layer, Permission), RequestError> {
    let mut grants = plan.request().paths.iter().zip(opened_paths);
    let (rule, opened) = grants
        .find(|(rule, _)| rule.path == tree.path && rule.access != Access::Socket)
        .filter(|(rule, _)| rule.path.parent().is_some())
        .ok_or(MountError::Malformed)?;
    let group = Gid::from_raw(opened.stat.st_gid);
    let is_group_mapped = group == getegid()
        || maps_all_groups && getgroups().is_ok_and(|groups| groups.contains(&group));
    if opened.stat.st_uid != geteuid().as_raw() || !is_group_mapped {
        return Err(MountError::ForeignOwner(ErrorPath::new(&rule.path)).into());
    }
    let fd = opened.fd.try_clone().context(Step::DuplicateFd)?;
    Ok((Layer::new(&rule.path, fd), rule.access.into()))
}

/// Makes each granted file and directory in a tree of `request` refer to that tree's mount.
fn reopen_grants(
    plan: &EnforcementPlan,
    opened_paths: &mut [OpenedPath],
    request: &OverlayRequest,
    mounts: &[OwnedFd],
) -> Result<(), SetupError> {
    for (rule, opened) in plan.request().paths.iter().zip(opened_paths) {
        let file_type = FileType::from_raw_mode(opened.stat.st_mode);
        let is_covered = |_: &_| file_type.is_dir() || file_type.is_file();
        let Some((index, path)) = request.find_tree(&rule.path).filter(is_covered) else {
            continue;
        };
        (opened.fd, opened.origin) = if path.as_os_str().is_empty() {
            (mounts[index].try_clone().context(Step::DuplicateFd)?, PathOrigin::OverlayRoot)
        } else {
            let fd = open_path_no_symlinks(&mounts[index], path);
            (fd.context_path(Step::OpenGrant, &rule.path)?, PathOrigin::Overlay)
        };
    }
    Ok(())
}

fn describe_failure(failure: MountFailure, trees: &[OverlayTree]) -> RequestError {
    let (tree, errno) = match failure {
        MountFailure::Setup(error) => return error.into(),
        MountFailure::NoMemoryXattrs => return MountError::NoMemoryLayer.into(),
        MountFailure::Mount(index, errno) => {
            (trees.get(index).map_or("/".as_ref(), |tree| tree.path.as_path()), errno)
        }
    };
    // The kernel does not uncover what a mount hides, for a process that could not unmount it.
    let mount_points = list_mount_points(|_| true).unwrap_or_default();
    let is_inside = |path: &&std::path::PathBuf| path.starts_with(tree) && **path != tree;
    let submount = mount_points.iter().find(is_inside).filter(|_| tree.parent().is_some());
    let path = Some(ErrorPath::new(tree));
    let error = SetupError { step: Step::MountOverlay, path, errno: errno.into() };
    match (errno, submount) {
        (Errno::INVAL, Some(mount_point)) => {
            let [tree, mount_point] = [tree, mount_point].map(ErrorPath::new);
            MountError::Submount { tree, mount_point }.into()
        }
        (Errno::INVAL | Errno::NODEV | Errno::PERM, _) => MountError::Unavailable(error).into(),
        _ => error.into(),
    }
}
