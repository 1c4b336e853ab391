//! Everyday git gives the same status, output and files in a sandbox as on the host.
//!
//! `RAVELIN_TEST_SCENARIO` selects the scenarios whose names contain its value.

use std::env;

use ravelin_tests::get_program_path;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace};

use crate::configuration::{Configuration, list_configurations};
use crate::scenario::{Scenario, parse_scenarios};
use crate::snapshot::{Snapshot, capture_tree, describe_difference};
use crate::{assert_no_differences, is_full_run};

const PRELUDE: &str = include_str!("prelude.sh");
const OUTPUT_KEY: &str = "(command's output)";
const DIRECTORIES: [&str; 3] = ["work", "home", "remotes"];

/// A workspace that is restored to the same state, at the same path, before each run.
struct Fixture {
    workspace: Workspace,
}

impl Fixture {
    fn new() -> Self {
        let fixture = Self { workspace: Workspace::new(Backend::Userns) };
        fixture.run_unsandboxed(include_str!("fixture.sh")).assert_success();
        let directories = DIRECTORIES.join(" ");
        fixture
            .run_unsandboxed(&format!("cd $TOP; tar -cf fixture.tar {directories}"))
            .assert_success();
        fixture
    }

    fn run_unsandboxed(&self, script: &str) -> CommandOutput {
        self.workspace.run_unsandboxed(&format!("{PRELUDE}{script}"))
    }

    /// Replaces the host's files with those that a new sandbox sees in the overlay, and removes that.
    fn extract_overlay(&self) {
        // The first listing of a directory can alter its change time, on which `tar` would fail.
        let ravelin = get_program_path("ravelin");
        let script = format!(
            "for record in ~/.local/state/ravelin/overlays/names/task/trees/*; do
                trees=\"$trees --read /$(readlink $record | cut -d/ -f2-)\"
            done
            {} run --via userns --overlay task --read . --read ../remotes $trees \
                -- sh -ec 'cd $TOP; find work remotes >/dev/null; tar -cf - work remotes' >$TOP/overlay.tar
            cd $TOP; chmod -R u+rwx home/.local; rm -rf work remotes home/.local; tar -xpf overlay.tar",
            ravelin.display()
        );
        self.workspace.run_unsandboxed(&script).assert_success();
    }

    /// Runs `scenario` in the sandbox `configuration`, or unsandboxed if that is `None`.
    fn run_scenario(
        &mut self,
        scenario: &Scenario,
        configuration: Option<Configuration>,
    ) -> (CommandOutput, Snapshot) {
        let restore_script = format!(
            "cd $TOP; rm -rf {}; tar -xf fixture.tar; cd work; git update-index --refresh\n{}",
            DIRECTORIES.join(" "),
            scenario.host_script
        );
        self.run_unsandboxed(&restore_script).assert_success();
        let output = match configuration {
            None => self.run_unsandboxed(&scenario.script),
            Some(configuration) => {
                self.workspace.backend = configuration.backend;
                let flags = format!("{} {}", scenario.flags, configuration.get_flags());
                self.workspace.run(&flags, &format!("{PRELUDE}{}", scenario.script))
            }
        };
        if configuration.is_some_and(|configuration| configuration.has_overlay) {
            self.extract_overlay();
        }
        let mut snapshot = capture_tree(&self.workspace, &DIRECTORIES);
        snapshot.insert("(exit code)".into(), output.code.to_string());
        snapshot.insert(OUTPUT_KEY.into(), output.stdout.clone());
        (output, snapshot)
    }

