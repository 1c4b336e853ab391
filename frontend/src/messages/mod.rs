//! Renders typed errors, denials and warnings as the text that users read. Only this module names
//! the flag that would help.

pub mod denials;
pub mod errors;
pub mod warnings;

use std::path::Path;

use ravelin_proto::request::Access;

/// The hint for something that no flag can allow.
pub const FORBIDDEN_BY_POLICY: &str = "the policy forbids it";

/// Returns the flag that grants `access`.
pub fn get_grant_flag(access: Access) -> &'static str {
    match access {
        Access::Socket => "--socket",
        Access::Read => "--read",
        Access::Write => "--write",
    }
}

/// Formats an existing grant as the flag that requested it.
pub fn format_grant(path: &Path, access: Access) -> String {
    format!("{} {}", get_grant_flag(access), path.display())
}
