//! The `Session` handle.

use std::time::Duration;

use ravelin::{Error, ErrorCode, Outcome, Session, Via};
use ravelin_tests::workspace::Backend;
use ravelin_tests::{get_iteration_count, wait_until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{count_sleep_processes, expect_stdout, resolve_path, run_as_caller, with_script};

const SESSION_BACKENDS: &[Backend] = &[Backend::Helper, Backend::Userns];

fn get_session_name() -> String {
    format!("library-{}", std::process::id())
}

fn is_listed() -> bool {
    Session::list().unwrap().iter().any(|(_, session)| session.name == get_session_name())
}

#[test]
fn commands_share_state_and_a_timeout_terminates_only_its_command() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        let session = sandbox.env("MODE", "test").start(&get_session_name()).unwrap();
        assert_eq!(session.via(), sandbox.route());
        let expected_kind = (session.via() == Via::Helper).then_some("dev");
        assert_eq!(session.confinement().unwrap().kind.as_deref(), expected_kind);
        expect_stdout(
            with_script(session.command("sh"), "echo kept >/tmp/file; sleep 300 &").output(),
        );
        let mut slow = session.command("sleep");
        let exit = slow.arg("300").timeout(Duration::from_millis(100)).status().unwrap();
        assert_eq!(exit.outcome, Outcome::Timeout);
        wait_until("only the first is left", || count_sleep_processes() == 1);

        let joined = Session::open(&get_session_name());
        assert_eq!(
            expect_stdout(with_script(joined.command("sh"), "cat /tmp/file; echo $MODE").output()),
            "kept\ntest\n"
        );
        drop(joined);
        assert!(is_listed() && session.is_running().unwrap());
        let error = sandbox.start(session.name()).unwrap_err();
        assert_eq!(error.code(), Some(ErrorCode::SessionExists));
        session.stop().unwrap();
        assert_eq!((count_sleep_processes(), is_listed()), (0, false));
        assert!(!session.is_running().unwrap());
        for session in [session, Session::open("never-started")] {
            let error = session.command("true").status().unwrap_err();
            assert_eq!(error.code(), Some(ErrorCode::SessionGone));
            assert_eq!(session.stop().unwrap_err().code(), Some(ErrorCode::SessionGone));
        }
    });
}

#[test]
fn server_survives_writing_to_the_output_of_a_finished_command() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        let session = sandbox.start(&get_session_name()).unwrap();
        let server = "mkfifo gate; (cat gate; seq 100000; touch alive) & echo started";
        assert_eq!(expect_stdout(with_script(session.command("sh"), server).output()), "started\n");
        std::fs::write("gate", "").unwrap();
        wait_until("the server has logged", || resolve_path("alive").exists());
    });
}

#[test]
fn dropping_the_handle_terminates_the_session_unless_it_is_detached() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        let session = sandbox.start(&get_session_name()).unwrap();
        expect_stdout(with_script(session.command("sh"), "sleep 300 &").output());
        drop(session);
        wait_until("the process exits", || count_sleep_processes() == 0 && !is_listed());

        drop(sandbox.start_detached(&get_session_name()).unwrap());
        let joined = Session::open(&get_session_name());
        assert!(joined.command("true").status().unwrap().success());
        joined.stop().unwrap();
        assert!(matches!(
            sandbox.via(Via::Landlock).start(&get_session_name()),
            Err(Error::Invalid(_))
        ));
    });
}

#[test]
fn background_job_keeps_writing_after_the_process_that_started_it_has_exited() {
    const SESSION_VARIABLE: &str = "RAVELIN_TEST_SESSION";
    let start_job = |session: &Session, marker: &str| {
        let job = format!("(until test -e gate; do sleep 0.05; done; seq 100000; touch {marker})");
        with_script(session.command("sh"), &format!("{job} & echo started"))
    };
    if let Ok(name) = std::env::var(SESSION_VARIABLE) {
        let session = Session::open(&name);
        assert_eq!(expect_stdout(start_job(&session, "sync").output()), "started\n");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let output = runtime.block_on(start_job(&session, "async").output_async());
        return assert_eq!(expect_stdout(output), "started\n");
    }
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        let session = sandbox.start(&get_session_name()).unwrap();
        let mut client = std::process::Command::new("/proc/self/exe");
        client.args(["--exact", std::thread::current().name().unwrap()]);
        assert!(client.env(SESSION_VARIABLE, session.name()).output().unwrap().status.success());
        std::fs::write("gate", "").unwrap();
        wait_until("both jobs have written", || {
            resolve_path("sync").exists() && resolve_path("async").exists()
        });
    });
}

