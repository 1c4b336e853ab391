//! `confine`, for a command that the caller spawns.

use std::fs;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ravelin::{Error, Sandbox};
use ravelin_tests::workspace::{Backend, SECRET};
use tracing::{Event, Level, Metadata, span};

use crate::{resolve_path, run_as_caller};

const READ_BOTH: &str = "echo shown >file; cat file ../outside/key";

#[track_caller]
fn assert_key_is_denied(output: Output) {
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(1), &b"shown\n"[..]),
        "{output:?}"
    );
    assert!(String::from_utf8_lossy(&output.stderr).contains("Permission denied"));
}

#[test]
fn std_and_tokio_commands_are_confined_and_their_parent_is_not() {
    run_as_caller(&[Backend::Landlock], |sandbox| {
        fs::write("../outside/key", SECRET).unwrap();
        let mut command = Command::new("sh");
        assert!(sandbox.confine(&mut command).unwrap().isolates_files);
        assert_key_is_denied(command.args(["-c", READ_BOTH]).output().unwrap());
        assert_key_is_denied(command.output().unwrap());

        let mut command = tokio::process::Command::new("sh");
        sandbox.confine(command.as_std_mut()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        assert_key_is_denied(
            runtime.block_on(async { command.args(["-c", READ_BOTH]).output().await }).unwrap(),
        );
        assert_eq!(fs::read_to_string("../outside/key").unwrap(), SECRET);
    });
}

#[test]
fn moltis_file_sets_environment_defaults_and_rlimits() {
    run_as_caller(&[Backend::Landlock], |_| {
        let sandbox = Sandbox::from_config("[sandbox]\nbackend = 'restricted-host'").unwrap();
        let mut command = Command::new("bash");
        command
            .env("LANG", "C")
            .args(["-c", "echo $PATH $HOME $LANG ${!RAVELIN*} $(ulimit -n) $(ulimit -v)"]);
        assert!(!sandbox.confine(&mut command).unwrap().isolates_files);
        assert_eq!(
            command.output().unwrap().stdout,
            b"/usr/local/bin:/usr/bin:/bin /tmp C 1024 524288\n"
        );
    });
}

#[test]
fn rule_that_needs_a_supervisor_is_rejected() {
    run_as_caller(&[Backend::Landlock], |sandbox| {
        let confine = |sandbox: &Sandbox| sandbox.confine(&mut Command::new("true"));
        assert!(matches!(confine(sandbox.clone().net("example.com")), Err(Error::Refused(_))));
        sandbox.timeout(Duration::from_secs(1));
        assert!(matches!(confine(sandbox), Err(Error::Unenforceable(_))));
        let warnings = confine(sandbox.best_effort(true)).unwrap().warnings;
        assert!(warnings.iter().any(|warning| warning.contains("timeout")));
    });
}

#[derive(Default)]
struct Warnings(Mutex<String>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event) {
        *self.0.lock().unwrap() += &format!("{event:?}");
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn deny_overrides_allow_and_its_side_effect_is_logged() {
    run_as_caller(&[Backend::Landlock], |sandbox| {
        fs::write("file", "").unwrap();
        fs::write("../outside/key", SECRET).unwrap();
        sandbox.write("../outside").deny("../outside/key");
        let mut command = Command::new("sh");
        let warnings = Arc::new(Warnings::default());
        tracing::subscriber::with_default(warnings.clone(), || sandbox.confine(&mut command))
            .unwrap();
        assert_key_is_denied(command.args(["-c", READ_BOTH]).output().unwrap());
        let logged = warnings.0.lock().unwrap();
        assert!(
            logged.contains(resolve_path("").with_file_name("outside").to_str().unwrap()),
            "{logged}"
        );
    });
}

#[test]
fn git_directory_of_a_linked_worktree_is_read_only_unless_it_is_granted() {
    run_as_caller(&[Backend::Landlock], |sandbox| {
        let setup = "git init -q ../outside/main; cd ../outside/main
            git config user.name dummy; git config user.email dummy@example.com
            git commit -qm first --allow-empty; git worktree add -q ../../work";
        assert!(Command::new("sh").args(["-ec", setup]).status().unwrap().success());
        let run_confined = |sandbox: &Sandbox, script: &str| {
            let mut command = Command::new("sh");
            let warnings = sandbox.confine(&mut command).unwrap().warnings;
            (command.args(["-ec", script]).output().unwrap().status.success(), warnings.concat())
        };
        for file in ["hooks/pre-commit", "config"] {
            let (succeeded, warnings) =
                run_confined(sandbox, &format!("echo >>../outside/main/.git/{file}"));
            assert!(!succeeded, "{file} is writable");
            assert!(warnings.contains("main/.git\" read-only"), "{warnings}");
        }
        assert!(run_confined(sandbox, "touch file; git status --short | grep file").0);
        sandbox.write(resolve_path("").with_file_name("outside/main/.git"));
        assert!(run_confined(sandbox, "git add file; git commit -qm second").0);
    });
}
