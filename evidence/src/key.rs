//! TPM public areas, public keys and signature verification.

use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};

use crate::reader::Reader;
use crate::{Bank, VerificationError};

const RSA: u16 = 0x01;
const NULL: u16 = 0x10;
const RSASSA: u16 = 0x14;
const RSAES: u16 = 0x15;
const RSAPSS: u16 = 0x16;
const ECDSA: u16 = 0x18;
const ECC: u16 = 0x23;

/// The attributes that guarantee that the TPM itself generated whatever the key signed.
const ATTESTATION_ATTRIBUTES: [(u32, &str); 5] = [
    (1 << 1, "fixedTPM"),
    (1 << 4, "fixedParent"),
    (1 << 5, "sensitiveDataOrigin"),
    (1 << 16, "restricted"),
    (1 << 18, "sign"),
];

/// A public key, normalized so that one from a TPM equals the same one from a certificate.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum PublicKey {
    /// Big-endian, with no leading zeros.
    Rsa { modulus: Vec<u8>, exponent: Vec<u8> },
    /// An uncompressed point on NIST P-256, P-384 or P-521. Its length identifies the curve.
    Ecc(Vec<u8>),
}

/// A signature and its scheme.
#[derive(Clone, Copy, Debug)]
pub enum Signature<'a> {
    RsaPkcs1(&'a [u8]),
    RsaPss(&'a [u8]),
    /// Big-endian `r` and `s`.
    Ecdsa(&'a [u8], &'a [u8]),
    /// The same in DER.
    EcdsaDer(&'a [u8]),
}

impl<'a> Signature<'a> {
    /// Parses a TPMT_SIGNATURE, and returns it with its hash algorithm.
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, Bank), VerificationError> {
        let mut reader = Reader::new("quote signature", bytes);
        let scheme = reader.read_u16_be()?;
        let hash = Bank::from_id(reader.read_u16_be()?)
            .ok_or_else(|| reader.build_error("an unknown hash"))?;
        let signature = match scheme {
            RSASSA => Self::RsaPkcs1(reader.read_tpm2b()?),
            RSAPSS => Self::RsaPss(reader.read_tpm2b()?),
            ECDSA => Self::Ecdsa(reader.read_tpm2b()?, reader.read_tpm2b()?),
            _ => return Err(reader.build_error("an unknown scheme")),
        };
        reader.finish().map(|()| (signature, hash))
    }
}

impl PublicKey {
    pub fn rsa(modulus: &[u8], exponent: &[u8]) -> Self {
        Self::Rsa {
            modulus: trim_leading_zeros(modulus).to_vec(),
            exponent: trim_leading_zeros(exponent).to_vec(),
        }
    }

    /// Whether `signature` is this key's signature of `message`. An unsupported scheme gives false.
    pub fn verify_signature(&self, message: &[u8], signature: Signature, hash: Bank) -> bool {
        use Signature::{Ecdsa, EcdsaDer, RsaPkcs1, RsaPss};
        match (self, signature) {
            (Self::Rsa { modulus, exponent }, RsaPkcs1(bytes) | RsaPss(bytes)) => {
                let scheme = match (signature, hash) {
                    (RsaPss(_), Bank::Sha1) => return false,
                    (RsaPss(_), Bank::Sha256) => &signature::RSA_PSS_2048_8192_SHA256,
                    (RsaPss(_), Bank::Sha384) => &signature::RSA_PSS_2048_8192_SHA384,
                    (RsaPss(_), Bank::Sha512) => &signature::RSA_PSS_2048_8192_SHA512,
                    (_, Bank::Sha1) => &signature::RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY,
                    (_, Bank::Sha256) => &signature::RSA_PKCS1_2048_8192_SHA256,
                    (_, Bank::Sha384) => &signature::RSA_PKCS1_2048_8192_SHA384,
                    (_, Bank::Sha512) => &signature::RSA_PKCS1_2048_8192_SHA512,
                };
                let key = RsaPublicKeyComponents { n: modulus, e: exponent };
                key.verify(scheme, message, bytes).is_ok()
            }
            (Self::Ecc(point), Ecdsa(r, s)) => {
                let scheme = match (point.len(), hash) {
                    (65, Bank::Sha256) => &signature::ECDSA_P256_SHA256_FIXED,
                    (97, Bank::Sha384) => &signature::ECDSA_P384_SHA384_FIXED,
                    _ => return false,
                };
                concatenate_padded(r, s, point.len() / 2).is_some_and(|bytes| {
                    UnparsedPublicKey::new(scheme, point).verify(message, &bytes).is_ok()
                })
            }
            (Self::Ecc(point), EcdsaDer(bytes)) => {
                let scheme = match (point.len(), hash) {
                    (65, Bank::Sha256) => &signature::ECDSA_P256_SHA256_ASN1,
                    (65, Bank::Sha384) => &signature::ECDSA_P256_SHA384_ASN1,
                    (97, Bank::Sha256) => &signature::ECDSA_P384_SHA256_ASN1,
                    (97, Bank::Sha384) => &signature::ECDSA_P384_SHA384_ASN1,
                    _ => return false,
                };
                UnparsedPublicKey::new(scheme, point).verify(message, bytes).is_ok()
            }
            _ => false,
        }
    }
}

fn trim_leading_zeros(number: &[u8]) -> &[u8] {
    &number[number.iter().take_while(|byte| **byte == 0).count()..]
}

/// Concatenates two big-endian integers, each zero-padded to `width` bytes.
fn concatenate_padded(first: &[u8], second: &[u8], width: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    for number in [trim_leading_zeros(first), trim_leading_zeros(second)] {
        bytes.resize(bytes.len() + width.checked_sub(number.len())?, 0);
        bytes.extend(number);
    }
    Some(bytes)
}

/// A parsed TPMT_PUBLIC.
#[derive(Clone, Debug)]
pub struct PublicArea {
    /// The key itself.
    pub key: PublicKey,
    /// Its TPM Name, computed from the whole public area.
    pub name: Vec<u8>,
    attributes: u32,
}

impl PublicArea {
    /// Reads a TPMT_PUBLIC.
    pub fn parse(bytes: &[u8]) -> Result<Self, VerificationError> {
        let mut reader = Reader::new("TPM key", bytes);
        let key_type = reader.read_u16_be()?;
        let hash = Bank::from_id(reader.read_u16_be()?).filter(|hash| *hash != Bank::Sha1);
        let hash = hash.ok_or_else(|| reader.build_error("a weak or unknown name algorithm"))?;
        let attributes = reader.read_u32_be()?;
        let _policy = reader.read_tpm2b()?;
        if reader.read_u16_be()? != NULL {
            let _cipher_bits_and_mode = reader.take(4)?;
        }
        if ![NULL, RSAES].contains(&reader.read_u16_be()?) {
            let _scheme_hash = reader.read_u16_be()?;
        }
        let key = match key_type {
            RSA => {
                let _bits = reader.read_u16_be()?;
                let exponent =
                    Some(reader.read_u32_be()?).filter(|exponent| *exponent != 0).unwrap_or(65537);
                PublicKey::rsa(reader.read_tpm2b()?, &exponent.to_be_bytes())
            }
            ECC => {
                let width = match reader.read_u16_be()? {
                    3 => 32,
                    4 => 48,
                    5 => 66,
                    _ => return Err(reader.build_error("an unknown curve")),
                };
                if reader.read_u16_be()? != NULL {
                    let _derivation_hash = reader.read_u16_be()?;
                }
                let point = concatenate_padded(reader.read_tpm2b()?, reader.read_tpm2b()?, width);
                let point =
                    point.ok_or_else(|| reader.build_error("a point too large for its curve"))?;
                PublicKey::Ecc([&[4], &point[..]].concat())
            }
            _ => return Err(reader.build_error("a key that is neither RSA nor ECC")),
        };
        reader.finish()?;
        let name = [&hash.id().to_be_bytes(), &hash.hash([bytes])[..]].concat();
        Ok(Self { key, name, attributes })
    }

    /// Rejects a key that could sign a forged quote, or that could exist outside its TPM.
    pub fn check_attestation_attributes(&self) -> Result<(), VerificationError> {
        match ATTESTATION_ATTRIBUTES.iter().find(|(bit, _)| self.attributes & bit == 0) {
            None => Ok(()),
            Some((_, name)) => Err(VerificationError::new(
                "attestation key",
                format!("a key with the attribute {name}"),
                format!("the attributes {:#010x}", self.attributes),
                "Another key was put in the attestation key's place",
            )),
        }
    }
}
