//! Calls that the broker handles in parallel give the results that the kernel would.

use ravelin_tests::workspace::create_workspace_per_backend;

#[test]
fn relative_call_succeeds_while_its_directory_is_renamed() {
    let program = "
import os, threading
os.mkdir('a'); open('a/file', 'w').close()
directory = os.open('a', os.O_RDONLY)
def rename_repeatedly():
    for _ in range(500): os.rename('a', 'b'); os.rename('b', 'a')
thread = threading.Thread(target=rename_repeatedly); thread.start()
while thread.is_alive():
    os.close(os.open('file', os.O_RDONLY, dir_fd=directory))
    os.mkdir('new', dir_fd=directory); os.rmdir('new', dir_fd=directory)
    os.chmod('file', 0o600, dir_fd=directory)";
    for workspace in create_workspace_per_backend() {
        workspace.run_python("--deny .env", program).assert_success();
    }
}

#[test]
fn bind_does_not_deadlock_with_a_change_through_proc() {
    let program = "
import os, socket, threading
def bind_repeatedly():
    for _ in range(300):
        with socket.socket(socket.AF_UNIX) as server: server.bind('$TOP/work/socket')
        os.unlink('socket')
thread = threading.Thread(target=bind_repeatedly); thread.start()
while thread.is_alive():
    os.mkdir('/proc/self/cwd/new')
    try: os.rename('new', '/proc/self/new')
    except OSError: os.rmdir('/proc/self/cwd/new')
print(os.listdir())";
    for workspace in create_workspace_per_backend() {
        workspace.run_python("--deny .env --timeout 60", program).assert_stdout_eq("[]");
    }
}
