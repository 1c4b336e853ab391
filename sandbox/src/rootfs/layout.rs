//! A list of files and mounts to create under a root directory. Adding to it allocates, and
//! applying it does not.

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_sys::file::{open_path_no_symlinks, to_c_path};
use ravelin_sys::mount::{attach, clone_tree, remount_read_only};
use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

pub enum MountSource {
    /// A mount that is not attached yet.
    Detached(OwnedFd),
    /// A file on a mount that an earlier operation attaches, with these mount attributes.
    Deferred(OwnedFd, u64),
    /// The host's file at this path when the layout is applied, with these mount attributes.
    Host(CString, u64),
    /// A path relative to the layout's own root, with these mount attributes.
    Internal(CString, u64),
}

enum Operation {
    CreateDirectory(Mode),
    CreateFile(Vec<u8>, Mode),
    CreateSymlink(CString),
    CreateMountPoint,
    RemountReadOnly,
    Mount { source: MountSource, is_optional: bool },
}

/// Its paths are absolute and have no `..`. Nothing is created under a mount or a symlink, where it
/// would be among the host's files.
#[derive(Default)]
pub struct Layout {
    operations: Vec<(CString, Operation)>,
    directories: BTreeSet<PathBuf>,
    /// The mounts, symlinks and regular files.
    occupied_paths: BTreeSet<PathBuf>,
    /// Whether the root already has files, which are kept or replaced. Applying it then allocates.
    is_over_image: bool,
}

/// Converts the absolute `path` to one that is relative to the layout's root.
pub fn to_relative_c_path(path: &Path) -> CString {
    to_c_path(path.strip_prefix("/").unwrap_or(path))
}

impl Layout {
    pub fn new_over_image() -> Self {
        Self { is_over_image: true, ..Self::default() }
    }

    /// Whether `path` is at or under a mount, a symlink or a regular file.
    pub fn is_occupied(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.occupied_paths.contains(ancestor))
    }

    fn push_operation(&mut self, path: &Path, operation: Operation) {
        self.operations.push((to_relative_c_path(path), operation));
    }

    /// Adds the directory `path` and its ancestors, unless something is there already.
    pub fn add_directory(&mut self, path: &Path, mode: u32) {
        if self.prepare_parent(path) {
            self.directories.insert(path.into());
            self.push_operation(path, Operation::CreateDirectory(Mode::from_raw_mode(mode)));
        }
    }

    /// Adds the ancestors of `path`. Returns false if nothing can be created at `path`.
    fn prepare_parent(&mut self, path: &Path) -> bool {
        let parent =
            path.parent().filter(|_| !self.directories.contains(path) && !self.is_occupied(path));
        parent.inspect(|parent| self.add_directory(parent, 0o755)).is_some()
    }

    fn add_leaf(&mut self, path: &Path, operation: Operation) {
        if self.prepare_parent(path) {
            self.occupied_paths.insert(path.into());
            self.push_operation(path, operation);
        }
    }

    pub fn add_file(&mut self, path: &Path, contents: Vec<u8>, mode: u32) {
        self.add_leaf(path, Operation::CreateFile(contents, Mode::from_raw_mode(mode)));
    }

    pub fn add_symlink(&mut self, path: &Path, target: &Path) {
        self.add_leaf(path, Operation::CreateSymlink(to_c_path(target)));
    }

    pub fn add_mount(&mut self, path: &Path, source: MountSource, is_directory: bool) {
        if is_directory {
            self.add_directory(path, 0o755);
            self.occupied_paths.insert(path.into());
        } else {
            self.add_leaf(path, Operation::CreateMountPoint);
        }
        self.push_operation(path, Operation::Mount { source, is_optional: false });
    }

    /// Bind-mounts one of the layout's own directories on itself. Files can still be added in it.
    pub fn bind_directory(&mut self, path: &Path, attributes: u64) {
        let source = MountSource::Internal(to_relative_c_path(path), attributes);
        self.push_operation(path, Operation::Mount { source, is_optional: false });
    }

    /// Hides the mount at `path` under the layout's own directory `empty`, in which files can be added.
    pub fn mount_empty_directory_over(&mut self, path: &Path, empty: &Path, attributes: u64) {
        self.add_directory(empty, 0o755);
        let source = MountSource::Internal(to_relative_c_path(empty), attributes);
        self.push_operation(path, Operation::Mount { source, is_optional: false });
        self.occupied_paths.remove(path);
    }

    /// Makes such a directory's mount read-only, unless something has been mounted over it.
    pub fn remount_read_only(&mut self, path: &Path) {
        if !self.is_occupied(path) {
            self.push_operation(path, Operation::RemountReadOnly);
        }
    }

    /// Mounts a file at `path`, over a symlink too. Under a mount it is skipped if nothing is there.
    pub fn mount_file_over(&mut self, path: &Path, source: MountSource) {
        self.add_leaf(path, Operation::CreateMountPoint);
        self.push_operation(path, Operation::Mount { source, is_optional: true });
    }

    /// Applies the operations under `root`, without allocating. The umask must be 0. An error comes
    /// with the relative path of its operation.
    pub fn apply(&self, root: BorrowedFd) -> Result<(), (&CString, Errno)> {
        let mut operations = self.operations.iter();
        operations.try_for_each(|(path, operation)| {
            let apply = if self.is_over_image { apply_over_image } else { apply_operation };
            apply(root, path, operation).map_err(|errno| (path, errno))
        })
    }

    /// Applies the operations that were added since the last call.
    pub fn apply_pending(&mut self, root: BorrowedFd) -> Result<(), SetupError> {
        if let Err((path, errno)) = self.apply(root) {
            return Err(errno).context_path(
                Step::PopulateRoot,
                Path::new("/").join(OsStr::from_bytes(path.as_bytes())),
            );
        }
        self.operations.clear();
        Ok(())
    }
}

