//! The addresses that a sandbox's resolver returns, and hosts behind a "fake IP" proxy.

use ravelin_tests::mounts::run_as_root;
use ravelin_tests::namespaces::unshare_mounts;
use ravelin_tests::workspace::{Backend, Workspace};

use crate::internet::{DenialAssertions, create_network_workspaces, enter_test_network};

/// Applies the check of a client with SSRF protection, and then connects to the checked address.
const CLIENT: &str = r#"
import ipaddress, socket
for hostname in "files.test", "intranet.test":
    address = socket.gethostbyname(hostname)
    with socket.create_connection((address, 80)) as stream:
        stream.sendall(f"GET /address HTTP/1.1\r\nHost: {hostname}\r\n\r\n".encode())
        print(ipaddress.ip_address(address).is_global, stream.recv(12)[9:].decode())"#;

#[test]
fn synthetic_address_is_public_only_if_the_real_one_is() {
    for workspace in create_network_workspaces() {
        let flags = "--net *.test --net 10.0.0.1";
        workspace.run_python(flags, CLIENT).assert_stdout_eq("True 200\nFalse 200");
        let with_range_in_use = workspace.run_python(&format!("{flags} --net 28.0.0.0/8"), CLIENT);
        with_range_in_use.assert_stdout_eq("False 200\nFalse 200");
    }
}

#[test]
fn fake_ip_is_allowed_for_an_exact_hostname_and_only_behind_such_a_proxy() {
    enter_test_network();
    unshare_mounts();
    run_as_root(
        "ip address add 198.19.0.7/32 dev lo
        echo '198.19.0.7 files.test' >/run/internet/fake-ip-hosts
        mount --bind /run/internet/fake-ip-hosts /etc/hosts",
    );
    let workspace = Workspace::new(Backend::Userns);
    let curl = "curl -sS files.test/address";
    let without_proxy = workspace.run("--net files.test", curl);
    without_proxy.assert_exit_code(6).assert_denial("resolve", "files.test", "--net 198.19.0.7");

    run_as_root("echo '198.19.0.8 example.com' >>/etc/hosts");
    workspace.run("--net files.test", curl).assert_stdout_eq("198.19.0.7");
    workspace.run("--net files.test", "curl -sS 198.19.0.7").assert_exit_code(7);
    for flags in ["--net *.test", "--net any"] {
        let denied = workspace.run(flags, curl);
        denied.assert_exit_code(6).assert_denial("resolve", "files.test", "--net 198.18.0.0/15");
        workspace.run(&format!("{flags} --net 198.18.0.0/15"), curl).assert_stdout_eq("198.19.0.7");
    }
}
