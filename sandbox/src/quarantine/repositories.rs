//! Checks the repositories that a command created or replaced, where the host's git would enter
//! them: at a gitlink, or inside a repository that existed before.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_policy::git::config::{Entry, MAX_CONFIG_BYTES, parse_config};
use ravelin_policy::git::config_keys::{RepositoryContext, is_safe_entry};
use ravelin_policy::git::formats::{is_valid_head, parse_pointer};
use ravelin_policy::git::index::{MAX_INDEX_BYTES, get_hash_bytes, list_gitlinks};
use ravelin_policy::git::layout::{COMMON_DIRECTORY_POINTER, get_git_rule};
use ravelin_policy::protection::{WriteRule, join_without_symlinks};
use ravelin_proto::denial::{Denial, DenialCause, Operation};
use ravelin_proto::request::{FileVersion, Repository};
use ravelin_sys::file::{format_proc_fd_path, open_path_no_symlinks};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, StatxAttributes, StatxFlags};

use super::scan::DirectoryScan;
use super::workspace::{QUARANTINE_SUFFIX, Workspace, is_on_filter};
use crate::protection::DirectoryEntry;

/// Which files of a repository are checked.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Scope {
    /// Those that have changed, since the repository may be the user's own.
    ChangedFiles,
    AllFiles,
}

struct RepositoryCheck<'a> {
    workspace: &'a Workspace<'a>,
    /// The directories that have been or will be checked as worktrees or bare repositories.
    scopes: BTreeMap<PathBuf, Scope>,
    pending: Vec<PathBuf>,
}

/// Returns the checked directories, apart from those that may be the user's own and have an unchanged
/// `.git`.
pub fn check_repositories(
    workspace: &Workspace,
    before: &DirectoryScan,
    after: &DirectoryScan,
) -> Vec<PathBuf> {
    let mut check = RepositoryCheck { workspace, scopes: BTreeMap::new(), pending: Vec::new() };
    let known = workspace.rules().repositories();
    for repository in known {
        if repository.has_granted_files {
            check.add_directory(&repository.worktree, Scope::AllFiles);
            check.add_known_gitlinks(repository);
        }
    }
    let old_inodes: BTreeSet<_> =
        before.directories.values().filter_map(|directory| directory.repository_inode).collect();
    let worktrees: BTreeSet<_> =
        known.iter().map(|repository| repository.worktree.as_path()).collect();
    for (path, directory) in &after.directories {
        let Some(inode) = directory.repository_inode else { continue };
        // The request lacks a repository that was below a directory which could not be listed.
        let existed =
            before.directories.get(path).is_some_and(|old| old.repository_inode.is_some())
                && directory.has_dot_git;
        if existed || path.ancestors().any(|ancestor| worktrees.contains(ancestor)) {
            check.add_directory(
                path,
                if old_inodes.contains(&inode) { Scope::ChangedFiles } else { Scope::AllFiles },
            );
        }
    }
    while let Some(directory) = check.pending.pop() {
        check.check_directory(&directory, check.scopes[&directory]);
    }
    check.scopes.retain(|directory, scope| {
        *scope == Scope::AllFiles
            || workspace
                .stat(&directory.join(".git"))
                .is_some_and(|stat| workspace.has_changed(&stat))
    });
    check.scopes.into_keys().collect()
}

/// Undoes each change of mode that hides a known repository. Git passes over a git directory whose
/// `objects` it cannot search, and the next run over a directory that it cannot list.
pub fn restore_directory_modes(workspace: &Workspace) {
    let mut directories = BTreeSet::new();
    for repository in workspace.rules().repositories() {
        directories.insert(repository.git_directory.join("objects"));
        let parents = repository.worktree.ancestors();
        directories.extend(
            parents.take_while(|path| workspace.rules().is_writable(path)).map(PathBuf::from),
        );
    }
    // Parents come first, so no mode of these has been widened before it is examined.
    for path in directories {
        let Some(stat) = workspace.stat(&path) else { continue };
        let mode = Mode::from_raw_mode(stat.st_mode);
        if !mode.contains(Mode::RUSR | Mode::XUSR)
            && workspace.has_changed(&stat)
            && workspace.is_checked(&path)
            && let Ok(directory) = workspace.tree.open_path(&path)
            && fs::chmod(format_proc_fd_path(directory.as_fd()), mode | Mode::RWXU).is_ok()
        {
            let denial = workspace.rules().describe_denial(Operation::ChangeAttributes, &path);
            workspace.report(Denial { cause: DenialCause::ProtectedAncestor, ..denial });
        }
    }
}

