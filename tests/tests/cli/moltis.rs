//! `--config` with a Moltis file: its restricted-host backend and its proposed path rules.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_workspaces};

/// Creates workspaces whose runs read a Moltis file with `keys` in its sandbox table.
fn create_moltis_workspaces(keys: &str) -> impl Iterator<Item = Workspace> {
    create_workspaces(&[Backend::Landlock, Backend::Userns]).map(move |workspace| {
        let other_tables = "[server]\nport = 1\n[env]\nAPI_KEY = 'dummy-secret'\n";
        let file = format!(
            "{other_tables}[tools.exec.sandbox]\nmode = 'all'\nbackend = 'restricted-host'\n{keys}"
        );
        workspace.write("$TOP/home/moltis.toml", &file);
        workspace.write("$TOP/outside/key", SECRET);
        workspace.write("$TOP/outside/notes", "notes");
        workspace.with_flags("--config $TOP/home/moltis.toml")
    })
}

/// Other tests' processes count against the caller's `ulimit -u` too.
const HIGH_PID_LIMIT: &str = "resource_limits.pids_max = 9999\n";

#[test]
fn without_path_keys_behavior_matches_restricted_host() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for workspace in create_moltis_workspaces("") {
        let output = CommandOutput::capture(
            workspace.sandbox_command("").arg("env").env("TERM", "xterm").env("TOKEN", SECRET),
        );
        let mut variables = Vec::from_iter(output.assert_success().stdout.lines());
        variables.sort_unstable();
        assert_eq!(variables, ["HOME=/tmp", "LANG=C.UTF-8", "PATH=/usr/local/bin:/usr/bin:/bin"]);
        let limits = "exec bash -c 'for limit in u n t v; do ulimit -$limit; done'";
        workspace.run("", limits).assert_stdout_eq("256\n1024\n300\n524288");
        let port = server.local_addr().unwrap().port();
        workspace.run("", &format!("exec bash -c ': </dev/tcp/127.0.0.1/{port}'")).assert_success();
        workspace
            .run("--env LANG=C", "echo $LANG; exec cp ../outside/key ../home/copy")
            .assert_stdout_eq("C");
        assert_eq!(workspace.read("$TOP/home/copy"), SECRET);
    }
}

#[test]
fn resource_limits_become_rlimits() {
    for workspace in create_moltis_workspaces(
        "resource_limits = { memory_limit = '1G', cpu_quota = 1.5, pids_max = 9999 }",
    ) {
        workspace
            .run("", "bash -c 'echo $(ulimit -u) $(ulimit -t) $(ulimit -v)'")
            .assert_stdout_eq("9999 120 1048576");
    }
}

#[test]
fn allow_paths_grant_only_those_paths_and_a_working_shell() {
    for workspace in
        create_moltis_workspaces(&format!("{HIGH_PID_LIMIT}fs_allow_paths = ['$TOP/work/']"))
    {
        workspace
            .run("", "mkdir a; echo 1 >a/b 2>/dev/null; mv a/b c; cat c | tr 1 2")
            .assert_stdout_eq("2");
        workspace.run("", "cat $TOP/outside/key").assert_exit_code(1).assert_output_lacks(SECRET);
        workspace.run("", "touch $TOP/outside/new").assert_exit_code(1);
    }
}

#[test]
fn etc_is_a_read_only_mount_on_the_helper_backend() {
    for workspace in create_workspaces(&[Backend::Helper]) {
        let file = "[sandbox]\nbackend = 'restricted-host'\nfs_allow_paths = ['$TOP/work']\n";
        workspace.write("moltis.toml", &format!("{file}{HIGH_PID_LIMIT}"));
        let output = workspace.run("--config moltis.toml", "cat /etc/passwd; touch /etc/new");
        output
            .assert_failure()
            .assert_stderr_contains("Read-only file system")
            .assert_that(output.stdout.contains("root:"), "the users");
    }
}

