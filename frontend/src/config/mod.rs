//! A request written as a file: Ravelin's TOML, Moltis's, or sandbox-runtime's JSON.

pub mod error;
mod moltis;
mod native;
pub mod sandbox_runtime;
pub mod table;
pub mod values;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::Table;

use self::error::ConfigError;
use self::native::NativeConfig;
use crate::{Error, Result, Sandbox};

const MAX_FILE_BYTES: usize = 4 << 20;

impl Sandbox {
    /// Reads rules from a file, as [`from_config`](Self::from_config) does from text.
    pub fn from_config_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let sandbox = read_file(path).and_then(|text| parse(&text));
        sandbox.map_err(|error| Error::Invalid(format!("{}: {error}", path.display())))
    }

    /// Reads rules from TOML whose keys are the flags of `ravelin run`, or which has Moltis's
    /// `[tools.exec]` or `[sandbox]`, or from sandbox-runtime's JSON settings.
    ///
    /// Where the helper is in use, a command is rejected if the text selects a direct backend or best
    /// effort, unless [`via`](Self::via) or [`best_effort`](Self::best_effort) is called afterwards.
    ///
    /// ```
    /// let sandbox = ravelin::Sandbox::from_config(
    ///     r#"
    ///     [tools.exec.sandbox]
    ///     backend = "restricted-host"
    ///     fs_allow_paths = ["/usr/share"]
    ///     "#,
    /// )?;
    /// let mut command = std::process::Command::new("ls");
    /// sandbox.confine(&mut command)?;
    /// assert!(!command.arg("/var").output()?.status.success());
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub fn from_config(text: &str) -> Result<Self> {
        parse(text).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// Reads rules from a map whose keys are those of Ravelin's TOML. A null value is an absent key.
    ///
    /// Unlike a file, `table` has the caller's authority: its `via` and `best_effort` apply where
    /// the helper is in use.
    ///
    /// ```
    /// let table = serde_json::json!({"deny": ["/etc/hosts"], "timeout": 30, "memory": null});
    /// let sandbox = ravelin::Sandbox::from_table(&table)?;
    /// assert!(!sandbox.command("cat").arg("/etc/hosts").output()?.exit.success());
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub fn from_table(table: &impl serde::Serialize) -> Result<Self> {
        let config = convert_to_toml(table).and_then(|table| NativeConfig::from_map(&table));
        let mut sandbox = Self::new();
        config.map_err(|error| Error::Invalid(error.to_string()))?.apply_to(&mut sandbox);
        sandbox.config.selects_direct_backend = false;
        sandbox.config.selects_best_effort = false;
        Ok(sandbox)
    }
}

/// Converts the map `table`, without its null values, which TOML cannot represent.
fn convert_to_toml(table: &impl serde::Serialize) -> std::result::Result<Table, ConfigError> {
    let entries: serde_json::Map<_, _> = serde_json::to_value(table)
        .and_then(serde_json::from_value)
        .map_err(|error| ConfigError::Deserialize(error.to_string()))?;
    let convert_entry = |(key, value)| match toml::Value::try_from(value) {
        Ok(value) => Ok((key, value)),
        Err(_) => {
            let message = "it contains a null, or a number that is too large".into();
            Err(ConfigError::InvalidValue { key, message })
        }
    };
    entries.into_iter().filter(|(_, value)| !value.is_null()).map(convert_entry).collect()
}

pub fn read_file(path: &Path) -> std::result::Result<String, ConfigError> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(ConfigError::TooLarge);
    }
    String::from_utf8(bytes).map_err(|_| ConfigError::NotUtf8)
}

pub fn parse_toml(text: &str) -> std::result::Result<Table, ConfigError> {
    text.parse().map_err(|error| ConfigError::from_syntax_error(text, &error))
}

fn parse(text: &str) -> std::result::Result<Sandbox, ConfigError> {
    if sandbox_runtime::is_json(text) {
        return Ok(sandbox_runtime::build_sandbox(text)?);
    }
    let (mut sandbox, config) = match parse_toml(text) {
        Ok(file) if !moltis::is_moltis_file(&file) => {
            (Sandbox::new(), NativeConfig::from_table(&file, false)?)
        }
        // A Moltis file with an unquoted `${NAME}` is valid TOML only after expansion.
        unexpanded => {
            let expanded = moltis::parse_with_variables(text, |name| std::env::var(name).ok())?;
            let file = if moltis::is_moltis_file(&expanded) { expanded } else { unexpanded? };
            (moltis::build_sandbox(&file)?, NativeConfig::from_table(&file, true)?)
        }
    };
    config.apply_to(&mut sandbox);
    Ok(sandbox)
}

#[cfg(test)]
mod tests;
