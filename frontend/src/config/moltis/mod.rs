//! Moltis's `[tools.exec]` settings, as its restricted-host backend applies them.

mod globs;
mod misplaced_keys;
mod variables;

use std::path::PathBuf;

use ravelin_proto::request::FilesystemMode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Table;

pub use self::variables::parse_with_variables;
use super::error::ConfigError;
use super::table::deserialize_table;
use super::values::{
    ByteCount, FromText, List, Millicpus, Positive, Scalar, ValueError, into_items, parse_choice,
};
use crate::caller::{DEFAULT_LANG, DEFAULT_PATH};
use crate::{Sandbox, Ulimit};

const EXEC_TABLE: &str = "tools.exec";
const SANDBOX_TABLE: &str = "tools.exec.sandbox";
const TOP_LEVEL_SANDBOX_TABLE: &str = "sandbox";

// These tables are Moltis's, so their other keys are skipped. `misplaced_keys` finds misspellings.

#[derive(Deserialize)]
struct ExecConfig {
    fs_deny_paths: Option<List<String>>,
}

#[derive(Deserialize)]
struct SandboxConfig {
    backend: Option<Scalar<Backend>>,
    fs_allow_paths: Option<List<String>>,
    /// Ravelin's own patterns. Moltis reads this key only in `[tools.exec]`.
    fs_deny_paths: Option<List<String>>,
    no_network: Option<Scalar<bool>>,
    network: Option<Scalar<Network>>,
    trusted_domains: Option<List<String>>,
    workspace_mount: Option<Scalar<WorkspaceMount>>,
    /// Only checks the type. `ResourceLimits` reads the contents.
    #[serde(rename = "resource_limits")]
    _resource_limits: Option<Table>,
}

#[derive(Deserialize)]
struct ResourceLimits {
    memory_limit: Option<Scalar<ByteCount>>,
    cpu_quota: Option<Scalar<Millicpus>>,
    pids_max: Option<Scalar<Positive<u64>>>,
}

#[derive(Clone, Copy)]
enum Backend {
    Auto,
    RestrictedHost,
}

#[derive(Clone, Copy)]
enum Network {
    Blocked,
    Trusted,
    Bypass,
}

#[derive(Clone, Copy)]
enum WorkspaceMount {
    None,
    ReadOnly,
    ReadWrite,
}

impl FromText for Backend {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        parse_choice(text, &[("auto", Self::Auto), ("restricted-host", Self::RestrictedHost)])
    }
}

impl FromText for Network {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        // Moltis takes an empty string for its default.
        if text.is_empty() {
            return Ok(Self::Trusted);
        }
        let choices =
            [("blocked", Self::Blocked), ("trusted", Self::Trusted), ("bypass", Self::Bypass)];
        parse_choice(text, &choices)
    }
}

impl FromText for WorkspaceMount {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        parse_choice(text, &[("none", Self::None), ("ro", Self::ReadOnly), ("rw", Self::ReadWrite)])
    }
}

pub fn is_moltis_file(file: &Table) -> bool {
    [EXEC_TABLE, TOP_LEVEL_SANDBOX_TABLE].iter().any(|name| find_table(file, name).is_some())
}

pub fn build_sandbox(file: &Table) -> Result<Sandbox, ConfigError> {
    let sandbox_table = match find_table(file, TOP_LEVEL_SANDBOX_TABLE) {
        Some(_) if find_table(file, SANDBOX_TABLE).is_some() => {
            return Err(ConfigError::DuplicateSandboxTable);
        }
        Some(_) => TOP_LEVEL_SANDBOX_TABLE,
        None => SANDBOX_TABLE,
    };
    misplaced_keys::check_keys(file, sandbox_table)?;
    let exec: ExecConfig = read_table(file, EXEC_TABLE)?;
    let config: SandboxConfig = read_table(file, sandbox_table)?;
    let limits: ResourceLimits = read_table(file, &format!("{sandbox_table}.resource_limits"))?;

    let mut sandbox = Sandbox {
        filesystem_mode: FilesystemMode::Host,
        ulimits: limits.into_ulimits(),
        ..Sandbox::new()
    };
    sandbox.env("PATH", DEFAULT_PATH).env("HOME", "/tmp").env("LANG", DEFAULT_LANG);
    config.apply_network(&mut sandbox);
    let exec_denies = into_items(exec.fs_deny_paths);
    if let Some(pattern) = exec_denies.iter().find(|pattern| pattern.contains("${")) {
        return Err(ConfigError::UnsetVariable { pattern: pattern.clone() });
    }
    sandbox.deny.extend(exec_denies.iter().flat_map(|glob| globs::translate_glob(glob)));
    config.apply_paths(&mut sandbox);
    Ok(sandbox)
}

