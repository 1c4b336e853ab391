//! The library in a large, threaded host program, and the codes of its errors.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::{env, fs, thread};

use ravelin::ErrorCode;
use ravelin_tests::workspace::Backend;

use crate::{ALL_BACKENDS, run_as_caller, script_command};

#[test]
fn reported_memory_is_the_commands_and_not_the_callers() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let ballast = std::hint::black_box(vec![1_u8; 300 << 20]);
        let usage = script_command(sandbox, "true").status().unwrap().usage;
        assert!(usage.max_rss < 100 << 20, "{usage:?} with {} bytes in the caller", ballast.len());
    });
}

#[test]
#[allow(unsafe_code)]
fn direct_backends_do_not_fork_the_caller() {
    static FORK_COUNT: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count_fork() {
        FORK_COUNT.fetch_add(1, Ordering::Relaxed);
    }
    run_as_caller(&[Backend::Userns, Backend::Landlock], |sandbox| {
        // SAFETY: the handler only updates an atomic.
        unsafe { libc::pthread_atfork(Some(count_fork), None, None) };
        assert!(script_command(sandbox, "true").status().unwrap().success());
        assert_eq!(FORK_COUNT.load(Ordering::Relaxed), 0);
    });
}

#[test]
#[allow(unsafe_code)]
fn supervisor_works_after_a_shared_library_starts_a_thread() {
    const SOURCE: &str = "
        #include <pthread.h>
        #include <unistd.h>
        static void *wait_for_signals(void *argument) { for (;;) pause(); }
        __attribute__((constructor)) static void start_thread(void) {
            pthread_t thread;
            pthread_create(&thread, 0, wait_for_signals, 0);
        }";
    run_as_caller(&[Backend::Userns, Backend::Landlock], |sandbox| {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("thread.c"), SOURCE).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-pthread", "-o", "thread.so", "thread.c"]);
        assert!(compiler.current_dir(&directory).status().unwrap().success());
        // SAFETY: this process runs only this test, and no other thread reads the environment.
        unsafe { env::set_var("LD_PRELOAD", directory.path().join("thread.so")) };
        let (sender, receiver) = mpsc::channel();
        let sandbox = sandbox.clone();
        // The other thread races with the supervisor for SIGCHLD, so one run may pass by chance.
        thread::spawn(move || {
            let run = |_| script_command(&sandbox, "sleep .1; exit 7").status().unwrap().code();
            sender.send([(); 5].map(run))
        });
        assert_eq!(receiver.recv_timeout(ravelin_tests::TEST_TIMEOUT), Ok([7; 5]));
    });
}

#[test]
fn error_code_distinguishes_the_causes_of_a_rejection() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let get_code = |sandbox: &ravelin::Sandbox| {
            script_command(sandbox, "true").status().unwrap_err().code()
        };
        assert_eq!(
            get_code(sandbox.clone().read("/no/such/path")),
            Some(ErrorCode::InvalidRequest)
        );
        let expected = if sandbox.route() == ravelin::Via::Helper {
            ErrorCode::ExceedsPolicy
        } else {
            ErrorCode::Unsupported
        };
        assert_eq!(get_code(sandbox.clone().secret("ABSENT")), Some(expected));
    });
}
