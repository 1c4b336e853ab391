//! The tmpfs that contains a sandbox's root and private directories, and its size.

use std::ffi::{CStr, CString};
use std::os::fd::{BorrowedFd, OwnedFd};

use ravelin_sys::file::to_c_path;
use ravelin_sys::mount::reconfigure_filesystem;
use rustix::io::Result;

use super::mounts;

const MAX_DEFAULT_SIZE: u64 = 4 << 30;
/// An empty file takes no block but does take kernel memory, so inodes have a limit too.
const BYTES_PER_INODE: u64 = 4096;
/// Enough for the mount points and symlinks of the largest request.
const RESERVED_INODES: u64 = 32 << 10;

/// Returns a quarter of the machine's memory, up to [`MAX_DEFAULT_SIZE`].
fn get_default_size() -> u64 {
    let machine = rustix::system::sysinfo();
    (machine.totalram * u64::from(machine.mem_unit) / 4).min(MAX_DEFAULT_SIZE)
}

pub fn format_options(size: u64) -> [(&'static CStr, CString); 2] {
    // To tmpfs, a size of 0 means no limit.
    let size = size.clamp(1, i64::MAX as u64);
    let inode_count = size / BYTES_PER_INODE + RESERVED_INODES;
    [(c"size", size), (c"nr_inodes", inode_count)]
        .map(|(key, value)| (key, to_c_path(value.to_string())))
}

/// Creates a detached tmpfs of the default size.
pub fn create_root() -> Result<OwnedFd> {
    mounts::create_tmpfs(&format_options(get_default_size()))
}

/// Returns the size that [`resize_root`] would leave a new tmpfs with.
pub fn select_size(requested: Option<u64>, memory_limit: Option<u64>) -> u64 {
    requested.unwrap_or_else(|| get_default_size().max(memory_limit.unwrap_or(0)))
}

/// Sets the size of `root` to `requested`, or else to `memory_limit` if that is above the default.
pub fn resize_root(
    root: BorrowedFd,
    requested: Option<u64>,
    memory_limit: Option<u64>,
) -> Result<()> {
    let size = requested.or(memory_limit.filter(|limit| *limit > get_default_size()));
    size.map_or(Ok(()), |size| reconfigure_filesystem(root, &format_options(size)))
}
