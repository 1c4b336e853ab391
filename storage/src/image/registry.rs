//! A client of the OCI distribution API, for one repository.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use ravelin_proto::egress::SYSTEM_BUNDLE_PATHS;
use serde::Deserialize;
use ureq::http::{Response, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Body, ResponseExt};

use super::credentials::{Credentials, read_credentials};
use super::digest::Digest;
use super::error::PathContext;
use super::manifest::{BlobStore, ImageBlobs, parse_document, resolve_manifest};
use super::reference::{DOCKER_HUB, Version, is_loopback};
use super::{ImageError, Reference, Result};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";
const ACCEPTED_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// The delay before each retry of a request that got a server error.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const MAX_ERROR_BODY_BYTES: u64 = 512;

pub struct RegistryClient {
    agent: Agent,
    reference: Reference,
    host: String,
    scheme: &'static str,
    /// Whether the registry is on this machine, and so may be reached without TLS.
    is_local: bool,
    docker_config: PathBuf,
    authorization: Option<String>,
}

#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

/// Loads the roots in `bundle_override` or else the system's, or uses the built-in ones.
fn load_roots(bundle_override: Option<&Path>) -> Result<RootCerts> {
    let find_system_bundle =
        || SYSTEM_BUNDLE_PATHS.iter().map(Path::new).find(|path| path.exists());
    let Some(path) = bundle_override.or_else(find_system_bundle) else {
        return Ok(RootCerts::WebPki);
    };
    let bundle = std::fs::read(path).with_path(path)?;
    let certificates = parse_pem(&bundle).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    Ok(RootCerts::Specific(Arc::new(certificates.collect())))
}

fn is_local_url(url: &str) -> bool {
    url.parse::<Uri>().is_ok_and(|uri| uri.host().is_some_and(is_loopback))
}

/// Returns the parameter `name` of the `WWW-Authenticate` header `challenge`.
fn find_challenge_parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let mut rest = challenge.split_once(' ')?.1;
    loop {
        let (key, remainder) = rest.split_once('=')?;
        let (value, remainder) = match remainder.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => remainder.split_once(',').unwrap_or((remainder, "")),
        };
        if key.trim_matches([' ', ',']).eq_ignore_ascii_case(name) {
            return Some(value);
        }
        rest = remainder;
    }
}

fn format_basic_authorization(username: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
}

