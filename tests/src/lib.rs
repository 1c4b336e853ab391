//! Shared fixtures of the black-box suites. The suites run as root, and run commands as [`CALLER`].

pub mod http_server;
pub mod images;
pub mod machine;
pub mod mounts;
pub mod namespaces;
pub mod process;
pub mod workspace;

use std::env;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// The uid and gid of the unprivileged caller. No account has them.
pub const CALLER: u32 = 61234;

/// The timeout of every wait in a test.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls `predicate` until it returns true. Panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut predicate: impl FnMut() -> bool) {
    let start = Instant::now();
    while !predicate() {
        assert!(start.elapsed() < TEST_TIMEOUT, "timed out waiting until {description}");
        std::thread::sleep((start.elapsed() / 4).min(Duration::from_millis(50)));
    }
}

/// Runs `action` in a new thread whose uid and gid are `id`, with no supplementary groups.
pub fn run_as_user<T: Send>(id: u32, action: impl FnOnce() -> T + Send) -> T {
    let uid = Uid::from_raw(id);
    let gid = Gid::from_raw(id);
    let run_unprivileged = || {
        set_thread_groups(&[]).unwrap();
        set_thread_res_gid(gid, gid, gid).unwrap();
        set_thread_res_uid(uid, uid, uid).unwrap();
        action()
    };
    std::thread::scope(|scope| scope.spawn(run_unprivileged).join().unwrap())
}

/// Returns `soak_count` if `RAVELIN_SOAK` is set, and `default_count` otherwise.
pub fn get_iteration_count(default_count: usize, soak_count: usize) -> usize {
    if env::var_os("RAVELIN_SOAK").is_some() { soak_count } else { default_count }
}

/// Returns the TOML of a dev machine's policy for [`CALLER`], with `allows` as its `allows` table.
pub fn build_policy(serial: u64, allows: &str) -> String {
    let is_image_run = workspace::get_test_image().is_some();
    let image_keys = if is_image_run { "images = ['/']\nroot = true" } else { "" };
    format!(
        "name = 'dev-machine'
        serial = {serial}
        [kind.dev]
        callers.uids = [{CALLER}]
        requires.platform = 'simulator'
        [kind.dev.allows]
        {image_keys}
        {allows}"
    )
}

/// Returns the root of the source tree.
pub fn get_source_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Returns the path of the program `name` in `RAVELIN_BIN`, or else in the build directory.
pub fn get_program_path(name: &str) -> PathBuf {
    let get_default = || env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    env::var_os("RAVELIN_BIN").map_or_else(get_default, PathBuf::from).join(name)
}

/// Returns the directory of real TPM captures, which `RAVELIN_EVIDENCE` can override. If it is
/// missing, reports a skip and returns `None`, or panics in CI.
pub fn get_evidence_directory() -> Option<PathBuf> {
    let get_default = || get_source_root().join("../shared/evidence");
    let directory = env::var_os("RAVELIN_EVIDENCE").map_or_else(get_default, PathBuf::from);
    if directory.is_dir() {
        return Some(directory);
    }
    assert!(env::var_os("CI").is_none(), "CI needs the TPM captures in {}", directory.display());
    report_skip(&format!("no TPM captures in {}", directory.display()));
    None
}

/// Prints the reason why a test is skipped.
pub fn report_skip(reason: &str) {
    // Bypasses `eprintln!`, because the harness captures the output of a passing test.
    let message = format!("skipped: {reason}\n");
    std::io::Write::write_all(&mut std::io::stderr(), message.as_bytes()).unwrap();
}
