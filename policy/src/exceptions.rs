//! The exceptions to a request's own denies and masks.

use std::path::Path;

use ravelin_proto::error::RequestError;
use ravelin_proto::pattern::Pattern;

use crate::deny::{ResolvedDeny, list_sidecar_suffixes};
use crate::host::HostFilesystem;
use crate::matcher::{MatchState, PathMatcher};

#[derive(Default)]
pub struct DenyExceptions {
    absolute: PathMatcher<()>,
    /// These match only the part of a path below its grant, so that the name of a directory above
    /// the workspace lifts no deny.
    relative: PathMatcher<()>,
}

impl DenyExceptions {
    /// Adds `pattern`. It applies to the target of a symlink in it only if that symlink is not
    /// `is_writable`, since an earlier command could have created it.
    pub fn insert(
        &mut self,
        pattern: &Pattern,
        host: &dyn HostFilesystem,
        is_writable: impl Fn(&Path) -> bool,
    ) -> Result<(), RequestError> {
        let mut resolved = ResolvedDeny::resolve(pattern, host)?;
        if resolved.symlinks.iter().any(|symlink| is_writable(symlink)) {
            resolved.forms.truncate(1);
        }
        let matcher = if resolved.is_absolute { &mut self.absolute } else { &mut self.relative };
        resolved.insert_into(
            matcher,
            list_sidecar_suffixes(pattern.as_str().as_ref(), host),
            || (),
        );
        Ok(())
    }

    /// Returns the states of `path`, whose outermost grant is `grant`. One is `None` if an exception
    /// matches `path` or an ancestor.
    pub fn match_path(&self, path: &Path, grant: Option<&Path>) -> Vec<Option<MatchState>> {
        let relative_path = grant.and_then(|grant| path.strip_prefix(grant).ok());
        let relative_path = Path::new("/").join(relative_path.unwrap_or(Path::new("")));
        let get_state = |matcher: &PathMatcher<()>, path: &Path, is_relative| {
            let mut is_matched = false;
            let state = matcher.match_path(path, is_relative, |()| is_matched = true);
            (!is_matched).then_some(state)
        };
        vec![
            get_state(&self.absolute, path, false),
            get_state(&self.relative, &relative_path, true),
        ]
    }
}
