//! Secrets whose values come from the caller's own environment or files.
//!
//! A request names only a value's source. The value itself goes straight to egress.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use ravelin_policy::lint::{is_reserved_variable, is_secret_header};
use ravelin_policy::matcher::escape_glob;
use ravelin_proto::egress::SecretValues;
use ravelin_proto::limits::MAX_SECRET_BYTES;
use ravelin_proto::net::{NetRule, SecretRule, Target};
use ravelin_proto::request::{CallerSecret, Request, SecretSource, WirePath};

use super::environment::decode_environment;
use super::parse_net_rule;
use crate::caller::CallerContext;
use crate::{Error, Result, Via};

/// All values together fit in a socket's buffer.
const MAX_CALLER_SECRETS: usize = 16;
const DEFAULT_PORT: u16 = 443;
/// A shorter value may be part of another variable's by coincidence.
const MIN_SUBSTRING_BYTES: usize = 8;

#[derive(Debug, thiserror::Error)]
enum SecretError {
    #[error("its name must be that of an environment variable that no program depends on")]
    InvalidName,
    #[error("its host must be one hostname or address, not \"{0}\"")]
    UnspecificHost(NetRule),
    #[error("{0:?} is not header=NAME, env=VARIABLE, file=PATH or roots=PATH")]
    InvalidOption(String),
    #[error("the header {0:?} cannot carry a secret")]
    InvalidHeader(String),
    #[error("it has more than one source: give either one env= or one file=")]
    SeveralSources,
    #[error("cannot read {0:?}: {1}")]
    Read(PathBuf, io::Error),
    #[error("{0:?} is not a regular file with a UTF-8 path")]
    UnusableFile(PathBuf),
    #[error("{0:?} contains no PEM certificate")]
    NoCertificate(PathBuf),
    #[error("the environment variable {0} is not set")]
    UnsetVariable(String),
    #[error("its value must be one line of 1 to {MAX_SECRET_BYTES} bytes")]
    InvalidValue,
    #[error("the sandbox's variable {0} would contain its value: leave that variable out")]
    ExposedVariable(String),
    #[error("a sandbox can have at most {MAX_CALLER_SECRETS} of the caller's secrets")]
    TooMany,
    #[error(
        "the helper injects only sealed secrets: give the name of one alone, or use --via userns"
    )]
    HelperBackend,
    #[error(transparent)]
    Other(#[from] Error),
}

fn reject_secret(name: &str, error: SecretError) -> Error {
    Error::Invalid(format!("cannot use the secret {name:?}: {error}"))
}

/// Adds each of `texts`, which is `NAME` or `NAME@HOST[,OPTION...]`, to `request`.
pub fn add_secrets(
    request: &mut Request,
    texts: &[String],
    caller: &CallerContext,
    get_backend: impl Fn() -> Via,
) -> Result<()> {
    for text in texts {
        let Some((name, definition)) = text.split_once('@') else {
            request.secrets.push(text.clone());
            continue;
        };
        let name = name.trim();
        let result = match get_backend() {
            Via::Helper => Err(SecretError::HelperBackend),
            _ => add_caller_secret(request, name, definition, caller),
        };
        result.map_err(|error| reject_secret(name, error))?;
    }
    Ok(())
}

