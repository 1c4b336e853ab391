//! Creates overlayfs mounts.
//!
//! The kernel accesses the layers with the credentials of the process that mounts them, and needs
//! `CAP_DAC_OVERRIDE` among those for its work directory. In a user namespace that maps only the
//! caller's ids, that capability reaches only files whose mode the caller could change.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_sys::file::{open_path_no_symlinks, to_c_path};
use ravelin_sys::mount::{attach, create_filesystem};
use ravelin_sys::namespace;
use ravelin_sys::process::vfork;
use rustix::fs::{self, CWD, Mode, OFlags};
use rustix::io::{DupFlags, Errno, dup3, retry_on_intr};
use rustix::process::{WaitOptions, waitpid};

use crate::capabilities;

/// A directory that is one layer of a mount.
pub struct Layer {
    /// Absolute, with no symlink.
    path: CString,
    fd: OwnedFd,
}

impl Layer {
    pub(super) fn new(path: &Path, fd: OwnedFd) -> Self {
        Self { path: to_c_path(path), fd }
    }

    /// Opens the directory at the absolute `path`, which has no symlink.
    pub fn open(path: &Path) -> Result<Self, SetupError> {
        let fd = open_path_no_symlinks(CWD, path).context_path(Step::OpenPath, path)?;
        Ok(Self::new(path, fd))
    }

    /// Makes the descriptor refer to the same directory in this process's new mount namespace.
    fn reopen(&mut self) -> Result<(), Errno> {
        let reopened = open_path_no_symlinks(CWD, self.path.as_c_str())?;
        let get_inode = |fd| fs::fstat(fd).map(|status| (status.st_dev, status.st_ino));
        if get_inode(&reopened)? != get_inode(&self.fd)? {
            return Err(Errno::STALE);
        }
        dup3(reopened, &mut self.fd, DupFlags::CLOEXEC)
    }
}

