//! Adds inotify watches for a command. A watch on a directory reveals the names of its entries.

use std::os::fd::AsFd;

use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::file::format_proc_fd_path;
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, WatchFlags};
use rustix::io::Result;

use crate::broker::empty_file::open_empty_file;
use crate::broker::notification::Notification;
use crate::broker::resolve::PathResolver;
use crate::broker::response::SyscallResponse;

pub fn add_watch(notification: &Notification) -> Result<SyscallResponse> {
    let mut flags = WatchFlags::from_bits_retain(notification.arguments[2] as u32);
    let follows_symlink = !flags.contains(WatchFlags::DONT_FOLLOW);
    let resolver = PathResolver(notification);
    let path = notification.read_c_string(notification.arguments[1])?;
    let unresolved = resolver.attach_base(libc::AT_FDCWD, path)?;
    let file =
        match resolver.resolve_unless_masked(Operation::Watch, &unresolved, follows_symlink)? {
            Some(resolved) => {
                let file = resolved.open_path(follows_symlink)?;
                notification.checker.check_access(
                    Operation::Watch,
                    &resolved.path,
                    Access::Read,
                )?;
                file
            }
            // File watchers fail on `EACCES`. This watch reports no change to the masked file.
            None => {
                flags &= WatchFlags::ONLYDIR;
                flags |= WatchFlags::MOVE_SELF;
                open_empty_file(OFlags::RDONLY)?
            }
        };
    let watch_descriptor = inotify::add_watch(
        notification.copy_fd(notification.get_int(0))?,
        format_proc_fd_path(file.as_fd()),
        flags - WatchFlags::DONT_FOLLOW,
    )?;
    Ok(SyscallResponse::Value(watch_descriptor.into()))
}
