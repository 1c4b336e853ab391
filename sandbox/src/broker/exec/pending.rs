//! An `execve` that has been checked, and whose program has not been verified yet.

use super::arguments::ExpectedArguments;
use super::lock::ExecLock;

pub struct PendingExec {
    pub thread_id: i32,
    pub process_id: i32,
    /// Whether the supervisor already traces the thread.
    pub is_traced: bool,
    pub expected_arguments: ExpectedArguments,
    pub _lock: ExecLock,
}
