//! A denied path or glob, validated and normalized.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_PATTERN_BYTES: usize = 4096;
const MAX_BRACES: usize = 4;
const MAX_STARS: usize = 16;

/// A path or glob to deny, with everything under it. A relative one matches at any depth.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String")]
pub struct Pattern(String);

impl Pattern {
    pub fn is_absolute(&self) -> bool {
        self.0.starts_with('/')
    }

    /// Returns the components between slashes.
    pub fn components(&self) -> impl Iterator<Item = &str> {
        self.0.split('/').filter(|component| !component.is_empty())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error("the deny {input:?} {cause}")]
pub struct PatternError {
    pub input: String,
    pub cause: PatternErrorCause,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum PatternErrorCause {
    #[error("names no file, or every file")]
    NoComponents,
    #[error("is longer than {MAX_PATTERN_BYTES} bytes, or contains a NUL")]
    NotAPath,
    #[error("starts or ends with white space")]
    Whitespace,
    #[error("starts with \"!\", but negation is not supported")]
    Negation,
    #[error("starts with \"~\": write the home directory's full path")]
    Tilde,
    #[error("contains \"..\": write the path without it")]
    ParentComponent,
    #[error("has a slash inside braces, or an open brace: write one deny for each choice")]
    UnbalancedBraces,
    #[error("has over {MAX_BRACES} braces or {MAX_STARS} stars in one component")]
    TooComplex,
}

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(input: &str) -> Result<Self, PatternError> {
        let mut components: Vec<_> =
            input.split('/').filter(|component| !["", "."].contains(component)).collect();
        // A deny covers a directory's descendants, so `keys/**` is equivalent to `keys`.
        while components.last() == Some(&"**") {
            components.pop();
        }
        let count = |component: &str, character: char| component.matches(character).count();
        let is_too_complex = |component: &&str| {
            count(component, '{') > MAX_BRACES || count(component, '*') > MAX_STARS
        };
        let cause = if components.is_empty() {
            PatternErrorCause::NoComponents
        } else if input.len() > MAX_PATTERN_BYTES || input.contains('\0') {
            PatternErrorCause::NotAPath
        } else if input.trim() != input {
            PatternErrorCause::Whitespace
        } else if input.starts_with('!') {
            PatternErrorCause::Negation
        } else if components[0] == "~" && !input.starts_with('/') {
            PatternErrorCause::Tilde
        } else if components.contains(&"..") {
            PatternErrorCause::ParentComponent
        } else if components.iter().any(|component| count(component, '{') != count(component, '}'))
        {
            PatternErrorCause::UnbalancedBraces
        } else if components.iter().any(is_too_complex) {
            PatternErrorCause::TooComplex
        } else {
            let root = if input.starts_with('/') { "/" } else { "" };
            return Ok(Self(format!("{root}{}", components.join("/"))));
        };
        Err(PatternError { input: input.into(), cause })
    }
}

impl TryFrom<String> for Pattern {
    type Error = PatternError;

    fn try_from(input: String) -> Result<Self, PatternError> {
        input.parse()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_patterns_are_normalized() {
        for input in ["/srv/keys", "/srv/keys/", "/srv//./keys", "/srv/keys/**"] {
            assert_eq!(input.parse::<Pattern>().unwrap().as_str(), "/srv/keys");
        }
    }

    #[test]
    fn patterns_that_would_match_nothing_are_rejected() {
        for input in ["", "/", "**", "!keep", "~/.ssh", "a/../b", "{a/b,c}", " .env", "a\0"] {
            assert!(input.parse::<Pattern>().is_err(), "{input:?}");
        }
    }
}
