//! Keeps a forked child from using or closing its parent's connections.

use std::sync::Arc;

use pyo3::PyResult;
use pyo3::exceptions::PyRuntimeError;

use crate::task::enter_runtime;

/// A handle that only the process that created it may use. Dropping it does not block.
pub struct ProcessLocal<T> {
    /// `None` only during `drop`.
    value: Option<Arc<T>>,
    pid: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(Arc::new(value)), pid: std::process::id() }
    }

    pub fn get(&self) -> PyResult<&Arc<T>> {
        self.value.as_ref().filter(|_| self.pid == std::process::id()).ok_or_else(|| {
            PyRuntimeError::new_err(
                "this handle was created before a fork: call Session.connect(name) in the child",
            )
        })
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.pid == std::process::id() {
            let _context = enter_runtime();
            self.value = None;
        } else {
            // Its `Drop` would shut down sockets that the parent shares.
            std::mem::forget(self.value.take());
        }
    }
}
