//! Emulates the dumpable flag for traced processes.
//!
//! The broker could not read the arguments of a process that had cleared the kernel's flag. Under a
//! deny there is already no core file and no access to another process's memory, so the emulated
//! flag only has to restrict `/proc`. Without a deny it restricts only `ptrace`, which is reported.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;

use ravelin_sys::procfs::{Stat, Status};

use super::mutex::lock;

/// The entries of `/proc/PID` that only a process which may trace `PID` can open.
#[rustfmt::skip]
const PRIVATE_PROC_ENTRIES: [&str; 14] = [
    "auxv", "cwd", "environ", "exe", "fd", "fdinfo", "map_files", "maps", "mem", "pagemap", "root",
    "smaps", "smaps_rollup", "syscall",
];

/// The ids of the processes that are not dumpable.
#[derive(Default)]
pub struct DumpableFlags(Mutex<BTreeSet<i32>>);

impl DumpableFlags {
    pub fn is_dumpable(&self, process_id: i32) -> bool {
        !lock(&self.0).contains(&process_id)
    }

    pub fn set_dumpable(&self, process_id: i32, is_dumpable: bool) {
        let mut process_ids = lock(&self.0);
        if is_dumpable {
            process_ids.remove(&process_id)
        } else {
            process_ids.insert(process_id)
        };
    }

    /// Gives the new thread or process `child_id` its parent's flag.
    pub fn inherit_flag(&self, child_id: i32) {
        let mut process_ids = lock(&self.0);
        if !process_ids.is_empty()
            && Stat::read(child_id).is_ok_and(|stat| process_ids.contains(&stat.parent_id))
        {
            process_ids.insert(child_id);
        }
    }

    /// Returns the process that is not dumpable, if `path` is one of its private entries in the
    /// directory of its thread `thread_id`.
    pub fn find_private_owner(&self, path: &Path, thread_id: i32) -> Option<i32> {
        let is_private =
            |name: &std::ffi::OsStr| PRIVATE_PROC_ENTRIES.iter().any(|entry| name == *entry);
        if lock(&self.0).is_empty() || !path.iter().any(is_private) {
            return None;
        }
        let process_id = Status::read(thread_id).ok()?.get_process_id().ok()?;
        (!self.is_dumpable(process_id)).then_some(process_id)
    }
}
