//! A single command per sandbox, on every backend.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::thread;
use std::time::Duration;

use ravelin::{Error, Outcome, Sandbox, Stdio};
use ravelin_tests::process::Process;
use ravelin_tests::wait_until;
use rustix::fs::Mode;

use crate::{
    ALL_BACKENDS, count_sleep_processes, expect_stdout, resolve_path, run_as_caller, script_command,
};

#[test]
fn outcome_is_typed() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        fs::write("plain", "").unwrap();
        for (command, outcome, code) in [
            (script_command(sandbox, "exit 125"), Outcome::Exited(125), 125),
            (script_command(sandbox, "kill -TERM $$"), Outcome::Signaled(15), 143),
            (sandbox.command("no-such-program"), Outcome::ExecFailed(libc::ENOENT), 127),
            (sandbox.command("./plain"), Outcome::ExecFailed(libc::EACCES), 126),
        ] {
            let exit = command.status().unwrap();
            assert_eq!((exit.code(), exit.via, exit.outcome), (code, sandbox.route(), outcome));
        }
    });
}

#[test]
fn errors_are_typed_and_run_nothing() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let error = |change: fn(&mut Sandbox) -> &mut Sandbox| {
            script_command(change(&mut sandbox.clone()), "touch ran").status().unwrap_err()
        };
        assert!(matches!(error(|rules| rules.read("missing")), Error::Refused(_)));
        assert!(matches!(error(|rules| rules.current_dir("../outside/none")), Error::Refused(_)));
        assert!(matches!(error(|rules| rules.net("http://a.test/")), Error::Invalid(_)));
        assert!(matches!(error(|rules| rules.deny("!keep")), Error::Invalid(_)));
        assert!(matches!(error(|rules| rules.env("A=B", "")), Error::Invalid(_)));
        assert!(matches!(error(|rules| rules.env("A", "\0")), Error::Invalid(_)));
        assert!(matches!(error(|rules| rules.cpus(f64::NAN)), Error::Invalid(_)));
        assert!(!resolve_path("ran").exists());
    });
}

#[test]
fn arguments_variables_directory_and_umask_are_passed_unchanged() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        fs::create_dir("sub").unwrap();
        rustix::process::umask(Mode::from_raw_mode(0o027));
        let mut command = script_command(
            sandbox.env("A", "1").env("B", "1"),
            r#"echo $A $B ${PWD##*/} $(umask) $# "$0""#,
        );
        command.env("B", "2").current_dir("sub").arg(OsStr::from_bytes(b"a \xff"));
        let output = command.args(vec!["0123456789"; 50_000]).output().unwrap();
        assert_eq!(output.stdout, b"1 2 sub 0027 50000 a \xff\n");
    });
}

#[test]
fn streams_may_be_pipes_or_files() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let mut command = script_command(sandbox, "read word; echo $word; echo log >&2; cat");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(File::create("../outside/log").unwrap()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        writeln!(child.stdin.as_ref().unwrap(), "hello").unwrap();
        assert_eq!(lines.next().unwrap().unwrap(), "hello");
        assert!(child.try_wait().unwrap().is_none());
        assert!(child.wait().unwrap().success() && child.wait().unwrap().success());
        assert!(lines.next().is_none());
        assert_eq!(fs::read_to_string("../outside/log").unwrap(), "log\n");
    });
}

#[test]
fn output_is_complete_below_its_limit_and_truncated_above() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let expected = String::from_iter((1..=200_000).map(|number| format!("{number}\n")));
        let mut command = script_command(sandbox, "seq 200000 >&2; seq 200000; echo end");
        let output = command.max_output(expected.len()).output().unwrap();
        assert!(output.exit.success());
        assert!(output.stdout == expected.as_bytes() && output.stdout_truncated);
        assert!(output.stderr == expected.as_bytes() && !output.stderr_truncated);
    });
}

#[test]
fn timeout_keeps_partial_output() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let command =
            script_command(sandbox.timeout(Duration::from_secs(2)), "echo early; sleep 300");
        let output = command.output().unwrap();
        assert_eq!((output.exit.outcome, &output.stdout[..]), (Outcome::Timeout, &b"early\n"[..]));
    });
}

#[test]
fn kill_and_drop_terminate_the_process_tree() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let command = script_command(sandbox, "setsid sleep 300 & sleep 300");
        let mut child = command.spawn().unwrap();
        wait_until("both run", || count_sleep_processes() == 2);
        child.kill().unwrap();
        assert_eq!(
            (child.wait().unwrap().outcome, count_sleep_processes()),
            (Outcome::Signaled(9), 0)
        );
        child.kill().unwrap();

        let child = command.spawn().unwrap();
        wait_until("both run", || count_sleep_processes() == 2);
        drop(child);
        wait_until("both exit", || count_sleep_processes() == 0);
    });
}

#[test]
fn terminal_accepts_input_and_resizes() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let mut command = script_command(
            sandbox,
            "stty -echo; echo; read word; echo $word $(stty size); exec sleep 300",
        );
        let mut child = command.terminal(24, 80).spawn().unwrap();
        let terminal = child.terminal.take().unwrap();
        let mut screen = BufReader::new(&terminal);
        screen.read_line(&mut String::new()).unwrap();
        terminal.resize(50, 132).unwrap();
        (&terminal).write_all(b"hello\r").unwrap();
        wait_until("the command sleeps", || count_sleep_processes() == 1);
        (&terminal).write_all(b"\x03").unwrap();
        let mut shown = String::new();
        screen.read_to_string(&mut shown).unwrap();
        assert_eq!(
            (&*shown, child.wait().unwrap().outcome),
            ("hello 50 132\r\n", Outcome::Signaled(2))
        );
    });
}

#[test]
fn command_outlives_the_thread_that_spawned_it() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let mut command = sandbox.command("cat");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let child = thread::spawn(move || command.spawn()).join().unwrap().unwrap();
        write!(child.stdin.as_ref().unwrap(), "alive").unwrap();
        assert_eq!(expect_stdout(child.wait_with_output()), "alive");
    });
}

#[test]
fn many_threads_get_their_own_results_and_leave_nothing_open() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let current_process = Process(rustix::process::getpid());
        let before = current_process.count_fds();
        let shared = std::mem::take(sandbox);
        thread::scope(|scope| {
            for thread in 0..8 {
                let sandbox = &shared;
                scope.spawn(move || {
                    for token in (0..10).map(|round| format!("{thread}-{round}")) {
                        assert_eq!(
                            expect_stdout(sandbox.command("printf").arg(&token).output()),
                            token
                        );
                    }
                });
            }
        });
        drop(shared);
        assert_eq!(
            (current_process.count_fds(), current_process.list_descendants()),
            (before, vec![])
        );
    });
}

#[test]
fn debug_output_has_no_variables_value() {
    let mut command = Sandbox::new().env("TOKEN", "dummy-secret").command("true");
    let debug_output = format!("{:?}", command.env("OTHER", "dummy-secret"));
    assert!(
        debug_output.contains("TOKEN")
            && debug_output.contains("OTHER")
            && !debug_output.contains("dummy-secret")
    );
}
