//! Policy rules that parse, but do not do what their author intends.

use std::fs;

use ravelin_tests::build_policy;
use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};
use ring::signature::Ed25519KeyPair;

fn check_policy(workspace: &Workspace, allows: &str) -> CommandOutput {
    workspace.write("policy.toml", &build_policy(1, allows));
    CommandOutput::capture(&mut workspace.ravelin_command("policy check policy.toml"))
}

fn format_secret(name: &str, host: &str) -> String {
    format!("secrets.{name} = {{ host = '{host}', header = 'Authorization' }}")
}

#[test]
fn check_and_sign_reject_rules_that_cannot_work() {
    let workspace = Workspace::new(Backend::Userns);
    CommandOutput::capture(&mut workspace.ravelin_command("policy keygen owner.key"))
        .assert_success();
    for (allows, expected) in [
        ("deny = ['$HOME/.ssh']", "\"$HOME\", which is not expanded"),
        ("deny = ['/home/$USER/.ssh']", "\"$USER\", which is not expanded"),
        ("deny = ['%h/.ssh']", "\"%h\", which is not expanded"),
        ("deny = ['~agent/.ssh']", "\"~agent\", which is not expanded"),
        ("deny = ['.env,a.key']", "suggests a list"),
        ("deny = '.ssh .env'", "suggests a list"),
        ("deny = ['/.env']", "write \".env\" to match at any depth"),
        ("net = ['none']", "give no rule"),
        ("net = false", "a string"),
        ("net = ['ALL']", "write \"any\""),
        ("net = ['all:443']", "write \"any\""),
        (&format_secret("PATH", "api.test"), "environment variable PATH"),
        (&format_secret("LD_PRELOAD", "api.test"), "environment variable LD_PRELOAD"),
        (&format_secret("TOKEN", "*.com"), "send the secret anywhere"),
        (&format_secret("TOKEN", "*.github.io"), "send the secret anywhere"),
    ] {
        check_policy(&workspace, allows).assert_exit_code(1).assert_stderr_contains(expected);
        let mut sign =
            workspace.ravelin_command("policy sign policy.toml --key owner.key --out signed");
        CommandOutput::capture(&mut sign).assert_rejected(expected);
    }
    assert!(!workspace.exists("signed"));
}

#[test]
fn check_warns_of_suspicious_rules() {
    let workspace = Workspace::new(Backend::Userns);
    for (allows, expected) in [
        ("net = ['*.com']", "net: \"*.com\" covers a public suffix"),
        ("net = ['*.co.uk:443']", "covers a public suffix"),
        ("publish = [80]", "port 80 is privileged"),
        ("read = ['/home/$USER']", "read: \"/home/$USER\" contains \"$USER\""),
        ("write = ['/srv/a,/srv/b']", "suggests a list"),
        ("sockets = ['/run/user/%U/bus']", "sockets: "),
        ("write = '/srv'\ndeny = ['/config/master.key']", "remove the leading slash"),
        (&format_secret("TOKEN", "*.example.com"), "every matching server"),
        (&format_secret("TOKEN", "10.0.0.0/8"), "every matching server"),
    ] {
        check_policy(&workspace, allows)
            .assert_success()
            .assert_stderr_contains("warning: kind dev: ")
            .assert_stderr_contains(expected);
    }
}

#[test]
fn check_is_silent_for_ordinary_rules() {
    let allows = format!(
        "write = ['/work/My Project']
        deny = ['/work/keys', '/etc/shadow', '*.{{pem,key}}', 'Login Data', 'a\\,b']
        net = ['*.example.com', '*.internal', 'db:5432']
        publish = [1024]
        {}",
        format_secret("LD_SDK_KEY", "10.0.0.1")
    );
    assert_eq!(check_policy(&Workspace::new(Backend::Userns), &allows).assert_success().stderr, "");
}

#[test]
fn stored_policy_with_mistakes_loads_and_is_reported() {
    let machine = Machine::start(&build_policy(1, "write = '/srv'"));
    let signed = machine.sign(&build_policy(2, "write = '/srv'"));
    let mut stored = ravelin_evidence::policy::verify(&signed, None).unwrap().policy().clone();
    let allows = &mut stored.kinds.get_mut("dev").unwrap().allows;
    allows.deny = ["$HOME/.ssh", ".env,a.key", "/.env"].map(|deny| deny.parse().unwrap()).into();
    allows.net = vec!["none".parse().unwrap()];
    let key = pem::parse(fs::read(machine.directory().join("owner.key")).unwrap()).unwrap();
    let key = Ed25519KeyPair::from_pkcs8_maybe_unchecked(key.contents()).unwrap();
    fs::write(machine.policy_path(), ravelin_evidence::policy::sign(&stored, &key).unwrap())
        .unwrap();
    machine.reload();

    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    workspace.run("", "echo ran").assert_stdout_eq("ran");
    let doctor = CommandOutput::capture(&mut workspace.ravelin_command("doctor"));
    let show =
        CommandOutput::capture(workspace.ravelin_command("policy show").arg(machine.policy_path()));
    for rule in ["\"$HOME/.ssh\"", "\".env,a.key\"", "\"/.env\"", "\"none\""] {
        doctor.assert_success().assert_that(doctor.stdout.contains(rule), rule);
        show.assert_success().assert_stderr_contains(rule);
    }
}

#[test]
fn escaped_policy_deny_hides_the_file_with_that_name() {
    let machine = Machine::start(&build_policy(1, "write = '/srv'\ndeny = ['\\$HOME', 'a\\,b']"));
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    for name in ["$HOME", "a,b"] {
        workspace.write(name, "dummy");
        workspace
            .run("", &format!("cat '{name}'"))
            .assert_failure()
            .assert_stderr_contains("Permission denied");
    }
}
