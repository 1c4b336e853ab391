//! Ravelin's own keys, at the top level of a file.

use std::time::Duration;

use ravelin_proto::net::NetRule;
use ravelin_proto::publish::PublishRule;
use serde::Deserialize;
use toml::{Table, Value};

use super::error::ConfigError;
use super::table::{deserialize_table, find_nearest_key, list_keys};
use super::values::{ByteCount, Environment, List, Millicpus, Positive, Scalar, into_items};
use crate::{Sandbox, Via};

/// Each key is the flag of the same name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NativeConfig {
    read: Option<List<String>>,
    write: Option<List<String>>,
    mount: Option<List<crate::Mount>>,
    deny: Option<List<String>>,
    mask: Option<List<String>>,
    deny_except: Option<List<String>>,
    allow_debugging: Option<Scalar<bool>>,
    net: Option<List<NetRule>>,
    socket: Option<List<String>>,
    publish: Option<List<PublishRule>>,
    allow_additions: Option<Scalar<bool>>,
    secret: Option<List<String>>,
    profile: Option<List<String>>,
    home: Option<Scalar<String>>,
    overlay: Option<Scalar<String>>,
    overlay_size: Option<Scalar<ByteCount>>,
    image: Option<Scalar<String>>,
    root: Option<Scalar<bool>>,
    env: Option<Environment>,
    cwd: Option<Scalar<String>>,
    timeout: Option<Scalar<Duration>>,
    idle: Option<Scalar<Duration>>,
    memory: Option<Scalar<ByteCount>>,
    tmp_size: Option<Scalar<ByteCount>>,
    pids: Option<Scalar<Positive<u32>>>,
    cpus: Option<Scalar<Millicpus>>,
    via: Option<Scalar<Via>>,
    require_kind: Option<Scalar<String>>,
    best_effort: Option<Scalar<bool>>,
}

impl NativeConfig {
    /// Reads `file`. If `is_moltis`, skips its tables and the keys that resemble none of ours.
    pub fn from_table(file: &Table, is_moltis: bool) -> Result<Self, ConfigError> {
        let entries = Self::select_entries(file, is_moltis)?;
        // TOML puts every key after `[env]` in that table, where a rule would become a variable.
        let mut variables = entries.get("env").and_then(Value::as_table).into_iter().flatten();
        let known_keys = list_keys::<Self>();
        let is_rule = |name: &str| known_keys.contains(&&*name.replace('-', "_"));
        if let Some((name, _)) = variables.find(|(name, _)| is_rule(name)) {
            return Err(ConfigError::KeyInsideEnv { key: name.clone() });
        }
        deserialize_table(&entries)
    }

    /// Reads a table that a program built, in which a variable may have the name of a key.
    pub fn from_map(map: &Table) -> Result<Self, ConfigError> {
        deserialize_table(&Self::select_entries(map, false)?)
    }

    /// Returns the entries of `file` that are meant for Ravelin, with `_` for `-` in known keys.
    fn select_entries(file: &Table, is_moltis: bool) -> Result<Table, ConfigError> {
        let known_keys = list_keys::<Self>();
        let mut entries = Table::new();
        for (key, value) in file {
            // Moltis has tables with the names of our keys, such as `env` and `memory`.
            let is_table = value.is_table() || value.get(0).is_some_and(Value::is_table);
            if is_moltis && (is_table || find_nearest_key(key, known_keys).is_none()) {
                continue;
            }
            let normalized_key = key.replace('-', "_");
            let key = if known_keys.contains(&&*normalized_key) { &normalized_key } else { key };
            if entries.insert(key.clone(), value.clone()).is_some() {
                return Err(ConfigError::DuplicateKey { key: key.clone() });
            }
        }
        Ok(entries)
    }

    pub fn apply_to(self, sandbox: &mut Sandbox) {
        into_items(self.read).into_iter().fold(&mut *sandbox, Sandbox::read);
        into_items(self.socket).into_iter().fold(&mut *sandbox, Sandbox::socket);
        into_items(self.write).into_iter().fold(&mut *sandbox, Sandbox::write);
        into_items(self.mount).into_iter().fold(&mut *sandbox, Sandbox::add_mount);
        sandbox.deny.extend(into_items(self.deny));
        sandbox.masks.extend(into_items(self.mask));
        sandbox.deny_exceptions.extend(into_items(self.deny_except));
        sandbox.allows_debugging =
            self.allow_debugging.is_some_and(|Scalar(is_allowed)| is_allowed);
        sandbox.net.extend(into_items(self.net).iter().map(NetRule::to_string));
        sandbox.publish.extend(into_items(self.publish));
        sandbox.allows_additions =
            self.allow_additions.is_some_and(|Scalar(is_allowed)| is_allowed);
        sandbox.secrets.extend(into_items(self.secret));
        for (name, value) in self.env.into_iter().flat_map(|Environment(variables)| variables) {
            match value {
                Some(value) => sandbox.env(name, value),
                None => sandbox.pass_env(name),
            };
        }
        sandbox.profiles.extend(into_items(self.profile));
        sandbox.home = self.home.map(|Scalar(name)| name);
        sandbox.overlay = self.overlay.map(|Scalar(name)| name);
        sandbox.overlay_size = self.overlay_size.map(|Scalar(ByteCount(bytes))| bytes);
        sandbox.image = self.image.map(|Scalar(source)| source);
        sandbox.is_root = self.root.is_some_and(|Scalar(is_enabled)| is_enabled);
        sandbox.cwd = self.cwd.map(|Scalar(directory)| directory.into());
        sandbox.timeout = self.timeout.map(|Scalar(timeout)| timeout);
        sandbox.idle = self.idle.map(|Scalar(timeout)| timeout);
        sandbox.limits.memory = self.memory.map(|Scalar(ByteCount(bytes))| bytes);
        sandbox.tmp_size = self.tmp_size.map(|Scalar(ByteCount(bytes))| bytes);
        sandbox.limits.pids = self.pids.map(|Scalar(Positive(count))| count);
        sandbox.limits.millicpus = self.cpus.map(|Scalar(Millicpus(count))| count);
        sandbox.require_kind = self.require_kind.map(|Scalar(kind)| kind);
        sandbox.via = self.via.map_or(Via::Auto, |Scalar(via)| via);
        sandbox.best_effort = self.best_effort.is_some_and(|Scalar(is_enabled)| is_enabled);
        sandbox.config.selects_direct_backend = matches!(sandbox.via, Via::Userns | Via::Landlock);
        sandbox.config.selects_best_effort = sandbox.best_effort;
    }
}
