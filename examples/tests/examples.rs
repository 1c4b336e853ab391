//! Runs each example as an unprivileged caller.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_workspaces};
use ravelin_tests::{TEST_TIMEOUT, get_program_path, get_source_root, wait_until};
use serde_json::Value;

/// Serializes tests: Moltis's process limit counts all of a user's processes, and the daemon's
/// would exceed it.
static PROCESS_LIMIT_LOCK: Mutex<()> = Mutex::new(());

/// Creates one workspace that uses the helper and one that does not.
fn create_example_workspaces() -> impl Iterator<Item = Workspace> {
    create_workspaces(&[Backend::Helper, Backend::Userns])
}

fn read_response(task: &UnixStream) -> Value {
    let mut line = String::new();
    task.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    BufReader::new(task).read_line(&mut line).unwrap();
    serde_json::from_str(&line).unwrap()
}

#[test]
fn daemon_serves_fifty_concurrent_tasks_that_terminate_when_it_is_killed() {
    let _lock = PROCESS_LIMIT_LOCK.lock();
    let workspace = Workspace::new(Backend::Helper);
    workspace.install(env!("CARGO_BIN_EXE_example-daemon"), "$TOP/home/daemon");
    let socket = workspace.path("$TOP/home/socket");
    let mut daemon = workspace.command(workspace.path("$TOP/home/daemon"));
    let mut daemon = RunningCommand::start(daemon.arg(&socket).arg(workspace.path(".")));
    daemon.expect_line("serving as kind dev");

    let tasks = [(); 50].map(|()| UnixStream::connect(&socket).unwrap());
    for (number, mut task) in tasks.iter().enumerate() {
        writeln!(task, "echo {number} >/tmp/own; mkfifo gate; cat gate; sleep 300 &").unwrap();
    }
    let gates = || workspace.list_directory(".").into_iter().map(|task| format!("{task}/gate"));
    wait_until("all fifty run", || gates().filter(|gate| workspace.exists(gate)).count() == 50);
    gates().for_each(|gate| std::fs::write(workspace.path(&gate), "").unwrap());
    for (number, mut task) in tasks.iter().enumerate() {
        assert_eq!(read_response(task)["code"], 0);
        writeln!(task, "cat /tmp/own; ls .. | wc -l").unwrap();
        assert_eq!(read_response(task)["stdout"], format!("{number}\n1\n"));
    }
    drop(daemon);
    workspace.wait_until_no_processes();
}

#[test]
fn backend_claims_file_isolation_only_when_it_is_enforced() {
    let _lock = PROCESS_LIMIT_LOCK.lock();
    for workspace in create_example_workspaces() {
        workspace.install(env!("CARGO_BIN_EXE_example-moltis-backend"), "$TOP/home/backend");
        workspace.write("$TOP/outside/key", SECRET);
        for (keys, isolates, code) in [
            ("", false, 0),
            ("fs_deny_paths = ['$TOP/outside']", false, 1),
            ("fs_allow_paths = ['$TOP/work']", true, 1),
        ] {
            let file = format!("[tools.exec.sandbox]\nbackend = 'restricted-host'\n{keys}");
            workspace.write("$TOP/home/moltis.toml", &file);
            let mut backend = workspace.command(workspace.path("$TOP/home/backend"));
            backend.arg(workspace.path("$TOP/home/moltis.toml"));
            let output = CommandOutput::capture(
                backend.args(["echo kept >file", "cat file ../outside/key"]),
            );
            let lines = output
                .assert_success()
                .stdout
                .lines()
                .map(|line| serde_json::from_str(line).unwrap());
            let lines: Vec<Value> = lines.collect();
            output.assert_that(
                lines[0]["provides_fs_isolation"] == isolates,
                format_args!("{isolates} with {keys:?}"),
            );
            output.assert_that(
                lines[2]["exit_code"] == code,
                format_args!("status {code} with {keys:?}"),
            );
            output.assert_that(output.stdout.contains("kept"), "the first script's file");
        }
    }
}

#[test]
fn python_and_node_tools_report_outcomes_denials_and_rejections() {
    for (workspace, name) in create_example_workspaces().zip(["run_tool.py", "run_tool.mjs"]) {
        let tool = format!("$TOP/home/{name}");
        workspace.install(get_source_root().join("examples").join(name).to_str().unwrap(), &tool);
        workspace.write(".env", SECRET);
        let run = |directory: &str, script: &str| {
            let mut command = workspace.command(workspace.path(&tool));
            command.env(
                "PATH",
                format!("{}:/usr/local/bin:/usr/bin:/bin", get_program_path("").display()),
            );
            CommandOutput::capture(command.arg(workspace.path(directory)).arg(script))
        };
        run(".", "echo hello; exit 125").assert_stdout_eq("hello\n[exited, status 125]");
        let denied = run(".", "cat .env");
        let note = workspace.expand("[denied: read $TOP/work/.env]");
        denied
            .assert_success()
            .assert_output_lacks(SECRET)
            .assert_that(denied.stdout.contains(&note), note);
        run("missing", "true").assert_exit_code(1).assert_stderr_contains("cannot grant");
    }
}
