//! The queue of TPM jobs. They run one at a time, with a timeout. Each has a forked monitor, which
//! executes `ravelin-tpm`, so that neither the TPM nor a file system can block the event loop.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ravelin_policy::deny::ResolvedDeny;
use ravelin_proto::error::{Busy, Context, SetupError, Step, TrustError};
use ravelin_proto::frame::{self, Reader};
use ravelin_proto::limits::MAX_SECRET_BYTES;
use ravelin_proto::status::Trust;
use ravelin_sys::process::{self, CloneOptions};
use ravelin_sys::socket::create_stream_pair;
use ravelin_tpm_protocol::{HelperPaths, Job, MAX_FRAME_BYTES, Output};
use rustix::net::sockopt::{Timeout, set_socket_send_buffer_size_force, set_socket_timeout};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::policy_paths;
use super::reactor::{Id, Reactor};
use crate::tpm_monitor::{Error, Monitor, TPM_TIMEOUT};

const JOB_TIMEOUT: Duration = Duration::from_secs(20);
/// The sustained rate of quotes for one uid, and the size of a burst.
const QUOTE_INTERVAL: Duration = Duration::from_millis(500);
const QUOTE_BURST: u32 = 10;

pub enum TpmJob {
    Decide,
    ListSecrets,
    /// The values go directly to egress, and never into a root process.
    ReleaseSecrets {
        recipients: Vec<SecretRecipient>,
        trust: Rc<Trust>,
    },
    Attest {
        connection_id: Id,
        trust: Rc<Trust>,
        nonce: Vec<u8>,
    },
}

/// One sandbox in a [`TpmJob::ReleaseSecrets`].
pub struct SecretRecipient {
    pub link_id: Id,
    pub worker_id: Id,
    /// Takes one `SecretRelease`. If it closes without one, egress has no values for the sandbox.
    pub stream: OwnedFd,
    pub names: BTreeSet<String>,
}

/// A job's output and, for a decision, the policy's resolved denies.
pub type JobResult = Result<(Output, Vec<Option<ResolvedDeny>>), TrustError>;

#[derive(Deserialize, Serialize)]
enum MonitorMessage {
    ExtendTimeout,
    Finished(JobResult),
}

struct RunningJob {
    id: Id,
    uid: u32,
    job: TpmJob,
    pid: Pid,
    channel: OwnedFd,
    reader: Reader,
    deadline: Instant,
}

pub struct TpmJobs<'a> {
    reactor: &'a Reactor,
    paths: &'a HelperPaths,
    running: Option<RunningJob>,
    /// Each job with the uid that it is for. Uids are served round-robin, after any decision.
    queue: VecDeque<(u32, TpmJob)>,
    /// When each uid's token bucket for quotes will be full again.
    quote_buckets: HashMap<u32, Instant>,
    /// The result that the server has not handled yet.
    pub finished: Option<(TpmJob, JobResult)>,
}

impl<'a> TpmJobs<'a> {
    pub fn new(reactor: &'a Reactor, paths: &'a HelperPaths) -> Self {
        Self {
            reactor,
            paths,
            running: None,
            queue: VecDeque::new(),
            quote_buckets: HashMap::new(),
            finished: None,
        }
    }

    pub fn is_running(&self, id: Id) -> bool {
        self.running.as_ref().is_some_and(|running| running.id == id)
    }

    pub fn check_rate_limit(&mut self, uid: u32) -> Result<(), Busy> {
        let now = Instant::now();
        self.quote_buckets.retain(|_, full_at| *full_at > now);
        let full_at = self.quote_buckets.entry(uid).or_insert(now);
        if *full_at - now >= QUOTE_INTERVAL * QUOTE_BURST {
            return Err(Busy::Quotes(QUOTE_INTERVAL));
        }
        *full_at += QUOTE_INTERVAL;
        Ok(())
    }

    pub fn enqueue_job(&mut self, uid: u32, job: TpmJob) {
        match job {
            TpmJob::Decide => self.queue.push_front((uid, job)),
            _ => self.queue.push_back((uid, job)),
        }
    }

    /// Discards the queued jobs that `is_needed` rejects, and starts the next if none is running.
    pub fn start_next_job(&mut self, is_needed: impl Fn(&TpmJob) -> bool) {
        self.queue.retain(|(_, job)| is_needed(job));
        if self.running.is_none()
            && let Some((uid, job)) = self.queue.pop_front()
        {
            let id = self.reactor.allocate_id();
            match self.fork_monitor(id, &job) {
                Ok((pid, channel)) => {
                    let deadline = self.reactor.set_timer(id, JOB_TIMEOUT);
                    let reader = Reader::new(MAX_FRAME_BYTES);
                    self.running =
                        Some(RunningJob { id, uid, job, pid, channel, reader, deadline });
                }
                Err(error) => {
                    self.finished = Some((
                        job,
                        Err(TrustError { description: error.to_string(), is_transient: true }),
                    ))
                }
            }
        }
    }

