//! The same calls on a tokio runtime with one thread, which any blocking wait would stall.

use std::time::Duration;

use ravelin::{Helper, Outcome, Stdio};
use ravelin_tests::wait_until;
use ravelin_tests::workspace::Backend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{ALL_BACKENDS, count_sleep_processes, expect_stdout, run_as_caller, script_command};

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

#[test]
fn commands_that_wait_for_each_other_both_finish() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        expect_stdout(sandbox.command("mkfifo").arg("pipe").output());
        let reader = script_command(sandbox, "cat pipe");
        let mut writer = script_command(sandbox, "echo $# >pipe");
        // Exceeds the socket buffer, so that sending also has to wait.
        writer.args(vec!["0123456789"; 60_001]);
        block_on(async {
            let reader = tokio::spawn(async move { reader.output_async().await });
            let writer = tokio::spawn(async move { writer.status_async().await });
            assert_eq!(expect_stdout(reader.await.unwrap()), "60000\n");
            assert!(writer.await.unwrap().unwrap().success());
        });
    });
}

#[test]
fn dropping_a_run_kills_its_command_but_dropping_a_wait_does_not() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let command = script_command(sandbox, "exec sleep 300");
        let started = || async {
            while count_sleep_processes() == 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        block_on(async {
            tokio::select! {
                output = command.output_async() => panic!("{output:?}"),
                () = started() => {}
            }
            wait_until("the process exits", || count_sleep_processes() == 0);

            let mut child = command.spawn_async().await.unwrap();
            tokio::select! {
                exit = child.wait_async() => panic!("{exit:?}"),
                () = started() => {}
            }
            child.signal(libc::SIGTERM).unwrap();
            assert_eq!(child.wait_async().await.unwrap().outcome, Outcome::Signaled(15));
        });
    });
}

#[test]
fn terminal_is_read_and_written_without_blocking() {
    run_as_caller(ALL_BACKENDS, |sandbox| {
        let mut command = script_command(sandbox, "read code; exit $code");
        block_on(async {
            let child = command.terminal(24, 80).stderr(Stdio::null()).spawn_async().await.unwrap();
            let (mut screen, mut keys) = child.terminal.as_ref().unwrap().split_async().unwrap();
            keys.write_all(b"7").await.unwrap();
            assert_eq!(screen.read_u8().await.unwrap(), b'7');
            keys.write_all(b"\r").await.unwrap();
            assert_eq!(child.wait_with_output_async().await.unwrap().exit.code(), 7);
        });
    });
}

#[test]
fn helper_requests_and_sessions_work_asynchronously() {
    run_as_caller(&[Backend::Helper], |sandbox| {
        block_on(async {
            let helper = Helper::new();
            let nonce = [0x5a; 32];
            assert_eq!(helper.status_async().await.unwrap().trust.unwrap().kind, "dev");
            let evidence = helper.attest_async(&nonce).await.unwrap();
            assert!(ravelin_evidence::Evidence::decode(&evidence).is_ok());

            let session = sandbox.start_async("with-tokio").await.unwrap();
            assert!(session.command("true").status_async().await.unwrap().success());
            assert!(
                helper
                    .sessions_async()
                    .await
                    .unwrap()
                    .iter()
                    .any(|listed| listed.name == session.name())
            );
            session.stop_async().await.unwrap();
        });
    });
}
