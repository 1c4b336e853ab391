//! Implements the host queries that an enforcement plan depends on.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use ravelin_policy::host::{FileType, HostFilesystem};
use ravelin_policy::plan::{Backend, KernelFeatures, PlanContext};
use ravelin_proto::error::{Context, ErrorPath, InvalidRequest, RequestError, Step};
use ravelin_sys::symlink;
use rustix::io::Errno;
use rustix::process::{PidfdGetfdFlags, geteuid, pidfd_getfd};

pub use crate::quarantine::{History, find_committed_files};

/// The file system of this process's mount namespace.
pub struct LocalFilesystem;

impl HostFilesystem for LocalFilesystem {
    fn resolve_path(
        &self,
        path: &Path,
        symlinks: &mut Vec<PathBuf>,
    ) -> Result<PathBuf, RequestError> {
        let resolved = symlink::resolve(Path::new("/"), path, symlinks);
        Ok(resolved.map_err(|error| InvalidRequest::HiddenPath(ErrorPath::new(error.0)))?)
    }

    fn list_directory(&self, directory: &Path) -> Result<Vec<PathBuf>, RequestError> {
        let paths = directory
            .read_dir()
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        Ok(paths.context_path(Step::ListDirectory, directory)?)
    }

    fn get_file_type(&self, path: &Path) -> Option<FileType> {
        Some(match path.metadata().ok()?.file_type() {
            file_type if file_type.is_dir() => FileType::Directory,
            file_type if file_type.is_socket() => FileType::Socket,
            _ => FileType::Other,
        })
    }

    fn has_prefix(&self, path: &Path, prefix: &[u8]) -> bool {
        let mut buffer = vec![0; prefix.len()];
        let open_file = || {
            File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
        };
        path.is_file()
            && open_file().and_then(|mut file| file.read_exact(&mut buffer)).is_ok()
            && buffer == prefix
    }
}

/// Detects what the kernel allows this process.
pub fn detect_kernel_features() -> KernelFeatures {
    let ptrace_scope = fs::read("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    KernelFeatures {
        landlock_abi: ravelin_sys::landlock::get_abi(),
        can_trace_children: ptrace_scope.first() < Some(&b'2'),
        has_inherited_listener: ravelin_sys::seccomp::has_inherited_listener(),
        // The call fails with another error if a seccomp filter forbids it.
        can_copy_fds: pidfd_getfd(rustix::fs::CWD, 0, PidfdGetfdFlags::empty()).err()
            == Some(Errno::BADF),
    }
}

/// Returns the context in which this process plans a request for `backend`.
pub fn create_plan_context(backend: Backend, features: KernelFeatures) -> PlanContext<'static> {
    PlanContext {
        backend,
        features,
        host: &LocalFilesystem,
        is_root: geteuid().is_root(),
        cgroup_error: None,
        temporary_home: None,
        has_mount_fallback: false,
        has_git_filter: false,
        unsupervised_rules: Vec::new(),
    }
}
