//! Validates a kind's requirements, and selects the PCRs and the bank that they need quoted.

use std::collections::BTreeSet;

use ravelin_proto::policy::Platform::{Aws, Azure, CustomCa, Gce};
use ravelin_proto::policy::{Platform, Requires};

use crate::Bank;

/// Why a kind's requirements are invalid.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("`{key}` can be proven only on platform {}, not {platform}", join_names(platforms))]
    Unprovable { key: &'static str, platforms: &'static [Platform], platform: Platform },
    #[error("platform custom-ca needs `ca`, the CA that issues the certificates")]
    MissingCa,
    #[error("PCR {0} proves nothing: there are 24, and software can reset 16 and 23")]
    ResettablePcr(u8),
    #[error(
        "PCR {index} needs {bank} values of {} hex digits: a kind uses one bank, which is never \
         sha1, and is sha384 on aws",
        bank.size() * 2
    )]
    InvalidPcrValues { index: u8, bank: Bank },
}

fn join_names(platforms: &[Platform]) -> String {
    Vec::from_iter(platforms.iter().map(|platform| platform.name())).join(" or ")
}

/// Returns the exact set of PCRs to quote: the firmware's, and any others that `requires` uses.
pub fn select_pcrs(requires: &Requires) -> BTreeSet<u8> {
    let loader_pcrs = [8, 9].into_iter().filter(|_| uses_cmdline(requires));
    (0..8).chain(loader_pcrs).chain(requires.pcrs.keys().copied()).collect()
}

/// Returns the bank to quote, or `None` if any except SHA-1 is acceptable.
pub fn select_bank(requires: &Requires) -> Option<Bank> {
    match (requires.platform, requires.pcrs.values().flatten().next()) {
        (Aws, _) => Some(Bank::Sha384),
        (_, Some(value)) => Bank::from_size(value.len()),
        // Their firmware measures into this bank. Fixing it stops root from choosing an unextended
        // one.
        (Gce | Azure, None) => Some(Bank::Sha256),
        (_, None) => None,
    }
}

pub(crate) fn uses_cmdline(requires: &Requires) -> bool {
    !requires.cmdline.is_empty() || !requires.cmdline_has.is_empty()
}

/// Rejects requirements that no machine could meet, or that would prove nothing.
pub fn check(requires: &Requires) -> Result<(), Error> {
    let platform = requires.platform;
    for (key, is_set, platforms) in [
        ("project", !requires.project.is_empty(), &[Gce] as &[_]),
        ("zone", !requires.zone.is_empty(), &[Gce]),
        ("region", !requires.region.is_empty(), &[Gce, Aws]),
        ("instance", !requires.instance.is_empty(), &[Gce, Aws, Azure]),
        ("confidential", requires.confidential, &[Gce, Azure]),
        ("ca", !requires.cas.is_empty(), &[CustomCa]),
    ] {
        if is_set && !platforms.contains(&platform) {
            return Err(Error::Unprovable { key, platforms, platform });
        }
    }
    if platform == CustomCa && requires.cas.is_empty() {
        return Err(Error::MissingCa);
    }
    let bank = select_bank(requires).filter(|bank| *bank != Bank::Sha1).unwrap_or_default();
    for (index, values) in &requires.pcrs {
        if *index == 16 || *index >= 23 {
            return Err(Error::ResettablePcr(*index));
        }
        if values.is_empty() || values.iter().any(|value| value.len() != bank.size()) {
            return Err(Error::InvalidPcrValues { index: *index, bank });
        }
    }
    Ok(())
}
