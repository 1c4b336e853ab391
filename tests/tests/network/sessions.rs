//! Concurrent commands in one session each get their own network denials and masking count.

use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::Workspace;

use crate::internet::{DenialAssertions, create_helper_workspace};

/// Starts `script` in the session `name`. The command exits when its input closes.
fn start_command(workspace: &Workspace, name: &str, label: &str, script: &str) -> RunningCommand {
    let mut exec =
        workspace.ravelin_command(&format!("exec {name} --report $TOP/reports/{label} -- sh -c"));
    let mut running =
        RunningCommand::start(exec.arg(format!("({script}) >/dev/null; echo done; cat")));
    running.expect_line("done");
    running
}

fn list_denied_hosts(output: &CommandOutput) -> Vec<&str> {
    let denials = output.report["denials"].as_array().into_iter().flatten();
    denials.map(|denial| denial["path"].as_str().unwrap()).collect()
}

#[test]
fn concurrent_commands_get_only_their_own_denials_and_maskings() {
    let workspace = create_helper_workspace();
    CommandOutput::capture(
        &mut workspace.ravelin_command("start concurrent --net files.test:80 --secret TOKEN"),
    )
    .assert_success();
    let start = |label, script| start_command(&workspace, "concurrent", label, script);
    let first = start(
        "first",
        r#"curl -s first.test both.test files.test:81; curl -sH "Authorization: $TOKEN" https://api.test/echo"#,
    );
    let second = start("second", "curl -s second.test both.test files.test:82");
    let bystander = start("bystander", "true").finish();
    let second = second.finish();
    let first = first.finish();
    assert_eq!(list_denied_hosts(&bystander), [""; 0]);
    assert_eq!(list_denied_hosts(&second), ["second.test", "both.test", "files.test:82"]);
    assert_eq!(list_denied_hosts(&first), ["first.test", "both.test", "files.test:81"]);
    assert!(!first.report.to_string().contains("any command"));
    first.assert_report_eq("masking_count", 2);
    second.assert_report_eq("masking_count", 0);
    CommandOutput::capture(&mut workspace.ravelin_command("stop concurrent")).assert_success();
}

#[test]
fn denial_that_cannot_be_attributed_is_marked_as_the_sessions() {
    // As musl's resolver does, it sends the query from a socket that it never connects.
    let script = r#"python3 -c 'import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.sendto(b"id\1\0\0\1\0\0\0\0\0\0\7unknown\4test\0\0\1\0\1", ("127.0.0.1", 53))
udp.recv(512)'"#;
    let workspace = create_helper_workspace();
    CommandOutput::capture(&mut workspace.ravelin_command("start unattributed --net files.test"))
        .assert_success();
    let bystander = start_command(&workspace, "unattributed", "bystander", "true");
    let resolver = start_command(&workspace, "unattributed", "resolver", script);
    for command in [bystander, resolver] {
        command.finish().assert_denial(
            "resolve",
            "unknown.test",
            "from any command of the session",
        );
    }
    CommandOutput::capture(&mut workspace.ravelin_command("stop unattributed")).assert_success();
}
