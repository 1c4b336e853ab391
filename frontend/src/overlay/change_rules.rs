//! Checks an overlay's changes against the rules of the last sandbox that could write each tree.
//!
//! That sandbox has enforced them already, but an earlier one may have had other rules, the policy
//! may have changed, and a sandbox that is killed does not quarantine.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ravelin_policy::autorun::is_autorun_path;
use ravelin_policy::git::config::MAX_CONFIG_BYTES;
use ravelin_policy::git::config_keys::{ConfigViolation, check_config_change};
use ravelin_policy::git::formats::{StateFile, is_valid_head, parse_pointer};
use ravelin_policy::git::layout::COMMON_DIRECTORY_POINTER;
use ravelin_policy::path_rules::Restriction;
use ravelin_policy::plan::EnforcementPlan;
use ravelin_policy::protection::{WriteRule, join_without_symlinks};
use ravelin_proto::denial::{Denial, DenialCause, Operation};
use ravelin_proto::request::{Access, ProtectedPath, Protection, Repository};
use ravelin_sandbox::host::{History, find_committed_files};
use ravelin_storage::diff::{Comparison, Difference, EntryType, find_renames, load_rules};
use ravelin_storage::overlay::Overlay;

use super::build_files::is_build_file;
use super::diff::Autorun;
use super::git_directories::find_git_directories;
use crate::git::detection::{exists_on_host, has_repository_files, is_dot_git};
use crate::messages::denials::format_denial;
use crate::plan::build_plan;
use crate::{Error, ErrorCode, Helper, Result, Via};

/// How many violations an error names.
const MAX_LISTED_VIOLATIONS: usize = 10;
/// How much of the scripts and autorun files is compared with commits. The rest is rejected.
const MAX_SEARCHED_BYTES: usize = 64 << 20;

/// The rules of each tree that has changes, by its index.
pub struct ChangeRules(BTreeMap<usize, TreeRules>);

struct TreeRules {
    path: PathBuf,
    plan: EnforcementPlan,
    /// The git directories that the sandbox did not protect. They may be created and removed.
    new_git_directories: BTreeSet<PathBuf>,
}

enum Decision {
    Allowed,
    /// Allowed if the new contents come from a commit, or were moved from a similar path.
    NeedsOrigin,
    Denied(Denial),
}

struct Violation {
    path: PathBuf,
    rule: String,
    hint: &'static str,
    exceeds_policy: bool,
}

impl ChangeRules {
    /// With `includes_policy`, it asks the helper for the policy if the sandbox was the helper's.
    pub fn load(overlay: &Overlay, comparison: &Comparison, includes_policy: bool) -> Result<Self> {
        let mut rules = BTreeMap::new();
        for differences in
            comparison.differences.chunk_by(|left, right| left.tree_index == right.tree_index)
        {
            let index = differences[0].tree_index;
            let tree = &overlay.trees()[index];
            let stored = load_rules(overlay, tree)?;
            let mut request = stored.request;
            let new_git_directories =
                find_git_directories(&tree.path, &Vec::from_iter(differences), &request.protect);
            request.protect.extend(new_git_directories.iter().map(|path| ProtectedPath {
                path: path.clone(),
                protection: Protection::GitDirectory,
            }));
            let via = if includes_policy && stored.uses_helper { Via::Helper } else { Via::Userns };
            let plan = build_plan(request, via, &Helper::new(), None)?;
            rules.insert(index, TreeRules { path: tree.path.clone(), plan, new_git_directories });
        }
        Ok(Self(rules))
    }

    pub fn denies_read(&self, difference: &Difference) -> bool {
        let restriction = self.0[&difference.tree_index].find_restriction(difference);
        restriction.is_some_and(Restriction::denies_read)
    }

    /// Whether the path is a git directory or a pointer to one, or is inside a git directory.
    pub fn is_git_metadata(&self, difference: &Difference) -> bool {
        let tree = &self.0[&difference.tree_index];
        let path = &difference.absolute_path;
        // A new bare repository is ordinary content, which a summary and a patch must not omit.
        let is_in_known_directory = |(directory, protection): (&Path, Protection)| {
            protection == Protection::GitDirectory && !tree.new_git_directories.contains(directory)
        };
        path.ancestors().take_while(|ancestor| ancestor.starts_with(&tree.path)).any(is_dot_git)
            || tree
                .plan
                .protection()
                .rules
                .find_protected_path(path)
                .is_some_and(is_in_known_directory)
    }

