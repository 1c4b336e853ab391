//! Programs work by default on hosts whose users, directories and configuration differ from Debian's.

use ravelin_tests::CALLER;
use ravelin_tests::machine::Machine;
use ravelin_tests::mounts::{run_as_root, with_private_mounts};
use ravelin_tests::process::{CommandOutput, RunningCommand};
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_namespaced_workspaces, create_workspace_per_backend,
};

fn create_workspaces_on(machine: &Machine) -> impl Iterator<Item = Workspace> {
    create_workspace_per_backend().map(|workspace| workspace.with_machine(machine))
}

#[test]
fn cpu_topology_matches_the_host_and_the_rest_of_sys_is_hidden() {
    let script = "lscpu --parse; lscpu --caches; getconf _NPROCESSORS_CONF";
    for workspace in create_workspace_per_backend() {
        let expected = workspace.run_unsandboxed(script);
        workspace.run("", script).assert_stdout_eq(expected.assert_success().stdout.trim_end());
        workspace.run("", "cat /sys/class/net/lo/address").assert_failure();
        let online = "/sys/devices/system/cpu/online";
        workspace.run(&format!("--deny {online}"), &format!("cat {online}")).assert_failure();
    }
}

#[test]
fn user_from_a_directory_service_has_a_name_and_a_group() {
    with_private_mounts(|machine| {
        // nss-systemd serves these records, which are in neither `passwd` nor `group`.
        run_as_root(&format!(
            r#"printf 'passwd: files systemd\ngroup: files systemd\n' >/etc/nsswitch.conf
            echo local:x:61298:root,daemon >>/etc/group
            mkdir /run/userdb; cd /run/userdb
            echo '{{"userName": "remote", "uid": {CALLER}, "gid": {CALLER}}}' >remote.user
            echo '{{"groupName": "team", "gid": {CALLER}}}' >team.group
            echo '{{"userName": "colleague", "uid": 61299, "gid": 61299}}' >colleague.user
            ln -s remote.user {CALLER}.user; ln -s team.group {CALLER}.group"#
        ));
        let script = "id --user --name; id --group --name; id --user root";
        for workspace in create_workspaces_on(machine) {
            workspace.run_unsandboxed(script).assert_stdout_eq("remote\nteam\n0");
            workspace.run("", script).assert_stdout_eq("remote\nteam\n0");
            workspace.run("", "id colleague").assert_failure();
            // Local records keep every field, after a failed lookup too.
            let lookups = "getent passwd missing root remote || true; getent group missing local team || true";
            let expected = workspace.run_unsandboxed(lookups).stdout;
            workspace.run("", lookups).assert_stdout_eq(expected.trim_end());
            workspace.run("--deny /etc/passwd", "getent passwd daemon").assert_exit_code(2);
            let search = "grep -rs ^root: /etc/passwd /.ravelin/* | grep /bin/";
            workspace.run("--deny /etc/passwd", search).assert_exit_code(1);
        }
    });
}

#[test]
fn ssh_reads_nested_includes_that_root_owns() {
    with_private_mounts(|machine| {
        run_as_root(&format!(
            r#"cd /etc/ssh; mkdir -p ssh_config.d /etc/site
            echo 'Include ssh_config.d/*.conf' >ssh_config
            echo 'Include "/etc/site/linked.conf"' >ssh_config.d/site.conf
            echo '# {SECRET}' >ssh_config.d/denied.conf
            echo 'ConnectTimeout 17' >/etc/site/real.conf
            ln -s real.conf /etc/site/linked.conf"#
        ));
        for workspace in create_workspaces_on(machine) {
            // ssh needs a user name.
            run_as_root(&format!(
                "grep -q ^caller: /etc/passwd || echo caller:x:{CALLER}:{CALLER}::/:/bin/sh >>/etc/passwd"
            ));
            let output = workspace.run("", "ssh -TG server.test | grep connecttimeout");
            output.assert_stdout_eq("connecttimeout 17");
            workspace.run("", "echo >>/etc/site/real.conf").assert_failure();
            let search = "grep -rs dummy /etc/ssh /.ravelin/* || true";
            workspace
                .run("--deny /etc/ssh/ssh_config.d/denied.conf", search)
                .assert_success()
                .assert_output_lacks(SECRET);
        }
    });
}

