//! Checks of the files that record work in progress, which the host's git resumes.

use super::config::{MAX_CONFIG_BYTES, parse_config};
use super::index::{MAX_INDEX_BYTES, is_safe_index, is_worktree_path};

/// A file that can make git start a program, or write one that it then starts.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum StateFile {
    /// `rebase-merge/git-rebase-todo`
    RebaseTodo,
    /// `rebase-merge/strategy`
    MergeStrategy,
    /// `sequencer/opts`
    SequencerOptions,
    /// `rebase-apply/apply-opt`
    ApplyOptions,
    /// `MERGE_RR`, which lists the files that rerere reads and rewrites
    RerereList,
    /// `index`, or the shared part of a split one
    Index,
}

impl StateFile {
    /// Whether git starts no program, and writes nothing outside the worktree, for `contents`.
    /// `hash_bytes` is the size of an object name, unless the repository is new.
    pub fn is_safe(self, contents: &[u8], hash_bytes: Option<usize>) -> bool {
        let decode = || String::from_utf8_lossy(contents);
        match self {
            Self::Index => [20, 32].into_iter().any(|size| {
                hash_bytes.is_none_or(|known| known == size) && is_safe_index(contents, size)
            }),
            _ if has_conflict_marker(contents) => false,
            Self::RerereList => contents.split_inclusive(|byte| *byte == 0).all(is_rerere_entry),
            Self::RebaseTodo => !decode().split('\n').any(is_exec_line),
            Self::MergeStrategy => is_builtin_strategy(contents.trim_ascii_end()),
            Self::SequencerOptions => {
                let config = parse_config(contents);
                let mut strategies =
                    config.entries.iter().filter(|entry| entry.has_key("options", "strategy"));
                config.is_well_formed
                    && strategies
                        .all(|entry| entry.value.as_deref().is_some_and(is_builtin_strategy))
            }
            // Git accepts any unambiguous prefix of `--unsafe-paths` and `--build-fake-ancestor`.
            Self::ApplyOptions => {
                let unquoted = decode().replace(['\'', '\\'], "");
                !["--u", "--b", "--no-no"].iter().any(|prefix| unquoted.contains(prefix))
            }
        }
    }

    /// Returns the largest size at which such a file is checked.
    pub fn get_max_bytes(self) -> usize {
        if self == Self::Index { MAX_INDEX_BYTES } else { 16 * MAX_CONFIG_BYTES }
    }
}

/// Rerere rewrites a file that has a conflict, even through a symlink in the worktree.
pub fn has_conflict_marker(contents: &[u8]) -> bool {
    contents.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"<<<<<<<"))
}

/// Whether `entry` is `HASH[.VARIANT]`, a tab and a path in the worktree. For a negative variant,
/// rerere would rewrite a file that has no conflict.
fn is_rerere_entry(entry: &[u8]) -> bool {
    let mut fields = entry.strip_suffix(b"\0").unwrap_or(entry).splitn(2, |byte| *byte == b'\t');
    let mut id = fields.next().unwrap_or_default().splitn(2, |byte| *byte == b'.');
    id.next().is_some_and(|hash| hash.iter().all(u8::is_ascii_hexdigit))
        && id.all(|variant| {
            (1..5).contains(&variant.len()) && variant.iter().all(u8::is_ascii_digit)
        })
        && fields.next().is_some_and(is_worktree_path)
}

fn is_exec_line(line: &str) -> bool {
    let line = line.trim_start();
    line.starts_with("exec") || line.starts_with('x')
}

/// Any other strategy is the name of a program.
fn is_builtin_strategy(name: &[u8]) -> bool {
    matches!(name, b"" | b"octopus" | b"ort" | b"ours" | b"recursive" | b"resolve" | b"subtree")
}

/// Whether git accepts a directory whose `HEAD` has `contents`. If it does not, it searches on for
/// a repository, and may find one that a command has created.
pub fn is_valid_head(contents: &[u8]) -> bool {
    contents.starts_with(b"ref: refs/")
        || matches!(contents.trim_ascii_end(), hash if [40, 64].contains(&hash.len())
            && hash.iter().all(u8::is_ascii_hexdigit))
}

/// Returns the path in a file such as `.git`, `gitdir` or `commondir`, after `prefix`.
pub fn parse_pointer<'a>(contents: &'a [u8], prefix: &str) -> Option<&'a std::path::Path> {
    use std::os::unix::ffi::OsStrExt;
    let line = contents.strip_prefix(prefix.as_bytes())?;
    let length = line.iter().rposition(|byte| !matches!(byte, b'\r' | b'\n'))? + 1;
    let path = line[..length].split(|byte| *byte == 0).next()?;
    Some(std::ffi::OsStr::from_bytes(path).as_ref())
}

#[cfg(test)]
mod tests {
    use super::StateFile::*;

    #[test]
    fn state_that_names_a_program_is_unsafe() {
        for (file, safe, not_safe) in [
            (RebaseTodo, "pick 1 exec x\n# x, exec <command>\n", "pick 1 a\n\t x\ttouch a\n"),
            (RebaseTodo, "edit 1 a\nbreak\n", "exec touch a"),
            (RebaseTodo, "pick 1 <<<<<<< a\n", "<<<<<<< a\n"),
            (RerereList, "ab\ta\0ab.1\tb/c\0", "ab\t.git/config\0"),
            (RerereList, "", "ab.-1\ta\0"),
            (MergeStrategy, "ort\n", "x/../evil\n"),
            (SequencerOptions, "[options]\nstrategy=ours\n", "[options]\nstrategy=evil\n"),
            (ApplyOptions, " '--whitespace=fix'\n", " '--unsafe-p'\n"),
        ] {
            assert!(file.is_safe(safe.as_bytes(), None), "{safe}");
            assert!(!file.is_safe(not_safe.as_bytes(), None), "{not_safe}");
        }
    }
}
