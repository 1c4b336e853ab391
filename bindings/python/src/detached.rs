//! Commands that run in a session with no client attached.

use pyo3::prelude::*;
use ravelin::Report;

use crate::fork::ProcessLocal;
use crate::process::serialize_report;
use crate::task::Task;

#[pyclass(frozen, module = "ravelin._native")]
pub struct DetachedCommand(ProcessLocal<ravelin::DetachedCommand>);

impl DetachedCommand {
    pub fn new(command: ravelin::DetachedCommand) -> Self {
        Self(ProcessLocal::new(command))
    }
}

#[pymethods]
impl DetachedCommand {
    #[getter]
    fn get_id(&self) -> PyResult<u64> {
        Ok(self.0.get()?.id())
    }

    /// The task returns the fields of a `ravelin.LogChunk`.
    fn read_log(&self, offset: u64, waits: bool) -> PyResult<Task> {
        let command = self.0.get()?.clone();
        Task::spawn(async move {
            let chunk = match waits {
                true => command.follow_log_async(offset).await?,
                false => command.read_log_async(offset).await?,
            };
            Ok((chunk.bytes, chunk.dropped_bytes, chunk.next_offset, chunk.is_complete))
        })
    }

    /// The task returns the report, as JSON.
    fn wait(&self) -> PyResult<Task> {
        let command = self.0.get()?.clone();
        Task::spawn(async move {
            let exit = command.wait_async().await?;
            Ok(serialize_report(&Report::from_exit(&exit, "the program".as_ref())))
        })
    }

    fn send_signal(&self, signal: i32) -> PyResult<Task> {
        let command = self.0.get()?.clone();
        Task::spawn(async move { command.signal_async(signal).await })
    }

    fn kill(&self) -> PyResult<Task> {
        let command = self.0.get()?.clone();
        Task::spawn(async move { command.kill_async().await })
    }
}