#[test]
fn symlinks_to_the_home_and_the_working_directory_exist_in_the_sandbox() {
    for workspace in create_namespaced_workspaces() {
        workspace.write("$TOP/home/user/project/file", "granted");
        workspace.write("$TOP/home/user/key", SECRET);
        workspace.write("$TOP/outside/data/file", "data");
        let links = "ln -s home $TOP/alias; ln -s project $TOP/home/user/current; ln -s $TOP/outside/data $TOP/home/user/data";
        workspace.run_unsandboxed(links).assert_success();
        let script =
            "cat ~/current/file ~/project/file ~/data/file; touch ~/scratch; test ! -e ~/key";
        let mut command = workspace.sandbox_command("--write . --read ~/data");
        command.args(["sh", "-ec", script]).current_dir(workspace.path("$TOP/home/user/project"));
        command.env("HOME", workspace.path("$TOP/alias/user"));
        command.env("PWD", workspace.path("$TOP/alias/user/current"));
        CommandOutput::capture(&mut command).assert_stdout_eq("grantedgranteddata");
        assert!(!workspace.exists("$TOP/home/user/scratch"));
    }
}

#[test]
fn path_entry_that_resolves_into_a_visible_directory_is_kept() {
    for workspace in create_workspace_per_backend() {
        workspace.install("/usr/bin/echo", "$TOP/outside/store/bin/tool");
        workspace.run_unsandboxed("ln -s $TOP/outside/store ~/.profile-link").assert_success();
        let mut command = workspace.sandbox_command("--read $TOP/outside/store");
        command
            .args(["tool", "found"])
            .env("PATH", workspace.expand("$TOP/home/.profile-link/bin:/usr/bin"));
        CommandOutput::capture(&mut command).assert_stdout_eq("found");
    }
}

