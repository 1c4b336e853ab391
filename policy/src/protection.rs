//! What a command may do to the files that the host runs by itself: git's hooks and configuration,
//! and autorun files. The git filter and the broker apply the same rules.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use ravelin_proto::denial::{Denial, DenialCause, MissingGrant, Operation};
use ravelin_proto::request::{Access, ProtectedPath, Protection, Repository, Request};

use crate::authorize::AuthorizedRequest;
use crate::autorun::{is_autorun_path, is_checkout_directory};
use crate::git::config_keys::RepositoryContext;
use crate::git::formats::StateFile;
use crate::git::layout::{can_contain_checked_files, get_git_rule};
use crate::host::{HostFilesystem, is_normalized_absolute};
use crate::matcher::fold_case;

/// How much of a configuration key a denial quotes, in characters.
const MAX_REPORTED_KEY_LENGTH: usize = 256;

/// How one path may be changed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum WriteRule {
    Unrestricted,
    /// In any way. The change is recorded, and checked when the command ends.
    Recorded,
    /// In any way that does not make it a symlink, through which the host's git would write.
    GitData,
    ReadOnly,
    /// It may be created, and must then stay the same directory with the same mode.
    FixedDirectory,
    /// Only by a rename, and to contents that start no other program than before.
    Config {
        is_removable: bool,
    },
    /// Only by a rename, and to contents that git accepts.
    Head,
    /// Only by the command that created it. The host's git renames its own without a check.
    LockFile,
    /// It can only point at the git directory that contains it.
    CommonDirectoryPointer,
    /// The host sees new contents only if they start no program.
    State(StateFile),
    /// The host sees new contents only if a commit had them before the command started.
    Script,
}

/// The protected paths of one request.
#[derive(Default)]
pub struct ProtectionRules {
    /// The keys are case-folded. A key's value is `None` if it is only an ancestor of other keys.
    paths: BTreeMap<Vec<u8>, Option<Protection>>,
    /// The case-folded ancestors of the scripts and the read-only paths.
    fixed_ancestors: BTreeSet<Vec<u8>>,
    /// The write grants, and the paths that they were requested by.
    writable_trees: Vec<PathBuf>,
    repositories: Vec<Repository>,
    home: PathBuf,
}

fn fold_path(path: &Path) -> Vec<u8> {
    let names = path.iter().skip(1).map(|name| [b"/", &*fold_case(name.as_bytes())].concat());
    names.collect::<Vec<_>>().concat()
}

/// The innermost protected path that contains a path.
struct Match<'a> {
    protection: Protection,
    /// The components below the protected path, case-folded.
    components: Vec<&'a [u8]>,
}

/// Returns how `protected` is protected. No mount can cover a hook manager's configuration and
/// still let a checkout replace it, so only the broker treats that file as a script.
pub(crate) fn select_protection(protected: &ProtectedPath, has_git_filter: bool) -> Protection {
    match protected.protection {
        Protection::Autorun if !has_git_filter && !is_autorun_path(&protected.path) => {
            Protection::Script
        }
        protection => protection,
    }
}

/// Returns the hook scripts, the symlinks to them and the hook managers' files that `request`
/// protects in a worktree. Each has its repository, and is relative to the worktree. Another
/// checkout of that repository runs its own files at the same paths.
pub fn list_checkout_scripts(request: &Request) -> Vec<(&Repository, &Path)> {
    let repositories = request.repositories.iter();
    let by_worktree = BTreeMap::from_iter(repositories.map(|known| (&*known.worktree, known)));
    let scripts = request.protect.iter().filter(|protected| {
        matches!(select_protection(protected, false), Protection::Script | Protection::ReadOnly)
    });
    scripts
        .filter_map(|ProtectedPath { path, .. }| {
            let repository = *path.ancestors().skip(1).find_map(|path| by_worktree.get(path))?;
            let script = path.strip_prefix(&repository.worktree).ok()?;
            (!script.starts_with(".git")).then_some((repository, script))
        })
        .collect()
}

