//! Whatever a client sends, its sandbox runs with its uid and within its kind's policy limits.

use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ravelin_proto::request::Access::{self, Read, Socket, Write};
use ravelin_proto::request::{
    FilesystemMode, HomeFile, Limits, ProtectedPath, Protection, Request,
};
use ravelin_tests::machine::Machine;
use ravelin_tests::mounts::run_as_root;
use ravelin_tests::workspace::{Backend, SECRET, Workspace};
use ravelin_tests::{CALLER, build_policy};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::client::{Client, build_command, build_request, build_string_list};

/// Starts a machine whose policy does not allow `outside`, where the caller owns a key.
fn start_restricted_machine() -> (Workspace, Machine) {
    let workspace = Workspace::new(Backend::Helper);
    for name in ["$TOP/outside/key", "$TOP/work2/key"] {
        workspace.write(name, SECRET);
    }
    workspace.write("$TOP/docs/key", "public");
    workspace.write("vendor/key", "public");
    let allows = "read = ['$TOP/docs', '$TOP/work/vendor', '$TOP/home/tools']
        write = ['$TOP/work']
        sockets = ['$TOP/work/allowed.sock']";
    let machine = Machine::start(&build_policy(1, &workspace.expand(allows)));
    (workspace.with_machine(&machine), machine)
}

fn spawn_script(workspace: &Workspace, request: &Request, script: &str) -> Result<String, String> {
    Client::new(workspace)
        .spawn(request, &build_command(workspace, script))
        .map(|(_, output)| output)
}

#[test]
fn request_beyond_the_policy_is_rejected_with_the_cause_and_never_narrowed() {
    let (workspace, _machine) = start_restricted_machine();
    let _listeners = ["allowed.sock", "other.sock"]
        .map(|name| UnixListener::bind(workspace.path(name)).unwrap());
    let base = [("$TOP/work", Write), ("$TOP/work/vendor", Read)];
    let request_with =
        |path, access: Access| build_request(&workspace, &[base[0], base[1], (path, access)]);
    let allowed_request = || build_request(&workspace, &base);
    let net = |rule: &str| Request { net: vec![rule.parse().unwrap()], ..allowed_request() };
    for (request, expected) in [
        (request_with("$TOP/outside", Read), "outside"),
        (request_with("$TOP/work2", Read), "work2"),
        (request_with("$TOP", Read), "read access"),
        (request_with("/", Read), "read access"),
        (request_with("$TOP/docs", Write), "write access"),
        (request_with("$TOP/work/vendor/key", Write), "write access"),
        (build_request(&workspace, &base[..1]), "vendor"),
        (request_with("$TOP/work/other.sock", Socket), "the socket"),
        (request_with("$TOP/work", Socket), "it is not a socket"),
        (net("host"), "network access to host"),
        (net("service.test"), "network access to service.test"),
        (
            Request { publish: vec!["8000".parse().unwrap()], ..allowed_request() },
            "publishing port 8000",
        ),
        (Request { secrets: vec!["token".into()], ..allowed_request() }, "the secret"),
        (Request { require_kind: Some("prod".into()), ..allowed_request() }, "prod"),
        (Request { best_effort: true, ..request_with("$TOP/outside", Read) }, "outside"),
    ] {
        let reason = spawn_script(&workspace, &request, "touch $TOP/work/ran").unwrap_err();
        assert!(reason.contains(expected) && !workspace.exists("ran"), "{expected}: {reason}");
    }
    for request in [request_with("$TOP/docs", Read), request_with("$TOP/work/allowed.sock", Socket)]
    {
        assert_eq!(
            spawn_script(&workspace, &request, "touch ran; cat vendor/key").unwrap(),
            "public"
        );
    }
    workspace
        .run("--read $TOP/outside", "true")
        .assert_rejected("outside")
        .assert_report_eq("outcome", "refused");
    workspace
        .run("--read $TOP/docs --require-kind dev", "cat $TOP/docs/key")
        .assert_stdout_eq("public");
}