impl SandboxConfig {
    fn apply_network(&self, sandbox: &mut Sandbox) {
        if matches!(self.no_network, Some(Scalar(true)))
            || matches!(self.network, Some(Scalar(Network::Blocked)))
        {
            return;
        }
        sandbox.net("host");
        let has_domains = self.trusted_domains.as_ref().is_some_and(|list| !list.0.is_empty());
        if has_domains && !matches!(self.network, Some(Scalar(Network::Bypass))) {
            sandbox.config.warnings.push(
                "trusted_domains is not enforced, as in restricted-host: to filter, set \
                 no_network = true and list the hosts in the top-level key net"
                    .into(),
            );
        }
    }

    fn apply_paths(self, sandbox: &mut Sandbox) {
        let mut writable = into_items(self.fs_allow_paths);
        if writable.is_empty() {
            writable.push("/".into());
            // Moltis would have chosen a container where it finds a runtime.
            if !matches!(self.backend, Some(Scalar(Backend::RestrictedHost))) {
                sandbox.config.warnings.push(
                    "backend \"auto\" is read as \"restricted-host\", and fs_allow_paths is empty: \
                     every path that is not denied is granted"
                        .into(),
                );
            }
        }
        sandbox.config.host_paths.writable = writable.into_iter().map(PathBuf::from).collect();
        sandbox.deny.extend(into_items(self.fs_deny_paths));
        let Some(Scalar(mount @ (WorkspaceMount::ReadOnly | WorkspaceMount::None))) =
            self.workspace_mount
        else {
            return;
        };
        let data_directory = get_data_directory();
        if matches!(mount, WorkspaceMount::None) {
            sandbox.deny(data_directory.to_string_lossy());
        }
        sandbox.config.host_paths.read_only_workspace = Some(data_directory);
    }
}

impl ResourceLimits {
    fn into_ulimits(self) -> Vec<Ulimit> {
        let to_cpu_seconds = |Scalar(Millicpus(count))| u64::from(count.div_ceil(1000)) * 60;
        vec![
            Ulimit::Processes(self.pids_max.map_or(256, |Scalar(Positive(count))| count)),
            Ulimit::Files(1024),
            Ulimit::CpuSeconds(self.cpu_quota.map_or(300, to_cpu_seconds)),
            Ulimit::AddressSpace(
                self.memory_limit.map_or(512 << 20, |Scalar(ByteCount(bytes))| bytes),
            ),
        ]
    }
}

/// Returns the directory that Moltis calls its workspace.
fn get_data_directory() -> PathBuf {
    let directory = std::env::var_os("MOLTIS_DATA_DIR").map(std::path::absolute);
    directory.and_then(Result::ok).unwrap_or_else(|| "~/.moltis".into())
}

/// Returns the table with the dotted name `name`.
fn find_table<'a>(file: &'a Table, name: &str) -> Option<&'a Table> {
    name.split('.').try_fold(file, |table, key| table.get(key)?.as_table())
}

/// Deserializes the table with the dotted name `name`, or an empty one if it is absent.
fn read_table<T: DeserializeOwned>(file: &Table, name: &str) -> Result<T, ConfigError> {
    deserialize_table(find_table(file, name).unwrap_or(&Table::new()))
        .map_err(|error| ConfigError::InTable { table: name.into(), source: error.into() })
}
