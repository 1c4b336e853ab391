//! Opens files of an overlay's layers by path.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustix::fs::FileType;

use super::file_tree::Contents;
use crate::overlay::{Entry, MergedDirectory};

/// Keeps the directories of the last path open, since paths are visited in order.
pub struct LayerCursor {
    root: MergedDirectory,
    ancestors: Vec<(OsString, MergedDirectory)>,
}

impl LayerCursor {
    pub fn new(root: MergedDirectory) -> Self {
        Self { root, ancestors: Vec::new() }
    }

    fn find_entry(&self, name: &std::ffi::OsStr) -> io::Result<Entry<'_>> {
        let directory = self.ancestors.last().map_or(&self.root, |(_, directory)| directory);
        directory.find_entry(name)?.ok_or(ErrorKind::NotFound.into())
    }

    pub fn open_contents(&mut self, path: &Path) -> io::Result<Contents> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::IsADirectory)?;
        let pairs = self.ancestors.iter().zip(parent);
        let shared_count = pairs.take_while(|((open, _), name)| open == name).count();
        self.ancestors.truncate(shared_count);
        for name in parent.iter().skip(shared_count) {
            let directory = self.find_entry(name)?.open_directory()?;
            self.ancestors.push((name.into(), directory));
        }
        open_entry_contents(&self.find_entry(name)?)
    }
}

pub fn open_entry_contents(entry: &Entry) -> io::Result<Contents> {
    match entry.get_file_type() {
        FileType::RegularFile => entry.open_file().map(Contents::File),
        FileType::Symlink => entry.read_link().map(Contents::Symlink),
        _ => Ok(Contents::None),
    }
}
