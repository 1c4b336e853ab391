//! The rules of the last sandbox that could write each tree, which an apply obeys.

use std::path::{Path, PathBuf};

use ravelin_proto::pattern::Pattern;
use ravelin_proto::request::{
    Access, PathRule, ProtectedPath, Protection, Repository, Request, WirePath,
};
use serde::{Deserialize, Serialize};

use super::record_file::{
    Durability, create_directory, get_record_directory, read_record, write_record,
};
use super::{ChangeError, Result};
use crate::overlay::{Overlay, Tree};

pub const RULES_PREFIX: &str = "rules-";

pub struct TreeRules {
    /// A request with only the rules on paths.
    pub request: Request,
    pub uses_helper: bool,
}

/// A request's own encoding may change between releases.
#[derive(Deserialize, Serialize)]
struct StoredRules {
    uses_helper: bool,
    home: WirePath,
    /// Each path, and whether it is writable.
    grants: Vec<(WirePath, bool)>,
    deny: Vec<Pattern>,
    masks: Vec<Pattern>,
    deny_exceptions: Vec<Pattern>,
    protect: Vec<(WirePath, Protection)>,
    repositories: Vec<StoredRepository>,
    checked_trees: Vec<WirePath>,
}

#[derive(Deserialize, Serialize)]
struct StoredRepository {
    worktree: WirePath,
    git_directory: WirePath,
    common_directory: WirePath,
    has_granted_files: bool,
    hash_bytes: u8,
}

fn get_rules_path(overlay: &Overlay, tree: &Tree) -> PathBuf {
    get_record_directory(overlay).join(format!("{RULES_PREFIX}{}", tree.key))
}

/// Records the rules of `request` for each tree of `overlay` that overlaps one of `write_trees`.
pub fn save_rules(
    overlay: &Overlay,
    write_trees: &[PathBuf],
    request: &Request,
    uses_helper: bool,
) -> Result<()> {
    let copy_path = |path: &Path| WirePath(path.into());
    let convert_repository = |repository: &Repository| StoredRepository {
        worktree: copy_path(&repository.worktree),
        git_directory: copy_path(&repository.git_directory),
        common_directory: copy_path(&repository.common_directory),
        has_granted_files: repository.has_granted_files,
        hash_bytes: repository.hash_bytes,
    };
    let is_in_write_tree = |path: &Path| write_trees.iter().any(|tree| path.starts_with(tree));
    let grants = request.paths.iter().filter(|rule| {
        let is_nested = || rule.path.canonicalize().is_ok_and(|path| is_in_write_tree(&path));
        rule.access == Access::Write || rule.access == Access::Read && is_nested()
    });
    let protect = request.protect.iter();
    let rules = StoredRules {
        uses_helper,
        home: copy_path(&request.home),
        grants: grants.map(|rule| (copy_path(&rule.path), rule.access == Access::Write)).collect(),
        deny: request.deny.clone(),
        masks: request.masks.clone(),
        deny_exceptions: request.deny_exceptions.clone(),
        protect: protect.map(|entry| (copy_path(&entry.path), entry.protection)).collect(),
        repositories: request.repositories.iter().map(convert_repository).collect(),
        checked_trees: request.checked_trees.clone(),
    };
    create_directory(&get_record_directory(overlay))?;
    for tree in overlay.trees() {
        if is_in_write_tree(&tree.path)
            || write_trees.iter().any(|path| path.starts_with(&tree.path))
        {
            write_record(&get_rules_path(overlay, tree), &rules, Durability::Process)?;
        }
    }
    Ok(())
}

/// Returns the recorded rules of `tree`, without the grants of paths that no longer exist.
pub fn load_rules(overlay: &Overlay, tree: &Tree) -> Result<TreeRules> {
    let path = get_rules_path(overlay, tree);
    let rules: StoredRules = read_record(&path)?.ok_or(ChangeError::CorruptRecord(path))?;
    let convert_grant = |(WirePath(path), is_writable)| PathRule {
        path,
        access: if is_writable { Access::Write } else { Access::Read },
    };
    let convert_repository = |repository: StoredRepository| Repository {
        worktree: repository.worktree.0,
        git_directory: repository.git_directory.0,
        common_directory: repository.common_directory.0,
        has_granted_files: repository.has_granted_files,
        hash_bytes: repository.hash_bytes,
        gitlinks: Vec::new(),
        index_version: None,
    };
    let grants = rules.grants.into_iter().filter(|(path, _)| path.0.exists());
    let protect = rules.protect.into_iter();
    let request = Request {
        home: rules.home.0,
        cwd: tree.path.clone(),
        paths: grants.chain([(WirePath(tree.path.clone()), true)]).map(convert_grant).collect(),
        deny: rules.deny,
        masks: rules.masks,
        deny_exceptions: rules.deny_exceptions,
        protect: protect
            .map(|(path, protection)| ProtectedPath { path: path.0, protection })
            .collect(),
        repositories: rules.repositories.into_iter().map(convert_repository).collect(),
        checked_trees: rules.checked_trees,
        ..Request::default()
    };
    Ok(TreeRules { request, uses_helper: rules.uses_helper })
}
