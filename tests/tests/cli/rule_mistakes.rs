//! Denies and network rules that parse but match nothing, in flags, `--config` and the library.

use ravelin::{Error, Sandbox, Via};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

const INEFFECTIVE_DENIES: [(&str, &str); 7] = [
    ("/home/$USER/.ssh", "\"$USER\", which is not expanded"),
    ("%h/.ssh", "\"%h\", which is not expanded"),
    (".env,a.key", "suggests a list"),
    (".ssh .env", "suggests a list"),
    ("./.env,a.key", "suggests a list"),
    ("/etc/shadow /etc/gshadow", "suggests a list"),
    ("/.env", "write \".env\" to match at any depth"),
];

const NET_KEYWORDS: [(&str, &str); 2] = [("none", "give no rule"), ("all", "write \"any\"")];

fn run_with_option(
    workspace: &Workspace,
    option: &str,
    value: &str,
    script: &str,
) -> CommandOutput {
    let mut command = workspace.ravelin_command("run --via userns --write .");
    CommandOutput::capture(command.args([
        option,
        &workspace.expand(value),
        "--",
        "sh",
        "-ec",
        script,
    ]))
}

#[test]
fn flags_and_config_reject_ineffective_rules() {
    let workspace = Workspace::new(Backend::Userns);
    for (key, cases) in [("deny", &INEFFECTIVE_DENIES[..]), ("net", &NET_KEYWORDS)] {
        for (rule, expected) in cases {
            run_with_option(&workspace, &format!("--{key}"), rule, "true")
                .assert_rejected(expected);
            workspace.write("config.toml", &format!("{key} = ['{rule}']"));
            run_with_option(&workspace, "--config", "config.toml", "true")
                .assert_rejected(expected);
        }
    }
}

#[test]
fn library_rejects_ineffective_rules() {
    let assert_invalid = |sandbox: &mut Sandbox, expected: &str| {
        let error = sandbox.via(Via::Userns).explain_path("/usr").unwrap_err();
        assert!(matches!(&error, Error::Invalid(text) if text.contains(expected)), "{error}");
    };
    for (deny, expected) in INEFFECTIVE_DENIES {
        assert_invalid(Sandbox::new().deny(deny), expected);
    }
    for (rule, expected) in NET_KEYWORDS {
        assert_invalid(Sandbox::new().net(rule), expected);
    }
}

#[test]
fn gitignore_style_deny_of_a_granted_file_is_rejected() {
    let workspace = Workspace::new(Backend::Userns);
    let run_command = || run_with_option(&workspace, "--deny", "/app-config/master.key", "true");
    run_command().assert_success();
    workspace.write("app-config/master.key", "dummy");
    run_command().assert_rejected("write \"app-config/master.key\" to match at any depth");
}

#[test]
fn file_with_a_suspicious_name_is_denied_by_the_suggested_form_or_by_its_path() {
    let workspace = Workspace::new(Backend::Userns);
    for name in ["$HOME", "%h", ".env,a.key", ".ssh .env", "{{ home }}"] {
        workspace.write(name, "dummy");
        let rejection = run_with_option(&workspace, "--deny", name, "true");
        let (_, escaped_name) =
            rejection.assert_exit_code(125).stderr.split_once("write it as ").unwrap();
        for deny in [escaped_name.trim_end(), &format!("./{name}"), &format!("$TOP/work/{name}")] {
            let output = run_with_option(&workspace, "--deny", deny, &format!("cat '{name}'"));
            output.assert_failure().assert_stderr_contains("Permission denied");
        }
    }
    workspace.mkdir("Acme, Inc");
    run_with_option(&workspace, "--deny", "$TOP/work/Acme, Inc/.env", "touch 'Acme, Inc/.env'")
        .assert_failure();
}

#[test]
fn wildcard_over_a_public_suffix_is_a_warning() {
    let workspace = Workspace::new(Backend::Userns);
    run_with_option(&workspace, "--net", "*.com", "true")
        .assert_success()
        .assert_stderr_contains("public suffix");
    assert_eq!(
        run_with_option(&workspace, "--net", "*.example.com", "true").assert_success().stderr,
        ""
    );
}
