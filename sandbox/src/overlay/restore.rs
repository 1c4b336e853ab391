//! Restores a snapshot in a running session. The caller compares the layers, and sends each
//! difference to the session's init, which writes it through the mount.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Component, Path};
use std::time::Duration;

use ravelin_policy::plan::EnforcementPlan;
use ravelin_proto::frame;
use ravelin_proto::overlay::{
    CONTROL_SOCKET, MAX_RESTORE_BYTES, RestoreAction, RestoreOperation, RestoreResult,
};
use ravelin_sys::file::format_proc_fd_path;
use ravelin_sys::tree::{Directory, copy_contents, copy_mode_and_times, copy_xattrs};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::protection::{BackingTree, DirectoryEntry};

/// How long to wait for the caller's next operation. The session serves nothing else meanwhile.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(30);

/// A socket in the overlay's directory, which only the caller can enter.
pub struct RestoreServer(UnixListener);

impl RestoreServer {
    pub fn listen(directory: BorrowedFd) -> io::Result<Self> {
        let status = fs::statat(directory, CONTROL_SOCKET, AtFlags::SYMLINK_NOFOLLOW);
        if status.is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Socket) {
            fs::unlinkat(directory, CONTROL_SOCKET, AtFlags::empty())?;
        }
        let address = Path::new(&format_proc_fd_path(directory)).join(CONTROL_SOCKET);
        let listener = UnixListener::bind(address)?;
        listener.set_nonblocking(true).map(|()| Self(listener))
    }

    /// Performs the operations of one connection. `tree` reaches below the git filter.
    pub fn serve_connection(&self, plan: &EnforcementPlan, tree: &BackingTree) {
        let Ok((socket, _)) = self.0.accept() else { return };
        let _ = socket.set_read_timeout(Some(OPERATION_TIMEOUT));
        let _ = socket.set_write_timeout(Some(OPERATION_TIMEOUT));
        while let Ok((operation, mut fds)) = frame::receive(&socket, MAX_RESTORE_BYTES) {
            let result: RestoreResult =
                perform_operation(operation, fds.pop(), plan, tree).map_err(Into::into);
            if frame::send(&socket, &result, &[]).is_err() {
                return;
            }
        }
    }
}

impl AsFd for RestoreServer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn perform_operation(
    operation: RestoreOperation,
    source: Option<OwnedFd>,
    plan: &EnforcementPlan,
    tree: &BackingTree,
) -> io::Result<()> {
    let mut roots = plan.request().overlay.iter().flat_map(|overlay| &overlay.trees);
    let root = roots.find(|root| root.key == operation.key).ok_or(Errno::NOENT)?;
    let components = operation.path.components();
    if !components.clone().all(|component| matches!(component, Component::Normal(_))) {
        return Err(Errno::INVAL.into());
    }
    let path: std::path::PathBuf = root.path.components().chain(components).collect();
    let restriction = plan.path_rules().evaluate_path(&path).restriction;
    if restriction.is_some_and(|restriction| restriction.denies_read()) {
        return Err(Errno::ACCESS.into());
    }
    if let RestoreAction::SetDirectoryMode(mode) = operation.action {
        let directory = tree.open_path(&path)?;
        return Ok(fs::chmod(format_proc_fd_path(directory.as_fd()), Mode::from_raw_mode(mode))?);
    }
    let source = source.map(File::from);
    tree.with_entry(&path, |entry| {
        let _writable_parent = Directory::open(entry.directory, ".", Mode::RWXU)?;
        Ok(change_entry(entry, &operation.action, source.as_ref()))
    })?
}

fn change_entry(
    entry: DirectoryEntry,
    action: &RestoreAction,
    source: Option<&File>,
) -> io::Result<()> {
    let DirectoryEntry { directory, name, .. } = entry;
    Ok(match (action, source) {
        (RestoreAction::RemoveFile, _) => entry.remove_file(),
        (RestoreAction::RemoveDirectory, _) => fs::unlinkat(directory, name, AtFlags::REMOVEDIR),
        (RestoreAction::CreateDirectory, _) => fs::mkdirat(directory, name, Mode::RWXU),
        (RestoreAction::CreateSymlink(target), _) => fs::symlinkat(&target.0, directory, name),
        (RestoreAction::CreateFifo(mode), _) => {
            fs::mknodat(directory, name, FileType::Fifo, Mode::from_raw_mode(*mode), 0)
        }
        (RestoreAction::CopyFile, Some(source)) if source.metadata()?.is_file() => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
            let copy = File::from(entry.open_file(flags, Mode::RUSR | Mode::WUSR)?.0);
            copy_contents(source, &copy)?;
            copy_xattrs(source, &copy, |name| !name.starts_with(b"user.overlay."));
            copy_mode_and_times(&fs::fstat(source)?, &copy)
        }
        _ => Err(Errno::INVAL),
    }?)
}
