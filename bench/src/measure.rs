//! Runs workloads interleaved, so that background load affects all of them equally.

use std::array::from_fn;
use std::fs;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::options::get_options;
use crate::table::Figure;

/// The pause between spawns in latency measurements.
pub const SPAWN_INTERVAL: Duration = Duration::from_millis(10);

/// One iteration of a workload. It panics on failure.
pub type Workload<'a> = &'a (dyn Fn() + Sync);

/// Samples in seconds, sorted.
pub struct Times(Vec<f64>);

impl Times {
    pub fn median(&self) -> Figure {
        self.percentile(0.5)
    }

    pub fn p99(&self) -> Figure {
        self.percentile(0.99)
    }

    fn percentile(&self, fraction: f64) -> Figure {
        Figure::seconds(self.0[(self.0.len() as f64 * fraction).ceil() as usize - 1])
    }
}

impl FromIterator<f64> for Times {
    fn from_iter<T: IntoIterator<Item = f64>>(samples: T) -> Self {
        let mut samples = Vec::from_iter(samples);
        samples.sort_by(f64::total_cmp);
        Self(samples)
    }
}

pub fn measure_seconds(workload: impl FnOnce()) -> f64 {
    let start = Instant::now();
    workload();
    start.elapsed().as_secs_f64()
}

/// Calls `run_once` with each workload's index in each of `rounds` rounds, and returns the results
/// by workload. The order is shuffled, so that no workload always follows the same one's teardown.
pub fn run_interleaved<T, const N: usize>(
    rounds: usize,
    mut run_once: impl FnMut(usize) -> T,
) -> [Vec<T>; N] {
    let mut random = fastrand::Rng::with_seed(1);
    let mut order: [_; N] = from_fn(|index| index);
    let mut results: [_; N] = from_fn(|_| Vec::new());
    let max_rounds = get_options().max_rounds.map_or(usize::MAX, usize::from);
    for _ in 0..rounds.min(max_rounds) {
        random.shuffle(&mut order);
        order.iter().for_each(|&index| results[index].push(run_once(index)));
    }
    results
}

/// Times each workload, with `pause` before each iteration and after one warm-up iteration.
pub fn measure_latencies<const N: usize>(
    rounds: usize,
    pause: Duration,
    workloads: [Workload; N],
) -> [Times; N] {
    workloads.iter().for_each(|workload| workload());
    let run_once = |index: usize| {
        sleep(pause);
        measure_seconds(workloads[index])
    };
    run_interleaved(rounds, run_once).map(Times::from_iter)
}

/// Returns the medians of [`measure_latencies`], with a pause of [`SPAWN_INTERVAL`].
pub fn measure_medians<const N: usize>(rounds: usize, workloads: [Workload; N]) -> [Figure; N] {
    measure_latencies(rounds, SPAWN_INTERVAL, workloads).map(|times| times.median())
}

/// The sustained throughput of a workload.
#[derive(Clone, Copy)]
pub struct Throughput {
    pub rate: Figure,
    /// System-wide CPU time per iteration, including asynchronous teardown.
    pub cpu: Figure,
}

/// Runs each workload with its number of concurrent clients, in `rounds` bursts.
pub fn measure_throughput<const N: usize>(
    rounds: usize,
    workloads: [(usize, Workload); N],
) -> [Throughput; N] {
    const BURST: Duration = Duration::from_millis(500);
    let burst = |index: usize| {
        let (clients, workload) = workloads[index];
        let clock = CpuClock::start();
        let start = Instant::now();
        let client = || (1..).find(|_| (workload(), start.elapsed() > BURST).1).unwrap();
        let iterations: u32 = thread::scope(|scope| {
            let clients: Vec<_> = (0..clients).map(|_| scope.spawn(client)).collect();
            clients.into_iter().map(|client| client.join().unwrap()).sum()
        });
        let wall = start.elapsed().as_secs_f64();
        wait_until_idle();
        [f64::from(iterations), wall, clock.busy()]
    };
    wait_until_idle();
    run_interleaved(rounds, burst).map(|bursts| {
        let [iterations, wall, cpu] =
            from_fn(|index| bursts.iter().map(|burst| burst[index]).sum::<f64>());
        Throughput { rate: Figure::rate(iterations / wall), cpu: Figure::seconds(cpu / iterations) }
    })
}

/// Waits up to 400 ms for sandbox teardown and the pool's refill to finish.
pub fn wait_until_idle() {
    (0..4).any(|_| busy_cores(Duration::from_millis(100)) < 0.25);
}

/// Returns the average number of busy cores over the next `span`.
pub fn busy_cores(span: Duration) -> f64 {
    let clock = CpuClock::start();
    sleep(span);
    clock.busy() / span.as_secs_f64()
}

pub fn count_cores() -> usize {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    stat.lines().filter(|line| line.starts_with("cpu")).count() - 1
}

/// The whole machine's CPU time. Kernel threads free namespaces, and no process is charged for that.
struct CpuClock {
    start: Instant,
    idle: f64,
}

impl CpuClock {
    fn start() -> Self {
        // The kernel measures idle time exactly, and only samples the rest.
        let stat = fs::read_to_string("/proc/stat").unwrap();
        let field = |index| stat.split_whitespace().nth(index).unwrap().parse::<f64>().unwrap();
        let idle = field(4);
        let iowait = field(5);
        let idle = (idle + iowait) / rustix::param::clock_ticks_per_second() as f64;
        Self { start: Instant::now(), idle }
    }

    fn busy(&self) -> f64 {
        let now = Self::start();
        (now.start - self.start).as_secs_f64() * count_cores() as f64 - (now.idle - self.idle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let times: Times = (1..=200).rev().map(f64::from).collect();
        assert_eq!((times.median().value, times.p99().value), (100.0, 198.0));
    }

    #[test]
    fn every_workload_runs_in_each_round_and_has_separate_results() {
        assert_eq!(
            run_interleaved::<_, 3>(4, |index| index),
            [0, 1, 2].map(|index| vec![index; 4])
        );
    }
}
