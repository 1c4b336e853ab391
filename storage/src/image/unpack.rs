//! Applies layer archives as the OCI specification says, and stores each difference as overlayfs
//! reads it.
//!
//! Every file belongs to the caller. Set-id bits, extended attributes and devices are dropped. An
//! opaque directory becomes one whiteout for each entry that it hides, which needs no attribute.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::EntryType;

use super::archive::normalize_member_path;
use super::cache::remove_path;
use super::error::PathContext;
use super::tree::{Attributes, Contents, Node, Usage};
use super::{ImageError, Result};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";
/// The maximum size of one entry's headers, and of the padding after the last entry.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// Headers up to this size do not count towards an image's size.
const FREE_HEADER_BYTES: u64 = 16 << 10;
const MAX_ACCOUNT_FILE_BYTES: u64 = 16 << 20;

/// The limits on all layers of one image together.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Unpacked bytes.
    pub max_size: u64,
    pub max_entry_count: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_size: 32 << 30, max_entry_count: 2_000_000 }
    }
}

/// Fails once it has read `remaining` bytes, since the `tar` crate reads headers of any size into memory.
struct BoundedReader<'a, R> {
    inner: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for BoundedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.inner.read(buffer)?;
        let remaining = self.remaining.get().checked_sub(byte_count as u64);
        self.remaining
            .set(remaining.ok_or_else(|| io::Error::other("a header is larger than 1 MiB"))?);
        Ok(byte_count)
    }
}

/// An image's tree, and the layers that store it.
pub struct ImageTree {
    root: Node,
    /// The bottom layer comes first.
    layer_paths: Vec<PathBuf>,
    pub usage: Usage,
}

impl ImageTree {
    pub fn new() -> Self {
        Self { root: Node::new_directory(), layer_paths: Vec::new(), usage: Usage::default() }
    }

    /// Adds the layer that has been unpacked at `path`.
    pub fn add_unpacked_layer(&mut self, path: PathBuf) -> Result<()> {
        self.root
            .merge_directory(&path, self.layer_paths.len(), &mut self.usage)
            .with_path(&path)?;
        self.layer_paths.push(path);
        Ok(())
    }

    /// Returns the text of the regular file at `path` in the image.
    pub fn read_text(&self, path: &str) -> Option<String> {
        let path = self.root.resolve_path(path.as_ref()).ok()?;
        let node = self
            .root
            .find_node(&path)
            .filter(|node| matches!(node.contents, Contents::File { .. }))?;
        let mut bytes = Vec::new();
        let file = File::open(self.layer_paths[node.layer_index].join(path)).ok()?;
        file.take(MAX_ACCOUNT_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into())
    }
}

/// The directory of the layer that is being written. Paths are relative to it.
struct LayerDirectory {
    path: PathBuf,
    fd: OwnedFd,
    layer_index: usize,
}

