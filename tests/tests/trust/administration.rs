//! The helper's commands take effect immediately, and reject changes that would lose data or make
//! the machine untrusted.

use std::fs::{self, File};

use ravelin_tests::machine::Machine;
use ravelin_tests::{get_source_root, wait_until};

use crate::enrollment::set_enroll_parameter;
use crate::secrets::{add_secret, build_secret_policy, run_with_secret};
use crate::tpm_proxy::{QUOTE, TpmProxy, build_message, forward, get_message_code};
use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_policy_requiring,
    build_simulator_policy, client_command, enroll, run_command, run_helper, run_shell,
};

const VALUE: &str = "dummy-4f1d-value";

/// Runs `policy install -` with `signed` on standard input.
fn install_from_stdin(machine: &Machine, signed: &[u8]) -> Result<String, String> {
    let path = machine.directory().join("candidate");
    fs::write(&path, signed).unwrap();
    run_command(
        machine.helper_command().args(["policy", "install", "-"]).stdin(File::open(path).unwrap()),
    )
}

fn get_active_serial(machine: &Machine) -> u64 {
    let output = run_command(client_command(machine).args(["status", "--json"])).unwrap();
    let status: serde_json::Value = serde_json::from_str(&output).unwrap();
    status["policy"]["serial"].as_u64().unwrap()
}

fn get_decision_count(machine: &Machine) -> usize {
    run_shell(machine, "cat helper.log").matches("event=decision").count()
}

#[test]
fn enroll_and_unenroll_take_effect_without_a_reload() {
    let machine = Machine::start(&build_simulator_policy(1));
    enroll(&machine, &build_simulator_policy(2), "").unwrap();
    assert_eq!(get_active_serial(&machine), 2);
    run_helper(&machine, "unenroll").unwrap();
    assert_error_contains(machine.query_trust(), "not enrolled");
}

#[test]
fn secret_add_and_remove_reload_the_helper() {
    let machine = Machine::start(&build_simulator_policy(1));
    let decision_count = get_decision_count(&machine);
    add_secret(&machine, "TOKEN", VALUE).unwrap();
    assert_eq!(get_decision_count(&machine), decision_count + 1);
    run_helper(&machine, "secret remove TOKEN").unwrap();
    assert_eq!(get_decision_count(&machine), decision_count + 2);
}

#[test]
fn commands_succeed_when_no_helper_listens() {
    let machine = Machine::start(&build_simulator_policy(1));
    rustix::process::kill_process(machine.helper_pid(), rustix::process::Signal::KILL).unwrap();
    wait_until("the helper's socket is closed", || {
        std::os::unix::net::UnixStream::connect(machine.socket()).is_err()
    });
    add_secret(&machine, "TOKEN", VALUE).unwrap();
    fs::remove_file(machine.socket()).unwrap();
    let output = install_from_stdin(&machine, &machine.sign(&build_simulator_policy(2))).unwrap();
    assert!(output.contains("No helper is running") && output.contains("Trusted as"), "{output}");
    // The serial was recorded, although no decision followed.
    machine.install(&build_simulator_policy(1));
    machine.restart();
    assert_error_contains(machine.query_trust(), "rolled back");
}

#[test]
fn unenroll_needs_force_while_secrets_are_stored() {
    let machine = Machine::start(&build_secret_policy(1));
    add_secret(&machine, "TOKEN", VALUE).unwrap();
    assert_error_contains(run_helper(&machine, "unenroll"), "--force");
    run_with_secret(&machine, "TOKEN").unwrap();
    // A file that is only misplaced can be put back, as long as the record exists.
    run_shell(&machine, "mv state/secrets misplaced");
    assert_error_contains(run_helper(&machine, "unenroll"), "--force");
    run_shell(&machine, "mv misplaced state/secrets");
    run_helper(&machine, "secret remove TOKEN").unwrap();
    run_helper(&machine, "unenroll").unwrap();

    enroll(&machine, &build_secret_policy(1), "").unwrap();
    add_secret(&machine, "TOKEN", VALUE).unwrap();
    run_helper(&machine, "unenroll --force").unwrap();
    assert_error_contains(machine.query_trust(), "not enrolled");
}

#[test]
fn policy_install_swaps_reloads_and_prints_the_decision() {
    let machine = Machine::start(&build_simulator_policy(1));
    fs::write(machine.directory().join("signed"), machine.sign(&build_simulator_policy(2)))
        .unwrap();
    assert_eq!(
        run_helper(&machine, "policy install signed").unwrap(),
        "Installed the policy \"acme\", serial 2.\nTrusted as kind \"dev\".\n"
    );
    assert_eq!(get_active_serial(&machine), 2);
    // Installing the same file again is not an error, so that a deployment can be repeated.
    run_helper(&machine, "policy install signed").unwrap();
    install_from_stdin(&machine, &machine.sign(&build_simulator_policy(3))).unwrap();
    assert_eq!(get_active_serial(&machine), 3);
}

