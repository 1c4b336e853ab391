//! Reads a stack of layers as one tree, by the rules of overlayfs. A command may be changing the top
//! layer, so every access is relative to a descriptor and follows no symlink.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::SystemTime;

use ravelin_proto::overlay::MAX_TREE_DEPTH;
use ravelin_sys::file::read_symlink;
use ravelin_sys::tree::{Directory, READ_ACCESS};
use rustix::fs::{FileType, Mode, Stat};
use rustix::io::Errno;

/// The attribute of a directory that hides the directories below it.
pub(super) const OPAQUE_XATTR: &str = "user.overlay.opaque";

/// One directory of a stack of layers.
#[derive(Default)]
pub struct MergedDirectory {
    /// Top first.
    pub(super) sources: Vec<Source>,
    is_opaque: bool,
    /// The start of the oldest layer that hid the host's directory, or an ancestor of it.
    hidden_since: Option<SystemTime>,
    depth: usize,
}

/// The directory in one layer.
pub(super) struct Source {
    pub directory: Directory,
    /// `None` for the host's own tree.
    start_time: Option<SystemTime>,
}

/// The top entry of one name.
pub struct Entry<'a> {
    pub status: Stat,
    /// The start of the oldest layer that has an entry of this path, or that hides the host's.
    pub start_time: SystemTime,
    name: OsString,
    parent: &'a MergedDirectory,
    /// Each layer that has an entry of this name, top first, and whether that is a directory.
    occurrences: Vec<(&'a Source, bool)>,
}

impl Source {
    /// Restricts `access` to layers: the mode of a host's file is never changed.
    fn select_access(&self, access: Mode) -> Mode {
        if self.start_time.is_some() { access } else { Mode::empty() }
    }

    fn is_opaque(&self) -> bool {
        let mut value = [0; 2];
        self.start_time.is_some()
            && rustix::fs::fgetxattr(&self.directory, OPAQUE_XATTR, &mut value) == Ok(1)
            && value[0] == b'y'
    }
}

impl MergedDirectory {
    /// Adds the tree `key` of `layer` at the bottom, if the layer has it.
    pub(super) fn push_layer(
        &mut self,
        layer: impl AsFd,
        key: &str,
        start_time: SystemTime,
    ) -> io::Result<()> {
        match Directory::open(layer, key, READ_ACCESS) {
            Ok(directory) => self.sources.push(Source { directory, start_time: Some(start_time) }),
            Err(Errno::NOENT) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(())
    }

    /// Adds the host's `directory` at the bottom.
    pub(super) fn push_host(&mut self, directory: impl AsFd) -> io::Result<()> {
        let directory = Directory::open(directory, ".", Mode::empty())?;
        self.sources.push(Source { directory, start_time: None });
        Ok(())
    }

    /// Whether this directory or an ancestor hides what is below these layers.
    pub fn is_opaque(&self) -> bool {
        self.is_opaque
    }

    /// Returns the status of the top layer's directory, or `None` if no layer has the tree.
    pub fn get_status(&self) -> io::Result<Option<Stat>> {
        Ok(self.sources.first().map(|source| source.directory.status))
    }

    /// Lists the names in every layer, including those of whiteouts.
    pub fn list_names(&self) -> io::Result<BTreeSet<OsString>> {
        let mut names = BTreeSet::new();
        for source in &self.sources {
            names.extend(source.directory.list_names()?);
        }
        Ok(names)
    }

    /// Returns the top entry `name`, which may be a whiteout.
    pub fn find_entry(&self, name: &OsStr) -> io::Result<Option<Entry<'_>>> {
        let mut top_status = None;
        let mut occurrences = Vec::new();
        for source in &self.sources {
            if let Some(status) = source.directory.find_entry(name)? {
                top_status.get_or_insert(status);
                occurrences.push((source, FileType::from_raw_mode(status.st_mode).is_dir()));
            }
        }
        let start_times = occurrences.iter().filter_map(|(source, _)| source.start_time);
        let start_time = start_times.chain(self.hidden_since).min();
        Ok(top_status.map(|status| Entry {
            status,
            start_time: start_time.unwrap_or(SystemTime::UNIX_EPOCH),
            name: name.into(),
            parent: self,
            occurrences,
        }))
    }
}

impl Entry<'_> {
    /// Whether it marks the deletion of what is below.
    pub fn is_whiteout(&self) -> bool {
        self.get_file_type() == FileType::CharacterDevice && self.status.st_rdev == 0
    }

    pub fn get_file_type(&self) -> FileType {
        FileType::from_raw_mode(self.status.st_mode)
    }

    pub fn open_file(&self) -> io::Result<File> {
        let (source, _) = self.occurrences[0];
        Ok(source.directory.open_file(&self.name, source.select_access(Mode::RUSR))?)
    }

    pub fn read_link(&self) -> io::Result<PathBuf> {
        let (source, _) = self.occurrences[0];
        Ok(read_symlink(&source.directory, &self.name)?)
    }

    /// Fails below [`MAX_TREE_DEPTH`] levels.
    pub fn open_directory(&self) -> io::Result<MergedDirectory> {
        let MergedDirectory { is_opaque, hidden_since, depth, .. } = *self.parent;
        if depth >= MAX_TREE_DEPTH {
            return Err(Errno::NAMETOOLONG.into());
        }
        let mut merged =
            MergedDirectory { sources: Vec::new(), is_opaque, hidden_since, depth: depth + 1 };
        for &(parent, is_directory) in &self.occurrences {
            if is_directory {
                let access = parent.select_access(READ_ACCESS);
                let directory = Directory::open(&parent.directory, &self.name, access)?;
                merged.sources.push(Source { directory, start_time: parent.start_time });
            }
            if !is_directory || merged.sources.last().is_some_and(Source::is_opaque) {
                merged.is_opaque = true;
                merged.hidden_since = Some(self.start_time);
                break;
            }
        }
        Ok(merged)
    }
}
