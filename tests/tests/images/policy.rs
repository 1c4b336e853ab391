//! Through the helper, images and uid 0 need the policy's permission, and a forged cache shows
//! nothing that the policy withholds.

use std::path::Path;

use ravelin_tests::build_policy;
use ravelin_tests::images::get_image_fixtures;
use ravelin_tests::machine::Machine;
use ravelin_tests::workspace::{Backend, SECRET, Workspace};
use serde_json::json;

use crate::{CACHE, create_busybox_image, run_ravelin};

const IMAGES: &str = "images = ['$TOP/home/.cache']";

struct Fixture {
    workspace: Workspace,
    machine: Machine,
    serial: u64,
}

impl Fixture {
    /// Starts a machine under a policy of version 1.
    fn start(fixtures: &Path) -> Self {
        let workspace = Workspace::new(Backend::Helper);
        create_busybox_image(fixtures, &workspace, "image", &[&["marker"]], json!({}));
        let machine = Machine::start(&build_policy(1, "read = ['/']\nwrite = ['/']"));
        Self {
            workspace: workspace.with_machine(&machine).with_flags("--image $TOP/image"),
            machine,
            serial: 1,
        }
    }

    /// Installs a policy that allows the working directory, and the keys in `allows`.
    fn set_policy(&mut self, allows: &[&str]) -> &Workspace {
        self.serial += 1;
        let write = if allows.iter().any(|key| key.starts_with("write")) {
            ""
        } else {
            "write = ['$TOP/work']"
        };
        self.machine.install(&build_policy(
            self.serial,
            &self.workspace.expand(&format!("{write}\n{}", allows.join("\n"))),
        ));
        self.machine.reload();
        &self.workspace
    }
}

#[test]
fn image_and_root_each_need_the_policys_permission() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let mut fixture = Fixture::start(fixtures);
    fixture.workspace.run("", "true").assert_rejected("images = []");
    fixture
        .set_policy(&["images = ['$TOP/outside']", "root = true"])
        .run("", "true")
        .assert_rejected("--image");
    let workspace = fixture.set_policy(&[IMAGES]);
    workspace.run("", "test -e /marker").assert_success();
    workspace.run("--root", "true").assert_rejected("--root is beyond");
    let workspace = fixture.set_policy(&[IMAGES, "root = true"]);
    let [mut as_root, mut as_user] =
        ["--root", ""].map(|flags| workspace.start(flags, "echo started; read -r _"));
    as_root.expect_line("started");
    as_user.expect_line("started");
    fixture.set_policy(&[IMAGES]);
    as_root.wait().assert_stderr_contains("--root is beyond");
    as_user.send_line("");
    as_user.finish().assert_success();
}

#[test]
fn cache_in_which_a_deny_of_the_policy_could_match_is_rejected() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let mut fixture = Fixture::start(fixtures);
    for deny in [
        ".cache",
        "$TOP/home/**/.env",
        "$TOP/home/.cache/ravelin/images/layers/*/key",
        "layers/*/key",
    ] {
        fixture
            .set_policy(&[IMAGES, &format!("deny = ['{deny}']")])
            .run("", "true")
            .assert_rejected("could match in the image cache");
    }
    let workspace = fixture.set_policy(&[IMAGES, "write = ['$TOP']", "deny = ['.env']"]);
    workspace.run("", "true").assert_rejected("lets sandboxes write to the image cache");
    let workspace = fixture.set_policy(&[
        IMAGES,
        "root = true",
        "deny = ['.env', '/**/id_rsa', '$TOP/outside']",
    ]);
    workspace.write(".env", SECRET);
    workspace
        .run("--root", "cat .env && exit 1; echo allowed")
        .assert_stdout_eq("allowed")
        .assert_output_lacks(SECRET);
}

#[test]
fn forged_layer_shows_no_other_directory_and_gives_no_device() {
    let Some(fixtures) = get_image_fixtures() else { return };
    let mut fixture = Fixture::start(fixtures);
    let workspace = fixture.set_policy(&[IMAGES, "root = true"]);
    workspace.write("$TOP/outside/key", SECRET);
    run_ravelin(workspace, "image import $TOP/image").assert_success();
    let marker = workspace.run_unsandboxed(&format!("echo {CACHE}/layers/*/marker")).stdout;
    let layer = Path::new(marker.trim_end()).parent().unwrap();
    let mut plant = std::process::Command::new("sh");
    plant.args(["-ec", "mknod -m 666 device c 1 5; install -m 4755 /usr/bin/id set-uid; install -m 600 /etc/hostname root-only"]);
    ravelin_tests::machine::run_checked(plant.current_dir(layer));
    workspace
        .run_unsandboxed(&format!("ln -s $TOP/outside {}/symlink", layer.display()))
        .assert_success();
    for script in ["head -c 1 /device", "cat /symlink/key", "cat /root-only", "echo >>/set-uid"] {
        workspace.run("--root", script).assert_failure().assert_output_lacks(SECRET);
    }
    workspace.run("--root", "grep ' / overlay .*nosuid,nodev' /proc/mounts").assert_success();
    workspace
        .run_unsandboxed(&format!("mv {0} $TOP/moved; ln -s $TOP/outside {0}", layer.display()))
        .assert_success();
    workspace.run("--root", "cat /key").assert_rejected("cannot open the image layer");
}
