//! Reports denials to the command that caused them.

use std::sync::Arc;

use ravelin_proto::denial::Operation;
use ravelin_proto::egress::{CommandId, NetworkCause, NetworkDenial};

use crate::host_validator::ValidationError;
use crate::reports::Reports;

/// Reports denials as those of `command_id`.
#[derive(Clone)]
pub struct Denials {
    pub reports: Arc<Reports>,
    pub command_id: CommandId,
}

impl Denials {
    pub fn add(&self, operation: Operation, target: &str, cause: NetworkCause) {
        let denial =
            NetworkDenial { operation, target: truncate(target), cause, is_session_wide: false };
        self.reports.add_denial(self.command_id, denial);
    }

    /// Reports that a connection to `destination` failed host validation.
    pub fn add_validation_error(&self, destination: &str, error: &ValidationError) {
        let (target, cause) = match error {
            ValidationError::OtherHost(other) => {
                (other.as_str(), NetworkCause::OtherHost { destination: truncate(destination) })
            }
            ValidationError::MissingHostname(message) => {
                (destination, NetworkCause::MissingHostname(*message))
            }
            ValidationError::Malformed(message) => {
                (destination, NetworkCause::MalformedMessage(*message))
            }
        };
        self.add(Operation::Connect, target, cause);
    }
}

/// Truncates a string that a peer chose, so that its denial fits in one datagram.
pub fn truncate(value: impl ToString) -> String {
    value.to_string().chars().take(320).collect()
}
