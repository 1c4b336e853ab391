//! The list of an overlay's changes, as values, as a summary and as JSON.

use std::collections::BTreeSet;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use ravelin_storage::diff::EntryType;
use ravelin_storage::diff::{Comparison, find_renames};
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::change_rules::ChangeRules;

/// The differences between an [`Overlay`](super::Overlay) and the host. It displays as a summary with
/// absolute paths, and serializes to what `ravelin overlay diff --json` prints.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Diff {
    /// Sorted by path. A directory that was added or deleted is followed by its contents.
    pub changes: Vec<Change>,
}

/// One changed path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The absolute path on the host.
    pub path: PathBuf,
    /// What has happened to it.
    pub status: ChangeStatus,
    /// The path that a renamed file had.
    pub old_path: Option<PathBuf>,
    /// Its type in the overlay or, if it is deleted, on the host.
    pub file_type: EntryType,
    /// Its permission bits on the host, unless it is added.
    pub old_mode: Option<u32>,
    /// Its permission bits in the overlay, unless it is deleted.
    pub new_mode: Option<u32>,
    /// What on the host would run the new contents.
    pub autorun: Option<Autorun>,
    /// Whether the host has changed the path too, since the overlay first did.
    pub has_conflict: bool,
    is_git_metadata: bool,
}

/// What has happened to a path.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ChangeStatus {
    /// The host does not have it.
    Added,
    /// Its contents or its type differ, and possibly its mode.
    Modified,
    /// Only the host has it.
    Deleted,
    /// It is added, and has the contents of a deleted file.
    Renamed,
    /// Only its mode differs.
    ModeChanged,
}

impl ChangeStatus {
    /// Returns its name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Modified => "modified",
            Self::Deleted => "deleted",
            Self::Renamed => "renamed",
            Self::ModeChanged => "mode-changed",
        }
    }
}

/// What runs a file on the host without being given its name.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Autorun {
    /// It is a hook, or configuration that can name a program.
    Git,
    /// An editor, a shell or an agent runs it.
    Editor,
    /// A build tool, a package manager or a CI service runs it.
    Build,
}

impl Autorun {
    /// Returns its name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Git => "git",
            Self::Editor => "editor",
            Self::Build => "build",
        }
    }
}

impl Diff {
    /// Describes the differences that `selection` marks.
    pub(super) fn new(comparison: &Comparison, rules: &ChangeRules, selection: &[bool]) -> Self {
        let differences = &comparison.differences;
        let renames = find_renames(comparison, |index| {
            let difference = &differences[index];
            selection[index] && !rules.is_git_metadata(difference) && !rules.denies_read(difference)
        });
        let rename_sources: BTreeSet<_> = renames.values().collect();
        let mut changes = Vec::new();
        for (index, difference) in differences.iter().enumerate() {
            let is_listed = selection[index] && !rename_sources.contains(&index);
            let Some(entry) = difference.new.or(difference.old).filter(|_| is_listed) else {
                continue;
            };
            let source = renames.get(&index).map(|source| &differences[*source]);
            let status = match (difference.old, difference.new) {
                _ if source.is_some() => ChangeStatus::Renamed,
                (None, _) => ChangeStatus::Added,
                (_, None) => ChangeStatus::Deleted,
                _ if difference.has_same_contents => ChangeStatus::ModeChanged,
                _ => ChangeStatus::Modified,
            };
            changes.push(Change {
                path: difference.absolute_path.clone(),
                status,
                old_path: source.map(|source| source.absolute_path.clone()),
                file_type: entry.entry_type,
                old_mode: source.unwrap_or(difference).old.map(|old| old.mode),
                new_mode: difference.new.map(|new| new.mode),
                autorun: rules.classify_autorun(difference),
                has_conflict: difference.has_conflict
                    || source.is_some_and(|source| source.has_conflict),
                is_git_metadata: rules.is_git_metadata(difference),
            });
        }
        changes.sort_by(|left, right| left.path.cmp(&right.path));
        Self { changes }
    }

