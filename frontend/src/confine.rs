//! Confines a command that the caller spawns by itself.

use std::ffi::OsString;
use std::process;

use ravelin_proto::request::{Access, FilesystemMode, Protection};

use crate::caller::CallerContext;
use crate::request::environment;
use crate::{Confinement, Error, Result, Sandbox, Via, platform};

impl Sandbox {
    /// Makes a `std` command confine itself between its fork and its exec, with no helper and no
    /// second program. For tokio's, pass `command.as_std_mut()`.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// # let (workspace, secret) = (directory.path().join("work"), directory.path().join("secret"));
    /// # std::fs::create_dir(&workspace)?;
    /// # std::fs::write(&secret, "dummy")?;
    /// let mut command = std::process::Command::new("cat");
    /// ravelin::Sandbox::new().write(workspace).confine(&mut command)?;
    /// let output = command.arg(secret).output()?;
    /// assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// The environment is cleaned, but for what was set on `command`. Nothing supervises it, so
    /// there is no timeout, report of denials or protection of git's hooks, and what it leaves
    /// running goes on, confined. The git directory of a linked worktree is read-only unless it is
    /// granted. Each warning also goes to `tracing`.
    pub fn confine(&self, command: &mut process::Command) -> Result<Confinement> {
        if self.via == Via::Helper {
            return Err(Error::Invalid("`confine` does not go through the helper".into()));
        }
        let caller = CallerContext::capture();
        // With no supervisor, a write grant on a git directory would include its hooks.
        let (mut request, git_directories) = self.build_request(&caller, Access::Read)?;
        let mut warnings = self.config.warnings.clone();
        warnings.extend(git_directories.iter().map(|directory| {
            format!(
                "`confine` grants the git directory {directory:?} read-only, because it cannot \
                 protect its hooks: to commit, pass it to `Sandbox::write`"
            )
        }));
        if self.timeout.is_some() {
            let message = "`confine` cannot enforce a timeout: run it by `Sandbox::command`";
            if !self.best_effort {
                return Err(Error::Unenforceable(message.into()));
            }
            warnings.push(message.into());
        }
        let protected_paths = std::mem::take(&mut request.protect);
        if protected_paths.iter().any(|protected| {
            !matches!(protected.protection, Protection::Autorun | Protection::Exempt)
        }) {
            warnings.push("`confine` leaves git's hooks and configuration writable".into());
        }
        let mut variables = environment::decode_environment(&request.env);
        if self.filesystem_mode == FilesystemMode::Private
            && request.paths.iter().any(|rule| caller.home.starts_with(&rule.path))
        {
            variables.insert(0, ("HOME".into(), caller.home.into()));
        }
        let directory = self.cwd.as_ref().map(|_| request.cwd.clone());

        let mut confinement = platform::confine(command, request)?;
        let overrides =
            command.get_envs().map(|(name, value)| (name.into(), value.map(Into::into)));
        let overrides: Vec<(OsString, Option<OsString>)> = overrides.collect();
        command.env_clear().envs(variables);
        for (name, value) in overrides {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let (Some(directory), None) = (directory, command.get_current_dir()) {
            command.current_dir(directory);
        }
        confinement.warnings.extend(warnings);
        confinement.log_warnings();
        Ok(confinement)
    }
}
