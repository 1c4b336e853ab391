//! Finds the repositories in and around the write grants, and the files that their git runs.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ravelin_policy::autorun::{SEARCH_DEPTH, is_searched_name};
use ravelin_policy::git::config::MAX_CONFIG_BYTES;
use ravelin_policy::git::index::{MAX_INDEX_BYTES, get_hash_bytes, list_gitlinks};
use ravelin_proto::limits::MAX_RULES;
use ravelin_proto::request::{FileVersion, Repository, WirePath};
use ravelin_sys::directory::list_subdirectories;
use ravelin_sys::symlink::normalize_lexically;

use super::config_files::GitConfig;
use super::{GitError, Result, WritableTrees, files};

pub const MAX_HOOKS_PATHS: usize = 64;

/// What a git directory contains besides the git directories of submodules.
const GIT_DIRECTORY_NAMES: [&str; 10] = [
    "branches",
    "hooks",
    "info",
    "lfs",
    "logs",
    "modules",
    "objects",
    "refs",
    "rr-cache",
    "worktrees",
];

/// A string in a hook manager's hooks, and the paths in a worktree from which it takes commands.
#[rustfmt::skip]
const HOOK_MANAGERS: [(&str, &[&str]); 5] = [
    ("pre-commit.com", &[".pre-commit-config.yaml"]),
    ("prek", &[".pre-commit-config.yaml", "prek.toml"]),
    ("lefthook", &[
        ".lefthook", ".lefthook-local", "lefthook.yml", "lefthook.yaml", "lefthook.toml",
        "lefthook.json", ".lefthook.yml", ".lefthook.yaml", ".lefthook.toml", ".lefthook.json",
        "lefthook-local.yml", ".lefthook-local.yml", ".config/lefthook.yml",
    ]),
    ("overcommit", &[".git-hooks", ".overcommit.yml"]),
    ("husky", &[".huskyrc", ".huskyrc.js", ".huskyrc.json", "husky.config.js"]),
];

pub struct RepositoryScanner<'a> {
    home: &'a Path,
    writable: &'a WritableTrees,
    /// By git directory.
    pub repositories: BTreeMap<PathBuf, Repository>,
    /// The hooks and configuration files, which contain no symlink and need not exist.
    pub scripts: BTreeSet<PathBuf>,
    /// The configuration files among them.
    pub config_files: BTreeSet<PathBuf>,
    /// The symlinks that lead to any of these, and the other files that must not change.
    pub read_only_paths: Vec<PathBuf>,
    /// The `.git` files of submodules, and of worktrees near the top of a grant.
    pub git_files: BTreeSet<PathBuf>,
    pub manager_configs: BTreeSet<PathBuf>,
    /// Each linked worktree or submodule, with the git directory that points back at it.
    pub linked_worktrees: Vec<(PathBuf, PathBuf)>,
    /// The `core.hooksPath` values of the user's and the system's configuration.
    global_hooks_paths: Vec<PathBuf>,
    visited_directories: BTreeSet<PathBuf>,
    visited_git_directories: BTreeSet<PathBuf>,
}

impl<'a> RepositoryScanner<'a> {
    pub fn scan(writable: &'a WritableTrees, user_config: &GitConfig<'a>) -> Result<Self> {
        let mut scanner = Self {
            home: user_config.home,
            writable,
            repositories: BTreeMap::new(),
            scripts: BTreeSet::new(),
            config_files: BTreeSet::new(),
            read_only_paths: Vec::new(),
            git_files: BTreeSet::new(),
            manager_configs: BTreeSet::new(),
            linked_worktrees: Vec::new(),
            global_hooks_paths: Vec::new(),
            visited_directories: BTreeSet::new(),
            visited_git_directories: BTreeSet::new(),
        };
        scanner.global_hooks_paths = scanner.add_config(user_config)?;
        for grant in writable.iter() {
            grant.ancestors().try_for_each(|directory| scanner.scan_directory(directory))?;
            scanner.scan_descendants(grant, SEARCH_DEPTH)?;
        }
        Ok(scanner)
    }

