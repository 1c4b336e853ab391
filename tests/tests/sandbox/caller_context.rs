//! What a command inherits from its caller: working directory, mounts, limits and scheduling.

use std::process::Command;

use ravelin_tests::CALLER;
use ravelin_tests::machine::run_checked;
use ravelin_tests::namespaces::unshare_mounts;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{
    Backend, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
};

#[test]
fn relative_write_in_an_ungranted_working_directory_fails_and_names_the_flag() {
    let under_tmp = [Backend::Helper, Backend::Userns]
        .map(|backend| Workspace::new_in("/tmp", backend, CALLER));
    for workspace in create_workspace_per_backend().chain(under_tmp) {
        for directory in ["$TOP/work", "$TOP/home", "$TOP/home/project", "$TOP"] {
            workspace.write(&format!("{directory}/input/data"), "content");
            let run = |flags: &str, script: &str| {
                let mut command = workspace.sandbox_command(&format!("--read input {flags}"));
                CommandOutput::capture(
                    command.args(["sh", "-ec", script]).current_dir(workspace.path(directory)),
                )
            };
            run("", "touch ~/cache ${TMPDIR:-/tmp}/file; cat input/data")
                .assert_stdout_eq("content");
            run("", "echo r >result")
                .assert_failure()
                .assert_stderr_contains("--write . would allow it");
            run("", "echo r >\"$(pwd -P)/result\"").assert_failure();
            run("--deny data", "cat input/data").assert_failure().assert_output_lacks("content");
            run("--write .", "echo r >result").assert_success();
            assert_eq!(workspace.read(&format!("{directory}/result")), "r\n");
        }
    }
}

#[test]
fn explicit_private_working_directory_is_writable() {
    for workspace in create_namespaced_workspaces() {
        workspace
            .run("--read $TOP/outside --cwd /tmp", "echo r >result; cat /tmp/result")
            .assert_stdout_eq("r");
        let output = workspace.run("--read $TOP/outside --cwd .", "true");
        output.assert_rejected("--cwd grants nothing");
    }
}

#[test]
fn session_command_does_not_start_in_a_private_ancestor_of_the_workspace() {
    let workspace = Workspace::new(Backend::Helper);
    workspace.mkdir("$TOP/home/src/project");
    let run = |arguments: &str, directory: &str| {
        CommandOutput::capture(
            workspace.ravelin_command(arguments).current_dir(workspace.path(directory)),
        )
    };
    run("start private-ancestor", "$TOP/home/src/project").assert_success();
    run("exec private-ancestor -- touch result", "$TOP/home/src").assert_success();
    run("stop private-ancestor", ".").assert_success();
    assert!(workspace.exists("$TOP/home/src/project/result"));
}

#[test]
fn path_that_names_another_directory_in_the_callers_mount_namespace_is_rejected() {
    let workspace = Workspace::new(Backend::Helper);
    workspace.write("name", "host");
    workspace.write("$TOP/outside/name", "volume");
    // Starts the shared helper in the host's mount namespace.
    workspace.run("", "cat name").assert_stdout_eq("host");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            unshare_mounts();
            workspace.run("", "cat name").assert_stdout_eq("host");
            let paths = [workspace.path("$TOP/outside"), workspace.path(".")];
            run_checked(Command::new("mount").arg("--bind").args(paths));
            workspace.run("", "cat name").assert_rejected("another mount namespace");
            workspace
                .run("--read $TOP/outside", "cat $TOP/outside/name")
                .assert_stdout_eq("volume");
        });
    });
}

#[test]
fn command_inherits_the_callers_limits_niceness_and_affinity() {
    let wrapper = "prlimit --nofile=2000:3000 --fsize=100000000 --cpu=500:600 --stack=4194304: nice -n 3 taskset 1";
    let script = "grep -v -e locks -e core /proc/$$/limits; nice; nproc";
    for workspace in create_workspace_per_backend() {
        let expected = workspace.run_unsandboxed(&format!("{wrapper} sh -c '{script}'"));
        expected
            .assert_success()
            .assert_that(expected.stdout.contains("2000"), "the lowered limit");
        workspace
            .with_wrapper(wrapper)
            .run("", script)
            .assert_stdout_eq(expected.stdout.trim_end());
    }
}

#[test]
fn private_directories_have_a_default_size_and_a_flag() {
    let print_size = "echo $(($(stat -f -c '%b * %S' /tmp)))";
    let machine = rustix::system::sysinfo();
    let default_size = (machine.totalram * u64::from(machine.mem_unit) / 4).min(4 << 30);
    for workspace in create_namespaced_workspaces() {
        workspace
            .run("", print_size)
            .assert_stdout_eq(&default_size.next_multiple_of(4096).to_string());
        workspace.run("--tmp-size 64G", print_size).assert_stdout_eq(&(64_u64 << 30).to_string());
        workspace.run("--tmp-size 2M", "head -c 1M /dev/zero >/tmp/a").assert_success();
        let output = workspace
            .run("--tmp-size 2M", "head -c 1M /dev/zero >/tmp/a; head -c 2M /dev/zero >~/b");
        output
            .assert_failure()
            .assert_stderr_contains("No space left")
            .assert_stderr_contains("--tmp-size");
    }
    Workspace::new(Backend::Landlock).run("--tmp-size 2M", "true").assert_rejected("--via userns");
}

#[test]
fn reported_cpu_time_includes_the_brokers() {
    let program = "import os, resource
for _ in range(20000): os.close(os.open('.', os.O_RDONLY))
print(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]), flush=True)
os._exit(0)";
    for workspace in create_workspace_per_backend() {
        let output = workspace.run_python("--deny .env", program);
        let command_seconds: f64 = output.assert_success().stdout.trim().parse().unwrap();
        let seconds = ["user_seconds", "system_seconds"]
            .map(|key| output.report["usage"][key].as_f64().unwrap());
        output.assert_that(
            seconds.iter().sum::<f64>() > command_seconds * 1.25,
            "the broker's time to be included",
        );
    }
}
