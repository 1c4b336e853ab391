//! The result of a run, in the form that `--report` prints.

use std::ffi::OsStr;
use std::io;

use crate::{Denial, Error, Exit, Layers, Outcome, Via};

const VERSION: u32 = 1;

/// The result of a run. Serialized as JSON, it is what `ravelin run --report` writes.
///
/// ```
/// let exit = ravelin::Sandbox::new().command("false").status()?;
/// let report = ravelin::Report::from_exit(&exit, "false".as_ref());
/// assert_eq!((report.outcome, report.code), ("exited", 1));
/// # Ok::<(), ravelin::Error>(())
/// ```
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of the format.
    pub version: u32,
    /// `exited`, `signaled`, `timeout`, `out-of-memory`, `exec-failed`, `refused` or `lost`.
    pub outcome: &'static str,
    /// The exit code of `ravelin run`.
    pub code: u8,
    /// The signal that killed the command.
    pub signal: Option<i32>,
    /// The cause, unless the outcome is `exited` or `signaled`.
    pub reason: Option<String>,
    /// The backend's name.
    pub via: Option<&'static str>,
    /// The kind that the helper attested.
    pub kind: Option<String>,
    /// See [`Confinement::layers`](crate::Confinement::layers).
    pub layers: Option<Layers>,
    /// See [`Confinement::warnings`](crate::Confinement::warnings).
    pub warnings: Vec<String>,
    /// See [`Exit::denials`].
    pub denials: Option<Vec<Denial>>,
    /// See [`Exit::masking_count`].
    pub masking_count: Option<u64>,
    /// See [`Confinement::ports`](crate::Confinement::ports). The key is absent if there is none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<crate::PublishRule>,
    /// The overlay that received the command's writes. The key is absent if there is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overlay: Option<ReportOverlay>,
    /// The resource usage.
    pub usage: Option<ReportUsage>,
}

/// The changes in an overlay after a command, including those of earlier commands.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct ReportOverlay {
    /// The overlay's name.
    pub name: String,
    /// The first 10,000 paths at which it differs from the host. `None` if it cannot be read.
    pub changed_paths: Option<Vec<String>>,
    /// The number of all such paths.
    pub change_count: Option<usize>,
}

impl ReportOverlay {
    const MAX_PATHS: usize = 10_000;

    fn read(name: &str) -> Self {
        #[cfg(target_os = "linux")]
        let paths = crate::Overlay::locate(name).list_changed_paths().ok();
        #[cfg(not(target_os = "linux"))]
        let paths = None::<Vec<std::path::PathBuf>>;
        Self {
            name: name.into(),
            change_count: paths.as_ref().map(Vec::len),
            changed_paths: paths.map(|paths| {
                let listed = paths.iter().take(Self::MAX_PATHS);
                listed.map(|path| path.to_string_lossy().into_owned()).collect()
            }),
        }
    }
}

/// [`Usage`](crate::Usage), with the unit in each name.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct ReportUsage {
    /// The time from start to exit.
    pub wall_seconds: f64,
    /// The CPU time in user mode.
    pub user_seconds: f64,
    /// The CPU time in the kernel.
    pub system_seconds: f64,
    /// The largest resident set of any one process.
    pub max_rss_bytes: u64,
}

impl Report {
    /// The exit code of a run that was refused or lost.
    pub const ERROR_CODE: u8 = 125;

    /// Describes the `exit` of a command whose first argument is `program`. If the command had an
    /// overlay, this reads the overlay's changes from the disk.
    pub fn from_exit(exit: &Exit, program: &OsStr) -> Self {
        let Exit { outcome, via, confinement, denials, usage, .. } = exit;
        let (outcome, signal) = match outcome {
            Outcome::Exited(_) => ("exited", None),
            Outcome::Signaled(signal) => ("signaled", Some(*signal)),
            Outcome::Timeout => ("timeout", None),
            Outcome::OutOfMemory => ("out-of-memory", Some(libc::SIGKILL)),
            Outcome::ExecFailed(_) => ("exec-failed", None),
        };
        Self {
            version: VERSION,
            outcome,
            code: exit.code(),
            signal,
            reason: exit.format_reason(program),
            via: Some(via.name()),
            kind: confinement.kind.clone(),
            layers: Some(confinement.layers.clone()),
            warnings: confinement.warnings.clone(),
            denials: denials.clone(),
            ports: confinement.ports.clone(),
            overlay: confinement.overlay.as_deref().map(ReportOverlay::read),
            masking_count: Some(exit.masking_count),
            usage: Some(ReportUsage {
                wall_seconds: usage.wall.as_secs_f64(),
                user_seconds: usage.user.as_secs_f64(),
                system_seconds: usage.system.as_secs_f64(),
                max_rss_bytes: usage.max_rss,
            }),
        }
    }

    /// Describes a run that failed with `error`. The outcome is `refused` only if the command did
    /// not start.
    pub fn from_error(error: &Error, via: Option<Via>) -> Self {
        Self {
            version: VERSION,
            outcome: if matches!(error, Error::Lost(_)) { "lost" } else { "refused" },
            code: Self::ERROR_CODE,
            reason: Some(error.to_string()),
            via: via.map(Via::name),
            ..Self::default()
        }
    }
}

impl Exit {
    /// Returns why `program` ended, unless it exited or was killed by a signal.
    pub fn format_reason(&self, program: &OsStr) -> Option<String> {
        Some(match self.outcome {
            Outcome::Exited(_) | Outcome::Signaled(_) => return None,
            Outcome::Timeout => "the command timed out".into(),
            Outcome::OutOfMemory => "the command ran out of memory, and was killed".into(),
            Outcome::ExecFailed(_) if self.code() == 127 => {
                format!("{}: command not found in the sandbox", program.display())
            }
            Outcome::ExecFailed(errno) => {
                format!("cannot run {}: {}", program.display(), io::Error::from_raw_os_error(errno))
            }
        })
    }
}