impl LayerDirectory {
    /// Opens the parent of `path`, and returns it with the last component.
    fn open_parent<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        let parent = Path::new(".").join(path.parent().ok_or(Errno::INVAL)?);
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve_flags = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok((fs::openat2(&self.fd, parent, flags, Mode::empty(), resolve_flags)?, name))
    }

    /// Creates `node` at `path`. A file gets its contents from `reader`.
    fn create_node(&self, path: &Path, node: &Node, reader: &mut dyn Read) -> io::Result<()> {
        let (parent, name) = self.open_parent(path)?;
        match &node.contents {
            // Its attributes are set once its entries are complete.
            Contents::Directory(_) => return Ok(fs::mkdirat(&parent, name, Mode::RWXU)?),
            Contents::Symlink(target) => fs::symlinkat(target, &parent, name)?,
            Contents::Fifo => fs::mknodat(&parent, name, FileType::Fifo, Mode::RUSR, 0)?,
            Contents::File { size } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(fs::openat(&parent, name, flags, Mode::RUSR)?);
                let mut writer =
                    io::BufWriter::with_capacity((*size).clamp(1, 256 << 10) as usize, file);
                if io::copy(reader, &mut writer)? != *size {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                io::Write::flush(&mut writer)?;
            }
        }
        set_attributes(&parent, name, node)
    }

    /// Removes the file or tree at `path`, if this layer stores `node`.
    fn remove_node(&self, path: &Path, node: &Node) -> io::Result<()> {
        if node.layer_index == self.layer_index {
            remove_path(&self.path.join(path))
        } else {
            Ok(())
        }
    }

    /// Removes what earlier archives than `archive_index` put in `directory`, or only at `only_name`.
    fn remove_earlier_entries(
        &self,
        path: &Path,
        directory: &mut Node,
        only_name: Option<&OsStr>,
        archive_index: usize,
    ) -> io::Result<()> {
        let children = directory.get_children_mut()?;
        let names = only_name
            .map_or_else(|| children.keys().cloned().collect(), |name| vec![name.to_owned()]);
        for name in names {
            match children.get_mut(&name) {
                Some(child) if child.archive_index < archive_index => {
                    self.remove_node(&path.join(&name), child)?;
                    children.remove(&name);
                }
                Some(child) if child.get_children().is_some() => {
                    self.remove_earlier_entries(&path.join(&name), child, None, archive_index)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Writes the whiteouts and the attributes of the directory `node` and its descendants. `lower`
    /// is what the layers below have at `path`.
    fn finish_directory(&self, path: &Path, node: &Node, lower: Option<&Node>) -> io::Result<()> {
        let Some(children) = node.get_children() else { return Ok(()) };
        let lower_children = lower.and_then(Node::get_children);
        for name in lower_children.into_iter().flat_map(|children| children.keys()) {
            if !children.contains_key(name) {
                let (parent, _) = self.open_parent(&path.join(name))?;
                fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)?;
            }
        }
        for (name, child) in
            children.iter().filter(|(_, child)| child.layer_index == self.layer_index)
        {
            self.finish_directory(
                &path.join(name),
                child,
                lower_children.and_then(|children| children.get(name)),
            )?;
        }
        if path.file_name().is_none() {
            return Ok(());
        }
        let (parent, name) = self.open_parent(path)?;
        set_attributes(&parent, name, node)
    }
}

/// The owner can always read a file and change a directory, as root could.
fn set_attributes(parent: &OwnedFd, name: &OsStr, node: &Node) -> io::Result<()> {
    let Attributes { mode, modification_time } = node.attributes;
    match node.contents {
        Contents::Symlink(_) => {}
        Contents::Directory(_) => {
            fs::chmodat(parent, name, Mode::from(mode & 0o1777 | 0o700), AtFlags::empty())?
        }
        _ => fs::chmodat(parent, name, Mode::from(mode & 0o777 | 0o400), AtFlags::empty())?,
    }
    let time = Timespec { tv_sec: modification_time, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(fs::utimensat(parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Adds one layer to an [`ImageTree`], from one or more archives.
pub struct LayerWriter<'a> {
    tree: &'a mut ImageTree,
    lower_root: Node,
    directory: LayerDirectory,
    archive_index: usize,
    limits: Limits,
}

impl<'a> LayerWriter<'a> {
    /// Creates the directory `path`, and starts the layer in it.
    pub fn new(tree: &'a mut ImageTree, path: PathBuf, limits: Limits) -> Result<Self> {
        fs::mkdir(&path, Mode::from(0o755)).with_path(&path)?;
        let fd = File::open(&path).with_path(&path)?.into();
        let layer_index = tree.layer_paths.len();
        let directory = LayerDirectory { path, fd, layer_index };
        Ok(Self {
            lower_root: tree.root.clone(),
            tree,
            directory,
            archive_index: layer_index,
            limits,
        })
    }

    fn add_usage(&mut self, size: u64, entry_count: u64) -> Result<()> {
        let usage = &mut self.tree.usage;
        usage.size = usage.size.saturating_add(size);
        usage.entry_count += entry_count;
        if usage.size > self.limits.max_size {
            Err(ImageError::TooLarge(self.limits.max_size))
        } else if usage.entry_count > self.limits.max_entry_count {
            Err(ImageError::TooManyEntries(self.limits.max_entry_count))
        } else {
            Ok(())
        }
    }

    /// Applies the uncompressed archive in `reader`, and reads it to its end.
    pub fn apply_archive(&mut self, reader: impl Read) -> Result<()> {
        let remaining = Cell::new(MAX_HEADER_BYTES);
        let mut archive = tar::Archive::new(BoundedReader { inner: reader, remaining: &remaining });
        for entry in archive.entries().map_err(ImageError::ReadLayer)? {
            let mut entry = entry.map_err(ImageError::ReadLayer)?;
            let header_bytes = MAX_HEADER_BYTES - remaining.get();
            self.add_usage(
                entry.size().saturating_add(header_bytes.saturating_sub(FREE_HEADER_BYTES)),
                1,
            )?;
            remaining.set(entry.size());
            let path = normalize_member_path(OsStr::from_bytes(&entry.path_bytes()).as_ref());
            self.apply_entry(&path, &mut entry)
                .map_err(|error| ImageError::Unpack { path, error })?;
            io::copy(&mut entry, &mut io::sink()).map_err(ImageError::ReadLayer)?;
            self.add_usage(0, 0)?;
            remaining.set(MAX_HEADER_BYTES);
        }
        io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(ImageError::ReadLayer)?;
        self.archive_index += 1;
        Ok(())
    }

    /// Resolves the symlinks of `path`, apart from its last component.
    fn resolve_entry_path(&self, path: &Path) -> io::Result<PathBuf> {
        let parent = self.tree.root.resolve_path(path.parent().ok_or(Errno::INVAL)?)?;
        Ok(parent.join(path.file_name().ok_or(Errno::INVAL)?))
    }

    fn apply_entry(&mut self, path: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let entry_type = entry.header().entry_type();
        let Some(name) = path.file_name().filter(|_| !entry_type.is_pax_global_extensions()) else {
            return Ok(());
        };
        let path = self.resolve_entry_path(path)?;
        if let Some(removed_name) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            let only_name =
                (name.as_bytes() != OPAQUE_WHITEOUT).then(|| OsStr::from_bytes(removed_name));
            return self.apply_whiteout(path.parent().ok_or(Errno::INVAL)?, only_name);
        }
        let link_target =
            PathBuf::from(OsStr::from_bytes(&entry.link_name_bytes().unwrap_or_default()));
        let contents = match entry_type {
            EntryType::Link => {
                return self.create_hard_link(&path, &normalize_member_path(&link_target));
            }
            EntryType::Char | EntryType::Block => return self.replace_node(&path, None),
            EntryType::Symlink => Contents::Symlink(link_target),
            EntryType::Fifo => Contents::Fifo,
            // Old archives mark a directory only by a trailing slash.
            _ if entry_type.is_dir() || entry.path_bytes().ends_with(b"/") => {
                Node::new_directory().contents
            }
            _ => Contents::File { size: entry.size() },
        };
        let modification_time = entry.header().mtime().unwrap_or(0) as i64;
        let attributes = Attributes { mode: entry.header().mode()?, modification_time };
        let node = Node {
            contents,
            attributes,
            archive_index: self.archive_index,
            layer_index: self.directory.layer_index,
        };
        if node.get_children().is_some()
            && self.tree.root.find_node(&path).and_then(Node::get_children).is_some()
        {
            self.enter_directory(&path)?.0.attributes = attributes;
            return Ok(());
        }
        self.replace_node(&path, Some(node.clone()))?;
        self.directory.create_node(&path, &node, entry)
    }

    /// Makes this layer store the directory `path` and its ancestors, and returns its node.
    fn enter_directory(&mut self, path: &Path) -> io::Result<(&mut Node, &LayerDirectory)> {
        let layer_index = self.directory.layer_index;
        let mut node = &mut self.tree.root;
        let mut current_path = PathBuf::new();
        for name in path {
            current_path.push(name);
            let children = node.get_children_mut()?;
            let is_stored =
                children.get(name).is_some_and(|child| child.layer_index == layer_index);
            node = children.entry(name.into()).or_insert_with(Node::new_directory);
            node.get_children().ok_or(Errno::NOTDIR)?;
            if !is_stored {
                self.directory.create_node(&current_path, node, &mut io::empty())?;
                self.tree.usage.entry_count += 1;
            }
            node.layer_index = layer_index;
            node.archive_index = self.archive_index;
        }
        Ok((node, &self.directory))
    }

    /// Removes what is at `path`, and puts `node` in the tree. The caller must create its file.
    fn replace_node(&mut self, path: &Path, node: Option<Node>) -> io::Result<()> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        let (parent, directory) = self.enter_directory(path.parent().ok_or(Errno::INVAL)?)?;
        let children = parent.get_children_mut()?;
        let replaced = match node {
            Some(node) => children.insert(name.into(), node),
            None => children.remove(name),
        };
        replaced.map_or(Ok(()), |replaced| directory.remove_node(path, &replaced))
    }

    fn apply_whiteout(&mut self, path: &Path, only_name: Option<&OsStr>) -> io::Result<()> {
        if self.tree.root.find_node(path).and_then(Node::get_children).is_none() {
            return Ok(());
        }
        let archive_index = self.archive_index;
        let (node, directory) = self.enter_directory(path)?;
        directory.remove_earlier_entries(path, node, only_name, archive_index)
    }

    fn create_hard_link(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        let target = self.resolve_entry_path(target)?;
        let mut node = self.tree.root.find_node(&target).ok_or(Errno::NOENT)?.clone();
        if node.get_children().is_some() {
            return Err(Errno::ISDIR.into());
        }
        if target == path {
            return Ok(());
        }
        if node.layer_index != self.directory.layer_index {
            // Overlayfs shows two names as one file only if they are in the same layer.
            let mut reader: Box<dyn Read> = Box::new(io::empty());
            if let Contents::File { size } = node.contents {
                self.tree.usage.size += size;
                reader =
                    Box::new(File::open(self.tree.layer_paths[node.layer_index].join(&target))?);
            }
            node.layer_index = self.directory.layer_index;
            self.replace_node(&target, Some(node.clone()))?;
            self.directory.create_node(&target, &node, &mut reader)?;
        }
        self.replace_node(path, Some(Node { archive_index: self.archive_index, ..node }))?;
        let (target_parent, target_name) = self.directory.open_parent(&target)?;
        let (parent, name) = self.directory.open_parent(path)?;
        Ok(fs::linkat(target_parent, target_name, parent, name, AtFlags::empty())?)
    }

    /// Completes the layer, writes it to disk, and only then moves it to `final_path`.
    pub fn commit(self, final_path: PathBuf) -> Result<()> {
        let LayerDirectory { path, fd, .. } = &self.directory;
        self.directory
            .finish_directory(Path::new(""), &self.tree.root, Some(&self.lower_root))
            .with_path(path)?;
        fs::syncfs(fd).with_path(path)?;
        std::fs::rename(path, &final_path).with_path(&final_path)?;
        self.tree.layer_paths.push(final_path);
        Ok(())
    }
}
