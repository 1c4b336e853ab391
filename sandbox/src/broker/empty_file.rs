//! Creates the file that a command gets in place of a masked one.

use std::os::fd::{AsFd, OwnedFd};

use ravelin_sys::file::format_proc_fd_path;
use rustix::fs::{self, MemfdFlags, Mode, OFlags};
use rustix::io::Result;

/// Opens a new, empty regular file with `flags`, which do not request write access.
pub fn open_empty_file(flags: OFlags) -> Result<OwnedFd> {
    let file = fs::memfd_create(c"masked", MemfdFlags::CLOEXEC)?;
    fs::fchmod(&file, Mode::RUSR)?;
    let flags = (flags - OFlags::NOFOLLOW - OFlags::DIRECT) | OFlags::CLOEXEC;
    fs::open(format_proc_fd_path(file.as_fd()), flags, Mode::empty())
}
