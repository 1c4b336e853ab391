//! A secret's value is sent only to its host, and only in its header.

use std::fs;
use std::os::unix::fs::FileExt;

use ravelin_tests::process::{CommandOutput, Process};
use ravelin_tests::workspace::{Backend, Workspace, get_shared_machine};

use crate::internet::{DenialAssertions, VALUE, create_helper_workspace, find_log_lines};

const PLACEHOLDER: &str = "ravelin-TOKEN-placeholder";
const CURL: &str = r#"curl -sS -H "Authorization: $TOKEN""#;

fn create_secret_workspace() -> Workspace {
    create_helper_workspace().with_flags("--secret TOKEN --net api.test")
}

/// Runs `script` once for each version of HTTP, with `$CURL` standing for a curl that sends the
/// placeholder.
fn run_with_each_http_version(workspace: &Workspace, script: &str) -> [CommandOutput; 2] {
    ["--http1.1", "--http2"].map(|version| {
        let output = workspace.run("", &script.replace("$CURL", &format!("{CURL} {version}")));
        output
            .assert_output_lacks(VALUE)
            .assert_that(!output.report.to_string().contains(VALUE), "a report without the value");
        output
    })
}

fn get_masked_value() -> String {
    "*".repeat(VALUE.len())
}

#[test]
fn host_gets_the_value_over_http1_and_http2() {
    for output in
        run_with_each_http_version(&create_secret_workspace(), "$CURL https://api.test/?versions")
    {
        output.assert_stdout_eq("from api.test");
    }
    let line = |version| format!("http/{version} api.test /?versions {VALUE}");
    assert_eq!(find_log_lines("?versions"), [line("1.1"), line("2.0")]);
}

#[test]
fn value_is_in_no_environment_file_or_log() {
    let workspace = create_secret_workspace();
    let script = format!("{CURL} https://api.test/echo; echo; echo $TOKEN; read -r _");
    let mut running = workspace.start("", &script);
    running.expect_line(&format!("<{}>", get_masked_value()));
    running.expect_line(PLACEHOLDER);
    let processes = workspace.list_processes();
    let shell = processes.iter().find(|process| process.read_status_field("Name") == "sh").unwrap();
    let machine = get_shared_machine();
    let mut grep = std::process::Command::new("grep");
    grep.args(["-rlF", "--devices=skip", VALUE])
        .arg(machine.directory())
        .arg(workspace.path("$TOP"));
    grep.args(["root/run", "root/tmp", "root/etc/hosts"].map(|path| shell.path(path)));
    let found = CommandOutput::capture(&mut grep);
    found.assert_exit_code(1).assert_that(found.stdout.is_empty(), "no file to contain the value");
    for process in processes.iter().chain([&Process(machine.pid("egress"))]) {
        assert!(!(process.read("environ") + &process.read_command_line()).contains(VALUE));
    }
}

#[test]
fn value_is_not_in_the_memory_of_the_helper_or_of_a_sandbox() {
    let workspace = create_secret_workspace();
    let mut running = workspace.start("", &format!("{CURL} -w '\\n' https://api.test/; read -r _"));
    running.expect_line("from api.test");
    let memory_contains_value = |process: Process| {
        let maps = process.read("maps");
        let memory = fs::File::open(process.path("mem")).unwrap();
        maps.lines().filter(|line| line.contains(" rw-p ")).any(|line| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            let [start, end] =
                [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            let _ = memory.read_at(&mut bytes, start);
            memchr::memmem::find(&bytes, VALUE.as_bytes()).is_some()
        })
    };
    assert!(memory_contains_value(Process(get_shared_machine().pid("egress"))));
    assert!(!memory_contains_value(Process(get_shared_machine().helper_pid())));
    let mut sandbox_processes = workspace.list_processes();
    let parents =
        sandbox_processes.iter().map(|process| process.read_status_field("PPid").parse().unwrap());
    let parents: Vec<_> = parents.filter(|pid| *pid != std::process::id() as i32).collect();
    sandbox_processes
        .extend(parents.into_iter().filter_map(rustix::process::Pid::from_raw).map(Process));
    assert!(!sandbox_processes.into_iter().any(memory_contains_value));
}

