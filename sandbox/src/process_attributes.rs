//! Resource limits, niceness and CPU affinity, which a command inherits from its caller although
//! it is not the caller's child.

use std::sync::OnceLock;

use ravelin_proto::request::{ProcessAttributes, Ulimit};
use rustix::io::Result;
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Every resource but `RLIMIT_LOCKS`, which marks a process as sandboxed.
const INHERITED_RESOURCES: [Resource; 15] = [
    Resource::Cpu,
    Resource::Fsize,
    Resource::Data,
    Resource::Stack,
    Resource::Core,
    Resource::Rss,
    Resource::Nproc,
    Resource::Nofile,
    Resource::Memlock,
    Resource::As,
    Resource::Sigpending,
    Resource::Msgqueue,
    Resource::Nice,
    Resource::Rtprio,
    Resource::Rttime,
];

/// The soft limit on descriptors before [`raise_descriptor_limit`].
static ORIGINAL_DESCRIPTOR_LIMIT: OnceLock<Option<u64>> = OnceLock::new();

/// Raises this process's soft limit on open descriptors to its hard limit, once. Sandboxed commands
/// still inherit the original soft limit, because `select` fails on a descriptor above 1,023.
pub fn raise_descriptor_limit() {
    ORIGINAL_DESCRIPTOR_LIMIT.get_or_init(|| {
        let Rlimit { current, maximum } = process::getrlimit(Resource::Nofile);
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        current
    });
}

fn get_inherited_limit(resource: Resource) -> Rlimit {
    let mut limit = process::getrlimit(resource);
    if let (Resource::Nofile, Some(original)) = (resource, ORIGINAL_DESCRIPTOR_LIMIT.get())
        && limit.current == limit.maximum
    {
        limit.current = select_lower(*original, limit.maximum);
    }
    limit
}

/// Returns the attributes that a child of the calling thread would inherit.
pub fn read_process_attributes() -> ProcessAttributes {
    let limits = INHERITED_RESOURCES.map(get_inherited_limit);
    let affinity = sched_getaffinity(None).unwrap_or_default();
    let cpus = (0..CpuSet::MAX_CPU).filter(|cpu| affinity.is_set(*cpu));
    ProcessAttributes {
        resource_limits: limits.map(|limit| (limit.current, limit.maximum)),
        niceness: process::getpriority_process(None).unwrap_or(0),
        cpus: cpus.take(affinity.count() as usize).map(|cpu| cpu as u16).collect(),
    }
}

/// Returns the lower of two limit values, where `None` is unlimited.
fn select_lower(first: Option<u64>, second: Option<u64>) -> Option<u64> {
    first.into_iter().chain(second).min()
}

/// The changes that a new process makes to itself before `execve`.
#[derive(Default)]
pub struct AttributeChanges {
    limits: Vec<(Resource, Rlimit)>,
    niceness: Option<i32>,
    affinity: Option<CpuSet>,
    /// Resources whose soft limit for the caller exceeds this process's hard limit.
    pub clamped_resources: Vec<Resource>,
}

impl AttributeChanges {
    /// Computes the changes that give a child of this process the caller's `attributes`, as far as
    /// no privilege is needed, with `ulimits` on top.
    pub fn new(attributes: Option<&ProcessAttributes>, ulimits: &[Ulimit]) -> Self {
        let mut changes = attributes.map(Self::from_attributes).unwrap_or_default();
        for ulimit in ulimits {
            match *ulimit {
                Ulimit::Processes(count) => changes.cap_limit(Resource::Nproc, count),
                Ulimit::Files(count) => changes.cap_limit(Resource::Nofile, count),
                Ulimit::CpuSeconds(seconds) => changes.cap_limit(Resource::Cpu, seconds),
                Ulimit::AddressSpace(bytes) => changes.cap_limit(Resource::As, bytes),
            }
        }
        changes
    }

    fn from_attributes(attributes: &ProcessAttributes) -> Self {
        let mut changes = Self::default();
        for (resource, (soft, hard)) in
            INHERITED_RESOURCES.into_iter().zip(attributes.resource_limits)
        {
            let present = process::getrlimit(resource);
            let maximum = select_lower(hard, present.maximum);
            let limit = Rlimit { current: select_lower(soft, maximum), maximum };
            changes.clamped_resources.extend((limit.current != soft).then_some(resource));
            changes.limits.extend((limit != present).then_some((resource, limit)));
        }
        changes.niceness = Some(attributes.niceness)
            .filter(|niceness| process::getpriority_process(None) != Ok(*niceness));
        let mut affinity = CpuSet::new();
        let cpus = attributes.cpus.iter().map(|cpu| usize::from(*cpu));
        cpus.filter(|cpu| *cpu < CpuSet::MAX_CPU).for_each(|cpu| affinity.set(cpu));
        changes.affinity = (sched_getaffinity(None) != Ok(affinity)).then_some(affinity);
        changes
    }

    /// Sets both limits of `resource` to `value`, or to the hard limit if that is lower.
    pub fn cap_limit(&mut self, resource: Resource, value: u64) {
        let planned = self.limits.iter().position(|(planned, _)| *planned == resource);
        let present = planned
            .map_or_else(|| process::getrlimit(resource), |index| self.limits.remove(index).1);
        let value = select_lower(Some(value), present.maximum);
        self.limits.push((resource, Rlimit { current: value, maximum: value }));
    }

    /// Applies the niceness and the affinity. Neither is a rule: a negative niceness or a CPU
    /// outside this process's cpuset is not applied. Does not allocate.
    pub fn apply_scheduling(&self) {
        if let Some(niceness) = self.niceness {
            let _ = process::setpriority_process(None, niceness);
        }
        if let Some(affinity) = &self.affinity {
            let _ = sched_setaffinity(None, affinity);
        }
    }

    /// Applies the resource limits. Does not allocate.
    pub fn apply_limits(&self) -> Result<()> {
        self.limits.iter().try_for_each(|(resource, limit)| process::setrlimit(*resource, *limit))
    }
}
