//! Calls whose helper or supervisor does not respond, and async calls that must not block.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;
use std::time::Duration;

use ravelin::{Child, Helper, Outcome, Sandbox, Stdio};
use ravelin_tests::workspace::Backend;
use ravelin_tests::{TEST_TIMEOUT, process, wait_until};
use rustix::process::Signal;
use tokio::runtime::{Builder, Runtime};

use crate::{ALL_BACKENDS, count_sleep_processes, run_as_caller};

fn build_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `action` on another thread, and fails the test if it hangs.
#[track_caller]
fn run_with_timeout<T: Send + 'static>(action: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(action()));
    receiver.recv_timeout(TEST_TIMEOUT / 2).unwrap()
}

/// Starts `sleep`, and sends `SIGSTOP` to its supervisor.
fn spawn_with_stopped_supervisor(sandbox: &Sandbox) -> Child {
    let mut command = sandbox.command("sleep");
    let child = command.arg("300").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let directory = std::env::current_dir().unwrap();
    let is_sleep = |process: &process::Process| {
        process.read_command_line() == "sleep 300" && process.read_link("cwd") == directory
    };
    wait_until("the command runs", || count_sleep_processes() == 1);
    process::list_processes().find(is_sleep).unwrap().parent().unwrap().send_signal(Signal::STOP);
    child
}

#[test]
fn sync_and_async_waits_enforce_the_timeout_of_a_stopped_supervisor() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        sandbox.timeout(Duration::from_secs(2));
        let mut child = spawn_with_stopped_supervisor(sandbox);
        assert_eq!(run_with_timeout(move || child.wait()).unwrap().outcome, Outcome::Timeout);
        assert_eq!(count_sleep_processes(), 0);

        let child = spawn_with_stopped_supervisor(sandbox);
        let output = run_with_timeout(|| build_runtime().block_on(child.wait_with_output_async()));
        assert_eq!(output.unwrap().exit.outcome, Outcome::Timeout);
        assert_eq!(count_sleep_processes(), 0);
    });
}

#[test]
fn dropping_a_child_in_a_runtime_kills_it_although_its_supervisor_is_stopped() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let child = spawn_with_stopped_supervisor(sandbox);
        run_with_timeout(|| build_runtime().block_on(async { drop(child) }));
        wait_until("the command is killed", || count_sleep_processes() == 0);
    });
}

#[test]
fn full_listen_backlog_blocks_neither_the_executor_nor_a_timeout() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let listener = UnixListener::bind(&socket).unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let _queued = UnixStream::connect(&socket).unwrap();
    run_with_timeout(move || {
        let helper = Helper::at(socket);
        let mut command = Sandbox::new().helper(&helper).command("true");
        command.timeout(Duration::from_millis(1));
        assert_eq!(command.output().unwrap().exit.outcome, Outcome::Timeout);
        build_runtime().block_on(async {
            tokio::select! {
                biased;
                status = helper.status_async() => panic!("{status:?}"),
                exit = command.status_async() => assert_eq!(exit.unwrap().outcome, Outcome::Timeout),
            }
        });
    });
}

/// Returns how many bytes this thread has read.
fn get_thread_read_bytes() -> usize {
    let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
    counters.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

#[test]
fn git_scan_does_not_run_on_the_executor() {
    run_as_caller(&[Backend::Helper, Backend::Userns], |sandbox| {
        let config = "# padding\n".repeat(10_000);
        fs::create_dir(".git").unwrap();
        fs::write(".git/config", &config).unwrap();
        let initial_bytes = get_thread_read_bytes();
        build_runtime().block_on(async {
            assert!(sandbox.command("true").status_async().await.unwrap().success());
            if sandbox.route() == ravelin::Via::Helper {
                drop(sandbox.start_async("git-scan").await.unwrap());
            }
        });
        assert!(get_thread_read_bytes() - initial_bytes < config.len());

        assert!(sandbox.command("true").status().unwrap().success());
        assert!(get_thread_read_bytes() - initial_bytes >= config.len());
    });
}
