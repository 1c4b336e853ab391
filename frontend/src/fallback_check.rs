//! Checks a command's protected files from the caller's process, if its supervisor was killed.

use ravelin_proto::denial::Denial;
use ravelin_proto::request::Request;

use crate::messages::denials::format_denial;
use crate::{Error, Result};

/// How many quarantined files an error message names.
const MAX_NAMED_FILES: usize = 10;

#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct FallbackCheck {
    #[cfg(target_os = "linux")]
    check: ravelin_sandbox::FallbackCheck,
    pub request: Request,
}

impl FallbackCheck {
    /// Must be called before the command of `request` starts.
    pub fn new(request: Request) -> Self {
        Self {
            #[cfg(target_os = "linux")]
            check: ravelin_sandbox::FallbackCheck::record_start_time(),
            request,
        }
    }

    /// Quarantines what the command wrote to the host's files, and returns that.
    pub fn check_changes(self) -> Result<Vec<Denial>> {
        #[cfg(target_os = "linux")]
        if !self.request.checked_trees.is_empty() && self.request.overlay.is_none() {
            return self.check.check_changes(self.request).map_err(|error| {
                let error = Error::from_request_error(error);
                Error::Lost(format!("the sandbox was killed, and the files that it wrote could not be checked: {error}"))
            });
        }
        Ok(Vec::new())
    }
}

/// Adds to `error`, the loss of a sandbox, the files that were then quarantined.
pub fn add_denials_to_error(error: Error, denials: Vec<Denial>) -> Error {
    let Error::Lost(mut message) = error else { return error };
    for denial in denials.into_iter().take(MAX_NAMED_FILES).map(format_denial) {
        message += &format!("; {}: {}", denial.path, denial.rule);
    }
    Error::Lost(message)
}
