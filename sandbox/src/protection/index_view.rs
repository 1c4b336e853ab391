//! Makes git pass over a tracked file that is denied, which it would otherwise fail to read.
//!
//! A command reads a copy of the index in which each such file has the `assume-unchanged` flag. The
//! flags are cleared again in an index that it writes, so the host never sees them.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use ravelin_policy::git::index::{MAX_INDEX_BYTES, visit_entries};
use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::request::Repository;
use ravelin_sys::file::open_path_no_symlinks;
use rustix::fs::{self, MemfdFlags, Stat, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use sha1::Digest;

use super::files::DirectoryEntry;

/// The bit in the first byte of an entry's flags.
const ASSUME_UNCHANGED: u8 = 0x80;

struct Index {
    contents: Vec<u8>,
    stat: Stat,
    hash_bytes: usize,
    /// The path of each denied entry, and the offset of its flags.
    denied_entries: Vec<(PathBuf, usize)>,
}

impl Index {
    fn read(
        plan: &EnforcementPlan,
        repository: &Repository,
        entry: DirectoryEntry,
    ) -> Option<Self> {
        let (contents, stat) = entry.read_file(MAX_INDEX_BYTES).ok()?;
        let hash_bytes = repository.hash_bytes.into();
        let mut denied_entries = Vec::new();
        visit_entries(&contents[..], hash_bytes, |entry| {
            let decision = plan.path_rules().evaluate_path(&repository.worktree.join(entry.path));
            if decision.restriction.is_some_and(|restriction| restriction.denies_read()) {
                denied_entries.push((entry.path.into(), entry.flags_offset));
            }
        })?;
        (!denied_entries.is_empty()).then_some(Self { contents, stat, hash_bytes, denied_entries })
    }

    fn update_checksum(&mut self) {
        let checksum_offset = self.contents.len() - self.hash_bytes;
        let (body, checksum) = self.contents.split_at_mut(checksum_offset);
        match checksum.len() {
            20 => checksum.copy_from_slice(&sha1::Sha1::digest(body)),
            32 => checksum.copy_from_slice(&sha2::Sha256::digest(body)),
            _ => {}
        }
    }

    /// Git compares the time of an index with its entries', to find those that it must read again.
    fn get_timestamps(&self) -> Timestamps {
        let time = Timespec { tv_sec: self.stat.st_mtime, tv_nsec: self.stat.st_mtime_nsec as _ };
        Timestamps { last_access: time, last_modification: time }
    }
}

/// Returns the repository whose index is at `path`.
fn find_repository<'a>(plan: &'a EnforcementPlan, path: &Path) -> Option<&'a Repository> {
    let git_directory = path
        .parent()
        .filter(|_| path.ends_with("index") && plan.path_rules().has_visible_deny())?;
    let mut repositories = plan.request().repositories.iter();
    repositories.find(|repository| repository.git_directory == git_directory)
}

/// Returns the copy that a command reads, if `path` is an index with a denied entry.
pub fn open_index_view(plan: &EnforcementPlan, path: &Path) -> Option<OwnedFd> {
    let repository = find_repository(plan, path)?;
    let directory = open_path_no_symlinks(fs::CWD, &repository.git_directory).ok()?;
    let entry = DirectoryEntry { directory: directory.as_fd(), name: path.file_name()?, path };
    let mut index = Index::read(plan, repository, entry)?;
    for (_, offset) in &index.denied_entries {
        index.contents[*offset] |= ASSUME_UNCHANGED;
    }
    index.update_checksum();
    let mut view = File::from(fs::memfd_create(c"index", MemfdFlags::CLOEXEC).ok()?);
    view.write_all(&index.contents).ok()?;
    fs::futimens(&view, &index.get_timestamps()).ok()?;
    fs::seek(&view, fs::SeekFrom::Start(0)).ok()?;
    Some(view.into())
}

/// Clears the flags that the view added, in a `source` that is about to replace `destination`.
pub fn restore_index_flags(
    plan: &EnforcementPlan,
    source: DirectoryEntry,
    destination: DirectoryEntry,
) -> Result<()> {
    let Some(repository) = find_repository(plan, destination.path) else { return Ok(()) };
    let Some(mut new) = Index::read(plan, repository, source) else { return Ok(()) };
    let mut flagged_by_user = BTreeSet::new();
    if let Some(Index { contents, denied_entries, .. }) = Index::read(plan, repository, destination)
    {
        let flagged = denied_entries
            .into_iter()
            .filter(|(_, offset)| contents[*offset] & ASSUME_UNCHANGED != 0);
        flagged_by_user.extend(flagged.map(|(path, _)| path));
    }
    for (_, offset) in new.denied_entries.iter().filter(|(path, _)| !flagged_by_user.contains(path))
    {
        new.contents[*offset] &= !ASSUME_UNCHANGED;
    }
    new.update_checksum();
    let mut file = File::from(source.open_file(fs::OFlags::WRONLY, fs::Mode::empty())?.0);
    file.write_all(&new.contents).map_err(|_| Errno::IO)?;
    fs::futimens(&file, &new.get_timestamps())
}
