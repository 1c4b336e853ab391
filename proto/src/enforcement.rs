//! What the kernel confirmed of a sandbox's enforcement plan.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{ErrorPath, UnenforceableRule};
use crate::publish::PublishRule;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct EnforcementReport {
    /// The kind that the helper attested. The direct backends have none.
    pub kind: Option<String>,
    pub layers: Layers,
    pub warnings: Vec<Warning>,
    /// Whether every rule on paths is enforced.
    pub isolates_files: bool,
    pub ungranted_directory: Option<UngrantedDirectory>,
    /// The name of the overlay that receives its writes.
    pub overlay: Option<String>,
    /// The published ports, as bound. A command in a session has none of its own.
    pub ports: Vec<PublishRule>,
}

/// The kernel's mechanisms. One is listed only after the call that applies it has succeeded.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Layers {
    /// The namespaces that the command does not share with the host.
    pub namespaces: Vec<String>,
    /// The kernel's Landlock ABI, if a ruleset is in force.
    pub landlock: Option<u8>,
    /// Whether the system call allow-list is in force.
    pub seccomp: bool,
    /// Whether set-uid programs and file capabilities have no effect.
    pub no_new_privs: bool,
    /// The cgroup controllers that limit the sandbox.
    pub cgroup: Vec<String>,
    /// The categories of system call that the broker checks.
    pub broker: Vec<String>,
}

/// A working directory that no grant covers.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct UngrantedDirectory {
    /// Its path on the host.
    #[serde(with = "crate::wire_path")]
    pub path: PathBuf,
    /// Whether the policy would allow a write grant for it.
    pub is_grantable: bool,
}

/// A missing layer, or a rule that a best-effort request runs without.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Warning {
    Unenforced(UnenforceableRule),
    /// There is no usable Landlock, so only mounts enforce the rules on paths.
    MountsOnly,
    /// Landlock ABI 1 lets no file move between directories.
    NoCrossDirectoryMoves,
    /// Without a broker, the command can change the mode of a file that is its standard stream.
    StreamModesUnprotected,
    /// Without a supervisor, the command can change the modes and times of the user's files.
    AttributesUnprotected,
    /// Without a supervisor or Landlock's scopes, the command can signal the user's processes.
    SignalsUnscoped,
    /// A deny is enforced by granting its siblings, so nothing can be created in this directory.
    SplitDirectory(ErrorPath),
    /// The resource limit with this name, such as `NOFILE`, is lower than the caller's.
    ResourceLimitClamped(String),
    /// Egress is not running, so there is no network until it restarts.
    EgressDown,
    /// No FUSE file system could be created, so the broker protects git.
    NoGitFilter,
}
