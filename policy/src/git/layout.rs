//! The rule for each path in a git directory.

use super::formats::StateFile;
use crate::protection::WriteRule;

/// The only contents that a linked worktree's `commondir` may have.
pub const COMMON_DIRECTORY_POINTER: &[u8] = b"../..\n";

#[derive(Clone, Copy, PartialEq)]
enum DirectoryType {
    /// The git directory that is protected. It must stay a valid one.
    Main,
    /// A linked worktree's, under `worktrees`.
    Worktree,
    /// A submodule's, under `modules`.
    Submodule,
}

/// Returns the rule for a path in a git directory, given its `components` in lower case.
pub fn get_git_rule(components: &[&[u8]]) -> WriteRule {
    get_rule(components, DirectoryType::Main)
}

/// Whether a directory with these `components` could contain a path with a rule other than
/// [`WriteRule::GitData`]. Renaming it would then carry unchecked contents there.
pub fn can_contain_checked_files(components: &[&[u8]]) -> bool {
    matches!(
        components,
        [] | [b"objects"]
            | [b"objects", b"info"]
            | [b"modules" | b"worktrees" | b"hooks" | b"remotes" | b"branches", ..]
            | [b"rebase-merge" | b"rebase-apply" | b"sequencer"]
    )
}

fn get_rule(components: &[&[u8]], directory_type: DirectoryType) -> WriteRule {
    let is_main = directory_type == DirectoryType::Main;
    match components {
        [] | [b"refs"] | [b"objects"] | [b"objects", b"info"] if is_main => {
            WriteRule::FixedDirectory
        }
        [b"head"] if is_main => WriteRule::Head,
        [b"head.lock"] if is_main => WriteRule::LockFile,
        [b"config" | b"config.worktree"] => WriteRule::Config { is_removable: !is_main },
        [b"config.lock" | b"config.worktree.lock" | b"index.lock" | b"merge_rr.lock"]
        | [b"rebase-merge", b"git-rebase-todo.lock"]
        | [b"sequencer", b"opts.lock"] => WriteRule::LockFile,
        // A new submodule gets the template's sample hooks, which git never runs.
        [b"hooks"] if !is_main => WriteRule::GitData,
        [b"hooks", name] if !is_main && name.ends_with(b".sample") => WriteRule::GitData,
        [b"commondir"] if directory_type == DirectoryType::Worktree => {
            WriteRule::CommonDirectoryPointer
        }
        // `remotes` and `branches` define remotes. Git runs itself in an alternate's repository.
        [b"hooks" | b"commondir", ..]
        | [b"remotes" | b"branches", _, ..]
        | [b"objects", b"info", b"alternates" | b"http-alternates"] => WriteRule::ReadOnly,
        [b"rebase-merge", b"git-rebase-todo"] => WriteRule::State(StateFile::RebaseTodo),
        [b"rebase-merge", b"strategy"] => WriteRule::State(StateFile::MergeStrategy),
        [b"rebase-apply", b"apply-opt"] => WriteRule::State(StateFile::ApplyOptions),
        [b"sequencer", b"opts"] => WriteRule::State(StateFile::SequencerOptions),
        [b"merge_rr"] => WriteRule::State(StateFile::RerereList),
        [name] if *name == b"index" || name.starts_with(b"sharedindex.") => {
            WriteRule::State(StateFile::Index)
        }
        [b"worktrees", _, rest @ ..] => get_rule(rest, DirectoryType::Worktree),
        [b"modules", _, rest @ ..] => get_submodule_rule(rest),
        _ => WriteRule::GitData,
    }
}

/// A submodule's name can contain slashes, so any directory under `modules` could be a git
/// directory. One under `refs` cannot, because it can have neither `objects` nor `commondir`.
fn get_submodule_rule(components: &[&[u8]]) -> WriteRule {
    for start in 0..components.len() {
        let rule = match &components[start..] {
            [b"refs", .., b"objects" | b"commondir"] => return WriteRule::ReadOnly,
            [b"refs", ..] => return WriteRule::GitData,
            rest => get_rule(rest, DirectoryType::Submodule),
        };
        if rule != WriteRule::GitData {
            return rule;
        }
    }
    WriteRule::GitData
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_apply_in_submodules_and_worktrees_but_not_to_branch_names() {
        let config = WriteRule::Config { is_removable: true };
        for (path, expected) in [
            ("config", WriteRule::Config { is_removable: false }),
            ("refs/heads/hooks/config", WriteRule::GitData),
            ("hooks/a.sample", WriteRule::ReadOnly),
            ("modules/hooks/config", config),
            ("modules/a/b/config", config),
            ("modules/a/b/hooks/post-checkout", WriteRule::ReadOnly),
            ("modules/a/hooks/update.sample", WriteRule::GitData),
            ("modules/a/commondir", WriteRule::ReadOnly),
            ("modules/a/logs/refs/heads/config", WriteRule::GitData),
            ("modules/a/refs/remotes/origin/head", WriteRule::GitData),
            ("modules/a/refs/heads/objects", WriteRule::ReadOnly),
            ("worktrees/a/commondir", WriteRule::CommonDirectoryPointer),
            ("worktrees/a/modules/b/config", config),
            ("worktrees/a/rebase-merge/git-rebase-todo", WriteRule::State(StateFile::RebaseTodo)),
        ] {
            let components: Vec<_> = path.split('/').map(str::as_bytes).collect();
            assert_eq!(get_git_rule(&components), expected, "{path}");
        }
    }
}
