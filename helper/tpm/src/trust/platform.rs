//! Loads each platform's certificate and certified key from the TPM. Both are untrusted until
//! verified.

use ravelin_evidence::Evidence;
use ravelin_proto::policy::Platform;
use tss_esapi::abstraction::AsymmetricAlgorithmSelection::{self as Algorithm, Ecc, Rsa};
use tss_esapi::abstraction::ek::create_ek_public_from_default_template_2 as default_template;
use tss_esapi::interface_types::ecc::EccCurve::{NistP256, NistP384};
use tss_esapi::interface_types::key_bits::RsaKeyBits::{Rsa2048, Rsa3072};
use tss_esapi::traits::Marshall;

use super::nitro;
use crate::Error;
use crate::tpm::{self, Key, Tpm};

/// The NV indices of GCE's certificates, each followed by its key's template. ECC is first because
/// it is faster to derive.
const GCE_CERTIFICATE_INDICES: [u32; 2] = [0x01c1_0002, 0x01c1_0000];
const AZURE_CERTIFICATE_INDEX: u32 = 0x01c1_01d0;
const AZURE_KEY_HANDLE: u32 = 0x8100_0003;
const AZURE_REPORT_INDEX: u32 = 0x0140_0001;
const AZURE_PENDING: &str = "Azure has not delivered it yet. Try again in a minute. If its request \
                             failed, the VM repeats it after 24 hours or at the next boot";
/// For each endorsement key type: the TCG's NV indices of its certificate and of a non-default
/// template, the handle of a persistent copy, and the default template.
const ENDORSEMENTS: [(u32, u32, Option<u32>, Template); 6] = [
    (0x01c0_000a, 0x01c0_000c, None, Template::Library(Ecc(NistP256))),
    (0x01c0_0014, 0x01c0_0015, None, Template::Literal(TEMPLATE_H2)),
    (0x01c0_0016, 0x01c0_0017, None, Template::Library(Ecc(NistP384))),
    (0x01c0_0002, 0x01c0_0004, Some(0x8101_0001), Template::Library(Rsa(Rsa2048))),
    (0x01c0_0012, 0x01c0_0013, None, Template::Literal(TEMPLATE_H1)),
    (0x01c0_001c, 0x01c0_001d, None, Template::Library(Rsa(Rsa3072))),
];
/// The TPMT_PUBLIC of template H-1 in the TCG's EK Credential Profile.
const TEMPLATE_H1: &[&[u8]] = &[
    b"\x00\x01", // RSA
    HIGH_RANGE_FIELDS,
    b"\x08\x00\x00\x00\x00\x00\x00\x00", // 2048 bits; default exponent; empty unique
];
/// The TPMT_PUBLIC of template H-2.
const TEMPLATE_H2: &[&[u8]] = &[
    b"\x00\x23", // ECC
    HIGH_RANGE_FIELDS,
    b"\x00\x03\x00\x10\x00\x00\x00\x00", // P-256; no derivation; empty unique
];
/// What H-1 and H-2 share: SHA-256 names, the attributes, PolicyB, AES-128 in CFB mode, no scheme.
const HIGH_RANGE_FIELDS: &[u8] = b"\x00\x0b\x00\x03\x00\xf2\x00\x20\
    \xca\x3d\x0a\x99\xa2\xb9\x39\x06\xf7\xa3\x34\x24\x14\xef\xcf\xb3\
    \xa3\x85\xd4\x4c\xd1\xfd\x45\x90\x89\xd1\x9b\x50\x71\xc0\xb7\xa0\
    \x00\x06\x00\x80\x00\x43\x00\x10";
/// The NV indices in which Intel's TPMs store the lower part of their chain.
const CHAIN_ON_CHIP: std::ops::RangeInclusive<u32> = 0x01c0_0100..=0x01c0_01ff;

/// The default template of an endorsement key.
#[derive(Clone, Copy)]
enum Template {
    /// The one that tss-esapi has for this algorithm.
    Library(Algorithm),
    /// The fields of a TPMT_PUBLIC. For RSA-2048 and P-256, tss-esapi has only the low-range
    /// templates.
    Literal(&'static [&'static [u8]]),
}

/// What a platform adds to Ravelin's own attestation key.
pub enum Vendor {
    Nothing,
    /// A certified key, which signs the quote instead.
    Signer(Key),
    /// A certified key that cannot sign, but can authenticate a quote's session: its index in
    /// [`ENDORSEMENTS`].
    Endorsement(usize),
    /// A document from AWS.
    Nitro,
}

