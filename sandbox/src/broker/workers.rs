//! The broker's threads. One or two workers handle notifications, and each operation that may block
//! runs on a dedicated thread. If a file system blocks the workers, extra ones take over.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use ravelin_policy::plan::SyscallRules;
use ravelin_sys::file::open_path_no_symlinks;
use ravelin_sys::namespace::{CloneFlags, unshare};
use ravelin_sys::notify::Listener;
use ravelin_sys::process;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::CWD;
use rustix::io::{Errno, Result};

use super::blocked_calls::BlockedCalls;
use super::checker::AccessChecker;
use super::handlers::dispatch_syscall;
use super::link_cache::LinkCache;
use super::mutex::lock;
use super::notification::Notification;
use super::path_lock::{LockMode, lock_paths, unlock_paths};
use super::response::{SyscallResponse, TraceRequest};
use super::stall_monitor::StallMonitor;
use super::thread_start::{spawn_thread, try_spawn_thread, unblock_thread_start};
use super::worker_scheduler::WorkerScheduler;
use crate::seccomp::syscalls::is_open;
use crate::spin_wait::SpinWait;

const SOCKET_CALLS: [libc::c_long; 5] =
    [libc::SYS_bind, libc::SYS_connect, libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_sendmmsg];

#[derive(Clone, Copy, PartialEq)]
pub enum WorkerRole {
    Primary,
    /// Receives notifications only while the [`WorkerScheduler`] has activated it.
    Secondary,
    /// Exits once no other worker is blocked.
    Extra,
}

/// The state that the broker's threads share with the supervisor's.
pub struct Broker {
    pub checker: &'static AccessChecker,
    rules: SyscallRules,
    /// Set once the command has installed its filter.
    pub listener: OnceLock<Listener>,
    proc_directory: OwnedFd,
    link_cache: LinkCache,
    scheduler: WorkerScheduler,
    pub stall_monitor: StallMonitor,
    /// Locked while a call on a socket is checked and executed. A worker that cannot have a umask
    /// and a working directory of its own locks it for every call.
    dispatch_lock: Mutex<()>,
    /// Locked, by the hash of a file's name, while the broker has a copy of a descriptor that it has
    /// sent. The copy keeps the file's `flock`, and on NFS its name, which no later call may observe.
    fd_copy_locks: [Mutex<()>; 32],
    /// An eventfd that tells the supervisor of a change to the fields below.
    pub wakeup_fd: OwnedFd,
    pub fatal_error: OnceLock<Errno>,
    /// Each with the id of its notification.
    pub trace_requests: Mutex<Vec<(u64, TraceRequest)>>,
    pub blocked_calls: BlockedCalls,
}

impl Broker {
    pub fn new(checker: &'static AccessChecker, rules: SyscallRules) -> Result<Self> {
        Ok(Self {
            checker,
            rules,
            listener: OnceLock::new(),
            proc_directory: open_path_no_symlinks(CWD, "/proc")?,
            link_cache: LinkCache::default(),
            scheduler: WorkerScheduler::default(),
            stall_monitor: StallMonitor::default(),
            dispatch_lock: Mutex::default(),
            fd_copy_locks: Default::default(),
            wakeup_fd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            fatal_error: OnceLock::new(),
            trace_requests: Mutex::default(),
            blocked_calls: BlockedCalls::default(),
        })
    }

    /// Returns `None` if no thread can be started at this moment.
    pub fn spawn_worker(&'static self, role: WorkerRole) -> Option<Result<()>> {
        try_spawn_thread(move || {
            if let Err(errno) = self.run_worker(role) {
                self.fatal_error.get_or_init(|| errno);
                self.wake_supervisor();
            }
            if role == WorkerRole::Extra {
                return self.stall_monitor.remove_extra_worker();
            }
            // The other worker must exit too.
            self.scheduler.wake_worker();
        })
    }