    /// Returns the innermost repository whose worktree contains `directory`, in the tree `tree_index`.
    pub fn find_enclosing_repository(
        &self,
        tree_index: usize,
        directory: &Path,
    ) -> Option<&Repository> {
        let repositories = self.0[&tree_index].plan.request().repositories.iter();
        let enclosing =
            repositories.filter(|repository| directory.starts_with(&repository.worktree));
        enclosing.max_by_key(|repository| repository.worktree.as_os_str().len())
    }

    pub fn classify_autorun(&self, difference: &Difference) -> Option<Autorun> {
        difference.new.filter(|new| !new.is_directory())?;
        let tree = &self.0[&difference.tree_index];
        let path = &difference.absolute_path;
        let relative_path = path.strip_prefix(&tree.path).unwrap_or(path);
        let is_run_by_git = match tree.plan.protection().rules.get_rule(path) {
            WriteRule::State(StateFile::Index | StateFile::RerereList) => false,
            WriteRule::Script | WriteRule::Config { .. } | WriteRule::State(_) => true,
            WriteRule::ReadOnly => !is_sample_hook(path),
            WriteRule::Recorded => !is_autorun_path(path),
            // A grant has lifted the protection.
            WriteRule::Unrestricted if tree.is_exempt(path) => {
                !is_autorun_path(path) && !is_sample_hook(path)
            }
            _ => is_dot_git(path),
        };
        if is_run_by_git {
            Some(Autorun::Git)
        } else if is_autorun_path(relative_path) || tree.plan.quarantines_writes(path) {
            Some(Autorun::Editor)
        } else {
            is_build_file(relative_path).then_some(Autorun::Build)
        }
    }

    /// Fails if a rule forbids one of the differences that `selection` marks. At `allowed_paths`,
    /// only denies do.
    pub fn check_changes(
        &self,
        comparison: &Comparison,
        selection: &[bool],
        allowed_paths: &[PathBuf],
    ) -> Result<()> {
        let mut violations = Vec::new();
        let mut unverified_indexes = BTreeSet::new();
        for (index, difference) in comparison.differences.iter().enumerate() {
            let tree = &self.0[&difference.tree_index];
            let path = &difference.absolute_path;
            if !selection[index] {
                continue;
            } else if let Some(restriction) = tree.find_restriction(difference) {
                let authorized = tree.plan.authorized();
                let denial = authorized.describe_denial(
                    Operation::Write,
                    path,
                    Access::Write,
                    Some(restriction),
                );
                violations.push(Violation::new(path, denial));
            } else if !allowed_paths.iter().any(|allowed| path.starts_with(allowed)) {
                match tree.check_protection(comparison, difference)? {
                    Decision::Allowed => {}
                    Decision::NeedsOrigin => _ = unverified_indexes.insert(index),
                    Decision::Denied(denial) => violations.push(Violation::new(path, denial)),
                }
            }
        }
        for difference in self.list_unknown_origins(comparison, unverified_indexes)? {
            violations.push(Violation {
                path: difference.absolute_path.clone(),
                rule: "the host runs this file by itself".into(),
                hint: ALLOW_HINT,
                exceeds_policy: false,
            });
        }
        if violations.is_empty() { Ok(()) } else { Err(create_refusal(&violations)) }
    }

