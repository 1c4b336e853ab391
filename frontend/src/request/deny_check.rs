//! Rejects a deny that would match nothing, using the host's files to resolve doubtful cases.

use std::path::{Path, PathBuf};

use ravelin_policy::lint::{self, DenyError, PathMistake};
use ravelin_proto::request::PathRule;

use crate::caller::CallerContext;

/// Checks `deny`, as it was written, for a request that grants `grants`.
pub fn check_deny(
    deny: &str,
    grants: &[PathRule],
    caller: &CallerContext,
) -> Result<(), DenyError> {
    match lint::check_deny(deny) {
        Err(_) if is_existing_name(deny, caller) => Ok(()),
        Err(error) => Err(error),
        Ok(()) => check_root_anchor(deny, grants),
    }
}

/// Whether `deny` is an anchored path whose suspicious components all exist, as in
/// `/srv/Acme, Inc/.env`. A program that passes a real path then need not escape it.
fn is_existing_name(deny: &str, caller: &CallerContext) -> bool {
    let is_anchored = matches!(deny.split('/').next(), Some("" | "~" | "." | ".."));
    let Some(path) = caller.resolve_path(Path::new(deny)).ok().filter(|_| is_anchored) else {
        return false;
    };
    let existing_ancestor = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok());
    let existing_ancestor = existing_ancestor.filter(|ancestor| ancestor.parent().is_some());
    let missing_suffix = existing_ancestor.and_then(|ancestor| path.strip_prefix(ancestor).ok());
    missing_suffix
        .is_some_and(|suffix| lint::find_path_mistake(&suffix.to_string_lossy()).is_none())
}

/// Rejects `/config/master.key` if the host has no `/config`, but a grant has `config/master.key`.
fn check_root_anchor(deny: &str, grants: &[PathRule]) -> Result<(), DenyError> {
    let relative = deny.trim_start_matches('/');
    let top_level_path = PathBuf::from_iter(Path::new(deny).components().take(2));
    if deny.starts_with('/')
        && top_level_path.symlink_metadata().is_err()
        && grants.iter().any(|grant| grant.path.join(relative).symlink_metadata().is_ok())
    {
        let mistake = PathMistake::RootAnchored(relative.to_owned());
        return Err(DenyError { deny: deny.to_owned(), mistake });
    }
    Ok(())
}
