//! Serves a file call on a thread of its supervisor, in place of a command's process.
//!
//! The thread applies a command's Landlock layers and seccomp filter to itself, so the broker and the
//! git filter treat it as a command. A forked process would have to be dumpable for the broker, and
//! would expose its copy of the supervisor's memory. An executed one would need a program.

mod lookup;
mod requests;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use ravelin_policy::plan::SyscallRules;
use ravelin_proto::error::{Context, SetupError, Step};
use ravelin_sys::namespace::{CloneFlags, unshare};
use ravelin_sys::{landlock, process, seccomp, signals};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use self::lookup::PathLookup;

struct SharedState {
    socket: OwnedFd,
    has_finished: AtomicBool,
}

/// A handle to the thread. The supervisor receives `SIGCHLD` when that finishes.
pub struct FileServer(Arc<SharedState>);

/// The confinement that the thread applies to itself.
pub struct ThreadSetup {
    pub umask: Mode,
    /// From [`select_rules`].
    pub rules: SyscallRules,
    pub ruleset: Option<OwnedFd>,
    pub filter: Option<Vec<libc::sock_filter>>,
}

/// Returns the rules of the thread, given those of a command. If there is a broker, it resolves
/// every path: see [`PathLookup::Broker`].
pub fn select_rules(mut rules: SyscallRules) -> SyscallRules {
    if !rules.brokered.is_empty() {
        rules.brokered.reads = true;
        rules.brokered.writes = true;
    }
    rules
}

impl ThreadSetup {
    /// Returns the seccomp listener, if there is a broker.
    fn apply(self) -> Result<Option<OwnedFd>, SetupError> {
        // The broker changes the umask and the working directory of the other threads.
        unshare(CloneFlags::CLONE_FS).context(Step::SpawnProcess)?;
        rustix::process::umask(self.umask);
        if let Some(ruleset) = &self.ruleset {
            landlock::restrict_self(ruleset.as_fd()).context(Step::ApplyLandlock)?;
        }
        let Some(filter) = &self.filter else { return Ok(None) };
        seccomp::install_filter(filter, !self.rules.brokered.is_empty())
            .context(Step::InstallFilter)
    }
}

/// Tells the client and the supervisor that the thread has finished, even after a panic.
struct FinishGuard(Arc<SharedState>);

impl Drop for FinishGuard {
    fn drop(&mut self) {
        let _ = shutdown(&self.0.socket, Shutdown::Both);
        self.0.has_finished.store(true, Ordering::SeqCst);
        let _ = signals::send(rustix::process::getpid().as_raw_pid(), libc::SIGCHLD);
    }
}

impl FileServer {
    /// Starts serving the requests on `socket`. Returns the thread's seccomp listener too. All
    /// signals must be blocked in this thread.
    pub fn start(
        socket: OwnedFd,
        setup: ThreadSetup,
    ) -> Result<(Self, Option<OwnedFd>), SetupError> {
        let state = Arc::new(SharedState { socket, has_finished: AtomicBool::new(false) });
        let guard = FinishGuard(state.clone());
        let lookup =
            if setup.rules.brokered.reads { PathLookup::Broker } else { PathLookup::Kernel };
        let (sender, receiver) = mpsc::sync_channel(1);
        let serve = move || {
            let result = setup.apply();
            let is_confined = result.is_ok();
            if sender.send(result).is_ok() && is_confined {
                requests::serve_requests(guard.0.socket.as_fd(), lookup);
            }
            drop(guard);
        };
        process::spawn_thread(serve).context(Step::SpawnProcess)?;
        let listener = receiver.recv().map_err(|_| Errno::IO).context(Step::SpawnProcess)??;
        Ok((Self(state), listener))
    }

    pub fn has_finished(&self) -> bool {
        self.0.has_finished.load(Ordering::SeqCst)
    }

    /// Makes the thread finish once it has handled the requests that it has already received.
    pub fn cancel(&self) {
        let _ = shutdown(&self.0.socket, Shutdown::Both);
    }
}
