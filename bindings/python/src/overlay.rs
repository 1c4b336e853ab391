//! Overlays. Every call of the library blocks on the disk.

use std::path::PathBuf;

use pyo3::prelude::*;
use ravelin::{ApplyOptions, Diff, OverlayInfo};

use crate::task::Task;

/// The fields of `ravelin.OverlayInfo`.
fn convert_info(info: OverlayInfo) -> (String, Vec<PathBuf>, Vec<String>, bool) {
    (info.name, info.trees, info.snapshots, info.is_in_use)
}

fn serialize_diff(diff: Diff) -> String {
    serde_json::to_string(&diff).expect("a diff has only string keys")
}

/// An overlay's name. Each method opens the overlay.
#[pyclass(frozen, module = "ravelin._native")]
pub struct Overlay {
    name: String,
}

impl Overlay {
    fn spawn<T>(
        &self,
        call: impl FnOnce(ravelin::Overlay) -> ravelin::Result<T> + Send + 'static,
    ) -> PyResult<Task>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let name = self.name.clone();
        Task::spawn_blocking(move || call(ravelin::Overlay::open(&name)?))
    }
}

#[pymethods]
impl Overlay {
    #[new]
    fn new(name: String) -> Self {
        Self { name }
    }

    #[staticmethod]
    fn list() -> PyResult<Task> {
        Task::spawn_blocking(|| {
            Ok(Vec::from_iter(ravelin::Overlay::list()?.into_iter().map(convert_info)))
        })
    }

    fn create(&self) -> PyResult<Task> {
        let name = self.name.clone();
        Task::spawn_blocking(move || ravelin::Overlay::create(&name).map(drop))
    }

    fn get_info(&self) -> PyResult<Task> {
        self.spawn(|overlay| overlay.get_info().map(convert_info))
    }

    fn snapshot(&self, tag: String) -> PyResult<Task> {
        self.spawn(move |overlay| overlay.snapshot(&tag))
    }

    fn restore(&self, tag: String) -> PyResult<Task> {
        self.spawn(move |overlay| overlay.restore(&tag))
    }

    fn remove_snapshot(&self, tag: String) -> PyResult<Task> {
        self.spawn(move |overlay| overlay.remove_snapshot(&tag))
    }

    fn fork(&self, new_name: String) -> PyResult<Task> {
        self.spawn(move |overlay| overlay.fork(&new_name).map(drop))
    }

    fn discard(&self) -> PyResult<Task> {
        self.spawn(ravelin::Overlay::discard)
    }

    /// The task returns the changes, as JSON.
    fn diff(&self) -> PyResult<Task> {
        self.spawn(|overlay| overlay.diff().map(serialize_diff))
    }

    fn create_patch(&self, paths: Vec<PathBuf>) -> PyResult<Task> {
        self.spawn(move |overlay| {
            let mut patch = Vec::new();
            overlay.write_patch(&paths, &mut patch)?;
            Ok(patch)
        })
    }

    /// The task returns the changes that were applied, as JSON.
    fn apply(
        &self,
        paths: Vec<PathBuf>,
        exclude: Vec<PathBuf>,
        allow: Vec<PathBuf>,
        force: bool,
    ) -> PyResult<Task> {
        let options = ApplyOptions { paths, exclude, allow, force };
        self.spawn(move |overlay| overlay.apply(&options).map(serialize_diff))
    }

    fn undo(&self, force: bool) -> PyResult<Task> {
        self.spawn(move |overlay| overlay.undo(force))
    }
}