fn add_caller_secret(
    request: &mut Request,
    name: &str,
    definition: &str,
    caller: &CallerContext,
) -> std::result::Result<(), SecretError> {
    let is_identifier = !name.starts_with(|first: char| first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if name.is_empty() || !is_identifier || is_reserved_variable(name) {
        return Err(SecretError::InvalidName);
    }
    let mut fields = definition.split(',').map(str::trim);
    let mut host = parse_net_rule(fields.next().unwrap_or_default())?;
    match &host.target {
        Target::Name(_) => {}
        Target::Range(range) if range.prefix_len() == range.max_prefix_len() => {}
        _ => return Err(SecretError::UnspecificHost(host)),
    }
    host.port.get_or_insert(DEFAULT_PORT);
    let mut headers = Vec::new();
    let mut sources = Vec::new();
    let mut roots = Vec::new();
    for option in fields {
        let (key, value) = option.split_once('=').unwrap_or_default();
        let value = value.trim();
        match &*key.trim().to_ascii_lowercase() {
            "header" if is_secret_header(value) => headers.push(value.to_ascii_lowercase()),
            "header" => return Err(SecretError::InvalidHeader(value.into())),
            "env" if !value.is_empty() => sources.push(SecretSource::Variable(value.into())),
            "file" => sources.push(deny_file(request, caller.resolve_path(value.as_ref())?)?),
            "roots" => roots.extend(read_certificates(caller.resolve_path(value.as_ref())?)?),
            _ => return Err(SecretError::InvalidOption(option.into())),
        }
    }
    let source = sources.pop().unwrap_or_else(|| SecretSource::Variable(name.into()));
    let has_other_source = |other: &CallerSecret| other.rule.name == name && other.source != source;
    if !sources.is_empty() || request.caller_secrets.iter().any(has_other_source) {
        return Err(SecretError::SeveralSources);
    }
    if headers.is_empty() {
        headers.push("authorization".into());
    }
    for header in headers {
        let rule =
            SecretRule { name: name.into(), host: host.clone(), header, roots: roots.clone() };
        if !request.caller_secrets.iter().any(|other| other.rule == rule) {
            request.caller_secrets.push(CallerSecret { rule, source: source.clone() });
        }
    }
    request.secrets.push(name.into());
    if request.caller_secrets.len() > MAX_CALLER_SECRETS {
        Err(SecretError::TooMany)
    } else {
        Ok(())
    }
}

/// Adds a deny of the file at `path`, and returns it as a source.
fn deny_file(
    request: &mut Request,
    path: PathBuf,
) -> std::result::Result<SecretSource, SecretError> {
    let resolved = path.canonicalize().map_err(|error| SecretError::Read(path.clone(), error))?;
    let text = resolved.to_str().filter(|_| resolved.is_file());
    let pattern = text.and_then(|text| escape_glob(text).parse().ok());
    let pattern = pattern.ok_or(SecretError::UnusableFile(path))?;
    request.masks.retain(|mask| *mask != pattern);
    request.deny.push(pattern);
    Ok(SecretSource::File(WirePath(resolved)))
}

fn read_certificates(path: PathBuf) -> std::result::Result<Vec<Vec<u8>>, SecretError> {
    let bytes = fs::read(&path).map_err(|error| SecretError::Read(path.clone(), error))?;
    let blocks = pem::parse_many(bytes).unwrap_or_default().into_iter();
    let certificates = blocks.filter(|block| block.tag() == "CERTIFICATE");
    let certificates = Vec::from_iter(certificates.map(pem::Pem::into_contents));
    if certificates.is_empty() { Err(SecretError::NoCertificate(path)) } else { Ok(certificates) }
}

/// Reads the value of each of the caller's secrets in `request`.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub fn read_secret_values(request: &Request) -> Result<SecretValues> {
    let read_entry = |secret: &CallerSecret| {
        let name = &secret.rule.name;
        let value = read_value(&secret.source, request);
        Ok((name.clone(), Ok(value.map_err(|error| reject_secret(name, error))?)))
    };
    request.caller_secrets.iter().map(read_entry).collect()
}

fn read_value(
    source: &SecretSource,
    request: &Request,
) -> std::result::Result<Vec<u8>, SecretError> {
    let bytes = match source {
        SecretSource::Variable(name) => std::env::var_os(name)
            .ok_or_else(|| SecretError::UnsetVariable(name.clone()))?
            .into_vec(),
        SecretSource::File(WirePath(path)) => {
            read_prefix(path).map_err(|error| SecretError::Read(path.clone(), error))?
        }
    };
    let value = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
    if !(1..=MAX_SECRET_BYTES).contains(&value.len()) || value.iter().any(u8::is_ascii_control) {
        return Err(SecretError::InvalidValue);
    }
    let contains_value = |bytes: &[u8]| match value.len() {
        ..MIN_SUBSTRING_BYTES => bytes.trim_ascii() == value,
        length => bytes.windows(length).any(|window| window == value),
    };
    // A placeholder replaces the variable of a secret's own name.
    let exposed = decode_environment(&request.env).into_iter().find(|(name, other)| {
        contains_value(other.as_bytes())
            && !request.secrets.iter().any(|secret| name == secret.as_str())
    });
    match exposed {
        Some((name, _)) => Err(SecretError::ExposedVariable(name.to_string_lossy().into())),
        None => Ok(value.into()),
    }
}

fn read_prefix(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(2 * MAX_SECRET_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