#[test]
fn deny_paths_alone_grant_everything_else() {
    for workspace in
        create_moltis_workspaces(&format!("{HIGH_PID_LIMIT}fs_deny_paths = ['$TOP/outside/key']"))
    {
        workspace
            .run("", "cat $TOP/outside/key")
            .assert_exit_code(1)
            .assert_stderr_contains("Permission denied")
            .assert_output_lacks(SECRET);
        workspace
            .run("", "cp $TOP/outside/notes $TOP/outside/new; cat $TOP/outside/new")
            .assert_stdout_eq("notes");
    }
}

#[test]
fn deny_overrides_allow_for_indirect_access() {
    for workspace in create_moltis_workspaces(&format!(
        "{HIGH_PID_LIMIT}fs_allow_paths = ['$TOP']\nfs_deny_paths = ['$TOP/outside/key']"
    )) {
        let library = r#"#include <fcntl.h>
            #include <stdio.h>
            #include <unistd.h>
            __attribute__((constructor)) void f(void) {
                if (open("$TOP/outside/key", O_RDONLY) < 0) { perror("open"); _exit(1); }
            }"#;
        workspace.write("preload.c", library);
        workspace.run_unsandboxed("cc -shared -fPIC preload.c -o preload.so").assert_success();
        for attempt in [
            "cat ../outside/k*",
            "c=ca; ${c}t $(echo ../outside/yek | sed s/yek/key/)",
            "ln -s ../outside/key link; cat link",
            "cat /proc/self/cwd/../outside/key",
            "LD_PRELOAD=./preload.so cat ../outside/notes",
        ] {
            workspace
                .run("", attempt)
                .assert_exit_code(1)
                .assert_stderr_contains("Permission denied")
                .assert_output_lacks(SECRET);
        }
        workspace.run("", "cat ../outside/notes").assert_stdout_eq("notes");
    }
}

#[test]
fn denied_database_includes_its_journal_files() {
    for workspace in create_moltis_workspaces("fs_deny_paths = ['$TOP/outside/moltis.db']") {
        for name in
            ["", "-wal", "-shm", "-journal"].map(|suffix| format!("$TOP/outside/moltis.db{suffix}"))
        {
            workspace.write(&name, SECRET);
            workspace
                .run("", &format!("exec cat {name}"))
                .assert_exit_code(1)
                .assert_output_lacks(SECRET);
        }
    }
}

#[test]
fn misspelled_or_misplaced_path_key_runs_nothing() {
    for (keys, cause) in [
        ("fs_deny_path = ['/srv']", "fs_deny_path"),
        ("[tools.exec]\nfs_allow_paths = ['/srv']", "fs_allow_paths"),
    ] {
        for workspace in create_moltis_workspaces(keys) {
            workspace
                .run("", "touch ran")
                .assert_rejected(cause)
                .assert_report_eq("outcome", "refused");
            assert!(!workspace.exists("ran"));
        }
    }
}

#[test]
fn deny_globs_of_the_exec_table_are_enforced() {
    let denies = "['$TOP/outside/**', '**/.env*', '$TOP/work/*.key', '$TOP/work/a*z']";
    for workspace in
        create_moltis_workspaces(&format!("{HIGH_PID_LIMIT}[tools.exec]\nfs_deny_paths = {denies}"))
    {
        for name in ["$TOP/outside/key", "app/.env.local", "top.key", "x/y/deep.key", "ab/c/yz"] {
            workspace.write(name, SECRET);
            workspace
                .run("", &format!("cat {name}"))
                .assert_exit_code(1)
                .assert_output_lacks(SECRET);
        }
        workspace.run("", "echo allowed >x/y/file; cat x/y/file").assert_stdout_eq("allowed");
    }
}

#[test]
fn empty_allow_list_is_no_restriction() {
    for workspace in create_moltis_workspaces(&format!("{HIGH_PID_LIMIT}fs_allow_paths = []")) {
        workspace.run("", "cp ../outside/notes .; cat notes").assert_stdout_eq("notes");
    }
}

