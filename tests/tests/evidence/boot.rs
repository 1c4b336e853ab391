//! Each check on an event log, with a log that replays correctly and fails only that check.

use ravelin_evidence::log::{self, EventLog};
use ravelin_evidence::{Bank, VerificationError, requires};
use ravelin_proto::policy::{Platform, Requires};

use crate::assert_verification_fails;
use crate::forge::{
    self, ACTION, APPLICATION, AUTHORITY, Event, Machine, NO_ACTION, SEPARATOR, VARIABLE,
    build_valid_boot_events, event, utf16, variable,
};

fn create_secure_boot_machine() -> Machine {
    Machine::new(Requires { secure_boot: true, ..Requires::default() })
}

/// Verifies `secure_boot = true` against a valid boot whose events `change` has modified.
fn verify_modified_boot(change: impl FnOnce(&mut Vec<Event>)) -> Result<(), VerificationError> {
    let mut events = build_valid_boot_events();
    change(&mut events);
    create_secure_boot_machine().with_boot_events(&events).appraise().map(drop)
}

fn secure_boot_event(value: &[u8]) -> Event {
    variable(VARIABLE, "SecureBoot", value)
}

#[test]
fn secure_boot_must_be_unambiguously_on() {
    verify_modified_boot(|_| ()).unwrap();
    assert_verification_fails(
        verify_modified_boot(|events| events[0] = secure_boot_event(&[0])),
        &["secure_boot: expected on, found off"],
    );
    assert_verification_fails(
        verify_modified_boot(|events| events[0] = secure_boot_event(&[1, 0])),
        &["found off"],
    );
    assert_verification_fails(
        verify_modified_boot(|events| events[0] = secure_boot_event(&[])),
        &["empty variable"],
    );
    assert_verification_fails(
        verify_modified_boot(|events| drop(events.remove(0))),
        &["not logged"],
    );
    let other_vendor = |events: &mut Vec<Event>| {
        events[0] = event(7, VARIABLE, [&[0], &events[0].data[1..]].concat())
    };
    assert_verification_fails(verify_modified_boot(other_vendor), &["not logged"]);
}

#[test]
fn secure_boot_requires_a_verified_and_measured_image() {
    for missing in [2, 3, 4] {
        assert_verification_fails(
            verify_modified_boot(|events| drop(events.remove(missing))),
            &["not measured"],
        );
    }
    let relabelled = event(4, APPLICATION, "Calling EFI Application from Boot Option");
    assert_verification_fails(
        verify_modified_boot(|events| events[4] = relabelled),
        &["not measured"],
    );
}

#[test]
fn secure_boot_does_not_count_with_shims_checks_off() {
    let verify_with_state = |value| {
        verify_modified_boot(|events| events.push(variable(AUTHORITY, "MokSBState", &[value])))
    };
    verify_with_state(0).unwrap();
    assert_verification_fails(verify_with_state(1), &["shim's checks are off", "mokutil"]);
}

#[test]
fn log_that_does_not_replay_is_rejected_with_the_pcr_and_the_cause() {
    let mut events = build_valid_boot_events();
    events[0] = secure_boot_event(&[0]);
    let mut machine = create_secure_boot_machine().with_boot_events(&events);
    machine.evidence.event_log = forge::log(Bank::Sha256, &build_valid_boot_events());
    let quoted = hex::encode(&machine.pcrs[&7]);
    assert_verification_fails(
        machine.appraise(),
        &["secure_boot: replay of PCR 7", "4 sha256 events", &quoted],
    );

    let mut machine = create_secure_boot_machine();
    machine.extend(4, "another loader");
    assert_verification_fails(machine.appraise(), &["replay of PCR 4"]);
    machine.evidence.event_log.clear();
    assert_verification_fails(machine.appraise(), &["secure_boot: event log", "found none"]);
}

#[test]
fn event_data_must_be_what_was_measured() {
    let forged_event = Event { measured: secure_boot_event(&[0]).data, ..secure_boot_event(&[1]) };
    assert_verification_fails(
        verify_modified_boot(|events| events[0] = forged_event),
        &["not what was measured"],
    );
}

#[test]
fn relabelling_cannot_hide_the_true_state_behind_events_added_later() {
    for event_type in [0, 13, SEPARATOR, VARIABLE, ACTION, AUTHORITY] {
        for separator in [0, SEPARATOR, VARIABLE, ACTION, AUTHORITY] {
            let hidden = [
                Event { kind: event_type, ..secure_boot_event(&[0]) },
                event(7, separator, [0; 4]),
            ];
            assert_verification_fails(
                verify_modified_boot(|events| drop(events.splice(..0, hidden))),
                &["PCR 7 has"],
            );
        }
    }
}

