//! The files that editors, shells and agents run without being asked to.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// How many levels below a write grant are searched for repositories and autorun files.
pub const SEARCH_DEPTH: usize = 2;

/// Their names in a project's directory.
pub const PROJECT_NAMES: [&str; 6] =
    [".vscode", ".idea", ".claude", ".codex", ".mcp.json", ".envrc"];

/// Their other paths in a home directory.
#[rustfmt::skip]
const HOME_PATHS: [&str; 16] = [
    ".bash_aliases", ".bash_login", ".bash_logout", ".bash_profile", ".bashrc", ".bashrc.d",
    ".claude.json", ".config/fish", ".kshrc", ".profile", ".zlogin", ".zlogout", ".zprofile",
    ".zshenv", ".zshrc", ".cshrc",
];

/// Whether the search enters a directory with this name.
pub fn is_searched_name(name: &OsStr) -> bool {
    name != ".git" && !PROJECT_NAMES.iter().any(|project_name| name == *project_name)
}

/// Whether the packages in a directory of this name may have autorun files. Many are published
/// with them, and no editor is opened there.
fn is_package_directory(name: &OsStr) -> bool {
    name == "node_modules"
}

/// Whether `path` contains separate checkouts, although it is in an autorun directory.
pub fn is_checkout_directory(path: &Path) -> bool {
    path.ends_with(".claude/worktrees") || path.ends_with(".codex/worktrees")
}

/// Whether `path` is or is inside a file or directory with an autorun name.
pub fn is_autorun_path(path: &Path) -> bool {
    let has_autorun_name = |ancestor: &Path| {
        PROJECT_NAMES.iter().chain(&HOME_PATHS).any(|name| ancestor.ends_with(name))
    };
    path.ancestors().take_while(|ancestor| !is_checkout_directory(ancestor)).any(has_autorun_name)
}

/// Lists the paths that are autorun files if they exist in `directory`, which is `level` levels
/// below a write grant.
pub fn list_autorun_paths(
    directory: &Path,
    level: usize,
    is_home: bool,
) -> impl Iterator<Item = PathBuf> {
    let is_package = directory.iter().rev().take(level).any(is_package_directory);
    let project_names = PROJECT_NAMES.iter().filter(move |_| !is_package);
    project_names.chain(HOME_PATHS.iter().filter(move |_| is_home)).map(|name| directory.join(name))
}

/// Whether the search of the write grant `tree` finds `path` as, or inside, an autorun file.
pub fn is_searched_autorun_path(tree: &Path, path: &Path, is_home: impl Fn(&Path) -> bool) -> bool {
    let mut directories: Vec<_> =
        path.ancestors().take_while(|ancestor| ancestor.starts_with(tree)).collect();
    directories.reverse();
    let mut searched = directories.into_iter().take(SEARCH_DEPTH + 1).enumerate();
    is_autorun_path(path)
        && searched.any(|(level, directory)| {
            list_autorun_paths(directory, level, is_home(directory))
                .any(|root| path.starts_with(root))
        })
}
