//! Namespaces for one thread, and for the threads and processes that it starts.

use std::process::Command;

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::machine::run_checked;

/// Unshares this thread's root and working directory, as `setns` to a mount namespace requires.
pub fn unshare_fs_attributes() {
    unshare(UnshareFlags::FS);
}

/// Moves this thread to a new mount namespace with private propagation.
pub fn unshare_mounts() {
    unshare(UnshareFlags::NEWNS);
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
}

/// Like [`unshare_mounts`], and also keeps writes to `/etc` and `/run` private.
pub fn unshare_system_directories() {
    unshare_mounts();
    let script = "mount -t tmpfs -o mode=755 run /run
        mkdir /run/upper /run/work
        mount -t overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work etc /etc";
    run_checked(Command::new("sh").args(["-ec", script]));
}

/// Moves this thread to a new network namespace that has only a loopback interface.
pub fn unshare_network() {
    unshare(UnshareFlags::NEWNET);
    run_checked(Command::new("ip").args(["link", "set", "lo", "up"]));
}

#[allow(unsafe_code)]
fn unshare(flags: UnshareFlags) {
    // SAFETY: no caller passes `FILES`, so every thread keeps the same descriptors.
    unsafe { unshare_unsafe(flags) }.unwrap();
}
