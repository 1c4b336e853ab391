//! Callers share one TPM, and none can starve the others.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, mpsc};

use ravelin_proto::frame;
use ravelin_proto::limits::MAX_REPLY_BYTES;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_tests::machine::Machine;
use ravelin_tests::process::{Process, RunningCommand};
use ravelin_tests::wait_until;
use rustix::process::Signal;

use crate::secrets::{add_secret, build_secret_policy, run_with_secret};
use crate::tpm_proxy::{QUOTE, TpmProxy, UNSEAL, forward, get_message_code};
use crate::{build_simulator_policy, client_command, reload_and_query, run_command};

/// Blocks the TPM's responses until the returned sender is dropped. Also returns the list of unseal
/// and quote commands received.
fn pause_tpm(machine: &Machine) -> (TpmProxy<'_>, mpsc::Sender<()>, Arc<Mutex<Vec<u32>>>) {
    let (pause, resume_receiver) = mpsc::channel();
    let command_log = Arc::new(Mutex::new(Vec::new()));
    let shared_log = command_log.clone();
    let proxy = TpmProxy::new(machine, move |command| {
        let _ = resume_receiver.recv();
        shared_log
            .lock()
            .unwrap()
            .extend(Some(get_message_code(&command)).filter(|code| [UNSEAL, QUOTE].contains(code)));
        forward(&command)
    });
    (proxy, pause, command_log)
}

/// Starts a command with these secrets, and waits until its sandbox has reached egress.
fn start_with_secrets(machine: &Machine, names: &[String]) -> RunningCommand {
    let egress = Process(machine.pid("egress"));
    let before = egress.count_fds();
    let mut run = client_command(machine);
    run.args(["run", "--read", "/usr", "--cwd", "/usr"]);
    run.args(names.iter().flat_map(|name| ["--secret", name])).args(["--", "true"]);
    let running = RunningCommand::start(&mut run);
    wait_until("egress waits for the values", || egress.count_fds() >= before + 6);
    running
}

fn start_machine_with_secret() -> Machine {
    let machine = Machine::start(&build_secret_policy(1));
    add_secret(&machine, "TOKEN", "dummy-4f1d-value").unwrap();
    machine
}

#[test]
fn nothing_is_unsealed_for_a_disconnected_caller() {
    let machine = start_machine_with_secret();
    let (_proxy, pause, command_log) = pause_tpm(&machine);
    let mut commands: Vec<_> =
        (0..8).map(|_| start_with_secrets(&machine, &["TOKEN".into()])).collect();
    commands.truncate(1);
    wait_until("the other sandboxes have exited", || {
        let status =
            run_command(client_command(&machine).args(["status", "--prometheus"])).unwrap();
        status.lines().any(|line| line.contains("sandboxes") && line.ends_with(" 1"))
    });
    drop(pause);
    commands.remove(0).finish().assert_success();
    run_with_secret(&machine, "TOKEN").unwrap();
    assert_eq!(*command_log.lock().unwrap(), [UNSEAL; 2]);
}

#[test]
fn tpm_jobs_are_scheduled_round_robin_by_uid() {
    let machine = start_machine_with_secret();
    let (_proxy, pause, command_log) = pause_tpm(&machine);
    let commands: Vec<_> =
        (0..4).map(|_| start_with_secrets(&machine, &["TOKEN".into()])).collect();
    let root = UnixStream::connect(machine.socket()).unwrap();
    frame::send(&root, &ClientMessage::Attest { nonce: vec![0; 32] }, &[]).unwrap();
    machine.query_trust().unwrap();
    drop(pause);
    assert!(matches!(frame::receive(&root, MAX_REPLY_BYTES).unwrap().0, Reply::Evidence(_)));
    commands.into_iter().for_each(|running| _ = running.finish().assert_success());
    assert_eq!(*command_log.lock().unwrap(), [UNSEAL, QUOTE, UNSEAL, UNSEAL, UNSEAL]);
}

#[test]
fn unread_secret_values_do_not_block_a_decision() {
    // The values exceed the default socket buffer size.
    let names: Vec<_> = (0..40).map(|number| format!("S{number}")).collect();
    let rule = |name| format!("secrets.{name} = {{ host = 'api.test', header = 'X-Key' }}\n");
    let machine =
        Machine::start(&(build_simulator_policy(1) + &names.iter().map(rule).collect::<String>()));
    names.iter().for_each(|name| _ = add_secret(&machine, name, &"dummy-4f".repeat(1024)).unwrap());
    let (_proxy, pause, _) = pause_tpm(&machine);
    let running = start_with_secrets(&machine, &names);
    let egress = Process(machine.pid("egress"));
    egress.send_signal(Signal::STOP);
    drop(pause);
    let decision = reload_and_query(&machine);
    egress.send_signal(Signal::CONT);
    decision.unwrap();
    running.finish().assert_success();
}
