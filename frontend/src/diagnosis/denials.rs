//! Selects and orders the denials that probably caused a failure.

use std::path::Path;

use ravelin_proto::denial::{Denial, DenialCause, Operation};
use ravelin_proto::request::Access;

use super::command_line::CommandLine;
use super::hints::HintChecker;
use super::network::list_destinations;
use crate::messages::denials::format_denial;

const MAX_LISTED_DENIALS: usize = 3;

/// Programs probe these, and continue if that fails.
const PROBED_DIRECTORIES: [&str; 5] =
    ["/proc", "/sys", "/run/nscd", "/var/run/nscd", "/run/systemd/userdb"];
#[rustfmt::skip]
const PROBED_NAMES: [&str; 12] = [
    "__pycache__", ".bash_history", ".bash_profile", ".bashrc", ".gitconfig", ".inputrc", ".lesshst",
    ".node_repl_history", ".profile", ".python_history", ".terminfo", ".zshenv",
];

/// Returns a note for each of the likeliest causes in `denials`, which are in chronological order.
/// A session has no `checker`.
pub fn list_denial_notes(
    denials: &[Denial],
    command_line: &CommandLine,
    checker: Option<&HintChecker>,
) -> Vec<String> {
    let is_named = |denial: &Denial| {
        let CommandLine { programs, arguments, output_paths, .. } = command_line;
        let mut tokens = programs.iter().chain(arguments).chain(output_paths);
        tokens.any(|token| Path::new(&denial.target).ends_with(token.trim_start_matches("./")))
    };
    // The last denial before the exit is the likeliest cause, so the stable sort starts from it.
    let mut causes = Vec::from_iter(denials.iter().rev().filter(|denial| {
        denial.cause != DenialCause::LoopbackRefused
            && (is_named(denial) || !is_harmless_probe(denial))
    }));
    causes.sort_by_cached_key(|denial| {
        (!is_named(denial), matches!(denial.cause, DenialCause::Ungranted(_)))
    });

    let format_note = |denial: &&Denial| {
        let crate::Denial { operation, path, rule, remedy } = format_denial((*denial).clone());
        let hint = checker.and_then(|checker| refine_hint(denial, &remedy, command_line, checker));
        format!("denied: {operation} {path} ({rule}): {}", hint.unwrap_or(remedy))
    };
    let mut notes = Vec::from_iter(causes.iter().take(MAX_LISTED_DENIALS).map(format_note));
    if causes.len() > notes.len() {
        notes.push(format!("and {} more, which --report lists", causes.len() - notes.len()));
    }
    notes
}

fn is_harmless_probe(denial: &Denial) -> bool {
    let path = Path::new(&denial.target);
    let has_name = |name: &&str| path.iter().any(|component| component == *name);
    match denial.cause {
        DenialCause::Ungranted(_) => {
            PROBED_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
                || PROBED_NAMES.iter().any(has_name)
        }
        DenialCause::Dumpable => true,
        _ => denial.operation != Operation::Read && has_name(&"__pycache__"),
    }
}

/// Returns a replacement for `hint`, if the flag in it would not work with the caller's other rules.
fn refine_hint(
    denial: &Denial,
    hint: &str,
    command_line: &CommandLine,
    checker: &HintChecker,
) -> Option<String> {
    match &denial.cause {
        DenialCause::NoNetwork => {
            let destination = denial.target.parse().ok();
            let named = list_destinations(command_line).into_iter().next();
            Some(checker.suggest_net_rule(named.or(destination).as_ref()))
        }
        DenialCause::Ungranted(grant) if grant.path.starts_with("/proc") => {
            Some("no flag can allow it".into())
        }
        DenialCause::Ungranted(grant) if !has_host_access(&grant.path, grant.access) => {
            Some("the host's file permissions deny it too".into())
        }
        DenialCause::Ungranted(grant) if grant.is_within_policy => {
            Some(checker.suggest_grant(&grant.path, grant.access))
        }
        DenialCause::Ungranted(_) => None,
        // Any other suggested grant also replaces the default workspace.
        _ => (checker.sandbox.writes_current_dir && hint.starts_with("--write"))
            .then(|| format!("--write . {hint}")),
    }
}

/// Whether the caller has `access` to `path` outside a sandbox.
pub fn has_host_access(path: &Path, access: Access) -> bool {
    let mode = match access {
        Access::Read => rustix::fs::Access::READ_OK,
        Access::Write | Access::Socket => rustix::fs::Access::WRITE_OK,
    };
    // What is written there are the caller's own terminals.
    path == Path::new("/dev/pts") || rustix::fs::access(path, mode).is_ok()
}
