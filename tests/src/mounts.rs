//! A private mount namespace, in which a test can change system directories.

use std::process::Command;
use std::{panic, thread};

use crate::machine::{Machine, run_checked};
use crate::namespaces::unshare_system_directories;

/// Runs `test` with a new machine in a private mount namespace. Its mounts, and its writes to
/// `/etc`, `/run` and `/srv`, are visible only to its own child processes.
pub fn with_private_mounts(test: impl FnOnce(&Machine) + Send) {
    let run_isolated = || {
        unshare_system_directories();
        // Propagation is shared, as under systemd. The mounts no longer have peers on the host.
        run_as_root("mount -t tmpfs -o mode=755 srv /srv; mount --make-rshared /");
        test(&Machine::start(""));
    };
    let result = thread::scope(|scope| scope.spawn(run_isolated).join());
    result.unwrap_or_else(|error| panic::resume_unwind(error));
}

/// Runs a script that must succeed.
#[track_caller]
pub fn run_as_root(script: &str) {
    run_checked(Command::new("sh").args(["-ec", script]));
}
