//! The messages that a caller may send, and their replies.
//!
//! | ClientMessage | The caller goes on with | Replies |
//! |---|---|---|
//! | `Status` | | `Status` |
//! | `Attest` | | `Evidence` |
//! | `Spawn` | a `Request`, a `Command` with three descriptors, any `Signal`s | `Started`, any `Suspended`, `Exited` |
//! | `Start` | a `Request` | `Ready` |
//! | `Exec` | a [`SessionRequest`](crate::session::SessionRequest) | as that describes |
//! | `Add` | | `Ports`, with the added port if it is one |
//! | `Stop` | | `Done` |
//! | `List` | | `Sessions` |
//! | `Reload` | | `Status` |
//!
//! `Refused` or `Lost` may replace any reply. After any other final reply the connection is ready
//! for another message.
//!
//! After `Exited`, the client sends the read ends of the command's output on the drain socket, in
//! empty frames. The supervisor then discards what background processes write to them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::enforcement::EnforcementReport;
use crate::error::{RequestError, TerminationReason, Unsupported};
use crate::outcome::ExitReport;
use crate::publish::PublishRule;
use crate::session::{Addition, DetachedListing, LogChunk};
use crate::status::Status;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum ClientMessage {
    Status,
    Attest {
        nonce: Vec<u8>,
    },
    Spawn,
    /// Starts a session. If `tied`, it is terminated when this connection closes.
    Start {
        name: String,
        idle: Duration,
        tied: bool,
    },
    Exec {
        name: String,
    },
    Stop {
        name: String,
    },
    List,
    /// A signal for the running command. One that arrives after its exit is dropped.
    Signal(i32),
    /// Makes a new trust decision, as SIGHUP does, and waits for it. Only root may send it.
    Reload,
    /// Adds a rule to a running session.
    Add {
        name: String,
        addition: Addition,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Reply {
    /// The request was rejected. No command was started.
    Refused(RequestError),
    /// A direct backend does not work on this host. No command was started.
    Unavailable(Unsupported),
    Status(Box<Status>),
    /// The content of an evidence file.
    Evidence(#[serde(with = "serde_bytes")] Vec<u8>),
    Ready(EnforcementReport),
    /// Comes with the master side of the command's terminal, if it has one, and then, if it has a
    /// timeout and the kernel allows it, with a pidfd of its supervisor.
    Started(EnforcementReport),
    /// The command was stopped, as by ^Z.
    Suspended,
    Exited(ExitReport),
    Sessions(Vec<Listing>),
    Done,
    /// The sandbox was terminated from outside. Unlike after `Refused`, the command may have run.
    Lost(TerminationReason),
    /// The last reply follows, with no timeout.
    Pending,
    Detached(Vec<DetachedListing>),
    DetachedExit(Box<(EnforcementReport, ExitReport)>),
    Log(LogChunk),
    Ports(Vec<PublishRule>),
}

/// One of the caller's sessions.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Listing {
    /// The name that it was started under.
    pub name: String,
    /// The time since it started.
    pub age: Duration,
    /// How many commands are running in it.
    pub commands: u32,
}
