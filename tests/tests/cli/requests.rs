//! How flags and the caller's environment become a request, and which backend is selected.

use std::os::unix::net::UnixListener;

use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_workspace_per_backend, get_shared_machine,
};
use ravelin_tests::{get_program_path, wait_until};
use rustix::process::Signal;

#[test]
fn auto_never_falls_back_from_a_helper_that_is_named_or_required() {
    let auto = |workspace: &Workspace, flags: &str| {
        workspace.ravelin_command(&format!("run --report $TOP/reports/auto {flags} -- touch ran"))
    };
    CommandOutput::capture(&mut auto(&Workspace::new(Backend::Helper), ""))
        .assert_success()
        .assert_report_eq("via", "helper");

    let workspace = Workspace::new(Backend::Userns);
    let mut named = auto(&workspace, "--best-effort");
    CommandOutput::capture(named.env("RAVELIN_SOCKET", workspace.path("none")))
        .assert_rejected("no helper")
        .assert_report_eq("via", "helper");
    CommandOutput::capture(&mut auto(&workspace, "--via userns --require-kind ci"))
        .assert_rejected("helper");
    assert!(!workspace.exists("ran"));
    assert_eq!(ravelin::Sandbox::new().require_kind("ci").route(), ravelin::Via::Helper);
}