#[test]
fn programs_in_the_nix_store_run_through_the_system_profile() {
    for backend in [Backend::Userns, Backend::Landlock] {
        let workspace = Workspace::new(backend);
        workspace.install("/usr/bin/echo", "$TOP/outside/store/system/sw/bin/tool");
        workspace.write("$TOP/outside/var/database", SECRET);
        // The wrapper gives the run a root directory of its own, which has `/nix`.
        let wrapper = format!(
            r#"root=$TOP/root; mkdir -p $root; mount -t tmpfs -o mode=755 root $root
            for path in /*; do
                if [ -L $path ]; then cp -P $path $root; elif [ -d $path ] && [ $path != /nix ]; then
                    mkdir $root$path; [ $path = /run ] || mount --rbind $path $root$path
                fi
            done
            mkdir $root/nix $root/old; mount --bind $TOP/outside $root/nix
            ln -s /nix/store/system $root/run/current-system
            pivot_root $root $root/old; cd $TOP/work; umount --lazy /old
            exec setpriv --reuid {CALLER} --regid {CALLER} --clear-groups \
                env -i PATH=/run/current-system/sw/bin:/usr/bin HOME=$TOP/home "$@""#
        );
        let script =
            "tool by PATH; /run/current-system/sw/bin/tool by profile; ! cat /nix/var/database";
        let mut sandbox = workspace.sandbox_command("");
        sandbox.args(["sh", "-ec", script]);
        let mut command = std::process::Command::new("unshare");
        command.args([
            "--mount",
            "--propagation",
            "private",
            "sh",
            "-ec",
            &workspace.expand(&wrapper),
            "sh",
        ]);
        command.arg(sandbox.get_program()).args(sandbox.get_args());
        CommandOutput::capture(&mut command).assert_stdout_eq("by PATH\nby profile");
    }
}

#[test]
fn java_creates_temporary_files_in_a_private_directory() {
    let source = r#"class Main { public static void main(String[] arguments) throws Exception {
        java.io.File.createTempFile("test", null).delete();
        System.out.println("created");
    } }"#;
    for workspace in create_workspace_per_backend() {
        workspace.write("Main.java", source);
        workspace.mkdir("$TOP/a \"quoted\" name");
        let mut command = workspace.sandbox_command("");
        command.args(["java", "Main.java"]).env("TMPDIR", workspace.path("$TOP/a \"quoted\" name"));
        CommandOutput::capture(&mut command).assert_stdout_eq("created");
    }
}

#[test]
fn chown_to_another_user_fails_as_on_the_host_and_fakeroot_emulates_it() {
    let program = "
import os
open('file', 'w').close()
fd = os.open('file', os.O_RDONLY)
for ids in (0, -1), (-1, 0), (-1, -1), (os.getuid(), os.getgid()):
    for call in (
        lambda: os.chown('file', *ids), lambda: os.lchown('file', *ids), lambda: os.fchown(fd, *ids),
        lambda: os.chown('file', *ids, dir_fd=os.open('.', os.O_RDONLY)),
    ):
        try: call(); print(0, end='')
        except OSError as error: print(error.errno, end='')";
    for workspace in create_workspace_per_backend() {
        for flags in ["", "--deny .env"] {
            workspace.run_python(flags, program).assert_stdout_eq("1111111100000000");
        }
        if workspace.backend != Backend::Landlock {
            let script = "fakeroot sh -ec 'chown 12:34 file; stat -c %u:%g file'";
            workspace.run("", script).assert_stdout_eq("12:34");
        }
    }
}

#[test]
fn command_creates_a_pty_but_cannot_open_another_of_its_user() {
    let program = "
import os, pty, sys
pid, master = pty.fork()
if pid == 0:
    os.execvp('sh', ['sh', '-c', 'test -t 0 && echo terminal >/dev/tty'])
print(os.read(master, 8).decode())
os.close(master); os.wait()
os.open(os.ttyname(os.openpty()[1]), os.O_RDWR | os.O_NOCTTY)
os.close(3); os.close(4); os.close(5)
try: os.open(sys.argv[1], os.O_PATH)
except FileNotFoundError: pass
for flags in os.O_RDONLY, os.O_WRONLY, os.O_RDWR:
    try: os.open(sys.argv[1], flags | os.O_NOCTTY)
    except (FileNotFoundError, PermissionError): print('denied')";
    for workspace in create_workspace_per_backend() {
        let host_program = "import os; print(os.ttyname(os.openpty()[1]), flush=True); input()";
        let mut host =
            RunningCommand::start(workspace.command("python3").args(["-c", host_program]));
        let host_terminal = host.read_line();
        let run_with = |flags| {
            CommandOutput::capture(workspace.sandbox_command(flags).args([
                "python3",
                "-c",
                program,
                &host_terminal,
            ]))
        };
        for flags in ["", "--deny .env"] {
            run_with(flags).assert_stdout_eq("terminal\ndenied\ndenied\ndenied");
        }
        let write_under_deny = format!("echo >{host_terminal}");
        workspace.run("--deny .env", &write_under_deny).assert_failure();
        host.send_line("");
        host.finish().assert_success();
    }
}

#[test]
fn shared_directory_is_private_or_the_note_has_a_flag_that_works() {
    let programs = [
        ("/dev/shm", "import multiprocessing; multiprocessing.Lock()"),
        ("/tmp", "import os; os.open('/tmp', os.O_TMPFILE | os.O_RDWR)"),
    ];
    for workspace in create_workspace_per_backend() {
        for (directory, program) in programs {
            workspace.write("program.py", program);
            let output = workspace.run("", "python3 program.py");
            if workspace.backend == Backend::Landlock {
                let flags = format!("--write . --write {directory:?}");
                output.assert_failure().assert_stderr_contains(&flags);
                workspace.run(&flags.replace('"', ""), "python3 program.py").assert_success();
            } else {
                output.assert_success();
            }
        }
        workspace.run_python("", "exit(1)").assert_exit_code(1).assert_output_lacks("ravelin:");
    }
}

#[test]
fn note_names_the_socket_of_the_directory_service() {
    with_private_mounts(|_| {
        run_as_root(&format!(
            r#"echo 'passwd: files systemd' >/etc/nsswitch.conf
            mkdir /run/userdb /run/nslcd
            echo '{{"userName": "remote", "uid": {CALLER}}}' >/run/userdb/remote.user
            ln -s remote.user /run/userdb/{CALLER}.user"#
        ));
        let _service = std::os::unix::net::UnixListener::bind("/run/nslcd/socket").unwrap();
        let workspace = Workspace::new(Backend::Landlock);
        workspace.run("", "id colleague").assert_stderr_contains(r#"--socket "/run/nslcd/socket""#);
        let granted = workspace.run("--socket /run/nslcd/socket", "id colleague");
        granted.assert_exit_code(1).assert_output_lacks("directory service");
    });
}

#[test]
fn working_directory_is_reachable_through_a_temporary_directory_that_is_a_symlink() {
    with_private_mounts(|_| {
        let workspace = Workspace::new(Backend::Userns);
        workspace.write("file", "contents");
        // The mount may hide the original.
        workspace.install(ravelin_tests::get_program_path("ravelin"), "$TOP/home/ravelin");
        run_as_root(&workspace.expand("mount -t tmpfs -o mode=755 var /var; ln -s $TOP /var/tmp"));
        let mut command = workspace.command(workspace.path("$TOP/home/ravelin"));
        command.args(["run", "--via", "userns", "--", "cat", "/var/tmp/work/file"]);
        command.env("PWD", "/var/tmp/work");
        CommandOutput::capture(&mut command).assert_stdout_eq("contents");
    });
}