impl ProtectionRules {
    pub(crate) fn new(
        authorized: &AuthorizedRequest,
        host: &dyn HostFilesystem,
        has_git_filter: bool,
    ) -> Self {
        let request = authorized.request();
        let mut rules = Self { repositories: request.repositories.clone(), ..Self::default() };
        let write_grants = request.paths.iter().filter(|rule| rule.access == Access::Write);
        rules.writable_trees.extend(write_grants.map(|rule| rule.path.clone()));
        let aliases = authorized.aliases().iter().filter(|alias| rules.is_writable(&alias.target));
        let aliases: Vec<_> = aliases.map(|alias| alias.path.clone()).collect();
        rules.writable_trees.extend(aliases);
        if rules.is_writable(&request.home) {
            rules.home = host.resolve_or_keep(&request.home);
        }
        for protected @ ProtectedPath { path, .. } in &request.protect {
            let protection = select_protection(protected, has_git_filter);
            rules.paths.insert(fold_path(path), Some(protection));
            for ancestor in path.ancestors().skip(1).map(fold_path) {
                if matches!(protection, Protection::Script | Protection::ReadOnly) {
                    rules.fixed_ancestors.insert(ancestor.clone());
                }
                rules.paths.entry(ancestor).or_default();
            }
        }
        rules
    }