/// Applies `operation` where something may exist already. A file of the right type is kept, and
/// anything else but a directory is replaced. No symlink is followed.
fn apply_over_image(root: BorrowedFd, path: &CString, operation: &Operation) -> Result<(), Errno> {
    if matches!(operation, Operation::Mount { .. } | Operation::RemountReadOnly) {
        return apply_operation(root, path, operation);
    }
    let path = Path::new(OsStr::from_bytes(path.as_bytes()));
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let parent = open_path_no_symlinks(root, Path::new(".").join(parent))?;
    let stat = fs::statat(&parent, name, fs::AtFlags::SYMLINK_NOFOLLOW);
    match (stat.map(|stat| FileType::from_raw_mode(stat.st_mode)), operation) {
        (Err(Errno::NOENT), _) => {}
        (Err(errno), _) => return Err(errno),
        (Ok(FileType::Directory), Operation::CreateDirectory(_)) => return Ok(()),
        (Ok(FileType::RegularFile | FileType::CharacterDevice), Operation::CreateMountPoint) => {
            return Ok(());
        }
        (Ok(_), _) => fs::unlinkat(&parent, name, fs::AtFlags::empty())?,
    }
    apply_operation(parent.as_fd(), &to_c_path(name), operation)
}

fn apply_operation(root: BorrowedFd, path: &CString, operation: &Operation) -> Result<(), Errno> {
    match operation {
        Operation::CreateDirectory(mode) => fs::mkdirat(root, path, *mode),
        Operation::CreateSymlink(target) => fs::symlinkat(target, root, path),
        Operation::CreateMountPoint => {
            fs::mknodat(root, path, FileType::RegularFile, Mode::RUSR, 0)
        }
        Operation::RemountReadOnly => remount_read_only(open_path_no_symlinks(root, path)?.as_fd()),
        Operation::CreateFile(contents, mode) => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let byte_count = rustix::io::write(fs::openat(root, path, flags, *mode)?, contents)?;
            if byte_count == contents.len() { Ok(()) } else { Err(Errno::NOSPC) }
        }
        Operation::Mount { source, is_optional } => {
            let mut flags = OFlags::PATH | OFlags::CLOEXEC;
            flags.set(OFlags::NOFOLLOW, *is_optional);
            let target =
                match fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
                    Err(Errno::NOENT | Errno::LOOP) if *is_optional => return Ok(()),
                    result => result?,
                };
            let (directory, path, attributes) = match source {
                MountSource::Detached(tree) => return attach(tree.as_fd(), target.as_fd()),
                MountSource::Deferred(file, attributes) => {
                    return attach(clone_tree(file.as_fd(), *attributes)?.as_fd(), target.as_fd());
                }
                MountSource::Host(path, attributes) => (CWD, path, attributes),
                MountSource::Internal(path, attributes) => (root, path, attributes),
            };
            let tree = clone_tree(open_path_no_symlinks(directory, path)?.as_fd(), *attributes)?;
            attach(tree.as_fd(), target.as_fd())
        }
    }
}
