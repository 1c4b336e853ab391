//! Selects which of a profile's secrets a sandbox gets.

use std::cell::LazyCell;

use super::Profile;
use crate::config::values::{FromText, ValueError};
use crate::{Sandbox, Via};

/// `NAME@HOST` and its options, as [`Sandbox::secret`] takes them.
#[derive(Debug)]
pub struct ProfileSecret(String);

impl FromText for ProfileSecret {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        let has_source = text.split(',').any(|option| {
            ["env", "file"].iter().any(|key| get_prefix(option, '=').eq_ignore_ascii_case(key))
        });
        if text.contains('@') && !has_source {
            return Ok(Self(text.into()));
        }
        Err(ValueError::Malformed(format!(
            "{text:?} is not NAME@HOST[,header=HEADER][,roots=FILE]: the value is always the \
             variable NAME's"
        )))
    }
}

fn get_prefix(text: &str, separator: char) -> &str {
    text.split(separator).next().unwrap_or_default().trim()
}

impl Profile {
    /// Returns the secrets that have a value, except those that `sandbox` or `selected` already name.
    pub(crate) fn select_secrets(&self, sandbox: &Sandbox, selected: &[String]) -> Vec<String> {
        // A helper that does not respond fails the run later, with its own error.
        let trust = LazyCell::new(|| sandbox.helper.status().ok()?.trust.ok());
        let select_secret = |ProfileSecret(text): &ProfileSecret| {
            let name = get_prefix(text, '@');
            let mut existing = sandbox.secrets.iter().chain(selected);
            if existing.any(|secret| get_prefix(secret, '@') == name) {
                return None;
            }
            let is_set = std::env::var_os(name).is_some_and(|value| !value.is_empty());
            if sandbox.route() != Via::Helper {
                return is_set.then(|| text.clone());
            }
            // If only the variable is set, the helper's rejection says what the policy lacks.
            let mut allowed = trust.iter().flat_map(|trust| &trust.allows.secrets);
            (is_set || allowed.any(|rule| rule.name == name)).then(|| name.to_owned())
        };
        self.secrets.iter().filter_map(select_secret).collect()
    }
}
