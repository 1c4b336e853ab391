//! Everyday workloads in a git workspace with no flags, against the same workloads unsandboxed.

use std::fs;
use std::thread::sleep;

use ravelin_tests::namespaces;

use super::files::{create_file_tree, write_source_file};
use crate::fixture::{CommandLine, Fixture, run_as_caller};
use crate::measure::{SPAWN_INTERVAL, Times, measure_medians, measure_seconds, run_interleaved};
use crate::table::{Goal, Table};

const SETUP_SCRIPT: &str = include_str!("everyday_setup.sh");
const TRACKED_FILE_COUNT: usize = 8000;

/// The time to spend on each row, which determines its number of rounds.
const SECONDS_PER_ROW: f64 = 5.0;
const MIN_ROUNDS: usize = 3;
const MAX_ROUNDS: usize = 51;

const NATIVE_SPEED: Goal = Goal::AtMost(1.3);
const GIT_OVERHEAD: Goal = Goal::Adds(15e-3);
const CLEAR_OUTPUT: &str = "rm -rf output; mkdir output";

struct Row {
    label: &'static str,
    /// Runs unsandboxed and untimed before each run of `script`.
    preparation: &'static str,
    script: &'static str,
    goal: Goal,
}

const fn define_row(label: &'static str, script: &'static str) -> Row {
    Row { label, preparation: CLEAR_OUTPUT, script, goal: NATIVE_SPEED }
}

// Caches and temporary files go to `output`, because a sandbox's home and /tmp are in memory.
const ROWS: [Row; 14] = [
    Row {
        label: "`git status`, 8,000 files",
        preparation: "",
        script: "git status",
        goal: GIT_OVERHEAD,
    },
    Row {
        label: "`git commit -a` of one change, 8,000 files",
        preparation: "echo change >> changes.txt",
        script: "git commit -am change",
        goal: GIT_OVERHEAD,
    },
    define_row("`rg -j4`, 8,000 files", "rg -j4 needle src"),
    define_row("`ls -lR`, 8,000 files", "ls -lR src"),
    define_row("20,000 times `echo >/dev/null`", "for i in $(seq 20000); do echo >/dev/null; done"),
    define_row("400 execs", "for i in $(seq 400); do /bin/true; done"),
    define_row("5,000 short connections on loopback", "inputs/client --loopback 5000"),
    define_row("`tar x`, 4,000 files", "tar -xf inputs/half.tar -C output"),
    define_row("`cp -r`, 4,000 files", "cp -r src/part[0-3] output"),
    define_row("`git clone`, 4,000 files", "git clone -q --branch half . output/clone"),
    Row {
        label: "`git checkout` that creates 4,000 files",
        preparation: "git checkout -q half",
        script: "git checkout -q main",
        goal: NATIVE_SPEED,
    },
    define_row(
        "`npm install`, 10 local packages of 50 files",
        "TMPDIR=$PWD/output npm install --offline --no-audit --no-fund --no-update-notifier \
         --cache output/cache --prefix output ./inputs/*.tgz",
    ),
    define_row(
        "`pip install`, 10 local wheels of 50 files",
        "TMPDIR=$PWD/output python3 -m pip install --no-index --no-cache-dir \
         --target output/packages inputs/*.whl",
    ),
    define_row("sqlite, 3,000 commits", "sqlite3 -bail output/database < inputs/commits.sql"),
];

pub fn measure_workloads(table: &mut Table) {
    namespaces::unshare_network();
    let fixture = Fixture::new();
    let repository = fixture.workspace.path("repo");
    fixture.workspace.install(std::env::current_exe().unwrap(), "repo/inputs/client");
    fixture.workspace.mkdir("plain");
    let in_shell = |line: CommandLine, script: &str| {
        line.args(["/bin/sh", "-ec", script]).in_directory(&repository)
    };
    let unsandboxed = |script: &str| in_shell(fixture.unsandboxed(""), script);
    run_as_caller(|| {
        create_file_tree(&repository, TRACKED_FILE_COUNT, write_source_file);
        unsandboxed(SETUP_SCRIPT).run();
        rustix::fs::syncfs(fs::File::open(&repository).unwrap()).unwrap();

        let [in_plain, in_repository] = [&fixture.workspace.path("plain"), &repository]
            .map(|directory| fixture.spawn("").in_directory(directory).into_workload());
        let [in_plain, in_repository] = measure_medians(150, [&in_plain, &in_repository]);
        table.compare("A spawn", in_repository, ("a plain directory", in_plain), Goal::Adds(1e-3));

        for row in ROWS {
            let lines = [unsandboxed(row.script), in_shell(fixture.ravelin("run --"), row.script)];
            measure_row(table, &row, &unsandboxed(row.preparation), &lines);
        }
    });
    table.note("Every time includes the start of the sandbox, through the helper.");
}

/// Times `lines`, which are the unsandboxed and the sandboxed form of `row`.
fn measure_row(table: &mut Table, row: &Row, preparation: &CommandLine, lines: &[CommandLine; 2]) {
    let run_once = |index: usize| {
        preparation.run();
        sleep(SPAWN_INTERVAL);
        measure_seconds(|| lines[index].run())
    };
    let warm_up_seconds = measure_seconds(|| {
        run_once(0);
    });
    let rounds = (SECONDS_PER_ROW / (2.0 * warm_up_seconds)) as usize;
    // With an odd count, the median is the middle sample.
    let rounds = rounds.clamp(MIN_ROUNDS, MAX_ROUNDS) | 1;
    let [unsandboxed, sandboxed] =
        run_interleaved(rounds, run_once).map(|samples| Times::from_iter(samples).median());
    table.compare(row.label, sandboxed, ("unsandboxed", unsandboxed), row.goal);
}
