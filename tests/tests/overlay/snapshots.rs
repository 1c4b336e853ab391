//! Snapshots, restores and forks, through the library.

use std::{env, fs, thread};

use ravelin::{ErrorCode, Overlay, Sandbox, Session};
use ravelin_tests::get_iteration_count;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::create_namespaced_workspaces;

const BACKEND_VARIABLE: &str = "RAVELIN_TEST_INSIDE";
const SETUP: &str =
    "mkdir -p a/b c; for file in top a/one a/b/two c/three; do echo $file >$file; done";
/// Prints every entry with its type, mode, link count and contents.
const DESCRIBE: &str =
    "find . -path ./.git -prune -o -type d -printf '%p %m\\n' -o -printf '%p %y %m %n %l\\n' | sort
    grep -r --exclude-dir .git . . | sort";

/// Executes the calling test again for each backend, as the caller, in a workspace where `SETUP`
/// has run. There, `test` receives a sandbox with the overlay `task`.
fn run_as_caller(test: impl FnOnce(&mut Sandbox, Overlay)) {
    if let Ok(backend) = env::var(BACKEND_VARIABLE) {
        let mut sandbox = Sandbox::new();
        sandbox.via(backend.parse().unwrap()).write_current_dir().overlay("task");
        return test(&mut sandbox, Overlay::create("task").unwrap());
    }
    for workspace in create_namespaced_workspaces() {
        workspace.run_unsandboxed(SETUP).assert_success();
        let mut command = workspace.command("/proc/self/exe");
        command.args(["--exact", thread::current().name().unwrap()]);
        command.env(BACKEND_VARIABLE, workspace.backend.name());
        command.envs(env::var_os("RAVELIN_SOAK").map(|value| ("RAVELIN_SOAK", value)));
        let output = CommandOutput::capture(&mut command);
        output.assert_that(output.stdout.contains("ok. 1 passed"), workspace.backend.name());
    }
}