#[test]
fn auto_selects_the_strongest_direct_backend_unless_a_helper_is_installed() {
    let workspace = Workspace::new(Backend::Userns);
    // Runs in private namespaces, where no helper is installed unless `setup` adds one.
    let run_in_namespaces = |setup: &str| {
        let hide = "for path in /run /usr/sbin /usr/local/sbin; do mount -t tmpfs none $path; done";
        let script = format!("{hide}; {setup}; exec $0 run --report $1 -- true");
        let mut unshare = workspace.command("unshare");
        unshare.args(["-Urm", "sh", "-ec", &script]).arg(get_program_path("ravelin")).arg("-");
        CommandOutput::capture(&mut unshare)
    };
    for (setup, via) in
        [(":", "userns"), ("echo 0 >/proc/sys/user/max_user_namespaces", "landlock")]
    {
        let output = run_in_namespaces(setup);
        output
            .assert_success()
            .assert_that(output.stdout.contains(&format!(r#""via":"{via}""#)), via);
    }
    run_in_namespaces("touch /usr/local/sbin/ravelin-helper")
        .assert_rejected("no helper answers at /run/ravelin.sock");
}

#[test]
fn helper_socket_cannot_be_granted_on_any_backend() {
    let workspace = Workspace::new(Backend::Helper);
    std::os::unix::fs::symlink(get_shared_machine().socket(), workspace.path("$TOP/outside/alias"))
        .unwrap();
    for via in ["helper", "userns", "landlock"] {
        let arguments = format!("run --via {via} --socket $TOP/outside/alias -- true");
        CommandOutput::capture(&mut workspace.ravelin_command(&arguments))
            .assert_rejected("the helper's own socket");
    }
}

#[test]
fn signal_interrupts_the_wait_for_an_unresponsive_helper() {
    let workspace = Workspace::new(Backend::Userns);
    let unresponsive_listener = UnixListener::bind(workspace.path("socket")).unwrap();
    workspace.chown_to_caller(&workspace.path("socket"));
    let running = RunningCommand::start(
        workspace.ravelin_command("run -- true").env("RAVELIN_SOCKET", workspace.path("socket")),
    );
    let connection = unresponsive_listener.accept().unwrap();
    running.process().send_signal(Signal::TERM);
    wait_until("ravelin exits", || running.process().read_status_field("State").starts_with('Z'));
    // The command's streams are still queued on this socket.
    drop(connection);
    running.finish().assert_exit_code(-15);
}

#[test]
fn signal_that_the_caller_ignores_is_not_forwarded() {
    let workspace = Workspace::new(Backend::Userns);
    let mut nohup = workspace.command("nohup");
    nohup.arg(get_program_path("ravelin")).args("run --via userns -- sh -c".split(' '));
    let mut running =
        RunningCommand::start(nohup.arg("trap 'exit 7' TERM; echo ready; sleep 300 & wait"));
    running.expect_line("ready");
    running.process().send_signal(Signal::HUP);
    running.process().send_signal(Signal::TERM);
    running.finish().assert_exit_code(7);
}

#[test]
fn path_variable_keeps_only_accessible_directories() {
    for workspace in create_workspace_per_backend() {
        workspace.install("/bin/echo", "$TOP/home/.tool/bin/tool");
        let run = |flags: &str| {
            let mut command = workspace.sandbox_command(flags);
            command.env("PATH", workspace.expand("$TOP/home/.tool/bin::.:$TOP/outside:/usr/bin"));
            command.env("CARGO_HOME", workspace.path("$TOP/home/.tool")).env("TERM", "vt100");
            CommandOutput::capture(command.args([
                "sh",
                "-c",
                "echo $PATH $CARGO_HOME $TERM $LANG; tool found",
            ]))
        };
        let output = run("");
        output
            .assert_exit_code(127)
            .assert_that(output.stdout == "/usr/bin vt100 C.UTF-8\n", "only the system directory");
        let expected = "$TOP/home/.tool/bin:/usr/bin $TOP/home/.tool vt100 C.UTF-8\nfound";
        run("--read ../home/.tool").assert_stdout_eq(&workspace.expand(expected));
    }
}

#[test]
fn deny_that_starts_with_a_dot_is_anchored_to_the_current_directory_and_each_grant() {
    let workspace = Workspace::new(Backend::Userns).with_flags("--write . --read ../outside");
    let names = ["key", "sub/key", "../outside/key", "../outside/sub/key"];
    names.iter().for_each(|name| workspace.write(name, SECRET));
    let script = format!(
        "for name in {}; do cat $name >/dev/null && echo $name; done; true",
        names.join(" ")
    );
    workspace.run("--deny key", &script).assert_stdout_eq("");
    workspace.run("--deny ./key", &script).assert_stdout_eq("sub/key\n../outside/sub/key");
    workspace
        .run("--deny ../outside/sub/", &script)
        .assert_stdout_eq("key\nsub/key\n../outside/key");
    workspace.run("--deny ./s*/k*", &script).assert_stdout_eq("key\n../outside/key");
}

#[test]
fn implicit_workspace_is_never_a_system_directory_or_an_alias_of_home() {
    let workspace = Workspace::new(Backend::Userns);
    CommandOutput::capture(workspace.sandbox_command("").arg("true").current_dir("/etc"))
        .assert_rejected("--write");
    workspace.run_unsandboxed("ln -s ../work ../home/alias").assert_success();
    CommandOutput::capture(
        workspace.sandbox_command("").arg("true").env("HOME", workspace.path("$TOP/home/alias")),
    )
    .assert_rejected("home directory");
    CommandOutput::capture(
        workspace.sandbox_command("--write .").arg("true").env("HOME", workspace.path(".")),
    )
    .assert_success();
}

#[test]
fn mistake_in_the_flags_exits_125_and_names_the_flag() {
    let workspace = Workspace::new(Backend::Userns);
    for (arguments, cause) in [
        ("run", "COMMAND"),
        ("run --reed . -- true", "--read"),
        ("run --memory 512 -- true", "512M"),
        ("run --timeout soon -- true", "30s"),
        ("run --via docker -- true", "landlock"),
        ("run --net https://a.test -- true", "URL"),
        ("run --deny $HOME/.ssh -- true", "not expanded"),
        ("run --deny /home/${USER}/.ssh -- true", "not expanded"),
        ("run --deny ~agent/.ssh -- true", "not expanded"),
        ("start box --timeout 1s", "--idle"),
    ] {
        CommandOutput::capture(&mut workspace.ravelin_command(arguments)).assert_rejected(cause);
    }
}

#[test]
fn arguments_after_the_program_are_passed_to_it() {
    let workspace = Workspace::new(Backend::Userns);
    for program in ["echo", "-- echo"] {
        for arguments in ["--via --help", "-- a -- b", "a --"] {
            CommandOutput::capture(
                &mut workspace.ravelin_command(&format!("run --via userns {program} {arguments}")),
            )
            .assert_stdout_eq(arguments);
        }
    }
}

#[test]
fn manual_pages_and_completions_cover_the_flags() {
    let workspace = Workspace::new(Backend::Userns);
    CommandOutput::capture(&mut workspace.ravelin_command("generate made")).assert_success();
    for name in ["ravelin-run.1", "ravelin.bash", "ravelin.fish", "_ravelin"] {
        assert!(
            workspace.read(&format!("made/{name}")).replace('\\', "").contains("require-kind"),
            "{name}"
        );
    }
}

#[test]
fn implicit_workspace_may_be_a_project_under_a_system_directory_but_not_a_system_directory() {
    let workspace = Workspace::new(Backend::Userns);
    for directory in [
        "/usr/bin",
        "/bin",
        "/usr/lib",
        "/usr/share/doc",
        "/usr/local",
        "/usr/local/bin",
        "/usr/src",
        "/opt",
        "/var/lib",
        "/var/log",
        "/sys/kernel",
        "/dev/pts",
        "/dev/shm",
    ] {
        CommandOutput::capture(workspace.sandbox_command("").arg("true").current_dir(directory))
            .assert_rejected("not taken as the workspace");
    }
    CommandOutput::capture(
        workspace.sandbox_command("--read .").arg("true").current_dir("/usr/bin"),
    )
    .assert_success();
    for parent in ["/usr/src", "/usr/local", "/opt", "/var/lib"] {
        let project = Workspace::new_in(parent, Backend::Userns, ravelin_tests::CALLER);
        project.run("", "touch file").assert_success();
        assert!(project.exists("file"));
    }
}
