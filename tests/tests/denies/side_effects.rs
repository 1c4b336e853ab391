//! A brokered system call has the kernel's effects and no others, and delays no other call.

use ravelin_tests::workspace::create_workspace_per_backend;

use crate::emulation::assert_same_output_as_unsandboxed;

const ATTEMPT: &str = "import fcntl, resource
def attempt(call, *arguments):
    try: call(*arguments); print('ok')
    except OSError as error: print(error.errno)
def create_file(name, size):
    fd = open(name, O_CREAT | O_WRONLY); write(fd, b'x' * size); close(fd)
";

#[track_caller]
fn assert_same_effects(program: &str) {
    assert_same_output_as_unsandboxed(&format!("{ATTEMPT}{program}"));
}

#[test]
fn open_at_the_descriptor_limit_neither_creates_nor_truncates() {
    assert_same_effects(
        "create_file('old', 5); mkfifo('pipe'); dup2(0, 20)
resource.setrlimit(resource.RLIMIT_NOFILE, (4, 4))
attempt(open, 'last', O_CREAT)
attempt(open, 'old', O_WRONLY | O_TRUNC); attempt(open, 'new', O_CREAT | O_EXCL)
attempt(open, 'pipe', O_RDONLY)
print(stat('old').st_size, path.exists('new'))",
    );
}

#[test]
fn truncate_obeys_the_file_size_limit() {
    assert_same_effects(
        "create_file('small', 1); create_file('large', 300)
signal.signal(signal.SIGXFSZ, lambda *_: print('SIGXFSZ'))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for name, length in ('small', 101), ('small', 100), ('large', 200), ('small', -1), ('.', 9999):
    attempt(truncate, name, length); print(stat('small').st_size, stat('large').st_size)",
    );
}

#[test]
fn path_descriptor_changes_no_attribute() {
    assert_same_effects(
        "create_file('file', 1); fd = open('file', O_PATH)
attempt(fchmod, fd, 0o600); attempt(fchown, fd, -1, -1); attempt(utime, fd, (1, 1))
attempt(setxattr, fd, 'user.a', b'1'); attempt(removexattr, fd, 'user.a')
print(stat('file').st_mode, stat('file').st_mtime == 1)",
    );
}

#[test]
fn lease_owner_makes_calls_while_another_process_waits_for_the_lease() {
    assert_same_effects(
        "create_file('leased', 1); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
for break_lease in lambda: open('leased', O_WRONLY), lambda: truncate('leased', 0):
    fd = open('leased', O_RDONLY); fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    if not fork(): break_lease(); _exit(0)
    signal.sigwait([signal.SIGIO]); mkdir('new'); rmdir('new')
    attempt(fcntl.fcntl, fd, fcntl.F_SETLEASE, fcntl.F_UNLCK); close(fd); print(wait()[1])
for flags in O_RDONLY, O_WRONLY | O_APPEND, O_RDWR | O_NONBLOCK:
    print(fcntl.fcntl(open('leased', flags), fcntl.F_GETFL))",
    );
}

#[test]
fn large_files_are_removed_replaced_and_truncated() {
    assert_same_effects(
        "mkdir('large'); chdir('large')
for name in 'abc': create_file(name, 5 << 20)
create_file('small', 1); attempt(rmdir, 'a'); attempt(open, 'c', O_CREAT | O_EXCL | O_TRUNC)
unlink('a'); rename('small', 'b'); attempt(open, 'c', O_WRONLY | O_TRUNC | O_NOFOLLOW)
print([(name, stat(name).st_size) for name in sorted(listdir())])",
    );
}

#[test]
fn attribute_names_of_a_denied_file_are_hidden() {
    for workspace in create_workspace_per_backend() {
        let set_attributes = "for name in .env file; do touch $name
            python3 -c \"import os; os.setxattr('$name', 'user.a', b'1')\"; done";
        workspace.run_unsandboxed(set_attributes).assert_success();
        let program = "import ctypes, os
print(os.listxattr('.env'), os.listxattr('.env', follow_symlinks=False), os.listxattr('file'))
print([ctypes.CDLL(None).listxattr(b'file', bytes(9), size) for size in (0, 6, 7)])";
        workspace
            .run_python("--deny .env", program)
            .assert_stdout_eq("[] [] ['user.a']\n[7, -1, 7]");
    }
}

#[test]
fn inode_version_of_a_read_only_file_cannot_be_set() {
    for workspace in create_workspace_per_backend() {
        workspace.write("kept/file", "");
        let program = "import fcntl
for request in 0x40087602, 0x40086604:
    try: fcntl.ioctl(open('kept/file'), request, bytes(8))
    except OSError as error: print(error.errno)";
        workspace.run_python("--write . --read kept", program).assert_stdout_eq("1\n1");
    }
}