    fn scan_descendants(&mut self, directory: &Path, depth: usize) -> Result<()> {
        if depth == 0
            || self.repositories.contains_key(directory)
            || directory == Path::new("/proc")
        {
            return Ok(());
        }
        let children = directory
            .symlink_metadata()
            .and_then(|metadata| list_subdirectories(directory, &metadata, is_searched_name));
        for child in children.into_iter().flatten() {
            if [".git", "HEAD"].iter().any(|name| child.join(name).symlink_metadata().is_ok()) {
                self.scan_directory(&child)?;
            }
            self.scan_descendants(&child, depth - 1)?;
        }
        Ok(())
    }

    /// Adds the repository that has `directory` as its worktree or as its git directory.
    fn scan_directory(&mut self, directory: &Path) -> Result<()> {
        if !self.visited_directories.insert(directory.into()) {
            return Ok(());
        }
        let Some(metadata) = files::get_metadata(&directory.join(".git"))? else {
            let is_bare = self.writable.contains(directory) && files::is_git_directory(directory)?;
            return if is_bare { self.add_repository(directory, None) } else { Ok(()) };
        };
        let mut git_directory =
            files::resolve_path(directory, Path::new(".git"), &mut self.read_only_paths)?;
        if !metadata.is_dir() {
            let Some(target) = files::read_pointer(&git_directory, "gitdir: ")? else {
                return if git_directory.is_dir() {
                    self.add_repository(&git_directory, Some(directory))
                } else {
                    Ok(())
                };
            };
            let git_file = std::mem::take(&mut git_directory);
            git_directory = files::resolve_path(directory, &target, &mut self.read_only_paths)?;
            // `git worktree remove` and `prune` remove the git directory of a worktree inside a grant.
            if self.writable.is_root(directory)
                || !files::is_regular_file(&git_directory.join("commondir"))?
            {
                self.git_files.insert(git_file);
                self.read_only_paths.push(git_directory.join("gitdir"));
                self.read_only_paths
                    .extend(Some(git_directory.join("commondir")).filter(|path| path.exists()));
            } else if directory
                .ancestors()
                .take(SEARCH_DEPTH + 1)
                .any(|path| self.writable.is_root(path))
            {
                self.git_files.insert(git_file);
            }
            // Inside the worktree, a command could have written both ends.
            if metadata.is_file() && !git_directory.starts_with(directory) {
                let verified = self.verify_gitdir_backlink(directory, &git_directory)?;
                self.linked_worktrees.extend(verified.map(|verified| (directory.into(), verified)));
            }
        }
        self.add_repository(&git_directory, Some(directory))
    }

    /// Returns the git directory that commits in `worktree` need, if `git_directory` names `worktree`
    /// as its own. Paths are compared lexically, since a command could redirect a symlink.
    fn verify_gitdir_backlink(
        &self,
        worktree: &Path,
        git_directory: &Path,
    ) -> Result<Option<PathBuf>> {
        let (named_worktree, needed_directory) = match read_worktree_backlink(git_directory)? {
            Some(named_worktree) => {
                let list = git_directory.parent().filter(|list| list.ends_with("worktrees"));
                (Some(named_worktree), list.and_then(Path::parent))
            }
            None => {
                let mut config = GitConfig::new(self.home);
                config.add_file(git_directory, Path::new("config"))?;
                (get_configured_worktree(&config, git_directory), Some(git_directory))
            }
        };
        match needed_directory.filter(|_| named_worktree.as_deref() == Some(worktree)) {
            Some(directory) if files::is_git_directory(directory)? => Ok(Some(directory.into())),
            _ => Ok(None),
        }
    }

    /// Counts `git_directory`, and returns whether it is new.
    fn mark_visited(&mut self, git_directory: &Path) -> Result<bool> {
        if self.visited_git_directories.len() >= MAX_RULES {
            return Err(GitError::TooManyRepositories(git_directory.into()));
        }
        Ok(self.visited_git_directories.insert(git_directory.into()))
    }

