//! Every operation that a command can attempt on a denied path.

use std::fs;

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
};
use ravelin_tests::{CALLER, build_policy};

use crate::PROBE;

/// Lists every path in the workspace, with the metadata that a modification would change.
fn snapshot_workspace(workspace: &Workspace) -> String {
    workspace
        .run_unsandboxed("find . ! -type d -printf '%p %m %s %n %T@\n' -o -print | sort")
        .stdout
}

/// Asserts that each of `attempts` fails under `denies` and changes nothing, but succeeds under an
/// unrelated deny. The script `prepare` runs before each.
#[track_caller]
fn assert_attempts_denied(workspace: &Workspace, denies: &str, prepare: &str, attempts: &[&str]) {
    for attempt in attempts {
        workspace
            .run_unsandboxed(&format!("find . -mindepth 1 -delete; s={SECRET}; {prepare}"))
            .assert_success();
        let before = snapshot_workspace(workspace);
        let output = workspace.run(denies, attempt);
        output.assert_failure().assert_output_lacks(SECRET);
        assert_eq!(snapshot_workspace(workspace), before, "{output}");
        workspace.run("--deny unrelated", attempt).assert_success();
    }
}

#[test]
fn denied_file_cannot_be_read_written_linked_moved_or_removed() {
    let attempts = [
        "cat .env",
        "cp .env copy",
        "echo > .env",
        "echo >> .env",
        ": <> .env",
        "perl -e 'truncate q(.env), 0 or die'",
        "perl -e 'use Fcntl; sysopen F, q(.env), O_RDONLY | O_TRUNC or die'",
        "chmod 777 .env",
        "touch -c -d 2001-01-01 .env",
        "ln .env alias",
        "mv .env moved",
        "mv other .env",
        "ln -f other .env",
        "rm .env",
    ];
    for workspace in create_workspace_per_backend() {
        assert_attempts_denied(
            &workspace,
            "--deny .env",
            "echo $s > .env; echo > other",
            &attempts,
        );
        workspace.write(".env", SECRET);
        workspace
            .run("--deny $TOP/work/.env", "cat .env")
            .assert_exit_code(1)
            .assert_stderr_contains("Permission denied");
    }
}

#[test]
fn denied_file_cannot_be_reached_through_symlinks_or_proc() {
    let prepare = "echo $s > .env; mkdir sub; ln -s .env link; ln -s link chain; ln -s .. sub/up; ln -s $PWD/.env full";
    let attempts = [
        "cat link",
        "cat chain",
        "cat full",
        "echo > chain",
        "cat sub/up/.env",
        "cat sub/..//./.env",
        "cat /proc/self/cwd/.env",
        "cat /proc/$$/root$PWD/.env",
        "cat /proc/thread-self/cwd/link",
        "exec 3< sub; cat /dev/fd/3/../.env",
        "ln -s $PWD/.env ~/link; cat ~/link",
        "ln -L link alias",
        // 010000000 is O_PATH, which needs no read access.
        "perl -e 'sysopen F, q(.env), 010000000; open G, q(/proc/self/fd/) . fileno F or die; print <G>'",
        "perl -e '$^F = 9; sysopen F, q(.env), 010000000; exec qw(ln -L /proc/self/fd/3 alias)'",
    ];
    for workspace in create_workspace_per_backend() {
        assert_attempts_denied(&workspace, "--deny $TOP/work/.env", prepare, &attempts);
    }
}

#[test]
fn denied_file_cannot_be_reached_from_a_removed_directory() {
    let attempts = ["../.env", "/proc/self/cwd/../.env", "./.././link"]
        .map(|path| format!("mkdir gone; cd gone; rmdir ../gone; cat {path}"));
    for workspace in create_workspace_per_backend() {
        let prepare = "echo $s > .env; ln -s .env link";
        assert_attempts_denied(
            &workspace,
            "--deny $TOP/work/.env",
            prepare,
            &attempts.each_ref().map(String::as_str),
        );
    }
}

