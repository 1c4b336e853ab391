//! `ravelin status`.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};
use serde_json::{Value, json};

pub const POLICY: &str = r#"
name = "acme"
serial = 7
[kind.dev]
callers = { uids = [61234] }
requires = { platform = "simulator" }
allows = { write = ["/srv"], net = ["*.example.test"] }
"#;

#[test]
fn status_distinguishes_trusted_untrusted_and_absent_helpers() {
    let machine = Machine::start(POLICY);
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let status = |flags: &str| {
        CommandOutput::capture(&mut workspace.ravelin_command(&format!("status {flags}")))
    };
    let json = |code| {
        serde_json::from_str::<Value>(&status("--json").assert_exit_code(code).stdout).unwrap()
    };
    let assert_status_contains = |flags: &str, code, lines: &[&str]| {
        let output = status(flags);
        lines.iter().for_each(|line| {
            _ = output.assert_exit_code(code).assert_that(output.stdout.contains(line), line)
        });
    };

    workspace.run("", "true").assert_success();
    assert_status_contains(
        "",
        0,
        &[
            "trusted as kind dev",
            "simulator, unproven",
            "acme, serial 7",
            "write /srv",
            "1 spawned",
        ],
    );
    assert_status_contains(
        "--prometheus",
        0,
        &[
            "\nravelin_trusted 1\n",
            "\nravelin_spawns_total 1\n",
            "{policy=\"acme\",kind=\"dev\"} 7\n",
        ],
    );
    let response = json(0);
    let fields =
        ["/trusted", "/reason", "/kind", "/platform", "/proof", "/policy/serial", "/allows/net"];
    let fields = Value::from_iter(fields.map(|field| response.pointer(field).unwrap().clone()));
    assert_eq!(fields, json!([true, null, "dev", "simulator", "pinned", 7, ["*.example.test"]]));

    std::fs::write(machine.policy_path(), "").unwrap();
    machine.restart();
    let response = json(1);
    assert_eq!((&response["trusted"], &response["allows"]), (&json!(false), &json!(null)));
    assert_status_contains("", 1, &["refusing", response["reason"].as_str().unwrap()]);
    assert_status_contains("--prometheus", 1, &["\nravelin_trusted 0\n"]);

    ravelin_tests::machine::run_checked(&mut machine.script_command("stop"));
    status("").assert_rejected("no helper answers");
    assert_eq!(json(125)["trusted"], false);
}
