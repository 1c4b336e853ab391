//! Ordinary workloads, which must run without flags. Each one also runs with denies.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use ravelin_tests::machine::run_checked;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_workspace_per_backend};

/// Creates two workspaces for each backend: one without denies and one with.
pub fn create_workspaces_with_and_without_denies() -> impl Iterator<Item = Workspace> {
    let with_denies = create_workspace_per_backend().map(|workspace| {
        workspace.write(".env", SECRET);
        workspace.with_flags("--deny **/.env --deny *.secret --deny $TOP/work/keys")
    });
    create_workspace_per_backend().chain(with_denies)
}

/// Returns `flags` on the Landlock backend, which has no private loopback, ptys or `/dev/shm` and
/// needs grants for the host's.
fn get_landlock_flags(workspace: &Workspace, flags: &'static str) -> &'static str {
    if workspace.backend == Backend::Landlock { flags } else { "" }
}

#[test]
fn make_builds_and_runs_a_c_program() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace.write(
            "main.c",
            "#include <stdio.h>\nint answer(void);\nint main(void) { printf(\"%d\", answer()); }",
        );
        workspace.write("answer.c", "int answer(void) { return 42; }");
        workspace.write(
            "Makefile",
            "run: main\n\t./main\nmain: main.o lib.a\nlib.a: answer.o\n\tar rcs $@ $^",
        );
        workspace.run("", "make -s -j2").assert_stdout_eq("42");
    }
}

#[test]
fn cargo_under_the_home_directory_needs_only_its_read_grant() {
    let sysroot = run_checked(Command::new("rustc").args(["--print", "sysroot"]));
    let sysroot = Path::new(str::from_utf8(&sysroot).unwrap().trim());
    // The caller may lack permission to traverse the toolchain's real path.
    ravelin_tests::mounts::with_private_mounts(|machine| {
        for workspace in create_workspaces_with_and_without_denies()
            .map(|workspace| workspace.with_machine(machine))
        {
            let tools = workspace.path("$TOP/home/.rustup");
            fs::create_dir(&tools).unwrap();
            rustix::mount::mount_bind(sysroot, &tools).unwrap();
            let package = |name| format!("[package]\nname = '{name}'\nedition = '2021'\n");
            workspace
                .write("Cargo.toml", &(package("app") + "[dependencies]\nanswer.path = 'answer'"));
            workspace.write("src/main.rs", "fn main() { print!(\"{}\", answer::ANSWER) }");
            workspace.write("answer/Cargo.toml", &package("answer"));
            workspace.write("answer/src/lib.rs", "pub const ANSWER: u8 = 42;");
            let mut cargo = workspace.sandbox_command("--write . --read $TOP/home/.rustup");
            cargo.env("PATH", workspace.expand("$TOP/home/.rustup/bin:/usr/bin:/bin"));
            let output =
                CommandOutput::capture(cargo.args(["cargo", "run", "--offline", "--quiet"]));
            rustix::mount::unmount(&tools, rustix::mount::UnmountFlags::DETACH).unwrap();
            output.assert_stdout_eq("42");
        }
    });
}

