//! Every limit on size and count that a caller can reach.

use std::time::Duration;

/// A `ClientMessage`, which is the only frame that the helper's main loop reads from a caller.
pub const MAX_CALL_BYTES: usize = 512;
/// A sandbox's rules, all together.
pub const MAX_REQUEST_BYTES: usize = 1 << 20;
/// A command's arguments and environment. Linux itself takes at most 6 MiB.
pub const MAX_COMMAND_BYTES: usize = 8 << 20;
/// Anything that the helper or a sandbox sends back.
pub const MAX_REPLY_BYTES: usize = 16 << 20;
/// Descriptors that come with one frame.
pub const MAX_FRAME_FDS: usize = 8;
/// Rules of one type (paths, denies, network rules, sockets) in one request.
pub const MAX_RULES: usize = 4096;
/// Grants that one request mounts at a second path.
pub const MAX_MOUNTS: usize = 64;
/// Distinct denials that one report lists.
pub const MAX_DENIALS: usize = 200;
/// The name of a session.
pub const MAX_SESSION_NAME_BYTES: usize = 64;
/// One uid's terminated sessions whose reason is remembered.
pub const MAX_TERMINATED_SESSIONS_PER_CALLER: usize = 256;
/// How long a sandbox's init has to exit after it was asked to, before it is killed.
pub const WORKER_EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// One uid's open connections to the helper.
pub const MAX_CONNECTIONS_PER_CALLER: usize = 2304;
/// One uid's live sandboxes.
pub const MAX_SANDBOXES_PER_CALLER: usize = 2048;
/// The detached commands that one session lists, running or not.
pub const MAX_DETACHED_COMMANDS: usize = 256;
/// The log of one detached command.
pub const MAX_LOG_BYTES: usize = 16 << 20;
/// Ports that one sandbox publishes.
pub const MAX_PUBLISHED_PORTS: usize = 256;
/// The value of a secret.
pub const MAX_SECRET_BYTES: usize = 8192;
