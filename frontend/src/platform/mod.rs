//! Platform-specific code.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod system;

#[cfg(target_os = "linux")]
mod supervisor_program;

use std::path::PathBuf;

#[cfg(target_os = "linux")]
pub use self::supervisor_program::allow_supervisor_fork;
pub use self::system::{
    SessionDirectory, Supervisor, confine, connect_nonblocking, get_landlock_abi, get_peer_uid,
    identify_files, is_system_path, list_loopback_listeners, probe_userns, read_process_attributes,
    resume_process,
};

/// The kernel features that this process can use for the direct backends.
///
/// ```
/// let host = ravelin::Host::probe();
/// println!("Landlock ABI {:?}, user namespaces {:?}", host.landlock, host.userns);
/// ```
#[derive(Clone, Debug)]
pub struct Host {
    /// Landlock's ABI, if it is on.
    pub landlock: Option<u8>,
    /// Whether user namespaces can be created, or why not.
    pub userns: Result<(), String>,
    /// The delegated cgroup that limits would use, or why there is none.
    pub cgroup: Result<PathBuf, String>,
}

impl Host {
    /// Probes each feature.
    pub fn probe() -> Self {
        Self {
            landlock: get_landlock_abi(),
            userns: probe_userns(),
            cgroup: system::probe_cgroup(),
        }
    }
}

/// Raises this process's soft limit on open descriptors to its hard limit, for a program that runs
/// hundreds of commands at once. Sandboxed commands still inherit the original soft limit.
pub fn raise_descriptor_limit() {
    #[cfg(target_os = "linux")]
    ravelin_sandbox::process_attributes::raise_descriptor_limit();
}
