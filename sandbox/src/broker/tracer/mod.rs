//! Traces a command's threads from the supervisor's thread.
//!
//! If the rules say so, every thread is traced for its whole life, so that no signal changes the
//! result of a brokered call. Otherwise a thread is traced only from its `execve` until the new
//! program has been verified.

mod restart;

use std::collections::BTreeSet;

use libc::{PTRACE_EVENT_EXEC, PTRACE_EVENT_STOP};
use ravelin_policy::plan::SyscallRules;
use ravelin_sys::notify::Listener;
use ravelin_sys::procfs::{self, Stat};
use ravelin_sys::{ptrace, signals};
use rustix::io::Errno;

use self::restart::SyscallRestarter;
use super::blocked_calls::BlockedCalls;
use super::checker::AccessChecker;
use super::exec::pending::PendingExec;
use super::exec::verify::verify_exec;
use super::pending_signal::ERESTARTNOINTR;
use super::response::TraceRequest;

/// A thread from which to detach at its next stop.
struct PendingDetach {
    tracee_id: i32,
    /// The debugger's `ptrace` call, which waits until then.
    notification_id: Option<u64>,
}

pub struct Tracer {
    checker: &'static AccessChecker,
    rules: SyscallRules,
    /// Requests that have not been handled yet, each with the id of its notification.
    pub queue: Vec<(u64, TraceRequest)>,
    execs: Vec<PendingExec>,
    detaches: Vec<PendingDetach>,
    /// The threads that have stopped at least once.
    known_threads: BTreeSet<i32>,
    /// The threads that are in a group stop.
    stopped_threads: BTreeSet<i32>,
    /// Whether the SIGCONT with which the supervisor starts the command has been delivered.
    has_started: bool,
    restarter: SyscallRestarter,
}

/// Whether `thread_id` has blocked in another system call or exited, after a failed `execve`.
fn has_left_exec(thread_id: i32) -> bool {
    let syscall_number = procfs::read_file(thread_id, "syscall").ok().and_then(|line| {
        String::from_utf8_lossy(&line).split(' ').next()?.parse::<libc::c_long>().ok()
    });
    syscall_number.is_some_and(|number| {
        number >= 0 && ![libc::SYS_execve, libc::SYS_execveat].contains(&number)
    }) || Stat::read(thread_id).is_ok_and(|stat| stat.state == 'Z')
}

impl Tracer {
    pub fn new(
        checker: &'static AccessChecker,
        rules: SyscallRules,
        blocked_calls: &'static BlockedCalls,
    ) -> Self {
        Self {
            checker,
            rules,
            queue: Vec::new(),
            execs: Vec::new(),
            detaches: Vec::new(),
            known_threads: BTreeSet::new(),
            stopped_threads: BTreeSet::new(),
            has_started: false,
            restarter: SyscallRestarter::new(rules, blocked_calls),
        }
    }

    /// Whether a group stop or a debugger waits for `thread_id` to stop.
    pub fn must_stop(&self, thread_id: i32) -> bool {
        let is_sibling =
            |id| std::fs::exists(format!("/proc/{thread_id}/task/{id}")).is_ok_and(|exists| exists);
        self.detaches.iter().any(|detach| detach.tracee_id == thread_id)
            || self.stopped_threads.iter().any(is_sibling)
    }

    /// Handles each queued request that need not wait.
    pub fn handle_requests(&mut self, listener: &Listener) {
        for (notification_id, request) in std::mem::take(&mut self.queue) {
            match request {
                TraceRequest::Exec(exec) if self.must_defer(&exec) => {
                    self.queue.push((notification_id, TraceRequest::Exec(exec)))
                }
                // The thread has been killed, for example by another thread's `execve`.
                _ if !listener.is_pending(notification_id) => {}
                TraceRequest::Exec(exec) => self.start_exec(listener, notification_id, exec),
                TraceRequest::Detach { tracee_id, .. } if ptrace::interrupt(tracee_id).is_err() => {
                    listener.send_continue(notification_id)
                }
                // The caller cannot stop while it waits, so it repeats its system call afterwards.
                TraceRequest::Detach { tracee_id, is_caller: true } => {
                    let restart = Errno::from_raw_os_error(ERESTARTNOINTR);
                    listener.send_result(notification_id, Err(restart));
                    self.detaches.push(PendingDetach { tracee_id, notification_id: None });
                }
                TraceRequest::Detach { tracee_id, is_caller: false } => {
                    let notification_id = Some(notification_id);
                    self.detaches.push(PendingDetach { tracee_id, notification_id });
                }
            }
        }
    }