#[test]
fn value_is_injected_only_in_its_header() {
    let script = r#"curl -sS -H "X-Other: $TOKEN" -d $TOKEN https://api.test/upload?own-$TOKEN
        echo
        printf %s $TOKEN | sha256sum | cut -c -64"#;
    let output = create_secret_workspace().run("", script);
    let (received, sent) = output.assert_success().stdout.trim().split_once('\n').unwrap();
    assert_eq!(received, sent);
    assert_eq!(
        find_log_lines("?own-"),
        [format!("http/2.0 api.test /upload?own-{PLACEHOLDER}  {PLACEHOLDER}")]
    );
}

#[test]
fn value_does_not_follow_a_redirect_or_go_without_tls() {
    let workspace = create_secret_workspace().with_flags("--net other.test");
    for target in ["https://other.test", "http://api.test"] {
        let script =
            format!("{CURL} --location-trusted https://api.test/redirect?to={target}/echo");
        workspace.run("", &script).assert_stdout_eq(&format!("<{PLACEHOLDER}>"));
    }
    let same_host = format!("{CURL} -L https://api.test/redirect?to=/");
    workspace.run("", &same_host).assert_stdout_eq("from api.test");
}

#[test]
fn request_for_another_host_gets_no_value() {
    let workspace = create_secret_workspace().with_flags("--net other.test");
    for output in run_with_each_http_version(
        &workspace,
        "$CURL -f -H 'Host: other.test' https://api.test/elsewhere",
    ) {
        output.assert_stderr_contains("403").assert_denial(
            "connect",
            "other.test",
            "a connection to api.test",
        );
    }
    let fronted = format!("{CURL} -k --connect-to ::api.test: https://other.test/elsewhere");
    workspace.run("", &fronted).assert_failure().assert_denial(
        "connect",
        "other.test",
        "a connection to api.test",
    );
    assert_eq!(find_log_lines("/elsewhere"), [""; 0]);
}

#[test]
fn tls_is_terminated_only_for_the_secret_host_with_a_per_sandbox_ca() {
    let workspace = create_secret_workspace().with_flags("--net other.test");
    let issuer = |host| format!("curl -sSv https://{host}/echo 2>&1 | sed -n 's/.*issuer: //p'");
    workspace.run("", &issuer("api.test")).assert_stdout_eq("CN=Ravelin sandbox CA");
    workspace.run("", &issuer("other.test")).assert_stdout_eq("CN=public CA");
    let curl = "curl -sS --cacert ca.pem https://api.test/echo";
    workspace.run("", &format!("cp $NODE_EXTRA_CA_CERTS ca.pem; {curl}")).assert_stdout_eq("<>");
    workspace.run("", curl).assert_exit_code(60);
}

#[test]
fn host_is_verified_by_the_policy_or_built_in_roots_and_never_by_the_hosts_files() {
    // The host's CA bundle trusts both of these servers.
    for (secret, host) in [("IMPOSTOR", "impostor.test"), ("BUILTIN", "builtin.test")] {
        let workspace = create_helper_workspace().with_flags(&format!("--net {host}"));
        let curl = format!("curl -sS -H \"Authorization: ${secret}\" https://{host}");
        workspace.run("", &curl).assert_stdout_eq(&format!("from {host}"));
        let output = workspace.run(&format!("--secret {secret}"), &format!("{curl}/unverified -k"));
        output.assert_failure().assert_denial("connect", &format!("{host}:443"), "verified TLS");
    }
    assert_eq!(find_log_lines("/unverified"), [""; 0]);
}

