//! A dev machine, a caller's workspace, and the command lines to measure in it.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ravelin::{Helper, Sandbox, Via};
use ravelin_tests::CALLER;
use ravelin_tests::machine::Machine;
use ravelin_tests::workspace::{Backend, Workspace};

pub const TRUE: &str = "/bin/true";

pub struct Fixture {
    pub machine: Machine,
    /// Commands start in its `work`.
    pub workspace: Workspace,
}

impl Fixture {
    /// Creates a fixture whose policy allows everything.
    pub fn new() -> Self {
        Self::with_policy("")
    }

    pub fn with_policy(policy: &str) -> Self {
        Self::with_machine(Machine::start(policy))
    }

    /// Creates a fixture whose command lines use the programs of `machine`.
    pub fn with_machine(machine: Machine) -> Self {
        let workspace =
            Workspace::new_in(env::temp_dir().to_str().unwrap(), Backend::Helper, CALLER);
        Self { machine, workspace }
    }

    /// Creates a git repository with one commit in `work`, and returns its path.
    pub fn repository(&self) -> PathBuf {
        // Any nearer, it would be protected in the runs that have `work` as a plain directory.
        const REPOSITORY: &str = "a/b/repository";
        let commit = "git -c user.name=bench -c user.email=bench@localhost commit -qm first";
        self.workspace
            .run_unsandboxed(&format!(
                "git init -q {REPOSITORY}; cd {REPOSITORY}; {commit} --allow-empty"
            ))
            .assert_success();
        self.workspace.path(REPOSITORY)
    }

    /// Builds an unsandboxed command line from `arguments`.
    pub fn unsandboxed(&self, arguments: &str) -> CommandLine {
        let env = [
            ("PATH", "/usr/bin:/bin".into()),
            // A sandbox's default. Programs do other work in other locales.
            ("LANG", "C.UTF-8".into()),
            ("HOME", self.workspace.path("$TOP/home")),
            ("RAVELIN_SOCKET", self.machine.socket()),
        ];
        CommandLine { arguments: Vec::new(), directory: self.workspace.path("."), env }
            .append(&self.workspace.expand(arguments))
    }

    pub fn ravelin(&self, arguments: &str) -> CommandLine {
        self.unsandboxed("")
            .args([self.machine.program("ravelin")])
            .append(&self.workspace.expand(arguments))
    }

    /// `ravelin run FLAGS -- /bin/true`.
    pub fn spawn(&self, flags: &str) -> CommandLine {
        self.ravelin(&format!("run {flags} -- {TRUE}"))
    }

    /// Builds `/bin/true` under bubblewrap, with Ravelin's default mounts and `flags`.
    pub fn bubblewrap(&self, flags: &str) -> CommandLine {
        let mut line =
            self.unsandboxed("/usr/bin/bwrap --unshare-all --die-with-parent --new-session");
        for directory in ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc"] {
            line = match fs::read_link(directory) {
                Ok(target) => line.append("--symlink").args([target]).append(directory),
                Err(_) if Path::new(directory).exists() => {
                    line.args(["--ro-bind", directory, directory])
                }
                Err(_) => line,
            };
        }
        line.append(&self.workspace.expand(&format!(
            "--proc /proc --dev /dev --tmpfs /tmp --tmpfs /var/tmp --tmpfs /run --tmpfs $TOP/home \
             --bind $TOP/work $TOP/work {flags} --clearenv -- {TRUE}"
        )))
    }

    /// The library's client of this machine's helper.
    pub fn helper(&self) -> Helper {
        Helper::at(self.machine.socket())
    }

    /// The library's sandbox, through the helper, with `directory` as its workspace.
    pub fn library(&self, directory: &Path) -> Sandbox {
        let mut sandbox = Sandbox::new();
        sandbox.helper(&self.helper()).via(Via::Helper).write(directory);
        sandbox
    }
}

/// A command line, to be run any number of times from any thread.
#[derive(Clone)]
pub struct CommandLine {
    arguments: Vec<OsString>,
    directory: PathBuf,
    env: [(&'static str, PathBuf); 4],
}

impl CommandLine {
    pub fn append(self, arguments: &str) -> Self {
        self.args(arguments.split_whitespace())
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub fn in_directory(self, directory: &Path) -> Self {
        Self { directory: directory.into(), ..self }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.arguments[0]);
        command
            .args(&self.arguments[1..])
            .current_dir(&self.directory)
            .env_clear()
            .envs(self.env.clone());
        command.stdin(Stdio::null());
        command
    }

    /// Runs the command to completion. Panics on failure, so that a failure is never timed as a
    /// result.
    pub fn run(&self) {
        let status = self.command().stdout(Stdio::null()).status().unwrap();
        assert!(status.success(), "{:.300}: {status}", format!("{:?}", self.arguments));
    }

    /// Returns a workload that calls [`Self::run`].
    pub fn into_workload(self) -> impl Fn() + Sync {
        move || self.run()
    }
}

/// Runs a library command to completion, with the same streams as a [`CommandLine`].
pub fn run_to_completion(command: &mut ravelin::Command) {
    let null = ravelin::Stdio::null;
    assert!(command.stdin(null()).stdout(null()).status().unwrap().success());
}

/// Runs `action` in a thread that has the caller's credentials, which its children inherit.
pub fn run_as_caller<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    ravelin_tests::run_as_user(CALLER, action)
}

/// Returns a policy with `kinds` kinds. `allows` is added to the limits of `dev`, the enrolled
/// kind.
pub fn build_policy(kinds: usize, allows: &str) -> String {
    let kind = |name: &str, allows: &str| {
        format!(
            "[kind.{name}]\ncallers.uids = [{CALLER}]\nrequires.platform = 'simulator'\n\
             [kind.{name}.allows]\nread = ['/']\nwrite = ['/']\n{allows}\n"
        )
    };
    let other = |number| {
        let allows = format!("net = ['*.team{number}.test:443']\ndeny = ['**/.env', '*.pem']");
        kind(&format!("team{number}"), &allows)
    };
    let others: String = (1..kinds).map(other).collect();
    format!("name = 'bench'\nserial = 1\n{}{others}", kind("dev", allows))
}

/// Parses the kB value of `key` in a `/proc` file, as bytes. Returns 0 if the process has exited.
pub fn parse_proc_size(contents: &str, key: &str) -> f64 {
    let value = contents.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
    value.map_or(0.0, |value| value.trim().parse::<f64>().unwrap() * 1024.0)
}
