//! A kill or a failed system call at any point loses nothing.

use std::process::{Command, Stdio};

use ravelin_tests::process::append_command;
use ravelin_tests::workspace::{Backend, Workspace};
use ravelin_tests::{CALLER, get_iteration_count};

use crate::fixture::*;

const KILLS_PER_TREE: usize = 25;
/// The calls that change a file. A kill between two of them equals a kill at the second.
const TRACED_CALLS: &str = "/^(open|write|copy_file_range|sendfile|ftruncate|mk|symlink|link|unlink|rename|f?chmod|utimens|f.*sync|syncfs)";

/// Runs `ravelin overlay ARGUMENTS` under strace with `options`. Returns its exit code, or `None` if
/// it was killed.
fn run_traced(workspace: &Workspace, options: &str, arguments: &str) -> Option<i32> {
    let mut strace: Command = workspace.command("strace");
    strace.args(["-qq", "-o"]).arg(workspace.path("$TOP/trace"));
    strace.arg(format!("--trace={TRACED_CALLS}")).args(options.split_whitespace());
    append_command(&mut strace, &workspace.ravelin_command(&format!("overlay {arguments}")));
    strace.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().code()
}

/// Runs `ravelin overlay ARGUMENTS`, and returns each call that changed a file, as its name and its
/// number among the calls of that name.
fn list_changing_calls(workspace: &Workspace, arguments: &str) -> Vec<(String, usize)> {
    assert_eq!(run_traced(workspace, "", arguments), Some(0), "{arguments}");
    let trace = workspace.read("$TOP/trace");
    let calls: Vec<_> = trace.lines().filter_map(|line| line.split_once('(')).collect();
    let changing = calls.iter().enumerate().filter(|(_, (name, arguments))| {
        !name.starts_with("open") || arguments.contains("O_CREAT")
    });
    let count_calls =
        |index: usize, name| calls[..=index].iter().filter(|call| call.0 == name).count();
    changing.map(|(index, (name, _))| (name.to_string(), count_calls(index, *name))).collect()
}

struct Scenario {
    workspace: Workspace,
    /// Before and after the apply.
    trees: [Listing; 2],
    /// Those of the apply and of the undo.
    calls: [Vec<(String, usize)>; 2],
    is_applied: bool,
}

impl Scenario {
    fn new(workspace: Workspace, seed: u64) -> Self {
        change_unsandboxed(&workspace, ".", &format!("{seed} 60"));
        workspace.run_unsandboxed("cp -a . $TOP/plain").assert_success();
        change_unsandboxed(&workspace, "$TOP/plain", &format!("{} 30", seed + 1000));
        change_in_overlay(&workspace, &format!("{} 30", seed + 1000));
        let trees = [".", "$TOP/plain"].map(|directory| list_tree(&workspace, directory));
        assert_ne!(trees[0], trees[1]);
        let calls =
            ["apply task", "undo task"].map(|command| list_changing_calls(&workspace, command));
        Self { workspace, trees, calls, is_applied: false }
    }

    fn get_next_command(&self) -> &'static str {
        if self.is_applied { "undo task" } else { "apply task" }
    }

    /// Runs the next command with `fault` at a random call. Returns its exit code, and the injection.
    fn inject_fault(&self, fault: &str, random: &mut fastrand::Rng) -> (Option<i32>, String) {
        let (name, number) = random.choice(&self.calls[usize::from(self.is_applied)]).unwrap();
        let injection = format!("--inject={name}:{fault}:when={number}");
        (run_traced(&self.workspace, &injection, self.get_next_command()), injection)
    }

    /// Checks that the next command leaves one of the two trees, and an overlay that agrees with it.
    fn check_recovery(&mut self, description: &str) {
        let diff = run_overlay_command(&self.workspace, "diff task");
        diff.assert_that(diff.code == 0, description).assert_output_lacks("conflict");
        self.is_applied = diff.stdout.is_empty();
        let expected = &self.trees[usize::from(self.is_applied)];
        assert_trees_eq(&list_tree(&self.workspace, "."), expected, description);
    }

    /// Checks that an apply and an undo with no fault still give both trees.
    fn check_both_directions(&mut self, description: &str) {
        for _ in 0..2 {
            let was_applied = self.is_applied;
            run_overlay_command(&self.workspace, self.get_next_command()).assert_success();
            self.check_recovery(description);
            assert_ne!(self.is_applied, was_applied);
        }
    }
}

