//! A secret that is replaced or removed while a sandbox uses it, and the count of maskings.

use std::fs;

use ravelin_tests::machine::{Machine, run_checked};
use ravelin_tests::process::RunningCommand;
use ravelin_tests::workspace::Workspace;

use crate::internet::{
    DenialAssertions, VALUE, build_network_policy, create_helper_workspace, enter_test_network,
    find_log_lines,
};

pub const NEW_VALUE: &str = "dummy-replacement-9876543210";
const PLACEHOLDER: &str = "ravelin-TOKEN-placeholder";

/// For each line `SECRET PATH` of input, sends one request over HTTP/1.1 and one over HTTP/2, and
/// prints both response bodies. Each host has one connection of each version for the whole run.
const CLIENT: &str = r#"
const [https, http2, { once }] = ["https", "http2", "events"].map((name) => require(name));
const agent = new https.Agent({ keepAlive: true, maxSockets: 1 });
const [sessions, sockets] = [{}, {}];
const readBody = async (stream) => (await stream.toArray()).join("");
(async () => {
    for await (const line of require("readline").createInterface({ input: process.stdin })) {
        const [name, path] = line.split(" ");
        const origin = name === "LOCAL" ? "https://localhost" : "https://api.test";
        const headers = { authorization: process.env[name] };
        const [response] = await once(https.get(origin + path, { agent, headers }), "response");
        if ((sockets[origin] ??= response.socket) !== response.socket) throw new Error("reconnected");
        const session = (sessions[origin] ??= http2.connect(origin));
        console.log(await readBody(response), await readBody(session.request({ ":path": path, ...headers })));
    }
    process.exit();
})()"#;

/// Starts a separate machine with the secrets `TOKEN` and `LOCAL`.
pub fn start_machine() -> (Machine, Workspace) {
    enter_test_network();
    let machine = Machine::start(&build_network_policy(1, "'any', 'localhost'"));
    for name in ["TOKEN", "LOCAL"] {
        assert!(machine.add_secret(name, VALUE.as_bytes()).status.success());
    }
    let workspace = create_helper_workspace().with_machine(&machine);
    (machine, workspace)
}

pub fn replace_secret(machine: &Machine, name: &str, value: &str) {
    assert!(machine.add_secret(name, value.as_bytes()).status.success());
}

pub fn remove_secret(machine: &Machine, name: &str) {
    run_checked(machine.helper_command().args(["secret", "remove", name]));
}

/// Sends SIGHUP, and waits for the decision.
fn reload_helper(machine: &Machine) {
    machine.reload();
    let mut status = std::process::Command::new(machine.program("ravelin"));
    status.arg("status").env("RAVELIN_SOCKET", machine.socket()).output().unwrap();
}

fn start_client(workspace: &Workspace) -> RunningCommand {
    workspace.write("client.js", CLIENT);
    workspace.start("--secret TOKEN --secret LOCAL", "node client.js")
}

/// Makes `client` send the secret `name`, and checks that the host received `expected` twice.
#[track_caller]
fn assert_host_receives(client: &mut RunningCommand, name: &str, label: &str, expected: &str) {
    client.send_line(&format!("{name} /echo?{label}"));
    let response = client.read_line();
    let lines = find_log_lines(&format!("/echo?{label} "));
    let received: Vec<_> = lines.iter().map(|line| line.rsplit(' ').next().unwrap()).collect();
    assert_eq!(received, [expected; 2]);
    let echoed = if expected == PLACEHOLDER { expected.into() } else { "*".repeat(expected.len()) };
    assert_eq!(response, format!("<{echoed}> <{echoed}>"));
}

#[test]
fn open_connections_send_the_new_value_or_none_and_old_values_stay_masked() {
    let (machine, workspace) = start_machine();
    let mut client = start_client(&workspace);
    assert_host_receives(&mut client, "TOKEN", "rotation-first", VALUE);

    replace_secret(&machine, "TOKEN", NEW_VALUE);
    assert_host_receives(&mut client, "TOKEN", "rotation-replaced", NEW_VALUE);

    remove_secret(&machine, "TOKEN");
    assert_host_receives(&mut client, "TOKEN", "rotation-removed", PLACEHOLDER);
    assert_host_receives(&mut client, "LOCAL", "rotation-other", VALUE);
    fs::create_dir_all("/run/internet/www/localhost").unwrap();
    fs::write("/run/internet/www/localhost/retired", NEW_VALUE).unwrap();
    client.send_line("LOCAL /retired");
    client.expect_line(&format!("{0} {0}", "*".repeat(NEW_VALUE.len())));

    replace_secret(&machine, "TOKEN", VALUE);
    assert_host_receives(&mut client, "TOKEN", "rotation-restored", VALUE);
    client.finish().assert_success().assert_denial("inject", "TOKEN", "secret add");
}

#[test]
fn unreadable_vault_revokes_the_values_until_it_can_be_read_again() {
    let (machine, workspace) = start_machine();
    let script = r#"while read -r _; do
        curl -sS -o /dev/null -w '%{http_code}\n' -H "Authorization: $TOKEN" https://api.test/
    done"#;
    let mut client = workspace.start("--secret TOKEN", script);
    let mut get_status = || {
        client.send_line("");
        client.read_line()
    };
    assert_eq!(get_status(), "200");
    let vault = machine.directory().join("state/secrets");
    fs::rename(&vault, vault.with_extension("moved")).unwrap();
    reload_helper(&machine);
    assert_eq!(get_status(), "401");
    fs::rename(vault.with_extension("moved"), &vault).unwrap();
    ravelin_tests::wait_until("the helper has retried", || get_status() == "200");
}

#[test]
fn report_counts_each_masking() {
    let workspace = create_helper_workspace().with_flags("--secret TOKEN");
    // `/echo` repeats the value in a header and in the body.
    for (path, expected) in [("", 0), ("echo", 2), ("echo/slowly", 1), ("echo/encoded", 3)] {
        let script = format!(r#"curl -sS -H "Authorization: $TOKEN" https://api.test/{path}"#);
        workspace.run("", &script).assert_success().assert_report_eq("masking_count", expected);
    }
}
