//! An image as the root file system.
//!
//! Its overlay is mounted over the sandbox's tmpfs, of which only `/dev`, `/proc` and `/sys` stay
//! visible. The image is hostile input: a mount point is never reached through one of its symlinks,
//! and files are created in it only while nothing is mounted in it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_policy::base_paths::KERNEL_DIRECTORIES;
use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::egress::SYSTEM_BUNDLE_PATHS;
use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_proto::image::ImageRequest;
use ravelin_proto::request::{Access, Request};
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::mount::{attach, clone_tree};
use rustix::fs::{self, AtFlags, CWD, FlockOperation, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::layout::{Layout, MountSource, to_relative_c_path};
use super::replacements::{HOSTS_FILE, ReplacementFile, format_hosts_file};
use super::{mounts, tmpfs};
use crate::namespaces::{enter_namespace, open_namespace};
use crate::overlay::{Layer, RootLayers};

/// With one uid mapped, apt's downloader cannot change to its own user, and would exit.
const APT_CONFIG: (&str, &str) =
    ("/etc/apt/apt.conf.d/00ravelin", "APT::Sandbox::User \"root\";\n");
/// The file in the home that its `.gitconfig` includes. It is rewritten for each sandbox.
const GENERATED_GITCONFIG: &str = ".gitconfig.ravelin";

/// Replaces the builder's internal directory, so that no overlay keeps those files.
pub const INTERNAL_DIRECTORY: &str = "/dev/.ravelin";

/// An image's overlay that is not attached yet, and what is to be mounted in it.
pub struct PendingImage {
    pub mount: OwnedFd,
    pub layout: Layout,
}

/// Opens the layers of the plan's image, if it has one. They stay locked until this process exits,
/// so that they are not removed from the cache.
pub fn open_image_layers(plan: &EnforcementPlan) -> Result<Option<RootLayers>, SetupError> {
    let Some(image) = &plan.request().image else { return Ok(None) };
    let open_layer = |path: PathBuf| {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let lock = fs::openat2(CWD, &path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
            .and_then(|lock| {
                fs::flock(&lock, FlockOperation::NonBlockingLockShared).map(|()| lock)
            });
        std::mem::forget(lock.context_path(Step::OpenImageLayer, &path)?);
        Layer::open(&path)
    };
    Ok(Some(RootLayers {
        lowers: image.list_layer_paths().map(open_layer).collect::<Result<_, _>>()?,
        memory_size: tmpfs::select_size(plan.request().tmp_size, plan.limits().memory),
    }))
}

impl PendingImage {
    /// Makes the image this process's root, in place of the sandbox's tmpfs.
    pub fn enter(mut self, plan: &EnforcementPlan) -> Result<(), SetupError> {
        add_default_files(self.mount.as_fd(), plan);
        let namespace = open_namespace(CWD, "/proc/self/ns/mnt")?;
        let mut kernel_layout = Layout::new_over_image();
        for path in KERNEL_DIRECTORIES {
            // A host may have no `/sys`.
            let directory = match open_path_no_symlinks(CWD, path) {
                Err(Errno::NOENT) => continue,
                result => result.context_path(Step::OpenPath, path)?,
            };
            let tree = clone_tree(directory.as_fd(), 0).context_path(Step::Mount, path)?;
            if path != "/proc" {
                self.layout.remount_read_only(path.as_ref());
            }
            kernel_layout.add_mount(path.as_ref(), MountSource::Detached(tree), true);
        }
        mounts::attach_over_root(self.mount.as_fd()).context(Step::MountRoot)?;
        let root = pin_ancestors(self.mount, plan)?;
        kernel_layout.apply_pending(root.as_fd())?;
        self.layout.apply_pending(root.as_fd())?;
        // This moves the root and the working directory to the topmost mount.
        enter_namespace(&namespace)
    }
}

/// Keeps commands from renaming an ancestor of a write grant, which would hide it from the check at
/// their end. Returns the mount to use as the root.
///
/// A mount point cannot be renamed through any mount of its file system. So the ancestors are
/// mounted on in `root`, which a copy then hides, and a rename in that copy crosses no mount.
fn pin_ancestors(root: OwnedFd, plan: &EnforcementPlan) -> Result<OwnedFd, SetupError> {
    let write_grants = plan.request().paths.iter().filter(|rule| rule.access == Access::Write);
    let ancestors = write_grants.flat_map(|rule| rule.path.ancestors().skip(1));
    let ancestors = BTreeSet::from_iter(
        ancestors.filter(|path| path.parent().is_some() && plan.filesystem().is_private(path)),
    );
    if ancestors.is_empty() {
        return Ok(root);
    }
    let copy = clone_tree(root.as_fd(), 0).context(Step::MountRoot)?;
    let mut layout = Layout::new_over_image();
    for path in ancestors {
        layout.add_directory(path, 0o755);
        layout.bind_directory(path, 0);
    }
    layout.apply_pending(root.as_fd())?;
    attach(copy.as_fd(), root.as_fd()).context(Step::MountRoot)?;
    Ok(copy)
}

/// Adds what programs expect and the image may lack. No rule depends on these files, so one that
/// cannot be created is left out.
fn add_default_files(root: BorrowedFd, plan: &EnforcementPlan) {
    let request = plan.request();
    let _ = create_directories(root, "/tmp".as_ref(), 0o1777);
    if request.image.as_ref().is_some_and(|image| image.has_working_directory) {
        let _ = create_directories(root, &request.cwd, 0o755);
    }
    for (path, target) in &plan.filesystem().symlinks {
        let _ =
            open_parent(root, path).and_then(|(parent, name)| fs::symlinkat(target, parent, name));
    }
    let has_network = request.shares_network() || plan.authorized().needs_egress();
    let hosts_size =
        open_in_root(root, HOSTS_FILE.as_ref()).and_then(fs::fstat).map(|stat| stat.st_size);
    if !has_network && hosts_size.unwrap_or(0) == 0 {
        let _ = replace_file(root, HOSTS_FILE.as_ref(), &format_hosts_file());
    }
    let (apt_path, apt_contents) = APT_CONFIG;
    if request.image.as_ref().is_some_and(ImageRequest::is_root)
        && open_in_root(root, "/etc/apt".as_ref()).is_ok()
    {
        let _ = create_file(root, apt_path.as_ref(), apt_contents);
    }
    let _ = find_home(request).map(|home| add_home_files(root, home, request));
}

fn find_home(request: &Request) -> Option<&Path> {
    let values =
        request.env.iter().filter_map(|variable| variable.to_bytes().strip_prefix(b"HOME="));
    values.last().map(|value| Path::new(OsStr::from_bytes(value)))
}

/// Adds the user's git configuration, unless the image has its own.
fn add_home_files(root: BorrowedFd, home: &Path, request: &Request) -> Result<(), Errno> {
    create_directories(root, home, 0o700)?;
    for (file_name, contents) in request.list_home_files() {
        let mut path = home.join(file_name);
        if file_name == ".gitconfig" {
            let _ =
                create_file(root, &path, &format!("[include]\n\tpath = {GENERATED_GITCONFIG}\n"));
            path.set_file_name(GENERATED_GITCONFIG);
        }
        replace_file(root, &path, contents)?;
    }
    Ok(())
}

/// Opens `path` with `O_PATH`, following symlinks as if `root` were the root directory.
fn open_in_root(root: BorrowedFd, path: &Path) -> Result<OwnedFd, Errno> {
    let resolve_flags = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
    fs::openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve_flags)
}

/// Opens the parent of `path`, which is created if necessary. Also returns the last component.
fn open_parent<'a>(root: BorrowedFd, path: &'a Path) -> Result<(OwnedFd, &'a OsStr), Errno> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    Ok((create_directories(root, parent, 0o755)?, name))
}

