//! Chooses the protection of each path that the scanner found, and applies the grants that lift one.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_policy::autorun::{PROJECT_NAMES, is_autorun_path};
use ravelin_policy::git::layout::get_git_rule;
use ravelin_policy::protection::WriteRule;
use ravelin_proto::request::{ProtectedPath, Protection};

use super::WritableTrees;
use super::scanner::RepositoryScanner;

pub struct ProtectedPaths(BTreeMap<PathBuf, Protection>);

/// Git writes a new configuration under this name, and then renames it.
fn get_lock_path(file: &Path) -> PathBuf {
    let mut path = file.as_os_str().to_owned();
    path.push(".lock");
    path.into()
}

impl ProtectedPaths {
    pub fn new(scanner: &RepositoryScanner, writable: &WritableTrees) -> Self {
        let mut paths = Self(BTreeMap::new());
        for git_directory in scanner.repositories.keys().filter(|path| writable.contains(path)) {
            let rule = paths.get_git_rule(&git_directory.join("config"));
            if !matches!(rule, Some(WriteRule::Config { .. })) && git_directory.is_dir() {
                paths.0.insert(git_directory.clone(), Protection::GitDirectory);
            }
        }
        let locks: Vec<_> = scanner.config_files.iter().map(|file| get_lock_path(file)).collect();
        let scripts = scanner.scripts.iter().chain(&scanner.config_files).chain(&locks);
        for path in scripts.filter(|path| writable.has_descendant(path)) {
            match paths.get_git_rule(path) {
                None => paths.add_path(path, Protection::Script),
                Some(WriteRule::GitData)
                    if paths.get_git_rule(&path.join("hook")) != Some(WriteRule::ReadOnly) =>
                {
                    paths.add_path(path, Protection::ReadOnly)
                }
                Some(_) => {}
            }
        }
        // An editor that is open on the host changes these, which only the git filter can tell apart.
        let candidates =
            writable.iter().flat_map(|grant| PROJECT_NAMES.map(|name| grant.join(name)));
        let is_directory =
            |path: &PathBuf| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        let groups: [(Vec<_>, _); 3] = [
            (scanner.git_files.iter().cloned().collect(), Protection::GitFile),
            (scanner.read_only_paths.clone(), Protection::ReadOnly),
            (
                candidates.filter(is_directory).chain(scanner.manager_configs.clone()).collect(),
                Protection::Autorun,
            ),
        ];
        for (group, protection) in groups {
            group
                .iter()
                .filter(|path| writable.has_descendant(path))
                .for_each(|path| paths.add_path(path, protection));
        }
        paths
    }

    fn add_path(&mut self, path: &Path, protection: Protection) {
        self.0.entry(path.into()).or_insert(protection);
    }

    /// Returns the innermost protected path that contains `path`.
    fn find_enclosing(&self, path: &Path) -> Option<(&PathBuf, &Protection)> {
        path.ancestors().find_map(|ancestor| self.0.get_key_value(ancestor))
    }

    /// Returns the rule for `path`, if it is in a git directory.
    fn get_git_rule(&self, path: &Path) -> Option<WriteRule> {
        let is_git_directory =
            |ancestor: &&Path| self.0.get(*ancestor) == Some(&Protection::GitDirectory);
        let relative = path.strip_prefix(path.ancestors().find(is_git_directory)?).ok()?;
        let names: Vec<_> =
            relative.iter().map(|name| name.as_bytes().to_ascii_lowercase()).collect();
        Some(get_git_rule(&names.iter().map(Vec::as_slice).collect::<Vec<_>>()))
    }

    pub fn is_read_only(&self, path: &Path) -> bool {
        self.0.get(path) == Some(&Protection::ReadOnly)
    }

    pub fn is_in_git_directory(&self, path: &Path) -> bool {
        self.get_git_rule(path).is_some()
    }

    /// Whether a grant of `path` lifts a protection.
    pub fn is_protected(&self, path: &Path) -> bool {
        match self.find_enclosing(path) {
            Some((_, Protection::GitDirectory)) => {
                let is_data = |path: &Path| {
                    matches!(
                        self.get_git_rule(path),
                        Some(WriteRule::GitData | WriteRule::FixedDirectory)
                    )
                };
                !is_data(path) || !is_data(&path.join("hook"))
            }
            Some(_) => true,
            None => {
                is_autorun_path(path) || path.ancestors().any(|ancestor| ancestor.ends_with(".git"))
            }
        }
    }

    /// Lifts the protection of `path`, of its lock file and of what it contains.
    pub fn exempt_path(&mut self, path: &Path) {
        self.0.retain(|protected, _| !protected.starts_with(path));
        self.0.extend([path.into(), get_lock_path(path)].map(|path| (path, Protection::Exempt)));
        // With both of these lifted, nothing is left to protect, and the directory can be removed.
        let is_exempt = |directory: &&Path| {
            ["config", "hooks"]
                .iter()
                .all(|name| self.0.get(&directory.join(name)) == Some(&Protection::Exempt))
        };
        if let Some(git_directory) = path.parent().filter(is_exempt) {
            self.exempt_path(git_directory);
        }
    }

    pub fn into_list(self) -> Vec<ProtectedPath> {
        self.0.into_iter().map(|(path, protection)| ProtectedPath { path, protection }).collect()
    }
}
