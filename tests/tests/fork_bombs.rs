//! Fork bombs starve their supervisor and any concurrent test of CPU, so they are a single test in
//! a separate binary.

use ravelin_tests::workspace::{Backend, create_workspaces};

#[test]
fn timeout_kills_a_fork_bomb() {
    for workspace in create_workspaces(&[Backend::Userns, Backend::Landlock]) {
        workspace.install(env!("CARGO_BIN_EXE_probe"), "probe");
        let workspace = workspace.with_wrapper("taskset 1");
        for fork_bomb in ["--nproc=4000 ./probe orphans 100", "--nproc=150 ./probe forks"] {
            workspace.run("--timeout 1s", &format!("prlimit {fork_bomb}")).assert_exit_code(124);
            workspace.wait_until_no_processes();
        }
    }
}