    /// Adds `git_directory`, which was found from `worktree`, with its worktrees and submodules.
    fn add_repository(&mut self, git_directory: &Path, worktree: Option<&Path>) -> Result<()> {
        if !self.mark_visited(git_directory)? {
            return Ok(());
        }
        if self.repositories.is_empty() {
            let system_hooks_paths = self.add_config(&GitConfig::read_system_file(self.home)?)?;
            self.global_hooks_paths.extend(system_hooks_paths);
        }
        let pointer_file =
            files::resolve_path(git_directory, Path::new("commondir"), &mut self.read_only_paths)?;
        let common_directory = match files::read_pointer(&pointer_file, "")? {
            Some(target) => files::resolve_path(git_directory, &target, &mut self.read_only_paths)?,
            None => git_directory.into(),
        };
        self.scripts.insert(pointer_file);
        let is_linked = common_directory != git_directory;
        let mut config = GitConfig::new(self.home);
        config.add_file(&common_directory, Path::new("config"))?;
        config.add_file(git_directory, Path::new("config.worktree"))?;
        let named_worktree = if is_linked {
            read_worktree_backlink(git_directory)?
        } else {
            get_configured_worktree(&config, git_directory)
        };
        let parent = git_directory.parent().filter(|_| git_directory.ends_with(".git"));
        let worktree =
            worktree.or(named_worktree.as_deref()).or(parent).unwrap_or(git_directory).to_owned();
        let entries: Vec<_> = config.items.iter().map(|item| item.entry.clone()).collect();
        let mut repository = Repository {
            has_granted_files: worktree != git_directory && self.writable.overlaps(&worktree),
            hash_bytes: get_hash_bytes(&entries) as u8,
            worktree: worktree.clone(),
            git_directory: git_directory.into(),
            common_directory: common_directory.clone(),
            index_version: None,
            gitlinks: Vec::new(),
        };
        read_gitlinks(&mut repository)?;
        let gitlinks = repository.gitlinks.iter().map(|gitlink| worktree.join(&gitlink.0));
        let nested_worktrees: Vec<_> = gitlinks.chain(named_worktree).collect();
        self.repositories.insert(git_directory.into(), repository);

        let hooks_paths = [self.add_config(&config)?, self.global_hooks_paths.clone()].concat();
        self.add_hooks(&common_directory, Path::new("hooks"), &worktree)?;
        for path in hooks_paths {
            // Some hooks run in the git directory.
            [&worktree, git_directory]
                .iter()
                .try_for_each(|start| self.add_hooks(start, &path, &worktree))?;
        }
        if is_linked {
            self.add_repository(&common_directory, None)?;
        }
        for linked in self.list_child_directories(git_directory, "worktrees")? {
            self.add_repository(&linked, None)?;
        }
        for directory in nested_worktrees {
            if self.writable.contains(&directory)
                && directory.canonicalize().is_ok_and(|resolved| resolved == directory)
            {
                self.scan_directory(&directory)?;
            }
        }
        self.add_submodules(git_directory, "modules", &[])
    }

    /// Adds each git directory under `parent/name`. A submodule's name can contain slashes, and a
    /// command could make any directory on the way look like a git directory.
    fn add_submodules(
        &mut self,
        parent: &Path,
        name: impl AsRef<Path>,
        skipped_names: &[&str],
    ) -> Result<()> {
        let list = parent.join(&name);
        for directory in self.list_child_directories(parent, name)? {
            if skipped_names.iter().any(|name| directory.ends_with(name)) {
                continue;
            }
            let is_git_directory = files::is_regular_file(&directory.join("config"))?;
            let is_new = !self.visited_git_directories.contains(&directory);
            match is_git_directory {
                true => self.add_repository(&directory, None)?,
                false => _ = self.mark_visited(&directory)?,
            }
            if let (true, Some(name)) =
                (is_new && directory.parent() == Some(&list), directory.file_name())
            {
                self.add_submodules(
                    &list,
                    name,
                    if is_git_directory { &GIT_DIRECTORY_NAMES } else { &[] },
                )?;
            }
        }
        Ok(())
    }

    /// Resolves each directory or symlink in `parent/name`. `parent` contains no symlink.
    fn list_child_directories(
        &mut self,
        parent: &Path,
        name: impl AsRef<Path>,
    ) -> Result<Vec<PathBuf>> {
        let entries = files::list_directory(&parent.join(&name))?;
        if entries.is_empty() {
            return Ok(Vec::new());
        }
        let list = files::resolve_path(parent, name.as_ref(), &mut self.read_only_paths)?;
        let children = entries.iter().filter(|(_, file_type)| !file_type.is_file());
        children
            .map(|(name, _)| files::resolve_path(&list, name.as_ref(), &mut self.read_only_paths))
            .collect()
    }

