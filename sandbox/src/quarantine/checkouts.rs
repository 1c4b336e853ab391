//! Finds the hook scripts of each checkout that shares a protected repository's configuration. With
//! a relative `core.hooksPath` or a hook manager, git runs the files of the checkout that it is in.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ravelin_policy::git::config::MAX_CONFIG_BYTES;
use ravelin_policy::git::formats::parse_pointer;
use ravelin_policy::protection::{WriteRule, join_without_symlinks, list_checkout_scripts};
use rustix::fs::FileType;

use super::scan::DirectoryScan;
use super::workspace::Workspace;

/// Returns the paths of the scripts that nothing protects during the run, in the known checkouts, in
/// those of `scan`, and in `checkouts`.
pub fn list_unprotected_scripts(
    workspace: &Workspace,
    scan: &DirectoryScan,
    checkouts: &[PathBuf],
) -> Vec<PathBuf> {
    let request = workspace.plan.request();
    let mut scripts: BTreeMap<&Path, BTreeSet<&Path>> = BTreeMap::new();
    for (repository, script) in list_checkout_scripts(request) {
        scripts.entry(repository.common_directory.as_path()).or_default().insert(script);
    }
    if scripts.is_empty() {
        return Vec::new();
    }
    let scanned = scan.directories.iter().filter(|(_, directory)| directory.has_dot_git);
    let mut candidates =
        BTreeSet::from_iter(scanned.map(|(path, _)| path).chain(checkouts).cloned());
    // Each checkout, with a common directory that it uses.
    let mut links = BTreeSet::new();
    for repository in request.repositories.iter().filter(|known| known.has_granted_files) {
        let worktree = &repository.worktree;
        candidates.extend(repository.gitlinks.iter().map(|gitlink| worktree.join(&gitlink.0)));
        candidates.insert(worktree.clone());
        if repository.git_directory != repository.common_directory {
            links.insert((worktree.clone(), repository.common_directory.clone()));
        }
    }
    for checkout in candidates {
        links.extend(read_common_directory(workspace, &checkout).map(|common| (checkout, common)));
    }
    let is_symlink = |path: &PathBuf| {
        workspace.stat(path).is_some_and(|stat| FileType::from_raw_mode(stat.st_mode).is_symlink())
    };
    let mut paths = Vec::new();
    for (checkout, common_directory) in links {
        for script in scripts.get(common_directory.as_path()).into_iter().flatten() {
            let path = checkout.join(script);
            if workspace.rules().get_rule(&path) == WriteRule::Unrestricted
                && workspace.is_checked(&path)
            {
                // A symlink on the way to the script decides what git runs.
                let parents = script.ancestors().skip(1).filter(|parent| parent.parent().is_some());
                paths.extend(parents.map(|parent| checkout.join(parent)).find(is_symlink));
                paths.push(path);
            }
        }
    }
    paths
}

/// Returns the directory whose configuration git uses in `checkout`, if its `.git` is a pointer.
fn read_common_directory(workspace: &Workspace, checkout: &Path) -> Option<PathBuf> {
    let dot_git = Some(checkout.join(".git")).filter(|path| workspace.is_checked(path))?;
    workspace.stat(&dot_git).filter(|stat| FileType::from_raw_mode(stat.st_mode).is_file())?;
    let contents = workspace.read_file(&dot_git, MAX_CONFIG_BYTES)?;
    let git_directory = join_without_symlinks(checkout, parse_pointer(&contents, "gitdir: ")?)?;
    let list = git_directory.parent().filter(|list| list.ends_with("worktrees"));
    Some(list.and_then(Path::parent).unwrap_or(&git_directory).into())
}
