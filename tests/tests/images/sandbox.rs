//! What a command sees and can do in an image, on each backend that has mounts.

use std::os::unix::fs::MetadataExt;

use ravelin_tests::CALLER;
use ravelin_tests::images::get_image_fixtures;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_namespaced_workspaces};
use serde_json::{Value, json};

use crate::{CACHE, create_busybox_image, run_ravelin};

/// Creates a workspace for each backend. Its runs use busybox, with a layer of `entries`.
fn create_image_workspaces(entries: &[&str], settings: Value) -> Vec<Workspace> {
    let Some(fixtures) = get_image_fixtures() else { return Vec::new() };
    let add_image = |workspace: Workspace| {
        create_busybox_image(fixtures, &workspace, "image", &[entries], settings.clone());
        run_ravelin(&workspace, "image import $TOP/image").assert_success();
        workspace.with_flags("--image $TOP/image")
    };
    create_namespaced_workspaces().map(add_image).collect()
}

#[test]
fn root_is_the_images_and_changes_to_it_are_discarded() {
    for workspace in create_image_workspaces(&["data/old/file = original"], json!({})) {
        workspace.write("$TOP/outside/key", SECRET);
        let script = "cat /data/old/file; echo changed >/data/old/file; mv /data/old /data/new; rm -r /home; mkdir /home
            touch /tmp/a /dev/shm/a result; test ! -e /usr/bin/env; test ! -e $TOP/outside; for file in /dev/a /proc/a /sys/a; do touch $file && exit 1; done
            echo \" $(id -u) $PWD $HOME $(cat /data/new/file) $(grep -c localhost /etc/hosts)\"";
        for _ in 0..2 {
            workspace.run("", script).assert_stdout_eq(
                &workspace.expand(&format!("original {CALLER} $TOP/work /root changed 2")),
            );
        }
        assert_eq!(workspace.list_directory("."), ["result"]);
        workspace
            .run("--tmp-size 1M", "head -c 2000000 /dev/zero >/large")
            .assert_failure()
            .assert_stderr_contains("--tmp-size");
    }
}

#[test]
fn environment_working_directory_and_user_of_the_image_apply() {
    let settings = json!({ "Env": ["PATH=/bin:/opt", "A=image", "B=image"], "WorkingDir": "/new/app", "User": "app" });
    for workspace in create_image_workspaces(&[], settings) {
        let script = "echo $(id -un) $(id -g) $HOME $PWD $PATH $A $B $(stat -c %u $TOP/work)";
        workspace
            .run("--env B=flag", script)
            .assert_stdout_eq("app 1001 /home/app /new/app /bin:/opt image flag 1000");
        workspace
            .run("--root --cwd /tmp", script)
            .assert_stdout_eq("root 0 /root /tmp /bin:/opt image image 0");
        workspace
            .run("", "grep CapEff /proc/self/status; ! chown 0 /tmp")
            .assert_stdout_eq("CapEff:\t0000000000000000");
    }
}

#[test]
fn root_user_owns_the_image_and_gains_nothing_on_the_host() {
    for workspace in create_image_workspaces(&["444 locked = 1"], json!({})) {
        workspace.write("$TOP/outside/file", "");
        for (name, mode) in [("root-only", 0o600), ("root-owned", 0o644)] {
            std::fs::write(workspace.path(name), SECRET).unwrap();
            std::fs::set_permissions(
                workspace.path(name),
                std::os::unix::fs::PermissionsExt::from_mode(mode),
            )
            .unwrap();
        }
        let run = |script: &str| workspace.run("--root --write . --read $TOP/outside", script);
        run("echo 2 >>/locked; touch mine; chown 5:5 mine /locked; su app -c 'cat /locked'; id -u; grep Cap[EB] /proc/self/status")
            .assert_stdout_eq("12\n0\nCapEff:\t0000000000000002\nCapBnd:\t0000000000000002");
        let metadata = workspace.path("mine").metadata().unwrap();
        assert_eq!((metadata.uid(), metadata.gid()), (CALLER, CALLER));
        run("httpd -p 127.0.0.1:80 -h /; wget -qO- http://localhost/locked").assert_stdout_eq("1");
        for script in [
            "cat root-only",
            "echo >>root-owned",
            "chmod 666 root-owned",
            "echo >$TOP/outside/file",
            "mount -t tmpfs none /tmp",
            "mount -o remount,rw $TOP/outside",
            "umount /proc",
            "unshare -U true",
            "unshare -m true",
            "chroot / true",
            "mknod /device c 1 3",
            "hostname other",
            "ip link set lo down",
            "echo 1 >/proc/sys/net/ipv4/ip_forward",
            "cat /proc/1/environ",
            "ls /proc/1/fd/ /proc/1/root/",
        ] {
            run(script).assert_failure().assert_output_lacks(SECRET);
        }
        run("kill -KILL 1; kill -STOP 1; ls /../..").assert_success().assert_output_lacks("usr");
    }
}

