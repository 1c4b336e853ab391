//! The cgroup of one sandbox on a direct backend.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use ravelin_policy::host::HostFilesystem;
use ravelin_policy::limits::list_controllers;
use ravelin_proto::error::CgroupError;
use ravelin_proto::request::{Access, PathRule, Request};

use super::{CGROUP_ROOT, Cgroup, create_process_subtree};
use crate::host::LocalFilesystem;

/// Dropping it kills whatever is still inside.
pub struct TransientCgroup {
    pub cgroup: Cgroup,
    _parent: Cgroup,
}

impl TransientCgroup {
    /// Creates a cgroup with the limits of `request`, and makes its files read-only in the request.
    pub fn create(request: &mut Request, supervisor_count: u32) -> Result<Self, CgroupError> {
        let parent = create_process_subtree(&list_controllers(request.limits))?;
        let cgroup = Cgroup::create(parent.path().join("sandbox"))?;
        cgroup.open_limit_files().set_limits(request.limits, supervisor_count)?;
        // The files are the caller's, so a command that could write them could lift its limits.
        let covers_cgroups = |rule: &PathRule| {
            rule.access == Access::Write
                && Path::new(CGROUP_ROOT).starts_with(LocalFilesystem.resolve_or_keep(&rule.path))
        };
        if request.paths.iter().any(covers_cgroups) {
            request.paths.push(PathRule { path: CGROUP_ROOT.into(), access: Access::Read });
        }
        Ok(Self { cgroup, _parent: parent })
    }
}

impl Drop for TransientCgroup {
    /// Without a pid namespace, a command outlives a supervisor that ran out of memory.
    fn drop(&mut self) {
        for _ in 0..500 {
            if !fs::remove_dir(self.cgroup.path())
                .is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
            {
                break;
            }
            let _ = fs::write(self.cgroup.path().join("cgroup.kill"), "1");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
