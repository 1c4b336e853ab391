//! The `landlock` backend: Landlock, seccomp and one temporary directory, with no namespaces.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use ravelin_policy::plan::{EnforcementPlan, PathSource, Permission, StreamExposure};
use ravelin_proto::error::{Context, SetupError, Step};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{getpid, set_child_subreaper};

use crate::capabilities;
use crate::landlock::Ruleset;
use crate::opened_request::OpenedPath;
use crate::sandbox::SandboxResources;

/// Builds the rulesets, drops every privilege, and makes this process a subreaper.
pub fn apply_plan(
    plan: &EnforcementPlan,
    opened_paths: &[OpenedPath],
) -> Result<SandboxResources, SetupError> {
    let brokered = plan.get_syscall_rules(StreamExposure::default()).brokered;
    let create_ruleset =
        |is_needed: bool| plan.landlock_abi().filter(|_| is_needed).map(Ruleset::new).transpose();
    let mut command_ruleset = create_ruleset(true)?;
    // What the broker opens or connects to for a command, it does under the same rules.
    let mut supervisor_ruleset = create_ruleset(brokered.writes || brokered.sockets)?;
    let entries = if command_ruleset.is_some() { plan.filesystem().entries() } else { &[] };
    for entry in entries {
        let opened_here;
        let fd = match entry.source {
            PathSource::Grant(index) => &opened_paths[index].fd,
            _ => {
                let Some(fd) = open_if_present(&entry.path)? else { continue };
                opened_here = fd;
                &opened_here
            }
        };
        for ruleset in command_ruleset.iter_mut().chain(&mut supervisor_ruleset) {
            ruleset.allow_path(fd.as_fd(), entry.permission)?;
        }
    }
    if let Some(ruleset) = supervisor_ruleset.as_mut().filter(|_| brokered.terminals)
        && let Some(devpts) = open_if_present(Path::new("/dev/pts"))?
    {
        ruleset.allow_path(devpts.as_fd(), Permission::Device)?;
    }
    // The supervisor removes the temporary home at the end.
    if let Some(ruleset) = &mut supervisor_ruleset
        && let Some(parent) = plan.filesystem().temporary_home.as_deref().and_then(Path::parent)
        && let Some(parent) = open_if_present(parent)?
    {
        ruleset.allow_directory_removal(parent.as_fd())?;
    }
    capabilities::set_no_new_privs().context(Step::DropPrivileges)?;
    capabilities::drop_capabilities().context(Step::DropPrivileges)?;
    set_child_subreaper(Some(getpid())).context(Step::SetSubreaper)?;
    Ok(SandboxResources { supervisor_ruleset, command_ruleset, ..SandboxResources::default() })
}

/// Opens what `path` resolves to, if this host has it.
fn open_if_present(path: &Path) -> Result<Option<OwnedFd>, SetupError> {
    match rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => Ok(None),
        result => result.map(Some).context_path(Step::OpenPath, path),
    }
}
