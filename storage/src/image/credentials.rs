//! A registry's credentials, from Docker's configuration file and its credential helpers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::error::PathContext;
use super::manifest::parse_document;
use super::reference::{DOCKER_HUB, normalize_registry};
use super::{ImageError, Result};

/// The name under which Docker stores the credentials for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// What a credential helper prints if it has nothing for a registry, as its protocol specifies.
const NOT_FOUND_OUTPUT: &[u8] = b"credentials not found in native keychain";

pub enum Credentials {
    Password {
        username: String,
        password: String,
    },
    /// An OAuth 2 refresh token.
    IdentityToken(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, AuthEntry>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthEntry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperResponse {
    username: String,
    secret: String,
}

/// Returns the value for `registry` in `table`, whose keys may be URLs.
fn find_entry<T>(table: BTreeMap<String, T>, registry: &str) -> Option<T> {
    let is_match = |key: &str| {
        let without_scheme = key.split_once("://").map_or(key, |(_, rest)| rest);
        normalize_registry(without_scheme.split('/').next().unwrap_or_default()) == registry
    };
    table.into_iter().find_map(|(key, value)| is_match(&key).then_some(value))
}

fn run_credential_helper(name: &str, registry: &str) -> Result<Option<Credentials>> {
    let program = format!("docker-credential-{name}");
    let to_error =
        |reason: String| ImageError::CredentialHelper { program: program.clone(), reason };
    let server = if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry };
    let run_program = || {
        let mut command = Command::new(&program);
        let mut child = command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        // A helper that exits without reading reports that by its status.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
        child.wait_with_output()
    };
    let output = run_program().map_err(|error| to_error(error.to_string()))?;
    if output.stdout.trim_ascii() == NOT_FOUND_OUTPUT {
        return Ok(None);
    }
    if !output.status.success() {
        return Err(to_error(String::from_utf8_lossy(output.stdout.trim_ascii()).into()));
    }
    let HelperResponse { username, secret } = parse_document(&output.stdout[..], &program, None)?.0;
    Ok(Some(match username.as_str() {
        "<token>" => Credentials::IdentityToken(secret),
        _ => Credentials::Password { username, password: secret },
    }))
}

/// Returns the credentials that the file `config_path`, which need not exist, has for `registry`.
pub fn read_credentials(config_path: &Path, registry: &str) -> Result<Option<Credentials>> {
    let file = match File::open(config_path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.with_path(config_path)?,
    };
    let config: DockerConfig = parse_document(file, &config_path.to_string_lossy(), None)?.0;
    let helper = find_entry(config.cred_helpers, registry).unwrap_or(config.creds_store);
    if !helper.is_empty()
        && let Some(credentials) = run_credential_helper(&helper, registry)?
    {
        return Ok(Some(credentials));
    }
    let AuthEntry { auth, username, password, identitytoken } =
        find_entry(config.auths, registry).unwrap_or_default();
    if !identitytoken.is_empty() {
        return Ok(Some(Credentials::IdentityToken(identitytoken)));
    }
    if auth.is_empty() {
        return Ok((!username.is_empty()).then_some(Credentials::Password { username, password }));
    }
    let decoded =
        BASE64_STANDARD.decode(auth.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let (username, password) = decoded
        .as_deref()
        .and_then(|text| text.split_once(':'))
        .ok_or_else(|| ImageError::InvalidCredentials(registry.into()))?;
    Ok(Some(Credentials::Password { username: username.into(), password: password.into() }))
}
