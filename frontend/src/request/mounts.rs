//! Grants at a second path: their syntax, and the patterns that name their files by that path.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use ravelin_policy::matcher::{Component, PathMatcher};
use ravelin_proto::pattern::Pattern;
use ravelin_proto::request::{Access, MountRule};

use crate::caller::CallerContext;
use crate::{Error, Result, Sandbox};

/// A grant at a second path, as `--mount` takes it: `SOURCE:TARGET[:ro]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// The host's file or directory.
    pub source: PathBuf,
    /// The absolute path at which commands see it.
    pub target: PathBuf,
    /// Whether commands can only read it.
    pub is_read_only: bool,
}

/// The text is not `SOURCE:TARGET[:ro]`.
#[derive(Debug, thiserror::Error)]
#[error("expected SOURCE:TARGET or SOURCE:TARGET:ro, with an absolute TARGET")]
pub struct MountSyntaxError;

impl FromStr for Mount {
    type Err = MountSyntaxError;

    /// `SOURCE` may contain colons.
    fn from_str(text: &str) -> std::result::Result<Self, MountSyntaxError> {
        let (paths, is_read_only) = match text.rsplit_once(':') {
            Some((paths, mode)) if mode.eq_ignore_ascii_case("ro") => (paths, true),
            Some((paths, mode)) if mode.eq_ignore_ascii_case("rw") => (paths, false),
            _ => (text, false),
        };
        match paths.rsplit_once(':') {
            Some((source, target)) if !source.is_empty() && target.starts_with('/') => {
                Ok(Self { source: source.into(), target: target.into(), is_read_only })
            }
            _ => Err(MountSyntaxError),
        }
    }
}

impl Sandbox {
    /// Like [`write`](Self::write) for `source`, which commands then also see at the absolute path
    /// `target`. Every rule holds under both paths. It needs a backend with namespaces.
    pub fn mount(&mut self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> &mut Self {
        let [source, target] = [source.as_ref(), target.as_ref()].map(PathBuf::from);
        self.add_mount(Mount { source, target, is_read_only: false })
    }

    /// Like [`mount`](Self::mount), with the access of [`read`](Self::read).
    pub fn mount_read_only(
        &mut self,
        source: impl AsRef<Path>,
        target: impl AsRef<Path>,
    ) -> &mut Self {
        let [source, target] = [source.as_ref(), target.as_ref()].map(PathBuf::from);
        self.add_mount(Mount { source, target, is_read_only: true })
    }

    /// Calls [`mount`](Self::mount) or [`mount_read_only`](Self::mount_read_only).
    pub fn add_mount(&mut self, mount: Mount) -> &mut Self {
        match mount.is_read_only {
            true => self.read(&mount.source),
            false => self.write(&mount.source),
        };
        self.mounts.push(mount);
        self
    }

    pub(super) fn resolve_mounts(&self, caller: &CallerContext) -> Result<Vec<MountRule>> {
        let resolve_mount = |mount: &Mount| {
            Ok(MountRule {
                source: caller.resolve_path(&mount.source)?,
                target: mount.target.clone(),
                access: if mount.is_read_only { Access::Read } else { Access::Write },
            })
        };
        self.mounts.iter().map(resolve_mount).collect()
    }
}

/// For each of `patterns` that matches through the target of one of `mounts`, adds the pattern that
/// matches the same files under its source. Rules are checked only against that path.
pub fn add_source_patterns(
    patterns: &mut Vec<Pattern>,
    mounts: &[MountRule],
    includes_relative: bool,
) -> Result<()> {
    let mut added = Vec::new();
    for mount in mounts {
        let source = mount.source.canonicalize().unwrap_or_else(|_| mount.source.clone());
        let selected = patterns.iter().filter(|pattern| includes_relative || pattern.is_absolute());
        for suffix in selected.flat_map(|pattern| list_suffixes(pattern, &mount.target)) {
            let path = source.join(suffix);
            let not_utf8 = || Error::Invalid(format!("the deny {path:?} is not UTF-8"));
            let pattern = path.to_str().ok_or_else(not_utf8)?.parse::<Pattern>();
            added.push(pattern.map_err(|error| Error::Invalid(error.to_string()))?);
        }
    }
    added.retain(|pattern| !patterns.contains(pattern));
    patterns.extend(added);
    Ok(())
}

/// Returns what is left of `pattern` after each way of matching its start against `target`.
fn list_suffixes(pattern: &Pattern, target: &Path) -> Vec<String> {
    let components = Vec::from_iter(pattern.components());
    // A start of `**`s alone matches the source too.
    let first_length = components.iter().take_while(|name| **name == "**").count() + 1;
    let mut matcher = PathMatcher::default();
    for length in first_length..=components.len() {
        let prefix = components[..length].iter().copied().map(Component::Glob);
        // No name is a NUL, so with it a prefix matches the target itself and none of its ancestors.
        let end = (length < components.len()).then_some(Component::Literal(b"\0"));
        matcher.insert(pattern.is_absolute(), prefix.chain(end), length);
    }
    let mut suffixes = Vec::new();
    matcher.match_path(target, true, |_| suffixes.push(String::new()));
    matcher.match_path(&target.join("\0"), true, |&length| {
        if length < components.len() {
            // A `**` that has matched part of the target can match more.
            let start = length - usize::from(components[length - 1] == "**");
            suffixes.push(components[start..].join("/"));
        }
    });
    suffixes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pattern_through_the_target_is_restated_for_the_source() {
        let cases: [(&str, &[&str]); 10] = [
            ("/mnt/work/keys/*.pem", &["keys/*.pem"]),
            ("/m*/*/keys", &["keys"]),
            ("work/keys", &["keys"]),
            ("/mnt/**/keys", &["**/keys"]),
            ("/mnt/work/*", &["*"]),
            ("/mnt", &[""]),
            ("/mnt/work", &[""]),
            ("/mnt/other/keys", &[]),
            (".env", &[]),
            ("/**/keys", &[]),
        ];
        for (pattern, expected) in cases {
            let suffixes = list_suffixes(&pattern.parse().unwrap(), Path::new("/mnt/work"));
            assert_eq!(suffixes, expected, "{pattern}");
        }
    }
}
