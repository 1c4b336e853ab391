//! `ravelin cp`, and through it `Files::copy_in` and `copy_out`.

use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{SECRET, Workspace, create_namespaced_workspaces};

/// Prints what a copy must preserve of the tree in the current directory.
const DESCRIBE_TREE: &str = r"find . \( -type l -printf '%p -> %l\n' \) -o -printf '%p %y %m %T@\n' | sort;
    find . -type f | sort | xargs -d '\n' cksum";

struct Session<'a> {
    workspace: &'a Workspace,
    name: String,
}

impl Session<'_> {
    /// Runs `ravelin`, with `$S` in `arguments` replaced by the session's name.
    fn run_ravelin(&self, arguments: &str) -> CommandOutput {
        let arguments = arguments.replace("$S", &self.name);
        CommandOutput::capture(&mut self.workspace.ravelin_command(&arguments))
    }

    fn run_script(&self, script: &str) -> CommandOutput {
        let mut command = self.workspace.ravelin_command(&format!("exec {} -- sh -ec", self.name));
        CommandOutput::capture(command.arg(self.workspace.expand(script)))
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.run_ravelin("stop $S");
    }
}

fn run_with_session(flags: &str, test: impl Fn(&Workspace, &Session)) {
    for workspace in create_namespaced_workspaces() {
        let name = workspace.path("$TOP").file_name().unwrap().to_str().unwrap().to_owned();
        let session = Session { workspace: &workspace, name };
        let via = workspace.backend.name();
        session.run_ravelin(&format!("start $S --via {via} {flags}")).assert_success();
        test(&workspace, &session);
    }
}

#[test]
fn tree_keeps_its_contents_modes_times_and_symlinks_in_both_directions() {
    run_with_session("--deny *.pem", |workspace, session| {
        let create_tree = "cd $TOP/outside; mkdir -p tree/empty tree/locked; cd tree
            seq 200000 >large; : >'a b'; echo x >locked/run; ln -s /etc/passwd link; ln -s no dangling
            chmod 750 locked/run; chmod 400 large; chmod 555 locked; touch -d @1000 large empty";
        workspace.run_unsandboxed(create_tree).assert_success();
        let describe =
            |path| workspace.run_unsandboxed(&format!("cd {path}; {DESCRIBE_TREE}")).stdout;
        let expected = describe("$TOP/outside/tree");
        assert!(expected.contains("./locked/run f 750"), "{expected}");

        session.run_ravelin("cp $TOP/outside/tree $S:/tmp").assert_success();
        session
            .run_script(&format!("cd /tmp/tree; {DESCRIBE_TREE}"))
            .assert_stdout_eq(expected.trim_end());
        session.run_ravelin("cp $S:/tmp/tree $TOP/outside/new/copy").assert_success();
        assert_eq!(describe("$TOP/outside/new/copy"), expected);

        // A read-only file is replaced, and `/.` copies only the contents.
        workspace.write("$TOP/outside/update/large", "new");
        session.run_ravelin("cp $TOP/outside/update/. $S:/tmp/tree").assert_success();
        session.run_ravelin("cp $S:/tmp/tree/large $TOP/outside/new/copy").assert_success();
        assert_eq!(workspace.read("$TOP/outside/new/copy/large"), "new");
    });
}

