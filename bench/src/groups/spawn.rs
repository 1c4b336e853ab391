//! Start to exit of `/bin/true`, on every backend.

use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use ravelin::Sandbox;
use ravelin_tests::machine::Machine;

use crate::chart;
use crate::fixture::{CommandLine, Fixture, TRUE, run_as_caller, run_to_completion};
use crate::measure::{SPAWN_INTERVAL, measure_latencies, measure_medians, measure_throughput};
use crate::options::get_options;
use crate::table::{Goal, Table};

const FEATURES_LABEL: &str = "in a git workspace, with a timeout";

/// The command line and the library in a git workspace, with a timeout and, if the helper can
/// enforce them, limits.
fn build_featured_workloads(fixture: &Fixture, table: &mut Table) -> (CommandLine, Sandbox) {
    let repository = fixture.repository();
    let mut library = fixture.library(&repository);
    library.timeout(Duration::from_secs(30));
    let timed = fixture.spawn("--timeout 30s").in_directory(&repository);
    let limited = fixture.spawn("--timeout 30s --memory 512M --pids 256 --cpus 2");
    let limited = limited.in_directory(&repository);
    if run_as_caller(|| limited.command().output().unwrap().status.success()) {
        table.note("The rows with a timeout also have limits on memory, processes and CPU.");
        library.memory(512 << 20).pids(256).cpus(2.0);
        (limited, library)
    } else {
        table.note("Limits are not measured: no cgroup on this machine can enforce them.");
        (timed, library)
    }
}

/// Compares the command line on each backend with that of the release in `baseline_directory`.
fn compare_with_baseline(table: &mut Table, baseline_directory: &Path) {
    let baseline_machine = Machine::start_from(baseline_directory, "");
    let fixtures = [Fixture::new(), Fixture::with_machine(baseline_machine)];
    let directories = fixtures.each_ref().map(|fixture| {
        fixture.workspace.mkdir("plain");
        [fixture.workspace.path("plain"), fixture.repository()]
    });
    for backend in ["helper", "userns", "landlock"] {
        let build_workloads = |index: usize| {
            let line = fixtures[index].spawn(&format!("--via {backend}"));
            directories[index]
                .each_ref()
                .map(|path| line.clone().in_directory(path).into_workload())
        };
        let [[plain, git], [baseline_plain, baseline_git]] = [0, 1].map(build_workloads);
        let [plain, git, baseline_plain, baseline_git] =
            run_as_caller(|| measure_medians(200, [&plain, &git, &baseline_plain, &baseline_git]));
        table.compare(
            format!("`--via {backend}`"),
            plain,
            ("baseline", baseline_plain),
            Goal::None,
        );
        table.compare("The same, in a git workspace", git, ("baseline", baseline_git), Goal::None);
    }
}

pub fn measure_latency(table: &mut Table) {
    match &get_options().baseline_directory {
        Some(baseline_directory) => compare_with_baseline(table, baseline_directory),
        None => compare_with_peers(table),
    }
}