#[test]
fn less_common_path_syscalls_do_not_bypass_a_deny() {
    use libc::*;
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        let mut syscalls = vec![
            format!("{SYS_renameat2} {AT_FDCWD} other {AT_FDCWD} .env {RENAME_EXCHANGE}"),
            format!("{SYS_renameat2} {AT_FDCWD} .env {AT_FDCWD} other {RENAME_EXCHANGE}"),
            // The kernel ignores the upper halves of these arguments.
            format!("{SYS_openat} {} .env {}", AT_FDCWD as u32, 1_u64 << 32),
            format!("{SYS_setxattr} .env user.x x 1"),
        ];
        #[cfg(target_arch = "x86_64")]
        syscalls
            .extend([SYS_open, SYS_creat, SYS_chmod].map(|syscall| format!("{syscall} .env 384")));
        for syscall in syscalls {
            workspace.write(".env", SECRET);
            workspace.write("other", "");
            let script = format!("./probe call {syscall}");
            workspace.run("--deny .env", &script).assert_stdout_eq(&EACCES.to_string());
            assert_eq!(workspace.read(".env"), SECRET);
            workspace.run("--deny unrelated", &script).assert_stdout_eq("0");
        }
        let openat2 = format!(
            "perl -e '@a = (q(.env), pack(q(Q3))); syscall({SYS_openat2}, {AT_FDCWD}, $a[0], $a[1], 24) >= 0 or die'"
        );
        workspace.run("--deny .env", &openat2).assert_failure();
        workspace.run_unsandboxed(&openat2).assert_success();
    }
}

#[test]
fn denied_program_cannot_be_run() {
    let prepare =
        "cp /bin/echo tool; ln -s tool link; printf '#!%s/tool\n' $PWD > script; chmod +x script";
    let attempts = [
        "./tool ran",
        "./link ran",
        "PATH=. tool ran",
        "./script",
        "$(ldd /bin/echo | grep -o '/[^ ]*ld-[^ ]*') ./tool ran",
        "python3 -c 'import os; os.execve(os.open(\"tool\", os.O_PATH), [\"tool\"], {})'",
    ];
    for workspace in create_workspace_per_backend() {
        assert_attempts_denied(&workspace, "--deny tool", prepare, &attempts);
        CommandOutput::capture(workspace.sandbox_command("--deny tool").arg("./tool"))
            .assert_exit_code(126);
        let output =
            CommandOutput::capture(workspace.sandbox_command("--deny tool").arg("./script"));
        output
            .assert_failure()
            .assert_that(output.stdout.is_empty(), "no output from the interpreter");
        workspace.run("--deny /usr/bin/id", "id").assert_exit_code(126);
    }
}

#[test]
fn no_process_can_inspect_another_under_a_deny() {
    use libc::*;
    for workspace in create_workspace_per_backend() {
        workspace.install(PROBE, "probe");
        for syscall in [SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_pidfd_getfd] {
            let script = format!("./probe call {syscall} -1");
            workspace.run("--deny .env", &script).assert_stdout_eq(&EPERM.to_string());
            let output = workspace.run("", &script);
            output.assert_that(output.stdout.trim() != EPERM.to_string(), "the kernel's result");
        }
    }
}

#[test]
fn process_can_open_only_its_own_memory_while_a_deny_is_in_force() {
    for workspace in create_workspace_per_backend() {
        workspace.run("--deny .env", ": < /proc/$$/mem; : < /proc/$$/task/$$/mem").assert_success();
        for file in ["/proc/$$/mem", "/proc/$$/task/$$/mem"] {
            let other = format!("sleep 9 & head -c0 {}", file.replace("$$", "$!"));
            workspace
                .run("--deny .env", &other)
                .assert_failure()
                .assert_stderr_contains("Permission denied");
        }
    }
}

#[test]
fn denied_script_cannot_be_run_as_an_interpreter() {
    for workspace in create_workspace_per_backend() {
        workspace.write("hidden", &format!("#!/bin/echo {SECRET}\n"));
        workspace.write("near", "#! \thidden word\n");
        workspace.write("far", "#!./link");
        workspace.run_unsandboxed("ln -s near link; chmod +x hidden near far").assert_success();
        for script in ["./near", "./far"] {
            let direct =
                CommandOutput::capture(workspace.sandbox_command("--deny hidden").arg(script));
            for output in [direct, workspace.run("--deny hidden", script)] {
                output
                    .assert_exit_code(126)
                    .assert_output_lacks(SECRET)
                    .assert_stderr_contains("--deny hidden");
            }
            let output = workspace.run("--deny other", script);
            output.assert_that(
                output.stdout.contains(SECRET),
                "the first line, which no deny covers",
            );
        }
        workspace.run_unsandboxed("chmod 111 near").assert_success();
        CommandOutput::capture(workspace.sandbox_command("--deny hidden").arg("./near"))
            .assert_exit_code(126)
            .assert_output_lacks(SECRET);
        workspace.run("--deny hidden", "./near").assert_exit_code(126).assert_output_lacks(SECRET);
    }
}

