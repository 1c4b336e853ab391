//! Any change to the helper's files either makes the machine untrusted or leaves the decision
//! unchanged.

use std::fs;
use std::process::Command;

use ravelin_tests::machine::Machine;

use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_policy_requiring,
    build_simulator_policy, connect_tpm, reload_and_query, run_command, run_shell,
};

/// Returns the policy that an attacker would install: it allows writing everywhere.
fn build_permissive_policy(serial: u64) -> String {
    build_simulator_policy(serial) + "write = ['/']\n"
}

#[test]
fn policy_with_any_one_byte_changed_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    let signed = fs::read(machine.policy_path()).unwrap();
    for offset in 0..signed.len() {
        let mut changed = signed.clone();
        changed[offset] ^= 1 << (offset % 8);
        fs::write(machine.policy_path(), changed).unwrap();
        assert_error_contains(reload_and_query(&machine), "etc/policy: it");
    }
    assert_untrusted(&machine, "signature is wrong");
    fs::write(machine.policy_path(), signed).unwrap();
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn policy_that_is_not_the_whole_regular_file_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    run_shell(&machine, "cp -a etc good");
    for (script, expected) in [
        ("truncate -s -1 etc/policy", "signature is wrong"),
        ("truncate -s 50 etc/policy", "cut short"),
        ("echo >>etc/policy", "signature is wrong"),
        (": >etc/policy", "not a signed policy"),
        ("cp policy.toml etc/policy", "not a signed policy"),
        ("truncate -s 1T etc/policy", "over the limit"),
        ("rm etc/policy", "is missing"),
        ("rm -r etc", "is missing"),
        ("ln -sf ../good/policy etc/policy", "not a regular file"),
        ("ln -sf /dev/zero etc/policy", "not a regular file"),
        ("rm etc/policy; mkfifo etc/policy", "not a regular file"),
        ("rm etc/policy; mkdir etc/policy", "not a regular file"),
        ("rm etc/policy; mknod etc/policy c 1 5", "not a regular file"),
        ("rm -r etc; ln -s good etc", "cannot read"),
    ] {
        run_shell(&machine, script);
        assert_untrusted(&machine, expected);
        run_shell(&machine, "rm -rf etc; cp -a good etc");
        assert_eq!(assert_trusted(&machine), before, "{script}");
    }
}

#[test]
fn policy_signed_by_another_key_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(1));
    let other = Machine::start(&build_simulator_policy(1));
    fs::write(machine.policy_path(), other.sign(&build_permissive_policy(9))).unwrap();
    assert_untrusted(&machine, "not by the owner's key");
    // Its serial was not recorded either.
    machine.install(&build_permissive_policy(2));
    assert_eq!(assert_trusted(&machine).allows.write, ["/"]);
}

#[test]
fn owners_policy_under_another_name_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(1));
    machine.install(&build_permissive_policy(9).replace("acme", "laptops"));
    assert_untrusted(&machine, "named \"laptops\"");
    machine.install(&build_permissive_policy(2));
    assert_eq!(assert_trusted(&machine).allows.write, ["/"]);
}

#[test]
fn rolled_back_policy_is_rejected() {
    let machine = Machine::start(&build_permissive_policy(1));
    machine.install(&build_simulator_policy(5));
    assert_eq!(assert_trusted(&machine).policy.serial, 5);
    for serial in [1, 4] {
        machine.install(&build_permissive_policy(serial));
        assert_untrusted(&machine, "rolled back");
    }
    machine.reset_tpm();
    machine.restart();
    assert_untrusted(&machine, "rolled back");
    machine.install(&build_permissive_policy(6));
    assert_eq!(assert_trusted(&machine).allows.write, ["/"]);
}

#[test]
fn same_serial_with_other_content_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(3));
    let before = assert_trusted(&machine);
    machine.install(&build_permissive_policy(3));
    assert_untrusted(&machine, "differs from the one that this TPM has seen");
    machine.install(&build_simulator_policy(3));
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn both_directories_restored_from_an_older_copy_are_rejected() {
    let machine = Machine::start(&build_permissive_policy(1));
    run_shell(&machine, "tar cf old.tar etc state");
    machine.install(&build_simulator_policy(2));
    let before = assert_trusted(&machine);
    run_shell(&machine, "tar cf new.tar etc state; rm -r etc state; tar xf old.tar");
    machine.restart();
    assert_untrusted(&machine, "rolled back");
    run_shell(&machine, "tar xf new.tar");
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn policy_that_excludes_the_machine_cannot_be_rolled_back() {
    for (revoking, expected) in [
        (build_simulator_policy(2).replace("kind.dev", "kind.other"), "no kind \"dev\""),
        (build_policy_requiring(2, "platform = 'gce'"), "expected gce, found simulator"),
    ] {
        let machine = Machine::start(&build_simulator_policy(1));
        machine.install(&revoking);
        assert_untrusted(&machine, expected);
        machine.install(&build_simulator_policy(1));
        assert_untrusted(&machine, "rolled back");
        machine.install(&build_simulator_policy(3));
        assert_trusted(&machine);
    }
}

#[test]
fn junk_in_the_state_directory_leaves_the_decision_unchanged() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    for script in ["mkfifo state/chain.pem state/secrets", "rm -r state", "ln -s /dev state"] {
        run_shell(&machine, script);
        assert_eq!(assert_trusted(&machine), before, "{script}");
    }
}

