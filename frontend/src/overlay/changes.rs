//! Reviews an overlay's changes, applies them to the host, and undoes that.

use std::io::Write;
use std::path::{Path, PathBuf};

use ravelin_storage::apply::{apply_changes, undo_changes};
use ravelin_storage::diff::{ChangeError, Comparison, PatchOptions, record_baseline, write_patch};
use ravelin_storage::overlay::Tree;
use ravelin_sys::symlink::normalize_lexically;

use super::Overlay;
use super::change_rules::ChangeRules;
use super::diff::Diff;
use crate::caller::CallerContext;
use crate::{Error, ErrorCode, Result};

/// What [`Overlay::apply`] writes. The default is every change. A relative path is relative to the
/// working directory, and a directory stands for all that it contains.
#[derive(Clone, Debug, Default)]
pub struct ApplyOptions {
    /// The paths to apply. None means all.
    pub paths: Vec<PathBuf>,
    /// The paths to leave in the overlay.
    pub exclude: Vec<PathBuf>,
    /// The paths at which the rules for git's and editors' files are lifted. Denies still apply.
    pub allow: Vec<PathBuf>,
    /// Whether to overwrite what the host has changed meanwhile. An undo brings that back.
    pub force: bool,
}

impl From<ChangeError> for Error {
    fn from(error: ChangeError) -> Self {
        match error {
            ChangeError::Overlay(error) => error.into(),
            ChangeError::Conflict(paths) => Self::Conflict(paths),
            ChangeError::Output(error) => Self::Io(error),
            ChangeError::NoChange(_) | ChangeError::NothingToUndo => {
                Self::Invalid(error.to_string())
            }
            _ => Self::new_refusal(ErrorCode::SetupFailed, error.to_string()),
        }
    }
}

impl Overlay {
    /// Lists the differences between the overlay and the host's directories. It reads only what the
    /// overlay has changed, and works while a session uses the overlay.
    pub fn diff(&self) -> Result<Diff> {
        self.diff_paths(&[])
    }

    /// Like [`diff`](Self::diff), for the changes at or below `paths`. None means all.
    pub fn diff_paths(&self, paths: &[PathBuf]) -> Result<Diff> {
        let overlay = self.lock()?;
        let comparison = Comparison::new(&overlay)?;
        let selection = comparison.select_paths(&resolve_paths(paths, overlay.trees())?, &[])?;
        let rules = ChangeRules::load(&overlay, &comparison, false)?;
        Ok(Diff::new(&comparison, &rules, &selection))
    }

    /// Writes the changes at or below `paths` as a patch that `git apply` takes. None means all.
    ///
    /// The patch has regular files and symlinks, but none that is denied or in a git directory. Its
    /// paths are relative to the enclosing repository, or else to the overlay's directory. It has
    /// the files' own bytes, so escape it before it reaches a terminal.
    pub fn write_patch(&self, paths: &[PathBuf], output: &mut dyn Write) -> Result<()> {
        let overlay = self.lock()?;
        let comparison = Comparison::new(&overlay)?;
        let mut selection =
            comparison.select_paths(&resolve_paths(paths, overlay.trees())?, &[])?;
        let rules = ChangeRules::load(&overlay, &comparison, true)?;
        let mut root: Option<&Path> = None;
        let mut uses_sha256 = false;
        let trees = overlay.trees().to_vec();
        // A slow reader of the patch must not block the overlay's commands.
        drop(overlay);
        for (difference, is_selected) in comparison.differences.iter().zip(&mut selection) {
            *is_selected &= !rules.is_git_metadata(difference) && !rules.denies_read(difference);
            if *is_selected {
                let tree = &trees[difference.tree_index].path;
                let repository = rules.find_enclosing_repository(difference.tree_index, tree);
                uses_sha256 |= repository.is_some_and(|repository| repository.hash_bytes == 32);
                let top = repository.map_or(tree, |repository| &repository.worktree);
                root = root.unwrap_or(top).ancestors().find(|ancestor| top.starts_with(ancestor));
            }
        }
        let root = root.unwrap_or(Path::new("/"));
        Ok(write_patch(
            &comparison,
            &PatchOptions { selection: &selection, root, uses_sha256 },
            output,
        )?)
    }

    /// Writes changes to the host's directories, as this user, and returns them. It writes all that
    /// `options` select or none, even if the process is killed.
    ///
    /// The overlay then has only the other changes, and no snapshots until an
    /// [`undo`](Self::undo). No sandbox may be using it.
    ///
    /// It fails with [`Error::Conflict`] if the host has changed one of the paths meanwhile, and with
    /// [`Error::Refused`] if a deny or a rule for git's and editors' files forbids a change.
    ///
    /// ```no_run
    /// let overlay = ravelin::Overlay::open("task")?;
    /// if overlay.diff()?.changes.iter().all(|change| change.autorun.is_none()) {
    ///     overlay.apply(&ravelin::ApplyOptions::default())?;
    /// }
    /// # Ok::<(), ravelin::Error>(())
    /// ```
    pub fn apply(&self, options: &ApplyOptions) -> Result<Diff> {
        let mut overlay = self.lock()?;
        let lock = overlay.lock_idle()?;
        let [paths, excluded, allowed] = [&options.paths, &options.exclude, &options.allow]
            .map(|paths| resolve_paths(paths, overlay.trees()));
        let comparison = Comparison::new(&overlay)?;
        let selection = comparison.select_paths(&paths?, &excluded?)?;
        let rules = ChangeRules::load(&overlay, &comparison, true)?;
        rules.check_changes(&comparison, &selection, &allowed?)?;
        let applied = Diff::new(&comparison, &rules, &selection);
        apply_changes(&mut overlay, &lock, &comparison, &selection, options.force)?;
        self.collect_garbage_later();
        Ok(applied)
    }

    /// Reverses the last [`apply`](Self::apply). The overlay gets its changes and snapshots back, and
    /// keeps those that it has gained since.
    ///
    /// It fails with [`Error::Conflict`] if the host has changed an applied path since. With `force`,
    /// that change is lost instead.
    pub fn undo(&self, force: bool) -> Result<()> {
        let mut overlay = self.lock()?;
        let lock = overlay.lock_idle()?;
        Ok(undo_changes(&mut overlay, &lock, force)?)
    }

    /// Records what the host has at the paths that a command has just changed. Without that record,
    /// the next call makes it, so an error can be ignored.
    pub(crate) fn record_command(&self) {
        let _ = self.lock().map(|overlay| record_baseline(&overlay));
    }

    /// Lists the paths at which the overlay differs from the host.
    pub(crate) fn list_changed_paths(&self) -> Result<Vec<PathBuf>> {
        let differences = Comparison::new(&self.lock()?)?.differences;
        Ok(differences.into_iter().map(|difference| difference.absolute_path).collect())
    }
}

/// Makes `paths` absolute. It resolves the symlinks that lead to one of `trees`, and none inside.
fn resolve_paths(paths: &[PathBuf], trees: &[Tree]) -> Result<Vec<PathBuf>> {
    let caller = CallerContext::capture();
    let resolve_path = |path: &PathBuf| {
        let mut resolved = PathBuf::from("/");
        for name in caller.resolve_path(path)?.iter().skip(1) {
            let is_in_tree = trees.iter().any(|tree| resolved.starts_with(&tree.path));
            resolved = normalize_lexically(&resolved, name.as_ref());
            if !is_in_tree {
                resolved = resolved.canonicalize().unwrap_or(resolved);
            }
        }
        Ok(resolved)
    };
    paths.iter().map(resolve_path).collect()
}
