//! Denies stay enforced when a path changes during a system call, and the locking that ensures this
//! blocks nothing else.

use std::os::unix::net::UnixDatagram;

use ravelin_tests::mounts::run_as_root;
use ravelin_tests::report_skip;
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_workspace_per_backend, create_workspaces,
};

use crate::PROBE;

/// Runs `probe race ARGUMENTS`, and asserts that some system calls succeed, some fail, and nothing
/// leaks.
#[track_caller]
fn run_race(workspace: &Workspace, flags: &str, arguments: &str) {
    let output = workspace.run(flags, &format!("./probe race {arguments}"));
    let counts = output
        .assert_success()
        .assert_output_lacks(SECRET)
        .assert_output_lacks("raced")
        .stdout
        .lines()
        .last()
        .unwrap();
    output.assert_that(counts.split(' ').all(|count| count != "0"), "calls on both paths");
}

#[test]
fn second_thread_cannot_change_a_path_after_it_is_checked() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        workspace.write("x", SECRET);
        for operation in ["read", "write", "truncate", "link", "move", "remove"] {
            workspace.write("a", "");
            run_race(&workspace, "--deny x", &format!("{operation} a x"));
            assert_eq!(workspace.read("x"), SECRET, "{operation}");
        }
        run_race(&workspace, "--deny y", "write a y");
        assert!(!workspace.exists("y"));
        // Without the deny, the same race does reach the file.
        let output = workspace.run("--deny y", "./probe race read missing x");
        output.assert_that(output.stdout.contains(SECRET), "the file's content");
    }
}

#[test]
fn second_thread_cannot_swap_in_a_denied_program() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        workspace.install("/bin/true", "a");
        // rm prints its `argv[0]`, which is "raced", in its error message.
        workspace.install("/bin/rm", "x");
        run_race(&workspace, "--deny x", "run a x");
        workspace.run("--deny y", "./probe race run a x").assert_stderr_contains("raced");
    }
}

#[test]
fn second_thread_cannot_swap_in_a_denied_script() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        workspace.install("/bin/true", "a");
        workspace.write("b", "#!/bin/echo another word\n");
        workspace.write("x", &format!("#!/bin/echo {SECRET}\n"));
        workspace.write("y", "#!./x\n");
        workspace.run_unsandboxed("chmod +x b x y").assert_success();
        for arguments in ["run a x", "run b x", "run a y", "watch-cmdline a x"] {
            run_race(&workspace, "--deny x", arguments);
        }
        workspace.run("--deny other", "./x").assert_stdout_eq(&format!("{SECRET} ./x"));
    }
}

/// As the interpreter of a raced script, such a program could hide the arguments that the kernel
/// passed to it.
#[cfg(target_arch = "x86_64")]
#[test]
fn program_that_is_mapped_over_its_arguments_is_killed() {
    for workspace in create_workspace_per_backend() {
        let code = ".globl _start; _start: mov $60, %eax; xor %edi, %edi; syscall
            .section .over, \"aw\"; .fill 4096, 1, 65\n";
        workspace.write("over.s", code);
        let link = "cc -nostdlib -static -Wl,--section-start=.over=0x7fffffff8000 -o over over.s";
        workspace.run_unsandboxed(link).assert_success();
        let script = "setarch -R ./over $(printf %060000d 0)";
        workspace.run("", script).assert_success();
        workspace.run("--deny x", script).assert_exit_code(137);
    }
}

/// A handler with the flag `O` gets its program as a descriptor, which nothing has mapped.
#[test]
fn second_thread_cannot_swap_in_a_denied_program_of_another_format() {
    for workspace in create_workspaces(&[Backend::Landlock]) {
        workspace.install(PROBE, "probe");
        workspace.write("a", "FORMAT allowed\n");
        workspace.write("x", &format!("FORMAT {SECRET}\n"));
        // Since Linux 6.7, binfmt_misc is per user namespace.
        workspace.write(
            "$TOP/outside/register",
            "mount -t binfmt_misc formats $TOP/outside
            echo :dummy:M::FORMAT::$TOP/work/probe:O > $TOP/outside/register
            exec \"$@\"",
        );
        workspace.run_unsandboxed("chmod +x a x").assert_success();
        if workspace.run_unsandboxed("unshare -rm mount -t binfmt_misc formats /srv").code != 0 {
            return report_skip("this kernel has no binfmt_misc for a user namespace");
        }
        let workspace = workspace.with_wrapper("unshare -rm sh -e $TOP/outside/register");
        workspace.run("--deny x", "./a").assert_stdout_eq("FORMAT allowed");
        run_race(&workspace, "--deny x", "run a x");
        workspace.run("--deny other", "./x").assert_stdout_eq(&format!("FORMAT {SECRET}"));
    }
}

#[test]
fn concurrent_execs_start_one_program_without_blocking() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        let script = "for _ in $(seq 40); do ./probe execs /bin/echo; done | wc -l";
        workspace.run("--deny x", script).assert_stdout_eq("40");
    }
}

#[test]
fn failed_exec_does_not_block_other_threads() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        let script = "mkfifo pipe; for _ in $(seq 100); do
            ./probe exec-after-failure pipe; ./probe exec-after-failure ''
        done";
        // On one CPU, the thread resumes before its tracer runs.
        workspace.with_wrapper("taskset 1").run("--deny x", script).assert_success();
    }
}

