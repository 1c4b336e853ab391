//! An apply follows no symlink, and obeys the denies, the policy and the rules for git's files.

use ravelin_tests::build_policy;
use ravelin_tests::machine::Machine;
use ravelin_tests::workspace::{Backend, SECRET, Workspace};

use crate::fixture::*;

const REPOSITORY: &str =
    "git config --global user.name test; git config --global user.email test@localhost
    git init -qb main; echo old >a; git add a; git commit -qm first";

#[test]
fn symlink_that_the_command_made_is_not_followed() {
    let workspace = create_workspace("mkdir d; echo old | tee a d/x ../outside/x");
    let outside = list_tree(&workspace, "$TOP/outside");
    run_in_overlay(&workspace, "rm -r a d; ln -s $TOP/outside d; ln -s $TOP/outside/x a");
    run_overlay_command(&workspace, "apply task").assert_success();
    assert!(workspace.path("d").is_symlink());
    run_in_overlay(&workspace, "rm a d; mkdir d; echo new | tee a d/x");
    run_overlay_command(&workspace, "apply task d/x a").assert_success();
    assert_eq!(workspace.read("d/x"), "new\n");
    run_overlay_command(&workspace, "undo task").assert_success();
    assert_trees_eq(&list_tree(&workspace, "$TOP/outside"), &outside, "outside");
}

#[test]
fn deny_of_the_last_run_holds_for_apply_and_patch() {
    let workspace = create_workspace(&format!("mkdir d; echo {SECRET} >d/.env"));
    run_in_overlay(&workspace, "rm -r d; echo new >a");
    workspace.run(&format!("{OVERLAY} --deny .env"), "true").assert_success();
    run_overlay_command(&workspace, "diff task --patch")
        .assert_success()
        .assert_output_lacks(SECRET);
    run_overlay_command(&workspace, "apply task --force --allow .").assert_rejected("--deny .env");
    assert!(!workspace.exists("a"));
    run_overlay_command(&workspace, "apply task --exclude d/.env").assert_success();
    assert!(workspace.exists("a") && workspace.exists("d/.env"));
}

#[test]
fn current_policy_holds_for_an_overlay_of_the_helper() {
    let machine = Machine::start(&build_policy(1, "write = ['/srv']"));
    let workspace = Workspace::new(Backend::Helper).with_machine(&machine);
    run_in_overlay(&workspace, "echo new | tee a key.pem");
    machine.install(&build_policy(2, "write = ['/srv']\ndeny = ['*.pem']"));
    machine.reload();
    run_overlay_command(&workspace, "apply task").assert_rejected("the policy's deny *.pem");
    machine.install(&build_policy(3, "read = ['/srv']"));
    machine.reload();
    run_overlay_command(&workspace, "apply task a").assert_rejected("policy");
    assert!(workspace.list_directory(".").is_empty());
}

#[test]
fn file_that_the_host_runs_needs_allow_unless_the_last_run_named_it() {
    for (grant, script, path) in [
        (".git/hooks", "echo true >.git/hooks/pre-commit", ".git/hooks/pre-commit"),
        (".git/config", "git config core.fsmonitor ./a", ".git/config"),
        (".vscode", "echo {} >.vscode/tasks.json", ".vscode/tasks.json"),
        (
            ".",
            "git init -q x/y/z/r; echo true >x/y/z/r/.git/hooks/pre-commit",
            "x/y/z/r/.git/hooks/pre-commit",
        ),
        (".", "git init -q --bare x/y/z/r; git -C x/y/z/r config core.pager ./a", "x/y/z/r/config"),
        (".", "mkdir -p x/y/z/r; echo gitdir: .. >x/y/z/r/.git", "x/y/z/r/.git"),
    ] {
        println!("{script}");
        let workspace = create_workspace(&format!("{REPOSITORY}; mkdir .vscode"));
        workspace.run(&format!("{OVERLAY} --write {grant}"), script).assert_success();
        run_in_overlay(&workspace, "echo new >a");
        let original = list_tree(&workspace, ".");
        run_overlay_command(&workspace, "apply task")
            .assert_rejected(&format!("{:?}", workspace.path(path)))
            .assert_stderr_contains("--allow");
        assert_trees_eq(&list_tree(&workspace, "."), &original, script);
        run_overlay_command(&workspace, &format!("apply task --allow {path}")).assert_success();
        assert!(workspace.exists(path));
    }
}

#[test]
fn everyday_git_and_a_checkout_of_autorun_files_are_applied() {
    let workspace = create_workspace(&format!(
        "{REPOSITORY}; git checkout -qb other; echo true >.envrc; git add .envrc; git commit -qm second
        git checkout -q main"
    ));
    run_in_overlay(
        &workspace,
        "git checkout -q other; echo new >a; git commit -qam third; git config user.name agent
        git clone -q . clone; git worktree add -q linked main; git init -q --bare bare.git",
    );
    run_overlay_command(&workspace, "apply task").assert_success();
    let script = "git fsck --no-dangling; git log -1 --format=%s; git config user.name; cat .envrc
        git -C clone status -s; git -C linked status -s";
    workspace.run_unsandboxed(script).assert_stdout_eq("third\nagent\ntrue");
}

#[test]
fn read_grant_of_the_last_run_holds_when_it_is_written_through_a_symlink() {
    let workspace =
        create_workspace("mkdir locked; echo old >locked/a; ln -s ../work ../outside/link");
    run_in_overlay(&workspace, "echo new >locked/a");
    workspace.run(&format!("{OVERLAY} --read $TOP/outside/link/locked"), "true").assert_success();
    run_overlay_command(&workspace, "apply task").assert_rejected("locked/a");
    assert_eq!(workspace.read("locked/a"), "old\n");
}

#[test]
fn autorun_symlink_counts_as_a_checkout_only_if_a_commit_has_it_as_a_symlink() {
    let workspace = create_workspace(&format!(
        "{REPOSITORY}; git checkout -qb other; printf dotenv >.envrc; ln -s a .mcp.json
        git add -A; git commit -qm second; git checkout -q main"
    ));
    workspace.run("--write .", "echo evil >dotenv; ln -s dotenv .envrc; ln -s a .mcp.json");
    assert!(!workspace.exists(".envrc") && workspace.path(".mcp.json").is_symlink());

    // Files in a granted `.vscode` are not quarantined, so only the apply checks them.
    let workspace = create_workspace(&format!(
        "{REPOSITORY}; git checkout -qb other; mkdir .vscode; printf ../evil >.vscode/tasks.json
        ln -s ../a .vscode/link; git add -A; git commit -qm second; git checkout -q main; mkdir .vscode"
    ));
    let script = "echo {} >evil; ln -s ../evil .vscode/tasks.json; ln -s ../a .vscode/link";
    workspace.run(&format!("{OVERLAY} --write .vscode"), script).assert_success();
    run_in_overlay(&workspace, "true");
    run_overlay_command(&workspace, "apply task").assert_rejected("tasks.json");
    run_overlay_command(&workspace, "apply task --exclude .vscode/tasks.json").assert_success();
    assert!(workspace.path(".vscode/link").is_symlink());
}
