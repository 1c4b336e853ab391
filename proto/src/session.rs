//! The calls that a running session serves.
//!
//! | SessionRequest | Comes with | Replies |
//! |---|---|---|
//! | `Run` | three standard streams and optionally a drain socket | as for `ClientMessage::Spawn` |
//! | `Detach` | | `Detached`, with that one command |
//! | `Control(ListDetached)` | | `Detached` |
//! | `Control(ReadLog)` | | `Pending` if it must wait, `Log` |
//! | `Control(Wait)` | | `Pending` if it must wait, `DetachedExit` |
//! | `Control(Signal)` | | `Done` |
//! | `Control(ListPorts)` | | `Ports` |

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::net::NetRule;
use crate::outcome::Outcome;
use crate::publish::PublishRule;
use crate::request::Command;

/// The frame that follows `ClientMessage::Exec`. A sender may borrow the command.
#[derive(Debug, Deserialize, Serialize)]
pub enum SessionRequest<C = Command> {
    Run(C),
    /// Starts a command that no client is attached to, with a log of `log_bytes`.
    Detach {
        command: C,
        log_bytes: usize,
    },
    Control(ControlRequest),
}

/// A call that the session's init serves. Each `id` is a detached command's.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum ControlRequest {
    ListDetached,
    /// If `follows`, waits for output after `offset` or for the exit.
    ReadLog {
        id: u64,
        offset: u64,
        follows: bool,
    },
    Wait {
        id: u64,
    },
    Signal {
        id: u64,
        signal: i32,
    },
    ListPorts,
}

/// A rule that is added to a running session.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Addition {
    Net(NetRule),
    Port(PublishRule),
}

/// One of a session's detached commands.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DetachedListing {
    /// Its id in the session. Ids count up from 1.
    pub id: u64,
    /// Its arguments, joined by spaces and cut to 256 bytes.
    pub command_line: String,
    /// The time since it started.
    pub age: Duration,
    /// `None` while it runs.
    pub outcome: Option<Outcome>,
}

/// A range of a detached command's output.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LogChunk {
    /// Up to 64 KiB of standard output and standard error, in the order in which they were written.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// How many bytes between the requested offset and `bytes` the log no longer has.
    pub dropped_bytes: u64,
    /// The offset at which to continue.
    pub next_offset: u64,
    /// The offset of the log's end when it was read.
    pub end_offset: u64,
    /// Whether the command has exited, and `bytes` reaches the end of the log.
    pub is_complete: bool,
}