/// Opens `path`. If nothing is there, it is created as a directory with `mode`.
fn create_directories(root: BorrowedFd, path: &Path, mode: u32) -> Result<OwnedFd, Errno> {
    match open_in_root(root, path) {
        Err(Errno::NOENT) => {
            let (parent, name) = open_parent(root, path)?;
            fs::mkdirat(parent, name, Mode::from(mode))?;
            open_in_root(root, path)
        }
        result => result,
    }
}

/// Fails if something is at `path`.
fn create_file(root: BorrowedFd, path: &Path, contents: &str) -> Result<(), Errno> {
    let (parent, name) = open_parent(root, path)?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = fs::openat(parent, name, flags, Mode::from(0o644))?;
    File::from(file).write_all(contents.as_bytes()).or(Err(Errno::NOSPC))
}

fn replace_file(root: BorrowedFd, path: &Path, contents: &str) -> Result<(), Errno> {
    let (parent, name) = open_parent(root, path)?;
    let _ = fs::unlinkat(parent, name, AtFlags::empty());
    create_file(root, path, contents)
}

/// Returns the `files` to mount in the image at `root`. The CA bundle goes wherever the image has
/// one, instead of at the host's path.
pub fn adapt_replacements(root: BorrowedFd, files: Vec<ReplacementFile>) -> Vec<ReplacementFile> {
    let has_regular_file = |path: &&str| {
        let file = open_path_no_symlinks(root, to_relative_c_path(path.as_ref()));
        file.and_then(fs::fstat)
            .is_ok_and(|stat| fs::FileType::from_raw_mode(stat.st_mode).is_file())
    };
    let is_bundle =
        |file: &ReplacementFile| SYSTEM_BUNDLE_PATHS.iter().any(|path| file.0 == Path::new(path));
    let (bundles, mut files): (Vec<_>, Vec<_>) = files.into_iter().partition(is_bundle);
    for (_, contents) in bundles {
        let paths = SYSTEM_BUNDLE_PATHS.into_iter().filter(has_regular_file);
        files.extend(paths.map(|path| (path.into(), contents.clone())));
    }
    files
}
