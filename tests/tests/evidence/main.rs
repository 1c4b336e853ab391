//! The verifier and its commands: on real captures, and on evidence forged one field at a time.

mod boot;
mod captured_files;
mod captured_quotes;
mod chains;
#[cfg(debug_assertions)]
mod clouds;
mod fetch;
mod forge;
mod formats;
mod pki;
mod quotes;
mod verify;

use std::fmt::Debug;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use ravelin_evidence::VerificationError;
use serde_json::Value;

/// Builds a `ravelin` command with an empty environment, so that no proxy variable applies.
fn ravelin_command(directory: &Path) -> Command {
    let mut command = Command::new(ravelin_tests::get_program_path("ravelin"));
    command.env_clear().current_dir(directory);
    command
}

fn run_ravelin(directory: &Path, arguments: &str) -> Output {
    ravelin_command(directory).args(arguments.split_whitespace()).output().unwrap()
}

fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("no JSON in {output:?}"))
}

fn read(directory: &Path, name: &str) -> Vec<u8> {
    fs::read(directory.join(name)).unwrap()
}

/// Asserts that `result` is an error whose message contains each of `substrings`.
#[track_caller]
fn assert_verification_fails<T: Debug>(result: Result<T, VerificationError>, substrings: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(
        substrings.iter().all(|expected| message.contains(expected)),
        "{substrings:?} are not in: {message}"
    );
}

/// Asserts that the command exited with `code`, and that its output contains `expected`.
#[track_caller]
fn assert_exit(output: &Output, code: i32, expected: &str) {
    let printed =
        String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert!(
        output.status.code() == Some(code) && printed.contains(expected),
        "{}: {printed}",
        output.status
    );
}
