//! `status` and `doctor` when the helper is trusted, but rejects requests that the policy allows.

use std::fs;

use ravelin_tests::machine::{Machine, run_checked};
use ravelin_tests::process::{CommandOutput, Process};
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{build_policy, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

const SECRET_VALUE: &[u8] = b"dummy-secret-for-the-status-tests";

fn start_machine(allows: &str) -> (Machine, Workspace) {
    let machine = Machine::start(&build_policy(1, &format!("write = '/srv'\n{allows}")));
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    (machine, workspace)
}

#[track_caller]
fn assert_healthy(workspace: &Workspace) {
    for arguments in ["status", "status --json", "status --prometheus", "doctor"] {
        CommandOutput::capture(&mut workspace.ravelin_command(arguments)).assert_success();
    }
}

/// Asserts that each output reports one problem, which has the fields of `expected`.
#[track_caller]
fn assert_problem(workspace: &Workspace, expected: Value) {
    let get_output = |arguments| {
        CommandOutput::capture(&mut workspace.ravelin_command(arguments))
            .assert_exit_code(1)
            .stdout
            .clone()
    };
    let status: Value = serde_json::from_str(&get_output("status --json")).unwrap();
    assert_eq!(status["trusted"], true);
    let mut problems = status["problems"].clone();
    let message = problems[0].as_object_mut().unwrap().remove("message").unwrap();
    let message = message.as_str().unwrap();
    assert_eq!(problems, json!([expected]));

    let summary = get_output("status");
    assert!(summary.contains(&format!("Problem   {message}")), "{summary}");
    let findings = get_output("doctor");
    let is_failure = |line: &str| line.starts_with("fail ") && line.contains(message);
    assert!(findings.lines().any(is_failure), "{findings}");
    let metrics = get_output("status --prometheus");
    let sample = format!("\nravelin_problems{{type={}}} 1\n", expected["type"]);
    assert!(metrics.contains(&sample), "{metrics}");
}

#[test]
fn limit_is_a_problem_exactly_when_runs_fail() {
    let (machine, workspace) = start_machine("memory = '1G'");
    if workspace.run("", "true").code == 0 {
        assert_healthy(&workspace);
        return ravelin_tests::report_skip(
            "this host enforces a memory limit, so none is unenforceable",
        );
    }
    assert_problem(&workspace, json!({ "type": "limit-unenforceable", "controller": "memory" }));
    machine.install(&build_policy(2, "write = '/srv'"));
    machine.reload();
    assert_healthy(&workspace);
}

#[test]
fn stopped_egress_is_a_problem_if_the_policy_allows_network() {
    let (machine, workspace) = start_machine("net = 'api.test'");
    let stop_egress = || {
        let egress = Process(machine.pid("egress"));
        egress.send_signal(Signal::KILL);
        let has_exited =
            || egress.read_status_field("State").chars().next().is_none_or(|state| state == 'Z');
        wait_until("egress has exited", || has_exited() && egress.list_threads().count() <= 1);
    };
    assert_healthy(&workspace);
    stop_egress();
    assert_problem(&workspace, json!({ "type": "egress-unreachable" }));
    machine.restart();
    assert_healthy(&workspace);

    stop_egress();
    machine.install(&build_policy(2, "write = '/srv'"));
    machine.reload();
    assert_healthy(&workspace);
}

#[test]
fn missing_secret_or_vault_is_a_problem_until_it_is_restored() {
    let (machine, workspace) = start_machine("secrets.TOKEN = { host = 'api.test', header = 'X' }");
    let secret_missing = json!({ "type": "secret-missing", "name": "TOKEN" });
    assert_problem(&workspace, secret_missing.clone());
    assert!(machine.add_secret("TOKEN", SECRET_VALUE).status.success());
    assert_healthy(&workspace);

    let vault_path = machine.directory().join("state/secrets");
    let backup_path = machine.directory().join("backup");
    fs::rename(&vault_path, &backup_path).unwrap();
    assert_problem(&workspace, json!({ "type": "vault-unreadable" }));
    fs::rename(&backup_path, &vault_path).unwrap();
    assert_healthy(&workspace);

    run_checked(machine.helper_command().args(["secret", "remove", "TOKEN"]));
    assert_problem(&workspace, secret_missing);
}

#[test]
fn prometheus_output_is_untrusted_when_no_helper_responds() {
    let workspace = Workspace::new(Backend::Userns);
    let mut status = workspace.ravelin_command("status --prometheus");
    let output =
        CommandOutput::capture(status.env("RAVELIN_SOCKET", workspace.path("missing.sock")));
    output
        .assert_exit_code(125)
        .assert_that(output.stdout.ends_with("\nravelin_trusted 0\n"), "ravelin_trusted 0");
}
