//! Builds the root file system of a sandbox with mounts, and its Landlock ruleset.
//!
//! One tmpfs is the root and contains every private directory. The host's files are mounted into it
//! at their own paths.

pub mod image;
pub mod layout;
pub mod mount_targets;
pub mod mounts;
pub mod replacements;
mod tmpfs;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use ravelin_policy::base_paths::{ETC_DIRECTORY, create_etc_entry, list_base_entries};
use ravelin_policy::host::is_normalized_absolute;
use ravelin_policy::plan::{EnforcementPlan, PathEntry, PathSource, Permission, StartDirectory};
use ravelin_proto::error::{Context, ErrorPath, RequestError, SetupError, Step, Unsupported};
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::mount::{clone_tree, remount_read_only};
use rustix::fs::{CWD, FileType};
use rustix::io::Errno;

use self::image::PendingImage;
use self::layout::{Layout, MountSource, to_relative_c_path};
use self::replacements::{ReplacementFile, list_replacements};
pub use self::tmpfs::format_options as format_tmpfs_options;
use crate::host::LocalFilesystem;
use crate::landlock::Ruleset;
use crate::opened_request::{OpenedPath, PathOrigin};

/// Contains the files and directories that are mounted over the host's.
const INTERNAL_DIRECTORY: &str = "/.ravelin";
/// The start directory of [`StartDirectory::Mirrored`].
pub const MIRROR_DIRECTORY: &str = "/.ravelin/cwd";

const DEVICE_SYMLINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Its `add` methods must run in the host's mount namespace, and the others where the root is attached.
pub struct RootfsBuilder {
    root: OwnedFd,
    layout: Layout,
    /// Without one, the root is made read-only.
    ruleset: Option<Ruleset>,
    /// The private directories that have no Landlock rule yet.
    pending_private_directories: Vec<PathBuf>,
    /// The overlay that covers the tmpfs. With one, `layout` is relative to it.
    image_root: Option<OwnedFd>,
}

/// A finished root file system.
pub struct Rootfs {
    pub ruleset: Option<Ruleset>,
    /// The device of the tmpfs.
    pub device: rustix::fs::Dev,
    /// To be entered once the tmpfs is this process's root.
    pub image: Option<PendingImage>,
}