#[test]
fn each_invalid_event_in_pcr_7_is_reported() {
    for (index, added, name) in [
        (1, event(7, 13, "anything"), "an unknown type"),
        (1, event(7, ACTION, "anything"), "an unknown EV_EFI_ACTION event"),
        (1, secure_boot_event(&[1]), "the same variable twice"),
        (3, event(7, SEPARATOR, [0; 4]), "a second separator"),
        (3, variable(VARIABLE, "dbx", b""), "a variable after the separator"),
        (0, event(7, ACTION, "UEFI Debug Mode"), "debugger"),
        (0, event(7, AUTHORITY, "UEFI Debug Mode"), "a malformed variable"),
        (0, event(7, SEPARATOR, [1, 0, 0, 0]), "a firmware error"),
    ] {
        assert_verification_fails(
            verify_modified_boot(|events| events.insert(index, added)),
            &[name],
        );
    }
}

#[test]
fn no_action_records_are_never_extended_and_locality_starts_pcr_0() {
    let value = |events: &[Event]| {
        EventLog::parse(&forge::log(Bank::Sha256, events)).unwrap().replay_pcr(Bank::Sha256, 0)
    };
    let expected_value = |locality: u8| {
        Bank::Sha256.hash([&[0; 31][..], &[locality], &Bank::Sha256.hash(["firmware"])])
    };
    let firmware = || event(0, 8, "firmware");
    assert_eq!(
        value(&[event(0, NO_ACTION, "a"), event(!0, NO_ACTION, "b"), firmware()]),
        expected_value(0)
    );
    assert_eq!(
        value(&[event(0, NO_ACTION, "StartupLocality\0\x03"), firmware()]),
        expected_value(3)
    );
    assert_eq!(value(&[event(0, 0x8000_0010, "firmware")]), expected_value(4));
}

#[test]
fn only_the_pcrs_that_the_policy_uses_are_replayed() {
    let mut machine = create_secure_boot_machine();
    [0, 1, 5, 9, 10, 11, 15].into_iter().for_each(|pcr| machine.extend(pcr, "unlogged"));
    machine.appraise().unwrap();
}

#[test]
fn systemds_separator_is_allowed_once() {
    let mut machine = create_secure_boot_machine();
    (0..8).for_each(|pcr| machine.extend(pcr, "os-separator"));
    machine.appraise().unwrap();
    machine.extend(7, "os-separator");
    assert_verification_fails(machine.appraise(), &["replay of PCR 7"]);
}

/// Creates a machine whose policy requires the current value of `pcr`.
fn create_pinned_machine(pcr: u8) -> Machine {
    let pcrs = [(pcr, vec![vec![1; 32], create_secure_boot_machine().pcrs[&pcr].clone()])].into();
    let mut machine = Machine::new(Requires { pcrs, ..Requires::default() });
    machine.appraise().unwrap();
    machine
}

#[test]
fn required_pcr_that_was_extended_is_rejected_with_the_cause() {
    for pcr in [0, 7, 9, 11, 15, 17] {
        let mut machine = create_pinned_machine(pcr);
        machine.extend(pcr, "anything");
        assert_verification_fails(
            machine.appraise(),
            &[&format!("PCR {pcr}: expected 0101"), "extended it since"],
        );
    }
    let mut events = build_valid_boot_events();
    events[0] = secure_boot_event(&[0]);
    assert_verification_fails(
        create_pinned_machine(7).with_boot_events(&events).appraise(),
        &["PCR 7", "Secure Boot's state is: off"],
    );
    events[4] = event(4, APPLICATION, "a new boot loader");
    assert_verification_fails(
        create_pinned_machine(4).with_boot_events(&events).appraise(),
        &["PCR 4", "the boot loader and the kernel"],
    );
}

#[test]
fn systemds_phases_are_allowed_in_their_order() {
    let mut machine = create_pinned_machine(11);
    for phase in ["enter-initrd", "leave-initrd", "sysinit", "ready"] {
        machine.extend(11, phase);
        machine.appraise().unwrap();
    }
    machine.extend(11, "sysinit");
    assert_verification_fails(machine.appraise(), &["PCR 11"]);
}

#[test]
fn systemds_log_explains_its_own_extends_and_no_others() {
    let mut machine = create_pinned_machine(9);
    let mut extend = |pcr, measurement: &str| {
        machine.extend(pcr, measurement);
        let digest = hex::encode(Bank::Sha256.hash([measurement]));
        let record = format!(
            "\x1e{{\"pcr\":{pcr},\"digests\":[{{\"hashAlg\":\"sha256\",\"digest\":\"{digest}\"}}],\
             \"content_type\":\"systemd\",\"content\":{{\"string\":\"{measurement}\"}}}}\n"
        );
        machine.evidence.systemd_log.extend(record.bytes());
        machine.appraise()
    };
    extend(12, "os-separator").unwrap();
    extend(9, "os-separator").unwrap();
    extend(9, "nvpcr-init:hardware:0x1d10200:sha256:00ff").unwrap();
    assert_verification_fails(extend(9, "a second initrd"), &["PCR 9"]);
}

