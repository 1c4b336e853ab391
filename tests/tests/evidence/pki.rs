//! Test CAs.

use ravelin_evidence::sha256;
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DistinguishedName, DnType, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P384_SHA384,
};

pub struct Ca {
    pub der: Vec<u8>,
    issuer: Issuer<'static, KeyPair>,
}

pub fn build_params(name: &str, usage: KeyUsagePurpose) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.key_usages = vec![usage];
    params
}

pub fn build_ca_params(name: &str) -> CertificateParams {
    let mut params = build_params(name, KeyUsagePurpose::KeyCertSign);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

pub fn build_leaf_params(name: &str, usage: KeyUsagePurpose) -> CertificateParams {
    let mut params = build_params(name, usage);
    params.is_ca = IsCa::ExplicitNoCa;
    params
}

pub fn generate_p256_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub fn generate_p384_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).unwrap()
}

/// A DER value of under 128 bytes.
pub fn der(tag: u8, fields: &[&[u8]]) -> Vec<u8> {
    let content = fields.concat();
    assert!(content.len() < 128);
    [vec![tag, content.len() as u8], content].concat()
}

/// Adds `addresses` as the URLs of the issuer's certificate.
pub fn add_issuer_urls(mut params: CertificateParams, addresses: &[String]) -> CertificateParams {
    let method = b"\x06\x08\x2b\x06\x01\x05\x05\x07\x30\x02";
    let entry = |address: &String| der(0x30, &[method, &der(0x86, &[address.as_bytes()])]);
    let content = der(0x30, &[&addresses.iter().flat_map(entry).collect::<Vec<_>>()]);
    params
        .custom_extensions
        .push(CustomExtension::from_oid_content(&[1, 3, 6, 1, 5, 5, 7, 1, 1], content));
    params
}

impl Ca {
    pub fn root(name: &str) -> Self {
        let params = build_ca_params(name);
        let key = generate_p256_key();
        Self {
            der: params.self_signed(&key).unwrap().der().to_vec(),
            issuer: Issuer::new(params, key),
        }
    }

    pub fn create_intermediate(&self, params: CertificateParams) -> Self {
        let key = generate_p256_key();
        Self { der: self.issue(&params, &key), issuer: Issuer::new(params, key) }
    }

    pub fn issue(&self, params: &CertificateParams, key: &KeyPair) -> Vec<u8> {
        params.signed_by(key, &self.issuer).unwrap().der().to_vec()
    }

    /// Issues an endorsement certificate for a throwaway key.
    pub fn issue_endorsement_certificate(&self) -> Vec<u8> {
        self.issue(&build_leaf_params("tpm", KeyUsagePurpose::KeyAgreement), &generate_p384_key())
    }

    pub fn fingerprint(&self) -> [u8; 32] {
        sha256(&self.der)
    }
}