fn compare_with_peers(table: &mut Table) {
    let fixture = Fixture::new();
    let (featured_cli, featured_library) = build_featured_workloads(&fixture, table);
    let baseline_library = fixture.library(&fixture.workspace.path("."));
    let helper = fixture.helper();
    let [unsandboxed, peer, cli, library, featured_cli, featured_library, userns, landlock] =
        run_as_caller(|| {
            measure_latencies(
                300,
                SPAWN_INTERVAL,
                [
                    &fixture.unsandboxed(TRUE).into_workload(),
                    &fixture.bubblewrap("").into_workload(),
                    &fixture.spawn("").into_workload(),
                    &|| run_to_completion(&mut baseline_library.command(TRUE)),
                    &featured_cli.into_workload(),
                    &|| run_to_completion(&mut featured_library.command(TRUE)),
                    &fixture.spawn("--via userns").into_workload(),
                    &fixture.spawn("--via landlock").into_workload(),
                ],
            )
        });
    let [status] = run_as_caller(|| {
        measure_latencies(2000, Duration::ZERO, [&|| drop(helper.status().unwrap())])
    });

    let unconfined = ("unsandboxed", unsandboxed.median());
    let bubblewrap = ("bubblewrap", peer.median());
    table.compare("`ravelin run`", cli.median(), bubblewrap, Goal::Faster(2.5));
    table.compare("`ravelin run`, p99", cli.p99(), ("bubblewrap", peer.p99()), Goal::Faster(2.5));
    table.compare("The library", library.median(), unconfined, Goal::AtMost(1.5));
    for (name, featured, baseline) in
        [("`ravelin run`", &featured_cli, &cli), ("The library", &featured_library, &library)]
    {
        let baseline = ("default", baseline.median());
        table.compare(
            format!("{name} {FEATURES_LABEL}"),
            featured.median(),
            baseline,
            Goal::AtMost(1.25),
        );
    }
    table.compare("`--via userns`", userns.median(), bubblewrap, Goal::Faster(1.25));
    table.compare("`--via landlock`", landlock.median(), unconfined, Goal::AtMost(2.5));
    table.add_figure(
        "`status` through the library, back to back",
        status.median(),
        Goal::Under(100e-6),
    );

    let svg = chart::draw(&[
        ("No sandbox", &unsandboxed, false),
        ("Ravelin's library", &library, true),
        ("ravelin run", &cli, true),
        ("ravelin run, in git with a timeout", &featured_cli, true),
        ("ravelin run --via landlock", &landlock, true),
        ("ravelin run --via userns", &userns, true),
        ("bubblewrap", &peer, false),
    ]);
    fs::write(env::temp_dir().join("performance.svg"), svg).unwrap();
}

pub fn measure_rate(table: &mut Table) {
    let fixture = Fixture::new();
    let featured = build_featured_workloads(&fixture, table).0.into_workload();
    let peer = fixture.bubblewrap("").into_workload();
    let cli = fixture.spawn("").into_workload();
    let sandbox = fixture.library(&fixture.workspace.path("."));
    let [unsandboxed, peer, cli, featured, peer8, cli8, featured8, library, exec, userns, landlock] =
        run_as_caller(|| {
            let session = sandbox.start("bench").unwrap();
            measure_throughput(
                4,
                [
                    (1, &fixture.unsandboxed(TRUE).into_workload()),
                    (1, &peer),
                    (1, &cli),
                    (1, &featured),
                    (8, &peer),
                    (8, &cli),
                    (8, &featured),
                    (1, &|| run_to_completion(&mut sandbox.command(TRUE))),
                    (1, &|| run_to_completion(&mut session.command(TRUE))),
                    (1, &fixture.spawn("--via userns").into_workload()),
                    (1, &fixture.spawn("--via landlock").into_workload()),
                ],
            )
        });

    for (clients, peer, cli, featured) in
        [("one client", peer, cli, featured), ("eight clients", peer8, cli8, featured8)]
    {
        let name = format!("`ravelin run`, {clients}");
        table.compare(&name, cli.rate, ("bubblewrap", peer.rate), Goal::AtLeast(2.0));
        table.compare(
            format!("{name}, {FEATURES_LABEL}"),
            featured.rate,
            ("default", cli.rate),
            Goal::AtLeast(0.8),
        );
    }
    table.compare("The library", library.rate, ("unsandboxed", unsandboxed.rate), Goal::None);
    let name = "`exec` in a session, by the library";
    table.compare(name, exec.rate, ("unsandboxed", unsandboxed.rate), Goal::AtLeast(0.5));
    let unconfined = ("unsandboxed", unsandboxed.cpu);
    let bubblewrap = ("bubblewrap", peer.cpu);
    for (name, load, other) in [
        ("`ravelin run`", cli, bubblewrap),
        (&format!("`ravelin run` {FEATURES_LABEL}"), featured, bubblewrap),
        ("the library", library, bubblewrap),
        ("`--via userns`", userns, bubblewrap),
        ("`--via landlock`", landlock, unconfined),
        ("`exec`", exec, unconfined),
    ] {
        table.compare(format!("Total CPU for each spawn: {name}"), load.cpu, other, Goal::None);
    }
}