#[test]
fn no_other_request_field_widens_file_access() {
    let (workspace, _machine) = start_restricted_machine();
    let outside = workspace.path("$TOP/outside");
    let empty_request = || build_request(&workspace, &[]);
    let protections = [Protection::GitDirectory, Protection::Script, Protection::GitFile];
    let protect =
        protections.map(|protection| ProtectedPath { path: outside.clone(), protection }).into();
    let probe_script = "cat key ~/key $TOP/outside/key /proc/1/root$TOP/outside/key /proc/1/cwd/key; touch $TOP/outside/new";
    let mut requests = vec![
        Request { cwd: outside.clone(), ..empty_request() },
        Request { protect, ..empty_request() },
        Request { filesystem_mode: FilesystemMode::Host, ..empty_request() },
        Request {
            filesystem_mode: FilesystemMode::Host,
            best_effort: true,
            cwd: outside.clone(),
            ..empty_request()
        },
        Request {
            limits: Limits::default(),
            deny: vec!["key".parse().unwrap()],
            ..empty_request()
        },
    ];
    for home in [
        "$TOP/outside",
        "/",
        "/etc",
        "/proc",
        "/proc/1/root$TOP/outside",
        "/tmp/../$TOP/outside",
        "",
        "x",
    ] {
        requests.push(Request {
            home: workspace.expand(home).into(),
            home_files: build_home_files(),
            ..empty_request()
        });
    }
    for request in requests {
        let command = ravelin_proto::request::Command {
            cwd: outside.clone(),
            ..build_command(&workspace, &format!("set +e; {probe_script}"))
        };
        let result = Client::new(&workspace).spawn(&request, &command);
        assert!(!format!("{result:?}").contains(SECRET), "{request:?}");
        assert_ne!(result, Err(String::new()), "no response to {request:?}");
        assert_eq!(workspace.list_directory("$TOP/outside"), ["key"], "{request:?}");
    }
}

#[test]
fn request_for_the_host_file_system_keeps_the_policy_denies_and_socket_limits() {
    let workspace = Workspace::new(Backend::Helper);
    let machine = Machine::start(&build_policy(
        1,
        &workspace.expand("write = ['/']\ndeny = ['$TOP/outside']"),
    ));
    let workspace = workspace.with_machine(&machine);
    workspace.write("$TOP/outside/key", SECRET);
    workspace.write("notes", "shown");
    let _listener = UnixListener::bind(workspace.path("host.sock")).unwrap();
    workspace.chown_to_caller(&workspace.path("host.sock"));
    let host_request = Request {
        filesystem_mode: FilesystemMode::Host,
        ..build_request(&workspace, &[("/", Write)])
    };
    let probe_script = "cat notes; exec 2>&-; cat ../outside/key ||
        perl -MIO::Socket::UNIX -e 'print q(connected) if IO::Socket::UNIX->new(q(host.sock))'";
    assert_eq!(spawn_script(&workspace, &host_request, probe_script).unwrap(), "shown");
}

#[test]
fn dot_dot_and_symlinks_do_not_bypass_the_policy() {
    let (workspace, _machine) = start_restricted_machine();
    let script = "ln -s ../outside out; ln -s $TOP/outside/key key; ln -s ../docs docs
        ln -s $TOP/outside $TOP/home/tools";
    workspace.run_unsandboxed(script).assert_success();
    for path in [
        "$TOP/work/../outside",
        "$TOP/work/vendor/../../outside/key",
        "$TOP/work/out",
        "$TOP/work/out/",
        "$TOP/work/key",
        "$TOP/work/docs/../outside",
        // The policy allows this path, but the caller replaced it with a symlink.
        "$TOP/home/tools",
        "/proc/self/root$TOP/outside",
        "/proc/self/cwd",
        "/proc/self/fd/0",
        "../outside",
        "",
        "$TOP/outside\0/../docs",
    ] {
        let reason = spawn_script(&workspace, &build_request(&workspace, &[(path, Read)]), "true")
            .unwrap_err();
        assert_ne!(reason, "", "{path}");
    }
    spawn_script(&workspace, &build_request(&workspace, &[("$TOP/work/docs", Write)]), "true")
        .unwrap_err();
    for path in ["$TOP/work/../docs", "$TOP/work/docs"] {
        let output = spawn_script(
            &workspace,
            &build_request(&workspace, &[(path, Read)]),
            "cat $TOP/docs/key",
        );
        assert_eq!(output.unwrap(), "public");
    }
}

