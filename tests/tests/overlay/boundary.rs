//! A command cannot reach the store, and a caller gains nothing by forging a layer.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::overlay::{OverlayRequest, OverlayTree};
use ravelin_proto::request::{Access, PathRule, Request};
use ravelin_proto::{frame, limits};
use ravelin_tests::machine::Machine;
use ravelin_tests::mounts::run_as_root;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_workspace_per_backend};
use ravelin_tests::{CALLER, TEST_TIMEOUT, build_policy, run_as_user};
use rustix::fs::{XattrFlags, setxattr};

use crate::{STORE, create_overlay_workspaces, get_upper_directory};

fn set_attribute(path: &Path, name: &str, value: &str) {
    setxattr(path, name, value.as_bytes(), XattrFlags::empty()).unwrap();
}

#[test]
fn store_is_out_of_reach_under_a_grant_of_the_home() {
    for workspace in create_workspace_per_backend() {
        let mut create = workspace.ravelin_command("run --via userns --overlay task -- sh -c");
        assert!(create.arg(format!("echo {SECRET} >file")).status().unwrap().success());
        let script = format!(
            "rename() {{ perl -e 'exit !rename $ARGV[0], $ARGV[1]' $1 $2; }}
            cd $TOP/home; touch new; rename new .local/state/new
            grep -r {SECRET} . /.ravelin || touch {STORE}/forged || rename .local moved \
                || rename .local/state/ravelin moved || rmdir {STORE} || echo hidden"
        );
        workspace
            .run("--write $TOP/home", &script)
            .assert_stdout_eq("hidden")
            .assert_output_lacks(SECRET);
        workspace.run("--read $TOP", &format!("! grep -r {SECRET} $TOP/home")).assert_stdout_eq("");
        workspace
            .run(&format!("--read {STORE}/layers"), "true")
            .assert_rejected("no sandbox may access");
        assert!(get_upper_directory(&workspace).join("file").exists());
    }
}

#[test]
fn store_cannot_be_planted_before_it_exists_or_reached_by_its_resolved_path() {
    let workspace = Workspace::new(Backend::Userns);
    let script = format!("! mkdir -p {STORE}/names");
    workspace.run("--write $TOP/home", &script).assert_success();
    workspace.run_unsandboxed("mv ~/.local state; ln -s $TOP/work/state ~/.local").assert_success();
    workspace.run("", "! mkdir -p state/state/ravelin/overlays/names").assert_success();
}

#[test]
fn forged_layer_does_not_expose_what_the_policy_denies_or_does_not_allow() {
    let workspace = Workspace::new(Backend::Helper);
    let allows = workspace.expand("write = ['$TOP/work']\ndeny = ['$TOP/work/private', '*.pem']");
    let machine = Machine::start(&build_policy(1, &allows));
    let workspace = workspace.with_machine(&machine).with_flags("--overlay task");
    for path in ["private/key", "certificates/key.pem", "$TOP/outside/key"] {
        workspace.write(path, SECRET);
    }
    let script = "mkdir redirected trusted; truncate -s 12 metacopy";
    workspace.run("", script).assert_success();
    let upper = get_upper_directory(&workspace);
    set_attribute(&upper.join("redirected"), "user.overlay.redirect", "/private");
    set_attribute(&upper.join("trusted"), "trusted.overlay.redirect", "/private");
    set_attribute(&upper.join("metacopy"), "user.overlay.metacopy", "");
    set_attribute(&upper.join("metacopy"), "user.overlay.redirect", "/private/key");
    for name in ["redirected", "trusted"] {
        rustix::fs::removexattr(upper.join(name), "user.overlay.opaque").ok();
    }
    workspace
        .run("", "cat redirected/key trusted/key metacopy private/key")
        .assert_failure()
        .assert_output_lacks(SECRET);

    // A rename would copy the denied file into the layer, which the caller can read.
    let output = workspace.run_python("", "import os; os.rename('certificates', 'renamed')");
    output.assert_failure().assert_stderr_contains("key.pem");
    workspace.run_unsandboxed(&format!("! grep -r {SECRET} {STORE}/layers")).assert_success();

    let script = format!("mv {0} {0}.old; ln -s $TOP/outside {0}", upper.display());
    workspace.run_unsandboxed(&script).assert_success();
    workspace.run("", "cat key").assert_rejected("symbolic links").assert_output_lacks(SECRET);
}

