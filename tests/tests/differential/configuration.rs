//! The sandboxes that are compared with the host.

use std::fmt;

use ravelin_tests::workspace::{Backend, select_backends};

use crate::is_full_run;

#[derive(Clone, Copy)]
pub struct Configuration {
    pub backend: Backend,
    pub has_deny: bool,
    pub has_overlay: bool,
}

impl Configuration {
    pub fn get_flags(self) -> String {
        let deny = if self.has_deny { "--deny **/.env " } else { "" };
        format!("{deny}{}", if self.has_overlay { "--overlay task" } else { "" })
    }
}

impl fmt::Display for Configuration {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", format!("{} {}", self.backend.name(), self.get_flags()).trim_end())
    }
}

/// Lists each backend without and with a deny, and both with an overlay where it has those. The quick
/// part has each backend once, with the deny on every other one, and one overlay. `case_index`
/// selects which.
pub fn list_configurations(case_index: usize) -> Vec<Configuration> {
    let is_selected = |&Configuration { backend, has_deny, has_overlay }: &Configuration| {
        let parity = (case_index + backend as usize).is_multiple_of(2);
        match has_overlay {
            false => is_full_run() || has_deny == parity,
            true if backend == Backend::Landlock => false,
            true => is_full_run() || parity && has_deny != (case_index / 2).is_multiple_of(2),
        }
    };
    let variants = [(false, false), (true, false), (false, true), (true, true)];
    select_backends(&[Backend::Helper, Backend::Userns, Backend::Landlock])
        .flat_map(|backend| {
            variants.map(|(has_deny, has_overlay)| Configuration { backend, has_deny, has_overlay })
        })
        .filter(is_selected)
        .collect()
}
