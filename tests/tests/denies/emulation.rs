//! The broker performs file system calls for the command. The results must match the kernel's.

use libc::{EBADF, EISDIR, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR};
use ravelin_tests::get_iteration_count;
use ravelin_tests::mounts::{run_as_root, with_private_mounts};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{
    Backend, Workspace, create_workspace_per_backend, create_workspaces,
};

use crate::PROBE;

const UNRELATED: &str = "--deny **/.env --deny $TOP/work/keys/id";

fn record_transcript(
    workspace: &Workspace,
    run: impl Fn(&str) -> CommandOutput,
    seed: usize,
) -> String {
    workspace
        .run_unsandboxed("chmod -R u+rwx calls || true; rm -rf calls; mkdir calls")
        .assert_success();
    run(&format!("cd calls; ../probe files {seed} 20")).assert_success().stdout.clone()
}

/// A system call that is invalid in two ways may return either errno, and the broker checks the
/// paths first.
fn is_alternative_errno(expected: &str, actual: &str) -> bool {
    let path_errors = [ENOENT, ENOTDIR, EISDIR, ELOOP, ENAMETOOLONG, EBADF];
    let error = |line: &str| line.rsplit_once(" = -")?.1.parse::<i32>().ok();
    error(expected).is_some() && error(actual).is_some_and(|error| path_errors.contains(&error))
}

#[track_caller]
fn assert_transcripts_match(expected: &str, actual: &str, context: &str) {
    let [expected, actual] =
        [expected, actual].map(|transcript| transcript.lines().collect::<Vec<_>>());
    assert!(expected.iter().filter(|line| line.ends_with(" = 0")).count() > 200);
    let differing: Vec<_> =
        (0..expected.len()).filter(|index| actual.get(*index) != expected.get(*index)).collect();
    for &index in &differing {
        let round = expected[..index].iter().rposition(|line| line.starts_with("seed")).unwrap();
        let history = expected[round..=index].join("\n");
        assert!(
            is_alternative_errno(expected[index], actual[index]),
            "{history}\nbut {context}:\n{}",
            actual[index]
        );
    }
    assert!(differing.len() < expected.len() / 50, "{} other errors {context}", differing.len());
}

#[test]
fn random_file_syscalls_match_the_kernels_results() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        for seed in (0..get_iteration_count(40, 2000)).step_by(20) {
            let expected =
                record_transcript(&workspace, |script| workspace.run_unsandboxed(script), seed);
            for flags in ["", "--write . --read probe", UNRELATED] {
                let actual =
                    record_transcript(&workspace, |script| workspace.run(flags, script), seed);
                assert_transcripts_match(
                    &expected,
                    &actual,
                    &format!("on {:?} with {flags:?}", workspace.backend),
                );
            }
        }
    }
}

/// Asserts that `program` prints the same output under a deny as without a sandbox.
#[track_caller]
pub fn assert_same_output_as_unsandboxed(program: &str) {
    for workspace in create_workspace_per_backend() {
        workspace.write(
            "$TOP/outside/program.py",
            &format!("from os import *\nimport signal, threading, time\n{program}"),
        );
        let unsandboxed = workspace
            .run_unsandboxed("mkdir unsandboxed; cd unsandboxed; python3 $TOP/outside/program.py");
        assert_ne!(unsandboxed.assert_success().stdout, "");
        let flags = format!("--write . --read $TOP/outside {UNRELATED}");
        workspace
            .run(&flags, "python3 $TOP/outside/program.py")
            .assert_stdout_eq(unsandboxed.stdout.trim_end());
    }
}

#[test]
fn blocking_opens_do_not_block_other_syscalls() {
    assert_same_output_as_unsandboxed(
        "def read_fifo(name): print(read(open(name, O_RDONLY), 9).decode(), end='', flush=True)
names = [f'pipe{n}' for n in range(100)]
for name in names: mkfifo(name); threading.Thread(target=read_fifo, args=[name]).start()
for name in reversed(names): write(open(name, O_WRONLY), b'x')",
    );
}

#[test]
fn signal_interrupts_a_blocking_open_and_leaves_no_reader() {
    assert_same_output_as_unsandboxed(
        "mkfifo('pipe')
signal.signal(signal.SIGALRM, signal.default_int_handler); signal.setitimer(0, 0.2)
try: open('pipe', O_RDONLY)
except KeyboardInterrupt: print('interrupted')
try: open('pipe', O_WRONLY | O_NONBLOCK)
except OSError as error: print(error)",
    );
}

