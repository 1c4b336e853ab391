//! Sessions.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use ravelin::{Command, PublishRule};

use crate::detached::DetachedCommand;
use crate::error::call_detached;
use crate::files::Files;
use crate::fork::ProcessLocal;
use crate::process::{CommandSpec, Process};
use crate::task::{Task, lock};

#[pyclass(frozen, module = "ravelin._native")]
pub struct Session {
    #[pyo3(get)]
    name: String,
    /// `None` after `release`.
    handle: Mutex<Option<ProcessLocal<ravelin::Session>>>,
}

impl Session {
    pub fn new(session: ravelin::Session) -> Self {
        Self { name: session.name().into(), handle: Mutex::new(Some(ProcessLocal::new(session))) }
    }

    fn get_handle(&self, py: Python<'_>) -> PyResult<Arc<ravelin::Session>> {
        if let Some(handle) = &*lock(&self.handle) {
            return handle.get().cloned();
        }
        let message = format!("the session {:?} was stopped", self.name);
        let exception =
            py.import("ravelin._errors")?.call_method1("SessionGoneError", (message,))?;
        Err(PyErr::from_value(exception))
    }

    fn build_command(&self, py: Python<'_>, spec: CommandSpec) -> PyResult<Command> {
        let session = self.get_handle(py)?;
        spec.build_command(|program| session.command(program))
    }
}

#[pymethods]
impl Session {
    #[staticmethod]
    fn open(name: &str) -> Self {
        Self::new(ravelin::Session::open(name))
    }

    /// The task returns the fields of each `ravelin.SessionInfo`.
    #[staticmethod]
    fn list() -> PyResult<Task> {
        Task::spawn(async {
            let sessions = ravelin::Session::list_async().await?.into_iter();
            Ok(Vec::from_iter(sessions.map(|(via, listing)| {
                (listing.name, via.name(), listing.age.as_secs_f64(), listing.commands)
            })))
        })
    }

    fn start_process(&self, py: Python<'_>, spec: CommandSpec) -> PyResult<Task> {
        Process::start(self.build_command(py, spec)?)
    }

    /// Starts the command on the calling thread, which saves two context switches.
    fn start_process_blocking(&self, py: Python<'_>, spec: CommandSpec) -> PyResult<Process> {
        let command = self.build_command(py, spec)?;
        call_detached(py, || command.start_process()).map(Process::new)
    }

    fn get_files(&self, py: Python<'_>) -> PyResult<Files> {
        Ok(Files::new(self.get_handle(py)?.files()))
    }

    fn is_running(&self, py: Python<'_>) -> PyResult<Task> {
        let session = self.get_handle(py)?;
        Task::spawn(async move { session.is_running_async().await })
    }

    fn stop(&self, py: Python<'_>) -> PyResult<Task> {
        let session = self.get_handle(py)?;
        Task::spawn(async move { session.stop_async().await })
    }

    /// Drops the handle, which terminates a session that it started unless that is detached.
    fn release(&self) {
        let handle = lock(&self.handle).take();
        drop(handle);
    }

    fn spawn_detached(&self, py: Python<'_>, spec: CommandSpec) -> PyResult<Task> {
        let command = self.build_command(py, spec)?;
        Task::spawn(async move { command.spawn_detached_async().await.map(DetachedCommand::new) })
    }

    fn get_detached(&self, py: Python<'_>, id: u64) -> PyResult<DetachedCommand> {
        Ok(DetachedCommand::new(self.get_handle(py)?.detached_command(id)))
    }

    /// The task returns the fields of each `ravelin.DetachedInfo`.
    fn list_detached(&self, py: Python<'_>) -> PyResult<Task> {
        let session = self.get_handle(py)?;
        Task::spawn(async move {
            let listings = session.list_detached_async().await?.into_iter();
            Ok(Vec::from_iter(listings.map(|listing| {
                let is_running = listing.outcome.is_none();
                (listing.id, listing.command_line, listing.age.as_secs_f64(), is_running)
            })))
        })
    }

    fn add_net(&self, py: Python<'_>, rule: String) -> PyResult<Task> {
        let session = self.get_handle(py)?;
        Task::spawn(async move { session.add_net_async(&rule).await })
    }

    fn add_port(
        &self,
        py: Python<'_>,
        port: u16,
        host_port: u16,
        allows_all_users: bool,
    ) -> PyResult<Task> {
        let session = self.get_handle(py)?;
        let rule = PublishRule { port, host_port, allows_all_users };
        Task::spawn(async move { session.add_port_async(rule).await })
    }

    /// The task returns each published port and its port on the host.
    fn list_ports(&self, py: Python<'_>) -> PyResult<Task> {
        let session = self.get_handle(py)?;
        Task::spawn(async move {
            let rules = session.list_ports_async().await?;
            Ok(Vec::from_iter(rules.iter().map(|rule| (rule.port, rule.host_port))))
        })
    }
}
