//! Renames a directory that exists in a lower layer. Without redirects the kernel returns `EXDEV`
//! for that, which only `mv` handles.
//!
//! The tree is rebuilt under a temporary name from hard links, which copy each file to the upper
//! layer and keep its open descriptors valid. That is renamed, and only then is the source emptied,
//! so at every moment one of the two names has the whole tree.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ravelin_proto::overlay::MAX_TREE_DEPTH;
use ravelin_sys::file::read_symlink;
use ravelin_sys::tree::{
    Directory, READ_ACCESS, copy_mode_and_times, copy_xattrs, format_thread_fd_path, remove_tree,
};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, Stat, StatxFlags};
use rustix::io::{Errno, Result};

use super::is_on_overlayfs;
use crate::broker::AccessChecker;

/// The checker of this process's sandbox, if that has an overlayfs.
static CHECKER: OnceLock<&'static AccessChecker> = OnceLock::new();

/// Makes [`rename_entry`] rename lower directories, if `checker` allows the copy of each entry.
pub fn enable_directory_renames(checker: &'static AccessChecker) {
    CHECKER.get_or_init(|| checker);
}

/// The name and the inode number of each file of a source tree that has been linked. On Linux 6.1,
/// the two links of a file that was copied up can report different inode numbers.
type LinkedFiles = HashSet<(OsString, u64)>;

/// A name in an open directory.
#[derive(Clone, Copy)]
struct Entry<'a> {
    directory: BorrowedFd<'a>,
    name: &'a OsStr,
}

/// Like `renameat2`, but also renames a directory of an overlay's lower layers.
pub fn rename_entry(
    source_directory: impl AsFd,
    source_name: &OsStr,
    destination_directory: impl AsFd,
    destination_name: &OsStr,
    flags: RenameFlags,
) -> Result<()> {
    let source = Entry { directory: source_directory.as_fd(), name: source_name };
    let destination = Entry { directory: destination_directory.as_fd(), name: destination_name };
    let result = source.rename_to(destination, flags);
    let Some(checker) = CHECKER.get().filter(|_| result == Err(Errno::XDEV)) else { return result };
    if !is_on_overlayfs(source.directory) || source.get_mount_id()? != destination.get_mount_id()? {
        return result;
    }
    // The kernel has checked the permissions, and that neither entry contains the other.
    let entries = [source, destination].map(Entry::trim_slashes);
    if !flags.contains(RenameFlags::EXCHANGE) {
        return move_directory(entries[0], entries[1], flags, checker);
    }
    for entry in entries.into_iter().filter(|entry| entry.is_directory()) {
        replace_with_copy(entry, checker)?;
    }
    source.rename_to(destination, flags)
}

