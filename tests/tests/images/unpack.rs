//! Unpacking gives the tree that umoci gives, and writes nothing outside the cache.

use std::path::Path;
use std::process::Command;

use ravelin_tests::images::{
    Layout, build_header, build_layer, get_image_fixtures, read_fixture_layer,
};
use ravelin_tests::machine::run_checked;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, Workspace};
use serde_json::json;
use tar::EntryType;

use crate::{CACHE, count_layers, create_busybox_image, list_images, run_ravelin};

/// Describes every file under the paths in `$@`, and lists the names of each file that has several.
/// Modes are shown as Ravelin stores them: with the owner's access, and no set-id bit.
const DESCRIBE_TREE: &str = r#"
    find "$@" -type d | sort | xargs -r stat -c 'd %a %n' | sed -E 's/^d [2-6]?.(..) /d 7\1 /'
    find "$@" -type f | sort | xargs -r stat -c 'f %a %Y %n' | sed -E 's/^f [1-7](...) /f \1 /'
    find "$@" -type f | sort | xargs -r md5sum
    find "$@" -type p | sort
    find "$@" -type l | sort | xargs -r stat -c %N
    find "$@" -type f | sort | xargs -r stat -c '%d:%i %n' | awk '$1 in first { print first[$1], $2 } !($1 in first) { first[$1] = $2 }'
    ls -R "$@" 2>&1
"#;

/// Asserts that a sandbox sees under `paths` of the image `layout` what umoci unpacks there.
pub fn assert_tree_matches_umoci(
    fixtures: &Path,
    workspace: &Workspace,
    layout: &Path,
    paths: &str,
) -> String {
    let bundle = tempfile::tempdir().unwrap();
    let mut umoci = Command::new(fixtures.join("bin/umoci"));
    run_checked(
        umoci
            .args(["unpack", "--image", &format!("{}:latest", layout.display())])
            .arg(bundle.path()),
    );
    let script = format!(
        "export LC_ALL=C; cd /; set -- {paths}; {}",
        DESCRIBE_TREE.replace("awk", "$(command -v awk || echo mawk)")
    );
    let expected = CommandOutput::capture(
        Command::new("/usr/sbin/chroot")
            .arg(bundle.path().join("rootfs"))
            .args(["sh", "-ec", &script]),
    );
    let actual = workspace.run(&format!("--image {} --root", layout.display()), &script);
    let [expected, actual] =
        [expected, actual].map(|output| output.assert_success().stdout.clone());
    let difference =
        expected.lines().zip(actual.lines()).find(|(expected, actual)| expected != actual);
    assert_eq!(difference, None, "umoci's line comes first");
    assert_eq!(actual.lines().count(), expected.lines().count());
    actual
}

#[test]
fn whiteouts_opaque_directories_and_hard_links_match_umoci() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    #[rustfmt::skip]
    let layers: [&[&str]; 3] = [
        &[
            "t/", "t/removed = 1", "t/tree/", "t/tree/a/", "t/tree/a/old = 2", "t/opaque/", "t/opaque/old = 3",
            "t/opaque/sub/", "t/opaque/sub/old = 4", "t/to-file/", "t/to-file/old", "t/to-directory = 5",
            "640 t/linked = 6", "t/real/", "t/alias -> real", "t/absolute -> /t/real", "t/recreated/",
            "t/recreated/old", "750 t/mode/", "t/fifo |", "t/pair = 7", "t/pair2 => t/pair",
        ],
        &[
            "t/.wh.removed", "t/.wh.tree", "t/opaque/sub/", "t/opaque/sub/new = 8", "t/opaque/.wh..wh..opq",
            "t/opaque/new = 9", "t/to-file = 10", "t/to-directory/", "t/to-directory/new", "t/link => t/linked",
            "t/alias/through = 11", "t/absolute/through2 = 12", "t/.wh.recreated", "t/recreated/",
            "t/recreated/new", "t/mode/implicit/file", "t/same-layer = 13", "t/.wh.same-layer", "t/.wh.absent",
            "t/twice = 14", "t/twice = 15",
        ],
        &["t/tree/", "t/tree/a/", "t/to-file/", "t/alias/.wh.through", "1777 t/real/", "t/pair = 16"],
    ];
    let layout = create_busybox_image(fixtures, &workspace, "image", &layers, json!({}));
    let description = assert_tree_matches_umoci(fixtures, &workspace, &layout.path, "t");
    assert!(
        description.contains("t/link t/linked\n") && !description.contains("old"),
        "{description}"
    );
}

