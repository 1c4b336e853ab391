//! A sandbox's rules.

use std::borrow::Cow;
use std::path::PathBuf;

use pyo3::prelude::*;
use ravelin::{Error, Helper};

use crate::error::{call_detached, to_exception};
use crate::process::{CommandSpec, Process};
use crate::session::Session;
use crate::task::Task;

#[pyclass(frozen, module = "ravelin._native")]
pub struct Sandbox {
    rules: ravelin::Sandbox,
    pid: u32,
}

impl Sandbox {
    fn new(rules: ravelin::Sandbox) -> Self {
        Self { rules, pid: std::process::id() }
    }

    /// In a forked child, returns a copy that does not share the parent's idle connections.
    fn get_rules(&self) -> Cow<'_, ravelin::Sandbox> {
        let mut rules = Cow::Borrowed(&self.rules);
        if self.pid != std::process::id() {
            rules.to_mut().helper(&Helper::new());
        }
        rules
    }
}

#[pymethods]
impl Sandbox {
    #[staticmethod]
    fn from_json(py: Python<'_>, table: &str, writes_current_directory: bool) -> PyResult<Self> {
        let mut rules = serde_json::from_str::<serde_json::Value>(table)
            .map_err(|error| Error::Invalid(format!("a rule is not valid Unicode: {error}")))
            .and_then(|table| ravelin::Sandbox::from_table(&table))
            .map_err(|error| to_exception(py, error))?;
        if writes_current_directory {
            rules.write_current_dir();
        }
        Ok(Self::new(rules))
    }

    #[staticmethod]
    fn from_config_file(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        call_detached(py, || ravelin::Sandbox::from_config_file(path)).map(Self::new)
    }

    fn start_process(&self, spec: CommandSpec) -> PyResult<Task> {
        Process::start(spec.build_command(|program| self.get_rules().command(program))?)
    }

    fn start_session(&self, name: String, is_detached: bool) -> PyResult<Task> {
        ravelin::raise_descriptor_limit();
        let rules = self.get_rules().into_owned();
        Task::spawn(async move {
            let session = match is_detached {
                true => rules.start_detached_async(&name).await,
                false => rules.start_async(&name).await,
            };
            session.map(Session::new)
        })
    }
}
