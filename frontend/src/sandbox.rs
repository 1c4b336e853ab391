//! The builder for a sandbox's rules.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ravelin_proto::request::{Access, FilesystemMode, Limits, PathRule};

use crate::caller::Umask;
use crate::host_paths::HostPaths;
use crate::{Helper, PublishRule, Ulimit, Via};

/// The rules for a sandbox. Each [`command`](Self::command) gets a new one that follows them.
///
/// With no rule added, a command sees the system's directories read-only and a private `/tmp` and home.
/// It has no network and a clean environment. Rules are checked when a command starts, and a
/// relative path is taken from this process's current directory at that time.
///
/// ```
/// # let directory = tempfile::tempdir()?;
/// # let workspace = directory.path();
/// let mut sandbox = ravelin::Sandbox::new();
/// sandbox.write(workspace).deny("*.pem").env("CI", "1");
///
/// assert!(sandbox.command("touch").arg(workspace.join("notes")).status()?.success());
/// assert!(!sandbox.command("touch").arg(workspace.join("key.pem")).output()?.exit.success());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    pub(crate) paths: Vec<PathRule>,
    pub(crate) mounts: Vec<crate::Mount>,
    pub(crate) writes_current_dir: bool,
    pub(crate) deny: Vec<String>,
    pub(crate) masks: Vec<String>,
    pub(crate) deny_exceptions: Vec<String>,
    pub(crate) allows_debugging: bool,
    pub(crate) net: Vec<String>,
    pub(crate) publish: Vec<PublishRule>,
    pub(crate) allows_additions: bool,
    pub(crate) secrets: Vec<String>,
    #[cfg(feature = "config")]
    pub(crate) profiles: Vec<String>,
    pub(crate) home: Option<String>,
    pub(crate) overlay: Option<String>,
    pub(crate) overlay_size: Option<u64>,
    pub(crate) image: Option<String>,
    pub(crate) is_root: bool,
    pub(crate) shows_image_progress: bool,
    pub(crate) env: VariableList,
    pub(crate) cwd: Option<PathBuf>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) idle: Option<Duration>,
    pub(crate) limits: Limits,
    pub(crate) tmp_size: Option<u64>,
    pub(crate) ulimits: Vec<Ulimit>,
    pub(crate) filesystem_mode: FilesystemMode,
    pub(crate) via: Via,
    pub(crate) helper: Helper,
    pub(crate) require_kind: Option<String>,
    pub(crate) best_effort: bool,
    pub(crate) umask: Umask,
    pub(crate) config: ConfigSettings,
}

/// What a configuration file set that no builder method sets.
#[derive(Clone, Debug, Default)]
pub struct ConfigSettings {
    /// Whether `Sandbox::via` is a direct backend that the file selected, rather than the caller.
    pub selects_direct_backend: bool,
    /// The same for `Sandbox::best_effort`.
    pub selects_best_effort: bool,
    pub host_paths: HostPaths,
    #[cfg(feature = "config")]
    pub filesystem_rules: Option<crate::config::sandbox_runtime::FilesystemRules>,
    /// Variables that commands do not inherit from this process.
    pub withheld_variables: Vec<String>,
    /// Added to each command's `Confinement::warnings`.
    pub warnings: Vec<String>,
}

/// Environment variables. A later entry overrides an earlier one with the same name.
#[derive(Clone, Default)]
pub struct VariableList(pub Vec<(OsString, OsString)>);

impl std::fmt::Debug for VariableList {
    /// Prints only the names, because values are often secrets.
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

impl Sandbox {
    /// Creates rules that grant nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets commands read a file or directory. Of this and [`write`](Self::write), the more specific
    /// path wins.
    pub fn read(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.add_grant(path.as_ref(), Access::Read)
    }

    /// Lets commands read and change a file or directory.
    ///
    /// A git repository's hooks and configuration stay read-only, unless `path` names one of them.
    /// A linked worktree brings its repository's git directory along.
    pub fn write(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.add_grant(path.as_ref(), Access::Write)
    }

    /// Like [`write`](Self::write) for this process's working directory, but rejected if that is
    /// `/`, the home directory, one of its ancestors or a system directory.
    pub fn write_current_dir(&mut self) -> &mut Self {
        self.writes_current_dir = true;
        self
    }

