//! Resolves hostnames with the host's resolver, and assigns each a synthetic address.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use dns_lookup::{AddrInfoHints, LookupErrorKind, getaddrinfo};
use ipnet::{IpNet, Ipv4Net};
use ravelin_proto::net::{NetRule, Target};
use tokio::task::spawn_blocking;

use crate::limits;
use crate::quotas::{Permit, Quota};
use crate::state_file::StateFile;

/// Reserved for benchmarks. The DNS servers of "fake IP" proxies respond from this range too.
pub const BENCHMARK_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
/// Has no server on the internet, but is not reserved, so clients classify it as public.
const UNUSED_PUBLIC_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(28, 198, 0, 0), 15);
/// The host addresses of each range. A hostname has the same offset in both.
const ADDRESS_COUNT: u64 = (1 << 17) - 2;
/// A hostname whose real addresses are public. Its lookup discloses nothing about a sandbox.
const PROBE_HOSTNAME: &str = "example.com";

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("the hostname has no address")]
    NotFound,
    #[error("the lookup failed, and may succeed later")]
    Temporary,
}

pub struct Resolver {
    table: Mutex<HostnameTable>,
    /// The range of the synthetic addresses of public hosts.
    public_range: Ipv4Net,
    /// The latest result of `has_fake_ip_proxy`, and its time.
    probe_result: tokio::sync::Mutex<Option<(bool, Instant)>>,
}

#[derive(Default)]
struct HostnameTable {
    entries: HashMap<Arc<str>, Entry>,
    hostnames: HashMap<Ipv4Addr, Arc<str>>,
    /// How many hostnames have been inserted. It determines the next synthetic address.
    next_sequence: u64,
    state_file: Option<Arc<StateFile>>,
}

struct Entry {
    synthetic_address: Ipv4Addr,
    addresses: Vec<IpAddr>,
    /// `None` for an entry that was restored from the state file, which has no addresses.
    resolved_at: Option<Instant>,
}

impl HostnameTable {
    /// Stores the `addresses` of `hostname`, and returns its existing or new synthetic address.
    fn insert(&mut self, hostname: &str, addresses: Vec<IpAddr>) -> Ipv4Addr {
        let synthetic_address =
            self.entries.get(hostname).map(|entry| entry.synthetic_address).unwrap_or_else(|| {
                let get_address = |sequence: u64| {
                    Ipv4Addr::from_bits(
                        BENCHMARK_RANGE.network().to_bits() + 1 + (sequence % ADDRESS_COUNT) as u32,
                    )
                };
                if let Some(evicted) = self.hostnames.remove(&get_address(
                    self.next_sequence + ADDRESS_COUNT - limits::MAX_HOSTNAMES as u64,
                )) {
                    self.entries.remove(&evicted);
                }
                if let Some(state_file) = &self.state_file {
                    let _ = state_file.save_name(self.next_sequence, hostname);
                }
                self.next_sequence += 1;
                get_address(self.next_sequence - 1)
            });
        let hostname =
            self.hostnames.entry(synthetic_address).or_insert_with(|| hostname.into()).clone();
        let resolved_at = (!addresses.is_empty()).then(Instant::now);
        self.entries.insert(hostname, Entry { synthetic_address, addresses, resolved_at });
        synthetic_address
    }
}

impl Resolver {
    /// Restores the synthetic addresses in `state_file`, and saves new ones there.
    pub fn new(rules: &[NetRule], state_file: Option<Arc<StateFile>>) -> Self {
        let mut table = HostnameTable::default();
        for (sequence, hostname) in state_file.iter().flat_map(|file| file.load_names()) {
            table.next_sequence = sequence;
            table.insert(&hostname, Vec::new());
        }
        // A private network may use the range, and a rule for it must reach the real addresses.
        let is_range_in_use = rules.iter().any(|rule| {
            let unused = IpNet::from(UNUSED_PUBLIC_RANGE);
            matches!(rule.target, Target::Range(range)
                if range.prefix_len() >= 8 && (range.contains(&unused) || unused.contains(&range)))
        });
        Self {
            table: Mutex::new(HostnameTable { state_file, ..table }),
            public_range: if is_range_in_use { BENCHMARK_RANGE } else { UNUSED_PUBLIC_RANGE },
            probe_result: Default::default(),
        }
    }

