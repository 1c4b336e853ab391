//! Finds the files of a toolchain, starting from its programs on the caller's `PATH`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ravelin_proto::request::{Access, PathRule};

use crate::caller::CallerContext;
use crate::platform::is_system_path;
use crate::search_path::{find_executables, is_executable_file, list_search_directories};

/// The kernel's limit on the symlinks in one path resolution.
const MAX_SYMLINKS: usize = 40;

/// Collects the read grants that a toolchain needs in addition to a sandbox's own.
pub struct GrantCollector {
    home: PathBuf,
    /// The sandbox's own write grants, resolved.
    writable_paths: Vec<PathBuf>,
    paths: Vec<PathBuf>,
}

impl GrantCollector {
    pub fn new(caller: &CallerContext, grants: &[PathRule]) -> Self {
        let writable = grants.iter().filter(|rule| rule.access == Access::Write);
        Self {
            home: caller.home.canonicalize().unwrap_or_else(|_| caller.home.clone()),
            writable_paths: writable.flat_map(|rule| rule.path.canonicalize()).collect(),
            paths: Vec::new(),
        }
    }

    pub fn into_paths(self) -> Vec<PathBuf> {
        self.paths
    }

    /// Grants `path` if it exists and the sandbox lacks it. A read grant inside a write grant would
    /// take access away, so that is skipped too.
    pub fn add_path(&mut self, path: &Path) {
        let Ok(target) = path.canonicalize() else { return };
        let is_always_visible = is_system_path(path) && is_system_path(&target);
        if path.is_absolute()
            && !is_always_visible
            && !self.home.starts_with(&target)
            && !self.is_writable(path)
            && !self.paths.iter().any(|granted| path.starts_with(granted))
        {
            self.paths.push(path.into());
        }
    }

    /// Grants each of `programs`, and the entries `installation` of the directory above its `bin`.
    pub fn add_programs(&mut self, programs: &[OsString], installation: &[String]) {
        let directories = list_search_directories();
        let names =
            Vec::from_iter(programs.iter().filter_map(|program| Path::new(program).file_name()));
        // Such as `python3.12` for `python`, and `npm-cli.js` for `npm`.
        let has_program_name = |path: &Path| {
            let file_name = path.file_name().unwrap_or_default().as_encoded_bytes();
            names.iter().any(|name| file_name.starts_with(name.as_encoded_bytes()))
        };
        let mut files = Vec::new();
        for program in programs {
            let path = PathBuf::from(program);
            let found = match path.is_absolute() {
                true => is_executable_file(&path).then_some(path),
                false => find_executables(&directories, program).next(),
            };
            // A symlink that a command left in another workspace must not select an arbitrary file.
            let has_expected_target = |path: &PathBuf| {
                path.canonicalize()
                    .is_ok_and(|target| is_system_path(&target) || has_program_name(&target))
            };
            files.extend(
                found
                    .filter(has_expected_target)
                    .iter()
                    .flat_map(|path| self.follow_symlinks(path)),
            );
        }
        for file in &files {
            self.add_installation(file, installation);
        }
        for file in &files {
            self.add_path(file);
        }
    }

    /// Returns `program` and each path that it resolves through. Returns nothing if one of them is
    /// writable, because a command may have chosen its target.
    fn follow_symlinks(&self, program: &Path) -> Vec<PathBuf> {
        let read_target = |path: &PathBuf| {
            let target = path.parent()?.join(path.read_link().ok()?);
            Some(target.parent()?.canonicalize().ok()?.join(target.file_name()?))
        };
        let chain = std::iter::successors(Some(program.to_owned()), read_target);
        let chain = Vec::from_iter(chain.take(MAX_SYMLINKS));
        if chain.iter().any(|path| self.is_writable(path)) { Vec::new() } else { chain }
    }

    fn add_installation(&mut self, program: &Path, entries: &[String]) {
        let bin_directory = program.parent().filter(|directory| directory.ends_with("bin"));
        let Some(prefix) = bin_directory.and_then(Path::parent) else { return };
        let Ok(resolved_prefix) = prefix.canonicalize() else { return };
        // These also contain the user's unrelated scripts and data.
        if self.home.starts_with(&resolved_prefix) || resolved_prefix == self.home.join(".local") {
            return;
        }
        for path in entries.iter().map(|entry| prefix.join(entry)) {
            if path.canonicalize().is_ok_and(|target| target.starts_with(&resolved_prefix)) {
                self.add_path(&path);
            }
        }
    }

    /// Whether `path`, one of its ancestors or what they resolve to is in a write grant.
    fn is_writable(&self, path: &Path) -> bool {
        let mut targets = path.ancestors().flat_map(Path::canonicalize);
        !self.writable_paths.is_empty()
            && targets.any(|target| self.writable_paths.iter().any(|tree| target.starts_with(tree)))
    }
}
