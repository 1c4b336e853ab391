//! `--config` with Ravelin's own keys.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_workspace_per_backend};

const RULES: &str =
    "write = ['.']\nread = '~/docs/'\ndeny = ['.env']\ntimeout = '1 min'\n[env]\nMODE = 'file'\n";

#[test]
fn file_is_enforced_and_flags_add_to_it() {
    for workspace in create_workspace_per_backend()
        .map(|workspace| workspace.with_flags("--config $TOP/outside/rules.toml"))
    {
        workspace
            .write("$TOP/outside/rules.toml", &format!("\u{feff}{}", RULES.replace('\n', "\r\n")));
        workspace.write("$TOP/home/docs/page", "page");
        workspace.write(".env", SECRET);
        workspace
            .run("", "cp $TOP/home/docs/page .; cat page; echo $MODE")
            .assert_stdout_eq("pagefile");
        workspace
            .run("", "cat .env || touch $TOP/home/docs/new")
            .assert_failure()
            .assert_output_lacks(SECRET);
        workspace
            .run("--env MODE=flag --deny page", "! cat page && ! cat .env && echo $MODE")
            .assert_stdout_eq("flag");
        workspace.run("--timeout 100ms", "sleep 300").assert_exit_code(124);
    }
}

#[test]
fn file_with_no_path_grants_no_workspace() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("rules.toml", "");
    workspace.run("--config rules.toml", "cat $TOP/work/rules.toml").assert_failure();
}

#[test]
fn invalid_file_is_reported_with_its_path_and_error() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("rules.toml", "\n\"deny\\u001b[2J\" = 1");
    workspace
        .run("--config rules.toml", "true")
        .assert_rejected("rules.toml")
        .assert_stderr_contains("no such key")
        .assert_output_lacks("\x1b");
    std::fs::write(workspace.path("rules.toml"), b"\xff\xfer\0").unwrap();
    workspace.run("--config rules.toml", "true").assert_rejected("UTF-8");
    workspace.run("--config /dev/zero", "true").assert_rejected("over the limit");
    workspace.run("--config none.toml", "true").assert_rejected("none.toml");
}

const MOLTIS_TABLE: &str = "[tools.exec.sandbox]\nbackend = 'restricted-host'\n";

#[test]
fn file_cannot_select_a_direct_backend_or_best_effort_where_the_helper_is_in_use() {
    let workspace = Workspace::new(Backend::Helper);
    let build_command = |flags: &str| {
        let options = "--config $TOP/home/rules.toml --write . --report $TOP/reports/run";
        workspace.ravelin_command(&format!("run {options} {flags} -- touch ran"))
    };
    for (setting, flag, backend) in [
        ("via = 'userns'", "--via userns", "userns"),
        ("via = ' Landlock'", "--via landlock", "landlock"),
        ("best-effort = 'TRUE'", "--best-effort", "helper"),
    ] {
        for table in ["", MOLTIS_TABLE] {
            workspace.write("$TOP/home/rules.toml", &format!("{setting}\n{table}"));
            CommandOutput::capture(&mut build_command(""))
                .assert_rejected(flag)
                .assert_report_eq("via", "helper");
            // A helper that does not respond is still in use.
            CommandOutput::capture(build_command("").env("RAVELIN_SOCKET", workspace.path("none")))
                .assert_rejected(flag);
            for subcommand in ["start denied", "explain ."] {
                let arguments = format!("{subcommand} --config $TOP/home/rules.toml");
                CommandOutput::capture(&mut workspace.ravelin_command(&arguments))
                    .assert_rejected(flag);
            }
            assert!(!workspace.exists("ran"));
        }
        workspace.write("$TOP/home/rules.toml", setting);
        CommandOutput::capture(&mut build_command(flag))
            .assert_success()
            .assert_report_eq("via", backend);
        std::fs::remove_file(workspace.path("ran")).unwrap();
    }
    // One flag does not unlock the other key.
    workspace.write("$TOP/home/rules.toml", "via = 'userns'\nbest_effort = true");
    CommandOutput::capture(&mut build_command("--via userns")).assert_rejected("--best-effort");
}

#[test]
fn file_selects_the_backend_only_if_no_helper_is_installed_or_listening() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("rules.toml", "via = 'landlock'\nbest_effort = true");
    let run_after = |setup: &str| {
        let hide = "for path in /run /usr/sbin /usr/local/sbin; do mount -t tmpfs none $path; done";
        let script = format!("{hide}; {setup}; exec $0 run --config rules.toml --report - -- true");
        let mut unshare = workspace.command("unshare");
        unshare
            .args(["-Urm", "sh", "-ec", &script])
            .arg(ravelin_tests::get_program_path("ravelin"));
        CommandOutput::capture(unshare.env("RAVELIN_SOCKET", ""))
    };
    let output = run_after(":");
    output
        .assert_success()
        .assert_that(output.stdout.contains(r#""via":"landlock""#), "the file's backend");
    for setup in ["touch /usr/local/sbin/ravelin-helper", "touch /run/ravelin.sock"] {
        run_after(setup).assert_rejected("--via landlock");
    }
}

#[test]
fn tmp_size_key_sets_the_size_of_tmp() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("rules.toml", "tmp_size = '8 MiB'");
    workspace
        .run("--config rules.toml", "echo $(($(stat -f -c '%b * %S' /tmp)))")
        .assert_stdout_eq("8388608");
}
