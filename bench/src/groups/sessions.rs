//! Starting a session, and a command in one.

use ravelin::{Sandbox, Via};

use crate::fixture::{Fixture, TRUE, run_as_caller, run_to_completion};
use crate::measure::{SPAWN_INTERVAL, Times, measure_latencies, measure_seconds, run_interleaved};
use crate::table::{Goal, Table};

pub fn measure_sessions(table: &mut Table) {
    let fixture = Fixture::new();
    fixture.workspace.mkdir("plain");
    let create_sandbox = |directory, via| fixture.library(directory).via(via).clone();
    let directories = [fixture.workspace.path("plain"), fixture.repository()];
    let userns = create_sandbox(&directories[0], Via::Userns);
    let name = |suffix: &str| format!("bench-{}-{suffix}", std::process::id());
    let start = |sandbox: &Sandbox, suffix| sandbox.start(&name(suffix)).unwrap();
    run_as_caller(|| {
        let bubblewrap = fixture.bubblewrap("").into_workload();
        let measure_once = |index| {
            std::thread::sleep(SPAWN_INTERVAL);
            // The session ends outside the measured time.
            let mut session = None;
            measure_seconds(|| match index {
                0 => run_to_completion(&mut session.insert(start(&userns, "new")).command(TRUE)),
                _ => bubblewrap(),
            })
        };
        let [first, peer] =
            run_interleaved(200, measure_once).map(|samples| Times::from_iter(samples).median());
        let label = "A new `userns` session, until its first command has exited";
        table.compare(label, first, ("bubblewrap", peer), Goal::AtMost(2.0));

        let sessions = [
            start(&userns, "userns"),
            start(&create_sandbox(&directories[0], Via::Helper), "helper"),
            start(&create_sandbox(&directories[1], Via::Userns), "git"),
        ];
        let [userns, helper, git] =
            sessions.each_ref().map(|session| || run_to_completion(&mut session.command(TRUE)));
        let unsandboxed = fixture.unsandboxed(TRUE).into_workload();
        let [unsandboxed, figures @ ..] =
            measure_latencies(300, SPAWN_INTERVAL, [&unsandboxed, &userns, &helper, &git]);
        let rows = [
            ("A command in a `userns` session", Goal::AtMost(1.5)),
            ("A command in a `helper` session", Goal::AtMost(1.5)),
            ("A command in a `userns` session, in a git workspace", Goal::None),
        ];
        for ((label, goal), times) in rows.into_iter().zip(figures) {
            table.compare(label, times.median(), ("unsandboxed", unsandboxed.median()), goal);
        }
    });
}
