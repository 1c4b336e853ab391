//! Decides what becomes of the changes that the git filter or the broker has staged.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ravelin_policy::git::formats::StateFile;
use ravelin_policy::protection::WriteRule;
use ravelin_proto::denial::Operation;

use super::history::History;
use super::workspace::Workspace;
use crate::protection::{MAX_CHECKED_BYTES, format_staged_name};

struct StagedFile<'a> {
    path: &'a Path,
    staged_path: PathBuf,
    contents: Vec<u8>,
    mode: u32,
}

impl StagedFile<'_> {
    /// Replaces the original with a copy, since a command may still have the staged file open.
    fn publish(&self, workspace: &Workspace) {
        match workspace.with_entry(self.path, |entry| entry.replace_file(&self.contents, self.mode))
        {
            Ok(()) => self.discard(workspace),
            Err(_) => self.quarantine(workspace),
        }
    }

    fn discard(&self, workspace: &Workspace) {
        let _ = workspace.with_entry(&self.staged_path, |entry| entry.remove_file());
    }

    /// The new name starts with a dot, for scripts that run every file in a directory.
    fn quarantine(&self, workspace: &Workspace) {
        let mut hidden_name = std::ffi::OsString::from(".");
        hidden_name.push(self.path.file_name().unwrap_or_default());
        let destination = workspace.find_quarantine_path(&self.path.with_file_name(hidden_name));
        workspace.quarantine_file(self.path, &self.staged_path, &destination);
    }
}

/// Publishes or quarantines the staged file of each of `changed_paths`. A quarantine restores the
/// contents and mode in `removed_scripts`.
pub fn resolve_staged_files(
    workspace: &Workspace,
    history: &History,
    changed_paths: &BTreeSet<PathBuf>,
    removed_scripts: &BTreeMap<PathBuf, (Vec<u8>, u32)>,
) {
    let mut scripts = Vec::new();
    for path in changed_paths {
        let rule = workspace.rules().get_rule(path);
        let staged_path =
            path.with_file_name(format_staged_name(path.file_name().unwrap_or_default()));
        let max_bytes = match rule {
            WriteRule::Script => MAX_CHECKED_BYTES,
            WriteRule::State(state) => state.get_max_bytes(),
            _ => continue,
        };
        let Ok((contents, stat)) =
            workspace.with_entry(&staged_path, |entry| entry.read_file(max_bytes))
        else {
            continue;
        };
        let file = StagedFile { path, staged_path, contents, mode: stat.st_mode };
        match rule {
            WriteRule::State(state)
                if workspace.rules().is_safe_state(state, path, &file.contents) =>
            {
                file.publish(workspace);
                let _ = workspace.with_entry(path, |entry| entry.copy_modification_time(&stat));
            }
            WriteRule::State(StateFile::Index | StateFile::RerereList) => {
                file.quarantine(workspace)
            }
            // It stays staged, so that a later command can continue the operation, and the host cannot.
            WriteRule::State(_) if workspace.has_changed(&stat) => {
                let _ = workspace.with_entry(path, |entry| entry.remove_file());
                workspace.report(workspace.rules().describe_denial(Operation::Write, path));
            }
            WriteRule::State(_) => {}
            _ if removed_scripts.get(path).is_some_and(|(contents, mode)| {
                (contents, *mode) == (&file.contents, file.mode)
            }) =>
            {
                file.publish(workspace)
            }
            _ => match workspace.with_entry(path, |entry| entry.read_file(MAX_CHECKED_BYTES)) {
                Ok((contents, original))
                    if (&contents, original.st_mode) == (&file.contents, file.mode) =>
                {
                    file.discard(workspace)
                }
                _ => scripts.push(file),
            },
        }
    }
    let committed = history.find_committed_files(
        workspace,
        scripts.iter().map(|file| (file.path, &file.contents[..])),
    );
    for file in &scripts {
        if committed.contains(file.path) {
            file.publish(workspace)
        } else {
            file.quarantine(workspace);
            if let Some((contents, mode)) = removed_scripts.get(file.path) {
                let _ = workspace.with_entry(file.path, |entry| entry.create_file(contents, *mode));
            }
        }
    }
}
