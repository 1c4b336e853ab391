//! User ids and capabilities. Only [`switch_user`] and [`IdMaps::new`] allocate.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ravelin_policy::authorize::Caller;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{self, DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// What set-up needs after a request has arrived. None of them overrides a file's mode.
const SETUP_CAPABILITIES: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::NET_BIND_SERVICE);

/// Whether this process has created a user namespace, to which its capabilities are confined.
static HAS_USER_NAMESPACE: AtomicBool = AtomicBool::new(false);

/// In its own user namespace, a process also keeps what an overlay and a nested namespace need.
fn get_permitted_capabilities() -> CapabilitySet {
    match HAS_USER_NAMESPACE.load(Relaxed) {
        true => SETUP_CAPABILITIES | CapabilitySet::DAC_OVERRIDE | CapabilitySet::SETFCAP,
        false => SETUP_CAPABILITIES,
    }
}

fn set_capabilities(effective: CapabilitySet, permitted: CapabilitySet) -> Result<()> {
    thread::set_capabilities(
        None,
        CapabilitySets { effective, permitted, inheritable: CapabilitySet::empty() },
    )
}

/// Gives this single-threaded root process the credentials of `caller`, with
/// [`SETUP_CAPABILITIES`] permitted but not effective.
pub fn switch_user(caller: &Caller) -> Result<()> {
    let uid = Uid::from_raw(caller.uid);
    let gid = Gid::from_raw(caller.gid);
    let groups: Vec<_> = caller.groups.iter().map(|group| Gid::from_raw(*group)).collect();
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let actual_ids = (process::getuid(), process::geteuid(), process::getgid(), process::getegid());
    if actual_ids != (uid, uid, gid, gid) || process::getgroups()?.len() != groups.len() {
        return Err(Errno::PERM);
    }
    clear_effective_capabilities()
}

/// Clears the effective set, and reduces the permitted set to what set-up needs.
pub fn clear_effective_capabilities() -> Result<()> {
    set_capabilities(CapabilitySet::empty(), get_permitted_capabilities())
}

/// Makes [`SETUP_CAPABILITIES`] effective.
pub fn raise_capabilities() -> Result<()> {
    set_capabilities(SETUP_CAPABILITIES, get_permitted_capabilities())
}

/// Makes effective what overlayfs needs of its mounter. It fails outside a user namespace, where
/// `CAP_DAC_OVERRIDE` is not permitted.
pub fn raise_overlay_capabilities() -> Result<()> {
    let effective = CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_OVERRIDE;
    set_capabilities(effective, effective | get_permitted_capabilities())
}

/// Makes every permitted capability effective.
pub fn raise_permitted_capabilities() -> Result<()> {
    set_capabilities(get_permitted_capabilities(), get_permitted_capabilities())
}

/// Leaves this process, and every program that it executes, no capability but those in `kept`.
pub fn restrict_capabilities(kept: CapabilitySet) -> Result<()> {
    restrict_bounding_set(kept)?;
    set_capabilities(kept, kept)
}

/// Clears the effective and the permitted set.
pub fn drop_capabilities() -> Result<()> {
    set_capabilities(CapabilitySet::empty(), CapabilitySet::empty())
}

/// Sets `no_new_privs` and clears the bounding set, so that no program gains a capability or a uid.
pub fn set_no_new_privs() -> Result<()> {
    thread::set_no_new_privs(true)?;
    restrict_bounding_set(CapabilitySet::empty())
}

fn restrict_bounding_set(kept: CapabilitySet) -> Result<()> {
    let capabilities = (0..64).map(|number| CapabilitySet::from_bits_retain(1 << number));
    for capability in capabilities.filter(|capability| !kept.contains(*capability)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // The kernel has no more capabilities, or this process never had any.
            Err(Errno::INVAL | Errno::PERM) => break,
            result => result?,
        }
    }
    Ok(())
}

/// Denies other processes of this uid access to this process's memory and descriptors.
pub fn set_non_dumpable() -> Result<()> {
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
}

/// The files that give this process its current ids in a new user namespace, with their contents.
pub struct IdMaps([(&'static CStr, String); 3]);

impl IdMaps {
    pub fn new() -> Self {
        let [uid, gid] = [process::geteuid().as_raw(), process::getegid().as_raw()];
        Self([
            (c"/proc/self/setgroups", "deny".into()),
            (c"/proc/self/uid_map", format!("{uid} {uid} 1")),
            (c"/proc/self/gid_map", format!("{gid} {gid} 1")),
        ])
    }

    /// Maps this process's ids to `uid` and `gid`, for [`Self::write_maps_in`].
    pub fn with_inner_ids(uid: u32, gid: u32) -> Self {
        Self([
            (c"setgroups", "deny".into()),
            (c"uid_map", format!("{uid} {} 1", process::geteuid().as_raw())),
            (c"gid_map", format!("{gid} {} 1", process::getegid().as_raw())),
        ])
    }

    pub fn write_maps(&self) -> Result<()> {
        self.write_maps_in(rustix::fs::CWD)
    }

    /// `directory` is this process's in `/proc`.
    pub fn write_maps_in(&self, directory: impl std::os::fd::AsFd) -> Result<()> {
        // These files belong to root while a process is non-dumpable, as after a change of uid.
        process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        for (path, contents) in &self.0 {
            let file = rustix::fs::openat(
                &directory,
                *path,
                OFlags::WRONLY | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            rustix::io::write(file, contents.as_bytes())?;
        }
        HAS_USER_NAMESPACE.store(true, Relaxed);
        set_non_dumpable()
    }
}
