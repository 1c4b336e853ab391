//! No image or command can change what the cache has for another image, and the cache changes no
//! file but its own.

use ravelin_tests::images::{Layout, build_layer, format_digest, get_architecture};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace, create_namespaced_workspaces};
use serde_json::json;

use crate::{CACHE, count_layers, list_images, run_ravelin};

/// Creates the layout `$TOP/image`, with a layer for each of `file_names`.
fn create_image(workspace: &Workspace, file_names: &[&str]) {
    let layers = Vec::from_iter(file_names.iter().map(|name| build_layer(&[name])));
    Layout::create_with_image(workspace.path("$TOP/image"), &layers, json!({}));
}

#[test]
fn image_cannot_name_a_cached_upper_layer_as_its_bottom_layer() {
    let workspace = Workspace::new(Backend::Userns);
    create_image(&workspace, &["bottom", "top"]);
    run_ravelin(&workspace, "image import $TOP/image").assert_success();
    let layout = Layout::create(workspace.path("$TOP/forged"));
    let layer = build_layer(&["unrelated"]);
    for layer_id in workspace.list_directory(&format!("{CACHE}/layers")) {
        let rootfs = json!({ "diff_ids": [format!("sha256:{layer_id}")] });
        let configuration =
            json!({ "os": "linux", "architecture": get_architecture(), "rootfs": rootfs });
        let manifest = json!({
            "config": layout.add_blob("config.v1+json", configuration.to_string().as_bytes()),
            "layers": [layout.add_blob("layer.v1.tar", &layer)],
        });
        let descriptor = layout.add_blob("manifest.v1+json", manifest.to_string().as_bytes());
        layout.set_tags(&[("latest", descriptor)]);
        run_ravelin(&workspace, "image import $TOP/forged")
            .assert_rejected(&format!("{layer_id} was expected"));
    }
    assert_eq!((list_images(&workspace).len(), count_layers(&workspace)), (1, 2));
}

#[test]
fn import_cannot_store_an_image_under_a_digest() {
    let workspace = Workspace::new(Backend::Userns);
    create_image(&workspace, &["file"]);
    let name = format!("localhost:1/pinned@{}", format_digest(b"other"));
    run_ravelin(&workspace, &format!("image import $TOP/image {name}"))
        .assert_rejected("has a digest");
    assert!(list_images(&workspace).is_empty());
}

#[test]
fn directory_with_other_files_is_rejected_as_a_cache() {
    for name in ["tmp", "layers"] {
        let workspace = Workspace::new(Backend::Userns);
        create_image(&workspace, &["file"]);
        workspace.write(&format!("{name}/notes"), "kept");
        let mut command = workspace.ravelin_command("image import $TOP/image");
        CommandOutput::capture(command.env("RAVELIN_IMAGE_CACHE", workspace.path("$TOP/work")))
            .assert_rejected("was not created by an image cache");
        assert_eq!(workspace.read(&format!("{name}/notes")), "kept");
    }
}

#[test]
fn symlink_in_the_cache_redirects_no_write_or_removal() {
    let workspace = Workspace::new(Backend::Userns);
    create_image(&workspace, &["file"]);
    workspace.write("notes", "kept");
    let run_in_cache = |script: &str| {
        workspace.run_unsandboxed(&format!("cd {CACHE}; {script}")).assert_success();
    };
    run_ravelin(&workspace, "image import $TOP/image").assert_success();
    run_in_cache("ln -s $TOP/work/notes tmp/record");
    run_ravelin(&workspace, "image import $TOP/image").assert_success();
    for name in ["tmp", "layers", "names"] {
        run_in_cache(&format!("mv {name} saved; ln -s $TOP/work {name}"));
        for action in ["import", "remove"] {
            run_ravelin(&workspace, &format!("image {action} $TOP/image"))
                .assert_rejected("was not created by an image cache");
        }
        run_in_cache(&format!("rm {name}; mv saved {name}"));
    }
    run_in_cache("ln -s $TOP/work/created tmp/record.lock");
    run_ravelin(&workspace, "image import $TOP/image").assert_rejected("record.lock");
    assert_eq!(workspace.list_directory("."), ["notes"]);
    assert_eq!(workspace.read("notes"), "kept");
}

#[test]
fn cache_cannot_be_planted_before_it_exists_or_reached_by_its_resolved_path() {
    for (grant, cache) in [("$TOP/home", CACHE), ("$TOP/outside", "$TOP/outside/ravelin/images")] {
        for workspace in create_namespaced_workspaces() {
            if cache != CACHE {
                workspace.run_unsandboxed("ln -s $TOP/outside $TOP/home/.cache").assert_success();
            }
            let script = format!("touch {grant}/allowed; mkdir -p {cache}/names");
            workspace.run(&format!("--write {grant}"), &script).assert_failure();
            assert!(workspace.exists(&format!("{grant}/allowed")));
            assert!(workspace.list_directory(cache).is_empty());
        }
    }
}