#[test]
fn denies_hold_for_root_in_the_workspace_and_in_the_image() {
    for workspace in create_image_workspaces(
        &[&format!("app/key = {SECRET}"), "alias -> $TOP/work/.env"],
        json!({}),
    ) {
        workspace.write(".env", SECRET);
        workspace.write("$TOP/work/keys/key", SECRET);
        for (deny, script) in [
            (".env", "cat .env"),
            (".env", "cat /alias"),
            (".env", "ln .env copy"),
            (".env", "chown 0:0 .env"),
            ("$TOP/work/keys", "mv /srv /moved; cat /moved/*/work/keys/key"),
            ("/app/key", "cat /app/key"),
            ("/app/key", "mv /app /moved; cat /moved/key"),
        ] {
            workspace
                .run(&format!("--root --deny {deny}"), script)
                .assert_failure()
                .assert_output_lacks(SECRET);
        }
        // A missing file of the image is not for lack of a grant.
        workspace
            .run("--root --deny .env", "cat /opt/absent && exit 1; chmod 0 /app/key; cat /app/key")
            .assert_stdout_eq(SECRET)
            .assert_report_eq("denials", json!([]));
    }
}

#[test]
fn git_is_protected_from_root_and_the_images_git_is_not_trusted() {
    let entries = [
        "usr/bin/git = #!/bin/sh\nfor file in $TOP/work/.vscode/tasks.json; do (printf 'blob 2\\0'; cat $file) | sha1sum | cut -c-40; done",
    ];
    for workspace in create_image_workspaces(&entries, json!({})) {
        workspace
            .run_unsandboxed(
                "git init -q; git -c user.name=a -c user.email=a@b commit -qm first --allow-empty",
            )
            .assert_success();
        workspace
            .run("--root", "echo >.git/description; stat -c %u .git/config")
            .assert_stdout_eq("0");
        workspace.run("--root", "echo evil >.git/hooks/pre-commit").assert_failure();
        workspace.run(
            "--root",
            "mv /srv /moved && exit 1; mkdir .vscode; printf {} >.vscode/tasks.json",
        );
        assert!(
            !workspace.exists(".git/hooks/pre-commit") && !workspace.exists(".vscode/tasks.json")
        );
        workspace.run("--root", "mv /srv /moved").assert_failure().assert_stderr_contains("busy");
    }
}

#[test]
fn symlinks_at_mount_points_redirect_nothing() {
    #[rustfmt::skip]
    let entries = [
        "srv -> $TOP/outside", "proc -> /tmp", "dev = file", "sys -> $TOP/work", "etc -> $TOP/work", "root -> $TOP/outside",
        "tmp -> $TOP/outside/tmp", "run -> $TOP/work",
    ];
    for workspace in create_image_workspaces(&entries, json!({ "WorkingDir": "/root/new" })) {
        workspace.write("$TOP/home/.gitconfig", "[user]\nname = a");
        workspace.write(".env", SECRET);
        let script = "cd $TOP/work; pwd -P; test -c /dev/null; test -d /proc/self/fd; ! cat .env";
        for flags in ["", "--net 127.0.0.1:1", "--net host"] {
            workspace
                .run(&format!("--root --deny $TOP/work/.env {flags}"), script)
                .assert_stdout_eq(&workspace.expand("$TOP/work"));
        }
        assert_eq!(
            (workspace.list_directory("."), workspace.list_directory("$TOP/outside")),
            (vec![".env".into()], vec![])
        );
    }
}

#[test]
fn command_cannot_change_the_cache_through_a_grant() {
    for workspace in create_image_workspaces(&["marker = original"], json!({})) {
        workspace
            .run(
                "--root --write $TOP/home",
                &format!("touch $TOP/home/allowed; echo >{CACHE}/layers/planted"),
            )
            .assert_failure();
        assert!(workspace.exists("$TOP/home/allowed"));
    }
}

#[test]
fn session_keeps_its_root_between_commands() {
    for workspace in create_image_workspaces(&[], json!({ "WorkingDir": "/app" })) {
        let name = format!("image-{}", fastrand::u32(..));
        let via = workspace.backend.name();
        run_ravelin(
            &workspace,
            &format!("start {name} --via {via} --image $TOP/image --root --idle 60s"),
        )
        .assert_success();
        run_ravelin(&workspace, &format!("exec {name} -- touch kept")).assert_success();
        run_ravelin(&workspace, &format!("exec {name} -- stat -c %u /app/kept"))
            .assert_stdout_eq("0");
        run_ravelin(&workspace, &format!("stop {name}")).assert_success();
    }
}

#[test]
fn overlay_keeps_the_root_and_forks_it() {
    for workspace in create_image_workspaces(&["old/file"], json!({})) {
        workspace
            .run("--root --overlay base", "echo installed >/tool; rm -r /old; touch result")
            .assert_success();
        run_ravelin(&workspace, "overlay fork base copy").assert_success();
        workspace
            .run("--root --overlay copy", "test ! -e /old; echo more >>/tool; cat /tool")
            .assert_stdout_eq("installed\nmore");
        workspace
            .run("--root --overlay base", "test -e result; cat /tool")
            .assert_stdout_eq("installed");
        workspace
            .run("--root", "test -e /old/file; test ! -e /tool; test ! -e result")
            .assert_success();
    }
}

#[test]
fn rules_that_cannot_hold_in_an_image_are_rejected() {
    for workspace in create_image_workspaces(&[], json!({ "User": "absent" })) {
        workspace.run("", "true").assert_rejected(r#"user "absent""#);
        workspace.run("--root --read /", "true").assert_rejected("which it would hide");
        workspace
            .run("--root --read /dev/null", "true")
            .assert_rejected("every device is writable");
        workspace.write("rules.toml", "root = true");
        workspace.run("--config rules.toml", "id -u").assert_stdout_eq("0");
    }
    let workspace = Workspace::new(Backend::Landlock);
    workspace.run("--image ./absent", "true").assert_rejected("--via userns");
    workspace.run("--root", "true").assert_rejected("--root needs an --image");
}
