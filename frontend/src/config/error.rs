//! Why a configuration file is rejected.

use std::fmt::Display;

use super::MAX_FILE_BYTES;
use super::table::find_nearest_key;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error(transparent)]
    Read(#[from] std::io::Error),
    #[error("it is over the limit of {MAX_FILE_BYTES} bytes")]
    TooLarge,
    #[error("it is over the limit of {MAX_FILE_BYTES} bytes once its variables are expanded")]
    ExpansionTooLarge,
    #[error("it is not UTF-8 text: save it as UTF-8")]
    NotUtf8,
    #[error("it has no key")]
    EmptyProfile,
    /// The line itself is not quoted, because a Moltis file contains API keys.
    #[error("TOML parse error at line {line}, column {column}: {message}")]
    Syntax { line: usize, column: usize, message: String },
    #[error("{key:?}: there is no such key. Is {suggestion:?} meant?")]
    MisspelledKey { key: String, suggestion: &'static str },
    #[error("{key:?}: there is no such key. The keys are {}", known_keys.join(", "))]
    UnknownKey { key: String, known_keys: &'static [&'static str] },
    #[error("{:?} and {key:?} are one key: keep one of them", key.replace('_', "-"))]
    DuplicateKey { key: String },
    #[error("{key:?}: {message}")]
    InvalidValue { key: String, message: String },
    #[error("\"env\": {key:?} is inside this table: move it above")]
    KeyInsideEnv { key: String },
    #[error("it has [sandbox] and [tools.exec.sandbox]: keep one")]
    DuplicateSandboxTable,
    #[error("[{table}] {source}")]
    InTable { table: String, source: Box<ConfigError> },
    #[error("{key:?} would be ignored: the keys for {subject} are {known_keys}")]
    MisplacedKey { key: String, subject: &'static str, known_keys: String },
    #[error("the deny {pattern:?} has a variable that neither the environment nor [env] sets")]
    UnsetVariable { pattern: String },
    #[error(transparent)]
    SandboxRuntime(#[from] super::sandbox_runtime::SettingsError),
    #[error("{0}")]
    Deserialize(String),
}

impl ConfigError {
    pub fn from_syntax_error(text: &str, error: &toml::de::Error) -> Self {
        let prefix = error.span().and_then(|span| text.get(..span.start)).unwrap_or(text);
        let last_line = prefix.rsplit('\n').next().unwrap_or_default();
        Self::Syntax {
            line: prefix.matches('\n').count() + 1,
            column: last_line.chars().count() + 1,
            message: error.message().trim_end().into(),
        }
    }
}

impl serde::de::Error for ConfigError {
    fn custom<T: Display>(message: T) -> Self {
        Self::Deserialize(message.to_string())
    }

    fn unknown_field(key: &str, known_keys: &'static [&'static str]) -> Self {
        match find_nearest_key(key, known_keys) {
            Some(suggestion) => Self::MisspelledKey { key: key.into(), suggestion },
            None => Self::UnknownKey { key: key.into(), known_keys },
        }
    }
}
