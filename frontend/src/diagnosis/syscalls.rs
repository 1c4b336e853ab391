//! Explains failures that the seccomp filter causes. The kernel does not report a blocked system
//! call, so the cause is inferred from the exit status and the programs.

use super::command_line::CommandLine;
use crate::{Exit, Outcome};

#[rustfmt::skip]
const BROWSERS: &[&str] = &[
    "chrome", "chrome-headless-shell", "chromium", "chromium-browser", "electron", "google-chrome",
    "google-chrome-stable",
];
#[rustfmt::skip]
const NAMESPACE_PROGRAMS: &[&str] = &[
    "buildah", "bwrap", "chroot", "crun", "firejail", "flatpak", "mount", "nsenter", "nsjail",
    "podman", "runc", "srt", "unshare",
];
const SETUID_PROGRAMS: &[&str] = &["doas", "pkexec", "su", "sudo"];

/// Returns a note if a blocked system call probably caused `exit`.
pub fn format_syscall_note(exit: &Exit, command_line: &CommandLine) -> Option<String> {
    const CAUSE: &str = "needs namespaces or mounts, whose system calls the sandbox blocks";
    if !exit.confinement.layers.seccomp || matches!(exit.outcome, Outcome::ExecFailed(_)) {
        return None;
    }
    if i32::from(exit.code()) == 128 + libc::SIGSYS {
        return Some(
            "a process was killed by SIGSYS, as happens to a 32-bit program: the sandbox allows only \
             64-bit system calls, and no flag changes that"
                .into(),
        );
    }
    let has_own_sandbox = !command_line.arguments.iter().any(|argument| argument == "--no-sandbox");
    if let Some(name) = command_line.find_program(BROWSERS).filter(|_| has_own_sandbox) {
        Some(format!("{name}'s own sandbox {CAUSE}: pass --no-sandbox to {name}"))
    } else if let Some(name) = command_line.find_program(NAMESPACE_PROGRAMS) {
        Some(format!(
            "{name} {CAUSE}: no flag allows a nested sandbox, so run the command without {name}"
        ))
    } else {
        let name = command_line.find_program(SETUID_PROGRAMS)?;
        Some(format!("{name} cannot gain privileges in a sandbox, and no flag changes that"))
    }
}
