//! `explain` and a real run agree, on random rules and paths.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace, create_workspace_per_backend};
use ravelin_tests::{CALLER, get_iteration_count};

const FILES: [&str; 9] = [
    "$TOP/work/a/file",
    "$TOP/work/a/.env",
    "$TOP/work/a/b/key.pem",
    "$TOP/work/a/b/c/file",
    "$TOP/work/d/file",
    "$TOP/outside/file",
    "$TOP/outside/e/.env",
    "$TOP/home/file",
    "$TOP/home/f/file",
];
const SYMLINKS: [(&str, &str); 4] = [
    ("$TOP/work/d/inside", "../a/b"),
    ("$TOP/work/d/escape", "$TOP/outside/file"),
    ("$TOP/outside/alias", "$TOP/work/a"),
    ("$TOP/home/shortcut", "$TOP/work/d/file"),
];
const INDIRECT_PATHS: [&str; 7] = [
    "$TOP/work/d/inside/key.pem",
    "$TOP/work/d/inside/c/file",
    "$TOP/work/d/escape",
    "$TOP/outside/alias/file",
    "$TOP/outside/alias/.env",
    "$TOP/home/shortcut",
    "$TOP/outside/e/../../work/a/file",
];
const SYSTEM_FILES: [&str; 5] = [
    "/proc/cpuinfo",
    "/etc/passwd",
    "/bin/sh",
    "/sys/kernel/uevent_seqnum",
    "/var/lib/dpkg/status",
];
const GRANTABLE_PATHS: [&str; 12] = [
    "$TOP",
    "$TOP/work",
    "$TOP/work/a",
    "$TOP/work/a/b",
    "$TOP/work/a/b/c",
    "$TOP/work/a/file",
    "$TOP/work/d",
    "$TOP/outside",
    "$TOP/outside/alias",
    "$TOP/home",
    "$TOP/home/f",
    "/",
];
const DENIES: [&str; 7] =
    [".env", "*.pem", "b", "inside", "$TOP/outside/alias/b", "$TOP/work/*/file", "/etc/passwd"];

fn generate_flags(random: &mut fastrand::Rng) -> String {
    let mut flags = String::from("--cwd /");
    for _ in 0..random.usize(1..5) {
        let flag = if random.bool() { "--read" } else { "--write" };
        flags += &format!(" {flag} {}", random.choice(GRANTABLE_PATHS).unwrap());
    }
    for _ in 0..random.usize(..3) {
        flags += &format!(" --deny {}", random.choice(DENIES).unwrap());
    }
    flags
}

/// Returns whether `explain` allows reading and writing `path`, or `None` if it rejects `flags`.
fn explain_access(workspace: &Workspace, flags: &str, path: &str) -> Option<[bool; 2]> {
    let arguments = format!("explain --via {} {flags} {path}", workspace.backend.name());
    let output = CommandOutput::capture(&mut workspace.ravelin_command(&arguments));
    (!output.stdout.is_empty())
        .then(|| ["read: allowed", "write: allowed"].map(|line| output.stdout.contains(line)))
}

/// Compares one set of `flags` on every path. Returns how many accesses were allowed and denied.
fn compare_access(workspace: &Workspace, flags: &str) -> [usize; 2] {
    FILES.iter().for_each(|path| workspace.write(path, "host\n"));
    let own_paths = FILES.iter().chain(&INDIRECT_PATHS);
    let mut script = String::from("set +e\n");
    for (index, path) in own_paths.clone().enumerate() {
        script += &format!(
            "grep -q host {path} && echo 'read {index}.'; (echo 'write {index}.' >>{path})\n"
        );
    }
    for path in SYSTEM_FILES {
        script += &format!("head -c 1 {path} >/dev/null && echo 'read {path}.'\n");
    }
    let output = workspace.run(flags, &(script + "true"));
    if output.report["outcome"] == "refused" {
        output.assert_that(
            explain_access(workspace, flags, FILES[0]).is_none(),
            "explain to reject these flags too",
        );
        return [0, 0];
    }
    let written: String = FILES.iter().map(|path| workspace.read(path)).collect();
    let mut counts = [0, 0];
    for (index, path) in own_paths.enumerate() {
        let actual = [
            output.stdout.contains(&format!("read {index}.")),
            written.contains(&format!("write {index}.")),
        ];
        let explained = explain_access(workspace, flags, path);
        output.assert_that(
            explained == Some(actual),
            format_args!("[read, write] = {explained:?} for {path}, not {actual:?}"),
        );
        actual.iter().for_each(|is_allowed| counts[usize::from(!is_allowed)] += 1);
    }
    for path in SYSTEM_FILES.iter().filter(|path| std::path::Path::new(path).exists()) {
        let is_readable = output.stdout.contains(&format!("read {path}."));
        let explained = explain_access(workspace, flags, path).map(|[read, _]| read);
        output.assert_that(
            explained == Some(is_readable),
            format_args!("read = {explained:?} for {path}"),
        );
    }
    counts
}

#[test]
fn explain_agrees_with_a_run_on_random_rules_and_paths() {
    let under_tmp = Workspace::new_in("/tmp", Backend::Userns, CALLER);
    for (seed, workspace) in (1..).zip(create_workspace_per_backend().chain([under_tmp])) {
        FILES.iter().for_each(|path| workspace.write(path, ""));
        for (path, target) in SYMLINKS {
            std::os::unix::fs::symlink(workspace.expand(target), workspace.path(path)).unwrap();
        }
        let mut random = fastrand::Rng::with_seed(seed);
        let rounds = (0..get_iteration_count(10, 500))
            .map(|_| compare_access(&workspace, &generate_flags(&mut random)));
        let totals =
            rounds.fold([0, 0], |totals, counts| [totals[0] + counts[0], totals[1] + counts[1]]);
        assert!(
            totals.iter().all(|count| *count > 30),
            "{totals:?} accesses were allowed and denied"
        );
    }
}

#[test]
fn explain_rejects_a_network_rule_that_the_backend_cannot_enforce() {
    let workspace = Workspace::new(Backend::Landlock);
    let mut explain =
        workspace.ravelin_command("explain --via landlock --net example.com example.com");
    CommandOutput::capture(&mut explain).assert_rejected("--via userns");
    workspace.run("--net example.com", "true").assert_rejected("--via userns");
}
