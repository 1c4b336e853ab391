//! The clean environment that a command starts with.

use std::cell::LazyCell;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_proto::request::{Access, CStringList, FilesystemMode, PathRule};

use crate::caller::{CallerContext, DEFAULT_LANG, DEFAULT_PATH};
use crate::{Error, Result, Sandbox, platform};

/// Variables that identify the user, the locale and the terminal.
#[rustfmt::skip]
const INHERITED_VARIABLES: &[&str] = &[
    "COLORTERM", "LANG", "LANGUAGE", "LC_ADDRESS", "LC_ALL", "LC_COLLATE", "LC_CTYPE",
    "LC_MEASUREMENT", "LC_MESSAGES", "LC_MONETARY", "LC_NAME", "LC_NUMERIC", "LC_PAPER",
    "LC_TELEPHONE", "LC_TIME", "LOGNAME", "NO_COLOR", "TERM", "TZ", "USER",
];

/// Variables that contain a tool's path. Each is inherited only if that path is mounted.
#[rustfmt::skip]
const PATH_VARIABLES: &[&str] = &[
    "CARGO_HOME", "CONDA_PREFIX", "GOPATH", "GOROOT", "JAVA_HOME", "NVM_DIR", "PYENV_ROOT",
    "RUSTUP_HOME", "SHELL", "VIRTUAL_ENV",
];

/// Returns the variables inherited from this process, followed by `preset_variables` and the
/// sandbox's own.
pub fn build_environment(
    sandbox: &Sandbox,
    paths: &[PathRule],
    preset_variables: &[(OsString, OsString)],
    caller: &CallerContext,
) -> Vec<(OsString, OsString)> {
    let mut variables = Vec::new();
    if sandbox.filesystem_mode == FilesystemMode::Private {
        let is_mounted = |path: &Path| {
            let covers_path =
                |rule: &PathRule| rule.access != Access::Socket && path.starts_with(&rule.path);
            path.is_absolute() && (platform::is_system_path(path) || paths.iter().any(covers_path))
        };
        // Often only part of a toolchain's directory is granted, such as `bin` in `~/.cargo`.
        let contains_mount = |path: &Path| {
            is_mounted(path)
                || (path != caller.home && paths.iter().any(|rule| rule.path.starts_with(path)))
        };
        let has_granted_file = |directory: &Path| {
            paths.iter().any(|rule| rule.path.parent() == Some(directory) && rule.path.is_file())
        };
        // A symlink outside the grants, such as `~/.nix-profile`, may lead to a mounted directory.
        let resolved_grants = LazyCell::new(|| {
            let rules = paths.iter().filter(|rule| rule.access != Access::Socket);
            Vec::from_iter(rules.filter_map(|rule| rule.path.canonicalize().ok()))
        });
        let find_visible_directory = |directory: PathBuf| {
            if is_mounted(&directory) || has_granted_file(&directory) {
                return Some(directory);
            }
            let resolved = directory.is_absolute().then(|| directory.canonicalize().ok())??;
            let is_visible = is_mounted(&resolved)
                || resolved_grants.iter().any(|grant| resolved.starts_with(grant));
            is_visible.then_some(resolved)
        };
        let directories = env::var_os("PATH").unwrap_or_default();
        let directories =
            env::join_paths(env::split_paths(&directories).filter_map(find_visible_directory));
        let directories = directories.ok().filter(|directories| !directories.is_empty());
        variables.push(("PATH".into(), directories.unwrap_or_else(|| DEFAULT_PATH.into())));
        let value = |name: &&str| Some((OsString::from(name), env::var_os(name)?));
        variables.extend(INHERITED_VARIABLES.iter().filter_map(value));
        let path_variables = PATH_VARIABLES.iter().filter_map(value);
        variables.extend(
            path_variables.filter(|(_, path)| !path.is_empty() && contains_mount(path.as_ref())),
        );
        if !variables.iter().any(|(name, _)| name == "LANG") {
            variables.push(("LANG".into(), DEFAULT_LANG.into()));
        }
    }
    variables.extend_from_slice(preset_variables);
    let withheld_names = &sandbox.config.withheld_variables;
    variables.retain(|(name, _)| !withheld_names.iter().any(|withheld| name == withheld.as_str()));
    variables.extend(sandbox.env.0.iter().cloned());
    variables
}

pub fn encode_environment(variables: &[(OsString, OsString)]) -> Result<CStringList> {
    let mut entries = CStringList::default();
    for (name, value) in variables {
        let name = OsStr::as_bytes(name);
        if name.is_empty() || name.contains(&b'=') {
            return Err(Error::Invalid("a variable's name is empty, or contains \"=\"".into()));
        }
        entries
            .push(&[name, b"=", value.as_bytes()])
            .map_err(|error| Error::Invalid(error.to_string()))?;
    }
    Ok(entries)
}

/// Splits each `NAME=VALUE` of `entries`.
pub fn decode_environment(entries: &CStringList) -> Vec<(OsString, OsString)> {
    let split_entry = |entry: &std::ffi::CStr| {
        let mut fields = entry.to_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        Some((fields.next()?.into(), fields.next()?.into()))
    };
    entries.iter().filter_map(split_entry).collect()
}
