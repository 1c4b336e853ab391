//! How a command exited.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::denial::Denial;

/// A command's exit status, denials and resource usage.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ExitReport {
    /// How it exited.
    pub outcome: Outcome,
    /// The denials that were seen.
    pub denials: Vec<Denial>,
    /// Whether every open was watched, so that an empty list means that nothing was denied.
    pub denials_are_complete: bool,
    /// How many occurrences of a secret's value egress masked in responses.
    pub masking_count: u64,
    /// Its resource usage.
    pub usage: Usage,
}

/// How a command exited.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Outcome {
    /// It exited with this status.
    Exited(u8),
    /// This signal killed it.
    Signaled(i32),
    /// It exceeded its timeout.
    Timeout,
    /// The kernel killed it, or a process that it needed, at the memory limit.
    OutOfMemory,
    /// The program could not be started, for this `errno`.
    ExecFailed(i32),
}

/// The resource usage of a command and of the children that it waited for.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    /// The elapsed time from start to exit.
    pub wall: Duration,
    /// CPU time in the programs themselves.
    pub user: Duration,
    /// CPU time in the kernel.
    pub system: Duration,
    /// The peak resident set size of any one process, in bytes.
    pub max_rss: u64,
}