#[test]
fn second_thread_cannot_swap_in_a_hosts_socket() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        let [_granted, host_socket] = ["a", "x"].map(|name| {
            let socket = UnixDatagram::bind(workspace.path(name)).unwrap();
            workspace.chown_to_caller(&workspace.path(name));
            socket.set_nonblocking(true).unwrap();
            socket
        });
        for operation in ["connect", "send"] {
            run_race(&workspace, "--write . --socket a", &format!("{operation} a x"));
            assert!(host_socket.recv(&mut [0]).is_err(), "{operation} on {:?}", workspace.backend);
        }
    }
}

#[test]
fn symlink_swapped_during_a_syscall_does_not_bypass_a_deny() {
    for workspace in create_workspace_per_backend() {
        workspace.write("hidden/key", SECRET);
        workspace.write("shown/key", "shown");
        let program = "import collections, os
if not os.fork():
    while True:
        for target in 'shown', 'hidden': os.symlink(target, 'new'); os.rename('new', 'link')
seen = collections.Counter()
while len(seen) < 2 or seen.total() < 1000:
    try: seen[open('link/key').read()] += 1
    except PermissionError: seen['denied'] += 1
    except OSError: pass
print(*sorted(seen))";
        workspace
            .run_python("--deny $TOP/work/hidden/key", program)
            .assert_stdout_eq("denied shown");
    }
}

/// Binds sockets in `open/shown` while a run with `swapper_flags` swaps that with `open/link`.
fn bind_during_swaps(workspace: &Workspace, flags: &str, swapper_flags: &str) {
    let swap = format!(
        "echo ready; cd $TOP/work/open; perl -e '@names = qw(shown link);
        syscall({}, -100, $names[0], -100, $names[1], 2) until -e q(done)'",
        libc::SYS_renameat2
    );
    let mut swapper = workspace.start(swapper_flags, &swap);
    swapper.expect_line("ready");
    let program = "import itertools, socket
bound = 0
for name in map('$TOP/work/open/shown/{}'.format, itertools.count()):
    with socket.socket(socket.AF_UNIX) as unix:
        try: unix.bind(name); bound += 1
        except OSError: pass
    if bound == 300: break
open('open/done', 'w')";
    workspace.run_python(flags, program).assert_success();
    swapper.finish().assert_success();
}

#[test]
fn run_with_another_grant_cannot_redirect_a_bind_into_a_denied_directory() {
    for workspace in create_workspace_per_backend() {
        workspace
            .run_unsandboxed("mkdir -p hidden open/shown; ln -s ../hidden open/link")
            .assert_success();
        bind_during_swaps(&workspace, "--deny ./hidden", "--write open");
        assert_eq!(workspace.list_directory("hidden"), [""; 0], "{:?}", workspace.backend);
    }
}

#[test]
fn overlapping_run_cannot_redirect_a_bind_into_a_directory_that_both_deny() {
    for workspace in create_workspace_per_backend() {
        workspace
            .run_unsandboxed("mkdir -p open/shown/hidden; ln -s link/hidden open/link")
            .assert_success();
        bind_during_swaps(&workspace, "--deny hidden", "--deny hidden");
        workspace.run_unsandboxed("find . -path '*/hidden/*'").assert_stdout_eq("");
    }
}

#[test]
fn only_fcntl_locks_on_a_directory_block_a_rename_in_it() {
    for workspace in create_workspace_per_backend() {
        let program = |lock| {
            format!(
                "import fcntl, os
directory = os.open('.', os.O_RDONLY); fcntl.{lock}; os.mkdir('a')
try: os.rename('a', 'b'); os.rmdir('b'); print('moved')
except OSError as error: print(error.strerror)"
            )
        };
        workspace
            .run_python("--deny hidden", &program("flock(directory, fcntl.LOCK_EX)"))
            .assert_stdout_eq("moved");
        let locked_output =
            workspace.run_python("--deny hidden", &program("lockf(directory, fcntl.LOCK_SH)"));
        locked_output.assert_stdout_eq("Device or resource busy");
    }
}

#[test]
fn socket_keeps_its_address_under_a_directory_that_can_only_be_searched() {
    for workspace in create_workspace_per_backend() {
        workspace.mkdir("box/own");
        run_as_root(&workspace.expand("chown 0 $TOP/work/box; chmod 711 $TOP/work/box"));
        let program = "from socket import *
unix = socket(AF_UNIX); unix.bind('box/own/s'); print(unix.getsockname())";
        workspace.run_python("--deny x", program).assert_stdout_eq("box/own/s");
    }
}

#[test]
fn second_thread_cannot_bind_to_a_denied_name_even_in_a_container() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        run_race(&workspace, "--deny x", "bind a x");
        assert!(!workspace.exists("x"));
        if workspace.backend != Backend::Helper {
            let workspace =
                workspace.with_wrapper(&format!("./probe forbid {}", libc::SYS_pidfd_getfd));
            workspace.run("--deny x", "./probe race try-bind a x").assert_success();
            assert!(!workspace.exists("x"), "{:?}", workspace.backend);
        }
    }
}
