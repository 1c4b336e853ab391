//! A sandbox's rules, and the commands that run in it.

use std::ffi::CStr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::InvalidRequest;
use crate::net::{NetRule, SecretRule, Target};
use crate::pattern::Pattern;
use crate::publish::PublishRule;

/// A sandbox's rules. The caller's identity is not a field: it comes from the socket's credentials.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Request {
    pub paths: Vec<PathRule>,
    /// The members of `paths` that are mounted at another path too.
    pub mounts: Vec<MountRule>,
    pub deny: Vec<Pattern>,
    /// The members of `deny` under which an existing file reads as empty.
    pub masks: Vec<Pattern>,
    /// Paths to which `deny` does not apply.
    pub deny_exceptions: Vec<Pattern>,
    /// Whether commands may trace each other under a deny, and use perf on a direct backend.
    pub allows_debugging: bool,
    /// The paths in the write grants that the host runs by itself.
    pub protect: Vec<ProtectedPath>,
    /// The git repositories in and around the write grants.
    pub repositories: Vec<Repository>,
    /// The write grants to search for autorun files and new repositories when a command ends.
    pub checked_trees: Vec<WirePath>,
    pub net: Vec<NetRule>,
    pub publish: Vec<PublishRule>,
    /// Whether the sandbox has egress even with no rule, so that rules can be added later.
    pub allows_additions: bool,
    /// The names of the sealed secrets, and of those in `caller_secrets`.
    pub secrets: Vec<String>,
    /// Only a direct backend uses these.
    pub caller_secrets: Vec<CallerSecret>,
    pub limits: Limits,
    pub filesystem_mode: FilesystemMode,
    /// Where the writes to some of the write grants go.
    pub overlay: Option<crate::overlay::OverlayRequest>,
    /// The caller's directories that no grant exposes. Their paths have no symlink.
    pub hidden_directories: Vec<WirePath>,
    /// The root file system, in place of the host's system directories.
    pub image: Option<crate::image::ImageRequest>,
    /// The path of the private home directory.
    #[serde(with = "crate::wire_path")]
    pub home: PathBuf,
    /// The default working directory of commands. It grants nothing.
    #[serde(with = "crate::wire_path")]
    pub cwd: PathBuf,
    /// Whether the caller chose `cwd`. If not, it is the caller's own working directory.
    pub cwd_is_explicit: bool,
    /// The caller's `PWD`, if it differs from its working directory. It grants nothing.
    #[serde(with = "crate::wire_path")]
    pub logical_cwd: PathBuf,
    /// The caller's records, if only a directory service has them.
    pub account: Option<AccountRecords>,
    /// The size of the private directories in bytes, if not the default.
    pub tmp_size: Option<u64>,
    /// What `paths` name in the caller's mount namespace, which may not be the helper's.
    pub caller_files: Option<CallerFiles>,
    /// The files that the private home starts with.
    pub home_files: Vec<HomeFile>,
    /// The environment of every command, as `NAME=VALUE`.
    pub env: CStringList,
    pub ulimits: Vec<Ulimit>,
    pub require_kind: Option<String>,
    pub best_effort: bool,
}

impl Request {
    /// The files that the private home starts with, by name.
    pub fn list_home_files(&self) -> impl Iterator<Item = (&str, &str)> {
        // A name that is not a single component would lead out of the home.
        let files = self
            .home_files
            .iter()
            .filter(|file| file.name.starts_with(".git") && !file.name.contains('/'));
        files.map(|file| (&*file.name, &*file.contents))
    }

    /// Whether any of the sandbox's files are on an overlayfs of its own.
    pub fn uses_overlayfs(&self) -> bool {
        self.overlay.is_some() || self.image.is_some()
    }

    /// Whether its connections go through egress.
    pub fn needs_egress(&self) -> bool {
        let has_rules =
            !(self.net.is_empty() && self.publish.is_empty() && self.secrets.is_empty());
        (has_rules || self.allows_additions) && !self.shares_network()
    }

    /// Whether it requests the host's network namespace.
    pub fn shares_network(&self) -> bool {
        self.net.iter().any(|rule| rule.target == Target::Host)
    }
}

/// A secret whose value the caller gives to egress.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CallerSecret {
    pub rule: SecretRule,
    pub source: SecretSource,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum SecretSource {
    /// The name of one of the caller's environment variables.
    Variable(String),
    /// A path with no symlink, which the request must deny.
    File(WirePath),
}

/// Lines to append to the sandbox's copies of `/etc/passwd` and `/etc/group`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct AccountRecords {
    pub passwd: String,
    pub group: String,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PathRule {
    #[serde(with = "crate::wire_path")]
    pub path: PathBuf,
    pub access: Access,
}

/// A grant of `source` that commands also see at `target`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct MountRule {
    #[serde(with = "crate::wire_path")]
    pub source: PathBuf,
    #[serde(with = "crate::wire_path")]
    pub target: PathBuf,
    pub access: Access,
}

/// The files that a request's paths resolve to for its caller.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CallerFiles {
    pub root: FileId,
    /// One entry for each of `Request::paths`. `None` if the caller cannot resolve that path.
    pub paths: Vec<Option<FileId>>,
}