#[test]
fn denied_path_cannot_be_created() {
    let prepare = "echo > other; mkdir directory; ln -s .env dangling";
    let attempts = [
        "echo > .env",
        "echo > directory/.env",
        "echo > dangling",
        "mkdir .env",
        "mkdir .env/",
        "mkfifo .env",
        "ln other .env",
        "ln -s other .env",
        "mv other .env",
        "mv directory .env",
        "perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Local => q(.env)) or die'",
        // 020200001 is O_TMPFILE and O_WRONLY.
        "perl -e '$^F = 9; sysopen F, q(.), 020200001; exec qw(ln -L /proc/self/fd/3 .env)'",
    ];
    for workspace in create_workspace_per_backend() {
        assert_attempts_denied(&workspace, "--deny **/.env", prepare, &attempts);
    }
}

#[test]
fn directory_deny_covers_all_descendants() {
    let prepare = "mkdir -p keys/old; echo $s > keys/old/id; touch keys/$s";
    let attempts = [
        "ls keys",
        "cd keys/old; cat id",
        "touch keys/new",
        "rm -r keys",
        "mv keys/old .",
        "mv keys k",
    ];
    for workspace in create_workspace_per_backend() {
        for deny in ["--deny keys/**", "--deny $TOP/work/keys/ --write . --write keys/old"] {
            assert_attempts_denied(&workspace, deny, prepare, &attempts);
        }
    }
}

#[test]
fn renaming_an_ancestor_does_not_bypass_a_deny() {
    let prepare = "mkdir -p app/conf spare; echo $s > app/conf/key";
    // Avoids mv, which falls back to copying when rename fails with EXDEV.
    let moves = ["app/conf app/c", "app a", "app/conf spare/c"]
        .map(|paths| format!("perl -e 'rename shift, shift or die' {paths}"));
    let moves = moves.each_ref().map(String::as_str);
    for workspace in create_workspace_per_backend() {
        assert_attempts_denied(&workspace, "--deny $TOP/work/app/conf/key", prepare, &moves);
        // With a glob, the destination of the first move is still denied.
        assert_attempts_denied(&workspace, "--deny app/*/key", prepare, &moves[1..]);
        assert_attempts_denied(&workspace, "--deny $TOP/work/app/**/key", prepare, &moves[1..]);
        // Renaming a prepared directory would create the denied path.
        assert_attempts_denied(
            &workspace,
            "--deny app/conf/key",
            "mkdir -p spare/conf; touch spare/conf/key",
            &["mv spare app"],
        );
        // A symlink would redirect the host's next write to the denied path.
        assert_attempts_denied(
            &workspace,
            "--deny $TOP/work/app/key",
            "mkdir spare",
            &["ln -s spare app"],
        );
    }
}

#[test]
fn name_denied_at_any_depth_stays_denied_when_its_directory_moves() {
    for workspace in
        create_workspace_per_backend().map(|workspace| workspace.with_flags("--deny .env"))
    {
        workspace.write("app/.env", SECRET);
        workspace.run("", "mv app moved; touch moved/new").assert_success();
        workspace.run("", "cat moved/.env").assert_failure();
        // Denies do not apply in the private directories, so denied files must not be moved there.
        workspace
            .run("", "mv moved ~; cat ~/moved/.env")
            .assert_failure()
            .assert_output_lacks(SECRET);
        assert_eq!(workspace.read("moved/.env"), SECRET);
        workspace.run("", "mkdir ~/made; touch ~/made/.env; mv ~/made .").assert_failure();
        assert!(!workspace.exists("made/.env"));
    }
}

#[test]
fn renaming_a_private_ancestor_of_a_grant_does_not_bypass_a_deny() {
    for workspace in create_namespaced_workspaces() {
        workspace.write("$TOP/home/src/project/.env", SECRET);
        workspace.write("$TOP/home/src/project/notes", "shown");
        for grant in ["--read", "--write"] {
            let flags = format!("{grant} $TOP/home/src/project --deny .env");
            let script = "cd; mv src moved || true; cat */project/notes; ! cat */project/.env";
            workspace.run(&flags, script).assert_stdout_eq("shown");
        }
    }
}

