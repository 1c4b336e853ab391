//! The flags that describe a sandbox and its command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use ravelin::{Sandbox, Via, units};
use ravelin_proto::publish::PublishRule;

use crate::policy::warnings::format_public_suffix_warning;
use crate::print;

#[derive(clap::Args)]
pub struct Rules {
    /// Grant read access to a file or directory
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Grant read and write access to a file or directory. With no path granted and no --config,
    /// the default is the current directory
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Grant SOURCE like --write, or with :ro like --read, and mount it at TARGET too, as in
    /// .:/workspace
    #[arg(long, value_name = "SOURCE:TARGET[:ro]")]
    mount: Vec<ravelin::Mount>,
    /// Deny access to a path, overriding every grant. A relative path matches at any depth, unless
    /// it starts with ./
    #[arg(long, value_name = "PATH|GLOB")]
    deny: Vec<String>,
    /// Like --deny, but an existing file reads as empty
    #[arg(long, value_name = "PATH|GLOB")]
    mask: Vec<String>,
    /// Exempt a path from --deny and --mask, but not from the policy's denies
    #[arg(long, value_name = "PATH|GLOB")]
    deny_except: Vec<String>,
    /// Allow ptrace under a deny, and perf on a direct backend
    #[arg(long)]
    allow_debugging: bool,
    /// Allow connections to NAME[:PORT], *.NAME or ADDRESS[/BITS][:PORT]. any: every public
    /// address. host: the host's network, unfiltered
    #[arg(long, value_name = "HOST")]
    #[allow(rustdoc::broken_intra_doc_links)]
    net: Vec<String>,
    /// Allow connections to a Unix socket of the host
    #[arg(long, value_name = "PATH")]
    socket: Vec<PathBuf>,
    /// Publish a port of the sandbox's loopback on the host's, to you and root or, as
    /// PORT:all-users, to every user. HOST_PORT:PORT sets the host's port, and 0:PORT picks a free one
    #[arg(long, value_name = "PORT")]
    publish: Vec<PublishRule>,
    /// Inject a secret into requests to its host: a sealed one, or on userns your own variable, as
    /// NAME@HOST with ",header=NAME", ",env=VARIABLE" or ",file=PATH" if needed
    #[arg(long, value_name = "NAME|NAME@HOST")]
    secret: Vec<String>,
    /// Grant a toolchain and a persistent cache: python, node, rust, go, java, or your own profile.
    /// claude-code and codex run those agents.
    /// `--net registries` adds its package registries
    #[arg(long, value_name = "NAME|FILE")]
    profile: Vec<String>,
    /// Use a container image as the root file system: a registry reference, or the path of an OCI
    /// layout or archive
    #[arg(long, value_name = "REFERENCE|PATH")]
    image: Option<String>,
    /// Run as uid 0 inside the image, which gains nothing on the host
    #[arg(long)]
    root: bool,
    /// Use a private home directory that persists between runs
    #[arg(long, value_name = "NAME")]
    home: Option<String>,
    /// Send every write to the --write directories to this overlay, which is created on first use.
    /// See `ravelin overlay`
    #[arg(long, value_name = "NAME")]
    overlay: Option<String>,
    /// Limit the disk space of the overlay, as in 2G
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    overlay_size: Option<u64>,
    /// Start from the rules in a file: Ravelin's TOML, Moltis's, or sandbox-runtime's JSON
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Limit memory, as in 512M
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    memory: Option<u64>,
    /// Set the size of the private /tmp and home, which are in memory. The default is a quarter of
    /// the machine's memory, up to 4G
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    tmp_size: Option<u64>,
    /// Limit the number of processes and threads
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    pids: Option<u32>,
    /// Limit CPU time to this many CPUs, as in 1.5
    #[arg(long, value_name = "COUNT", value_parser = units::millicpus)]
    cpus: Option<u32>,
    /// The backend: auto (the default), helper, userns or landlock
    #[arg(long, value_name = "BACKEND")]
    via: Option<Via>,
    /// Fail unless the helper has attested this kind of machine
    #[arg(long, value_name = "KIND")]
    require_kind: Option<String>,
    /// Run with a warning where a rule cannot be enforced
    #[arg(long)]
    best_effort: bool,
    #[command(flatten)]
    settings: Settings,
}

