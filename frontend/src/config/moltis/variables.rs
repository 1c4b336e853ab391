//! Expands `${NAME}` in the text of a Moltis file, as Moltis's loader does.

use toml::Table;

use crate::config::error::ConfigError;
use crate::config::{MAX_FILE_BYTES, parse_toml};

/// Parses `text` with each variable taken from `get_variable`, or else from the file's own `[env]`.
pub fn parse_with_variables(
    text: &str,
    get_variable: impl Fn(&str) -> Option<String>,
) -> Result<Table, ConfigError> {
    let file = parse_toml(&expand_variables(text, &get_variable)?)?;
    let Some(env) = file.get("env") else { return Ok(file) };
    let get_file_variable = |name: &str| Some(env.get(name)?.as_str()?.to_owned());
    parse_toml(&expand_variables(text, |name| {
        get_variable(name).or_else(|| get_file_variable(name))
    })?)
}

/// A variable that is not set stays as it is written.
fn expand_variables(
    mut text: &str,
    get_variable: impl Fn(&str) -> Option<String>,
) -> Result<String, ConfigError> {
    let mut expanded = String::with_capacity(text.len());
    while let Some((prefix, rest)) = text.split_once("${")
        && let Some((name, suffix)) = rest.split_once('}')
    {
        expanded += prefix;
        expanded += &get_variable(name).unwrap_or_else(|| format!("${{{name}}}"));
        if expanded.len() > MAX_FILE_BYTES {
            return Err(ConfigError::ExpansionTooLarge);
        }
        text = suffix;
    }
    Ok(expanded + text)
}
