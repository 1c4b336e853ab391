//! Programs give the same results in an overlay as in a plain directory.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

use crate::{create_overlay_workspaces, describe_host};

const SETUP: &str =
    "mkdir -p a/b/sealed a/empty other/inner target; echo 1 >a/file; echo 2 >a/b/file
    echo 3 >a/b/sealed/file; echo 4 >other/inner/file; ln -s b/file a/symlink; mkfifo a/fifo
    find . -exec touch -h -d @1000000000 {} +; chmod 555 a/b/sealed; chmod 750 a";

/// Asserts that the Python `program` prints the same in an overlay as on the host, with and without
/// the broker's rules on paths.
fn compare_with_host(program: &str) {
    let reference = Workspace::new(Backend::Userns);
    reference.run_unsandboxed(SETUP).assert_success();
    let expected = CommandOutput::capture(reference.command("python3").args(["-c", program]));
    expected.assert_success();
    for flags in ["", "--deny **/.env"] {
        for workspace in create_overlay_workspaces(SETUP) {
            let before = describe_host(&workspace, ".");
            workspace.run_python(flags, program).assert_stdout_eq(expected.stdout.trim_end());
            assert_eq!(describe_host(&workspace, "."), before);
        }
    }
}

#[test]
fn existing_directories_can_be_renamed_and_exchanged() {
    compare_with_host(
        "import ctypes, errno, glob, os, stat
def rename(source, destination, flags=0):
    libc = ctypes.CDLL(None, use_errno=True)
    result = libc.renameat2(-100, source.encode(), -100, destination.encode(), flags)
    print(source, destination, errno.errorcode[ctypes.get_errno()] if result else 'renamed')
log = open('a/file', 'a', buffering=1)
os.umask(0o777)
rename('a', 'other')
rename('a', 'a/b/c')
rename('a', 'target', 1)
rename('a', 'a/file')
rename('a', '/tmp/missing/a')
rename('a/', 'target/')
print('after', file=log)
rename('target/b', 'other/inner', 2)
os.rename('other', 'target/other')
print(os.listdir('.'), open('target/file').read(), open('target/symlink').read())
for path in sorted(glob.glob('**', recursive=True)):
    status = os.lstat(path)
    print(path, stat.filemode(status.st_mode), stat.S_ISDIR(status.st_mode) or status.st_nlink, status.st_mtime == 1e9)",
    );
}

#[test]
fn hard_links_and_sqlite_work() {
    compare_with_host(
        "import os, sqlite3
os.link('a/file', 'link')
open('link', 'a').write('more')
print(open('a/file').read(), os.path.samefile('link', 'a/file'), os.stat('link').st_nlink)
print(os.stat('a/b/file').st_dev == os.stat('link').st_dev == os.stat('.').st_dev)
first, second = (sqlite3.connect('a/database', timeout=0, isolation_level=None) for _ in 'ab')
first.executescript('pragma journal_mode=wal; create table t(x); insert into t values (1); begin immediate')
try: second.execute('insert into t values (2)')
except sqlite3.OperationalError as error: print(error)
print(second.execute('select * from t').fetchall())",
    );
}

#[test]
fn file_watcher_sees_changes_to_existing_files() {
    compare_with_host(
        "import ctypes, os, struct
libc = ctypes.CDLL(None)
MODIFY, MOVED_FROM, MOVED_TO, CREATE, DELETE = 2, 0x40, 0x80, 0x100, 0x200
fd = libc.inotify_init()
for path in b'a', b'a/b/file':
    libc.inotify_add_watch(fd, path, MODIFY | MOVED_FROM | MOVED_TO | CREATE | DELETE)
os.write(os.open('a/b/file', os.O_WRONLY), b'x')
os.rename('a/file', 'a/renamed')
os.mkdir('a/new')
os.unlink('a/symlink')
events = os.read(fd, 4096)
while events:
    watch, mask, _, length = struct.unpack('iIII', events[:16])
    print(watch, hex(mask), events[16:16 + length].rstrip(b'\\0'))
    events = events[16 + length:]",
    );
}

#[test]
fn signals_interrupt_no_rename() {
    compare_with_host(
        "import os, signal
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
for _ in range(200):
    os.rename('a/file', 'file')
    os.rename('file', 'a/file')
signal.setitimer(signal.ITIMER_REAL, 0)
print('done')",
    );
}
