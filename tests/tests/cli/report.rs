//! Where `--report` writes, and what.

use std::io::Read;

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};
use serde_json::Value;

fn run_with_report(workspace: &Workspace, report: &str, script: &str) -> CommandOutput {
    let script = format!(
        "{} run --via userns --report {report} -- sh -ec '{script}'",
        ravelin_tests::get_program_path("ravelin").display()
    );
    workspace.run_unsandboxed(&script)
}

fn read_report(workspace: &Workspace, path: &str) -> Value {
    serde_json::from_str(&workspace.read(path)).unwrap()
}

#[test]
fn every_outcome_has_the_same_keys() {
    let workspace = Workspace::new(Backend::Userns);
    let keys =
        "code denials kind layers masking_count outcome reason signal usage version via warnings";
    for (output, outcome, code) in [
        (workspace.run("", "exit 3"), "exited", 3),
        (workspace.run("", "kill -TERM $$"), "signaled", 143),
        (workspace.run("--timeout 50ms", "sleep 300"), "timeout", 124),
        (
            CommandOutput::capture(workspace.sandbox_command("").arg("no-such-program")),
            "exec-failed",
            127,
        ),
        (workspace.run("--read none", "true"), "refused", 125),
    ] {
        output
            .assert_exit_code(code)
            .assert_report_eq("outcome", outcome)
            .assert_report_eq("code", code)
            .assert_report_eq("via", "userns");
        output.assert_that(output.report.as_object().unwrap().keys().eq(keys.split(' ')), keys);
        output.assert_that(
            output.report["reason"].is_string() == (124..=127).contains(&code),
            "a reason exactly for codes 124 to 127",
        );
    }
}

#[test]
fn command_cannot_redirect_or_forge_the_report() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("$TOP/home/.profile", "kept");
    for tampering in [
        "test ! -e report",
        "ln -sf $TOP/home/.profile report",
        "rm report; mkfifo report",
        "seq 999 >report; chmod 0 report",
    ] {
        run_with_report(&workspace, "report", &format!("{tampering}; exit 4")).assert_exit_code(4);
        assert_eq!(read_report(&workspace, "report")["code"], 4, "{tampering}");
    }
    workspace
        .run_unsandboxed("ln -sf $TOP/home/.profile report; ln $TOP/home/.profile other")
        .assert_success();
    ["report", "other"]
        .iter()
        .for_each(|path| _ = run_with_report(&workspace, path, "true").assert_success());
    assert_eq!(workspace.read("$TOP/home/.profile"), "kept");
    workspace.run_unsandboxed("mkdir out").assert_success();
    let forged =
        run_with_report(&workspace, "out/report", "mv out old; mkdir out; echo {} >out/report");
    assert!(forged.assert_exit_code(125).stderr.contains("was replaced during the run"));
}

#[test]
fn report_is_written_to_an_open_file_or_a_stream() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("$TOP/reports/held", &"an earlier, longer report ".repeat(99));
    let mut report_file = std::fs::File::open(workspace.path("$TOP/reports/held")).unwrap();
    let mut contents = String::new();
    run_with_report(&workspace, "$TOP/reports/held", "true").assert_success();
    report_file.read_to_string(&mut contents).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&contents).unwrap()["outcome"], "exited");

    run_with_report(&workspace, "/dev/fd/3 3>third", "true").assert_success();
    assert_eq!(read_report(&workspace, "third")["code"], 0);
}

#[test]
fn report_that_cannot_be_written_stops_the_run() {
    let workspace = Workspace::new(Backend::Userns);
    for path in ["none/report", "/usr/report", "."] {
        run_with_report(&workspace, path, "touch ran").assert_rejected("cannot write the report");
    }
    assert!(!workspace.exists("ran"));
}