#[test]
fn policy_install_of_a_bad_policy_changes_nothing_and_terminates_no_sandbox() {
    let machine = Machine::start(&build_simulator_policy(5));
    let other = Machine::start(&build_simulator_policy(1));
    run_command(
        client_command(&machine).args(["start", "session", "--read", "/usr", "--cwd", "/usr"]),
    )
    .unwrap();
    let get_state = || {
        let file = fs::read(machine.policy_path()).unwrap();
        (file, machine.run_tpm2("nvread 0x1805256"), get_decision_count(&machine))
    };
    let state = get_state();
    let newer = machine.sign(&build_simulator_policy(6));
    for (signed, expected) in [
        (machine.sign(&build_simulator_policy(4)), "rolled back"),
        (machine.sign(&(build_simulator_policy(5) + "write = ['/']\n")), "differs from the one"),
        (machine.sign(&build_simulator_policy(6).replace("acme", "laptops")), "named \"laptops\""),
        (other.sign(&build_simulator_policy(6)), "not by the owner's key"),
        (newer[..newer.len() - 1].to_vec(), "signature is wrong"),
        (newer[..50].to_vec(), "cut short"),
        (Vec::new(), "not a signed policy"),
        (vec![0; (1 << 20) + 1], "over the limit"),
    ] {
        assert_error_contains(install_from_stdin(&machine, &signed), expected);
        assert_eq!(get_state(), state, "{expected}");
    }
    let proxy = TpmProxy::new(&machine, |command| match get_message_code(&command) {
        QUOTE => Some(build_message(0x8001, 0x921, &[])),
        _ => forward(&command),
    });
    assert_error_contains(install_from_stdin(&machine, &newer), "in lockout");
    drop(proxy);
    assert_eq!(get_state(), state);
    run_command(client_command(&machine).args(["exec", "session", "--", "true"])).unwrap();
}

#[test]
fn policy_install_accepts_a_newer_policy_that_excludes_the_machine() {
    let machine = Machine::start(&build_simulator_policy(1));
    for (source, expected) in [
        (build_simulator_policy(2).replace("kind.dev", "kind.other"), "no kind \"dev\""),
        (build_policy_requiring(3, "platform = 'gce'"), "expected gce"),
    ] {
        let output = install_from_stdin(&machine, &machine.sign(&source)).unwrap();
        assert!(output.contains("\nRefusing: ") && output.contains(expected), "{output}");
        assert_error_contains(machine.query_trust(), expected);
    }
    assert_error_contains(
        install_from_stdin(&machine, &machine.sign(&build_simulator_policy(1))),
        "rolled back",
    );
    assert_untrusted(&machine, "expected gce");
}

#[test]
fn policy_install_needs_a_record_or_the_kernel_parameter() {
    let machine = Machine::start(&build_simulator_policy(1));
    let owner = assert_trusted(&machine).policy.owner;
    run_helper(&machine, "unenroll").unwrap();
    assert_error_contains(
        install_from_stdin(&machine, &machine.sign(&build_simulator_policy(5))),
        "not enrolled",
    );
    set_enroll_parameter(&machine, &format!("{owner},acme,dev,5"));
    assert_error_contains(
        install_from_stdin(&machine, &machine.sign(&build_simulator_policy(4))),
        "serial 5 or later",
    );
    install_from_stdin(&machine, &machine.sign(&build_simulator_policy(5))).unwrap();
    assert_eq!(get_active_serial(&machine), 5);
}

#[test]
fn policy_install_follows_no_symlink_and_reveals_nothing_about_a_path() {
    let machine = Machine::start(&build_simulator_policy(1));
    let other = Machine::start(&build_simulator_policy(1));
    run_shell(&machine, "mkdir private");
    fs::write(machine.directory().join("private/newer"), machine.sign(&build_simulator_policy(2)))
        .unwrap();
    fs::write(machine.directory().join("private/foreign"), other.sign(&build_simulator_policy(2)))
        .unwrap();
    run_shell(
        &machine,
        "echo dummy >private/text; : >private/empty; truncate -s 2M private/large; mkfifo fifo
         head -c 50 private/newer >private/truncated
         ln -s private/newer file-symlink; ln -s private directory-symlink",
    );
    let get_message = |path: &str| {
        run_helper(&machine, &format!("policy install {path}")).unwrap_err().replace(path, "PATH")
    };
    let expected = get_message("private/absent");
    assert!(expected.contains("was not installed"), "{expected}");
    for path in [
        "private/text",
        "private/text/below",
        "private/empty",
        "private/large",
        "private/truncated",
        "private/foreign",
        "private",
        "fifo",
        "file-symlink",
        "directory-symlink/newer",
        "/proc/self/cwd/private/newer",
    ] {
        assert_eq!(get_message(path), expected, "{path}");
    }
    assert_eq!(get_active_serial(&machine), 1);
    run_helper(&machine, "policy install private/newer").unwrap();
}

#[test]
fn sudoers_example_allows_only_policy_install_from_standard_input() {
    let example = fs::read_to_string(get_source_root().join("packaging/examples/sudoers")).unwrap();
    let commands = example.lines().filter_map(|line| Some(line.split_once("NOPASSWD: ")?.1));
    assert_eq!(Vec::from_iter(commands), ["/usr/sbin/ravelin-helper policy install -"]);
}

#[test]
fn secret_add_rejects_a_value_that_cannot_be_masked() {
    let machine = Machine::start(&build_simulator_policy(1));
    for value in ["1", "postgres", "dummy-4f1d7"] {
        assert_error_contains(add_secret(&machine, "TOKEN", value), "too short to mask");
    }
    for value in ["Administrator", "123456789012", "Application/JSON", &"0".repeat(40)] {
        assert_error_contains(add_secret(&machine, "TOKEN", value), "too common to mask");
    }
    assert_eq!(run_helper(&machine, "secret list").unwrap(), "");
    for value in ["dummy-4f1d72", "dummyqzjxkvbwpfg", "804617293551"] {
        add_secret(&machine, "TOKEN", value).unwrap();
    }
}
