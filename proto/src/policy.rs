//! The signed policy, as version 2 of its format stores it. Fields are encoded by position, so a
//! change to a released version is a new version. `ravelin-evidence` has the layout of version 1.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::net::{NetRule, SecretRule};
use crate::pattern::Pattern;
use crate::request::Limits;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Policy {
    pub name: String,
    pub serial: u64,
    pub kinds: BTreeMap<String, Kind>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Kind {
    pub callers: Callers,
    pub requires: Requires,
    pub allows: Allows,
}

/// What a machine must prove. An empty list requires nothing. Otherwise one entry must match.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Requires {
    /// Any but `Any` and `Simulator` has to be certified.
    pub platform: Platform,
    /// GCE project ids or numbers.
    pub project: Vec<String>,
    /// GCE or AWS regions.
    pub region: Vec<String>,
    /// GCE zones.
    pub zone: Vec<String>,
    /// Instance ids, as the cloud's certificate gives them.
    pub instance: Vec<String>,
    /// For `CustomCa`: the SHA-256 of each CA certificate's DER.
    pub cas: Vec<[u8; 32]>,
    /// Secure Boot was on, and what it started was measured.
    pub secure_boot: bool,
    /// The VM is a confidential one.
    pub confidential: bool,
    /// The allowed values of each PCR. Their length identifies the bank, which all of them share.
    pub pcrs: BTreeMap<u8, Vec<Vec<u8>>>,
    /// Whole kernel command lines, leaving out the `BOOT_IMAGE=` that GRUB puts first.
    pub cmdline: Vec<String>,
    /// Parameters that must ALL be on the kernel command line, and not be overridden there.
    pub cmdline_has: Vec<String>,
}

/// What a machine runs on.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum Platform {
    /// Any machine with the enrolled TPM.
    #[default]
    Any,
    Simulator,
    Gce,
    Aws,
    Azure,
    Hardware,
    CustomCa,
}

impl Platform {
    pub const ALL: [Self; 7] = [
        Self::Gce,
        Self::Aws,
        Self::Azure,
        Self::Hardware,
        Self::CustomCa,
        Self::Simulator,
        Self::Any,
    ];

    /// Returns the name that a policy's source uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Any => "any",
            Self::Simulator => "simulator",
            Self::Gce => "gce",
            Self::Aws => "aws",
            Self::Azure => "azure",
            Self::Hardware => "hardware",
            Self::CustomCa => "custom-ca",
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// The input that is not the name of a [`Platform`].
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error("{0:?} is not a platform: use one of {names}", names = Platform::ALL.map(Platform::name).join(", "))]
pub struct UnknownPlatform(pub String);

impl FromStr for Platform {
    type Err = UnknownPlatform;

    fn from_str(input: &str) -> Result<Self, UnknownPlatform> {
        let is_match = |platform: &Self| platform.name().eq_ignore_ascii_case(input);
        Self::ALL.into_iter().find(is_match).ok_or_else(|| UnknownPlatform(input.into()))
    }
}

/// Who may spawn: a caller with one of these uids, or in one of these groups.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Callers {
    /// User ids.
    pub uids: Vec<u32>,
    /// Group ids, primary or supplementary.
    pub gids: Vec<u32>,
}

/// A kind's maximum permissions. An empty list allows nothing, and an absent limit is unlimited.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Allows {
    /// Paths that may be read recursively: absolute, with no `.`, `..` or trailing slash.
    pub read: Vec<String>,
    /// Paths that may be written recursively, in the same form.
    pub write: Vec<String>,
    /// Added to every request.
    pub deny: Vec<Pattern>,
    /// Where a sandbox may connect.
    pub net: Vec<NetRule>,
    /// The host's Unix sockets, or directories of them, that a request may name.
    pub sockets: Vec<String>,
    /// Ports that may be published on the host's loopback.
    pub publish: Vec<u16>,
    /// Sealed secrets that may be used, each with its host and header.
    pub secrets: Vec<SecretRule>,
    /// The limits on one sandbox, and on the sum of a caller's sandboxes.
    pub limits: Limits,
    /// The directories under which a caller's image cache may be.
    pub images: Vec<String>,
    /// Whether commands in an image may have uid 0 in their user namespace.
    pub root: bool,
}