    fn find_match<'a>(&self, folded_path: &'a [u8]) -> Option<Match<'a>> {
        let separators = folded_path.iter().enumerate().filter(|(_, byte)| **byte == b'/');
        let lengths = separators.map(|(index, _)| index).chain([folded_path.len()]);
        let prefixes =
            lengths.map_while(|length| Some((length, *self.paths.get(&folded_path[..length])?)));
        let (length, protection) =
            prefixes.filter_map(|(length, protection)| Some((length, protection?))).last()?;
        let components = folded_path[length..].split(|byte| *byte == b'/').skip(1).collect();
        Some(Match { protection, components })
    }

    /// Returns the rule for `path`, which is absolute and contains no symlink.
    pub fn get_rule(&self, path: &Path) -> WriteRule {
        if self.paths.is_empty() {
            return WriteRule::Unrestricted;
        }
        let folded_path = fold_path(path);
        let rule = match self.find_match(&folded_path) {
            Some(Match { protection, components }) => match protection {
                // Nothing there can be renamed or become a symlink, so git may remove what is empty.
                Protection::GitDirectory
                    if matches!(components[..], [b"modules" | b"worktrees", ..]) =>
                {
                    return get_git_rule(&components);
                }
                Protection::GitDirectory => get_git_rule(&components),
                Protection::ReadOnly | Protection::GitFile => WriteRule::ReadOnly,
                Protection::Script => WriteRule::Script,
                Protection::Autorun
                    if path
                        .ancestors()
                        .skip(1)
                        .take(components.len())
                        .any(is_checkout_directory) =>
                {
                    WriteRule::Unrestricted
                }
                Protection::Autorun => WriteRule::Recorded,
                Protection::Exempt => WriteRule::Unrestricted,
            },
            None => WriteRule::Unrestricted,
        };
        let is_fixed = rule != WriteRule::ReadOnly && self.fixed_ancestors.contains(&folded_path);
        if is_fixed { WriteRule::FixedDirectory } else { rule }
    }

    /// Whether a command cannot give the host's file at `path` arbitrary contents by writing it.
    pub fn denies_direct_write(&self, path: &Path) -> bool {
        use WriteRule::{FixedDirectory, GitData, Recorded, Unrestricted};
        !matches!(self.get_rule(path), Unrestricted | Recorded | GitData | FixedDirectory)
    }

    /// Whether the directory `path` may be the source or the destination of a rename.
    pub fn allows_directory_rename(&self, path: &Path) -> bool {
        match self.find_match(&fold_path(path)) {
            Some(Match { protection: Protection::GitDirectory, components }) => {
                !can_contain_checked_files(&components) && self.get_rule(path) == WriteRule::GitData
            }
            _ => matches!(self.get_rule(path), WriteRule::Unrestricted | WriteRule::Recorded),
        }
    }

    /// Returns the innermost protected path that contains `path`, with its protection.
    pub fn find_protected_path<'a>(&self, path: &'a Path) -> Option<(&'a Path, Protection)> {
        let folded_path = fold_path(path);
        let Match { protection, components } = self.find_match(&folded_path)?;
        Some((path.ancestors().nth(components.len())?, protection))
    }

    /// Whether a grant names `path` or a directory above it, so that it is not checked.
    pub fn is_exempt(&self, path: &Path) -> bool {
        is_checkout_directory(path)
            || matches!(self.find_protected_path(path), Some((_, Protection::Exempt)))
    }

    /// Whether `path` is a git directory whose configuration and hooks are protected.
    pub fn is_protected_git_directory(&self, path: &Path) -> bool {
        let is_config = |name| matches!(self.get_rule(&path.join(name)), WriteRule::Config { .. });
        is_config("config") || is_config("config.worktree")
    }

    /// Whether `path` is in a write grant.
    pub fn is_writable(&self, path: &Path) -> bool {
        self.writable_trees.iter().any(|tree| path.starts_with(tree))
    }

    /// Whether `path` is the caller's home directory.
    pub fn is_home_directory(&self, path: &Path) -> bool {
        self.home == path
    }

    /// Returns the grant that lifts the protection of `path`.
    fn find_exempting_grant(&self, path: &Path) -> MissingGrant {
        let path = match self.find_protected_path(path) {
            // A grant of a file also covers its lock file.
            _ if self.get_rule(path) == WriteRule::LockFile => path.with_extension(""),
            Some((protected, Protection::Script | Protection::ReadOnly)) => protected.into(),
            _ => path.parent().filter(|parent| parent.ends_with("hooks")).unwrap_or(path).into(),
        };
        // It is inside a write grant already.
        MissingGrant { path, access: Access::Write, is_within_policy: true }
    }

    /// Describes the denial of `operation` on the protected `path`.
    pub fn describe_denial(&self, operation: Operation, path: &Path) -> Denial {
        let cause = match self.get_rule(path) {
            WriteRule::FixedDirectory => DenialCause::ProtectedAncestor,
            WriteRule::State(_) => DenialCause::GitState(self.find_exempting_grant(path)),
            _ => DenialCause::GitProtection(self.find_exempting_grant(path)),
        };
        Denial { operation, target: path.to_string_lossy().into_owned(), cause }
    }

    /// Describes the denial of a change to `key` in the configuration file `path`.
    pub fn describe_config_denial(&self, path: &Path, key: &str) -> Denial {
        let key = key.chars().take(MAX_REPORTED_KEY_LENGTH).collect();
        let cause = DenialCause::GitConfigKey { key, grant: self.find_exempting_grant(path) };
        Denial { cause, ..self.describe_denial(Operation::Write, path) }
    }

    /// Describes the quarantine of what was written to `path`, which is now at `saved_path`.
    /// Without one, the file was made inaccessible instead.
    pub fn describe_quarantine(&self, path: &Path, saved_path: Option<&Path>) -> Denial {
        let saved_path = saved_path.map(|path| path.to_string_lossy().into_owned());
        let cause = DenialCause::Quarantined { saved_path, grant: self.find_exempting_grant(path) };
        Denial { cause, ..self.describe_denial(Operation::Write, path) }
    }

    /// Describes why a write to the autorun file `path` would not last.
    pub fn describe_autorun_denial(&self, path: &Path) -> Denial {
        let cause = DenialCause::Autorun(self.find_exempting_grant(path));
        Denial { cause, ..self.describe_denial(Operation::Write, path) }
    }

    /// Describes why the mount point `path` cannot be removed.
    pub fn describe_mount_point(&self, path: &Path) -> Denial {
        let cause = DenialCause::MountPoint(self.find_exempting_grant(path));
        Denial { cause, ..self.describe_denial(Operation::Remove, path) }
    }

    /// Describes the mount point `path`, which git has emptied and could not remove.
    pub fn describe_emptied_mount_point(&self, path: &Path) -> Denial {
        let cause = DenialCause::EmptiedMountPoint(self.find_exempting_grant(path));
        Denial { cause, ..self.describe_mount_point(path) }
    }

    /// Returns the size of an object name for the file `path` at the top of a git directory, if
    /// that belongs to a repository that existed at the start.
    pub fn find_hash_bytes(&self, path: &Path) -> Option<usize> {
        let git_directory = path.parent()?;
        let list = git_directory.parent().filter(|list| list.ends_with("worktrees"));
        let find_repository = |directory: &Path| {
            let directory = fold_path(directory);
            self.repositories.iter().find(|known| fold_path(&known.git_directory) == directory)
        };
        let repository = find_repository(list.and_then(Path::parent).unwrap_or(git_directory))?;
        Some(repository.hash_bytes.into())
    }

    /// Whether the host's git may see `contents` in the state `file` at `path`.
    pub fn is_safe_state(&self, file: StateFile, path: &Path, contents: &[u8]) -> bool {
        file.is_safe(contents, self.find_hash_bytes(path))
    }

    pub fn repositories(&self) -> &[Repository] {
        &self.repositories
    }

    /// Returns the context in which the configuration of `git_directory` is checked. A relative URL
    /// is relative to `worktree` or, without one, to the worktree of the enclosing repository.
    pub fn get_context<'a>(
        &'a self,
        git_directory: &'a Path,
        worktree: Option<&'a Path>,
    ) -> ConfigContext<'a> {
        let is_enclosing =
            |repository: &&Repository| git_directory.starts_with(&repository.git_directory);
        let repository = self
            .repositories
            .iter()
            .filter(is_enclosing)
            .max_by_key(|repository| repository.git_directory.as_os_str().len());
        let known_worktree = repository.map(|repository| repository.worktree.as_path());
        ConfigContext { rules: self, git_directory, worktree: worktree.or(known_worktree) }
    }
}

