//! Reads git's configuration files, with the files that they include.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use ravelin_policy::git::config::{Entry, MAX_CONFIG_BYTES, parse_config};

use super::{GitError, Result, files};
use crate::caller::read_user_home;

/// Git's own limit.
const MAX_INCLUDE_DEPTH: usize = 10;
pub const MAX_CONFIG_FILES: usize = 1024;

/// One entry, and what it includes if it is an include.
pub struct ConfigItem {
    pub entry: Entry,
    /// The file that has it, as git opens it.
    pub file: PathBuf,
    pub included: Vec<ConfigItem>,
}

pub struct GitConfig<'a> {
    pub home: &'a Path,
    pub items: Vec<ConfigItem>,
    /// Each file that git would read if it existed.
    pub files: Vec<PathBuf>,
    /// The symlinks that lead to them.
    pub symlinks: Vec<PathBuf>,
}

pub fn is_include(entry: &Entry) -> bool {
    entry.has_key("include", "path")
        || (entry.section(), entry.name.as_str()) == ("includeif", "path")
}

fn get_path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// Returns the directory of the user's `config`, `ignore` and `attributes`.
pub fn get_user_directory(home: &Path) -> PathBuf {
    get_path_variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("git")
}

impl<'a> GitConfig<'a> {
    pub fn new(home: &'a Path) -> Self {
        Self { home, items: Vec::new(), files: Vec::new(), symlinks: Vec::new() }
    }

    pub fn read_user_files(home: &'a Path) -> Result<Self> {
        let paths = match get_path_variable("GIT_CONFIG_GLOBAL") {
            Some(path) => vec![path],
            None => vec![get_user_directory(home).join("config"), home.join(".gitconfig")],
        };
        let mut config = Self::new(home);
        paths.iter().try_for_each(|path| config.add_file(Path::new("/"), path))?;
        Ok(config)
    }

    pub fn read_system_file(home: &'a Path) -> Result<Self> {
        let path =
            get_path_variable("GIT_CONFIG_SYSTEM").unwrap_or_else(|| "/etc/gitconfig".into());
        let mut config = Self::new(home);
        config.add_file(Path::new("/"), &path).map(|()| config)
    }

    /// Adds the file at `path`, from a `directory` that contains no symlink.
    pub fn add_file(&mut self, directory: &Path, path: &Path) -> Result<()> {
        let items = self.read_items(directory, path, 0)?;
        self.items.extend(items);
        Ok(())
    }

    fn read_items(
        &mut self,
        directory: &Path,
        path: &Path,
        depth: usize,
    ) -> Result<Vec<ConfigItem>> {
        let resolved = files::resolve_path(directory, path, &mut self.symlinks)?;
        let contents = files::read_file(&resolved, MAX_CONFIG_BYTES)?.unwrap_or_default();
        self.files.push(resolved);
        if self.files.len() > MAX_CONFIG_FILES {
            return Err(GitError::TooManyIncludes(path.into()));
        }
        let mut items = Vec::new();
        for entry in parse_config(&contents).entries {
            let target = (is_include(&entry) && depth < MAX_INCLUDE_DEPTH)
                .then(|| self.get_path_value(&entry));
            // It is relative to the name that git opened, not to what that resolves to.
            let target = target.flatten().map(|target| path.with_file_name("").join(target));
            let included =
                target.map(|target| self.read_items(directory, &target, depth + 1)).transpose()?;
            items.push(ConfigItem {
                entry,
                file: directory.join(path),
                included: included.unwrap_or_default(),
            });
        }
        Ok(items)
    }

    /// Returns the value of `entry` as git expands a path.
    pub fn get_path_value(&self, entry: &Entry) -> Option<PathBuf> {
        let value = entry.value.as_deref()?;
        let path =
            Path::new(OsStr::from_bytes(value.strip_prefix(b":(optional)").unwrap_or(value)));
        let mut components = path.components();
        let first = components.next()?;
        match (first, first.as_os_str().as_bytes()) {
            (Component::Normal(_), b"~") => Some(self.home.join(components)),
            (Component::Normal(_), [b'~', user @ ..]) => {
                Some(read_user_home(user)?.join(components))
            }
            _ => Some(path.into()),
        }
    }

    /// Lists every entry, whether or not the condition of its include holds.
    pub fn list_entries(&self) -> Vec<&Entry> {
        let mut entries = Vec::new();
        let mut pending: Vec<_> = self.items.iter().rev().collect();
        while let Some(item) = pending.pop() {
            entries.push(&item.entry);
            pending.extend(item.included.iter().rev());
        }
        entries
    }

    /// Lists every value of the path variable `core.NAME`.
    pub fn list_core_paths(&self, name: &str) -> Vec<PathBuf> {
        let entries = self.list_entries().into_iter().filter(|entry| entry.has_key("core", name));
        entries.filter_map(|entry| self.get_path_value(entry)).collect()
    }
}
