//! A control character in a file name, a flag value or a file cannot forge a line of an error.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

const FORGED_VALUE: &str = "x\nravelin: forged\r\x1b[2K\u{2028}";

#[track_caller]
fn assert_escaped(output: &CommandOutput) {
    output.assert_stderr_contains(r"x\nravelin: forged");
    let has_forged_line =
        output.stderr.lines().any(|line| line.trim().starts_with("ravelin: forged"));
    output.assert_that(!has_forged_line, "no forged line");
    output.assert_that(!output.stderr.contains(['\r', '\x1b', '\u{2028}']), "no control character");
}

#[test]
fn control_characters_in_arguments_are_escaped() {
    let workspace = Workspace::new(Backend::Userns);
    for template in [
        "run --via userns --config {} -- true",
        "run --via userns --read {} -- true",
        "run --via {} -- true",
        "run --memory {} -- true",
        "run --pids {} -- true",
        "run --{} -- true",
        "status --json={}",
        "policy check {}",
        "policy show {}",
        "policy keygen missing/{}",
        "inspect {}",
        "{}",
    ] {
        let arguments = template.split(' ').map(|argument| argument.replace("{}", FORGED_VALUE));
        assert_escaped(&CommandOutput::capture(workspace.ravelin_command("").args(arguments)));
    }
}

#[test]
fn control_characters_in_toml_keys_are_escaped() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("file.toml", "\n  \"x\\nravelin: forged\" = 1");
    let output = CommandOutput::capture(&mut workspace.ravelin_command("policy check file.toml"));
    assert_escaped(
        output
            .assert_exit_code(1)
            .assert_stderr_contains("file.toml: line 2, column 3: unknown field"),
    );
    assert_escaped(&CommandOutput::capture(
        &mut workspace.ravelin_command("run --config file.toml -- true"),
    ));
}

#[test]
fn control_characters_in_helper_errors_are_escaped() {
    let machine = Machine::start("");
    let arguments = ["enroll", "--kind", "dev", "--policy", FORGED_VALUE];
    assert_escaped(
        CommandOutput::capture(machine.helper_command().args(arguments)).assert_exit_code(1),
    );
}

#[test]
fn usage_error_keeps_its_own_line_breaks() {
    let workspace = Workspace::new(Backend::Userns);
    CommandOutput::capture(&mut workspace.ravelin_command("run --reed . -- true"))
        .assert_rejected("\nUsage: ravelin run");
}
