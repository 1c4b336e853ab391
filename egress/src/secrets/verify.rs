//! Verifies the certificate of a secret's host. No file or environment variable affects it.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::crypto::create_crypto_provider;

/// Returns a configuration that trusts `roots` or, if that is empty, the built-in Mozilla roots.
pub fn build_client_config(roots: &[Vec<u8>]) -> Result<ClientConfig, Error> {
    let mut store = RootCertStore::empty();
    if roots.is_empty() {
        store.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    roots.iter().try_for_each(|root| store.add(root.as_slice().into()))?;
    let webpki_verifier =
        WebPkiServerVerifier::builder_with_provider(store.into(), create_crypto_provider()).build();
    let webpki_verifier = webpki_verifier.map_err(|error| Error::General(error.to_string()))?;
    let verifier = Arc::new(Verifier { webpki_verifier, roots: roots.to_vec() });
    let config = ClientConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    Ok(config.with_no_client_auth())
}

/// The usual verifier, but a server may also present one of the policy's roots itself, as one with
/// a certificate from `openssl req -x509` does.
#[derive(Debug)]
struct Verifier {
    webpki_verifier: Arc<WebPkiServerVerifier>,
    roots: Vec<Vec<u8>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.webpki_verifier.verify_server_cert(leaf, chain, name, ocsp, now) {
            // webpki reports this error only after it has checked the validity period.
            Err(Error::InvalidCertificate(CertificateError::Other(error)))
                if error.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity)
                    && self.roots.iter().any(|root| root == leaf.as_ref()) =>
            {
                verify_server_name(&leaf.try_into()?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            other => other,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki_verifier.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki_verifier.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki_verifier.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn create_self_signed(expiry_year: i32) -> CertificateDer<'static> {
        let mut params = CertificateParams::new(["a.test".into()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = date_time_ymd(expiry_year, 1, 1);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().into()
    }

    fn is_accepted(root: &CertificateDer, leaf: &CertificateDer, name: &str) -> bool {
        let mut store = RootCertStore::empty();
        store.add(root.clone()).unwrap();
        let webpki_verifier =
            WebPkiServerVerifier::builder_with_provider(store.into(), create_crypto_provider())
                .build()
                .unwrap();
        let verifier = Verifier { webpki_verifier, roots: vec![root.to_vec()] };
        let name = name.try_into().unwrap();
        verifier.verify_server_cert(leaf, &[], &name, &[], UnixTime::now()).is_ok()
    }

    #[test]
    fn root_is_accepted_as_a_leaf_only_if_unexpired_and_for_its_hostname() {
        let (root, expired) = (create_self_signed(4000), create_self_signed(2000));
        assert!(is_accepted(&root, &root, "a.test"));
        assert!(!is_accepted(&root, &root, "b.test"));
        assert!(!is_accepted(&root, &create_self_signed(4000), "a.test"));
        assert!(!is_accepted(&expired, &expired, "a.test"));
    }
}
