//! AWS's NitroTPM attestation document.

use coset::cbor::{self, Value};
use coset::{Algorithm, AsCborValue, CoseSign1, iana};
use ravelin_proto::policy::Platform;

use super::Identity;
use crate::cert::Certificate;
use crate::key::Signature;
use crate::quote::VerifiedQuote;
use crate::{Bank, Pcrs, VerificationError};

/// The maximum size of a document. The NV index that delivers it has at most 8 KiB.
pub const MAX_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 8;
const DOCUMENT_NAME: &str = "NitroTPM document";

/// A NitroTPM document whose signature matches its own certificate. [`Self::identify`] verifies
/// that certificate.
#[derive(Clone, Debug)]
pub struct Document {
    /// The instance id, then `-tpm` and digits.
    pub module_id: String,
    /// The creation time, in milliseconds since 1970.
    pub timestamp: u64,
    /// The SHA-384 bank.
    pub pcrs: Pcrs,
    /// The nonce from the request.
    pub nonce: Option<Vec<u8>>,
    certificate: Vec<u8>,
    bundle: Vec<Vec<u8>>,
}

impl Document {
    /// Whether `bytes` start with a COSE_Sign1 header, tagged or not.
    pub fn has_magic(bytes: &[u8]) -> bool {
        matches!(bytes, [0x84, 0x40..=0x58, ..] | [0xd2, 0x84, ..])
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, VerificationError> {
        let malformed = |found: &str| VerificationError::malformed(DOCUMENT_NAME, found);
        if bytes.len() > MAX_BYTES {
            return Err(malformed(&format!("more than the limit of {MAX_BYTES} bytes")));
        }
        let envelope = decode(bytes.strip_prefix(&[0xd2]).unwrap_or(bytes))
            .and_then(|value| CoseSign1::from_cbor_value(value).ok())
            .ok_or_else(|| malformed("no COSE_Sign1"))?;
        let fields =
            envelope.payload.as_deref().and_then(decode).and_then(|value| value.into_map().ok());
        let fields = fields.ok_or_else(|| malformed("no payload"))?;
        if find_field(&fields, "nitrotpm_pcrs").is_none() && find_field(&fields, "pcrs").is_some() {
            return Err(VerificationError::new(
                DOCUMENT_NAME,
                "a document with nitrotpm_pcrs",
                "a Nitro Enclaves document",
                "An enclave's document says nothing about the instance's own boot",
            ));
        }
        let document =
            parse_fields(&fields).ok_or_else(|| malformed("a missing or malformed field"))?;
        let key = Certificate::parse(&document.certificate)?.key();
        let (r, s) = envelope.signature.split_at(envelope.signature.len() / 2);
        let message = envelope.tbs_data(&[]);
        if envelope.protected.header.alg != Some(Algorithm::Assigned(iana::Algorithm::ES384))
            || !key.is_some_and(|key| {
                key.verify_signature(&message, Signature::Ecdsa(r, s), Bank::Sha384)
            })
        {
            return Err(VerificationError::new(
                DOCUMENT_NAME,
                "an ES384 signature by its certificate's key",
                "one that does not verify",
                "The document was changed",
            ));
        }
        Ok(document)
    }

    pub fn identify(&self, now: u64) -> Result<Identity, VerificationError> {
        let leaf = Certificate::parse(&self.certificate)?;
        let mut identity = super::identify_certificate(&leaf, &self.bundle, now)?;
        super::check_platform(Platform::Aws, identity.platform)?;
        let Some((instance, _)) = self.module_id.split_once("-tpm") else {
            let found = format!("{:?}", self.module_id);
            return Err(VerificationError::new(
                DOCUMENT_NAME,
                "a TPM's module id",
                found,
                "It is not from a NitroTPM",
            ));
        };
        identity.instance = Some(instance.to_owned());
        identity.region = leaf.subject().split('.').nth(1).map(str::to_owned);
        Ok(identity)
    }

    /// Checks that the document has `nonce` and the PCR values of `quote`. It certifies no key, so
    /// only this equality binds the quote to AWS's signature.
    pub(super) fn check_covers(
        &self,
        nonce: &[u8],
        quote: &VerifiedQuote,
    ) -> Result<(), VerificationError> {
        if self.nonce.as_deref() != Some(nonce) {
            return Err(VerificationError::new(
                "NitroTPM document's nonce",
                hex::encode(nonce),
                self.nonce.as_ref().map_or_else(|| "none".into(), hex::encode),
                "The document was made for another request, or copied from another machine",
            ));
        }
        match quote.pcrs().iter().find(|(pcr, value)| self.pcrs.get(pcr) != Some(value)) {
            None => Ok(()),
            Some((pcr, value)) => Err(VerificationError::new(
                "quoted PCR values",
                format!("PCR {pcr} to be {} in the NitroTPM document", hex::encode(value)),
                self.pcrs.get(pcr).map_or_else(|| "none".into(), hex::encode),
                "It was extended meanwhile, or the document and the quote are from two TPMs",
            )),
        }
    }
}

fn decode(bytes: &[u8]) -> Option<Value> {
    cbor::de::from_reader_with_recursion_limit(bytes, MAX_DEPTH).ok()
}

fn find_field<'a>(fields: &'a [(Value, Value)], name: &str) -> Option<&'a Value> {
    fields.iter().find(|(key, _)| key.as_text() == Some(name)).map(|(_, value)| value)
}

fn parse_fields(fields: &[(Value, Value)]) -> Option<Document> {
    let bytes = |value: &Value| value.as_bytes().cloned();
    let pcr = |(index, value): &(Value, Value)| {
        let value = bytes(value).filter(|value| value.len() == Bank::Sha384.size())?;
        Some((index.as_integer()?.try_into().ok()?, value))
    };
    Some(Document {
        module_id: find_field(fields, "module_id")?.as_text()?.to_owned(),
        timestamp: find_field(fields, "timestamp")?.as_integer()?.try_into().ok()?,
        pcrs: find_field(fields, "nitrotpm_pcrs")?
            .as_map()?
            .iter()
            .map(pcr)
            .collect::<Option<_>>()?,
        nonce: find_field(fields, "nonce").and_then(bytes),
        certificate: bytes(find_field(fields, "certificate")?)?,
        bundle: find_field(fields, "cabundle")?
            .as_array()?
            .iter()
            .map(bytes)
            .collect::<Option<_>>()?,
    })
}
