//! Recognizes a git directory by its name or by its entries.

use std::path::Path;

pub fn is_dot_git(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".git"))
}

/// Whether git takes `directory` for a repository, given which paths `exists`.
pub fn has_repository_files(directory: &Path, exists: impl Fn(&Path) -> bool) -> bool {
    let has_entry = |name| exists(&directory.join(name));
    has_entry("HEAD") && (has_entry("commondir") || has_entry("objects") && has_entry("refs"))
}

pub fn exists_on_host(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
