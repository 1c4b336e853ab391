//! Measures a command, and builds its exit report.

use std::cell::Cell;
use std::time::{Duration, Instant};

use ravelin_proto::denial::{Denial, DenialCause, Operation};
use ravelin_proto::error::TerminationReason;
use ravelin_proto::limits::MAX_DENIALS;
use ravelin_proto::message::Reply;
use ravelin_proto::outcome::{ExitReport, Outcome, Usage};
use ravelin_sys::process::{ResourceUsage, UsageWho, get_resource_usage};

use super::Lifetime;
use super::network_counters::NetworkCounters;
use crate::cgroup::OomCounter;
use crate::quarantine::Snapshot;
use crate::sandbox::Sandbox;

/// The counters of a sandbox when a command starts.
pub struct Baseline {
    pub start_time: Instant,
    oom_kill_count: u64,
    network_counters: NetworkCounters,
    /// This process's own usage, if it runs a broker for the command.
    supervisor_usage: Option<ResourceUsage>,
    /// The usage of the commands that this process has supervised before.
    earlier_usage: ResourceUsage,
    /// The command's peak resident set size, if the kernel's includes earlier commands.
    pub max_rss: Option<Cell<u64>>,
    snapshot: Option<Snapshot>,
    lifetime: Lifetime,
}

impl Baseline {
    pub fn record(sandbox: &Sandbox, lifetime: Lifetime, has_broker: bool) -> Self {
        let snapshot = Snapshot::take(sandbox.plan(), &sandbox.protection);
        if let Some(snapshot) = &snapshot {
            sandbox.checker.history.get_or_init(|| snapshot.history.clone());
        }
        let earlier_usage = match lifetime {
            Lifetime::OneCommand => ResourceUsage::default(),
            Lifetime::Session => get_resource_usage(UsageWho::RUSAGE_CHILDREN),
        };
        Self {
            earlier_usage,
            max_rss: (earlier_usage.max_rss_bytes > 0).then(Cell::default),
            snapshot,
            lifetime,
            start_time: Instant::now(),
            oom_kill_count: sandbox.oom_counter.read_kill_count(),
            network_counters: match lifetime {
                Lifetime::OneCommand => NetworkCounters::default(),
                Lifetime::Session => NetworkCounters::read(),
            },
            supervisor_usage: has_broker.then(|| get_resource_usage(UsageWho::RUSAGE_SELF)),
        }
    }

    /// Returns the command's usage. The broker makes system calls for it, so that time is included.
    fn measure_usage(&self, wall: Duration) -> Usage {
        let mut total = get_resource_usage(UsageWho::RUSAGE_CHILDREN);
        if let Some(before) = self.supervisor_usage {
            let now = get_resource_usage(UsageWho::RUSAGE_SELF);
            total.user_time += now.user_time.saturating_sub(before.user_time);
            total.system_time += now.system_time.saturating_sub(before.system_time);
        }
        Usage {
            wall,
            user: total.user_time.saturating_sub(self.earlier_usage.user_time),
            system: total.system_time.saturating_sub(self.earlier_usage.system_time),
            max_rss: self.max_rss.as_ref().map_or(total.max_rss_bytes, Cell::get),
        }
    }

    /// Quarantines what the command wrote to files that the host runs, and returns those denials.
    pub fn check_protected_files(&self, sandbox: &Sandbox, has_failed: bool) -> Vec<Denial> {
        // In an overlay, the rename of a directory takes many calls.
        if sandbox.overlay.is_some() {
            crate::broker::wait_for_directory_changes();
        }
        sandbox.checker.flush_pending_files(true);
        let check = |snapshot: &Snapshot| {
            snapshot.check_changes(sandbox.plan(), &sandbox.protection, has_failed)
        };
        self.snapshot.as_ref().map(check).unwrap_or_default()
    }

    /// Builds the report of a command that ran for `wall_time`.
    pub fn build_exit_report(
        &self,
        sandbox: &Sandbox,
        outcome: Outcome,
        wall_time: Duration,
        denials_are_complete: bool,
    ) -> ExitReport {
        let outcome = match outcome {
            Outcome::Exited(1..) | Outcome::Signaled(_)
                if sandbox.oom_counter.read_kill_count() > self.oom_kill_count =>
            {
                Outcome::OutOfMemory
            }
            outcome => outcome,
        };
        let usage = self.measure_usage(wall_time);
        let mut denials = self.check_protected_files(sandbox, outcome != Outcome::Exited(0));
        // The caller may use the overlay as soon as it has the report.
        if let Some(overlay) = sandbox.overlay
            && self.lifetime == Lifetime::OneCommand
            && crate::process_tree::count_children() == 0
        {
            overlay.unlock();
        }
        denials.extend(sandbox.checker.take_denials());
        denials.truncate(MAX_DENIALS);
        let plan = sandbox.plan();
        let has_network_namespace = plan.backend().has_mounts() && !plan.request().shares_network();
        if outcome != Outcome::Exited(0) && has_network_namespace && denials.len() + 2 < MAX_DENIALS
        {
            let has_network =
                !plan.authorized().list_net_rules().is_empty() || sandbox.checker.has_added_rules();
            NetworkCounters::read().add_denials(self.network_counters, has_network, &mut denials);
        }
        let is_full = |root: rustix::fs::StatVfs| root.f_bavail == 0 || root.f_ffree == 0;
        if outcome != Outcome::Exited(0)
            && sandbox.private_device.is_some()
            && rustix::fs::statvfs("/").is_ok_and(is_full)
        {
            denials.push(Denial {
                operation: Operation::Write,
                target: "/tmp".into(),
                cause: DenialCause::TmpfsFull,
            });
        }
        ExitReport {
            outcome,
            denials,
            denials_are_complete,
            masking_count: sandbox.egress().map_or(0, |egress| egress.take_masking_count()),
            usage,
        }
    }
}

/// Builds the reply for a client whose supervisor was killed.
pub fn build_killed_reply(oom_counter: &OomCounter) -> Reply {
    if oom_counter.read_kill_count() == 0 {
        return Reply::Lost(TerminationReason::Killed);
    }
    Reply::Exited(ExitReport {
        outcome: Outcome::OutOfMemory,
        denials: Vec::new(),
        denials_are_complete: false,
        masking_count: 0,
        usage: Usage::default(),
    })
}
