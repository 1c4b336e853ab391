//! `--overlay-size`.

use crate::create_overlay_workspaces;

#[test]
fn each_way_to_use_space_fails_with_enospc_until_some_is_freed() {
    let program = "import errno, os, shutil
def attempt(action):
    try: action(); print('succeeded')
    except OSError as error: print(errno.errorcode[error.errno])
    for name in os.listdir('new'): os.remove('new/' + name)
def create(name='file'): return os.open(f'new/{name}', os.O_WRONLY | os.O_CREAT)
def fill(fd):
    for _ in range(200): os.write(fd, bytes(10000))
def fill_unlinked():
    fd = create(); os.remove('new/file'); fill(fd)
os.mkdir('new')
attempt(lambda: fill(create()))
attempt(fill_unlinked)
attempt(lambda: os.pwrite(create(), b'x', 2 << 20))
attempt(lambda: os.writev(create(), [bytes(1 << 20)] * 2))
attempt(lambda: os.ftruncate(create(), 2 << 20))
attempt(lambda: (create(), os.truncate('new/file', 2 << 20)))
attempt(lambda: os.posix_fallocate(create(), 0, 2 << 20))
attempt(lambda: shutil.copyfile('large', 'new/file'))
attempt(lambda: os.copy_file_range(os.open('large', os.O_RDONLY), create(), 1 << 40))
attempt(lambda: [os.close(create(index)) for index in range(300)])
attempt(lambda: shutil.copyfile('small', 'new/file'))
attempt(lambda: shutil.copyfile('large', '/tmp/file'))";
    let setup = "head -c 2M /dev/zero >large; head -c 900K /dev/zero >small";
    for flags in ["--overlay-size 1M", "--overlay-size 1M --deny **/.env"] {
        for workspace in create_overlay_workspaces(setup) {
            let expected = "ENOSPC\n".repeat(10) + "succeeded\nsucceeded";
            workspace.run_python(flags, program).assert_stdout_eq(&expected);
        }
    }
}

#[test]
fn limit_counts_earlier_runs_and_allows_overwriting() {
    for workspace in create_overlay_workspaces("git init -q") {
        let flags = "--overlay-size 1M";
        workspace.run(flags, "head -c 700K /dev/zero >first").assert_success();
        for path in ["second", ".git/second"] {
            let script = format!(
                "! head -c 700K /dev/zero >{path}
                dd if=/dev/urandom of=first bs=1K count=700 conv=notrunc status=none
                test $(stat -c %s {path}) -le $((324 * 1024)); rm {path}"
            );
            workspace.run(flags, &script).assert_success().assert_stderr_contains("No space left");
        }
    }
}

#[test]
fn signal_still_interrupts_a_write_to_a_full_pipe() {
    let program = "import os, signal, sys
signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
reader, writer = os.pipe()
os.write(writer, bytes(65536))
signal.setitimer(signal.ITIMER_REAL, 0.1)
os.write(writer, b'x')";
    for workspace in create_overlay_workspaces("true") {
        workspace.run_python("--overlay-size 1M", program).assert_exit_code(7);
    }
}