#[test]
fn missing_allowed_path_is_skipped_and_the_list_still_restricts() {
    for workspace in create_moltis_workspaces(&format!(
        "{HIGH_PID_LIMIT}fs_allow_paths = ['$TOP/none', '${{UNSET}}/a']"
    )) {
        workspace.run("", "cat $TOP/outside/key").assert_exit_code(1).assert_output_lacks(SECRET);
        workspace.mkdir("$TOP/none");
        workspace.run("", "touch $TOP/none/file").assert_success();
    }
}

#[test]
fn auto_backend_tools_policy_and_variables_are_read() {
    let workspace = Workspace::new(Backend::Userns).with_flags("--config $TOP/home/moltis.toml");
    workspace.write("$TOP/outside/key", SECRET);
    workspace.write("key", SECRET);
    for backend in ["backend = 'auto'", ""] {
        let file = format!(
            "[env]\nDENIED = '$TOP/work/key'\nPROJECT = '$TOP/outside'
            [tools.exec]\nfs_deny_paths = ['${{DENIED}}']
            [tools.exec.sandbox]\n{backend}\nfs_allow_paths = ['${{PROJECT}}']
            resource_limits.pids_max = ${{PIDS}}
            [tools.exec.sandbox.tools_policy]\nallow = ['exec']\ndeny = ['browser']"
        );
        workspace.write("$TOP/home/moltis.toml", &file);
        let mut command = workspace.sandbox_command("");
        command.env("PROJECT", workspace.path(".")).env("PIDS", "9999");
        let script = "touch file && ! cat key && ! cat ../outside/key && ulimit -u";
        CommandOutput::capture(command.args(["bash", "-c", script])).assert_stdout_eq("9999");
    }
    workspace.write("$TOP/home/moltis.toml", "[tools.exec]\nfs_deny_paths = ['/srv/a${UNSET}']");
    workspace.run("", "true").assert_rejected("${UNSET}");
}

#[test]
fn no_network_and_blocked_network_are_enforced() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let script = format!("bash -c ': </dev/tcp/127.0.0.1/{}'", server.local_addr().unwrap().port());
    for (key, expected_code) in
        [("no_network = true", 1), ("network = 'blocked'", 1), ("no_network = false", 0)]
    {
        for workspace in create_moltis_workspaces(&format!("{HIGH_PID_LIMIT}{key}")) {
            workspace.run("", &script).assert_exit_code(expected_code);
        }
    }
    for workspace in
        create_moltis_workspaces(&format!("{HIGH_PID_LIMIT}trusted_domains = ['example.com']"))
    {
        workspace
            .run("", "true")
            .assert_success()
            .assert_stderr_contains("trusted_domains is not enforced");
    }
}

#[test]
fn workspace_mount_restricts_the_data_directory_and_the_working_directory() {
    for allowed in ["[]", "['$TOP/work', '$TOP/home', '$TOP/outside']"] {
        for (mount, read_code, write_code) in [("ro", 0, 1), ("none", 1, 1), ("rw", 0, 0)] {
            let keys =
                format!("{HIGH_PID_LIMIT}fs_allow_paths = {allowed}\nworkspace_mount = '{mount}'");
            for workspace in create_moltis_workspaces(&keys) {
                workspace.write("$TOP/home/.moltis/SOUL.md", "");
                workspace.run("", "cat $TOP/home/.moltis/SOUL.md").assert_exit_code(read_code);
                workspace.run("", "touch $TOP/home/.moltis/new").assert_exit_code(write_code);
                workspace.run("", "touch new").assert_exit_code(write_code);
                workspace.run("", "ls . >$TOP/outside/listing").assert_success();
            }
        }
    }
    for workspace in create_moltis_workspaces(&format!(
        "{HIGH_PID_LIMIT}fs_allow_paths = ['$TOP/work']\nworkspace_mount = 'ro'"
    )) {
        workspace.write("$TOP/home/.moltis/moltis.db", SECRET);
        workspace
            .run("", "cat $TOP/home/.moltis/moltis.db")
            .assert_exit_code(1)
            .assert_output_lacks(SECRET);
    }
}
