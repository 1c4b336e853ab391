//! Adds to a request what git needs in order to work, and the paths that must be protected because
//! the host runs them.
//!
//! An earlier command may have written anything that is read here. So it can add protection freely,
//! but it adds a grant only if a file outside the workspace points back at it.

mod config_files;
pub mod detection;
mod files;
mod protected_paths;
mod scanner;
mod user_config;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ravelin_policy::git::ignore::{format_exception_lines, format_ignore_lines};
use ravelin_proto::error::InvalidRequest;
use ravelin_proto::limits::MAX_RULES;
use ravelin_proto::request::{Access, PathRule, Request, WirePath};

use self::config_files::{GitConfig, MAX_CONFIG_FILES};
use self::protected_paths::ProtectedPaths;
use self::scanner::{MAX_HOOKS_PATHS, RepositoryScanner};
use crate::Error;

#[derive(Debug, thiserror::Error)]
pub enum GitError {
    #[error(transparent)]
    Request(InvalidRequest),
    #[error("git's file {path:?} is over the limit of {max_bytes} bytes")]
    FileTooLarge { path: PathBuf, max_bytes: usize },
    #[error("git's configuration includes over {MAX_CONFIG_FILES} files, up to {0:?}")]
    TooManyIncludes(PathBuf),
    #[error("git's configuration sets core.hooksPath over {MAX_HOOKS_PATHS} times")]
    TooManyHooksPaths,
    #[error(
        "the write grants contain over {MAX_RULES} repositories, worktrees and submodules, up to {0:?}"
    )]
    TooManyRepositories(PathBuf),
    #[error(
        "cannot grant {requested:?}: the symlink {symlink:?} resolves it to {target:?}, which the \
         host runs. If that is intended, grant it by its own name"
    )]
    UntrustedSymlink { requested: PathBuf, symlink: PathBuf, target: PathBuf },
}

type Result<T> = std::result::Result<T, GitError>;

impl From<GitError> for Error {
    fn from(error: GitError) -> Self {
        match error {
            GitError::Request(error) => Self::from_request_error(error),
            error => Self::Invalid(error.to_string()),
        }
    }
}

/// What the write grants resolve to.
#[derive(Clone)]
struct WritableTrees(BTreeSet<PathBuf>);

impl WritableTrees {
    fn iter(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(PathBuf::as_path)
    }

    fn is_root(&self, path: &Path) -> bool {
        self.0.contains(path)
    }

    fn contains(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.is_root(ancestor))
    }

    /// Whether `path` is below the root of one.
    fn has_descendant(&self, path: &Path) -> bool {
        path.parent().is_some_and(|parent| self.contains(parent))
    }

    /// Whether one contains `directory`, or is inside it.
    fn overlaps(&self, directory: &Path) -> bool {
        self.contains(directory) || self.iter().any(|tree| tree.starts_with(directory))
    }
}

struct ResolvedGrant {
    rule: PathRule,
    path: PathBuf,
    symlinks: Vec<PathBuf>,
}

fn resolve_grant(rule: &PathRule) -> Result<ResolvedGrant> {
    let mut symlinks = Vec::new();
    let path = files::resolve_path(Path::new("/"), &rule.path, &mut symlinks)?;
    Ok(ResolvedGrant { rule: rule.clone(), path, symlinks })
}

/// Adds the user's git configuration to `request`, and what the repositories in its write grants need.
///
/// The git directory of a linked worktree or a submodule is granted with `git_directory_access`.
/// Returns those directories.
pub fn prepare_request(
    request: &mut Request,
    git_directory_access: Access,
) -> Result<Vec<PathBuf>> {
    let write_rules = request.paths.extract_if(.., |rule| rule.access == Access::Write);
    let grants = write_rules.map(|rule| resolve_grant(&rule)).collect::<Result<Vec<_>>>()?;
    let granted = WritableTrees(grants.iter().map(|grant| grant.path.clone()).collect());
    let home = request.home.clone();
    let user_config = GitConfig::read_user_files(&home)?;
    let scanner = RepositoryScanner::scan(&granted, &user_config)?;

    let worktrees = scanner.repositories.values().map(|repository| repository.worktree.as_path());
    let worktrees = worktrees.chain(granted.iter()).collect();
    let ignore_lines = format_ignore_lines(&request.deny, &worktrees)
        + &format_exception_lines(&request.deny_exceptions, &worktrees);
    let has_repository = !scanner.repositories.is_empty();
    request.home_files =
        user_config::build_home_files(&user_config, &granted, &ignore_lines, has_repository)?;

    let read_only_grants = || request.paths.iter().flat_map(resolve_grant).map(|grant| grant.path);
    let has_nested_grants = grants.iter().any(|grant| granted.has_descendant(&grant.path));
    let needs_read_grants = has_nested_grants || !scanner.linked_worktrees.is_empty();
    let read_grants: BTreeSet<_> =
        needs_read_grants.then(read_only_grants).into_iter().flatten().collect();
    let mut writable = granted.clone();
    let mut git_directories = Vec::new();
    for (worktree, directory) in &scanner.linked_worktrees {
        if granted.is_root(worktree)
            && !writable.contains(directory)
            && !read_grants.contains(directory)
        {
            writable.0.extend((git_directory_access == Access::Write).then(|| directory.clone()));
            request.paths.push(PathRule { path: directory.clone(), access: git_directory_access });
            git_directories.push(directory.clone());
        }
    }

    let mut protected = ProtectedPaths::new(&scanner, &writable);
    let mut exempt_paths = Vec::new();
    for ResolvedGrant { rule, path, symlinks } in grants {
        let is_exemption = writable.has_descendant(&path) && protected.is_protected(&path);
        // A symlink that a command may have created does not name its target on the user's behalf.
        let is_untrusted = |symlink: &PathBuf| {
            writable.has_descendant(symlink) && !protected.is_read_only(symlink)
        };
        if let Some(symlink) = symlinks.into_iter().find(is_untrusted).filter(|_| is_exemption) {
            return Err(GitError::UntrustedSymlink { requested: rule.path, symlink, target: path });
        }
        // The enclosing grant covers it, and lets a rename replace it, which a mount would not.
        let enclosing = path
            .ancestors()
            .skip(1)
            .find(|ancestor| writable.is_root(ancestor) || read_grants.contains(*ancestor));
        let is_covered = enclosing.is_some_and(|enclosing| writable.is_root(enclosing));
        if !(is_covered && (is_exemption || protected.is_in_git_directory(&path))) {
            request.paths.push(rule);
        }
        exempt_paths.extend(is_exemption.then_some(path));
    }
    exempt_paths.iter().for_each(|path| protected.exempt_path(path));
    request.checked_trees = granted.0.iter().cloned().map(WirePath).collect();
    request.protect = protected.into_list();
    request.repositories = scanner.repositories.into_values().collect();
    Ok(git_directories)
}
