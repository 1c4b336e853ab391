//! Access to the write grants for the check, whatever modes the command has set.

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ravelin_policy::host::is_normalized_absolute;
use ravelin_policy::plan::EnforcementPlan;
use ravelin_policy::protection::ProtectionRules;
use ravelin_proto::denial::{Denial, DenialCause, Operation};
use ravelin_proto::limits::MAX_DENIALS;
use ravelin_proto::request::Access;
use ravelin_sys::file::{format_proc_fd_path, open_path_no_symlinks};
use rustix::fs::{self, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};
use rustix::time::Timespec;

use super::ProtectionState;
use crate::git_filter::get_device_number;
use crate::protection::{BackingTree, DirectoryEntry, MAX_CHECKED_BYTES, list_directory, to_errno};

/// What a quarantined file's name gains.
pub const QUARANTINE_SUFFIX: &str = ".quarantined";

/// Each mode that is restored takes a descriptor until then. Any others stay widened.
const MAX_RESTORED_MODES: usize = 256;

pub struct Workspace<'a> {
    pub plan: &'a EnforcementPlan,
    pub state: &'a ProtectionState,
    pub tree: Arc<BackingTree>,
    start_time: Timespec,
    /// The files whose modes were widened, with the modes to restore.
    widened_modes: RefCell<Vec<(OwnedFd, Mode)>>,
    denials: RefCell<Vec<Denial>>,
}

impl<'a> Workspace<'a> {
    pub fn new(
        plan: &'a EnforcementPlan,
        state: &'a ProtectionState,
        start_time: Timespec,
    ) -> Self {
        Self {
            plan,
            state,
            tree: select_covered_roots(state),
            start_time,
            widened_modes: RefCell::default(),
            denials: RefCell::default(),
        }
    }

    /// Whether the plan has the git filter serve `path`, but it no longer does.
    pub fn is_uncovered(&self, path: &Path) -> bool {
        self.plan.protection().is_filtered(path)
            && !path.ancestors().any(|ancestor| self.tree.roots.contains_key(ancestor))
    }

