//! Commands, and a running command's events.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use ravelin::{Command, Event, Stdio};

use crate::error::call_detached;
use crate::fork::ProcessLocal;
use crate::task::{Task, get_runtime};

/// `ravelin._command.CommandSpec`.
#[derive(FromPyObject)]
pub struct CommandSpec {
    program: OsString,
    arguments: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    cwd: Option<PathBuf>,
    timeout: Option<f64>,
    max_output: Option<usize>,
    merges_stderr: bool,
    terminal_size: Option<(u16, u16)>,
    opens_stdin: bool,
}

impl CommandSpec {
    /// Configures the command that `create` returns for the program.
    pub fn build_command(self, create: impl FnOnce(OsString) -> Command) -> PyResult<Command> {
        let mut command = create(self.program);
        command.args(self.arguments).envs(self.env).merge_stderr(self.merges_stderr);
        if let Some(directory) = self.cwd {
            command.current_dir(directory);
        }
        if let Some(seconds) = self.timeout {
            command.timeout(convert_timeout(seconds)?);
        }
        if let Some(byte_count) = self.max_output {
            command.max_output(byte_count);
        }
        if let Some((rows, columns)) = self.terminal_size {
            command.terminal(rows, columns);
        } else if self.opens_stdin {
            command.stdin(Stdio::piped());
        }
        Ok(command)
    }
}

fn convert_timeout(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero()).ok_or_else(
        || {
            PyValueError::new_err(format!(
                "timeout must be a positive number of seconds, not {seconds}"
            ))
        },
    )
}

pub fn serialize_report(report: &ravelin::Report) -> String {
    serde_json::to_string(report).expect("a report has only string keys")
}

#[pyclass(frozen, module = "ravelin._native")]
pub struct Process(ProcessLocal<ravelin::Process>);

impl Process {
    pub fn start(command: Command) -> PyResult<Task> {
        Task::spawn(async move { command.start_process_async().await.map(Self::new) })
    }

    pub fn new(process: ravelin::Process) -> Self {
        Self(ProcessLocal::new(process))
    }
}

#[pymethods]
impl Process {
    #[getter]
    fn get_fd(&self) -> PyResult<RawFd> {
        Ok(self.0.get()?.as_fd().as_raw_fd())
    }

    /// Returns the seconds after which `poll` must be called even if `fd` is not readable.
    fn get_poll_timeout(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        let process = self.0.get()?;
        let deadline = py.detach(|| process.get_deadline());
        Ok(deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()).as_secs_f64()))
    }

    /// Returns the next event's name and data, if there is one. If `may_block`, it also waits for
    /// the removal of a sandbox whose command has exited.
    fn poll(&self, py: Python<'_>, may_block: bool) -> PyResult<Option<(&'static str, Vec<u8>)>> {
        let process = self.0.get()?;
        let runtime = (!may_block).then(get_runtime).transpose()?;
        call_detached(py, || {
            let _context = runtime.map(|runtime| runtime.enter());
            loop {
                return Ok(match process.try_next_event()? {
                    None => None,
                    Some(Event::Stdout(bytes)) => Some(("stdout", bytes)),
                    Some(Event::Stderr(bytes)) => Some(("stderr", bytes)),
                    Some(Event::Exited) => Some(("exited", Vec::new())),
                    Some(_) => continue,
                });
            }
        })
    }

    fn write_input(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        let process = self.0.get()?;
        call_detached(py, || process.write_input(bytes).map(drop))
    }

    fn close_input(&self, py: Python<'_>) -> PyResult<()> {
        let process = self.0.get()?;
        py.detach(|| process.close_input());
        Ok(())
    }

    fn send_signal(&self, py: Python<'_>, signal: i32) -> PyResult<()> {
        let process = self.0.get()?;
        call_detached(py, || process.signal(signal))
    }

    fn resize(&self, py: Python<'_>, rows: u16, columns: u16) -> PyResult<()> {
        let process = self.0.get()?;
        call_detached(py, || process.resize(rows, columns))
    }

    /// Returns the first fields of `ravelin.Result`, and whether it may have notes. Call it once,
    /// after the exit.
    fn take_output<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyTuple>, bool)> {
        let process = self.0.get()?;
        let (report, output) = Option::zip(process.get_report(), process.take_output())
            .ok_or_else(|| PyRuntimeError::new_err("the command's output is not available"))?;
        let fields = (
            report.code,
            report.outcome,
            PyBytes::new(py, &output.stdout),
            PyBytes::new(py, &output.stderr),
            output.stdout_truncated,
            output.stderr_truncated,
            serialize_report(&report),
        );
        let has_denials = report.denials.is_some_and(|denials| !denials.is_empty());
        Ok((fields.into_pyobject(py)?, has_denials || !output.exit.success()))
    }

    /// The task returns the notes that the command line prints after a failure.
    fn list_notes(&self) -> PyResult<Task> {
        let process = Arc::clone(self.0.get()?);
        Task::spawn_blocking(move || {
            let reason = process.get_report().and_then(|report| report.reason);
            Ok(Vec::from_iter(reason.into_iter().chain(process.explain_failure())))
        })
    }
}
