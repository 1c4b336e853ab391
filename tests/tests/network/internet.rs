//! A simulated internet and a dev machine, in private network and mount namespaces. `internet.sh`
//! sets it up, and `servers.mjs` implements its servers.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use ravelin_tests::machine::run_checked;
use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{
    Backend, Workspace, create_namespaced_workspaces, get_shared_machine,
};
use ravelin_tests::{get_source_root, namespaces};
use rustix::thread::move_into_link_name_space;

/// The value of the secret `TOKEN`, which api.test requires.
pub const VALUE: &str = "dummy/token+0123456789";

struct Internet {
    namespaces: [File; 2],
    _servers: Mutex<RunningCommand>,
}

static INTERNET: LazyLock<Internet> = LazyLock::new(|| {
    namespaces::unshare_system_directories();
    namespaces::unshare_network();
    let suite_directory = get_source_root().join("tests/tests/network");
    let toolchain = Path::new(env!("CARGO")).ancestors().nth(2).unwrap();
    run_checked(
        Command::new("sh").arg("-e").arg(suite_directory.join("internet.sh")).arg(toolchain),
    );
    let mut node = Command::new("node");
    let mut servers = RunningCommand::start(
        node.arg(suite_directory.join("servers.mjs")).arg(VALUE).current_dir("/run/internet"),
    );
    servers.expect_line("listening");

    let machine = get_shared_machine();
    machine.install(&build_network_policy(2, "'any', '10.0.0.0/8', 'localhost'"));
    machine.reload();
    for name in ["TOKEN", "IMPOSTOR", "BUILTIN", "LOCAL"] {
        assert!(machine.add_secret(name, VALUE.as_bytes()).status.success());
    }
    let open = |name| File::open(format!("/proc/thread-self/ns/{name}")).unwrap();
    Internet { namespaces: ["mnt", "net"].map(open), _servers: servers.into() }
});

/// Returns a policy whose allowed network rules are the TOML list items `net`.
pub fn build_network_policy(serial: u64, net: &str) -> String {
    let private = "header = 'Authorization', roots = '/run/internet/private-ca.pem'";
    let allows = format!(
        "read = ['/']
        write = ['/']
        images = ['/']
        root = true
        net = [{net}]
        publish = [3000, 3001, 3002, 3003, 3004, 3005, 3006, 3007, 8080]
        secrets.TOKEN = {{ host = 'api.test', {private} }}
        secrets.UNSEALED = {{ host = 'api.test', {private} }}
        secrets.IMPOSTOR = {{ host = 'impostor.test', {private} }}
        secrets.LOCAL = {{ host = 'localhost:443', {private} }}
        secrets.BUILTIN = {{ host = 'builtin.test', header = 'Authorization' }}"
    );
    ravelin_tests::build_policy(serial, &allows)
}

/// Moves this thread, and its future children, into the simulated internet.
pub fn enter_test_network() {
    namespaces::unshare_fs_attributes();
    for namespace in &INTERNET.namespaces {
        move_into_link_name_space(namespace.as_fd(), None).unwrap();
    }
}

/// Enters the test network, and creates a workspace for each backend that supports hostname rules.
pub fn create_network_workspaces() -> impl Iterator<Item = Workspace> {
    enter_test_network();
    create_namespaced_workspaces()
}

/// Enters the test network, and creates a workspace for the helper backend.
pub fn create_helper_workspace() -> Workspace {
    enter_test_network();
    Workspace::new(Backend::Helper)
}

/// Returns the lines of the servers' log that contain `pattern`.
pub fn find_log_lines(pattern: &str) -> Vec<String> {
    let log = fs::read_to_string("/run/internet/log").unwrap_or_default();
    log.lines().filter(|line| line.contains(pattern)).map(|line| line.trim_end().into()).collect()
}

pub trait DenialAssertions {
    /// Asserts that the report has a denial of `operation` on `host`, with `pattern` in its rule or
    /// hint.
    fn assert_denial(&self, operation: &str, host: &str, pattern: &str) -> &Self;
}

impl DenialAssertions for CommandOutput {
    #[track_caller]
    fn assert_denial(&self, operation: &str, host: &str, pattern: &str) -> &Self {
        let found = self.report["denials"].as_array().into_iter().flatten().any(|denial| {
            denial["operation"] == operation
                && denial["path"] == host
                && format!("{} {}", denial["rule"], denial["remedy"]).contains(pattern)
        });
        self.assert_that(found, format_args!("a denial of {operation} {host}, with {pattern:?}"))
    }
}
