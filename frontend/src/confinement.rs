//! What the kernel enforces on a command.

use ravelin_proto::enforcement::EnforcementReport;

use crate::messages::warnings::format_warning;
use crate::{Layers, PublishRule, UngrantedDirectory};

/// What the kernel enforces on a command.
#[derive(Clone, Debug, Default, serde::Deserialize, serde::Serialize)]
pub struct Confinement {
    /// The kind that the helper attested. The direct backends have none.
    pub kind: Option<String>,
    /// Each mechanism that the kernel accepted.
    pub layers: Layers,
    /// Each layer that is missing although its rules are enforced, and each rule that a best-effort
    /// run left out.
    pub warnings: Vec<String>,
    /// Whether every rule on paths is enforced.
    pub isolates_files: bool,
    /// The caller's working directory, if no grant covers it. Relative writes then fail.
    pub ungranted_directory: Option<UngrantedDirectory>,
    /// The name of the overlay that receives its writes.
    pub overlay: Option<String>,
    /// The published ports, each with the host's port that it is bound to. For a command in a
    /// session, see [`Session::list_ports`](crate::Session::list_ports).
    pub ports: Vec<PublishRule>,
}

impl Confinement {
    /// Renders `report`, with the frontend's `extra_warnings` after its own.
    pub(crate) fn from_report(report: EnforcementReport, extra_warnings: &[String]) -> Self {
        let EnforcementReport {
            kind,
            layers,
            warnings,
            isolates_files,
            ungranted_directory,
            overlay,
            ports,
        } = report;
        let warnings =
            warnings.iter().map(format_warning).chain(extra_warnings.iter().cloned()).collect();
        Self { kind, layers, warnings, isolates_files, ungranted_directory, overlay, ports }
    }

    /// Emits each warning as a `tracing` event.
    pub(crate) fn log_warnings(&self) {
        for warning in &self.warnings {
            tracing::warn!(target: "ravelin", "{warning}");
        }
    }
}
