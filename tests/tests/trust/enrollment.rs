//! `enroll` and `unenroll`, and enrollment from the kernel command line.

use std::fs;
use std::process::Command;

use ravelin_proto::status::Proof;
use ravelin_tests::machine::Machine;
use ravelin_tests::{get_program_path, get_source_root};

use crate::{
    assert_error_contains, assert_trusted, assert_untrusted, build_policy_requiring,
    build_simulator_policy, caller_command, enroll, reload_and_query, run_command, run_helper,
    run_shell,
};

#[test]
fn simulator_is_pinned_and_never_certified() {
    let machine = Machine::start(&build_policy_requiring(1, "platform = 'any'"));
    let trust = assert_trusted(&machine);
    assert_eq!((trust.platform.as_deref(), trust.proof), (Some("simulator"), Proof::Pinned));
    assert_eq!((&*trust.kind, &*trust.policy.name), ("dev", "acme"));
}

#[test]
fn machine_that_does_not_meet_the_kind_is_unchanged() {
    let machine = Machine::start(&build_simulator_policy(1));
    run_helper(&machine, "unenroll").unwrap();
    let installed = fs::read(machine.policy_path()).unwrap();
    assert_error_contains(
        enroll(&machine, &build_policy_requiring(2, "platform = 'aws'"), ""),
        "expected aws",
    );
    assert_error_contains(
        enroll(&machine, &build_policy_requiring(2, "platform = 'any'\nsecure_boot = true"), ""),
        "secure_boot",
    );
    assert_error_contains(
        enroll(&machine, &build_simulator_policy(2).replace(".dev", ".ci"), ""),
        "no kind \"dev\"",
    );
    assert_error_contains(
        enroll(&machine, &build_simulator_policy(2), "--chain policy.toml"),
        "contains no certificate",
    );
    assert_error_contains(
        run_helper(&machine, "enroll --policy policy.toml --kind dev"),
        "not a signed policy",
    );
    assert_untrusted(&machine, "not enrolled");
    assert_eq!(fs::read(machine.policy_path()).unwrap(), installed);
    enroll(&machine, &build_simulator_policy(2), "").unwrap();
    assert_eq!(assert_trusted(&machine).policy.serial, 2);
}

#[test]
fn reenrollment_cannot_change_the_owner_or_kind_or_lower_the_serial() {
    let two_kinds = build_simulator_policy(2) + "[kind.admin.requires]\nplatform = 'any'\n";
    let machine = Machine::start(&two_kinds);
    let other = Machine::start(&build_simulator_policy(3));
    let before = assert_trusted(&machine);
    assert_error_contains(
        run_helper(&machine, "enroll --policy=etc/policy --kind=admin"),
        "enrolled already",
    );
    let foreign = format!("enroll --kind dev --policy {}", other.policy_path().display());
    assert_error_contains(run_helper(&machine, &foreign), "enrolled already");
    assert_error_contains(enroll(&machine, &build_simulator_policy(1), ""), "rolled back");
    enroll(&machine, &two_kinds, "").unwrap();
    assert_eq!(assert_trusted(&machine), before);
    run_helper(&machine, "unenroll").unwrap();
    assert!(run_helper(&machine, "unenroll").unwrap().contains("not enrolled"));
    run_helper(&machine, &foreign).unwrap();
    assert_eq!(assert_trusted(&machine).policy, assert_trusted(&other).policy);
}

#[test]
fn root_does_not_write_through_planted_symlinks_or_hard_links() {
    let machine = Machine::start(&build_simulator_policy(1));
    let script = "echo precious >victim; mkdir elsewhere
                 for name in etc/policy etc/policy.new state/secrets.new; do ln -sf ../victim $name; done
                 ln victim state/secrets";
    run_shell(&machine, script);
    enroll(&machine, &build_simulator_policy(2), "").unwrap();
    assert!(machine.add_secret("TOKEN", b"dummy-4f1d-value").status.success());
    assert_eq!(assert_trusted(&machine).policy.serial, 2);
    run_shell(&machine, "rm -r etc; ln -s elsewhere etc");
    assert_error_contains(enroll(&machine, &build_simulator_policy(3), ""), "cannot write");
    assert_eq!(run_shell(&machine, "cat victim; ls elsewhere"), "precious\n");
}

#[test]
fn enrollment_sets_no_password_and_survives_one_set_later() {
    let machine = Machine::start(&build_simulator_policy(1));
    assert!(machine.run_tpm2("getcap handles-persistent").is_empty());
    machine.run_tpm2("changeauth -c lockout dummy");
    machine.run_tpm2("changeauth -c owner dummy");
    machine.install(&build_simulator_policy(2));
    assert_eq!(assert_trusted(&machine).policy.serial, 2);
    assert_error_contains(run_helper(&machine, "unenroll"), "wants a password");
}

