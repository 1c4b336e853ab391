//! Denials appear in the report and on stderr, and `explain` predicts them.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_workspace_per_backend};

#[track_caller]
fn assert_denial_reported(
    output: &CommandOutput,
    workspace: &Workspace,
    [operation, relative_path, rule]: [&str; 3],
) {
    let path = workspace.path(relative_path);
    let mut denials = output.report["denials"].as_array().into_iter().flatten();
    let listed = denials.any(|denial| {
        denial["operation"] == operation
            && denial["path"] == path.to_str().unwrap()
            && denial["rule"].as_str().unwrap().contains(rule)
    });
    output.assert_that(listed, format_args!("a denial to {operation} {path:?} by {rule}"));
}

#[test]
fn report_has_the_operation_the_path_and_the_rule() {
    for workspace in create_workspace_per_backend() {
        workspace.write("app/.env", SECRET);
        workspace.install("/bin/true", "tool.pem");
        workspace.run_unsandboxed("git init -q; ln -s app/.env link").assert_success();
        for (script, denial) in [
            ("cat link", ["read", "app/.env", "--deny **/.env"]),
            ("cd app; echo >> .env", ["write", "app/.env", "--deny **/.env"]),
            ("mv app/.env x", ["rename", "app/.env", "--deny **/.env"]),
            ("mkdir new.pem", ["create", "new.pem", "--deny *.pem"]),
            ("./tool.pem", ["run", "tool.pem", "--deny *.pem"]),
            ("echo >> .git/config", ["write", ".git/config", "git"]),
        ] {
            assert_denial_reported(
                workspace.run("--deny **/.env --deny *.pem", script).assert_failure(),
                &workspace,
                denial,
            );
        }
    }
}

#[test]
fn missing_denied_path_is_not_found_even_through_a_symlink() {
    for workspace in create_workspace_per_backend() {
        workspace
            .run_unsandboxed("mkdir real; ln -s real conf; ln -s conf/.env link")
            .assert_success();
        for deny in ["--deny .env", "--deny conf/.env"] {
            let output = workspace.run(deny, "cat conf/.env");
            output.assert_failure().assert_stderr_contains("No such file");
            output.assert_that(!output.report["denials"].to_string().contains(".env"), "no denial");
            for script in ["echo > conf/.env", "echo > link"] {
                assert_denial_reported(
                    workspace.run(deny, script).assert_failure(),
                    &workspace,
                    ["create", "conf/.env", deny],
                );
            }
        }
    }
}

#[test]
fn note_follows_a_failure_but_not_a_success() {
    for workspace in
        create_workspace_per_backend().map(|workspace| workspace.with_flags("--deny .env"))
    {
        workspace.write(".env", SECRET);
        let failed = workspace.run("", "cat .env 2>/dev/null");
        failed
            .assert_exit_code(1)
            .assert_stderr_contains(&workspace.expand("$TOP/work/.env"))
            .assert_stderr_contains("--deny .env");
        failed.assert_that(
            failed.stderr.lines().all(|line| line.starts_with("ravelin:")),
            "Ravelin's prefix",
        );
        let passed = workspace.run("", "cat .env 2>/dev/null || true");
        passed.assert_success().assert_that(passed.stderr.is_empty(), "no note");
        assert_denial_reported(&passed, &workspace, ["read", ".env", ".env"]);
        let unrelated = workspace.run("", "cat missing $TOP/outside/missing 2>/dev/null");
        unrelated.assert_exit_code(1).assert_that(unrelated.stderr.is_empty(), "no note");
    }
}

