//! Quotes: those for the helper's own decision, and those that `ravelin attest` requests.

use std::fs;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;

use ravelin_tests::machine::Machine;
use ravelin_tests::{CALLER, TEST_TIMEOUT, run_as_user, wait_until};
use serde_json::Value;

use crate::tpm_proxy::{QUOTE, TpmProxy, build_message, forward, get_message_code, read_u32};
use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_simulator_policy,
    client_command, reload_and_query, run_command, run_sandbox, run_shell, verifier_command,
};

pub const NONCE: &str = "00112233445566778899aabbccddeeff";
const GET_RANDOM: u32 = 0x17b;
const PCR_EXTEND: u32 = 0x182;

/// Runs `ravelin attest` as the caller, with `out/evidence` as the output file.
pub fn attest(machine: &Machine, nonce: &str) -> Result<String, String> {
    run_shell(machine, &format!("install -d -o {CALLER} out"));
    let file = machine.directory().join("out/evidence");
    run_command(client_command(machine).args(["attest", "--nonce", nonce, "--out"]).arg(file))
}

/// Verifies `out/evidence` against `instance` and the installed policy, as an external verifier.
pub fn verify(machine: &Machine, nonce: &str, instance: &str) -> Result<Value, String> {
    let mut verify = verifier_command(machine);
    verify.args(["verify", "out/evidence", "--policy", "etc/policy", "--json"]);
    let stdout = run_command(verify.args(["--nonce", nonce, "--instance", instance]))?;
    Ok(serde_json::from_str(&stdout).unwrap())
}

#[test]
fn evidence_is_valid_for_one_nonce_machine_and_policy() {
    let machine = Machine::start(&build_simulator_policy(1));
    let other = Machine::start(&build_simulator_policy(1));
    let instance = &assert_trusted(&machine).instance.unwrap();
    attest(&machine, NONCE).unwrap();
    let response = verify(&machine, NONCE, instance).unwrap();
    assert_eq!([&response["kind"], &response["platform"]], ["dev", "simulator"]);
    assert_eq!(response["proof"], "pinned");
    assert_error_contains(verify(&machine, &NONCE[2..], instance), "another request");
    assert_error_contains(
        verify(&machine, NONCE, &assert_trusted(&other).instance.unwrap()),
        "another machine's",
    );
    machine.install(&build_simulator_policy(2));
    assert_error_contains(verify(&machine, NONCE, instance), "another policy");
    assert_error_contains(attest(&machine, NONCE), "reload the helper");
    assert_trusted(&machine);
    let piped = client_command(&machine).args(["attest", "--nonce", NONCE, "--out", "-"]).output();
    fs::write(machine.directory().join("out/evidence"), piped.unwrap().stdout).unwrap();
    assert_eq!(verify(&machine, NONCE, instance).unwrap()["helper_says"]["policy"]["serial"], 2);
}

#[test]
fn invalid_nonce_unauthorized_caller_or_untrusted_machine_gets_no_evidence() {
    let machine = Machine::start(&build_simulator_policy(1));
    for nonce in ["", "0011", "not hex at all!!", &NONCE.repeat(5)] {
        assert_error_contains(attest(&machine, nonce), "8 to 64 bytes");
    }
    let helper = ravelin::Helper::at(machine.socket());
    let request_quote = |uid, nonce: &[u8]| {
        run_as_user(uid, || helper.attest(nonce).map_err(|error| error.to_string()))
    };
    assert_error_contains(request_quote(CALLER, &[7; 7]), "8 to 64 bytes");
    assert_error_contains(request_quote(CALLER + 1, &[7; 16]), &(CALLER + 1).to_string());
    fs::remove_file(machine.policy_path()).unwrap();
    assert_untrusted(&machine, "is missing");
    assert_error_contains(attest(&machine, NONCE), "is missing");
    assert_eq!(run_shell(&machine, "ls out"), "");
}

#[test]
fn quotes_are_rate_limited_and_spawns_continue() {
    let machine = Machine::start(&build_simulator_policy(1));
    let helper = ravelin::Helper::at(machine.socket());
    let request_quote = || {
        run_as_user(CALLER, || helper.attest(&[7; 16]).map(drop).map_err(|error| error.to_string()))
    };
    let results = thread::scope(|scope| {
        [(); 40].map(|()| scope.spawn(request_quote)).map(|handle| handle.join().unwrap())
    });
    let rejections = Vec::from_iter(results.into_iter().filter(Result::is_err));
    assert!((1..=30).contains(&rejections.len()), "{rejections:?}");
    rejections
        .into_iter()
        .for_each(|rejection| assert_error_contains(rejection, "too many quotes"));
    assert_eq!(run_sandbox(&machine, &["--", "echo", "ran"]).unwrap(), "ran\n");
    wait_until("a quote request succeeds again", || attest(&machine, NONCE).is_ok());
}

#[test]
fn spawn_does_not_wait_for_a_quote() {
    let machine = Machine::start(&build_simulator_policy(1));
    assert_trusted(&machine);
    let (quote_sender, quote_receiver) = mpsc::channel();
    let (resume_sender, resume_receiver) = mpsc::channel::<()>();
    let _proxy = TpmProxy::new(&machine, move |command| {
        if get_message_code(&command) == QUOTE {
            let _ = quote_sender.send(()).map(|()| resume_receiver.recv());
        }
        forward(&command)
    });
    let mut attest = client_command(&machine);
    attest.args(["attest", "--nonce", NONCE, "--out", "-"]).stdout(Stdio::null());
    let mut attest = attest.spawn().unwrap();
    quote_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert_eq!(run_sandbox(&machine, &["--", "echo", "ran"]).unwrap(), "ran\n");
    drop(resume_sender);
    assert!(attest.wait().unwrap().success());
}

#[test]
fn each_decision_has_a_new_nonce_that_the_tpm_did_not_choose() {
    let machine = Machine::start(&build_simulator_policy(1));
    let (sender, receiver) = mpsc::channel();
    let mut first = None;
    let _proxy = TpmProxy::new(&machine, move |command| {
        sender.send(get_message_code(&command)).unwrap();
        if get_message_code(&command) == QUOTE {
            return first.get_or_insert_with(|| forward(&command)).clone();
        }
        forward(&command)
    });
    reload_and_query(&machine).unwrap();
    assert_untrusted(&machine, "made for another request");
    assert!(receiver.try_iter().all(|code| code != GET_RANDOM));
}

/// Emulates a TPM whose PCR 3 is extended just before each of the next `count` quotes.
fn emulate_changing_pcr(machine: &Machine, mut count: usize) -> TpmProxy<'_> {
    TpmProxy::new(machine, move |command| {
        if get_message_code(&command) == QUOTE && count > 0 {
            count -= 1;
            let password = &command[14..18 + read_u32(&command, 14) as usize];
            let fields = [&[0, 0, 0, 3], password, &[0, 0, 0, 1, 0, 0x0b], &[7; 32]];
            assert_eq!(get_message_code(&forward(&build_message(0x8002, PCR_EXTEND, &fields))?), 0);
        }
        forward(&command)
    })
}

#[test]
fn pcr_that_changes_during_a_quote_is_quoted_again() {
    let machine = Machine::start(&build_simulator_policy(1));
    let proxy = emulate_changing_pcr(&machine, 4);
    assert_trusted(&machine);
    drop(proxy);
    let _proxy = emulate_changing_pcr(&machine, usize::MAX);
    assert_untrusted(&machine, "changed during each of 5 quotes");
}
