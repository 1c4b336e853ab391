//! Temporary directories of an unprivileged caller, and `ravelin` commands that run in them.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;

use crate::machine::{Machine, run_checked};
use crate::process::{self, CommandOutput, RunningCommand};
use crate::{CALLER, get_program_path, get_source_root, wait_until};

/// The contents of files that a sandbox must not be able to read.
pub const SECRET: &str = "dummy-secret";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Helper,
    Userns,
    Landlock,
}

impl Backend {
    /// Returns the value for `--via`.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Returns `backends`, or only the one that `RAVELIN_TEST_BACKEND` names.
pub fn select_backends(backends: &[Backend]) -> impl Iterator<Item = Backend> {
    let selected = std::env::var("RAVELIN_TEST_BACKEND").ok();
    let is_selected = move |backend: &Backend| {
        selected.as_ref().is_none_or(|selected| *selected == backend.name())
    };
    let supports_image =
        |backend: &Backend| *backend != Backend::Landlock || get_test_image().is_none();
    backends.iter().copied().filter(is_selected).filter(supports_image)
}

/// Returns `RAVELIN_TEST_IMAGE`, in which every run then has uid 0.
pub(crate) fn get_test_image() -> Option<String> {
    std::env::var("RAVELIN_TEST_IMAGE").ok()
}

/// Creates a workspace for each selected one of `backends`.
pub fn create_workspaces(backends: &[Backend]) -> impl Iterator<Item = Workspace> {
    select_backends(backends).map(Workspace::new)
}

pub fn create_workspace_per_backend() -> impl Iterator<Item = Workspace> {
    create_workspaces(&[Backend::Helper, Backend::Userns, Backend::Landlock])
}

/// Creates a workspace for each backend that has its own namespaces and root file system.
pub fn create_namespaced_workspaces() -> impl Iterator<Item = Workspace> {
    create_workspaces(&[Backend::Helper, Backend::Userns])
}

/// Creates a workspace for each direct backend, in which strace makes the kernel report Landlock
/// ABI `abi`. Denies cannot be used there, because they need to ptrace the command.
pub fn create_workspaces_with_landlock_abi(abi: u8) -> impl Iterator<Item = Workspace> {
    let strace = format!(
        "strace -f -qq -b execve -o /dev/null --trace=landlock_create_ruleset \
         --inject=landlock_create_ruleset:retval={abi}:when=1"
    );
    create_workspaces(&[Backend::Userns, Backend::Landlock])
        .map(move |workspace| workspace.with_wrapper(&strace))
}

/// Returns the machine for tests that do not modify it. Its policy allows everything.
pub fn get_shared_machine() -> &'static Machine {
    static SHARED: LazyLock<(Machine, std::process::Child)> = LazyLock::new(|| {
        let machine = Machine::start("");
        // A static is never dropped, so a shell cleans up when this process closes its stdin pipe.
        let mut cleanup = Command::new("sh");
        cleanup.args(["-c", r#"read -r _; "$0" stop "$1"; rm -rf "$1""#]);
        cleanup
            .arg(get_source_root().join("scripts/dev-machine"))
            .arg(machine.directory())
            .process_group(0);
        cleanup.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        (machine, cleanup.spawn().unwrap())
    });
    &SHARED.0
}

/// A temporary directory with three subdirectories that the caller owns: `work` (the working
/// directory of commands), `home`, and `outside` (never granted). In flags, scripts and paths,
/// `$TOP` expands to the temporary directory.
pub struct Workspace {
    pub backend: Backend,
    root: TempDir,
    uid: u32,
    socket: Option<PathBuf>,
    flags: String,
    wrapper: String,
    run_count: AtomicU32,
}

impl Workspace {
    pub fn new(backend: Backend) -> Self {
        // Not in /tmp, because a sandbox has a private /tmp in which every write succeeds.
        Self::new_in("/srv", backend, CALLER)
    }

    pub fn new_in(directory: &str, backend: Backend, uid: u32) -> Self {
        let mut builder = tempfile::Builder::new();
        builder.prefix("ravelin-").permissions(Permissions::from_mode(0o755));
        let root = builder.tempdir_in(directory).unwrap();
        let workspace = Self {
            backend,
            root,
            uid,
            socket: None,
            flags: String::new(),
            wrapper: String::new(),
            run_count: AtomicU32::new(0),
        };
        workspace.chown_to_caller(workspace.root.path());
        for directory in ["work", "home", "outside", "reports"] {
            workspace.mkdir(&format!("$TOP/{directory}"));
        }
        workspace
    }

    /// Uses this machine's helper rather than the shared one.
    pub fn with_machine(self, machine: &Machine) -> Self {
        Self { socket: Some(machine.socket()), ..self }
    }

    /// The helper's socket.
    pub fn socket(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(|| get_shared_machine().socket())
    }

    /// Adds these flags to every run.
    pub fn with_flags(self, flags: &str) -> Self {
        Self { flags: format!("{} {flags}", self.flags), ..self }
    }

    /// Prefixes every run with the command line `wrapper`.
    pub fn with_wrapper(self, wrapper: &str) -> Self {
        Self { wrapper: self.expand(wrapper), ..self }
    }

    pub fn expand(&self, template: &str) -> String {
        template.replace("$TOP", self.root.path().to_str().unwrap())
    }

    /// Resolves `path` against the `work` directory.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join("work").join(self.expand(path)).components().collect()
    }

    pub fn mkdir(&self, path: &str) {
        self.create_directories(&self.path(path));
    }

    fn create_directories(&self, path: &Path) {
        if !path.exists() {
            self.create_directories(path.parent().unwrap());
            fs::create_dir(path).unwrap();
            self.chown_to_caller(path);
        }
    }

    /// Changes the owner of `path` to the caller.
    pub fn chown_to_caller(&self, path: &Path) {
        chown(path, Some(self.uid), Some(self.uid)).unwrap();
    }

    /// Writes a file that the caller owns, and creates its parent directories.
    pub fn write(&self, path: &str, contents: &str) {
        let path = self.path(path);
        self.create_directories(path.parent().unwrap());
        fs::write(&path, self.expand(contents)).unwrap();
        self.chown_to_caller(&path);
    }

    /// Copies `program` to `path`. A child process writes the copy: a concurrent fork of this
    /// process could inherit the writable fd and cause `ETXTBSY`.
    pub fn install(&self, program: impl AsRef<OsStr>, path: &str) {
        self.create_directories(self.path(path).parent().unwrap());
        run_checked(Command::new("install").arg(program).arg(self.path(path)));
        self.chown_to_caller(&self.path(path));
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        match fs::read_to_string(self.path(path)) {
            Ok(contents) => contents,
            Err(error) => panic!("{path} on {:?}: {error}", self.backend),
        }
    }

    pub fn exists(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    /// Returns the sorted file names in the directory `path`.
    pub fn list_directory(&self, path: &str) -> Vec<String> {
        let entries = self.path(path).read_dir().unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().to_string_lossy().into()).collect();
        names.sort();
        names
    }

    /// Builds a command that runs `program` as the caller, in `work`, with no sandbox.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.uid(self.uid).gid(self.uid).current_dir(self.path(".")).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("HOME", self.path("$TOP/home"));
        command.env("XDG_RUNTIME_DIR", self.root.path());
        if get_test_image().is_some() {
            command.env(
                "RAVELIN_IMAGE_CACHE",
                std::env::temp_dir().join(format!("ravelin-test-images-{}", self.uid)),
            );
        }
        if self.backend == Backend::Helper {
            command.env("RAVELIN_SOCKET", self.socket());
        }
        command
    }