impl RootfsBuilder {
    /// Creates the root and adds what every sandbox has. This process must be a pid namespace's init.
    pub fn new(landlock_abi: Option<u8>) -> Result<Self, SetupError> {
        let root = tmpfs::create_root().context(Step::MountRoot)?;
        let mut ruleset = landlock_abi.map(Ruleset::new).transpose()?;
        if let Some(ruleset) = &mut ruleset {
            // Whatever is mounted may be read, so no entry needs a rule of its own for that.
            ruleset.allow_path(root.as_fd(), Permission::Read)?;
        }
        let mut builder = Self {
            root,
            layout: Layout::default(),
            ruleset,
            pending_private_directories: Vec::new(),
            image_root: None,
        };
        list_base_entries(true).iter().try_for_each(|entry| builder.add_entry(entry, &[]))?;
        for (path, target) in DEVICE_SYMLINKS {
            builder.layout.add_symlink(Path::new(path), Path::new(target));
        }
        Ok(builder)
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    /// Adds all of `/etc` before there is a plan, since most plans have it.
    pub fn add_etc(&mut self) -> Result<(), SetupError> {
        self.add_entry(&create_etc_entry(), &[])
    }

    /// Makes the detached overlay `mount` the root, to which the request's mounts are added.
    pub fn set_image_root(&mut self, mount: OwnedFd) -> Result<(), SetupError> {
        self.add_landlock_rule(mount.as_fd(), Permission::Write)?;
        self.image_root = Some(mount);
        self.layout = Layout::new_over_image();
        // This stays writable when `/dev` becomes read-only.
        self.layout.bind_directory("/dev/shm".as_ref(), 0);
        Ok(())
    }

    /// Returns the path of `name` in the directory of what is mounted over other files.
    fn get_internal_path(&self, name: &str) -> PathBuf {
        Path::new(if self.image_root.is_some() {
            image::INTERNAL_DIRECTORY
        } else {
            INTERNAL_DIRECTORY
        })
        .join(name)
    }

    fn add_entry(
        &mut self,
        entry: &PathEntry,
        opened_paths: &[OpenedPath],
    ) -> Result<(), SetupError> {
        let path = entry.path.as_path();
        let new_mount = match entry.source {
            PathSource::Private { mode } => {
                self.layout.add_directory(path, mode);
                self.pending_private_directories.push(path.into());
                return Ok(());
            }
            PathSource::Grant(index) => return self.add_grant(entry, &opened_paths[index]),
            PathSource::System | PathSource::RootGrant => return self.add_host_entry(entry),
            PathSource::Devpts => mounts::create_devpts(),
            PathSource::Procfs => mounts::create_procfs(),
        };
        let new_mount = new_mount.context_path(Step::Mount, path)?;
        self.add_landlock_rule(new_mount.as_fd(), entry.permission)?;
        self.layout.add_mount(path, MountSource::Detached(new_mount), true);
        Ok(())
    }

    /// Adds the host's file at the path of `entry`, if there is one. A symlink is copied as such.
    fn add_host_entry(&mut self, entry: &PathEntry) -> Result<(), SetupError> {
        match open_path_no_symlinks(CWD, &entry.path) {
            Ok(fd) => return self.add_bind_mount(entry, fd.as_fd()),
            Err(Errno::LOOP) => entry
                .path
                .read_link()
                .iter()
                .for_each(|target| self.layout.add_symlink(&entry.path, target)),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => {}
            Err(errno) => return Err(errno).context_path(Step::OpenPath, &entry.path),
        }
        Ok(())
    }

    fn add_grant(&mut self, entry: &PathEntry, opened: &OpenedPath) -> Result<(), SetupError> {
        if opened.origin == PathOrigin::Host {
            return self.add_bind_mount(entry, opened.fd.as_fd());
        }
        self.add_landlock_rule(opened.fd.as_fd(), entry.permission)?;
        let fd = opened.fd.try_clone().context(Step::DuplicateFd)?;
        let source = match opened.origin {
            PathOrigin::OverlayRoot => MountSource::Detached(fd),
            _ => MountSource::Deferred(fd, mounts::get_attributes(&entry.path, entry.permission)),
        };
        let is_directory = FileType::from_raw_mode(opened.stat.st_mode).is_dir();
        self.layout.add_mount(&entry.path, source, is_directory);
        Ok(())
    }

    /// Covers the directories of `plan` that no command may access, and keeps them at their paths.
    fn hide_directories(&mut self, plan: &EnforcementPlan) {
        let empty = self.get_internal_path("empty");
        let attributes = mounts::get_attributes(&empty, Permission::Read);
        for (index, hidden) in plan.list_hidden_directories(&LocalFilesystem).iter().enumerate() {
            self.layout.mount_empty_directory_over(hidden.path, &empty, attributes);
            // A directory cannot be renamed if it is a mount point anywhere in the namespace. In a
            // covered copy of its parent's mount, that does not make renames across it fail.
            let Some(base) = hidden.fixed_ancestors.first().and_then(|path| path.parent()) else {
                continue;
            };
            let copy = Path::new(INTERNAL_DIRECTORY).join(format!("fixed{index}"));
            self.layout.add_mount(
                &copy,
                MountSource::Internal(to_relative_c_path(base), attributes),
                true,
            );
            for path in hidden.fixed_ancestors.iter().rev().flat_map(|path| path.strip_prefix(base))
            {
                self.layout.mount_empty_directory_over(&copy.join(path), &empty, attributes);
            }
            self.layout.mount_empty_directory_over(&copy, &empty, attributes);
        }
    }

    fn add_bind_mount(&mut self, entry: &PathEntry, source: BorrowedFd) -> Result<(), SetupError> {
        let PathEntry { path, permission, .. } = entry;
        self.add_landlock_rule(source, *permission)?;
        let mode = rustix::fs::fstat(source).context_path(Step::Mount, path)?.st_mode;
        let tree = clone_tree(source, mounts::get_attributes(path, *permission))
            .context_path(Step::Mount, path)?;
        self.layout.add_mount(
            path,
            MountSource::Detached(tree),
            FileType::from_raw_mode(mode).is_dir(),
        );
        Ok(())
    }

    fn add_landlock_rule(
        &mut self,
        fd: BorrowedFd,
        permission: Permission,
    ) -> Result<(), SetupError> {
        let ruleset = self.ruleset.as_mut().filter(|_| permission != Permission::Read);
        ruleset.map_or(Ok(()), |ruleset| ruleset.allow_path(fd, permission))
    }

    /// Adds the entries of `plan` that depend on its request, and mounts `replacements` over them.
    pub fn add_request_mounts(
        &mut self,
        plan: &EnforcementPlan,
        opened_paths: &[OpenedPath],
        replacements: Vec<ReplacementFile>,
    ) -> Result<(), RequestError> {
        let filesystem = plan.filesystem();
        // An image gets its symlinks and its fixed directories when it is entered.
        let has_image = self.image_root.is_some();
        let replacements = match &self.image_root {
            Some(root) => image::adapt_replacements(root.as_fd(), replacements),
            None => replacements,
        };
        for (path, target) in filesystem.symlinks.iter().filter(|_| !has_image) {
            self.layout.add_symlink(path, target);
        }
        let is_private = |entry: &&PathEntry| matches!(entry.source, PathSource::Private { .. });
        let (private_entries, mut host_entries): (Vec<_>, _) =
            filesystem.request_entries().iter().partition(is_private);
        for home in private_entries {
            self.add_entry(home, opened_paths)?;
            for (file_name, contents) in plan.request().list_home_files() {
                if filesystem.is_private(&home.path.join(file_name)) {
                    self.layout.add_file(&home.path.join(file_name), contents.into(), 0o644);
                }
            }
        }
        if self.ruleset.is_none() {
            reject_proc_inside_grants(plan)?;
            // These stay writable when the root becomes read-only.
            for entry in filesystem.entries().iter().filter(is_private).filter(|_| !has_image) {
                self.layout.bind_directory(
                    &entry.path,
                    mounts::get_attributes(&entry.path, Permission::Write),
                );
            }
        }
        if !has_image {
            self.fix_private_ancestors(plan);
        }
        let mut read_only_directories = Vec::from_iter(self.add_start_directory(plan));
        let etc = Path::new(ETC_DIRECTORY);
        if self.layout.is_occupied(etc)
            && host_entries.extract_if(.., |entry| **entry == create_etc_entry()).count() == 0
        {
            let empty = Path::new(INTERNAL_DIRECTORY).join("etc");
            self.layout.mount_empty_directory_over(
                etc,
                &empty,
                mounts::get_attributes(etc, Permission::Write),
            );
            read_only_directories.push(etc);
        }
        host_entries.into_iter().try_for_each(|entry| self.add_entry(entry, opened_paths))?;
        mount_targets::add_mount_points(&mut self.layout, plan, opened_paths)?;
        self.hide_directories(plan);
        self.add_replacements(list_replacements(plan).into_iter().chain(replacements));
        read_only_directories
            .into_iter()
            .for_each(|directory| self.layout.remount_read_only(directory));
        Ok(())
    }

    /// Makes a mount point of each private directory above a write grant. If a command could rename
    /// one, the check at its end would not find the grant.
    fn fix_private_ancestors(&mut self, plan: &EnforcementPlan) {
        let is_private = |path: &Path| plan.filesystem().is_private(path);
        let ancestors =
            plan.request().checked_trees.iter().flat_map(|tree| tree.0.ancestors().skip(1));
        let movable = ancestors.filter(|path| {
            is_normalized_absolute(path)
                && is_private(path)
                && path.parent().is_some_and(is_private)
        });
        for directory in BTreeSet::from_iter(movable) {
            if !self.layout.is_occupied(directory) {
                self.layout.add_directory(directory, 0o755);
                self.layout.bind_directory(
                    directory,
                    mounts::get_attributes(directory, Permission::Write),
                );
            }
        }
    }

    /// Returns the directory to make read-only once the grants are mounted, if there is one.
    fn add_start_directory<'a>(&mut self, plan: &'a EnforcementPlan) -> Option<&'a Path> {
        let cwd = plan.request().cwd.as_path();
        match &plan.filesystem().start_directory {
            StartDirectory::Unchanged => {}
            StartDirectory::Created => self.layout.add_directory(cwd, 0o755),
            StartDirectory::Remounted => {
                self.layout.add_directory(cwd, 0o755);
                self.layout.bind_directory(cwd, mounts::get_attributes(cwd, Permission::Write));
                return Some(cwd);
            }
            StartDirectory::Mirrored(targets) => {
                let mirror = Path::new(MIRROR_DIRECTORY);
                self.layout.add_directory(mirror, 0o755);
                for target in targets {
                    self.layout
                        .add_symlink(&mirror.join(target.file_name().unwrap_or_default()), target);
                }
            }
        }
        None
    }

    fn add_replacements(&mut self, replacements: impl Iterator<Item = ReplacementFile>) {
        for (index, (path, contents)) in replacements.enumerate() {
            let internal_path = self.get_internal_path(&index.to_string());
            self.layout.add_file(&internal_path, contents, 0o444);
            let attributes = mounts::get_attributes(&internal_path, Permission::Read);
            self.layout.mount_file_over(
                &path,
                MountSource::Internal(to_relative_c_path(&internal_path), attributes),
            );
        }
    }

    /// Creates and mounts what has been added since the last call.
    pub fn apply_pending(&mut self) -> Result<(), SetupError> {
        self.layout.apply_pending(self.root.as_fd())?;
        for directory in std::mem::take(&mut self.pending_private_directories) {
            let fd = open_path_no_symlinks(&self.root, to_relative_c_path(&directory))
                .context_path(Step::OpenPath, &directory)?;
            self.add_landlock_rule(fd.as_fd(), Permission::Write)?;
        }
        Ok(())
    }

    /// Applies the rest, and sets the size and the mode of the root.
    pub fn finish(mut self, plan: &EnforcementPlan) -> Result<(OwnedFd, Rootfs), SetupError> {
        let image = self
            .image_root
            .take()
            .map(|mount| PendingImage { mount, layout: std::mem::take(&mut self.layout) });
        self.apply_pending()?;
        tmpfs::resize_root(self.root(), plan.request().tmp_size, plan.limits().memory)
            .context(Step::ResizeTmpfs)?;
        if self.ruleset.is_none() && image.is_none() {
            remount_read_only(self.root()).context(Step::MountRoot)?;
        }
        let device = rustix::fs::fstat(&self.root).context(Step::MountRoot)?.st_dev;
        Ok((self.root, Rootfs { ruleset: self.ruleset, device, image }))
    }
}

/// Without Landlock, a `/proc` inside a grant would lead to other processes' root directories.
fn reject_proc_inside_grants(plan: &EnforcementPlan) -> Result<(), RequestError> {
    let proc_mounts = mounts::list_mount_points(|line| line.contains(" - proc "));
    for mount_point in proc_mounts.context(Step::ReadMountTable)? {
        if plan.filesystem().is_granted(&mount_point) {
            return Err(Unsupported::ProcInsideGrant(ErrorPath::new(mount_point)).into());
        }
    }
    Ok(())
}
