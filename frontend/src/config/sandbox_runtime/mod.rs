//! The JSON settings of Anthropic's sandbox-runtime, as of its version 0.0.84.
//!
//! Each setting is enforced at least as strictly as sandbox-runtime does on Linux, or is rejected.

mod filesystem;
mod globs;
mod network;

use std::collections::BTreeMap;
use std::path::PathBuf;

use ravelin_proto::net::NetRule;
use ravelin_proto::pattern::PatternError;
use serde::Deserialize;
use serde_json::Value;

pub use self::filesystem::FilesystemRules;
use self::filesystem::PathEntry;
use crate::Sandbox;

const DEFAULT_SEARCH_DEPTH: u8 = 3;
const MAX_SEARCH_DEPTH: u8 = 10;

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("as sandbox-runtime's JSON settings: {0}")]
    Json(#[from] serde_json::Error),
    #[error("{0:?}: there is no such key in sandbox-runtime 0.0.84, so it cannot be enforced")]
    UnknownKey(String),
    #[error("{key:?} cannot be enforced: {reason}")]
    Unenforceable { key: String, reason: &'static str },
    #[error("{key:?}: {entry:?} cannot be enforced: {reason}")]
    UnenforceableEntry { key: &'static str, entry: String, reason: &'static str },
    #[error("{key:?}: {entry:?} is not {expected}")]
    InvalidEntry { key: &'static str, entry: String, expected: &'static str },
    #[error(
        "\"network.deniedDomains\": {denied:?} cannot be enforced, because it excludes only part \
         of {allowed}: list the allowed hosts and ports in full"
    )]
    PartialDeny { denied: String, allowed: NetRule },
    #[error("\"filesystem.allowWrite\": {path:?} resolves to {target:?}: write that path instead")]
    IndirectGrant { path: PathBuf, target: PathBuf },
    #[error(transparent)]
    Pattern(#[from] PatternError),
}

impl From<SettingsError> for crate::Error {
    fn from(error: SettingsError) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// The keys of a JSON object that its struct has no field for.
type OtherKeys = BTreeMap<String, Value>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct Settings {
    network: NetworkSettings,
    filesystem: FilesystemSettings,
    #[serde(default)]
    credentials: CredentialSettings,
    mandatory_deny_search_depth: Option<u8>,
    #[serde(flatten)]
    other_keys: OtherKeys,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object for \"network\"")]
struct NetworkSettings {
    allowed_domains: Vec<String>,
    denied_domains: Vec<String>,
    #[serde(default)]
    denied_resolved_addresses: Vec<String>,
    #[serde(flatten)]
    other_keys: OtherKeys,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object for \"filesystem\"")]
struct FilesystemSettings {
    deny_read: Vec<PathEntry>,
    #[serde(default)]
    allow_read: Vec<PathEntry>,
    allow_write: Vec<PathEntry>,
    deny_write: Vec<PathEntry>,
    #[serde(default)]
    allow_git_config: bool,
    #[serde(flatten)]
    other_keys: OtherKeys,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an object for \"credentials\"")]
struct CredentialSettings {
    files: Vec<CredentialFile>,
    env_vars: Vec<CredentialVariable>,
    #[serde(flatten)]
    other_keys: OtherKeys,
}

// The other keys of these two apply only to the mode `mask`, which is rejected.

#[derive(Deserialize)]
struct CredentialFile {
    path: String,
    mode: CredentialMode,
}

