//! The helper's cgroups: one for each caller, which has the policy's limits on the total, and in it
//! one for each sandbox.

use std::collections::HashMap;
use std::rc::{Rc, Weak};

use ravelin_proto::error::*;
use ravelin_proto::request::Limits;
use ravelin_sandbox::cgroup::{self, CONTROLLERS, Cgroup};

use super::pool::IDLE_WORKERS_PER_CALLER;
use super::reactor::Id;

/// Added to a caller's process limit, for its idle workers and one sandbox's supervisors.
const EXTRA_PROCESSES: u32 = IDLE_WORKERS_PER_CALLER as u32 + 3;

pub struct Cgroups {
    root: Result<Cgroup, CgroupError>,
    callers: HashMap<u32, Weak<Cgroup>>,
    caller_limits: Limits,
}

/// A sandbox's cgroup. The caller's cgroup is removed with the last of these.
pub struct SandboxCgroup {
    pub leaf: Cgroup,
    _caller: Rc<Cgroup>,
}

impl Cgroups {
    /// An installed helper uses the cgroup that systemd delegates. A dev machine creates a
    /// transient one.
    pub fn create(is_dev: bool) -> Self {
        let root = match is_dev {
            true => cgroup::create_process_subtree(&CONTROLLERS),
            false => cgroup::get_current_cgroup()
                .and_then(|current| cgroup::create_subtree(&current, "callers", &CONTROLLERS)),
        };
        Self { root, callers: HashMap::new(), caller_limits: Limits::default() }
    }

    pub fn set_caller_limits(&mut self, caller_limits: Limits) {
        self.caller_limits = caller_limits;
        for limit_files in
            self.callers.values().flat_map(Weak::upgrade).map(|caller| caller.open_limit_files())
        {
            limit_files.clear_limits();
            // If this fails, so does setting each sandbox's own limits, which rejects the request.
            let _ = limit_files.set_limits(caller_limits, EXTRA_PROCESSES);
        }
    }

    /// Returns the controllers that the policy's limits need and the callers' cgroups would lack.
    pub fn find_missing_controllers(&self) -> Vec<&'static str> {
        let enabled = self.root.as_ref().map(Cgroup::read_enabled_controllers).unwrap_or_default();
        ravelin_policy::limits::list_controllers(self.caller_limits)
            .into_iter()
            .filter(|name| !enabled.contains(name))
            .collect()
    }

    pub fn create_sandbox_cgroup(
        &mut self,
        uid: u32,
        worker_id: Id,
    ) -> Result<SandboxCgroup, CgroupError> {
        let caller = match self.callers.get(&uid).and_then(Weak::upgrade) {
            Some(caller) => caller,
            None => {
                let caller = Rc::new(cgroup::create_subtree(
                    self.root.as_ref().map_err(Clone::clone)?.path(),
                    &uid.to_string(),
                    &CONTROLLERS,
                )?);
                caller.open_limit_files().set_limits(self.caller_limits, EXTRA_PROCESSES)?;
                self.callers.insert(uid, Rc::downgrade(&caller));
                caller
            }
        };
        Ok(SandboxCgroup {
            leaf: Cgroup::create(caller.path().join(worker_id.to_string()))?,
            _caller: caller,
        })
    }
}
