//! X.509 certificates, in the encodings found in TPMs and files.

use x509_parser::der_parser::asn1_rs::{Any, Tag};
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509Certificate, X509Name};
use x509_parser::public_key::PublicKey as Spki;
use x509_parser::signature_algorithm::RsaSsaPssParams;

use crate::key::{PublicKey, Signature};
use crate::{Bank, VerificationError, sha256};

/// The maximum size of a certificate.
pub const MAX_BYTES: usize = 32 << 10;
/// The header that TPM 1.2 puts before a certificate in NV memory.
const TPM_1_2_HEADER: &[u8] = b"\x10\x01\x00";
const RSA_OAEP: &str = "1.2.840.113549.1.1.7";

/// Returns the DER of each certificate in `file`, which is PEM, or concatenated DER with optional
/// trailing padding.
pub fn split_certificates(file: &[u8]) -> Vec<Vec<u8>> {
    let mut certificates = Vec::new();
    let mut rest = match Any::from_der(file) {
        Ok((_, wrapper)) if wrapper.tag() == Tag::OctetString => wrapper.data,
        _ if file.starts_with(TPM_1_2_HEADER) => file.get(7..).unwrap_or_default(),
        _ => file,
    };
    while let ([0x30, 0x81..=0x83, ..], Ok((after, _))) = (rest, Any::from_der(rest)) {
        certificates.push(rest[..rest.len() - after.len()].to_vec());
        rest = after;
    }
    if certificates.is_empty() {
        // Stop at the first NUL, so that PEM embedded in a binary file is not taken for its
        // certificate.
        let pem_bytes = file.split(|byte| *byte == 0).next().unwrap_or_default();
        let blocks = pem::parse_many(pem_bytes).unwrap_or_default().into_iter();
        certificates.extend(
            blocks.filter(|block| block.tag() == "CERTIFICATE").map(pem::Pem::into_contents),
        );
    }
    certificates
}

