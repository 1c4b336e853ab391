//! A profile's values, in which `${NAME}` and a leading `~` are expanded.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::Path;

use crate::config::values::{FromText, ValueError};

/// Text in which every `$` starts a well-formed `${NAME}`.
#[derive(Debug)]
pub struct Template(String);

impl FromText for Template {
    fn from_text(text: &str) -> Result<Self, ValueError> {
        if text.split('$').skip(1).all(|suffix| split_variable(suffix).is_some()) {
            Ok(Self(text.into()))
        } else {
            Err(ValueError::Malformed(format!(
                "{text:?} has a $ that is not of the form ${{NAME}}"
            )))
        }
    }
}

impl fmt::Display for Template {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:?}", self.0)
    }
}

impl Template {
    /// Whether it can expand to an absolute path.
    pub fn is_anchored(&self) -> bool {
        self.0.starts_with(['/', '$']) || self.0.starts_with("~/")
    }

    #[cfg(target_os = "linux")]
    pub fn get_file_name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    pub fn has_variable(&self, name: &str) -> bool {
        self.0.contains(&format!("${{{name}}}"))
    }
}

/// Splits `{NAME}REST` into the name and the rest.
fn split_variable(text: &str) -> Option<(&str, &str)> {
    let (name, rest) = text.strip_prefix('{')?.split_once('}')?;
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    (is_name && !name.is_empty()).then_some((name, rest))
}

/// This process's environment, with a profile's own variables over it.
pub struct Variables<'a> {
    home: &'a Path,
    overrides: BTreeMap<String, OsString>,
}

impl<'a> Variables<'a> {
    pub fn new(home: &'a Path) -> Self {
        Self { home, overrides: BTreeMap::new() }
    }

    /// Returns the value of `name`. An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<OsString> {
        let value = self.overrides.get(name).cloned().or_else(|| std::env::var_os(name));
        value.filter(|value| !value.is_empty())
    }

    pub fn set(&mut self, name: &str, value: &OsStr) {
        self.overrides.insert(name.into(), value.into());
    }

    /// Expands `template`, or returns `None` if one of its variables is unset.
    pub fn expand(&self, Template(text): &Template) -> Option<OsString> {
        let mut segments = text.split('$');
        let prefix = segments.next()?;
        let mut expanded = match prefix.strip_prefix("~/") {
            Some(relative_path) => self.home.join(relative_path).into(),
            None => OsString::from(prefix),
        };
        for segment in segments {
            let (name, rest) = split_variable(segment)?;
            expanded.push(self.get(name)?);
            expanded.push(rest);
        }
        Some(expanded)
    }
}
