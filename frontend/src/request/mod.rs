//! Builds a request from a sandbox's rules and the caller's context.

mod deny_check;
pub mod environment;
#[cfg(target_os = "linux")]
mod image;
pub mod mounts;
pub mod presets;
pub mod secrets;

use std::path::{Path, PathBuf};

use ravelin_policy::lint::check_net_rule;
use ravelin_proto::net::NetRule;
use ravelin_proto::pattern::Pattern;
use ravelin_proto::request::{Access, FilesystemMode, PathRule, Request};

use self::presets::Presets;
use crate::caller::{CallerContext, get_directory_account};
use crate::{Error, Result, Sandbox, Via, git, platform};

const MIN_TMP_SIZE: u64 = 1 << 20;

impl Sandbox {
    pub(crate) fn build_supervised_request(&self, caller: &CallerContext) -> Result<Request> {
        let (request, _) = self.build_request(caller, Access::Write)?;
        #[cfg(target_os = "linux")]
        let request = self.hide_session_directory(request)?;
        Ok(request)
    }

    /// Keeps a write grant from including the sockets of the `userns` sessions. Without mounts, that
    /// would send every `open` to the broker.
    #[cfg(target_os = "linux")]
    fn hide_session_directory(&self, mut request: Request) -> Result<Request> {
        let trees = request.checked_trees.iter().map(|tree| tree.0.as_path());
        if let Some(directory) = platform::SessionDirectory::find_below(trees)
            && self.route() != Via::Landlock
        {
            crate::overlay::request::hide_directory(&mut request, &directory)?;
        }
        Ok(request)
    }

    /// Builds the request for a sandbox that is about to start, and prepares its overlay.
    pub(crate) fn build_start_request(
        &self,
        caller: &CallerContext,
        is_session: bool,
    ) -> Result<Request> {
        let request = self.build_supervised_request(caller)?;
        #[cfg(target_os = "linux")]
        let request = crate::overlay::request::prepare_overlay(
            request,
            caller,
            is_session,
            self.route() == Via::Helper,
        )?;
        #[cfg(not(target_os = "linux"))]
        let _ = is_session;
        Ok(request)
    }

