//! Commands, and a running command's events.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use napi::bindgen_prelude::Buffer;
use napi_derive::napi;
use ravelin::{Command, Error, Event, Exit, Stdio};
use serde_json::json;

use crate::failure::{Fallible, run_blocking, to_fallible};

/// `lib/command.mjs` has checked the ranges of the numbers.
#[napi(object)]
pub struct CommandSpec {
    pub program: String,
    pub args: Vec<String>,
    pub env: Option<HashMap<String, String>>,
    pub cwd: Option<String>,
    pub timeout_ms: Option<f64>,
    pub max_output: Option<f64>,
    pub merge_stderr: Option<bool>,
    pub has_stdin: bool,
    pub pty: Option<TerminalSize>,
}

#[napi(object)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

impl CommandSpec {
    pub fn build_command(&self, create_command: impl FnOnce(&str) -> Command) -> Command {
        let mut command = create_command(&self.program);
        command.args(&self.args).envs(self.env.iter().flatten());
        command.merge_stderr(self.merge_stderr == Some(true));
        if let Some(directory) = &self.cwd {
            command.current_dir(directory);
        }
        if let Some(milliseconds) = self.timeout_ms {
            command.timeout(Duration::from_millis(milliseconds.ceil() as u64));
        }
        if let Some(byte_count) = self.max_output {
            command.max_output(byte_count as usize);
        }
        if let Some(TerminalSize { rows, columns }) = self.pty {
            command.terminal(rows, columns);
        } else if self.has_stdin {
            command.stdin(Stdio::piped());
        }
        command
    }
}

#[napi(object, object_from_js = false)]
pub struct ProcessEvent {
    pub name: String,
    pub data: Option<Buffer>,
}

#[napi(object, object_from_js = false)]
pub struct ProcessOutput {
    pub stdout: Buffer,
    pub stderr: Buffer,
    pub stdout_truncated: bool,
    pub stderr_truncated: bool,
    pub report: String,
}

#[napi]
pub struct Process {
    /// `None` once the command has ended, so that its descriptors do not wait for the garbage
    /// collector. Input and signals are then discarded.
    process: Mutex<Option<Arc<ravelin::Process>>>,
    /// A copy of the process's command, for `explain_failure`.
    command: Arc<Command>,
    exit: OnceLock<Exit>,
}

pub async fn start_process(
    spec: CommandSpec,
    create_command: impl Fn(&str) -> Command,
) -> Fallible<Process> {
    let process = spec.build_command(&create_command).start_process_async().await;
    to_fallible(process.map(|process| Process {
        process: Mutex::new(Some(process.into())),
        command: spec.build_command(&create_command).into(),
        exit: OnceLock::new(),
    }))
}

impl Process {
    fn lock_process(&self) -> MutexGuard<'_, Option<Arc<ravelin::Process>>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[napi]
impl Process {
    #[napi]
    pub async fn read_event(&self) -> Fallible<ProcessEvent> {
        let process = self.lock_process().clone();
        let event = match process {
            Some(process) => process.next_event_async().await,
            None => Ok(Event::Exited),
        };
        to_fallible(event.inspect_err(|_| *self.lock_process() = None).map(|event| {
            let (name, bytes) = match event {
                Event::Stdout(bytes) => ("stdout", Some(bytes)),
                Event::Stderr(bytes) => ("stderr", Some(bytes)),
                Event::InputDrained => ("drain", None),
                Event::Exited => ("exit", None),
                _ => ("unknown", None),
            };
            ProcessEvent { name: name.into(), data: bytes.map(Buffer::from) }
        }))
    }

    #[napi]
    pub fn take_output(&self) -> Fallible<ProcessOutput> {
        let output = self.lock_process().take().and_then(|process| {
            let output = process.take_output()?;
            self.exit.get_or_init(|| output.exit);
            Some(ProcessOutput {
                stdout: output.stdout.into(),
                stderr: output.stderr.into(),
                stdout_truncated: output.stdout_truncated,
                stderr_truncated: output.stderr_truncated,
                report: json!(process.get_report()).to_string(),
            })
        });
        to_fallible(
            output.ok_or_else(|| Error::Invalid("the command has no output to take".into())),
        )
    }

    #[napi]
    pub fn write_input(&self, bytes: &[u8]) -> Fallible<bool> {
        to_fallible(
            self.lock_process().as_ref().map_or(Ok(true), |process| process.write_input(bytes)),
        )
    }

    #[napi]
    pub fn close_input(&self) {
        if let Some(process) = &*self.lock_process() {
            process.close_input();
        }
    }

    #[napi]
    pub fn send_signal(&self, signal: i32) -> Fallible<()> {
        to_fallible(self.lock_process().as_ref().map_or(Ok(()), |process| process.signal(signal)))
    }

    #[napi]
    pub fn resize(&self, size: TerminalSize) -> Fallible<()> {
        let process = self.lock_process();
        to_fallible(
            process.as_ref().map_or(Ok(()), |process| process.resize(size.rows, size.columns)),
        )
    }

    #[napi]
    pub async fn explain_failure(&self) -> Fallible<Vec<String>> {
        let command = Arc::clone(&self.command);
        let exit = self.exit.get().cloned();
        run_blocking(move || Ok(exit.map_or_else(Vec::new, |exit| command.explain_failure(&exit))))
            .await
    }
}