#[derive(Deserialize)]
struct CredentialVariable {
    name: String,
    mode: CredentialMode,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum CredentialMode {
    Deny,
    Mask,
}

/// What happens to a key that maps to no rule, if its value differs from the default.
enum KeyHandling {
    /// It has no effect on Linux, or configures sandbox-runtime's own implementation.
    Ignore,
    /// It would allow more than Ravelin does. The text completes the warning.
    Warn(&'static str),
    /// It restricts or redirects. The text completes the error.
    Reject(&'static str),
}

/// Returns the handling of the dotted name `key`, or `None` if sandbox-runtime has no such key.
#[rustfmt::skip]
fn get_key_handling(key: &str) -> Option<KeyHandling> {
    use KeyHandling::{Ignore, Reject, Warn};
    Some(match key {
        "$schema" | "allowAppleEvents" | "allowPty" | "bwrapPath" | "enableWeakerNestedSandbox"
        | "enableWeakerNetworkIsolation" | "ignoreViolations" | "javaAgentJarPath" | "ripgrep"
        | "seccomp" | "socatPath" | "windows" | "credentials.allowPlaintextInject"
        | "credentials.sigv4" | "network.allowLocalBinding" | "network.allowLocalPorts"
        | "network.allowMachLookup" | "network.allowPlaintextHeaderSet" | "network.allowUnixSockets"
        | "network.ambiguousRequestTarget" | "network.deniedDomainReasons"
        | "network.strictAllowlist" => Ignore,
        "allowNestedUserNamespaces" => Warn("a command cannot create namespaces"),
        "git" => Warn("set safe.directory in the command"),
        "network.allowAllUnixSockets" => Warn("grant each socket with --socket"),
        "default" | "network.default" | "filesystem.default" | "filesystem.disabled" => {
            Reject("list the allowed paths and hosts instead")
        }
        "network.allowRead" | "network.allowWrite" | "network.askRead" | "network.askWrite"
        | "network.denyRead" | "network.denyWrite" | "network.filterRequest"
        | "network.refuseOpaqueTunnels" | "network.requireHostMatch" | "network.ruleCallbacks"
        | "network.stripResponseHeaders" | "network.tlsTerminate" => {
            Reject("Ravelin filters connections, not the requests in them")
        }
        "network.httpProxyPort" | "network.mitmProxy" | "network.parentProxy"
        | "network.socksProxyPort" => Reject("Ravelin connects to each host directly"),
        "credentials.awsPairs" => Reject("Ravelin signs no requests"),
        _ => return None,
    })
}

/// Whether `text` starts as a JSON object or a `//` comment does. No TOML file can.
pub fn is_json(text: &str) -> bool {
    strip_byte_order_mark(text).trim_start().starts_with(['{', '/'])
}

fn strip_byte_order_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

pub fn build_sandbox(text: &str) -> Result<Sandbox, SettingsError> {
    let Settings { network, filesystem, credentials, mandatory_deny_search_depth, other_keys } =
        serde_json::from_str(strip_byte_order_mark(text))?;
    let mut sandbox = Sandbox::new();
    for (prefix, keys) in [
        ("", &other_keys),
        ("network.", &network.other_keys),
        ("filesystem.", &filesystem.other_keys),
        ("credentials.", &credentials.other_keys),
    ] {
        for (key, value) in keys {
            sandbox.config.warnings.extend(check_other_key(format!("{prefix}{key}"), value)?);
        }
    }
    sandbox.net.extend(network::build_rules(&network)?.iter().map(NetRule::to_string));

    let mut deny_read = filesystem.deny_read;
    for CredentialFile { path, mode } in credentials.files {
        reject_mask("credentials.files", &path, mode)?;
        deny_read.push(PathEntry::Pattern(path));
    }
    for CredentialVariable { name, mode } in credentials.env_vars {
        reject_mask("credentials.envVars", &name, mode)?;
        sandbox.config.withheld_variables.push(name);
    }
    let search_depth = mandatory_deny_search_depth.unwrap_or(DEFAULT_SEARCH_DEPTH);
    if !(1..=MAX_SEARCH_DEPTH).contains(&search_depth) {
        return Err(SettingsError::InvalidEntry {
            key: "mandatoryDenySearchDepth",
            entry: search_depth.to_string(),
            expected: "between 1 and 10",
        });
    }
    sandbox.config.filesystem_rules = Some(FilesystemRules {
        deny_read,
        allow_read: filesystem.allow_read,
        allow_write: filesystem.allow_write,
        deny_write: filesystem.deny_write,
        allows_git_config: filesystem.allow_git_config,
        search_depth,
    });
    Ok(sandbox)
}

/// Checks a key that maps to no rule, and returns its warning if it has one.
fn check_other_key(key: String, value: &Value) -> Result<Option<String>, SettingsError> {
    let is_default =
        *value == false || value == "deny" || value.as_array().is_some_and(Vec::is_empty);
    match get_key_handling(&key) {
        None => Err(SettingsError::UnknownKey(key)),
        Some(KeyHandling::Warn(hint)) if !is_default => {
            Ok(Some(format!("{key} is ignored: {hint}")))
        }
        Some(KeyHandling::Reject(reason)) if !is_default => {
            Err(SettingsError::Unenforceable { key, reason })
        }
        Some(_) => Ok(None),
    }
}

fn reject_mask(key: &'static str, entry: &str, mode: CredentialMode) -> Result<(), SettingsError> {
    if mode == CredentialMode::Deny {
        return Ok(());
    }
    let reason = "the mode \"mask\" names no header: use the mode \"deny\", and --secret";
    Err(SettingsError::UnenforceableEntry { key, entry: entry.into(), reason })
}