#[test]
fn many_sessions_run_from_one_event_loop_under_a_low_descriptor_limit() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        let session_count = get_iteration_count(20, 500);
        let soft_limit = 2 * session_count as u64 + 24;
        let limit = Rlimit { current: Some(soft_limit), ..getrlimit(Resource::Nofile) };
        setrlimit(Resource::Nofile, limit).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let start = |index| {
            let name = format!("{}-{index}", get_session_name());
            runtime.block_on(sandbox.start_async(&name)).unwrap()
        };
        let sessions = Vec::from_iter((0..session_count).map(start));
        ravelin::raise_descriptor_limit();
        let tasks = Vec::from_iter(sessions.iter().map(|session| {
            let command = with_script(session.command("sh"), "ulimit -n");
            runtime.spawn(async move { command.output_async().await })
        }));
        for task in tasks {
            assert_eq!(expect_stdout(runtime.block_on(task).unwrap()), format!("{soft_limit}\n"));
        }
    });
}

#[test]
fn reused_supervisor_reports_and_applies_only_what_is_its_commands_own() {
    run_as_caller(SESSION_BACKENDS, |sandbox| {
        let session = sandbox.start(&get_session_name()).unwrap();
        let run_script = |script| with_script(session.command("sh"), script).output().unwrap();
        let inspect = "pwd; umask; env; ls /proc/self/fd; grep Seccomp /proc/self/status";
        let expected = run_script(inspect).stdout;
        // Under load a supervisor may exit before it is reused, and under the broker it always does.
        for _ in 0..3 {
            let mut large = session.command("dd");
            large.args(["if=/dev/zero", "of=/dev/null", "bs=64M", "count=1"]);
            large.env("MODE", "large").umask(0o077).current_dir("/tmp");
            let large = large.output().unwrap().exit.usage;
            assert!(large.max_rss > 64 << 20);
            for _ in 0..3 {
                let output = run_script(inspect);
                assert_eq!(output.stdout, expected);
                assert!((1..48 << 20).contains(&output.exit.usage.max_rss));
            }
        }
    });
}

#[test]
fn detached_commands_are_limited_and_the_oldest_exited_one_is_replaced() {
    run_as_caller(&[Backend::Userns], |sandbox| {
        let session = sandbox.start(&get_session_name()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut sleep = with_script(session.command("sh"), "printf 0123456789; exec sleep 300");
        let first = runtime.block_on(sleep.max_output(4).spawn_detached_async()).unwrap();
        let chunk = runtime.block_on(first.follow_log_async(0)).unwrap();
        assert_eq!(
            (&chunk.bytes[..], chunk.dropped_bytes, chunk.is_complete),
            (&b"6789"[..], 6, false)
        );
        let others = Vec::from_iter((1..256).map(|_| sleep.spawn_detached().unwrap()));
        assert_eq!(sleep.spawn_detached().unwrap_err().code(), Some(ErrorCode::TryAgain));

        runtime.block_on(others[0].kill_async()).unwrap();
        assert_eq!(runtime.block_on(others[0].wait_async()).unwrap().outcome, Outcome::Signaled(9));
        assert_eq!(sleep.spawn_detached().unwrap().id(), 257);
        assert_eq!(others[0].wait().unwrap_err().code(), Some(ErrorCode::InvalidRequest));
        assert_eq!(session.list_detached().unwrap()[0].id, first.id());
        assert!(matches!(sandbox.command("true").spawn_detached(), Err(Error::Invalid(_))));
    });
}
