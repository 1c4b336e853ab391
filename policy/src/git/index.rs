//! Reads the entries of git's index.

use std::ffi::{CStr, OsStr};
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// The largest index that Ravelin reads: about ten million files.
pub const MAX_INDEX_BYTES: usize = 1 << 30;

const WINDOW_BYTES: usize = 32 << 10;
const HEADER_BYTES: usize = 12;
/// The size of the extension that gives the offset of the first extension.
const END_EXTENSION_BYTES: usize = 32;
const MODE_OFFSET: usize = 24;
/// The size of an entry's `stat` fields.
const STAT_BYTES: usize = 40;
const EXTENDED_FLAG: u16 = 0x4000;
const NAME_LENGTH_MASK: u16 = 0xfff;
const FILE_TYPE_MASK: u32 = 0o170000;
const GITLINK_TYPE: u32 = 0o160000;

pub struct IndexEntry<'a> {
    pub path: &'a Path,
    pub mode: u32,
    /// The offset of its 16 bits of flags in the index.
    pub flags_offset: usize,
    /// Whether it shares no prefix with the previous entry, so that git can start reading at it.
    is_self_contained: bool,
}

/// The part of an index that has been read and not consumed. A buffer for the whole index would
/// cost more in page faults than parsing it does.
struct Window<R> {
    reader: R,
    buffer: Vec<u8>,
    unconsumed: Range<usize>,
    /// The offset in the index of the first unconsumed byte.
    offset: usize,
}

impl<R: Read> Window<R> {
    fn new(reader: R) -> Self {
        Self { reader, buffer: vec![0; WINDOW_BYTES], unconsumed: 0..0, offset: 0 }
    }

    fn get_bytes(&self) -> &[u8] {
        &self.buffer[self.unconsumed.clone()]
    }

    /// Reads more bytes. Returns false at the end of the index, or if the buffer is full.
    fn refill(&mut self) -> Option<bool> {
        let kept_count = self.unconsumed.len();
        self.buffer.copy_within(self.unconsumed.clone(), 0);
        let byte_count = self.reader.read(&mut self.buffer[kept_count..]).ok()?;
        self.unconsumed = 0..kept_count + byte_count;
        Some(byte_count > 0)
    }

    /// Returns at least `count` bytes, unless the index ends first.
    fn peek(&mut self, count: usize) -> Option<&[u8]> {
        while self.unconsumed.len() < count && self.refill()? {}
        Some(self.get_bytes())
    }

    fn consume(&mut self, mut count: usize) -> Option<()> {
        self.offset += count;
        while count > self.unconsumed.len() {
            count -= std::mem::take(&mut self.unconsumed).len();
            self.refill()?.then_some(())?;
        }
        self.unconsumed.start += count;
        Some(())
    }
}

/// An entry as it is stored.
struct StoredEntry<'a> {
    mode: u32,
    flags: u16,
    /// In version 4, how many bytes at the end of the previous path `name` replaces.
    replaced_length: Option<usize>,
    name: &'a [u8],
    byte_count: usize,
}

/// Parses the entry that `bytes` starts with, if they have all of it but its padding.
fn parse_entry(bytes: &[u8], version: u32, flags_offset: usize) -> Option<StoredEntry<'_>> {
    let flags = u16::from_be_bytes(*bytes.get(flags_offset..)?.first_chunk()?);
    let mut name_offset = flags_offset + if flags & EXTENDED_FLAG == 0 { 2 } else { 4 };
    let replaced_length =
        if version == 4 { Some(read_varint(bytes, &mut name_offset)?) } else { None };
    let name = CStr::from_bytes_until_nul(bytes.get(name_offset..)?).ok()?.to_bytes();
    let end = name_offset + name.len() + 1;
    let byte_count = if version == 4 { end } else { end.next_multiple_of(8) };
    let mode = read_u32(bytes, MODE_OFFSET)?;
    Some(StoredEntry { mode, flags, replaced_length, name, byte_count })
}

