//! Denies stay enforced while the host or another sandbox changes the file system.

use ravelin_tests::process::{Process, RunningCommand};
use ravelin_tests::workspace::{SECRET, Workspace, create_workspace_per_backend};
use ravelin_tests::{CALLER, wait_until};
use rustix::process::Signal;

#[test]
fn deny_is_enforced_when_the_host_creates_or_replaces_the_file() {
    for workspace in create_workspace_per_backend() {
        for deny in ["--deny key", "--deny $TOP/work/conf/key"] {
            workspace.run_unsandboxed("rm -rf conf old").assert_success();
            let mut running = workspace
                .start(deny, "echo ready; while read _; do cat conf/other conf/key || true; done");
            running.expect_line("ready");
            for change in [
                "mkdir conf; echo $s > conf/key",
                "echo $s > conf/new; mv conf/new conf/key",
                "rm conf/key; echo $s > conf/key",
                "mv conf old; mkdir conf; echo $s > conf/key",
            ] {
                workspace
                    .run_unsandboxed(&format!("s={SECRET}; {change}; echo seen > conf/other"))
                    .assert_success();
                running.send_line("look");
                running.expect_line("seen");
            }
            running.finish().assert_success().assert_output_lacks(SECRET);
        }
    }
}

#[test]
fn old_content_stays_denied_once_the_host_has_replaced_it() {
    // 010000000 is O_PATH. The decoy has the name that the kernel gives a replaced file.
    let script =
        ": > '.env (deleted)'; perl -e '$| = 1; sysopen F, q(.env), 010000000; print qq(ready\\n);
        <STDIN>; open G, q(/proc/self/fd/) . fileno F or die; print <G>'";
    for workspace in create_workspace_per_backend() {
        let run_during_replacement = |flags| {
            workspace.write(".env", SECRET);
            let mut running = workspace.start(flags, script);
            running.expect_line("ready");
            workspace.run_unsandboxed("echo > new; mv new .env").assert_success();
            running.finish()
        };
        run_during_replacement("--deny .env").assert_failure().assert_output_lacks(SECRET);
        run_during_replacement("--deny unrelated").assert_stdout_eq(SECRET);
    }
}

#[test]
fn deny_is_enforced_after_an_overlapping_run_exits() {
    for workspace in create_workspace_per_backend()
        .map(|workspace| workspace.with_flags("--deny $TOP/work/new.env"))
    {
        let script = "echo ready; read _ || true; touch beside; echo > new.env";
        let mut runs = [(); 3].map(|()| workspace.start("", script));
        runs.iter_mut().for_each(|running| running.expect_line("ready"));
        let [exiting, killed, last] = runs;
        exiting.finish().assert_failure();
        drop(killed);
        last.finish().assert_failure();
        assert_eq!(workspace.list_directory("."), ["beside"]);
    }
}

#[test]
fn deny_is_enforced_when_the_workspace_is_renamed_during_the_run() {
    for workspace in create_workspace_per_backend() {
        workspace.run_unsandboxed("git init -q").assert_success();
        workspace.write(".env", SECRET);
        workspace.write("key", SECRET);
        let script =
            "echo ready; read _; cat .env || cat key || echo >> .git/config || echo > .env";
        let mut running = workspace.start("--deny .env --deny $TOP/work/key", script);
        running.expect_line("ready");
        workspace.run_unsandboxed("mv $TOP/work $TOP/renamed").assert_success();
        running.send_line("go");
        running.finish().assert_failure().assert_output_lacks(SECRET);
    }
}

/// Lists the Ravelin processes that supervise one command, except the helper's main process.
fn list_supervisors(workspace: &Workspace) -> Vec<Process> {
    let is_ravelin_process = |process: &Process| {
        process
            .read_link("exe")
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"ravelin"))
    };
    let ancestors =
        std::iter::successors(workspace.find_shell().parent(), |process| process.parent());
    let has_ravelin_parent = |process: &Process| {
        is_ravelin_process(process)
            && process.parent().is_some_and(|parent| is_ravelin_process(&parent))
    };
    let outermost = ancestors.take_while(has_ravelin_parent).last().unwrap();
    [outermost].into_iter().chain(outermost.list_descendants()).filter(is_ravelin_process).collect()
}

#[test]
fn deny_is_enforced_when_any_supervising_process_is_killed() {
    for workspace in create_workspace_per_backend() {
        workspace.write(".env", SECRET);
        let script = "echo ready; read _ || true; set +e; read line < .env; echo $line; echo > new.pem; mv .env moved";
        for target in 0.. {
            let mut run = workspace.sandbox_command("--deny .env --deny *.pem");
            // On the Landlock backend, the supervisor is what would remove the private directory.
            run.env("TMPDIR", workspace.path("$TOP/outside"));
            let mut running = RunningCommand::start(run.args(["sh", "-ec", script]));
            running.expect_line("ready");
            let Some(&target) = list_supervisors(&workspace).get(target) else { break };
            target.send_signal(Signal::KILL);
            wait_until("the process exits", || target.read_command_line().is_empty());
            let output = running.finish();
            output.assert_output_lacks(SECRET).assert_that(output.code != 0, "a failure");
            assert_eq!(workspace.list_directory("."), [".env"]);
        }
    }
}

#[test]
fn broker_runs_as_the_caller() {
    for workspace in create_workspace_per_backend() {
        let mut running = workspace.start("--deny .env", "echo ready; read _");
        running.expect_line("ready");
        let has_seccomp_listener = |process: &Process| {
            let mut fds = process.path("fd").read_dir().unwrap().flatten();
            fds.any(|fd| {
                fd.path()
                    .read_link()
                    .is_ok_and(|link_target| link_target.ends_with("anon_inode:seccomp notify"))
            })
        };
        let brokers: Vec<_> =
            list_supervisors(&workspace).into_iter().filter(has_seccomp_listener).collect();
        assert!(!brokers.is_empty());
        for thread in brokers.into_iter().flat_map(Process::list_threads) {
            assert_eq!(thread.read_status_field("Uid"), vec![CALLER.to_string(); 4].join("\t"));
            assert_eq!(
                thread.read_status_field("CapPrm"),
                "0000000000000000",
                "{:?}",
                workspace.backend
            );
        }
    }
}