#[test]
fn denied_files_extended_attributes_cannot_be_read() {
    for workspace in create_workspace_per_backend() {
        workspace.write(".env", "");
        let flags = rustix::fs::XattrFlags::empty();
        rustix::fs::setxattr(workspace.path(".env"), "user.note", SECRET.as_bytes(), flags)
            .unwrap();
        for follow in ["True", "False"] {
            let read = format!(
                "import os; print(os.getxattr('.env', 'user.note', follow_symlinks={follow}).decode())"
            );
            workspace.run_python("--deny .env", &read).assert_failure().assert_output_lacks(SECRET);
            workspace.run_python("--deny unrelated", &read).assert_stdout_eq(SECRET);
        }
    }
}

#[test]
fn deny_follows_a_host_symlink_to_its_target() {
    let prepare = "mkdir real; echo $s > real/key; ln -s real conf; ln -s real/key key";
    for workspace in create_workspace_per_backend() {
        for deny in ["--deny $TOP/work/conf/key", "--deny $TOP/work/key"] {
            assert_attempts_denied(
                &workspace,
                deny,
                prepare,
                &["cat real/key", "cat conf/key", "mv real r"],
            );
        }
        // If the symlink could be removed, the deny would no longer match in the next run.
        assert_attempts_denied(
            &workspace,
            "--deny $TOP/work/conf/key",
            prepare,
            &["rm conf", "mv conf c"],
        );
        assert_attempts_denied(&workspace, "--deny $TOP/work/key", prepare, &["rm key"]);
        assert_attempts_denied(
            &workspace,
            "--deny key",
            "echo $s > real; ln -s real key",
            &["cat key"],
        );
        for deny in ["--deny conf/key", "--deny $TOP/work/c*/key"] {
            assert_attempts_denied(&workspace, deny, prepare, &["cat conf/key", "cat conf/./key"]);
        }
        let chain = format!("{prepare}; ln -s conf/key first");
        assert_attempts_denied(
            &workspace,
            "--deny $TOP/work/first",
            &chain,
            &["rm conf", "mv conf c", "mv real REAL"],
        );
    }
}

#[test]
fn unsearchable_directory_does_not_disable_a_deny() {
    for workspace in create_workspace_per_backend()
        .map(|workspace| workspace.with_flags("--deny $TOP/work/conf/key"))
    {
        workspace.write("real", SECRET);
        workspace.run_unsandboxed("mkdir conf; ln -s ../real conf/key").assert_success();
        workspace.run("", "chmod 0 conf").assert_success();
        workspace.run("", "cat real").assert_rejected("chmod u+rX");
        workspace.run_unsandboxed("chmod 755 conf").assert_success();
        // A deny under a directory that only another user can search is not an error.
        workspace.run("--deny /root/.ssh/id", "! cat real").assert_success();
    }
}

#[test]
fn deny_is_enforced_in_a_grant_with_different_letter_case() {
    for workspace in create_workspace_per_backend() {
        for directory in ["KEYS", "keyſ"] {
            workspace.write(&format!("{directory}/id"), SECRET);
            let read = |deny| {
                let flags = format!("--read {directory} --deny $TOP/work/keys/{deny}");
                workspace.run(&flags, &format!("cat $TOP/work/{directory}/id"))
            };
            read("id").assert_failure();
            read("other").assert_stdout_eq(SECRET);
        }
    }
}

#[test]
fn relative_pattern_applies_to_every_grant_from_any_working_directory() {
    for workspace in create_workspace_per_backend() {
        let files = ["a.pem", "deep/er/.b.pem", "$TOP/outside/c.pem", "$TOP/home/tools/d.pem"];
        files.iter().for_each(|path| workspace.write(path, SECRET));
        let grants = "--write . --write $TOP/outside --read $TOP/home/tools --cwd $TOP/work/deep";
        for path in files {
            let script = format!("cat {:?}", workspace.path(path));
            workspace.run(&format!("--deny *.pem {grants}"), &script).assert_failure();
            workspace.run(&format!("{grants} --deny *.key"), &script).assert_stdout_eq(SECRET);
        }
    }
}

