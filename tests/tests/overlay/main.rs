//! `--overlay`: its mounts, its boundary and its snapshots.

mod boundary;
mod compatibility;
mod mounts;
mod size_limit;
mod snapshots;

use std::path::PathBuf;

use ravelin_tests::workspace::{Workspace, create_namespaced_workspaces};

const STORE: &str = "$TOP/home/.local/state/ravelin/overlays";

/// Creates a workspace for each backend with overlays, and runs `setup_script` in it unsandboxed.
fn create_overlay_workspaces(setup_script: &str) -> impl Iterator<Item = Workspace> {
    create_namespaced_workspaces().map(move |workspace| {
        workspace.run_unsandboxed(setup_script).assert_success();
        workspace.with_flags("--overlay task")
    })
}

/// Describes every entry of the host's `directories`, with what any change to it would alter.
fn describe_host(workspace: &Workspace, directories: &str) -> String {
    let script = format!("find {directories} -printf '%p %i %m %s %C@\\n' | sort");
    workspace.run_unsandboxed(&script).assert_success().stdout.clone()
}

/// Returns the directory that has the changes of the overlay `task` to its first tree.
fn get_upper_directory(workspace: &Workspace) -> PathBuf {
    let head = workspace.path(STORE).join("names/task/head").read_link().unwrap();
    let (upper, _) = head.to_str().unwrap().split_once(':').unwrap();
    workspace.path(STORE).join("layers").join(upper).join("0")
}
