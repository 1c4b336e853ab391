//! Which of the host's files and environment variables are visible to a command.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use ravelin_tests::CALLER;
use ravelin_tests::mounts::{run_as_root, with_private_mounts};
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
};

#[test]
fn only_the_working_directory_is_granted_by_default() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/key", SECRET);
        workspace
            .run("", "echo made > new; pwd 2>/dev/null")
            .assert_stdout_eq(&workspace.expand("$TOP/work"));
        assert_eq!(workspace.read("new"), "made\n");
        for attempt in
            ["cat ../outside/key", "ls $TOP/outside", "echo > ../outside/new", "mkdir ../new"]
        {
            workspace.run("", attempt).assert_failure().assert_output_lacks(SECRET);
            workspace.run("--write $TOP", attempt).assert_success();
        }
    }
}

#[test]
fn read_grant_allows_no_change() {
    for workspace in create_workspace_per_backend() {
        for change in [
            "echo >> file",
            "truncate -s 0 file",
            "touch new",
            "mkdir directory",
            "ln -s file link",
            "chmod 600 file",
            "touch -d 2001-01-01 file",
            "mv file moved",
            "rm file",
            "ln file $TOP/work/linked; echo >> $TOP/work/linked",
            "exec 3< file; echo >> /proc/self/fd/3",
        ] {
            workspace.write("$TOP/outside/file", "kept");
            let script = format!("cd $TOP/outside; cat file; {change}");
            let output = workspace.run("--write . --read $TOP/outside", &script);
            output
                .assert_failure()
                .assert_that(output.stdout == "kept", "the file to be read first");
            assert_eq!(workspace.read("$TOP/outside/file"), "kept");
            workspace.run("--write $TOP", &script).assert_success();
        }
    }
}

#[test]
fn most_specific_grant_wins_in_any_order() {
    for workspace in create_workspace_per_backend() {
        workspace.write("vendor/cache/file", "");
        workspace.write("vendor/file", "kept");
        for flags in [
            "--write . --read vendor --write vendor/cache",
            "--write vendor/cache/ --read ./vendor --write .",
        ] {
            workspace
                .run(flags, "touch new vendor/cache/new; cat vendor/file")
                .assert_stdout_eq("kept");
            for change in ["touch vendor/new", "echo > vendor/file", "mv vendor aside"] {
                workspace.run(flags, change).assert_failure();
            }
        }
    }
}

#[test]
fn file_grant_allows_no_sibling() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/log", "one\n");
        workspace.write("$TOP/outside/key", SECRET);
        let flags = "--write . --write $TOP/outside/log";
        workspace
            .run(flags, "echo two >> ../outside/log; cat ../outside/log")
            .assert_stdout_eq("one\ntwo");
        workspace.run(flags, "cat ../outside/key").assert_failure().assert_output_lacks(SECRET);
    }
}

#[test]
fn cwd_grants_nothing() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/key", SECRET);
        for flags in ["--cwd $TOP/outside", "--write . --cwd $TOP/outside"] {
            let output = workspace.run(flags, "cat key");
            output.assert_output_lacks(SECRET).assert_that(output.code != 0, "a failure");
        }
        workspace.run("--read $TOP/outside --cwd $TOP/outside", "cat key").assert_stdout_eq(SECRET);
    }
}

#[test]
fn symlinks_in_the_workspace_grant_no_other_path() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/key", SECRET);
        workspace.run("", "ln -s ../outside out; ln -s $TOP/outside/key key").assert_success();
        for attempt in ["cat out/key", "cat key", "cat /proc/self/root$TOP/outside/key"] {
            workspace.run("", attempt).assert_failure().assert_output_lacks(SECRET);
            workspace.run("--write . --read $TOP/outside", attempt).assert_stdout_eq(SECRET);
        }
        workspace.run("--write . --read out", "cat out/key").assert_rejected("link");
    }
}

#[test]
fn directory_can_be_granted_through_a_symlink() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/outside/v2/tool", "found");
        workspace.run_unsandboxed("ln -s v2 $TOP/outside/current").assert_success();
        workspace
            .run("--read $TOP/outside/current", "cat $TOP/outside/current/tool")
            .assert_stdout_eq("found");
    }
}

#[test]
fn grant_of_a_missing_path_is_rejected_with_that_path() {
    for workspace in create_workspace_per_backend() {
        workspace.run("--write . --read $TOP/misspelt", "touch ran").assert_rejected("misspelt");
        assert!(!workspace.exists("ran"));
    }
}