#[test]
fn python_creates_a_venv_and_installs_into_it() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace.write("wheel/answer.py", "print(42)");
        workspace.write(
            "wheel/answer-1.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: answer\nVersion: 1\n",
        );
        workspace
            .write("wheel/answer-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
        workspace.write("wheel/answer-1.dist-info/RECORD", "");
        // pip runs from the wheel that venv would install it from, which saves seconds.
        let script = "python3 -m venv --without-pip venv; . venv/bin/activate
            python -m zipfile -c answer-1-py3-none-any.whl wheel/*
            PYTHONPATH=$(echo /usr/share/python-wheels/pip-*) python -m pip install -q --no-index answer-*.whl
            python -m answer";
        workspace.run("", script).assert_stdout_eq("42");
    }
}

#[test]
fn python_pools_managers_and_shared_memory_work() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace.write(
            "pools.py",
            "import multiprocessing as mp, multiprocessing.shared_memory as shm
if __name__ == '__main__':
    for method in 'fork', 'spawn', 'forkserver':
        with mp.get_context(method).Pool(2) as pool: print(sum(pool.map(abs, [-1, -2])))
    with mp.Manager() as manager: print(manager.list([4])[0])
    block = shm.SharedMemory(create=True, size=5)
    print(shm.SharedMemory(block.name).size); block.unlink()",
        );
        workspace
            .run(get_landlock_flags(&workspace, "--write . --write /dev/shm"), "python3 pools.py")
            .assert_stdout_eq("3\n3\n3\n4\n5");
    }
}

#[test]
fn asyncio_is_woken_by_threads_and_child_processes() {
    for workspace in create_workspaces_with_and_without_denies() {
        let program = "import asyncio
async def main():
    print(await asyncio.to_thread(abs, -1))
    child = await asyncio.create_subprocess_exec('sh', '-c', 'exit 2')
    print(await child.wait())
asyncio.run(main())";
        workspace.run_python("", program).assert_stdout_eq("1\n2");
    }
}

#[test]
fn node_runs_children_workers_and_a_server_on_loopback() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace.write("child.js", "process.send('forked', () => process.disconnect())");
        workspace.write(
            "main.js",
            "const child = require('child_process'), { once } = require('events');
            (async () => {
                console.log(child.execSync('printf shell') + '');
                console.log(child.execFileSync(process.execPath, ['-p', '1']).toString().trim());
                console.log((await once(child.fork('child.js'), 'message'))[0]);
                await once(new (require('worker_threads').Worker)('', { eval: true }), 'exit');
                const server = require('http').createServer((_, reply) => reply.end('served'));
                await once(server.listen(0, 'localhost'), 'listening');
                console.log(await (await fetch(`http://localhost:${server.address().port}`)).text());
                process.exit();
            })()",
        );
        workspace.write("package.json", r#"{ "scripts": { "start": "node main.js" } }"#);
        let script = "npm --silent --no-update-notifier start";
        workspace
            .run(get_landlock_flags(&workspace, "--net host"), script)
            .assert_stdout_eq("shell\n1\nforked\nserved");
    }
}

#[test]
fn sockets_created_inside_need_no_grant() {
    for workspace in create_workspaces_with_and_without_denies() {
        let program = "from socket import *
import os, struct, tempfile
for name in 'relative', '$TOP/work/absolute', tempfile.mktemp():
    server, client = socket(AF_UNIX), socket(AF_UNIX)
    server.bind(name); server.listen(); client.connect(name)
    assert server.getsockname() == name, server.getsockname()
    served = server.accept()[0]
    send_fds(client, [b'x'], [1])
    os.write(recv_fds(served, 1, 1)[1][0], b'passed ')
    assert struct.unpack('3i', served.getsockopt(SOL_SOCKET, SO_PEERCRED, 12))[1] == os.getuid()
    os.rename(name, name + '2'); socket(AF_UNIX).connect(name + '2'); os.unlink(name + '2')
    log = socket(AF_UNIX, SOCK_DGRAM); log.bind(name)
    socket(AF_UNIX, SOCK_DGRAM).sendto(b'sent ', name)
    os.write(1, log.recv(5))";
        workspace.run_python("", program).assert_stdout_eq("passed sent passed sent passed sent");
    }
}

#[test]
fn ptys_can_be_opened() {
    for workspace in create_workspaces_with_and_without_denies() {
        let program = "import os, pty
pid, master = pty.fork()
if pid == 0: os.execlp('sh', 'sh', '-c', 'tty -s && printf a-terminal > /dev/tty; read _')
print(os.read(master, 10).decode())
master, slave = os.openpty()
with open(os.ttyname(slave), 'w') as by_name: by_name.write('named')
print(os.read(master, 5).decode())";
        workspace
            .run_python(
                get_landlock_flags(&workspace, "--write /dev/ptmx --write /dev/pts"),
                program,
            )
            .assert_stdout_eq("a-terminal\nnamed");
    }
}

#[test]
fn shell_idioms_work() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace.write(
            "idioms",
            r#"set -eo pipefail
            echo 1 > "$(mktemp)"; echo 1 > /dev/null; echo 1 > /dev/stdout
            { echo 2 > /dev/stderr; } 2>&1
            echo 3 | cat /dev/stdin
            cat <(echo 4); echo 5 > >(cat); wait $!
            cat <<< 6
            mkfifo pipe; echo 7 > pipe & cat pipe; wait
            mkdir -p a/b c; echo 8 > a/b/f; mv a/b c/; ln c/b/f hard; ln -s hard soft; cat soft
            temporary=$(mktemp -d); mv c "$temporary"; mv "$temporary/c" ~; cp -a ~/c .; rm -r ~/c
            tar cf c.tar c; rm -r c; tar xf c.tar; sed -i s/8/9/ c/b/f; cat c/b/f
            printf '#!/bin/sh\necho 10' > script; chmod +x script; flock lock ./script
            yes 11 | head -1 || true
            timeout 0.01 sleep 300 || echo 12
            sqlite3 app.db 'pragma journal_mode = wal; create table t(x)' > /dev/null
            sqlite3 app.db 'insert into t values (13); select x from t'
            ps -o comm= -p $$; getent passwd root | cut -d: -f1; test "$(nproc)" -gt 0"#,
        );
        workspace
            .run("", "bash idioms")
            .assert_stdout_eq("1\n2\n3\n4\n5\n6\n7\n8\n9\n10\n11\n12\n13\nbash\nroot");
    }
}

#[test]
fn moves_across_directories_are_renames() {
    for workspace in create_workspaces_with_and_without_denies() {
        let program = "import os
os.makedirs('a/b'); os.mkdir('c'); open('a/b/f', 'w').close()
os.rename('a/b/f', 'c/f'); os.link('c/f', 'a/b/g'); os.rename('a/b', 'c/b')
print(sorted(os.listdir('c')))";
        workspace.run_python("", program).assert_stdout_eq("['b', 'f']");
    }
}

#[test]
fn dev_stdout_reaches_a_log_file_outside_the_workspace() {
    for workspace in create_workspaces_with_and_without_denies() {
        workspace.write("$TOP/outside/log", "");
        let log = File::options().append(true).open(workspace.path("$TOP/outside/log")).unwrap();
        let mut command = workspace.sandbox_command("");
        command.args(["sh", "-ec", "echo one; echo two >> /dev/stdout"]).stdout(log);
        run_checked(&mut command);
        assert_eq!(workspace.read("$TOP/outside/log"), "one\ntwo\n");
    }
}

#[test]
fn file_watchers_see_changes() {
    for workspace in create_workspaces_with_and_without_denies() {
        let program = "fs.watch('.', (_, name) => { console.log(name); process.exit() }); fs.writeFileSync('new', '')";
        CommandOutput::capture(workspace.sandbox_command("").args(["node", "-e", program]))
            .assert_stdout_eq("new");
    }
}
