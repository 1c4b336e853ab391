//! Verification of a large event log, compared with hashing the same bytes once.

use std::hint::black_box;

use ravelin_evidence::boot::{self, SecureBoot, cmdline};
use ravelin_evidence::log::EventLog;
use ravelin_evidence::{Bank, sha256};

use super::LINEAR;
use crate::measure::measure_medians;
use crate::table::{Goal, Table};

const CMDLINE: &str = "/vmlinuz quiet";

fn encode_event(pcr: u32, event_type: u32, measured: &[u8], data: &[u8]) -> Vec<u8> {
    let start = [pcr, event_type, 1].map(u32::to_le_bytes).concat();
    [&start[..], &[0x0b, 0], &sha256(measured), &(data.len() as u32).to_le_bytes(), data].concat()
}

/// Builds the worst case: a log of short events, each of which the verifier must hash and replay.
fn build_log(bytes: usize) -> Vec<u8> {
    let mut log = [&[0, 0, 0, 0, 3, 0, 0, 0], &[0; 20][..], &[33, 0, 0, 0]].concat();
    log.extend(b"Spec ID Event03\0\0\0\0\0\0\x02\0\x02\x01\0\0\0\x0b\0\x20\0\0");
    log.extend(encode_event(7, 4, &[0; 4], &[0; 4]));
    let grub = |command: &str| {
        encode_event(8, 13, command.as_bytes(), format!("grub_cmd: {command}\0").as_bytes())
    };
    while log.len() < bytes {
        log.extend(grub("set timeout=5"));
    }
    [log, grub(&format!("linux {CMDLINE}")), grub(CMDLINE)].concat()
}

/// Runs every check that a policy can require: each PCR, Secure Boot and the command line.
fn verify(bytes: &[u8]) {
    let log = EventLog::parse(black_box(bytes)).unwrap();
    let bank = Bank::Sha256;
    assert_eq!(black_box(log.replay(bank)).len(), 2);
    assert_eq!(boot::read_secure_boot(&log, bank), SecureBoot::NotLogged);
    cmdline::verify_measurement(&log, bank, &format!("BOOT_IMAGE={CMDLINE}")).unwrap();
}

pub fn run(table: &mut Table) {
    let small = build_log(100_000);
    let large = build_log(1_000_000);
    let hash = || {
        black_box(sha256(black_box(&large)));
    };
    let [small, large, hash] =
        measure_medians(101, [&|| verify(&small), &|| verify(&large), &hash]);
    table.compare("1 MB of short events", large, ("one SHA-256 of it", hash), Goal::Under(20e-3));
    table.compare("The same", large, ("100 kB", small), LINEAR);
}
