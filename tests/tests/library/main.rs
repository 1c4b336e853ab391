//! The `ravelin` crate, as a daemon uses it.

mod commands;
mod confine;
mod connections;
mod copy;
mod embedding;
mod files;
mod sessions;
mod unresponsive;
mod with_tokio;

use std::path::PathBuf;
use std::{env, thread};

use ravelin::{Output, Sandbox};
use ravelin_tests::process::{self, CommandOutput};
use ravelin_tests::workspace::{Backend, create_workspaces};

const BACKEND_VARIABLE: &str = "RAVELIN_TEST_INSIDE";
const ALL_BACKENDS: &[Backend] = &[Backend::Helper, Backend::Userns, Backend::Landlock];

/// Re-executes the calling test for each of `backends`, as the caller and in a new workspace.
/// There, `test` receives a sandbox that grants that workspace.
fn run_as_caller(backends: &[Backend], test: impl FnOnce(&mut Sandbox)) {
    if let Ok(backend) = env::var(BACKEND_VARIABLE) {
        return test(Sandbox::new().via(backend.parse().unwrap()).write_current_dir());
    }
    for workspace in create_workspaces(backends) {
        let mut test_process = workspace.command("/proc/self/exe");
        test_process
            .args(["--exact", thread::current().name().unwrap()])
            .env(BACKEND_VARIABLE, workspace.backend.name());
        let output = CommandOutput::capture(&mut test_process);
        output.assert_that(
            output.stdout.contains("ok. 1 passed"),
            format_args!("a pass on {:?}", workspace.backend),
        );
        workspace.wait_until_no_processes();
    }
}

/// Resolves `path` against the workspace.
fn resolve_path(path: &str) -> PathBuf {
    env::current_dir().unwrap().join(path)
}

fn with_script(mut command: ravelin::Command, script: &str) -> ravelin::Command {
    command.args(["-ec", script]);
    command
}

fn script_command(sandbox: &Sandbox, script: &str) -> ravelin::Command {
    with_script(sandbox.command("sh"), script)
}

#[track_caller]
fn expect_stdout(output: ravelin::Result<Output>) -> String {
    let output = output.unwrap();
    assert!(
        output.exit.success(),
        "{:?}: {}",
        output.exit,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Counts the `sleep` processes in the workspace.
fn count_sleep_processes() -> usize {
    let workspace_path = env::current_dir().unwrap();
    process::list_processes()
        .filter(|process| {
            process.read_command_line().starts_with("sleep ")
                && process.read_link("cwd") == workspace_path
        })
        .count()
}
