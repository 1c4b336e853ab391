//! Finds missing grants from a failed command's arguments. Without a deny, the kernel enforces
//! grants on its own and reports no denial.

use std::path::{Path, PathBuf};

use ravelin_policy::explain::explain_path;
use ravelin_proto::denial::{Denial, DenialCause, Operation};
use ravelin_proto::request::{Access, ProtectedPath, Protection};
use ravelin_sandbox::host::LocalFilesystem;
use ravelin_sys::symlink::normalize_lexically;

use super::command_line::CommandLine;
use super::denials::has_host_access;
use super::hints::{HintChecker, find_hidden_path};

const MAX_NOTES: usize = 3;
const GIT_PROGRAMS: [&str; 4] = ["gh", "git", "lazygit", "pre-commit"];

/// Returns a note for each host path that `command_line` names, the sandbox lacks and `denials` omits.
pub fn list_path_notes(
    command_line: &CommandLine,
    denials: &[Denial],
    checker: &HintChecker,
) -> Vec<String> {
    let CommandLine { programs, arguments, output_paths, .. } = command_line;
    let written = output_paths.iter().map(|token| (token, Access::Write));
    let read = programs.iter().chain(arguments).filter(|token| !output_paths.contains(token));
    let accesses = written.chain(read.map(|token| (token, Access::Read)));
    let format_note = |(token, access): (&String, Access)| {
        let path = resolve_argument(token, command_line, checker)?;
        let is_reported = denials.iter().any(|denial| path == Path::new(&denial.target));
        let source = checker
            .get_mounts()
            .map_or(path.as_path().into(), |mounts| mounts.to_source_path(&path));
        let grant_path = (!is_reported).then(|| find_missing_grant(&source, access, checker))??;
        let verb = if access == Access::Write { "write" } else { "read" };
        let hint = checker.suggest_grant(&grant_path, access);
        Some(format!("the command names {path:?}, which the sandbox cannot {verb}: {hint}"))
    };
    accesses.filter_map(format_note).take(MAX_NOTES).collect()
}

/// Returns a note if the command would remove or move a directory that contains a protected `.git`.
pub fn format_removal_note(command_line: &CommandLine, checker: &HintChecker) -> Option<String> {
    let CommandLine { programs, arguments, output_paths, cwd, .. } = command_line;
    let mut tokens = programs.iter().chain(arguments);
    tokens.find(|token| matches!(token.as_str(), "rm" | "mv" | "deinit" | "remove" | "move"))?;
    let removed_by_git = list_removed_paths(command_line);
    let list_grants = |directory: &Path| {
        let protected = checker
            .request
            .protect
            .iter()
            .filter(|protected| protected.path.starts_with(directory));
        let grants = protected.flat_map(|ProtectedPath { path, protection }| match protection {
            Protection::GitFile
                if !removed_by_git.iter().any(|removed| path.starts_with(removed)) =>
            {
                vec![path.clone()]
            }
            Protection::GitDirectory => vec![path.join("config"), path.join("hooks")],
            _ => Vec::new(),
        });
        Vec::from_iter(grants)
    };
    let named =
        arguments.iter().chain(output_paths).map(|token| normalize_lexically(cwd, token.as_ref()));
    let (directory, grants) = named
        .filter(|path| !cwd.starts_with(path))
        .map(|path| (list_grants(&path), path))
        .find_map(|(grants, path)| (!grants.is_empty()).then_some((path, grants)))?;
    let others = String::from_iter(grants[1..].iter().map(|path| format!(" --write {path:?}")));
    let flags = checker.format_grant_flags(&grants[0], Access::Write) + &others;
    Some(format!(
        "{directory:?} has a protected repository, so it cannot be removed or moved: {flags} would allow it"
    ))
}

/// Returns the absolute paths that `command_line` tells git to remove or move.
pub fn list_removed_paths(command_line: &CommandLine) -> Vec<PathBuf> {
    let paths = command_line.removed_paths.iter();
    paths.map(|path| normalize_lexically(&command_line.cwd, path.as_ref())).collect()
}

/// Returns the absolute path in `token`, which may be `--flag=PATH`.
fn resolve_argument(
    token: &str,
    command_line: &CommandLine,
    checker: &HintChecker,
) -> Option<PathBuf> {
    let text = token.rsplit('=').next().filter(|text| text.contains('/'))?;
    let path = match text.strip_prefix("~/").or(text.strip_prefix("$HOME/")) {
        Some(relative_path) => checker.caller.home.join(relative_path),
        None => match checker.get_mounts().filter(|_| !checker.request.cwd_is_explicit) {
            Some(mounts) => mounts.to_target_path(&command_line.cwd).join(text),
            None => command_line.cwd.join(text),
        },
    };
    // A grant cannot be written with `..`, which may pass through a directory that is not mounted.
    let has_parent_component = path.iter().any(|component| component == "..");
    match has_parent_component {
        true => Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)),
        false => Some(path.components().collect()),
    }
}

/// Returns the path to grant, if `access` to `path` works on the host and lacks only a grant.
fn find_missing_grant(path: &Path, access: Access, checker: &HintChecker) -> Option<PathBuf> {
    let existing_path =
        if access == Access::Write && !path.exists() { path.parent()? } else { path };
    let is_visible = find_hidden_path(path, &checker.request.paths).is_none();
    if !has_host_access(existing_path, access)
        || is_visible && access == Access::Read
        || path.starts_with("/proc")
    {
        return None;
    }
    let plan = checker.get_plan()?;
    let explanation = explain_path(plan, &LocalFilesystem, path);
    // A write to a private directory succeeds, and the ancestors of a mount exist.
    if access == Access::Write && explanation.is_private
        || access == Access::Read
            && plan.filesystem().entries().iter().any(|entry| entry.path.starts_with(path))
    {
        return None;
    }
    let operation = if access == Access::Write { Operation::Write } else { Operation::Read };
    let (_, decision) =
        explanation.decisions.into_iter().find(|(decided, _)| *decided == operation)?;
    match decision.err()?.cause {
        DenialCause::Ungranted(grant) => Some(grant.path),
        _ => None,
    }
}

/// Returns a note if the command runs git below the root of a repository that is not granted.
pub fn format_repository_note(command_line: &CommandLine, checker: &HintChecker) -> Option<String> {
    command_line.find_program(&GIT_PROGRAMS)?;
    let mut directories = command_line.cwd.ancestors();
    let root = directories.find(|directory| directory.join(".git").exists())?;
    if root == command_line.cwd || checker.caller.home.starts_with(root) {
        return None;
    }
    find_hidden_path(&root.join(".git"), &checker.request.paths)?;
    let hint = checker.suggest_grant(root, Access::Write);
    Some(format!("the git repository is at {root:?}, above the granted directory: {hint}"))
}
