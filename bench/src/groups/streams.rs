//! The throughput of a command's output.

use std::fs::File;
use std::process::Stdio;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::client::read_exactly;
use crate::fixture::{CommandLine, Fixture, run_as_caller};
use crate::measure::{Times, measure_seconds, run_interleaved};
use crate::table::{Goal, Table};

/// Compares the speeds at which `read_output` reads 100 MB and 1 GB of a command's output.
fn compare(table: &mut Table, rounds: [usize; 2], read_output: fn(&CommandLine, u64)) {
    let fixture = Fixture::new();
    for ((size, bytes), rounds) in
        [("100 MB", 100_000_000), ("1 GB", 1_000_000_000)].into_iter().zip(rounds)
    {
        let source =
            format!("/bin/dd if=/dev/zero bs=100000 count={} status=none", bytes / 100_000);
        let lines = [fixture.unsandboxed(&source), fixture.ravelin(&format!("run -- {source}"))];
        let samples = run_as_caller(|| {
            run_interleaved(rounds, |index| measure_seconds(|| read_output(&lines[index], bytes)))
        });
        let [unsandboxed, ravelin_figure] =
            samples.map(|times| Times::from_iter(times).median().speed_of(bytes));
        table.compare(
            format!("{size}, `ravelin run`"),
            ravelin_figure,
            ("unsandboxed", unsandboxed),
            Goal::None,
        );
    }
}

pub fn measure_pipe(table: &mut Table) {
    compare(table, [9, 5], |line, bytes| {
        let mut child = line.command().stdout(Stdio::piped()).spawn().unwrap();
        read_exactly(child.stdout.take().unwrap(), bytes);
        assert!(child.wait().unwrap().success());
    });
}

pub fn measure_pty(table: &mut Table) {
    compare(table, [1, 1], |line, bytes| {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let open_peer = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut child = line.command().stdin(open_peer()).stdout(open_peer()).spawn().unwrap();
        read_exactly(&master, bytes);
        assert!(child.wait().unwrap().success());
    });
    table.note("A sandbox has a terminal of its own, so its output passes through two.");
}