#[test]
fn value_is_masked_wherever_a_response_repeats_it() {
    let workspace = create_secret_workspace();
    let masked = get_masked_value();
    for path in ["echo", "echo/slowly", "echo/gzip"] {
        for output in
            run_with_each_http_version(&workspace, &format!("$CURL https://api.test/{path}"))
        {
            output.assert_stdout_eq(&format!("<{masked}>"));
        }
    }
    for path in ["echo", "echo/trailer"] {
        for output in run_with_each_http_version(
            &workspace,
            &format!("$CURL -H TE:trailers -D - https://api.test/{path}"),
        ) {
            output.assert_success().assert_that(
                output.stdout.contains(&format!("x-echo: {masked}")),
                "a masked field",
            );
        }
    }
    for output in run_with_each_http_version(&workspace, "$CURL https://api.test/echo/encoded") {
        let unmasked = output.assert_success().stdout.replace(['*', ' ', '='], "");
        output.assert_that(
            unmasked.len() <= 1,
            "at most the last digit of base64, with two bits in it",
        );
    }
    for output in run_with_each_http_version(&workspace, "$CURL https://api.test/echo/escaped") {
        output.assert_stdout_eq(&format!("{masked}***** {masked}**"));
    }
    let basic = workspace.run("", "curl -sS -u user:$TOKEN https://api.test/echo | tr -d '*='");
    basic.assert_stdout_eq("<Basic >");
}

#[test]
fn value_cannot_be_read_in_ranges() {
    let script = "for at in 198 203 208 213 218 223; do
        $CURL -r $at-$((at + 4)) https://api.test/echo/range
    done";
    for output in run_with_each_http_version(&create_secret_workspace(), script) {
        output.assert_stdout_eq(&format!("--<{}>----", get_masked_value()));
    }
}

#[test]
fn value_cannot_be_read_through_nonstandard_range_headers() {
    let workspace = create_secret_workspace();
    let curl = format!("{CURL} -f https://api.test/echo/range");
    for flags in ["-H x-ms-range:bytes=199-205", "-H x-ms-range:bytes=199-205 -r 0-"] {
        workspace.run("", &format!("{curl} {flags}")).assert_stdout_eq("-<*****");
    }
    for flags in ["-H Range:x=201-205", "-H Request-Range:bytes=201-205 -r 0-"] {
        workspace
            .run("", &format!("{curl} {flags}"))
            .assert_stderr_contains("502")
            .assert_denial("read", "api.test", "range");
    }
    workspace
        .run("", &format!("{CURL} -H Range:0-1 https://api.test/rows"))
        .assert_stdout_eq("two rows");
    workspace.run("", &format!("{CURL} https://api.test/page")).assert_stdout_eq("a page");
    workspace
        .run("", &format!("{CURL} https://api.test/parts"))
        .assert_denial("read", "api.test", "range");
    workspace.run("", &format!("{curl} -X POST -r 201-205")).assert_stderr_contains("502");
}

#[test]
fn upload_range_reaches_the_host_unchanged() {
    let script = "$CURL -X PUT -d data -H x-ms-range:bytes=512-515 -H Range:bytes=7-10 https://api.test/upload-range";
    for output in run_with_each_http_version(&create_secret_workspace(), script) {
        output.assert_stdout_eq("bytes=512-515 bytes=7-10");
    }
}

#[test]
fn range_response_has_no_checksum_of_the_expanded_range() {
    let script = "$CURL -D - --ignore-content-length -H Connection:close \
        -r 100-104 -H x-ms-range-get-content-md5:true https://api.test/echo/range |
        grep -io -e ^content-range -e content-digest -e ^x-asked";
    for output in run_with_each_http_version(&create_secret_workspace(), script) {
        output.assert_stdout_eq("content-range");
    }
}

#[test]
fn response_that_cannot_be_searched_is_withheld() {
    for output in run_with_each_http_version(
        &create_secret_workspace(),
        "$CURL -f --compressed https://api.test/echo/brotli",
    ) {
        output.assert_stderr_contains("502").assert_denial("read", "api.test", "compressed");
    }
}

