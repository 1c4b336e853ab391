//! Ravelin's decisions, with no I/O.
//!
//! A request becomes an [`AuthorizedRequest`](authorize::AuthorizedRequest), and that becomes an
//! [`EnforcementPlan`](plan::EnforcementPlan). The backends apply the plan, and `explain` queries it.
//! What a decision needs to know of the host comes through [`HostFilesystem`](host::HostFilesystem).

#![forbid(unsafe_code)]

pub mod authorize;
pub mod autorun;
pub mod base_paths;
#[cfg(feature = "compiler")]
pub mod compiler;
pub mod deny;
mod exceptions;
pub mod explain;
pub mod git;
pub mod host;
pub mod image;
pub mod limits;
pub mod lint;
pub mod matcher;
pub mod mounts;
pub mod network;
pub mod path_rules;
pub mod plan;
pub mod protection;
pub mod reauthorize;
pub mod units;
