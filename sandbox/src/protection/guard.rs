//! Checks each change to a protected path, and makes those that need more than a check.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ravelin_policy::git::config::{MAX_CONFIG_BYTES, parse_config};
use ravelin_policy::git::config_keys::{ConfigViolation, check_config_change};
use ravelin_policy::git::formats::{StateFile, is_valid_head};
use ravelin_policy::git::index::get_hash_bytes;
use ravelin_policy::git::layout::COMMON_DIRECTORY_POINTER;
use ravelin_policy::protection::{ProtectionRules, WriteRule};
use ravelin_proto::denial::{Denial, Operation};
use ravelin_sys::file::open_path_no_symlinks;
use rustix::fs::{self, FileType, MemfdFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::events::{Event, EventLog};
use super::files::{DirectoryEntry, format_staged_name, is_temporary_path};
use super::pending_script::PendingScript;

/// The largest file that is checked or staged.
pub const MAX_CHECKED_BYTES: usize = 16 * MAX_CONFIG_BYTES;
/// Past this many changed paths, a whole protected directory counts as changed.
const MAX_RECORDED_PATHS: usize = 65_536;
/// How many denials a sandbox records in all.
const MAX_RECORDED_DENIALS: usize = 4096;
/// How many scripts a command may have open for writing, where there is no git filter.
const MAX_PENDING_SCRIPTS: usize = 64;
/// A lock file of this age belongs to no running git, so any command may remove it.
const STALE_LOCK_AGE: Duration = Duration::from_secs(10);

/// Who makes an allowed change.
#[derive(PartialEq)]
#[must_use]
pub enum Disposition {
    /// The caller, as it was requested.
    Proceed,
    /// The guard has.
    Done,
}

/// What is created, if it is not a regular file.
pub enum NewFile<'a> {
    Directory,
    Symlink(&'a OsStr),
    Special,
}

pub struct WriteGuard {
    rules: Arc<ProtectionRules>,
    events: Arc<EventLog>,
    /// Whether commands see a staged file in place of the original, as only the git filter can do.
    redirects_lookups: bool,
    /// The lock files that commands have created. A descriptor keeps its inode number from reuse.
    created_locks: HashMap<PathBuf, OwnedFd>,
    recorded_paths: HashSet<PathBuf>,
    denial_count: usize,
    /// Without redirected lookups: the state files that are being written, each with its directory
    /// and the contents so far.
    open_state_files: Vec<(PathBuf, StateFile, OwnedFd, OwnedFd)>,
    /// Without redirected lookups: the scripts that are being written.
    pub pending_scripts: Vec<PendingScript>,
}

impl WriteGuard {
    pub fn new(
        rules: Arc<ProtectionRules>,
        events: Arc<EventLog>,
        redirects_lookups: bool,
    ) -> Self {
        Self {
            rules,
            events,
            redirects_lookups,
            created_locks: HashMap::new(),
            recorded_paths: HashSet::new(),
            denial_count: 0,
            open_state_files: Vec::new(),
            pending_scripts: Vec::new(),
        }
    }

    /// Returns the rule for a change to `path`, and records the change if the rule requires it.
    fn begin_change(&mut self, path: &Path) -> Result<WriteRule> {
        let rule = self.rules.get_rule(path);
        if is_temporary_path(path) {
            return Ok(WriteRule::ReadOnly);
        }
        if matches!(rule, WriteRule::Recorded | WriteRule::Script | WriteRule::State(_)) {
            self.record_change(path, rule)?;
        }
        Ok(rule)
    }

    fn record_change(&mut self, mut path: &Path, rule: WriteRule) -> Result<()> {
        if rule == WriteRule::Recorded && self.recorded_paths.len() >= MAX_RECORDED_PATHS {
            path = self.rules.find_protected_path(path).map_or(path, |(protected, _)| protected);
        }
        if !self.recorded_paths.contains(path) {
            self.events.append(&Event::Changed(path.into()))?;
            self.recorded_paths.insert(path.into());
        }
        Ok(())
    }

    fn record_denial(&mut self, denial: Denial) -> Errno {
        self.denial_count += 1;
        if self.denial_count <= MAX_RECORDED_DENIALS {
            let _ = self.events.append(&Event::Denied(denial));
        }
        Errno::ACCESS
    }

    fn deny<T>(&mut self, operation: Operation, path: &Path) -> Result<T> {
        Err(self.record_denial(self.rules.describe_denial(operation, path)))
    }

    fn is_staged(&self, rule: WriteRule) -> bool {
        match rule {
            // Git only opens this one, which the broker can redirect too.
            WriteRule::State(StateFile::RebaseTodo) => true,
            WriteRule::Script | WriteRule::State(_) => self.redirects_lookups,
            _ => false,
        }
    }

    /// Returns the name of the file that commands see at `entry`.
    pub fn resolve_name(&self, entry: DirectoryEntry) -> OsString {
        let staged_name =
            self.is_staged(self.rules.get_rule(entry.path)).then(|| format_staged_name(entry.name));
        let staged_name = staged_name.filter(|name| entry.with_name(name).stat().is_ok());
        staged_name.unwrap_or_else(|| entry.name.into())
    }

    /// Returns the name of the staged copy of `entry`, which it creates if the original exists.
    fn stage_file(entry: DirectoryEntry) -> Result<OsString> {
        let staged_name = format_staged_name(entry.name);
        let staged = entry.with_name(&staged_name);
        if staged.stat().is_err() {
            match entry.read_file(MAX_CHECKED_BYTES) {
                Ok((contents, stat)) => staged.create_file(&contents, stat.st_mode)?,
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(staged_name)
    }

    /// Records the original of a script that is about to be removed, in case the command then
    /// writes one that is quarantined.
    fn save_original(&self, entry: DirectoryEntry, rule: WriteRule) -> Result<()> {
        match (rule == WriteRule::Script).then(|| entry.read_file(MAX_CHECKED_BYTES)) {
            Some(Ok((contents, stat))) => {
                self.events.append(&Event::Removed(entry.path.into(), contents, stat.st_mode))
            }
            _ => Ok(()),
        }
    }

    /// Records that the lock file `entry` is a command's own.
    fn register_lock(&mut self, entry: DirectoryEntry) -> Result<()> {
        let lock = open_path_no_symlinks(entry.directory, entry.name)?;
        self.created_locks.insert(entry.path.into(), lock);
        Ok(())
    }

    fn is_created_lock(&self, entry: DirectoryEntry) -> bool {
        let created = self.created_locks.get(entry.path).and_then(|lock| fs::fstat(lock).ok());
        created.zip(entry.stat().ok()).is_some_and(|(created, current)| {
            (created.st_dev, created.st_ino) == (current.st_dev, current.st_ino)
        })
    }

    /// Checks an `open` that can change `entry`. Returns the descriptor, if it has opened one.
    pub fn open_for_writing(
        &mut self,
        entry: DirectoryEntry,
        flags: OFlags,
        mode: Mode,
    ) -> Result<Option<OwnedFd>> {
        let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let rule = self.begin_change(entry.path)?;
        match rule {
            WriteRule::Unrestricted | WriteRule::Recorded | WriteRule::GitData => Ok(None),
            _ if self.is_staged(rule) => {
                let staged_name = Self::stage_file(entry)?;
                Ok(Some(entry.with_name(&staged_name).open_file(flags, mode)?.0))
            }
            _ if is_exclusive && entry.stat().is_ok() => Err(Errno::EXIST),
            WriteRule::LockFile if self.is_created_lock(entry) => {
                Ok(Some(entry.open_file(flags, mode)?.0))
            }
            WriteRule::LockFile if entry.stat().is_err() => {
                let (lock, _) = entry.open_file(flags | OFlags::EXCL, mode)?;
                self.register_lock(entry)?;
                Ok(Some(lock))
            }
            // A checkout removes a file, and then creates it exclusively.
            WriteRule::Script
                if is_exclusive
                    && entry.path.extension().is_none_or(|extension| extension != "lock")
                    && self.pending_scripts.len() < MAX_PENDING_SCRIPTS =>
            {
                let (script, file) = PendingScript::create(entry, flags, mode)?;
                self.pending_scripts.push(script);
                Ok(Some(file))
            }
            // Git writes what the file then has already, to a descriptor that leads nowhere.
            WriteRule::CommonDirectoryPointer if entry.stat().is_err() => {
                entry.create_file(COMMON_DIRECTORY_POINTER, mode.bits() & 0o644)?;
                fs::memfd_create(c"commondir", MemfdFlags::CLOEXEC).map(Some)
            }
            WriteRule::State(file @ (StateFile::MergeStrategy | StateFile::ApplyOptions)) => {
                let contents = fs::memfd_create(c"state", MemfdFlags::CLOEXEC)?;
                let [directory, duplicate] = [entry.directory, contents.as_fd()]
                    .map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 0));
                self.open_state_files.retain(|(path, ..)| path != entry.path);
                self.open_state_files.push((entry.path.into(), file, directory?, duplicate?));
                Ok(Some(contents))
            }
            _ if entry.stat().is_ok() => self.deny(Operation::Write, entry.path),
            _ => self.deny(Operation::Create, entry.path),
        }
    }

    /// Checks and stores each state file that has been written. Git writes one in a single call.
    pub fn flush_state_files(&mut self) {
        for state_file in std::mem::take(&mut self.open_state_files) {
            let (path, file, directory, memory_file) = &state_file;
            let mut contents = vec![0; libc::PATH_MAX as usize];
            let length = rustix::io::pread(memory_file, &mut contents[..], 0).unwrap_or(0);
            let name = path.file_name().unwrap_or_default();
            let entry = DirectoryEntry { directory: directory.as_fd(), name, path };
            let _ = match &contents[..length] {
                [] => {
                    self.open_state_files.push(state_file);
                    continue;
                }
                contents if self.rules.is_safe_state(*file, path, contents) => {
                    entry.replace_file(contents, 0o644)
                }
                _ => self.deny(Operation::Write, path),
            };
        }
    }

    pub fn check_creation(&mut self, path: &Path, new_file: NewFile) -> Result<()> {
        let is_allowed = match (self.begin_change(path)?, new_file) {
            (WriteRule::Unrestricted | WriteRule::Recorded, _) => true,
            // With this one, git finds out whether the file system has symlinks.
            (WriteRule::GitData, NewFile::Symlink(target)) => {
                let name = path.file_name().unwrap_or_default().as_bytes();
                target == "testing" && matches!(name, [b't', _, _, _, _, _, _])
            }
            (WriteRule::GitData, _) => true,
            (WriteRule::FixedDirectory | WriteRule::Script, NewFile::Directory) => true,
            // A submodule's name can end in `config` or `index`.
            (WriteRule::State(StateFile::Index), NewFile::Directory) => true,
            (WriteRule::Config { is_removable }, NewFile::Directory) => is_removable,
            _ => false,
        };
        if is_allowed { Ok(()) } else { self.deny(Operation::Create, path) }
    }

    /// Checks a hard link at `destination` to the file at `source`, which has `file_type`.
    pub fn check_link(
        &mut self,
        source: &Path,
        destination: &Path,
        file_type: FileType,
    ) -> Result<()> {
        for path in [source, destination] {
            match self.begin_change(path)? {
                WriteRule::Unrestricted | WriteRule::Recorded => {}
                WriteRule::GitData if file_type == FileType::RegularFile => {}
                _ => return self.deny(Operation::Link, path),
            }
        }
        Ok(())
    }

    /// Checks a change to the attributes of `entry`. Returns the name of the file to change.
    pub fn check_attributes(
        &mut self,
        entry: DirectoryEntry,
        changes_length: bool,
    ) -> Result<OsString> {
        let rule = self.begin_change(entry.path)?;
        let is_allowed = match rule {
            WriteRule::Unrestricted | WriteRule::Recorded | WriteRule::GitData => true,
            WriteRule::Script if entry.get_file_type() == Ok(FileType::Directory) => true,
            // Git updates the time of a shared index that is in use.
            WriteRule::State(StateFile::Index) if !changes_length => {
                return Ok(self.resolve_name(entry));
            }
            _ if self.redirects_lookups && self.is_staged(rule) => return Self::stage_file(entry),
            WriteRule::LockFile => self.is_created_lock(entry),
            // `git init` changes its mode to find out whether the file system has modes.
            WriteRule::Config { .. } => !changes_length,
            _ => false,
        };
        if is_allowed {
            Ok(entry.name.into())
        } else {
            self.deny(Operation::ChangeAttributes, entry.path)
        }
    }

    fn allows_removal(&self, entry: DirectoryEntry, rule: WriteRule) -> bool {
        let is_stale = |stat: fs::Stat| {
            let change_time = UNIX_EPOCH + Duration::from_secs(stat.st_ctime.max(0) as u64);
            SystemTime::now().duration_since(change_time).is_ok_and(|age| age > STALE_LOCK_AGE)
        };
        match rule {
            WriteRule::ReadOnly | WriteRule::FixedDirectory | WriteRule::Head => false,
            WriteRule::Config { is_removable } => is_removable,
            WriteRule::LockFile => self.is_created_lock(entry) || entry.stat().is_ok_and(is_stale),
            WriteRule::Script => entry.get_file_type() != Ok(FileType::Symlink),
            _ => true,
        }
    }

    pub fn remove(&mut self, entry: DirectoryEntry) -> Result<Disposition> {
        let rule = self.begin_change(entry.path)?;
        if !self.allows_removal(entry, rule) {
            entry.stat()?;
            return self.deny(Operation::Remove, entry.path);
        }
        self.save_original(entry, rule)?;
        self.created_locks.remove(entry.path);
        if self.is_staged(rule)
            && entry.with_name(&format_staged_name(entry.name)).remove_file().is_ok()
        {
            let _ = entry.remove_file();
            return Ok(Disposition::Done);
        }
        Ok(Disposition::Proceed)
    }

    pub fn rename(
        &mut self,
        source: DirectoryEntry,
        destination: DirectoryEntry,
        flags: RenameFlags,
    ) -> Result<Disposition> {
        let source_rule = self.begin_change(source.path)?;
        let destination_rule = self.begin_change(destination.path)?;
        let is_free = |rule| matches!(rule, WriteRule::Unrestricted | WriteRule::Recorded);
        if is_free(source_rule) && is_free(destination_rule) {
            return Ok(Disposition::Proceed);
        }
        if !(flags - RenameFlags::NOREPLACE).is_empty() {
            return Err(Errno::INVAL);
        }
        let source_name = self.resolve_name(source);
        let visible_source = source.with_name(&source_name);
        match visible_source.get_file_type()? {
            FileType::RegularFile => {}
            FileType::Directory => {
                let paths = [source.path, destination.path];
                let denied =
                    paths.into_iter().find(|path| !self.rules.allows_directory_rename(path));
                return match denied {
                    Some(path) => self.deny(Operation::Rename, path),
                    // It could bring symlinks in. `mv` copies it instead, which is checked.
                    None if is_free(source_rule) => Err(Errno::XDEV),
                    None => Ok(Disposition::Proceed),
                };
            }
            _ => return self.deny(Operation::Rename, destination.path),
        }
        let is_foreign_lock = source_rule == WriteRule::LockFile && !self.is_created_lock(source);
        if is_foreign_lock || !self.allows_removal(source, source_rule) {
            return self.deny(Operation::Rename, source.path);
        }
        if flags.contains(RenameFlags::NOREPLACE)
            && destination.with_name(&self.resolve_name(destination)).stat().is_ok()
        {
            return Err(Errno::EXIST);
        }
        self.save_original(source, source_rule)?;
        if is_free(destination_rule) || destination_rule == WriteRule::GitData {
            let DirectoryEntry { directory, name, .. } = destination;
            crate::overlay::rename_entry(source.directory, &source_name, directory, name, flags)?;
        } else {
            self.replace_checked_file(visible_source, destination, destination_rule)?;
        }
        self.created_locks.remove(source.path);
        if source_name != source.name {
            let _ = source.remove_file();
        }
        Ok(Disposition::Done)
    }

    /// Moves the contents of `source` to `destination`, if its `rule` allows them. They are copied,
    /// because the command may still have a descriptor of `source`.
    fn replace_checked_file(
        &mut self,
        source: DirectoryEntry,
        destination: DirectoryEntry,
        rule: WriteRule,
    ) -> Result<()> {
        let is_index = rule == WriteRule::State(StateFile::Index);
        // An index is large. Nothing can write a closed lock file without this guard.
        let skips_copy = is_index && self.is_created_lock(source) && source.has_no_writer();
        let (contents, stat) = source.read_file(match rule {
            WriteRule::State(file) => file.get_max_bytes(),
            WriteRule::LockFile => StateFile::Index.get_max_bytes(),
            _ => MAX_CHECKED_BYTES,
        })?;
        let is_safe = match rule {
            WriteRule::Config { .. } => self.check_config(destination, &contents).map(|()| true)?,
            WriteRule::Head => is_valid_head(&contents) && stat.st_mode & Mode::RUSR.bits() != 0,
            WriteRule::State(file) => self.rules.is_safe_state(file, destination.path, &contents),
            // During a commit, a hook's git replaces the locked index.
            WriteRule::LockFile => self.is_created_lock(destination),
            _ => false,
        };
        let staged_name = format_staged_name(destination.name);
        let staged = destination.with_name(&staged_name);
        if is_safe {
            if skips_copy {
                source.rename_to(destination)?;
            } else {
                destination.replace_file(&contents, stat.st_mode)?;
                destination.copy_modification_time(&stat)?;
                source.remove_file()?;
            }
            if self.is_staged(rule) {
                let _ = staged.remove_file();
            }
            if rule == WriteRule::LockFile { self.register_lock(destination) } else { Ok(()) }
        } else if self.is_staged(rule) && !is_index {
            source.rename_to(staged)
        } else {
            self.deny(Operation::Write, destination.path)
        }
    }

    fn check_config(&mut self, entry: DirectoryEntry, contents: &[u8]) -> Result<()> {
        if contents.len() > MAX_CONFIG_BYTES {
            return Err(Errno::FBIG);
        }
        let old_contents = match entry.read_file(MAX_CONFIG_BYTES) {
            Err(Errno::NOENT) => Vec::new(),
            result => result?.0,
        };
        let context = self.rules.get_context(entry.path.parent().unwrap_or(entry.path), None);
        // The index is checked for one size of object names.
        let read_hash_bytes = |contents| get_hash_bytes(&parse_config(contents).entries);
        let changes_hash = self.rules.find_hash_bytes(entry.path).is_some()
            && read_hash_bytes(&old_contents) != read_hash_bytes(contents);
        match check_config_change(&old_contents, contents, &context) {
            Ok(()) if changes_hash => Err(self.record_denial(
                self.rules.describe_config_denial(entry.path, "extensions.objectformat"),
            )),
            Ok(()) => Ok(()),
            Err(ConfigViolation::Malformed) => self.deny(Operation::Write, entry.path),
            Err(ConfigViolation::Key(key)) => {
                Err(self.record_denial(self.rules.describe_config_denial(entry.path, &key)))
            }
        }
    }
}
