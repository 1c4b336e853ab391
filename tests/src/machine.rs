//! A helper with its own software TPM, managed by `scripts/dev-machine`.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use ravelin_proto::message::{ClientMessage, Reply};
use ravelin_proto::status::Trust;
use ravelin_proto::{frame, limits};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{get_program_path, get_source_root};

/// A machine that is enrolled as kind `dev`. It stops when dropped.
pub struct Machine {
    directory: TempDir,
    programs: PathBuf,
}

impl Machine {
    /// Starts a machine under `policy_toml`. If that is empty, the policy allows everything.
    pub fn start(policy_toml: &str) -> Self {
        Self::start_from(&get_program_path(""), policy_toml)
    }

    /// Like [`Self::start`], with the executables in the directory `programs`.
    pub fn start_from(programs: &Path, policy_toml: &str) -> Self {
        let mut builder = tempfile::Builder::new();
        builder.prefix("ravelin-").permissions(Permissions::from_mode(0o755));
        let machine = Self { directory: builder.tempdir().unwrap(), programs: programs.to_owned() };
        let mut start = machine.script_command("start");
        if !policy_toml.is_empty() {
            start.arg("--policy").arg(machine.write_policy_source(policy_toml));
        }
        run_checked(&mut start);
        machine
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn socket(&self) -> PathBuf {
        self.directory().join("socket")
    }

    /// Returns the path of the machine's executable `name`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.programs.join(name)
    }

    /// Returns the path of the installed policy.
    pub fn policy_path(&self) -> PathBuf {
        self.directory().join("etc/policy")
    }

    pub fn helper_pid(&self) -> Pid {
        self.pid("helper")
    }

    /// The process id of `helper`, `egress` or `swtpm`.
    pub fn pid(&self, name: &str) -> Pid {
        let contents = fs::read_to_string(self.directory().join(format!("{name}.pid"))).unwrap();
        Pid::from_raw(contents.trim().parse().unwrap()).unwrap()
    }

    /// Compiles `policy_toml` and signs it with the owner's key.
    pub fn sign(&self, policy_toml: &str) -> Vec<u8> {
        let mut sign = Command::new(self.program("ravelin"));
        sign.args(["policy", "sign"]).arg(self.write_policy_source(policy_toml));
        run_checked(sign.args(["--out", "-", "--key"]).arg(self.directory().join("owner.key")))
    }

    /// Signs and installs `policy_toml`. The helper reads it at the next reload.
    pub fn install(&self, policy_toml: &str) {
        let temporary_path = self.directory().join("policy.new");
        fs::write(&temporary_path, self.sign(policy_toml)).unwrap();
        fs::rename(temporary_path, self.policy_path()).unwrap();
    }

    /// Sends SIGHUP. A later request waits for the new decision.
    pub fn reload(&self) {
        kill_process(self.helper_pid(), Signal::HUP).unwrap();
    }

    /// Restarts the helper, and egress if that has died.
    pub fn restart(&self) {
        run_checked(&mut self.script_command("restart"));
    }

    /// Returns the helper's current attestation result.
    pub fn query_trust(&self) -> Result<Trust, String> {
        let socket = UnixStream::connect(self.socket()).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        frame::send(&socket, &ClientMessage::Status, &[]).unwrap();
        match frame::receive(&socket, limits::MAX_REPLY_BYTES).unwrap().0 {
            Reply::Status(status) => status.trust,
            other => panic!("expected Status from the helper, received {other:?}"),
        }
    }

    /// Builds `ravelin-helper --dev DIR`, to which a subcommand is appended.
    pub fn helper_command(&self) -> Command {
        let mut helper = Command::new(self.program("ravelin-helper"));
        helper.arg("--dev").arg(self.directory());
        helper
    }

    /// Runs `ravelin-helper secret add`.
    pub fn add_secret(&self, name: &str, value: &[u8]) -> Output {
        let mut add = self.helper_command();
        add.args(["secret", "add", name]).stdin(Stdio::piped());
        let mut add = add.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // The write fails if the value is too long, because the helper stops reading.
        let _ = add.stdin.take().unwrap().write_all(value);
        add.wait_with_output().unwrap()
    }

    /// Runs a tpm2-tools command, such as `pcrread sha256:7`, in the machine's directory, and
    /// returns its stdout.
    pub fn run_tpm2(&self, arguments: &str) -> Vec<u8> {
        let tcti = ("TPM2TOOLS_TCTI", "swtpm:host=127.0.0.1,port=2321");
        run_checked(
            self.tpm_namespace_command("tpm2").args(arguments.split_whitespace()).envs([tcti]),
        )
    }

    /// Power-cycles the TPM, which reloads its persistent state.
    pub fn reset_tpm(&self) {
        run_checked(self.tpm_namespace_command("swtpm_ioctl").args([
            "--tcp",
            "127.0.0.1:2322",
            "-i",
        ]));
        self.run_tpm2("startup --clear");
    }

    /// The network namespace in which the TPM listens.
    pub fn tpm_namespace(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.pid("swtpm").as_raw_pid()).into()
    }

    fn tpm_namespace_command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.tpm_namespace().display()));
        command.arg(program).current_dir(self.directory());
        command
    }

    /// Builds `scripts/dev-machine ACTION DIR`.
    pub fn script_command(&self, action: &str) -> Command {
        let mut script = Command::new(get_source_root().join("scripts/dev-machine"));
        script.arg(action).arg(self.directory()).env("RAVELIN_BIN", &self.programs);
        script
    }

    fn write_policy_source(&self, policy_toml: &str) -> PathBuf {
        let path = self.directory().join("policy.toml");
        fs::write(&path, policy_toml).unwrap();
        path
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.directory().join("helper.log")).unwrap_or_default();
            eprintln!("--- helper.log\n{log}");
        }
        let _ = self.script_command("stop").status();
    }
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn run_checked(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}
