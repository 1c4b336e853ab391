//! Profiles: TOML files that describe a toolchain's programs, caches and registries.

mod secrets;
mod template;
mod toolchain;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use ravelin_policy::lint::check_net_rule;
use ravelin_proto::net::NetRule;
use ravelin_proto::request::PathRule;
use serde::Deserialize;

use self::secrets::ProfileSecret;
use self::template::{Template, Variables};
use self::toolchain::GrantCollector;
use crate::caller::CallerContext;
use crate::config::error::ConfigError;
use crate::config::table::{deserialize_table, list_keys};
use crate::config::values::{List, Scalar, into_items};
use crate::config::{parse_toml, read_file};
use crate::storage::validate_name;
use crate::{Error, Result};

const BUILT_IN_PROFILES: [(&str, &str); 7] = [
    ("claude-code", include_str!("../../profiles/claude-code.toml")),
    ("codex", include_str!("../../profiles/codex.toml")),
    ("go", include_str!("../../profiles/go.toml")),
    ("java", include_str!("../../profiles/java.toml")),
    ("node", include_str!("../../profiles/node.toml")),
    ("python", include_str!("../../profiles/python.toml")),
    ("rust", include_str!("../../profiles/rust.toml")),
];

/// The variable that expands to the profile's persistent cache.
const CACHE_VARIABLE: &str = "CACHE";
/// The variable that expands to the profile's persistent state directory.
const STATE_VARIABLE: &str = "STATE";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProfileFile {
    description: Option<Scalar<String>>,
    programs: Option<List<Template>>,
    installation: Option<List<String>>,
    read: Option<List<Template>>,
    pass_env: Option<List<String>>,
    registries: Option<List<NetRule>>,
    secrets: Option<List<ProfileSecret>>,
    locations: Option<BTreeMap<String, List<Template>>>,
    env: Option<BTreeMap<String, Scalar<Template>>>,
}

/// The description of a toolchain, as [`Sandbox::profile`](crate::Sandbox::profile) applies it.
///
/// ```
/// let profile = ravelin::Profile::load("rust")?;
/// assert!(profile.get_source().contains("CARGO_HOME"));
/// # Ok::<(), ravelin::Error>(())
/// ```
#[derive(Debug)]
pub struct Profile {
    pub(crate) name: String,
    pub(crate) registries: Vec<NetRule>,
    source: String,
    description: String,
    programs: Vec<Template>,
    installation: Vec<String>,
    read: Vec<Template>,
    pass_env: Vec<String>,
    secrets: Vec<ProfileSecret>,
    locations: BTreeMap<String, List<Template>>,
    env: BTreeMap<String, Scalar<Template>>,
}

/// What a profile needs on this host.
pub struct ResolvedProfile {
    pub readable_paths: Vec<PathBuf>,
    pub variables: Vec<(OsString, OsString)>,
    pub uses_cache: bool,
    pub uses_state: bool,
}

impl Profile {
    /// Loads the user's or the built-in profile `name`. A `name` that contains `/` or ends with
    /// `.toml` is the path of a file.
    pub fn load(name: &str) -> Result<Self> {
        let caller = CallerContext::capture();
        if name.contains('/') || name.ends_with(".toml") {
            return Self::load_file(&caller.resolve_path(Path::new(name))?);
        }
        let known_names = Self::list_names();
        let exact_name = known_names.iter().find(|known| *known == name);
        let similar_name = known_names.iter().find(|known| known.eq_ignore_ascii_case(name.trim()));
        let Some(name) = exact_name.or(similar_name) else {
            return Err(Error::Invalid(format!(
                "there is no profile {name:?}: use {}, or the path of a file",
                known_names.join(", ")
            )));
        };
        let path = get_user_directory(&caller).join(format!("{name}.toml"));
        match BUILT_IN_PROFILES.iter().find(|(built_in, _)| built_in == name) {
            Some((_, source)) if path.symlink_metadata().is_err() => {
                Self::parse(name, source).map_err(|error| Error::Invalid(error.to_string()))
            }
            _ => Self::load_file(&path),
        }
    }

    /// Lists the names of the built-in profiles and of those in `~/.config/ravelin/profiles`.
    pub fn list_names() -> Vec<String> {
        let entries = get_user_directory(&CallerContext::capture()).read_dir();
        let user_names = entries.into_iter().flatten().flatten().filter_map(|entry| {
            Some(entry.file_name().to_str()?.strip_suffix(".toml")?.to_owned())
        });
        let built_in_names = BUILT_IN_PROFILES.map(|(name, _)| name.to_owned());
        let mut names = Vec::from_iter(user_names.chain(built_in_names));
        names.retain(|name| validate_name(name).is_ok());
        names.sort();
        names.dedup();
        names
    }

    /// Returns the profile's TOML.
    pub fn get_source(&self) -> &str {
        &self.source
    }

