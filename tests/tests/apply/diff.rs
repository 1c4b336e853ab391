//! The summary, the JSON, the patch and the report.

use ravelin_tests::get_program_path;
use ravelin_tests::workspace::create_namespaced_workspaces;
use serde_json::{Value, json};

use crate::fixture::*;

#[test]
fn summary_has_each_type_of_change_and_marks_what_the_host_runs() {
    let workspace = create_workspace(
        "git init -q; mkdir -p d/e .vscode; echo 1 >a; echo 2 >b; echo 3 >c; echo 4 >d/e/x; echo 5 >same",
    );
    let script = "echo 6 >a; mv b moved; chmod +x c; rm -r d; mkdir d empty; touch same
        ln -s /etc link; mkfifo pipe; echo all: >Makefile; echo {} >.vscode/tasks.json
        echo true >.git/hooks/pre-commit; git hash-object -w a";
    workspace
        .run(&format!("{OVERLAY} --write .vscode --write .git/hooks"), script)
        .assert_success();
    run_overlay_command(&workspace, "diff task").assert_stdout_eq(
        "added         .git/hooks/pre-commit  (the host runs it: git)
added         .vscode/tasks.json  (the host runs it: editor)
added         Makefile  (the host runs it: build)
modified      a
mode-changed  c  (0644 -> 0755)
deleted       d/e/x
added         empty/
added         link  (symlink)
renamed       b -> moved
added         pipe  (fifo)
added or modified in git directories: 2",
    );
    let output = run_overlay_command(&workspace, "diff task b moved --json");
    let expected = json!({ "changes": [{
        "path": workspace.path("moved"), "old_path": workspace.path("b"), "status": "renamed",
        "file_type": "file", "old_mode": "0644", "new_mode": "0644", "autorun": null,
        "has_conflict": false,
    }] });
    assert_eq!(serde_json::from_str::<Value>(&output.stdout).unwrap(), expected);
    run_overlay_command(&workspace, "diff task same").assert_rejected("has no change at");
    run_overlay_command(&workspace, "apply task").assert_success();
    workspace.run_unsandboxed("test -p pipe; test -f .git/hooks/pre-commit").assert_success();
}

#[test]
fn names_and_contents_cannot_control_a_terminal() {
    let workspace = create_workspace("");
    run_in_overlay(
        &workspace,
        r#"printf '\033[2J\t\302\233\r\n' >"$(printf 'a\033[2J\302\233\342\200\256\377\nz')"; : >'b  (conflict)'"#,
    );
    run_overlay_command(&workspace, "diff task").assert_stdout_eq(
        "added         \"a\\u{1b}[2J\\u{9b}\\u{202e}\\xFF\\nz\"\nadded         \"b  (conflict)\"",
    );
    let json = run_overlay_command(&workspace, "diff task --json").stdout;
    let path_hex = &serde_json::from_str::<Value>(&json).unwrap()["changes"][0]["path_hex"];
    assert!(path_hex.as_str().unwrap().ends_with("2f611b5b324ac29be280aeff0a7a"));
    let ravelin = get_program_path("ravelin");
    let script = format!("script -qec '{} overlay diff task --patch' /dev/null", ravelin.display());
    let patch = workspace.run_unsandboxed(&script).stdout;
    assert!(patch.contains("+\\u{1b}[2J\t\\u{9b}\\r"), "{patch:?}");
    for output in [json, patch] {
        assert!(!output.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{output:?}");
    }
}

#[test]
fn patch_applies_in_a_subdirectory_of_a_repository_with_either_hash() {
    for format in ["sha1", "sha256"] {
        let workspace = create_workspace(&format!(
            "git init -q --object-format={format}; mkdir sub; printf '\\0old' >sub/binary"
        ));
        workspace
            .run("--write sub --overlay task", "printf '\\0new' >$TOP/work/sub/binary")
            .assert_success();
        let ravelin = get_program_path("ravelin");
        let script = format!("cd sub; {} overlay diff task -p | git apply", ravelin.display());
        workspace.run_unsandboxed(&script).assert_success();
        assert_eq!(workspace.read("sub/binary"), "\0new");
    }
}

#[test]
fn report_lists_the_changed_paths() {
    for workspace in create_namespaced_workspaces() {
        workspace.write("a", "old");
        let paths = [workspace.path("a"), workspace.path("b")];
        workspace.run(OVERLAY, "rm a; echo new >b").assert_report_eq(
            "overlay",
            json!({ "name": "task", "changed_paths": paths, "change_count": 2 }),
        );
    }
}

#[test]
fn diff_and_apply_do_not_read_unchanged_directories() {
    let workspace = create_workspace("mkdir -p changed untouched/inner; echo old >changed/a");
    run_in_overlay(&workspace, "echo new >changed/a");
    for command in ["diff", "apply", "undo"] {
        let ravelin = get_program_path("ravelin");
        let script =
            format!("strace -fy -o $TOP/trace {} overlay {command} task", ravelin.display());
        workspace.run_unsandboxed(&script).assert_success();
        let trace = workspace.read("$TOP/trace");
        assert!(trace.contains("changed/a") && !trace.contains("untouched"), "{command}");
    }
}
