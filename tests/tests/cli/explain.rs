//! `ravelin explain` and the note after a denial, with and without a policy.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

#[track_caller]
fn assert_explanation(workspace: &Workspace, arguments: &str, code: i32, expected: &str) {
    let output = CommandOutput::capture(
        &mut workspace
            .ravelin_command(&format!("explain --via {} {arguments}", workspace.backend.name())),
    );
    output
        .assert_exit_code(code)
        .assert_that(output.stdout.contains(&workspace.expand(expected)), expected);
}

#[test]
fn path_explanation_has_a_rule_or_a_hint() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("$TOP/outside/key", "");
    workspace.run_unsandboxed("git init -q; ln -s ../outside/key link").assert_success();
    assert_explanation(
        &workspace,
        "./new",
        0,
        "$TOP/work/new\n  read: allowed by --write $TOP/work\n  write: allowed",
    );
    assert_explanation(
        &workspace,
        ".git/config",
        0,
        "write: denied, git's hooks and configuration",
    );
    assert_explanation(
        &workspace,
        "link",
        1,
        "read: denied, outside the grant: --read \"$TOP/outside/key\"",
    );
    assert_explanation(&workspace, "--deny *.pem a/b.pem", 1, "read: denied, --deny *.pem");
    assert_explanation(&workspace, "--deny *.pem key.pem", 1, "read: denied, --deny *.pem");
    assert_explanation(
        &workspace,
        "/bin/sh",
        0,
        "read: allowed by the system's directories\n  write: denied",
    );
    assert_explanation(&workspace, "/tmp/file", 1, "private directory");
}

#[test]
fn host_explanation_has_a_rule_or_a_hint() {
    let workspace = Workspace::new(Backend::Userns);
    assert_explanation(
        &workspace,
        "--net *.a.test:443 https://www.a.test/page",
        0,
        "allowed by --net *.a.test:443",
    );
    assert_explanation(
        &workspace,
        "--net *.a.test:443 www.a.test:80",
        1,
        "add --net www.a.test:80",
    );
    assert_explanation(&workspace, "--net any 10.0.0.1", 1, "add --net 10.0.0.1");
}

#[test]
fn no_flag_is_suggested_for_what_the_policy_forbids() {
    let machine = Machine::start(crate::status::POLICY);
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    assert_explanation(&workspace, "/var/lib", 1, "the policy forbids it");
    assert_explanation(&workspace, "other.test", 1, "the policy forbids it");
    assert_explanation(&workspace, "www.example.test", 1, "add --net www.example.test");
    CommandOutput::capture(&mut workspace.ravelin_command("explain --read /var /var/lib"))
        .assert_rejected("beyond what kind");

    let look_up =
        |name: &str| workspace.run("--net a.example.test", &format!("getent hosts {name}."));
    look_up("other.test")
        .assert_failure()
        .assert_stderr_contains("the policy forbids it")
        .assert_output_lacks("add --net");
    look_up("b.example.test").assert_failure().assert_stderr_contains("add --net b.example.test");
}

#[test]
fn exit_status_is_preserved_when_stdout_is_closed() {
    let workspace = Workspace::new(Backend::Userns);
    for (path, status) in [(".", 0), ("$TOP/outside", 1)] {
        let (_, unread) = std::io::pipe().unwrap();
        let mut explain = workspace.ravelin_command(&format!("explain --via userns {path}"));
        assert_eq!(explain.stdout(unread).status().unwrap().code(), Some(status));
    }
}
