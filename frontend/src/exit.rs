//! A command's exit status.

use ravelin_proto::denial::{self as wire, DenialCause};
use ravelin_proto::outcome::ExitReport;
use rustix::io::Errno;
use rustix::process::Signal;

use crate::messages::denials::format_denial;
use crate::platform::list_loopback_listeners;
use crate::{Confinement, Denial, Outcome, Usage, Via};

/// A command's exit status, confinement and denials.
///
/// ```
/// let exit = ravelin::Sandbox::new().command("no-such-program").status()?;
/// assert!(matches!(exit.outcome, ravelin::Outcome::ExecFailed(_)));
/// assert_eq!(exit.code(), 127);
/// # Ok::<(), ravelin::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exit {
    /// The cause of the exit.
    pub outcome: Outcome,
    /// The backend that ran the command.
    pub via: Via,
    /// What the kernel confirmed.
    pub confinement: Confinement,
    /// The denied operations. `None` means that none was observed, but that observation was
    /// incomplete.
    pub denials: Option<Vec<Denial>>,
    /// How many occurrences of a secret's value were replaced with asterisks in responses to it.
    pub masking_count: u64,
    /// The resource usage.
    pub usage: Usage,
    /// `denials`, before they were rendered as text.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub(crate) typed_denials: Vec<wire::Denial>,
}

impl Exit {
    pub(crate) fn new(exit_report: ExitReport, via: Via, confinement: Confinement) -> Self {
        let ExitReport { outcome, denials, denials_are_complete, masking_count, usage } =
            exit_report;
        let mut typed_denials = Vec::from_iter(denials.into_iter().filter(would_succeed_on_host));
        // With an overlay, the directory at that path is the host's, which must stay as it is.
        if confinement.overlay.is_none() {
            typed_denials.retain(|denial| !remove_emptied_directory(denial));
        }
        let denials = Vec::from_iter(typed_denials.iter().cloned().map(format_denial));
        let denials = (denials_are_complete || !denials.is_empty()).then_some(denials);
        Self { outcome, via, confinement, denials, masking_count, usage, typed_denials }
    }

    /// Whether it exited with status 0.
    pub fn success(&self) -> bool {
        self.outcome == Outcome::Exited(0)
    }

    /// Returns the exit code of `ravelin run`: the command's own, 128 plus the signal number, 124
    /// for a timeout, 127 for a program that is not found and 126 for one that cannot be executed.
    pub fn code(&self) -> u8 {
        match self.outcome {
            Outcome::Exited(code) => code,
            Outcome::Signaled(signal) => 128 | signal as u8,
            Outcome::OutOfMemory => 128 | Signal::KILL.as_raw() as u8,
            Outcome::Timeout => 124,
            Outcome::ExecFailed(errno) if errno == Errno::NOENT.raw_os_error() => 127,
            Outcome::ExecFailed(_) => 126,
        }
    }
}

/// Whether the operation would have succeeded on the host. A sandbox cannot tell a file that it
/// hides from one that the host lacks too.
fn would_succeed_on_host(denial: &wire::Denial) -> bool {
    if denial.cause == DenialCause::LoopbackRefused {
        return !list_loopback_listeners().is_empty();
    }
    match &denial.cause {
        DenialCause::Ungranted(grant) => grant.path.is_relative() || grant.path.exists(),
        _ => true,
    }
}

/// Removes the empty directory that a mount kept git from removing, if `denial` names one. Returns
/// whether it did.
fn remove_emptied_directory(denial: &wire::Denial) -> bool {
    matches!(denial.cause, DenialCause::EmptiedMountPoint(_))
        && std::fs::remove_dir(&denial.target).is_ok()
}
