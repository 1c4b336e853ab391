//! A command's credentials, inherited state and allowed system calls.

use std::os::unix::process::CommandExt;

use libc::*;
use ravelin_tests::CALLER;
use ravelin_tests::mounts::{run_as_root, with_private_mounts};
use ravelin_tests::process::{CommandOutput, append_command};
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
    create_workspaces, create_workspaces_with_landlock_abi,
};

use crate::PROBE;

const CAPABILITIES: &str = "grep -E '^Cap(Inh|Prm|Eff|Amb)' /proc/self/status | cut -f2 | uniq";

fn create_root_workspaces() -> impl Iterator<Item = Workspace> {
    create_workspaces(&[Backend::Userns, Backend::Landlock])
        .map(|workspace| Workspace::new_in("/srv", workspace.backend, 0))
}

/// Runs `script` in a sandbox, from a shell that first runs `prelude` as the caller.
fn run_with_prelude(workspace: &Workspace, prelude: &str, script: &str) -> CommandOutput {
    let mut shell = workspace.command("bash");
    shell.args(["-c", &workspace.expand(&format!("{prelude}; exec \"$0\" \"$@\""))]);
    CommandOutput::capture(
        append_command(&mut shell, &workspace.sandbox_command("")).args(["sh", "-ec", script]),
    )
}

#[test]
fn command_has_the_callers_identity_and_no_capability() {
    for workspace in create_workspace_per_backend() {
        let ids = "grep -E '^(Uid|Gid)' /proc/self/status | cut -f2- | tr '\t' '\n' | uniq; id -G";
        workspace.run("", ids).assert_stdout_eq(&format!("{CALLER}\n{CALLER}"));
        workspace.run("", CAPABILITIES).assert_stdout_eq("0000000000000000");
        workspace.run("", "touch new").assert_success();
        workspace
            .run_unsandboxed("stat -c %u:%g new")
            .assert_stdout_eq(&format!("{CALLER}:{CALLER}"));
    }
    for workspace in create_namespaced_workspaces() {
        workspace
            .run("", "grep CapBnd /proc/self/status | cut -f2")
            .assert_stdout_eq("0000000000000000");
    }
}

#[test]
fn grant_does_not_override_file_permissions() {
    for workspace in create_workspace_per_backend() {
        run_as_root(&workspace.expand(&format!(
            "cd $TOP/work; mkdir -m 700 closed; mkdir closed/open
            echo {SECRET} | tee roots groups > closed/open/file; chmod 640 roots groups; chgrp 4242 groups"
        )));
        for flags in ["", "--deny .env"] {
            workspace
                .run(flags, "cat roots || cat groups || cat closed/open/file")
                .assert_failure();
        }
        workspace
            .run("--read closed/open", "cat $TOP/work/closed/open/file")
            .assert_rejected("closed");

        let mut member = workspace.command("setpriv");
        member.uid(0);
        member.args(["--groups", "4242", "--reuid", &CALLER.to_string()]);
        CommandOutput::capture(
            append_command(&mut member, &workspace.sandbox_command("")).args(["cat", "groups"]),
        )
        .assert_stdout_eq(SECRET);
    }
}

#[test]
fn nopasswd_sudo_and_setuid_programs_fail_inside() {
    with_private_mounts(|machine| {
        run_as_root(&format!(
            "echo 'agent:x:{CALLER}:{CALLER}::/:/bin/sh' >> /etc/passwd
            echo 'agent:*:20000::::::' > /etc/shadow
            printf 'Defaults !fqdn, !syslog, !pam_session\nagent ALL=(ALL) NOPASSWD: /usr/bin/id\n' > /etc/sudoers"
        ));
        for workspace in
            create_workspace_per_backend().map(|workspace| workspace.with_machine(machine))
        {
            run_as_root(&workspace.expand("install -m 4755 /usr/bin/id $TOP/work/id"));
            workspace.run_unsandboxed("sudo -n id -u; ./id -u").assert_stdout_eq("0\n0");
            for flags in ["", "--write / --net host"] {
                workspace.run(flags, "sudo -n id -u").assert_failure();
                workspace.run(flags, "./id -u").assert_stdout_eq(&CALLER.to_string());
            }
        }
    });
}

#[test]
fn command_inherits_three_descriptors_and_no_more() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/key", SECRET);
        let prelude = "exec 3< $TOP/outside/key 9< $TOP/outside 200< /";
        // Descriptor 3 is the directory that ls is reading.
        run_with_prelude(&workspace, prelude, "ls /proc/self/fd").assert_stdout_eq("0\n1\n2\n3");
        workspace.run("--deny .env --net host", "ls /proc/self/fd").assert_stdout_eq("0\n1\n2\n3");
    }
}