#[test]
fn tpm_variables_leave_the_decision_unchanged() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    let directory = machine.directory().display();
    // If OpenSSL read this file, it would try to load the module and report an error.
    let config = format!(
        "config_diagnostics = 1\nopenssl_conf = a\n[a]\nproviders = b\n[b]\nc = c\n\
         [c]\nmodule = {directory}/trap.so\nactivate = 1\n"
    );
    fs::write(machine.directory().join("openssl.cnf"), config).unwrap();
    let mut restart = machine.script_command("restart");
    for name in ["TCTI", "TPM2TOOLS_TCTI", "TEST_TCTI", "TSS2_TCTI"] {
        restart.env(name, format!("cmd:touch {directory}/trap"));
    }
    for name in ["TSS2_LOGFILE", "TCTI_PCAP_FILE", "RAVELIN_TEST_ROOTS"] {
        restart.env(name, format!("{directory}/trap"));
    }
    restart.env("TSS2_LOG", "all+trace").env("OPENSSL_CONF", format!("{directory}/openssl.cnf"));
    run_command(&mut restart).unwrap();
    assert_eq!(assert_trusted(&machine), before);
    assert!(!machine.directory().join("trap").exists());
    assert!(!run_shell(&machine, "cat helper.log").contains("trace:"));
}

#[test]
fn different_tpm_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(1));
    let other = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    connect_tpm(&machine, &other.tpm_namespace());
    assert_untrusted(&machine, "not by the owner's key");
    other.run_tpm2("clear");
    assert_untrusted(&machine, "not enrolled");

    // Not even a copy of the record makes it the enrolled TPM.
    fs::write(other.directory().join("record"), machine.run_tpm2("nvread 0x1805256")).unwrap();
    other.run_tpm2("nvdefine 0x1805256 -s 384 -a authread|authwrite|no_da");
    other.run_tpm2("nvwrite 0x1805256 -i record");
    assert_untrusted(&machine, "not the ones that were enrolled");
    connect_tpm(&machine, &machine.tpm_namespace());
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn cleared_tpm_is_rejected_and_does_not_enroll_itself() {
    let machine = Machine::start(&build_simulator_policy(1));
    assert_trusted(&machine);
    machine.run_tpm2("clear");
    machine.restart();
    assert_untrusted(&machine, "not enrolled");
    assert!(machine.run_tpm2("getcap handles-nv-index").is_empty());
}

#[test]
fn record_in_an_index_with_other_attributes_is_rejected() {
    let machine = Machine::start(&build_simulator_policy(1));
    let before = assert_trusted(&machine);
    machine.run_tpm2("nvread 0x1805257 -o record");
    machine.run_tpm2("nvundefine 0x1805257");
    machine.run_tpm2("nvdefine 0x1805257 -s 384 -a authread|authwrite|no_da|orderly");
    machine.run_tpm2("nvwrite 0x1805257 -i record");
    assert_untrusted(&machine, "other attributes");
    assert_error_contains(
        run_command(machine.helper_command().arg("unenroll")),
        "other attributes",
    );
    machine.run_tpm2("nvundefine 0x1805257");
    assert_eq!(assert_trusted(&machine), before);
    assert_eq!(machine.run_tpm2("nvread 0x1805257"), machine.run_tpm2("nvread 0x1805256"));
}

#[test]
fn extending_a_required_pcr_is_rejected() {
    let zeros = "0".repeat(64);
    let machine = Machine::start(&build_policy_requiring(
        1,
        &format!("platform = 'any'\npcrs.15 = '{zeros}'"),
    ));
    let before = assert_trusted(&machine);
    machine.run_tpm2(&format!("pcrextend 14:sha256={zeros}"));
    assert_eq!(assert_trusted(&machine), before);
    machine.run_tpm2(&format!("pcrextend 15:sha256={zeros}"));
    assert_untrusted(&machine, "PCR 15: expected 0000");
    machine.reset_tpm();
    assert_eq!(assert_trusted(&machine), before);
}

#[test]
fn dev_mode_rejects_socket_activation() {
    let machine = Machine::start(&build_simulator_policy(1));
    let mut activated = Command::new("sh");
    activated.args(["-c", "LISTEN_PID=$$ LISTEN_FDS=1 exec \"$@\"", "-"]);
    let helper = machine.helper_command();
    assert_error_contains(
        run_command(activated.arg(helper.get_program()).args(helper.get_args())),
        "activation",
    );
    assert_trusted(&machine);
}
