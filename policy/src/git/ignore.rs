//! Makes git ignore what is denied, since `git add -A` fails at the first file that it cannot read.

use std::collections::BTreeSet;
use std::path::Path;

use ravelin_proto::pattern::Pattern;

/// The maximum number of lines that the braces of one pattern expand to.
const MAX_ALTERNATIVES: usize = 256;

/// Returns the lines of an ignore file that match `denies` in each of `worktrees`.
pub fn format_ignore_lines<'a>(
    denies: impl IntoIterator<Item = &'a Pattern>,
    worktrees: &BTreeSet<&Path>,
) -> String {
    let mut lines = String::new();
    for deny in denies.into_iter().filter(|deny| !deny.as_str().contains('\n')) {
        let path = Path::new(deny.as_str());
        let enclosing = path.ancestors().skip(1).filter(|directory| worktrees.contains(directory));
        let anchored = enclosing.filter_map(|worktree| path.strip_prefix(worktree).ok());
        let anchored = anchored.map(|relative| format!("/{}", relative.display()));
        for pattern in anchored.chain((!deny.is_absolute()).then(|| format!("**/{deny}"))) {
            lines.extend(expand_braces(pattern).into_iter().map(|line| line + "\n"));
        }
    }
    lines
}

/// Returns the lines that undo those of [`format_ignore_lines`] at and below `exceptions`.
pub fn format_exception_lines(exceptions: &[Pattern], worktrees: &BTreeSet<&Path>) -> String {
    let lines = format_ignore_lines(exceptions, worktrees);
    lines.lines().map(|line| format!("!{line}\n!{line}/**\n")).collect()
}

/// Git has no braces, so each alternative needs a line.
fn expand_braces(pattern: String) -> Vec<String> {
    let mut expanded = Vec::new();
    let mut pending = vec![pattern];
    while let Some(pattern) = pending.pop().filter(|_| expanded.len() < MAX_ALTERNATIVES) {
        let innermost = pattern
            .split_once('}')
            .and_then(|(before, suffix)| Some((before.rsplit_once('{')?, suffix)));
        match innermost {
            Some(((prefix, alternatives), suffix)) => pending.extend(
                alternatives.split(',').map(|alternative| format!("{prefix}{alternative}{suffix}")),
            ),
            None => expanded.push(pattern),
        }
    }
    expanded
}
