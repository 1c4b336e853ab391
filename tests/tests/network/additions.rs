//! Hosts and ports that are added to a running session, and host ports that differ from inner ones.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::{CommandOutput, Process, RunningCommand, append_command};
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{build_policy, wait_until};

use crate::internet::enter_test_network;
use crate::recovery::{kill_egress, start_egress};

const SERVER: &str = "import http.server as server
class Handler(server.BaseHTTPRequestHandler):
    def do_GET(self): self.wfile.write(b'HTTP/1.0 200 OK\\r\\n\\r\\nfrom inside')
listener = server.HTTPServer(('127.0.0.1', 7000), Handler)
print('listening', flush=True)
listener.serve_forever()";

fn run_ravelin(workspace: &Workspace, arguments: &str) -> CommandOutput {
    CommandOutput::capture(&mut workspace.ravelin_command(arguments))
}

fn start_machine(allows: &str) -> (Machine, Workspace) {
    enter_test_network();
    let machine = Machine::start(&build_policy(1, &format!("write = ['/']\n{allows}")));
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    (machine, workspace)
}

fn start_server(workspace: &Workspace) {
    workspace.write("server.py", SERVER);
    run_ravelin(workspace, "exec task --detach -- python3 server.py").assert_success();
    wait_until("the server listens", || {
        run_ravelin(workspace, "logs task").stdout.contains("listening")
    });
}

fn fetch_from_host(workspace: &Workspace, port: &str) -> CommandOutput {
    workspace.run_unsandboxed(&format!("curl -sS 127.0.0.1:{}", port.trim()))
}

#[test]
fn additions_apply_to_new_and_to_running_processes() {
    let (_machine, helper) = start_machine("net = ['any', 'localhost']\npublish = [3101, 3102]");
    for (workspace, fixed_port) in [(helper, "3101"), (Workspace::new(Backend::Userns), "3103")] {
        run_ravelin(&workspace, "start task").assert_success();
        run_ravelin(&workspace, "allow task --net files.test").assert_rejected("--allow-additions");
        run_ravelin(&workspace, "stop task").assert_success();

        run_ravelin(&workspace, "start task --allow-additions").assert_success();
        run_ravelin(&workspace, "exec task -- curl -s files.test").assert_exit_code(6);
        workspace.run_unsandboxed("mkfifo gate").assert_success();
        workspace.write("job", "cat gate; curl -sS files.test localhost:8080");
        run_ravelin(&workspace, "exec task --detach -- sh job").assert_success();
        run_ravelin(&workspace, "allow task --net files.test --net localhost:8080")
            .assert_success();
        workspace.run_unsandboxed(": > gate").assert_success();
        run_ravelin(&workspace, "logs task -f").assert_stdout_eq("from files.testfrom localhost");
        run_ravelin(&workspace, "exec task -- curl -s other.test").assert_exit_code(6);
        workspace.write("udp", "echo >/dev/udp/192.0.2.1/9");
        let output = run_ravelin(&workspace, "exec task -- bash udp");
        assert!(output.stderr.contains("unreachable") && !output.stderr.contains("has no network"));
        run_ravelin(&workspace, "allow task --net host").assert_rejected("host");

        start_server(&workspace);
        run_ravelin(&workspace, &format!("allow task --publish {fixed_port}:7000"))
            .assert_stdout_eq(fixed_port);
        run_ravelin(&workspace, &format!("allow task --publish {fixed_port}:7001"))
            .assert_rejected("in use");
        let free_port = run_ravelin(&workspace, "allow task --publish 0:7000:all-users").stdout;
        for port in [fixed_port, &free_port] {
            fetch_from_host(&workspace, port).assert_stdout_eq("from inside");
        }
        run_ravelin(&workspace, "allow task")
            .assert_stdout_eq(&format!("{fixed_port}:7000\n{}:7000:all-users", free_port.trim()));
        run_ravelin(&workspace, "stop task").assert_success();
    }
}

#[test]
fn additions_obey_the_current_policy_and_are_journaled_and_checked_again() {
    let (machine, workspace) = start_machine("net = ['*.test']\npublish = [3111]");
    let install = |serial, allows: &str| {
        machine.install(&build_policy(serial, &format!("write = ['/']\n{allows}")));
        machine.reload();
    };
    run_ravelin(&workspace, "start task --allow-additions").assert_success();
    install(2, "net = ['files.test']\npublish = [3112]");
    for flag in ["--net other.test", "--publish 3111", "--publish 3111:3112"] {
        run_ravelin(&workspace, &format!("allow task {flag}")).assert_rejected("beyond");
    }
    run_ravelin(&workspace, "allow task --net files.test --publish 0:7000")
        .assert_stdout_eq("3112");
    run_ravelin(&workspace, "allow task --publish 0:7001").assert_rejected("is free");
    start_server(&workspace);

    kill_egress(Process(machine.pid("egress")));
    let egress = start_egress(&machine);
    wait_until("the port is served again", || fetch_from_host(&workspace, "3112").code == 0);
    run_ravelin(&workspace, "exec task -- curl -sS files.test").assert_stdout_eq("from files.test");

    install(3, "net = ['files.test']\npublish = [3111]");
    run_ravelin(&workspace, "exec task -- true").assert_rejected("--publish 3112");
    run_ravelin(&workspace, "start task --allow-additions").assert_success();
    run_ravelin(&workspace, "allow task --net files.test").assert_success();
    install(4, "net = ['other.test']");
    run_ravelin(&workspace, "exec task -- true").assert_rejected("--net files.test");

    let has_line = |parts: &[&str]| {
        let journal = std::fs::read_to_string(machine.directory().join("helper.log")).unwrap();
        journal.lines().any(|line| parts.iter().all(|part| line.contains(part)))
    };
    assert!(has_line(&["event=addition", "task", "net=", "files.test"]));
    assert!(has_line(&["event=addition", "publish=", "3112"]));
    // The detached server's line.
    wait_until("it is logged", || {
        has_line(&["event=spawn", "outcome=ended", "files.test", "3112"])
    });
    kill_egress(egress.process());
}

#[test]
fn run_reports_the_free_port_that_it_was_given() {
    let (_machine, helper) = start_machine("publish = [3121]");
    for workspace in [helper, Workspace::new(Backend::Userns)] {
        workspace.write("server.py", SERVER);
        let mut run = workspace.sandbox_command("--publish 0:7000");
        run.args(["sh", "-c", "python3 server.py 2>/dev/null & read _"]);
        let mut merged = workspace.command("sh");
        append_command(merged.args(["-c", r#"exec "$@" 2>&1"#, "sh"]), &run);
        let mut running = RunningCommand::start(&mut merged);
        let mut lines = [running.read_line(), running.read_line()];
        lines.sort();
        let port = lines[1].trim().rsplit(':').next().unwrap();
        assert_eq!(port == "3121", workspace.backend == Backend::Helper);
        fetch_from_host(&workspace, port).assert_stdout_eq("from inside");
        running.send_line("");
        running.finish().assert_success();
        let report: serde_json::Value =
            serde_json::from_str(&workspace.read("$TOP/reports/0")).unwrap();
        assert_eq!(report["ports"][0]["host_port"].to_string(), port);
    }
}
