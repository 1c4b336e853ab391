//! A test CA, which certifies TPM keys.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
    PublicKeyData, SignatureAlgorithm,
};

/// A root, and the intermediate that signs leaves.
pub struct Ca {
    pub root: CertifiedIssuer<'static, KeyPair>,
    pub intermediate: CertifiedIssuer<'static, KeyPair>,
}

pub fn build_certificate_params(name: &str, usage: KeyUsagePurpose) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = match usage {
        KeyUsagePurpose::KeyCertSign => IsCa::Ca(BasicConstraints::Unconstrained),
        _ => IsCa::ExplicitNoCa,
    };
    params.key_usages = vec![usage];
    params
}

pub fn generate_p384_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap()
}

impl Ca {
    pub fn new() -> Self {
        let ca = |name| build_certificate_params(name, KeyUsagePurpose::KeyCertSign);
        let root = CertifiedIssuer::self_signed(ca("Test root"), generate_p384_key()).unwrap();
        let intermediate =
            CertifiedIssuer::signed_by(ca("Test CA"), generate_p384_key(), &root).unwrap();
        Self { root, intermediate }
    }

    pub fn fingerprint(&self) -> String {
        hex::encode(ravelin_evidence::sha256(self.root.der()))
    }

    pub fn issue(&self, params: &CertificateParams, key: &impl PublicKeyData) -> Vec<u8> {
        params.signed_by(key, &self.intermediate).unwrap().der().to_vec()
    }
}

/// The SubjectPublicKeyInfo of a P-256 or RSA-2048 key.
pub struct TpmKey(pub Vec<u8>);

impl PublicKeyData for TpmKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0[if self.0.len() == 91 { 26 } else { 24 }..]
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        if self.0.len() == 91 { &rcgen::PKCS_ECDSA_P256_SHA256 } else { &rcgen::PKCS_RSA_SHA256 }
    }
}
