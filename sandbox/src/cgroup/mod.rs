//! Limits on a whole sandbox, enforced by cgroup v2.

mod delegation;
mod transient;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ravelin_proto::error::{CgroupError, Context, OsError, SetupError, Step};
use ravelin_proto::request::Limits;

pub use self::delegation::{
    create_process_subtree, create_subtree, find_delegated_cgroup, get_current_cgroup,
};
pub(crate) use self::transient::TransientCgroup;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
pub const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
/// The kernel's smallest quota is 1 ms in each period, so this allows a hundredth of a CPU.
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
/// The kernel's highest `pids.max`.
const MAX_PIDS: u32 = 1 << 22;
/// How many threads a broker keeps, which `pids.max` leaves capacity for.
pub(crate) const BROKER_THREAD_COUNT: u32 = 2;

/// A cgroup that Ravelin created. It is removed when dropped, if it is empty by then.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create(path: PathBuf) -> Result<Self, SetupError> {
        fs::create_dir_all(&path).context_path(Step::CreateCgroup, &path)?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the controllers that are enabled for its children.
    pub fn read_enabled_controllers(&self) -> Vec<&'static str> {
        delegation::read_controllers(&self.0.join("cgroup.subtree_control"))
    }

    pub(crate) fn open_directory(&self) -> Result<OwnedFd, SetupError> {
        File::open(&self.0).map(OwnedFd::from).context_path(Step::OpenPath, &self.0)
    }

    /// Opens its limit files, so that this process can still write them after dropping privileges.
    pub fn open_limit_files(&self) -> LimitFiles {
        let open_file = |name| LimitFile {
            name,
            file: File::options().write(true).open(self.0.join(name)).map_err(OsError::from),
        };
        let [memory, swap, pids, cpu] =
            ["memory.max", "memory.swap.max", "pids.max", "cpu.max"].map(open_file);
        LimitFiles { memory, swap, pids, cpu }
    }

    pub fn open_oom_counter(&self) -> OomCounter {
        OomCounter(File::open(self.0.join("memory.events")).ok())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

struct LimitFile {
    name: &'static str,
    file: Result<File, OsError>,
}

impl LimitFile {
    /// Writes `value`, if there is one.
    fn write_limit(&self, value: Option<impl ToString>) -> Result<(), CgroupError> {
        let Some(value) = value else { return Ok(()) };
        let to_error = |errno: &OsError| CgroupError::MissingController {
            file_name: self.name.into(),
            errno: *errno,
        };
        let result: io::Result<()> =
            self.file.as_ref().map_err(to_error)?.write_all(value.to_string().as_bytes());
        Ok(result.context_path(Step::SetCgroupLimit, self.name)?)
    }
}

pub struct LimitFiles {
    memory: LimitFile,
    swap: LimitFile,
    pids: LimitFile,
    cpu: LimitFile,
}

impl LimitFiles {
    /// Sets `limits`. The process limit is raised by `supervisor_count` and by a broker's threads,
    /// which are not the command's.
    pub fn set_limits(&self, limits: Limits, supervisor_count: u32) -> Result<(), CgroupError> {
        let add_overhead =
            |count: u32| count.saturating_add(supervisor_count + BROKER_THREAD_COUNT).min(MAX_PIDS);
        let format_quota = |millicpus| {
            format!(
                "{} {CPU_PERIOD_MICROSECONDS}",
                u64::from(millicpus) * CPU_PERIOD_MICROSECONDS / 1000
            )
        };
        self.memory.write_limit(limits.memory)?;
        // A kernel that cannot swap has no such file.
        self.swap.write_limit((limits.memory.is_some() && self.swap.file.is_ok()).then_some(0))?;
        self.pids.write_limit(limits.pids.map(add_overhead))?;
        self.cpu.write_limit(limits.millicpus.map(format_quota))
    }

    pub fn clear_limits(&self) {
        for file in [&self.memory, &self.swap, &self.pids, &self.cpu] {
            let _ = file.write_limit(Some("max"));
        }
    }
}

/// Counts the processes that were killed at a cgroup's memory limit.
#[derive(Default)]
pub struct OomCounter(Option<File>);

impl OomCounter {
    pub(crate) fn get_fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(AsFd::as_fd)
    }

    pub fn read_kill_count(&self) -> u64 {
        let mut buffer = [0; 256];
        let length =
            self.0.as_ref().and_then(|file| file.read_at(&mut buffer, 0).ok()).unwrap_or(0);
        let events = String::from_utf8_lossy(&buffer[..length]);
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }
}