#[track_caller]
fn get_stdout(mut command: ravelin::Command, script: &str) -> String {
    let output = command.args(["-ec", script]).output().unwrap();
    assert!(output.exit.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn run_script(sandbox: &Sandbox, script: &str) -> String {
    get_stdout(sandbox.command("sh"), script)
}

#[track_caller]
fn exec_script(session: &Session, script: &str) -> String {
    get_stdout(session.command("sh"), script)
}

fn list_layers() -> Vec<fs::DirEntry> {
    let home = env::var("HOME").unwrap();
    fs::read_dir(home + "/.local/state/ravelin/overlays/layers").unwrap().flatten().collect()
}

/// Returns a script of random changes, some of which fail.
fn generate_changes(random: &mut fastrand::Rng) -> String {
    const PATHS: [&str; 9] =
        ["top", "a", "c", "new", "a/one", "a/b", "a/b/two", "c/three", "new/b"];
    let generate_change = |_| {
        let [path, other] = [(); 2].map(|()| PATHS[random.usize(..PATHS.len())]);
        let number = random.u16(..);
        let change = match random.u8(..8) {
            0 | 1 => format!("echo {number} >>{path}"),
            2 => format!("rm -r {path}"),
            3 => format!("rm -rf {path}; mkdir -p {path}"),
            4 => format!("mv -T {path} {other}"),
            5 => format!("chmod 7{}0 {path}", number % 8),
            6 => format!("ln -sT /missing/{number} {path}"),
            _ => format!("mkdir -p {path}; echo {number} >{path}/file"),
        };
        format!("({change}) 2>/dev/null || true\n")
    };
    (0..3).map(generate_change).collect()
}

#[test]
fn restore_returns_to_any_snapshot_and_forks_are_independent() {
    run_as_caller(|sandbox, overlay| {
        overlay.snapshot("empty").unwrap();
        run_script(sandbox, "echo first >top; rm -r c; chmod 0 a/b");
        overlay.snapshot("first").unwrap();
        run_script(sandbox, "echo second >top");
        let fork = overlay.fork("fork").unwrap();
        let mut forked = sandbox.clone();
        run_script(forked.overlay("fork"), "echo forked >>top");
        assert_eq!(run_script(sandbox, "cat top"), "second\n");
        overlay.restore("empty").unwrap();
        assert_eq!(run_script(sandbox, "cat top c/three"), "top\nc/three\n");
        overlay.restore("first").unwrap();
        assert_eq!(run_script(sandbox, "cat top; ls"), "first\na\ntop\n");
        assert_eq!(overlay.get_info().unwrap().snapshots, ["empty", "first"]);
        assert!(overlay.restore("missing").unwrap_err().to_string().contains("no snapshot"));
        assert!(overlay.fork("fork").unwrap_err().to_string().contains("already exists"));

        overlay.discard().unwrap();
        assert_eq!(run_script(&forked, "cat top; ls"), "second\nforked\na\ntop\n");
        let names: Vec<_> = Overlay::list().unwrap().into_iter().map(|info| info.name).collect();
        assert_eq!(names, ["fork"]);
        fork.discard().unwrap();
        assert_eq!(list_layers().len(), 0);
    });
}

#[test]
fn merging_many_snapshots_bounds_the_layers_and_changes_no_state() {
    run_as_caller(|sandbox, overlay| {
        let mut random = fastrand::Rng::with_seed(18);
        let mut states = vec![run_script(sandbox, DESCRIBE)];
        for index in 0..get_iteration_count(40, 600) {
            overlay.snapshot(&index.to_string()).unwrap();
            let changes = generate_changes(&mut random);
            let output = run_script(sandbox, &format!("{DESCRIBE}; echo =; {changes}{DESCRIBE}"));
            let (before, after) = output.split_once("=\n").unwrap();
            assert_eq!(before, states[index], "after snapshot {index}");
            states.push(after.into());
        }
        let mount = run_script(sandbox, "grep -o 'lowerdir=[0-9:]*' /proc/mounts");
        assert!(mount.split(':').count() <= 17, "{mount}");
        Overlay::collect_garbage().unwrap();
        for index in (0..states.len() - 1).step_by(states.len() / 8) {
            overlay.restore(&index.to_string()).unwrap();
            assert_eq!(run_script(sandbox, DESCRIBE), states[index], "snapshot {index}");
        }
    });
}

#[test]
fn running_session_can_be_snapshotted_restored_and_forked() {
    run_as_caller(|sandbox, overlay| {
        let mut random = fastrand::Rng::with_seed(19);
        run_script(sandbox, &generate_changes(&mut random));
        overlay.snapshot("0").unwrap();
        let session = sandbox.start(&format!("overlay-{}", std::process::id())).unwrap();
        let mut states = vec![exec_script(&session, DESCRIBE)];
        let server = exec_script(&session, "touch /tmp/kept; sleep 600 >/dev/null 2>&1 & echo $!");
        for index in 1..get_iteration_count(24, 300) {
            if index % 3 == 0 {
                let earlier = random.usize(..index);
                overlay.restore(&earlier.to_string()).unwrap();
                assert_eq!(
                    exec_script(&session, DESCRIBE),
                    states[earlier],
                    "restore of {earlier}"
                );
            }
            states.push(exec_script(&session, &(generate_changes(&mut random) + DESCRIBE)));
            overlay.snapshot(&index.to_string()).unwrap();
        }
        exec_script(&session, &format!("test -e /tmp/kept; kill {server}"));
        assert!(overlay.get_info().unwrap().is_in_use);
        assert_eq!(overlay.clone().discard().unwrap_err().code(), Some(ErrorCode::TryAgain));
        overlay.fork("fork").unwrap();
        assert_eq!(run_script(sandbox.clone().overlay("fork"), DESCRIBE), states[states.len() - 1]);

        session.stop().unwrap();
        Overlay::collect_garbage().unwrap();
        for (index, state) in states.iter().enumerate().step_by(states.len() / 8) {
            overlay.restore(&index.to_string()).unwrap();
            assert_eq!(run_script(sandbox, DESCRIBE), *state, "snapshot {index}");
        }
    });
}

#[test]
fn restore_in_a_session_reverts_git_and_the_file_api() {
    run_as_caller(|sandbox, overlay| {
        let setup = "git init -q; git config user.name A; git config user.email a@localhost
            git add .; git commit -qm first";
        assert!(std::process::Command::new("sh").args(["-ec", setup]).status().unwrap().success());
        let session = sandbox.start(&format!("overlay-{}", std::process::id())).unwrap();
        overlay.snapshot("start").unwrap();
        session.files().write("top", b"written", ravelin::WriteOptions::default()).unwrap();
        session.files().rename("c", "renamed").unwrap();
        let script = "git mv a b; git checkout -qb topic/one; git commit -qam second
            git config user.name B; git gc -q";
        exec_script(&session, script);
        assert_eq!(fs::read_to_string("top").unwrap(), "top\n");
        overlay.restore("start").unwrap();
        let script =
            "git status --porcelain; git fsck; git log --all --format=%s; git config user.name";
        assert_eq!(exec_script(&session, script), "first\nA\n");
    });
}
