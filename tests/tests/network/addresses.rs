//! Address rules, and hostnames that resolve to private addresses.

use crate::internet::{DenialAssertions, create_network_workspaces, find_log_lines};

#[test]
fn hostname_rule_does_not_grant_its_address() {
    for workspace in create_network_workspaces() {
        let output = workspace.run("--net files.test", "curl -sS 11.0.0.1");
        output.assert_exit_code(7).assert_denial("connect", "11.0.0.1:80", "--net 11.0.0.1:80");
    }
}

#[test]
fn address_or_range_rule_grants_only_matching_addresses() {
    for workspace in create_network_workspaces() {
        for (rule, inside, outside) in [
            ("11.0.0.1", "11.0.0.1", "11.0.0.2"),
            ("11.0.0.2/31:80", "11.0.0.2", "11.0.0.2:8080"),
            ("[2600::1]:80", "[2600::1]", "11.0.0.1"),
            ("10.0.0.0/8", "[::ffff:10.0.0.1]", "[::ffff:11.0.0.1]"),
        ] {
            let script = format!("curl -sSo /dev/null {inside}; echo in; curl -sS {outside}");
            let output = workspace.run(&format!("--net {rule}"), &script);
            output
                .assert_exit_code(7)
                .assert_that(output.stdout == "in\n", "only the first address to connect");
        }
    }
}

#[test]
fn any_grants_every_public_address_and_no_private_one() {
    for workspace in create_network_workspaces().map(|workspace| workspace.with_flags("--net any"))
    {
        let public = "curl -sS -w ' ' other.test/address 11.0.0.2/address [2600::1]/address";
        workspace.run("", public).assert_stdout_eq("11.0.0.1 11.0.0.2 2600::1");
        for host in ["10.0.0.1", "[::ffff:10.0.0.1]", "127.0.0.1", "0.0.0.0", "intranet.test"] {
            workspace.run("", &format!("curl -sS {host}/not-by-any")).assert_failure();
        }
    }
    assert_eq!(find_log_lines("not-by-any"), [""; 0]);
}

#[test]
fn hostname_with_a_private_address_also_needs_an_address_rule() {
    for workspace in
        create_network_workspaces().map(|workspace| workspace.with_flags("--net *.test"))
    {
        for (hostname, address) in
            [("intranet.test", "10.0.0.1"), ("mapped.test", "10.0.0.1"), ("loop.test", "127.0.0.1")]
        {
            let curl = format!("curl -sS {hostname}/address");
            workspace.run("", &curl).assert_exit_code(6).assert_denial(
                "resolve",
                hostname,
                &format!("--net {address}"),
            );
            workspace.run(&format!("--net {address}:80"), &curl).assert_stdout_eq(address);
            let other_port = workspace.run(&format!("--net {address}:8080"), &curl);
            other_port.assert_exit_code(7).assert_denial(
                "connect",
                &format!("{hostname}:80"),
                "not a public address",
            );
        }
        workspace.run("", "curl -sS zero.test").assert_exit_code(6).assert_denial(
            "resolve",
            "zero.test",
            "0.0.0.0",
        );
    }
}

#[test]
fn connection_uses_the_address_that_was_checked() {
    for workspace in
        create_network_workspaces().map(|workspace| workspace.with_flags("--net *.test"))
    {
        workspace.run("", "curl -sS mixed.test/address").assert_stdout_eq("11.0.0.1");
        // The name server returns a public address for the first query, and a private one
        // afterwards.
        let curl = format!("curl -sS rebinding-{}.test/address", workspace.backend.name());
        workspace.run("", &curl).assert_stdout_eq("11.0.0.1");
        workspace.run("", &curl).assert_exit_code(6);
    }
}

#[test]
fn direct_request_to_the_proxy_port_is_still_authorized() {
    let script = r#"
import socket
for address in "11.0.0.2", "11.0.0.1", "10.0.0.1", "127.0.0.1", "198.18.0.1":
    proxy = socket.create_connection(("127.0.0.1", 4))
    proxy.sendall(b"R\1\0\x50" + socket.inet_pton(socket.AF_INET6, "::ffff:" + address) + bytes(4))
    print(proxy.recv(1)[0], end=" ")"#;
    for workspace in create_network_workspaces() {
        workspace
            .run_python("--net files.test --net 11.0.0.2", script)
            .assert_stdout_eq("0 1 1 1 1");
    }
}
