//! The helper's `decision`, `refusal` and `spawn` records.

use std::fs;

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::wait_until;
use ravelin_tests::workspace::{Backend, Workspace};

use crate::comparison::assert_golden_text;
use crate::start_release_machine;

/// Splits `record` at the spaces that are outside quotes.
fn split_fields(record: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    record.split(move |character| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        character == ' ' && !is_quoted
    })
}

fn normalize_field(field: &str) -> String {
    match field.split_once('=').unwrap() {
        ("reason", value) if value.starts_with('"') => "reason=\"<string>\"".into(),
        (key @ ("wall_us" | "user_us" | "system_us" | "max_rss"), value)
            if value.parse::<u64>().is_ok() =>
        {
            format!("{key}=<integer>")
        }
        _ => field.into(),
    }
}

/// Waits for a record that contains `marker`, and compares it with `journal-NAME.txt`.
#[track_caller]
fn assert_golden_record(machine: &Machine, workspace: &Workspace, name: &str, marker: &str) {
    let find_record = || {
        let journal = fs::read_to_string(machine.directory().join("helper.log")).unwrap();
        journal.lines().find(|line| line.contains(marker)).map(str::to_owned)
    };
    wait_until(&format!("a record contains {marker:?}"), || find_record().is_some());
    let record = find_record().unwrap().replace(&workspace.expand("$TOP"), "$TOP");
    let fields = Vec::from_iter(split_fields(&record).map(normalize_field));
    assert_golden_text(&format!("journal-{name}.txt"), &(fields.join(" ") + "\n"));
}

#[test]
fn each_journal_record_matches_its_golden_file() {
    let machine = start_release_machine();
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let assert_record = |name, marker| assert_golden_record(&machine, &workspace, name, marker);
    assert_record("decision-trusted", "trusted=true");

    let flags = "--write . --read $TOP/outside --deny .env --net a.example.test:443 --secret TOKEN";
    workspace.run(flags, "exit 3").assert_exit_code(3);
    assert_record("spawn-exited", "code=3");
    workspace.run("", "kill -TERM $$").assert_exit_code(143);
    assert_record("spawn-signaled", "outcome=signaled");
    workspace.run("--timeout 50ms", "sleep 300").assert_exit_code(124);
    assert_record("spawn-timeout", "outcome=timeout");
    CommandOutput::capture(workspace.sandbox_command("").arg("no-such-program"))
        .assert_exit_code(127);
    assert_record("spawn-exec-failed", "outcome=exec-failed");
    CommandOutput::capture(&mut workspace.ravelin_command("start build")).assert_success();
    CommandOutput::capture(&mut workspace.ravelin_command("exec build -- false"))
        .assert_exit_code(1);
    assert_record("spawn-persistent", "code=1");
    workspace.run("--net host", "true").assert_exit_code(125);
    assert_record("refusal", "event=refusal");

    let mut running = workspace.start("--net ended.example.test:443", "echo started; sleep 300");
    running.expect_line("started");
    fs::write(machine.policy_path(), "").unwrap();
    machine.reload();
    assert_record("decision-refusing", "trusted=false");
    assert_record("spawn-ended", "ended.example.test");
}
