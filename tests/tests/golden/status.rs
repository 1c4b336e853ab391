//! `status --json`, `status --prometheus`, `ps --json` and the decisions of `explain`.

use std::fs;

use ravelin_tests::machine::run_checked;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

use crate::comparison::{assert_golden_json, assert_golden_text, parse_output};
use crate::start_release_machine;

#[track_caller]
fn assert_golden_status(workspace: &Workspace, name: &str, exit_code: i32) {
    let mut status = parse_output(
        &CommandOutput::capture(&mut workspace.ravelin_command("status --json")),
        exit_code,
    );
    // An untrusted helper retries its decision every few seconds.
    if let Some(decision_count) = status.pointer_mut("/counters/decisions") {
        crate::comparison::replace_with_types(decision_count);
    }
    assert_golden_json(name, status);

    let output = CommandOutput::capture(&mut workspace.ravelin_command("status --prometheus"));
    let normalize_line = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        ["#", "HELP", metric, ..] => format!("# HELP {metric} <string>\n"),
        [metric @ "ravelin_decisions_total", count] if count.parse::<u64>().is_ok() => {
            format!("{metric} <integer>\n")
        }
        _ => format!("{line}\n"),
    };
    let metrics =
        String::from_iter(output.assert_exit_code(exit_code).stdout.lines().map(normalize_line));
    assert_golden_text(&format!("{name}.prom"), &metrics);
}

#[test]
fn status_output_for_each_helper_state_matches_golden_files() {
    let machine = start_release_machine();
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    assert_golden_status(&workspace, "status-trusted", 0);
    fs::write(machine.policy_path(), "").unwrap();
    machine.restart();
    assert_golden_status(&workspace, "status-refusing", 1);
    run_checked(&mut machine.script_command("stop"));
    assert_golden_status(&workspace, "status-no-helper", 125);
}

#[test]
fn ps_output_matches_golden_files() {
    let machine = start_release_machine();
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let list_sandboxes =
        || parse_output(&CommandOutput::capture(&mut workspace.ravelin_command("ps --json")), 0);
    assert_golden_json("ps-empty", list_sandboxes());
    CommandOutput::capture(&mut workspace.ravelin_command("start build")).assert_success();
    assert_golden_json("ps", list_sandboxes());
}

#[test]
fn explain_decisions_match_golden_file() {
    let workspace = Workspace::new(Backend::Userns);
    let mut decisions = String::new();
    for subject in ["./file", "./.env", "/usr", "a.example.test:443", "b.example.test:443"] {
        let flags = "--via userns --write . --deny .env --net a.example.test";
        let output = CommandOutput::capture(
            &mut workspace.ravelin_command(&format!("explain {flags} {subject}")),
        );
        decisions += &format!("{subject}: exit code {}\n", output.code);
        for line in output.stdout.lines().skip(1) {
            let fields = Vec::from_iter(line.split_whitespace().take(2));
            decisions += &format!("  {}\n", fields.join(" ").trim_end_matches(','));
        }
    }
    assert_golden_text("explain.txt", &decisions);
}
