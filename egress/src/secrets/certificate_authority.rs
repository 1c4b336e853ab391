//! The CA that one sandbox trusts. Its key is in this process and in the sandbox's state file,
//! which no command can open, and ends with the sandbox.

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use ravelin_proto::egress::{CaBundle, SYSTEM_BUNDLE_PATHS};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustix::fs::{Mode, OFlags, open};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

use crate::crypto::create_crypto_provider;
use crate::state_file::StateFile;

const MAX_BUNDLE_BYTES: u64 = 4 << 20;

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    /// Reuses the key in `state_file`, if it has one. With the same key and subject, clients that
    /// trust the earlier certificate accept what this CA signs.
    pub fn new(
        state_file: Option<&StateFile>,
    ) -> Result<(Self, CaBundle), Box<dyn Error + Send + Sync>> {
        let key = match state_file.and_then(StateFile::load_ca_key) {
            Some(saved) => KeyPair::try_from(saved)?,
            None => KeyPair::generate()?,
        };
        state_file.map_or(Ok(()), |file| file.save_ca_key(key.serialized_der()))?;
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Ravelin sandbox CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = CertifiedIssuer::self_signed(params, key)?;
        let ca_bundle = CaBundle { sandbox_ca: issuer.pem(), system_roots: read_system_roots() };
        Ok((Self(issuer), ca_bundle))
    }

    /// Returns a configuration with a new certificate for `host`, for one client connection.
    pub fn build_server_config(
        &self,
        host: &str,
        protocol: Option<&[u8]>,
    ) -> Result<ServerConfig, Box<dyn Error + Send + Sync>> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, "Ravelin egress");
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &self.0)?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(create_crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = protocol.map(<[u8]>::to_vec).into_iter().collect();
        // The configuration serves one connection, so there is no session to resume.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        Ok(config)
    }
}

/// Reads the host's root certificates, which the sandbox's clients need for other hosts. Egress
/// never trusts them. It reads them so that root does not have to.
fn read_system_roots() -> Option<(usize, String)> {
    SYSTEM_BUNDLE_PATHS.into_iter().enumerate().find_map(|(index, path)| {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(open(path, flags, Mode::empty()).ok()?);
        file.metadata()
            .ok()
            .filter(|metadata| metadata.is_file() && metadata.len() <= MAX_BUNDLE_BYTES)?;
        let mut roots = Vec::new();
        file.take(MAX_BUNDLE_BYTES).read_to_end(&mut roots).ok()?;
        Some((index, String::from_utf8_lossy(&roots).into()))
    })
}