    /// Returns the value of the key `description`.
    pub fn get_description(&self) -> &str {
        &self.description
    }

    fn load_file(path: &Path) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let profile = read_file(path).and_then(|source| Self::parse(&name, &source));
        profile.map_err(|error| Error::Invalid(format!("the profile {path:?}: {error}")))
    }

    fn parse(name: &str, source: &str) -> std::result::Result<Self, ConfigError> {
        let table = parse_toml(source)?;
        if table.is_empty() {
            return Err(ConfigError::EmptyProfile);
        }
        // TOML puts every key after a table's header in that table.
        for table_name in ["env", "locations"] {
            let mut keys =
                table.get(table_name).and_then(toml::Value::as_table).into_iter().flatten();
            if let Some((key, _)) =
                keys.find(|(key, _)| list_keys::<ProfileFile>().contains(&key.as_str()))
            {
                let message = format!("{key:?} is inside this table: move it above");
                return Err(ConfigError::InvalidValue { key: table_name.into(), message });
            }
        }
        let file: ProfileFile = deserialize_table(&table)?;
        let profile = Self {
            name: name.into(),
            source: source.into(),
            description: file.description.map(|Scalar(text)| text).unwrap_or_default(),
            programs: into_items(file.programs),
            installation: into_items(file.installation),
            read: into_items(file.read),
            pass_env: into_items(file.pass_env),
            registries: into_items(file.registries),
            secrets: into_items(file.secrets),
            locations: file.locations.unwrap_or_default(),
            env: file.env.unwrap_or_default(),
        };
        profile.validate().map(|()| profile)
    }

    fn validate(&self) -> std::result::Result<(), ConfigError> {
        let reject =
            |key: &str, message| Err(ConfigError::InvalidValue { key: key.into(), message });
        for entry in &self.installation {
            let is_normal = |component| matches!(component, Component::Normal(_));
            if entry.is_empty() || !Path::new(entry).components().all(is_normal) {
                return reject(
                    "installation",
                    format!("{entry:?} is not a path below the installation"),
                );
            }
        }
        let locations = self.locations.values().flat_map(|List(paths)| paths);
        let paths = self.read.iter().map(|path| ("read", path));
        for (key, path) in paths.chain(locations.map(|path| ("locations", path))) {
            if !path.is_anchored() {
                return reject(key, format!("{path} does not start with /, ~/ or a variable"));
            }
        }
        for rule in &self.registries {
            check_net_rule(rule).or_else(|error| reject("registries", error.to_string()))?;
        }
        Ok(())
    }

    /// Whether `program` is the file name of one of the profile's `programs`.
    #[cfg(target_os = "linux")]
    pub(crate) fn lists_program(&self, program: &std::ffi::OsStr) -> bool {
        self.programs.iter().any(|listed| program == listed.get_file_name())
    }

    /// Finds the toolchain on this host, for a sandbox that already has `grants`.
    pub(crate) fn resolve(
        &self,
        caller: &CallerContext,
        grants: &[PathRule],
        cache: &Path,
        state: &Path,
    ) -> ResolvedProfile {
        let mut variables = Variables::new(&caller.home);
        let mut environment = Vec::new();
        for (name, List(defaults)) in &self.locations {
            let defaults = defaults.iter().filter_map(|template| variables.expand(template));
            let mut candidates = variables.get(name).into_iter().chain(defaults).map(PathBuf::from);
            let directory = candidates.find(|path| path.is_absolute() && path.is_dir());
            drop(candidates);
            if let Some(directory) = directory {
                variables.set(name, directory.as_os_str());
                environment.push((name.into(), directory.into()));
            }
        }
        let mut collector = GrantCollector::new(caller, grants);
        for path in self.read.iter().filter_map(|template| variables.expand(template)) {
            collector.add_path(path.as_ref());
        }
        let programs =
            Vec::from_iter(self.programs.iter().filter_map(|template| variables.expand(template)));
        collector.add_programs(&programs, &self.installation);

        variables.set(CACHE_VARIABLE, cache.as_os_str());
        variables.set(STATE_VARIABLE, state.as_os_str());
        for name in &self.pass_env {
            environment.extend(std::env::var_os(name).map(|value| (name.into(), value)));
        }
        for (name, Scalar(template)) in &self.env {
            environment.extend(variables.expand(template).map(|value| (name.into(), value)));
        }
        let uses_variable =
            |name| self.env.values().any(|Scalar(template)| template.has_variable(name));
        ResolvedProfile {
            readable_paths: collector.into_paths(),
            variables: environment,
            uses_cache: uses_variable(CACHE_VARIABLE),
            uses_state: uses_variable(STATE_VARIABLE),
        }
    }
}

fn get_user_directory(caller: &CallerContext) -> PathBuf {
    caller.get_xdg_directory("XDG_CONFIG_HOME", ".config").join("ravelin/profiles")
}