#[test]
fn copying_out_writes_nothing_through_a_planted_link() {
    run_with_session("", |workspace, session| {
        workspace.write("$TOP/outside/file", SECRET);
        let plant = "mkdir -p out /tmp/files /tmp/tree/directory; ln -s $TOP/outside/file out/symlink
            ln -s $TOP/outside out/directory; ln -s $TOP/outside top; mkfifo out/fifo
            for name in files/symlink files/hard files/fifo tree/directory/file; do echo evil >/tmp/$name; done
            chmod 4755 /tmp/files/hard";
        session.run_script(plant).assert_success();
        workspace.run_unsandboxed("ln $TOP/outside/file out/hard").assert_success();
        session.run_ravelin("cp $S:/tmp/files/. out").assert_success();
        workspace
            .run_unsandboxed("cat out/symlink out/fifo; stat -c %a out/hard")
            .assert_stdout_eq("evil\nevil\n755");
        session.run_ravelin("cp $S:/tmp/tree/. out").assert_exit_code(1);
        session
            .run_ravelin("cp $S:/tmp/tree/directory/file top")
            .assert_stderr_contains("is a symlink");
        assert_eq!(workspace.list_directory("$TOP/outside"), ["file"]);
        assert_eq!(workspace.read("$TOP/outside/file"), SECRET);
    });
}

#[test]
fn denied_and_special_files_are_skipped_and_reported() {
    run_with_session("--deny .env", |workspace, session| {
        workspace.write("project/.env", SECRET);
        workspace.write("project/main.c", "code");
        let output = session.run_ravelin("cp $S:project $TOP/outside");
        output.assert_exit_code(1).assert_stderr_contains("(--deny .env)");
        assert_eq!(workspace.list_directory("$TOP/outside/project"), ["main.c"]);

        workspace.run_unsandboxed("mkfifo $TOP/outside/project/fifo").assert_success();
        let output = session.run_ravelin("cp $TOP/outside/project $S:/tmp/");
        output.assert_exit_code(1).assert_stderr_contains("not a regular file");
        session.run_script("ls /tmp/project").assert_stdout_eq("main.c");
        session.run_ravelin("cp $S:missing .").assert_exit_code(1);
        session.run_ravelin("cp project other").assert_exit_code(125);
        session.run_ravelin("cp no-such-session:file .").assert_exit_code(125);
    });
}

#[test]
fn copying_a_granted_file_onto_itself_loses_nothing() {
    run_with_session("", |workspace, session| {
        workspace.write("tree/file", "kept");
        session.run_ravelin("cp tree/file $S:tree/file").assert_success();
        session.run_ravelin("cp $S:tree/file tree/file").assert_success();
        session.run_ravelin("cp tree $S:tree/inner").assert_stderr_contains("into itself");
        assert_eq!(workspace.read("tree/file"), "kept");
    });
}

#[test]
fn copying_out_skips_what_the_host_would_run_unless_the_source_names_it() {
    run_with_session("", |workspace, session| {
        workspace.run_unsandboxed("git init -q $TOP/outside/repository").assert_success();
        let create_tree =
            "mkdir /tmp/tree; cd /tmp/tree; mkdir -p .git/hooks a/.vscode bare/objects bare/refs
            touch .git/hooks/pre-commit .envrc a/.vscode/tasks.json a/main.c bare/HEAD";
        session.run_script(create_tree).assert_success();
        let list_files = |path: &str| {
            workspace.run_unsandboxed(&format!("cd {path}; find . -type f -empty | LC_ALL=C sort"))
        };
        session
            .run_ravelin("cp $S:/tmp/tree/. $TOP/outside/repository")
            .assert_exit_code(1)
            .assert_stderr_contains("the host runs this file by itself");
        list_files("$TOP/outside/repository").assert_stdout_eq("./a/main.c");

        // A new repository outside every other one is copied.
        session.run_ravelin("cp $S:/tmp/tree $TOP/outside/new").assert_exit_code(1);
        session.run_ravelin("cp $S:/tmp/tree/a/.vscode $TOP/outside/new/a").assert_success();
        list_files("$TOP/outside/new").assert_stdout_eq(
            "./.git/hooks/pre-commit\n./a/.vscode/tasks.json\n./a/main.c\n./bare/HEAD",
        );
        session.run_ravelin("cp $S:/tmp/tree/.git $TOP/outside/repository").assert_success();
        assert!(workspace.exists("$TOP/outside/repository/.git/hooks/pre-commit"));
    });
}
