//! What `ravelin doctor` reports about the limits of the policy.

use std::fs;

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace, get_shared_machine};

/// Runs `doctor`, and returns the level, text and hint of each finding about `topic`.
fn get_findings(workspace: &Workspace, topic: &str) -> Vec<String> {
    let output = CommandOutput::capture(&mut workspace.ravelin_command("doctor"));
    let output = output.assert_success().stdout.replace("\n ", " ");
    output.lines().filter(|line| line[6..].starts_with(topic)).map(str::to_owned).collect()
}

#[test]
fn user_namespaces_are_a_warning_only_where_the_helper_is_in_use() {
    let finding = get_findings(&Workspace::new(Backend::Helper), "User namespaces").concat();
    assert!(finding.starts_with("warn "), "{finding}");
    assert!(finding.contains("binds only what the helper grants"), "{finding}");
    assert!(finding.contains("example-agent.service"), "{finding}");
    let finding = get_findings(&Workspace::new(Backend::Userns), "User namespaces").concat();
    assert!(finding.starts_with("ok "), "{finding}");
}

#[test]
fn readable_owner_key_is_a_warning_under_any_name() {
    let workspace = Workspace::new(Backend::Helper);
    CommandOutput::capture(&mut workspace.ravelin_command("policy keygen $TOP/home/unrelated.pem"))
        .assert_success();
    workspace.run_unsandboxed("mkfifo $TOP/home/fifo").assert_success();
    assert_eq!(get_findings(&workspace, "Owner's key"), [""; 0]);

    let owner_key = fs::read_to_string(get_shared_machine().directory().join("owner.key")).unwrap();
    for path in ["$TOP/home/owner.key", "$TOP/home/.keys/signing.pem", "$TOP/work/key"] {
        workspace.write(path, &owner_key);
        let finding = get_findings(&workspace, "Owner's key").concat();
        assert!(finding.starts_with("warn "), "{path}: {finding}");
        assert!(finding.contains(&workspace.expand(path)), "{finding}");
        assert!(finding.contains("move the key off this machine"), "{finding}");
        fs::remove_file(workspace.path(path)).unwrap();
    }
}
