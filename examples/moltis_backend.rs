//! An implementation of Moltis's `Sandbox` trait, as of its release 20261211.01, configured from
//! Moltis's file. It runs the scripts sequentially under one id, and prints a line of JSON for each.
//!
//!     example-moltis-backend MOLTIS.toml SCRIPT...

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use ravelin::{Error, Outcome, Result, Session, Via};
use serde_json::json;

// Declarations with the signatures of Moltis's. In Moltis, import its own instead. The trait's
// other methods have defaults, and its file methods call `exec`, so the sandbox's rules apply.

#[derive(Debug)]
#[expect(dead_code, reason = "Moltis constructs the other scopes")]
enum SandboxScope {
    Session,
    Agent,
    Shared,
}

struct SandboxId {
    scope: SandboxScope,
    key: String,
}

struct ExecOpts {
    timeout: Duration,
    max_output_bytes: usize,
    working_dir: Option<PathBuf>,
    env: Vec<(String, String)>,
}

struct ExecResult {
    stdout: String,
    stderr: String,
    exit_code: i32,
}

#[async_trait]
trait Sandbox: Send + Sync {
    fn backend_name(&self) -> &'static str;
    /// Moltis stops asking a person to approve commands when this is true.
    fn provides_fs_isolation(&self) -> bool;
    async fn ensure_ready(&self, id: &SandboxId, image_override: Option<&str>) -> Result<()>;
    async fn exec(&self, id: &SandboxId, script: &str, options: &ExecOpts) -> Result<ExecResult>;
    async fn cleanup(&self, id: &SandboxId) -> Result<()>;
}

fn format_session_name(id: &SandboxId) -> String {
    format!("moltis-{:?}-{}", id.scope, id.key)
}

struct Ravelin {
    rules: ravelin::Sandbox,
    isolates: bool,
    /// The `landlock` backend has no sessions, so there each command gets a new sandbox.
    sessions: Mutex<HashMap<String, Session>>,
}

impl Ravelin {
    async fn new(mut rules: ravelin::Sandbox) -> Result<Self> {
        // Isolation is claimed only if the kernel enforced it in a trial run and `/` is not
        // granted.
        let trial = rules.command("true").output_async().await?.exit;
        let is_bounded =
            rules.explain_path("/")?.verdicts.iter().all(|(_, decision)| decision.is_err());
        let isolates = trial.confinement.isolates_files && is_bounded;
        if isolates {
            // Every later command is either confined like the trial run or rejected.
            rules.best_effort(false).via(trial.via);
        }
        Ok(Self { rules, isolates, sessions: Mutex::default() })
    }
}

#[async_trait]
impl Sandbox for Ravelin {
    fn backend_name(&self) -> &'static str {
        "ravelin"
    }

    fn provides_fs_isolation(&self) -> bool {
        self.isolates
    }

    /// Like Moltis's restricted-host backend, it runs the host's programs and ignores the image.
    async fn ensure_ready(&self, id: &SandboxId, _image_override: Option<&str>) -> Result<()> {
        let name = format_session_name(id);
        let has_session = self.sessions.lock().unwrap().contains_key(&name);
        if self.rules.route() != Via::Landlock && !has_session {
            let session = self.rules.start_async(&name).await?;
            self.sessions.lock().unwrap().insert(name, session);
        }
        Ok(())
    }

    async fn exec(&self, id: &SandboxId, script: &str, options: &ExecOpts) -> Result<ExecResult> {
        let name = format_session_name(id);
        let session_command =
            self.sessions.lock().unwrap().get(&name).map(|session| session.command("sh"));
        let mut command = session_command.unwrap_or_else(|| self.rules.command("sh"));
        command.args(["-c", script]).envs(options.env.iter().cloned());
        command.timeout(options.timeout).max_output(options.max_output_bytes);
        if let Some(directory) = &options.working_dir {
            command.current_dir(directory);
        }
        let output = command.output_async().await?;
        Ok(ExecResult {
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
            exit_code: match output.exit.outcome {
                Outcome::Signaled(_) => -1,
                _ => output.exit.code().into(),
            },
        })
    }

    async fn cleanup(&self, id: &SandboxId) -> Result<()> {
        let name = format_session_name(id);
        let Some(session) = self.sessions.lock().unwrap().remove(&name) else { return Ok(()) };
        session.stop_async().await
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let file = arguments
        .next()
        .ok_or_else(|| Error::Invalid("expected the path of Moltis's file".into()))?;
    let backend = Ravelin::new(ravelin::Sandbox::from_config_file(file)?).await?;
    let isolates = backend.provides_fs_isolation();
    println!("{}", json!({ "backend": backend.backend_name(), "provides_fs_isolation": isolates }));

    let id = SandboxId { scope: SandboxScope::Session, key: std::process::id().to_string() };
    let options = ExecOpts {
        timeout: Duration::from_secs(30),
        max_output_bytes: 200 << 10,
        working_dir: None,
        env: Vec::new(),
    };
    backend.ensure_ready(&id, None).await?;
    for script in arguments {
        let ExecResult { stdout, stderr, exit_code } = backend.exec(&id, &script, &options).await?;
        println!("{}", json!({ "stdout": stdout, "stderr": stderr, "exit_code": exit_code }));
    }
    backend.cleanup(&id).await
}
