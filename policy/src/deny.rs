//! A deny with the symlinks of its literal prefix resolved, so that it also covers their targets.

use std::path::{Path, PathBuf};

use ravelin_proto::error::RequestError;
use ravelin_proto::pattern::Pattern;
use serde::{Deserialize, Serialize};

use crate::base_paths::list_system_directories;
use crate::host::HostFilesystem;
use crate::matcher::{PathMatcher, is_glob, split_glob, split_literal_path};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ResolvedDeny {
    pub is_absolute: bool,
    /// Each form of the pattern: a literal prefix, and the glob components after it.
    pub forms: Vec<(PathBuf, String)>,
    /// The symlinks that resolving the prefix traversed.
    pub symlinks: Vec<PathBuf>,
}

impl ResolvedDeny {
    pub fn resolve(pattern: &Pattern, host: &dyn HostFilesystem) -> Result<Self, RequestError> {
        let components: Vec<_> = pattern.components().collect();
        let mut deny = Self {
            is_absolute: pattern.is_absolute(),
            forms: vec![("/".into(), components.join("/"))],
            symlinks: Vec::new(),
        };
        // A component that looks like a glob may be the literal name of a symlink.
        let mut prefix_lengths =
            vec![components.iter().take_while(|name| !is_glob(name)).count(), components.len()];
        prefix_lengths.dedup();
        for length in prefix_lengths.into_iter().filter(|_| pattern.is_absolute()) {
            let prefix: PathBuf = ["/"].iter().chain(&components[..length]).collect();
            let target = host.resolve_path(&prefix, &mut deny.symlinks)?;
            if target != prefix {
                deny.forms.push((target, components[length..].join("/")));
            }
        }
        Ok(deny)
    }

    /// Adds each form of the pattern to `matcher`, as it is and with each of `suffixes`.
    pub(crate) fn insert_into<T>(
        &self,
        matcher: &mut PathMatcher<T>,
        suffixes: &[&str],
        create_value: impl Fn() -> T,
    ) {
        for (prefix, glob) in &self.forms {
            for suffix in [""].iter().chain(suffixes) {
                let mut prefix = prefix.clone().into_os_string();
                let mut glob = glob.clone();
                if glob.is_empty() {
                    prefix.push(suffix)
                } else {
                    glob.push_str(suffix)
                }
                let components = split_literal_path(Path::new(&prefix)).chain(split_glob(&glob));
                matcher.insert(self.is_absolute, components, create_value());
            }
        }
    }

    /// Whether it could match a path in the system directories or in one of `granted_paths`.
    pub fn could_match<'a>(&self, mut granted_paths: impl Iterator<Item = &'a Path>) -> bool {
        if !self.is_absolute {
            return granted_paths.next().is_some();
        }
        let mut matcher = PathMatcher::default();
        for (prefix, glob) in &self.forms {
            matcher.insert(true, split_literal_path(prefix).chain(split_glob(glob)), ());
        }
        for symlink in &self.symlinks {
            matcher.insert(true, split_literal_path(symlink), ());
        }
        let is_affected = |path: &Path| {
            let mut is_matched = false;
            let state = matcher.match_path(path, false, |()| is_matched = true);
            is_matched || state.can_match_descendants()
        };
        list_system_directories().any(is_affected) || granted_paths.any(is_affected)
    }
}

/// Returns the suffixes of the files beside `path` that a deny of it must cover too. SQLite keeps
/// a database's recent rows in such files.
pub(crate) fn list_sidecar_suffixes(
    path: &Path,
    host: &dyn HostFilesystem,
) -> &'static [&'static str] {
    const SQLITE_EXTENSIONS: [&str; 6] = ["db", "db3", "s3db", "sl3", "sqlite", "sqlite3"];
    let extension = path.extension().unwrap_or_default();
    let is_database = SQLITE_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
        || path.is_absolute() && host.has_prefix(path, b"SQLite format 3\0");
    if is_database { &["-wal", "-shm", "-journal"] } else { &[] }
}
