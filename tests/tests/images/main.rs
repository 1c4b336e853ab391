//! The image cache, and sandboxes whose root is an image. Only registries that a test starts on
//! loopback are contacted.

mod cache;
mod debian;
mod integrity;
mod policy;
mod registry;
mod sandbox;
mod unpack;

use std::path::Path;

use ravelin_tests::images::{Layout, build_layer, read_fixture_layer};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::Workspace;
use serde_json::Value;

const CACHE: &str = "$TOP/home/.cache/ravelin/images";

/// Runs `ravelin ARGUMENTS` as the caller.
fn run_ravelin(workspace: &Workspace, arguments: &str) -> CommandOutput {
    CommandOutput::capture(&mut workspace.ravelin_command(arguments))
}

/// Creates the layout `$TOP/NAME` of busybox, with one more layer for each of `layers`.
fn create_busybox_image(
    fixtures: &Path,
    workspace: &Workspace,
    name: &str,
    layers: &[&[&str]],
    settings: Value,
) -> Layout {
    let mut archives = vec![read_fixture_layer(fixtures, "busybox")];
    let build_expanded_layer = |entries: &&[&str]| {
        let entries = Vec::from_iter(entries.iter().map(|entry| workspace.expand(entry)));
        build_layer(&Vec::from_iter(entries.iter().map(String::as_str)))
    };
    archives.extend(layers.iter().map(build_expanded_layer));
    Layout::create_with_image(workspace.path(&format!("$TOP/{name}")), &archives, settings)
}

fn list_images(workspace: &Workspace) -> Vec<Value> {
    serde_json::from_str(&run_ravelin(workspace, "image list --json").assert_success().stdout)
        .unwrap()
}

fn count_layers(workspace: &Workspace) -> usize {
    workspace.list_directory(&format!("{CACHE}/layers")).len()
}
