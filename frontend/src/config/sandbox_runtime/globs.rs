//! Translates sandbox-runtime's globs, and finds the files that match one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ravelin_policy::matcher::{MatchState, PathMatcher, escape_glob};

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Returns the deny that matches what `glob` does, or `None` if one of its wildcards can match `/`
/// without being a whole `**` component, or has another meaning in a deny.
pub fn translate_glob(glob: &str) -> Option<String> {
    let components = glob.split('/').map(|component| match component {
        "**" => Some(component.to_owned()),
        _ if component.contains("**") => None,
        // A deny's component also matches its own text.
        _ if !has_wildcard(component) => Some(component.to_owned()),
        _ => translate_component(component),
    });
    Some(components.collect::<Option<Vec<_>>>()?.join("/"))
}

fn translate_component(component: &str) -> Option<String> {
    let mut translated = String::new();
    let mut remainder = component;
    while let Some(character) = remainder.chars().next() {
        let mut length = character.len_utf8();
        match character {
            '*' | '?' => translated.push(character),
            '[' => {
                length = remainder.find(']')? + 1;
                translated += &translate_set(&remainder[..length])?;
            }
            _ => translated += &escape_glob(&remainder[..length]),
        }
        remainder = &remainder[length..];
    }
    Some(translated)
}

/// Translates `[...]`. One that is empty or has a descending range is literal text.
fn translate_set(set: &str) -> Option<String> {
    let members = Vec::from_iter(set[1..set.len() - 1].chars());
    let ranges =
        || members.windows(3).filter(|range| range[1] == '-').map(|range| (range[0], range[2]));
    if members.is_empty() || ranges().any(|(first, last)| last < first) {
        return Some(escape_glob(set));
    }
    let is_portable = !matches!(members[0], '!' | '^')
        && !members.iter().any(|member| "\\{}".contains(*member))
        && !ranges().any(|(first, last)| (first..=last).contains(&'/'));
    is_portable.then(|| set.into())
}

/// Lists the existing paths below `base` that `matcher` matches, without their descendants. It
/// follows symlinks, except those that lead to an ancestor.
pub fn list_matches(base: &Path, matcher: &PathMatcher<()>) -> Vec<PathBuf> {
    let mut matches = Vec::new();
    let mut followed_symlinks = BTreeMap::<PathBuf, Vec<MatchState>>::new();
    let mut pending_directories = vec![base.to_owned()];
    while let Some(directory) = pending_directories.pop() {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let path = entry.path();
            let mut is_matched = false;
            let state = matcher.match_path(&path, false, |()| is_matched = true);
            if is_matched {
                matches.push(path);
                continue;
            }
            match entry.file_type().ok().filter(|_| state.can_match_descendants()) {
                Some(file_type) if file_type.is_dir() => pending_directories.push(path),
                Some(file_type) if file_type.is_symlink() => {
                    let Ok(target) = path.canonicalize() else { continue };
                    let is_ancestor = [base, &directory].iter().any(|start| {
                        start.canonicalize().is_ok_and(|start| start.starts_with(&target))
                    });
                    let states = followed_symlinks.entry(target).or_default();
                    if !is_ancestor && !states.contains(&state) {
                        states.push(state);
                        pending_directories.push(path);
                    }
                }
                _ => {}
            }
        }
    }
    matches
}