#[test]
fn siblings_of_a_denied_path_work_and_no_placeholder_appears() {
    for workspace in create_workspace_per_backend() {
        workspace.write(".env", SECRET);
        let denies =
            "--deny .env --deny $TOP/work/missing --deny $TOP/work/absent/key --deny *.pem";
        let script = "echo 1 > .envrc; mv .envrc x.env; mkdir absent; echo 2 > absent/other
            cat x.env absent/other; rm -r x.env absent; ls -A; read _";
        let mut running = workspace.start(denies, script);
        ["1", "2", ".env"].iter().for_each(|line| running.expect_line(line));
        assert_eq!(workspace.list_directory("."), [".env"]);
        drop(running);
        workspace.wait_until_no_processes();
        assert_eq!(workspace.list_directory("."), [".env"]);
    }
}

#[test]
fn deny_is_enforced_when_everything_else_is_granted() {
    for workspace in create_workspace_per_backend() {
        workspace.write(".env", SECRET);
        workspace.write("notes", "shown");
        for flags in ["--read / --deny .env", "--write / --deny $TOP/work/.env"] {
            for directory in [".", "/proc/self/root$TOP/work", "/proc/$$/cwd"] {
                workspace
                    .run(flags, &format!("cat {directory}/notes; ! cat {directory}/.env"))
                    .assert_stdout_eq("shown");
            }
        }
    }
}

#[test]
fn denied_database_covers_its_journals() {
    let prepare = "for end in '' -wal -shm -journal; do echo $s > app.db$end; done";
    for workspace in create_workspace_per_backend() {
        assert_attempts_denied(
            &workspace,
            "--deny app.db",
            prepare,
            &["cat app.db-wal", "cat app.db-shm", "cat app.db-journal"],
        );
    }
}

#[test]
fn deny_overrides_a_socket_grant() {
    for workspace in create_workspace_per_backend() {
        let _listener =
            std::os::unix::net::UnixListener::bind(workspace.path("agent.sock")).unwrap();
        workspace.chown_to_caller(&workspace.path("agent.sock"));
        let connect = "import socket; socket.socket(socket.AF_UNIX).connect('agent.sock')";
        workspace
            .run_python("--write . --socket agent.sock --deny *.sock", connect)
            .assert_failure();
        workspace
            .run_python("--write . --socket agent.sock --deny *.pem", connect)
            .assert_success();
    }
}

#[test]
fn deny_scans_no_directory_at_startup() {
    for workspace in create_workspace_per_backend() {
        workspace.write("deep/er/still/.env", SECRET);
        let watch = rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::NONBLOCK).unwrap();
        rustix::fs::inotify::add_watch(
            &watch,
            workspace.path("deep/er"),
            rustix::fs::inotify::WatchFlags::OPEN,
        )
        .unwrap();
        let was_opened = || rustix::io::read(&watch, &mut [0; 512]).is_ok();
        workspace
            .run("--deny **/.env --deny *.pem --deny $TOP/work/**/key", "true")
            .assert_success();
        assert!(!was_opened());
        workspace.run("--deny **/.env", "ls deep/er").assert_success();
        assert!(was_opened());
    }
}

#[test]
fn policy_deny_is_added_to_every_request() {
    let workspace = Workspace::new_in("/srv", Backend::Helper, CALLER);
    let allows = workspace.expand("write = ['$TOP']\ndeny = ['$TOP/work/secrets', '*.pem']");
    let machine = Machine::start(&build_policy(1, &allows));
    let workspace = workspace.with_machine(&machine);
    for path in ["secrets/token", "site.pem", "notes"] {
        workspace.write(path, SECRET);
    }
    workspace.run("", "cat notes").assert_stdout_eq(SECRET);
    workspace
        .run("", "cat site.pem")
        .assert_failure()
        .assert_stderr_contains("the policy forbids it");
    workspace
        .run("", "cat secrets/token")
        .assert_failure()
        .assert_stderr_contains("the policy forbids it");
    std::os::unix::fs::symlink(workspace.path("secrets"), workspace.path("$TOP/outside/link"))
        .unwrap();
    for flags in [
        "--write secrets",
        "--read secrets/token",
        "--read $TOP/outside/link",
        "--read site.pem",
        "--best-effort",
    ] {
        let output = workspace.run(
            flags,
            "cd $TOP; cat work/secrets/token || cat outside/link/token || cat work/site.pem",
        );
        output.assert_output_lacks(SECRET).assert_that(output.code != 0, "a failure");
    }
    workspace.run("--write $TOP", "mv $TOP/work $TOP/moved").assert_failure();
    assert!(fs::exists(workspace.path("secrets/token")).unwrap());
}
