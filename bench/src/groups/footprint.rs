//! The resource usage of an idle helper and of idle sandboxes.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use ravelin::Stdio;
use ravelin_tests::process::Process;

use crate::fixture::{Fixture, parse_proc_size, run_as_caller};
use crate::measure::{measure_medians, wait_until_idle};
use crate::table::{Figure, Goal, Table};

const SANDBOX_COUNT: usize = 1000;

/// The helper, its pool, and every sandbox with its commands.
fn list_helper_processes(fixture: &Fixture) -> Vec<Process> {
    let helper = Process(fixture.machine.helper_pid());
    [vec![helper], helper.list_descendants()].concat()
}

fn sum_pss(processes: &[Process]) -> f64 {
    processes.iter().map(|process| parse_proc_size(&process.read("smaps_rollup"), "Pss:")).sum()
}

fn count_context_switches(processes: &[Process]) -> f64 {
    let threads = processes.iter().flat_map(|process| process.path("task").read_dir().unwrap());
    let statuses: String = threads
        .map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap())
        .collect();
    let counts = statuses.lines().filter_map(|line| line.split_once("ctxt_switches:"));
    counts.map(|(_, count)| count.trim().parse::<f64>().unwrap()).sum()
}

pub fn measure_idle(table: &mut Table) {
    let fixture = Fixture::new();
    // A burst first, in case the pool grows with the load.
    run_as_caller(|| (0..200).for_each(|_| fixture.spawn("").run()));
    sleep(Duration::from_secs(2));
    let helper = list_helper_processes(&fixture);
    let egress = [Process(fixture.machine.pid("egress"))];
    let all = [&helper[..], &egress].concat();
    let before = count_context_switches(&all);
    sleep(Duration::from_secs(10));
    let wakes = Figure::count(count_context_switches(&all) - before);

    table.add_figure(
        "PSS of the helper with its pool",
        Figure::bytes(sum_pss(&helper)),
        Goal::Under(16e6),
    );
    table.add_figure("PSS of egress", Figure::bytes(sum_pss(&egress)), Goal::None);
    table.add_figure("Wake-ups of either in 10 s, with no watchdog", wakes, Goal::Under(1.0));
}

pub fn measure_many_sandboxes(table: &mut Table) {
    let fixture = Fixture::new();
    let spawn = || run_as_caller(|| measure_medians(200, [&fixture.spawn("").into_workload()])[0]);
    let measure_memory = || {
        wait_until_idle();
        let available =
            parse_proc_size(&fs::read_to_string("/proc/meminfo").unwrap(), "MemAvailable:");
        [sum_pss(&list_helper_processes(&fixture)), -available]
    };
    let idle_latency = spawn();
    let before = measure_memory();
    let sandbox = fixture.library(&fixture.workspace.path("."));
    let sleeper = |_| {
        let mut command = sandbox.command("/bin/sleep");
        command.arg("600").stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap()
    };
    let sandboxes: Vec<_> = run_as_caller(|| (0..SANDBOX_COUNT).map(sleeper).collect());
    let after = measure_memory();
    let loaded_latency = spawn();
    run_as_caller(|| drop(sandboxes));

    let [pss, all] =
        [0, 1].map(|index| Figure::bytes((after[index] - before[index]) / SANDBOX_COUNT as f64));
    table.add_figure("PSS of each, with its `sleep`", pss, Goal::Under(1e6));
    table.add_figure("The machine's memory for each, the kernel's too", all, Goal::Under(1e6));
    table.compare(
        "A new `ravelin run`",
        loaded_latency,
        ("with none alive", idle_latency),
        Goal::AtMost(2.0),
    );
}