/// Consumes the header and the entries in `window`, and calls `visit` with each.
fn read_entries(
    window: &mut Window<impl Read>,
    hash_bytes: usize,
    mut visit: impl FnMut(IndexEntry),
) -> Option<()> {
    let header = window.peek(HEADER_BYTES).filter(|header| header.starts_with(b"DIRC"))?;
    let version = read_u32(header, 4).filter(|version| (2..=4).contains(version))?;
    let mut entries_left = read_u32(header, 8)?;
    window.consume(HEADER_BYTES)?;
    let flags_offset = STAT_BYTES + hash_bytes;
    let mut path = Vec::new();
    while entries_left > 0 {
        let Some(entry) = parse_entry(window.get_bytes(), version, flags_offset) else {
            window.refill()?.then_some(())?;
            continue;
        };
        path.truncate(path.len().checked_sub(entry.replaced_length.unwrap_or(path.len()))?);
        path.extend_from_slice(entry.name);
        if path.len().min(NAME_LENGTH_MASK.into()) != usize::from(entry.flags & NAME_LENGTH_MASK) {
            return None;
        }
        visit(IndexEntry {
            path: OsStr::from_bytes(&path).as_ref(),
            mode: entry.mode,
            flags_offset: window.offset + flags_offset,
            is_self_contained: path.len() == entry.name.len(),
        });
        window.consume(entry.byte_count)?;
        entries_left -= 1;
    }
    Some(())
}

/// Calls `visit` with each entry of an index whose object names have `hash_bytes`.
///
/// Returns `None` if git could find other entries: the index is malformed, is split, has a table
/// of offsets, or has an entry larger than 32 KiB.
pub fn visit_entries(
    reader: impl Read,
    hash_bytes: usize,
    visit: impl FnMut(IndexEntry),
) -> Option<()> {
    let mut window = Window::new(reader);
    read_entries(&mut window, hash_bytes, visit)?;
    // Extensions follow, and then the checksum.
    loop {
        let rest = window.peek(hash_bytes + 1)?;
        if rest.len() <= hash_bytes {
            return (rest.len() == hash_bytes).then_some(());
        }
        if matches!(rest.get(..4)?, b"link" | b"IEOT" | b"EOIE") {
            return None;
        }
        let extension_bytes = 8 + read_u32(rest, 4)? as usize;
        window.consume(extension_bytes)?;
    }
}

/// Whether `path` is inside a worktree, and outside every `.git`.
pub fn is_worktree_path(path: &[u8]) -> bool {
    !path.starts_with(b"/")
        && path
            .split(|byte| *byte == b'/')
            .all(|name| name != b".." && !name.eq_ignore_ascii_case(b".git"))
}

/// Whether every entry that git can find in `index` has a path in the worktree. Git checks a path
/// when it adds an entry, but not when it reads one or writes its file.
pub fn is_safe_index(index: &[u8], hash_bytes: usize) -> bool {
    let mut window = Window::new(index);
    let mut has_safe_paths = true;
    let mut start_offsets = Vec::new();
    let entries = read_entries(&mut window, hash_bytes, |entry| {
        has_safe_paths &= is_worktree_path(entry.path.as_os_str().as_bytes());
        let offset = entry.flags_offset - STAT_BYTES - hash_bytes;
        start_offsets.push(entry.is_self_contained.then_some(offset as u32));
    });
    let body = &index[..index.len().saturating_sub(hash_bytes)];
    entries.and_then(|()| check_offset_tables(body, window.offset, &start_offsets)).is_some()
        && has_safe_paths
}

/// Checks that the offsets in the extensions of `body`, which begin at `extensions_offset`, lead to
/// the same entries as a sequential read. `start_offsets` has one item for each of those.
fn check_offset_tables(
    body: &[u8],
    extensions_offset: usize,
    start_offsets: &[Option<u32>],
) -> Option<()> {
    // Git looks for this extension at a fixed distance from the end, even inside another.
    let last = &body[body.len().saturating_sub(END_EXTENSION_BYTES)..];
    if last.starts_with(b"EOIE") && read_u32(last, 8)? as usize != extensions_offset {
        return None;
    }
    let mut extensions = body.get(extensions_offset..)?;
    while !extensions.is_empty() {
        let extension = extensions.split_off(..8 + read_u32(extensions, 4)? as usize)?;
        if extension.starts_with(b"IEOT") {
            let mut remaining = start_offsets;
            for block in extension.get(12..)?.chunks(8) {
                let entries = remaining.split_off(..read_u32(block, 4)? as usize)?;
                (*entries.first()? == read_u32(block, 0)).then_some(())?;
            }
            remaining.is_empty().then_some(())?;
        }
    }
    Some(())
}

