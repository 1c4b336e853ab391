//! The files that the kernel knows, by node id.
//!
//! A directory's node stands for its path, so the kernel may cache its name although the host can
//! replace it. Any other node stands for one inode at its path.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};
use rustix::io::{Errno, Result};

use super::protocol::ROOT_NODE;

struct Node {
    /// `None` once it has been removed or replaced.
    path: Option<PathBuf>,
    file_type: FileType,
    /// The number of lookups that the kernel has not forgotten.
    lookup_count: u64,
    inode: u64,
}

pub struct NodeTable {
    nodes: HashMap<u64, Node>,
    ids: BTreeMap<PathBuf, u64>,
    last_id: u64,
}

impl Default for NodeTable {
    fn default() -> Self {
        Self { nodes: HashMap::new(), ids: BTreeMap::new(), last_id: ROOT_NODE }
    }
}

impl NodeTable {
    /// `ESTALE` makes the kernel look the path up again.
    pub fn get_path(&self, id: u64) -> Result<&Path> {
        self.nodes.get(&id).and_then(|node| node.path.as_deref()).ok_or(Errno::STALE)
    }

    /// Whether `stat` describes the file of the node `id`.
    pub fn is_same_file(&self, id: u64, stat: &Stat) -> bool {
        self.nodes.get(&id).is_some_and(|node| {
            node.file_type == FileType::from_raw_mode(stat.st_mode)
                && (node.file_type.is_dir() || node.inode == stat.st_ino)
        })
    }

    /// Counts a lookup of `path`, and returns the id of its node.
    pub fn add_lookup(&mut self, path: &Path, stat: &Stat) -> u64 {
        let known_id = self.ids.get(path).copied().filter(|id| self.is_same_file(*id, stat));
        let id = known_id.unwrap_or_else(|| {
            self.remove_path(path);
            self.last_id += 1;
            self.ids.insert(path.into(), self.last_id);
            self.last_id
        });
        let create_node = || Node {
            path: Some(path.into()),
            file_type: FileType::from_raw_mode(stat.st_mode),
            lookup_count: 0,
            inode: stat.st_ino,
        };
        self.nodes.entry(id).or_insert_with(create_node).lookup_count += 1;
        id
    }

    /// Records that the node `id` now has another inode, as after it was staged.
    pub fn set_inode(&mut self, id: u64, inode: u64) {
        self.nodes.entry(id).and_modify(|node| node.inode = inode);
    }

    pub fn forget_lookups(&mut self, id: u64, count: u64) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.lookup_count = node.lookup_count.saturating_sub(count);
        if node.lookup_count == 0
            && let Some(Node { path: Some(path), .. }) = self.nodes.remove(&id)
        {
            self.ids.remove(&path);
        }
    }

    pub fn remove_path(&mut self, path: &Path) {
        if let Some(id) = self.ids.remove(path) {
            self.nodes.entry(id).and_modify(|node| node.path = None);
        }
    }

    /// Moves the node at `source`, and those below it.
    pub fn rename_path(&mut self, source: &Path, destination: &Path) {
        let paths =
            self.ids.range(source.to_owned()..).map(|(path, id)| (path.strip_prefix(source), *id));
        let moved: Vec<_> =
            paths.map_while(|(relative, id)| Some((relative.ok()?.to_owned(), id))).collect();
        self.remove_path(destination);
        for (relative, id) in moved {
            let [old_path, new_path] =
                [source, destination].map(|root| root.iter().chain(&relative).collect::<PathBuf>());
            self.ids.remove(&old_path);
            self.remove_path(&new_path);
            self.ids.insert(new_path.clone(), id);
            self.nodes.entry(id).and_modify(|node| node.path = Some(new_path));
        }
    }
}
