//! The names of the isolation backends.

use std::fmt;
use std::str::FromStr;

/// The backend that creates a sandbox.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Via {
    /// Only the helper, if one is installed or specified or a kind is required. Otherwise the
    /// strongest backend that the host supports.
    #[default]
    Auto,
    /// The root helper, within the policy limits of the machine's attested kind.
    Helper,
    /// Unprivileged user namespaces: the helper's root file system and filters, with no
    /// attestation.
    Userns,
    /// Landlock and seccomp, with no namespaces.
    Landlock,
}

impl Via {
    const ALL: [Self; 4] = [Self::Auto, Self::Helper, Self::Userns, Self::Landlock];

    /// Returns the value of `--via` that selects this backend.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Helper => "helper",
            Self::Userns => "userns",
            Self::Landlock => "landlock",
        }
    }
}

impl fmt::Display for Via {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for Via {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let backend =
            Self::ALL.into_iter().find(|via| via.name().eq_ignore_ascii_case(text.trim()));
        backend.ok_or_else(|| {
            format!("{text:?} is not a backend: use auto, helper, userns or landlock")
        })
    }
}