    /// Returns those of the differences at `indexes` whose contents are the command's own.
    fn list_unknown_origins<'a>(
        &self,
        comparison: &'a Comparison,
        mut indexes: BTreeSet<usize>,
    ) -> Result<Vec<&'a Difference>> {
        let differences = &comparison.differences;
        if indexes.is_empty() {
            return Ok(Vec::new());
        }
        let is_deleted_autorun_file = |difference: &Difference| {
            difference.new.is_none()
                && self.0[&difference.tree_index].plan.quarantines_writes(&difference.absolute_path)
        };
        let renames = find_renames(comparison, |index| {
            indexes.contains(&index) || is_deleted_autorun_file(&differences[index])
        });
        for (index, source) in renames {
            let [new_suffix, old_suffix] =
                [index, source].map(|index| find_autorun_suffix(&differences[index].absolute_path));
            if new_suffix.is_some() && new_suffix == old_suffix {
                indexes.remove(&index);
            }
        }
        let mut unknown = Vec::new();
        let mut remaining_bytes = MAX_SEARCHED_BYTES;
        for (tree_index, tree) in &self.0 {
            let candidates = indexes.iter().map(|index| &differences[*index]);
            let candidates: Vec<_> =
                candidates.filter(|entry| entry.tree_index == *tree_index).collect();
            let mut files = Vec::new();
            let mut symlinks = Vec::new();
            for difference in &candidates {
                if let Some(contents) = comparison.read_new(difference, remaining_bytes)? {
                    remaining_bytes -= contents.len();
                    let entry = (difference.absolute_path.as_path(), contents);
                    match difference.new.map(|new| new.entry_type) {
                        Some(EntryType::File) => files.push(entry),
                        Some(EntryType::Symlink) => symlinks.push(entry),
                        _ => {}
                    }
                }
            }
            let mut committed = find_committed_files(
                &tree.plan,
                files.iter().map(|(path, bytes)| (*path, &bytes[..])),
            );
            let symlinks = symlinks.iter().map(|(path, bytes)| (*path, &bytes[..]));
            committed.extend(History::find_symlinks_on_host(&tree.plan, symlinks));
            unknown.extend(
                candidates
                    .into_iter()
                    .filter(|entry| !committed.contains(entry.absolute_path.as_path())),
            );
        }
        Ok(unknown)
    }
}

/// Returns the shortest end of `path` that is an autorun path, such as `.vscode/tasks.json`.
fn find_autorun_suffix(path: &Path) -> Option<&Path> {
    let mut suffixes = path.ancestors().filter_map(|ancestor| path.strip_prefix(ancestor).ok());
    suffixes.find(|suffix| is_autorun_path(suffix))
}

/// Git never runs the hooks of its template.
fn is_sample_hook(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "sample")
}

impl TreeRules {
    /// Returns the deny or the read-only grant that covers the path.
    fn find_restriction(&self, difference: &Difference) -> Option<&Restriction> {
        let restriction =
            self.plan.path_rules().evaluate_path(&difference.absolute_path).restriction;
        // That one stands for the protection rules, which distinguish a checkout from other writes.
        restriction.filter(|restriction| **restriction != Restriction::Git)
    }

    fn is_exempt(&self, path: &Path) -> bool {
        let protected = self.plan.protection().rules.find_protected_path(path);
        matches!(protected, Some((_, Protection::Exempt)))
    }

    /// Decides by the result of a change, where the git filter decides by each operation.
    fn check_protection(
        &self,
        comparison: &Comparison,
        difference: &Difference,
    ) -> Result<Decision> {
        let rules = &self.plan.protection().rules;
        let path = &difference.absolute_path;
        let rule = rules.get_rule(path);
        let protected = rules.find_protected_path(path).map(|(directory, _)| directory);
        let new_repository = protected.filter(|path| self.new_git_directories.contains(*path));
        let new_type = difference.new.map(|new| new.entry_type);
        let read_file = |max_bytes| match new_type {
            Some(EntryType::File) => comparison.read_new(difference, max_bytes),
            _ => Ok(None),
        };
        let is_allowed = match (rule, new_type) {
            _ if self.is_exempt(path) => return Ok(Decision::Allowed),
            (_, Some(_)) if new_repository.is_some_and(activates_host_files) => false,
            (_, None | Some(EntryType::Directory)) if new_repository.is_some() => true,
            (WriteRule::ReadOnly, Some(EntryType::File)) => {
                new_repository.is_some() && is_sample_hook(path)
            }
            (WriteRule::ReadOnly, _) => false,
            (WriteRule::FixedDirectory, Some(EntryType::Directory)) => {
                difference.old.is_none() || difference.has_same_contents && protected.is_none()
            }
            (WriteRule::FixedDirectory, _) => false,
            (WriteRule::Config { is_removable }, None | Some(EntryType::Directory)) => is_removable,
            (WriteRule::Config { .. }, _) => return self.check_config(comparison, difference),
            (WriteRule::Head, _) => {
                difference.new.is_some_and(|new| new.mode & 0o400 != 0)
                    && read_file(MAX_CONFIG_BYTES)?.is_some_and(|contents| is_valid_head(&contents))
            }
            (WriteRule::Script, None) => {
                difference.old.is_none_or(|old| old.entry_type != EntryType::Symlink)
            }
            (_, None | Some(EntryType::Directory)) => true,
            (WriteRule::Script, Some(EntryType::File)) => return Ok(Decision::NeedsOrigin),
            (WriteRule::Script, _) => false,
            (WriteRule::CommonDirectoryPointer, _) => read_file(MAX_CONFIG_BYTES)?
                .is_some_and(|contents| contents == COMMON_DIRECTORY_POINTER),
            (WriteRule::State(file), _) => read_file(file.get_max_bytes())?
                .is_some_and(|contents| rules.is_safe_state(file, path, &contents)),
            _ if is_dot_git(path) => read_file(MAX_CONFIG_BYTES)?.is_some_and(|contents| {
                let target = parse_pointer(&contents, "gitdir: ").zip(path.parent());
                let target =
                    target.and_then(|(target, parent)| join_without_symlinks(parent, target));
                target.is_some_and(|target| rules.is_protected_git_directory(&target))
            }),
            (WriteRule::GitData | WriteRule::LockFile, _) => new_type != Some(EntryType::Symlink),
            (WriteRule::Unrestricted | WriteRule::Recorded, _) => true,
        };
        let has_contents = new_type.is_some_and(|entry_type| entry_type != EntryType::Directory);
        Ok(match is_allowed {
            false => Decision::Denied(rules.describe_denial(Operation::Write, path)),
            true if has_contents && self.plan.quarantines_writes(path) => Decision::NeedsOrigin,
            true => Decision::Allowed,
        })
    }