    /// Blocks until there is a notification. Returns `None` once no process uses the filter.
    fn receive_notification(&'static self) -> Result<Option<Notification>> {
        let listener = self.listener.wait();
        loop {
            match listener.receive() {
                Ok(received) => {
                    return Ok(Some(Notification {
                        checker: self.checker,
                        rules: self.rules,
                        listener,
                        proc_directory: self.proc_directory.as_fd(),
                        link_cache: &self.link_cache,
                        id: received.id,
                        thread_id: received.pid as i32,
                        syscall_number: received.data.nr.into(),
                        arguments: received.data.args,
                    }));
                }
                Err(Errno::NOENT | Errno::INTR) => {
                    let mut fds = [PollFd::new(listener, PollFlags::IN)];
                    if poll(&mut fds, None).is_ok() && fds[0].revents().contains(PollFlags::HUP) {
                        return Ok(None);
                    }
                }
                Err(errno) => return Err(errno),
            }
        }
    }

    fn run_worker(&'static self, role: WorkerRole) -> Result<()> {
        // Once there is a listener, the supervisor no longer needs its umask or working directory.
        let listener = self.listener.wait();
        let mut spin_wait = SpinWait::default();
        process::set_batch_scheduling();
        let shares_umask = unshare(CloneFlags::CLONE_FS).is_err();
        loop {
            if role == WorkerRole::Secondary {
                self.scheduler.wait_until_active();
            }
            let Some(notification) = self.receive_notification()? else { return Ok(()) };
            if self.stall_monitor.begin_call() {
                self.wake_supervisor();
            }
            self.blocked_calls.clear_interruption(notification.thread_id);
            if !is_open(notification.syscall_number) {
                self.fd_copy_locks.iter().for_each(|copy_lock| drop(lock(copy_lock)));
            }
            let is_serialized = shares_umask || SOCKET_CALLS.contains(&notification.syscall_number);
            let dispatch_guard = is_serialized.then(|| lock(&self.dispatch_lock));
            lock_paths(LockMode::Shared);
            let response = dispatch_syscall(&notification);
            unlock_paths();
            unblock_thread_start();
            drop(dispatch_guard);
            let send_start =
                matches!(response, Ok(SyscallResponse::File { .. })).then(Instant::now);
            self.send_response(notification, response);
            if !self.stall_monitor.end_call() && role == WorkerRole::Extra {
                return Ok(());
            }
            let send_time = send_start.map(|start| start.elapsed()).unwrap_or_default();
            let has_two_workers =
                self.scheduler.record_notification(notification.thread_id, send_time);
            if let Some(send_start) = send_start.filter(|_| !has_two_workers) {
                spin_wait.spin(send_start + send_time, || listener.has_notification());
            }
        }
    }

    fn send_response(&'static self, notification: Notification, response: Result<SyscallResponse>) {
        let Notification { listener, id, .. } = notification;
        match response {
            Err(errno) => listener.send_result(id, Err(errno)),
            Ok(SyscallResponse::Value(value)) => listener.send_result(id, Ok(value)),
            Ok(SyscallResponse::File { file, flags, file_name_hash }) => {
                let _guard = lock(&self.fd_copy_locks[file_name_hash % self.fd_copy_locks.len()]);
                listener.send_fd(id, file, flags)
            }
            Ok(SyscallResponse::Continue) => listener.send_continue(id),
            Ok(SyscallResponse::Trace(request)) => {
                lock(&self.trace_requests).push((id, request));
                self.wake_supervisor();
            }
            Ok(SyscallResponse::Blocking(operation)) => {
                let operation = Arc::new(Mutex::new(Some(operation)));
                let run_operation = move || {
                    if let Some(operation) = lock(&operation).take() {
                        self.blocked_calls.register(notification);
                        self.wake_supervisor();
                        let response =
                            self.blocked_calls.run_interruptibly(&notification, operation);
                        self.send_response(notification, response);
                    }
                };
                // At the process limit, this worker has to block.
                if spawn_thread(run_operation.clone()).is_err() {
                    self.scheduler.wake_worker();
                    run_operation();
                }
            }
        }
    }

    fn wake_supervisor(&self) {
        let _ = rustix::io::write(&self.wakeup_fd, &1_u64.to_ne_bytes());
    }
}