#[test]
fn process_stops_and_continues_while_a_thread_blocks_in_open() {
    assert_same_output_as_unsandboxed(
        "import signal, threading, time
mkfifo('pipe')
child = fork()
if not child:
    reader = threading.Thread(target=lambda: write(1, read(open('pipe', O_RDONLY), 9)))
    reader.start(); time.sleep(0.2); kill(getpid(), signal.SIGSTOP); reader.join(); _exit(0)
status = waitpid(child, WUNTRACED)[1]; kill(child, signal.SIGCONT)
write(open('pipe', O_WRONLY), b'heard'); print(WIFSTOPPED(status), wait()[1])",
    );
}

#[test]
fn interrupted_syscall_is_restarted_or_has_no_effect() {
    assert_same_output_as_unsandboxed(
        "signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 0.001, 0.001)
def retry(call, *args):
    while True:
        try: return call(*args)
        except InterruptedError: assert interrupts
for interrupts in False, True:
    signal.siginterrupt(signal.SIGALRM, interrupts)
    for _ in range(200):
        close(retry(open, 'new', O_CREAT | O_EXCL)); retry(rename, 'new', 'old'); retry(unlink, 'old')
        retry(mkdir, 'd'); retry(rmdir, 'd')
signal.setitimer(0, 0)
print(open('.', O_RDONLY))",
    );
}

#[test]
fn concurrent_threads_and_processes_receive_the_correct_responses() {
    assert_same_output_as_unsandboxed(
        "def work(name):
    for _ in range(50):
        fd = open(name, O_CREAT | O_RDWR | O_EXCL)
        assert readlink(f'/proc/self/fd/{fd}') == path.abspath(name)
        close(fd); unlink(name)
    close(open(name, O_CREAT, 0o777))
for mask in 0o07, 0o22, 0o77:
    if not fork():
        umask(mask); mkdir(str(mask)); chdir(str(mask))
        threads = [threading.Thread(target=work, args=[str(n)]) for n in range(4)]
        for step in 'start', 'join': [getattr(thread, step)() for thread in threads]
        _exit(0)
for _ in range(3): wait()
print([stat(f'{mask}/{n}').st_mode for mask in (0o07, 0o22, 0o77) for n in range(4)])",
    );
}

#[test]
fn relative_path_is_resolved_from_the_current_location_of_its_directory() {
    assert_same_output_as_unsandboxed(
        "def show(**start):
    try: print(read(open('name', O_RDONLY, **start), 9))
    except OSError as error: print(error)
top = getcwd()
for name in 'ab': mkdir(name); write(open(f'{name}/name', O_CREAT | O_WRONLY), name.encode())
for name in 'ab': dup2(open(name, O_RDONLY), 50); show(dir_fd=50)
rename('b', 'c'); mkdir('b'); show(dir_fd=50)
dup2(pipe()[0], 50); show(dir_fd=50)
close(50); show(dir_fd=50)
for name in 'abc': chdir(f'{top}/{name}'); show()
rename('../c', '../d'); show()
for _ in range(40): thread = threading.Thread(target=show); thread.start(); thread.join()",
    );
}

#[test]
fn shebang_handling_matches_the_kernel() {
    assert_same_output_as_unsandboxed(
        "import subprocess
def attempt(name, line, mode=0o755):
    fd = open(name, O_CREAT | O_WRONLY, mode); write(fd, line.encode()); close(fd)
    try: print(subprocess.run([f'./{name}'], capture_output=True).stdout)
    except OSError as error: print(error)
attempt('0', '#!/bin/echo')
for n in range(1, 8): attempt(str(n), f'#!{n - 1} word')
mkfifo('pipe', 0o755)
lines = ['#!', '#! ', '#!pipe', '#!.', '#!missing', '#!/bin/echo\\r', '#!/bin/echo\\0x', '#!' + 'x' * 300]
for n, line in enumerate(lines): attempt(f'odd{n}', line + '\\n')
arguments = ['', ' ', ' a', '\\t a\\tb \\t', ' a\\r', ' a \\0b', ' \\0b', ' é', *(' ' + 'x' * n + ' y' for n in range(238, 248))]
for n, args in enumerate(arguments): attempt(f'ended{n}', f'#!/bin/echo{args}\\n'); attempt(f'cut{n}', f'#!/bin/echo{args}')
attempt('itself', '#!itself')
attempt('plain', '#!missing', 0o644)",
    );
}

