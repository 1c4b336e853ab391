//! Forks workers, and keeps some idle for the most recent callers.

use std::collections::VecDeque;
use std::fs::File;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use ravelin_policy::authorize::Caller;
use ravelin_proto::error::{Context, RequestError, SetupError, Step, TerminationReason};
use ravelin_proto::frame::Reader;
use ravelin_proto::status::Trust;
use ravelin_proto::worker::MAX_MESSAGE_BYTES;
use ravelin_sandbox::backend::helper::{WorkerOptions, fork_worker};
use ravelin_sandbox::namespaces::HelperNamespaces;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::cgroups::Cgroups;
use super::reactor::{Id, POOL_REFILL, Reactor};
use super::worker::{State, Worker};
use super::workers::Workers;

pub const IDLE_WORKERS_PER_CALLER: usize = 3;
const MAX_CALLERS: usize = 4;
/// Long enough for a short command to exit before its worker is replaced.
const REFILL_DELAY: Duration = Duration::from_millis(4);

pub struct Pool<'a> {
    reactor: &'a Reactor,
    pub cgroups: Cgroups,
    namespaces: Result<HelperNamespaces, SetupError>,
    /// The device and inode of the helper's socket, which no sandbox may be granted.
    helper_socket: (u64, u64),
    /// Each caller's idle workers, oldest first. The most recent caller is first.
    idle_queues: VecDeque<(Caller, VecDeque<Id>)>,
    refill_deadline: Option<Instant>,
    mount_table: File,
    /// The modification time of `/`, and the hostname, as the idle workers saw them.
    host_state: (Option<SystemTime>, Vec<u8>),
}

impl<'a> Pool<'a> {
    pub fn new(
        reactor: &'a Reactor,
        is_dev: bool,
        helper_socket: (u64, u64),
    ) -> Result<Self, SetupError> {
        Ok(Self {
            reactor,
            namespaces: HelperNamespaces::open(),
            mount_table: File::open("/proc/self/mountinfo").context(Step::ReadMountTable)?,
            cgroups: Cgroups::create(is_dev),
            helper_socket,
            idle_queues: VecDeque::new(),
            refill_deadline: None,
            host_state: Default::default(),
        })
    }

    /// Terminates every idle worker.
    pub fn flush(&mut self, workers: &mut Workers) {
        self.truncate(0, workers);
    }

    /// Returns a worker for which `dispatch` succeeded, and whether it came from the pool.
    pub fn acquire_worker(
        &mut self,
        trust: &Rc<Trust>,
        caller: &Caller,
        workers: &mut Workers,
        mut dispatch: impl FnMut(&mut Workers, Id) -> Result<(), RequestError>,
    ) -> Result<(Id, bool), RequestError> {
        if self.has_host_changed() {
            self.flush(workers);
        }
        let index = self.idle_queues.iter().position(|(owner, _)| owner == caller);
        let mut queue = index
            .and_then(|index| self.idle_queues.remove(index))
            .unwrap_or_else(|| (caller.clone(), VecDeque::new()));
        queue.1.retain(|id| workers.get_live(*id).is_some());
        self.idle_queues.push_front(queue);
        self.truncate(MAX_CALLERS, workers);
        let acquired = loop {
            let idle_id = self.idle_queues[0].1.pop_front();
            let id = idle_id.map_or_else(|| self.create_worker(trust, caller, workers), Ok)?;
            let Err(error) = dispatch(workers, id) else { break (id, idle_id.is_some()) };
            workers.terminate(id, TerminationReason::Killed);
            if idle_id.is_none() {
                return Err(error);
            }
        };
        let is_draining = self.idle_queues[0].1.len() + 1 < IDLE_WORKERS_PER_CALLER;
        self.schedule_refill(if is_draining { Duration::ZERO } else { REFILL_DELAY });
        Ok(acquired)
    }

    /// Forks one idle worker, and schedules the next after any pending events.
    pub fn refill(&mut self, trust: &Rc<Trust>, workers: &mut Workers) {
        let Some(index) =
            self.idle_queues.iter().position(|(_, ids)| ids.len() < IDLE_WORKERS_PER_CALLER)
        else {
            return;
        };
        // If this fails, the next request gets the same error and reports it.
        if let Ok(id) = self.create_worker(trust, &self.idle_queues[index].0.clone(), workers) {
            self.idle_queues[index].1.push_back(id);
            self.schedule_refill(Duration::ZERO);
        }
    }

    fn schedule_refill(&mut self, delay: Duration) {
        self.reactor.cancel_timer(POOL_REFILL, self.refill_deadline);
        self.refill_deadline = Some(self.reactor.set_timer(POOL_REFILL, delay));
    }

    /// Terminates the idle workers of all but the `caller_count` most recent callers.
    fn truncate(&mut self, caller_count: usize, workers: &mut Workers) {
        let evicted = self.idle_queues.drain(caller_count.min(self.idle_queues.len())..);
        evicted
            .flat_map(|(_, ids)| ids)
            .for_each(|id| workers.terminate(id, TerminationReason::Killed));
    }

    /// Whether the mounts, `/` or the hostname have changed since the last call.
    fn has_host_changed(&mut self) -> bool {
        let mut poll_fds = [PollFd::new(&self.mount_table, PollFlags::PRI)];
        let ready_count =
            rustix::io::retry_on_intr(|| poll(&mut poll_fds, Some(&Timespec::default())));
        let modified_at = std::fs::metadata("/").and_then(|metadata| metadata.modified()).ok();
        let current = (modified_at, rustix::system::uname().nodename().to_bytes().to_vec());
        std::mem::replace(&mut self.host_state, current) != self.host_state || ready_count != Ok(0)
    }

    fn create_worker(
        &mut self,
        trust: &Rc<Trust>,
        caller: &Caller,
        workers: &mut Workers,
    ) -> Result<Id, RequestError> {
        let id = self.reactor.allocate_id();
        let namespaces = self.namespaces.as_ref().map_err(Clone::clone)?;
        let cgroup = self.cgroups.create_sandbox_cgroup(caller.uid, id);
        let options = WorkerOptions {
            namespaces,
            trust,
            caller,
            cgroup: cgroup.as_ref().map(|cgroup| &cgroup.leaf),
            helper_socket: self.helper_socket,
        };
        #[allow(unsafe_code)]
        // SAFETY: the helper has one thread.
        let (pid, channel) = unsafe { fork_worker(&options) }?;
        let worker = Worker {
            pid: Some(pid),
            channel,
            reader: Reader::new(MAX_MESSAGE_BYTES),
            trust: trust.clone(),
            caller: caller.clone(),
            cgroup: cgroup.ok(),
            state: State::Idle,
            connection_ids: Vec::new(),
            detached_count: 0,
            termination: None,
        };
        workers.add(id, worker)?;
        Ok(id)
    }
}
