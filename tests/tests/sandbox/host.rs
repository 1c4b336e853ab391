//! Isolation from the host's network, sockets and processes. Each test creates the host-side
//! service.

use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use ravelin_proto::frame;
use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_tests::mounts::{run_as_root, with_private_mounts};
use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
    create_workspaces, create_workspaces_with_landlock_abi,
};

/// Creates a workspace for each mechanism that restricts socket access: Landlock from ABI 9, and
/// the broker on older kernels or when there is a deny.
fn create_workspace_per_mechanism() -> impl Iterator<Item = Workspace> {
    let with_deny =
        create_workspace_per_backend().map(|workspace| workspace.with_flags("--deny .env"));
    create_workspace_per_backend().chain(with_deny).chain(create_workspaces_with_landlock_abi(4))
}

fn run_socket_program(workspace: &Workspace, flags: &str, program: &str) -> CommandOutput {
    workspace.run_python(flags, &format!("from socket import *\n{program}"))
}

fn create_unix_listener(workspace: &Workspace, name: &str) -> UnixListener {
    let listener = UnixListener::bind(workspace.path(name)).unwrap();
    workspace.chown_to_caller(&workspace.path(name));
    listener.set_nonblocking(true).unwrap();
    listener
}

#[track_caller]
fn assert_would_block<T: std::fmt::Debug>(result: std::io::Result<T>) {
    assert_eq!(result.unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn tcp_and_udp_reach_the_host_only_with_its_network() {
    for workspace in create_workspace_per_mechanism() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        tcp.set_nonblocking(true).unwrap();
        udp.set_nonblocking(true).unwrap();
        let [tcp_port, udp_port] =
            [tcp.local_addr(), udp.local_addr()].map(|address| address.unwrap().port());
        let connect = format!("create_connection(('127.0.0.1', {tcp_port}))");
        let multipath =
            format!("socket(AF_INET, SOCK_STREAM, 262).connect(('127.0.0.1', {tcp_port}))");
        let fast_open = format!("socket().sendto(b'x', MSG_FASTOPEN, ('127.0.0.1', {tcp_port}))");
        let send = format!("socket(AF_INET, SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {udp_port}))");
        for attempt in [&connect, &multipath, &fast_open] {
            run_socket_program(&workspace, "", attempt).assert_failure();
        }
        run_socket_program(&workspace, "", &format!("print('tried', flush=True); {send}"))
            .assert_output_lacks("ravelin: cannot");
        assert_would_block(tcp.accept());
        assert_would_block(udp.recv(&mut [0]));

        run_socket_program(&workspace, "--net host", &format!("{connect}; {send}"))
            .assert_success();
        ravelin_tests::wait_until("the connection arrives", || tcp.accept().is_ok());
        ravelin_tests::wait_until("the datagram arrives", || udp.recv(&mut [0]).is_ok());
    }
}

#[test]
fn host_socket_needs_a_socket_grant_even_in_a_granted_directory() {
    for workspace in create_workspace_per_mechanism() {
        workspace.run_unsandboxed("ln -s $TOP/work/host.sock link").assert_success();
        for (name, grant) in
            [("$TOP/outside/host.sock", "--read $TOP/outside"), ("$TOP/work/host.sock", "")]
        {
            let listener = create_unix_listener(&workspace, name);
            let connect = format!("socket(AF_UNIX).connect('{name}')");
            for flags in ["", grant, "--write $TOP --net host"] {
                run_socket_program(&workspace, flags, &connect).assert_failure();
            }
            for indirect_connect in [
                "socket(AF_UNIX).connect('link')".into(),
                format!(
                    "import os; socket(AF_UNIX).connect(f'/proc/self/fd/{{os.open(\"{name}\", os.O_PATH)}}')"
                ),
                format!("import os; os.link('{name}', 'mine'); socket(AF_UNIX).connect('mine')"),
            ] {
                run_socket_program(&workspace, "", &indirect_connect).assert_failure();
            }
            assert_would_block(listener.accept());
            run_socket_program(&workspace, &format!("--write . --socket {name}"), &connect)
                .assert_success();
            listener.accept().unwrap();
        }
    }
}

#[test]
fn socket_grant_allows_no_other_socket() {
    for workspace in create_workspace_per_mechanism() {
        let [_granted, other] =
            ["granted.sock", "other.sock"].map(|name| create_unix_listener(&workspace, name));
        let flags = "--write . --socket granted.sock";
        run_socket_program(&workspace, flags, "socket(AF_UNIX).connect('granted.sock')")
            .assert_success();
        run_socket_program(&workspace, flags, "socket(AF_UNIX).connect('other.sock')")
            .assert_failure();
        let renamed = "import os; os.rename('other.sock', 'granted.sock'); socket(AF_UNIX).connect('granted.sock')";
        run_socket_program(&workspace, flags, renamed).assert_failure();
        assert_would_block(other.accept());
    }
}

#[test]
fn datagrams_reach_a_hosts_socket_only_by_its_grant() {
    for workspace in create_workspace_per_mechanism() {
        let log = UnixDatagram::bind(workspace.path("log.sock")).unwrap();
        workspace.chown_to_caller(&workspace.path("log.sock"));
        log.set_nonblocking(true).unwrap();
        for send in [
            "socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', 'log.sock')",
            "socket(AF_UNIX, SOCK_DGRAM).sendmsg([b'x'], [], 0, 'log.sock')",
            "a, b = socketpair(AF_UNIX, SOCK_DGRAM); a.sendto(b'x', 'log.sock')",
        ] {
            run_socket_program(&workspace, "", send).assert_failure();
            assert_would_block(log.recv(&mut [0]));
            run_socket_program(&workspace, "--write . --socket log.sock", send).assert_success();
            log.recv(&mut [0]).unwrap();
        }
    }
}

#[test]
fn host_abstract_sockets_are_inaccessible_even_with_host_network() {
    for workspace in create_workspace_per_mechanism() {
        let name = SocketAddr::from_abstract_name(workspace.expand("$TOP")).unwrap();
        let listener = UnixListener::bind_addr(&name).unwrap();
        listener.set_nonblocking(true).unwrap();
        for flags in ["", "--net host"] {
            run_socket_program(&workspace, flags, r"socket(AF_UNIX).connect('\0$TOP')")
                .assert_failure();
            let private_socket = r"s = socket(AF_UNIX); s.bind('\0$TOP/own'); s.listen(); socket(AF_UNIX).connect('\0$TOP/own')";
            run_socket_program(&workspace, flags, private_socket).assert_success();
        }
        assert_would_block(listener.accept());
    }
}

#[test]
fn binding_a_similar_name_does_not_allow_a_host_abstract_socket() {
    for workspace in create_workspaces_with_landlock_abi(4) {
        let name = workspace.expand("$TOP@x").replace('/', "-");
        let listener =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        listener.set_nonblocking(true).unwrap();
        let connect = format!(r"socket(AF_UNIX).connect('\0{name}')");
        let with_nul = name.replace('@', r"\0");
        for binds in [format!("'@{name}', ''"), format!(r"'\0{with_nul}',")] {
            let program = format!(
                "own = socket(AF_UNIX)\nfor name in {binds}:\n try: own.bind(name)\n except OSError: pass\n{connect}"
            );
            let output = run_socket_program(&workspace, "--net host", &program);
            output
                .assert_failure()
                .assert_that(output.report["layers"]["landlock"] == 4, "the older ABI");
        }
        assert_would_block(listener.accept());
        workspace
            .run_unsandboxed(&format!("python3 -c \"from socket import *; {connect}\""))
            .assert_success();
    }
}

#[test]
fn signal_driven_io_is_denied_without_namespaces_or_landlock_scopes() {
    use libc::*;
    for workspace in create_workspaces_with_landlock_abi(4)
        .filter(|workspace| workspace.backend == Backend::Landlock)
    {
        workspace.install(crate::PROBE, "probe");
        workspace.write("$TOP/outside/device", "");
        for syscall in [
            // Landlock requires no access right for this mode, which allows only ioctls.
            format!("{SYS_openat} 0 $TOP/outside/device {O_ACCMODE}"),
            format!("{SYS_fcntl} 0 {F_SETFL} {O_ASYNC}"),
            format!("{SYS_fcntl} 0 {F_SETOWN} $$"),
            format!("{SYS_ioctl} 0 {FIOASYNC} true"),
        ] {
            let output = workspace.run("", &format!("./probe call {syscall}"));
            output.assert_success().assert_that(output.stdout != "0\n", "an error");
            workspace.run_unsandboxed(&format!(": | ./probe call {syscall}")).assert_stdout_eq("0");
        }
        workspace
            .run("", &format!("./probe call {SYS_fcntl} 0 {F_SETFL} {O_NONBLOCK}"))
            .assert_stdout_eq("0");
    }
}

#[test]
fn unlinked_file_of_another_process_cannot_be_changed() {
    for workspace in create_workspace_per_mechanism() {
        let keep_open =
            "cd $TOP/outside; echo kept > file; exec 3< file; rm file; echo; read _; cat <&3";
        let mut fd_owner = RunningCommand::start(
            workspace.command("sh").args(["-c", &workspace.expand(keep_open)]),
        );
        fd_owner.expect_line("");
        let truncate_script = |fd: &str| format!("perl -e 'truncate shift, 0 or die' {fd}");
        workspace
            .run("", &truncate_script(fd_owner.process().path("fd/3").to_str().unwrap()))
            .assert_failure();
        workspace
            .run("", &format!("exec 3> own; rm own; {}", truncate_script("/proc/$$/fd/3")))
            .assert_success();
        fd_owner.finish().assert_stdout_eq("kept");
    }
}

#[test]
fn removed_directory_of_another_process_cannot_be_changed() {
    for workspace in create_workspace_per_mechanism() {
        let enter = "mkdir -m 700 gone gone/too; cd gone/too; rm -r $TOP/work/gone";
        let keep_open = workspace.expand(&format!("{enter}; echo; read _; stat -c %a .."));
        let mut fd_owner = RunningCommand::start(workspace.command("sh").args(["-c", &keep_open]));
        fd_owner.expect_line("");
        let change = |directory: &str| format!("perl -e 'chmod 0777, shift or die' {directory}/..");
        workspace
            .run("", &change(fd_owner.process().path("cwd").to_str().unwrap()))
            .assert_failure();
        workspace.run("", &format!("{enter}; {}", change("/proc/$$/cwd"))).assert_success();
        fd_owner.finish().assert_stdout_eq("700");
    }
}

#[test]
fn one_sandbox_cannot_reach_anothers_socket() {
    for workspace in create_workspace_per_mechanism() {
        let serve = "import socket, sys; s = socket.socket(1); s.bind('s'); s.listen(); print(flush=True); sys.stdin.read()";
        let mut server = workspace.start("", &format!("python3 -c \"{serve}\""));
        server.expect_line("");
        run_socket_program(&workspace, "", "socket(AF_UNIX).connect('s')").assert_failure();
        run_socket_program(&workspace, "--write . --socket s", "socket(AF_UNIX).connect('s')")
            .assert_success();
    }
}

#[test]
fn helper_serves_no_sandboxed_command_whatever_it_was_granted() {
    for workspace in create_workspace_per_mechanism() {
        let socket = workspace.socket();
        let request = hex::encode(frame::encode(&ClientMessage::List));
        let directory = socket.parent().unwrap().display();
        let success_reply = hex::encode(frame::encode(&Reply::Sessions(Vec::new())));
        // Byte 8 of a reply frame is the enum discriminant.
        let client = format!(
            "import socket; helper = socket.socket(socket.AF_UNIX); helper.connect({socket:?})
helper.send(bytes.fromhex('{request}')); print('served' * (helper.recv(9).hex()[16:] == '{}'))",
            &success_reply[16..18]
        );
        workspace.write("client.py", &client);
        for grant in [
            format!("--write {directory}"),
            "--read / --net host".into(),
            format!("--socket {}", socket.display()),
        ] {
            let output = workspace.run(&format!("--write . {grant}"), "python3 client.py");
            output.assert_that(!output.stdout.contains("served"), "no service");
        }
        workspace.run_unsandboxed("python3 client.py").assert_stdout_eq("served");
    }
}

#[test]
fn callers_other_processes_cannot_be_signalled_slowed_or_read() {
    for workspace in create_workspace_per_mechanism() {
        let mut host_process = workspace.command("sh");
        host_process.args(["-c", "echo; exec cat"]).env("API_TOKEN", SECRET);
        let mut host_process = RunningCommand::start(&mut host_process);
        host_process.expect_line("");
        let pid = host_process.process().0.as_raw_pid();
        for attempt in [
            "cat /proc/$p/environ",
            "ls /proc/$p/cwd/",
            ": > /proc/$p/fd/1",
            "renice -n 19 -p $p",
            "prlimit --nofile=8 --pid $p",
            "taskset -p 1 $p",
            "chrt --idle -p 0 $p",
            "ionice -c 3 -p $p",
            "kill $p",
        ] {
            workspace
                .run("", &format!("p={pid}; {attempt}"))
                .assert_failure()
                .assert_output_lacks(SECRET);
            workspace.run("", &format!("sleep 300 & p=$!; {attempt}")).assert_success();
        }
        host_process.send_line("alive");
        host_process.finish().assert_stdout_eq("alive");
    }
}

#[test]
fn only_the_sandboxs_own_processes_are_listed() {
    for workspace in create_namespaced_workspaces() {
        let listed = workspace.run("", "echo /proc/[0-9]*");
        listed
            .assert_success()
            .assert_that(listed.stdout.split(' ').count() <= 3, "only the shell and its init");
    }
}

#[test]
fn files_outside_keep_their_mode_times_size_and_attributes() {
    for workspace in create_workspace_per_mechanism() {
        workspace.write("$TOP/outside/file", "kept");
        workspace.write("file", "");
        workspace.run_unsandboxed("ln -s $TOP/outside/file link").assert_success();
        let get_ctime = || {
            let file = workspace.path("$TOP/outside/file").metadata().unwrap();
            (file.ctime(), file.ctime_nsec())
        };
        let before = get_ctime();
        for change in [
            "chmod(p, 0o666)",
            "utime(p, (1, 1))",
            "truncate(p, 1)",
            "chown(p, -1, getgid())",
            "setxattr(p, 'user.x', b'x')",
        ] {
            let program = format!(
                "from os import *\nfor p in ['$TOP/outside/file', 'link', 'file']:
                try: {change}; print(p)
                except OSError: pass"
            );
            for flags in ["", "--write . --read $TOP/outside"] {
                workspace.run_python(flags, &program).assert_stdout_eq("file");
            }
        }
        assert_eq!(get_ctime(), before, "{:?}", workspace.backend);
    }
}

#[test]
fn host_shared_memory_is_inaccessible() {
    for workspace in create_workspace_per_mechanism() {
        let created =
            workspace.run_unsandboxed("ipcmk --shmem 4096 --mode 600 | grep -o '[0-9]*$'");
        let remove = format!("ipcrm -m {}", created.assert_success().stdout);
        let inside = workspace.run("", &remove);
        workspace.run_unsandboxed(&remove).assert_success();
        inside.assert_failure();
        if workspace.backend != Backend::Landlock {
            workspace.run("", "ipcmk --shmem 4096").assert_success();
        }
    }
}

/// Docker's default seccomp profile blocks `unshare` and `pidfd_getfd`.
#[test]
fn landlock_backend_works_in_a_container_but_cannot_create_unix_sockets() {
    let syscalls = format!("{},{}", libc::SYS_unshare, libc::SYS_pidfd_getfd);
    for workspace in create_workspaces(&[Backend::Landlock]) {
        workspace.install(crate::PROBE, "$TOP/outside/probe");
        let workspace = workspace
            .with_wrapper(&format!("$TOP/outside/probe forbid {syscalls}"))
            .with_flags("--deny .env");
        let listener = create_unix_listener(&workspace, "host.sock");
        workspace.write(".env", "");
        let script =
            "umask 77; mkdir made; touch made/file; chmod g+r made/file; stat -c %a made/file";
        workspace
            .run("", &format!("{script}; ! cat .env"))
            .assert_stdout_eq("640")
            .assert_stderr_contains("no Unix socket");
        run_socket_program(
            &workspace,
            "--net host",
            "socket().bind(('127.0.0.1', 0)); socketpair()",
        )
        .assert_success();
        run_socket_program(&workspace, "", "socket(AF_UNIX).connect('host.sock')").assert_failure();
        run_socket_program(&workspace, "", "socketpair()[0].bind('made/.env')").assert_failure();
        workspace.run("--socket host.sock", "true").assert_rejected("pidfd_getfd");
        assert_would_block(listener.accept());
    }
}

#[test]
fn unix_sockets_work_in_a_container_if_landlock_restricts_them() {
    for workspace in create_workspaces(&[Backend::Landlock]) {
        workspace.install(crate::PROBE, "$TOP/outside/probe");
        let workspace =
            workspace.with_wrapper(&format!("$TOP/outside/probe forbid {}", libc::SYS_pidfd_getfd));
        workspace.mkdir("kept");
        let run = |program| run_socket_program(&workspace, "--write . --read kept", program);
        let private_socket =
            run("s = socket(AF_UNIX); s.bind('own'); s.listen(); socket(AF_UNIX).connect('own')");
        match private_socket.report["layers"]["landlock"].as_u64() {
            Some(9..) => private_socket.assert_success(),
            _ => private_socket.assert_failure().assert_stderr_contains("no Unix socket"),
        };
        run("socket(AF_UNIX).bind('kept/own')").assert_failure();
        assert!(!workspace.exists("kept/own"));
    }
}

#[test]
fn without_landlock_no_grant_exposes_host_processes() {
    with_private_mounts(|_| {
        for workspace in create_workspaces_with_landlock_abi(1)
            .filter(|workspace| workspace.backend == Backend::Userns)
        {
            workspace.mkdir("a root/proc");
            run_as_root(&workspace.expand("mount -t proc proc '$TOP/work/a root/proc'"));
            workspace.run("", "true").assert_rejected("a root/proc");
            workspace.run("--write $TOP/outside", "true").assert_success();
            run_as_root(&workspace.expand("umount '$TOP/work/a root/proc'"));
        }
    });
}
