//! Checks the program and interpreters of an `execve`, before the kernel executes it.

use ravelin_proto::denial::Operation;
use ravelin_proto::request::Access;
use ravelin_sys::procfs::Status;
use rustix::io::{Errno, Result};

use crate::broker::exec::arguments::{ExpectedArguments, MAX_EXEC_DEPTH, MAX_SHEBANG_ARGUMENTS};
use crate::broker::exec::interpreter::read_interpreter;
use crate::broker::exec::lock::ExecLock;
use crate::broker::exec::pending::PendingExec;
use crate::broker::notification::{Notification, PathArgument};
use crate::broker::resolve::PathResolver;
use crate::broker::response::{SyscallResponse, TraceRequest};

/// Reads the first entries of `argv`, and the path that the kernel would pass to an interpreter.
fn read_expected_arguments(
    notification: &Notification,
    PathArgument { directory_fd, address }: PathArgument,
    argv_address: u64,
) -> Result<ExpectedArguments> {
    let mut path = notification.read_c_string(address)?;
    if directory_fd != libc::AT_FDCWD && !path.starts_with(b"/") {
        let separator = if path.is_empty() { "" } else { "/" };
        path.splice(..0, format!("/dev/fd/{directory_fd}{separator}").into_bytes());
    }
    let read_pointer = |index| {
        notification.read_u64_array(argv_address.wrapping_add(8 * index as u64), 1).ok()?.pop()
    };
    let arguments: Vec<_> = (0..MAX_SHEBANG_ARGUMENTS)
        .map_while(read_pointer)
        .take_while(|pointer| *pointer != 0)
        .flat_map(|pointer| notification.read_c_string(pointer))
        .collect();
    Ok(ExpectedArguments::new(&path, arguments.iter().map(Vec::as_slice)))
}

pub fn check_exec(
    notification: &Notification,
    program: PathArgument,
    argv_address: u64,
    at_flags: i32,
) -> Result<SyscallResponse> {
    const OPERATION: Operation = Operation::Execute;
    let checker = notification.checker;
    let resolver = PathResolver(notification);
    let mut resolved = resolver.resolve_argument(OPERATION, program, at_flags)?;
    let mut expected_arguments = read_expected_arguments(notification, program, argv_address)?;
    for _ in 0..MAX_EXEC_DEPTH {
        let opened = resolved.open_path(false);
        let file = checker.record_if_ungranted(OPERATION, &resolved.path, Access::Read, opened)?;
        checker.check_access(OPERATION, &resolved.path, Access::Read)?;
        let Some(interpreter) = read_interpreter(file, &mut expected_arguments)? else {
            let status = Status::read(notification.thread_id)?;
            let process_id = status.get_process_id()?;
            return Ok(SyscallResponse::Trace(TraceRequest::Exec(PendingExec {
                thread_id: notification.thread_id,
                process_id,
                is_traced: status.get_number("TracerPid", 10)? == u64::from(std::process::id()),
                expected_arguments,
                _lock: ExecLock::acquire(process_id)?,
            })));
        };
        resolved = resolver.resolve_from_cwd(OPERATION, interpreter)?;
    }
    Err(Errno::LOOP)
}
