//! Selects the backend that runs a command.

use ravelin_proto::request::FilesystemMode;

use crate::{Error, Result, Sandbox, Via, platform};

impl Sandbox {
    /// Returns the backend that a command tries first.
    pub fn route(&self) -> Via {
        self.list_backends()[0]
    }

    pub(crate) fn is_helper_in_use(&self) -> bool {
        self.via == Via::Helper || self.require_kind.is_some() || self.helper.is_required()
    }

    /// Rejects a configuration file's attempt to bypass or weaken the helper's policy. Whoever can
    /// write such a file need not be the caller.
    pub(crate) fn check_config_overrides(&self) -> Result<()> {
        let (setting, flag) = if self.config.selects_direct_backend {
            (format!("via = \"{}\"", self.via), format!("--via {}", self.via))
        } else if self.config.selects_best_effort {
            ("best_effort = true".into(), "--best-effort".into())
        } else {
            return Ok(());
        };
        if !self.is_helper_in_use() {
            return Ok(());
        }
        Err(Error::new_refusal(
            crate::ErrorCode::Unauthorized,
            format!(
                "a configuration file cannot set {setting} where the helper is in use: \
             remove the key, or pass {flag}"
            ),
        ))
    }

    /// Returns the backends to try, in order.
    pub(crate) fn list_backends(&self) -> &'static [Via] {
        match self.via {
            _ if self.config.selects_direct_backend && self.is_helper_in_use() => &[Via::Helper],
            Via::Helper => &[Via::Helper],
            Via::Userns => &[Via::Userns],
            Via::Landlock => &[Via::Landlock],
            Via::Auto if self.is_helper_in_use() => &[Via::Helper],
            // Without namespaces, the command sees exactly the caller's file system.
            Via::Auto
                if self.filesystem_mode == FilesystemMode::Host
                    && platform::get_landlock_abi().is_some() =>
            {
                &[Via::Landlock, Via::Userns]
            }
            Via::Auto => &[Via::Userns, Via::Landlock],
        }
    }
}
