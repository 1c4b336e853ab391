//! Quarantines what a command wrote to autorun files, and restores what they had before.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ravelin_proto::request::Protection;
use ravelin_sys::file::read_symlink;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};

use super::checkouts::list_unprotected_scripts;
use super::history::History;
use super::scan::DirectoryScan;
use super::workspace::Workspace;
use crate::protection::to_errno;

/// How much of the autorun files is kept in memory. Larger ones are quarantined, but not restored.
const MAX_SAVED_BYTES: usize = 64 << 20;

/// A file, or a directory that cannot be listed.
struct FileState {
    /// The autorun path that contains it.
    root: PathBuf,
    stat: Stat,
    /// Its contents, or a symlink's target.
    contents: Option<Vec<u8>>,
}

impl FileState {
    fn is_symlink(&self) -> bool {
        FileType::from_raw_mode(self.stat.st_mode) == FileType::Symlink
    }
}

#[derive(Default)]
pub struct AutorunSnapshot {
    files: BTreeMap<PathBuf, FileState>,
    directories: BTreeSet<PathBuf>,
}

impl AutorunSnapshot {
    /// `checkouts` are directories that the host's git would enter, whether or not `scan` has them.
    pub fn take(workspace: &Workspace, scan: &DirectoryScan, checkouts: &[PathBuf]) -> Self {
        Self::read_files(workspace, scan, checkouts, None)
    }

    /// Drops the files that have changed since the command started.
    pub fn retain_unchanged(mut self, workspace: &Workspace) -> Self {
        self.files.retain(|_, file| !workspace.has_changed(&file.stat));
        self
    }

    /// Whether there was a file below `directory`.
    pub fn has_file_in(&self, directory: &Path) -> bool {
        self.files.keys().any(|path| path.starts_with(directory))
    }