#[test]
fn kill_at_a_random_point_is_finished_or_rolled_back() {
    let mut apply_counts = [0, 0];
    let mut undo_count = 0;
    for seed in 0..get_iteration_count(50, 1000) / KILLS_PER_TREE {
        let workspace = Workspace::new(Backend::Userns);
        let mount = (seed % 2 == 1).then(|| separate_store(&workspace));
        let mut scenario = Scenario::new(workspace, seed as u64);
        let mut random = fastrand::Rng::with_seed(seed as u64);
        while apply_counts[0] + apply_counts[1] < (seed + 1) * KILLS_PER_TREE {
            let is_apply = !scenario.is_applied;
            let (code, injection) = scenario.inject_fault("signal=KILL", &mut random);
            let description = format!("seed {seed}, {} {injection}", scenario.get_next_command());
            assert!(matches!(code, None | Some(0)), "{description}: {code:?}");
            // The recovery can be killed too.
            if random.u8(..4) == 0 {
                let name = random.choice(["renameat2", "unlinkat", "/chmod"]).unwrap();
                let injection = format!("--inject={name}:signal=KILL:when={}", random.u8(1..6));
                run_traced(&scenario.workspace, &injection, "diff task");
            }
            scenario.check_recovery(&description);
            if code.is_none() && is_apply {
                apply_counts[usize::from(scenario.is_applied)] += 1;
            } else if code.is_none() {
                undo_count += 1;
            }
        }
        scenario.check_both_directions(&format!("seed {seed}"));
        drop(mount);
    }
    let [rolled_back_count, finished_count] = apply_counts;
    println!(
        "killed applies: {rolled_back_count} rolled back, {finished_count} finished; undos: {undo_count}"
    );
    assert!(rolled_back_count > 0 && finished_count > 0 && undo_count > 0);
}

#[test]
fn enospc_at_a_random_call_loses_nothing() {
    let mut scenario = Scenario::new(Workspace::new(Backend::Userns), 7);
    let mut random = fastrand::Rng::with_seed(7);
    let mut failure_count = 0;
    for _ in 0..get_iteration_count(25, 300) {
        let was_applied = scenario.is_applied;
        let (code, injection) = scenario.inject_fault("error=ENOSPC", &mut random);
        let description = format!("{} {injection}", scenario.get_next_command());
        // A failure to log a restoration may cause a conflict, and loses no file.
        run_overlay_command(&scenario.workspace, "diff task").assert_success();
        let tree = list_tree(&scenario.workspace, ".");
        scenario.is_applied = tree == scenario.trees[1];
        assert_trees_eq(&tree, &scenario.trees[usize::from(scenario.is_applied)], &description);
        assert!(code != Some(0) || scenario.is_applied != was_applied, "{description}");
        failure_count += usize::from(code == Some(125));
        if code == Some(1) {
            let command = format!("{} --force", scenario.get_next_command());
            run_overlay_command(&scenario.workspace, &command).assert_success();
            scenario.is_applied = !was_applied;
        }
    }
    assert!(failure_count > 0);
}

#[test]
fn full_disk_is_reported_and_changes_nothing() {
    let workspace = Workspace::new(Backend::Userns);
    let options = format!("-t tmpfs -o size=256k,uid={CALLER},gid={CALLER},mode=755 work");
    let _mount = create_mount(&workspace, &options, "$TOP/work");
    workspace.run_unsandboxed("echo old >a; head -c 200k /dev/urandom >filler").assert_success();
    run_in_overlay(&workspace, "echo new >a; head -c 100k /dev/urandom >b");
    let original = list_tree(&workspace, ".");
    run_overlay_command(&workspace, "apply task").assert_rejected("No space left on device");
    assert_trees_eq(&list_tree(&workspace, "."), &original, "full disk");
    workspace.run_unsandboxed("rm filler").assert_success();
    run_overlay_command(&workspace, "apply task").assert_success();
    assert_eq!(workspace.read("a"), "new\n");
}

