//! The helper's trust decision and counters, as it reports them.

use serde::{Deserialize, Serialize};

use crate::policy::{Allows, Callers};

/// The helper's reply to `ClientMessage::Status`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Status {
    /// What the machine proved, or the description of why every spawn is rejected.
    pub trust: Result<Trust, String>,
    /// What the helper has done since it started.
    pub counters: Counters,
    /// Why a trusted helper rejects some or all of the requests that the policy allows.
    pub problems: Vec<Problem>,
}

/// Something that the policy needs and the machine lacks.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Problem {
    /// The policy sets a limit that the helper's cgroup cannot enforce, so every spawn fails.
    LimitUnenforceable {
        /// The missing cgroup v2 controller: `memory`, `pids` or `cpu`.
        controller: String,
    },
    /// Nothing listens on the socket of `ravelin-egress`.
    EgressUnreachable,
    /// The policy allows a secret that the vault does not contain.
    SecretMissing {
        /// The secret's name.
        name: String,
    },
    /// The policy allows secrets, but the vault does not open.
    VaultUnreadable {
        /// Why it does not.
        reason: String,
    },
}

/// A machine that met its enrolled kind's requirements under a policy that its owner signed.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Trust {
    /// The enrolled kind.
    pub kind: String,
    /// The platform's name in a policy, if it is known.
    pub platform: Option<String>,
    /// How well the platform is known.
    pub proof: Proof,
    /// The instance that the platform's certificate names.
    pub instance: Option<String>,
    /// The policy in force.
    pub policy: PolicyId,
    /// Who may spawn.
    pub callers: Callers,
    /// The maximum permissions of a sandbox.
    pub allows: Allows,
    /// When the certificates of the proof expire.
    pub expiries: Vec<Expiry>,
}

/// How well a platform is known.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Proof {
    /// A fresh signature by a key that chains to a trusted root.
    Certified,
    /// Only that the TPM is the one that was enrolled.
    Pinned,
}

/// Identifies one signed policy.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PolicyId {
    /// The policy's name.
    pub name: String,
    /// Its serial number.
    pub serial: u64,
    /// The fingerprint of the owner's key, in hex.
    pub owner: String,
}

/// The expiry of one certificate.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Expiry {
    /// The certificate's subject.
    pub subject: String,
    /// In seconds since 1970.
    pub not_after: u64,
}

/// What the helper has done since it started.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Counters {
    /// Trust decisions taken.
    pub decisions: u64,
    /// Commands run.
    pub spawns: u64,
    /// Requests rejected.
    pub refusals: u64,
    /// Sandboxes that are running.
    pub sandboxes: u64,
}