    fn lock_table(&self) -> MutexGuard<'_, HostnameTable> {
        self.table.lock().expect("the lock is not poisoned")
    }

    /// Returns the hostname whose synthetic address is `address`.
    pub fn get_hostname(&self, address: IpAddr) -> Option<String> {
        let IpAddr::V4(address) = address else { return None };
        let address = match self.public_range.contains(&address) {
            true => move_to_range(address, BENCHMARK_RANGE),
            false => address,
        };
        self.lock_table().hostnames.get(&address).map(|hostname| hostname.to_string())
    }

    /// Returns the equivalent of `synthetic_address` that clients classify as public. Clients with
    /// an SSRF check reject reserved addresses.
    pub fn to_public_address(&self, synthetic_address: Ipv4Addr) -> Ipv4Addr {
        move_to_range(synthetic_address, self.public_range)
    }

    /// Whether the host's resolver maps public hostnames into [`BENCHMARK_RANGE`], for a proxy that
    /// intercepts those addresses.
    pub async fn has_fake_ip_proxy(&self, lookups: &Quota) -> bool {
        let mut probe_result = self.probe_result.lock().await;
        if let Some((has_proxy, _)) =
            probe_result.filter(|(_, time)| time.elapsed() < limits::LOOKUP_TTL)
        {
            return has_proxy;
        }
        let permit = lookups.acquire().await;
        let addresses = spawn_lookup(PROBE_HOSTNAME, permit).await.unwrap_or_default();
        let has_proxy = addresses.into_iter().any(is_benchmark_address);
        *probe_result = Some((has_proxy, Instant::now()));
        has_proxy
    }

    /// Returns the synthetic address of `hostname` and its real addresses, of which there is at
    /// least one. The caller must have checked that `hostname` is granted.
    pub async fn resolve(
        &self,
        hostname: &str,
        lookups: &Quota,
    ) -> Result<(Ipv4Addr, Vec<IpAddr>), LookupError> {
        let get_cached = || {
            let table = self.lock_table();
            let entry = table.entries.get(hostname)?;
            entry.resolved_at.filter(|resolved_at| resolved_at.elapsed() < limits::LOOKUP_TTL)?;
            Some((entry.synthetic_address, entry.addresses.clone()))
        };
        if let Some(cached) = get_cached() {
            return Ok(cached);
        }
        let permit = lookups.acquire().await;
        if let Some(cached) = get_cached() {
            return Ok(cached);
        }
        let addresses = spawn_lookup(hostname, permit).await?;
        Ok((self.lock_table().insert(hostname, addresses.clone()), addresses))
    }
}

pub fn is_benchmark_address(address: IpAddr) -> bool {
    IpNet::from(BENCHMARK_RANGE).contains(&address)
}

/// Returns the address in `range` that has the host bits of `address`.
fn move_to_range(address: Ipv4Addr, range: Ipv4Net) -> Ipv4Addr {
    range.network() | (address & range.hostmask())
}

/// Looks `hostname` up in a thread. That thread owns `permit`, because the lookup continues if this
/// future is dropped.
async fn spawn_lookup(hostname: &str, permit: Permit) -> Result<Vec<IpAddr>, LookupError> {
    let hostname = hostname.to_owned();
    let lookup = spawn_blocking(move || (look_up_addresses(&hostname), permit));
    lookup.await.or(Err(LookupError::Temporary))?.0
}

/// Calls `getaddrinfo`, which blocks. On success there is at least one address.
fn look_up_addresses(hostname: &str) -> Result<Vec<IpAddr>, LookupError> {
    let hints = AddrInfoHints { socktype: libc::SOCK_STREAM, ..AddrInfoHints::default() };
    let entries =
        getaddrinfo(Some(hostname), None, Some(hints)).map_err(|error| match error.kind() {
            LookupErrorKind::Again => LookupError::Temporary,
            _ => LookupError::NotFound,
        })?;
    let addresses = interleave_families(
        entries.flatten().map(|entry| entry.sockaddr.ip().to_canonical()).collect(),
    );
    if addresses.is_empty() { Err(LookupError::NotFound) } else { Ok(addresses) }
}

/// Alternates IPv4 and IPv6, in case one family is broken, and otherwise keeps the order.
fn interleave_families(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let mut counts = [0, 0];
    let mut ranked: Vec<_> = Vec::new();
    for address in addresses {
        let rank = &mut counts[usize::from(address.is_ipv6())];
        ranked.push((*rank, address));
        *rank += 1;
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, address)| address).take(limits::MAX_ADDRESSES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_evicts_the_oldest_hostnames() {
        let mut table = HostnameTable::default();
        let first = table.insert("first", Vec::new());
        assert_eq!(table.insert("first", Vec::new()), first);
        for sequence in 0..ADDRESS_COUNT + 9 {
            let synthetic_address = table.insert(&format!("n{sequence}"), Vec::new());
            assert_eq!(*table.hostnames[&synthetic_address], format!("n{sequence}"));
            assert_eq!(
                synthetic_address.to_bits() >> 17,
                BENCHMARK_RANGE.network().to_bits() >> 17
            );
        }
        assert_eq!(
            (table.entries.len(), table.hostnames.len()),
            (limits::MAX_HOSTNAMES, limits::MAX_HOSTNAMES)
        );
    }

    #[test]
    fn families_are_interleaved() {
        let parse_list = |input: &str| {
            input.split(' ').map(|address| address.parse().unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(
            interleave_families(parse_list("::2 ::1 ::3 1.1.1.1")),
            parse_list("::2 1.1.1.1 ::1 ::3")
        );
    }
}
