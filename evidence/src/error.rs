//! The error that every verification step returns.

use serde::Serialize;

/// A failed check. Text that came from the evidence is quoted and escaped.
#[derive(Clone, Debug, PartialEq, Serialize, thiserror::Error)]
#[error("{requirement}: expected {expected}, found {found}. {cause}")]
pub struct VerificationError {
    /// The policy's key, or the part of the evidence, that failed.
    pub requirement: String,
    /// The value that would have passed.
    pub expected: String,
    /// The actual value.
    pub found: String,
    /// The likely cause, and what to do about it.
    pub cause: String,
}

impl VerificationError {
    pub fn new(
        requirement: impl Into<String>,
        expected: impl Into<String>,
        found: impl Into<String>,
        cause: impl Into<String>,
    ) -> Self {
        Self {
            requirement: requirement.into(),
            expected: expected.into(),
            found: found.into(),
            cause: cause.into(),
        }
    }

    /// Creates the error for bytes that do not parse as `structure_name`.
    pub(crate) fn malformed(structure_name: &str, found: impl Into<String>) -> Self {
        Self::new(
            structure_name,
            "well-formed data",
            found,
            "It is damaged, cut short or something else",
        )
    }
}

/// Quotes each of `values`, and joins them with "or".
pub(crate) fn format_alternatives(values: &[String]) -> String {
    values.iter().map(|value| format!("{value:?}")).collect::<Vec<_>>().join(" or ")
}
