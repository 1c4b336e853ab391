//! Finds this process's cgroup, and creates subtrees with controllers in it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ravelin_proto::error::{CgroupError, Context, SetupError, Step};

use super::{CGROUP_ROOT, CONTROLLERS, Cgroup};

/// The child cgroup that takes a cgroup's processes, so that the parent can enable controllers.
const PROCESS_LEAF: &str = "ravelin-processes";
/// The prefix of a subtree's name. The id of the process that created it follows.
const SUBTREE_PREFIX: &str = "ravelin-";

/// Returns the directory of this process's cgroup, or its parent if Ravelin moved the process.
pub fn get_current_cgroup() -> Result<PathBuf, CgroupError> {
    const MEMBERSHIP_FILE: &str = "/proc/self/cgroup";
    if !Path::new(CGROUP_ROOT).join("cgroup.controllers").exists() {
        return Err(CgroupError::NotVersion2);
    }
    let membership =
        fs::read_to_string(MEMBERSHIP_FILE).context_path(Step::OpenPath, MEMBERSHIP_FILE)?;
    let relative_path = membership.lines().find_map(|line| line.strip_prefix("0::/"));
    let mut cgroup = Path::new(CGROUP_ROOT).join(relative_path.ok_or(CgroupError::NotVersion2)?);
    if cgroup.ends_with(PROCESS_LEAF) {
        cgroup.pop();
    }
    Ok(cgroup)
}

/// Returns those of [`CONTROLLERS`] that the file at `path` lists.
pub(super) fn read_controllers(path: &Path) -> Vec<&'static str> {
    let contents = fs::read_to_string(path).unwrap_or_default();
    CONTROLLERS
        .into_iter()
        .filter(|controller| contents.split_whitespace().any(|name| name == *controller))
        .collect()
}

/// Returns this process's cgroup, if it may create children there with the `required` controllers.
/// An ancestor is never used, since that would escape the caller's own limits.
pub fn find_delegated_cgroup(required: &[&str]) -> Result<PathBuf, CgroupError> {
    let cgroup = get_current_cgroup()?;
    let available = read_controllers(&cgroup.join("cgroup.controllers"));
    let is_writable = |file_name| {
        rustix::fs::access(cgroup.join(file_name), rustix::fs::Access::WRITE_OK).is_ok()
    };
    if required.iter().all(|name| available.contains(name))
        && is_writable("cgroup.procs")
        && is_writable("cgroup.subtree_control")
    {
        Ok(cgroup)
    } else {
        Err(CgroupError::NotDelegated(required.iter().map(ToString::to_string).collect()))
    }
}

/// Enables those of the `requested` controllers that `cgroup` has for its children.
fn enable_controllers(cgroup: &Path, requested: &[&str]) -> Result<(), SetupError> {
    let control_file = cgroup.join("cgroup.subtree_control");
    let available = read_controllers(&cgroup.join("cgroup.controllers"));
    let enabled = read_controllers(&control_file);
    let missing =
        available.iter().filter(|name| requested.contains(name) && !enabled.contains(name));
    let change: String = missing.map(|name| format!("+{name} ")).collect();
    if change.is_empty() {
        return Ok(());
    }
    let mut attempts_left = 10;
    loop {
        match move_processes_to_leaf(cgroup).and_then(|()| fs::write(&control_file, &change)) {
            // A process that was forked during the move is still in the parent.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && attempts_left > 0 => {
                attempts_left -= 1
            }
            result => return result.context_path(Step::EnableControllers, cgroup),
        }
    }
}

/// Only the root cgroup, which has no type, may have both processes and children with controllers.
fn move_processes_to_leaf(cgroup: &Path) -> io::Result<()> {
    let processes = fs::read_to_string(cgroup.join("cgroup.procs"))?;
    if !processes.is_empty() && cgroup.join("cgroup.type").exists() {
        let leaf = cgroup.join(PROCESS_LEAF);
        fs::create_dir_all(&leaf)?;
        for pid in processes.lines() {
            // The write fails if the process has exited.
            let _ = fs::write(leaf.join("cgroup.procs"), pid);
        }
    }
    Ok(())
}

/// Removes the subtree that a killed process left. The kernel keeps any cgroup that is in use.
fn remove_stale_subtree(cgroup: &Path) {
    cgroup
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .for_each(|entry| remove_stale_subtree(&entry.path()));
    let _ = fs::remove_dir(cgroup);
}

/// Creates the cgroup `name` in `parent`, with `controllers` enabled for its children. They stay
/// enabled even under systemd, which at each reload disables those that no descendant enables.
pub fn create_subtree(
    parent: &Path,
    name: &str,
    controllers: &[&str],
) -> Result<Cgroup, CgroupError> {
    remove_stale_subtree(&parent.join(name));
    enable_controllers(parent, controllers)?;
    let cgroup = Cgroup::create(parent.join(name))?;
    enable_controllers(cgroup.path(), controllers)?;
    Ok(cgroup)
}

/// Creates a subtree for this process, in a cgroup that other processes may share.
pub fn create_process_subtree(controllers: &[&str]) -> Result<Cgroup, CgroupError> {
    let parent = find_delegated_cgroup(controllers)?;
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let parse_creator = |name: &str| name.strip_prefix(SUBTREE_PREFIX)?.parse::<u32>().ok();
        let creator = entry.file_name().to_str().and_then(parse_creator);
        if creator.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            remove_stale_subtree(&entry.path());
        }
    }
    create_subtree(&parent, &format!("{SUBTREE_PREFIX}{}", std::process::id()), controllers)
}
