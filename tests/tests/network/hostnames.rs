//! Which hostnames a sandbox can reach, and how denials of the others are reported.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

use crate::internet::{
    DenialAssertions, build_network_policy, create_helper_workspace, create_network_workspaces,
    enter_test_network, find_log_lines,
};

#[test]
fn denied_hostname_is_in_the_report_the_note_and_explain() {
    for workspace in create_network_workspaces() {
        workspace
            .run("--net files.test", "curl -sS files.test")
            .assert_stdout_eq("from files.test");
        let denied = workspace.run("--net files.test", "curl -sS other.test");
        denied.assert_exit_code(6).assert_denial("resolve", "other.test", "--net other.test");
        denied.assert_stderr_contains("ravelin: ").assert_stderr_contains("--net other.test");

        let via = workspace.backend.name();
        let explain = |host| {
            CommandOutput::capture(
                &mut workspace
                    .ravelin_command(&format!("explain --via {via} --net files.test {host}")),
            )
        };
        explain("files.test:443").assert_success();
        let denied = explain("other.test:443");
        denied
            .assert_failure()
            .assert_that(denied.stdout.contains("--net other.test:443"), "the flag to add");
    }
}

#[test]
fn denied_hostname_never_reaches_a_name_server() {
    let script = r#"
import socket
for name in "asked.zone.test", "leak1.test", "leak2.files.test":
    try: print(bool(socket.getaddrinfo(name, 80)))
    except socket.gaierror: print(False)
udp = socket.socket(type=socket.SOCK_DGRAM)
query = b"id\1\0\0\1\0\0\0\0\0\0\5leak3\4zone\4test\0\0\x10\0\1"
for server in "127.0.0.53", "11.0.0.1", "127.0.0.1":
    try: udp.sendto(query, (server, 53))
    except OSError: pass
print(udp.recv(512)[6:8].hex())"#;
    for workspace in create_network_workspaces() {
        workspace
            .run_python("--net files.test --net *.zone.test", script)
            .assert_stdout_eq("True\nFalse\nFalse\n0000");
    }
    assert!(!find_log_lines("dns asked.zone.test").is_empty());
    assert_eq!(find_log_lines("leak"), [""; 0]);
}

#[test]
fn wildcard_grants_only_subdomains() {
    for workspace in
        create_network_workspaces().map(|workspace| workspace.with_flags("--net *.zone.test"))
    {
        workspace.run("", "curl -sS a.b.zone.test").assert_stdout_eq("from a.b.zone.test");
        for other in ["zone.test", "xzone.test", "a.zone.test.other.test"] {
            workspace
                .run("", &format!("curl -sS {other}"))
                .assert_exit_code(6)
                .assert_denial("resolve", other, "--net");
        }
    }
}

#[test]
fn hostname_is_normalized() {
    for workspace in create_network_workspaces() {
        workspace
            .run("--net FILES.test./", "curl -sS https://Files.Test./address")
            .assert_stdout_eq("11.0.0.1");
        workspace.run("--net https://files.test/x", "true").assert_rejected("is a URL");
    }
}

#[test]
fn port_in_a_rule_grants_only_that_port() {
    for workspace in
        create_network_workspaces().map(|workspace| workspace.with_flags("--net files.test:8080"))
    {
        workspace.run("", "curl -sS files.test:8080").assert_stdout_eq("from files.test");
        workspace.run("", "curl -sS files.test").assert_exit_code(7).assert_denial(
            "connect",
            "files.test:80",
            "--net",
        );
    }
}

#[test]
fn hostnames_are_resolved_by_the_host_resolver() {
    for workspace in
        create_network_workspaces().map(|workspace| workspace.with_flags("--net *.test"))
    {
        workspace.run("", "curl -sS listed.test/address").assert_stdout_eq("11.0.0.2");
        workspace.run("", "curl -sS six.test/address").assert_stdout_eq("2600::1");
        workspace
            .run("", "curl -sS missing.test")
            .assert_exit_code(6)
            .assert_output_lacks("ravelin: ");
    }
}

