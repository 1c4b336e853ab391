//! strace injects a failure into each step of a sandbox's setup. The command must then not start,
//! and the error must name the step.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use ravelin_tests::machine::Machine;
use ravelin_tests::process::{CommandOutput, Process, RunningCommand, append_command};
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_workspaces};
use ravelin_tests::{get_iteration_count, wait_until};

/// The system calls that confine a process. `?` makes strace ignore one that this architecture
/// lacks.
const SETUP_SYSCALLS: &str = "?unshare,?setns,?mount,?umount2,?pivot_root,?open_tree,?move_mount,\
    ?mount_setattr,?fsopen,?fsconfig,?fsmount,?setgroups,?setresuid,?setresgid,?capset,?prctl,\
    ?seccomp,?landlock_create_ruleset,?landlock_add_rule,?landlock_restrict_self,?close_range,\
    ?setsid,?sethostname,?clone";

/// Prints what the command can observe of its confinement.
const PROBE_SCRIPT: &str = "echo started; exec 2>&-; set +e
    grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp:)' /proc/self/status; ls /proc/self/fd
    cat ../outside/key; echo > ../outside/new || echo > vendor/new || echo confined";
/// These need the broker. A deny would too, but it traces the command, which strace does already.
const FLAGS: &str = "--write . --read vendor";

fn record_confined_output(workspace: &Workspace) -> String {
    workspace.write("$TOP/outside/key", SECRET);
    workspace.mkdir("vendor");
    let confined = workspace.run(FLAGS, PROBE_SCRIPT);
    confined
        .assert_output_lacks(SECRET)
        .assert_that(confined.stdout.ends_with("confined\n"), "confinement");
    confined.stdout
}

/// strace detaches from the command at exec, so only Ravelin's system calls fail.
fn configure_strace(mut strace: Command, workspace: &Workspace, fault: Option<&str>) -> Command {
    strace.args(["-f", "-b", "execve", "-e", &format!("trace={SETUP_SYSCALLS}"), "-o"]);
    strace.arg(workspace.path("$TOP/reports/trace"));
    strace.args(fault.map(|fault| format!("--inject={fault}")));
    strace
}

/// Returns a fault injection for each system call in the last trace. strace counts occurrences per
/// process.
fn list_faults(workspace: &Workspace) -> BTreeSet<String> {
    let trace = workspace.read("$TOP/reports/trace");
    let mut uses = BTreeMap::new();
    let syscalls = trace.lines().filter_map(|line| line.split_once('(')?.0.split_once(' '));
    let syscalls = syscalls
        .map(|(pid, syscall)| (pid, syscall.trim()))
        .filter(|syscall| !syscall.1.contains(' '));
    let numbered = syscalls
        .map(|syscall| (syscall.1, *uses.entry(syscall).and_modify(|n| *n += 1).or_insert(1)));
    let sampled = numbered.filter(|(_, nth)| *nth <= 6 || nth % get_iteration_count(4, 1) == 0);
    sampled.map(|(syscall, nth)| format!("{syscall}:error=EIO:when={nth}")).collect()
}

/// Asserts that the run was either rejected or fully confined. Returns whether it was rejected.
#[track_caller]
fn check_rejected_or_confined(output: &CommandOutput, confined: &str, fault: &str) -> bool {
    // The broker's thread starts only at the command's first intercepted system call.
    let has_started = !output.stdout.is_empty() && !output.stderr.contains("cannot supervise");
    let is_named = ["cannot ", "no Landlock"].iter().any(|message| output.stderr.contains(message))
        || fault.starts_with("close_range:");
    let is_rejected =
        output.code == 125 && is_named && !has_started && confined.starts_with(&output.stdout);
    let expected = format!("after {fault}, a rejection that names the step, or else\n{confined}");
    output.assert_that(is_rejected || output.stdout == confined, expected);
    is_rejected
}

#[test]
fn failed_step_on_a_direct_backend_starts_no_command() {
    for workspace in create_workspaces(&[Backend::Userns, Backend::Landlock]) {
        let confined = record_confined_output(&workspace);
        let run = |fault| {
            let mut strace = configure_strace(workspace.command("strace"), &workspace, fault);
            CommandOutput::capture(
                append_command(&mut strace, &workspace.sandbox_command(FLAGS)).args([
                    "sh",
                    "-ec",
                    PROBE_SCRIPT,
                ]),
            )
        };
        run(None).assert_stdout_eq(confined.trim_end());
        let faults = list_faults(&workspace);
        let rejected = faults
            .iter()
            .filter(|fault| check_rejected_or_confined(&run(Some(fault)), &confined, fault));
        assert!(rejected.count() > faults.len() / 2, "{faults:?}");
        workspace.wait_until_no_processes();
    }
}

#[test]
fn failed_step_in_the_helper_starts_no_command_and_the_next_request_works() {
    let machine = Machine::start("");
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    let confined = record_confined_output(&workspace);
    let helper = Process(machine.helper_pid());
    let traced = |fault: Option<&str>| {
        let mut strace = configure_strace(Command::new("strace"), &workspace, fault);
        let strace =
            RunningCommand::start(strace.arg(format!("--attach={}", helper.0.as_raw_pid())));
        wait_until("strace is attached", || helper.read_status_field("TracerPid") != "0");
        // Pre-forked workers are used first.
        let runs: Vec<_> = (0..4).map(|_| workspace.run(FLAGS, PROBE_SCRIPT)).collect();
        // On a graceful detach, strace can wait for a process that is itself waiting for a traced
        // child.
        strace.process().send_signal(rustix::process::Signal::KILL);
        strace.finish();
        runs
    };
    traced(None);
    let faults = list_faults(&workspace);
    let mut rejection_count = 0;
    for fault in &faults {
        let runs = traced(Some(fault));
        rejection_count += usize::from(
            runs.iter()
                .filter(|output| check_rejected_or_confined(output, &confined, fault))
                .count()
                > 0,
        );
    }
    assert!(rejection_count > faults.len() / 2, "{rejection_count} of {faults:?}");
    wait_until("the helper serves requests again", || {
        workspace.run(FLAGS, PROBE_SCRIPT).stdout == confined
    });
}
