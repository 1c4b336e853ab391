//! Checks the system calls that neither mounts nor Landlock can restrict.
//!
//! The broker is part of the supervisor, with the caller's uid and no capabilities. It receives a
//! seccomp notification, copies the arguments, checks the copy, and executes the system call itself,
//! so the arguments cannot change after the check. If the broker dies, every brokered call fails.

mod blocked_calls;
mod checker;
mod directory_lock;
mod dumpable;
mod empty_file;
mod exec;
mod filesystem_lock;
mod handle;
mod handlers;
mod link_cache;
mod mutex;
mod notification;
mod path_lock;
mod pending_signal;
mod proc_path;
mod protection;
mod resolve;
mod response;
mod socket_address;
mod socket_registry;
mod stall_monitor;
mod target_limits;
mod thread_start;
mod tracer;
mod worker_scheduler;
mod workers;

pub use self::checker::AccessChecker;
pub use self::exec::arguments::ExpectedArguments;
pub use self::exec::interpreter::{check_interpreters, check_program};
pub use self::exec::lock::ExecLock;
pub use self::exec::verify::verify_exec;
pub use self::filesystem_lock::wait_for_directory_changes;
pub use self::handle::{BrokerHandle, SECOND_THREAD_DELAY};
pub use self::socket_registry::SocketRegistry;