#[test]
fn random_image_with_more_layers_than_can_be_mounted_matches_umoci() {
    let Some(fixtures) = get_image_fixtures() else { return };
    for seed in 0..ravelin_tests::get_iteration_count(1, 50) {
        let workspace = Workspace::new(Backend::Userns);
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let mut layers = vec![read_fixture_layer(fixtures, "busybox")];
        for layer_index in 0..40 {
            let mut entries = vec!["t/".to_owned()];
            let mut directory = "t".to_owned();
            for _ in 0..random.usize(1..4) {
                directory = format!("{directory}/{}", random.char('a'..='b'));
                entries.push(format!("{directory}/"));
            }
            let name = random.char('a'..='d');
            entries.push(match random.usize(..8) {
                0 => format!("{directory}/.wh..wh..opq"),
                1 | 2 => format!("{directory}/.wh.{name}"),
                _ => format!("{directory}/{name} = {layer_index}"),
            });
            layers.push(build_layer(&Vec::from_iter(entries.iter().map(String::as_str))));
        }
        let layout = Layout::create_with_image(workspace.path("$TOP/image"), &layers, json!({}));
        assert_tree_matches_umoci(fixtures, &workspace, &layout.path, "t");
        assert_eq!(
            (count_layers(&workspace), &list_images(&workspace)[0]["layer_count"]),
            (32, &json!(41))
        );
    }
}

#[test]
fn no_entry_writes_or_links_outside_the_cache() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("$TOP/outside/key", SECRET);
    #[rustfmt::skip]
    let layers: [&[&str]; 2] = [
        &[
            "../../../../../../outside/dots = 1", "$TOP/outside/absolute = 2", "out -> $TOP/outside", "out/same-layer = 3",
            "up -> ../../../../../../outside", "up/relative = 4", "file -> $TOP/outside/key", "file = 5",
            "chmod -> $TOP/outside", "700 chmod/", "6755 set-id = 6", "device !",
        ],
        &["out/next-layer = 7", "out/.wh.key", "up/.wh..wh..opq", ".wh...", ".wh.."],
    ];
    create_busybox_image(fixtures, &workspace, "image", &layers, json!({}));
    workspace
        .run(
            "--image $TOP/image",
            "cat $TOP/outside/* /file; stat -c ' %a' /set-id; test ! -e /device",
        )
        .assert_stdout_eq("2735 755");
    for target in ["$TOP/outside/key", "../../../../../../outside/key", "out/key"] {
        let entries = ["out -> $TOP/outside", &format!("stolen => {target}")];
        create_busybox_image(fixtures, &workspace, "linking", &[&entries], json!({}));
        run_ravelin(&workspace, "image import $TOP/linking")
            .assert_rejected(r#"the entry "stolen""#);
    }
    assert_eq!(workspace.list_directory("$TOP/outside"), ["key"]);
    workspace
        .run_unsandboxed("cd $TOP/outside; cat key; stat -c ' %h' key; stat -c %a .")
        .assert_stdout_eq(&format!("{SECRET} 1\n755"));
}

#[test]
fn image_past_a_limit_is_rejected_before_its_contents_are_written() {
    let workspace = Workspace::new(Backend::Userns);
    let import = |layer: Vec<u8>, variables: &[(&str, &str)]| {
        Layout::create_with_image(
            workspace.path("$TOP/image"),
            &[build_layer(&["first"]), layer],
            json!({}),
        );
        let output = CommandOutput::capture(
            workspace.ravelin_command("image import $TOP/image").envs(variables.iter().copied()),
        );
        assert!(
            !workspace.list_directory(&format!("{CACHE}/tmp")).iter().any(|name| name.len() == 64)
        );
        output
    };
    // Only the header is there, so the size alone must cause the error.
    let huge_file =
        build_header(EntryType::Regular, "huge", 1 << 40, 0o644, "").as_bytes().to_vec();
    import(huge_file, &[])
        .assert_rejected("limit of 34359738368 bytes, which RAVELIN_IMAGE_MAX_SIZE sets");
    import(build_layer(&["a", "b", "c"]), &[("RAVELIN_IMAGE_MAX_ENTRIES", "3")])
        .assert_rejected("limit of 3 entries");
    import(build_layer(&["a/b/c/d"]), &[("RAVELIN_IMAGE_MAX_ENTRIES", "3")])
        .assert_rejected("limit of 3 entries");
    let zeros = format!("zeros = {}", "0".repeat(2 << 20));
    import(build_layer(&[&zeros]), &[("RAVELIN_IMAGE_MAX_SIZE", "1M")])
        .assert_rejected("limit of 1048576 bytes");
    let long_name = build_header(EntryType::GNULongName, "name", 1 << 40, 0, "");
    import([long_name.as_bytes(), zeros.as_bytes()].concat(), &[])
        .assert_rejected("a header is larger than 1 MiB");
    import(build_layer(&["loop -> loop", "loop/file"]), &[])
        .assert_rejected("Too many levels of symbolic links");
    assert!(list_images(&workspace).is_empty());
    import(build_layer(&["a", "b"]), &[("RAVELIN_IMAGE_MAX_ENTRIES", "3")]).assert_success();
}
