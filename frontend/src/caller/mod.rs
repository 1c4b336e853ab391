//! The calling process's working directory, home directory and umask.

mod account;
mod passwd;
mod system_directories;

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

pub use self::account::get_directory_account;
use self::passwd::read_own_home;
pub use self::passwd::read_user_home;
use self::system_directories::is_system_directory;
use crate::{Error, Result};

pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
pub const DEFAULT_LANG: &str = "C.UTF-8";

/// The private home of a user who has none.
const FALLBACK_HOME: &str = "/home/sandbox";

pub struct CallerContext {
    /// Empty if the directory was deleted.
    pub cwd: PathBuf,
    pub home: PathBuf,
}

impl CallerContext {
    pub fn capture() -> Self {
        let is_usable = |home: &PathBuf| home.is_absolute() && home.parent().is_some();
        let home = env::var_os("HOME").map(PathBuf::from).filter(is_usable);
        let home = home.or_else(|| read_own_home().filter(is_usable));
        Self {
            cwd: env::current_dir().unwrap_or_default(),
            home: home.map_or_else(|| FALLBACK_HOME.into(), |home| home.components().collect()),
        }
    }

    /// Returns `PWD` if it differs from the working directory, and otherwise an empty path.
    pub fn get_logical_cwd(&self) -> PathBuf {
        env::var_os("PWD").map(PathBuf::from).filter(|path| *path != self.cwd).unwrap_or_default()
    }

    /// Makes `path` absolute, expanding a leading `~` to the home directory.
    pub fn resolve_path(&self, path: &Path) -> Result<PathBuf> {
        let mut components = path.components().peekable();
        let mut start = match components.peek() {
            None => return Err(Error::Invalid("a path is empty".into())),
            Some(Component::RootDir) => return Ok(components.collect()),
            Some(first) if first.as_os_str() == "~" => {
                return Ok(self.home.components().chain(components.skip(1)).collect());
            }
            Some(_) if self.cwd.is_relative() => {
                return Err(Error::Invalid(format!(
                    "cannot find {path:?}: the current directory was deleted"
                )));
            }
            Some(_) => self.cwd.clone(),
        };
        // The working directory contains no symlink, so leading `..` components resolve lexically.
        while let Some(component) =
            components.next_if(|component| !matches!(component, Component::Normal(_)))
        {
            if component == Component::ParentDir {
                start.pop();
            }
        }
        start.extend(components);
        Ok(start)
    }

    /// Returns the XDG base directory in `variable`, or else `default_path` in the home directory.
    pub fn get_xdg_directory(&self, variable: &str, default_path: &str) -> PathBuf {
        let directory = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        directory.unwrap_or_else(|| self.home.join(default_path))
    }

    /// Returns the working directory, unless it is too broad to be granted implicitly.
    pub fn get_default_workspace(&self) -> Result<PathBuf> {
        let directory = self.resolve_path(Path::new("."))?;
        let mut homes = [Some(self.home.clone()), read_own_home()].into_iter().flatten();
        let description = if directory.parent().is_none() {
            "the root of the file system"
        } else if homes.any(|home| home.canonicalize().unwrap_or(home).starts_with(&directory)) {
            "the home directory, or contains it"
        } else if is_system_directory(&directory) {
            "a system directory"
        } else {
            return Ok(directory);
        };
        Err(Error::Invalid(format!(
            "the current directory {directory:?} is {description}, so it is not taken as the workspace: \
             go to the project's directory, or grant paths with --read and --write"
        )))
    }
}

/// This process's umask, read on first use and shared between clones.
#[derive(Clone, Debug, Default)]
pub struct Umask(Arc<OnceLock<u32>>);

impl Umask {
    pub fn get(&self) -> u32 {
        *self.0.get_or_init(read_umask)
    }
}

/// Reads the umask from `/proc`, because `umask(2)` would change it for other threads.
fn read_umask() -> u32 {
    let mut start = [0; 128];
    let read = File::open("/proc/self/status").and_then(|mut status| status.read(&mut start));
    let text = String::from_utf8_lossy(&start[..read.unwrap_or(0)]);
    let digits = text.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok()).unwrap_or(0o022)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_paths_resolve_equal() {
        let caller = CallerContext { cwd: "/home/a/work".into(), home: "/home/a".into() };
        for text in ["../keys", "./../keys/", "~/keys", "/home//a/./keys/", "../../a/keys"] {
            assert_eq!(caller.resolve_path(Path::new(text)).unwrap().as_os_str(), "/home/a/keys");
        }
        assert!(caller.resolve_path(Path::new("")).is_err());
    }
}
