//! The commands other than `run`, and the helper's own start.

use std::fs;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use ravelin_tests::process::Process;
use ravelin_tests::wait_until;
use rustix::process::{Pid, Signal};

use super::LINEAR;
use crate::fixture::{Fixture, TRUE, build_policy, run_as_caller};
use crate::measure::{Times, measure_latencies, measure_medians, measure_seconds, run_interleaved};
use crate::table::{Figure, Goal, Table};

/// Creates a fixture whose policy has `kinds` kinds, with its TOML and signed file in the
/// workspace.
fn create_policy_fixture(kinds: usize) -> Fixture {
    let fixture = Fixture::with_policy(&build_policy(kinds, ""));
    fixture.workspace.write("policy.toml", &build_policy(kinds, ""));
    fs::write(fixture.workspace.path("policy"), fs::read(fixture.machine.policy_path()).unwrap())
        .unwrap();
    run_as_caller(|| fixture.ravelin("policy keygen key").run());
    fixture
}

pub fn measure_policy_size(table: &mut Table) {
    let fixtures = [50, 500].map(create_policy_fixture);
    for (name, arguments) in [
        ("`policy check`", "policy check policy.toml"),
        ("`policy sign`", "policy sign policy.toml --key key --out -"),
        ("`policy show`", "policy show policy"),
        ("`status`", "status"),
        ("`run`", "run -- /bin/true"),
    ] {
        let [few, many] =
            fixtures.each_ref().map(|fixture| fixture.ravelin(arguments).into_workload());
        let [few, many] = run_as_caller(|| measure_medians(30, [&few, &many]));
        table.compare(format!("{name}, 500 kinds"), many, ("50", few), LINEAR);
    }
    let [few, many] = measure_first_spawns(fixtures.each_ref());
    table.compare("From the helper's start to the first spawn", many, ("50", few), LINEAR);
}

pub fn measure_subcommands(table: &mut Table) {
    const NONCE: &str = "--nonce 00112233445566778899aabbccddeeff";
    let fixture = create_policy_fixture(1);
    let many_sessions = Fixture::new();
    let instance = fixture.machine.query_trust().unwrap().instance.unwrap();
    run_as_caller(|| {
        // Quotes are rate-limited.
        let attest = fixture.ravelin(&format!("attest {NONCE} --out evidence")).into_workload();
        let [attest] = measure_latencies(5, Duration::from_secs(1), [&attest]);
        table.add_figure("`attest`, on a software TPM", attest.median(), Goal::None);

        let verify = format!("verify evidence {NONCE} --policy policy --instance {instance}");
        let [start, stop] = ["start one", "stop one"].map(|arguments| fixture.ravelin(arguments));
        fixture.ravelin("start session").run();
        let [unsandboxed, figures @ ..] = measure_medians(
            50,
            [
                &fixture.unsandboxed(TRUE).into_workload(),
                &fixture.ravelin("--version").into_workload(),
                &fixture.ravelin("status").into_workload(),
                &fixture.ravelin("explain .").into_workload(),
                &|| (start.run(), stop.run()).1,
                &fixture.ravelin("exec session -- /bin/true").into_workload(),
                &fixture.ravelin(&verify).into_workload(),
                &fixture.ravelin("inspect evidence").into_workload(),
            ],
        );
        let names =
            ["--version", "status", "explain", "start`, then `stop", "exec", "verify", "inspect"];
        for (name, figure) in names.into_iter().zip(figures) {
            table.compare(
                format!("`{name}`"),
                figure,
                ("an unsandboxed spawn", unsandboxed),
                Goal::None,
            );
        }

        for (fixture, more) in [(&fixture, 9), (&many_sessions, 100)] {
            (0..more).for_each(|number| fixture.ravelin(&format!("start box{number}")).run());
        }
        let [few, many] = measure_medians(
            50,
            [&fixture.ravelin("ps").into_workload(), &many_sessions.ravelin("ps").into_workload()],
        );
        table.compare("`ps`, 100 sandboxes", many, ("10", few), LINEAR);
    });
}

pub fn measure_activation(table: &mut Table) {
    let [first] = measure_first_spawns([&Fixture::new()]);
    table.add_figure("Attestation on a software TPM, then `ravelin run`", first, Goal::Under(0.1));
}

/// Restarts each machine's helper several times, and measures the time until the first command has
/// exited.
fn measure_first_spawns<const N: usize>(fixtures: [&Fixture; N]) -> [Figure; N] {
    for fixture in fixtures {
        Process(fixture.machine.helper_pid()).send_signal(Signal::TERM);
    }
    let once = |index: usize| {
        let fixture = fixtures[index];
        let mut started = None;
        let is_listening = || UnixStream::connect(fixture.machine.socket()).is_ok();
        wait_until("the previous helper has exited", || !is_listening());
        sleep(Duration::from_millis(100));
        let seconds = measure_seconds(|| {
            started = fixture.machine.helper_command().stderr(Stdio::null()).spawn().ok();
            (0..100_000).find(|_| is_listening() || (sleep(Duration::from_micros(100)), false).1);
            run_as_caller(|| fixture.spawn("").run());
        });
        let mut helper = started.unwrap();
        Process(Pid::from_child(&helper)).send_signal(Signal::TERM);
        helper.wait().unwrap();
        seconds
    };
    run_interleaved(11, once).map(|samples| Times::from_iter(samples).median())
}
