//! The evidence file: `RVATTEST`, a little-endian 16-bit version, then postcard. Fields are encoded
//! by position, so any change here is a new version.

use ravelin_proto::frame;
use serde::{Deserialize, Serialize};

use crate::policy::VerifiedPolicy;
use crate::{Bank, Pcrs, VerificationError, sha256};

const MAGIC: &[u8] = b"RVATTEST";
const VERSION: u16 = 1;

/// The data that the TPM signs. A caller chooses only the nonce.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Statement {
    /// The verifier's random bytes.
    pub nonce: Vec<u8>,
    /// The fingerprint of the policy's owner.
    pub owner: [u8; 32],
    /// The digest of the policy in force.
    pub policy: [u8; 32],
    /// The enrolled kind.
    pub kind: String,
    /// The helper is in development mode, on a software TPM.
    pub simulator: bool,
}

impl Statement {
    /// The valid lengths of a nonce.
    pub const NONCE_BYTES: std::ops::RangeInclusive<usize> = 8..=64;

    pub fn new(nonce: &[u8], policy: &VerifiedPolicy, kind: &str, simulator: bool) -> Self {
        let owner = policy.owner();
        let policy = policy.digest();
        Self { nonce: nonce.to_vec(), owner, policy, kind: kind.to_owned(), simulator }
    }

    /// The quote's qualifying data, which is also the nonce of a NitroTPM document.
    pub fn qualifying_data(&self) -> [u8; 32] {
        sha256(&encode(self))
    }
}

/// The verifier's untrusted input. A field that a machine cannot provide is empty.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Evidence {
    /// The statement whose hash is the quote's qualifying data.
    pub statement: Statement,
    /// The attestation key's TPMT_PUBLIC.
    pub key: Vec<u8>,
    /// A TPMS_ATTEST.
    pub quote: Vec<u8>,
    /// A TPMT_SIGNATURE.
    pub signature: Vec<u8>,
    /// The bank that was quoted.
    pub bank: Bank,
    /// The PCRs that were quoted.
    pub pcrs: Pcrs,
    /// The firmware's event log.
    pub event_log: Vec<u8>,
    /// systemd's log of the measurements made after the firmware's.
    pub systemd_log: Vec<u8>,
    /// The content of `/proc/cmdline`.
    pub cmdline: String,
    /// The certificate of the attestation key, or else of the endorsement key, as stored in the
    /// TPM.
    pub certificate: Vec<u8>,
    /// CA certificates in any order. Each entry is PEM or DER, and may contain several.
    pub chain: Vec<Vec<u8>>,
    /// AWS's attestation document.
    pub nitro_document: Vec<u8>,
    /// Azure's HCL report.
    pub hcl_report: Vec<u8>,
}

impl Evidence {
    /// The maximum size of an evidence file.
    pub const MAX_BYTES: usize = 12 << 20;

    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    /// Whether `file` starts with the magic number of an evidence file.
    pub fn has_magic(file: &[u8]) -> bool {
        file.starts_with(MAGIC)
    }

    pub fn decode(file: &[u8]) -> Result<Self, VerificationError> {
        let malformed = |found: &str| VerificationError::malformed("evidence file", found);
        if file.len() > Self::MAX_BYTES {
            return Err(malformed(&format!("more than the limit of {} bytes", Self::MAX_BYTES)));
        }
        let (version, body) = file
            .strip_prefix(MAGIC)
            .and_then(<[u8]>::split_first_chunk)
            .ok_or_else(|| malformed("a file that `ravelin attest` did not write"))?;
        match u16::from_le_bytes(*version) {
            VERSION => frame::decode(body).map_err(|_| malformed("content that does not decode")),
            other => Err(VerificationError::new(
                "evidence file",
                format!("format {VERSION}"),
                format!("format {other}"),
                "A later release wrote it: upgrade Ravelin",
            )),
        }
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    let header = [MAGIC, &VERSION.to_le_bytes()].concat();
    postcard::to_extend(value, header).expect("evidence is serializable")
}
