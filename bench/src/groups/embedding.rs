//! What the library pays on a direct backend for executing its supervisor instead of forking it.

use std::env;
use std::process::ExitCode;
use std::thread::sleep;

use ravelin::Sandbox;

use crate::fixture::{Fixture, TRUE, run_as_caller, run_to_completion};
use crate::measure::{SPAWN_INTERVAL, Times, measure_seconds, run_interleaved};
use crate::table::{Goal, Table};

const MODES: [&str; 2] = ["exec", "fork"];
const SPAWNS_PER_PROCESS: usize = 10;

pub fn measure_supervisor_exec(table: &mut Table) {
    let fixture = Fixture::new();
    fixture.workspace.install(env::current_exe().unwrap(), "client");
    let client = fixture.unsandboxed("").args([fixture.workspace.path("client")]);
    for backend in ["userns", "landlock"] {
        let run_client = |index: usize| {
            let line = client.clone().args(["--spawn", backend, MODES[index]]);
            let output = line.command().output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8_lossy(&output.stdout).trim().parse::<f64>().unwrap()
        };
        let [executed, forked] = run_as_caller(|| run_interleaved(15, run_client))
            .map(|samples| Times::from_iter(samples).median());
        let name = format!("The library on `{backend}`");
        table.compare(name, executed, ("a forked supervisor", forked), Goal::None);
    }
}

/// Prints the median seconds of a spawn on `backend`. Only a single-threaded process can fork.
pub fn run_client(backend: &str, mode: &str) -> ExitCode {
    if mode == "fork" {
        ravelin::allow_supervisor_fork();
    }
    let mut sandbox = Sandbox::new();
    sandbox.via(backend.parse().unwrap()).write(".");
    let measure_spawn = |_| {
        sleep(SPAWN_INTERVAL);
        measure_seconds(|| run_to_completion(&mut sandbox.command(TRUE)))
    };
    println!("{}", Times::from_iter((0..SPAWNS_PER_PROCESS).map(measure_spawn)).median().value);
    ExitCode::SUCCESS
}