#[test]
fn workspace_may_be_anywhere_and_have_any_name() {
    for backend in create_workspace_per_backend().map(|workspace| workspace.backend) {
        for parent in ["/tmp", "/var/tmp", "/dev/shm"] {
            let workspace = Workspace::new_in(parent, backend, CALLER);
            workspace.write("$TOP/outside/key", SECRET);
            workspace.run("", "touch new; ! cat ../outside/key").assert_success();
            assert!(workspace.exists("new"));
        }
        let workspace = Workspace::new(backend);
        for name in
            [&b"project"[..], b"two words", b"[id]*", b"line\nbreak", b"caf\xe9", b"x (deleted)"]
        {
            let directory = workspace.path("$TOP/home").join(OsStr::from_bytes(name));
            fs::create_dir(&directory).unwrap();
            workspace.chown_to_caller(&directory);
            let script = "touch new ~/cache; ! cat .env";
            fs::write(directory.join(".env"), SECRET).unwrap();
            let mut command = workspace.sandbox_command("--deny .env");
            CommandOutput::capture(command.args(["sh", "-ec", script]).current_dir(&directory))
                .assert_success();
            assert!(directory.join("new").exists() && !workspace.exists("$TOP/home/cache"));
        }
    }
}

#[test]
fn implicit_workspace_is_never_the_root_or_the_home_directory() {
    for workspace in create_workspace_per_backend() {
        for directory in ["/", "$TOP/home", "$TOP"] {
            let run = |flags| {
                CommandOutput::capture(
                    workspace
                        .sandbox_command(flags)
                        .arg("true")
                        .current_dir(workspace.path(directory)),
                )
            };
            run("").assert_rejected("--write");
            run("--read .").assert_success();
        }
    }
}

#[test]
fn home_is_private_and_contains_no_keys() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/home/.ssh/id_ed25519", SECRET);
        workspace
            .run("", "cat ~/.ssh/id_ed25519 || cat $TOP/home/.ssh/id_ed25519")
            .assert_failure();
        workspace
            .run("--read $TOP/home/.ssh", "cat $TOP/home/.ssh/id_ed25519")
            .assert_stdout_eq(SECRET);
        workspace
            .run("", "mkdir ~/.cache; echo kept > ~/.cache/x; cat ~/.cache/x")
            .assert_stdout_eq("kept");
        workspace.run("", "test ! -e ~/.cache").assert_success();
        assert_eq!(workspace.list_directory("$TOP/home"), [".ssh"]);
    }
}

#[test]
fn temporary_directories_are_private_to_each_run() {
    for workspace in create_namespaced_workspaces() {
        for directory in ["/tmp", "/var/tmp", "/dev/shm", "/run"] {
            let host_file = tempfile::NamedTempFile::new_in(directory).unwrap();
            let script =
                format!("test ! -e {0:?}; echo inside > {0:?}; cat {0:?}", host_file.path());
            workspace.run("", &script).assert_stdout_eq("inside");
            workspace.run("", &script).assert_stdout_eq("inside");
            assert_eq!(fs::read(host_file.path()).unwrap(), b"");
        }
    }
}

#[test]
fn host_temporary_files_are_inaccessible() {
    for workspace in create_workspace_per_backend() {
        for directory in ["/tmp", "/dev/shm"] {
            let other = Workspace::new_in(directory, workspace.backend, CALLER);
            other.write("key", SECRET);
            let path = other.expand("$TOP/work/key");
            workspace.run("", &format!("cat {path}")).assert_failure();
            workspace
                .run(&format!("--read {path}"), &format!("cat {path}"))
                .assert_stdout_eq(SECRET);
        }
    }
}

#[test]
fn only_harmless_devices_exist() {
    for workspace in create_namespaced_workspaces() {
        let devices = workspace.run("", "find /dev -type b -o -type c");
        let harmless = ["null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts/ptmx"];
        let is_harmless = |path: &str| harmless.contains(&path.trim_start_matches("/dev/"));
        devices
            .assert_success()
            .assert_that(devices.stdout.lines().all(is_harmless), "only harmless devices");
    }
    for workspace in create_workspace_per_backend() {
        let script = "head -qc 4 /dev/zero /dev/random /dev/urandom 2>/dev/null | wc -c";
        workspace.run("", script).assert_stdout_eq("12");
    }
}

#[test]
fn environment_is_cleared_except_for_passed_variables() {
    for workspace in create_workspace_per_backend() {
        let env = |flags| {
            CommandOutput::capture(
                workspace.sandbox_command(flags).arg("env").env("API_TOKEN", SECRET),
            )
        };
        env("").assert_success().assert_output_lacks(SECRET).assert_output_lacks("RAVELIN_SOCKET");
        let passed = env("--env API_TOKEN --env MODE=a=b");
        for line in [&format!("API_TOKEN={SECRET}"), "MODE=a=b"] {
            passed.assert_that(passed.stdout.lines().any(|actual| actual == line), line);
        }
        let mut read_environ = workspace.sandbox_command("");
        read_environ.args(["sh", "-c", "cat /proc/$$/environ /proc/$PPID/environ"]);
        CommandOutput::capture(read_environ.env("API_TOKEN", SECRET)).assert_output_lacks(SECRET);
    }
}

