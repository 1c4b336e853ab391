//! What the host changes while an overlay has changes.

use crate::fixture::*;

const FILES: &str = "mkdir -p d/e; for name in a b d/x d/e/y; do echo old >$name; done";

#[test]
fn host_change_after_the_command_is_a_conflict_and_nothing_changes() {
    for (command, host_command, path) in [
        ("echo new >a", "echo host >a", "a"),
        ("echo new >a", "cp -p a copy; echo OLD >a; touch -r copy a", "a"),
        ("echo new >a", "chmod +x a", "a"),
        ("echo new >a", "rm a", "a"),
        ("sed -i s/old/new/ a", "rm a", "a"),
        ("rm a", "echo host >a", "a"),
        ("echo new >c", "echo host >c", "c"),
        ("mkdir f; echo new >f/c", "mkdir f; echo host >f/c", "f/c"),
        ("rm -r d", "echo host >d/e/y", "d/e/y"),
        ("rm -r d", "echo host >d/e/z", "d/e/z"),
        ("rm -r d; mkdir d; echo new >d/x", "rm d/x", "d/x"),
        ("echo new >d/x", "rm -r d", "d/x"),
        ("echo new >d/x", "mv d ../outside/d; ln -s ../outside/d d", "d"),
        ("chmod 700 d", "chmod 750 d", "d"),
    ] {
        println!("{command}, then {host_command}");
        let workspace = create_workspace(FILES);
        run_in_overlay(&workspace, &format!("{command}; echo new >b"));
        workspace.run_unsandboxed(host_command).assert_success();
        let original = list_tree(&workspace, ".");
        let outside = list_tree(&workspace, "$TOP/outside");
        run_overlay_command(&workspace, "apply task").assert_exit_code(1).assert_stderr_contains(
            &format!("conflict: the host has changed {:?}", workspace.path(path)),
        );
        assert_trees_eq(&list_tree(&workspace, "."), &original, "conflict");
        run_overlay_command(&workspace, "apply task --force").assert_success();
        assert_eq!(workspace.read("b"), "new\n");
        assert_trees_eq(&list_tree(&workspace, "$TOP/outside"), &outside, "outside");
        run_overlay_command(&workspace, "undo task").assert_success();
        assert_trees_eq(&list_tree(&workspace, "."), &original, "undo");
        run_overlay_command(&workspace, "apply task").assert_exit_code(1);
    }
}

#[test]
fn host_change_during_the_command_is_a_conflict() {
    for host_command in ["echo host >a", "rm a"] {
        let workspace = create_workspace(FILES);
        let mut running = workspace.start(OVERLAY, "echo new >>a; echo ready; read -r line");
        running.expect_line("ready");
        workspace.run_unsandboxed(host_command).assert_success();
        running.send_line("");
        running.finish().assert_success();
        run_overlay_command(&workspace, "apply task").assert_exit_code(1);
    }
}

#[test]
fn conflict_survives_later_runs_snapshots_and_forks() {
    let workspace = create_workspace(FILES);
    run_in_overlay(&workspace, "echo new >a");
    workspace.write("a", "host\n");
    run_overlay_command(&workspace, "snapshot task first").assert_success();
    run_in_overlay(&workspace, "sed -i s/new/newer/ a");
    run_overlay_command(&workspace, "fork task copy").assert_success();
    run_overlay_command(&workspace, "restore task first").assert_success();
    for name in ["task", "copy"] {
        run_overlay_command(&workspace, &format!("diff {name}"))
            .assert_stdout_eq("modified      a  (conflict)");
    }
}

#[test]
fn host_change_that_the_command_saw_or_did_not_touch_is_no_conflict() {
    let workspace = create_workspace(FILES);
    run_in_overlay(&workspace, "echo new >d/x; rm d/e/y");
    workspace
        .run_unsandboxed("echo host >a; echo host >d/z; chmod 700 d; rm d/e/y")
        .assert_success();
    run_in_overlay(&workspace, "echo new >>a");
    run_overlay_command(&workspace, "apply task")
        .assert_stdout_eq("modified      a\nmodified      d/x");
    workspace.run_unsandboxed("cat a d/z; stat -c %a d").assert_stdout_eq("host\nnew\nhost\n700");
}

#[test]
fn undo_names_what_the_host_changed_after_the_apply() {
    for (host_command, path) in
        [("echo host >a", "a"), ("rm a", "a"), ("echo host >b", "b"), ("echo host >f/g/z", "f/g/z")]
    {
        let workspace = create_workspace(FILES);
        let original = list_tree(&workspace, ".");
        run_in_overlay(&workspace, "echo new >a; rm b; mkdir -p f/g");
        run_overlay_command(&workspace, "apply task").assert_success();
        workspace.run_unsandboxed(host_command).assert_success();
        let changed = list_tree(&workspace, ".");
        run_overlay_command(&workspace, "undo task")
            .assert_exit_code(1)
            .assert_stderr_contains(&format!("{:?}", workspace.path(path)));
        assert_trees_eq(&list_tree(&workspace, "."), &changed, host_command);
        run_overlay_command(&workspace, "undo task --force").assert_success();
        assert_trees_eq(&list_tree(&workspace, "."), &original, host_command);
    }
}

#[test]
fn fork_applies_only_after_its_sibling_is_undone() {
    let workspace = create_workspace(FILES);
    run_in_overlay(&workspace, "echo first >a; echo first >d/x");
    run_overlay_command(&workspace, "fork task second").assert_success();
    workspace.run("--write . --overlay second", "echo second >a; rm -r d").assert_success();
    run_overlay_command(&workspace, "apply task").assert_success();
    run_overlay_command(&workspace, "apply second").assert_exit_code(1);
    run_overlay_command(&workspace, "undo task").assert_success();
    run_overlay_command(&workspace, "apply second").assert_success();
    assert_eq!((workspace.read("a"), workspace.exists("d")), ("second\n".into(), false));
}

#[test]
fn patch_warns_of_the_host_change_that_it_reverts() {
    let workspace = create_workspace(FILES);
    run_in_overlay(&workspace, "echo new >a");
    run_overlay_command(&workspace, "diff task --patch").assert_output_lacks("conflict");
    workspace.write("a", "host\n");
    run_overlay_command(&workspace, "diff task --patch")
        .assert_success()
        .assert_stderr_contains(&format!("reverts the host's change to {:?}", workspace.path("a")));
}
