//! Each of CPython's OS-level tests has the same outcome in a sandbox as on the host.

use std::collections::BTreeSet;
use std::process::Stdio;

use ravelin_tests::machine::run_checked;
use ravelin_tests::namespaces;
use ravelin_tests::workspace::{Backend, SECRET, Workspace};
use serde_json::{Map, Value};

use crate::configuration::{Configuration, list_configurations};
use crate::{assert_no_differences, is_full_run};

/// Maps the name of a test case to its `outcome` and `detail`.
type Outcomes = Map<String, Value>;

/// The cases whose outcome differs from the host's on a backend. A listed case that does not differ
/// fails the suite, so that the list stays exact.
const KNOWN_DIFFERENCES: &[(Backend, &str)] = &[
    // Landlock cannot let the root directory be listed without every directory below it.
    (Backend::Landlock, "test.test_os.Pep383Tests.test_listdir"),
];

/// Runs the tests `names` in a new git repository, in the sandbox `configuration`, or unsandboxed
/// if that is `None`.
fn run_tests(names: &[String], configuration: Option<Configuration>) -> Outcomes {
    let backend = configuration.map_or(Backend::Userns, |configuration| configuration.backend);
    let workspace = Workspace::new(backend);
    workspace.write("runner.py", include_str!("cpython_runner.py"));
    workspace.write(".env", SECRET);
    workspace.run_unsandboxed("git init -q; mkdir tmp").assert_success();
    let mut command = match configuration {
        None => workspace.command("env"),
        Some(configuration) => {
            // That backend has no private loopback. The host's is this test's own namespace.
            let network = if backend == Backend::Landlock { "--net host" } else { "" };
            let mut command =
                workspace.sandbox_command(&format!("{network} {}", configuration.get_flags()));
            command.arg("env");
            command
        }
    };
    // Temporary files go to the workspace, where the deny applies.
    command.args([&workspace.expand("TMPDIR=$TOP/work/tmp"), "LANG=C.UTF-8"]);
    command.args(["timeout", "900", "python3", "-B", "runner.py", "outcomes.json"]).args(names);
    run_checked(command.stdin(Stdio::null()));
    let outcomes = match configuration.filter(|configuration| configuration.has_overlay) {
        Some(configuration) => {
            workspace.run(&configuration.get_flags(), "cat outcomes.json").stdout
        }
        None => workspace.read("outcomes.json"),
    };
    serde_json::from_str(&outcomes).unwrap()
}

/// Lists the cases that differ on `backend` and are not in [`KNOWN_DIFFERENCES`], or the reverse.
fn list_unexpected_cases(backend: Backend, expected: &Outcomes, actual: &Outcomes) -> Vec<String> {
    let get_outcome =
        |outcomes: &Outcomes, name: &str| Some(outcomes.get(name)?["outcome"].clone());
    let names: BTreeSet<_> = expected.keys().chain(actual.keys()).collect();
    names
        .into_iter()
        .filter(|name| {
            let differs = get_outcome(expected, name) != get_outcome(actual, name);
            differs != KNOWN_DIFFERENCES.contains(&(backend, name.as_str()))
        })
        .cloned()
        .collect()
}

/// Compares the outcomes of `modules` in each configuration with the host's.
fn compare_modules(modules: &[&str]) {
    namespaces::unshare_network();
    let names: Vec<_> = modules.iter().map(|module| format!("test.{module}")).collect();
    let expected = run_tests(&names, None);
    for module in &names {
        let has_passed = |(name, case): (&String, &Value)| {
            name.starts_with(module) && case["outcome"] == "passed"
        };
        assert!(
            expected.iter().any(has_passed),
            "no case of {module} passed: is CPython's test suite installed?"
        );
    }
    let mut differences = Vec::new();
    for configuration in list_configurations(0) {
        let actual = run_tests(&names, Some(configuration));
        for name in list_unexpected_cases(configuration.backend, &expected, &actual) {
            let [host, sandbox] =
                [&expected, &actual].map(|outcomes| outcomes.get(&name).unwrap_or(&Value::Null));
            differences
                .push(format!("{name} on {configuration}:\n  host: {host}\n  sandbox: {sandbox}"));
        }
    }
    println!("{modules:?}: {} cases", expected.len());
    assert_no_differences(&differences);
}

/// Like [`compare_modules`], for modules that are too slow for the quick part.
fn compare_slow_modules(modules: &[&str]) {
    if is_full_run() {
        compare_modules(modules);
    } else {
        ravelin_tests::report_skip(&format!("{modules:?} run only with RAVELIN_SOAK"));
    }
}

#[test]
fn file_tests_match_the_host() {
    compare_modules(&[
        "test_fcntl",
        "test_fileio",
        "test_glob",
        "test_pathlib",
        "test_posixpath",
        "test_shutil",
        "test_stat",
        "test_tempfile",
    ]);
}

#[test]
fn system_call_tests_match_the_host() {
    compare_slow_modules(&[
        "test_os",
        "test_posix",
        "test_mmap",
        "test_pty",
        "test_resource",
        "test_select",
        "test_epoll",
    ]);
}

#[test]
fn subprocess_tests_match_the_host() {
    compare_slow_modules(&["test_subprocess"]);
}

#[test]
fn signal_tests_match_the_host() {
    compare_slow_modules(&["test_signal"]);
}

#[test]
fn socket_tests_match_the_host() {
    compare_slow_modules(&["test_socket"]);
}
