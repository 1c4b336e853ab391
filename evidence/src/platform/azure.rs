//! Azure's attestation key certificates, and the report of a confidential VM's paravisor.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::Identity;
use crate::cert::Certificate;
use crate::key::{PublicKey, Signature};
use crate::reader::Reader;
use crate::{Bank, VerificationError};

const ATTESTATION_KEY: &str = "2.23.133.8.3";

pub(super) fn fill_identity(
    leaf: &Certificate,
    identity: &mut Identity,
) -> Result<(), VerificationError> {
    let subject = leaf.subject();
    let usage = leaf.x509.extended_key_usage().ok().flatten();
    let has_attestation_usage = usage.is_some_and(|usage| {
        usage.value.other.iter().any(|oid| oid.to_id_string() == ATTESTATION_KEY)
    });
    let lowercase_subject = subject.to_ascii_lowercase();
    match lowercase_subject.strip_suffix(".azure.windows.net").and_then(|name| name.split_once('.'))
    {
        Some((id, vm_type @ ("trustedvm" | "confidentialvm"))) if has_attestation_usage => {
            identity.instance = Some(id.to_owned());
            identity.confidential = Some(vm_type == "confidentialvm");
            identity.name = Some(subject);
            Ok(())
        }
        _ => Err(VerificationError::new(
            "platform",
            "the attestation key certificate of a Trusted Launch or confidential VM",
            format!("one for {subject:?}"),
            "Microsoft issued it for something else",
        )),
    }
}

/// An HCL report whose claims match the digest in its hardware report. [`Self::is_signed_by`]
/// verifies the hardware report itself.
#[derive(Clone, Copy, Debug)]
pub struct HclReport<'a> {
    /// `sev-snp` or `tdx`.
    pub technology: &'static str,
    /// A JSON object: the vTPM's keys and the VM's configuration.
    pub claims: &'a [u8],
    hardware: &'a [u8],
}

impl<'a> HclReport<'a> {
    pub const MAGIC: &'static [u8] = b"HCLA";

    /// Returns `None` for the report of a VM that is not confidential.
    pub fn parse(bytes: &'a [u8]) -> Result<Option<Self>, VerificationError> {
        let mut reader = Reader::new("HCL report", bytes);
        if !reader.take(32)?.starts_with(Self::MAGIC) {
            return Err(reader.build_error("no HCLA header"));
        }
        let hardware = reader.take(1184)?;
        let _size_and_version = reader.take(8)?;
        let (technology, report_data) = match reader.read_u32_le()? {
            2 => ("sev-snp", &hardware[0x50..]),
            4 => ("tdx", &hardware[0x80..]),
            _ => return Ok(None),
        };
        let hash = match reader.read_u32_le()? {
            1 => Bank::Sha256,
            2 => Bank::Sha384,
            3 => Bank::Sha512,
            _ => return Err(reader.build_error("an unknown hash")),
        };
        let claims = reader.read_length_prefixed()?;
        let digest = hash.hash([claims]);
        if !report_data.starts_with(&digest) {
            return Err(VerificationError::new(
                "HCL report",
                format!("claims with the digest {}", hex::encode(&report_data[..digest.len()])),
                hex::encode(digest),
                "The report was changed",
            ));
        }
        Ok(Some(Self { technology, claims, hardware }))
    }

    /// Whether the claims list `key`. A substring search suffices, and avoids a JSON parser.
    pub fn lists_key(&self, key: &PublicKey) -> bool {
        let PublicKey::Rsa { modulus, .. } = key else { return false };
        let quoted_modulus = format!("\"{}\"", URL_SAFE_NO_PAD.encode(modulus));
        str::from_utf8(self.claims).is_ok_and(|claims| claims.contains(&quoted_modulus))
    }

    /// Whether this is an SEV-SNP report from the paravisor's level, VMPL 0, signed by this VCEK.
    pub fn is_signed_by(&self, vcek: &PublicKey) -> bool {
        let (signed, signature) = self.hardware.split_at(0x2a0);
        let read_integer = |offset: usize| {
            signature[offset..offset + 72].iter().rev().copied().collect::<Vec<_>>()
        };
        self.technology == "sev-snp"
            && signed[0x30..0x34] == [0; 4]
            && vcek.verify_signature(
                signed,
                Signature::Ecdsa(&read_integer(0), &read_integer(72)),
                Bank::Sha384,
            )
    }
}

pub(super) fn check_report(bytes: &[u8], key: &PublicKey) -> Result<(), VerificationError> {
    if bytes.starts_with(HclReport::MAGIC)
        && HclReport::parse(bytes)?.is_some_and(|report| !report.lists_key(key))
    {
        return Err(VerificationError::new(
            "HCL report",
            "one that lists the attestation key",
            "one for other keys",
            "The report is from another VM",
        ));
    }
    Ok(())
}