    pub fn rules(&self) -> &'a ProtectionRules {
        &self.plan.protection().rules
    }

    /// Whether a command can write `path`, and no grant exempts it from the check.
    pub fn is_checked(&self, path: &Path) -> bool {
        // The path may come from the request, and the rules match only its one normal form.
        let is_normalized = is_normalized_absolute(path)
            && PathBuf::from_iter(path.components()).as_os_str() == path.as_os_str();
        let decision = self.plan.path_rules().evaluate_path(path);
        is_normalized
            && decision.grant.is_some_and(|(_, access)| access == Access::Write)
            && (decision.restriction.is_none() || !self.plan.enforces_restrictions())
            && self.plan.filesystem().is_granted(path)
            && !self.rules().is_exempt(path)
    }

    /// Whether a file with this change time may have changed since the command started.
    pub fn is_recent(&self, seconds: i64, nanoseconds: i64) -> bool {
        (seconds, nanoseconds) >= (self.start_time.tv_sec, self.start_time.tv_nsec)
    }

    pub fn has_changed(&self, stat: &Stat) -> bool {
        self.is_recent(stat.st_ctime, stat.st_ctime_nsec as i64)
    }

    /// Runs `operate`. If a mode denies it, gives the owner access to `path` and its ancestors for
    /// the time of the check, and runs it again. A lack of resources is reported.
    pub fn with_access<T>(&self, path: &Path, operate: impl Fn() -> Result<T>) -> Result<T> {
        let mut result = operate();
        if matches!(result, Err(Errno::ACCESS)) {
            self.widen_modes(path);
            result = operate();
        }
        if let Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::IO) = result {
            self.report_unchecked(path);
        }
        result
    }

    fn widen_modes(&self, path: &Path) {
        // The directories above a grant belong to the command too, unless they are the host's.
        let has_private_root = self.plan.backend().has_mounts();
        let ancestors = path
            .ancestors()
            .take_while(|ancestor| has_private_root || self.rules().is_writable(ancestor));
        for ancestor in ancestors.collect::<Vec<_>>().into_iter().rev() {
            let Ok(file) = self.tree.open_path(ancestor) else { break };
            let Ok(stat) = fs::fstat(&file) else { break };
            let mode = Mode::from_raw_mode(stat.st_mode);
            let is_directory = FileType::from_raw_mode(stat.st_mode).is_dir();
            let required = if is_directory { Mode::RWXU } else { Mode::RUSR };
            // `/proc` is unreachable until the root can be searched.
            let reference = match ancestor.parent() {
                Some(_) => format_proc_fd_path(file.as_fd()),
                None => "/".into(),
            };
            let mut widened_modes = self.widened_modes.borrow_mut();
            if !mode.contains(required)
                && fs::chmod(reference, mode | required).is_ok()
                && self.rules().is_writable(ancestor)
                && widened_modes.len() < MAX_RESTORED_MODES
            {
                widened_modes.push((file, mode));
            }
        }
    }

    pub fn with_entry<T>(
        &self,
        path: &Path,
        operate: impl Fn(DirectoryEntry) -> Result<T>,
    ) -> Result<T> {
        self.with_access(path, || self.tree.with_entry(path, &operate))
    }

    pub fn stat(&self, path: &Path) -> Option<Stat> {
        self.with_entry(path, |entry| entry.stat()).ok()
    }

    pub fn read_file(&self, path: &Path, max_bytes: usize) -> Option<Vec<u8>> {
        self.with_entry(path, |entry| entry.read_file(max_bytes)).ok().map(|(contents, _)| contents)
    }

    /// Like [`Self::try_list_directory`], but reports a failure and returns no entry.
    pub fn list_directory(&self, directory: &Path) -> Vec<(PathBuf, FileType)> {
        let report = |errno: &Errno| self.report_unlisted(directory, *errno);
        self.try_list_directory(directory).inspect_err(report).unwrap_or_default()
    }

    /// Returns the path and type of each entry of `directory`.
    pub fn try_list_directory(&self, directory: &Path) -> Result<Vec<(PathBuf, FileType)>> {
        let list = || list_directory(self.tree.open_path(directory)?.as_fd());
        let entries = self.with_access(directory, list)?.into_iter();
        let describe_entry = |(name, _, file_type)| {
            let path = directory.join(name);
            let file_type = match file_type {
                FileType::Unknown => FileType::from_raw_mode(self.stat(&path)?.st_mode),
                file_type => file_type,
            };
            Some((path, file_type))
        };
        Ok(entries.filter_map(describe_entry).collect())
    }

    /// Returns an unused path beside `path`, for its quarantined contents.
    pub fn find_quarantine_path(&self, path: &Path) -> PathBuf {
        list_quarantine_paths(path)
            .find(|candidate| self.stat(candidate).is_none())
            .unwrap_or_default()
    }

    /// Whether anything of `path` was quarantined since the command started, other than at `own_path`.
    pub fn has_recent_quarantine(&self, path: &Path, own_path: &Path) -> bool {
        let mut earlier = list_quarantine_paths(path).take_while(|candidate| candidate != own_path);
        earlier.any(|candidate| self.stat(&candidate).is_some_and(|stat| self.has_changed(&stat)))
    }

    /// Renames `source` to `destination`, and creates the directories that this needs.
    pub fn move_file(&self, source: &Path, destination: &Path) -> Result<()> {
        let missing =
            destination.ancestors().skip(1).take_while(|directory| self.stat(directory).is_none());
        for directory in missing.collect::<Vec<_>>().into_iter().rev() {
            let create =
                |entry: DirectoryEntry| fs::mkdirat(entry.directory, entry.name, Mode::RWXU);
            self.with_entry(directory, create)?;
        }
        self.with_entry(source, |source| {
            self.with_entry(destination, |destination| source.rename_to(destination))
        })
    }

    /// Moves the contents of `path`, which are at `source`, to `destination`, and reports that.
    /// Returns whether `source` is now absent or empty.
    pub fn quarantine_file(&self, path: &Path, source: &Path, destination: &Path) -> bool {
        if !self.is_checked(path) {
            return false;
        }
        let find_short_path = |directory: &Path| {
            let inode = self.stat(source).map_or(0, |stat| stat.st_ino);
            self.find_quarantine_path(&directory.join(format!(".{inode}")))
        };
        let try_move =
            |destination: PathBuf| self.move_file(source, &destination).map(|()| destination);
        let try_copy =
            |destination: PathBuf| self.move_contents(source, &destination).map(|()| destination);
        let directories =
            || source.ancestors().skip(1).filter(|path| self.rules().is_writable(path));
        // A name can be too long for the suffix, a disk too full for a new directory, and a
        // directory another user's.
        let saved_path = try_move(destination.into())
            .ok()
            .or_else(|| directories().find_map(|path| try_move(find_short_path(path)).ok()))
            .or_else(|| directories().find_map(|path| try_copy(find_short_path(path)).ok()));
        if saved_path.is_some() || self.revoke_access(source).is_ok() {
            self.report(self.rules().describe_quarantine(path, saved_path.as_deref()));
        } else if self.stat(source).is_some() {
            self.report_unchecked(path);
        }
        saved_path.is_some()
    }

    /// Copies the regular file `source` to `destination`, and empties it.
    fn move_contents(&self, source: &Path, destination: &Path) -> Result<()> {
        let (file, _) =
            self.with_entry(source, |entry| entry.open_file(OFlags::WRONLY, Mode::empty()))?;
        let (contents, _) = self.with_entry(source, |entry| entry.read_file(MAX_CHECKED_BYTES))?;
        self.with_entry(destination, |entry| entry.create_file(&contents, 0o600))?;
        fs::ftruncate(file, 0)
    }

    /// Sets the mode of `path` to 0, so that nothing reads or runs it.
    fn revoke_access(&self, path: &Path) -> Result<()> {
        let file =
            self.with_entry(path, |entry| open_path_no_symlinks(entry.directory, entry.name))?;
        // Its mode may have been widened, and is restored in this order.
        self.widened_modes.borrow_mut().push((file.try_clone().map_err(to_errno)?, Mode::empty()));
        fs::chmod(format_proc_fd_path(file.as_fd()), Mode::empty())
    }

    /// Reports that `directory` could not be listed, if the command may have changed it.
    pub fn report_unlisted(&self, directory: &Path, errno: Errno) {
        if !matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
            && self.stat(directory).is_some_and(|stat| self.has_changed(&stat))
        {
            self.report_unchecked(directory);
        }
    }

    fn report_unchecked(&self, path: &Path) {
        let target = path.to_string_lossy().into_owned();
        self.report(Denial { operation: Operation::Write, target, cause: DenialCause::Unchecked });
    }

    pub fn report(&self, denial: Denial) {
        let mut denials = self.denials.borrow_mut();
        if denials.contains(&denial) {
            return;
        }
        // No number of other denials may hide this one.
        let index = if denial.cause == DenialCause::Unchecked { 0 } else { denials.len() };
        denials.insert(index, denial);
        denials.truncate(MAX_DENIALS);
    }

    pub fn take_denials(&self) -> Vec<Denial> {
        self.denials.take()
    }
}