/// A parsed, unverified certificate.
#[derive(Clone, Debug)]
pub struct Certificate<'a> {
    der: &'a [u8],
    pub(crate) x509: X509Certificate<'a>,
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Result<Self, VerificationError> {
        let malformed = |found: String| VerificationError::malformed("certificate", found);
        if der.len() > MAX_BYTES {
            return Err(malformed(format!("more than the limit of {MAX_BYTES} bytes")));
        }
        let (rest, x509) =
            X509Certificate::from_der(der).map_err(|error| malformed(error.to_string()))?;
        if !rest.is_empty() || x509.extensions_map().is_err() {
            return Err(malformed("bytes left over, or one extension twice".into()));
        }
        if x509.public_key().algorithm.algorithm.to_id_string() == RSA_OAEP {
            return Err(VerificationError::new(
                "certificate",
                "a TPM 2.0 certificate",
                format!("a TPM 1.2 one from {:?}", format_name(x509.issuer())),
                "Ravelin needs TPM 2.0",
            ));
        }
        Ok(Self { der, x509 })
    }

    pub fn der(&self) -> &'a [u8] {
        self.der
    }

    pub fn fingerprint(&self) -> [u8; 32] {
        sha256(self.der)
    }

    /// The subject's common name, or else its full distinguished name, which may be empty.
    pub fn subject(&self) -> String {
        format_name(self.x509.subject())
    }

    pub fn issuer(&self) -> String {
        format_name(self.x509.issuer())
    }

    /// `notBefore` and `notAfter`, in seconds since 1970.
    pub fn validity(&self) -> (u64, u64) {
        let validity = self.x509.validity();
        let seconds = |time: x509_parser::time::ASN1Time| time.timestamp().max(0).unsigned_abs();
        (seconds(validity.not_before), seconds(validity.not_after))
    }

    pub fn is_ca(&self) -> bool {
        self.x509.is_ca()
    }

    /// Whether it is for a key that signs, such as an attestation key.
    pub fn is_for_signing(&self) -> bool {
        !self.is_ca()
            && matches!(self.x509.key_usage(), Ok(Some(usage)) if usage.value.digital_signature())
    }

    /// Whether it is for a key that only decrypts, as an endorsement key does.
    pub fn is_for_decryption(&self) -> bool {
        let usage = self.x509.key_usage().ok().flatten().map(|usage| usage.value);
        !self.is_ca()
            && usage.is_some_and(|usage| usage.key_encipherment() || usage.key_agreement())
    }

    pub fn key(&self) -> Option<PublicKey> {
        let spki = self.x509.public_key();
        match spki.parsed().ok()? {
            Spki::RSA(key) => Some(PublicKey::rsa(key.modulus, key.exponent)),
            Spki::EC(point) => Some(PublicKey::Ecc(point.data().to_vec())),
            _ => None,
        }
    }

    /// The URLs of the issuer's certificate, from the Authority Information Access extension.
    pub fn issuer_urls(&self) -> Vec<&'a str> {
        let access = self.x509.extensions().iter().filter_map(|extension| {
            match extension.parsed_extension() {
                ParsedExtension::AuthorityInfoAccess(access) => Some(&access.accessdescs),
                _ => None,
            }
        });
        let issuers = access.flatten().filter(|description| {
            description.access_method
                == x509_parser::oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS
        });
        issuers
            .filter_map(|description| match description.access_location {
                GeneralName::URI(address) => Some(address),
                _ => None,
            })
            .collect()
    }

    /// Whether this certificate's issuer name is the subject of `other`. String types are ignored,
    /// since STMicroelectronics encodes one name in two of them.
    pub fn has_issuer_name(&self, other: &Certificate) -> bool {
        let [issuer_name, subject_name] = [self.x509.issuer(), other.x509.subject()].map(|name| {
            name.iter_attributes()
                .map(|attribute| (attribute.attr_type().as_bytes(), attribute.as_slice()))
        });
        issuer_name.eq(subject_name)
    }

    /// Verifies the signature over the original bytes, since some manufacturers' DER is not
    /// canonical.
    pub fn is_signed_by(&self, issuer: &Certificate) -> bool {
        self.signature().zip(issuer.key()).is_some_and(|((signature, hash), key)| {
            key.verify_signature(self.x509.tbs_certificate.as_ref(), signature, hash)
        })
    }

    /// Whether the key type of `issuer` and this certificate's signature algorithm are supported.
    pub fn has_supported_algorithms(&self, issuer: &Certificate) -> bool {
        let is_supported = |key| match key {
            PublicKey::Rsa { modulus, .. } => (256..=1024).contains(&modulus.len()),
            PublicKey::Ecc(point) => [65, 97].contains(&point.len()),
        };
        self.signature().is_some() && issuer.key().is_some_and(is_supported)
    }

    fn signature(&self) -> Option<(Signature<'_>, Bank)> {
        let algorithm = &self.x509.tbs_certificate.signature;
        let bytes = &self.x509.signature_value.data;
        Some(match algorithm.algorithm.to_id_string().as_str() {
            "1.2.840.113549.1.1.11" => (Signature::RsaPkcs1(bytes), Bank::Sha256),
            "1.2.840.113549.1.1.12" => (Signature::RsaPkcs1(bytes), Bank::Sha384),
            "1.2.840.113549.1.1.13" => (Signature::RsaPkcs1(bytes), Bank::Sha512),
            "1.2.840.10045.4.3.2" => (Signature::EcdsaDer(bytes), Bank::Sha256),
            "1.2.840.10045.4.3.3" => (Signature::EcdsaDer(bytes), Bank::Sha384),
            "1.2.840.113549.1.1.10" => {
                let parameters = RsaSsaPssParams::try_from(algorithm.parameters.as_ref()?).ok()?;
                let hash = match parameters.hash_algorithm_oid().to_id_string().as_str() {
                    "2.16.840.1.101.3.4.2.1" => Bank::Sha256,
                    "2.16.840.1.101.3.4.2.2" => Bank::Sha384,
                    "2.16.840.1.101.3.4.2.3" => Bank::Sha512,
                    _ => return None,
                };
                (Signature::RsaPss(bytes), hash)
            }
            _ => return None,
        })
    }
}

fn format_name(name: &X509Name) -> String {
    let common_name = name.iter_common_name().next().and_then(|name| name.as_str().ok());
    common_name.map_or_else(|| name.to_string(), str::to_owned)
}
