//! Keeps the directories that lead to a protected mount from being renamed.
//!
//! The kernel does not rename a directory that is a mount point anywhere in the caller's mount
//! namespace. A mount on the directory itself would also make each rename across it fail with
//! `EXDEV`, so the mount is made on a copy of it that no path reaches.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use ravelin_policy::plan::Permission;
use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::mount::{attach, clone_tree};
use rustix::fs::CWD;

use crate::rootfs::mounts::get_attributes;

/// A detached mount of each directory.
pub struct FixedDirectories<'a>(Vec<(&'a Path, OwnedFd)>);

impl<'a> FixedDirectories<'a> {
    /// Must be called before anything is mounted below `paths`, which would be copied too.
    pub fn clone_mounts(paths: &'a BTreeSet<PathBuf>) -> Result<Self, SetupError> {
        let clone_mount = |path: &'a PathBuf| {
            let mount = open_path_no_symlinks(CWD, path).and_then(|directory| {
                clone_tree(directory.as_fd(), get_attributes(path, Permission::Read))
            });
            Ok((path.as_path(), mount.context_path(Step::Mount, path)?))
        };
        // The additional one is mounted on the last directory.
        paths.iter().chain(paths.last()).map(clone_mount).collect::<Result<_, _>>().map(Self)
    }

    /// Stacks the mounts on the directory `name` of the hidden mount `parent`. Each makes the root of
    /// the previous one a mount point.
    pub fn attach_mounts(self, parent: impl AsFd, name: &str) -> Result<(), SetupError> {
        let mut previous = None;
        for (path, mount) in self.0 {
            let target = previous.map_or_else(|| open_path_no_symlinks(&parent, name), Ok);
            target
                .and_then(|target| attach(mount.as_fd(), target.as_fd()))
                .context_path(Step::Mount, path)?;
            previous = Some(mount);
        }
        Ok(())
    }
}