    /// Returns one line for each change, which is safe to print on a terminal. Paths below
    /// `directory` are relative to it. Git's objects and references are only counted.
    pub fn format_summary(&self, directory: &Path) -> String {
        let paths =
            self.changes.iter().flat_map(|change| change.old_path.iter().chain([&change.path]));
        let parents: BTreeSet<_> = paths.filter_map(|path| path.parent()).collect();
        let mut summary = String::new();
        let mut git_metadata_count = 0;
        for change in &self.changes {
            let is_marked = change.has_conflict || change.autorun.is_some();
            let is_implied = change.file_type == EntryType::Directory
                && matches!(change.status, ChangeStatus::Added | ChangeStatus::Deleted)
                && parents.contains(change.path.as_path());
            // A deletion in a git directory may lose history.
            if change.is_git_metadata && !is_marked && change.status != ChangeStatus::Deleted {
                git_metadata_count += 1;
            } else if is_marked || !is_implied {
                summary += &change.format_line(directory);
            }
        }
        if git_metadata_count > 0 {
            summary += &format!("added or modified in git directories: {git_metadata_count}\n");
        }
        summary
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.format_summary(Path::new("")))
    }
}

/// Returns `path` relative to `directory`. It is quoted and escaped unless it is one plain word, so
/// that no name can imitate the rest of a line.
fn format_path(path: &Path, directory: &Path) -> String {
    let path = path.strip_prefix(directory).unwrap_or(path);
    let quoted = format!("{path:?}");
    match path.to_str() {
        Some("") => ".".into(),
        Some(text) if text.len() + 2 == quoted.len() && !text.contains(char::is_whitespace) => {
            text.into()
        }
        _ => quoted,
    }
}

impl Change {
    fn format_line(&self, directory: &Path) -> String {
        let mut line = format!("{:<12}  ", self.status.name());
        if let Some(old_path) = &self.old_path {
            line += &format!("{} -> ", format_path(old_path, directory));
        }
        line += &format_path(&self.path, directory);
        let mut notes = Vec::new();
        match self.file_type {
            EntryType::File => {}
            EntryType::Directory => line.push('/'),
            other => notes.push(other.name().into()),
        }
        match (self.old_mode, self.new_mode) {
            _ if self.file_type == EntryType::Symlink => {}
            (Some(old), Some(new)) if old != new => notes.push(format!("{old:04o} -> {new:04o}")),
            // A new file's mode matters if it is executable, set-uid or set-gid.
            (None, Some(new)) if self.file_type == EntryType::File && new & 0o6111 != 0 => {
                notes.push(format!("{new:04o}"))
            }
            _ => {}
        }
        notes.extend(self.autorun.map(|autorun| format!("the host runs it: {}", autorun.name())));
        notes.extend(self.has_conflict.then(|| "conflict".into()));
        if notes.is_empty() { line + "\n" } else { format!("{line}  ({})\n", notes.join(", ")) }
    }
}

impl Serialize for Change {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let format_mode = |mode: Option<u32>| mode.map(|mode| format!("{mode:04o}"));
        let mut map = serializer.serialize_map(None)?;
        for (key, path) in [("path", Some(&self.path)), ("old_path", self.old_path.as_ref())] {
            map.serialize_entry(key, &path.map(|path| path.to_string_lossy()))?;
            if let Some(path) = path.filter(|path| path.to_str().is_none()) {
                let digits = path.as_os_str().as_bytes().iter().map(|byte| format!("{byte:02x}"));
                map.serialize_entry(&format!("{key}_hex"), &String::from_iter(digits))?;
            }
        }
        map.serialize_entry("status", self.status.name())?;
        map.serialize_entry("file_type", self.file_type.name())?;
        map.serialize_entry("old_mode", &format_mode(self.old_mode))?;
        map.serialize_entry("new_mode", &format_mode(self.new_mode))?;
        map.serialize_entry("autorun", &self.autorun.map(Autorun::name))?;
        map.serialize_entry("has_conflict", &self.has_conflict)?;
        map.end()
    }
}
