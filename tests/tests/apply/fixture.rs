//! Runs commands in the overlay `task`, and compares trees.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ravelin_tests::mounts::run_as_root;
use ravelin_tests::namespaces::unshare_mounts;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

pub const OVERLAY: &str = "--write . --overlay task";
pub const RANDOM_OPERATIONS: &str = include_str!("random_operations.py");

/// The type and permission bits of each path, with its contents or its symlink's target.
pub type Listing = BTreeMap<PathBuf, (u32, Vec<u8>)>;

/// Creates a workspace whose files `script` creates.
pub fn create_workspace(script: &str) -> Workspace {
    let workspace = Workspace::new(Backend::Userns);
    workspace.run_unsandboxed(script).assert_success();
    workspace
}

/// Runs a script that must succeed in the overlay `task`.
#[track_caller]
pub fn run_in_overlay(workspace: &Workspace, script: &str) {
    workspace.run(OVERLAY, script).assert_success();
}

/// Runs `ravelin overlay ARGUMENTS`.
pub fn run_overlay_command(workspace: &Workspace, arguments: &str) -> CommandOutput {
    CommandOutput::capture(&mut workspace.ravelin_command(&format!("overlay {arguments}")))
}

/// Runs `random_operations.py ARGUMENTS` in `directory`, with no sandbox.
pub fn change_unsandboxed(workspace: &Workspace, directory: &str, arguments: &str) {
    let mut python = workspace.command("python3");
    python.args(["-Sc", RANDOM_OPERATIONS]).args(arguments.split(' '));
    CommandOutput::capture(python.current_dir(workspace.path(directory))).assert_success();
}

/// Runs `random_operations.py ARGUMENTS` in the overlay `task`.
pub fn change_in_overlay(workspace: &Workspace, arguments: &str) {
    let mut command = workspace.sandbox_command(OVERLAY);
    command.args(["python3", "-Sc", RANDOM_OPERATIONS]).args(arguments.split(' '));
    CommandOutput::capture(&mut command).assert_success();
}

/// Puts the store on another mount than `work`, in a mount namespace of this thread's own.
pub fn separate_store(workspace: &Workspace) -> MountGuard {
    create_mount(workspace, "--bind $TOP/home", "$TOP/home")
}

/// Runs `mount ARGUMENTS TARGET` in a mount namespace of this thread's own.
pub fn create_mount(workspace: &Workspace, arguments: &str, target: &str) -> MountGuard {
    unshare_mounts();
    run_as_root(&workspace.expand(&format!("mount {arguments} {target}")));
    MountGuard(workspace.path(target))
}

/// Unmounts on drop, so that the workspace can be removed.
pub struct MountGuard(PathBuf);

impl Drop for MountGuard {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, rustix::mount::UnmountFlags::DETACH);
    }
}

pub fn list_tree(workspace: &Workspace, directory: &str) -> Listing {
    let root = workspace.path(directory);
    let mut listing = Listing::new();
    let mut pending = vec![root.clone()];
    while let Some(path) = pending.pop() {
        let metadata = path.symlink_metadata().unwrap();
        let mut contents = Vec::new();
        if metadata.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if metadata.is_symlink() {
            contents = path.read_link().unwrap().into_os_string().into_vec();
        } else if metadata.is_file() {
            contents = fs::read(&path).unwrap();
        }
        listing.insert(path.strip_prefix(&root).unwrap().into(), (metadata.mode(), contents));
    }
    listing
}

#[track_caller]
pub fn assert_trees_eq(actual: &Listing, expected: &Listing, description: &str) {
    let describe = |listing: &Listing, path: &Path| {
        listing.get(path).map(|(mode, contents)| format!("{mode:o} {}", contents.escape_ascii()))
    };
    for path in actual.keys().chain(expected.keys()) {
        assert_eq!(describe(actual, path), describe(expected, path), "{description}: {path:?}");
    }
}
