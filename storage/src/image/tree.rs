//! The merged tree of an image's layers, in memory. Every path in an archive is resolved here and
//! not by the kernel, so that no symlink leads out of the image.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use rustix::io::Errno;

const MAX_SYMLINKS: usize = 40;
/// How deeply directories may be nested. Operations on the tree are recursive.
const MAX_DEPTH: usize = 256;

/// A clone shares its directories until one is changed.
#[derive(Clone)]
pub struct Node {
    pub contents: Contents,
    pub attributes: Attributes,
    /// The index of the last archive with an entry at or under this node.
    pub archive_index: usize,
    /// The index of the topmost unpacked layer that has this node.
    pub layer_index: usize,
}

#[derive(Clone)]
pub enum Contents {
    Directory(Rc<BTreeMap<OsString, Node>>),
    File { size: u64 },
    Symlink(PathBuf),
    Fifo,
}

#[derive(Clone, Copy)]
pub struct Attributes {
    pub mode: u32,
    /// In seconds since 1970.
    pub modification_time: i64,
}

/// What an image's layers contain, including what higher layers hide.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub size: u64,
    pub entry_count: u64,
}

impl Node {
    /// Creates a directory for which no archive has an entry.
    pub fn new_directory() -> Self {
        Self {
            contents: Contents::Directory(Rc::default()),
            attributes: Attributes { mode: 0o755, modification_time: 0 },
            archive_index: 0,
            layer_index: 0,
        }
    }

    pub fn get_children(&self) -> Option<&BTreeMap<OsString, Node>> {
        match &self.contents {
            Contents::Directory(children) => Some(children),
            _ => None,
        }
    }

    pub fn get_children_mut(&mut self) -> io::Result<&mut BTreeMap<OsString, Node>> {
        match &mut self.contents {
            Contents::Directory(children) => Ok(Rc::make_mut(children)),
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    /// Returns the node at the relative `path`, without following symlinks.
    pub fn find_node(&self, path: &Path) -> Option<&Self> {
        path.iter().try_fold(self, |node, name| node.get_children()?.get(name))
    }

    /// Follows every symlink in `path` as if this node were the root. The result is relative, and
    /// need not exist.
    pub fn resolve_path(&self, path: &Path) -> io::Result<PathBuf> {
        let mut resolved = PathBuf::new();
        let mut remaining = path.to_owned();
        let mut symlink_count = 0;
        loop {
            let mut components = remaining.components();
            match components.next() {
                None => return Ok(resolved),
                Some(Component::Normal(name)) => resolved.push(name),
                Some(Component::ParentDir) => drop(resolved.pop()),
                Some(Component::RootDir) => resolved.clear(),
                Some(_) => {}
            }
            remaining = components.as_path().into();
            if resolved.iter().count() > MAX_DEPTH {
                return Err(Errno::NAMETOOLONG.into());
            }
            if let Some(Self { contents: Contents::Symlink(target), .. }) =
                self.find_node(&resolved)
            {
                symlink_count += 1;
                if symlink_count > MAX_SYMLINKS {
                    return Err(Errno::LOOP.into());
                }
                resolved.pop();
                remaining = target.join(remaining);
            }
        }
    }

    /// Merges `directory`, which is in the unpacked layer `layer_index`, over this node.
    pub fn merge_directory(
        &mut self,
        directory: &Path,
        layer_index: usize,
        usage: &mut Usage,
    ) -> io::Result<()> {
        let children = self.get_children_mut()?;
        // The listing is closed before the recursion, which would otherwise need many descriptors.
        let read_entry = |entry: io::Result<std::fs::DirEntry>| {
            entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))
        };
        for (name, metadata) in
            directory.read_dir()?.map(read_entry).collect::<io::Result<Vec<_>>>()?
        {
            let lower = children.remove(&name).filter(|node| node.get_children().is_some());
            let contents = match metadata.file_type() {
                file_type if file_type.is_char_device() => continue,
                file_type if file_type.is_dir() => {
                    lower.unwrap_or_else(Self::new_directory).contents
                }
                file_type if file_type.is_symlink() => {
                    Contents::Symlink(directory.join(&name).read_link()?)
                }
                file_type if file_type.is_fifo() => Contents::Fifo,
                _ => {
                    usage.size += metadata.len() / metadata.nlink().max(1);
                    Contents::File { size: metadata.len() }
                }
            };
            usage.entry_count += 1;
            let attributes =
                Attributes { mode: metadata.mode() & 0o7777, modification_time: metadata.mtime() };
            let mut node = Self { contents, attributes, archive_index: layer_index, layer_index };
            if metadata.is_dir() {
                node.merge_directory(&directory.join(&name), layer_index, usage)?;
            }
            children.insert(name, node);
        }
        Ok(())
    }
}