/// Kills an apply that has replaced `a`, and has not yet replaced `b`.
fn interrupt_apply() -> Workspace {
    let workspace = create_workspace("echo old >a; echo old >b");
    run_in_overlay(&workspace, "echo new >a; echo new >b");
    assert_eq!(run_traced(&workspace, "--inject=renameat2:signal=KILL:when=3", "apply task"), None);
    assert_eq!([workspace.read("a"), workspace.read("b")], ["new\n", "old\n"]);
    workspace
}

#[test]
fn rollback_keeps_an_edit_that_followed_the_crash() {
    let workspace = interrupt_apply();
    workspace.write("a", "edited\n");
    run_overlay_command(&workspace, "diff task").assert_rejected("earlier versions");
    workspace.run_unsandboxed("cat a b ravelin-kept-*").assert_stdout_eq("edited\nold\nold");
    run_overlay_command(&workspace, "diff task")
        .assert_stdout_eq("modified      a  (conflict)\nmodified      b");
}

#[test]
fn recovery_waits_for_a_moved_workspace_and_precedes_a_run() {
    let workspace = interrupt_apply();
    workspace.run_unsandboxed("cd ..; mv work moved; mkdir work").assert_success();
    for command in ["diff task", "apply task", "discard task"] {
        run_overlay_command(&workspace, command).assert_rejected("has been moved");
    }
    workspace.run_unsandboxed("cd ..; rmdir work; mv moved work").assert_success();
    workspace.run(OVERLAY, "ls -A; cat a b").assert_stdout_eq("a\nb\nnew\nnew");
    assert_eq!(workspace.read("a"), "old\n");
}

#[test]
fn file_system_without_rename_flags_is_supported() {
    let mut scenario = Scenario::new(Workspace::new(Backend::Userns), 3);
    let no_flags = "--inject=renameat2:error=EINVAL";
    for number in 1..8 {
        let options = format!("{no_flags} --inject=renameat:signal=KILL:when={number}");
        run_traced(&scenario.workspace, &options, scenario.get_next_command());
        scenario.check_recovery(&options);
    }
    let was_applied = scenario.is_applied;
    assert_eq!(run_traced(&scenario.workspace, no_flags, scenario.get_next_command()), Some(0));
    scenario.check_recovery(no_flags);
    assert_ne!(scenario.is_applied, was_applied);
}

#[test]
fn rollback_completes_after_the_host_replaces_a_parent_with_a_file() {
    let workspace = create_workspace("mkdir d; echo old >a; echo old >d/b");
    run_in_overlay(&workspace, "echo new >a; echo new >d/b");
    assert_eq!(run_traced(&workspace, "--inject=renameat2:signal=KILL:when=3", "apply task"), None);
    workspace.run_unsandboxed("rm -r d; echo host >d").assert_success();
    run_overlay_command(&workspace, "diff task").assert_success();
    assert_eq!([workspace.read("a"), workspace.read("d")], ["old\n", "host\n"]);
}

#[test]
fn final_state_is_synchronized_before_the_journal_is_removed() {
    let workspace = create_workspace("mkdir d; echo old >a");
    run_in_overlay(&workspace, "echo new >a; chmod 700 d");
    for command in ["apply task", "undo task"] {
        assert_eq!(run_traced(&workspace, "-y", command), Some(0));
        let trace = workspace.read("$TOP/trace");
        let lines = Vec::from_iter(trace.lines());
        let find_last = |call: &str, argument: &str| {
            let index =
                lines.iter().rposition(|line| line.contains(call) && line.contains(argument));
            index.unwrap_or_else(|| panic!("{command}: no {call} of {argument} in {trace}"))
        };
        let removal_index = find_last("unlink", "/journal");
        for (change_index, directory) in [
            (find_last("rename", "/head"), "/names/task>"),
            (find_last("chmod", "/proc/self/fd"), "/work/d>"),
            (find_last("unlink", ".ravelin-"), "/work>"),
        ] {
            let has_sync = |line: &&str| line.starts_with("fsync") && line.contains(directory);
            assert!(
                lines[change_index..removal_index].iter().any(has_sync),
                "{command}: {directory}"
            );
        }
    }
}
