//! Legitimate PCR extensions that occur after the firmware's log ends.
//!
//! Only known strings are accepted. If any digest in systemd's log were, a measurement that a
//! policy forbids could be presented as a post-boot one.

use crate::Bank;

const SEPARATOR: &str = "os-separator";
const PHASES: [&str; 4] = ["enter-initrd", "leave-initrd", "sysinit", "ready"];
/// A resumed system continues where it was, so no later phase follows.
const RESUME_PHASES: [&str; 2] = ["enter-initrd", "hibernate-thaw"];
/// Some firmware extends these and logs neither.
const EXIT_BOOT_SERVICES: [&str; 2] =
    ["Exit Boot Services Invocation", "Exit Boot Services Returned with Success"];
const MAX_MEASUREMENTS: usize = 256;

/// Whether known measurements extend `logged_value`, the value at the end of the firmware's log, to
/// `quoted_value`.
pub fn can_extend_to(
    bank: Bank,
    pcr: u8,
    logged_value: &[u8],
    quoted_value: &[u8],
    systemd_log: &[u8],
) -> bool {
    let sequences = match pcr {
        5 => vec![vec![SEPARATOR], [&EXIT_BOOT_SERVICES[..], &[SEPARATOR]].concat()],
        9 => vec![vec![SEPARATOR], find_pcr9_measurements(systemd_log)],
        0..=7 | 12..=14 => vec![vec![SEPARATOR]],
        // The first two come only from an initrd that runs systemd.
        11 => vec![PHASES.to_vec(), PHASES[2..].to_vec(), RESUME_PHASES.to_vec()],
        _ => Vec::new(),
    };
    logged_value == quoted_value
        || sequences.iter().any(|measurements| {
            let mut value = logged_value.to_vec();
            measurements.iter().any(|measurement| {
                value = bank.hash([&value, &bank.hash([measurement])]);
                value == quoted_value
            })
        })
}

/// Returns the strings measured into PCR 9 in systemd's log. They contain TPM Names, so they cannot
/// be constants. The log is JSON, but these strings have no escapes, and the replay detects a wrong
/// parse.
fn find_pcr9_measurements(systemd_log: &[u8]) -> Vec<&str> {
    let records = systemd_log.split(|byte| *byte == 0x1e).flat_map(str::from_utf8);
    records
        .filter(|record| record.contains(r#""pcr":9,"#))
        .filter_map(|record| record.split_once(r#""string":""#)?.1.split('"').next())
        .filter(|measurement| {
            [SEPARATOR, "nvpcr-separator"].contains(measurement)
                || measurement.starts_with("nvpcr-init:")
        })
        .take(MAX_MEASUREMENTS)
        .collect()
}
