//! Access to the host's loopback from a sandbox, and to published ports from the host.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::RunningCommand;
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{CALLER, wait_until};

use crate::internet::{
    DenialAssertions, build_network_policy, create_helper_workspace, create_network_workspaces,
    enter_test_network,
};

const OTHER_UID: u32 = 65534;

/// Starts a sandbox that serves "from inside" at `address` on each of `ports`, until it reads a
/// command or EOF from stdin.
fn start_server(workspace: &Workspace, flags: &str, address: &str, ports: &str) -> RunningCommand {
    let script = format!(
        "node -e 'for (const port of [{ports}]) require(\"http\")
            .createServer((_, response) => response.end(\"from inside\"))
            .listen(port, \"{address}\", () => console.log(\"listening\"))' &
        read -r command
        $command"
    );
    let mut running = workspace.start(flags, &script);
    ports.split(',').for_each(|_| running.expect_line("listening"));
    running
}

#[test]
fn localhost_rule_opens_one_port_of_the_host() {
    for workspace in create_network_workspaces() {
        for host in ["localhost", "127.0.0.1", "[::1]"] {
            let script = format!("curl -sS {host}:8080; curl -sS {host}:80");
            let output = workspace.run("--net localhost:8080", &script);
            output
                .assert_exit_code(7)
                .assert_that(output.stdout == format!("from {host}"), "the granted port alone");
        }
        workspace.run("--net files.test", "curl -sS localhost:8080").assert_exit_code(7);
    }
}

#[test]
fn server_in_the_sandbox_takes_precedence_over_the_host_on_the_same_port() {
    for workspace in create_network_workspaces() {
        let mut running = start_server(&workspace, "--net localhost:8080", "127.0.0.1", "8080");
        running.send_line("curl -sS 127.0.0.1:8080");
        running.finish().assert_stdout_eq("from inside");
    }
}

#[test]
fn published_port_listens_only_on_host_loopback_and_closes_with_the_sandbox() {
    for workspace in create_network_workspaces() {
        for address in ["127.0.0.1", "::1", "0.0.0.0"] {
            let mut running = start_server(&workspace, "--publish 3000", address, "3000,3001");
            workspace
                .run_unsandboxed("curl -sS -w . 127.0.0.1:3000 [::1]:3000")
                .assert_stdout_eq("from inside.from inside.");
            workspace.run_unsandboxed("curl -sS 127.0.0.1:3001").assert_exit_code(7);
            workspace.run_unsandboxed("curl -sS 11.0.0.1:3000").assert_exit_code(7);
            running.send_line("curl -sS 11.0.0.1");
            running.finish().assert_exit_code(7);
        }
        wait_until("the port closes", || {
            workspace.run_unsandboxed("curl -sS 127.0.0.1:3000").code == 7
        });
    }
}

#[test]
fn published_port_accepts_only_the_caller_and_root() {
    for workspace in create_network_workspaces() {
        let mut server = start_server(&workspace, "--publish 3005", "127.0.0.1", "3005");
        let [root, other] =
            [0, OTHER_UID].map(|uid| Workspace::new_in("/srv", Backend::Userns, uid));
        for host in ["127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"] {
            let curl = format!("curl -sS {host}:3005");
            workspace.run_unsandboxed(&curl).assert_stdout_eq("from inside");
            root.run_unsandboxed(&curl).assert_stdout_eq("from inside");
            other.run_unsandboxed(&curl).assert_failure().assert_output_lacks("from inside");
        }
        server.send_line("true");
        server.finish().assert_denial("accept", "localhost:3005", "uid 65534");
    }
}

#[test]
fn published_port_accepts_the_callers_sandboxes_and_not_another_users() {
    enter_test_network();
    let callers = format!("[{CALLER}, {OTHER_UID}]");
    let machine = Machine::start(
        &build_network_policy(1, "'localhost'").replace(&format!("[{CALLER}]"), &callers),
    );
    let workspace = create_helper_workspace().with_machine(&machine);
    let other = Workspace::new_in("/srv", Backend::Helper, OTHER_UID).with_machine(&machine);
    let _server = start_server(&workspace, "--publish 3006", "127.0.0.1", "3006");
    for host in ["127.0.0.1", "[::1]"] {
        let curl = format!("curl -sS {host}:3006");
        workspace.run("--net localhost:3006", &curl).assert_stdout_eq("from inside");
        let output = other.run("--net localhost:3006", &curl);
        output.assert_failure().assert_denial("connect", &format!("{host}:3006"), "another user");
    }
}

#[test]
fn port_published_to_all_users_accepts_another_uid() {
    for workspace in create_network_workspaces() {
        workspace.write("rules.toml", "publish = ['3007:all-users']");
        let other = Workspace::new_in("/srv", Backend::Userns, OTHER_UID);
        for flags in ["--publish 3007:all-users", "--config rules.toml"] {
            let _server = start_server(&workspace, flags, "127.0.0.1", "3007");
            other.run_unsandboxed("curl -sS 127.0.0.1:3007").assert_stdout_eq("from inside");
        }
        workspace
            .run("--publish 3007:everyone", "true")
            .assert_exit_code(125)
            .assert_stderr_contains("PORT[:all-users]");
    }
}

#[test]
fn client_is_rejected_while_nothing_listens_in_the_sandbox() {
    for workspace in create_network_workspaces() {
        let mut running = workspace.start("--publish 3002", "echo started; read -r _");
        running.expect_line("started");
        workspace
            .run_unsandboxed("curl -sS 127.0.0.1:3002")
            .assert_failure()
            .assert_output_lacks("Empty reply");
    }
}

#[test]
fn port_in_use_cannot_be_published() {
    for workspace in create_network_workspaces() {
        workspace.run("--publish 3003", "echo ran").assert_stdout_eq("ran");
        workspace.run("--publish 8080", "echo ran").assert_rejected("cannot publish port 8080");
    }
}