#[test]
fn only_root_enrolls() {
    let machine = Machine::start(&build_simulator_policy(1));
    let mut unenroll = caller_command(&get_program_path("ravelin-helper"));
    assert_error_contains(
        run_command(unenroll.arg("--dev").arg(machine.directory()).arg("unenroll")),
        "only root",
    );
    assert_trusted(&machine);
}

#[test]
fn usage_errors_are_reported() {
    let machine = Machine::start(&build_simulator_policy(1));
    assert_error_contains(run_helper(&machine, "enroll --kind dev"), "needs --policy");
    assert_error_contains(
        run_helper(&machine, "enroll --kind dev --kind ci"),
        "does not take \"--kind ci\"",
    );
    assert_error_contains(run_helper(&machine, "enrol"), "not a command");
    assert!(
        !run_helper(&machine, "secret add TOKEN dummy-value").unwrap_err().contains("dummy-value")
    );
    assert!(run_helper(&machine, "enroll --help").unwrap().starts_with("Usage"));
    let version =
        run_command(Command::new(get_program_path("ravelin-helper")).arg("--version")).unwrap();
    assert_eq!(version, concat!("ravelin-helper ", env!("CARGO_PKG_VERSION"), "\n"));
}

pub fn set_enroll_parameter(machine: &Machine, parameter: &str) {
    fs::write(
        machine.directory().join("tpm/cmdline"),
        format!("ro ravelin.enroll={parameter} quiet\n"),
    )
    .unwrap();
}

#[test]
fn kernel_command_line_enrolls_a_cleared_tpm() {
    let machine = Machine::start(&build_simulator_policy(5));
    let other = Machine::start(&build_simulator_policy(9));
    let before = assert_trusted(&machine);
    let mut show = Command::new(get_program_path("ravelin"));
    let shown = run_command(show.args(["policy", "show"]).arg(machine.policy_path())).unwrap();
    let (_, parameter) = shown.split_once("ravelin.enroll=").unwrap();
    set_enroll_parameter(&machine, parameter.lines().next().unwrap());
    machine.run_tpm2("clear");

    for (file, expected) in [
        (other.sign(&build_simulator_policy(9)), "not by the owner's key"),
        (machine.sign(&build_simulator_policy(4)), "serial 5 or later"),
        (
            machine.sign(&build_simulator_policy(9).replace("acme", "laptops")),
            "the policy \"acme\"",
        ),
        (machine.sign(&build_policy_requiring(9, "platform = 'gce'")), "expected gce"),
    ] {
        fs::write(machine.policy_path(), file).unwrap();
        assert_untrusted(&machine, expected);
        assert!(machine.run_tpm2("getcap handles-nv-index").is_empty());
    }
    machine.install(&build_simulator_policy(5));
    assert_eq!(assert_trusted(&machine), before);
    machine.install(&build_simulator_policy(6));
    assert_trusted(&machine);
    machine.install(&build_simulator_policy(5));
    assert_untrusted(&machine, "rolled back");
}

#[test]
fn kernel_command_line_must_agree_with_the_record() {
    let machine = Machine::start(&build_simulator_policy(5));
    let before = assert_trusted(&machine);
    let owner = &before.policy.owner;
    for parameter in [
        format!("{},acme,dev,5", "0".repeat(64)),
        format!("{owner},laptops,dev,5"),
        format!("{owner},acme,admin,5"),
        format!("{owner},acme,dev,6"),
        format!("{owner},acme,dev"),
    ] {
        set_enroll_parameter(&machine, &parameter);
        assert_untrusted(&machine, "kernel command line");
        assert_error_contains(
            enroll(&machine, &build_simulator_policy(5), ""),
            "kernel command line",
        );
    }
    set_enroll_parameter(&machine, &format!("{owner},acme,dev,1"));
    assert_eq!(assert_trusted(&machine), before);
}

/// The fixture is a complete swtpm state, so this also checks the templates of both keys.
#[test]
fn machine_enrolled_by_version_1_opens() {
    let machine = Machine::start(&build_simulator_policy(1));
    let fixture = get_source_root().join("tests/tests/trust/version-1");
    for (name, directory) in [("tpm2-00.permall", "tpm"), ("policy", "etc"), ("secrets", "state")] {
        fs::copy(fixture.join(name), machine.directory().join(directory).join(name)).unwrap();
    }
    machine.reset_tpm();
    let trust = reload_and_query(&machine).unwrap();
    assert_eq!((&*trust.policy.name, trust.policy.serial), ("version-1", 7));
    assert_eq!(trust.allows.secrets[0].header, "authorization");
    assert_eq!(run_helper(&machine, "secret list").unwrap(), "OTHER\nTOKEN\n");
}
