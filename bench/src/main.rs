//! Ravelin's benchmark. `scripts/bench` builds it and starts it as root, which it needs to set up
//! machines. All timed commands run as an unprivileged caller.

mod chart;
mod client;
mod fixture;
mod groups;
mod measure;
mod options;
mod table;

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

use crate::groups::GROUPS;
use crate::table::Table;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--client", job, server, amount] => return client::run(job, server, amount),
        ["--snapshots"] => return groups::overlay::run_client(),
        ["--loopback", count] => return client::run_loopback(count),
        ["--spawn", backend, mode] => return groups::embedding::run_client(backend, mode),
        _ => {}
    }
    let Some(options) = options::initialize_options(&arguments) else {
        eprintln!("bench: usage: scripts/bench [--baseline DIR] [--max-rounds COUNT] [GROUP...]");
        return ExitCode::from(2);
    };
    let names: Vec<_> = options.group_names.iter().map(String::as_str).collect();
    if let Some(name) = names.iter().find(|name| GROUPS.iter().all(|group| group.0 != **name)) {
        eprintln!("bench: {name:?} is not a group. These are:");
        GROUPS.iter().for_each(|(name, title, _)| eprintln!("  {name:12}{title}"));
        return ExitCode::from(2);
    }
    if !geteuid().is_root() {
        eprintln!("bench: start it with scripts/bench");
        return ExitCode::from(2);
    }
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();

    println!("{}", describe_machine());
    for &(name, title, run) in GROUPS {
        if names.is_empty() || names.contains(&name) {
            let start = Instant::now();
            let mut table = Table::default();
            // Each group runs in a new thread, so that it leaves no namespace behind.
            thread::scope(|scope| drop(scope.spawn(|| run(&mut table))));
            println!("\n### {title} (`{name}`)\n\n{table}");
            eprintln!("bench: {name} took {:.0?}", start.elapsed());
        }
    }
    ExitCode::SUCCESS
}

/// Describes the machine, with a warning if background load would distort the figures.
fn describe_machine() -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    let system = rustix::system::uname();
    let peer =
        ravelin_tests::machine::run_checked(std::process::Command::new("bwrap").arg("--version"));
    let mut description = format!(
        "Measured on {} cores of {}, with Linux {} and {}.",
        measure::count_cores(),
        model.unwrap_or(env::consts::ARCH),
        system.release().to_string_lossy().split('-').next().unwrap(),
        String::from_utf8_lossy(&peer).trim(),
    );
    let busy = measure::busy_cores(Duration::from_secs(1));
    if busy > 0.15 {
        description +=
            &format!(" **Other work kept {busy:.1} cores busy, which distorts every figure.**");
    }
    description
}
