//! `--config` with sandbox-runtime's JSON settings.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
};
use serde_json::{Value, json};

const CONFIG_FLAG: &str = "--config $TOP/settings.json";

/// Writes settings that allow writes to the working directory, with the dotted keys of `overrides`.
fn write_settings(workspace: &Workspace, overrides: Value) {
    let mut settings = json!({
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
    });
    for (key, value) in overrides.as_object().unwrap() {
        *key.split('.').fold(&mut settings, |object, name| &mut object[name]) = value.clone();
    }
    workspace.write("$TOP/settings.json", &settings.to_string());
}

/// Asserts that each of `denied_scripts` fails, in a sandbox in which `allowed_script` succeeds.
#[track_caller]
fn assert_enforced(workspace: &Workspace, allowed_script: &str, denied_scripts: &[&str]) {
    let checks = denied_scripts.iter().map(|script| format!("if ({script}); then exit 9; fi\n"));
    let script = format!("set -x\n{allowed_script}\n{}", String::from_iter(checks));
    workspace.run(CONFIG_FLAG, &script).assert_success().assert_output_lacks(SECRET);
}

#[test]
fn everything_is_readable_and_only_listed_paths_are_writable() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/data", "data");
        for path in ["$TOP/home/.ssh/key", ".env", "a/b/c.pem", "$TOP/home/token"] {
            workspace.write(path, SECRET);
        }
        workspace.write("a/.env", "not listed");
        write_settings(
            &workspace,
            json!({
                "filesystem.denyRead": ["~/.ssh/", ".env", "**/*.pem"],
                "filesystem.allowWrite": ["./**", "missing", "*.log"],
                "credentials.files": [{"path": "~/token", "mode": "deny"}],
            }),
        );
        assert_enforced(
            &workspace,
            "cat ../outside/data a/.env; touch created",
            &[
                "cat ~/.ssh/key",
                "cat .env",
                "cat a/b/c.pem",
                "cat ~/token",
                "touch ../outside/file",
            ],
        );
    }
}

#[test]
fn deny_write_covers_missing_paths_symlinks_and_inner_grants() {
    for workspace in create_workspace_per_backend() {
        workspace.write("a/locked/inner/file", "contents");
        workspace.write("target", "contents");
        workspace.run_unsandboxed("ln -s target link").assert_success();
        write_settings(
            &workspace,
            json!({
                "filesystem.allowWrite": [".", "a/locked/inner"],
                "filesystem.denyWrite": ["a/locked", "b/missing", "link", {"path": "*.x", "literal": true}],
            }),
        );
        assert_enforced(
            &workspace,
            "cat a/locked/inner/file; touch a/sibling",
            &[
                "touch a/locked/inner/new",
                "mv a moved",
                "mkdir -p b; touch b/missing",
                "rm link",
                "echo >target",
                "touch '*.x'",
            ],
        );
    }
}

#[test]
fn mandatory_paths_are_read_only_and_git_commits() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/home/.gitconfig", "[user]\nname = a\nemail = a@example.invalid\n");
        for path in [".vscode/tasks.json", "a/b/.ZSHRC", "a/.claude/agents/x.md"] {
            workspace.write(path, "contents");
        }
        workspace.run_unsandboxed("git init -q").assert_success();
        write_settings(
            &workspace,
            json!({"filesystem.allowWrite": [".", ".vscode", ".git/hooks"]}),
        );
        assert_enforced(
            &workspace,
            "cat a/b/.ZSHRC; git add -A; git commit -qm one",
            &[
                "touch .bashrc",
                "touch .gitmodules",
                "mkdir -p .claude/commands",
                "echo >a/b/.ZSHRC",
                "touch .vscode/new",
                "touch a/.claude/agents/new",
                "touch .git/hooks/pre-commit",
                "git config user.name b",
            ],
        );
        let output = workspace.run(CONFIG_FLAG, "git status --short; git diff");
        output.assert_stdout_eq("").assert_that(output.stderr.is_empty(), "no warning from git");
        write_settings(&workspace, json!({"filesystem.allowGitConfig": true}));
        assert_enforced(&workspace, "git remote add origin https://example.com/a", &[]);
    }
}

#[test]
fn allow_read_reopens_a_path_but_not_the_denies_inside_it() {
    for workspace in create_namespaced_workspaces() {
        for path in ["$TOP/outside/key", "$TOP/outside/docs/key", ".env", "keys/private"] {
            workspace.write(path, SECRET);
        }
        for path in ["$TOP/outside/docs/page", ".env.example", "keys/public/a"] {
            workspace.write(path, "public");
        }
        workspace.run_unsandboxed("ln -s ../outside planted").assert_success();
        write_settings(
            &workspace,
            json!({
                "filesystem.denyRead": ["$TOP", "../outside/docs/key", ".env*", "keys"],
                "filesystem.allowRead": ["../outside/docs", ".env.example", "keys/public", "planted"],
            }),
        );
        assert_enforced(
            &workspace,
            "cat ../outside/docs/page .env.example keys/public/a; touch new",
            &[
                "cat ../outside/key",
                "cat ../outside/docs/key",
                "cat .env",
                "cat keys/private",
                "cat planted/key",
                "touch keys/public/new",
                "touch .bashrc",
            ],
        );
    }
}

