//! A sandbox's secrets. A value is sent only in a request header, over verified TLS.

mod body;
mod certificate_authority;
mod http2;
mod proxy;
mod range;
mod secret;
mod store;
mod upstream;
mod verify;
mod websocket;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ravelin_proto::egress::CaBundle;
use ravelin_proto::error::{OpenError, SecretError};
use ravelin_proto::net::{NetRule, SecretRule, Target};
use rustls::server::Acceptor;
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;

use self::certificate_authority::CertificateAuthority;
use self::proxy::Proxy;
use self::secret::Secret;
use self::store::{Store, get_value};
use self::upstream::Upstream;
use crate::context::SandboxContext;
use crate::host_validator::check_host;
use crate::limits;
use crate::state_file::StateFile;

const HTTP2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";

pub struct Secrets {
    all: Vec<Arc<Secret>>,
    store: Arc<Store>,
    authority: CertificateAuthority,
}

impl Secrets {
    /// `updates` is the helper's stream of secret updates. The CA's key is taken from `state_file`
    /// if an earlier egress process saved it there.
    pub fn new(
        rules: &[SecretRule],
        updates: OwnedFd,
        state_file: Option<&StateFile>,
    ) -> Result<(Self, CaBundle), OpenError> {
        let mut keys = BTreeSet::new();
        let is_duplicate = |rule: &&SecretRule| {
            !keys.insert((rule.name.clone(), rule.host.to_string(), rule.header.clone()))
        };
        if let Some(duplicate) = rules.iter().find(is_duplicate) {
            return Err(OpenError::DuplicateSecret(duplicate.name.clone()));
        }
        check_roots(rules)?;
        let all = rules.iter().map(Secret::new).collect::<Result<_, _>>()?;
        let store =
            Store::new(updates).map_err(|error| OpenError::UnusableDescriptor(error.into()))?;
        let (authority, ca_bundle) = CertificateAuthority::new(state_file)
            .map_err(|error| OpenError::CreateCa { description: error.to_string() })?;
        Ok((Self { all, store: Arc::new(store), authority }, ca_bundle))
    }

    /// Waits for the first values, and fails unless every secret has one.
    pub async fn require_all_values(&self) -> Result<(), SecretError> {
        let snapshot = self.store.get_values().await;
        self.all.iter().try_for_each(|secret| get_value(&snapshot, &secret.name).map(drop))
    }

    /// Applies the helper's updates. Returns when their stream closes.
    pub async fn receive_updates(&self) {
        self.store.receive_updates().await;
    }

    /// Whether any secret may be sent to `destination`.
    pub fn has_secret_for(&self, destination: &NetRule) -> bool {
        self.all.iter().any(|secret| secret.host.covers(destination))
    }

    /// Terminates the client's TLS, starts TLS to `server`, and proxies requests between the two.
    pub async fn intercept(
        &self,
        sandbox: &Arc<SandboxContext>,
        mut destination: NetRule,
        client: TcpStream,
        server: TcpStream,
    ) -> io::Result<()> {
        let Some(_permit) = sandbox.reserve_connections(limits::SECRET_CONNECTION_WEIGHT - 1)
        else {
            return Ok(());
        };
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), client).await?;
        let hello = handshake.client_hello();
        // The sandbox resolves this one name by itself, so it arrives as an address.
        let localhost =
            NetRule { target: Target::Name("localhost".into()), port: destination.port };
        if hello.server_name() == Some("localhost")
            && localhost.covers(&destination)
            && self.has_secret_for(&localhost)
        {
            destination = localhost;
        }
        let host = NetRule { port: None, ..destination.clone() }.to_string();
        if let Some(Err(error)) = hello.server_name().map(|name| check_host(&host, name.as_bytes()))
        {
            sandbox.denials.add_validation_error(&host, &error);
            return Ok(());
        }
        let secrets: Vec<_> =
            self.all.iter().filter(|secret| secret.host.covers(&destination)).cloned().collect();

        let mut tls_config = secrets.first().ok_or(io::ErrorKind::NotFound)?.tls_config.clone();
        let offered = hello.alpn().into_iter().flatten();
        tls_config.alpn_protocols = offered
            .filter(|protocol| [HTTP2, HTTP1].contains(protocol))
            .map(<[u8]>::to_vec)
            .collect();
        let upstream =
            Upstream { destination, address: server.peer_addr()?, config: tls_config.into() };
        let server = upstream.start_tls(sandbox, server).await?;

        // Both sides use the same protocol, so a request needs no translation.
        let protocol = server.get_ref().1.alpn_protocol();
        let is_http2 = protocol == Some(HTTP2);
        let config =
            self.authority.build_server_config(&host, protocol).map_err(io::Error::other)?;
        let client = handshake.into_stream(Arc::new(config)).await?;
        let proxy = Proxy { sandbox: sandbox.clone(), host, secrets, store: self.store.clone() };
        match is_http2 {
            true => http2::serve_http2(proxy, upstream, client, server).await,
            false => proxy.serve_http1(client, server).await.map_err(io::Error::other),
        }
    }
}

/// Rejects secrets with overlapping hosts and different roots: their connection is verified once.
fn check_roots(rules: &[SecretRule]) -> Result<(), OpenError> {
    for (first, second) in
        rules.iter().flat_map(|first| rules.iter().map(move |second| (first, second)))
    {
        let ports = first.host.port.zip(second.host.port);
        if first.host.target.covers(&second.host.target)
            && ports.is_none_or(|(first, second)| first == second)
            && first.roots != second.roots
        {
            return Err(OpenError::ConflictingRoots(first.name.clone(), second.name.clone()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use ravelin_proto::egress::format_placeholder;

    use super::*;

    fn create_secrets(names: &[&str]) -> Result<Secrets, OpenError> {
        let rule = |name: &&str| SecretRule {
            name: name.to_string(),
            host: "a.test".parse().unwrap(),
            header: "Authorization".into(),
            roots: Vec::new(),
        };
        let (updates, _) = UnixStream::pair().unwrap();
        Ok(Secrets::new(&Vec::from_iter(names.iter().map(rule)), updates.into(), None)?.0)
    }

    #[tokio::test]
    async fn duplicate_secret_is_rejected() {
        assert!(create_secrets(&["A", "B", "C"]).is_ok());
        assert_eq!(
            create_secrets(&["A", "B", "A"]).err(),
            Some(OpenError::DuplicateSecret("A".into()))
        );
    }

    #[tokio::test]
    async fn overlong_basic_credentials_get_no_value_and_add_nothing_to_mask() {
        use base64::prelude::{BASE64_STANDARD, Engine};
        let secrets = create_secrets(&["A"]).unwrap();
        secrets.store.masker.set_values([&b"dummy"[..]]);
        for (padding, is_injected) in [(100, true), (100_000, false)] {
            let pair = format!("{}:{}", "u".repeat(padding), format_placeholder("A"));
            let sent = format!("Basic {}", BASE64_STANDARD.encode(pair));
            let (name, mut masker) = (hyper::header::AUTHORIZATION, secrets.store.masker.clone());
            let mut headers = [(name.clone(), sent.parse().unwrap())].into_iter().collect();
            secrets.all[0].inject(b"dummy", &mut headers, &mut masker);
            assert_eq!(headers[name] != sent, is_injected);
            assert_eq!(
                masker.get_max_match_length() > secrets.store.masker.get_max_match_length(),
                is_injected
            );
        }
    }
}
