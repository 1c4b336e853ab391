//! Finds the programs that the caller's `PATH` selects and the sandbox's does not.

use std::path::{Path, PathBuf};

use ravelin_proto::request::Access;

use super::command_line::CommandLine;
use super::hints::{HintChecker, find_hidden_path};
use crate::request::environment::decode_environment;
use crate::search_path::{find_executables, list_search_directories};

const MAX_WARNINGS: usize = 3;
const MAX_LISTED_DIRECTORIES: usize = 8;

/// Returns a warning for each program of `command_line` that the sandbox lacks or replaces.
pub fn list_program_warnings(command_line: &CommandLine, checker: &HintChecker) -> Vec<String> {
    let caller_path = std::env::var_os("PATH").unwrap_or_default();
    let caller_directories = Vec::from_iter(std::env::split_paths(&caller_path));
    let mut variables = decode_environment(&checker.request.env).into_iter();
    let sandbox_path = variables.rfind(|(name, _)| name == "PATH").unwrap_or_default().1;
    let sandbox_directories = Vec::from_iter(std::env::split_paths(&sandbox_path));
    let grants = &checker.request.paths;

    let check_program = |name: &String| {
        let expected = find_executables(&caller_directories, name.as_ref()).next()?;
        let hidden_path = expected.is_absolute().then(|| find_hidden_path(&expected, grants));
        if hidden_path == Some(None) {
            return None;
        }
        let mut candidates = find_executables(&sandbox_directories, name.as_ref());
        let effect = match candidates.find(|path| find_hidden_path(path, grants).is_none()) {
            Some(actual) if actual.canonicalize().ok() == expected.canonicalize().ok() => {
                return None;
            }
            Some(actual) => format!("so it runs {actual:?} instead"),
            None => "so it is not found".into(),
        };
        let hint = match hidden_path.flatten() {
            Some(hidden_path) => suggest_access(&expected, &hidden_path, checker),
            None => "--env PATH would keep the relative directories of PATH".into(),
        };
        Some(format!(
            "{name} is {expected:?} on your PATH, which the sandbox cannot reach, {effect}: {hint}"
        ))
    };
    let names = command_line.programs.iter().filter(|program| !program.contains('/'));
    names.filter_map(check_program).take(MAX_WARNINGS).collect()
}

/// Returns a note that lists the directories of the caller's `PATH` that the sandbox lacks, unless a
/// warning has already named a program of `command_line`.
pub fn format_search_path_note(
    command_line: &CommandLine,
    checker: &HintChecker,
) -> Option<String> {
    let is_hidden = |directory: &PathBuf| {
        directory.is_dir() && find_hidden_path(directory, &checker.request.paths).is_some()
    };
    let mut directories = list_search_directories();
    directories.retain(is_hidden);
    directories.dedup();
    directories.truncate(MAX_LISTED_DIRECTORIES);
    (!directories.is_empty() && list_program_warnings(command_line, checker).is_empty()).then(
        || {
            format!(
                "a program was not found, and the sandbox lacks these directories of your PATH: \
             {directories:?}. See `ravelin profile` and `ravelin explain DIRECTORY`"
            )
        },
    )
}

/// Returns the profile or the grant that makes `program` visible. `hidden_path` is that program, or
/// the target of its symlink.
fn suggest_access(program: &Path, hidden_path: &Path, checker: &HintChecker) -> String {
    if let Some(name) = checker.find_profile(program) {
        return format!("--profile {name} would allow it");
    }
    let directory = hidden_path.parent().map(PathBuf::from);
    // A grant of a symlink also grants its target.
    let directory = directory.filter(|directory| {
        !hidden_path.is_symlink() && !checker.caller.home.starts_with(directory)
    });
    checker.suggest_grant(directory.as_deref().unwrap_or(hidden_path), Access::Read)
}