#[test]
fn every_length_in_a_log_is_bounded() {
    let valid_log = forge::log(Bank::Sha256, &[event(0, 8, "firmware")]);
    // The header's length and count of hashes; the event's count of digests and length.
    for offset in [28, 56, 73, valid_log.len() - 12] {
        let mut log = valid_log.clone();
        log[offset..offset + 4].copy_from_slice(&0xc000_0000_u32.to_le_bytes());
        assert_verification_fails(EventLog::parse(&log), &["event log", "at byte"]);
    }
    let mut log = valid_log.clone();
    log[56] = 17;
    assert_verification_fails(EventLog::parse(&log), &["too many hash algorithms"]);
    let mut log = valid_log.clone();
    log[62] = 20;
    assert_verification_fails(EventLog::parse(&log), &["a wrong digest size"]);
    assert_verification_fails(
        EventLog::parse(&valid_log[..valid_log.len() - 1]),
        &["past the end"],
    );
    assert_verification_fails(EventLog::parse(&vec![1; log::MAX_BYTES + 1]), &["the limit"]);
}

#[test]
fn log_contents_prove_no_platform() {
    let mut events = build_valid_boot_events();
    events.insert(0, event(0, 8, utf16("GCE Virtual Firmware v2\0")));
    events.insert(1, event(0, 0x11, "GCE NonHostInfo\0\x04"));
    assert_eq!(
        create_secure_boot_machine().with_boot_events(&events).appraise().unwrap().trust().platform,
        None
    );
    let gce = Requires { platform: Platform::Gce, ..Requires::default() };
    assert_verification_fails(
        Machine::new(gce).with_boot_events(&events).appraise(),
        &["a certificate from the TPM"],
    );
}

#[test]
fn requirements_that_would_prove_nothing_are_rejected() {
    let pcr =
        |pcr, size| Requires { pcrs: [(pcr, vec![vec![0; size]])].into(), ..Requires::default() };
    for (requires, message) in [
        (pcr(16, 32), "reset"),
        (pcr(23, 32), "reset"),
        (pcr(24, 32), "there are 24"),
        (pcr(7, 20), "never sha1"),
        (pcr(7, 31), "64 hex digits"),
        (Requires { platform: Platform::Aws, ..pcr(7, 32) }, "sha384 values"),
        (Requires { project: vec!["acme".into()], ..Requires::default() }, "only on platform gce"),
        (Requires { confidential: true, ..Requires::default() }, "gce or azure"),
        (Requires { platform: Platform::CustomCa, ..Requires::default() }, "needs `ca`"),
    ] {
        let error = requires::check(&requires).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert_verification_fails(Machine::new(requires).verify_evidence(), &[message]);
    }
}

fn grub_event(label: &str, text: &str) -> Event {
    Event { measured: text.into(), ..event(8, 13, format!("{label}: {text}\0")) }
}

fn grub_load_events(text: &str) -> Vec<Event> {
    vec![grub_event("grub_cmd", &format!("linux {text}")), grub_event("kernel_cmdline", text)]
}

fn efi_stub_event(cmdline: &str) -> Event {
    Event { measured: utf16(&format!("{cmdline}\0")), ..event(9, 6, "LOADED_IMAGE::LoadOptions\0") }
}

fn verify_cmdline_has(
    required: &[&str],
    events: &[Event],
    cmdline: &str,
) -> Result<(), VerificationError> {
    let cmdline_has = required.iter().map(|text| text.to_string()).collect();
    verify_requirements(Requires { cmdline_has, ..Requires::default() }, events, cmdline)
}

fn verify_requirements(
    requires: Requires,
    events: &[Event],
    cmdline: &str,
) -> Result<(), VerificationError> {
    let mut machine =
        Machine::new(requires).with_boot_events(&[&build_valid_boot_events(), events].concat());
    machine.evidence.cmdline = format!("{cmdline}\n");
    machine.appraise().map(drop)
}