    /// Reads the autorun files, apart from those that have not changed since `before`.
    fn read_files(
        workspace: &Workspace,
        scan: &DirectoryScan,
        checkouts: &[PathBuf],
        before: Option<&Self>,
    ) -> Self {
        let protected = workspace.plan.request().protect.iter();
        let listed = protected.filter(|protected| match protected.protection {
            Protection::Script => workspace.is_uncovered(&protected.path),
            protection => protection == Protection::Autorun,
        });
        let scanned = scan.directories.values().flat_map(|directory| &directory.autorun_paths);
        let linked = list_unprotected_scripts(workspace, scan, checkouts);
        let previous =
            before.iter().flat_map(|before| before.files.values().map(|file| &file.root));
        let roots = BTreeSet::from_iter(
            listed.map(|protected| &protected.path).chain(scanned).chain(&linked).chain(previous),
        );
        let mut pending: Vec<_> =
            roots.into_iter().map(|root| (root.clone(), root.clone())).collect();
        let mut snapshot = Self::default();
        let mut visited = BTreeSet::new();
        let mut bytes_left = MAX_SAVED_BYTES;
        while let Some((path, root)) = pending.pop() {
            let is_new = visited.insert(path.clone()) && workspace.is_checked(&path);
            let Some(stat) = is_new.then(|| workspace.stat(&path)).flatten() else { continue };
            let previous = before.and_then(|before| before.files.get(&path));
            let get_version = |stat: &Stat| (stat.st_ino, stat.st_ctime, stat.st_ctime_nsec);
            let contents = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => match workspace.try_list_directory(&path) {
                    Ok(children) => {
                        pending
                            .extend(children.into_iter().map(|(child, _)| (child, root.clone())));
                        snapshot.directories.insert(path);
                        continue;
                    }
                    // It is quarantined as a whole.
                    Err(_) if workspace.has_changed(&stat) => None,
                    Err(_) => continue,
                },
                _ if previous.is_some_and(|previous| {
                    get_version(&previous.stat) == get_version(&stat)
                        && !workspace.has_changed(&stat)
                }) =>
                {
                    continue;
                }
                FileType::Symlink => {
                    // What an existing symlink leads to is run under its name.
                    if let (None, Ok(target)) = (before, path.canonicalize()) {
                        let is_ancestor = path.starts_with(&target);
                        pending.extend((!is_ancestor).then(|| (target.clone(), target)));
                    }
                    let target = workspace
                        .with_entry(&path, |entry| read_symlink(entry.directory, entry.name));
                    target.ok().map(|target| target.as_os_str().as_bytes().to_vec())
                }
                _ => workspace.read_file(&path, bytes_left),
            };
            bytes_left = bytes_left.saturating_sub(contents.as_ref().map_or(0, Vec::len));
            snapshot.files.insert(path, FileState { root, stat, contents });
        }
        snapshot
    }

    /// Whether the command may have given `path` the state `current`.
    fn is_changed_by_command(
        &self,
        workspace: &Workspace,
        (path, current): (&Path, &FileState),
        changed_paths: &BTreeSet<PathBuf>,
    ) -> bool {
        let previous = self.files.get(path);
        let is_same = previous.is_some_and(|previous| {
            current.contents.is_some()
                && (&previous.contents, previous.stat.st_mode)
                    == (&current.contents, current.stat.st_mode)
        });
        // Where every change by a command is recorded, the others are the host's.
        let is_changed_by_host = workspace.plan.records_changes(path)
            && !workspace.is_uncovered(path)
            && previous.iter().chain([&current]).all(|file| file.stat.st_nlink == 1)
            && !path.ancestors().any(|ancestor| changed_paths.contains(ancestor));
        !is_same && !is_changed_by_host
    }

    pub fn check_changes(
        &self,
        workspace: &Workspace,
        scan: &DirectoryScan,
        checkouts: &[PathBuf],
        history: &History,
        changed_paths: &BTreeSet<PathBuf>,
    ) {
        let Self { mut files, directories } =
            Self::read_files(workspace, scan, checkouts, Some(self));
        files.retain(|path, file| {
            self.is_changed_by_command(workspace, (path, file), changed_paths)
        });
        let [symlinks, other_files] = [true, false].map(|is_symlink| {
            let selected = files.iter().filter(move |(_, file)| file.is_symlink() == is_symlink);
            selected.filter_map(|(path, file)| Some((path.as_path(), file.contents.as_deref()?)))
        });
        let mut committed = history.find_committed_files(workspace, other_files);
        committed.extend(history.find_committed_symlinks(workspace, symlinks));
        // A directory that was only moved has the same files under other paths.
        let old_versions: BTreeSet<_> =
            self.files.iter().map(|(path, file)| describe_version(path, file)).collect();
        let mut quarantine_roots = BTreeMap::new();
        for (path, file) in &files {
            let is_moved = !workspace.has_changed(&file.stat)
                && old_versions.contains(&describe_version(path, file));
            if committed.contains(path.as_path()) || is_moved {
                continue;
            }
            let find_root = || workspace.find_quarantine_path(&file.root);
            let quarantine_root = quarantine_roots.entry(&file.root).or_insert_with(find_root);
            let relative = path.strip_prefix(&file.root).unwrap_or(path);
            let destination: PathBuf = quarantine_root.iter().chain(relative).collect();
            if !workspace.quarantine_file(path, path, &destination) {
                continue;
            }
            // Another command that has just been quarantined here may have written what was saved.
            if workspace.has_recent_quarantine(&file.root, quarantine_root) {
                self.restore_file(workspace, path, &workspace.find_quarantine_path(&destination));
            } else {
                self.restore_file(workspace, path, path);
            }
        }
        let is_emptied = |directory: &&PathBuf| {
            !self.directories.contains(*directory)
                && directory.ancestors().any(|root| quarantine_roots.contains_key(&root.to_owned()))
        };
        for directory in directories.iter().rev().filter(is_emptied) {
            let _ = workspace.with_entry(directory, |entry| {
                fs::unlinkat(entry.directory, entry.name, AtFlags::REMOVEDIR)
            });
        }
    }

    /// Creates at `destination` the file that `path` was before the command.
    fn restore_file(&self, workspace: &Workspace, path: &Path, destination: &Path) {
        let Some(file @ FileState { contents: Some(contents), .. }) = self.files.get(path) else {
            return;
        };
        let _ = workspace.with_entry(destination, |entry| match file.is_symlink() {
            true => fs::symlinkat(&contents[..], entry.directory, entry.name),
            // A file that could not be renamed has been emptied.
            false if entry.stat().is_ok_and(|stat| stat.st_size == 0) => {
                let (emptied, _) = entry.open_file(OFlags::WRONLY, Mode::empty())?;
                File::from(emptied).write_all(contents).map_err(to_errno)
            }
            false => entry.create_file(contents, file.stat.st_mode),
        });
    }
}

/// Identifies an unchanged file, with its path from the autorun name on.
fn describe_version<'a>(path: &'a Path, file: &FileState) -> (u64, i64, Option<&'a Path>) {
    let relative = file.root.parent().and_then(|parent| path.strip_prefix(parent).ok());
    (file.stat.st_ino, file.stat.st_ctime, relative)
}
