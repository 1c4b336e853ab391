//! `--mask` and `--deny-except`.

use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{
    Backend, SECRET, Workspace, create_workspace_per_backend, create_workspaces,
};

fn explain(workspace: &Workspace, flags: &str, path: &str) -> String {
    let arguments = format!("explain --via {} {flags} {path}", workspace.backend.name());
    CommandOutput::capture(&mut workspace.ravelin_command(&arguments)).stdout.clone()
}

#[test]
fn masked_file_reads_as_empty_by_every_path() {
    for workspace in create_workspace_per_backend() {
        for path in [".env", "keys/id", "target"] {
            workspace.write(path, SECRET);
        }
        workspace.run_unsandboxed("mkdir sub; ln -s ../target sub/.env").assert_success();
        let flags = "--mask .env --mask keys";
        let script =
            "ln -s .env alias; cat .env alias sub/.env sub/../.env keys/id; . ./.env; echo end";
        workspace.run(flags, script).assert_stdout_eq("end");
        for path in [".env", "alias", "sub/.env", "keys/id"] {
            assert!(explain(&workspace, flags, path).contains("as an empty file"), "{path}");
        }
        let program = "import ctypes, os
libc = ctypes.CDLL(None)
print(open(f'/proc/self/fd/{os.open(\".env\", os.O_PATH)}').read() == '')
print(libc.inotify_add_watch(libc.inotify_init(), b'.env', 0xfff), os.path.exists('.env'))";
        workspace.run_python(flags, program).assert_stdout_eq("True\n1 True");
    }
}

#[test]
fn mask_denies_everything_but_reading_a_file() {
    for workspace in create_workspace_per_backend() {
        workspace.write(".env", SECRET);
        workspace.write("keys/id", SECRET);
        for script in [
            ": >.env",
            "rm .env",
            "mv .env x",
            "ln .env x",
            "chmod 0 .env",
            "ls keys",
            ": >keys/new",
        ] {
            workspace
                .run("--mask .env --mask keys", script)
                .assert_failure()
                .assert_stderr_contains("--mask ");
        }
        workspace.run("--mask absent", "cat absent").assert_stderr_contains("No such file");
        for flags in ["--mask .env --deny .env", "--mask .env --deny .e*"] {
            workspace.run(flags, "cat .env").assert_failure().assert_stderr_contains("--deny .e");
        }
        assert_eq!(workspace.read(".env"), SECRET);
    }
}

#[test]
fn exception_lifts_denies_and_masks_below_its_path() {
    for workspace in create_workspace_per_backend() {
        for path in ["key.pem", ".env.local", "secrets/private"] {
            workspace.write(path, SECRET);
        }
        workspace.write(".env.example", "a");
        workspace.write("secrets/public", "b");
        workspace.write(
            "$TOP/outside/rules.toml",
            r#"write = ["."]
deny = ["*.pem", "secrets"]
mask = [".env*"]
deny_except = ["./.venv", ".env.example", "secrets/public"]"#,
        );
        let flags = "--config $TOP/outside/rules.toml";
        let script = "mkdir -p .venv/lib; echo c >.venv/lib/ca.pem; mv .venv/lib .venv/lib2
            cat .env.local .env.example secrets/public .venv/lib2/ca.pem";
        workspace.run(flags, script).assert_stdout_eq("abc");
        workspace.run(flags, "cat key.pem || cat secrets/private").assert_failure();
        assert!(!explain(&workspace, flags, ".venv/lib2/ca.pem").contains("--deny"));
        assert!(explain(&workspace, flags, "key.pem").contains("--deny *.pem"));
    }
}

#[test]
fn denied_file_cannot_be_moved_under_an_exception() {
    let program = "import os
def attempt(call, *arguments):
    try: call(*arguments); print('allowed', arguments)
    except OSError: pass
os.makedirs('outer/venv')
for destination in 'venv', 'outer/venv/inner', 'public', 'certifi': attempt(os.rename, 'keys', destination)
attempt(os.link, 'keys/key.pem', 'outer/venv/key.pem')
os.symlink('keys', 'public'); attempt(open, 'public/key.pem'); print('end')";
    let flags =
        "--deny *.pem --deny-except venv --deny-except ./public --deny-except certifi/key.pem";
    for workspace in create_workspace_per_backend() {
        workspace.write("keys/key.pem", SECRET);
        workspace.run_python(flags, program).assert_stdout_eq("end");
        // The symlink is now there at the start, and the grant itself is named `work`.
        workspace.run(&format!("{flags} --deny-except work"), "cat keys/key.pem").assert_failure();
    }
}

#[test]
fn policy_deny_overrides_exceptions_masks_and_debugging() {
    for workspace in create_workspaces(&[Backend::Helper]) {
        let machine =
            Machine::start(&ravelin_tests::build_policy(1, "write = '/srv'\ndeny = '**/.env'"));
        let workspace = workspace.with_machine(&machine);
        workspace.write(".env", SECRET);
        for flags in ["--deny-except .env", "--deny .env --deny-except .env", "--mask .env"] {
            workspace
                .run(flags, "cat .env")
                .assert_failure()
                .assert_stderr_contains("the policy's deny");
        }
        workspace.write("file", "");
        workspace.run_unsandboxed("git init -q").assert_success();
        for flags in ["", "--deny-except .env"] {
            workspace.run(flags, "git add -A; git ls-files").assert_stdout_eq("file");
        }
        workspace
            .run("--allow-debugging", "true")
            .assert_exit_code(125)
            .assert_stderr_contains("**/.env");
    }
}

#[test]
fn git_adds_an_excepted_file_and_skips_a_masked_one() {
    for workspace in create_workspace_per_backend() {
        for path in [".env", ".env.example", "samples/.env"] {
            workspace.write(path, SECRET);
        }
        workspace.run_unsandboxed("git init -q").assert_success();
        let flags = "--mask .env* --deny-except .env.example --deny-except samples";
        workspace
            .run(flags, "git add -A; git ls-files")
            .assert_stdout_eq(".env.example\nsamples/.env");
    }
}
