//! The rules that a sandbox's profiles and named home add to its own.

use std::ffi::OsString;
use std::path::PathBuf;

use ravelin_proto::net::NetRule;
use ravelin_proto::request::{Access, PathRule, Request};

use crate::caller::CallerContext;
use crate::storage::{StorageDirectory, write_home_files};
use crate::{Error, Result, Sandbox};

/// The network rule that stands for the registries of a sandbox's profiles.
const REGISTRIES_KEYWORD: &str = "registries";

#[derive(Default)]
pub struct Presets {
    pub paths: Vec<PathRule>,
    pub variables: Vec<(OsString, OsString)>,
    pub secrets: Vec<String>,
    registries: Vec<NetRule>,
    /// The directories in `paths` that are created on first use.
    directories: Vec<StorageDirectory>,
    home: Option<PathBuf>,
}

impl Presets {
    /// Resolves the presets of `sandbox`, whose own grants are `grants`. Creates nothing.
    pub fn resolve(sandbox: &Sandbox, caller: &CallerContext, grants: &[PathRule]) -> Result<Self> {
        let mut presets = Self::default();
        if let Some(name) = &sandbox.home {
            let home = StorageDirectory::locate_home(caller, name)?;
            presets.variables.push(("HOME".into(), home.get_path().into()));
            presets.home = Some(home.get_path());
            presets.add_directory(home);
        }
        #[cfg(feature = "config")]
        for name in &sandbox.profiles {
            let profile = crate::Profile::load(name)?;
            presets.add_profile(&profile, sandbox, caller, grants);
            presets.secrets.extend(profile.select_secrets(sandbox, &presets.secrets));
        }
        #[cfg(not(feature = "config"))]
        let _ = grants;
        Ok(presets)
    }

    #[cfg(feature = "config")]
    pub fn add_profile(
        &mut self,
        profile: &crate::Profile,
        sandbox: &Sandbox,
        caller: &CallerContext,
        grants: &[PathRule],
    ) {
        // The workspace is the write grant that contains the working directory, or else the first.
        let writable = grants.iter().filter(|rule| rule.access == Access::Write);
        let writable = Vec::from_iter(writable.flat_map(|rule| rule.path.canonicalize()));
        let workspace = writable.iter().find(|path| caller.cwd.starts_with(path));
        let workspace = workspace.or(writable.first()).unwrap_or(&caller.cwd);
        let home = sandbox.home.as_deref();
        let cache = StorageDirectory::locate_cache(caller, &profile.name, home, workspace);
        let state = StorageDirectory::locate_state(caller, &profile.name, home, workspace);
        let resolved = profile.resolve(caller, grants, &cache.get_path(), &state.get_path());
        let to_rule = |path| PathRule { path, access: Access::Read };
        self.paths.extend(resolved.readable_paths.into_iter().map(to_rule));
        self.variables.extend(resolved.variables);
        self.registries.extend(profile.registries.iter().cloned());
        if resolved.uses_cache {
            self.add_directory(cache);
        }
        if resolved.uses_state {
            self.add_directory(state);
        }
    }

    fn add_directory(&mut self, directory: StorageDirectory) {
        self.paths.push(PathRule { path: directory.get_path(), access: Access::Write });
        self.directories.push(directory);
    }

    /// Returns the profiles' registries if the network rule `text` is the keyword for them.
    pub fn expand_net_rule(&self, text: &str) -> Result<Option<&[NetRule]>> {
        if !text.trim().eq_ignore_ascii_case(REGISTRIES_KEYWORD) {
            Ok(None)
        } else if self.registries.is_empty() {
            Err(Error::Invalid(format!(
                "--net {REGISTRIES_KEYWORD} needs a --profile that lists some"
            )))
        } else {
            Ok(Some(&self.registries))
        }
    }

    /// Creates the persistent directories, and adds the grants to `request`.
    pub fn apply_to(self, request: &mut Request) -> Result<()> {
        self.directories.iter().try_for_each(StorageDirectory::create)?;
        if let Some(home) = &self.home {
            write_home_files(home, request)?;
        }
        request.paths.extend(self.paths);
        Ok(())
    }
}