    /// Also returns the git directories that it granted implicitly, with `git_directory_access`.
    pub(crate) fn build_request(
        &self,
        caller: &CallerContext,
        git_directory_access: Access,
    ) -> Result<(Request, Vec<PathBuf>)> {
        self.check_config_overrides()?;
        if self.limits.pids == Some(0)
            || self.limits.millicpus.is_some_and(|millicpus| millicpus < 10)
        {
            return Err(Error::Invalid("a command needs at least 1 process and 0.01 CPUs".into()));
        }
        if self.tmp_size.is_some_and(|size| size < MIN_TMP_SIZE) {
            return Err(Error::Invalid("the private directories need at least 1 MiB".into()));
        }
        let mut paths = self.config.host_paths.resolve_rules(caller, self.cwd.as_deref())?;
        for PathRule { path, access } in &self.paths {
            paths.push(PathRule { path: caller.resolve_path(path)?, access: *access });
        }
        for rule in paths.iter().filter(|rule| rule.access == Access::Socket) {
            self.helper.check_socket_grant(&rule.path)?;
        }
        if self.writes_current_dir {
            paths.push(PathRule { path: caller.get_default_workspace()?, access: Access::Write });
        }
        let mounts = self.resolve_mounts(caller)?;
        let expand_patterns = |texts: &[String]| {
            let patterns = texts.iter().map(|text| expand_deny(text, &paths, caller));
            patterns.collect::<Result<Vec<_>>>().map(|patterns| patterns.concat())
        };
        let mut deny = expand_patterns(&self.deny)?;
        let mut masks = expand_patterns(&self.masks)?;
        mounts::add_source_patterns(&mut deny, &mounts, true)?;
        mounts::add_source_patterns(&mut masks, &mounts, true)?;
        masks.retain(|mask| !deny.contains(mask));
        deny.extend_from_slice(&masks);
        let mut deny_exceptions = expand_patterns(&self.deny_exceptions)?;
        // A relative exception matches only below a grant.
        mounts::add_source_patterns(&mut deny_exceptions, &mounts, false)?;
        #[cfg(feature = "config")]
        let (paths, deny, deny_exceptions) = match &self.config.filesystem_rules {
            Some(rules) => {
                let (paths, mut deny, exceptions) =
                    rules.add_to(caller, paths, deny, deny_exceptions)?;
                mounts::add_source_patterns(&mut deny, &mounts, true)?;
                (paths, deny, exceptions)
            }
            None => (paths, deny, deny_exceptions),
        };
        let presets = Presets::resolve(self, caller, &paths)?;
        let mut net = Vec::new();
        for text in &self.net {
            match presets.expand_net_rule(text)? {
                Some(registries) => net.extend_from_slice(registries),
                None => net.push(parse_net_rule(text)?),
            }
        }
        let all_paths = [&paths[..], &presets.paths].concat();
        let variables =
            environment::build_environment(self, &all_paths, &presets.variables, caller);
        let mut request = Request {
            env: environment::encode_environment(&variables)?,
            paths,
            mounts,
            deny,
            masks,
            deny_exceptions,
            allows_debugging: self.allows_debugging,
            net,
            publish: self.publish.clone(),
            allows_additions: self.allows_additions,
            limits: self.limits,
            filesystem_mode: self.filesystem_mode,
            home: caller.home.clone(),
            cwd: self
                .cwd
                .as_ref()
                .map_or_else(|| Ok(caller.cwd.clone()), |cwd| caller.resolve_path(cwd))?,
            cwd_is_explicit: self.cwd.is_some(),
            logical_cwd: caller.get_logical_cwd(),
            account: get_directory_account(),
            tmp_size: self.tmp_size,
            ulimits: self.ulimits.clone(),
            require_kind: self.require_kind.clone(),
            best_effort: self.best_effort,
            ..Request::default()
        };
        let secret_texts = [&self.secrets[..], &presets.secrets].concat();
        secrets::add_secrets(&mut request, &secret_texts, caller, || self.route())?;
        // In host mode, exactly the paths that the rules name are granted.
        let git_directories = match self.filesystem_mode {
            FilesystemMode::Private => git::prepare_request(&mut request, git_directory_access)?,
            FilesystemMode::Host => Vec::new(),
        };
        // sandbox-runtime's settings grant a linked worktree's git directory only by name.
        #[cfg(feature = "config")]
        if self.config.filesystem_rules.is_some() {
            request.paths.retain(|rule| !git_directories.contains(&rule.path));
        }
        #[cfg(target_os = "linux")]
        self.describe_overlay(&mut request, caller)?;
        #[cfg(not(target_os = "linux"))]
        if self.overlay.is_some() || self.overlay_size.is_some() {
            return Err(Error::Unenforceable("an overlay needs Linux".into()));
        }
        #[cfg(target_os = "linux")]
        if let Some(image) = self.resolve_image(caller)? {
            self.add_image(&image, &presets.variables, &mut request)?;
        }
        #[cfg(not(target_os = "linux"))]
        if self.image.is_some() || self.is_root {
            return Err(Error::Unenforceable("an image needs Linux".into()));
        }
        // These come last, because a cache or a named home needs no protection from commands.
        presets.apply_to(&mut request)?;
        #[cfg(target_os = "linux")]
        image::hide_image_cache(&mut request, caller)?;
        if self.route() == Via::Helper {
            request.caller_files = platform::identify_files(&request.paths);
        }
        Ok((request, git_directories))
    }
}

pub fn parse_net_rule(text: &str) -> Result<NetRule> {
    let rule = text.parse::<NetRule>().map_err(|error| Error::Invalid(error.to_string()))?;
    check_net_rule(&rule).map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(rule)
}

/// Returns the patterns for the deny `text`. `./NAME` is anchored at the working directory and at
/// each grant in `paths`.
fn expand_deny(text: &str, paths: &[PathRule], caller: &CallerContext) -> Result<Vec<Pattern>> {
    deny_check::check_deny(text, paths, caller)
        .map_err(|error| Error::Invalid(error.to_string()))?;
    let mut variants = match text.split('/').next() {
        Some("~" | "." | "..") => vec![caller.resolve_path(Path::new(text))?],
        _ => vec![text.into()],
    };
    if let Some(name) = text.strip_prefix("./").map(|name| name.trim_start_matches('/'))
        && !name.is_empty()
        && !name.starts_with("../")
    {
        for rule in paths.iter().filter(|rule| rule.access != Access::Socket) {
            let anchored = rule.path.canonicalize().as_ref().unwrap_or(&rule.path).join(name);
            if anchored != variants[0] {
                variants.push(anchored);
            }
        }
    }
    let pattern = |path: &Path| match path.to_str() {
        Some(text) => text.parse::<Pattern>().map_err(|error| error.to_string()),
        None => Err(format!("the deny {path:?} is not UTF-8: write its last component alone")),
    };
    variants.iter().map(|path| pattern(path).map_err(Error::Invalid)).collect()
}
