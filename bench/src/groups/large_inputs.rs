//! Spawns under inputs far larger than usual.

use std::fs;

use ravelin_tests::namespaces;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::LINEAR;
use crate::fixture::{Fixture, TRUE, run_as_caller, run_to_completion};
use crate::measure::{measure_medians, measure_throughput};
use crate::table::{Goal, Table};

pub fn measure_rules(table: &mut Table) {
    let fixture = Fixture::new();
    (0..1000).for_each(|number| fixture.workspace.mkdir(&format!("$TOP/outside/{number}")));
    let repeat_flag = |count: usize, flag: &str| -> String {
        (0..count).map(|number| flag.replace("{}", &format!("$TOP/outside/{number}"))).collect()
    };
    let reads = |count| repeat_flag(count, " --read {}") + " --write $TOP/work";
    run_as_caller(|| {
        for (count, rounds) in [(1, 50), (10, 50), (100, 20), (1000, 3)] {
            let peer = fixture.bubblewrap(&repeat_flag(count, " --ro-bind {} {}")).into_workload();
            let [ravelin_figure, peer] =
                measure_medians(rounds, [&fixture.spawn(&reads(count)).into_workload(), &peer]);
            table.compare(
                format!("{count} `--read`"),
                ravelin_figure,
                ("bubblewrap", peer),
                Goal::Faster(1.0),
            );
        }
        let denies = |count| repeat_flag(count, " --deny {}") + " --write $TOP/outside";
        let read: &dyn Fn(usize) -> String = &reads;
        let deny: &dyn Fn(usize) -> String = &denies;
        for (name, arguments, flags) in [
            ("`--read`", "run {} -- /bin/true", read),
            ("`--read`, `--via userns`", "run --via userns {} -- /bin/true", read),
            ("`--read`, `--via landlock`", "run --via landlock {} -- /bin/true", read),
            ("`--read`, to `explain`", "explain {} $TOP/work", read),
            ("`--deny`", "run {} -- /bin/true", deny),
        ] {
            let line =
                |count| fixture.ravelin(&arguments.replace("{}", &flags(count))).into_workload();
            let [few, many] = measure_medians(15, [&line(100), &line(1000)]);
            table.compare(format!("1000 {name}"), many, ("100", few), LINEAR);
        }
    });
}

pub fn measure_arguments(table: &mut Table) {
    let fixture = Fixture::new();
    let sandbox = fixture.library(&fixture.workspace.path("."));
    for (size, count) in [("100 kB", 1000), ("1 MB", 10_000)] {
        let arguments: Vec<_> = (0..count).map(|number| format!("{number:099}")).collect();
        let [unsandboxed, cli, library] = run_as_caller(|| {
            measure_medians(
                50,
                [
                    &fixture.unsandboxed(TRUE).args(&arguments).into_workload(),
                    &fixture.spawn("").args(&arguments).into_workload(),
                    &|| run_to_completion(sandbox.command(TRUE).args(&arguments)),
                ],
            )
        });
        table.compare(
            format!("{size}, `ravelin run`"),
            cli,
            ("unsandboxed", unsandboxed),
            Goal::None,
        );
        table.compare(
            format!("{size}, the library"),
            library,
            ("unsandboxed", unsandboxed),
            Goal::None,
        );
    }
    table.note("Each argument has 100 bytes. `ravelin run` is itself started with the whole list.");
}

pub fn measure_mounts(table: &mut Table) {
    namespaces::unshare_mounts();
    for count in [200, 2000] {
        let fixture = Fixture::new();
        let root = fixture.workspace.path("$TOP/outside");
        for directory in
            [root.clone()].into_iter().chain((1..count).map(|index| root.join(index.to_string())))
        {
            fs::create_dir_all(&directory).unwrap();
            mount("bench", &directory, "tmpfs", MountFlags::empty(), None).unwrap();
        }
        let [cli, userns] = ["", "--via userns"].map(|flags| fixture.spawn(flags).into_workload());
        let peer = fixture.bubblewrap("").into_workload();
        let ([cli, userns, peer], [cli_load, peer_load]) = run_as_caller(|| {
            (
                measure_medians(40, [&cli, &userns, &peer]),
                measure_throughput(3, [(1, &cli), (1, &peer)]),
            )
        });
        unmount(&root, UnmountFlags::DETACH).unwrap();

        let name = format!("{count} mounts");
        let peer = ("bubblewrap", peer);
        table.compare(format!("{name}, `ravelin run`"), cli, peer, Goal::Faster(2.5));
        table.compare(format!("{name}, `--via userns`"), userns, peer, Goal::Faster(1.25));
        let peer = ("bubblewrap", peer_load.rate);
        table.compare(format!("{name}, back to back"), cli_load.rate, peer, Goal::AtLeast(2.0));
    }
}