    /// Lets commands connect to one of the host's Unix sockets.
    pub fn socket(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.add_grant(path.as_ref(), Access::Socket)
    }

    fn add_grant(&mut self, path: &Path, access: Access) -> &mut Self {
        self.paths.push(PathRule { path: path.into(), access });
        self
    }

    /// Hides a path or a glob, whatever else is granted.
    ///
    /// `.env` and `*.pem` match at any depth. `./.env` matches only directly in the current directory
    /// and in each granted one.
    pub fn deny(&mut self, pattern: impl Into<String>) -> &mut Self {
        self.deny.push(pattern.into());
        self
    }

    /// Like [`deny`](Self::deny), but an existing file reads as empty.
    pub fn mask(&mut self, pattern: impl Into<String>) -> &mut Self {
        self.masks.push(pattern.into());
        self
    }

    /// Exempts a path or a glob from this sandbox's denies and masks, but not from the policy's.
    pub fn deny_except(&mut self, pattern: impl Into<String>) -> &mut Self {
        self.deny_exceptions.push(pattern.into());
        self
    }

    /// Lets commands use ptrace under a deny, and perf on a direct backend. A command can then read
    /// a denied file that is executable.
    pub fn allow_debugging(&mut self, is_allowed: bool) -> &mut Self {
        self.allows_debugging = is_allowed;
        self
    }

    /// Lets commands connect to `NAME[:PORT]`, `*.NAME` or `ADDRESS[/BITS][:PORT]`. `any` is every
    /// public address, and `host` is the host's own network, unfiltered.
    pub fn net(&mut self, rule: impl Into<String>) -> &mut Self {
        self.net.push(rule.into());
        self
    }

    /// Publishes `port` of the sandbox's loopback on the host's. Only this user and root can
    /// connect.
    pub fn publish(&mut self, port: u16) -> &mut Self {
        self.publish_rule(PublishRule { port, host_port: port, allows_all_users: false })
    }

    /// Like [`publish`](Self::publish), but every user of the host can connect to `port`.
    pub fn publish_to_all_users(&mut self, port: u16) -> &mut Self {
        self.publish_rule(PublishRule { port, host_port: port, allows_all_users: true })
    }

    /// Like [`publish`](Self::publish), on another port of the host or on any free one.
    /// [`Confinement::ports`](crate::Confinement::ports) has the port that was chosen.
    pub fn publish_rule(&mut self, rule: PublishRule) -> &mut Self {
        self.publish.push(rule);
        self
    }

    /// Lets [hosts](crate::Session::add_net) and [ports](crate::Session::add_port) be added to a
    /// session that starts with none.
    pub fn allow_additions(&mut self, is_allowed: bool) -> &mut Self {
        self.allows_additions = is_allowed;
        self
    }

    /// Injects a secret into requests to its host. Commands see only a placeholder.
    ///
    /// `NAME` is a sealed secret, through the helper. On `userns`, `NAME@HOST[:PORT]` takes the value
    /// of this process's variable `NAME`. These may follow, each after a comma: `header=NAME`
    /// (`Authorization` by default), `env=VARIABLE` or `file=PATH`, and `roots=PEM_FILE`.
    pub fn secret(&mut self, name: impl Into<String>) -> &mut Self {
        self.secrets.push(name.into());
        self
    }

    /// Grants a toolchain and a persistent cache, as the [`Profile`](crate::Profile) `name` describes
    /// them. The [network rule](Self::net) `registries` adds its package registries.
    #[cfg(feature = "config")]
    pub fn profile(&mut self, name: impl Into<String>) -> &mut Self {
        self.profiles.push(name.into());
        self
    }

    /// Uses the private home directory `name`, which persists between sandboxes.
    pub fn home(&mut self, name: impl Into<String>) -> &mut Self {
        self.home = Some(name.into());
        self
    }

    /// Sends every write to the [writable](Self::write) directories to the overlay `name`, which is
    /// created on first use. The host's files stay as they are, and later sandboxes with that name
    /// continue from its changes. One sandbox can use an overlay at a time.
    pub fn overlay(&mut self, name: impl Into<String>) -> &mut Self {
        self.overlay = Some(name.into());
        self
    }

