//! `--report`, for each outcome.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::thread;

use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::outcome::{ExitReport, Outcome, Usage};
use ravelin_proto::request::Request;
use ravelin_proto::{frame, limits};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};
use serde_json::{Value, json};

use crate::comparison::assert_golden_json;

#[track_caller]
fn assert_golden_report(workspace: &Workspace, name: &str, output: &CommandOutput) {
    let report_json = output.report.to_string().replace(&workspace.expand("$TOP"), "$TOP");
    let mut report: Value = serde_json::from_str(&report_json).unwrap();
    assert_eq!(report["code"], output.code, "{output}");
    // These depend on the host's kernel, so only their types are compared.
    let is_string_list = |value: &Value| value.as_array().unwrap().iter().all(Value::is_string);
    for pointer in ["/layers/namespaces", "/layers/cgroup", "/layers/broker", "/warnings"] {
        if let Some(list) = report.pointer_mut(pointer) {
            assert!(is_string_list(list), "{pointer} is {list}");
            *list = json!(["<string>"]);
        }
    }
    if let Some(abi) = report.pointer_mut("/layers/landlock") {
        assert!(abi.is_u64() || abi.is_null(), "the Landlock ABI is {abi}");
        *abi = json!("<integer or null>");
    }
    assert_golden_json(&format!("report-{name}"), report);
}

#[test]
fn report_for_each_outcome_matches_golden_files() {
    let workspace = Workspace::new(Backend::Helper);
    for (name, output) in [
        ("exited", workspace.run("", "exit 3")),
        ("signaled", workspace.run("", "kill -TERM $$")),
        ("timeout", workspace.run("--timeout 50ms", "sleep 300")),
        (
            "exec-failed",
            CommandOutput::capture(workspace.sandbox_command("").arg("no-such-program")),
        ),
        ("refused", workspace.run("--read missing", "true")),
    ] {
        assert_golden_report(&workspace, name, &output);
    }
}

#[test]
fn report_for_each_direct_backend_matches_golden_files() {
    for backend in [Backend::Userns, Backend::Landlock] {
        let workspace = Workspace::new(backend);
        assert_golden_report(&workspace, &backend.name(), &workspace.run("", "true"));
    }
}

#[test]
fn report_with_a_denial_matches_golden_file() {
    let workspace = Workspace::new(Backend::Helper);
    workspace.write(".env", "");
    let mut output = workspace.run("--write . --deny .env", "read -r line <.env");
    // The shell and its loader may probe other paths.
    let denials = output.report["denials"].as_array_mut().unwrap();
    denials.retain(|denial| denial["path"].as_str().unwrap().ends_with(".env"));
    assert_golden_report(&workspace, "denial", &output);
}

/// A mock helper sends the outcome, because the host may have no memory controller.
#[test]
fn report_for_out_of_memory_matches_golden_file() {
    let workspace = Workspace::new(Backend::Helper);
    let socket_path = workspace.path("$TOP/socket");
    let listener = UnixListener::bind(&socket_path).unwrap();
    fs::set_permissions(&socket_path, Permissions::from_mode(0o666)).unwrap();
    thread::spawn(move || {
        let client = listener.accept().unwrap().0;
        frame::receive::<ClientMessage>(&client, limits::MAX_CALL_BYTES).unwrap();
        frame::receive::<Request>(&client, limits::MAX_REQUEST_BYTES).unwrap();
        frame::receive::<ravelin_proto::request::Command>(&client, limits::MAX_COMMAND_BYTES)
            .unwrap();
        let exit_report = ExitReport {
            outcome: Outcome::OutOfMemory,
            denials: Vec::new(),
            masking_count: 0,
            denials_are_complete: false,
            usage: Usage::default(),
        };
        frame::send(&client, &Reply::Exited(exit_report), &[]).unwrap();
    });
    let output = CommandOutput::capture(
        workspace.sandbox_command("").arg("true").env("RAVELIN_SOCKET", socket_path),
    );
    assert_golden_report(&workspace, "out-of-memory", &output);
}
