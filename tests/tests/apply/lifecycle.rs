//! What an overlay has after an apply and an undo, and the other subcommands.

use std::os::unix::fs::MetadataExt;

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::create_namespaced_workspaces;
use serde_json::{Value, json};

use crate::fixture::*;

#[test]
fn applied_path_leaves_the_overlay_and_the_rest_stays() {
    let workspace = create_workspace("mkdir d; echo old | tee a b d/x d/y");
    run_in_overlay(&workspace, "echo new | tee a b; rm -r d");
    run_overlay_command(&workspace, "apply task a d --exclude d/y")
        .assert_stdout_eq("modified      a\ndeleted       d/x");
    workspace.write("a", "host\n");
    workspace.run(OVERLAY, "cat a b; ls").assert_stdout_eq("host\nnew\na\nb");
    run_overlay_command(&workspace, "apply task")
        .assert_stdout_eq("modified      b\ndeleted       d/y");
    assert_eq!(workspace.list_directory("."), ["a", "b"]);
}

#[test]
fn undo_restores_the_snapshots_and_keeps_later_work() {
    let workspace = create_workspace("echo 0 >a");
    run_in_overlay(&workspace, "echo 1 >>a");
    run_overlay_command(&workspace, "snapshot task before").assert_success();
    run_in_overlay(&workspace, "echo 2 >>a; echo 2 >b");
    run_overlay_command(&workspace, "apply task").assert_success();
    run_overlay_command(&workspace, "restore task before").assert_rejected("has no snapshot");
    run_in_overlay(&workspace, "echo 3 >>a");
    run_overlay_command(&workspace, "snapshot task after").assert_success();
    run_in_overlay(&workspace, "rm b; echo 4 >c");
    run_overlay_command(&workspace, "undo task").assert_success();
    run_overlay_command(&workspace, "undo task").assert_rejected("no apply to undo");
    workspace.run_unsandboxed("cat *").assert_stdout_eq("0");
    run_overlay_command(&workspace, "diff task")
        .assert_stdout_eq("modified      a\nadded         c");
    for (tag, expected) in [("before", "0\n1"), ("after", "0\n1\n2\n3\n2")] {
        run_overlay_command(&workspace, &format!("restore task {tag}")).assert_success();
        workspace.run(OVERLAY, "cat *").assert_stdout_eq(expected);
    }
}

#[test]
fn session_allows_diff_but_not_apply() {
    for workspace in create_namespaced_workspaces() {
        let run =
            |arguments: &str| CommandOutput::capture(&mut workspace.ravelin_command(arguments));
        let via = workspace.backend.name();
        workspace.write("a", "old");
        run(&format!("start apply-session --via {via} {OVERLAY}")).assert_success();
        run("exec apply-session -- sed -i s/old/new/ a").assert_success();
        workspace.run_unsandboxed("rm a").assert_success();
        let diff = run("overlay diff task");
        let apply = run("overlay apply task");
        run("stop apply-session").assert_success();
        diff.assert_stdout_eq("added         a  (conflict)");
        apply.assert_rejected("in use");
        run("overlay apply task --force").assert_success();
        assert_eq!(workspace.read("a"), "new");
    }
}

#[test]
fn make_rebuilds_after_apply_and_undo_and_keeps_the_overlays_build() {
    let workspace = create_workspace(
        r"printf '%%.out: %%\n\t@cp $< $@; echo $@\n' >Makefile; echo old | tee a b",
    );
    run_in_overlay(&workspace, "echo new | tee a b; make b.out");
    workspace.run_unsandboxed("make -s a.out").assert_stdout_eq("a.out");
    run_overlay_command(&workspace, "apply task").assert_success();
    workspace.run_unsandboxed("make -s a.out b.out").assert_stdout_eq("a.out");
    run_overlay_command(&workspace, "undo task").assert_success();
    workspace.run_unsandboxed("make -s a.out; cat a.out").assert_stdout_eq("a.out\nold");
}

#[test]
fn hard_links_and_holes_are_kept() {
    let workspace = create_workspace("echo old >a");
    run_in_overlay(&workspace, "ln a b; mkdir d; echo new >c; ln c d/c; truncate -s 1G sparse");
    run_overlay_command(&workspace, "apply task").assert_success();
    workspace.run_unsandboxed("test a -ef b; test c -ef d/c").assert_success();
    let sparse = workspace.path("sparse").metadata().unwrap();
    assert!(sparse.len() == 1 << 30 && sparse.blocks() < 100);
}

#[test]
fn list_shows_overlays_until_they_are_discarded() {
    let workspace = create_workspace("");
    run_in_overlay(&workspace, "echo new >a");
    for command in
        ["snapshot task one", "snapshot task two", "snapshot task one --delete", "fork task copy"]
    {
        run_overlay_command(&workspace, command).assert_success();
    }
    run_overlay_command(&workspace, "discard copy").assert_success();
    let listing = run_overlay_command(&workspace, "list --json").stdout;
    let expected = json!([{ "name": "task", "trees": [workspace.path(".")], "snapshots": ["two"], "is_in_use": false }]);
    assert_eq!(serde_json::from_str::<Value>(&listing).unwrap(), expected);
    run_overlay_command(&workspace, "list").assert_stdout_eq(
        &workspace
            .expand("NAME  STATE   SNAPSHOTS  DIRECTORIES\ntask  idle            1  $TOP/work"),
    );
    run_overlay_command(&workspace, "diff copy").assert_rejected("no overlay named");
}