impl Entry<'_> {
    fn rename_to(self, destination: Entry, flags: RenameFlags) -> Result<()> {
        fs::renameat_with(self.directory, self.name, destination.directory, destination.name, flags)
    }

    fn trim_slashes(self) -> Self {
        let name = self.name.as_bytes().split(|byte| *byte == b'/').next().unwrap_or_default();
        Self { name: OsStr::from_bytes(name), ..self }
    }

    fn get_mount_id(self) -> Result<u64> {
        Ok(fs::statx(self.directory, c"", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
    }

    fn is_directory(self) -> bool {
        fs::statat(self.directory, self.name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(is_directory)
    }

    fn open_directory(self, access: Mode) -> Result<Directory> {
        Directory::open(self.directory, self.name, access)
    }

    fn get_path(self) -> Result<PathBuf> {
        Ok(read_symlink(CWD, format_thread_fd_path(self.directory))?.join(self.name))
    }
}

fn is_directory(status: Stat) -> bool {
    FileType::from_raw_mode(status.st_mode).is_dir()
}

/// Links the tree `source` under a temporary name in `directory`, and returns that name.
fn stage_copy(
    source: Entry,
    directory: BorrowedFd,
    checker: &AccessChecker,
) -> Result<(OsString, LinkedFiles)> {
    let mut random_bytes = [0; 8];
    rustix::rand::getrandom(&mut random_bytes, rustix::rand::GetRandomFlags::empty())?;
    let name = OsString::from(format!(".ravelin-rename-{:x}", u64::from_ne_bytes(random_bytes)));
    let mut linked_files = LinkedFiles::new();
    let copy = Entry { directory, name: &name };
    let result = link_tree(source, copy, &source.get_path()?, 0, checker, &mut linked_files);
    result.inspect_err(|_| _ = remove_tree(directory, &name))?;
    Ok((name, linked_files))
}

/// Creates `copy` with a hard link to each file of the directory `source`, whose path is `path`.
fn link_tree(
    source: Entry,
    copy: Entry,
    path: &Path,
    depth: usize,
    checker: &AccessChecker,
    linked_files: &mut LinkedFiles,
) -> Result<()> {
    if depth > MAX_TREE_DEPTH {
        return Err(Errno::XDEV);
    }
    let source = source.open_directory(READ_ACCESS)?;
    fs::mkdirat(copy.directory, copy.name, Mode::RWXU)?;
    let mut copy = copy.open_directory(Mode::RWXU)?;
    // The umask is a command's, and may have withheld some of that mode.
    copy.keep_mode();
    for name in source.list_names()? {
        let Some(status) = source.find_entry(&name)? else { continue };
        let path = path.join(&name);
        checker.check_copy_up(&path)?;
        if is_directory(status) {
            let [source, copy] =
                [&source, &copy].map(|parent| Entry { directory: parent.as_fd(), name: &name });
            link_tree(source, copy, &path, depth + 1, checker, linked_files)?;
        } else {
            // The number is read from the file that is linked, which a command could replace.
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = fs::openat(&source, &name, flags, Mode::empty())?;
            let file_path = format_thread_fd_path(file.as_fd());
            fs::linkat(CWD, file_path, &copy, &name, AtFlags::SYMLINK_FOLLOW)?;
            linked_files.insert((name, fs::fstat(&file)?.st_ino));
        }
    }
    // At its first listing the kernel removes an attribute from it, which `tar` would report.
    copy.list_names()?;
    let _ = fs::fchown(&copy, None, Some(Gid::from_raw(source.status.st_gid)));
    copy_xattrs(&source, &copy, |_| true);
    copy_mode_and_times(&source.status, &copy)
}

/// Removes the directory `source`, of which `copy` has links. An entry that a command has created
/// or replaced in `source` meanwhile is moved to `copy`. Any other leaves `copy` as it is.
fn remove_source(source: Entry, copy: Entry, linked_files: &LinkedFiles) -> Result<()> {
    let source_directory = source.open_directory(Mode::RWXU)?;
    let copy_directory = copy.open_directory(READ_ACCESS)?;
    for name in source_directory.list_names()? {
        let Some(status) = source_directory.find_entry(&name)? else { continue };
        let [source, copy] = [&source_directory, &copy_directory]
            .map(|parent| Entry { directory: parent.as_fd(), name: &name });
        let linked = copy_directory.find_entry(&name)?;
        if is_directory(status) && linked.is_some_and(is_directory) {
            remove_source(source, copy, linked_files)?;
        } else if linked_files.contains(&(name.clone(), status.st_ino))
            || linked.is_some_and(|linked| linked.st_ino == status.st_ino)
        {
            fs::unlinkat(source.directory, &name, AtFlags::empty())?;
        } else {
            source.rename_to(copy, RenameFlags::empty())?;
        }
    }
    drop(source_directory);
    fs::unlinkat(source.directory, source.name, AtFlags::REMOVEDIR)
}

fn move_directory(
    source: Entry,
    destination: Entry,
    flags: RenameFlags,
    checker: &AccessChecker,
) -> Result<()> {
    let existing_names =
        destination.open_directory(READ_ACCESS).and_then(|directory| directory.list_names());
    if existing_names.is_ok_and(|names| !names.is_empty()) {
        return Err(Errno::NOTEMPTY);
    }
    let (name, linked_files) = stage_copy(source, destination.directory, checker)?;
    let staged = Entry { directory: destination.directory, name: &name };
    staged
        .rename_to(destination, flags)
        .inspect_err(|_| _ = remove_tree(staged.directory, staged.name))?;
    remove_source(source, destination, &linked_files)
}

/// Replaces the directory `entry` with one that is only in the upper layer.
fn replace_with_copy(entry: Entry, checker: &AccessChecker) -> Result<()> {
    let (name, linked_files) = stage_copy(entry, entry.directory, checker)?;
    let staged = Entry { directory: entry.directory, name: &name };
    remove_source(entry, staged, &linked_files)?;
    staged.rename_to(entry, RenameFlags::NOREPLACE)
}
