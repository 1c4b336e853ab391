//! A sandbox's network that could not be set up, and a secret that has no value.

use serde::{Deserialize, Serialize};

use super::{OsError, ProtocolError, SetupError, TrustError};
use crate::limits::{MAX_PUBLISHED_PORTS, MAX_SECRET_BYTES};

/// Why a sandbox's network could not be set up.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
pub enum EgressError {
    #[error("cannot connect to ravelin-egress, which must be running: {0}")]
    Unreachable(OsError),
    #[error(transparent)]
    Setup(#[from] SetupError),
    #[error("ravelin-egress does not respond, so check that it is running: {0}")]
    NoResponse(ProtocolError),
    #[error(transparent)]
    Rejected(#[from] OpenError),
}

/// Why egress rejected a sandbox's `OpenRequest`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum OpenError {
    #[error("egress accepts rules only from the helper")]
    UnauthorizedPeer,
    #[error("a sandbox's rules came without its sockets")]
    MissingDescriptors,
    #[error("cannot use a sandbox's sockets: {0}")]
    UnusableDescriptor(OsError),
    #[error("a sandbox can publish at most {MAX_PUBLISHED_PORTS} ports, each from 1 to 65535")]
    InvalidPorts,
    #[error("cannot publish port {port}: {errno}")]
    PortUnavailable { port: u16, errno: OsError },
    #[error("cannot publish a port: none of the host's ports that may be used is free")]
    NoFreePort,
    #[error("the secret {0} is requested twice")]
    DuplicateSecret(String),
    #[error("cannot use the secret {name}: {error}")]
    InvalidSecretRule { name: String, error: SecretRuleError },
    #[error("the secrets {0} and {1} share a host: give them the same roots")]
    ConflictingRoots(String, String),
    /// `description` is the diagnostic of the certificate library. Nothing parses it.
    #[error("cannot create the sandbox's CA: {description}")]
    CreateCa { description: String },
    #[error(transparent)]
    Secret(#[from] SecretError),
}

/// Why a secret's rule in the policy is unusable.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum SecretRuleError {
    #[error("the policy must name its host")]
    UnspecificHost,
    #[error("its header is not a valid HTTP header name")]
    InvalidHeader,
    /// `description` is the diagnostic of the TLS library. Nothing parses it.
    #[error("one of its roots is unusable: {description}")]
    InvalidRoot { description: String },
}

/// Why a secret has no value.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum SecretError {
    /// The vault could not be opened.
    #[error(transparent)]
    Vault(TrustError),
    #[error("no secret {0:?} is sealed on this machine")]
    NotSealed(String),
    #[error("the policy gives the kind {kind:?} no secret {name:?}")]
    NotAllowed { kind: String, name: String },
    #[error("cannot use the secret {0}: a header takes one line of 1 to {MAX_SECRET_BYTES} bytes")]
    InvalidValue(String),
    #[error("the helper released no secret: {0}")]
    Receive(ProtocolError),
    #[error("the TPM did not unseal the secrets in time: try again")]
    Timeout,
}