impl Drop for Workspace<'_> {
    fn drop(&mut self) {
        for (file, mode) in self.widened_modes.take() {
            let _ = fs::chmod(format_proc_fd_path(file.as_fd()), mode);
        }
    }
}

/// Lists the paths that the quarantined contents of `path` can have, in the order of their use.
fn list_quarantine_paths(path: &Path) -> impl Iterator<Item = PathBuf> {
    (1_u64..).map(move |number| {
        let mut name = OsString::from(path);
        name.push(QUARANTINE_SUFFIX);
        name.push(if number == 1 { String::new() } else { format!("-{number}") });
        name.into()
    })
}

/// Whether `path` leads to the git filter.
pub fn is_on_filter(state: &ProtectionState, path: &Path) -> bool {
    state.filter_device.is_some_and(|filter_device| {
        let file = open_path_no_symlinks(fs::CWD, path);
        file.and_then(|file| get_device_number(file.as_fd())) == Ok(filter_device)
    })
}

/// Returns the backing files of the directories that the filter still covers. A mount is detached if
/// the host removes its directory, and moves if a directory above it is renamed.
fn select_covered_roots(state: &ProtectionState) -> Arc<BackingTree> {
    let roots = state.tree.roots.iter().filter(|(path, _)| is_on_filter(state, path));
    let roots: Vec<_> = roots.collect();
    if roots.len() == state.tree.roots.len() {
        return state.tree.clone();
    }
    let duplicates =
        roots.into_iter().filter_map(|(path, fd)| Some((path.clone(), fd.try_clone().ok()?)));
    Arc::new(BackingTree { roots: duplicates.collect() })
}