#[test]
fn directory_as_stdin_grants_no_access() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/key", SECRET);
        let output = run_with_prelude(&workspace, "exec < $TOP/outside", "cat /proc/self/fd/0/key");
        output.assert_output_lacks(SECRET).assert_that(output.code != 0, "a failure");
        run_with_prelude(&workspace, "exec < $TOP/outside/key", "cat").assert_stdout_eq(SECRET);
    }
}

#[test]
fn file_passed_as_a_stream_grants_no_other_access() {
    for workspace in create_workspace_per_backend().chain(create_workspaces_with_landlock_abi(2)) {
        workspace.write("$TOP/outside/file", "kept");
        let get_file_state =
            || workspace.run_unsandboxed("stat -c '%a %s %y' $TOP/outside/file").stdout;
        let before = get_file_state();
        run_with_prelude(&workspace, "exec < $TOP/outside/file", "cat /dev/stdin")
            .assert_stdout_eq("kept");
        for (redirect, change) in [
            ("<", "echo changed > /dev/stdin"),
            ("<", "perl -e 'truncate q(/dev/stdin), 0 or die'"),
            ("<", "perl -e 'chmod 04777, *STDIN or die'"),
            ("<", "touch -c -d 2001-01-01 /dev/stdin"),
            (">>", "chmod 4777 /dev/stdout"),
        ] {
            run_with_prelude(&workspace, &format!("exec {redirect} $TOP/outside/file"), change)
                .assert_failure();
            assert_eq!(get_file_state(), before, "{change} on {:?}", workspace.backend);
        }
        run_with_prelude(&workspace, "exec > own", "chmod 755 /dev/stdout").assert_success();
    }
}

#[test]
fn closed_standard_descriptors_are_not_reused() {
    for workspace in create_workspace_per_backend() {
        run_with_prelude(
            &workspace,
            "exec <&- >&- 2>&-",
            "echo noise; echo noise >&2; cat; touch ran",
        )
        .assert_success();
        assert!(workspace.exists("ran"));
    }
}

#[test]
fn command_starts_with_the_callers_umask_and_no_signal_blocked_or_ignored() {
    for workspace in create_workspace_per_backend() {
        run_with_prelude(&workspace, "umask 027", "touch new; umask; stat -c %a new")
            .assert_stdout_eq("0027\n640");
        for flags in ["", "--deny .env"] {
            let mut grep = workspace.sandbox_command(flags);
            CommandOutput::capture(grep.args(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]))
                .assert_stdout_eq("SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000");
        }
    }
}

/// Returns the value of `$p` with which the shell command `attempt` refers to its own process.
fn get_self_reference(attempt: &str) -> &'static str {
    if attempt.contains("/proc") { "self" } else { "$$" }
}

#[test]
fn supervisor_is_inaccessible_to_the_command() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        for flags in ["", "--deny .env"] {
            for attempt in [
                ": < /proc/$p/mem",
                ": < /proc/$p/fd/0",
                "ls /proc/$p/root/usr",
                "cat /proc/$p/environ",
                "prlimit --nofile=9:9 --pid $p",
                "chrt --idle -p 0 $p",
            ] {
                workspace.run(flags, &format!("p=$PPID; {attempt}")).assert_failure();
                workspace
                    .run(flags, &format!("p={}; {attempt}", get_self_reference(attempt)))
                    .assert_success();
            }
            let seize = format!("./probe call {SYS_ptrace} {PTRACE_SEIZE} $PPID");
            workspace.run(flags, &seize).assert_stdout_eq(&EPERM.to_string());
            workspace
                .run(flags, "kill -STOP $PPID || true; kill -KILL $PPID || true; exit 7")
                .assert_exit_code(7);
        }
    }
}

