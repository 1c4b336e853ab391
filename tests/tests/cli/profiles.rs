//! `--profile` and `--home`.

use ravelin_tests::build_policy;
use ravelin_tests::machine::Machine;
use ravelin_tests::process::CommandOutput;
use ravelin_tests::workspace::{Backend, SECRET, Workspace, create_workspace_per_backend};

/// Runs `script` in a sandbox, from a caller whose `PATH` starts with `search_path`.
pub fn run_with_path(
    workspace: &Workspace,
    search_path: &str,
    flags: &str,
    script: &str,
) -> CommandOutput {
    let mut command = workspace.sandbox_command(flags);
    command.env("PATH", workspace.expand(&format!("{search_path}:/usr/bin:/bin")));
    CommandOutput::capture(command.args(["sh", "-ec", &workspace.expand(script)]))
}

/// Installs a copy of the system's Node.js in the layout of nvm, and returns its `bin` directory.
pub fn install_node(workspace: &Workspace) -> &'static str {
    workspace
        .run_unsandboxed(
            "mkdir -p ~/.nvm/versions/node/v1/bin ~/.nvm/versions/node/v1/lib
             cp /usr/bin/node ~/.nvm/versions/node/v1/bin",
        )
        .assert_success();
    "$TOP/home/.nvm/versions/node/v1/bin"
}

#[test]
fn node_profile_runs_the_callers_node_and_exposes_no_credentials() {
    for workspace in create_workspace_per_backend() {
        let bin = install_node(&workspace);
        let secrets = ["$TOP/home/.npmrc", "$TOP/home/.nvm/versions/node/v1/etc/npmrc"];
        secrets.iter().for_each(|path| workspace.write(path, SECRET));
        let script = format!("node -p process.execPath > result; ! cat {}", secrets.join(" "));
        run_with_path(&workspace, bin, "--profile Node", &script)
            .assert_success()
            .assert_output_lacks(SECRET);
        assert_eq!(workspace.read("result").trim(), workspace.expand(&format!("{bin}/node")));
        run_with_path(&workspace, bin, "--profile node", &format!("touch {bin}/planted"))
            .assert_failure();
    }
}

#[test]
fn python_profile_finds_a_virtual_environment_and_keeps_the_workspaces_own_writable() {
    for workspace in create_workspace_per_backend() {
        for prefix in ["$TOP/outside/venv", "$TOP/work/.venv"] {
            workspace
                .run_unsandboxed(&format!("python3 -m venv --without-pip {prefix}"))
                .assert_success();
            let script =
                "python -c 'import sys; print(sys.prefix)'; [ ! -e .venv ] || touch .venv/bin/tool";
            run_with_path(&workspace, &format!("{prefix}/bin"), "--profile python", script)
                .assert_success()
                .assert_stdout_eq(&workspace.expand(prefix));
        }
    }
}

#[test]
fn shared_bin_directory_exposes_only_the_listed_programs() {
    for workspace in create_workspace_per_backend() {
        workspace.install("/bin/echo", "$TOP/home/.local/bin/uv");
        workspace.write("$TOP/home/.local/bin/deploy", SECRET);
        workspace.write("$TOP/home/.local/share/keyrings/login", SECRET);
        let script = "uv found; cd $TOP/home/.local; ! cat bin/deploy share/keyrings/login";
        run_with_path(&workspace, "$TOP/home/.local/bin", "--profile python", script)
            .assert_success()
            .assert_stdout_eq("found");
    }
}

#[test]
fn planted_symlinks_do_not_widen_a_profile() {
    for workspace in create_workspace_per_backend() {
        workspace.write("$TOP/home/private/lib/key", SECRET);
        workspace.install("/bin/true", "$TOP/home/private/bin/python");
        workspace.install("/bin/true", "$TOP/outside/venv/bin/python");
        workspace
            .run_unsandboxed(
                "mkdir bin; ln -s ~/private/bin/python bin/python3
                 ln -s ~/private/lib ../outside/venv/lib; ln -s ~/private/lib/key ../outside/venv/bin/pip",
            )
            .assert_success();
        let search_path = "$TOP/work/bin:$TOP/outside/venv/bin";
        let script = "! cat $TOP/home/private/lib/key $TOP/outside/venv/lib/key";
        run_with_path(&workspace, search_path, "--profile python", script)
            .assert_success()
            .assert_output_lacks(SECRET);
    }
}

