//! Walks a repository's history, and verifies the hash of each object on the way.
//!
//! A command can overwrite the files in `objects`, and git does not verify a tree or a parent commit
//! when it reads one.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use rustix::net::{SendFlags, send};
use sha1::Digest;

/// The largest commit, tag or tree that is read.
const MAX_OBJECT_BYTES: usize = 64 << 20;

/// Returns the name of the object of `object_type` that has `contents`.
pub fn hash_object(object_type: &str, contents: &[u8], hash_bytes: u8) -> String {
    let object = [format!("{object_type} {}\0", contents.len()).as_bytes(), contents].concat();
    match hash_bytes {
        32 => format!("{:x}", sha2::Sha256::digest(object)),
        _ => format!("{:x}", sha1::Sha1::digest(object)),
    }
}

enum Object {
    Tree(Vec<u8>),
    CommitOrTag(Vec<u8>),
    /// It is missing, is a blob, or does not match its name.
    Unusable,
}

pub struct ObjectReader {
    /// The standard input and output of a `git cat-file --batch`.
    socket: BufReader<UnixStream>,
    hash_bytes: u8,
}

impl ObjectReader {
    pub fn new(socket: UnixStream, hash_bytes: u8) -> Self {
        Self { socket: BufReader::new(socket), hash_bytes }
    }

    /// Returns `None` if git has exited, or the object exceeds [`MAX_OBJECT_BYTES`].
    fn read_object(&mut self, name: &str) -> Option<Object> {
        send(self.socket.get_ref(), format!("{name}\n").as_bytes(), SendFlags::NOSIGNAL).ok()?;
        let mut header = String::new();
        self.socket.read_line(&mut header).ok().filter(|byte_count| *byte_count > 0)?;
        let fields = Vec::from_iter(header.split_whitespace());
        let [_, object_type, size] = fields[..] else { return Some(Object::Unusable) };
        let size = size.parse::<usize>().ok().filter(|size| *size <= MAX_OBJECT_BYTES)?;
        // A newline follows the contents.
        let mut contents = vec![0; size + 1];
        self.socket.read_exact(&mut contents).ok()?;
        contents.pop();
        Some(match object_type {
            _ if hash_object(object_type, &contents, self.hash_bytes) != name => Object::Unusable,
            "tree" => Object::Tree(contents),
            "commit" | "tag" => Object::CommitOrTag(contents),
            _ => Object::Unusable,
        })
    }

    /// Calls `visit` with the name of each blob of `file_type` at one of the relative `paths` in the
    /// history of `tips`, nearest commits first, until it returns false.
    pub fn visit_objects(
        mut self,
        tips: &BTreeSet<&str>,
        paths: &BTreeSet<&Path>,
        file_type: FileType,
        mut visit: impl FnMut(&str) -> bool,
    ) {
        let directories =
            BTreeSet::from_iter(paths.iter().flat_map(|path| path.ancestors().skip(1)));
        // Each object name, with its path if it is a tree.
        let mut pending =
            VecDeque::from_iter(tips.iter().map(|tip| (tip.to_string(), PathBuf::new())));
        let mut visited = BTreeSet::new();
        while let Some((name, directory)) = pending.pop_front() {
            if !visited.insert((name.clone(), directory.clone())) {
                continue;
            }
            match self.read_object(&name) {
                None => return,
                Some(Object::Unusable) => {}
                Some(Object::CommitOrTag(contents)) => {
                    let text = String::from_utf8_lossy(&contents);
                    for (key, name) in text.lines().map_while(|line| line.split_once(' ')) {
                        match key {
                            "tree" => pending.push_front((name.into(), PathBuf::new())),
                            "parent" | "object" => pending.push_back((name.into(), PathBuf::new())),
                            _ => break,
                        }
                    }
                }
                Some(Object::Tree(contents)) => {
                    for (entry_type, file_name, hash) in parse_tree(&contents, self.hash_bytes) {
                        let path = directory.join(file_name);
                        let format_name =
                            || String::from_iter(hash.iter().map(|byte| format!("{byte:02x}")));
                        if entry_type.is_dir() && directories.contains(path.as_path()) {
                            pending.push_front((format_name(), path));
                        } else if entry_type == file_type
                            && paths.contains(path.as_path())
                            && !visit(&format_name())
                        {
                            return;
                        }
                    }
                }
            }
        }
    }
}

/// Returns the type, the file name and the binary object name of each entry of `tree`.
fn parse_tree(mut tree: &[u8], hash_bytes: u8) -> impl Iterator<Item = (FileType, &OsStr, &[u8])> {
    std::iter::from_fn(move || {
        let mode = std::str::from_utf8(split_field(&mut tree, b' ')?).ok()?;
        let entry_type = FileType::from_raw_mode(u32::from_str_radix(mode, 8).ok()?);
        let file_name = OsStr::from_bytes(split_field(&mut tree, 0)?);
        Some((entry_type, file_name, tree.split_off(..usize::from(hash_bytes))?))
    })
}

/// Consumes `bytes` up to and including `terminator`, and returns what precedes it.
fn split_field<'a>(bytes: &mut &'a [u8], terminator: u8) -> Option<&'a [u8]> {
    let length = bytes.iter().position(|byte| *byte == terminator)?;
    bytes.split_off(..length + 1)?.get(..length)
}
