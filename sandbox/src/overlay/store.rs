//! Opens an overlay's directories in the caller's store, with the caller's credentials.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_policy::host::is_normalized_absolute;
use ravelin_proto::error::{Context, ErrorPath, RequestError, SetupError, Step};
use ravelin_proto::overlay::{
    HEAD_RECORD, LAYERS_DIRECTORY, MAX_LOWER_LAYERS, MOUNT_LOCK, MountError, NAMES_DIRECTORY,
    OverlayRequest, WORK_DIRECTORY, format_head,
};
use ravelin_sys::file::{open_path_no_symlinks, read_symlink};
use ravelin_sys::tree::Directory;
use rustix::fs::{self, AtFlags, CWD, FileType, FlockOperation, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use super::mount::{Layer, OverlayMount};
use super::{MountedOverlay, RestoreServer, SizeLimit, WorkerContext};

/// The depth of the kernel's deepest file in a work directory, `incompat/volatile/dirty`.
const MAX_WORK_DEPTH: usize = 3;

/// An overlay that no other sandbox has, and whose layers are those of `request`.
pub struct LockedOverlay<'a> {
    pub request: &'a OverlayRequest,
    store: OwnedFd,
    /// The overlay's directory, relative to `store`.
    directory: PathBuf,
    lock: OwnedFd,
}

fn is_file_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains('/')
}

/// Opens `path` in `store`. A symlink or a mount could lead to files that the policy does not allow.
fn open_in_store(store: &OwnedFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let resolve_flags = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
    fs::openat2(store, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve_flags)
}

/// Whether `fd` is open for writing to the file of `status`.
fn is_writable_descriptor(fd: &OwnedFd, status: &Stat) -> bool {
    let get_inode = |status: &Stat| (status.st_dev, status.st_ino);
    fs::fcntl_getfl(fd).is_ok_and(|flags| flags & OFlags::RWMODE == OFlags::WRONLY)
        && fs::fstat(fd).is_ok_and(|actual| get_inode(&actual) == get_inode(status))
}

/// Removes what the last mount left in `directory`, to a depth of `max_depth`. That includes the
/// marker of a volatile mount, with which the kernel rejects the next one. Fails with `ENOTEMPTY`
/// at any other file, which the kernel would delete whatever the policy's denies.
fn clear_work_directory(directory: &Directory, max_depth: usize) -> Result<(), Errno> {
    for name in directory.list_names()? {
        let Some(status) = directory.find_entry(&name)? else { continue };
        let file_type = FileType::from_raw_mode(status.st_mode);
        let is_kernel_entry = file_type == FileType::CharacterDevice
            || matches!(name.as_bytes(), b"incompat" | b"volatile" | b"dirty" | [b'#', ..]);
        let depth = max_depth.checked_sub(1).filter(|_| is_kernel_entry).ok_or(Errno::NOTEMPTY)?;
        let mut flags = AtFlags::empty();
        if file_type.is_dir() {
            clear_work_directory(&Directory::open(directory, &name, Mode::RWXU)?, depth)?;
            flags = AtFlags::REMOVEDIR;
        }
        fs::unlinkat(directory, &name, flags)?;
    }
    Ok(())
}