#[test]
fn programs_start_with_any_arguments_by_any_name_and_from_any_thread() {
    assert_same_output_as_unsandboxed(
        "import ctypes, shutil, subprocess, threading
def forked(start):
    if not fork(): start(); _exit(1)
    print(wait()[1], flush=True)
def at(directory, name, *args):
    set_inheritable(directory, True)
    ctypes.CDLL(None).execveat(directory, name, (ctypes.c_char_p * 9)(*args), None, 0x1000)
def threaded(*args): thread = threading.Thread(target=execv, args=args); thread.start(); thread.join()
fd = open('script', O_CREAT | O_WRONLY, 0o755); write(fd, b'#!/bin/echo word'); close(fd)
for program in './script', '/bin/echo':
    for args in [], [''], [' a ', 'b'], ['x' * 255, 'y' * 256, 'z' * 9000, 'end'], list('abcdefghijklmnop'):
        forked(lambda: execv(program, ['name', *args]))
        forked(lambda: threaded(program, ['name', *args]))
forked(lambda: at(dup2(open('.', O_PATH), 50), b'script', b'name', b'a'))
forked(lambda: at(dup2(open('script', O_PATH), 50), b'', b'name', b'a'))
for name in './a\\nb', './a\\\\012b': print(subprocess.call([shutil.copy('/bin/true', name)]))
print(subprocess.check_output(['cat', '/proc/self/cmdline', '/proc/thread-self/cmdline']))",
    );
}

#[test]
fn deny_does_not_change_which_program_is_found() {
    for workspace in create_workspace_per_backend() {
        workspace.write("b/tool", "#!/bin/true\n");
        for (interpreter, status) in [("/missing", 127), ("a/tool", 126), ("/etc/passwd", 126)] {
            workspace.write("a/tool", &format!("#!{interpreter}\n"));
            workspace.run_unsandboxed("chmod +x a/tool b/tool").assert_success();
            for flags in ["", UNRELATED] {
                let mut run = workspace.sandbox_command(&format!("--env PATH=a:b {flags}"));
                CommandOutput::capture(run.arg("tool")).assert_exit_code(status);
            }
        }
    }
}

#[test]
fn many_processes_do_not_exhaust_a_low_descriptor_limit() {
    for workspace in create_workspaces(&[Backend::Userns, Backend::Landlock]) {
        let workspace = workspace.with_wrapper("prlimit --nofile=40");
        workspace.write("name", "x");
        workspace
            .run(UNRELATED, "for n in $(seq 80); do cat name; done")
            .assert_stdout_eq(&"x".repeat(80));
    }
}

#[test]
fn command_rlimits_apply_to_emulated_syscalls() {
    assert_same_output_as_unsandboxed(
        "import resource
def attempt(call, *args):
    try: call(*args)
    except OSError as error: print(error)
close(open('big', O_CREAT))
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
attempt(open, 'big', O_RDONLY)",
    );
}

#[test]
fn proc_self_refers_to_the_command() {
    assert_same_output_as_unsandboxed(
        "text = lambda name: read(open(name, O_RDONLY), 4096).decode()
symlink('/proc/self', 'me')
for name in '/proc/self', '/proc/thread-self', 'me', '/proc/self/../self', '/dev/fd/..', f'/proc/{getpid()}':
    print(text(name + '/stat').split()[0] == str(getpid()), text(name + '/comm'))
print('python' in text('/proc/self/maps'), 'PATH=' in text('/proc/self/environ'), bool(text('/proc/mounts')))
print(fstat(open('/proc/self/exe', O_RDONLY)).st_ino == stat('/usr/bin/python3').st_ino)
memory, (out, into) = memfd_create('x'), pipe()
write(memory, b'memory'); write(open(f'/dev/fd/{into}', O_WRONLY), b'pipe')
print(text(f'/proc/self/fd/{memory}'), text(f'/dev/fd/{out}'))",
    );
}

#[test]
fn reopening_a_descriptor_respects_the_file_mode() {
    assert_same_output_as_unsandboxed(
        "for mode in 0o200, 0o400:
    fd = open(str(mode), O_CREAT | O_RDWR, mode)
    for flags in O_RDONLY, O_RDONLY | O_CREAT, O_WRONLY, O_RDWR:
        try: print(close(open(f'/dev/fd/{fd}', flags)))
        except OSError as error: print(error.errno)",
    );
}

