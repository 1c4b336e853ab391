//! The state of a directory tree and of the repositories in it, as comparable text.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ravelin_tests::workspace::Workspace;

/// Maps a path, or another name such as `status`, to its contents.
pub type Snapshot = BTreeMap<String, String>;

const MAX_REPORTED_KEYS: usize = 6;
const MAX_REPORTED_LINES: usize = 8;

/// Records the mode and contents of everything in `directories`, which are relative to `$TOP`.
///
/// Refs, reflogs and configuration are compared byte for byte. An index contains inode numbers and
/// a pack depends on thread timing, so those two are recorded as git lists them.
pub fn capture_tree(workspace: &Workspace, directories: &[&str]) -> Snapshot {
    let root = workspace.path("$TOP");
    let mut snapshot = Snapshot::new();
    let mut listing_script = String::from("exec 2>&1; cd $TOP\n");
    let mut pending: Vec<_> = directories.iter().map(|name| root.join(name)).collect();
    while let Some(path) = pending.pop() {
        let name = path.strip_prefix(&root).unwrap().display().to_string();
        let metadata = path.symlink_metadata().unwrap();
        let mut contents = Vec::new();
        if metadata.is_dir() {
            let mut children: Vec<PathBuf> =
                path.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
            children.sort();
            if is_git_directory(&path) {
                children.retain(|child| !child.ends_with("index") && !child.ends_with("objects"));
                listing_script += &build_listing_script(&name);
            }
            pending.extend(children);
        } else if metadata.is_symlink() {
            contents = path.read_link().unwrap().into_os_string().into_encoded_bytes();
        } else if metadata.is_file() {
            contents = fs::read(&path).unwrap();
        }
        let contents =
            String::from_utf8(contents).unwrap_or_else(|error| hex::encode(error.as_bytes()));
        snapshot
            .insert(name, format!("mode {:o} uid {}\n{contents}", metadata.mode(), metadata.uid()));
    }
    let listing = workspace.run_unsandboxed(&listing_script);
    snapshot.insert("(indexes and objects)".into(), listing.assert_success().stdout.clone());
    snapshot
}

fn is_git_directory(path: &Path) -> bool {
    path.join("HEAD").is_file()
        && ["objects", "commondir"].iter().any(|name| path.join(name).exists())
}

fn build_listing_script(git_directory: &str) -> String {
    let git = format!("git --git-dir '{git_directory}' --work-tree . -c core.fsmonitor=false");
    format!(
        "echo '{git_directory}'
        {git} ls-files --stage -v --sparse || echo status $?
        {git} cat-file --batch-all-objects --batch-check || echo status $?\n"
    )
}

/// Describes how `actual` differs from `expected`. Returns `None` if they are equal.
pub fn describe_difference(expected: &Snapshot, actual: &Snapshot) -> Option<String> {
    let keys = expected.keys().chain(actual.keys().filter(|key| !expected.contains_key(*key)));
    let descriptions: Vec<_> = keys
        .filter(|key| expected.get(*key) != actual.get(*key))
        .map(|key| match (expected.get(key), actual.get(key)) {
            (Some(expected), Some(actual)) => format!("  {key}:\n{}", diff_lines(expected, actual)),
            (Some(_), None) => format!("  {key}: missing\n"),
            (None, _) => format!("  {key}: unexpected\n"),
        })
        .collect();
    let omitted_count = descriptions.len().saturating_sub(MAX_REPORTED_KEYS);
    let mut description = descriptions[..descriptions.len() - omitted_count].concat();
    if omitted_count > 0 {
        description += &format!("  and {omitted_count} more\n");
    }
    (!description.is_empty()).then_some(description)
}

/// Formats the lines between the common prefix and the common suffix of two texts.
fn diff_lines(expected: &str, actual: &str) -> String {
    let [mut expected, mut actual] =
        [expected, actual].map(|text| Vec::from_iter(text.split('\n')));
    while !expected.is_empty() && expected.last() == actual.last() {
        expected.pop();
        actual.pop();
    }
    let prefix_length =
        expected.iter().zip(&actual).take_while(|(left, right)| left == right).count();
    let mut diff = String::new();
    for (sign, lines) in [('-', expected), ('+', actual)] {
        for line in lines[prefix_length..].iter().take(MAX_REPORTED_LINES) {
            diff += &format!("    {sign} {line:.300}\n");
        }
    }
    diff
}