// The flags that `exec` also accepts for each command.
#[derive(clap::Args)]
pub struct Settings {
    /// Set an environment variable, or inherit its current value
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// The working directory. It grants nothing
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// Terminate the command after this duration, as in 30s
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub timeout: Option<Duration>,
}

impl Rules {
    /// Builds the sandbox from `--config` and the flags. Flags extend the file's lists and override
    /// its other values.
    pub fn build_sandbox(&self) -> ravelin::Result<Sandbox> {
        let mut sandbox =
            self.config.as_ref().map_or_else(|| Ok(Sandbox::new()), Sandbox::from_config_file)?;
        if self.config.is_none()
            && self.read.is_empty()
            && self.write.is_empty()
            && self.mount.is_empty()
        {
            sandbox.write_current_dir();
        }
        for rule in self.net.iter().filter_map(|text| text.parse().ok()) {
            if let Some(warning) = format_public_suffix_warning(&rule) {
                print::print_note(format_args!("warning: --net {warning}"));
            }
        }
        let rules = &mut sandbox;
        apply_each(rules, &self.read, Sandbox::read);
        apply_each(rules, &self.write, Sandbox::write);
        apply_each(rules, self.mount.iter().cloned(), Sandbox::add_mount);
        apply_each(rules, &self.deny, Sandbox::deny);
        apply_each(rules, &self.mask, Sandbox::mask);
        apply_each(rules, &self.deny_except, Sandbox::deny_except);
        apply_each(rules, self.allow_debugging.then_some(true), Sandbox::allow_debugging);
        apply_each(rules, &self.net, Sandbox::net);
        apply_each(rules, &self.socket, Sandbox::socket);
        apply_each(rules, self.publish.iter().copied(), Sandbox::publish_rule);
        apply_each(rules, &self.secret, Sandbox::secret);
        apply_each(rules, &self.profile, Sandbox::profile);
        apply_each(rules, &self.home, Sandbox::home);
        apply_each(rules, &self.overlay, Sandbox::overlay);
        apply_each(rules, self.overlay_size, Sandbox::overlay_size);
        apply_each(rules, &self.image, Sandbox::image);
        apply_each(rules, self.root.then_some(true), Sandbox::root);
        rules.show_image_progress(true);
        apply_each(rules, self.memory, Sandbox::memory);
        apply_each(rules, self.tmp_size, Sandbox::tmp_size);
        apply_each(rules, self.pids, Sandbox::pids);
        apply_each(rules, self.cpus.map(|millicpus| f64::from(millicpus) / 1000.0), Sandbox::cpus);
        apply_each(rules, self.via, Sandbox::via);
        apply_each(rules, &self.require_kind, Sandbox::require_kind);
        apply_each(rules, self.best_effort.then_some(true), Sandbox::best_effort);
        apply_each(rules, &self.settings.cwd, Sandbox::current_dir);
        apply_each(rules, self.settings.timeout, Sandbox::timeout);
        apply_each(rules, self.settings.list_variables(), |rules, (name, value)| {
            rules.env(name, value)
        });
        Ok(sandbox)
    }
}

/// Calls a builder's method with each of `values`.
pub fn apply_each<B, T>(
    builder: &mut B,
    values: impl IntoIterator<Item = T>,
    method: fn(&mut B, T) -> &mut B,
) {
    values.into_iter().fold(builder, method);
}

impl Settings {
    pub fn list_variables(&self) -> impl Iterator<Item = (&OsStr, OsString)> {
        self.env.iter().filter_map(|text| {
            let mut fields = text.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
            let name = fields.next()?;
            Some((name, fields.next().map(Into::into).or_else(|| std::env::var_os(name))?))
        })
    }
}