pub struct ConfigContext<'a> {
    rules: &'a ProtectionRules,
    git_directory: &'a Path,
    worktree: Option<&'a Path>,
}

/// Joins `path` to `directory`, which contains no symlink. Returns `None` if the result could depend
/// on a symlink in `path`: a `..` follows a name.
pub fn join_without_symlinks(directory: &Path, path: &Path) -> Option<PathBuf> {
    let mut components = path.components().filter(|name| *name != Component::CurDir).peekable();
    let mut joined = directory.to_owned();
    while components.next_if_eq(&Component::ParentDir).is_some() {
        joined.pop();
    }
    joined.extend(components);
    is_normalized_absolute(&joined).then_some(joined)
}

impl RepositoryContext for ConfigContext<'_> {
    fn is_safe_remote_path(&self, path: &Path) -> bool {
        let start = self.worktree.unwrap_or(self.git_directory);
        let Some(resolved) = join_without_symlinks(start, path) else { return false };
        let is_protected = |repository: &Repository| {
            resolved == repository.worktree
                && self.rules.is_protected_git_directory(&repository.git_directory)
        };
        // A path under these can lead to the working directory of the host's git.
        let is_indirect = ["/proc", "/dev"].iter().any(|prefix| resolved.starts_with(prefix))
            || path.as_os_str().as_bytes().starts_with(b"~");
        !is_indirect
            && (!self.rules.is_writable(&resolved)
                || self.rules.repositories.iter().any(is_protected))
    }

    fn is_safe_worktree(&self, path: &Path) -> bool {
        let is_nested = matches!(
            self.rules.get_rule(&self.git_directory.join("config")),
            WriteRule::Config { is_removable: true }
        );
        let mut repositories = self.rules.repositories.iter();
        let known = repositories.find(|repository| repository.git_directory == self.git_directory);
        let is_in_working_tree = |resolved: PathBuf| {
            // A submodule can move if its `.git` file is not protected.
            known.is_none_or(|repository| {
                repository.worktree == resolved
                    || self.rules.get_rule(&repository.worktree.join(".git"))
                        == WriteRule::Unrestricted
            }) && self.rules.is_writable(&resolved)
                && self.rules.get_rule(&resolved.join("file")) == WriteRule::Unrestricted
        };
        is_nested && join_without_symlinks(self.git_directory, path).is_some_and(is_in_working_tree)
    }
}