#[test]
fn helper_mounts_only_a_store_that_the_caller_can_open_for_writing() {
    let workspace = Workspace::new(Backend::Helper).with_flags("--overlay task");
    workspace.run("", "touch file").assert_success();
    let layer = get_upper_directory(&workspace).parent().unwrap().to_owned();
    let overlay = OverlayRequest {
        name: "task".into(),
        store: workspace.path(STORE),
        upper: layer.file_name().unwrap().to_str().unwrap().into(),
        trees: vec![OverlayTree { key: "0".into(), path: workspace.path(".") }],
        ..OverlayRequest::default()
    };
    let lock_path = overlay.get_lock_path();
    let request = Request {
        paths: vec![PathRule { path: workspace.path("."), access: Access::Write }],
        home: workspace.path("$TOP/home"),
        cwd: workspace.path("."),
        overlay: Some(overlay),
        ..Request::default()
    };
    let socket_path = workspace.socket();
    let start_session = |name: &str, fds: &[BorrowedFd]| {
        let socket = run_as_user(CALLER, || UnixStream::connect(&socket_path).unwrap());
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let message = ClientMessage::Start { name: name.into(), idle: TEST_TIMEOUT, tied: true };
        frame::send(&socket, &message, &[]).unwrap();
        frame::send(&socket, &request, fds).unwrap();
        match frame::receive::<Reply>(&socket, limits::MAX_REPLY_BYTES).unwrap().0 {
            Reply::Ready(_) => Ok(()),
            Reply::Refused(reason) => Err(reason.to_string()),
            reply => panic!("unexpected reply: {reply:?}"),
        }
    };
    let read_only = File::open(&lock_path).unwrap();
    let other_file = File::create(workspace.path("other")).unwrap();
    for (name, fds) in [
        ("no-descriptor", &[][..]),
        ("read-only", &[read_only.as_fd()]),
        ("other-file", &[other_file.as_fd()]),
    ] {
        let reason = start_session(name, fds).unwrap_err();
        assert!(reason.contains("can write to the overlay store"), "{name}: {reason}");
    }
    let writable = File::options().write(true).open(&lock_path).unwrap();
    assert_eq!(start_session("writable", &[writable.as_fd()]), Ok(()));
}

#[test]
fn store_that_sandboxes_can_write_is_rejected_if_a_layer_could_bypass_a_deny() {
    let workspace = Workspace::new(Backend::Helper);
    let machine = Machine::start(&build_policy(1, "write = ['/srv']"));
    let workspace = workspace.with_machine(&machine).with_flags("--overlay task");
    workspace.run("", "true").assert_success();
    workspace.write(get_upper_directory(&workspace).join("moved/key").to_str().unwrap(), SECRET);
    let cases = [
        ("write = ['$TOP']\ndeny = ['$TOP/home/**/key']", true),
        ("write = ['$TOP']\ndeny = ['.local/**/key']", true),
        ("write = ['$TOP']\ndeny = ['0/moved']", true),
        ("write = ['$TOP']\ndeny = ['$TOP/**/key', '*.pem', '$TOP/home/.ssh']", false),
        ("write = ['$TOP']\ndeny = ['$TOP/home/**/key', '$TOP/home/.local/state']", false),
        ("write = ['$TOP/work']\ndeny = ['$TOP/home/**/key']", false),
    ];
    for ((allows, is_rejected), serial) in cases.into_iter().zip(2..) {
        machine.install(&build_policy(serial, &workspace.expand(allows)));
        machine.reload();
        if is_rejected {
            let output = workspace.run("", "cat moved/key");
            output.assert_rejected("could bypass its deny").assert_output_lacks(SECRET);
        } else {
            workspace.run("", "touch file").assert_success();
        }
    }
}

#[test]
fn mount_deletes_only_the_kernels_files_from_a_work_directory() {
    for workspace in create_overlay_workspaces("touch file") {
        workspace.run("", "rm file").assert_success();
        let work = format!("{STORE}/names/task/work/0/work");
        workspace.run_unsandboxed(&format!("chmod 700 {work}")).assert_success();
        // A power failure can leave the kernel's temporary files.
        workspace.write(&format!("{work}/#fff"), "");
        workspace.run("", "test ! -e file").assert_success();
        for path in ["key.pem", "moved/key.pem", "incompat/key.pem"] {
            let path = format!("{work}/{path}");
            workspace.write(&path, SECRET);
            workspace.run("", "true").assert_rejected("not empty");
            assert_eq!(workspace.read(&path), SECRET);
            std::fs::remove_dir_all(workspace.path(&work)).unwrap();
        }
    }
}

#[test]
fn mount_has_no_more_access_than_its_caller() {
    for workspace in create_overlay_workspaces("true") {
        run_as_root(&workspace.expand(&format!(
            "cd $TOP/work; mkdir -m 700 roots; echo {SECRET} | tee roots/key unreadable
            chmod 600 unreadable; install -m 4777 /usr/bin/id setuid; mknod -m 666 device c 1 5"
        )));
        workspace.run("", "true").assert_success();
        // The mode of this directory is the one that the overlay shows.
        workspace.mkdir(get_upper_directory(&workspace).join("roots").to_str().unwrap());
        let script = "cat roots/key || ls roots || cat unreadable || mv unreadable moved \
            || touch setuid || head -c 1 device || ./setuid -u";
        workspace.run("", script).assert_stdout_eq("61234").assert_output_lacks(SECRET);
        let script = format!("find {STORE}/layers ! -user 61234");
        workspace.run_unsandboxed(&script).assert_stdout_eq("");
    }
}