    /// Whether seizing the thread of `exec` could deadlock. Another thread's `execve` waits until
    /// the process's traced threads have been reaped, and keeps a lock that `PTRACE_SEIZE` needs.
    fn must_defer(&self, exec: &PendingExec) -> bool {
        !self.rules.traces_all_threads
            && self.execs.iter().any(|other| {
                other.process_id == exec.process_id
                    && other.thread_id != exec.thread_id
                    && !has_left_exec(other.thread_id)
            })
    }

    fn start_exec(&mut self, listener: &Listener, notification_id: u64, exec: PendingExec) {
        let thread_id = exec.thread_id;
        let is_traced = match self.rules.traces_all_threads {
            true => exec.is_traced,
            // The interrupt succeeds only if the thread is still traced from its last attempt.
            false => {
                ptrace::seize(thread_id, false).or_else(|_| ptrace::interrupt(thread_id)).is_ok()
            }
        };
        if is_traced {
            listener.send_continue(notification_id);
            // If the `execve` fails, this stop reports it.
            let _ = ptrace::interrupt(thread_id);
            self.execs.retain(|other| other.thread_id != thread_id);
            self.execs.push(exec);
        } else if self.rules.forbids_debugging() {
            listener.send_result(notification_id, Err(Errno::ACCESS));
        } else {
            listener.send_continue(notification_id);
        }
    }

    /// Whether `process_id`, which has stopped after `execve`, may run its new program.
    fn verify_program(&self, process_id: i32) -> bool {
        let former_id = ptrace::get_event_thread_id(process_id);
        let exec = self.execs.iter().find(|exec| Ok(exec.thread_id) == former_id);
        exec.is_some_and(|exec| verify_exec(self.checker, process_id, &exec.expected_arguments))
    }

    /// Handles the wait `status` of `thread_id`. Returns whether it is a stop that only tracing
    /// caused, as opposed to an exit or a group stop.
    pub fn handle_wait_status(&mut self, listener: &Listener, thread_id: i32, status: i32) -> bool {
        let event = status >> 16;
        let is_stop = libc::WIFSTOPPED(status);
        let is_exec = event == PTRACE_EVENT_EXEC;
        if is_exec && self.rules.brokered.reads && !self.verify_program(thread_id) {
            // Its `ExecLock` is released when it has exited.
            return signals::send(thread_id, libc::SIGKILL).is_ok();
        }
        // After `execve`, a thread has the id of its process and no sibling.
        let has_no_sibling = is_exec || !is_stop;
        self.execs.retain(|exec| {
            exec.thread_id != thread_id && !(has_no_sibling && exec.process_id == thread_id)
        });
        self.stopped_threads.remove(&thread_id);
        if has_no_sibling {
            self.checker.dumpable_flags.set_dumpable(thread_id, true);
        }
        if !is_stop {
            self.known_threads.remove(&thread_id);
        } else if self.known_threads.insert(thread_id) {
            self.checker.dumpable_flags.inherit_flag(thread_id);
        }
        let detaches: Vec<_> =
            self.detaches.extract_if(.., |detach| detach.tracee_id == thread_id).collect();
        let is_trace_stop = if is_stop {
            let must_detach = !self.rules.traces_all_threads || !detaches.is_empty();
            self.resume_thread(thread_id, event, libc::WSTOPSIG(status), must_detach)
        } else {
            self.restarter.remove_thread(thread_id);
            false
        };
        for notification_id in detaches.iter().flat_map(|detach| detach.notification_id) {
            listener.send_continue(notification_id);
        }
        is_trace_stop
    }

    /// Resumes `thread_id` from a stop, and returns whether only tracing caused that stop.
    fn resume_thread(
        &mut self,
        thread_id: i32,
        event: i32,
        stop_signal: i32,
        must_detach: bool,
    ) -> bool {
        let delivered_signal = if event == 0 { stop_signal } else { 0 };
        if self.rules.traces_all_threads && matches!(event, 0 | PTRACE_EVENT_STOP) {
            self.restarter.undo_interruption(thread_id, delivered_signal);
        }
        if must_detach {
            self.restarter.remove_thread(thread_id);
            return ptrace::detach(thread_id, delivered_signal).is_ok() || event != 0;
        }
        if event == PTRACE_EVENT_STOP && stop_signal != libc::SIGTRAP {
            self.stopped_threads.insert(thread_id);
            return ptrace::listen(thread_id).is_err() || !self.has_started;
        }
        self.has_started |= event == 0;
        // This fails for the group stop of an untraced child.
        ptrace::resume(thread_id, delivered_signal).is_ok() || event != 0
    }
}