impl RegistryClient {
    pub fn new(
        reference: Reference,
        docker_config: PathBuf,
        ca_bundle: Option<&Path>,
    ) -> Result<Self> {
        let host =
            if reference.registry == DOCKER_HUB { DOCKER_HUB_HOST } else { &reference.registry }
                .to_owned();
        let is_local = is_local_url(&format!("https://{host}/"));
        #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(load_roots(ca_bundle)?);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .https_only(!is_local)
            .proxy(ureq::Proxy::try_from_env().filter(|_| !is_local))
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT))
            .user_agent(concat!("ravelin/", env!("CARGO_PKG_VERSION")));
        let agent = config.build().new_agent();
        Ok(Self {
            agent,
            reference,
            host,
            scheme: "https",
            is_local,
            docker_config,
            authorization: None,
        })
    }

    /// Finds the image for this machine.
    pub fn resolve_image(&mut self) -> Result<ImageBlobs> {
        let (location, digest) = match &self.reference.version {
            Version::Tag(tag) => (format!("manifests/{tag}"), None),
            Version::Digest(digest) => (self.locate(*digest, true), Some(*digest)),
        };
        let response = match self.send_request(&location) {
            Err(tls_error @ ImageError::Connection { .. }) if self.is_local => {
                self.scheme = "http";
                self.send_request(&location).map_err(|error| match error {
                    // This is how a server that expects TLS responds.
                    ImageError::Status { status: 400, .. } => tls_error,
                    error => error,
                })
            }
            result => result,
        };
        let manifest = parse_document(response?.into_body().into_reader(), &location, digest)?.0;
        resolve_manifest(self, manifest)
    }

    /// Converts anything but a successful response from `url` to an error.
    fn check_response(
        &self,
        url: &str,
        result: std::result::Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>> {
        let response = result
            .map_err(|error| ImageError::Connection { url: url.into(), error: error.into() })?;
        match response.status().as_u16() {
            200 => Ok(response),
            401 | 403 => Err(ImageError::Unauthorized(self.reference.registry.clone())),
            status => {
                let mut body = Vec::new();
                let _ = response
                    .into_body()
                    .into_reader()
                    .take(MAX_ERROR_BODY_BYTES)
                    .read_to_end(&mut body);
                let body = String::from_utf8_lossy(body.trim_ascii()).into();
                Err(ImageError::Status { url: url.into(), status, body })
            }
        }
    }

    /// Requests `location` in the repository, and authenticates if the registry asks for that.
    fn send_request(&mut self, location: &str) -> Result<Response<Body>> {
        let url =
            format!("{}://{}/v2/{}/{location}", self.scheme, self.host, self.reference.repository);
        let mut retry_delays = RETRY_DELAYS.iter();
        let mut has_authenticated = false;
        loop {
            let mut request = self.agent.get(&url).header("Accept", ACCEPTED_TYPES);
            if let Some(authorization) = &self.authorization {
                request = request.header("Authorization", authorization);
            }
            let result = request.call();
            if let Ok(response) = &result {
                // A server to which the registry redirects must not choose where credentials go.
                let is_from_registry =
                    response.get_uri().authority().is_some_and(|host| *host == *self.host);
                let challenge = response
                    .headers()
                    .get("WWW-Authenticate")
                    .and_then(|value| value.to_str().ok());
                if response.status() == 401 && is_from_registry && !has_authenticated {
                    self.authorization =
                        self.obtain_authorization(challenge.unwrap_or_default())?;
                    has_authenticated = true;
                    continue;
                }
                if let Some(delay) =
                    retry_delays.next().filter(|_| response.status().is_server_error())
                {
                    std::thread::sleep(*delay);
                    continue;
                }
            }
            return self.check_response(&url, result);
        }
    }

    /// Returns the `Authorization` header for the `WWW-Authenticate` header `challenge`.
    fn obtain_authorization(&self, challenge: &str) -> Result<Option<String>> {
        let credentials = read_credentials(&self.docker_config, &self.reference.registry)?;
        let is_bearer =
            challenge.split(' ').next().is_some_and(|scheme| scheme.eq_ignore_ascii_case("bearer"));
        if is_bearer {
            return Ok(self
                .request_token(challenge, credentials)?
                .map(|token| format!("Bearer {token}")));
        }
        Ok(match credentials {
            Some(Credentials::Password { username, password }) => {
                Some(format_basic_authorization(&username, &password))
            }
            _ => None,
        })
    }

    fn request_token(
        &self,
        challenge: &str,
        credentials: Option<Credentials>,
    ) -> Result<Option<String>> {
        let realm = find_challenge_parameter(challenge, "realm").unwrap_or_default();
        if !(realm.starts_with("https://") || self.is_local && is_local_url(realm)) {
            return Err(ImageError::InsecureRealm(realm.into()));
        }
        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut parameters = vec![("scope", scope.as_str())];
        parameters.extend(
            find_challenge_parameter(challenge, "service").map(|service| ("service", service)),
        );
        let result = match &credentials {
            Some(Credentials::IdentityToken(token)) => {
                parameters.extend([
                    ("grant_type", "refresh_token"),
                    ("client_id", "ravelin"),
                    ("refresh_token", token),
                ]);
                self.agent.post(realm).send_form(parameters)
            }
            Some(Credentials::Password { username, password }) => {
                let authorization = format_basic_authorization(username, password);
                self.agent
                    .get(realm)
                    .query_pairs(parameters)
                    .header("Authorization", authorization)
                    .call()
            }
            None => self.agent.get(realm).query_pairs(parameters).call(),
        };
        let body = self.check_response(realm, result)?.into_body().into_reader();
        let TokenResponse { token, access_token } = parse_document(body, realm, None)?.0;
        Ok(token.filter(|token| !token.is_empty()).or(access_token))
    }
}

impl BlobStore for RegistryClient {
    fn locate(&self, digest: Digest, is_manifest: bool) -> String {
        format!("{}/{digest}", if is_manifest { "manifests" } else { "blobs" })
    }

    fn open(&mut self, location: &str) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.send_request(location)?.into_body().into_reader()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenge_parameters_are_found_with_or_without_quotes() {
        let challenge =
            r#"Bearer scope="repository:a:pull,push", Realm="https://a.test/t?x=1",service=b"#;
        assert_eq!(find_challenge_parameter(challenge, "realm"), Some("https://a.test/t?x=1"));
        assert_eq!(find_challenge_parameter(challenge, "service"), Some("b"));
        assert_eq!(find_challenge_parameter(challenge, "x"), None);
    }
}
