//! A rule that this host or backend cannot enforce.

use serde::{Deserialize, Serialize};

use super::{ErrorPath, OsError, SetupError};
use crate::net::NetRule;
use crate::pattern::Pattern;

#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum Unsupported {
    #[error("{rule}")]
    Unenforceable {
        rule: UnenforceableRule,
        /// Whether a best-effort request would run, with a warning.
        allows_best_effort: bool,
    },
    #[error("{0}")]
    UserNamespaces(SetupError),
    #[error("/proc lists no children: mount it, on a kernel with CONFIG_PROC_CHILDREN")]
    ProcChildren,
    #[error("network by name and published ports need namespaces")]
    NetworkWithoutNamespaces,
    #[error("mounting a grant at {0:?} needs a mount namespace")]
    MountWithoutNamespaces(ErrorPath),
    #[error(
        "network by name needs pidfd_getfd, which is forbidden here, as in a container without CAP_SYS_PTRACE"
    )]
    NetworkWithoutPidfdGetfd,
    #[error("an image needs a mount namespace")]
    ImageWithoutNamespaces,
    #[error("only the helper attests a kind")]
    KindWithoutHelper,
    #[error("only the helper releases sealed secrets")]
    SecretsWithoutHelper,
    #[error("without Landlock no grant may contain {0:?}, which shows the host's processes")]
    ProcInsideGrant(ErrorPath),
}

/// A rule that a best-effort request runs without.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum UnenforceableRule {
    #[error("this kernel has no Landlock, so no rule on paths is enforced")]
    Paths,
    #[error("the rules on {} need kernel.yama.ptrace_scope to be 0 or 1", .0.join(", "))]
    BrokeredCalls(Vec<String>),
    #[error(
        "the rules on {} need a seccomp listener, but this process has inherited one, as on WSL2 \
         with mirrored networking or inside another sandbox",
        .0.join(", ")
    )]
    InheritedListener(Vec<String>),
    #[error(
        "commands can create no Unix socket: pidfd_getfd is forbidden here, as in a container without CAP_SYS_PTRACE"
    )]
    UnixSockets,
    #[error("the size of the private directories cannot be set without a mount namespace")]
    TmpSize,
    #[error("the limits cannot be enforced: {0}")]
    Limits(CgroupError),
    #[error("{0} is not enforced without a supervisor")]
    Unsupervised(UnsupervisedRule),
}

/// A rule that only a supervisor could enforce.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum UnsupervisedRule {
    #[error("the deny {0}")]
    Deny(Pattern),
    #[error("the mask {0}")]
    Mask(Pattern),
    #[error("the exception {0}")]
    DenyException(Pattern),
    #[error("network to {0}")]
    Net(NetRule),
    #[error("the published port {0}")]
    Publish(u16),
    #[error("the socket {0:?}")]
    Socket(ErrorPath),
    #[error("a limit on the whole sandbox")]
    Limits,
}

/// Why there is no cgroup with the requested limits.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum CgroupError {
    #[error("/sys/fs/cgroup is not cgroup v2: boot with systemd.unified_cgroup_hierarchy=1")]
    NotVersion2,
    #[error(
        "no cgroup with the controllers {} is delegated to this process: run under \
         `systemd-run --user --scope -p Delegate=yes`, or in a unit with Delegate=yes",
        .0.join(", ")
    )]
    NotDelegated(Vec<String>),
    #[error("the cgroup has no {file_name} ({errno}): delegate that controller")]
    MissingController { file_name: String, errno: OsError },
    #[error(transparent)]
    Setup(#[from] SetupError),
}