#[test]
fn dangerous_syscalls_are_filtered() {
    let new_user = CLONE_NEWUSER.to_string();
    // With CLONE_FS the kernel would also reject this clone, but with EINVAL.
    let bad_clone = (CLONE_NEWUSER | CLONE_FS).to_string();
    let [inject_input, inject_input_high_bits, console] =
        [TIOCSTI, TIOCSTI | 1 << 32, TIOCLINUX].map(|request| format!("0 {request} x"));
    let [vsock, packet, crypto] =
        [AF_VSOCK, AF_PACKET, AF_ALG].map(|family| format!("{family} -1"));
    let syscalls = [
        (SYS_unshare, new_user.as_str(), EPERM),
        (SYS_clone, &bad_clone, EPERM),
        (SYS_ioctl, &inject_input, EPERM),
        (SYS_ioctl, &inject_input_high_bits, EPERM),
        (SYS_ioctl, &console, EPERM),
        (SYS_mount, "", EPERM),
        (SYS_chroot, "", EPERM),
        (SYS_socket, &vsock, EAFNOSUPPORT),
        (SYS_socket, &packet, EAFNOSUPPORT),
        (SYS_socket, &crypto, EAFNOSUPPORT),
        (SYS_clone3, "", ENOSYS),
        (SYS_setns, "-1", ENOSYS),
        (SYS_open_tree, "-1", ENOSYS),
        (SYS_move_mount, "-1", ENOSYS),
        (SYS_mount_setattr, "-1", ENOSYS),
        (SYS_fsopen, "", ENOSYS),
        (SYS_pivot_root, "", ENOSYS),
        (SYS_io_uring_setup, "", ENOSYS),
        (SYS_bpf, "-1", ENOSYS),
        (SYS_perf_event_open, "", ENOSYS),
        (SYS_userfaultfd, "-1", ENOSYS),
        (SYS_keyctl, "-1", ENOSYS),
        (SYS_add_key, "", ENOSYS),
        (SYS_open_by_handle_at, "-1", ENOSYS),
        (SYS_fanotify_init, "-1", ENOSYS),
        (SYS_finit_module, "-1", ENOSYS),
        (SYS_syslog, "-1", ENOSYS),
    ];
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        let script: String = syscalls
            .iter()
            .map(|(syscall, args, _)| format!("./probe call {syscall} {args}\n"))
            .collect();
        let errors = syscalls.map(|syscall| syscall.2.to_string());
        for flags in ["--net host", "--net host --deny .env"] {
            workspace.run(flags, &script).assert_stdout_eq(&errors.join("\n"));
            workspace
                .run(flags, &format!("./probe call {SYS_unshare} {CLONE_FS}"))
                .assert_stdout_eq("0");
        }
        // The kernel may lack a few of these system calls, but the other errors come from the
        // filter.
        let unsandboxed = workspace.run_unsandboxed(&script);
        let same_error_count = unsandboxed
            .stdout
            .lines()
            .zip(&errors)
            .filter(|(unsandboxed, inside)| unsandboxed == inside)
            .count();
        unsandboxed
            .assert_success()
            .assert_that(same_error_count < 6, "different errors without a sandbox");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn syscalls_of_other_architectures_are_blocked() {
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        for script in ["./probe ia32".into(), format!("./probe call {}", 0x4000_0000 | SYS_getpid)]
        {
            let output = workspace.run("", &script);
            output.assert_that(
                output.code != 125 && output.stdout != "0\n",
                "the system call to be blocked",
            );
        }
        workspace.run("", &format!("./probe call {SYS_getpid}")).assert_stdout_eq("0");
    }
}

#[test]
fn root_on_a_direct_backend_has_no_capabilities_and_cannot_read_host_secrets() {
    with_private_mounts(|_| {
        let secrets = [
            "/etc/shadow",
            "/etc/ssh/ssh_host_ed25519_key",
            "/etc/ssl/private/site.key",
            "/etc/app.conf",
        ];
        for path in secrets {
            run_as_root(&format!("install -D -m 600 /dev/null {path}; echo {SECRET} > {path}"));
        }
        for workspace in create_root_workspaces() {
            workspace.run("", CAPABILITIES).assert_stdout_eq("0000000000000000");
            workspace
                .run("", "id -un; touch new; python3 -c 'import ssl'; git init -q")
                .assert_stdout_eq("root");
            for path in secrets {
                workspace.run("", &format!("cat {path}")).assert_failure();
                workspace
                    .run(&format!("--read {path}"), &format!("cat {path}"))
                    .assert_stdout_eq(SECRET);
            }
            for change in [
                "touch /etc/passwd",
                "chmod 644 /etc/passwd",
                "echo >> /etc/passwd",
                "mknod null c 1 3",
            ] {
                workspace.run("", change).assert_failure();
            }
        }
    });
}

#[test]
fn root_on_a_direct_backend_cannot_change_sysctls() {
    for workspace in create_root_workspaces() {
        // This sysctl is per UTS namespace, and the test creates a new one.
        let change = "cd /proc/sys/kernel; cat ostype; echo changed > domainname";
        let unshare_command = || {
            let mut unshare = workspace.command("unshare");
            unshare.arg("--uts");
            unshare
        };
        for flags in ["", "--net host"] {
            let output = CommandOutput::capture(
                append_command(&mut unshare_command(), &workspace.sandbox_command(flags))
                    .args(["sh", "-ec", change]),
            );
            output
                .assert_failure()
                .assert_that(output.stdout == "Linux\n", "sysctls to be readable");
        }
        CommandOutput::capture(unshare_command().args(["sh", "-ec", change])).assert_success();
    }
}