#[test]
fn sni_that_differs_from_the_granted_hostname_is_denied() {
    for workspace in
        create_network_workspaces().map(|workspace| workspace.with_flags("--net files.test"))
    {
        let curl = "curl -sSk --connect-to ::files.test:";
        workspace
            .run("", &format!("{curl} https://files.test"))
            .assert_stdout_eq("from files.test");
        let fronted = workspace.run("", &format!("{curl} https://fronted-tls.test"));
        fronted.assert_failure().assert_denial(
            "connect",
            "fronted-tls.test",
            "a connection to files.test",
        );
    }
    assert_eq!(find_log_lines("fronted-tls"), [""; 0]);
}

#[test]
fn web_connection_under_a_hostname_rule_must_carry_that_hostname() {
    for workspace in create_network_workspaces() {
        let curl_without_sni = "curl -sSk -H Host:other.test https://11.0.0.1";
        workspace.run("--net 11.0.0.1", curl_without_sni).assert_stdout_eq("from other.test");
        let output = workspace
            .run("--net files.test", &format!("{curl_without_sni} --connect-to ::files.test:"));
        output.assert_failure().assert_denial("connect", "files.test", "no server name");
        let output =
            workspace.run("--net files.test:80", "curl -sS --http2-prior-knowledge files.test");
        output.assert_failure().assert_denial("connect", "files.test", "HTTP/2 without TLS");
        workspace
            .run("--net files.test:80", "curl -sS --http2 files.test")
            .assert_stdout_eq("from files.test");
    }
}

#[test]
fn http_request_for_another_host_is_denied_even_after_an_allowed_one() {
    for workspace in create_network_workspaces() {
        let script = "curl -sS files.test --next -sS -H 'Host: fronted-http.test' files.test";
        let output = workspace.run("--net files.test", script);
        output
            .assert_failure()
            .assert_that(output.stdout == "from files.test", "only the first response");
        output.assert_denial("connect", "fronted-http.test", "a connection to files.test");
    }
    assert_eq!(find_log_lines("fronted-http"), [""; 0]);
}

#[test]
fn grant_of_the_host_resolver_configuration_changes_nothing() {
    for workspace in create_network_workspaces()
        .map(|workspace| workspace.with_flags("--write . --net listed.test"))
    {
        for path in ["/", "/etc", "/etc/hosts", "/etc/resolv.conf", "/run/systemd"] {
            workspace
                .run(&format!("--read {path}"), "curl -sS listed.test")
                .assert_stdout_eq("from listed.test");
        }
    }
}

#[test]
fn no_rule_means_no_network() {
    for workspace in create_network_workspaces() {
        workspace.run("", "curl -sS files.test").assert_exit_code(6);
        workspace.run("", "curl -sS 11.0.0.1").assert_exit_code(7);
    }
}

#[test]
fn landlock_backend_rejects_hostname_rules() {
    enter_test_network();
    Workspace::new(Backend::Landlock).run("--net files.test", "true").assert_rejected("--net");
}

#[test]
fn network_rules_must_be_within_the_policy_limits() {
    let workspace = create_helper_workspace();
    let machine = Machine::start(&build_network_policy(1, "'*.zone.test:80'"));
    let workspace = workspace.with_machine(&machine).with_flags("--net a.zone.test:80");
    workspace.run("", "curl -sS a.zone.test").assert_stdout_eq("from a.zone.test");
    for rule in ["a.zone.test", "zone.test:80", "any:80", "11.0.0.1:80", "localhost:80", "host"] {
        workspace
            .run(&format!("--net {rule}"), "true")
            .assert_rejected(&format!("--net {rule} is beyond"));
    }
    workspace.run("--publish 4000", "true").assert_rejected("--publish 4000 is beyond");
    workspace
        .run("", "curl -sS other.test")
        .assert_exit_code(6)
        .assert_stderr_contains("other.test")
        .assert_stderr_contains("policy");
}

#[test]
fn each_session_command_has_the_network_and_separate_denials() {
    let workspace = create_helper_workspace();
    let ravelin =
        |arguments: &str| CommandOutput::capture(&mut workspace.ravelin_command(arguments));
    ravelin("start networked --net files.test").assert_success();
    for _ in 0..2 {
        ravelin("exec networked -- curl -sS other.test")
            .assert_exit_code(6)
            .assert_stderr_contains("--net other.test");
        ravelin("exec networked -- curl -sS files.test").assert_stdout_eq("from files.test");
        ravelin("exec networked -- false").assert_exit_code(1).assert_output_lacks("other.test");
    }
    ravelin("stop networked").assert_success();
}
