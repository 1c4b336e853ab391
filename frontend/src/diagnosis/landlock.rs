//! Explains what the `landlock` backend cannot provide without mounts. The broker sees only some of
//! the denials, so these notes name possible causes.

use std::path::{Path, PathBuf};

use ravelin_policy::plan::{DIRECTORY_SERVICE_SOCKETS, StreamExposure};
use ravelin_proto::request::Access;

use super::command_line::CommandLine;
use super::hints::HintChecker;
use crate::{Exit, Outcome, Via};

/// Programs and shell keywords that use no shared directory and look up no user.
#[rustfmt::skip]
const SIMPLE_PROGRAMS: &[&str] = &[
    ":", "[", "[[", "}", "bash", "cat", "cd", "cmp", "cp", "dash", "diff", "done", "echo", "exit",
    "false", "fi", "find", "git", "grep", "head", "kill", "ls", "mkdir", "mv", "printf", "read", "rg",
    "rm", "sed", "set", "sh", "sleep", "tail", "test", "touch", "true", "wc",
];

/// The directories that other backends make private, each with its use.
const SHARED_DIRECTORIES: [(&str, &str); 2] =
    [("/dev/shm", "shared memory and semaphores"), ("/tmp", "files outside TMPDIR")];

/// Returns the notes for a command on the `landlock` backend whose failure has no other explanation.
pub fn list_landlock_notes(
    exit: &Exit,
    command_line: &CommandLine,
    checker: &HintChecker,
) -> Vec<String> {
    let is_simple =
        |program: &String| SIMPLE_PROGRAMS.contains(&program.rsplit('/').next().unwrap_or(program));
    if exit.via != Via::Landlock
        || !exit.confinement.isolates_files
        || !matches!(exit.outcome, Outcome::Exited(..126) | Outcome::Signaled(libc::SIGABRT))
        || command_line.programs.iter().all(is_simple)
    {
        return Vec::new();
    }
    let directory_note = format_directory_note(command_line, checker);
    format_account_note(checker).into_iter().chain(directory_note).collect()
}

/// Returns a note if the command mentions a shared directory that is not granted.
fn format_directory_note(command_line: &CommandLine, checker: &HintChecker) -> Option<String> {
    // A broker that checks every write would have reported a denied one.
    let rules = checker.get_plan().filter(|plan| !plan.enforces_restrictions())?.path_rules();
    let is_mentioned = |path: &str| {
        ["/", "'", "\""].iter().any(|end| command_line.mentions_text(&format!("{path}{end}")))
    };
    let missing = SHARED_DIRECTORIES.iter().filter(|(path, _)| {
        let decision = rules.evaluate_path(path.as_ref());
        decision.restriction.is_none()
            && !rules.is_granted(path.as_ref(), Access::Write)
            && is_mentioned(path)
    });
    let hints = Vec::from_iter(missing.map(|(path, purpose)| {
        format!("{} for {purpose}", checker.format_grant_flags(path.as_ref(), Access::Write))
    }));
    (!hints.is_empty()).then(|| {
        format!(
            "the landlock backend cannot make system directories private. If the command needs one, \
             grant the host's: {}",
            hints.join("; ")
        )
    })
}

/// Returns a note if the caller's records come from a directory service that is not granted.
fn format_account_note(checker: &HintChecker) -> Option<String> {
    let plan = checker.get_plan()?;
    plan.get_brokered_account()?;
    let service = DIRECTORY_SERVICE_SOCKETS.iter().map(Path::new).find(|path| path.exists())?;
    let mut flags = Vec::new();
    let mut sockets = vec![PathBuf::from(service)];
    if let Ok(entries) = service.read_dir() {
        flags.push(checker.format_grant_flags(service, Access::Read));
        sockets = entries.flatten().map(|entry| entry.path()).collect();
        sockets.sort();
    }
    flags.extend(sockets.iter().map(|socket| checker.format_grant_flags(socket, Access::Socket)));
    let is_served = plan.get_syscall_rules(StreamExposure::default()).brokered.connections;
    let consequence = match is_served {
        true => "other users have no name, nor has yours if the C library lacks nscd support",
        false => "your user has no name",
    };
    Some(format!(
        "the directory service is not granted, so {consequence}: {} would allow it",
        flags.join(" ")
    ))
}