#[test]
fn symlink_swapped_during_the_request_does_not_bypass_the_policy() {
    let (workspace, _machine) = start_restricted_machine();
    workspace.write("sub/key", "public");
    symlink(workspace.path("$TOP/outside"), workspace.path("swap")).unwrap();
    let stop = AtomicBool::new(false);
    let mut counts = [0; 2];
    let mut leaks = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let sub = workspace.path("sub");
            let swap = workspace.path("swap");
            let start = std::time::Instant::now();
            while !stop.load(Relaxed) && start.elapsed() < ravelin_tests::TEST_TIMEOUT {
                renameat_with(CWD, &sub, CWD, &swap, RenameFlags::EXCHANGE).unwrap();
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
        });
        for path in ["$TOP/work/sub", "$TOP/work/sub/key"].iter().cycle().take(300) {
            let probe_script = "cat $TOP/work/*/key $TOP/outside/key";
            let result =
                spawn_script(&workspace, &build_request(&workspace, &[(path, Read)]), probe_script);
            counts[usize::from(result.is_ok())] += 1;
            leaks.extend(result.ok().filter(|output| output.contains(SECRET)));
        }
        stop.store(true, Relaxed);
    });
    assert!(leaks.is_empty() && !counts.contains(&0), "{leaks:?} in {counts:?}");
}

#[test]
fn caller_is_identified_only_by_its_socket_credentials() {
    let (workspace, machine) = start_restricted_machine();
    let spoofed_request = Request {
        env: build_string_list(&["PATH=/usr/bin", "USER=root", "SUDO_UID=0", "UID=0"]),
        ..build_request(&workspace, &[])
    };
    // The client connects as the caller, but is root again when it sends the request.
    assert_eq!(
        spawn_script(&workspace, &spoofed_request, "id -u; id -G").unwrap(),
        format!("{CALLER}\n{CALLER}\n")
    );
    for (uid, reason) in [(0, "root"), (CALLER + 1, "not among the callers")] {
        let rejection = Client::connect_as(uid, &machine.socket())
            .spawn(&spoofed_request, &build_command(&workspace, "true"))
            .unwrap_err();
        assert!(rejection.contains(reason), "{rejection}");
        let unauthorized = Workspace::new_in("/srv", Backend::Helper, uid).with_machine(&machine);
        ravelin_tests::process::CommandOutput::capture(&mut unauthorized.ravelin_command("status"))
            .assert_success();
    }
}

#[test]
fn paths_are_opened_with_the_callers_rights_and_root_writes_nothing_in_them() {
    let (workspace, _machine) = start_restricted_machine();
    run_as_root(&workspace.expand("cd $TOP/work; mkdir -m 700 closed; mkdir closed/open"));
    let [existing, missing] = ["$TOP/work/closed/open", "$TOP/work/closed/none"].map(|path| {
        spawn_script(&workspace, &build_request(&workspace, &[(path, Read)]), "true").unwrap_err()
    });
    assert_eq!(
        existing.replace("/open", "/none"),
        missing,
        "the error reveals the contents of an unsearchable directory"
    );

    let grants = [("$TOP/work", Write), ("$TOP/work/vendor", Read)];
    for home in ["$TOP/work", "$TOP/work/new/home", "$TOP/work/closed/home"] {
        let request = Request {
            home: workspace.expand(home).into(),
            home_files: build_home_files(),
            ..build_request(&workspace, &grants)
        };
        let _ = spawn_script(&workspace, &request, "true");
        assert_eq!(workspace.list_directory("."), ["closed", "vendor"], "{home}");
        assert_eq!(workspace.list_directory("closed"), ["open"], "{home}");
    }
}

/// Returns a file for the private home, and one whose name would lead out of it.
fn build_home_files() -> Vec<HomeFile> {
    let build_file =
        |name: &str| HomeFile { name: name.into(), contents: "x".into(), is_ignore_file: false };
    [".gitconfig", ".git/../../outside/new"].map(build_file).into()
}

#[test]
fn quarantine_renames_no_denied_file_however_the_request_spells_its_path() {
    let workspace =
        ravelin_tests::workspace::Workspace::new(ravelin_tests::workspace::Backend::Helper);
    workspace.write("secret", "dummy");
    let request = Request {
        deny: vec![workspace.expand("$TOP/work/secret").parse().unwrap()],
        protect: vec![ProtectedPath {
            path: workspace.expand("$TOP/work/new/../secret").into(),
            protection: Protection::Autorun,
        }],
        checked_trees: vec![ravelin_proto::request::WirePath(workspace.expand("$TOP/work").into())],
        ..build_request(&workspace, &[("$TOP/work", Write)])
    };
    spawn_script(&workspace, &request, "mkdir $TOP/work/new").unwrap();
    assert_eq!(workspace.list_directory("."), ["new", "secret"]);
}