impl<'a> LockedOverlay<'a> {
    pub fn open(
        request: &'a OverlayRequest,
        worker: Option<WorkerContext>,
    ) -> Result<Self, RequestError> {
        let OverlayRequest { name, upper, lowers, .. } = request;
        if !is_normalized_absolute(&request.store)
            || lowers.len() > MAX_LOWER_LAYERS
            || !lowers.iter().chain([name, upper]).all(|name| is_file_name(name))
        {
            return Err(MountError::Malformed.into());
        }
        let store = open_path_no_symlinks(CWD, &request.store)
            .context_path(Step::OpenPath, &request.store)?;
        let directory = Path::new(NAMES_DIRECTORY).join(name);
        let changed = || MountError::Changed(name.clone());
        let lock_path = directory.join(MOUNT_LOCK);
        let lock = match open_in_store(&store, &lock_path, OFlags::PATH) {
            Err(Errno::NOENT) => return Err(changed().into()),
            result => result.context_path(Step::OpenPath, request.store.join(&lock_path))?,
        };
        let status = fs::fstat(&lock).context(Step::StatPath)?;
        if status.st_uid != rustix::process::geteuid().as_raw()
            || !FileType::from_raw_mode(status.st_mode).is_file()
        {
            return Err(MountError::Malformed.into());
        }
        // A worker is in the helper's mount namespace, where the caller may have more access.
        let is_proof = |fd: &OwnedFd| is_writable_descriptor(fd, &status);
        if worker.is_some_and(|worker| !worker.request_fds.iter().any(is_proof)) {
            return Err(MountError::StoreNotWritable(ErrorPath::new(&request.store)).into());
        }
        let lock_file = ravelin_sys::file::format_proc_fd_path(lock.as_fd());
        let lock = fs::open(lock_file, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
            .context_path(Step::OpenPath, request.store.join(&lock_path))?;
        if !acquire_lock(&lock) {
            return Err(MountError::InUse(name.clone()).into());
        }
        let head = open_in_store(&store, &directory, OFlags::PATH)
            .and_then(|directory| read_symlink(directory, HEAD_RECORD));
        if !head.is_ok_and(|head| head.as_os_str() == format_head(upper, lowers).as_str()) {
            return Err(changed().into());
        }
        Ok(Self { request, store, directory, lock })
    }

    fn open_directory(&self, path: &Path) -> Result<OwnedFd, SetupError> {
        open_in_store(&self.store, path, OFlags::PATH | OFlags::DIRECTORY)
            .context_path(Step::OpenPath, self.request.store.join(path))
    }

    fn open_layer(&self, path: &Path) -> Result<Layer, SetupError> {
        Ok(Layer::new(&self.request.store.join(path), self.open_directory(path)?))
    }

    /// Describes the mount of the tree `key`, with the layers of `base` at the bottom.
    pub fn describe_mount(
        &self,
        key: &str,
        base: Vec<Layer>,
        attributes: u64,
    ) -> Result<OverlayMount, SetupError> {
        let open_tree = |id| self.open_layer(&Path::new(LAYERS_DIRECTORY).join(id).join(key));
        let mut lowers = Vec::new();
        for id in &self.request.lowers {
            match open_tree(id) {
                // The layer was written before the overlay had this tree.
                Err(error) if error.errno == Errno::NOENT.into() => {
                    self.open_directory(&Path::new(LAYERS_DIRECTORY).join(id))?;
                }
                layer => lowers.push(layer?),
            }
        }
        lowers.extend(base);
        let work_path = self.directory.join(WORK_DIRECTORY).join(key);
        let work = self.open_layer(&work_path)?;
        match Directory::open(&work, "work", Mode::RWXU) {
            Err(Errno::NOENT) => Ok(()),
            result => result.and_then(|directory| clear_work_directory(&directory, MAX_WORK_DEPTH)),
        }
        .context_path(Step::OpenPath, self.request.store.join(work_path))?;
        Ok(OverlayMount::new(lowers, open_tree(&self.request.upper)?, work, attributes))
    }

    /// Opens what the sandbox needs once the overlay is mounted.
    pub fn finish(self) -> Result<MountedOverlay, SetupError> {
        let create_server = || {
            RestoreServer::listen(self.open_directory(&self.directory)?.as_fd())
                .context_path(Step::Listen, self.request.store.join(&self.directory))
        };
        let create_limit = |limit| {
            let upper = Path::new(LAYERS_DIRECTORY).join(&self.request.upper);
            self.open_directory(&upper).map(|layer| SizeLimit::new(layer, limit))
        };
        Ok(MountedOverlay {
            restore_server: self.request.serves_restore.then(create_server).transpose()?,
            size_limit: self.request.size_limit.map(create_limit).transpose()?,
            lock: self.lock,
        })
    }
}

/// Locks `file`. It waits briefly, since a call that only lists overlays also takes the lock.
fn acquire_lock(file: &OwnedFd) -> bool {
    const ATTEMPT_COUNT: u32 = 50;
    (0..ATTEMPT_COUNT).any(|attempt| {
        if attempt > 0 {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        fs::flock(file, FlockOperation::NonBlockingLockExclusive).is_ok()
    })
}
