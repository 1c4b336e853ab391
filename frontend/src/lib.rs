//! Run commands in a Linux sandbox.
//!
//! A [`Sandbox`] defines what a command may access, and a [`Command`] created from it works like
//! the standard library's.
//!
//! ```
//! # let directory = tempfile::tempdir()?;
//! # let workspace = directory.path();
//! # std::fs::write(workspace.join(".env"), "TOKEN=dummy")?;
//! use std::time::Duration;
//!
//! let mut sandbox = ravelin::Sandbox::new();
//! sandbox.write(workspace).deny(".env").current_dir(workspace);
//! sandbox.timeout(Duration::from_secs(30));
//!
//! let output = sandbox.command("sh").args(["-c", "echo hello >notes; cat notes .env"]).output()?;
//! assert_eq!(output.stdout, b"hello\n");
//! assert_eq!(output.exit.outcome, ravelin::Outcome::Exited(1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | run one command in a sandbox of its own | [`Sandbox::command`] |
//! | keep files and servers between commands | [`Sandbox::start`] |
//! | read, write and copy a session's files | [`Session::files`] |
//! | confine a `std` or tokio `Command`, with no helper | [`Sandbox::confine`] |
//! | query the machine's attestation | [`Helper::status`], [`Helper::attest`] |
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | an `_async` variant of each blocking call, for a runtime with I/O and time enabled |
//! | `config` | `Sandbox::from_config`, which reads Ravelin's TOML or Moltis's, and `Sandbox::profile` |
//! | `cli` (default) | the `ravelin` and `ravelin-egress` programs |

#![warn(missing_docs)]

mod additions;
mod backend;
mod caller;
mod child;
mod command;
#[cfg(feature = "config")]
mod config;
mod confine;
mod confinement;
mod connection;
mod detached;
#[cfg(target_os = "linux")]
mod diagnosis;
mod drain;
mod endpoint;
mod error;
mod exchange;
mod exit;
#[cfg(target_os = "linux")]
mod explain;
mod fallback_check;
mod files;
mod git;
mod helper;
mod host_paths;
#[cfg(target_os = "linux")]
mod image;
mod launch;
mod messages;
mod output;
#[cfg(target_os = "linux")]
mod overlay;
#[cfg(target_os = "linux")]
mod plan;
mod platform;
#[cfg(target_os = "linux")]
mod process;
#[cfg(feature = "config")]
mod profile;
mod programs;
mod report;
mod request;
mod sandbox;
#[cfg(any(feature = "config", target_os = "linux"))]
#[cfg_attr(not(feature = "config"), allow(dead_code))]
mod search_path;
mod session;
mod stdio;
mod storage;
#[cfg(feature = "tokio")]
mod tokio;
mod via;
mod wait;
mod watchdog;

pub use ravelin_policy::units;
pub use ravelin_proto::enforcement::{Layers, UngrantedDirectory};
pub use ravelin_proto::error::ErrorCode;
pub use ravelin_proto::message::Listing;
pub use ravelin_proto::outcome::{Outcome, Usage};
pub use ravelin_proto::policy::{Allows, Callers};
pub use ravelin_proto::publish::PublishRule;
pub use ravelin_proto::request::Ulimit;
pub use ravelin_proto::session::{DetachedListing, LogChunk};
pub use ravelin_proto::status::{Counters, Expiry, PolicyId, Problem, Proof, Status, Trust};

pub use crate::child::Child;
pub use crate::command::Command;
pub use crate::confinement::Confinement;
pub use crate::detached::DetachedCommand;
pub use crate::error::{Error, Refusal, Result};
pub use crate::exit::Exit;
#[cfg(target_os = "linux")]
pub use crate::explain::Explanation;
pub use crate::files::{
    DirectoryEntry, FileError, FileErrorKind, FileReader, FileType, FileWriter, Files, Metadata,
    WriteOptions,
};
pub use crate::helper::Helper;
#[cfg(target_os = "linux")]
pub use crate::image::{ImageCache, ImageInfo};
pub use crate::messages::denials::Denial;
pub use crate::output::Output;
#[cfg(target_os = "linux")]
pub use crate::overlay::{
    ApplyOptions, Autorun, Change, ChangeStatus, Diff, EntryType, Overlay, OverlayInfo,
};
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use crate::platform::allow_supervisor_fork;
pub use crate::platform::{Host, raise_descriptor_limit};
#[cfg(target_os = "linux")]
pub use crate::process::{Event, Process};
#[cfg(feature = "config")]
pub use crate::profile::Profile;
#[cfg(target_os = "linux")]
pub use crate::programs::set_program_directory;
pub use crate::report::{Report, ReportOverlay, ReportUsage};
pub use crate::request::mounts::{Mount, MountSyntaxError};
pub use crate::sandbox::Sandbox;
pub use crate::session::Session;
pub use crate::stdio::{Stdio, Terminal};
pub use crate::via::Via;