    /// Adds the files of `config`, and returns its `core.hooksPath` values.
    fn add_config(&mut self, config: &GitConfig) -> Result<Vec<PathBuf>> {
        self.config_files.extend(config.files.iter().cloned());
        self.read_only_paths.extend(config.symlinks.iter().cloned());
        let hooks_paths = config.list_core_paths("hookspath");
        if hooks_paths.len() > MAX_HOOKS_PATHS {
            Err(GitError::TooManyHooksPaths)
        } else {
            Ok(hooks_paths)
        }
    }

    /// Adds the hooks directory `path`, which is relative to `start`, and what its hooks run in
    /// `worktree` by convention.
    fn add_hooks(&mut self, start: &Path, path: &Path, worktree: &Path) -> Result<()> {
        let directory = self.add_script(start, path)?;
        // Each of husky's hooks runs the script of the same name in the parent directory.
        let husky_directory = directory.parent().filter(|_| directory.ends_with("_"));
        for directory in [directory.as_path()].into_iter().chain(husky_directory) {
            self.scripts.insert(directory.into());
            for (name, file_type) in files::list_directory(directory)? {
                let name = Path::new(&name);
                if file_type.is_symlink() {
                    self.add_script(directory, name)?;
                } else if name.extension().is_none() && husky_directory.is_none() {
                    self.add_hook_manager(&directory.join(name), worktree);
                }
            }
        }
        Ok(())
    }

    fn add_hook_manager(&mut self, hook: &Path, worktree: &Path) {
        let contents = files::read_file(hook, MAX_CONFIG_BYTES).ok().flatten().unwrap_or_default();
        let contents = String::from_utf8_lossy(&contents);
        let managers = HOOK_MANAGERS.iter().filter(|(marker, _)| contents.contains(marker));
        for path in managers.flat_map(|(_, paths)| *paths).map(|path| worktree.join(path)) {
            let is_directory = path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
            if is_directory { &mut self.scripts } else { &mut self.manager_configs }.insert(path);
        }
    }

    /// Adds what `path` resolves to from `start`, and returns that.
    fn add_script(&mut self, start: &Path, path: &Path) -> Result<PathBuf> {
        let resolved = files::resolve_path(start, path, &mut self.read_only_paths)?;
        self.scripts.insert(resolved.clone());
        Ok(resolved)
    }
}

fn get_configured_worktree(config: &GitConfig, git_directory: &Path) -> Option<PathBuf> {
    config.list_core_paths("worktree").pop().map(|path| normalize_lexically(git_directory, &path))
}

/// Returns the worktree that the git directory of a linked worktree names.
fn read_worktree_backlink(git_directory: &Path) -> Result<Option<PathBuf>> {
    let git_file = files::read_pointer(&git_directory.join("gitdir"), "")?;
    let git_file = git_file
        .map(|path| normalize_lexically(git_directory, &path))
        .filter(|path| path.ends_with(".git"));
    Ok(git_file.and_then(|path| path.parent().map(PathBuf::from)))
}

/// Fills in the gitlinks of `repository`, if its index can be read exactly.
fn read_gitlinks(repository: &mut Repository) -> Result<()> {
    let path = repository.git_directory.join("index");
    let Some(metadata) = path.symlink_metadata().ok().filter(|_| repository.has_granted_files)
    else {
        return Ok(());
    };
    let index = files::open_file(&path, MAX_INDEX_BYTES)?;
    if let Some(gitlinks) = index
        .and_then(|index| list_gitlinks(index, repository.hash_bytes.into()))
        .filter(|gitlinks| gitlinks.len() <= MAX_RULES)
    {
        repository.gitlinks = gitlinks.into_iter().map(WirePath).collect();
        let change_time = (metadata.ctime(), metadata.ctime_nsec());
        repository.index_version = Some(FileVersion { inode: metadata.ino(), change_time });
    }
    Ok(())
}
