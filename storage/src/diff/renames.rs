//! Pairs deleted files with added ones that have the same contents.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::io::{self, Read};

use ring::digest::{Context, Digest, SHA256};

use super::comparison::{Comparison, Difference};
use super::file_tree::Contents;

/// Returns the index of the deletion for the index of each addition that is a rename. Only the
/// differences that `is_candidate` accepts are paired, and only those of equal sizes are read.
pub fn find_renames(
    comparison: &Comparison,
    is_candidate: impl Fn(usize) -> bool,
) -> BTreeMap<usize, usize> {
    let mut added = Vec::new();
    let mut deleted = Vec::new();
    for (index, difference) in comparison.differences.iter().enumerate() {
        match (difference.old, difference.new) {
            (None, Some(new)) if new.is_file() && is_candidate(index) => {
                added.push((index, new.size))
            }
            (Some(old), None) if old.is_file() && is_candidate(index) => {
                deleted.push((index, old.size))
            }
            _ => {}
        }
    }
    let [added_sizes, deleted_sizes] =
        [&added, &deleted].map(|files| HashSet::<u64>::from_iter(files.iter().map(|file| file.1)));
    let [added, deleted] = [added, deleted].map(|files| {
        let files = files.into_iter();
        let files =
            files.filter(|(_, size)| added_sizes.contains(size) && deleted_sizes.contains(size));
        let add_digest = |(index, size)| {
            Some((index, size, hash_file(comparison, &comparison.differences[index])?))
        };
        files.filter_map(add_digest).collect::<Vec<_>>()
    });
    let mut renames = BTreeMap::new();
    let mut paired_deletions = HashSet::new();
    // Files that keep their names are paired first. Empty files are paired only then.
    for compares_names in [true, false] {
        let get_name = |index: usize| -> Option<&OsStr> {
            comparison.differences[index].path.file_name().filter(|_| compares_names)
        };
        let mut sources: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, size, digest) in deleted.iter().rev() {
            if !paired_deletions.contains(index) && (compares_names || *size > 0) {
                sources.entry((digest.as_ref(), get_name(*index))).or_default().push(*index);
            }
        }
        for (index, _, digest) in &added {
            if !renames.contains_key(index)
                && let Some(source) =
                    sources.get_mut(&(digest.as_ref(), get_name(*index))).and_then(Vec::pop)
            {
                renames.insert(*index, source);
                paired_deletions.insert(source);
            }
        }
    }
    renames
}

/// Returns `None` if the file cannot be read.
fn hash_file(comparison: &Comparison, difference: &Difference) -> Option<Digest> {
    let contents = match difference.new {
        Some(_) => comparison.open_new(difference),
        None => comparison.open_old(difference),
    };
    let Ok(Contents::File(file)) = contents else { return None };
    hash_stream(Context::new(&SHA256), file).ok()
}

/// Adds all of `input` to `context`.
pub fn hash_stream(mut context: Context, mut input: impl Read) -> io::Result<Digest> {
    let mut buffer = [0; 1 << 14];
    loop {
        match input.read(&mut buffer)? {
            0 => return Ok(context.finish()),
            length => context.update(&buffer[..length]),
        }
    }
}