/// Returns the platform that this TPM's NV indices suggest.
pub fn detect_platform(tpm: &mut Tpm) -> Result<Platform, Error> {
    let defined_indices = tpm.list_handles(0x01c0_0000, 64)?;
    Ok(match nitro::is_nitro(tpm)? {
        true => Platform::Aws,
        _ if GCE_CERTIFICATE_INDICES.iter().any(|index| defined_indices.contains(index)) => {
            Platform::Gce
        }
        _ if defined_indices.contains(&AZURE_CERTIFICATE_INDEX) => Platform::Azure,
        _ if ENDORSEMENTS.iter().any(|(index, ..)| defined_indices.contains(index)) => {
            Platform::Hardware
        }
        _ => Platform::Any,
    })
}

/// Adds the platform's certificates to `evidence`, and loads the certified key. Of several
/// certificates, it uses the first that `is_anchored` accepts, or else the first.
pub fn load_credentials(
    tpm: &mut Tpm,
    platform: Platform,
    evidence: &mut Evidence,
    is_anchored: impl Fn(&Evidence) -> bool,
) -> Result<Vendor, Error> {
    let build_missing_error = |item, cause| Error::CredentialMissing { platform, item, cause };
    match platform {
        Platform::Any | Platform::Simulator => Ok(Vendor::Nothing),
        Platform::Aws => Ok(Vendor::Nitro),
        Platform::Gce => {
            let cause = "This is not GCE, or is a plain Shielded VM, which can only be `any`";
            let found = select_certificate(tpm, &GCE_CERTIFICATE_INDICES, evidence, is_anchored)?;
            let index = GCE_CERTIFICATE_INDICES
                [found.ok_or_else(|| build_missing_error("GCE certificate", cause))?];
            let template = tpm
                .read_contents(index + 1)?
                .ok_or_else(|| build_missing_error("key template", cause))?;
            Ok(Vendor::Signer(tpm.create_primary_key(&template)?))
        }
        Platform::Azure => {
            let cause = "This is not an Azure Trusted Launch or confidential VM";
            let index = tpm
                .find_index(AZURE_CERTIFICATE_INDEX)?
                .ok_or_else(|| build_missing_error("Azure certificate", cause))?;
            // The paravisor repeats its request for the certificate only when it sees an NV read.
            let contents = tpm.force_read(&index)?;
            let contents = contents.filter(|bytes| bytes.iter().any(|byte| *byte != 0));
            evidence.certificate =
                contents.ok_or_else(|| build_missing_error("Azure certificate", AZURE_PENDING))?;
            evidence.hcl_report = tpm.read_contents(AZURE_REPORT_INDEX)?.unwrap_or_default();
            tpm.find_persistent_key(AZURE_KEY_HANDLE)?
                .map(Vendor::Signer)
                .ok_or_else(|| build_missing_error("key", cause))
        }
        Platform::Hardware | Platform::CustomCa => {
            let mut on_chip = Vec::new();
            for index in tpm.list_handles(*CHAIN_ON_CHIP.start(), 8)? {
                if CHAIN_ON_CHIP.contains(&index) {
                    on_chip.extend(tpm.read_contents(index)?);
                }
            }
            // A certificate may span two indices, or each index may be padded.
            evidence.chain.push(on_chip.concat());
            evidence.chain.extend(on_chip);
            let cause = "Its maker put none there, so it can only be `any`";
            let found =
                select_certificate(tpm, &ENDORSEMENTS.map(|entry| entry.0), evidence, is_anchored)?;
            let found =
                found.ok_or_else(|| build_missing_error("endorsement certificate", cause))?;
            Ok(Vendor::Endorsement(found))
        }
    }
}

/// Stores a certificate in `evidence`, and returns its position in `indices`.
fn select_certificate(
    tpm: &mut Tpm,
    indices: &[u32],
    evidence: &mut Evidence,
    is_anchored: impl Fn(&Evidence) -> bool,
) -> Result<Option<usize>, Error> {
    let mut first = None;
    for (position, index) in indices.iter().enumerate() {
        let Some(certificate) = tpm.read_contents(*index)? else { continue };
        evidence.certificate.clone_from(&certificate);
        if is_anchored(evidence) {
            return Ok(Some(position));
        }
        first.get_or_insert((position, certificate));
    }
    Ok(first.map(|(position, certificate)| {
        evidence.certificate = certificate;
        position
    }))
}

impl Vendor {
    pub fn load_endorsement_key(&self, tpm: &mut Tpm) -> Result<Option<Key>, Error> {
        let Self::Endorsement(position) = *self else { return Ok(None) };
        let (_, template_index, persistent, default) = ENDORSEMENTS[position];
        if let Some(key) = persistent.map_or(Ok(None), |handle| tpm.find_persistent_key(handle))? {
            return Ok(Some(key));
        }
        let template = match (tpm.read_contents(template_index)?, default) {
            (Some(stored), _) => stored,
            (None, Template::Literal(fields)) => fields.concat(),
            (None, Template::Library(algorithm)) => default_template(algorithm, None)
                .and_then(|public| public.marshall())
                .map_err(tpm::add_step("provide a key template"))?,
        };
        Ok(Some(tpm.create_primary_key(&template)?))
    }
}
