//! Explains why a command behaves differently in the sandbox than on the host.

mod command_line;
mod denials;
mod hints;
mod landlock;
mod network;
mod paths;
mod programs;
mod syscalls;

use std::ffi::OsString;
use std::path::Path;

use ravelin_policy::protection::list_checkout_scripts;
use ravelin_proto::denial::DenialCause;
use ravelin_proto::request::{FilesystemMode, ProtectedPath, Protection, Request};

use self::command_line::CommandLine;
pub use self::command_line::MAX_ITEMS;
use self::hints::HintChecker;
use crate::caller::CallerContext;
use crate::{Exit, Outcome, Sandbox};

/// Returns a warning for each program in `argv` that would differ from the one on the caller's `PATH`.
pub fn list_program_warnings(
    sandbox: &Sandbox,
    caller: &CallerContext,
    request: &Request,
    argv: &[OsString],
    cwd: &Path,
) -> Vec<String> {
    if !inherits_search_path(sandbox) {
        return Vec::new();
    }
    let checker = HintChecker::new(sandbox, caller, request, sandbox.route());
    programs::list_program_warnings(&CommandLine::parse(argv, cwd), &checker)
}

/// Takes out of `request` the `.git` file of each submodule or worktree that `argv` tells git to
/// remove or move, which a mount on that file would prevent. The check at the end still covers them.
pub fn release_removed_checkouts(request: &mut Request, argv: &[OsString], cwd: &Path) {
    let is_git_file = |protected: &ProtectedPath| protected.protection == Protection::GitFile;
    if !request.protect.iter().any(is_git_file) {
        return;
    }
    let removed_paths = paths::list_removed_paths(&CommandLine::parse(argv, cwd));
    let is_removed = |checkout: &Path| {
        removed_paths.iter().any(|path| checkout.starts_with(path))
            && request.checked_trees.iter().all(|tree| tree.0 != checkout)
    };
    let git_files = request.protect.iter().filter(|protected| is_git_file(protected));
    let checkouts = git_files.filter_map(|protected| protected.path.parent());
    let removed = Vec::from_iter(checkouts.filter(|checkout| is_removed(checkout)));
    let mut released = Vec::from_iter(removed.iter().map(|checkout| checkout.join(".git")));
    // The check also covers a linked worktree's hook scripts, if another worktree has them protected.
    let (removed_scripts, kept_scripts): (Vec<_>, Vec<_>) = list_checkout_scripts(request)
        .into_iter()
        .partition(|(repository, _)| removed.contains(&&*repository.worktree));
    for (repository, script) in removed_scripts {
        let is_checked = kept_scripts.iter().any(|(kept, kept_script)| {
            kept.common_directory == repository.common_directory && *kept_script == script
        });
        if is_checked && repository.git_directory != repository.common_directory {
            released.push(repository.worktree.join(script));
        }
    }
    request.protect.retain(|protected| !released.contains(&protected.path));
}

/// Returns the ways in which the sandbox may have caused the failure `exit`, likeliest first. A
/// session's command has no `sandbox`, because only the helper knows its rules.
pub fn list_failure_notes(
    sandbox: Option<&Sandbox>,
    caller: &CallerContext,
    exit: &Exit,
    argv: &[OsString],
    cwd: &Path,
) -> Vec<String> {
    let command_line = CommandLine::parse(argv, cwd);
    let request = sandbox.and_then(|sandbox| sandbox.build_supervised_request(caller).ok());
    let checker = sandbox.zip(request.as_ref());
    let checker =
        checker.map(|(sandbox, request)| HintChecker::new(sandbox, caller, request, exit.via));
    let checker = checker.as_ref();
    let denials = &exit.typed_denials;
    if exit.success() {
        let protective = denials.iter().filter(|denial| denial.cause.is_protection());
        return denials::list_denial_notes(
            &Vec::from_iter(protective.cloned()),
            &command_line,
            checker,
        );
    }

    let mut notes = Vec::from_iter(syscalls::format_syscall_note(exit, &command_line));
    // A command that had to be killed may have been blocked on a path that these would look at.
    let was_killed = matches!(exit.outcome, Outcome::Timeout | Outcome::Signaled(_));
    if let Some(checker) = checker.filter(|_| !was_killed) {
        if exit.code() == 127 && inherits_search_path(checker.sandbox) {
            notes.extend(programs::format_search_path_note(&command_line, checker));
        }
        notes.extend(paths::format_repository_note(&command_line, checker));
        notes.extend(paths::format_removal_note(&command_line, checker));
        notes.extend(paths::list_path_notes(&command_line, denials, checker));
    }
    notes.extend(denials::list_denial_notes(denials, &command_line, checker));
    if denials.iter().any(|denial| denial.cause == DenialCause::LoopbackRefused) {
        notes.extend(network::format_loopback_note(&command_line, checker));
    }
    if let Some(checker) = checker.filter(|_| notes.is_empty()) {
        notes = landlock::list_landlock_notes(exit, &command_line, checker);
    }
    notes
}

/// Whether the `PATH` of `sandbox` is derived from the caller's.
fn inherits_search_path(sandbox: &Sandbox) -> bool {
    sandbox.filesystem_mode == FilesystemMode::Private
        && sandbox.image.is_none()
        && sandbox.env.0.iter().all(|(name, _)| name != "PATH")
}