/// The identity of a file, as `statx` reports it.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct FileId {
    pub mount_id: u64,
    pub device: u64,
    pub inode: u64,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct WirePath(#[serde(with = "crate::wire_path")] pub PathBuf);

/// One file of git's configuration, in the private home.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct HomeFile {
    pub name: String,
    pub contents: String,
    /// Whether it lists what git ignores, and so gains the policy's denies.
    pub is_ignore_file: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ProtectedPath {
    #[serde(with = "crate::wire_path")]
    pub path: PathBuf,
    pub protection: Protection,
}

/// Why a path, and what it contains, is protected.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Protection {
    GitDirectory,
    /// The `.git` file of a submodule or a linked worktree.
    GitFile,
    /// A hook or a configuration file outside a git directory. It need not exist.
    Script,
    /// A symlink that leads to one, or another file that must not change.
    ReadOnly,
    /// Something that an editor, a shell, an agent or a hook manager runs.
    Autorun,
    /// A grant names it, which lifts the protection.
    Exempt,
}

/// A git repository, as it was when the request was built.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Repository {
    /// The git directory itself, if the repository is bare.
    #[serde(with = "crate::wire_path")]
    pub worktree: PathBuf,
    #[serde(with = "crate::wire_path")]
    pub git_directory: PathBuf,
    /// Where the objects and references are.
    #[serde(with = "crate::wire_path")]
    pub common_directory: PathBuf,
    /// Whether a write grant covers any of its worktree.
    pub has_granted_files: bool,
    /// The size of an object name.
    pub hash_bytes: u8,
    /// The paths of the submodules, relative to the worktree.
    pub gitlinks: Vec<WirePath>,
    /// The index from which `gitlinks` was read, if it could be.
    pub index_version: Option<FileVersion>,
}

/// What differs once a file has been changed or replaced.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct FileVersion {
    pub inode: u64,
    /// In seconds and nanoseconds.
    pub change_time: (i64, i64),
}

/// What a grant allows. `Write` includes `Read`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Access {
    /// Connecting to one of the host's Unix sockets.
    Socket,
    Read,
    Write,
}

/// What a command sees besides its grants.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum FilesystemMode {
    /// The system directories, and a private `/tmp`, home, `/dev` and `/run`.
    #[default]
    Private,
    /// What a shell needs to start, with the host's own `/tmp` and `/dev` where they are granted.
    Host,
}

/// Limits that a cgroup enforces on a whole sandbox.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Limits {
    /// Bytes of memory, including files in the private directories.
    pub memory: Option<u64>,
    /// Processes and threads.
    pub pids: Option<u32>,
    /// Thousandths of a CPU.
    pub millicpus: Option<u32>,
}

/// A limit on each process, as `ulimit` sets it.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Ulimit {
    /// Processes of the same user.
    Processes(u64),
    /// Open files.
    Files(u64),
    /// Seconds of CPU time.
    CpuSeconds(u64),
    /// Bytes of address space.
    AddressSpace(u64),
}

/// One command. Its standard input, output and error come with the frame.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Command {
    pub argv: CStringList,
    /// Added to the sandbox's own environment.
    pub env: CStringList,
    #[serde(with = "crate::wire_path")]
    pub cwd: PathBuf,
    /// Whether to fail if `cwd` is not visible, rather than start in the sandbox's default
    /// directory.
    pub cwd_is_required: bool,
    pub umask: u32,
    pub timeout: Option<Duration>,
    pub terminal: Option<Terminal>,
    pub inherited: Option<ProcessAttributes>,
    /// Whether to run no program, and to serve [file requests](crate::files) on standard input.
    pub serves_files: bool,
}

/// What a child inherits from its parent, and so what a command gets from its caller.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ProcessAttributes {
    /// The soft and hard value of each inherited resource limit. `None` is unlimited.
    pub resource_limits: [(Option<u64>, Option<u64>); 15],
    pub niceness: i32,
    /// The CPUs of the affinity mask. Empty if the mask could not be read.
    pub cpus: Vec<u16>,
}

/// A pseudoterminal that is allocated for the command.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
    /// Which of standard input, output and error it replaces.
    pub streams: [bool; 3],
}

/// Concatenated NUL-terminated strings, so that many short ones use no more memory than their
/// frame.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct CStringList(#[serde(with = "serde_bytes")] Vec<u8>);

impl CStringList {
    /// Appends the concatenation of `pieces` as one string. Fails, appending nothing, on a NUL.
    pub fn push(&mut self, pieces: &[&[u8]]) -> Result<(), InvalidRequest> {
        if pieces.iter().any(|piece| piece.contains(&0)) {
            return Err(InvalidRequest::NulByte);
        }
        pieces.iter().for_each(|piece| self.0.extend_from_slice(piece));
        self.0.push(0);
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = &CStr> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let string = CStr::from_bytes_until_nul(rest).ok()?;
            rest = &rest[string.count_bytes() + 1..];
            Some(string)
        })
    }
}