    fn check_config(&self, comparison: &Comparison, difference: &Difference) -> Result<Decision> {
        let rules = &self.plan.protection().rules;
        let path = &difference.absolute_path;
        let git_directory = path.parent().unwrap_or(path);
        let worktree = git_directory.parent().filter(|_| is_dot_git(git_directory));
        let old = comparison.read_old(difference, MAX_CONFIG_BYTES)?;
        let new = comparison.read_new(difference, MAX_CONFIG_BYTES)?;
        let result = match old.zip(new) {
            Some((old, new)) if difference.new.is_some_and(|new| new.is_file()) => {
                check_config_change(&old, &new, &rules.get_context(git_directory, worktree))
            }
            _ => Err(ConfigViolation::Malformed),
        };
        Ok(match result {
            Ok(()) => Decision::Allowed,
            Err(ConfigViolation::Key(key)) => {
                Decision::Denied(rules.describe_config_denial(path, &key))
            }
            Err(ConfigViolation::Malformed) => {
                Decision::Denied(rules.describe_denial(Operation::Write, path))
            }
        })
    }
}

/// Whether making `directory` a repository would give effect to files that the host already has
/// there, and that were never checked.
fn activates_host_files(directory: &Path) -> bool {
    !has_repository_files(directory, exists_on_host)
        && ["config", "config.worktree", "hooks", "commondir"]
            .iter()
            .any(|name| exists_on_host(&directory.join(name)))
}

const ALLOW_HINT: &str = "--allow PATH would apply it, and --exclude PATH would leave it out";

impl Violation {
    fn new(path: &Path, denial: Denial) -> Self {
        let is_protection =
            denial.cause.is_protection() || denial.cause == DenialCause::ProtectedAncestor;
        Self {
            path: path.into(),
            hint: if is_protection { ALLOW_HINT } else { "--exclude PATH would leave it out" },
            exceeds_policy: matches!(denial.cause, DenialCause::PolicyDeny(_)),
            rule: format_denial(denial).rule,
        }
    }
}

fn create_refusal(violations: &[Violation]) -> Error {
    let mut message = String::from("nothing was applied");
    let listed = &violations[..violations.len().min(MAX_LISTED_VIOLATIONS)];
    for group in listed.chunk_by(|left, right| left.rule == right.rule) {
        let paths = Vec::from_iter(group.iter().map(|violation| format!("{:?}", violation.path)));
        message +=
            &format!(". Cannot change {} ({}): {}", paths.join(", "), group[0].rule, group[0].hint);
    }
    if violations.len() > listed.len() {
        message += &format!(". Rules forbid {} more changes", violations.len() - listed.len());
    }
    let exceeds_policy = violations.iter().any(|violation| violation.exceeds_policy);
    let code = if exceeds_policy { ErrorCode::ExceedsPolicy } else { ErrorCode::InvalidRequest };
    Error::new_refusal(code, message)
}
