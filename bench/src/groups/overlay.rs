//! The cost of an overlay: to a spawn, to a build, and of its snapshots.

use std::fs::File;
use std::process::ExitCode;

use ravelin::{Overlay, Sandbox};
use ravelin_tests::machine::run_checked;

use super::files::{BUILD_COMMAND, create_c_project, create_file_tree};
use crate::fixture::{Fixture, run_as_caller, run_to_completion};
use crate::measure::{Times, measure_medians, measure_seconds};
use crate::table::{Figure, Goal, Table};

/// Enough for the layers to be merged several times.
const SNAPSHOT_COUNT: usize = 51;
const SNAPSHOT_ROWS: [&str; 6] = [
    "`snapshot`, through the library",
    "`fork`",
    "`restore`",
    "`snapshot` in a session",
    "`fork` in a session",
    "`restore` in a session",
];

/// Times the three calls on the overlay `name`, each after `run_script` has changed ten files.
fn measure_calls(name: &str, run_script: impl Fn(&str)) -> [Figure; 3] {
    let overlay = Overlay::create(name).unwrap();
    let mut samples = [(); 3].map(|()| Vec::new());
    for index in 0..SNAPSHOT_COUNT {
        let tag = format!("{name}{index}");
        let script =
            format!("for file in src/part0/module0/file?.c; do echo {index} >>$file; done");
        run_script(&script);
        samples[0].push(measure_seconds(|| overlay.snapshot(&tag).unwrap()));
        run_script(&script);
        samples[1].push(measure_seconds(|| drop(overlay.fork(&tag).unwrap())));
        samples[2].push(measure_seconds(|| overlay.restore(&tag).unwrap()));
    }
    samples.map(|samples| Times::from_iter(samples).median())
}

/// Prints the seconds of each of [`SNAPSHOT_ROWS`]. The library finds its store by the environment,
/// so this runs in a process of the caller's.
pub fn run_client() -> ExitCode {
    let mut sandbox = Sandbox::new();
    sandbox.write_current_dir().overlay("idle");
    let idle = measure_calls("idle", |script| {
        run_to_completion(sandbox.command("sh").args(["-c", script]))
    });
    let session = sandbox.overlay("live").start("overlay").unwrap();
    let live = measure_calls("live", |script| {
        run_to_completion(session.command("sh").args(["-c", script]))
    });
    idle.iter().chain(&live).for_each(|figure| println!("{}", figure.value));
    ExitCode::SUCCESS
}

pub fn measure_overlay(table: &mut Table) {
    let fixture = Fixture::new();
    fixture.workspace.install(std::env::current_exe().unwrap(), "$TOP/client");
    fixture.workspace.mkdir("$TOP/project");
    let [tree, project] = [".", "$TOP/project"].map(|path| fixture.workspace.path(path));
    run_as_caller(|| {
        create_file_tree(&tree, 250_000, |path, _| drop(File::create(path).unwrap()));
        create_c_project(&project);
        rustix::fs::syncfs(File::open(&tree).unwrap()).unwrap();

        for (label, via) in
            [("A spawn through the helper", "helper"), ("A spawn, `--via userns`", "userns")]
        {
            let [plain, with_overlay] = ["", "--overlay spawn"]
                .map(|flags| fixture.spawn(&format!("--via {via} {flags}")).into_workload());
            let [plain, with_overlay] = measure_medians(150, [&plain, &with_overlay]);
            table.compare(label, with_overlay, ("no overlay", plain), Goal::Adds(2e-3));
        }

        let output = run_checked(&mut fixture.unsandboxed("$TOP/client --snapshots").command());
        for (label, line) in SNAPSHOT_ROWS.iter().zip(String::from_utf8_lossy(&output).lines()) {
            table.add_figure(label, Figure::seconds(line.parse().unwrap()), Goal::Under(5e-3));
        }

        let native = fixture.unsandboxed(BUILD_COMMAND).in_directory(&project).into_workload();
        let [helper, userns] = ["helper", "userns"].map(|via| {
            let arguments = format!("run --via {via} --overlay {via} -- {BUILD_COMMAND}");
            fixture.ravelin(&arguments).in_directory(&project).into_workload()
        });
        let [native, helper, userns] = measure_medians(9, [&native, &helper, &userns]);
        table.compare(
            "A C build through the helper",
            helper,
            ("unsandboxed", native),
            Goal::AtMost(1.1),
        );
        table.compare(
            "A C build, `--via userns`",
            userns,
            ("unsandboxed", native),
            Goal::AtMost(1.1),
        );
    });
    table.note("Each snapshot, fork and restore follows a change to ten files.");
}
