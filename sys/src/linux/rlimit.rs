//! Reads another process's resource limits.

use rustix::io::Result;
use rustix::process::Resource;

use super::check_return;

/// Returns the soft limit on `resource` for `thread_id`. `u64::MAX` is unlimited.
pub fn get_soft_limit(thread_id: i32, resource: Resource) -> Result<u64> {
    get_limits(thread_id, resource).map(|[soft_limit, _]| soft_limit)
}

/// Returns the hard limit on `resource` for `thread_id`. `u64::MAX` is unlimited.
pub fn get_hard_limit(thread_id: i32, resource: Resource) -> Result<u64> {
    get_limits(thread_id, resource).map(|[_, hard_limit]| hard_limit)
}

fn get_limits(thread_id: i32, resource: Resource) -> Result<[u64; 2]> {
    let mut limits = [0_u64; 2];
    // SAFETY: the kernel reads nothing, and writes one `rlimit64` to `limits`.
    check_return(unsafe {
        libc::syscall(libc::SYS_prlimit64, thread_id, resource as u32, 0_usize, &mut limits)
    })?;
    Ok(limits)
}
