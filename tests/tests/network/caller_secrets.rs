//! Secrets from the caller's own environment or file, on `userns`.

use ravelin_tests::CALLER;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

use crate::internet::{VALUE, create_helper_workspace, enter_test_network, find_log_lines};

const SECRET_FLAG: &str = "--secret TOKEN@api.test,roots=/run/internet/private-ca.pem";
const CURL: &str = r#"curl -sS -H "Authorization: $TOKEN""#;

fn create_workspace(uid: u32) -> Workspace {
    enter_test_network();
    Workspace::new_in("/srv", Backend::Userns, uid).with_wrapper(&format!("env TOKEN={VALUE}"))
}

#[test]
fn variable_is_injected_for_its_host_alone_and_masked() {
    let workspace = create_workspace(CALLER);
    let script = format!(
        "echo $TOKEN; {CURL} https://api.test/echo?caller; echo; {CURL} https://other.test/echo"
    );
    let placeholder = "ravelin-TOKEN-placeholder";
    workspace
        .run(&format!("{SECRET_FLAG} --net other.test --env TOKEN"), &script)
        .assert_stdout_eq(&format!("{placeholder}\n<{}>\n<{placeholder}>", "*".repeat(VALUE.len())))
        .assert_report_eq("masking_count", 2);
    assert_eq!(find_log_lines("?caller"), [format!("http/2.0 api.test /echo?caller {VALUE}")]);
    let unverified = workspace.run("--secret TOKEN@api.test", &format!("{CURL} https://api.test/"));
    unverified.assert_failure().assert_stderr_contains("verified TLS");
}

#[test]
fn value_goes_in_each_named_header_and_no_other() {
    let workspace = create_workspace(CALLER);
    let script = format!(r#"{CURL} -H "X-Other: $TOKEN" https://api.test/echo?"#);
    workspace.run(&format!("{SECRET_FLAG},header=X-Other"), &format!("{script}one-header"));
    workspace.run(
        &format!("{SECRET_FLAG},header=x-other,header=authorization"),
        &format!("{script}two-headers"),
    );
    assert!(find_log_lines("?one-header")[0].ends_with(&format!("placeholder {VALUE}")));
    assert!(find_log_lines("?two-headers")[0].ends_with(&format!("{VALUE} {VALUE}")));
}

#[test]
fn value_cannot_be_read_from_its_file_or_from_proc() {
    let script = format!(
        "{CURL} https://api.test/; env; ! cat 'key[1]' link; ! mv 'key[1]' moved; ! ln 'key[1]' linked
        cat /proc/*/environ /proc/*/task/*/environ /proc/*/cmdline || true
        for fd in /proc/1/fd/*; do timeout 1 cat $fd || true; done"
    );
    for uid in [CALLER, 0] {
        let workspace = create_workspace(uid);
        workspace.write("key[1]", &format!("\u{feff}{VALUE}\r\n"));
        workspace.run_unsandboxed("ln -s 'key[1]' link").assert_success();
        for flags in ["", "--allow-debugging", "--read /"] {
            let output =
                workspace.run(&format!("{SECRET_FLAG},file=link --write . {flags}"), &script);
            output.assert_success().assert_output_lacks(VALUE);
            assert!(output.stdout.starts_with("from api.test"));
        }
        workspace
            .run(
                &format!("{SECRET_FLAG},file=link --mount $TOP/work:/mounted"),
                "cat /mounted/key*",
            )
            .assert_stderr_contains("Permission denied")
            .assert_output_lacks(VALUE);
        workspace.run(SECRET_FLAG, "! cat /proc/1/environ").assert_success();
    }
}

#[test]
fn session_keeps_the_value_after_its_caller_has_exited() {
    let workspace = create_workspace(CALLER);
    let mut start = workspace.ravelin_command(&format!("start task {SECRET_FLAG},env=SOURCE"));
    CommandOutput::capture(start.env("SOURCE", VALUE)).assert_success();
    let script = format!("{CURL} https://api.test/; env; cat /proc/*/environ || true");
    for _ in 0..2 {
        let mut exec = workspace.ravelin_command("exec task -- sh -c");
        let output = CommandOutput::capture(exec.arg(&script));
        assert!(output.assert_output_lacks(VALUE).stdout.starts_with("from api.test"));
    }
    CommandOutput::capture(&mut workspace.ravelin_command("stop task")).assert_success();
}

#[test]
fn secret_that_would_leak_or_has_no_value_is_rejected() {
    let workspace = create_workspace(CALLER);
    workspace.write("key", VALUE);
    workspace.write("lines", "dummy\nlines");
    for (flags, reason) in [
        ("--secret UNSET@api.test", "UNSET is not set"),
        ("--secret KEY@api.test,env=TOKEN --env TOKEN", "variable TOKEN would contain"),
        (&*format!("--secret TOKEN@api.test --env URL=a:{VALUE}@b"), "variable URL would contain"),
        ("--secret KEY@api.test,file=key --deny-except key", "could read the file"),
        ("--secret KEY@api.test,file=lines", "one line"),
        ("--secret KEY@api.test,file=missing", "missing"),
        ("--secret KEY@api.test,file=key,env=TOKEN", "more than one source"),
        ("--secret TOKEN@api.test,headers=x", "headers=x"),
        ("--secret TOKEN@api.test,header=Host", "cannot carry"),
        ("--secret TOKEN@any", "one hostname"),
        ("--secret TOKEN@*.test", "one hostname"),
        ("--secret PATH@api.test", "its name"),
        ("--secret TOKEN@api.test --net host", "private network"),
        ("--secret TOKEN", "NAME@HOST"),
    ] {
        workspace.run(flags, "true").assert_rejected(reason).assert_output_lacks(VALUE);
    }
    create_helper_workspace().run(SECRET_FLAG, "true").assert_rejected("only sealed secrets");
    let landlock = Workspace::new(Backend::Landlock).with_wrapper("env TOKEN=dummy");
    landlock.run(SECRET_FLAG, "true").assert_rejected("--via userns");
}
