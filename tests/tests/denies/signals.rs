//! A signal has the same effect on a system call under the broker as on the host.

use ravelin_tests::workspace::{Backend, create_workspace_per_backend, create_workspaces};

use crate::emulation::assert_same_output_as_unsandboxed;

/// Invokes the `calls` that are defined before it through ctypes, which does not retry, while a
/// timer and exiting children send signals whose handlers lack `SA_RESTART`.
const RUN_UNDER_SIGNALS: &str = "
signal_count = 0
def count_signal(*_):
    global signal_count
    signal_count += 1
for number in signal.SIGALRM, signal.SIGCHLD: signal.signal(number, count_signal)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
errors = []
for index in range(round_count):
    if index % 500 == 0 and not os.fork(): os._exit(0)
    errors += [ctypes.get_errno() for call in calls if call() < 0]
signal.setitimer(signal.ITIMER_REAL, 0)
print(errors[:10], signal_count > 10)";
const IMPORTS: &str = "import ctypes, os, signal\nlibc = ctypes.CDLL(None, use_errno=True)";

#[test]
fn signal_storm_interrupts_none_of_100_000_file_calls() {
    let calls = "round_count = 20_000
def create_file():
    fd = libc.open(b'new', os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    return fd if fd < 0 else libc.close(fd)
calls = [create_file, lambda: libc.chmod(b'new', 0o644), lambda: libc.rename(b'new', b'old'),
    lambda: libc.utimes(b'old', None), lambda: libc.unlink(b'old')]";
    for workspace in create_workspace_per_backend() {
        let program = format!("{IMPORTS}\n{calls}{RUN_UNDER_SIGNALS}");
        workspace.run_python("--deny .env", &program).assert_stdout_eq("[] True");
    }
}

#[test]
fn signal_interrupts_no_attribute_change_on_landlock() {
    let calls = "round_count = 10_000\ncalls = [lambda: libc.chmod(b'.', 0o755)]";
    for workspace in create_workspaces(&[Backend::Landlock]) {
        let program = format!("{IMPORTS}\n{calls}{RUN_UNDER_SIGNALS}");
        workspace.run_python("", &program).assert_stdout_eq("[] True");
    }
}

#[test]
fn exiting_children_leave_no_glob_unexpanded() {
    for workspace in create_workspace_per_backend() {
        workspace.write("g/file", "");
        let script = "for i in $(seq 500); do true & echo g/*; done | sort -u; wait";
        workspace.run("--deny .env", script).assert_stdout_eq("g/file");
    }
}

#[test]
fn blocking_open_follows_sa_restart_in_a_multithreaded_process() {
    assert_same_output_as_unsandboxed(
        "import ctypes, subprocess
libc = ctypes.CDLL(None, use_errno=True)
threading.Thread(target=time.sleep, args=[600], daemon=True).start()
mkfifo('pipe'); signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 0.05, 0.05)
print(libc.open(b'pipe', O_RDONLY), ctypes.get_errno())
signal.siginterrupt(signal.SIGALRM, False)
subprocess.Popen('sleep 0.3; exec 3<>pipe; sleep 1', shell=True)
print(libc.open(b'pipe', O_RDONLY) > 0); signal.setitimer(0, 0)",
    );
}

#[test]
fn ignored_signals_neither_interrupt_a_wait_nor_postpone_its_timeout() {
    assert_same_output_as_unsandboxed(
        "import ctypes, subprocess
libc = ctypes.CDLL(None, use_errno=True)
signal.signal(signal.SIGALRM, signal.SIG_IGN)
sender = subprocess.Popen(f'while kill -WINCH {getpid()}; do sleep 0.02; done', shell=True)
start_time = time.monotonic()
print(libc.epoll_wait(libc.epoll_create1(0), ctypes.create_string_buffer(16), 1, 300))
print(time.monotonic() - start_time >= 0.3)
mkfifo('pipe'); subprocess.Popen('sleep 0.2; : >pipe', shell=True)
print(libc.open(b'pipe', O_RDONLY) > 0); sender.kill()",
    );
}

#[test]
fn parent_observes_stop_continue_and_fatal_signal() {
    assert_same_output_as_unsandboxed(
        "child = fork()
if not child: time.sleep(600)
for number in signal.SIGSTOP, signal.SIGCONT, signal.SIGRTMIN:
    kill(child, number); print(waitpid(child, WUNTRACED | WCONTINUED)[1])",
    );
}

#[test]
fn debugger_replaces_the_supervisor_as_tracer_without_a_deny() {
    for workspace in create_workspace_per_backend() {
        workspace.mkdir("kept");
        let script = "strace -f -o trace sh -c 'mkdir new; true'; grep -c 'mkdir(.new.*= 0' trace";
        workspace.run("--write . --read kept", script).assert_stdout_eq("1");
        let program = "import ctypes; print(ctypes.CDLL(None).ptrace(0, 0, 0, 0))";
        workspace.run_python("--write . --read kept", program).assert_stdout_eq("0");
    }
}