    fn fork_monitor(&self, id: Id, job: &TpmJob) -> Result<(Pid, OwnedFd), SetupError> {
        let (channel, child_channel) = create_stream_pair().context(Step::CreateSocketPair)?;
        self.reactor.register(&channel, id)?;
        let mut kept_fds = vec![child_channel.as_fd()];
        if let TpmJob::ReleaseSecrets { recipients, .. } = job {
            kept_fds.extend(recipients.iter().map(|recipient| recipient.stream.as_fd()));
        }
        let options =
            CloneOptions { kept_fds: &kept_fds, interrupts_close: true, ..CloneOptions::default() };
        let run_child = || {
            let send = |message| frame::send(&child_channel, &message, &[]);
            let result = run_monitor(self.paths, job, &kept_fds[1..], &|| {
                drop(send(MonitorMessage::ExtendTimeout))
            });
            send(MonitorMessage::Finished(result)).map_or(1, |()| 0)
        };
        #[allow(unsafe_code)]
        // SAFETY: the helper has one thread, and the child uses only the descriptors that it keeps.
        let pid = unsafe { process::fork(options, run_child) }.context(Step::SpawnProcess)?;
        Ok((pid, channel))
    }

    pub fn receive_messages(&mut self) {
        while let Some(running) = &mut self.running {
            match running.reader.poll(&running.channel) {
                Ok(None) => return,
                Ok(Some((MonitorMessage::ExtendTimeout, _))) => {
                    self.reactor.cancel_timer(running.id, running.deadline);
                    running.deadline = self.reactor.set_timer(running.id, TPM_TIMEOUT);
                }
                Ok(Some((MonitorMessage::Finished(result), _))) => self.finish_job(result),
                Err(error) => self.finish_job(Err(Error::Protocol(error).into())),
            }
        }
    }

    pub fn handle_timeout(&mut self) {
        // This detects a monitor that has exited, so the process id below has not been reused.
        self.receive_messages();
        if let Some(running) =
            self.running.as_ref().filter(|running| running.deadline <= Instant::now())
        {
            let _ = kill_process(running.pid, Signal::KILL);
            self.finish_job(Err(Error::Timeout.into()));
        }
    }

    fn finish_job(&mut self, result: JobResult) {
        let Some(running) = self.running.take() else { return };
        self.reactor.deregister(&running.channel);
        self.reactor.cancel_timer(running.id, running.deadline);
        let is_same_uid =
            |(uid, job): &(u32, TpmJob)| *uid == running.uid && !matches!(job, TpmJob::Decide);
        self.queue.make_contiguous().sort_by_key(is_same_uid);
        self.finished = Some((running.job, result));
    }
}

/// Runs `job` in the forked monitor. `streams` are those of its recipients.
fn run_monitor(
    paths: &HelperPaths,
    job: &TpmJob,
    streams: &[BorrowedFd],
    extend_timeout: &dyn Fn(),
) -> JobResult {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(|errno| Error::from(std::io::Error::from(errno)))?;
    let job = match job {
        TpmJob::Decide => Job::Decide,
        TpmJob::ListSecrets => Job::ListSecrets,
        TpmJob::Attest { trust, nonce, .. } => {
            Job::Attest { trust: Trust::clone(trust).into(), nonce: nonce.clone() }
        }
        TpmJob::ReleaseSecrets { recipients, trust } => {
            for SecretRecipient { stream, names, .. } in recipients {
                // A caller can stop its sandbox before egress has the other end. So all values must
                // fit unread or, in a container that forbids so large a buffer, be read soon.
                let _ = set_socket_send_buffer_size_force(
                    stream,
                    (names.len() + 8) * (MAX_SECRET_BYTES + 512),
                );
                let _ = set_socket_timeout(stream, Timeout::Send, Some(Duration::from_secs(1)));
            }
            let recipients = recipients.iter().map(|recipient| recipient.names.clone()).collect();
            Job::ReleaseSecrets { trust: Trust::clone(trust).into(), recipients }
        }
    };
    let mut output = Monitor { paths, job, recipients: streams, extend_timeout }.run()?;
    let mut denies = Vec::new();
    if let Output::Trust(trust) = &mut output {
        denies = policy_paths::resolve_denies(&trust.allows.deny);
        policy_paths::resolve_policy_paths(trust);
    }
    Ok((output, denies))
}