impl AsFd for Layer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub struct OverlayMount {
    /// Top first.
    lowers: Vec<Layer>,
    upper: Layer,
    work: Layer,
    /// The options of a tmpfs to create for `upper` and `work`, which only reserve descriptors.
    tmpfs_options: Option<[(&'static CStr, CString); 2]>,
    options: Vec<(&'static CStr, CString)>,
    attributes: u64,
    mount: Option<OwnedFd>,
}

pub enum MountFailure {
    /// The mount with this index failed.
    Mount(usize, Errno),
    /// A tmpfs cannot have `user.*` attributes before Linux 6.6.
    NoMemoryXattrs,
    Setup(SetupError),
}

impl From<SetupError> for MountFailure {
    fn from(error: SetupError) -> Self {
        Self::Setup(error)
    }
}

impl OverlayMount {
    pub fn new(lowers: Vec<Layer>, upper: Layer, work: Layer, attributes: u64) -> Self {
        // `xino` gives files from several file systems one device number. The kernel logs a message
        // for each mount that has it.
        let get_device = |layer: &Layer| fs::fstat(layer).ok().map(|status| status.st_dev);
        let has_one_device = lowers.iter().all(|layer| get_device(layer) == get_device(&upper));
        // A value has at most 255 bytes, so each layer is named relative to `/proc/self/fd`.
        let format_layer = |layer: &Layer| layer.fd.as_raw_fd().to_string();
        let options = [
            (c"lowerdir", Vec::from_iter(lowers.iter().map(format_layer)).join(":")),
            (c"upperdir", format_layer(&upper)),
            (c"workdir", format_layer(&work)),
            (c"userxattr", String::new()),
            // Unmounting would otherwise write out the whole of the store's file system.
            (c"volatile", String::new()),
            (c"index", "off".into()),
            (c"xino", if has_one_device { "off" } else { "on" }.into()),
        ];
        let options = options.map(|(key, value)| (key, to_c_path(value))).into();
        Self { lowers, upper, work, tmpfs_options: None, options, attributes, mount: None }
    }

    /// Describes a mount whose changes are in a tmpfs of `size` bytes.
    pub fn in_memory(lowers: Vec<Layer>, size: u64, attributes: u64) -> Result<Self, SetupError> {
        // Like the tmpfs that replaces it, this is on another file system than `lowers`.
        let [upper, work] = [(); 2].map(|()| Layer::open("/proc".as_ref()));
        let tmpfs_options = Some(crate::rootfs::format_tmpfs_options(size));
        Ok(Self { tmpfs_options, ..Self::new(lowers, upper?, work?, attributes) })
    }

    /// Creates the tmpfs of `upper` and `work`, if they need one. Does not allocate.
    fn create_memory_layer(&mut self) -> Result<(), Errno> {
        let Some(options) = &self.tmpfs_options else { return Ok(()) };
        let tmpfs = create_filesystem(c"tmpfs", options, self.attributes)?;
        // A layer must be attached in this namespace. No sandbox gets this directory.
        attach(tmpfs.as_fd(), open_path_no_symlinks(CWD, c"/proc/driver")?.as_fd())?;
        for (name, layer) in [(c"upper", &mut self.upper), (c"work", &mut self.work)] {
            fs::mkdirat(&tmpfs, name, Mode::from_raw_mode(0o755))?;
            let directory = fs::openat(&tmpfs, name, OFlags::CLOEXEC, Mode::empty())?;
            dup3(directory, &mut layer.fd, DupFlags::CLOEXEC)?;
        }
        Ok(())
    }

    /// Does not allocate.
    fn create(&mut self, index: usize, is_new_namespace: bool) -> Result<(), MountFailure> {
        let to_failure = |errno| MountFailure::Mount(index, errno);
        if is_new_namespace {
            let mut layers = self.lowers.iter_mut().chain([&mut self.upper, &mut self.work]);
            layers.try_for_each(Layer::reopen).map_err(to_failure)?;
        }
        self.create_memory_layer().map_err(to_failure)?;
        // Without attributes the kernel would mount, but could not replace a removed directory.
        let work =
            fs::openat(&self.work, c".", OFlags::CLOEXEC, Mode::empty()).map_err(to_failure)?;
        if fs::fremovexattr(work, c"user.overlay.opaque") == Err(Errno::NOTSUP) {
            let has_tmpfs = self.tmpfs_options.is_some();
            return Err(if has_tmpfs {
                MountFailure::NoMemoryXattrs
            } else {
                to_failure(Errno::INVAL)
            });
        }
        let mount = create_filesystem(c"overlay", &self.options, self.attributes);
        let mount = self.mount.insert(mount.map_err(to_failure)?);
        // The kernel mounts read-only if it cannot create its work directory, as on a full disk.
        let is_read_only =
            fs::fstatvfs(mount).map_err(to_failure)?.f_flag.contains(fs::StatVfsMountFlags::RDONLY);
        if is_read_only && self.attributes & libc::MOUNT_ATTR_RDONLY == 0 {
            let result = fs::mkdirat(&self.work, c"work", Mode::empty());
            return Err(to_failure(result.err().unwrap_or(Errno::ROFS)));
        }
        Ok(())
    }
}

/// Creates each of `mounts`, in `user_namespace` or else in this process's own. Does not allocate.
fn create_in_namespace(
    mounts: &mut [OverlayMount],
    user_namespace: Option<BorrowedFd>,
) -> Result<(), MountFailure> {
    if let Some(user_namespace) = user_namespace {
        namespace::enter(user_namespace).context(Step::EnterNamespace)?;
        namespace::unshare_with_cookie(namespace::CloneFlags::CLONE_NEWNS)
            .context(Step::CreateNamespaces)?;
    }
    rustix::process::chdir(c"/proc/self/fd").context(Step::MountOverlay)?;
    capabilities::raise_overlay_capabilities().context(Step::SetCapabilities)?;
    let mut mounts = mounts.iter_mut().enumerate();
    mounts.try_for_each(|(index, mount)| mount.create(index, user_namespace.is_some()))
}

/// Returns the detached mount for each of `mounts`. With a `user_namespace`, a child process enters
/// that to create them.
#[allow(unsafe_code)]
pub fn create_mounts(
    mut mounts: Vec<OverlayMount>,
    user_namespace: Option<BorrowedFd>,
) -> Result<Vec<OwnedFd>, MountFailure> {
    let mut result = Err(MountFailure::Mount(0, Errno::INTR));
    if user_namespace.is_some() {
        capabilities::raise_capabilities().context(Step::SetCapabilities)?;
        // SAFETY: a worker blocks all signals, and the child only makes system calls.
        let pid = unsafe { vfork(|| result = create_in_namespace(&mut mounts, user_namespace)) };
        let pid = pid.context(Step::SpawnProcess)?;
        retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty())).context(Step::WaitForProcess)?;
        // The child shared this memory, and its `setns` reset the flag to `fs.suid_dumpable`.
        capabilities::set_non_dumpable().context(Step::SetNonDumpable)?;
    } else {
        result = create_in_namespace(&mut mounts, None);
    }
    capabilities::clear_effective_capabilities().context(Step::SetCapabilities)?;
    result.map(|()| mounts.into_iter().filter_map(|mount| mount.mount).collect())
}