    /// Runs a script as the caller, with no sandbox.
    pub fn run_unsandboxed(&self, script: &str) -> CommandOutput {
        CommandOutput::capture(self.command("sh").arg("-ec").arg(self.expand(script)))
    }

    /// Builds a command that runs `ravelin` as the caller. `arguments` is split at whitespace.
    pub fn ravelin_command(&self, arguments: &str) -> Command {
        let mut command = self.command(get_program_path("ravelin"));
        command.args(arguments.split_whitespace().map(|argument| self.expand(argument)));
        command
    }

    /// Builds `ravelin run --via BACKEND --report FILE FLAGS --`, to which a command is appended.
    pub fn sandbox_command(&self, flags: &str) -> Command {
        let via = self.backend.name();
        let run_index = self.run_count.fetch_add(1, Ordering::Relaxed);
        let image = get_test_image().filter(|_| self.backend != Backend::Landlock);
        let image_flags = image.map(|image| format!("--image {image} --root"));
        let common_flags = format!("{} {}", image_flags.unwrap_or_default(), self.flags);
        let run = self.ravelin_command(&format!(
            "run --via {via} --report $TOP/reports/{run_index} {common_flags} {flags} --"
        ));
        let mut arguments = self.wrapper.split_whitespace();
        let Some(mut wrapper) = arguments.next().map(|first| self.command(first)) else {
            return run;
        };
        process::append_command(wrapper.args(arguments), &run);
        wrapper
    }

    /// Starts a script in a sandbox. It stops at its first failing command.
    pub fn start(&self, flags: &str, script: &str) -> RunningCommand {
        RunningCommand::start(self.sandbox_command(flags).args(["sh", "-ec", &self.expand(script)]))
    }

    /// Like [`Self::start`], and waits for the script to exit.
    pub fn run(&self, flags: &str, script: &str) -> CommandOutput {
        self.start(flags, script).finish()
    }

    pub fn run_python(&self, flags: &str, program: &str) -> CommandOutput {
        CommandOutput::capture(self.sandbox_command(flags).args([
            "python3",
            "-c",
            &self.expand(program),
        ]))
    }

    /// Lists the processes whose working directory or arguments refer to this workspace.
    pub fn list_processes(&self) -> Vec<process::Process> {
        let root = self.expand("$TOP");
        let is_in_workspace = |process: &process::Process| {
            process.read_command_line().contains(&root)
                || process.read_link("cwd").starts_with(&root)
        };
        process::list_processes().filter(is_in_workspace).collect()
    }

    /// Returns the shell process of the only running script.
    #[track_caller]
    pub fn find_shell(&self) -> process::Process {
        let mut processes = self.list_processes().into_iter();
        processes
            .find(|process| process.read_command_line().starts_with("sh -ec"))
            .expect("a shell")
    }

    #[track_caller]
    pub fn wait_until_no_processes(&self) {
        wait_until(&format!("no process is left on {:?}", self.backend), || {
            self.list_processes().is_empty()
        });
    }
}
