//! Repository discovery. Files that a command creates must not widen the access of the next run.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, Workspace, create_workspace_per_backend};

const COMMIT: &str = "git commit -q --allow-empty -m change";

/// Creates a workspace and runs `script` in it, where `init DIRECTORY` creates a repository with
/// one commit.
fn create_workspace(script: &str) -> Workspace {
    let workspace = Workspace::new(Backend::Userns);
    let user = "[user]\nname = \"A \\\"B\\\" C\"\nemail = a@home.test\n[protocol \"file\"]\nallow = always\n";
    workspace.write("$TOP/home/.gitconfig", user);
    workspace
        .run_unsandboxed(&format!("init() {{ git init -q $1; (cd $1; {COMMIT}); }}; {script}"))
        .assert_success();
    workspace
}

/// Asserts that a command's write reaches the host's file for each path in `writable`, and for none
/// in `protected`. The command starts in `directory`.
#[track_caller]
fn assert_writable_paths(workspace: &Workspace, directory: &str, writable: &str, protected: &str) {
    let paths = format!("{writable} {protected}");
    let flags = format!("--write {directory} --cwd {directory}");
    workspace
        .run(&flags, &format!("for path in {paths}; do (echo written >>$path) || true; done"))
        .assert_success();
    workspace
        .run_unsandboxed(&format!("cd {directory}; grep -ls written {paths} | xargs"))
        .assert_stdout_eq(writable);
}

#[test]
fn hooks_path_includes_and_linked_hooks_are_protected() {
    let workspace = create_workspace(
        "init .; mkdir .husky shared user-hooks scripts; git config core.hooksPath .husky
        git config include.path ../shared/first; git config includeIf.onbranch:x.path ../absent
        printf '[include]\\npath = second' >shared/first; git config --global core.hooksPath user-hooks
        ln -s ../../scripts/via .git/hooks/pre-commit; ln -s check scripts/via",
    );
    let protected =
        ".husky/pre-push user-hooks/pre-push shared/first shared/second absent scripts/check";
    assert_writable_paths(&workspace, ".", "shared/other scripts/other", protected);
    workspace.run("", "ln -sf other scripts/via").assert_failure();
}

#[test]
fn subdirectory_grant_protects_hooks_and_grants_nothing_else() {
    let workspace =
        create_workspace("init .; mkdir -p app/hooks; git config core.hooksPath app/hooks");
    assert_writable_paths(&workspace, "app", "file", "hooks/pre-push $TOP/work/.git/HEAD");
}

#[test]
fn bare_repository_stays_protected_whatever_an_earlier_run_removed() {
    let workspace = create_workspace("git init -q --bare .");
    workspace.run("", "rm -r HEAD objects refs").assert_failure();
    assert_writable_paths(&workspace, ".", "description", "HEAD config hooks/update");
}

#[test]
fn worktrees_and_submodules_stay_protected_whatever_an_earlier_run_did() {
    let workspace = create_workspace(
        "init ../outside; init .; git submodule -q add ../outside libs/one; git worktree add -q tree",
    );
    let tampering =
        "cd .git; rm modules/libs/one/HEAD worktrees/tree/HEAD; touch modules/libs/HEAD";
    workspace.run("", tampering).assert_success();
    let protected = "libs/one/.git .git/worktrees/tree/commondir .git/modules/libs/one/config \
        .git/modules/libs/one/hooks/pre-push";
    assert_writable_paths(&workspace, ".", "tree/file libs/one/file", protected);
}

#[test]
fn commit_works_in_a_submodule_that_is_the_workspace() {
    let workspace =
        create_workspace("init ../outside; init .; git submodule -q add ../outside lib");
    let flags = "--write lib --cwd lib";
    workspace.run(flags, COMMIT).assert_success();
    assert_writable_paths(
        &workspace,
        "lib",
        "file",
        ".git $TOP/work/.git/modules/lib/config $TOP/work/.git/HEAD",
    );
}

#[test]
fn symlink_that_redirects_a_worktree_path_grants_nothing() {
    let workspace =
        create_workspace("init ../outside; git -C ../outside worktree add -q ../work/tree");
    workspace
        .run("--write . --write tree/.git", "mv tree/.git .git; rmdir tree; ln -s . tree")
        .assert_success();
    workspace.run("", "cat $TOP/outside/.git/HEAD").assert_failure();
}

#[test]
fn only_a_grant_of_the_real_path_removes_protection() {
    let workspace = create_workspace("init .");
    workspace
        .run("--write . --write .git/config", "git config a.b c; ! touch .git/hooks/x")
        .assert_success();
    workspace.run("", "ln -s .git/hooks build").assert_success();
    workspace.run("--write . --write build", "true").assert_rejected("its own name");
    workspace.run("", "ln -sfn .git/hooks/update.sample build").assert_success();
    workspace.run("--write . --write build", "true").assert_rejected("its own name");
}

#[test]
fn files_created_by_a_command_cannot_hang_the_next_run() {
    let workspace = create_workspace("true");
    for setup in [
        "mkfifo .git",
        "ln -s .git .git",
        "mkdir .git; mkfifo .git/config .git/commondir; ln -s . .git/modules; ln -s ../../home .git/worktrees",
        "mkdir -p .git/modules; ln -s .. .git/modules/up; ln -s /dev/zero .git/config",
    ] {
        workspace.run_unsandboxed(&format!("rm -rf .git; {setup}")).assert_success();
        workspace.run("", "echo ran").assert_stdout_eq("ran");
    }
    workspace
        .run_unsandboxed(
            "rm -r .git; mkdir .git; (echo [include]; yes path=config | head -9) >.git/config",
        )
        .assert_success();
    workspace.run("", "true").assert_rejected("includes over");
}

#[test]
fn only_the_identity_is_copied_from_the_user_git_config() {
    let workspace = create_workspace("init .; git config --global http.extraHeader dummy-secret");
    let author = format!("{COMMIT}; git log -1 --format='%an %ae'; git config --global --list >&2");
    workspace
        .run("", &author)
        .assert_stdout_eq("A \"B\" C a@home.test")
        .assert_output_lacks("dummy-secret");

    workspace.write("$TOP/home/job", "[user]\nemail = a@job.test");
    workspace.write("$TOP/home/club", "[user]\nemail = a@club.test");
    let script = "git config --global includeIf.gitdir:$TOP/work/.path job
        git config --global includeIf.gitdir:$TOP/outside/.path club";
    workspace.run_unsandboxed(script).assert_success();
    CommandOutput::capture(workspace.sandbox_command("").args(["git", "config", "user.email"]))
        .assert_stdout_eq("a@job.test");
}

#[test]
fn git_add_all_skips_denied_paths() {
    for workspace in create_workspace_per_backend() {
        workspace
            .run_unsandboxed(
                "git init -q; mkdir -p a/keys keys; touch a/.env a/b.pem c.key keys/id a/keys/id",
            )
            .assert_success();
        let denies = "--deny .env --deny *.{pem,key} --deny ./keys";
        workspace.run(denies, "git add -A; git ls-files").assert_stdout_eq("a/keys/id");
    }
}
