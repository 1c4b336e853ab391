//! Measured boot: the claims of the event log, verified against a quote.

pub mod cmdline;
pub mod post_boot;
mod secure_boot;

use ravelin_proto::policy::{Platform, Requires};

pub use self::secure_boot::{SecureBoot, read_secure_boot};
use crate::log::EventLog;
use crate::quote::VerifiedQuote;
use crate::{Bank, Evidence, VerificationError, requires};

/// Returns the confidential computing technology that a log from GCE's firmware claims.
pub fn read_gce_technology(log: &EventLog, bank: Bank) -> Option<&'static str> {
    // Only the firmware can have extended PCR 0 before its separator.
    let firmware_events = log.events(bank, 0).take_while(|event| !event.is_separator());
    let byte = firmware_events
        .filter(|event| event.measures(event.data))
        .find_map(|event| event.data.strip_prefix(b"GCE NonHostInfo\0")?.first())?;
    ["none", "sev", "sev-es", "tdx", "sev-snp"].get(usize::from(*byte)).copied()
}

/// One machine's boot. Each method replays only the PCRs that its result depends on.
pub struct Boot<'a> {
    evidence: &'a Evidence,
    quote: &'a VerifiedQuote,
    log: Result<EventLog<'a>, VerificationError>,
}

impl<'a> Boot<'a> {
    pub fn new(evidence: &'a Evidence, quote: &'a VerifiedQuote) -> Self {
        Self { evidence, quote, log: EventLog::parse(&evidence.event_log) }
    }

    pub fn secure_boot(&self) -> Result<SecureBoot, VerificationError> {
        Ok(read_secure_boot(self.verify_replay("secure_boot", &[7, 4])?, self.quote.bank()))
    }

    /// Verifies the evidence's command line, and returns the component that measured it.
    pub fn cmdline(&self) -> Result<cmdline::Loader, VerificationError> {
        let log = self.verify_replay("cmdline", &[8, 9])?;
        cmdline::verify_measurement(log, self.quote.bank(), &self.evidence.cmdline)
    }

    /// The result is valid only on a machine that is certified as a GCE instance.
    pub fn gce_technology(&self) -> Result<Option<&'static str>, VerificationError> {
        Ok(read_gce_technology(self.verify_replay("confidential", &[0])?, self.quote.bank()))
    }

    /// Returns the log if it replays to the quoted value of each of `pcrs`.
    pub fn verify_replay(
        &self,
        requirement: &str,
        pcrs: &[u8],
    ) -> Result<&EventLog<'a>, VerificationError> {
        let log = self.log.as_ref().map_err(|error| VerificationError {
            requirement: format!("{requirement}: {}", error.requirement),
            ..error.clone()
        })?;
        let bank = self.quote.bank();
        for &pcr in pcrs {
            let logged = log.replay_pcr(bank, pcr);
            if !self.matches_quote(pcr, &logged) {
                let events = log.events(bank, pcr).count();
                return Err(VerificationError::new(
                    format!("{requirement}: replay of PCR {pcr}"),
                    format!("{}, from the log's {events} {bank} events", hex::encode(logged)),
                    self.format_quoted_value(pcr),
                    "Something extended it without logging that, or the log is from another \
                     boot or was changed. If a reboot does not help, the firmware logs wrongly",
                ));
            }
        }
        Ok(log)
    }

    fn matches_quote(&self, pcr: u8, value: &[u8]) -> bool {
        self.quote.pcrs().get(&pcr).is_some_and(|quoted| {
            post_boot::can_extend_to(
                self.quote.bank(),
                pcr,
                value,
                quoted,
                &self.evidence.systemd_log,
            )
        })
    }

    fn format_quoted_value(&self, pcr: u8) -> String {
        self.quote.pcrs().get(&pcr).map_or_else(|| "no quoted value".into(), hex::encode)
    }

    pub(crate) fn check(
        &self,
        requires: &Requires,
        simulator: bool,
    ) -> Result<(), VerificationError> {
        let uses_gce_log = requires.confidential && requires.platform == Platform::Gce;
        let uses_cmdline = requires::uses_cmdline(requires);
        let uses_bank =
            uses_gce_log || uses_cmdline || requires.secure_boot || !requires.pcrs.is_empty();
        if uses_bank && !simulator {
            self.check_bank()?;
        }
        if requires.secure_boot {
            self.secure_boot()?.require()?;
        }
        if uses_gce_log && self.gce_technology()?.is_none_or(|technology| technology == "none") {
            return Err(crate::platform::build_not_confidential_error());
        }
        if uses_cmdline {
            self.cmdline()?;
            cmdline::check(requires, &self.evidence.cmdline)?;
        }
        requires.pcrs.iter().try_for_each(|(pcr, values)| self.check_pcr(*pcr, values))
    }

    /// Rejects a bank that the firmware did not extend: any later user of the TPM can choose its
    /// values.
    fn check_bank(&self) -> Result<(), VerificationError> {
        let bank = self.quote.bank();
        let is_unextended = |value: &Vec<u8>| value.iter().rev().skip(1).all(|byte| *byte == 0);
        let is_unlogged = self.log.as_ref().is_ok_and(|log| !log.banks().contains(&bank));
        if is_unlogged || self.quote.pcrs().get(&0).is_none_or(is_unextended) {
            return Err(VerificationError::new(
                "PCR bank",
                format!("the firmware's measurements in the {bank} bank"),
                "none",
                "The firmware measures into another bank, or not at all: see its TPM settings",
            ));
        }
        Ok(())
    }

    fn check_pcr(&self, pcr: u8, values: &[Vec<u8>]) -> Result<(), VerificationError> {
        if values.iter().any(|value| self.matches_quote(pcr, value)) {
            return Ok(());
        }
        let logged = self.log.as_ref().map(|log| log.replay_pcr(self.quote.bank(), pcr));
        let cause = match (pcr, self.secure_boot()) {
            _ if logged.is_ok_and(|value| values.contains(&value)) => {
                "It was right when the firmware's log ended, so something extended it since".into()
            }
            (7, Ok(state)) if state != SecureBoot::On => format!("Secure Boot's state is: {state}"),
            _ => format!(
                "It changes with {}: if that was meant, sign the new value",
                describe_pcr(pcr)
            ),
        };
        let expected = values.iter().map(hex::encode).collect::<Vec<_>>().join(" or ");
        Err(VerificationError::new(
            format!("PCR {pcr}"),
            expected,
            self.format_quoted_value(pcr),
            cause,
        ))
    }
}

fn describe_pcr(pcr: u8) -> &'static str {
    match pcr {
        0 => "the firmware",
        1 => "the firmware's settings and the boot order",
        2 | 3 => "devices' firmware",
        4 => "the boot loader and the kernel",
        5 => "the partition table",
        7 => "Secure Boot's state, keys and revocations",
        8 => "GRUB's commands and the kernel command line",
        9 => "the kernel, its command line and its initrd",
        10 => "the files that IMA measures",
        11 => "the unified kernel image",
        12 | 13 => "systemd-boot's command line, credentials and extensions",
        14 => "shim's keys",
        15 => "the machine id and the file systems",
        _ => "whatever extends it",
    }
}

fn encode_utf16_le(input: &str) -> Vec<u8> {
    input.encode_utf16().flat_map(u16::to_le_bytes).collect()
}
