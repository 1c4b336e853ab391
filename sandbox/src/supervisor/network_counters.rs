//! Detects failed connections from the network namespace's counters, at no cost to a system call.

use ravelin_proto::denial::{Denial, DenialCause, Operation};

/// The counters of this process's network namespace.
#[derive(Clone, Copy, Default)]
pub struct NetworkCounters {
    /// Packets and connections for which there was no route.
    unroutable_count: u64,
    /// TCP connections that were refused.
    refused_count: u64,
}

impl NetworkCounters {
    /// Reads the counters. One that is missing reads as zero.
    pub fn read() -> Self {
        let [ipv4, ipv6] = ["net/snmp", "net/snmp6"].map(|name| {
            let contents = ravelin_sys::procfs::read_file("self", name).unwrap_or_default();
            String::from_utf8_lossy(&contents).into_owned()
        });
        let ipv6_count =
            ipv6.lines().find_map(|line| line.strip_prefix("Ip6OutNoRoutes")?.trim().parse().ok());
        Self {
            unroutable_count: find_counter(&ipv4, "Ip:", "OutNoRoutes").unwrap_or(0)
                + ipv6_count.unwrap_or(0),
            refused_count: find_counter(&ipv4, "Tcp:", "AttemptFails").unwrap_or(0),
        }
    }

    /// Adds to `denials` the failures since `baseline` that it does not list yet.
    pub fn add_denials(self, baseline: Self, has_network: bool, denials: &mut Vec<Denial>) {
        let is_listed = denials.iter().any(|denial| denial.cause == DenialCause::NoNetwork);
        let mut add_denial = |target: &str, cause| {
            denials.push(Denial { operation: Operation::Connect, target: target.into(), cause });
        };
        if self.unroutable_count > baseline.unroutable_count && !has_network && !is_listed {
            add_denial("any host", DenialCause::NoNetwork);
        }
        if self.refused_count > baseline.refused_count {
            add_denial("localhost", DenialCause::LoopbackRefused);
        }
    }
}

/// Returns the counter `name` from `table`, in which `protocol` has a row of names and one of values.
fn find_counter(table: &str, protocol: &str, name: &str) -> Option<u64> {
    let mut rows = table.lines().filter_map(|line| line.strip_prefix(protocol));
    let mut columns = rows.next()?.split(' ').zip(rows.next()?.split(' '));
    columns.find(|(column, _)| *column == name)?.1.parse().ok()
}