#[test]
fn glob_denies_what_its_matches_link_to() {
    let workspace = Workspace::new(Backend::Userns);
    for path in ["$TOP/outside/file", "$TOP/outside/tree/b.key", "{a}.txt", "[user-id]/c.txt"] {
        workspace.write(path, SECRET);
    }
    let script = "ln -s ../outside/file a.key; ln -s ../outside/tree tree; ln -s . loop";
    workspace.run_unsandboxed(script).assert_success();
    write_settings(
        &workspace,
        json!({"filesystem.denyRead": ["**/*.key", "{a}*", "[user-id]*/*.txt"]}),
    );
    assert_enforced(
        &workspace,
        "ls",
        &[
            "cat a.key",
            "cat ../outside/file",
            "cat tree/b.key",
            "cat '{a}.txt'",
            "cat '[user-id]/c.txt'",
        ],
    );
}

#[test]
fn linked_worktree_gets_no_implicit_write_grant() {
    let workspace = Workspace::new(Backend::Userns);
    let script = "cd ../outside; git init -q
        git -c user.name=a -c user.email=a@example.invalid commit -qm one --allow-empty
        git worktree add -q ../work";
    workspace.run_unsandboxed(script).assert_success();
    write_settings(&workspace, json!({}));
    assert_enforced(&workspace, "git log", &["git branch new"]);
}

#[test]
fn denied_domains_remove_allowed_ones() {
    let workspace = Workspace::new(Backend::Userns);
    write_settings(
        &workspace,
        json!({
            "network.allowedDomains": ["*.a.test:443", "b.test", "x.c.test"],
            "network.deniedDomains": ["B.test", "*.c.test", "a.test", "y.a.test:22"],
            "network.deniedResolvedAddresses": ["10.1.0.0/16"],
        }),
    );
    for (host, code) in [("y.a.test:443", 0), ("y.a.test:80", 1), ("b.test", 1), ("x.c.test", 1)] {
        let arguments = format!("explain --via userns {CONFIG_FLAG} {host}");
        CommandOutput::capture(&mut workspace.ravelin_command(&arguments)).assert_exit_code(code);
    }
}

#[test]
fn denied_variable_is_not_inherited_and_ignored_relaxation_warns() {
    let workspace = Workspace::new(Backend::Userns);
    write_settings(
        &workspace,
        json!({
            "credentials.envVars": [{"name": "TZ", "mode": "deny"}],
            "network.allowAllUnixSockets": true,
        }),
    );
    let contents = workspace.read("$TOP/settings.json");
    workspace.write("$TOP/settings.json", &format!("\u{feff}\r\n{contents}\r\n"));
    CommandOutput::capture(workspace.sandbox_command(CONFIG_FLAG).env("TZ", SECRET).arg("env"))
        .assert_success()
        .assert_output_lacks(SECRET)
        .assert_stderr_contains("network.allowAllUnixSockets is ignored");
}

#[test]
fn unenforceable_settings_are_rejected_by_name() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("keys/public/a", "");
    workspace.run_unsandboxed("ln -s ../outside link").assert_success();
    let with_hosts =
        |key: &str, denied: &str| json!({"network.allowedDomains": ["*.a.test"], key: [denied]});
    for (overrides, expected) in [
        (json!({"network.httpProxyPort": 8080}), "\"network.httpProxyPort\" cannot be enforced"),
        (json!({"network.denyWrite": ["a.test"]}), "\"network.denyWrite\" cannot be enforced"),
        (json!({"filesystem.disabled": true}), "\"filesystem.disabled\" cannot be enforced"),
        (json!({"filesystem.denyread": []}), "\"filesystem.denyread\": there is no such key"),
        (json!({"network": {}}), "missing field `allowedDomains`"),
        (json!({"network.allowedDomains": ["host"]}), "\"host\" is not a hostname"),
        (json!({"network.allowedDomains": ["0.0.0.0/0"]}), "\"0.0.0.0/0\" is not a hostname"),
        (with_hosts("network.deniedDomains", "x.a.test"), "only part of *.a.test"),
        (with_hosts("network.deniedDomains", "*:22"), "only part of *.a.test"),
        (with_hosts("network.deniedDomains", "11.0.0.1"), "\"11.0.0.1\" cannot be enforced"),
        (with_hosts("network.deniedResolvedAddresses", "10.0.0.0/7"), "cannot be enforced"),
        (
            json!({"credentials.envVars": [{"name": "A", "mode": "mask"}]}),
            "\"credentials.envVars\"",
        ),
        (json!({"filesystem.denyWrite": ["*.lock"]}), "a glob cannot be read-only"),
        (json!({"filesystem.denyRead": ["**.pem"]}), "write ** as a whole component"),
        (json!({"filesystem.allowWrite": ["link"]}), "resolves to"),
        (
            json!({"filesystem.denyRead": ["keys", "**/*.pem"], "filesystem.allowRead": ["keys/public"]}),
            "other denies apply inside it",
        ),
    ] {
        write_settings(&workspace, overrides);
        workspace.run(CONFIG_FLAG, "true").assert_rejected(expected);
    }
}
