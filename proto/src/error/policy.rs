//! A caller or a request that the signed policy does not allow.

use serde::{Deserialize, Serialize};

use super::ErrorPath;
use crate::net::NetRule;

#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum PolicyError {
    #[error("debugging is not allowed where the policy's deny {0} could match")]
    DebuggingUnderDeny(crate::pattern::Pattern),
    #[error("the policy's deny {deny} could match in the image cache {cache:?}")]
    ImageUnderDeny { cache: ErrorPath, deny: crate::pattern::Pattern },
    #[error(
        "the policy lets sandboxes write to the image cache {cache:?}, where its deny {deny} would not apply"
    )]
    WritableImageCache { cache: ErrorPath, deny: crate::pattern::Pattern },
    #[error(
        "the policy lets sandboxes write to the overlay store {store:?}, whose layers could bypass its deny {deny}"
    )]
    WritableOverlayStore { store: ErrorPath, deny: crate::pattern::Pattern },
    #[error("root may not spawn through the helper: run as the agent's own user")]
    RootCaller,
    #[error("only root may reload the helper")]
    RootOnly,
    #[error("nothing inside a sandbox may use the helper")]
    SandboxedCaller,
    #[error("uid {uid} is not among the callers of kind {kind:?}: the policy's owner can add it")]
    UnknownCaller { uid: u32, kind: String },
    #[error("this machine is of kind {actual:?}, not {required:?}")]
    WrongKind { actual: String, required: String },
    #[error("{rule} is beyond what the policy's kind {kind:?} allows")]
    ExceedsLimit {
        rule: Box<RequestedRule>,
        kind: String,
        /// The first values of the policy key that `rule` exceeds.
        allowed: Vec<String>,
        /// Whether that key has more values.
        has_more: bool,
    },
}

/// One rule of a request.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum RequestedRule {
    #[error("read access to {0:?}")]
    Read(ErrorPath),
    #[error("write access to {0:?}")]
    Write(ErrorPath),
    /// A write grant for an ancestor of this path, which the policy makes read-only.
    #[error("write access around {0:?}")]
    WriteAround(ErrorPath),
    #[error("the socket {0:?}")]
    Socket(ErrorPath),
    #[error("network access to {0}")]
    Net(NetRule),
    #[error("publishing port {0}")]
    Publish(u16),
    #[error("the secret {0:?}")]
    Secret(String),
    #[error("an image from the cache {0:?}")]
    Image(ErrorPath),
    #[error("uid 0 in an image")]
    Root,
    #[error("a limit of {0} bytes of memory")]
    Memory(u64),
    #[error("a limit of {0} processes")]
    Pids(u32),
    #[error("a limit of {0} thousandths of a CPU")]
    Millicpus(u32),
}