#[test]
fn command_line_added_after_boot_cannot_hide_the_true_one() {
    let claimed = "BOOT_IMAGE=/vmlinuz safe";
    verify_cmdline_has(&["safe"], &grub_load_events("/vmlinuz safe"), claimed).unwrap();
    let mut events =
        [grub_load_events("/vmlinuz evil"), grub_load_events("/vmlinuz safe")].concat();
    events[1] = grub_event("grub_cmd", "/vmlinuz evil");
    assert_verification_fails(verify_cmdline_has(&["safe"], &events, claimed), &["/vmlinuz evil"]);
    events[0].data = b"grub_cmd: echo\0".into();
    assert_verification_fails(verify_cmdline_has(&["safe"], &events, claimed), &["neither"]);
    events.push(efi_stub_event("safe"));
    assert_verification_fails(verify_cmdline_has(&["safe"], &events, "safe"), &["neither"]);

    verify_cmdline_has(&["safe"], &[efi_stub_event("safe")], "safe").unwrap();
    let relabelled = Event { data: b"Linux initrd\0".into(), ..efi_stub_event("evil") };
    assert_verification_fails(
        verify_cmdline_has(&["safe"], &[relabelled, efi_stub_event("safe")], "safe"),
        &["a measurement of \"safe\""],
    );
}

#[test]
fn required_parameter_must_be_in_effect() {
    let verify_evidence = |required: &[&str], cmdline| {
        verify_cmdline_has(required, &[efi_stub_event(cmdline)], cmdline)
    };
    let required = ["module.sig_enforce=1"];
    for cmdline in
        ["a module.sig_enforce=1 b", "module.sig-enforce=\"1\"", "\"module.sig_enforce=1\""]
    {
        verify_evidence(&required, cmdline).unwrap();
    }
    for cmdline in [
        "quiet",
        "module.sig_enforce=10",
        "module.sig_enforce=1 module.sig-enforce=0",
        "module.sig_enforce=1 a\u{a0}module.sig_enforce=0",
        "note=\"x module.sig_enforce=1 y\"",
        "quiet -- module.sig_enforce=1",
    ] {
        assert_verification_fails(verify_evidence(&required, cmdline), &["cmdline_has"]);
    }
    verify_evidence(&["console=tty0", "console=ttyS0"], "console=tty0 console=ttyS0").unwrap();
}

#[test]
fn command_line_is_compared_by_parameter_as_the_kernel_parses_it() {
    let verify_evidence = |line: &str, cmdline| {
        verify_requirements(
            Requires { cmdline: vec![line.into()], ..Requires::default() },
            &[efi_stub_event(cmdline)],
            cmdline,
        )
    };
    for cmdline in ["ro quiet", " ro  quiet ", "BOOT_IMAGE=\"/my kernel\" ro\tquiet"] {
        verify_evidence("ro quiet", cmdline).unwrap();
        verify_evidence("ro \r\n quiet", cmdline).unwrap();
    }
    for cmdline in [
        "quiet ro",
        "ro quiet -- single",
        "BOOT_IMAGE=/vmlinuz\tinit=/bin/sh ro quiet",
        "BOOT_IMAGE=/vmlinuz\u{a0}init=/bin/sh ro quiet",
        "BOOT_IMAGE=\"/vmlinuz ro quiet",
    ] {
        assert_verification_fails(
            verify_evidence("ro quiet", cmdline),
            &["booted with other parameters"],
        );
    }
    assert_verification_fails(
        verify_evidence("note=\"a b\"", "note=\"a  b\""),
        &["booted with other parameters"],
    );
}

/// The strings are those that canonical/secboot has seen in real logs.
#[test]
fn firmware_actions_that_record_dma_settings_do_not_disprove_secure_boot() {
    let with_action =
        |action: &str| verify_modified_boot(|events| events.insert(0, event(7, ACTION, action)));
    for action in [
        "DMA Protection Disabled",
        "DMA Protection Disabled\0",
        "Security Level is Downgraded to 0",
        "\"SVM CPU Virtualization\":\"Enable\";\"DMA protection\":\"Enable\";\
         \"Pre-boot DMA protection\":\"All PCIe devices\";",
    ] {
        with_action(action).unwrap();
    }
    assert_verification_fails(with_action("UEFI Debug Mode"), &["debugger"]);
    assert_verification_fails(with_action("UEFI Debug Mode\0"), &["unknown EV_EFI_ACTION"]);
}

#[test]
fn hibernate_thaw_is_allowed_only_directly_after_enter_initrd() {
    let appraise_after = |phases: &[&str]| {
        let mut machine = create_pinned_machine(11);
        for phase in phases {
            machine.extend(11, phase);
        }
        machine.appraise()
    };
    appraise_after(&["enter-initrd", "hibernate-thaw"]).unwrap();
    assert_verification_fails(appraise_after(&["hibernate-thaw"]), &["PCR 11"]);
    assert_verification_fails(
        appraise_after(&["enter-initrd", "hibernate-thaw", "leave-initrd"]),
        &["PCR 11"],
    );
}
