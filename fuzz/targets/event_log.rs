#![no_main]

use ravelin_evidence::boot::{self, cmdline, post_boot};
use ravelin_evidence::log::EventLog;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(log) = EventLog::parse(bytes) else { return };
    for bank in log.banks() {
        assert!(log.replay(bank).values().all(|value| value.len() == bank.size()));
        boot::read_secure_boot(&log, bank);
        boot::read_gce_technology(&log, bank);
        let _ = cmdline::verify_measurement(&log, bank, "BOOT_IMAGE=/vmlinuz quiet");
        assert!(!post_boot::can_extend_to(bank, 9, &log.replay_pcr(bank, 9), &[], bytes));
    }
});
