//! The one private directory of a sandbox without mounts: its home and its `TMPDIR`.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ravelin_policy::host::HostFilesystem;
use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_proto::request::Request;
use ravelin_sys::file::open_path_no_symlinks;
use rustix::fs::{CWD, Mode};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::host::LocalFilesystem;
use crate::rootfs::layout::Layout;

/// It is removed when dropped.
pub struct TemporaryHome(PathBuf);

impl TemporaryHome {
    /// Returns an unpredictable path in the caller's temporary directory.
    pub fn generate_path() -> Result<PathBuf, SetupError> {
        let mut random_bytes = [0; 8];
        getrandom(&mut random_bytes, GetRandomFlags::empty()).context(Step::GenerateRandom)?;
        let parent = std::env::temp_dir();
        let parent =
            LocalFilesystem.resolve_or_keep(&std::path::absolute(&parent).unwrap_or(parent));
        Ok(parent.join(format!("ravelin-{:016x}", u64::from_ne_bytes(random_bytes))))
    }

    /// Creates the directory `path`, with a symlink for each grant under the caller's real home.
    pub fn create(path: &Path, request: &Request) -> Result<Self, SetupError> {
        rustix::fs::mkdir(path, Mode::RWXU).context_path(Step::CreateDirectory, path)?;
        let home = Self(path.into());
        let mut layout = Layout::default();
        let real_home = LocalFilesystem.resolve_or_keep(&request.home);
        for rule in &request.paths {
            if let Ok(relative_path) = rule.path.strip_prefix(&real_home) {
                layout.add_symlink(&Path::new("/").join(relative_path), &rule.path);
            }
        }
        for (file_name, contents) in request.list_home_files() {
            layout.add_file(&Path::new("/").join(file_name), contents.into(), 0o644);
        }
        layout.apply_pending(home.open_directory()?.as_fd())?;
        Ok(home)
    }

    fn open_directory(&self) -> Result<OwnedFd, SetupError> {
        open_path_no_symlinks(CWD, &self.0).context_path(Step::OpenPath, &self.0)
    }
}

impl Drop for TemporaryHome {
    fn drop(&mut self) {
        if fs::remove_dir(&self.0).is_ok() || fs::remove_dir_all(&self.0).is_ok() {
            return;
        }
        // Some programs leave directories that even their owner may not modify.
        let mut directories = vec![self.0.clone()];
        while let Some(directory) = directories.pop() {
            let _ = fs::set_permissions(&directory, fs::Permissions::from_mode(0o700));
            let entries = directory.read_dir().into_iter().flatten().flatten();
            let subdirectories =
                entries.filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_dir()));
            directories.extend(subdirectories.map(|entry| entry.path()));
        }
        let _ = fs::remove_dir_all(&self.0);
    }
}
