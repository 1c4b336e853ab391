//! Egress's handshake and its host validation do not change how a client's protocol behaves.

use crate::internet::{
    DenialAssertions, create_helper_workspace, create_network_workspaces, find_log_lines,
};

/// Nagle's algorithm delays a write until the previous one is acknowledged, so the test counts the
/// ACKs that the kernel's delayed-ACK timer sent in the sandbox's network namespace.
#[test]
fn first_writes_wait_for_no_delayed_ack_and_socket_options_are_unchanged() {
    let script = r#"
import socket, struct
def count_delayed_acks():
    keys, values = (line.split() for line in open("/proc/self/net/netstat") if line.startswith("TcpExt"))
    return int(values[keys.index("DelayedACKs")])
for timeout in None, 60:
    before = count_delayed_acks()
    for _ in range(20):
        with socket.create_connection(("11.0.0.1", 80), timeout) as stream:
            stream.sendall(b"GET /address HTTP/1.1\r\n")
            stream.sendall(b"Host: files.test\r\n\r\n")
            assert stream.recv(12) == b"HTTP/1.1 200"
            assert not stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    count = count_delayed_acks() - before
    assert count < 10, f"{count} delayed ACKs in 20 connections with timeout={timeout}"
for option in socket.TCP_NODELAY, socket.TCP_CORK:
    stream = socket.socket()
    stream.setsockopt(socket.IPPROTO_TCP, option, 1)
    stream.connect(("11.0.0.1", 7000))
    print(*(stream.getsockopt(socket.IPPROTO_TCP, name) for name in (socket.TCP_NODELAY, socket.TCP_CORK)))"#;
    for workspace in create_network_workspaces() {
        workspace.run_python("--net 11.0.0.1", script).assert_stdout_eq("1 0\n0 1");
    }
}

#[test]
fn http_request_without_host_header_is_reset_on_public_port_80() {
    let script = r#"
import socket
for port, request in [
    (80, b"GET /?hostless HTTP/1.0\r\n\r\n"),
    (80, b"GET /?hostless\r\n\r\n"),
    (80, b"GET / HTTP/1.0\r\nHost: files.test\r\n\r\n"),
    (8080, b"GET / HTTP/1.0\r\n\r\n"),
]:
    stream = socket.create_connection(("files.test", port))
    stream.sendall(request)
    try: print(stream.recv(12)[9:].decode(), end=" ")
    except ConnectionResetError: print("reset", end=" ")"#;
    for workspace in create_network_workspaces() {
        let output = workspace.run_python("--net files.test", script);
        output.assert_stdout_eq("reset reset 200 200").assert_denial(
            "connect",
            "files.test",
            "no Host header",
        );
    }
    assert_eq!(find_log_lines("hostless"), [""; 0]);
}

#[test]
fn request_without_host_header_gets_no_secret() {
    let script = r#"curl -fsS --http1.1 -H Host: -H "Authorization: $TOKEN" https://api.test/echo"#;
    let output = create_helper_workspace().run("--secret TOKEN", script);
    output.assert_stderr_contains("403").assert_denial("connect", "api.test", "no Host header");
}

#[test]
fn mongodb_message_whose_length_resembles_a_tls_record_passes() {
    let script = r#"
import socket, struct
for length in range(787, 794):
    stream = socket.create_connection(("files.test", 7000))
    stream.sendall(struct.pack("<iiii", length, 1, 0, 2004).ljust(length, b"\0"))
    stream.shutdown(socket.SHUT_WR)
    print(stream.makefile().read().split()[-1], end=" ")"#;
    for workspace in create_network_workspaces() {
        workspace
            .run_python("--net files.test", script)
            .assert_stdout_eq("787 788 789 790 791 792 793");
    }
}

#[test]
fn receive_low_water_mark_does_not_stall_connect_and_is_preserved() {
    let script = r#"
import socket
for timeout in None, 60:
    stream = socket.socket()
    stream.settimeout(timeout)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 12)
    stream.connect(("11.0.0.1", 80))
    stream.sendall(b"GET /address HTTP/1.1\r\nHost: files.test\r\n\r\n")
    print(stream.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT), stream.recv(12).decode())"#;
    for workspace in create_network_workspaces() {
        let output = workspace.run_python("--net 11.0.0.1", script);
        output.assert_stdout_eq("12 HTTP/1.1 200\n12 HTTP/1.1 200");
    }
}
