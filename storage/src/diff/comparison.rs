//! Lists the differences between an overlay and the host's trees. It reads only the overlay's
//! layers, and the host's entries that they cover.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::baseline::{Baseline, Lookup, TreeBaseline};
use super::file_tree::{Contents, FileTree};
use super::layer_cursor::{LayerCursor, open_entry_contents};
use super::record_file::get_record_directory;
use super::restorations::Restorations;
use super::status::{Status, Time, create_time_barrier};
use super::{ChangeError, Context, Result};
use crate::overlay::{Entry, MergedDirectory, Overlay};

const COMPARISON_BLOCK_BYTES: u64 = 1 << 16;

/// One path at which the overlay differs from the host.
#[derive(Clone)]
pub struct Difference {
    /// The index of its tree in the overlay's list.
    pub tree_index: usize,
    pub absolute_path: PathBuf,
    /// Relative to the tree.
    pub(crate) path: PathBuf,
    /// The host's entry.
    pub old: Option<Status>,
    /// The overlay's entry.
    pub new: Option<Status>,
    /// Whether only the mode differs.
    pub has_same_contents: bool,
    /// Whether the host has changed the path since the overlay covered it.
    pub has_conflict: bool,
    pub(crate) start_time: Time,
}

impl Difference {
    /// Whether both sides have a directory, so that its entries are compared one by one.
    pub(crate) fn keeps_directory(&self) -> bool {
        [self.old, self.new].iter().all(|side| side.is_some_and(|status| status.is_directory()))
    }
}

pub(crate) struct ComparedTree {
    pub key: String,
    pub host: FileTree,
    cursor: RefCell<LayerCursor>,
    /// The directories of the layers, each with the mode that it has after a full apply.
    pub directories: BTreeMap<PathBuf, Status>,
    /// The unchanged files that have hard links in a layer, by their device and inode there.
    pub unchanged_links: HashMap<(u64, u64), PathBuf>,
}

pub struct Comparison {
    /// Sorted by tree and by path, so that a directory comes just before its descendants.
    pub differences: Vec<Difference>,
    pub(crate) trees: Vec<ComparedTree>,
    pub(crate) baseline: Baseline,
    /// When the comparison started.
    pub(crate) time: Time,
}

impl Comparison {
    pub fn new(overlay: &Overlay) -> Result<Self> {
        let time = create_time_barrier(&get_record_directory(overlay));
        let baseline = Baseline::load(overlay)?;
        let restorations = Restorations::new(overlay);
        let mut differences = Vec::new();
        let mut trees = Vec::new();
        for (tree_index, tree) in overlay.trees().iter().enumerate() {
            let root = overlay.open_changes(tree)?;
            let mut walker = Walker {
                tree_index,
                host: FileTree::open_host(tree)?,
                baseline: &baseline.0[&tree.key],
                restorations: &restorations,
                differences: &mut differences,
                directories: BTreeMap::new(),
                unchanged_links: HashMap::new(),
            };
            let path = Path::new("");
            if let Some(stat) = root.get_status().context_path(&tree.path)? {
                walker.compare_directory(
                    &root,
                    path,
                    walker.host.get_status(path)?,
                    stat.into(),
                )?;
            }
            let Walker { host, directories, unchanged_links, .. } = walker;
            let cursor = RefCell::new(LayerCursor::new(root));
            trees.push(ComparedTree {
                key: tree.key.clone(),
                host,
                cursor,
                directories,
                unchanged_links,
            });
        }
        differences.sort_by(|left, right| {
            (left.tree_index, &left.path).cmp(&(right.tree_index, &right.path))
        });
        Ok(Self { differences, trees, baseline, time })
    }

    pub(crate) fn open_old(&self, difference: &Difference) -> Result<Contents> {
        let host = &self.trees[difference.tree_index].host;
        difference.old.map_or(Ok(Contents::None), |old| host.open_contents(&difference.path, &old))
    }

    pub(crate) fn open_new(&self, difference: &Difference) -> Result<Contents> {
        if difference.new.is_none_or(|new| new.is_directory()) {
            return Ok(Contents::None);
        }
        let mut cursor = self.trees[difference.tree_index].cursor.borrow_mut();
        cursor.open_contents(&difference.path).context_path(&difference.absolute_path)
    }

    /// Returns the host's contents or symlink target, or `None` if that exceeds `max_bytes`.
    pub fn read_old(&self, difference: &Difference, max_bytes: usize) -> Result<Option<Vec<u8>>> {
        read_contents(self.open_old(difference)?, max_bytes).context_path(&difference.absolute_path)
    }