impl RepositoryCheck<'_> {
    fn add_directory(&mut self, directory: &Path, scope: Scope) {
        if self.scopes.get(directory) < Some(&scope)
            && self.workspace.is_checked(&directory.join(".git"))
        {
            self.scopes.insert(directory.into(), scope);
            self.pending.push(directory.into());
        }
    }

    fn add_known_gitlinks(&mut self, repository: &Repository) {
        let index = self.workspace.stat(&repository.git_directory.join("index"));
        let is_unchanged = index.is_some_and(|stat| {
            let version = FileVersion {
                inode: stat.st_ino,
                change_time: (stat.st_ctime, stat.st_ctime_nsec as i64),
            };
            repository.index_version == Some(version) && !self.workspace.has_changed(&stat)
        });
        if is_unchanged {
            for gitlink in &repository.gitlinks {
                self.add_directory(&repository.worktree.join(&gitlink.0), Scope::AllFiles);
            }
        } else {
            self.add_gitlinks(
                &repository.worktree,
                &repository.git_directory,
                repository.hash_bytes.into(),
                Scope::AllFiles,
            );
        }
    }

    /// Adds the gitlinks in the index of `git_directory`.
    fn add_gitlinks(
        &mut self,
        worktree: &Path,
        git_directory: &Path,
        hash_bytes: usize,
        scope: Scope,
    ) {
        let index_path = git_directory.join("index");
        if self.workspace.stat(&index_path).is_none() {
            return;
        }
        let open = |entry: DirectoryEntry| entry.open_file(OFlags::RDONLY, Mode::empty());
        let index = self.workspace.with_entry(&index_path, open).ok();
        let index = index.map(|(file, _)| File::from(file).take(MAX_INDEX_BYTES as u64));
        if let Some(gitlinks) = index.and_then(|index| list_gitlinks(index, hash_bytes)) {
            return gitlinks
                .iter()
                .for_each(|gitlink| self.add_directory(&worktree.join(gitlink), scope));
        }
        // Any directory could be one.
        let mut directories = vec![worktree.to_owned()];
        while let Some(directory) = directories.pop() {
            for (path, file_type) in self.workspace.list_directory(&directory) {
                if path.ends_with(".git") {
                    self.add_directory(&directory, Scope::ChangedFiles);
                } else if file_type.is_dir() {
                    directories.push(path);
                }
            }
        }
    }

    /// Whether every write to the configuration and hooks of `git_directory` was checked.
    fn is_protected(&self, git_directory: &Path) -> bool {
        let rules = self.workspace.rules();
        rules.is_exempt(git_directory)
            || rules.is_protected_git_directory(git_directory)
                && !self.workspace.is_uncovered(git_directory)
    }

    fn quarantine(&self, path: &Path) {
        self.workspace.quarantine_file(path, path, &self.workspace.find_quarantine_path(path));
    }

    fn check_directory(&mut self, directory: &Path, scope: Scope) {
        let dot_git = directory.join(".git");
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
        let status = self.workspace.with_access(&dot_git, || {
            fs::statx(open_path_no_symlinks(CWD, directory)?, c".git", flags, StatxFlags::TYPE)
        });
        self.check_bare_repository(directory, scope);
        let Ok(status) = status else { return };
        let is_mount = status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
        if FileType::from_raw_mode(status.stx_mode.into()).is_dir() {
            if !(is_mount && is_on_filter(self.workspace.state, &dot_git)
                || self.is_protected(&dot_git))
            {
                self.check_unprotected_repository(&dot_git, directory, scope);
            }
        } else if is_mount && self.workspace.plan.protection().read_only_files.contains(&dot_git) {
            // Its index is checked as that of a known repository.
        } else if !self.check_pointer(directory, scope) {
            self.quarantine(&dot_git);
        }
    }

    /// Git falls back to the directory itself if its `.git` is absent or damaged.
    fn check_bare_repository(&mut self, directory: &Path, scope: Scope) {
        let exists = |name| self.workspace.stat(&directory.join(name)).is_some();
        let head_path = directory.join("HEAD");
        let Some(head) = self.workspace.stat(&head_path) else { return };
        let is_head = FileType::from_raw_mode(head.st_mode) == FileType::Symlink
            || self.workspace.read_file(&head_path, MAX_CONFIG_BYTES).is_none_or(|head| {
                head.starts_with(b"ref:") || is_valid_head(head.get(..40).unwrap_or_default())
            });
        if !is_head
            || !(exists("commondir") || exists("objects") && exists("refs"))
            || self.is_protected(directory)
        {
            return;
        }
        if exists(".git") {
            self.quarantine(&head_path);
        } else {
            self.check_git_directory(directory, directory, scope);
        }
    }

    /// Checks the file or symlink `.git` of `worktree`, and what it points at. Returns false if the
    /// pointer itself must be quarantined.
    fn check_pointer(&mut self, worktree: &Path, scope: Scope) -> bool {
        let dot_git = worktree.join(".git");
        let rules = self.workspace.rules();
        let contents = self.workspace.read_file(&dot_git, MAX_CONFIG_BYTES).unwrap_or_default();
        let target = parse_pointer(&contents, "gitdir: ")
            .and_then(|target| join_without_symlinks(worktree, target));
        let target = target.filter(|target| open_path_no_symlinks(CWD, target).is_ok());
        let mut known =
            rules.repositories().iter().filter(|repository| repository.worktree == worktree);
        let is_unchanged =
            self.workspace.stat(&dot_git).is_none_or(|stat| !self.workspace.has_changed(&stat));
        let Some(target) = target.filter(|target| rules.is_writable(target)) else {
            return is_unchanged && (scope == Scope::ChangedFiles || known.next().is_some());
        };
        if !self.is_protected(&target) {
            self.check_unprotected_repository(&target, worktree, scope);
            return true;
        }
        // The host's checkout writes wherever `core.worktree` leads.
        let mut entries = self.read_config(&target.join("config"));
        entries.extend(self.read_config(&target.join("config.worktree")));
        let mut worktrees = entries.iter().filter(|entry| entry.has_key("core", "worktree"));
        let context = NewRepositoryContext { check: self, git_directory: &target, worktree };
        if !worktrees.all(|entry| is_safe_entry(entry, &entries, &context)) {
            return false;
        }
        if !known.any(|repository| repository.git_directory == target) {
            self.add_gitlinks(worktree, &target, get_hash_bytes(&entries), scope);
        }
        true
    }

    fn read_config(&self, path: &Path) -> Vec<Entry> {
        parse_config(&self.workspace.read_file(path, MAX_CONFIG_BYTES).unwrap_or_default()).entries
    }

    fn check_unprotected_repository(
        &mut self,
        git_directory: &Path,
        worktree: &Path,
        scope: Scope,
    ) {
        let pointer = self.workspace.read_file(&git_directory.join("commondir"), MAX_CONFIG_BYTES);
        let list = git_directory.parent().filter(|list| list.ends_with("worktrees"));
        let common_directory = list
            .and_then(Path::parent)
            .filter(|_| pointer.as_deref() == Some(COMMON_DIRECTORY_POINTER));
        let common_directory = common_directory.unwrap_or(git_directory);
        self.check_git_directory(common_directory, worktree, scope);
        let hash_bytes = get_hash_bytes(&self.read_config(&common_directory.join("config")));
        self.add_gitlinks(worktree, git_directory, hash_bytes, scope);
    }

    /// Quarantines each file of `git_directory` that the git filter would not have allowed.
    fn check_git_directory(&self, git_directory: &Path, worktree: &Path, scope: Scope) {
        let mut directories = vec![git_directory.to_owned()];
        while let Some(directory) = directories.pop() {
            let entries = self.workspace.try_list_directory(&directory).unwrap_or_else(|_| {
                let stat = self.workspace.stat(&directory);
                if stat.is_some_and(|stat| self.workspace.has_changed(&stat)) {
                    self.quarantine(&directory);
                }
                Vec::new()
            });
            for (path, file_type) in entries {
                let relative = path
                    .strip_prefix(git_directory)
                    .unwrap_or(&path)
                    .as_os_str()
                    .as_bytes()
                    .to_ascii_lowercase();
                let components: Vec<_> = relative.split(|byte| *byte == b'/').collect();
                let name = String::from_utf8_lossy(components.last().unwrap_or(&&[][..]));
                if file_type.is_dir() {
                    let has_only_objects =
                        matches!(components[..], [b"objects", name] if name != b"info");
                    directories.extend((!has_only_objects).then_some(path));
                } else if !name.contains(QUARANTINE_SUFFIX)
                    && !name.ends_with(".sample")
                    && self.workspace.is_checked(&path)
                {
                    self.check_file(&path, file_type, get_git_rule(&components), (worktree, scope));
                }
            }
        }
    }

    fn check_file(
        &self,
        path: &Path,
        file_type: FileType,
        rule: WriteRule,
        (worktree, scope): (&Path, Scope),
    ) {
        let is_checked = file_type == FileType::Symlink
            || !matches!(rule, WriteRule::GitData | WriteRule::Head | WriteRule::LockFile);
        let stat = is_checked.then(|| self.workspace.stat(path)).flatten();
        let Some(stat) =
            stat.filter(|stat| scope == Scope::AllFiles || self.workspace.has_changed(stat))
        else {
            return;
        };
        let max_bytes = match rule {
            WriteRule::State(file) => file.get_max_bytes(),
            _ => MAX_CONFIG_BYTES,
        };
        let read_hash_bytes = || get_hash_bytes(&self.read_config(&path.with_file_name("config")));
        // A linked worktree has its repository's configuration.
        let has_config = || self.workspace.stat(&path.with_file_name("config")).is_some();
        match (rule, self.workspace.read_file(path, max_bytes)) {
            (WriteRule::State(file), Some(contents))
                if file.is_safe(&contents, has_config().then(read_hash_bytes)) => {}
            (WriteRule::CommonDirectoryPointer, Some(contents))
                if contents == COMMON_DIRECTORY_POINTER => {}
            (WriteRule::Config { .. }, Some(contents)) => {
                let config = parse_config(&contents);
                let context = NewRepositoryContext {
                    check: self,
                    git_directory: path.parent().unwrap_or(path),
                    worktree,
                };
                let safe: Vec<_> = config
                    .entries
                    .iter()
                    .filter(|entry| is_safe_entry(entry, &config.entries, &context))
                    .collect();
                if !config.is_well_formed || safe.len() < config.entries.len() {
                    self.quarantine(path);
                    let contents = String::from_iter(safe.into_iter().map(Entry::format_section));
                    let _ = self.workspace.with_entry(path, |entry| {
                        entry.create_file(contents.as_bytes(), stat.st_mode)
                    });
                }
            }
            _ => self.quarantine(path),
        }
    }
}

struct NewRepositoryContext<'a> {
    check: &'a RepositoryCheck<'a>,
    git_directory: &'a Path,
    worktree: &'a Path,
}

impl RepositoryContext for NewRepositoryContext<'_> {
    fn is_safe_remote_path(&self, path: &Path) -> bool {
        let rules = self.check.workspace.rules();
        let resolved = join_without_symlinks(self.worktree, path);
        resolved.is_some_and(|resolved| self.check.scopes.get(&resolved) == Some(&Scope::AllFiles))
            || rules.get_context(self.git_directory, Some(self.worktree)).is_safe_remote_path(path)
    }

    fn is_safe_worktree(&self, path: &Path) -> bool {
        join_without_symlinks(self.git_directory, path).is_some_and(|resolved| {
            resolved.starts_with(self.worktree)
                && !resolved.starts_with(self.worktree.join(".git"))
                && self.check.workspace.tree.open_path(&resolved).is_ok()
        })
    }
}