#[test]
fn cache_persists_per_workspace_or_per_home() {
    for workspace in
        create_workspace_per_backend().map(|workspace| workspace.with_flags("--profile go"))
    {
        let (store, load) =
            ("mkdir -p $GOCACHE; echo cached > $GOCACHE/entry", "cat $GOCACHE/entry");
        workspace.run("", store).assert_success();
        workspace.run("", load).assert_stdout_eq("cached");
        workspace.run("--write $TOP/outside", load).assert_failure();
        workspace.run("--home shared", store).assert_success();
        workspace.run("--home shared --write $TOP/outside", load).assert_stdout_eq("cached");
        assert_eq!(workspace.list_directory("$TOP/home/.cache"), ["ravelin"]);
    }
}

#[test]
fn registries_are_granted_only_by_the_network_keyword() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write(
        "$TOP/home/.config/ravelin/profiles/own.toml",
        "registries = 'packages.example:443'",
    );
    workspace.write("rules.toml", "profile = 'own'\nnet = 'registries'");
    let explain = |flags: &str| {
        let arguments = format!("explain --via userns {flags} packages.example:443");
        CommandOutput::capture(&mut workspace.ravelin_command(&arguments))
    };
    explain("--profile own").assert_exit_code(1);
    explain("--profile own --net other.example").assert_exit_code(1);
    explain("--profile own --net registries").assert_success();
    explain("--config rules.toml").assert_success();
    workspace.run("--net registries", "true").assert_rejected("needs a --profile");
}

#[test]
fn printed_profile_can_be_loaded_and_overrides_the_built_in_one() {
    let workspace = Workspace::new(Backend::Userns);
    for name in ["go", "java", "node", "python", "rust"] {
        let output =
            CommandOutput::capture(&mut workspace.ravelin_command(&format!("profile {name}")));
        let source = output.assert_success().stdout.replace("[env]", "[env]\nCOPY = 'yes'");
        let path = format!("$TOP/home/.config/ravelin/profiles/{name}.toml");
        workspace.write(&path, &format!("\u{feff}{}", source.replace('\n', "\r\n")));
        workspace.run(&format!("--profile {name}"), "echo $COPY").assert_stdout_eq("yes");
    }
}

#[test]
fn invalid_profile_is_rejected_with_its_cause() {
    let workspace = Workspace::new(Backend::Userns);
    workspace
        .run("--profile cobol", "true")
        .assert_rejected("use claude-code, codex, go, java, node, python, rust");
    for (source, expected) in [
        ("", "it has no key"),
        ("program = 'a'", "Is \"programs\" meant?"),
        ("read = '$HOME/a'", "${NAME}"),
        ("read = 'relative'", "does not start with /"),
        ("installation = '../..'", "below the installation"),
        ("[env]\nread = '/opt'", "move it above"),
    ] {
        workspace.write("own.toml", source);
        workspace.run("--profile own.toml", "true").assert_rejected(expected);
    }
}

#[test]
fn profile_cannot_exceed_the_policy() {
    let workspace = Workspace::new(Backend::Helper);
    let machine = Machine::start(&build_policy(1, &workspace.expand("write = ['$TOP/work']")));
    workspace.with_machine(&machine).run("--profile go", "true").assert_rejected(".cache/ravelin");
}

#[test]
fn named_home_persists_and_has_the_git_identity() {
    for workspace in create_workspace_per_backend() {
        workspace
            .write("$TOP/home/.gitconfig", "[user]\nname = Caller\nemail = caller@example.com\n");
        workspace.write("$TOP/home/key", SECRET);
        workspace.write("rules.toml", "home = 'one'");
        workspace
            .run("--home one", "echo kept > ~/history; git config --global alias.st status")
            .assert_success();
        workspace
            .run(
                "--home one",
                "cat ~/history; git config user.name; git config alias.st; ! cat $TOP/home/key",
            )
            .assert_stdout_eq("kept\nCaller\nstatus");
        workspace.run("--config rules.toml", "cat ~/history").assert_stdout_eq("kept");
        for flags in ["", "--home two"] {
            workspace.run(flags, "cat ~/history").assert_failure();
        }
        workspace.run("--home ../escape", "true").assert_rejected("letters, digits");
    }
}

#[test]
fn symlinks_in_or_at_a_named_home_are_not_followed() {
    let workspace = Workspace::new(Backend::Userns);
    workspace.write("$TOP/home/.gitconfig", "[user]\nname = Caller\n");
    workspace.write("$TOP/outside/file", "unchanged");
    let script = "for name in ~/.gitconfig*; do ln -sf $TOP/outside/file $name; done";
    for _ in 0..2 {
        workspace.run("--home one", script).assert_success();
    }
    assert_eq!(workspace.read("$TOP/outside/file"), "unchanged");
    workspace
        .run_unsandboxed("ln -s $TOP/outside ~/.local/state/ravelin/homes/two")
        .assert_success();
    workspace.run("--home two", "true").assert_rejected("is a symlink");
}
