//! Debuggers under a deny, and other users of the kernel features that the broker needs.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, create_workspace_per_backend, create_workspaces};

use crate::emulation::assert_same_output_as_unsandboxed;

#[test]
fn strace_needs_the_flag_that_its_denial_names_and_stays_under_the_deny() {
    for workspace in create_workspace_per_backend() {
        workspace.write(".env", SECRET);
        workspace
            .run("--deny .env", "strace -o trace true")
            .assert_failure()
            .assert_stderr_contains("--allow-debugging would allow it");
        let script = "strace -f -o trace sh -c 'cat .env || true'; grep -c 'env.*EACCES' trace";
        workspace.run("--deny .env --allow-debugging", script).assert_stdout_eq("1");
    }
}

#[test]
fn debugger_reaches_its_child_and_not_the_supervisor() {
    let program = "import ctypes, os, time
libc = ctypes.CDLL(None)
child = os.fork()
if not child: time.sleep(600)
for process_id in child, os.getppid():
    print(libc.ptrace(0x4206, process_id, 0, 0), libc.open(b'/proc/%d/mem' % process_id, 0) > 0)";
    for workspace in create_workspace_per_backend() {
        workspace
            .run_python("--deny .env --allow-debugging", program)
            .assert_stdout_eq("0 True\n-1 False");
    }
}

#[test]
fn perf_reaches_the_kernel_only_with_the_flag_on_a_direct_backend() {
    for workspace in create_workspace_per_backend() {
        workspace.install(crate::PROBE, "probe");
        let script = format!("./probe call {} 0 0 0 0 0", libc::SYS_perf_event_open);
        let blocked = libc::ENOSYS.to_string();
        let native = workspace.run_unsandboxed(&script).stdout.trim().to_owned();
        workspace.run("", &script).assert_stdout_eq(&blocked);
        let expected = if workspace.backend == Backend::Helper { blocked } else { native };
        workspace.run("--allow-debugging", &script).assert_stdout_eq(&expected);
    }
}

#[test]
fn dumpable_flag_is_inherited_reset_by_exec_and_restricts_proc() {
    assert_same_output_as_unsandboxed(
        "import ctypes
libc = ctypes.CDLL(None)
print(libc.prctl(4, 2, 0, 0, 0), libc.prctl(4, 0, 0, 0, 0), libc.prctl(3), flush=True)
if not fork():
    print(libc.prctl(3), libc.open(b'/proc/%d/environ' % getppid(), 0), flush=True)
    execvp('python3', ['python3', '-c', 'import ctypes; print(ctypes.CDLL(None).prctl(3))'])
wait(); print(libc.prctl(4, 1, 0, 0, 0), libc.prctl(3))",
    );
}

#[test]
fn dumpable_flag_without_a_deny_stops_ptrace_and_is_reported_as_incomplete() {
    let program = "import ctypes, os
libc = ctypes.CDLL(None)
print(libc.prctl(4, 0, 0, 0, 0), libc.prctl(3), flush=True)
if not os.fork(): print(libc.ptrace(0x4206, os.getppid(), 0, 0))
else: os.wait()";
    for workspace in create_workspaces(&[Backend::Landlock]) {
        let output = workspace.run_python("", program);
        output.assert_stdout_eq("0 0\n-1");
        output.assert_that(
            output.report["denials"][0]["path"] == "prctl(PR_SET_DUMPABLE)",
            "a denial",
        );
    }
}

#[test]
fn inherited_seccomp_listener_is_named_by_run_and_doctor() {
    let wrapper = format!(
        "import ctypes, os, struct, sys
libc = ctypes.CDLL(None); libc.prctl(38, 1, 0, 0, 0)
allow = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7fff0000))
assert libc.syscall({}, 1, 8, struct.pack('HP', 1, ctypes.addressof(allow))) > 0
sys.exit(os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:]))",
        libc::SYS_seccomp
    );
    for workspace in create_workspaces(&[Backend::Userns, Backend::Landlock]) {
        workspace.write("$TOP/outside/wrapper.py", &wrapper);
        let workspace = workspace.with_wrapper("python3 $TOP/outside/wrapper.py");
        workspace
            .run("--deny .env", "true")
            .assert_exit_code(125)
            .assert_stderr_contains("has inherited one");
        workspace.run("--best-effort", "echo ran").assert_stdout_eq("ran");
        let mut doctor = workspace.command("python3");
        doctor.arg(workspace.path("$TOP/outside/wrapper.py"));
        let output = CommandOutput::capture(
            doctor.arg(ravelin_tests::get_program_path("ravelin")).arg("doctor"),
        );
        output.assert_that(output.stdout.contains("inherited a seccomp listener"), "the listener");
    }
}
