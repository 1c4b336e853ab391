//! Importing, listing and removing, and the cache under concurrency and crashes.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use ravelin_tests::images::{
    Layout, build_layer, format_digest, get_architecture, get_image_fixtures,
};
use ravelin_tests::machine::run_checked;
use ravelin_tests::process::RunningCommand;
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{get_iteration_count, get_program_path};
use serde_json::json;

use crate::{CACHE, count_layers, create_busybox_image, list_images, run_ravelin};

#[test]
fn archives_of_docker_and_oci_are_imported_plain_or_compressed() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    let layers: [&[&str]; 3] = [&["marker = saved"], &["other"], &["marker = saved"]];
    create_busybox_image(fixtures, &workspace, "image", &layers, json!({}));
    for destination in
        ["docker-archive:$TOP/docker.tar:localhost/saved:1", "oci-archive:$TOP/oci.tar:latest"]
    {
        let mut skopeo = Command::new(fixtures.join("bin/skopeo"));
        skopeo.args(["--insecure-policy", "copy", &workspace.expand("oci:$TOP/image:latest")]);
        run_checked(skopeo.arg(workspace.expand(destination)));
    }
    workspace.run_unsandboxed("gzip -1 <$TOP/docker.tar >docker.tgz").assert_success();
    for source in [
        "$TOP/docker.tar",
        "../docker.tar:localhost/saved:1",
        "docker.tgz",
        "$TOP/oci.tar",
        "$TOP/image/",
    ] {
        workspace.run(&format!("--image {source}"), "cat /marker").assert_stdout_eq("saved");
        assert_eq!(count_layers(&workspace), 4, "{source}");
        run_ravelin(&workspace, &format!("image remove {source}")).assert_success();
        assert_eq!(count_layers(&workspace), 0, "{source}");
    }
    workspace.run("--image $TOP/docker.tar:other", "true").assert_rejected("localhost/saved:1");
    workspace
        .run("--image $TOP/outside", "true")
        .assert_rejected("neither an OCI layout nor an image archive");
    workspace.run("--image ./absent", "true").assert_rejected("No such file");
}

#[test]
fn layout_is_imported_again_when_it_changes_and_its_tag_is_selected() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    for version in ["1", "2"] {
        create_busybox_image(
            fixtures,
            &workspace,
            "image",
            &[&[&format!("marker = {version}")]],
            json!({}),
        );
        workspace
            .run("--image $TOP/image", "cat /marker")
            .assert_stdout_eq(version)
            .assert_stderr_contains("layer 2 of 2");
        workspace
            .run("--image $TOP/image", "cat /marker")
            .assert_stdout_eq(version)
            .assert_output_lacks("layer");
        assert_eq!(count_layers(&workspace), 2);
    }
    let layout = Layout::create(workspace.path("$TOP/tagged"));
    let add_image = |user, architecture| {
        layout.add_image(&[build_layer(&["file"])], json!({ "User": user }), architecture)
    };
    layout.set_tags(&[
        ("a", add_image("1", get_architecture())),
        ("b", add_image("2", get_architecture())),
        ("c", add_image("3", "s390x")),
    ]);
    run_ravelin(&workspace, "image import $TOP/tagged").assert_rejected(r#"["a", "b", "c"]"#);
    run_ravelin(&workspace, "image import $TOP/tagged:c").assert_rejected("linux/s390x");
    run_ravelin(&workspace, "image import $TOP/tagged:b localhost:1/b")
        .assert_stdout_eq("localhost:1/b:latest");
    assert_eq!(list_images(&workspace)[1]["user"], "2");
}

#[test]
fn layers_are_shared_and_kept_while_an_image_or_a_sandbox_uses_them() {
    let Some(fixtures) = get_image_fixtures() else { return };
    for workspace in ravelin_tests::workspace::create_namespaced_workspaces() {
        for name in ["a", "b"] {
            create_busybox_image(
                fixtures,
                &workspace,
                name,
                &[&[&format!("marker = {name}\n")]],
                json!({}),
            );
            run_ravelin(&workspace, &format!("image import $TOP/{name} localhost:1/{name}"))
                .assert_success();
        }
        assert_eq!(count_layers(&workspace), 3);
        let mut running =
            workspace.start("--image localhost:1/a", "echo started; read -r _; cat /marker");
        running.expect_line("started");
        run_ravelin(&workspace, "image remove localhost:1/a localhost:1/b").assert_success();
        assert_eq!((list_images(&workspace).len(), count_layers(&workspace)), (0, 2));
        running.send_line("");
        running.finish().assert_stdout_eq("a");
        run_ravelin(&workspace, "image remove localhost:1/a").assert_rejected("not in the cache");
    }
}

#[test]
fn blob_that_differs_from_its_digest_is_rejected_and_not_cached() {
    let workspace = Workspace::new(Backend::Userns);
    let layer = build_layer(&["file = original"]);
    let layout = Layout::create_with_image(
        workspace.path("$TOP/image"),
        std::slice::from_ref(&layer),
        json!({ "User": "7" }),
    );
    let blobs = Vec::from_iter(
        layout.path.join("blobs/sha256").read_dir().unwrap().map(|entry| entry.unwrap().path()),
    );
    assert_eq!(blobs.len(), 3);
    for path in blobs {
        let original = fs::read(&path).unwrap();
        let mut changed = original.clone();
        changed[if original == layer { 512 } else { 3 }] ^= 1;
        fs::write(&path, changed).unwrap();
        run_ravelin(&workspace, "image import $TOP/image")
            .assert_rejected(&format!("{} was expected", format_digest(&original)));
        fs::write(&path, original).unwrap();
    }
    // This manifest is consistent with its blobs, but its configuration names other contents.
    let configuration = json!({ "os": "linux", "architecture": get_architecture(), "rootfs": { "diff_ids": [format_digest(b"other")] } });
    let manifest = json!({
        "config": layout.add_blob("config.v1+json", configuration.to_string().as_bytes()),
        "layers": [layout.add_blob("layer.v1.tar", &layer)],
    });
    layout.set_tags(&[(
        "latest",
        layout.add_blob("manifest.v1+json", manifest.to_string().as_bytes()),
    )]);
    run_ravelin(&workspace, "image import $TOP/image")
        .assert_rejected(&format!("{} was expected", format_digest(b"other")));
    assert_eq!((list_images(&workspace).len(), count_layers(&workspace)), (0, 0));
}

#[test]
fn concurrent_and_killed_imports_leave_only_complete_layers() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    let entries = Vec::from_iter((0..300).map(|index| format!("files/{index} = {index}")));
    create_busybox_image(
        fixtures,
        &workspace,
        "image",
        &[&Vec::from_iter(entries.iter().map(String::as_str))],
        json!({}),
    );
    let start_installer = || {
        let mut installer = workspace.command(get_program_path("ravelin-image"));
        RunningCommand::start(
            installer.arg(workspace.path(CACHE)).arg(workspace.path("$TOP/image")),
        )
    };
    let start_time = Instant::now();
    start_installer().finish().assert_success();
    let duration = start_time.elapsed().min(Duration::from_secs(1));
    for _ in 0..get_iteration_count(4, 200) {
        run_ravelin(&workspace, "image remove $TOP/image").assert_success();
        let killed = start_installer();
        std::thread::sleep(duration.mul_f64(fastrand::f64()));
        drop(killed);
        let runs = [(); 3].map(|()| workspace.start("--image $TOP/image", "cat /files/* | wc -c"));
        for run in runs {
            run.finish().assert_stdout_eq("790");
        }
        assert_eq!(count_layers(&workspace), 2);
    }
}