#[test]
fn suggested_flag_allows_the_access() {
    for workspace in create_workspace_per_backend()
        .map(|workspace| workspace.with_flags("--write . --deny .env"))
    {
        workspace.write("$TOP/outside/file", "");
        let _listener =
            std::os::unix::net::UnixListener::bind(workspace.path("host.sock")).unwrap();
        workspace.chown_to_caller(&workspace.path("host.sock"));
        workspace.run_unsandboxed("git init -q").assert_success();
        for script in [
            "cat $TOP/outside/file",
            "echo >> $TOP/outside/file",
            "touch $TOP/outside/new",
            "git config core.pager less",
            "touch .git/hooks/pre-commit",
            "perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(q(host.sock)) or exit 1'",
        ] {
            let output = workspace.run("", script);
            let hint =
                output.assert_failure().assert_stderr_contains("would allow it").report["denials"]
                    [0]["remedy"]
                    .as_str();
            let flag = hint.unwrap().trim_end_matches("would allow it").replace('"', "");
            workspace.run(&flag, script).assert_success();
        }
    }
}

#[test]
fn denials_are_not_reported_as_empty_when_they_are_unobservable() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/key", SECRET);
        for flags in ["", "--deny .env"] {
            let output = workspace.run(flags, "cat $TOP/outside/key");
            output.assert_failure().assert_that(
                output.report["denials"] != serde_json::json!([]),
                "a denial, or null",
            );
        }
        workspace.run("--deny .env", "true").assert_report_eq("denials", serde_json::json!([]));
        if workspace.backend == Backend::Landlock {
            let output = workspace.run("--deny .env", "perl -e 'socket S, 2, 1, 0 or die'");
            output.assert_failure().assert_that(
                output.report["denials"] != serde_json::json!([]),
                "a denial, or null",
            );
        }
    }
}

#[test]
fn note_stays_short_and_escaped_with_many_denials_and_control_characters() {
    for workspace in create_workspace_per_backend() {
        let script = "exec 2>/dev/null; touch \"$(printf '\\033[2J\\nforged\\377.pem')\" $(seq -f %g.pem 3000)";
        let output = workspace.run("--deny *.pem", script);
        output.assert_failure().assert_output_lacks("\x1b").assert_output_lacks("\nforged");
        output.assert_that((1..10).contains(&output.stderr.lines().count()), "a short note");
        let listed = output.report["denials"].as_array().map(Vec::len);
        output.assert_that(
            listed == Some(ravelin_proto::limits::MAX_DENIALS),
            "as many denials as fit",
        );
    }
}

#[test]
fn explain_agrees_with_what_is_enforced() {
    let flags = "--write . --read vendor --write vendor/cache --read $TOP/outside/docs --deny **/.env --deny $TOP/work/keys";
    let files = [
        "notes",
        ".env",
        "a/b/.env",
        "a/.envrc",
        "keys/id",
        "vendor/lib",
        "vendor/cache/x",
        ".git/config",
        ".git/description",
        "$TOP/outside/docs/page",
        "$TOP/outside/docs/.env",
        "$TOP/outside/key",
        "$TOP/home/.profile",
    ];
    for workspace in create_workspace_per_backend() {
        files.iter().for_each(|path| workspace.write(path, ""));
        workspace
            .run_unsandboxed(
                "git init -q; ln -s .env to-env; ln -s ../outside/key to-key; ln -s notes to-notes",
            )
            .assert_success();
        for path in
            files.iter().chain(&["to-env", "to-key", "to-notes", "a/../keys/id", "/etc/passwd"])
        {
            let script = format!(
                "test -e {path} && cat {path} > /dev/null && echo read && echo >> {path} && echo write"
            );
            let output = workspace.run(flags, &script);
            let is_quarantined = output.stderr.contains(".quarantined");
            let enforced =
                if is_quarantined { output.stdout.replace("write", "") } else { output.stdout };
            let via = workspace.backend.name();
            let explanation = CommandOutput::capture(
                &mut workspace.ravelin_command(&format!("explain --via {via} {flags} {path}")),
            );
            for access in ["read", "write"] {
                let agrees = explanation.stdout.contains(&format!("{access}: allowed"))
                    == enforced.contains(access);
                explanation.assert_that(agrees, format_args!("agreement with {enforced:?}"));
            }
        }
    }
}