    /// Returns a description of each way in which `scenario` differs from its unsandboxed run.
    fn compare_scenario(
        &mut self,
        scenario: &Scenario,
        configurations: &[Configuration],
    ) -> Vec<String> {
        let name = scenario.name;
        let (host_output, expected) = self.run_scenario(scenario, None);
        if host_output.code != 0 {
            return vec![format!("[{name}] fails unsandboxed:\n{}", host_output.stdout)];
        }
        if is_full_run()
            && let Some(difference) =
                describe_difference(&expected, &self.run_scenario(scenario, None).1)
        {
            return vec![format!("[{name}] differs between two unsandboxed runs:\n{difference}")];
        }
        let mut differences = Vec::new();
        for &configuration in configurations {
            let (output, mut actual) = self.run_scenario(scenario, Some(configuration));
            let mut notes = output.stderr.clone();
            for directory in scenario.list_mount_points(configuration.backend) {
                ignore_mount_point(directory, &mut actual);
                // In an overlay the empty directory stays, and a note names it.
                let text = format!("/work/{directory} (a protected path cannot be removed)");
                let note = output.stderr.split_inclusive('\n').find(|line| line.contains(&text));
                if let Some(note) = note.filter(|_| configuration.has_overlay) {
                    notes = notes.replace(note, "");
                    actual.remove(&format!("work/{directory}"));
                }
            }
            let difference = describe_difference(&expected, &actual);
            let failure = match scenario.denial {
                None if notes.is_empty() => difference,
                None => difference.or_else(|| Some("  the same result, but with a note\n".into())),
                Some(_) if difference.is_none() => Some("  expected a denial\n".into()),
                Some(text) if output.code != 125 && notes.contains(text) => None,
                Some(text) => difference.map(|difference| {
                    format!("  expected a denial that names {text:?}\n{difference}")
                }),
            };
            differences.extend(
                failure.map(|failure| format!("[{name}] on {configuration}:\n{failure}{notes}")),
            );
        }
        differences
    }
}

/// Removes from `actual` git's warning about the mount on `directory`.
fn ignore_mount_point(directory: &str, actual: &mut Snapshot) {
    let output = actual.get_mut(OUTPUT_KEY).unwrap();
    *output = output.replace(&format!("warning: failed to remove directory '{directory}/'\n"), "");
}

/// Compares each scenario in `contents`.
fn compare_scenarios(contents: &'static str) {
    let name_filter = env::var("RAVELIN_TEST_SCENARIO").unwrap_or_default();
    let mut fixture = Fixture::new();
    let mut differences = Vec::new();
    for (index, scenario) in parse_scenarios(contents).iter().enumerate() {
        if scenario.name.contains(&name_filter) {
            differences.extend(fixture.compare_scenario(scenario, &list_configurations(index)));
        }
    }
    assert_no_differences(&differences);
}

#[test]
fn working_tree_commands_match_the_host() {
    compare_scenarios(include_str!("scenarios/working_tree.txt"));
}

#[test]
fn history_commands_match_the_host() {
    compare_scenarios(include_str!("scenarios/history.txt"));
}

#[test]
fn remote_commands_match_the_host() {
    compare_scenarios(include_str!("scenarios/remotes.txt"));
}

#[test]
fn submodules_and_worktrees_match_the_host() {
    compare_scenarios(include_str!("scenarios/nested.txt"));
}

#[test]
fn configuration_and_hooks_match_the_host() {
    compare_scenarios(include_str!("scenarios/config.txt"));
}

#[test]
fn comparison_detects_each_kind_of_difference() {
    let mut fixture = Fixture::new();
    let mut capture = |script: &str| {
        let mut scenario = Scenario::default();
        scenario.script = script.into();
        fixture.run_scenario(&scenario, None).1
    };
    let unchanged = capture("true");
    assert_eq!(describe_difference(&unchanged, &capture("true")), None);
    for (script, key) in [
        ("false", "(exit code)"),
        ("echo warning >&2", OUTPUT_KEY),
        ("chmod +x README", "work/README"),
        ("git branch topic", "work/.git/refs/heads/topic"),
        ("git config user.name Other", "work/.git/config"),
        ("git update-index --skip-worktree README", "(indexes and objects)"),
        ("echo blob | git hash-object -w --stdin >/dev/null", "(indexes and objects)"),
    ] {
        let difference = describe_difference(&unchanged, &capture(script)).unwrap_or_default();
        assert!(difference.contains(key), "expected {key:?} after {script:?}:\n{difference}");
    }
}
