//! Many spawns, and random kills. `scripts/soak` runs these at full length.

use std::time::{Duration, Instant};
use std::{fs, thread};

use ravelin_proto::outcome::Outcome;
use ravelin_proto::request::{Access, Request};
use ravelin_tests::machine::Machine;
use ravelin_tests::process::{Process, RunningCommand};
use ravelin_tests::workspace::{Backend, SECRET, Workspace};
use ravelin_tests::{build_policy, get_iteration_count, wait_until};
use rustix::process::Signal;

use crate::client::{Client, build_command, build_request};

const CLIENTS: usize = 32;

/// The resources of an idle helper.
#[derive(Debug, PartialEq)]
struct ResourceUsage {
    descriptors: usize,
    processes: usize,
    mounts: usize,
    cgroups: usize,
    kibibytes: usize,
}

impl ResourceUsage {
    /// Waits until the helper has no zombie and has stopped changing.
    fn measure_idle(machine: &Machine) -> Self {
        let helper = Process(machine.helper_pid());
        let mut last = Self::measure(helper);
        let mut since = Instant::now();
        wait_until("the helper is idle", || {
            let now = Self::measure(helper);
            let is_asleep = |process: &Process| process.read_status_field("State").starts_with('S');
            if now != last || !helper.list_descendants().iter().chain([&helper]).all(is_asleep) {
                (last, since) = (now, Instant::now());
            }
            since.elapsed() > Duration::from_millis(300)
        });
        last
    }

    fn measure(helper: Process) -> Self {
        let cgroups = helper.read("cgroup");
        let current_cgroup =
            cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
        let directories = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
            .map(|mount_point| format!("{mount_point}{current_cgroup}"));
        let entries = directories.iter().flat_map(fs::read_dir).flatten().flatten();
        Self {
            descriptors: helper.count_fds(),
            processes: helper.list_descendants().len(),
            mounts: helper.read("mountinfo").lines().count(),
            cgroups: entries.filter(|entry| entry.path().is_dir()).count(),
            kibibytes: helper.read_status_field("RssAnon").trim_end_matches(" kB").parse().unwrap(),
        }
    }

    #[track_caller]
    fn assert_no_leak_since(&self, before: &Self) {
        println!("before: {before:?}\nafter:  {self:?}");
        assert!(self.descriptors <= before.descriptors && self.processes <= before.processes);
        assert!(self.mounts <= before.mounts && self.cgroups <= before.cgroups);
        assert!(self.kibibytes <= before.kibibytes + 256);
    }
}

/// Each client checks that every result belongs to its own command and workspace.
fn spawn_from_many_clients(machine: &Machine, total: usize) {
    let client = |_| {
        let workspace = Workspace::new(Backend::Helper).with_machine(machine);
        workspace.write("name", "$TOP\n");
        workspace.write(".env", SECRET);
        let without_deny = build_request(&workspace, &[("$TOP/work", Access::Write)]);
        let with_deny = Request { deny: vec![".env".parse().unwrap()], ..without_deny.clone() };
        let mut connection = Client::new(&workspace);
        for iteration in 0..total / CLIENTS {
            if iteration % 3 == 0 {
                connection = Client::new(&workspace);
            }
            let (rules, key) =
                if iteration % 4 == 3 { (&with_deny, "") } else { (&without_deny, SECRET) };
            let code = iteration as u8;
            let script = format!(
                "read name < name; read key 2>&- < .env || true; echo $name {iteration} $key.; exit {code}"
            );
            let expected = workspace.expand(&format!("$TOP {iteration} {key}.\n"));
            assert_eq!(
                connection.spawn(rules, &build_command(&workspace, &script)),
                Ok((Outcome::Exited(code), expected))
            );
        }
    };
    thread::scope(|scope| {
        (0..CLIENTS).for_each(|number| drop(scope.spawn(move || client(number))))
    });
}

#[test]
fn many_spawns_return_correct_results_and_leak_nothing() {
    let machine = Machine::start("");
    spawn_from_many_clients(&machine, 320);
    let before = ResourceUsage::measure_idle(&machine);
    let start = Instant::now();
    let total = get_iteration_count(960, 100_000);
    spawn_from_many_clients(&machine, total);
    println!("{total} spawns from {CLIENTS} clients in {:.0?}", start.elapsed());
    ResourceUsage::measure_idle(&machine).assert_no_leak_since(&before);
}

#[test]
fn random_kills_unconfine_no_command_and_hang_no_caller() {
    let machine = Machine::start(&build_policy(1, "write = ['/srv']\nnet = ['service.test']"));
    let workspace =
        Workspace::new(Backend::Helper).with_machine(&machine).with_flags("--deny .env");
    workspace.write(".env", SECRET);
    workspace.write("$TOP/outside/key", SECRET);
    let probe_script = "exec 2>&-; setsid sleep 300 &
        while read _ || true; do cat .env $TOP/outside/key || true; test ! -e stop || exit 7; done";
    let mut random = fastrand::Rng::with_seed(9);
    let mut counts = [0; 4];
    for _ in 0..get_iteration_count(40, 1000) {
        let runs: [RunningCommand; 2] =
            ["", "--net service.test"].map(|flags| workspace.start(flags, probe_script));
        thread::sleep(Duration::from_micros(random.u64(..20_000)));
        let helper = Process(machine.helper_pid());
        let target_type = random.usize(..4);
        let target = match target_type {
            0 => helper,
            1 => Process(machine.pid("egress")),
            2 => random.choice(helper.list_descendants()).unwrap_or(helper),
            _ => runs[random.usize(..2)].process(),
        };
        let sandboxes = helper.list_descendants();
        target.send_signal(Signal::KILL);
        counts[target_type] += 1;
        if target == helper {
            wait_until("the helper's sandboxes exit", || {
                sandboxes.iter().all(|process| process.read_command_line().is_empty())
            });
        }
        workspace.write("stop", "");
        for running in runs {
            let output = running.finish();
            output.assert_output_lacks(SECRET).assert_that(
                [7, 125, 137, -9].contains(&output.code),
                "its own status or a failure",
            );
        }
        workspace.wait_until_no_processes();
        fs::remove_file(workspace.path("stop")).unwrap();
        if target == helper || target_type == 1 {
            machine.restart();
        }
        workspace.run("--net service.test", "echo served").assert_stdout_eq("served");
    }
    println!("kills of the helper, egress, a sandbox's process and a client: {counts:?}");
}
