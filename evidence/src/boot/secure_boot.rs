//! Secure Boot's state, from the events of PCRs 7 and 4.

use std::collections::BTreeSet;
use std::fmt;

use crate::log::{Event, EventLog};
use crate::reader::Reader;
use crate::{Bank, VerificationError};

const SEPARATOR: u32 = 4;
const VARIABLE: u32 = 0x8000_0001;
const APPLICATION: u32 = 0x8000_0003;
const ACTION: u32 = 0x8000_0007;
const AUTHORITY: u32 = 0x8000_00e0;
/// The vendor GUID of the standard UEFI variables, in its in-memory byte order.
const EFI_GLOBAL_VARIABLE: [u8; 16] =
    *b"\x61\xdf\xe4\x8b\xca\x93\xd2\x11\xaa\x0d\x00\xe0\x98\x03\x2b\x8c";
const BOOT_ACTIONS: [&str; 2] =
    ["Calling EFI Application from Boot Option", "Returning from EFI Application from Boot Option"];
/// EV_EFI_ACTION events with which genuine firmware records a DMA setting in PCR 7. None of them
/// changes which images Secure Boot accepts.
const SETTING_ACTIONS: [&[u8]; 4] = [
    b"DMA Protection Disabled",
    b"DMA Protection Disabled\0",
    // Thunderbolt's security level.
    b"Security Level is Downgraded to 0",
    // HP, with "Measure Additional DMA Settings" set to PCR 7.
    b"\"SVM CPU Virtualization\":\"Enable\";\"DMA protection\":\"Enable\";\
      \"Pre-boot DMA protection\":\"All PCIe devices\";",
];

/// Secure Boot's state according to an event log.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SecureBoot {
    On,
    Off,
    /// The variable was measured, and had no value.
    Empty,
    NotLogged,
    /// Enabled, but the firmware did not verify and measure the image that it started.
    Unmeasured,
    /// Enabled, but shim's validation is disabled.
    Bypassed,
    /// PCR 7 has an event that a valid boot never produces.
    Unsound(&'static str),
}

impl fmt::Display for SecureBoot {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::On => formatter.write_str("on"),
            Self::Off => formatter.write_str("off"),
            Self::Empty => formatter.write_str("empty variable"),
            Self::NotLogged => formatter.write_str("not logged"),
            Self::Unmeasured => {
                formatter.write_str("switched on, but what was booted was not measured")
            }
            Self::Bypassed => formatter.write_str("switched on, but shim's checks are off"),
            Self::Unsound(anomaly) => write!(formatter, "not proven, as PCR 7 has {anomaly}"),
        }
    }
}

impl SecureBoot {
    pub(super) fn require(self) -> Result<(), VerificationError> {
        let cause = match self {
            Self::On => return Ok(()),
            Self::Off | Self::Empty => "Switch Secure Boot on in the VM's or firmware's settings",
            Self::NotLogged => "The firmware has no Secure Boot, or does not measure it",
            Self::Unmeasured => {
                "The kernel was loaded past the firmware's checks, as by QEMU's -kernel: \
                 boot a signed loader from disk"
            }
            Self::Bypassed => "Run `mokutil --enable-validation`, and reboot",
            Self::Unsound(_) => {
                "The log was forged, or the firmware is being debugged or measures an event that \
                 Ravelin does not know"
            }
        };
        Err(VerificationError::new("secure_boot", "on", self.to_string(), cause))
    }
}

/// Returns the state that `log` claims. [`super::Boot::secure_boot`] verifies it against a quote.
pub fn read_secure_boot(log: &EventLog, bank: Bank) -> SecureBoot {
    let settings = match read_settings(log, bank) {
        Ok(settings) => settings,
        Err(anomaly) => return SecureBoot::Unsound(anomaly),
    };
    let is_application_start = |event: Event| {
        event.event_type == APPLICATION
            && !event.is_separator()
            && !BOOT_ACTIONS.iter().any(|action| event.measures(action.as_bytes()))
    };
    match settings.state {
        None => SecureBoot::NotLogged,
        Some([]) => SecureBoot::Empty,
        Some([1]) if settings.is_bypassed => SecureBoot::Bypassed,
        Some([1])
            if settings.has_authorized_image && log.events(bank, 4).any(is_application_start) =>
        {
            SecureBoot::On
        }
        Some([1]) => SecureBoot::Unmeasured,
        Some(_) => SecureBoot::Off,
    }
}

struct Settings<'a> {
    /// The value of the `SecureBoot` variable.
    state: Option<&'a [u8]>,
    /// The log has the separator, and an authority event for an image.
    has_authorized_image: bool,
    is_bypassed: bool,
}

/// Requires each event's data to match its digest and its type. An event then cannot be hidden by
/// changing its type, and one added after boot follows the real separator.
fn read_settings<'a>(log: &EventLog<'a>, bank: Bank) -> Result<Settings<'a>, &'static str> {
    let mut seen_variables = BTreeSet::new();
    let mut state = None;
    let mut has_separator = false;
    let mut has_authority = false;
    let mut is_bypassed = false;
    for event in log.events(bank, 7) {
        // Some releases of shim log one byte more than they measure.
        let truncated_data = event.data.split_last().filter(|_| event.event_type == AUTHORITY);
        if !event.measures(event.data)
            && !truncated_data.is_some_and(|(_, data)| event.measures(data))
        {
            return Err("an event whose data is not what was measured");
        }
        match event.event_type {
            SEPARATOR if has_separator => return Err("a second separator"),
            SEPARATOR if event.is_separator() => has_separator = true,
            SEPARATOR => return Err("a separator that marks a firmware error"),
            ACTION if event.data == b"UEFI Debug Mode" => return Err("a firmware debugger's mark"),
            ACTION if SETTING_ACTIONS.contains(&event.data) => {}
            ACTION => return Err("an unknown EV_EFI_ACTION event"),
            VARIABLE if has_separator => return Err("a variable after the separator"),
            VARIABLE | AUTHORITY => {
                let (vendor, name, value) =
                    parse_variable(event.data).ok_or("a malformed variable")?;
                if !seen_variables.insert((vendor, name)) && event.event_type == VARIABLE {
                    return Err("the same variable twice");
                }
                if event.event_type == AUTHORITY {
                    has_authority = true;
                    is_bypassed |= value == [1] && name == super::encode_utf16_le("MokSBState");
                } else if vendor == EFI_GLOBAL_VARIABLE
                    && name == super::encode_utf16_le("SecureBoot")
                {
                    state = Some(value);
                }
            }
            _ => return Err("an event of an unknown type"),
        }
    }
    Ok(Settings { state, has_authorized_image: has_separator && has_authority, is_bypassed })
}

/// Parses a UEFI_VARIABLE_DATA into its vendor, name and value.
fn parse_variable(data: &[u8]) -> Option<([u8; 16], &[u8], &[u8])> {
    let mut reader = Reader::new("UEFI variable", data);
    let vendor = reader.read_array().ok()?;
    let mut read_length = || usize::try_from(u64::from_le_bytes(reader.read_array().ok()?)).ok();
    let name = read_length()?.checked_mul(2)?;
    let value = read_length()?;
    Some((vendor, reader.take(name).ok()?, reader.take(value).ok()?))
}