#[test]
fn deleted_directory_is_not_confused_with_a_similar_name() {
    assert_same_output_as_unsandboxed(
        "mkdir('gone'); mkdir('gone (deleted)'); chdir('gone'); rmdir('../gone')
try: mkdir('new')
except OSError as error: print(error)
print(listdir('../gone (deleted)'))",
    );
}

#[test]
fn parent_of_a_deleted_directory_is_still_resolved() {
    assert_same_output_as_unsandboxed(
        "close(open('kept', O_CREAT)); makedirs('gone/too'); top = getcwd(); chdir('gone/too')
rmdir(top + '/gone/too'); rmdir(top + '/gone')
for start in '.', '/proc/self/cwd':
    for name in '../../kept', '../kept', '..//./../', 'kept', '.', './/./', '..', '../.':
        for call in lambda at: close(open(at, O_RDONLY)), utime, mkdir:
            try: print(call(f'{start}/{name}'))
            except OSError as error: print(error)",
    );
}

#[test]
fn symlink_descriptor_is_not_followed() {
    assert_same_output_as_unsandboxed(
        "makedirs('real/inner'); symlink('real', 'link')
for fd in [open(name, O_PATH | O_NOFOLLOW) for name in ('link', 'real')]:
    for name in 'inner', '../real', '.':
        for start, directory in (f'/proc/self/fd/{fd}/', None), ('', fd):
            try: print(close(open(start + name, O_RDONLY, dir_fd=directory)))
            except OSError: print('refused')",
    );
}

#[test]
fn path_too_long_to_check_is_denied() {
    for workspace in create_workspace_per_backend() {
        let program = "import os
for _ in range(30): os.mkdir('n' * 200); os.chdir('n' * 200)
open('.env', 'w')";
        workspace
            .run_python("--deny .env", program)
            .assert_failure()
            .assert_stderr_contains("File name too long");
        workspace.run_unsandboxed("rm -r n*").assert_success();
        workspace.run_python("", program).assert_success();
    }
}

#[test]
fn programs_start_from_threads_descriptors_and_memory() {
    assert_same_output_as_unsandboxed(
        "def child(start):
    if not fork(): start(); time.sleep(60)
    print(wait()[1], flush=True)
memory = memfd_create('echo'); write(memory, read(open('/bin/echo', O_RDONLY), 1 << 20))
child(lambda: execve(memory, ['echo', 'memory'], {}))
child(lambda: execve(open('/bin/echo', O_RDONLY), ['echo', 'descriptor'], {}))
child(lambda: threading.Thread(target=execv, args=['/bin/echo', ['echo', 'thread']]).start())
child(lambda: execv('/proc/self/exe', ['python3', '-c', 'print(1)']))
print(waitpid(posix_spawnp('false', ['false'], {}), 0)[1])",
    );
}

#[test]
fn program_can_be_executed_immediately_after_it_is_written() {
    let program = r##"import os
text = open("/bin/true", "rb").read()
for number in range(300):
    name = f"made{number}"
    if os.fork() == 0:
        file = os.open(name, os.O_WRONLY | os.O_CREAT, 0o755)
        os.write(file, text)
        os.close(file)
        os.execv(name, [name])
    assert os.wait()[1] == 0"##;
    for workspace in create_workspace_per_backend() {
        workspace.mkdir("kept");
        workspace.run_python("--write . --read kept", program).assert_success();
    }
}

#[test]
fn lock_is_released_as_soon_as_its_file_is_closed() {
    let program = "import fcntl, os
open('lock', 'w').close()
for _ in range(5000):
    with open('lock', 'rb', buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
for number in range(3000):
    os.rename(f'lock{number or str()}', f'lock{number + 1}')
    with open(f'lock{number + 1}', 'rb', buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)";
    for workspace in create_workspace_per_backend() {
        workspace.run_python(UNRELATED, program).assert_success();
    }
}

#[test]
fn broker_process_is_inaccessible_through_a_granted_proc() {
    with_private_mounts(|_| {
        for workspace in create_workspaces(&[Backend::Landlock]) {
            workspace.mkdir("proc");
            run_as_root(&workspace.expand("mount -t proc proc $TOP/work/proc"));
            workspace.run(UNRELATED, "cat proc/uptime").assert_success();
            workspace
                .run(UNRELATED, "head -c0 proc/$PPID/maps || head -c0 proc/self/maps")
                .assert_failure();
            run_as_root(&workspace.expand("umount $TOP/work/proc"));
        }
    });
}