    /// Returns the overlay's contents or symlink target, or `None` if that exceeds `max_bytes`.
    pub fn read_new(&self, difference: &Difference, max_bytes: usize) -> Result<Option<Vec<u8>>> {
        read_contents(self.open_new(difference)?, max_bytes).context_path(&difference.absolute_path)
    }

    /// Marks the differences at or below `included` and not at or below `excluded`, which are
    /// absolute. An empty `included` means all.
    ///
    /// It also marks the new directories that those need, and does not mark the removal of a
    /// directory in which something stays.
    pub fn select_paths(&self, included: &[PathBuf], excluded: &[PathBuf]) -> Result<Vec<bool>> {
        let is_below = |difference: &Difference, paths: &[PathBuf]| {
            paths.iter().any(|path| difference.absolute_path.starts_with(path))
        };
        for path in included {
            if !self.differences.iter().any(|difference| difference.absolute_path.starts_with(path))
            {
                return Err(ChangeError::NoChange(path.clone()));
            }
        }
        let mut selection = Vec::with_capacity(self.differences.len());
        let mut ancestors: Vec<usize> = Vec::new();
        for (index, difference) in self.differences.iter().enumerate() {
            ancestors.retain(|ancestor| {
                difference.absolute_path.starts_with(&self.differences[*ancestor].absolute_path)
            });
            let is_selected = (included.is_empty() || is_below(difference, included))
                && !is_below(difference, excluded);
            for ancestor in &ancestors {
                if is_selected == difference.new.is_some() {
                    selection[*ancestor] = is_selected;
                }
            }
            selection.push(is_selected);
            ancestors.extend((!difference.keeps_directory()).then_some(index));
        }
        Ok(selection)
    }
}

fn read_contents(contents: Contents, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    match contents {
        Contents::File(file) => _ = file.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?,
        Contents::Symlink(target) => bytes = target.into_os_string().into_vec(),
        Contents::None => {}
    }
    Ok((bytes.len() <= max_bytes).then_some(bytes))
}

fn are_files_equal(files: [File; 2]) -> io::Result<bool> {
    let mut blocks = [(); 2].map(|()| Vec::with_capacity(COMPARISON_BLOCK_BYTES as usize));
    loop {
        for (file, block) in files.iter().zip(&mut blocks) {
            block.clear();
            file.take(COMPARISON_BLOCK_BYTES).read_to_end(block)?;
        }
        if blocks[0] != blocks[1] || blocks[0].is_empty() {
            return Ok(blocks[0] == blocks[1]);
        }
    }
}

struct Walker<'a> {
    tree_index: usize,
    host: FileTree,
    baseline: &'a TreeBaseline,
    restorations: &'a Restorations,
    differences: &'a mut Vec<Difference>,
    directories: BTreeMap<PathBuf, Status>,
    unchanged_links: HashMap<(u64, u64), PathBuf>,
}