    /// Returns the name that [`overlay`](Self::overlay) set.
    pub fn get_overlay(&self) -> Option<&str> {
        self.overlay.as_deref()
    }

    /// Limits the disk space of the [`overlay`](Self::overlay). A write beyond it fails with `ENOSPC`.
    pub fn overlay_size(&mut self, bytes: u64) -> &mut Self {
        self.overlay_size = Some(bytes);
        self
    }

    /// Uses a container image as the root file system: a registry reference, or the `PATH[:TAG]` of
    /// an OCI layout or an archive. A path starts with `/`, `.` or `~`. The first command pulls or
    /// imports it into the caller's cache.
    pub fn image(&mut self, source: impl Into<String>) -> &mut Self {
        self.image = Some(source.into());
        self
    }

    /// Runs commands as uid 0 in the [image](Self::image)'s user namespace. They gain nothing on the
    /// host.
    pub fn root(&mut self, is_enabled: bool) -> &mut Self {
        self.is_root = is_enabled;
        self
    }

    /// Reports the progress of the [image](Self::image)'s first pull on this process's standard error.
    pub fn show_image_progress(&mut self, is_enabled: bool) -> &mut Self {
        self.shows_image_progress = is_enabled;
        self
    }

    /// Sets a variable for every command.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.env.0.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Gives every command this process's value of a variable, if it has one.
    pub fn pass_env(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        match std::env::var_os(&name) {
            Some(value) => self.env(name, value),
            None => self,
        }
    }

    /// Sets where commands start. It grants nothing. Without it they start in this process's
    /// working directory, which is read-only if no grant covers it.
    pub fn current_dir(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.cwd = Some(directory.as_ref().into());
        self
    }

    /// Sets the [timeout](crate::Command::timeout) of each command that has none of its own.
    pub fn timeout(&mut self, limit: Duration) -> &mut Self {
        self.timeout = Some(limit);
        self
    }

    /// Returns the value that [`timeout`](Self::timeout) set.
    pub fn get_timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// Sets the idle timeout of a [session](Self::start). The default is an hour.
    pub fn idle(&mut self, limit: Duration) -> &mut Self {
        self.idle = Some(limit);
        self
    }

    /// Limits the sandbox's memory in bytes, files in its private directories included.
    pub fn memory(&mut self, bytes: u64) -> &mut Self {
        self.limits.memory = Some(bytes);
        self
    }

    /// Sets the combined size of the private `/tmp`, home and other in-memory directories, in bytes.
    /// The default is a quarter of the machine's memory up to 4 GiB, or [`memory`](Self::memory) if
    /// that is larger.
    pub fn tmp_size(&mut self, bytes: u64) -> &mut Self {
        self.tmp_size = Some(bytes);
        self
    }

    /// Limits the sandbox's processes and threads.
    pub fn pids(&mut self, count: u32) -> &mut Self {
        self.limits.pids = Some(count);
        self
    }

    /// Limits the sandbox's share of CPUs, as in `1.5`.
    pub fn cpus(&mut self, count: f64) -> &mut Self {
        self.limits.millicpus = Some((count * 1000.0).round() as u32);
        self
    }

    /// Limits each process, as `ulimit` does. This needs no cgroup.
    pub fn ulimit(&mut self, limit: Ulimit) -> &mut Self {
        self.ulimits
            .retain(|existing| std::mem::discriminant(existing) != std::mem::discriminant(&limit));
        self.ulimits.push(limit);
        self
    }

    /// Selects the backend.
    pub fn via(&mut self, backend: Via) -> &mut Self {
        self.via = backend;
        self.config.selects_direct_backend = false;
        self
    }

    /// Uses this helper, and shares its connections.
    pub fn helper(&mut self, helper: &Helper) -> &mut Self {
        self.helper = helper.clone();
        self
    }

    /// Rejects commands unless the helper has attested that the machine is of this kind.
    pub fn require_kind(&mut self, kind: impl Into<String>) -> &mut Self {
        self.require_kind = Some(kind.into());
        self
    }

    /// Runs even where a rule cannot be enforced. [`Confinement::warnings`](crate::Confinement)
    /// names each such rule.
    pub fn best_effort(&mut self, is_enabled: bool) -> &mut Self {
        self.best_effort = is_enabled;
        self.config.selects_best_effort = false;
        self
    }
}