#[test]
fn websocket_works_and_is_masked() {
    let script = r#"
import os, socket, ssl
plain = socket.create_connection(("api.test", 443))
stream = ssl.create_default_context().wrap_socket(plain, server_hostname="api.test").makefile("rwb")
stream.write(f"GET / HTTP/1.1\r\nHost: api.test\r\nAuthorization: {os.environ['TOKEN']}\r\n".encode())
stream.write(b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
stream.flush()
while stream.readline().strip(): pass
stream.write(b"\x81\x80mask")
stream.flush()
while head := stream.read(2): print(stream.read(head[1]).decode(), end="")"#;
    create_secret_workspace().run_python("", script).assert_stdout_eq(&get_masked_value());
}

#[test]
fn response_is_streamed() {
    let workspace = create_secret_workspace();
    for version in ["--http1.1", "--http2"] {
        let mut running =
            workspace.start("", &format!("{CURL} {version} -N https://api.test/events?a"));
        running.expect_line("data: first");
        workspace.run_unsandboxed("curl -sS files.test/release?a").assert_stdout_eq("true");
        running.finish().assert_stdout_eq(&format!("\ndata: {}", get_masked_value()));
    }
}

#[test]
fn large_uploads_and_downloads_are_complete() {
    let workspace = create_secret_workspace();
    let sum = workspace
        .run_unsandboxed("head -c 24000000 /dev/urandom >large; sha256sum large | cut -c -64")
        .stdout;
    let script = "$CURL -w '\\n' -T large https://api.test/upload
        $CURL -w '\\n' -T - https://api.test/upload <large
        $CURL https://api.test/download?megabytes=8 | wc -c";
    for output in run_with_each_http_version(&workspace, script) {
        output.assert_stdout_eq(&format!("{sum}{sum}{}", 8 << 20));
    }
}

#[test]
fn requests_share_one_connection() {
    let script =
        "$CURL -Z -w '%{num_connects}\\n' -o /dev/null 'https://api.test/?[1-50]' 2>/dev/null";
    let output = create_secret_workspace().run("", &script.replace("$CURL", CURL));
    output
        .assert_success()
        .assert_that(output.stdout.matches('0').count() == 49, "one connection for 50 streams");
    let script = script.replace("$CURL -Z", &format!("{CURL} --http1.1"));
    let output = create_secret_workspace().run("", &script);
    output
        .assert_success()
        .assert_that(output.stdout.matches('0').count() == 49, "one connection for 50 requests");
}

#[test]
fn client_continues_when_the_host_closes_a_connection() {
    for output in run_with_each_http_version(
        &create_secret_workspace(),
        "$CURL 'https://api.test/last?[1-20]'",
    ) {
        output.assert_stdout_eq(&"last".repeat(20));
    }
}

#[test]
fn truncated_response_is_an_error() {
    for output in
        run_with_each_http_version(&create_secret_workspace(), "$CURL https://api.test/cut")
    {
        output.assert_failure();
    }
}

#[test]
fn secret_may_be_for_a_server_on_the_hosts_loopback() {
    let script = r#"curl -sS -H "Authorization: $LOCAL" https://localhost/echo"#;
    create_helper_workspace()
        .run("--secret LOCAL --net localhost:443", script)
        .assert_stdout_eq(&format!("<{}>", get_masked_value()));
}

#[test]
fn secret_grants_only_its_host_and_a_host_rule_grants_no_secret() {
    let workspace = create_helper_workspace();
    workspace
        .run("--secret TOKEN", &format!("{CURL} https://api.test/"))
        .assert_stdout_eq("from api.test");
    workspace.run("--secret TOKEN", "curl -sS other.test").assert_exit_code(6);
    let script = format!("curl -sSk -H 'Authorization: {PLACEHOLDER}' https://api.test/echo");
    workspace.run("--net api.test", &script).assert_stdout_eq(&format!("<{PLACEHOLDER}>"));
}

#[test]
fn unavailable_secret_rejects_the_run() {
    let workspace = create_helper_workspace().with_flags("--net api.test");
    workspace.run("--secret UNKNOWN", "true").assert_rejected("--secret \"UNKNOWN\" is beyond");
    workspace.run("--secret UNSEALED", "true").assert_rejected("ravelin-helper secret add");
    let direct = Workspace::new(Backend::Userns);
    direct.run("--secret TOKEN --net api.test", "true").assert_rejected("only the helper");
}