impl Walker<'_> {
    fn compare_directory(
        &mut self,
        directory: &MergedDirectory,
        path: &Path,
        old: Option<Status>,
        mut new: Status,
    ) -> Result<()> {
        let host_directory = old.filter(Status::is_directory);
        // A directory that was copied only to hold a change does not revert the host's new mode.
        if let (Some(old), Lookup::Exact(record)) = (host_directory, self.baseline.look_up(path))
            && record.host.is_some_and(|host| host.is_directory() && host.mode == new.mode)
        {
            new.mode = old.mode;
        }
        if host_directory.is_none_or(|old| old.mode != new.mode) {
            self.add_difference(path, old, Some(new), host_directory.is_some())?;
        }
        self.directories.insert(path.into(), new);
        let mut names = self.host.add_context(path, directory.list_names())?;
        if host_directory.is_some() && directory.is_opaque() {
            names.extend(self.host.list_directory(path)?.into_iter().map(|(name, _)| name));
        }
        for name in names {
            let path = path.join(&name);
            let old = if host_directory.is_some() { self.host.get_status(&path)? } else { None };
            match self.host.add_context(&path, directory.find_entry(&name))? {
                Some(entry) if !entry.is_whiteout() => self.compare_entry(&entry, &path, old)?,
                // A running command has just removed it from the layer.
                None if !directory.is_opaque() => {}
                _ if old.is_some() => self.add_difference(&path, old, None, false)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn compare_entry(&mut self, entry: &Entry, path: &Path, old: Option<Status>) -> Result<()> {
        let new = Status::from(entry.status);
        if new.is_directory() {
            let directory = self.host.add_context(path, entry.open_directory())?;
            return self.compare_directory(&directory, path, old, new);
        }
        let has_same_contents = match old {
            Some(old) if (old.entry_type, old.size) == (new.entry_type, new.size) => {
                self.has_same_contents(entry, path, &old)?
            }
            _ => false,
        };
        if !has_same_contents || old.is_some_and(|old| old.mode != new.mode) {
            return self.add_difference(path, old, Some(new), has_same_contents);
        }
        if new.has_other_links {
            self.unchanged_links.insert((new.device, new.inode), path.into());
        }
        Ok(())
    }

    fn has_same_contents(&self, entry: &Entry, path: &Path, old: &Status) -> Result<bool> {
        let old_contents = match self.host.open_contents(path, old) {
            Err(error) if error.has_kind(ErrorKind::PermissionDenied) => return Ok(false),
            contents => contents?,
        };
        match (old_contents, self.host.add_context(path, open_entry_contents(entry))?) {
            (Contents::File(old), Contents::File(new)) => {
                self.host.add_context(path, are_files_equal([old, new]))
            }
            (Contents::Symlink(old), Contents::Symlink(new)) => {
                Ok(old.as_os_str() == new.as_os_str())
            }
            _ => Ok(true),
        }
    }

    /// Adds the difference at `path`, and the deletion of what a replaced directory contains.
    fn add_difference(
        &mut self,
        path: &Path,
        old: Option<Status>,
        new: Option<Status>,
        has_same_contents: bool,
    ) -> Result<()> {
        let mut sides = vec![(path.to_owned(), old, new)];
        if let Some(old) = old.filter(|old| old.is_directory() && !has_same_contents) {
            let descendants = self.host.list_subtree(path, old, false)?.into_iter().skip(1);
            sides.extend(descendants.map(|(path, status)| (path, Some(status), None)));
        }
        for (path, old, new) in sides {
            let lookup = self.baseline.look_up(&path);
            let mut difference = Difference {
                tree_index: self.tree_index,
                absolute_path: self.host.get_absolute_path(&path),
                start_time: lookup.get_start_time(),
                has_conflict: false,
                path,
                old,
                new,
                has_same_contents,
            };
            difference.has_conflict = self.has_conflict(&difference, &lookup)?;
            self.differences.push(difference);
        }
        Ok(())
    }

    fn has_conflict(&self, difference: &Difference, lookup: &Lookup) -> Result<bool> {
        let path = &difference.absolute_path;
        let has_changed = |path: &Path, status: &Status, time| {
            self.restorations.has_changed(path, status.change_time, time)
        };
        Ok(match (lookup, &difference.old) {
            (Lookup::Exact(record), _) if record.has_conflict => true,
            (Lookup::Exact(record), current) => match (&record.host, current) {
                (None, None) => false,
                (Some(recorded), Some(current)) if recorded.entry_type == current.entry_type => {
                    if difference.keeps_directory() {
                        recorded.mode != current.mode
                    } else if current.is_directory() {
                        let time = record.descendant_start_time.unwrap_or(record.start_time);
                        has_changed(path, current, time)
                    } else {
                        // A change to another hard link also sets the change time.
                        let is_linked = recorded.has_other_links || current.has_other_links;
                        let is_same = current.is_same_version(recorded)
                            && (is_linked || current.change_time == recorded.change_time)
                            && !has_changed(path, recorded, record.start_time);
                        !is_same
                            && !self.restorations.is_restored(
                                path,
                                current.change_time,
                                record.start_time,
                            )
                    }
                }
                _ => true,
            },
            (Lookup::Descendant { had_directory: false, .. } | Lookup::Missing, old) => {
                old.is_some()
            }
            (Lookup::Descendant { start_time, .. }, Some(current)) => {
                current.is_changed_after(*start_time) && has_changed(path, current, *start_time)
            }
            // The host may have deleted it, if the host has changed its directory.
            (Lookup::Descendant { start_time, .. }, None) => {
                let parent = difference.path.parent().unwrap_or(&difference.path);
                self.host.get_status(parent)?.is_some_and(|status| {
                    status.is_directory()
                        && has_changed(&self.host.get_absolute_path(parent), &status, *start_time)
                })
            }
        })
    }
}