fn read_u32(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn read_varint(index: &[u8], offset: &mut usize) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *index.get(*offset)?;
        *offset += 1;
        value += usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}

/// Returns the size of an object name in the repository whose configuration is `config`.
pub fn get_hash_bytes(config: &[super::config::Entry]) -> usize {
    let format = config.iter().rfind(|entry| entry.has_key("extensions", "objectformat"));
    if format.is_some_and(|entry| entry.value.as_deref() == Some(b"sha256")) { 32 } else { 20 }
}

/// Returns the paths of the gitlinks in `index`, or `None` if git could find others.
pub fn list_gitlinks(index: impl Read, hash_bytes: usize) -> Option<Vec<PathBuf>> {
    let mut gitlinks = Vec::new();
    visit_entries(index, hash_bytes, |entry| {
        if entry.mode & FILE_TYPE_MASK == GITLINK_TYPE {
            gitlinks.push(entry.path.to_owned());
        }
    })?;
    let is_inside_worktree = |path: &PathBuf| {
        path.components().all(|component| matches!(component, Component::Normal(_)))
    };
    gitlinks.iter().all(is_inside_worktree).then_some(gitlinks)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds an index of version 2 in which every hundredth entry is a gitlink.
    fn build_index(entry_count: u32, extension: &[u8; 4]) -> (Vec<u8>, Vec<PathBuf>) {
        let mut index = [*b"DIRC", 2_u32.to_be_bytes(), entry_count.to_be_bytes()].concat();
        let mut gitlinks = Vec::new();
        for number in 0..entry_count {
            let name = format!("{}{number}", "d".repeat(number as usize % 90));
            let mode = if number % 100 == 0 { GITLINK_TYPE } else { 0o100644 };
            let mut entry = vec![0; STAT_BYTES + 20];
            entry[MODE_OFFSET..][..4].copy_from_slice(&mode.to_be_bytes());
            entry.extend((name.len() as u16).to_be_bytes().iter().chain(name.as_bytes()));
            entry.resize((entry.len() + 1).next_multiple_of(8), 0);
            index.extend(entry);
            gitlinks.extend((mode == GITLINK_TYPE).then(|| name.into()));
        }
        index.extend([*extension, 100_000_u32.to_be_bytes()].concat());
        index.resize(index.len() + 100_000 + 20, 1);
        (index, gitlinks)
    }

    #[test]
    fn entries_and_extensions_may_span_reads() {
        let (index, gitlinks) = build_index(5000, b"TREE");
        assert_eq!(list_gitlinks(&index[..], 20), Some(gitlinks));
        visit_entries(&index[..], 20, |entry| {
            assert!(index[entry.flags_offset + 2..].starts_with(entry.path.as_os_str().as_bytes()));
        })
        .unwrap();
    }

    #[test]
    fn index_is_unsafe_if_a_path_or_an_offset_leads_elsewhere() {
        let (index, _) = build_index(100, b"TREE");
        assert!(is_safe_index(&index, 20) && !is_safe_index(&index, 32));
        let name_offset = index.windows(6).position(|bytes| bytes == b"dddddd").unwrap();
        for prefix in ["../", "/", ".GIT/", "d/../"] {
            let mut changed = index.clone();
            changed[name_offset..][..prefix.len()].copy_from_slice(prefix.as_bytes());
            assert!(!is_safe_index(&changed, 20), "{prefix}");
        }
        assert!(!is_safe_index(&build_index(100, b"IEOT").0, 20));
        let mut changed = index.clone();
        changed[index.len() - 20 - END_EXTENSION_BYTES..][..4].copy_from_slice(b"EOIE");
        assert!(!is_safe_index(&changed, 20));
    }

    #[test]
    fn truncated_or_split_index_is_rejected() {
        let (index, _) = build_index(5000, b"TREE");
        for length in [0, 11, 12, WINDOW_BYTES, index.len() - 50_000, index.len() - 1] {
            assert_eq!(list_gitlinks(&index[..length], 20), None, "length {length}");
        }
        assert_eq!(list_gitlinks(&build_index(5000, b"link").0[..], 20), None);
    }
}