#[test]
fn reported_layers_match_the_kernel_state() {
    for workspace in create_workspace_per_backend() {
        for flags in ["", "--net host"] {
            let mut running = workspace.start(flags, "echo ready; read _ || true");
            running.expect_line("ready");
            let command = workspace.find_shell();
            let is_private = |name| {
                command.read_link(&format!("ns/{name}"))
                    != running.process().read_link(&format!("ns/{name}"))
            };
            let private_namespaces: Vec<_> =
                ["cgroup", "ipc", "mnt", "net", "pid", "uts"].map(is_private).into();
            let has_namespaces = workspace.backend != Backend::Landlock;
            let expected = [
                has_namespaces,
                has_namespaces,
                has_namespaces,
                has_namespaces && flags.is_empty(),
                has_namespaces,
                has_namespaces,
            ];
            assert_eq!(private_namespaces, expected, "{:?} {flags}", workspace.backend);
            let count =
                private_namespaces.iter().filter(|private_namespaces| **private_namespaces).count()
                    + usize::from(is_private("user"));
            assert_eq!(
                [command.read_status_field("Seccomp"), command.read_status_field("NoNewPrivs")],
                ["2", "1"]
            );

            let output = running.finish();
            let layers = &output.assert_report_eq("via", workspace.backend.name()).report["layers"];
            output.assert_that(
                layers["namespaces"].as_array().unwrap().len() == count,
                "each namespace",
            );
            output.assert_that(
                layers["seccomp"] == true && layers["no_new_privs"] == true,
                "the filters",
            );
            output.assert_that(layers["landlock"].as_u64() >= Some(1), "Landlock's ABI");
            output
                .assert_report_eq("kind", (workspace.backend == Backend::Helper).then_some("dev"));
        }
    }
}

#[test]
fn system_directories_are_read_only_even_where_the_caller_may_write() {
    with_private_mounts(|machine| {
        run_as_root(&format!(
            "mount -t tmpfs -o uid={CALLER} local /usr/local/src
            install -d -o {CALLER} /etc/own"
        ));
        for workspace in
            create_workspace_per_backend().map(|workspace| workspace.with_machine(machine))
        {
            for directory in ["/etc/own", "/usr/local/src"] {
                workspace.run("", &format!("ls {directory}")).assert_success();
                workspace.run("", &format!("touch {directory}/new")).assert_failure();
                workspace
                    .run(&format!("--write {directory}"), &format!("touch {directory}/new"))
                    .assert_success();
            }
        }
    });
}

#[test]
fn rootfs_is_never_stale() {
    with_private_mounts(|machine| {
        for workspace in
            create_workspace_per_backend().map(|workspace| workspace.with_machine(machine))
        {
            workspace.mkdir("disk");
            for (change, script, expected) in [
                ("echo 1 > /etc/new; mv /etc/new /etc/setting", "cat /etc/setting", "1"),
                ("echo 2 > /run/2; mount --bind /run/2 /etc/setting", "cat /etc/setting", "2"),
                ("umount /etc/setting", "cat /etc/setting", "1"),
                (
                    "mount -t tmpfs a /usr/local/src; touch /usr/local/src/3",
                    "ls /usr/local/src",
                    "3",
                ),
                (
                    "mount -t tmpfs b /usr/local/src; touch /usr/local/src/4",
                    "ls /usr/local/src",
                    "4",
                ),
                ("mount -t tmpfs c $TOP/work/disk; touch $TOP/work/disk/5", "ls disk", "5"),
                ("umount $TOP/work/disk", "ls disk", ""),
                ("mv $TOP/work $TOP/old; mkdir $TOP/work; touch $TOP/work/6", "ls", "6"),
                // As on hosts where a resolver keeps its file in /run.
                ("echo 7 > /run/7; ln -sf /run/7 /etc/resolv.conf", "cat /etc/resolv.conf", "7"),
                ("echo 8 > /run/new; mv /run/new /run/7", "cat /etc/resolv.conf", "8"),
            ] {
                // After one run, the helper has prepared the next sandbox.
                workspace.run("--net host", "true").assert_success();
                run_as_root(&workspace.expand(change));
                workspace.run("--net host", script).assert_stdout_eq(expected);
            }
        }
    });
}

#[test]
fn mounts_under_a_read_grant_are_read_only_even_if_mounted_later() {
    with_private_mounts(|machine| {
        for workspace in
            create_workspace_per_backend().map(|workspace| workspace.with_machine(machine))
        {
            let mount = |name| {
                run_as_root(
                    &workspace
                        .expand(&format!("mount -t tmpfs -o uid={CALLER} x $TOP/outside/{name}")),
                );
            };
            workspace.run_unsandboxed("mkdir ../outside/early ../outside/late").assert_success();
            mount("early");
            let script = "echo ready; read _; cd $TOP/outside; touch early/new || touch late/new";
            let mut running = workspace.start("--read $TOP/outside", script);
            running.expect_line("ready");
            mount("late");
            running.send_line("go");
            running.finish().assert_failure();
            workspace
                .run("--write $TOP/outside", "cd $TOP/outside; touch early/new late/new")
                .assert_success();
            run_as_root(&workspace.expand("umount $TOP/outside/early $TOP/outside/late"));
        }
    });
}
