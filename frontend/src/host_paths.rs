//! The path rules of a Moltis file, which depend on the file system at the time of each command.

use std::path::{Path, PathBuf};

use ravelin_proto::request::{Access, PathRule};

use crate::Result;
use crate::caller::CallerContext;

#[derive(Clone, Debug, Default)]
pub struct HostPaths {
    /// A path that does not exist is skipped, as Moltis skips it.
    pub writable: Vec<PathBuf>,
    /// If set, this directory and the working directory are read-only wherever `writable` covers
    /// them.
    pub read_only_workspace: Option<PathBuf>,
}

impl HostPaths {
    /// Returns the grants for a command that starts in `cwd`, or else in the caller's directory.
    pub fn resolve_rules(
        &self,
        caller: &CallerContext,
        cwd: Option<&Path>,
    ) -> Result<Vec<PathRule>> {
        let mut read_only = Vec::new();
        if let Some(workspace) = &self.read_only_workspace {
            for directory in [workspace, cwd.unwrap_or(Path::new("."))] {
                read_only.extend(caller.resolve_path(directory)?.canonicalize());
            }
        }
        let mut rules = Vec::new();
        for path in &self.writable {
            let path = caller.resolve_path(path)?;
            let Ok(target) = path.canonicalize() else { continue };
            let access = if read_only.contains(&target) { Access::Read } else { Access::Write };
            rules.push(PathRule { path, access });
            let covered = read_only.iter().filter(|directory| directory.starts_with(&target));
            rules.extend(covered.map(|path| PathRule { path: path.clone(), access: Access::Read }));
        }
        Ok(rules)
    }
}
