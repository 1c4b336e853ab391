//! `ravelin-tpm` alone links libtss2, and has no privileges while it handles untrusted data.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use ravelin_tests::machine::{Machine, run_checked};
use ravelin_tests::{get_program_path, wait_until};
use rustix::fs::{FlockOperation, flock};

fn list_children(pid: u32) -> Vec<u32> {
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    children.unwrap_or_default().split_whitespace().map(|child| child.parse().unwrap()).collect()
}

fn read_status_field(pid: u32, key: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(Vec::from_iter(value.split_whitespace()).join(" "))
}

/// Waits for a `ravelin-tpm` among `list_candidates` to have dropped root and added a filter.
fn wait_for_tpm_process(list_candidates: impl Fn() -> Vec<u32>) -> u32 {
    let inherited_filters = read_status_field(std::process::id(), "Seccomp_filters");
    let mut tpm_pid = None;
    wait_until("ravelin-tpm has installed its seccomp filter", || {
        tpm_pid = list_candidates().into_iter().find(|pid| {
            read_status_field(*pid, "Name").as_deref() == Some("ravelin-tpm")
                && read_status_field(*pid, "Seccomp_filters") != inherited_filters
        });
        tpm_pid.is_some()
    });
    tpm_pid.unwrap()
}

fn assert_unprivileged(pid: u32) {
    let get_field = |key| read_status_field(pid, key).unwrap();
    for key in ["Uid", "Gid"] {
        assert_eq!(get_field(key), "65531 65531 65531 65531", "{key}");
    }
    for key in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert_eq!(get_field(key), "0000000000000000", "{key}");
    }
    for (key, expected) in [("Groups", ""), ("NoNewPrivs", "1"), ("Seccomp", "2"), ("Threads", "1")]
    {
        assert_eq!(get_field(key), expected, "{key}");
    }
    // The files of a process that is not dumpable belong to root.
    assert_eq!(fs::metadata(format!("/proc/{pid}/mem")).unwrap().uid(), 0);
    assert_eq!(fs::read(format!("/proc/{pid}/environ")).unwrap(), b"TSS2_LOG=all+none\0");
}

fn has_libtss2_mapped(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("libtss2")
}

#[test]
fn only_ravelin_tpm_links_libtss2() {
    for program in ["ravelin", "ravelin-egress", "ravelin-helper", "ravelin-tpm"] {
        let section =
            run_checked(Command::new("readelf").arg("--dynamic").arg(get_program_path(program)));
        let links_libtss2 = String::from_utf8(section).unwrap().contains("libtss2");
        assert_eq!(links_libtss2, program == "ravelin-tpm", "{program}");
    }
}

#[test]
fn decision_is_made_without_privileges() {
    let machine = Machine::start("");
    let helper_pid = machine.helper_pid().as_raw_pid() as u32;
    let tpm_lock = File::open(machine.directory().join("tpm")).unwrap();
    flock(&tpm_lock, FlockOperation::LockExclusive).unwrap();
    machine.reload();
    let tpm_pid = wait_for_tpm_process(|| {
        list_children(helper_pid).into_iter().flat_map(list_children).collect()
    });
    assert_unprivileged(tpm_pid);
    assert!(has_libtss2_mapped(tpm_pid));
    assert!(!has_libtss2_mapped(helper_pid));
    flock(&tpm_lock, FlockOperation::Unlock).unwrap();
    machine.query_trust().unwrap();
}

#[test]
fn secret_is_read_without_privileges_and_stored_for_root_only() {
    let machine = Machine::start("");
    let mut command = machine.helper_command();
    // Neither variable may select another program.
    command.env("PATH", "/nonexistent").env("RAVELIN_BIN", "/nonexistent");
    command.args(["secret", "add", "TOKEN"]).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut child = command.spawn().unwrap();
    assert_unprivileged(wait_for_tpm_process(|| list_children(child.id())));
    child.stdin.take().unwrap().write_all(b"dummy-4f1d-value").unwrap();
    assert!(child.wait().unwrap().success());
    let vault = fs::metadata(machine.directory().join("state/secrets")).unwrap();
    assert_eq!((vault.uid(), vault.mode() & 0o777), (0, 0o600));
}

#[test]
fn tpm_process_exits_with_its_monitor() {
    let machine = Machine::start("");
    let mut child = machine
        .helper_command()
        .args(["secret", "add", "TOKEN"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let _open_stdin = child.stdin.take();
    let tpm_pid = wait_for_tpm_process(|| list_children(child.id()));
    child.kill().unwrap();
    child.wait().unwrap();
    wait_until("ravelin-tpm has exited", || {
        read_status_field(tpm_pid, "State").is_none_or(|state| state.starts_with('Z'))
    });
}

/// Runs `survey` under strace with `options`, and returns the trace.
fn trace_survey(machine: &Machine, options: &[&str]) -> String {
    let trace_path = machine.directory().join("trace");
    let helper = machine.helper_command();
    let mut strace = Command::new("strace");
    strace.args(["-f", "-e", "trace=landlock_create_ruleset,landlock_restrict_self,seccomp,flock"]);
    strace.args(options).arg("-o").arg(&trace_path);
    let survey =
        run_checked(strace.arg(helper.get_program()).args(helper.get_args()).arg("survey"));
    assert!(survey.starts_with(b"RVATTEST"));
    fs::read_to_string(trace_path).unwrap()
}

#[test]
fn landlock_and_seccomp_precede_the_job_and_only_landlock_is_optional() {
    let machine = Machine::start("");
    let find_success = |trace: &str, syscall: &str| {
        trace.lines().position(|line| line.contains(syscall) && line.ends_with("= 0"))
    };
    let trace = trace_survey(&machine, &[]);
    let positions =
        ["landlock_restrict_self", "seccomp", "flock"].map(|syscall| find_success(&trace, syscall));
    assert!(positions[0].is_some() && positions.is_sorted(), "{trace}");

    let trace = trace_survey(&machine, &["--inject=landlock_create_ruleset:error=ENOSYS"]);
    assert_eq!(find_success(&trace, "landlock_restrict_self"), None, "{trace}");
    assert!(find_success(&trace, "seccomp").is_some(), "{trace}");
}

#[test]
fn installed_layout_is_found_and_a_missing_program_is_named() {
    let machine = Machine::start("");
    let prefix = tempfile::tempdir().unwrap();
    let install_program = |directory: &str, program: &str| {
        let mut install = Command::new("install");
        run_checked(
            install
                .arg("-D")
                .arg(get_program_path(program))
                .arg(prefix.path().join(directory).join(program)),
        );
    };
    install_program("sbin", "ravelin-helper");
    let mut list = Command::new(prefix.path().join("sbin/ravelin-helper"));
    list.arg("--dev").arg(machine.directory()).args(["secret", "list"]);
    let stderr = String::from_utf8(list.output().unwrap().stderr).unwrap();
    assert!(stderr.contains("libexec/ravelin-tpm: No such file"), "{stderr}");
    install_program("libexec", "ravelin-tpm");
    assert_eq!(run_checked(&mut list), b"");
}
