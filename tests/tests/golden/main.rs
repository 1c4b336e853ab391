//! Compatibility with the first release: its stored files, JSON outputs and journal records.
//!
//! The release wrote the files in `release-fixtures/`. Never regenerate them. `owner.key` is a
//! dummy that signs only these fixtures. `RAVELIN_UPDATE_GOLDEN=1` rewrites `expected/`.

mod comparison;
mod evidence;
mod journal;
mod policy;
mod report;
mod status;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::{get_program_path, get_source_root};

fn get_fixture_path(name: &str) -> PathBuf {
    get_source_root().join("tests/tests/golden/release-fixtures").join(name)
}

/// Runs `ravelin` with the whitespace-separated `arguments` in the fixture directory.
fn run_on_fixtures(arguments: &str) -> CommandOutput {
    let mut command = Command::new(get_program_path("ravelin"));
    CommandOutput::capture(
        command.args(arguments.split_whitespace()).current_dir(get_fixture_path("")),
    )
}

/// Starts a helper on the release's TPM state, signed policy and vault, with an empty journal.
fn start_release_machine() -> Machine {
    let machine = Machine::start("");
    for (name, directory) in [("tpm2-00.permall", "tpm"), ("policy", "etc"), ("secrets", "state")] {
        fs::copy(get_fixture_path(name), machine.directory().join(directory).join(name)).unwrap();
    }
    machine.reset_tpm();
    fs::write(machine.directory().join("helper.log"), "").unwrap();
    machine.restart();
    machine
}
