//! Opens the slave of a pseudoterminal for a command that has no access to `/dev/pts`.

use std::os::fd::{AsRawFd, BorrowedFd};

use ravelin_sys::procfs::{Stat, Status};
use rustix::fs::{self, FileType, OFlags};
use rustix::io::Result;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};

use crate::broker::notification::Notification;
use crate::broker::response::SyscallResponse;

/// The major and minor number of `/dev/ptmx`, and so of every master.
const PTMX_DEVICE: (u32, u32) = (5, 2);

/// The major number of every slave. Its minor number is its index.
const SLAVE_MAJOR: u32 = 136;

/// Returns the major and minor number of `stat`, if it describes a character device.
fn get_device(stat: fs::Stat) -> Option<(u32, u32)> {
    let is_device = FileType::from_raw_mode(stat.st_mode).is_char_device();
    is_device.then(|| (fs::major(stat.st_rdev), fs::minor(stat.st_rdev)))
}

/// Whether `file` is the slave of a pseudoterminal of which the target has neither end open, and
/// which is not its controlling terminal.
pub fn is_foreign_pty(notification: &Notification, file: BorrowedFd) -> Result<bool> {
    let Some(slave @ (SLAVE_MAJOR, index)) = get_device(fs::fstat(file)?) else { return Ok(false) };
    let thread_id = notification.thread_id;
    if Stat::read(thread_id)?.terminal_device == fs::makedev(SLAVE_MAJOR, index) {
        return Ok(false);
    }
    let is_either_end = |fd: i32| {
        // A copy cannot be exchanged between these checks.
        let copy = notification.copy_fd(fd).ok()?;
        let is_usable = !fs::fcntl_getfl(&copy).ok()?.contains(OFlags::PATH);
        match get_device(fs::fstat(&copy).ok()?).filter(|_| is_usable)? {
            PTMX_DEVICE => {
                let fdinfo =
                    Status::read_fdinfo(rustix::thread::gettid().as_raw_pid(), copy.as_raw_fd())
                        .ok()?;
                Some(fdinfo.get_number("tty-index", 10) == Ok(index.into()))
            }
            device => Some(device == slave),
        }
    };
    let entries =
        std::fs::read_dir(format!("/proc/{thread_id}/fd")).into_iter().flatten().flatten();
    let mut fds = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(!fds.any(|fd| is_either_end(fd) == Some(true)))
}

/// Executes `ioctl(master, TIOCGPTPEER, flags)`. It resolves no path, so a command gets only the
/// slave of a master that it already has.
pub fn open_pty_slave(notification: &Notification) -> Result<SyscallResponse> {
    let master = notification.copy_fd(notification.get_int(0))?;
    if get_device(fs::fstat(&master)?) != Some(PTMX_DEVICE) {
        return Ok(SyscallResponse::Continue);
    }
    let flags = OFlags::from_bits_retain(notification.get_int(2) as u32)
        & (OFlags::ACCMODE | OFlags::NONBLOCK | OFlags::CLOEXEC);
    // The slave must not become the supervisor's controlling terminal.
    let broker_flags =
        OpenptFlags::from_bits_retain(flags.bits()) | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let file = ioctl_tiocgptpeer(&master, broker_flags)?;
    Ok(SyscallResponse::File { file, flags, file_name_hash: 0 })
}
